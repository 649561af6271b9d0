"""A page served from a real disk of a few megabytes: a tmpfs that only its command sees."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

_PRIVATELY = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
_MOUNT = 'mount -t tmpfs -o size=8m none "$0"'


@dataclass
class SmallDisk:
    url: str
    # The dataset folder as its command sees it.
    root: Path

    @contextmanager
    def full(self):
        status, ballast = os.statvfs(self.root), self.root / "ballast"
        ballast.write_bytes(bytes(status.f_bavail * status.f_frsize))
        yield
        ballast.unlink()


@contextmanager
def served_from_a_small_disk(root, *command):
    """The folder keeps its path, and afterwards holds what the command had written."""
    if not shutil.which("unshare") or subprocess.run([*_PRIVATELY, _MOUNT, root], capture_output=True).returncode:
        pytest.skip("this user cannot mount a tmpfs")
    copy = shutil.copytree(root, root.with_name("before-the-small-disk"), symlinks=True)
    script = f'{_MOUNT} && cp -a "$1/." "$0" && shift && exec "$@"'
    line = [*_PRIVATELY, script, root, copy, sys.executable, "-m", "mircaps_cli", *command, "--no-browser"]
    with subprocess.Popen([*line, "--root", root], stdout=subprocess.PIPE, text=True) as process:
        try:
            url = next(said.split()[-1] for said in process.stdout if "http://" in said)
            yield (disk := SmallDisk(url, Path(f"/proc/{process.pid}/root{root}")))
            # Stopped, so that it does not rewrite shards while they are copied.
            process.send_signal(signal.SIGSTOP)
            shutil.rmtree(copy)
            shutil.copytree(disk.root, copy, symlinks=True)
        finally:
            process.kill()
    shutil.rmtree(root)
    copy.rename(root)
