"""What the user asked for a source, and what the manifest remembers of an earlier fetch."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace

from mircaps_core.arguments import File
from mircaps_core.catalogue import CATALOGUE, IN_PAPER
from mircaps_core.errors import MircapsError
from mircaps_core.folder.manifest import SourceEntry
from mircaps_core.folder.store import digest
from mircaps_fetch.release import JoinSettings
from mircaps_fetch.sources import SOURCES
from mircaps_fetch.sources.declaration import fits
from mircaps_fetch.tables.headers import squeezed


class Given(msgspec.Struct, frozen=True):
    """A user's file or folder. `stamp` changes when it does."""

    path: str
    stamp: str


class FetchRequest(msgspec.Struct, frozen=True, omit_defaults=True):
    """A default means that nothing was said."""

    release: Given | None = None
    archives: tuple[Given, ...] = ()
    upstream: bool = False
    join: JoinSettings = JoinSettings()

    @property
    def release_path(self) -> str | None:
        return self.release.path if self.release else None

    def over(self, former: "FetchRequest") -> "FetchRequest":
        """This request, with what it leaves unsaid taken from an earlier one, as far as its files are still there."""
        release = former.release if former.release and os.path.exists(former.release.path) else None
        archives = former.archives if all(os.path.exists(each.path) for each in former.archives) else ()
        return FetchRequest(
            self.release or release,
            self.archives or archives,
            self.upstream or former.upstream or bool(former.archives and not archives),
            _overlaid(self.join, former.join),
        )


class Fetched(msgspec.Struct):
    """Kept in the source's `facts`, under `fetch`."""

    request: FetchRequest
    # `release`, `archive`, or the page of the host.
    images_from: str = msgspec.field(name="pictures_from")
    # False while many of the release's images are lacking.
    complete: bool
    # Whether nothing is left that another option, or another try, could join.
    final: bool = msgspec.field(name="settled")
    by_order: int

    def satisfies(self, request: FetchRequest, *, named: bool) -> bool:
        """Whether fetching again would change nothing.

        A source that was not `named` and joined fully is not redone for options that were meant for another.
        """
        former, join = self.request, _overlaid(request.join, self.request.join)
        same_order = (join.box_order or "certain") == (former.join.box_order or "certain")
        same_reading = replace(join, box_order=None) == replace(former.join, box_order=None)
        return (
            self.complete
            and request.release in (None, former.release)
            and request.archives in ((), former.archives)
            and not (request.upstream and self.images_from == "release")
            and (same_order or not self.by_order)
            and (same_reading or (self.final and not named))
        )


def fetched(entry: SourceEntry | None) -> Fetched | None:
    if entry is None or entry.kind != "paper" or "fetch" not in entry.facts:
        return None
    return msgspec.convert(entry.facts["fetch"], Fetched)


def given(path: File, option: str, root: Path) -> Given:
    found = Path(path).expanduser().resolve()
    if not found.exists():
        raise MircapsError(f"There is no file or folder {found}. Check the path after {option}.")
    files = [str(found)] if found.is_file() else []
    for parent, directories, names in os.walk(found):
        directories[:] = sorted(name for name in directories if Path(parent, name) != root)
        files += (os.path.join(parent, name) for name in sorted(names))
    stamps = [(status.st_size, status.st_mtime_ns) for status in map(os.lstat, files)]
    return Given(str(found), digest(stamps))


def source_names(asked: Iterable[str]) -> list[str]:
    """In the paper's order; all 13 if none is asked for. The paper's folder names and titles are understood too."""
    known = {squeezed(alias): name for name, facts in CATALOGUE.items() for alias in (name, facts.folder, facts.title)}
    asked = list(asked)
    if unknown := [name for name in asked if squeezed(name) not in known]:
        raise MircapsError(f"There is no source named {unknown[0]!r}. The sources: {', '.join(CATALOGUE)}.")
    chosen = {known[squeezed(name)] for name in asked}
    return [name for name in CATALOGUE if name in (chosen if asked else IN_PAPER)]


def archives_by_source(archives: Sequence[Given], names: Sequence[str]) -> dict[str, tuple[Given, ...]]:
    """With several sources, each archive goes to the one that its file name shows."""
    found: dict[str, tuple[Given, ...]] = dict.fromkeys(names, ())
    for archive in sorted(set(archives), key=lambda each: each.path):
        file = Path(archive.path).name
        owners = [name for name in names if len(names) == 1 or fits(file, (*SOURCES[name].archive_names, f"{name}*"))]
        if len(owners) != 1:
            raise MircapsError(
                f"The name {file} does not show which of the chosen sources it is. Fetch that source by itself: "
                f"mircaps fetch SOURCE --archive {file}"
            )
        found[owners[0]] += (archive,)
    return found


def _overlaid(new: JoinSettings, old: JoinSettings) -> JoinSettings:
    unsaid = asdict(JoinSettings())
    return replace(old, **{name: value for name, value in asdict(new).items() if value != unsaid[name]})
