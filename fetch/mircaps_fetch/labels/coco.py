"""COCO JSON for instances and panoptic segments, as Objects365, V3Det and LVIS use it too."""

import mmap
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from mircaps_core import masks
from mircaps_core.errors import MircapsError
from mircaps_core.images.reading import decode
from mircaps_core.lenient_json import as_list, decode_json
from mircaps_core.licences import UNKNOWN, own_licence
from mircaps_core.masks import Rle
from mircaps_core.report import Report
from mircaps_fetch.labels.json_records import Records, note_unread_fields
from mircaps_fetch.labels.model import (
    CROWD,
    MALFORMED,
    NO_OPTIONS,
    OBJECT,
    UNNAMED_CLASS,
    Box,
    Labelled,
    LabelledImage,
    ReadOptions,
    box_around,
    turned_box,
    uploader_note,
)
from mircaps_fetch.labels.outlines import spelled_out
from mircaps_fetch.labels.pairing import Listing, Listings, beside_images, folded
from mircaps_fetch.tables.headers import names_captions
from mircaps_fetch.tree import LARGEST_FILE, Member

Id = int | str | None

_NOT_LISTED = "image dropped: not in the COCO file"
# Objects365's is over the limit of other files, so on a disk it is mapped and not read.
LARGEST_COCO_FILE = 10_000_000_000

_FIELDS = {name: re.compile(rb'"%s"\s*:' % name.encode()) for name in ("images", "bbox", "categories", "caption")}
_WORTH_MAPPING = 1_000_000
_LENGTH_OF_NULL = 4


class _CocoImage(msgspec.Struct, gc=False):
    id: Id = None
    file_name: str = ""
    width: float | None = None
    height: float | None = None
    license: Id = None
    attribution: str | None = None
    flickr_url: str | None = None
    coco_url: Any = None  # LVIS has no file name but this
    caption: Any = None
    captions: Any = None
    split: Any = None
    dataset_name: Any = None


class _CocoAnnotation(msgspec.Struct, gc=False):
    id: int | float | str | None = None
    image_id: Id = None
    category_id: Id = None
    bbox: tuple[Any, ...] | None = None
    segmentation: msgspec.Raw = msgspec.Raw()
    iscrowd: bool | float | None = False
    caption: Any = None
    captions: Any = None
    segments_info: list[msgspec.Raw] | None = None
    file_name: str = ""  # of a panoptic mask
    attributes: Any = None


class _Listed(NamedTuple):
    image: LabelledImage
    box_captions: Sequence[str]


class _Named(msgspec.Struct):
    id: Id = None
    name: str | None = None
    url: str | None = None
    supercategory: Any = None


class _Dataset(msgspec.Struct):
    images: list[msgspec.Raw]
    # Decoded one at a time, so that millions of them never exist twice.
    annotations: list[msgspec.Raw] | None = None
    categories: list[_Named] = []
    licenses: list[_Named] | dict[str, Any] | str | None = None


class _UsualDataset(_Dataset, forbid_unknown_fields=True):
    info: Any = None


def find_coco(members: Sequence[Member], options: ReadOptions = NO_OPTIONS) -> list[Member]:
    """The likeliest first: keypoint files repeat the people of the instances."""
    beside = beside_images(members, ".json")
    paths = {file.path for file in beside}
    files = [member for member in members if member.suffix == ".json" and member.path not in paths]
    if empty := next((file for file in files if not file.size), None):
        raise MircapsError(f"{empty.path} is empty, as a failed export leaves it. Export it again, or delete it.")
    # Files named after images are another format's, if the first few are.
    files += beside if any(map(_is_coco, beside[:20])) else []
    files.sort(key=lambda file: (not file.name.lower().startswith("instances"), "keypoints" in file.name, file.path))
    return list(filter(_is_coco, files))


def _is_coco(file: Member) -> bool:
    """Quick, and true for damaged COCO files too, so that they are refused rather than passed over."""
    data = _mapped(file, min(_WORTH_MAPPING, LARGEST_FILE))
    if not data or b"\0" in data[:100]:  # UTF-16
        data = file.read().replace(b"\0", b"")

    def has(field: str) -> bool:
        return _FIELDS[field].search(data) is not None

    return has("images") and (has("bbox") or (has("categories") and not has("caption")))


def _mapped(file: Member, above: int) -> Any:
    if not (above < file.size <= LARGEST_COCO_FILE and isinstance(file.place, str)):
        return None
    with open(file.place, "rb") as opened:
        return mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)


def read_coco(members: Sequence[Member], report: Report, options: ReadOptions = NO_OPTIONS) -> Labelled:
    """Reads every COCO file in the tree. An image that several of them list takes its boxes from the first."""
    listings, files = Listings(members, report), find_coco(members)
    found, segments = listings.found, _Panoptic(members)
    declared = {file.path: _read_file(file, listings, segments, options, report) for file in files}
    labelling = {each.file.path for each in found.values() if each.image.boxes is not None}
    used = [own for path, own in declared.items() if path in labelling]
    classes = [name for own, _ in used for name in own]
    classes += {box.class_name for each in found.values() for box in each.image.boxes or () if not box.dropped}
    return Labelled(
        "coco",
        [
            found[member.path].image if member.path in found else LabelledImage(member, dropped=_NOT_LISTED)
            for member in listings.images
            if member.path in found or folded(member.name) not in segments.names
        ],
        list(dict.fromkeys(classes)),
        used[0][1] if used and all(names == used[0][1] for _, names in used) else {},
        [*files, *(member for member in listings.images if segments.names and folded(member.name) in segments.names)],
    )


def _read_file(
    file: Member, listings: Listings, segments: "_Panoptic", options: ReadOptions, report: Report
) -> tuple[list[str], dict[str, str]]:
    """Returns the file's classes, and the name of each id."""
    unread: set[str] = set()
    dataset, images, others = _decode(file, unread, options.columns)
    names = {str(category.id): category.name or "" for category in dataset.categories}
    licences, own = _licences(dataset, images, report), dict[str, Listing]()
    by_id: dict[str, _Listed | None] = dict.fromkeys(str(image.id) for image in images)
    for image in images:
        name = image.file_name or str(image.coco_url or "")
        # MDETR's RefCOCO lists an image once for each expression, which is about its box.
        refers = str(image.dataset_name).startswith("refcoco")
        key = name if refers else f"#{image.id}"
        if key not in own and (member := listings.locate(name, file)):
            # COCO's test images are listed without annotations, which does not make them empty.
            own[key] = Listing(file, name, _image(member, image, None if dataset.annotations is None else [], licences))
            own[key].image.captions = () if refers else _captions(image)
        if key in own:
            by_id[str(image.id)] = _Listed(own[key].image, _captions(image) if refers else ())
    images.clear()
    _add_boxes(file, dataset, names, by_id, segments, Records(_CocoAnnotation, unread, options.columns), others, report)
    note_unread_fields(report, file.path, unread, others)
    for listing in own.values():
        listings.add(listing)
    return _classes(dataset), names


def _decode(file: Member, unread: set[str], columns: Mapping[str, str]) -> tuple[_Dataset, list[_CocoImage], set[str]]:
    """Also returns the lists that the file has beside those of COCO."""
    try:
        data, others = _mapped(file, LARGEST_FILE) or file.utf8(), set[str]()
        try:
            dataset: _Dataset = decode_json(data, _UsualDataset)
        except ValueError:
            dataset, parts = decode_json(data, _Dataset), decode_json(data, dict[str, msgspec.Raw])
            names = parts.keys() - {*_UsualDataset.__struct_fields__}
            others = {f"the list {name}" for name in names if re.match(rb"[\[{]\s*[^\s\]}]", parts[name])}
        images: list[_CocoImage] = list(map(Records(_CocoImage, unread, columns).decode, dataset.images))
    except ValueError as error:
        raise _not_coco(file, error) from None
    if len({str(image.id) for image in images}) < len(images):
        raise MircapsError(f"{file.path} gives one id to several images, so their boxes cannot be told apart. Fix it.")
    if len({str(each.id) for each in dataset.categories}) < len({(str(c.id), c.name) for c in dataset.categories}):
        raise MircapsError(f"{file.path} gives one id to several categories, as a careless merge does. Fix it.")
    return dataset, images, others


def _not_coco(file: Member, error: Exception) -> MircapsError:
    return MircapsError(f"{file.path} is not valid COCO JSON: {error}. Correct it, or give --format to pass it over.")


class _Panoptic:
    """The PNG files in which the colour of each pixel is the id of its segment."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members, self._ids = members, lru_cache(1)(self._read)
        self.names: set[str] = set()

    @cached_property
    def _by_name(self) -> dict[str, list[Member]]:
        by_name = defaultdict(list)
        for member in self._members:
            by_name[folded(member.name)].append(member)
        return by_name

    def mask(self, name: str, image: Member, segment: object) -> Rle:
        return masks.encode(self._ids(name, image) == segment)

    def _read(self, name: str, image: Member) -> NDArray[Any]:
        files = [each for each in self._by_name[name] if each != image]
        if len(files := [each for each in files if "panoptic" in each.directory] or files) != 1:
            raise MircapsError(f"there are {len(files)} files named {name}")
        return np.asarray(decode(files[0].read()) @ np.array([1, 256, 256 * 256], np.int32))


def _add_boxes(
    file: Member,
    dataset: _Dataset,
    names: dict[str, str],
    by_id: dict[str, _Listed | None],
    segments: _Panoptic,
    records: Records,
    attributes: set[str],
    report: Report,
) -> None:
    """`by_id` has None for a listed image that is not in the tree. `attributes` gains those that are set."""
    for number, raw in enumerate(_consumed(dataset.annotations or [])):
        try:
            annotation = records.decode(raw)
            parts = annotation.segments_info and list(map(records.decode, annotation.segments_info))
        except ValueError as error:
            raise _not_coco(file, ValueError(f"annotation {number}: {error}")) from None
        if parts is not None:
            segments.names.add(folded(annotation.file_name))
        if annotation.attributes and isinstance(annotation.attributes, dict):
            attributes.update(key for key, value in annotation.attributes.items() if value and not names_captions(key))
        listed = by_id.get(image_id := str(annotation.image_id))
        if listed is None or (boxes := listed.image.boxes) is None:
            for _ in () if image_id in by_id else parts or [annotation]:
                report.add("box dropped: its image id is not listed", file.path, image_id)
        elif parts is not None:
            for segment in parts:
                boxes.append(box := _box(segment, names))
                box.mask = partial(segments.mask, folded(annotation.file_name), listed.image.member, segment.id)
        elif not annotation.bbox and not annotation.segmentation and (annotation.caption or annotation.captions):
            listed.image.captions = [*listed.image.captions, *_captions(annotation)]
        else:
            boxes.append(box := _box(annotation, names))
            if listed.box_captions:
                box.captions = box.captions or listed.box_captions


def _consumed(items: list[msgspec.Raw]) -> Iterator[msgspec.Raw]:
    items.reverse()
    while items:
        yield items.pop()


def _captions(record: _CocoImage | _CocoAnnotation, more: Collection[Any] = ()) -> Sequence[str]:
    if not (record.caption or record.captions or more):
        return ()
    given = map(as_list, (record.caption, record.captions, *more))
    return [text for each in given for text in each if text and isinstance(text, str)] or ()


def _box(annotation: _CocoAnnotation, names: dict[str, str]) -> Box:
    name = names.get(str(annotation.category_id)) if names or annotation.category_id is not None else OBJECT
    dropped = CROWD if annotation.iscrowd else "" if name else UNNAMED_CLASS
    name = name or str(annotation.category_id)
    attributes = annotation.attributes if type(annotation.attributes) is dict else None
    try:
        if annotation.bbox and not attributes:
            x, y, width, height = annotation.bbox
            box = Box(name, x := float(x), y := float(y), x + float(width), y + float(height))
        elif annotation.bbox and attributes:
            x, y, width, height = map(float, annotation.bbox)
            box = turned_box(name, x, y, width, height, float(attributes.get("rotation") or 0))
        elif isinstance(given := spelled_out(annotation.segmentation), dict):
            left, top, right, bottom = masks.bounds(masks.rle_of(given, ()))
            box = Box(name, left, top, right, bottom)
        else:
            box = box_around(name, [value for outline in given or () for value in outline])
    except (ValueError, TypeError, KeyError, OverflowError, MircapsError):
        box = Box(name, dropped=MALFORMED)
    box.dropped = box.dropped or dropped
    box.number = f"{annotation.id:.0f}" if isinstance(annotation.id, float) else annotation.id
    if len(annotation.segmentation) > _LENGTH_OF_NULL:
        box.mask = annotation.segmentation
    if annotation.caption or annotation.captions or attributes:
        more = [text for key, text in (attributes or {}).items() if names_captions(key)]
        box.captions = _captions(annotation, more)
    return box


def _classes(dataset: _Dataset) -> list[str]:
    """Roboflow lists the project's own name as the parent of the real classes."""
    parents = {str(each.supercategory) for each in dataset.categories if each.supercategory != each.name}
    return [
        each.name
        for each in dataset.categories
        if each.name and (each.supercategory != "none" or each.name not in parents)
    ]


def _licences(dataset: _Dataset, images: Sequence[_CocoImage], report: Report) -> dict[str, str]:
    listed = dataset.licenses if isinstance(dataset.licenses, list) else []
    licences = {str(licence.id): own_licence(licence.url or "", licence.name or "") for licence in listed}
    # Roboflow writes the project's licence on every image.
    if all(".rf." in image.file_name for image in images):
        report.note_once(*(uploader_note(licence) for licence in licences.values() if licence != UNKNOWN))
        return {}
    return licences


def _image(member: Member, image: _CocoImage, boxes: list[Box] | None, licences: dict[str, str]) -> LabelledImage:
    in_words = isinstance(image.license, str) and not image.license.isdecimal()
    return LabelledImage(
        member,
        boxes,
        declared_size=(image.width, image.height) if image.width and image.height else None,
        number=str(image.id),
        license=licences.get(str(image.license)) or (own_licence(str(image.license)) if in_words else UNKNOWN),
        attribution=image.attribution or image.flickr_url or "",
        split=image.split if isinstance(image.split, str) else "",
    )
