"""What the Hub stand-in keeps: repositories of commits, and large files by LFS or in a real Xet store."""

import hashlib
import tempfile
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Entry:
    """A file of a commit. `kind` is `regular`, `sha256` (LFS) or `xet`."""

    kind: str
    oid: str
    size: int


@dataclass
class Commit:
    id: str
    files: dict
    summary: str
    description: str = ""


@dataclass
class PullRequest(Commit):
    base: dict = field(default_factory=dict)
    status: str = "draft"


@dataclass
class Repo:
    private: bool
    gated: object = False
    commits: list = field(default_factory=list)
    tags: dict = field(default_factory=dict)
    tag_messages: dict = field(default_factory=dict)
    pull_requests: list = field(default_factory=list)

    def at(self, revision):
        if revision.startswith("refs/pr/"):
            return self.pull_requests[int(revision.rpartition("/")[2]) - 1]
        wanted = self.commits[-1].id if revision == "main" else self.tags.get(revision, revision)
        return next((commit for commit in self.commits if commit.id == wanted), None)

    def append(self, files, summary, description=""):
        identity = hashlib.sha1(repr((id(self), len(self.commits), files)).encode()).hexdigest()
        self.commits.append(Commit(identity, files, summary, description))
        return identity


class Store:
    def __init__(self, directory):
        self.blobs, self.xet = Path(directory, "blobs"), Path(directory, "xet")
        self.blobs.mkdir(parents=True)
        self.xet.mkdir()

    @property
    def xet_url(self):
        return f"local://{self.xet}"

    def xet_bytes(self):
        """The size of all chunks that Xet clients have sent."""
        return sum(path.stat().st_size for path in self.xet.rglob("*") if path.is_file() and "xorb" in path.parent.name)

    def put_regular(self, content):
        oid = hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()
        (self.blobs / oid).write_bytes(content)
        return Entry("regular", oid, len(content))

    def path(self, entry):
        """A Xet file is put together from its chunks by the real client, when it is first asked for."""
        path = self.blobs / entry.oid
        if entry.kind == "xet" and not path.exists():
            import hf_xet

            with tempfile.TemporaryDirectory(dir=self.blobs) as scratch:
                access = {"endpoint": self.xet_url, "token": "xet", "token_expiry_unix_secs": 2**33}
                with hf_xet.XetSession().new_file_download_group(**access) as group:
                    group.start_download_file(hf_xet.XetFileInfo(entry.oid, entry.size), f"{scratch}/file")
                Path(scratch, "file").replace(path)
        return path
