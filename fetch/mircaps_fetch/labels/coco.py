"""COCO JSON, for instances and panoptic segments: `bbox` is x, y, width, height in pixels."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from mircaps_core.errors import MircapsError
from mircaps_core.lenient_json import decode_json
from mircaps_core.licences import UNKNOWN, own_licence
from mircaps_core.report import Report
from mircaps_fetch.labels.model import (
    CROWD,
    MALFORMED,
    UNNAMED_CLASS,
    Box,
    Labelled,
    LabelledImage,
    box_around,
    turned_box,
    uploader_note,
)
from mircaps_fetch.labels.pairing import Listing, Listings, folded
from mircaps_fetch.tree import Member

Id = int | str | None

_NOT_LISTED = "image dropped: not in the COCO file"


class _CocoImage(msgspec.Struct, gc=False):
    id: Id = None
    file_name: str = ""
    width: float | None = None
    height: float | None = None
    license: Id = None
    attribution: str | None = None
    flickr_url: str | None = None


class _CocoAnnotation(msgspec.Struct, gc=False):
    image_id: Id = None
    category_id: Id = None
    bbox: tuple[Any, ...] | None = None
    iscrowd: bool | None = False
    segments_info: "list[_CocoAnnotation] | None" = None
    file_name: str = ""  # of a panoptic mask
    attributes: Any = None


class _CocoOutline(msgspec.Struct):
    segmentation: list[list[float]]


class _Named(msgspec.Struct):
    id: Id = None
    name: str | None = None
    url: str | None = None
    supercategory: Any = None


class _Dataset(msgspec.Struct):
    images: list[_CocoImage]
    # Decoded one at a time, so that millions of them never exist twice.
    annotations: list[msgspec.Raw] | None = None
    categories: list[_Named] = []
    licenses: list[_Named] | dict[str, Any] | str | None = None


def label_files(members: Sequence[Member]) -> list[Member]:
    """The JSON files that may hold boxes, the likeliest first: keypoint files repeat the people of the instances."""
    files = [member for member in members if member.suffix == ".json"]
    return sorted(files, key=lambda file: (not file.name.lower().startswith("instances"), "keypoints" in file.name))


def is_coco(member: Member) -> bool:
    """Quick, and true for damaged COCO files too, so that they are refused rather than passed over."""
    data = member.read().replace(b"\0", b"")
    if not data:
        raise MircapsError(f"{member.path} is empty, as a failed export leaves it. Export it again, or delete it.")
    return b'"images"' in data and (b'"bbox"' in data or (b'"categories"' in data and b'"caption"' not in data))


def read_coco(members: Sequence[Member], report: Report) -> Labelled:
    """Reads every COCO file in the tree. An image that several of them list takes its boxes from the first."""
    listings = Listings(members, report)
    found = listings.found
    declared: dict[str, tuple[list[str], dict[str, str]]] = {}
    masks: set[str] = set()
    for file in filter(is_coco, label_files(members)):
        dataset = _decode(file)
        names = {str(category.id): category.name or "" for category in dataset.categories}
        declared[file.path] = _classes(dataset), names
        boxes = _boxes_by_image(file, dataset, names, masks)
        licences = _licences(dataset, report)
        for image in dataset.images:
            # COCO's test images are listed without annotations, which does not make them empty.
            own = None if dataset.annotations is None else boxes.pop(str(image.id), [])
            if member := listings.locate(image.file_name, file):
                listings.add(Listing(file, image.file_name, _image(member, image, own, licences)))
        for image_id, unlisted in boxes.items():
            for _ in unlisted:
                report.add("box dropped: its image id is not listed", file.path, image_id)
    labelling = {each.file.path for each in found.values() if each.image.boxes is not None}
    used = [own for path, own in declared.items() if path in labelling]
    classes = [name for own, _ in used for name in own]
    classes += {box.class_name for each in found.values() for box in each.image.boxes or () if not box.dropped}
    return Labelled(
        "coco",
        [
            found[member.path].image if member.path in found else LabelledImage(member, dropped=_NOT_LISTED)
            for member in listings.images
            if member.path in found or folded(member.name) not in masks
        ],
        list(dict.fromkeys(classes)),
        used[0][1] if used and all(names == used[0][1] for _, names in used) else {},
    )


def _decode(file: Member) -> _Dataset:
    try:
        dataset: _Dataset = decode_json(file.text().encode(), _Dataset)
    except ValueError as error:
        raise _not_coco(file, error) from None
    if len({str(image.id) for image in dataset.images}) < len(dataset.images):
        raise MircapsError(f"{file.path} gives one id to several images, so their boxes cannot be told apart. Fix it.")
    if len({str(each.id) for each in dataset.categories}) < len({(str(c.id), c.name) for c in dataset.categories}):
        raise MircapsError(f"{file.path} gives one id to several categories, as a careless merge does. Fix it.")
    return dataset


def _not_coco(file: Member, error: Exception) -> MircapsError:
    return MircapsError(f"{file.path} is not valid COCO JSON: {error}. Correct it, or give --format to pass it over.")


def _boxes_by_image(file: Member, dataset: _Dataset, names: dict[str, str], masks: set[str]) -> dict[str, list[Box]]:
    boxes: dict[str, list[Box]] = defaultdict(list)
    decode = msgspec.json.Decoder(_CocoAnnotation, strict=False).decode
    for number, raw in enumerate(_consumed(dataset.annotations or [])):
        try:
            annotation = decode(raw)
        except (msgspec.DecodeError, RecursionError) as error:
            raise _not_coco(file, ValueError(f"annotation {number}: {error}")) from None
        own = boxes[str(annotation.image_id)]
        if annotation.segments_info is None:
            own.append(_box(annotation, names, raw))
        else:
            masks.add(folded(annotation.file_name))
            own += [_box(segment, names, raw) for segment in annotation.segments_info]
    return boxes


def _consumed(items: list[msgspec.Raw]) -> Iterator[msgspec.Raw]:
    items.reverse()
    while items:
        yield items.pop()


def _box(annotation: _CocoAnnotation, names: dict[str, str], raw: msgspec.Raw) -> Box:
    name = names.get(str(annotation.category_id))
    dropped = CROWD if annotation.iscrowd else "" if name else UNNAMED_CLASS
    name = name or str(annotation.category_id)
    try:
        if annotation.bbox:
            x, y, width, height = map(float, annotation.bbox)
            degrees = annotation.attributes.get("rotation") if isinstance(annotation.attributes, dict) else 0
            box = turned_box(name, x, y, width, height, float(degrees or 0))
        else:
            outlines = msgspec.json.decode(raw, type=_CocoOutline).segmentation
            box = box_around(name, [value for outline in outlines for value in outline])
        box.dropped = box.dropped or dropped
        return box
    except (ValueError, TypeError, OverflowError, msgspec.DecodeError):
        return Box(name, dropped=MALFORMED)


def _classes(dataset: _Dataset) -> list[str]:
    """Roboflow lists the project's own name as the parent of the real classes."""
    parents = {str(each.supercategory) for each in dataset.categories if each.supercategory != each.name}
    return [
        each.name
        for each in dataset.categories
        if each.name and (each.supercategory != "none" or each.name not in parents)
    ]


def _licences(dataset: _Dataset, report: Report) -> dict[str, str]:
    listed = dataset.licenses if isinstance(dataset.licenses, list) else []
    licences = {str(licence.id): own_licence(licence.url or "", licence.name or "") for licence in listed}
    # Roboflow writes the project's licence on every image.
    if all(".rf." in image.file_name for image in dataset.images):
        notes = [uploader_note(licence) for licence in licences.values() if licence != UNKNOWN]
        report.notes += [note for note in notes if note not in report.notes]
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
    )
