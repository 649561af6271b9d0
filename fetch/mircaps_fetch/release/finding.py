"""Finding a source's files in the authors' release, opening no more of it than that takes."""

import re
import threading
from collections.abc import Collection
from pathlib import Path

from mircaps_core.catalogue import RELEASE_RECORD, SourceFacts
from mircaps_core.errors import MircapsError
from mircaps_core.progress import format_bytes
from mircaps_core.report import Report
from mircaps_fetch.hosts import ZENODO, Invenio
from mircaps_fetch.release.layout import SourceFiles, by_owner, paper_name, sort_files
from mircaps_fetch.shelf import Downloads, Shelf, is_archive, without_archive_ending
from mircaps_fetch.sources.reading import describe
from mircaps_fetch.tree import Member

RECORD = Invenio(ZENODO, RELEASE_RECORD)

_LIKELY = re.compile(r"mircaps|data|caption|annotation|image|label", re.IGNORECASE)
_UNLIKELY = re.compile(r"code|script|model|weight|checkpoint", re.IGNORECASE)
_DEEPEST_NESTING = 3


class Finder:
    """`path` is a copy on disk; None is the record on Zenodo. Safe to use from several threads."""

    def __init__(self, path: Path | None, downloads: Downloads) -> None:
        self._path, self._downloads = path, downloads
        self._shared = Shelf(downloads, "release", Report())
        self._lock = threading.Lock()
        self._listed = False
        self._owned: dict[str | None, list[Member]] = {}
        # Archives that are named after no source, with how deep they lie. Any of them may hold any source.
        self._unopened: list[tuple[Member, int]] = []
        self._in_shared_archives: set[str] = set()
        self._failures: list[Exception] = []
        self._seen: list[Member] = []
        self.top: list[Member] = []

    def find(self, facts: SourceFacts, shelf: Shelf, *, images: bool) -> SourceFiles:
        """With `pictures`, archives of this source alone are fetched whole, so that their checksums are verified."""
        members: list[Member] = []
        taken = 0
        while True:
            new = self._more(facts.name, taken)
            taken += len(new)
            members += self._opened(new, shelf, in_part=not images)
            found = sort_files(facts, members)
            has_boxes = found.labels and (found.images or not images)
            if not new or (found.captions and found.region_captions and (facts.restricted or has_boxes)):
                break
        # What could not be opened may be the very thing that is lacking.
        if self._failures and not new and not (found.captions and found.region_captions and facts.restricted):
            raise self._failures[0]
        if not found.captions:
            raise MircapsError(
                f"The release has no file like {paper_name(facts, 'global')}. It holds: {describe(self._seen)}. "
                f"Of {facts.folder}: {describe(members)}. Unpack it, name the files as in the paper "
                f"({facts.folder}/ with images/, labels/ and the CSVs), and give that folder with --release PATH."
            )
        return found

    def close(self, settled: Collection[str] | None) -> list[str]:
        self._shared.close()
        if settled is None:
            return []
        if (waiting := self._in_shared_archives - set(settled)) and (size := self._shared.fetched_bytes):
            return [
                f"{format_bytes(size)} of the release stay in {self._shared.directory}, because they also hold "
                f"{', '.join(sorted(waiting))}. Delete that folder if you do not need them."
            ]
        self._shared.discard()
        return []

    def _more(self, name: str, taken: int) -> list[Member]:
        """The source's members after the first `taken`. Shared archives are opened until there are some."""
        with self._downloads.client.holding(self._lock):
            while len(self._owned.get(name, ())) == taken and (self._unopened or not self._listed):
                try:
                    self._open_next()
                except (MircapsError, OSError) as error:
                    self._failures.append(error)
            return self._owned.get(name, [])[taken:]

    def _open_next(self) -> None:
        if self._listed:
            archive, depth = self._unopened.pop()
            members = self._shared.inside(archive, without_archive_ending(archive.path), in_part=True)
        else:
            self._listed, depth = True, 0
            members = self.top = self._list()
        self._seen += members
        for owner, own in by_owner(members).items():
            if owner:
                self._owned.setdefault(owner, []).extend(own)
                self._in_shared_archives |= {owner} if depth else set()
            elif depth < _DEEPEST_NESTING:
                self._unopened += [(member, depth + 1) for member in own if _may_hold_data(member)]
        self._unopened.sort(key=lambda item: (bool(_LIKELY.search(item[0].name)), -item[0].size))

    def _list(self) -> list[Member]:
        if self._path is None:
            try:
                return self._shared.on_host(RECORD.files(self._downloads.client))
            except MircapsError as error:
                raise type(error)(
                    f"The release could not be listed. {error}\nYou can also download it with a browser from "
                    f"{RECORD.page} and give it with --release PATH."
                ) from None
        return self._shared.on_disk(self._path, without_archive_ending(self._path.name))

    def _opened(self, members: list[Member], shelf: Shelf, *, in_part: bool, depth: int = 0) -> list[Member]:
        files = [member for member in members if not is_archive(member.name)]
        archives = [member for member in members if is_archive(member.name) and depth < _DEEPEST_NESTING]
        for archive in archives:
            inner = shelf.inside(archive, without_archive_ending(archive.path), in_part=in_part)
            own = [member for owner, each in by_owner(inner).items() if owner for member in each]
            files += self._opened(own, shelf, in_part=in_part, depth=depth + 1)
        return files


def _may_hold_data(member: Member) -> bool:
    return is_archive(member.name) and not (_UNLIKELY.search(member.name) and "data" not in member.name.lower())
