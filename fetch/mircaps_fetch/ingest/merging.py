"""Merging what arrives with what a source already holds."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.boxes import Keys
from mircaps_core.columns import (
    Column,
    Mask,
    is_in,
    numbers,
    positions,
    release_memory,
    take_or_null,
    texts,
    with_column,
)
from mircaps_core.folder.chunks import image_rows, rows_of
from mircaps_core.folder.layout import BOX_GONE
from mircaps_core.folder.regions import Identified, departed_rows, identify_boxes, still_away
from mircaps_core.folder.store import Folder, digest
from mircaps_core.report import Report
from mircaps_core.schemas import TABLES
from mircaps_fetch.ingest import SourceSpec
from mircaps_fetch.ingest.boxes import boxes_table
from mircaps_fetch.ingest.captions import (
    Resolved,
    keep_off_successors,
    keep_on_regions,
    merged_captions,
    unmatched_table,
)
from mircaps_fetch.ingest.images import Incoming

_IMAGES_PER_PIECE = 8192


class _Relabelling(NamedTuple):
    """What new labels did to the regions."""

    # Pairs: the key of an incoming box, and the id of the region that it is.
    renamed: Keys = np.zeros((0, 2), np.uint64)
    caption_moves: Keys = np.zeros((0, 2), np.uint64)
    gone: Keys = np.zeros(0, np.uint64)
    # The images in which a region has another label row now.
    reordered: pa.Array = texts([])


_NO_RELABELLING = _Relabelling()


class Merge:
    """The source's images once `arrived` join them. Nothing that it holds is lost unless the spec says to replace."""

    def __init__(self, folder: Folder, spec: SourceSpec, arrived: pa.Table, report: Report) -> None:
        self._folder, self._spec, self._report = folder, spec, report
        existing = self._existing("images")
        self._staying = existing.filter(~is_in(existing["image_id"], arrived["image_id"]))
        same = existing.filter(is_in(existing["sha256"], arrived["sha256"]))
        earlier = self._staying.filter(pc.equal(self._staying["input"], spec.input))
        successors = take_or_null(arrived["image_id"], positions(earlier["original_path"], arrived["original_path"]))
        # Stored images whose file now holds another photo, and that photo's id.
        self._namesakes = pa.table({"image_id": earlier["image_id"], "successor": successors}).drop_null()
        self._relabelled = arrived["image_id"].filter(arrived["labelled"])
        # Images that come again without labels keep the ones they had, and any boxes that a detector gave them.
        self._same_labels = same.filter(~is_in(same["image_id"], self._relabelled))
        labelled = self._same_labels.filter(self._same_labels["labelled"])
        self.images = pa.concat_tables([self._staying, _with_labels_of(arrived, labelled)]).sort_by("image_id")

    def store_labels(self, incoming: Incoming, whole: Mask, captions: Sequence[Resolved]) -> None:
        """Store the boxes, the captions, and the captions that found no image or box."""
        entry = self._folder.source(self._spec.name)
        inputs = entry.inputs | ({self._spec.input: incoming.labelled_categories} if len(self._relabelled) else {})
        entry.inputs = {key: inputs.get(key, []) for key in sorted(pc.unique(self.images["input"]).to_pylist())}
        if staying := len(self._staying):
            self._report.notes.append(f"Images of earlier additions stay ({staying:,}); --replace keeps only these.")
        relabelling = self._store_boxes(incoming, whole)
        release_memory()
        self.store_captions(captions, incoming.image_ids, relabelling)

    def store_captions(
        self, new: Sequence[Resolved], incoming_ids: Column, boxes: _Relabelling = _NO_RELABELLING
    ) -> None:
        folder, source, report = self._folder, self._spec.name, self._report

        def stored(columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
            for own in () if self._spec.replace else folder.row_groups(source, "captions", columns):
                yield with_column(own, "box", pa.array(_mapped(numbers(own["box"]), boxes.caption_moves)))

        def counted(captions: pa.Table) -> pa.Table:
            if (gone := np.isin(numbers(captions["box"]), boxes.gone)).any():
                report.add_all(
                    f"caption kept aside: {BOX_GONE}", *captions.select(["image_id", "text"]).filter(gone).columns
                )
            return captions

        table, corrected = folder.stored(source, "captions"), self._files_given_again(new)
        for each in new:
            each.box = _mapped(each.box, boxes.renamed)
            keep_on_regions(each, stored, incoming_ids, boxes.reordered)
            if len(self._namesakes) and each.joined.rows.file.origin in corrected:
                keep_off_successors(each, stored, incoming_ids, self._namesakes)
        image_ids = self.images["image_id"].combine_chunks()
        rows, count = positions(incoming_ids, image_ids), table.rows if table else 0
        pieces = merged_captions(map(counted, stored()), count, new, rows, image_ids, report, corrected)
        folder.set_table(source, "captions", pieces)
        self._store_unmatched(new, corrected)

    def _store_unmatched(self, new: Sequence[Resolved], corrected: set[str]) -> None:
        """Earlier ones stay, unless their file has been tried again."""
        unmatched = self._existing("unmatched")
        for rows in (each.joined.rows for each in new if len(unmatched) and len(each.joined.rows.text)):
            tried_again = (rows.file.origin in corrected) | is_in(unmatched["text"], rows.text)
            unmatched = unmatched.filter(~(tried_again & numbers(pc.equal(unmatched["origin"], rows.file.origin))))
        unmatched = pa.concat_tables([unmatched, *(unmatched_table(each, self._report) for each in new)])
        self._folder.set_table(self._spec.name, "unmatched", _distinct_rows(unmatched))

    def _files_given_again(self, new: Sequence[Resolved]) -> set[str]:
        """The origins that have only ever stood for one file. `week1/a.csv` and `week2/a.csv` share theirs."""
        paths = self._folder.source(self._spec.name).reading.setdefault("caption files", {})
        for file in (each.joined.rows.file for each in new):
            member = file.member
            place = os.fsencode(os.path.realpath(member.place)) if isinstance(member.place, str) else self._spec.input
            paths[file.origin] = sorted({*paths.get(file.origin, ()), digest(place, member.path)})
        return {origin for origin, own in paths.items() if len(own) == 1}

    def _store_boxes(self, incoming: Incoming, whole: Mask) -> _Relabelling:
        folder, source = self._folder, self._spec.name
        rows, image_ids = incoming.targets.rows, self.images["image_id"]
        untouched = pa.concat_tables([self._staying, self._same_labels])["image_id"].combine_chunks()
        places = np.full(len(incoming.listed), -1)
        places[incoming.kept[whole]] = positions(incoming.image_ids.take(incoming.kept[whole]), image_ids)
        owners = np.where(rows.kept, places[rows.image], -1)
        spans = [(start, start + _IMAGES_PER_PIECE) for start in range(0, len(image_ids), _IMAGES_PER_PIECE)]
        former_images, edits = folder.table(source, "images", ["image_id", "sha256"]), folder.table(source, "edits")
        left = former_images.filter(~is_in(former_images["sha256"], self.images["sha256"]))
        departed, found = [departed_rows(left)], [_NO_RELABELLING]

        def pieces() -> Iterator[pa.Table]:
            earlier = (
                rows_of(spans, image_ids, name, folder.row_groups(source, name)) for name in ("boxes", "departed")
            )
            for (start, end), before, known in zip(spans, *earlier, strict=True):
                stays = image_rows(before, pa.table({"image_id": untouched})) >= 0
                own = np.flatnonzero((owners >= start) & (owners < end))
                images, replaced = self.images[start:end], before.filter(~stays)
                arriving = boxes_table(rows, own, incoming.image_ids, self._spec.box_origin)
                known = pa.concat_tables([departed_rows(former_images, replaced), known])
                identified = identify_boxes(images, arriving, known, edits)
                departed.append(still_away(known, images, identified.boxes))
                found.append(_relabelling(replaced, arriving, identified))
                # Labels without any outline say nothing of the masks that their regions have.
                boxes = _with_kept(identified.boxes, replaced, ("tags", "mask") if rows.masks is None else ("tags",))
                changed = len(own) or len(replaced)
                yield pa.concat_tables([before.filter(stays), boxes]).sort_by("image_id") if changed else before

        folder.set_table(source, "boxes", pieces())
        if len(rows_left := pa.concat_tables(departed)) or folder.stored(source, "departed"):
            folder.set_table(source, "departed", rows_left.sort_by("image_id"))
        *keys, images = zip(*found, strict=True)
        return _Relabelling._make([*map(np.concatenate, keys), pa.concat_arrays(images)])

    def _existing(self, name: str) -> pa.Table:
        return TABLES[name].empty_table() if self._spec.replace else self._folder.table(self._spec.name, name)


def _relabelling(replaced: pa.Table, arriving: pa.Table, identified: Identified) -> _Relabelling:
    boxes = identified.boxes
    at = positions(replaced["box"], boxes["box"])
    moved = (at < 0) | (np.append(numbers(boxes["row"]), -1)[at] != numbers(replaced["row"].fill_null(-1)))
    keys, ids = numbers(arriving["box"]), numbers(boxes["box"])
    return _Relabelling(
        renamed=np.column_stack([keys, ids])[keys != ids],
        caption_moves=identified.caption_moves,
        gone=numbers(replaced["box"])[at < 0],
        reordered=pc.unique(replaced["image_id"].filter(moved)),
    )


def _mapped(keys: Keys, pairs: Keys) -> Keys:
    if not len(pairs):
        return keys
    at = positions(keys, pairs[:, 0])
    return np.where(at >= 0, pairs[at, 1], keys)


def _with_kept(boxes: pa.Table, replaced: pa.Table, columns: Sequence[str]) -> pa.Table:
    """The boxes, with these columns as their regions had them."""
    for name in columns:
        if replaced[name].null_count < len(replaced):
            boxes = with_column(boxes, name, take_or_null(replaced[name], positions(boxes["box"], replaced["box"])))
    return boxes


def _with_labels_of(arrived: pa.Table, earlier: pa.Table) -> pa.Table:
    rows = positions(arrived["image_id"], earlier["image_id"])
    for name in ("labelled", "input"):
        column = pc.coalesce(take_or_null(earlier[name], rows), arrived[name])
        arrived = with_column(arrived, name, column)
    return arrived


def _distinct_rows(table: pa.Table) -> pa.Table:
    return table.group_by(table.column_names, use_threads=False).aggregate([]).cast(table.schema)
