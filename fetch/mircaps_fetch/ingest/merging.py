"""Merging what arrives with what a source already holds."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.boxes import Keys, hashes_of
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
from mircaps_core.folder.regions import departed_rows, identify_boxes
from mircaps_core.folder.store import Folder, digest
from mircaps_core.report import Report
from mircaps_core.schemas import TABLES
from mircaps_fetch.ingest import SourceSpec
from mircaps_fetch.ingest.boxes import boxes_table
from mircaps_fetch.ingest.captions import Resolved, keep_on_regions, merged_captions, unmatched_table
from mircaps_fetch.ingest.images import Incoming

_IMAGES_PER_PIECE = 8192
_NO_KEYS = np.zeros(0, np.uint64)


class _Relabelling(NamedTuple):
    """What new labels did to the regions."""

    # The keys of incoming boxes that are regions of another id, and those ids.
    keys: Keys = _NO_KEYS
    ids: Keys = _NO_KEYS
    gone: Keys = _NO_KEYS
    following_edits: Keys = _NO_KEYS
    # The images in which a region has another label row now.
    images: pa.Array = texts([])


_NO_RELABELLING = _Relabelling()


class Merge:
    """The source's images once `arrived` join them. Nothing that it holds is lost unless the spec says to replace."""

    def __init__(self, folder: Folder, spec: SourceSpec, arrived: pa.Table, report: Report) -> None:
        self._folder, self._spec, self._report = folder, spec, report
        existing = self._existing("images")
        self._staying = existing.filter(~is_in(existing["image_id"], arrived["image_id"]))
        same = existing.filter(is_in(existing["sha256"], arrived["sha256"]))
        self._relabelled = arrived["image_id"].filter(arrived["labelled"])
        # Images that come again without labels keep the ones they had.
        self._same_labels = same.filter(numbers(same["labelled"]) & ~is_in(same["image_id"], self._relabelled))
        self.images = pa.concat_tables([self._staying, _with_labels_of(arrived, self._same_labels)]).sort_by("image_id")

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
        for each in new:
            if len(boxes.keys):
                at = positions(each.box, boxes.keys)
                each.box[at >= 0] = boxes.ids[at[at >= 0]]
            if not self._spec.replace:
                keep_on_regions(folder, source, each, incoming_ids, boxes.images)

        def earlier() -> Iterator[pa.Table]:
            for captions in () if self._spec.replace else folder.row_groups(source, "captions"):
                keys = numbers(captions["box"])
                if (aside := np.isin(keys, boxes.gone)).any():
                    report.add_all(
                        f"caption kept aside: {BOX_GONE}",
                        captions["image_id"].filter(aside),
                        captions["text"].filter(aside),
                    )
                # These describe the region as it was before a person changed it, so they go to an id that no box has.
                if (outdated := np.isin(keys, boxes.following_edits)).any():
                    captions = with_column(captions, "box", pa.array(np.where(outdated, ~keys, keys)))
                yield captions

        stored, corrected = folder.stored(source, "captions"), self._files_given_again(new)
        image_ids = self.images["image_id"].combine_chunks()
        rows = positions(incoming_ids, image_ids)
        pieces = merged_captions(earlier(), stored.rows if stored else 0, new, rows, image_ids, report, corrected)
        folder.set_table(source, "captions", pieces)
        unmatched = self._existing("unmatched")
        for rows_given in (each.joined.rows for each in new if len(unmatched) and len(each.joined.rows.text)):
            tried_again = (rows_given.file.origin in corrected) | is_in(unmatched["text"], rows_given.text)
            unmatched = unmatched.filter(
                ~(tried_again & numbers(pc.equal(unmatched["origin"], rows_given.file.origin)))
            )
        unmatched = pa.concat_tables([unmatched, *(unmatched_table(each, report) for each in new)])
        folder.set_table(source, "unmatched", _distinct_rows(unmatched))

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
                boxes, following_edits = identify_boxes(images, arriving, known, edits)
                present = np.append(hashes_of(images["sha256"]), np.uint64(0))[image_rows(known, images)]
                is_back = (present == numbers(known["content"])) & is_in(
                    known["box"], np.append(numbers(boxes["box"]), np.uint64(0))
                )
                departed.append(known.filter(~is_back))
                at = positions(replaced["box"], boxes["box"])
                moved = (at < 0) | (np.append(numbers(boxes["row"]), -1)[at] != numbers(replaced["row"].fill_null(-1)))
                renamed = numbers(boxes["box"]) != numbers(arriving["box"])
                keys, ids = (numbers(each["box"])[renamed] for each in (arriving, boxes))
                relabelled = pc.unique(replaced["image_id"].filter(moved))
                found.append(_Relabelling(keys, ids, numbers(replaced["box"])[at < 0], following_edits, relabelled))
                # Labels without any outline say nothing of the masks that their regions have.
                for name in ("tags", "mask") if rows.masks is None else ("tags",):
                    if replaced[name].null_count < len(replaced):
                        kept = take_or_null(replaced[name], positions(boxes["box"], replaced["box"]))
                        boxes = with_column(boxes, name, kept)
                yield (
                    pa.concat_tables([before.filter(stays), boxes]).sort_by("image_id")
                    if len(own) or len(replaced)
                    else before
                )

        folder.set_table(source, "boxes", pieces())
        if len(rows_left := pa.concat_tables(departed)) or folder.stored(source, "departed"):
            folder.set_table(source, "departed", rows_left.sort_by("image_id"))
        *keys, images = zip(*found, strict=True)
        return _Relabelling._make([*map(np.concatenate, keys), pa.concat_arrays(images)])

    def _existing(self, name: str) -> pa.Table:
        return TABLES[name].empty_table() if self._spec.replace else self._folder.table(self._spec.name, name)


def _with_labels_of(arrived: pa.Table, earlier: pa.Table) -> pa.Table:
    rows = positions(arrived["image_id"], earlier["image_id"])
    for name in ("labelled", "input"):
        column = pc.coalesce(take_or_null(earlier[name], rows), arrived[name])
        arrived = with_column(arrived, name, column)
    return arrived


def _distinct_rows(table: pa.Table) -> pa.Table:
    return table.group_by(table.column_names, use_threads=False).aggregate([]).cast(table.schema)
