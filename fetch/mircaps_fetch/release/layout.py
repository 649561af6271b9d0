"""Which files of the release are whose, by the paper's naming (its section 2.4)."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from mircaps_core.catalogue import CATALOGUE, SourceFacts
from mircaps_core.errors import MircapsError
from mircaps_fetch.labels import yolo
from mircaps_fetch.labels.pairing import images_in
from mircaps_fetch.shelf import is_archive
from mircaps_fetch.tree import Member

_GAP = r"[\W_]*"
_TABLES = (".csv", ".tsv", ".jsonl")
_LEVELS = {"region": re.compile(r"^(?!.*global).*(?:region|crop|object|box)"), "image": re.compile(r"global|image|img")}
_NOT_DATA = re.compile(r"(?:^|[\W_])(?:crop(?:s|ped)?|regions?|code|scripts?)(?:$|[\W_])")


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
class SourceFiles:
    captions: Member | None = None
    region_captions: Member | None = None
    metadata: list[Member] = field(default_factory=list)
    images: list[Member] = field(default_factory=list)
    labels: list[Member] = field(default_factory=list)


def sort_files(facts: SourceFacts, members: Sequence[Member]) -> SourceFiles:
    """One source's members by what they are. Paths start below its directory, so they do not depend on the packing."""
    # A file may be there twice, loose and in an archive. One of another size is no such copy.
    tables = {(member.name.lower(), member.size): member for member in members if member.suffix in _TABLES}
    by_level = defaultdict(list)
    found = SourceFiles()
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
