"""A source as its rows show it: a chunk at a time, its own captions merged with those of the sets in use."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from mircaps_core.boxes import Keys
from mircaps_core.columns import Mask, first_of_each, is_in, joined, numbers, positions, sorted_positions, table_of
from mircaps_core.folder.chunks import Chunk, chunks_of
from mircaps_core.folder.generated import sets_in_use, subjects_of
from mircaps_core.folder.manifest import CaptionSet, StoredFile
from mircaps_core.folder.store import Folder, digest
from mircaps_core.schemas import TABLES

# Raise this when the same tables would give other rows: every folder then repacks when it next changes.
ROWS_VERSION = 1


def content_digest(folder: Folder, source: str) -> str:
    """Changes whenever anything that is derived from the source's own tables would."""
    entry = folder.source(source)
    tables = [entry.tables.get(name) for name in ("images", "boxes", "captions", "unmatched")]
    sets = [(used.origin, used.parts, used.use[source]) for used in sets_in_use(folder, source)]
    return digest(ROWS_VERSION, tables, sets, entry.inputs, entry.domain)


class _SetIndex:
    """Which parts of a set hold captions of which subjects."""

    def __init__(self, folder: Folder, parts: list[StoredFile]) -> None:
        tables = (folder.read(part, ["subject", "reason"]) for part in parts)
        held = [numbers(rows["subject"].filter(rows["reason"].is_null()).unique()) for rows in tables]
        subjects = np.concatenate([np.zeros(0, np.uint64), *held])
        order = np.argsort(subjects)
        self._subjects, self._parts = subjects[order], np.repeat(np.arange(len(parts)), list(map(len, held)))[order]

    def has(self, subjects: Keys) -> Mask:
        return sorted_positions(subjects, self._subjects) >= 0

    def parts_with(self, subjects: Keys) -> list[int]:
        subjects = np.sort(subjects)
        first, end = (np.searchsorted(self._subjects, subjects, side) for side in ("left", "right"))
        counts = end - first
        rows = np.repeat(end - counts.cumsum(), counts) + np.arange(counts.sum())
        return list(np.unique(self._parts[rows]).tolist())


class Stretch:
    """One chunk of a source. Generated captions are read only when `chunk` is asked for."""

    def __init__(self, folder: Folder, source: str, own: Chunk, sets: list[CaptionSet]) -> None:
        self._folder, self._source, self.own = folder, source, own
        self._sets: list[tuple[CaptionSet, _SetIndex, list[StoredFile]]] = []
        for each in sets:
            index = folder.remembered(_SetIndex, each.parts)
            if parts := [each.parts[number] for number in index.parts_with(own.subjects.keys)]:
                self._sets.append((each, index, parts))

    def digest(self) -> str:
        """Changes whenever `chunk` would."""
        sets = [(each.origin, each.use[self._source] == "replace", parts) for each, _, parts in self._sets]
        return digest(ROWS_VERSION, self.own.digest(), sets)

    def captioned_images(self) -> Mask:
        own = self.own
        described = own.captions["image_id"].filter(numbers(own.captions["box"]) == 0)
        return self._or_generated(is_in(own.images["image_id"], described), slice(len(own.images)))

    def captioned_boxes(self) -> Mask:
        own = self.own
        return self._or_generated(is_in(own.boxes["box"], own.captions["box"]), slice(len(own.images), None))

    def _or_generated(self, found: Mask, subjects: slice) -> Mask:
        for _, index, _ in self._sets:
            found |= index.has(self.own.subjects.keys[subjects])
        return found

    @cached_property
    def chunk(self) -> Chunk:
        if not self._sets:
            return self.own
        captions = self.own.captions
        for caption_set, _, parts in self._sets:
            generated = self._generated(caption_set, parts)
            if caption_set.use[self._source] == "replace":
                captions = captions.filter(~is_in(self._described(captions), self._described(generated)))
            else:
                generated = generated.filter(~is_in(self._described(generated), self._described(captions)))
            captions = pa.concat_tables([captions, generated])
        order = np.argsort(positions(captions["image_id"], self.own.images["image_id"]), kind="stable")
        return replace(self.own, captions=captions.take(order))

    def _generated(self, caption_set: CaptionSet, parts: list[StoredFile]) -> pa.Table:
        """The set's captions as rows of a `captions` table, whatever order they were written in."""
        subjects, found, places = self.own.subjects, [], []
        for part in parts:
            rows = self._folder.read(part, ["subject", "aspect", "rank", "text", "score", "sampling"])
            at = subjects.find(rows["subject"])
            wanted = (at >= 0) & numbers(rows["text"].is_valid())
            rows, at = rows.filter(wanted), at[wanted]
            own = {column: rows[column] for column in ("text", "aspect", "score")}
            own["image_id"] = self.own.images["image_id"].take(subjects.images[at])
            own["note"] = joined(f"recipe={caption_set.settings['recipe']} ", rows["sampling"])
            found.append(table_of(TABLES["captions"], box=subjects.boxes[at], origin=caption_set.origin, **own))
            places.append(at * 256 + numbers(rows["rank"]))
        # Two workers may have been given the same subject, if one of them seemed dead.
        place = np.concatenate(places)
        first = np.flatnonzero(first_of_each(place))
        return pa.concat_tables(found).take(first[np.argsort(place[first])])

    def _described(self, captions: pa.Table) -> Keys:
        """One number for each image or box that is described."""
        boxes, images = numbers(captions["box"]), positions(captions["image_id"], self.own.images["image_id"])
        return np.where(boxes == 0, images.astype(np.uint64), boxes)


def stretches_of(folder: Folder, source: str, without: str = "") -> Iterator[Stretch]:
    """`without` names a set to leave out."""
    sets = [each for each in sets_in_use(folder, source) if each is not folder.manifest.caption_sets.get(without)]
    images, boxes = folder.table(source, "images"), folder.table(source, "boxes")
    keys = subjects_of(folder, source).keys if sets or folder.manifest.grounding.files else None
    for own in chunks_of(images, boxes, folder.row_groups(source, "captions"), keys):
        yield Stretch(folder, source, own, sets)


def chunks_in_use(folder: Folder, source: str) -> Iterator[Chunk]:
    return (stretch.chunk for stretch in stretches_of(folder, source))
