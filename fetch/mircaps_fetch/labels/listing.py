"""Label files that list many images by name, and which image of the tree each name means."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from mircaps_core.errors import MircapsError
from mircaps_core.report import Report
from mircaps_fetch.labels.model import Box, Labelled, Picture, classes_of
from mircaps_fetch.labels.pairing import MISSING_IMAGE, Namesakes, folded, images_in, place_of
from mircaps_fetch.tree import Member

_SPLIT = re.compile(r"(?<![a-z])(?:train|val|test)")


class Listing(NamedTuple):
    """What one file says of one image."""

    file: Member
    file_name: str
    image: Picture


class Listings:
    """`found` is by the image's path. One that several files list takes its boxes from the first."""

    def __init__(self, members: Sequence[Member], report: Report) -> None:
        self.images, self._report = images_in(members), report
        self.found: dict[str, Listing] = {}
        self._by_name = defaultdict(list)
        for image in self.images:
            self._by_name[folded(image.name)].append(image)
        self._namesakes = Namesakes[Member](lambda member: member.directory)

    def has(self, file_name: str) -> bool:
        return _base_name(file_name) in self._by_name

    def locate(self, file_name: str, file: Member) -> Member | None:
        """An image that is missing is reported."""
        name = _base_name(file_name)
        if not (namesakes := self._by_name.get(name)):
            self._report.add(MISSING_IMAGE, file_name, file.path)
            return None
        if len(namesakes) > 1:
            namesakes = self._likeliest(name, file_name, file)
        if len(namesakes) == 1:
            return namesakes[0]
        best, second = sorted(namesakes, key=lambda member: _fit(member, file_name, file), reverse=True)[:2]
        if _fit(best, file_name, file) == _fit(second, file_name, file):
            raise MircapsError(
                f"{file.path} lists {file_name}, which could be {best.path} or {second.path}. "
                "Put each label file beside its images, or write the directory into the image's name."
            )
        return best

    def _likeliest(self, name: str, file_name: str, file: Member) -> list[Member]:
        """Those namesakes among which `_fit` finds its best, without a look at the others."""
        everyone = self._by_name[name]
        for parts in (place_of(_directory_of(file_name)), _around(file)):
            if (placed := self._namesakes.placed_in(parts, name, everyone)) is not None:
                return placed or everyone
        return everyone

    def add(self, listing: Listing) -> None:
        path = listing.image.member.path
        self.found[path] = self._better(self.found[path], listing) if path in self.found else listing

    def _better(self, first: Listing, second: Listing) -> Listing:
        """Listings of different splits or directories mean different images, and only one of those is here."""
        member = first.image.member
        one, other = (
            {*place_of(_directory_of(each.file_name)), *_SPLIT.findall(each.file.path.lower())}
            for each in (first, second)
        )
        if one <= other or other <= one or first.image.boxes == second.image.boxes:
            self._report.add("label skipped: the image is listed twice", member.path, second.file.path)
            return second if first.image.boxes is None else first
        fits = [_fit(member, each.file_name, each.file) for each in (first, second)]
        if fits[0] == fits[1]:
            raise MircapsError(
                f"{member.path} could be {first.file_name} of {first.file.path} or {second.file_name} of "
                f"{second.file.path}, whose boxes differ. Put the images in a directory named as theirs, or give the "
                "right file with --labels."
            )
        kept, absent = (first, second) if fits[0] > fits[1] else (second, first)
        self._report.add(MISSING_IMAGE, absent.file_name, absent.file.path)
        return kept


class Entry(NamedTuple):
    """One image of a label file. `other_names` are tried where no image has the `file_name`."""

    file_name: str
    boxes: list[Box] | None
    size: tuple[float, float] | None = None
    other_names: Sequence[str] = ()


def read_listed(
    format: str,
    members: Sequence[Member],
    files: Sequence[Member],
    entries_of: Callable[[Member], Iterable[Entry]],
    report: Report,
) -> Labelled:
    """These formats leave out images that nobody has labelled, so such an image stays, without labels."""
    listings = Listings(members, report)
    for file in files:
        for entry in entries_of(file):
            name = next(filter(listings.has, (entry.file_name, *entry.other_names)), entry.file_name)
            if member := listings.locate(name, file):
                listings.add(Listing(file, name, Picture(member, entry.boxes, declared_size=entry.size)))
    if not listings.found:
        what = f"{files[0].path} lists none of the images" if files else f"There is no {format} file"
        raise MircapsError(f"{what}. Give the labels of these images with --labels, or --format images for none.")
    images = [
        listings.found[member.path].image if member.path in listings.found else Picture(member)
        for member in listings.images
    ]
    for image in images:
        if image.boxes is None:
            report.add("image kept without labels: the label file has none for it", image.member.path)
    return Labelled(format, images, classes_of(images))


def _fit(member: Member, file_name: str, file: Member) -> tuple[int, ...]:
    """How well the image's directory fits the name as written, then the label file's place and name."""
    own, written, around = set(place_of(member.directory)), set(place_of(_directory_of(file_name))), _around(file)
    return len(own & written), len(own & around), -len(own - around - written), file_name.endswith(member.name)


def _around(file: Member) -> set[str]:
    return {*place_of(file.directory), *place_of(re.sub(r"[_.-]", "/", file.stem))}


def _base_name(file_name: str) -> str:
    return folded(file_name.replace("\\", "/").strip().rpartition("/")[2])


def _directory_of(file_name: str) -> str:
    return file_name.replace("\\", "/").strip().rpartition("/")[0]
