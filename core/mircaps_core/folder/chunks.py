"""A source cut into runs of images, so that memory stays flat and a small change redoes one run."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128

from mircaps_core.boxes import Keys, hashes_of
from mircaps_core.columns import Column, Indices, numbers, offsets_of, positions, runs
from mircaps_core.folder.generated import Subjects
from mircaps_core.schemas import TABLES

# A chunk weighs its boxes, and this much for each image. Light chunks make small changes quick, but each gives up to
# three shards a config, and every shard slows `load_dataset` a little.
_WEIGHT_OF_PER_IMAGE = 20
_MOST_WEIGHT = 80_000


@dataclass(frozen=True)
class Chunk:
    """Images with their boxes and captions, all sorted by `image_id`."""

    images: pa.Table
    boxes: pa.Table
    captions: pa.Table
    # The keys of `subjects`, where they are already known.
    known_keys: Keys | None = None

    @cached_property
    def image_of_box(self) -> Indices:
        ids, run = runs(self.boxes["image_id"])
        return positions(ids, self.images["image_id"])[run]

    @cached_property
    def subjects(self) -> Subjects:
        return Subjects(self.images, self.boxes, self.known_keys)

    @cached_property
    def box_offsets(self) -> Indices:
        return offsets_of(self.image_of_box, len(self.images))

    @cached_property
    def image_captions(self) -> tuple[pa.Table, Indices]:
        """The captions of whole images, and the row of `images` that each belongs to."""
        captions = self.captions.filter(numbers(self.captions["box"]) == 0)
        return captions, positions(captions["image_id"], self.images["image_id"])

    @cached_property
    def box_captions(self) -> tuple[pa.Table, Indices]:
        """The captions of boxes, in the order of `boxes`, and the row that each belongs to."""
        owners = positions(self.captions["box"], self.boxes["box"])
        order = np.argsort(owners, kind="stable")[np.count_nonzero(owners < 0) :]
        return self.captions.take(order), owners[order]

    def digest(self) -> str:
        hasher = xxh3_128()
        for table in (self.images, self.boxes, self.captions):
            for batch in table.to_batches():
                hasher.update(batch.serialize())
        return hasher.hexdigest()


def chunks_of(images: pa.Table, boxes: pa.Table, captions: Iterable[pa.Table], keys: Keys | None) -> Iterator[Chunk]:
    """`captions` is that table in pieces, which are read only as far as the chunks need them."""
    offsets = Chunk(images, boxes, TABLES["captions"].empty_table()).box_offsets
    spans = list(_spans(images["image_id"], offsets))
    for (start, end), own in zip(spans, rows_of(spans, images["image_id"], "captions", captions), strict=True):
        pictures, their_boxes = images[start:end], boxes[offsets[start] : offsets[end]]
        of_boxes = slice(len(images) + offsets[start], len(images) + offsets[end])
        known = None if keys is None else np.concatenate([keys[start:end], keys[of_boxes]])
        yield Chunk(pictures.combine_chunks(), their_boxes.combine_chunks(), own.combine_chunks(), known)


def rows_of(
    spans: Iterable[tuple[int, int]], ids: Column, table: str, pieces: Iterable[pa.Table]
) -> Iterator[pa.Table]:
    """The boxes or captions of each span of the images `ids` in turn, from that table in pieces of any size."""
    pieces, held = iter(pieces), TABLES[table].empty_table()
    for _, end in spans:
        while (count := _rows_before(held, ids, end)) == len(held) and (piece := next(pieces, None)) is not None:
            held = pa.concat_tables([held, piece])
        yield held[:count]
        held = held[count:]


def _spans(ids: Column, box_offsets: Indices) -> Iterator[tuple[int, int]]:
    """A run that is too heavy is cut at its lowest hash, so cuts stay where they are as other images come and go."""
    hashes = hashes_of(ids)
    weights = box_offsets + np.arange(len(box_offsets)) * _WEIGHT_OF_PER_IMAGE
    waiting = [(0, len(ids))]
    while waiting:
        start, end = waiting.pop()
        if end - start < 2 or weights[end] - weights[start] <= _MOST_WEIGHT:
            yield start, end
        else:
            cut = start + 1 + int(hashes[start + 1 : end].argmin())
            waiting += [(cut, end), (start, cut)]


def _rows_before(rows: pa.Table, ids: Column, image: int) -> int:
    if image >= len(ids):
        return len(rows)
    return bisect_left(rows["image_id"], ids[image].as_py(), key=pa.StringScalar.as_py)
