"""What `mircaps ground` makes, kept by image hash and box so that it survives `remove` and a new `add`.

Each result has a `subject`. For a mask or a description that is its box, and for a discovery its image (see
`generated.Subjects`). A scene's subject is its image with all its boxes, so once they change it is not found.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128_hexdigest

from mircaps_core.boxes import Floats, Keys, bbox_of, box_keys, corners_of
from mircaps_core.columns import (
    Column,
    Indices,
    Mask,
    is_in,
    numbers,
    offsets_of,
    positions,
    sorted_positions,
    table_of,
    texts,
    whole,
)
from mircaps_core.folder.chunks import Chunk
from mircaps_core.folder.manifest import StoredFile
from mircaps_core.folder.result_log import fold_logs, logged_rows, logs_in
from mircaps_core.folder.store import Folder
from mircaps_core.schemas import BBOX, TABLES

Kind = Literal["discoveries", "masks", "descriptions", "scenes"]

_TEXT = pa.string()
_EVERY_KIND = {
    "subject": pa.uint64(),
    "sha256": _TEXT,
    "run": pa.int32(),  # a place in the manifest's `grounding.runs`
    "origin": _TEXT,  # the models that made it
    "settled": pa.bool_(),  # false if the next run should ask again
    "reason": _TEXT,  # why the result is missing or partial, with its `detail`
    "detail": _TEXT,
}
_FOUND = pa.struct({**dict.fromkeys(BBOX, pa.float64()), "category": _TEXT, "score": pa.float32()})
_SPAN = pa.struct({"start": pa.int32(), "end": pa.int32(), "subjects": pa.list_(pa.uint64())})
SCHEMAS: dict[Kind, pa.Schema] = {
    # `score` is the detector's, and null for an object that only the segmenter found.
    "discoveries": pa.schema({**_EVERY_KIND, "objects": pa.list_(_FOUND)}),
    "masks": pa.schema({**_EVERY_KIND, "counts": _TEXT, "score": pa.float32()}),
    "descriptions": pa.schema({**_EVERY_KIND, "brief": _TEXT, "text": _TEXT, "score": pa.float32()}),
    "scenes": pa.schema(
        {**_EVERY_KIND, "caption": _TEXT, "spans": pa.list_(_SPAN), "method": _TEXT, "mentioned": pa.int32()}
    ),
}

_VEHICLES = ("vehicle", "car", "bus", "truck", "motorcycle", "bicycle")
# Two objects that may well fill the same box.
_COINCIDING = (("head", "helmet"), ("person", "vest"), ("fire", "smoke"))
_SAME_KIND_IOU, _ANY_KIND_IOU = 0.5, 0.8


class Results:
    """The results of one kind: for each subject the latest settled one, or failing that the latest.

    Only keys are held in memory. `with_logs` also reads what a running or killed run has logged.
    """

    def __init__(self, folder: Folder, kind: Kind, *, with_logs: bool = False) -> None:
        self._folder, self._schema = folder, SCHEMAS[kind]
        logs = logs_in(folder.root / directory_of(kind)) if with_logs else []
        self._pieces = [*folder.manifest.grounding.parts.get(kind, []), *logged_rows(logs, self._schema)]
        columns = ["subject", "run", "settled"]
        pieces = [self._read(piece, columns) for piece in self._pieces]
        self._starts = np.cumsum([0, *map(len, pieces)])
        index = pa.concat_tables([self._schema.empty_table().select(columns), *pieces])
        subjects, runs, settled = (numbers(index[name]) for name in columns)
        # The sort is stable, so where two workers of one run did the same work, the first to be stored counts.
        order = np.lexsort((-runs, ~settled, subjects))
        self._subjects, first = np.unique(subjects[order], return_index=True)
        # Each ends with the value for a subject that has no result.
        self._places = np.append(order[first], -1)
        self._runs, self._settled = np.append(runs[order[first]], -1), np.append(settled[order[first]], False)

    def __len__(self) -> int:
        return len(self._subjects)

    def runs(self, subjects: Keys, *, settled_only: bool = False) -> Indices:
        """The run that made each subject's result, or -1."""
        at = sorted_positions(subjects, self._subjects)
        return np.where(self._settled[at] | (not settled_only), self._runs[at], -1)

    def rows(self, subjects: Keys, columns: Sequence[str]) -> pa.Table:
        """One row for each subject, all null where it has no result."""
        places = self._places[sorted_positions(subjects, self._subjects)]
        wanted = np.unique(places[places >= 0])
        pieces = np.searchsorted(self._starts, wanted, "right") - 1
        found = [
            self._read(self._pieces[piece], columns).take(wanted[pieces == piece] - self._starts[piece])
            for piece in np.unique(pieces).tolist()
        ]
        rows = pa.concat_tables([self._schema.empty_table().select(columns), *found])
        return rows.take(pa.array(np.searchsorted(wanted, places), mask=places < 0))

    def _read(self, piece: StoredFile | pa.Table, columns: Sequence[str]) -> pa.Table:
        return self._folder.read(piece, columns) if isinstance(piece, StoredFile) else piece.select(columns)


class Grounding(dict[Kind, Results]):
    """The folder's results, by kind."""

    def __init__(self, folder: Folder, *, with_logs: bool = False) -> None:
        super().__init__({kind: Results(folder, kind, with_logs=with_logs) for kind in SCHEMAS})

    @property
    def is_empty(self) -> bool:
        return not any(map(len, self.values()))


class GroundedChunk:
    """A chunk with its results. In `chunk.boxes`, each image's discovered objects follow the source's boxes."""

    def __init__(self, grounding: Grounding, chunk: Chunk) -> None:
        self._grounding = grounding
        self.chunk = _with_discovered(chunk, grounding["discoveries"])

    @cached_property
    def subjects(self) -> dict[Kind, Keys]:
        """By kind: one for each image, or for each box."""
        chunk = self.chunk
        images, boxes = np.split(chunk.subjects.keys, [len(chunk.images)])
        scenes = scene_subjects(images, boxes, chunk.image_of_box)
        return {"discoveries": images, "masks": boxes, "descriptions": boxes, "scenes": scenes}

    def rows(self, kind: Kind, columns: Sequence[str], chosen: Indices | slice = slice(None)) -> pa.Table:
        """A row for each image or box, or for those `chosen`. All null where there is no result."""
        if self._grounding.is_empty:  # spares a folder that was never grounded the hashing of its boxes
            count = len(self.chunk.images if kind in ("discoveries", "scenes") else self.chunk.boxes)
            return self._grounding[kind].rows(np.zeros(count, np.uint64)[chosen], columns)
        return self._grounding[kind].rows(self.subjects[kind][chosen], columns)

    def runs(self, kind: Kind, *, settled_only: bool = False) -> Indices:
        return self._grounding[kind].runs(self.subjects[kind], settled_only=settled_only)

    def digest(self) -> str:
        """Changes with any of the chunk's results, and with no other."""
        if self._grounding.is_empty:
            return ""
        runs = np.concatenate([self.runs(kind, settled_only=only) for kind in SCHEMAS for only in (False, True)])
        return xxh3_128_hexdigest(runs.astype("<i4").tobytes()) if (runs >= 0).any() else ""


def scene_subjects(images: Keys, boxes: Keys, image_of_box: Indices) -> Keys:
    """The sum of an image's subject and those of its boxes, which does not depend on their order."""
    scenes = images.copy()
    np.add.at(scenes, image_of_box, boxes)
    return scenes


def same_kind(one: Column, other: Column) -> Mask:
    """For pairs of categories: whether both could be meant for one object, as `car` and `truck` could."""
    same: Mask = numbers(pc.equal(one, other)) | (is_in(one, texts(_VEHICLES)) & is_in(other, texts(_VEHICLES)))
    return same


def may_coincide(one: Column, other: Column) -> Mask:
    """For pairs of categories: whether they are two objects even in one place, as a head and its helmet are."""
    pairs = texts([f"{a}|{b}" for pair in _COINCIDING for a, b in (pair, pair[::-1])])
    return is_in(pc.binary_join_element_wise(one, other, "|"), pairs)


def duplicates(found: pa.Table, owners: Indices, known: pa.Table, known_offsets: Indices) -> Mask:
    """Which found boxes repeat a known box of their image. Both tables have a `category` and coordinates."""
    counts = np.diff(known_offsets)[owners]
    one = np.repeat(np.arange(len(found)), counts)
    other = np.arange(len(one)) + np.repeat(known_offsets[owners] - (np.cumsum(counts) - counts), counts)
    overlap = box_iou(corners_of(bbox_of(found))[one], corners_of(bbox_of(known))[other])
    close = overlap > _SAME_KIND_IOU
    one, other, overlap = one[close], other[close], overlap[close]
    categories = found["category"].take(one), known["category"].take(other)
    repeated = same_kind(*categories) | ((overlap > _ANY_KIND_IOU) & ~may_coincide(*categories))
    return np.bincount(one[repeated], minlength=len(found)) > 0


def box_iou(one: Floats, other: Floats) -> Floats:
    """Of rows of corners, pair by pair."""
    shared = (np.minimum(one[:, 2:], other[:, 2:]) - np.maximum(one[:, :2], other[:, :2])).clip(0).prod(axis=1)
    areas = (one[:, 2:] - one[:, :2]).prod(axis=1) + (other[:, 2:] - other[:, :2]).prod(axis=1)
    overlap: Floats = shared / np.maximum(areas - shared, 1e-9)
    return overlap


def directory_of(kind: Kind) -> str:
    """Where the parts and logs lie, under the folder's root."""
    return f"generated/grounding/{kind}"


def fold_grounding(folder: Folder) -> None:
    """Turn the logs into parts. Needs the lock; rows show them from the next commit."""
    for kind, schema in SCHEMAS.items():
        if logs_in(folder.root / directory_of(kind)):
            fold_logs(folder, directory_of(kind), schema, folder.manifest.grounding.parts.setdefault(kind, []))


def purge_grounding(folder: Folder, hashes: Column) -> int:
    """Drop these images' results, which must have been folded, and say how many there were."""
    parts, purged = folder.manifest.grounding.parts, 0
    for kind, schema in SCHEMAS.items():
        kept = []
        for part in parts.get(kind, []):
            doomed = is_in(folder.read(part, ["sha256"])["sha256"], hashes)
            purged += int(doomed.sum())
            if not doomed.any():
                kept.append(part)
            elif not doomed.all():
                kept.append(folder.store(f"{directory_of(kind)}/part", schema, [folder.read(part).filter(~doomed)]))
        parts[kind] = kept
    return purged


def _with_discovered(chunk: Chunk, discoveries: Results) -> Chunk:
    """Duplicates are left out here too, because the source may have gained boxes since the objects were found."""
    if not len(discoveries):
        return chunk
    images = chunk.images
    listed = whole(discoveries.rows(chunk.subjects.keys[: len(images)], ["objects"])["objects"])
    found = pa.Table.from_struct_array(pc.list_flatten(listed))
    owners = np.repeat(np.arange(len(images)), numbers(pc.list_value_length(listed).fill_null(0)))
    new = ~duplicates(found, owners, chunk.boxes, offsets_of(chunk.image_of_box, len(images)))
    if not new.any():
        return chunk
    found, image_ids = found.filter(new), images["image_id"].take(owners[new])
    keys = box_keys(image_ids, found["category"], bbox_of(found))
    own = {name: found[name] for name in (*BBOX, "category")}
    added = table_of(TABLES["boxes"], image_id=image_ids, box=keys, origin="model", **own)
    boxes = pa.concat_tables([chunk.boxes, added])
    order = np.argsort(positions(boxes["image_id"], images["image_id"]), kind="stable")
    return Chunk(images, boxes.take(order).combine_chunks(), chunk.captions)
