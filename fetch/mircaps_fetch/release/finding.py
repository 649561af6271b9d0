"""Finding a source's files in the release by the paper's naming (its section 2.4), opening no more than that takes."""

import re
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from mircaps_core.catalogue import CATALOGUE, RELEASE_RECORD, SourceFacts
from mircaps_core.errors import MircapsError
from mircaps_core.progress import format_bytes
from mircaps_core.report import Report
from mircaps_fetch.download_cache import DownloadCache, Downloads, is_archive, without_archive_ending
from mircaps_fetch.hosts import ZENODO, Invenio
from mircaps_fetch.labels import yolo
from mircaps_fetch.labels.pairing import images_in
from mircaps_fetch.sources.reading import describe
from mircaps_fetch.tree import Member

_GAP = r"[\W_]*"
_TABLES = (".csv", ".tsv", ".jsonl")
_LEVELS = {"region": re.compile(r"^(?!.*global).*(?:region|crop|object|box)"), "image": re.compile(r"global|image|img")}
_NOT_DATA = re.compile(r"(?:^|[\W_])(?:crop(?:s|ped)?|regions?|code|scripts?)(?:$|[\W_])")

RECORD = Invenio(ZENODO, RELEASE_RECORD)

_LIKELY = re.compile(r"mircaps|data|caption|annotation|image|label", re.IGNORECASE)
_UNLIKELY = re.compile(r"code|script|model|weight|checkpoint", re.IGNORECASE)
_DEEPEST_NESTING = 3


def _pattern(facts: SourceFacts) -> re.Pattern[str]:
    """The number and the name anywhere, as in `MIRCaps_2_DFire`; without the number, the name must come first."""
    number, *words = facts.folder.lower().split("_")
    name, own_name = _GAP.join("".join(words)), _GAP.join(facts.name.split("_"))
    return re.compile(rf"(?:(?<![a-z0-9])0?{number}{_GAP}|^)(?:{name}|{own_name})(?![a-z])")


_PATTERNS = {name: _pattern(facts) for name, facts in CATALOGUE.items()}


@lru_cache(maxsize=4096)
def _named(text: str) -> str | None:
    return next((name for name, pattern in _PATTERNS.items() if pattern.search(text.lower())), None)


@lru_cache(maxsize=4096)
def _owner_of_directory(directory: str) -> tuple[str | None, str]:
    """The source that the innermost named directory is, and the path below it."""
    parts = directory.split("/")
    for at in reversed(range(len(parts))):
        if owner := _named(parts[at]):
            # `crops/dfire` and `2_DFire/region_crops` hold no images of the dataset.
            beside = [*parts[max(0, at - 1) : at] * (not parts[at][0].isdecimal()), *parts[at:]]
            return (None if _NOT_DATA.search("/".join(beside).lower()) else owner), "/".join([*parts[at + 1 :], ""])
    return None, ""


def by_owner(members: Iterable[Member]) -> dict[str | None, list[Member]]:
    """Each source's members; those of no source are under None."""
    owned = defaultdict(list)
    for member in members:
        by_name = member.suffix in _TABLES or is_archive(member.name)
        owner = (_named(member.name) if by_name else None) or _owner_of_directory(member.directory)[0]
        if not (owner and is_archive(member.name) and _holds_no_data(member.name.lower())):
            owned[owner].append(member)
    return dict(owned)


def _holds_no_data(archive_name: str) -> bool:
    return "caption" not in archive_name and _NOT_DATA.search(archive_name) is not None


@dataclass
class ReleaseFiles:
    captions: Member | None = None
    region_captions: Member | None = None
    metadata: list[Member] = field(default_factory=list)
    images: list[Member] = field(default_factory=list)
    labels: list[Member] = field(default_factory=list)


def sort_files(facts: SourceFacts, members: Sequence[Member]) -> ReleaseFiles:
    """One source's members by what they are. Paths start below its directory, so they do not depend on the packing."""
    # A file may be there twice, loose and in an archive. One of another size is no such copy.
    tables = {(member.name.lower(), member.size): member for member in members if member.suffix in _TABLES}
    by_level = defaultdict(list)
    found = ReleaseFiles()
    for (name, _), member in tables.items():
        if "caption" not in name:
            found.metadata += [member] if _named(name) else []
        elif level := next((level for level, words in _LEVELS.items() if words.search(name)), None):
            by_level[level].append(member)
    found.captions = _the_one(facts, "global", by_level["image"])
    found.region_captions = _the_one(facts, "region", by_level["region"])
    below = {
        path: member._replace(path=path)
        for member in members
        if member.suffix not in _TABLES and (path := _owner_of_directory(member.directory)[1] + member.name)
    }
    files = [below[path] for path in sorted(below)]
    found.images, found.labels = images_in(files), yolo.label_files(files)
    return found


def paper_name(facts: SourceFacts, level: str) -> str:
    return f"{facts.folder.lower()}_{level}_captions.csv"


def _the_one(facts: SourceFacts, level: str, candidates: list[Member]) -> Member | None:
    exact = [member for member in candidates if member.name.lower() == paper_name(facts, level)]
    if len(candidates) > 1 and len(exact) != 1:
        raise MircapsError(
            f"The release has several files that could hold the {level} captions of {facts.name}: "
            f"{', '.join(member.path for member in candidates)}. In a copy of it, keep or merge them as one "
            f"{paper_name(facts, level)}, and give that copy with --release PATH."
        )
    return next(iter(exact or candidates), None)


class Finder:
    """`path` is a copy on disk; None is the record on Zenodo. Safe to use from several threads."""

    def __init__(self, path: Path | None, downloads: Downloads) -> None:
        self._path, self._downloads = path, downloads
        self._shared = DownloadCache(downloads, "release", Report())
        self._lock = threading.Lock()
        self._listed = False
        self._owned: dict[str | None, list[Member]] = {}
        # Archives that are named after no source, with how deep they lie. Any of them may hold any source.
        self._unopened: list[tuple[Member, int]] = []
        self._in_shared_archives: set[str] = set()
        self._failures: list[Exception] = []
        self._seen: list[Member] = []
        self.top: list[Member] = []

    def find(self, facts: SourceFacts, cache: DownloadCache, *, images: bool) -> ReleaseFiles:
        """With `images`, archives of this source alone are fetched whole, so that their checksums are verified."""
        members: list[Member] = []
        taken = 0
        while True:
            new = self._more(facts.name, taken)
            taken += len(new)
            members += self._opened(new, cache, in_part=not images)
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

    def close(self, final: Collection[str] | None) -> list[str]:
        self._shared.close()
        if final is None:
            return []
        if (waiting := self._in_shared_archives - set(final)) and (size := self._shared.fetched_bytes):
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

    def _opened(self, members: list[Member], cache: DownloadCache, *, in_part: bool, depth: int = 0) -> list[Member]:
        files = [member for member in members if not is_archive(member.name)]
        archives = [member for member in members if is_archive(member.name) and depth < _DEEPEST_NESTING]
        for archive in archives:
            inner = cache.inside(archive, without_archive_ending(archive.path), in_part=in_part)
            own = [member for owner, each in by_owner(inner).items() if owner for member in each]
            files += self._opened(own, cache, in_part=in_part, depth=depth + 1)
        return files


def _may_hold_data(member: Member) -> bool:
    return is_archive(member.name) and not (_UNLIKELY.search(member.name) and "data" not in member.name.lower())
