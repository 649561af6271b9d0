"""Which of the results of `mircaps ground` belong to a chunk's images and boxes.

Each result has a `subject`. For a mask or a description that is its box, and for a discovery its image (see
`generated.Subjects`). A scene's subject is its image with all its boxes, so once they change it is not found.
The subject of a scene that drew on region captions takes those in too, to the same end.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Literal, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.boxes import Keys, bbox_of, box_iou, corners_of, hashes_of, model_boxes
from mircaps_core.columns import (
    Column,
    Indices,
    Mask,
    concatenated_ranges,
    is_in,
    numbers,
    positions,
    sorted_positions,
    texts,
    whole,
    with_column,
)
from mircaps_core.folder.chunks import Chunk, in_order_of
from mircaps_core.folder.edits import first_boxes
from mircaps_core.folder.generated import Generated, grounding_results
from mircaps_core.folder.manifest import ChunkPlace, StoredFile
from mircaps_core.folder.store import Folder

Kind = Literal["discoveries", "masks", "descriptions", "scenes"]

KINDS: tuple[Kind, ...] = get_args(Kind)

# The source's own outline counts as the mask of a run that no `--redo` comes after.
_IMPORTED_RUN = np.iinfo(np.int32).max

_VEHICLES = ("vehicle", "car", "bus", "truck", "motorcycle", "bicycle")
# Two objects that may well fill the same box.
_COINCIDING = (("head", "helmet"), ("person", "vest"), ("fire", "smoke"))
_SAME_KIND_IOU, _ANY_KIND_IOU = 0.5, 0.8


class GroundingResults:
    """The results of one kind: for each subject the latest final one, or failing that the latest.

    Only keys are held in memory.
    """

    def __init__(self, store: Generated, pieces: Sequence[StoredFile | pa.Table]) -> None:
        self._store, self._pieces = store, pieces
        columns = ["subject", "run", "settled"]
        keys = [store.read(piece, columns) for piece in pieces]
        self._starts = np.cumsum([0, *map(len, keys)])
        index = pa.concat_tables([store.schema.empty_table().select(columns), *keys])
        subjects, runs, final = (numbers(index[name]) for name in columns)
        # The sort is stable, so where two workers of one run did the same work, the first to be stored counts.
        order = np.lexsort((-runs, ~final, subjects))
        self._subjects, first = np.unique(subjects[order], return_index=True)
        # Each ends with the value for a subject that has no result.
        self._places = np.append(order[first], -1)
        self._runs, self._final = np.append(runs[order[first]], -1), np.append(final[order[first]], False)

    def __len__(self) -> int:
        return len(self._subjects)

    def runs(self, subjects: Keys, *, final_only: bool = False) -> Indices:
        """The run that made each subject's result, or -1."""
        at = sorted_positions(subjects, self._subjects)
        return np.where(self._final[at] | (not final_only), self._runs[at], -1)

    def later_of(self, one: Keys, other: Keys) -> Keys:
        """Of each pair of subjects, the one whose result would count if they were the same subject."""
        final, other_final = (self.runs(each, final_only=True) for each in (one, other))
        is_later = np.where(final == other_final, self.runs(other) > self.runs(one), other_final > final)
        return np.where(is_later, other, one)

    def rows(self, subjects: Keys, columns: Sequence[str]) -> pa.Table:
        """One row for each subject, all null where it has no result."""
        places = self._places[sorted_positions(subjects, self._subjects)]
        wanted = np.unique(places[places >= 0])
        pieces = np.searchsorted(self._starts, wanted, "right") - 1
        found = [
            self._store.read(self._pieces[piece], columns).take(wanted[pieces == piece] - self._starts[piece])
            for piece in np.unique(pieces).tolist()
        ]
        rows = pa.concat_tables([self._store.schema.empty_table().select(columns), *found])
        return rows.take(pa.array(np.searchsorted(wanted, places), mask=places < 0))


class Grounding(dict[Kind, GroundingResults]):
    """The folder's results, by kind: those in the rows, only those of one chunk, or `with_logs` all that exist."""

    def __init__(self, folder: Folder, chunk: ChunkPlace | None = None, *, with_logs: bool = False) -> None:
        for kind in KINDS:
            store = grounding_results(folder, kind)
            parts = [store.parts[number] for number in chunk.parts.get(store.name, [])] if chunk else store.parts
            read = partial(GroundingResults, store, store.pieces() if with_logs else list(parts))
            self[kind] = read() if with_logs else folder.kept((store.name, *parts), read)
        self.published_runs = [at for at, run in enumerate(folder.manifest.grounding.runs) if "published" in run]


class GroundedChunk:
    """A chunk with its results. In `chunk.boxes`, each image's discovered objects follow its labels."""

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

    @cached_property
    def _scene_subjects(self) -> Keys:
        """For each image, that of its latest scene, which may have drawn on the region captions that it has now."""
        (captions, boxes), scenes = self.chunk.box_captions, self.subjects["scenes"]
        quoting = with_captions(scenes, captions["text"], self.subjects["masks"][boxes], self.chunk.image_of_box[boxes])
        return self._grounding["scenes"].later_of(quoting, scenes)

    def rows(self, kind: Kind, columns: Sequence[str], chosen: Indices | slice = slice(None)) -> pa.Table:
        """A row for each image or box, or for those `chosen`. All null where there is no result."""
        rows = self._grounding[kind].rows(self._standing(kind)[chosen], columns)
        if kind == "masks" and (own := self.chunk.boxes["mask"]).null_count < len(own):
            own, origin = (each.take(np.arange(len(own))[chosen]) for each in (own, self.chunk.boxes["origin"]))
            for name, column in {
                "counts": own,
                "origin": pc.if_else(pc.equal(origin, "model"), "model", "source"),
            }.items():
                if name in columns:
                    rows = with_column(rows, name, pc.if_else(own.is_valid(), column, rows[name]))
        return rows

    def runs(self, kind: Kind, *, final_only: bool = False) -> Indices:
        runs = self._grounding[kind].runs(self._standing(kind), final_only=final_only)
        return np.where(numbers(self.chunk.boxes["mask"].is_valid()), _IMPORTED_RUN, runs) if kind == "masks" else runs

    def _standing(self, kind: Kind) -> Keys:
        """The subjects, with 0 for each whose result may rest on words that an edit has taken out since."""
        chunk = self.chunk
        count = len(chunk.images if kind in ("discoveries", "scenes") else chunk.boxes)
        if not len(self._grounding[kind]):  # spares a folder that was never grounded the hashing of its boxes
            return np.zeros(count, np.uint64)
        subjects = self._scene_subjects if kind == "scenes" else self.subjects[kind]
        edits = chunk.edits.filter(chunk.edits["runs_before"].is_valid())
        if kind not in ("descriptions", "scenes") or not len(edits):
            return subjects
        column, among = ("image_id", chunk.images) if kind == "scenes" else ("box", chunk.boxes)
        at, outdated = positions(edits[column], among[column]), np.full(count, -1)
        np.maximum.at(outdated, at[at >= 0], numbers(edits["runs_before"])[at >= 0])
        runs = self._grounding[kind].runs(subjects)
        # A published version may be fetched after the edit, and still have been written before it.
        stale = (runs < outdated) | ((outdated >= 0) & np.isin(runs, self._grounding.published_runs))
        return np.where(stale, np.uint64(0), subjects)


def scene_subjects(images: Keys, boxes: Keys, image_of_box: Indices) -> Keys:
    """The sum of an image's subject and those of its boxes, which does not depend on their order."""
    scenes = images.copy()
    np.add.at(scenes, image_of_box, boxes)
    return scenes


def with_captions(scenes: Keys, captions: Column, boxes: Keys, images: Indices) -> Keys:
    """The subjects of scenes that drew on region captions. `boxes` and `images` say which each caption is about."""
    return scene_subjects(scenes, hashes_of(captions) * (boxes | np.uint64(1)), images)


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
    other = concatenated_ranges(known_offsets[owners], counts)
    overlap = box_iou(corners_of(bbox_of(found))[one], corners_of(bbox_of(known))[other])
    close = overlap > _SAME_KIND_IOU
    one, other, overlap = one[close], other[close], overlap[close]
    categories = found["category"].take(one), known["category"].take(other)
    repeated = same_kind(*categories) | ((overlap > _ANY_KIND_IOU) & ~may_coincide(*categories))
    return np.bincount(one[repeated], minlength=len(found)) > 0


def _with_discovered(chunk: Chunk, discoveries: GroundingResults) -> Chunk:
    """Duplicates are left out here too, because the source may have gained boxes since the objects were found.

    A box that a person has moved or dropped counts where it was, or a model's guess would take its place.
    """
    if not len(discoveries):
        return chunk
    images = chunk.images
    listed = whole(discoveries.rows(chunk.subjects.keys[: len(images)], ["objects"])["objects"])
    found = pa.Table.from_struct_array(pc.list_flatten(listed))
    owners = np.repeat(np.arange(len(images)), numbers(pc.list_value_length(listed).fill_null(0)))
    known = replace(chunk, boxes=in_order_of(images, chunk.boxes, first_boxes(chunk.edits)))
    new = ~duplicates(found, owners, known.boxes, known.box_offsets)
    if not new.any():
        return chunk
    added = model_boxes(images["image_id"].take(owners[new]), found.filter(new))
    return replace(chunk, boxes=in_order_of(images, chunk.boxes, added))
