"""What a source module declares. Its licence, citation and paper counts are in `mircaps_core.catalogue`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from mircaps_core.catalogue import CATALOGUE, SourceFacts
from mircaps_core.categories import category_of
from mircaps_core.report import Report
from mircaps_fetch.hosts import Host
from mircaps_fetch.labels.model import Labelled
from mircaps_fetch.tables.headers import squeezed
from mircaps_fetch.tree import Member

Reader = Callable[[Sequence[Member], Report], Labelled]


@dataclass(frozen=True)
class Route:
    """One way to get a source's files."""

    hosts: tuple[Host, ...]
    # Read only the wanted members of its zips. They are then checked by CRC, not by the archive's checksum.
    in_part: bool = False


@dataclass(frozen=True)
class Credits:
    """Where the licence of each image is written, for images that come from the release without it."""

    host: Host
    # Takes the files of the archive, and gives those worth reading.
    files: Callable[[Sequence[Member]], list[Member]]
    # Gives the licence and the attribution by lower-case file stem.
    read: Callable[[Sequence[Member]], dict[str, tuple[str, str]]]


@dataclass(frozen=True)
class Source:
    name: str
    # Tried in order.
    routes: tuple[Route, ...]
    # What a user needs for the first route, and roughly how many bytes it brings.
    access: str
    size: int | None
    # Globs by which a file given with --archive is known to be this source's.
    archive_names: tuple[str, ...]
    read: Reader
    # Every class that its labels may hold, to its category or to "" to drop it. Any other stops the fetch.
    classes: Mapping[str, str]
    other_classes_dropped: bool = False
    # Globs of the files that `read` opens.
    label_files: tuple[str, ...] = ("*.txt", "*.yaml", "*.yml", "*.names")
    # The paper's file name for an image. Of several, the one that explains the release's names best is used.
    renamings: tuple[Callable[[Member], str], ...] = ()
    # File names are running numbers, which the authors may have dealt out anew. The last renaming never collides.
    numbered: bool = False
    hidden_bottom: int = 0
    # Ways in which the release may have named the categories wrongly, as wrong name to right name.
    confusions: tuple[Mapping[str, str], ...] = ()
    # The owner's box counts of two categories, by which a swap shows.
    box_counts: Mapping[str, int] = field(default_factory=dict)
    credits: Credits | None = None

    @property
    def facts(self) -> SourceFacts:
        return CATALOGUE[self.name]

    @property
    def categories(self) -> list[str]:
        return sorted(set(self.classes.values()) - {""})

    def category_of(self, class_name: str) -> str | None:
        """The class's category, "" if it is dropped, or None if the source should not have it."""
        for known, category in self.classes.items():
            if squeezed(known) == squeezed(class_name):
                return category
        if category_of(class_name) in self.categories:
            return category_of(class_name)
        return "" if self.other_classes_dropped else None

    def checksum_of(self, file_name: str) -> str | None:
        """The pinned checksum of the file that goes by this name."""
        pinned = (host for route in self.routes for host in route.hosts if host.checksum)
        return next((host.checksum for host in pinned if host.file_name.lower() == file_name.lower()), None)


def fits(name: str, globs: Sequence[str]) -> bool:
    return any(fnmatchcase(name.lower(), glob.lower()) for glob in globs)
