"""Whole files: reuse, resume or fetch, then verify and move into place."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mircaps_core.errors import MircapsError
from mircaps_core.progress import progress
from mircaps_fetch.hosts.client import Client
from mircaps_fetch.hosts.disk import (
    PartFile,
    explain_disk_errors,
    path_inside,
    read_note,
    with_ending,
    write_note,
)
from mircaps_fetch.hosts.link import Link
from mircaps_fetch.hosts.remote_file import RemoteFile
from mircaps_fetch.hosts.replies import NeedsUser, RangeRefused

_RECEIPT = ".receipt.json"
_MISMATCH = ".mismatch"
_target_locks: dict[Path, threading.Lock] = {}


def download(client: Client, file: RemoteFile, folder: Path, *, skip_checksum: bool = False) -> Path:
    """Give the path of `file` in `folder`, fetching what is missing of it. A finished file costs no request."""
    target = path_inside(folder, file.name)
    # Two sources may want the same archive at the same moment.
    lock = _target_locks.setdefault(target.absolute(), threading.Lock())
    with client.holding(lock), explain_disk_errors(target):
        rejected = with_ending(target, _MISMATCH)
        if target.exists() and _is_reusable(client, file, target, skip_checksum):
            return target
        if skip_checksum and rejected.exists():
            _put_in_place(rejected, target, None)
        elif file.size == 0:
            _put_in_place(PartFile(target, 0, None).path, target, file.checksum)
        else:
            rejected.unlink(missing_ok=True)
            _fetch(client, file, target, skip_checksum)
    return target


def verify_file(client: Client, path: Path, checksum: str) -> None:
    """Raise unless a user's own file has this checksum. It is only read, and nothing is written beside it."""
    algorithm = checksum.partition(":")[0]
    digest = hashlib.new(algorithm, usedforsecurity=False)
    with path.open("rb") as file, progress(f"Checking {path.name}", path.stat().st_size, in_bytes=True) as advance:
        while block := file.read(4 << 20):
            client.raise_if_stopped()
            digest.update(block)
            advance(len(block))
    if (found := f"{algorithm}:{digest.hexdigest()}") != checksum:
        raise MircapsError(
            f"{_both_hashes(str(path), checksum, found)}It may be incomplete, or another version. It was left as it "
            "is. Move it away and get it again, or add --skip-checksum to use it."
        )


def discard(path: Path) -> bool:
    """Delete a file if `download` fetched it, and say whether it did. A file that the user put there stays."""
    fetched = path.exists() and bool(_receipt(path).get("fetched"))
    if fetched:
        path.unlink()
        with_ending(path, _RECEIPT).unlink()
    return fetched


def probe(client: Client, file: RemoteFile, target: Path, *, skip_checksum: bool = False) -> Link:
    """Ask for the first bytes of a file, and refuse it at once if its size is not the expected one."""
    if file.address is None:
        steps = [f"Open {file.page} in a browser.", *file.steps, f"Save the file as {target}"]
        steps.append("Run the same command again. If you saved the file elsewhere, add --archive FILE.")
        numbered = "".join(f"\n  {number}. {step}" for number, step in enumerate(steps, 1))
        raise NeedsUser(f"{file.name} can only be downloaded with a browser:{numbered}")
    with _offering_a_browser(file, target):
        link = Link.probe(client, file.name, file.address)
    if not skip_checksum and None not in (file.size, link.size) and file.size != link.size:
        raise MircapsError(
            f"{file.name} on {file.address.host} has {link.size:,} bytes, not the expected {file.size:,}, so its owner "
            "has probably replaced it. Add --skip-checksum to take it as it is, and please report this."
        )
    return link


def _is_reusable(client: Client, file: RemoteFile, target: Path, skip_checksum: bool) -> bool:
    receipt = _receipt(target)
    if skip_checksum or (file.checksum and receipt.get("checksum") == file.checksum):
        return True
    if not file.checksum:
        if file.size in (None, target.stat().st_size):
            return True
        if receipt.get("fetched"):
            return False
        raise MircapsError(
            f"{target} has {target.stat().st_size:,} bytes, not the expected {file.size:,}. It was left as it is. "
            "Move it away and get it again, or add --skip-checksum to use it."
        )
    try:
        verify_file(client, target, file.checksum)
    except MircapsError:
        if receipt.get("fetched"):
            return False
        raise
    _write_receipt(target, target, file.checksum, fetched=bool(receipt.get("fetched")))
    return True


def _fetch(client: Client, file: RemoteFile, target: Path, skip_checksum: bool, *, try_ranges: bool = True) -> None:
    link = probe(client, file, target, skip_checksum=skip_checksum)
    expected = None if skip_checksum else file.checksum or link.checksum
    ranges = link.ranges and try_ranges
    version = (link.validator or expected) if ranges else None
    part = PartFile(target, link.size or 0, version, expected and expected.partition(":")[0])
    try:
        with progress(file.name, link.size, in_bytes=True) as advance, _offering_a_browser(file, target):
            advance((link.size or 0) - part.missing_bytes())
            (part.fill_in_ranges if ranges else part.fill_from_start)(client, link, advance)
    except RangeRefused:
        _fetch(client, file, target, skip_checksum, try_ranges=False)
        return
    found, size = part.checksum(client), part.path.stat().st_size
    if found != expected:
        rejected = part.path.replace(with_ending(target, _MISMATCH))
        part.remove()
        raise MircapsError(
            f"{_both_hashes(file.name, expected, found)}Either the transfer was damaged, or its owner has replaced "
            f"it. The download is set aside as {rejected}. Run the same command again to download it afresh, or add "
            "--skip-checksum to use it as it is."
        )
    if size != (wanted := link.size or (None if skip_checksum else file.size) or size):
        part.remove()
        raise MircapsError(f"{file.name} ended after {size:,} of {wanted:,} bytes. Run the same command again.")
    _put_in_place(part.path, target, found)
    part.remove()


@contextmanager
def _offering_a_browser(file: RemoteFile, target: Path) -> Iterator[None]:
    try:
        yield
    except RangeRefused:
        raise
    except MircapsError as error:
        advice = f"You can also get {file.name} with a browser from {file.page}, save it as {target} and run again."
        raise type(error)(f"{error}\n{advice}") from None


def _both_hashes(name: str, expected: str | None, found: str | None) -> str:
    return f"{name} does not match its checksum.\n  expected {expected}\n  found    {found}\n"


def _put_in_place(finished: Path, target: Path, checksum: str | None) -> None:
    # The receipt comes first: a kill in between must not leave our file looking like the user's.
    _write_receipt(finished, target, checksum, fetched=True)
    finished.replace(target)


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _write_receipt(content: Path, target: Path, checksum: str | None, *, fetched: bool) -> None:
    write_note(with_ending(target, _RECEIPT), {"stamp": _stamp(content), "checksum": checksum, "fetched": fetched})


def _receipt(path: Path) -> dict[str, object]:
    """What is known of a file, provided that it has not been touched since."""
    receipt = read_note(with_ending(path, _RECEIPT))
    return receipt if receipt.get("stamp") == _stamp(path) else {}
