"""Which labels belong to which image: a file for each, or files that list many by name."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Generic, NamedTuple, TypeVar

from mircaps_core.errors import MircapsError
from mircaps_core.images.reading import IMAGE_SUFFIXES
from mircaps_core.report import Report
from mircaps_core.splits import split_named_in
from mircaps_fetch.labels.model import Box, Labelled, LabelledImage, classes_of
from mircaps_fetch.tree import Member, Unreadable

MISSING_LABEL = "image dropped: no label file"
SHARED_LABEL = "image kept without labels: another image has its stem, and so its label file"
UNREADABLE_LABEL = "image dropped: its label file is unreadable"
MISSING_IMAGE = "label skipped: its image is missing"
# LabelMe's files hold their image too.
LARGEST_LABEL = 50_000_000

T = TypeVar("T")

_ROLE_DIRECTORIES = frozenset((
    "images", "image", "imgs", "img", "jpegimages", "pictures", "photos", "frames", "labels", "label", "annotations",
    "annotation", "anns", "ann", "xml", "xmls", "txt", "yolo", "voc", "captions", "text", "texts",
))  # fmt: skip
_IMAGE_SUFFIXES = tuple(IMAGE_SUFFIXES)
_VOC_MASKS = ("segmentationclass", "segmentationobject")
_MASK_DIRECTORY = re.compile(r"(?i)(^|/)(\w*masks|labels|annotations?|segmentations?|gt|panoptic\w*)(/|$)")
# Label Studio gives an uploaded file such a prefix, and takes all but letters, digits, `_`, `-` and `.` from its name.
_UPLOAD_PREFIX = re.compile(r"[0-9a-f]{8}(?:-|__)(?=.)")


def folded(name: str) -> str:
    """Equal for names that differ only in letter case or in how accents are stored."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def images_in(members: Sequence[Member]) -> list[Member]:
    images = (member for member in members if member.path.lower().endswith(_IMAGE_SUFFIXES))
    return [
        each
        for each in images
        if "segmentation" not in each.path.lower() or not each.directory.lower().endswith(_VOC_MASKS)
    ]


def class_directories(images: Sequence[Member]) -> set[str]:
    """The names of the directories that sort the images, as in `train/cat/1.jpg`, if they may be classes."""
    directories = {image.directory for image in images}
    names = {directory.rpartition("/")[2] for directory in directories}
    is_sorted = len(names) > 1 and len({directory.count("/") for directory in directories}) == 1 and "" not in names
    return names if is_sorted and not all(map(split_named_in, names)) else set()


def beside_images(members: Sequence[Member], suffix: str) -> list[Member]:
    """The files of this kind that are named after an image."""
    if not (files := [member for member in members if member.path.lower().endswith(suffix)]):
        return []
    images = images_in(members)
    names, stems = {folded(image.stem) for image in images}, [folded(file.stem) for file in files]
    if names.issuperset(stems):
        return files
    uploads = _Uploads(names := names | {folded(image.name) for image in images})
    return [file for file, stem in zip(files, stems, strict=True) if uploads.original(stem) in names]


def leave_out_mask_files(labelled: Labelled) -> None:
    """A PNG in a directory of masks, named after another image, is no row. The summary names it as unread."""
    bare = (image.member for image in labelled.images if image.boxes is None and image.member.suffix == ".png")
    if suspects := {member.path for member in bare if _MASK_DIRECTORY.search(member.directory)}:
        stems = {folded(image.member.stem) for image in labelled.images if image.member.path not in suspects}

        def is_a_mask(member: Member) -> bool:
            starts = (folded(member.stem[: end.start()]) for end in re.finditer(r"[_.-]|$", member.stem))
            return member.path in suspects and not stems.isdisjoint(starts)

        labelled.images = [image for image in labelled.images if not is_a_mask(image.member)]


class _Uploads:
    """Finds the name that a file had before it was uploaded to Label Studio, among those that images have."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def original(self, name: str) -> str:
        """The name itself, if it is an image's or could have been several."""
        if name in self._names or not (prefix := _UPLOAD_PREFIX.match(name)):
            return name
        found = self._by_upload.get(self._uploaded(name[prefix.end() :]), [])
        return found[0] if len(found) == 1 else name

    @cached_property
    def _by_upload(self) -> dict[str, list[str]]:
        by_upload = defaultdict(list)
        for name in self._names:
            by_upload[self._uploaded(name)].append(name)
        return by_upload

    @staticmethod
    def _uploaded(name: str) -> str:
        return re.sub(r"[^-\w.]", "", name.strip().replace(" ", "_"))


@lru_cache(maxsize=4096)
def place_of(directory: str) -> tuple[str, ...]:
    """`train/images`, `images/train` and `labels/train` are the same place."""
    parts = folded(directory).split("/")
    return tuple(
        "val" if part in ("valid", "validation") else part for part in parts if part and part not in _ROLE_DIRECTORIES
    )


class Namesakes(Generic[T]):
    """Finds files of one name by their directories. The frames of a thousand clips may all be named 0001.jpg."""

    def __init__(self, directory_of: Callable[[T], str]) -> None:
        self._directory_of = directory_of
        self._by_part: dict[str, dict[str, list[T]]] = {}

    def placed_in(self, parts: Iterable[str], name: str, namesakes: Sequence[T]) -> list[T] | None:
        """Those whose place has each of these parts that any of theirs has; None if none has any."""
        if name not in self._by_part:
            self._by_part[name] = defaultdict(list)
            for each in namesakes:
                for part in set(place_of(self._directory_of(each))):
                    self._by_part[name][part].append(each)
        holders = self._by_part[name]
        if not (known := holders.keys() & set(parts)):
            return None
        fewest = min((holders[part] for part in known), key=len)
        return [each for each in fewest if known.issubset(place_of(self._directory_of(each)))]


def pair(images: Sequence[Member], labels: Sequence[Member]) -> list[Member | None]:
    """For each image, the label file with its stem in its place.

    A stem that only one image and one label have pairs across places too, unless the image's place has
    labels of its own: then its label is simply missing.
    """
    by_stem, by_place = defaultdict(list), defaultdict(list)
    uploads = _Uploads({folded(image.stem) for image in images})
    for label in labels:
        by_stem[stem := uploads.original(folded(label.stem))].append(label)
        by_place[place_of(label.directory), stem].append(label)
    namesakes: dict[str, int] = defaultdict(int)
    paired: list[Member | None] = []
    for image in images:
        place, stem = place_of(image.directory), folded(image.stem)
        namesakes[stem] += 1
        found = by_place.get((place, folded(image.name))) or by_place.get((place, stem)) or []
        exact = [label for label in found if label.stem == image.stem] if len(found) > 1 else []
        paired.append(next(iter(exact or found), None))
    labelled_places = {place_of(image.directory) for image, label in zip(images, paired, strict=True) if label}
    for at, image in enumerate(images):
        if not paired[at] and place_of(image.directory) not in labelled_places:
            stem = folded(image.stem)
            if namesakes[stem] == 1 and len(by_stem.get(stem, ())) == 1:
                paired[at] = by_stem[stem][0]
    return paired


def read_pairs(
    images: Sequence[Member], labels: Sequence[Member], read: Callable[[LabelledImage, Member], None], report: Report
) -> list[LabelledImage]:
    """`read(image, label)` fills in each image that has a label file; whatever has no partner is reported."""
    # Made first, so that none lies among the boxes, whose memory can then be given back whole: 300 MB at full size.
    result, paired = [LabelledImage(image) for image in images], pair(images, labels)
    users = Counter(label.path for label in paired if label)
    rivals: dict[str, list[Member]] = defaultdict(list)
    for member, label in zip(images, paired, strict=True):
        if label and users[label.path] > 1:
            rivals[label.path].append(member)
    for image, label in zip(result, paired, strict=True):
        if label is None:
            image.dropped = MISSING_LABEL
            continue
        if label.path in rivals and not is_meant(image.member, rivals[label.path], label):
            report.add(SHARED_LABEL, image.member.path, label.path)
            continue
        try:
            if label.size > LARGEST_LABEL:
                raise Unreadable(f"it is over {LARGEST_LABEL:,} bytes, the limit for one image's labels")
            read(image, label)
        except Unreadable as error:
            report.add("label skipped: unreadable", label.path, str(error))
            image.dropped = UNREADABLE_LABEL
    for label in labels:
        if label.path not in users:
            report.add(MISSING_IMAGE, label.path)
    return result


_SPLIT = re.compile(r"(?<![a-z])(?:train|val|test)")


def is_meant(image: Member, rivals: Sequence[Member], label: Member) -> bool:
    """Whether `a.jpg` and `a.png` have the same bytes, or their label file names just this one, as VOC's do."""
    try:
        if all(rival.size == image.size and rival.read() == image.read() for rival in rivals):
            return True
        return [rival for rival in rivals if label.holds(rival.name.encode())] == [image]
    except Unreadable:
        return False


class Listing(NamedTuple):
    """What one file says of one image."""

    file: Member
    file_name: str
    image: LabelledImage


class Listings:
    """`found` is by the image's path. One that several files list takes its boxes from the first."""

    def __init__(self, members: Sequence[Member], report: Report) -> None:
        self.images, self._report = images_in(members), report
        self.found: dict[str, Listing] = {}
        self._by_name = defaultdict(list)
        for image in self.images:
            self._by_name[folded(image.name)].append(image)
        self._namesakes = Namesakes[Member](lambda member: member.directory)
        self._uploads = _Uploads(self._by_name)

    @cached_property
    def _by_stem(self) -> dict[str, list[Member]]:
        by_stem = defaultdict(list)
        for image in self.images:
            by_stem[folded(image.stem)].append(image)
        return by_stem

    def locate(self, file_name: str, file: Member) -> Member | None:
        """An image that is missing is reported."""
        name = self._uploads.original(_base_name(file_name))
        # Open Images' and CVAT's frames of a video go without their suffix.
        if not (namesakes := self._by_name.get(name) or self._by_stem.get(name)):
            self._report.add(MISSING_IMAGE, file_name, file.path)
            return None
        if len(namesakes) > 1:
            namesakes = self._likeliest(name, namesakes, file_name, file)
        if len(namesakes) == 1:
            return namesakes[0]
        best, second = sorted(namesakes, key=lambda member: _fit(member, file_name, file), reverse=True)[:2]
        if _fit(best, file_name, file) == _fit(second, file_name, file):
            raise MircapsError(
                f"{file.path} lists {file_name}, which could be {best.path} or {second.path}. "
                "Put each label file beside its images, or write the directory into the image's name."
            )
        return best

    def _likeliest(self, name: str, everyone: list[Member], file_name: str, file: Member) -> list[Member]:
        """Those namesakes among which `_fit` finds its best, without a look at the others."""
        for parts in (place_of(_directory_of(file_name)), _around(file)):
            if (placed := self._namesakes.placed_in(parts, name, everyone)) is not None:
                return placed or everyone
        return everyone

    def add(self, listing: Listing) -> None:
        path, image = listing.image.member.path, listing.image
        image.split = image.split or split_named_in(image.member.directory) or split_named_in(listing.file.path) or ""
        self.found[path] = self._better(self.found[path], listing) if path in self.found else listing

    def _better(self, first: Listing, second: Listing) -> Listing:
        """Listings of different splits or directories mean different images, and only one of those is here."""
        member = first.image.member
        one, other = (
            {*place_of(_directory_of(each.file_name)), *_SPLIT.findall(each.file.path.lower())}
            for each in (first, second)
        )
        if one <= other or other <= one or _corners(first.image) == _corners(second.image):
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
    """One image of a label file."""

    file_name: str
    boxes: list[Box] | None
    size: tuple[float, float] | None = None
    captions: Sequence[str] = ()
    normalised: bool = False
    split: str = ""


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
            if member := listings.locate(entry.file_name, file):
                image = LabelledImage(member, entry.boxes, entry.normalised, entry.size, captions=entry.captions)
                image.split = entry.split
                listings.add(Listing(file, entry.file_name, image))
    if not listings.found:
        what = f"{files[0].path} lists none of the images" if files else f"There is no {format} file"
        raise MircapsError(f"{what}. Give the labels of these images with --labels, or --format images for none.")
    images = [
        listings.found[member.path].image if member.path in listings.found else LabelledImage(member)
        for member in listings.images
    ]
    labelled = Labelled(format, images, classes_of(images), files=files)
    leave_out_mask_files(labelled)
    for image in labelled.images:
        if image.boxes is None:
            report.add("image kept without labels: the label file has none for it", image.member.path)
    return labelled


def _corners(image: LabelledImage) -> list[tuple[object, ...]]:
    return [(box.class_name, box.x1, box.y1, box.x2, box.y2) for box in image.boxes or ()]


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
