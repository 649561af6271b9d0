"""Merging what arrives with what a source already holds."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.columns import (
    Column,
    Mask,
    is_in,
    numbers,
    positions,
    release_memory,
    runs,
    take_or_null,
    texts,
    with_column,
)
from mircaps_core.folder.chunks import rows_of
from mircaps_core.folder.store import Folder
from mircaps_core.report import Report
from mircaps_core.schemas import TABLES
from mircaps_fetch.intake.caption_tables import Resolved, follow_boxes, merged_captions, set_aside, unmatched_table
from mircaps_fetch.intake.incoming import Incoming
from mircaps_fetch.intake.label_rows import boxes_table
from mircaps_fetch.intake.spec import SourceSpec

_IMAGES_PER_PIECE = 8192
_NO_BOXES = TABLES["boxes"].empty_table()
_IMAGE_CHANGED = "its image was replaced by another"


class Merge:
    """The source's images once `arrived` join them. Nothing held is lost unless the spec says to replace."""

    def __init__(self, folder: Folder, spec: SourceSpec, arrived: pa.Table, report: Report) -> None:
        self._folder, self._spec, self._report = folder, spec, report
        held, self._arrived = self._held("images"), arrived["image_id"]
        self._staying = held.filter(~is_in(held["image_id"], arrived["image_id"]))
        self._same = same = held.filter(is_in(held["sha256"], arrived["sha256"]))
        self._relabelled = arrived["image_id"].filter(arrived["labelled"])
        # Images that come again without labels keep the ones they had.
        self._same_labels = same.filter(numbers(same["labelled"]) & ~is_in(same["image_id"], self._relabelled))
        self.images = pa.concat_tables([self._staying, _with_labels_of(arrived, self._same_labels)]).sort_by("image_id")

    def store_labels(self, incoming: Incoming, whole: Mask, captions: Sequence[Resolved]) -> None:
        """Store the boxes, the captions, and the captions that are kept aside."""
        entry = self._folder.source(self._spec.name)
        inputs = entry.inputs | ({self._spec.input: incoming.labelled_categories} if len(self._relabelled) else {})
        entry.inputs = {key: inputs.get(key, []) for key in sorted(pc.unique(self.images["input"]).to_pylist())}
        if staying := len(self._staying):
            self._report.notes.append(f"{staying:,} images of earlier additions stay; --replace keeps only these.")
        former, boxes = self._store_boxes(incoming, whole)
        release_memory()
        self.store_captions(captions, incoming.image_ids, former, boxes)

    def store_captions(
        self, new: Sequence[Resolved], incoming_ids: Column, former: pa.Table = _NO_BOXES, boxes: pa.Table = _NO_BOXES
    ) -> None:
        """A file that is given again replaces its own. `former` and `boxes` are as `_store_boxes` returns them."""
        folder, source, report = self._folder, self._spec.name, self._report
        held = self._held("unmatched")
        # Unmatched captions have no image, so only an input that covers the whole source can replace them.
        covering = (each for each in new if each.replaces is None or len(each.replaces) == len(self.images))
        replaced = texts([] if len(self._staying) else [each.joined.rows.file.origin for each in covering])
        aside = [held.filter(~is_in(held["origin"], replaced))]

        def earlier() -> Iterator[pa.Table]:
            for captions in self._held_in_pieces("captions"):
                kept, changed = self._sorted_out(captions, new)
                kept, orphans = follow_boxes(kept, former, boxes, report)
                aside.extend([set_aside(changed, _IMAGE_CHANGED, report), orphans])
                yield kept

        stored = folder.source(source).tables.get("captions")
        image_ids = self.images["image_id"].combine_chunks()
        rows = positions(incoming_ids, image_ids)
        pieces = merged_captions(earlier(), stored.rows if stored else 0, new, rows, image_ids, report)
        folder.set_table(source, "captions", pieces)
        aside += (unmatched_table(each, report) for each in new)
        folder.set_table(source, "unmatched", _distinct_rows(pa.concat_tables(aside)))

    def _store_boxes(self, incoming: Incoming, whole: Mask) -> tuple[pa.Table, pa.Table]:
        """Returns the former boxes that are gone, and the boxes that their images have now."""
        rows, image_ids = incoming.targets.rows, self.images["image_id"]
        untouched = is_in(image_ids, pa.concat_tables([self._staying, self._same_labels])["image_id"])
        places = np.full(len(incoming.listed), -1)
        places[incoming.kept[whole]] = positions(incoming.image_ids.take(incoming.kept[whole]), image_ids)
        images = np.where(rows.kept, places[rows.image], -1)
        spans = [(start, start + _IMAGES_PER_PIECE) for start in range(0, len(image_ids), _IMAGES_PER_PIECE)]
        gone, successors = [_NO_BOXES], [_NO_BOXES]

        def pieces() -> Iterator[pa.Table]:
            former = rows_of(spans, image_ids, "boxes", self._held_in_pieces("boxes"))
            for (start, end), before in zip(spans, former, strict=True):
                stays = untouched[start:end][positions(before["image_id"], image_ids[start:end])]
                own = np.flatnonzero((images >= start) & (images < end))
                if stays.all() and not len(own):
                    yield before
                    continue
                arriving = boxes_table(rows, own, incoming.image_ids, self._spec.box_origin)
                boxes = pa.concat_tables([before.filter(stays), arriving])
                gone.append(before.filter(~is_in(before["box"], boxes["box"])))
                successors.append(boxes.filter(is_in(boxes["image_id"], gone[-1]["image_id"])))
                yield boxes.sort_by("image_id")

        self._folder.set_table(self._spec.name, "boxes", pieces())
        return pa.concat_tables(gone), pa.concat_tables(successors)

    def _sorted_out(self, captions: pa.Table, new: Sequence[Resolved]) -> tuple[pa.Table, pa.Table]:
        """Of some held captions: those that stay, and those whose image has changed."""
        ids, run = runs(captions["image_id"])
        arriving, same = is_in(ids, self._arrived)[run], is_in(ids, self._same["image_id"])[run]
        if not arriving.any():
            return captions, captions[:0]
        again = np.zeros(len(captions), bool)
        for each in new:
            file, named = each.joined.rows.file, arriving if each.replaces is None else is_in(ids, each.replaces)[run]
            of_level = (numbers(captions["box"]) != 0) == (file.level == "region")
            again |= numbers(pc.equal(captions["origin"], file.origin)) & of_level & named
        return captions.filter(~arriving | (same & ~again)), captions.filter(arriving & ~same & ~again)

    def _held_in_pieces(self, name: str) -> Iterable[pa.Table]:
        return () if self._spec.replace else self._folder.row_groups(self._spec.name, name)

    def _held(self, name: str) -> pa.Table:
        return TABLES[name].empty_table() if self._spec.replace else self._folder.table(self._spec.name, name)


def _with_labels_of(arrived: pa.Table, earlier: pa.Table) -> pa.Table:
    rows = positions(arrived["image_id"], earlier["image_id"])
    for name in ("labelled", "input"):
        column = pc.coalesce(take_or_null(earlier[name], rows), arrived[name])
        arrived = with_column(arrived, name, column)
    return arrived


def _distinct_rows(table: pa.Table) -> pa.Table:
    return table.group_by(table.column_names, use_threads=False).aggregate([]).cast(table.schema)
