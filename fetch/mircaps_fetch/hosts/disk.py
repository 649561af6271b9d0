"""Downloads on disk: where they may go, the notes beside them, and the `.part` file that survives a kill."""

import hashlib
import json
import os
import threading
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

from mircaps_core.errors import MircapsError, full_disk_behind
from mircaps_core.progress import Advance
from mircaps_fetch.hosts.client import Client
from mircaps_fetch.hosts.link import Link
from mircaps_fetch.space import require_space

Span = tuple[int, int]

_SECONDS_BETWEEN_SAVES = 0.5
_HASH_STEP = 8 << 20


def path_inside(folder: Path, name: str) -> Path:
    """The place in `folder` for a name that a host or an archive gave. A name that would leave it is refused."""
    # Windows rules are the stricter ones: both slashes separate, and a drive makes a path absolute.
    given = PureWindowsPath(name)
    escapes = given.anchor or not given.parts or any(not part.strip(". ") for part in given.parts)
    if escapes or any(character < " " for character in name) or (os.name == "nt" and ":" in name):
        raise MircapsError(
            f"The host offers a file named {name!r}, which is not a plain path inside {folder}. "
            "It was not written. Please report this."
        )
    return folder.joinpath(*given.parts)


@contextmanager
def explain_disk_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if full_disk_behind(error):
            raise  # as a MircapsError it would pass for the host's failure, and another copy would be fetched
        raise MircapsError(
            f"Could not write {path}: {error.strerror or error}. Fix that and run the same command again; it resumes."
        ) from error


def read_note(path: Path) -> dict[str, Any]:
    """A small record kept beside a download. One that is missing or damaged is empty, which only costs time."""
    try:
        note = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return note if isinstance(note, dict) else {}


def write_note(path: Path, note: Mapping[str, object]) -> None:
    draft = with_ending(path, ".new")
    draft.write_text(json.dumps(note), encoding="utf-8")
    draft.replace(path)


def with_ending(path: Path, ending: str) -> Path:
    return path.with_name(path.name + ending)


class PartFile:
    """`TARGET.part`, and beside it a note of which spans have arrived from which version of the file.

    What an earlier run left is used only if it had the same `version`; None means that nothing can vouch for it.
    """

    def __init__(self, target: Path, size: int, version: str | None, algorithm: str | None = None) -> None:
        self.path = with_ending(target, ".part")
        self._note_path = with_ending(target, ".part.json")
        self._size, self._version, self._algorithm = size, version, algorithm
        self._lock = threading.Lock()
        self._saved_at = time.monotonic()
        note = read_note(self._note_path)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if version and note.get("version") == version and self.path.exists() and self.path.stat().st_size == size:
            self._begin(dict(note["arrived"]))
            # A disk without sparse files has already given the whole size.
            allotted = getattr(self.path.stat(), "st_blocks", size) * 512
            require_space(self.path.parent, min(self.missing_bytes(), size - allotted), target.name)
        else:
            self.empty()

    def empty(self) -> None:
        self.remove()
        require_space(self.path.parent, self._size, self.path.stem)
        with self.path.open("wb") as file:
            file.truncate(self._size)
        self._begin({})

    def remove(self) -> None:
        self._note_path.unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)

    def _begin(self, arrived: dict[int, int]) -> None:
        self._arrived = arrived  # start -> end
        self._hash = hashlib.new(self._algorithm, usedforsecurity=False) if self._algorithm else None
        self._hashed = 0

    def missing(self) -> list[Span]:
        gaps, position = [], 0
        for start, end in [*self._spans(), (self._size, self._size)]:
            if start > position:
                gaps.append((position, start))
            position = max(position, end)
        return gaps

    def missing_bytes(self) -> int:
        return sum(end - start for start, end in self.missing())

    def fill_in_ranges(self, client: Client, link: Link, advance: Advance, offset: int = 0) -> None:
        """Fetch what is missing, in parallel. Our first byte is byte `offset` of the link."""
        step = link.request_size(self.missing_bytes())
        pieces = [(at, min(at + step, end)) for start, end in self.missing() for at in range(start, end, step)]

        def fetch(client: Client, piece: Span) -> None:
            self._write(piece[0], link.read(client, offset + piece[0], offset + piece[1]), advance)

        try:
            client.map(fetch, pieces, workers=link.connections, meanwhile=self._keep_up)
        finally:
            self._save()

    def fill_from_start(self, client: Client, link: Link, advance: Advance) -> None:
        """For a host without ranges, where each try starts again."""

        def attempt(client: Client) -> None:
            advance(-sum(end - start for start, end in self._spans()))
            self.empty()
            self._write(0, link.read_whole(client), advance, in_order=True)
            os.truncate(self.path, self._arrived[0])

        client.retry(attempt)
        self._save()

    def checksum(self, client: Client) -> str | None:
        while self._hash_more():
            client.raise_if_stopped()
        return f"{self._algorithm}:{self._hash.hexdigest()}" if self._hash else None

    def _write(
        self, start: int, chunks: Generator[bytes, None, None], advance: Advance, *, in_order: bool = False
    ) -> None:
        with closing(chunks), self.path.open("r+b") as file:
            file.seek(start)
            for chunk in chunks:
                file.write(chunk)
                file.flush()
                with self._lock:
                    self._arrived[start] = file.tell()
                if in_order and self._hash:
                    self._hash.update(chunk)
                    self._hashed += len(chunk)
                advance(len(chunk))

    def _spans(self) -> list[Span]:
        with self._lock:
            return sorted(self._arrived.items())

    def _keep_up(self) -> bool:
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self._save()
        return self._hash_more()

    def _hash_more(self) -> bool:
        """Hash a little more of the unbroken beginning, while it is still in the page cache."""
        unbroken = 0
        for start, end in self._spans():
            if start <= unbroken:
                unbroken = max(unbroken, end)
        if self._hash is None or unbroken <= self._hashed:
            return False
        with self.path.open("rb") as file:
            file.seek(self._hashed)
            block = file.read(min(unbroken - self._hashed, _HASH_STEP))
        self._hash.update(block)
        self._hashed += len(block)
        return len(block) == _HASH_STEP

    def _save(self) -> None:
        spans = self._spans()
        # The bytes reach the disk before the note that claims them, in case the power fails.
        with self.path.open("r+b") as file:
            os.fsync(file.fileno())
        write_note(self._note_path, {"version": self._version, "arrived": spans})
        self._saved_at = time.monotonic()
