"""The images and crops that can be rated, with their captions as the dataset has them now.

A region is known by its image's hash and the place where its box was first seen, so it keeps its ratings when the box
is nudged.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from PIL import Image

from mircaps_assess.pixels.memory import opened
from mircaps_assess.review.answers import LEVELS
from mircaps_assess.view.pixels import image_file
from mircaps_core.boxes import Bbox, Floats, Keys, anchors_of, bbox_of, crop_windows, hashes_of, region_ids
from mircaps_core.chosen import Filters
from mircaps_core.columns import Indices, is_in, numbers, positions, table_of, texts
from mircaps_core.folder.chunks import Chunk
from mircaps_core.folder.in_use import IMPORTED, chunk_of, shown_images
from mircaps_core.folder.ratings import Rated
from mircaps_core.folder.store import Folder, digest
from mircaps_core.images.files import ImageFile
from mircaps_core.schemas import BBOX

NOUNS = {"image": "images", "region": "crops"}

# An image's hash, and for a region its box's anchor.
Place = tuple[str, Bbox | None]

_CANDIDATES = pa.schema(
    {"subject": pa.uint64(), "captions": pa.uint64(), "sha256": pa.string(), **dict.fromkeys(BBOX, pa.float64())}
)


@dataclass(frozen=True)
class StudyItem:
    """`id` is an image id or a region id. `sides` has one list of captions, or one for each of two compared sets."""

    rated: Rated
    level: str
    source: str
    id: str
    file: ImageFile
    bbox: Bbox | None
    sides: list[list[str]]

    @property
    def captions(self) -> list[str]:
        return self.sides[0]

    @property
    def first_side(self) -> int:
        """The side that a stored True prefers. It goes by the words, so no renaming of a set can turn an answer."""
        return int(sorted(self.sides[-1]) < sorted(self.sides[0]))

    def image(self, folder: Folder) -> Image.Image:
        """Cut from the image itself, since a set that is not in use has no crop files. Raises OSError or BadImage."""
        with opened(str(image_file(folder, str(self.file.path)))) as everything:
            rgb = self.file.visible(everything)
            if self.bbox:
                left, top, right, bottom = crop_windows(np.array([self.bbox]), np.array([rgb.shape[1::-1]]))[0].tolist()
                rgb = rgb[top:bottom, left:right]
            return Image.fromarray(rgb)


def items_in(
    folder: Folder, source: str, wanted: Collection[Place], sets: Sequence[str | None], filters: Filters
) -> list[StudyItem]:
    """The source's images and regions at these places that have captions in each set, and other ones in each."""
    images = shown_images(folder, source, ["image_id", "sha256"])
    ids = images["image_id"].filter(is_in(images["sha256"], texts([sha256 for sha256, _ in wanted]))).to_pylist()
    if not ids:
        return []
    chunks = [chunk_of(folder, source, ids, _stored_name(folder, name)) for name in sets]
    captions, chunk, found = [_captions_by_subject(each, filters) for each in chunks], chunks[0], []
    rows = chunk.images.to_pylist()
    subjects: list[tuple[int, int, str, Bbox | None, Bbox | None]]
    subjects = [(at, 0, row["image_id"], None, None) for at, row in enumerate(rows)]
    subjects += zip(
        chunk.image_of_box.tolist(),
        chunk.boxes["box"].to_pylist(),
        region_ids(chunk.boxes).to_pylist(),
        _tuples(anchors_of(chunk.boxes)),
        _tuples(bbox_of(chunk.boxes)),
        strict=True,
    )
    for at, box, name, anchor, bbox in subjects:
        if ((row := rows[at])["sha256"], anchor) in wanted:
            sides = [own.get((row["image_id"], box), []) for own in captions]
            words = sorted(map(sorted, sides))
            if all(sides) and (len(sides) == 1 or words[0] != words[1]):
                rated = Rated(row["sha256"], anchor, digest(*words))
                file = ImageFile.of(folder.images_dir(source) / row["file_name"], row)
                found.append(StudyItem(rated, "region" if box else "image", source, name, file, bbox, sides))
    return found


def candidates_in(sets: Sequence[Filters], source: str) -> dict[str, pa.Table]:
    """By level, the `sha256` and anchor of all that a study could draw. Of two sets, both have captions that differ."""
    found: list[dict[str, pa.Table]] = []
    for filters in sets:
        parts = {level: [_CANDIDATES.empty_table()] for level in LEVELS}
        for chunk in filters.chunks(source):
            for level, table in _captioned(chunk, hashed=len(sets) > 1):
                parts[level].append(table)
        found.append({level: pa.concat_tables(own) for level, own in parts.items()})
    return {level: _differing(*(own[level] for own in found)) for level in LEVELS}


def _captioned(chunk: Chunk, *, hashed: bool) -> Iterator[tuple[str, pa.Table]]:
    def table(captions: pa.Table, owners: Indices, keys: Keys, images: Indices, anchors: Floats) -> pa.Table:
        # A sum, so that the order of the captions makes no difference.
        words = np.zeros(len(keys), np.uint64)
        if hashed:
            np.add.at(words, owners, hashes_of(captions["text"]))
        kept = np.unique(owners)
        sides = dict(zip(BBOX, anchors[kept].T, strict=True))
        hashes = chunk.images["sha256"].take(images[kept])
        return table_of(_CANDIDATES, subject=keys[kept], captions=words[kept], sha256=hashes, **sides)

    count = len(chunk.images)
    keys = hashes_of(chunk.images["image_id"])
    yield "image", table(*chunk.image_captions, keys, np.arange(count), np.zeros((count, 4)))
    yield "region", table(*chunk.box_captions, numbers(chunk.boxes["box"]), chunk.image_of_box, anchors_of(chunk.boxes))


def _differing(one: pa.Table, other: pa.Table | None = None) -> pa.Table:
    if other is None:
        return one
    at = positions(one["subject"], other["subject"])
    both = one.filter(at >= 0)
    return both.filter(numbers(both["captions"]) != numbers(other["captions"])[at[at >= 0]])


def _captions_by_subject(chunk: Chunk, filters: Filters) -> dict[tuple[str, int], list[str]]:
    found: dict[tuple[str, int], list[str]] = {}
    passing = chunk.captions.filter(filters.passing_captions(chunk.captions))
    for image_id, box, text in zip(*(passing[name].to_pylist() for name in ("image_id", "box", "text")), strict=True):
        found.setdefault((image_id, box), []).append(text)
    return found


def _stored_name(folder: Folder, name: str | None) -> str | None:
    return IMPORTED if name == "imported" and name not in folder.manifest.caption_sets else name


def _tuples(boxes: Floats) -> list[Bbox]:
    return list(map(tuple, boxes.tolist()))
