"""SA-1B: one JSON file per image, with the masks that SAM made of it and no classes."""

import re
from collections.abc import Sequence
from functools import lru_cache, partial

import msgspec

from mircaps_core.lenient_json import decode_json
from mircaps_core.masks import Rle
from mircaps_core.report import Report
from mircaps_fetch.labels.model import OBJECT, Box, Labelled, LabelledImage, ReadOptions
from mircaps_fetch.labels.pairing import beside_images, images_in, read_pairs
from mircaps_fetch.tree import Member, Unreadable

_LICENCE = "LicenseRef-SA-1B-Research"


class _Frame(msgspec.Struct):
    width: int
    height: int


class _Masklet(msgspec.Struct, gc=False):
    bbox: tuple[float, float, float, float]
    segmentation: msgspec.Raw


class _Masks(msgspec.Struct):
    image: _Frame
    annotations: list[_Masklet]


def find(members: Sequence[Member], options: ReadOptions) -> list[Member]:
    files = beside_images(members, ".json")
    return files if any(each.holds(b'"image"', b'"predicted_iou"') for each in files[:20]) else []


def read(members: Sequence[Member], report: Report, options: ReadOptions) -> Labelled:
    # A file's masks are read again when they are stored, since those of one tar take gigabytes.
    decoded = lru_cache(1)(_decode)

    def mask_of(label: Member, row: int) -> Rle:
        mask: Rle = msgspec.json.decode(decoded(label).annotations[row].segmentation, type=dict)  # type: ignore[assignment]
        return mask

    def read_one(image: LabelledImage, label: Member) -> None:
        given = decoded(label)
        image.declared_size = given.image.width, given.image.height
        image.boxes = [
            Box(OBJECT, x, y, x + width, y + height, mask=partial(mask_of, label, row))
            for row, (x, y, width, height) in enumerate(each.bbox for each in given.annotations)
        ]
        if re.fullmatch(r"sa_\d+", label.stem):
            image.license = _LICENCE

    files = beside_images(members, ".json")
    images = read_pairs(images_in(members), files, read_one, report)
    return Labelled("sa1b", images, [OBJECT], files=files, origin="model")


def _decode(label: Member) -> _Masks:
    try:
        masks: _Masks = decode_json(label.utf8(), _Masks)
    except ValueError as error:
        raise Unreadable(f"not SA-1B's JSON: {error}") from None
    return masks
