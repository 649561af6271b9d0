"""A source cut into chunks of images, so that memory stays flat and a small change redoes one chunk."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128

from mircaps_core.boxes import Keys, hashes_of
from mircaps_core.columns import Column, Indices, is_in, numbers, offsets_of, positions, runs, whole
from mircaps_core.folder.generated import Subjects, all_generated
from mircaps_core.folder.manifest import ChunkPlace
from mircaps_core.folder.store import ROWS_PER_TABLE_GROUP, Folder, digest
from mircaps_core.schemas import TABLES

IMPORTED_TABLES = ("images", "boxes", "captions")

# A chunk weighs its boxes, and this much for each image. Light chunks make small changes quick, but each gives up to
# three shards a config, and every shard slows `load_dataset` a little.
_WEIGHT_OF_AN_IMAGE = 20
_MOST_WEIGHT = 80_000
# How many are worked on side by side. With seven captions a box, each may take 100 MB.
CHUNKS_AT_ONCE = 4


@dataclass(frozen=True)
class Chunk:
    """Images with their boxes and captions, all sorted by `image_id`."""

    images: pa.Table
    boxes: pa.Table
    captions: pa.Table
    # The edits that were applied to them.
    edits: pa.Table = field(default_factory=TABLES["edits"].empty_table)
    # Imported captions that no row shows, because their box has left or changed.
    aside: pa.Table = field(default_factory=TABLES["captions"].empty_table)
    # Captions that a person has rewritten or dropped.
    hidden: pa.Table = field(default_factory=TABLES["captions"].empty_table)

    @cached_property
    def image_of_box(self) -> Indices:
        return image_rows(self.boxes, self.images)

    @cached_property
    def subjects(self) -> Subjects:
        return Subjects(self.images, self.boxes)

    @cached_property
    def box_offsets(self) -> Indices:
        return offsets_of(self.image_of_box, len(self.images))

    @cached_property
    def image_captions(self) -> tuple[pa.Table, Indices]:
        """The captions of whole images, and the row of `images` that each belongs to."""
        captions = self.captions.filter(numbers(self.captions["box"]) == 0)
        return captions, image_rows(captions, self.images)

    @cached_property
    def box_captions(self) -> tuple[pa.Table, Indices]:
        """The captions of boxes, in the order of `boxes`, and the row that each belongs to."""
        owners = positions(self.captions["box"], self.boxes["box"])
        order = np.argsort(owners, kind="stable")[np.count_nonzero(owners < 0) :]
        return self.captions.take(order), owners[order]

    def owners(self, rows: pa.Table) -> Keys:
        """For captions or edits: one number for each image or box that they are about."""
        boxes = numbers(rows["box"])
        return np.where(boxes == 0, image_rows(rows, self.images).astype(np.uint64), boxes)

    def only(self, image_ids: Column) -> "Chunk":
        tables = (self.images, self.boxes, self.captions, self.edits, self.aside, self.hidden)
        return Chunk(*(rows_about(table, image_ids) for table in tables))

    def digest(self) -> str:
        hasher = xxh3_128()
        for table in (self.images, self.boxes, self.captions):
            for batch in table.to_batches():
                hasher.update(batch.serialize())
        return hasher.hexdigest()


def image_rows(rows: pa.Table, images: pa.Table) -> Indices:
    """The row of `images` that each of these rows names in its `image_id`, or -1."""
    ids, run = runs(rows["image_id"])
    return positions(ids, images["image_id"])[run]


def rows_about(rows: pa.Table, image_ids: Column) -> pa.Table:
    ids, run = runs(rows["image_id"])
    return rows.filter(is_in(ids, image_ids)[run])


def in_order_of(images: pa.Table, *tables: pa.Table) -> pa.Table:
    """The tables' rows, image by image. An image's rows keep their order."""
    rows = pa.concat_tables(tables)
    return rows.take(np.argsort(image_rows(rows, images), kind="stable")).combine_chunks()


def chunk_places(folder: Folder, source: str) -> list[ChunkPlace]:
    """The source's chunks, in order. They are found anew only if its tables or the generated results have changed."""
    entry = folder.source(source)
    wanted = digest([entry.tables.get(name) for name in IMPORTED_TABLES], folder.manifest.generated, _MOST_WEIGHT)
    if entry.chunked != wanted:
        entry.chunks, entry.chunked = list(_cut(folder, source)), wanted
    return entry.chunks


def read_chunk(folder: Folder, source: str, place: ChunkPlace, image_ids: Column | None = None) -> Chunk:
    """As it was imported: all of it, or only these images."""

    def read(name: str) -> pa.Table:
        start, end = place.rows[name]
        if image_ids is None:
            return folder.table_slice(source, name, start, end)
        if len(image_ids) == 1 and end - start > ROWS_PER_TABLE_GROUP:  # then most row groups can stay unread
            ids, wanted = folder.table_slice(source, name, start, end, ["image_id"])[0], image_ids[0].as_py()
            start, end = (start + find(ids, wanted, key=pa.StringScalar.as_py) for find in (bisect_left, bisect_right))
        return rows_about(folder.table_slice(source, name, start, end), image_ids)

    return Chunk(*(read(name).combine_chunks() for name in IMPORTED_TABLES))


def differing_images(one: Chunk, other: Chunk) -> Iterator[str]:
    """The images whose imported rows are not the same in both. It halves the ids, so it is quick where few differ."""
    ids = sorted({*one.images["image_id"].to_pylist(), *other.images["image_id"].to_pylist()})

    def among(start: int, end: int, pairs: Iterable[Sequence[pa.Table]]) -> Iterator[str]:
        if not (pairs := [pair for pair in pairs if not pair[0].equals(pair[1])]):
            return
        if (middle := (start + end) // 2) == start:
            yield ids[start]
            return
        cut = [
            [(rows, bisect_left(rows["image_id"], ids[middle], key=pa.StringScalar.as_py)) for rows in pair]
            for pair in pairs
        ]
        yield from among(start, middle, ([rows[:at] for rows, at in pair] for pair in cut))
        yield from among(middle, end, ([rows[at:] for rows, at in pair] for pair in cut))

    return among(0, len(ids), ((getattr(one, name), getattr(other, name)) for name in IMPORTED_TABLES))


def by_chunk(places: Sequence[ChunkPlace], image_ids: Iterable[str]) -> dict[int, list[str]]:
    """The ids by the number of the chunk that has their image, if any does."""
    firsts, found = [place.first_id for place in places], dict[int, list[str]]()
    for image_id in image_ids if places else ():
        found.setdefault(max(bisect_right(firsts, image_id) - 1, 0), []).append(image_id)
    return dict(sorted(found.items()))


def rows_of(
    spans: Iterable[tuple[int, int]], ids: Column, table: str, pieces: Iterable[pa.Table]
) -> Iterator[pa.Table]:
    """The rows of each span of the images `ids` in turn, from a table in pieces of any size."""
    pieces, read = iter(pieces), TABLES[table].empty_table()
    for _, end in spans:
        while (count := _rows_before(read, ids, end)) == len(read) and (piece := next(pieces, None)) is not None:
            read = pa.concat_tables([read, piece])
        yield read[:count]
        read = read[count:]


def _cut(folder: Folder, source: str) -> Iterator[ChunkPlace]:
    images = folder.table(source, "images", ["image_id", "sha256"]).combine_chunks()
    offsets = {"images": np.arange(len(images) + 1)}
    for name in IMPORTED_TABLES[1:]:
        pieces = [runs(rows[0]) for rows in folder.row_groups(source, name, ["image_id"])]
        owners = positions(pa.chunked_array([whole(ids) for ids, _ in pieces], pa.string()), images["image_id"])
        counts = np.concatenate([[], *(np.bincount(run) for _, run in pieces)])
        offsets[name] = np.cumsum([0, *np.bincount(owners, counts, len(images))], dtype=np.int64)
    stores = all_generated(folder)
    for start, end in _spans(images["image_id"], offsets["boxes"]) if len(images) else ():
        rows = {name: (int(own[start]), int(own[end])) for name, own in offsets.items()}
        parts = {store.name: own for store in stores if (own := store.parts_about(images["sha256"][start:end]))}
        yield ChunkPlace(images["image_id"][start].as_py(), rows, parts)


def _spans(ids: Column, box_offsets: Indices) -> Iterator[tuple[int, int]]:
    """A run that is too heavy is cut at its lowest hash, so cuts stay where they are as other images come and go."""
    hashes = hashes_of(ids)
    weights = box_offsets + np.arange(len(box_offsets)) * _WEIGHT_OF_AN_IMAGE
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
