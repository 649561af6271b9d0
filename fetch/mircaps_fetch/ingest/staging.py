"""Reading each image once from its folder or archive: hash, header, and a copy to move into place."""

import hashlib
import os
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress

import msgspec
from xxhash import xxh3_128_hexdigest

from mircaps_core.folder.files import names_in, write_small
from mircaps_core.folder.journal import resumable
from mircaps_core.folder.manifest import FORMAT_VERSION
from mircaps_core.folder.store import Folder
from mircaps_core.images.reading import BadImage, Header, ImageTooLarge, read_header
from mircaps_fetch.ingest import SourceSpec
from mircaps_fetch.labels.model import LabelledImage
from mircaps_fetch.space import require_space
from mircaps_fetch.tree import Member, Unreadable

UNREADABLE = "image dropped: unreadable"


class Probe(msgspec.Struct, array_like=True, gc=False):
    sha256: str = ""
    header: Header = Header(0, 0, 1, False)
    dropped: str = ""
    detail: str = ""


class Staging:
    """Copies wait under `work/`, named by hash, until the tables that list them are written."""

    def __init__(self, folder: Folder, spec: SourceSpec) -> None:
        self._spec, self._root, self._images_dir = spec, folder.root, folder.images_dir(spec.name)
        self._directory = folder.work_dir(spec.name) / "staged"

    def path(self, sha256: str) -> str:
        return f"{self._directory}/{sha256}"

    def read(self, images: Sequence[LabelledImage], in_place: Container[str]) -> list[Probe]:
        """A probe for each image. Unchanged files whose hashes are `in_place` or staged are not read again."""
        members = [image.member for image in images if not image.dropped]
        prefix = f"{FORMAT_VERSION}|{self._spec.input}"  # what a header says has changed between formats
        keys = [xxh3_128_hexdigest(f"{prefix}|{each.path}|{each.stamp}".encode()) for each in members]
        staged = names_in(self._directory)
        if not staged and not in_place:
            require_space(
                self._root, sum(member.size for member in members), f"copying the images of {self._spec.name}"
            )

        def is_here(_: int, probe: Probe) -> bool:
            return probe.sha256 in in_place or probe.sha256 in staged

        def work(at: int) -> Probe:
            return self._stage(members[at], keys[at], in_place)

        journal = self._directory.with_name("read.log")
        probes = iter(resumable(journal, keys, work, Probe, f"{self._spec.name}: reading images", is_here))
        return [Probe(dropped=image.dropped) if image.dropped else next(probes) for image in images]

    def _stage(self, member: Member, key: str, in_place: Container[str]) -> Probe:
        try:
            data = member.read()
            header = read_header(data)
        except ImageTooLarge as error:
            return Probe(dropped="image dropped: too large", detail=str(error))
        except (BadImage, Unreadable) as error:
            return Probe(dropped=UNREADABLE, detail=str(error))
        sha256 = hashlib.sha256(data).hexdigest()
        if sha256 not in in_place:
            if not self._linked(member, self.path(key)):
                write_small(self.path(key), data)
            os.replace(self.path(key), self.path(sha256))
        return Probe(sha256, header)

    def _linked(self, member: Member, path: str) -> bool:
        """An image that we unpacked ourselves needs no second copy. The user's files are never linked."""
        if isinstance(member.place, str) and member.place.startswith(f"{self._directory.parent}/"):
            with suppress(OSError):
                os.link(member.place, path)
                return True
        return False

    def move_in(self, files: Iterable[tuple[str, str]]) -> None:
        """Put images, each given by its path and its file name, among the source's, and discard the rest."""
        if files:
            self._images_dir.mkdir(parents=True, exist_ok=True)
        for path, name in files:
            if path != (target := f"{self._images_dir}/{name}"):
                os.replace(path, target)
        self.discard()

    def discard(self) -> None:
        for name in names_in(self._directory):
            os.unlink(self.path(name))
