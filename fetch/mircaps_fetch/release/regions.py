"""Joining the release's region captions, without assuming that our boxes are in the authors' order.

A caption joins by coordinates, through the release's own label file, or when its box is the only one of its
category. The rest are left unmatched, or with `--box-order upstream` joined by position and marked.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.boxes import crop_windows
from mircaps_core.columns import Column, Indices, Mask, first_of_each, texts
from mircaps_core.folder.files import replace_file
from mircaps_core.folder.store import Folder
from mircaps_core.printable import counted
from mircaps_core.report import Report
from mircaps_fetch.captions.boxes import Counting, rows_by_coordinates, rows_by_index
from mircaps_fetch.captions.join import Joined, region_keys, whole_numbers
from mircaps_fetch.captions.names import Miss
from mircaps_fetch.captions.reading import CaptionRows
from mircaps_fetch.captions.targets import StatedCategories, Targets
from mircaps_fetch.labels.model import Box
from mircaps_fetch.release import faults
from mircaps_fetch.release.boxes import References, misfits, references, release_rows, sole_boxes
from mircaps_fetch.release.order import CaptionedCrop, OrderEvidence, order_page, weigh_order
from mircaps_fetch.sources.declaration import Source
from mircaps_fetch.tables.headers import coordinates_in
from mircaps_fetch.tree import Member

BoxOrder = Literal["certain", "upstream"]

BY_ORDER_NOTE = "joined by upstream box order, which is not confirmed"

# With more misfits than this, the index counts over something other than the release's label files.
_MOST_MISFITS = 0.1
_SAMPLES = 12
_SMALLEST_LEGIBLE_SIDE = 32


class JoinSettings(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the user may say about the release's columns and keys. A default means that nothing was said."""

    columns: dict[str, str] = {}
    index_from: int | None = None
    index_per_category: bool = False
    bbox_format: str | None = None
    box_order: BoxOrder | None = None


class OrderVerdict(NamedTuple):
    # Captions whose fate depends on `box_order`.
    by_order: int = 0
    notes: Sequence[str] = ()


@dataclass
class RegionCaptions:
    source: Source
    rows: CaptionRows
    settings: JoinSettings
    # Of the images being ingested: their files, and which of their label rows mark a crowd.
    members: Sequence[Member]
    crowds: Mask
    # The release's label files where the boxes are rebuilt (perhaps none); None where they are the boxes.
    release_labels: Sequence[tuple[str, list[Box]]] | None
    # What the release's labels got wrong; after `join`, what its prompts did.
    mistake: faults.Mistake

    _evidence: OrderEvidence | None = None
    _samples: list[CaptionedCrop] = field(default_factory=list)
    _by_order: int = 0
    _placeable: int = 0

    def join(self, targets: Targets, report: Report) -> Joined:
        images, known, keys = region_keys(self.rows, targets)
        own = images[known]
        category, self.mistake = faults.stated_categories(
            self.source, keys.get("category"), own, targets.rows, self.mistake
        )
        label_rows, by_order = np.full(len(images), Miss.IMAGE_DROPPED, np.int64), np.zeros(len(images), bool)
        coordinates = coordinates_in(keys, self.rows.headers)
        # FGVC has one box an image, and its coordinates may be fractions of the image without its strip.
        if coordinates and not self.source.hidden_bottom:
            values, formats = coordinates
            formats = (self.settings.bbox_format,) if self.settings.bbox_format else formats
            stated = StatedCategories(targets.rows, category, len(own))
            label_rows[known] = rows_by_coordinates(targets, own, values, formats, stated, self._file)
        else:
            index = whole_numbers(keys["index"]) if "index" in keys else np.full(len(own), -1)
            boxes = references(own, index, category)
            found = self._certain(targets, boxes, report)
            if (unplaced := found == Miss.ORDER_UNKNOWN).any():
                placed = self._by_upstream_order(targets, boxes, unplaced, known)
                if self.settings.box_order == "upstream":
                    found[unplaced] = placed[unplaced]
                    by_order[known] = (unplaced & (placed >= 0))[boxes.of_record]
            label_rows[known] = found[boxes.of_record]
        return Joined(self.rows, images, label_rows, self._notes(targets, label_rows, by_order, report))

    def verdict(self, folder: Folder) -> OrderVerdict:
        name, evidence = self.source.name, self._evidence
        page = folder.root / "reports" / f"{name}-box-order.html"
        if evidence is None:
            page.unlink(missing_ok=True)
            return OrderVerdict()
        # The takedown list is applied after the join.
        kept = set(folder.table(name, "images", ["original_path"])["original_path"].to_pylist())
        samples = [sample for sample in self._samples if sample.image.path in kept]
        replace_file(page, [order_page(name, evidence, samples).encode()])
        if self.settings.box_order == "upstream":
            first = (
                f"Joined {counted(self._placeable, 'region caption')} by upstream box order, with a note in "
                f"caption_info. `mircaps fetch {name} --box-order certain` takes them out again."
            )
        else:
            first = (
                f"The authors' order of boxes is unknown, which leaves {counted(self._by_order, 'region caption')} "
                f"unmatched. "
                f"`mircaps fetch {name} --box-order upstream` would join {self._placeable:,} of them, marked as such."
            )
        notes = [first, str(evidence), f"Judge it by the captioned crops in {page}"]
        if evidence.disputed:
            notes.append(
                f"Ways of counting that fit equally well disagree on {counted(evidence.disputed, 'index')}, "
                "left unmatched. --index-from and --index-per-category may settle it."
            )
        return OrderVerdict(self._by_order, notes)

    @property
    def _file(self) -> str:
        return self.rows.file.member.name

    @property
    def _counting(self) -> Counting:
        return Counting(self.settings.index_from, self.settings.index_per_category)

    def _certain(self, targets: Targets, boxes: References, report: Report) -> Indices:
        """A row or a Miss for each reference; ORDER_UNKNOWN for those that only their position could place."""
        found = sole_boxes(targets, boxes)
        several = found == Miss.SEVERAL_BOXES
        if not (boxes.index >= 0).any():
            if several.any():
                header = self.rows.file.member.read()[:300].decode(errors="replace").splitlines()[0]
                report.notes.append(
                    f"{self._file} starts {header!r}, and no column of it is understood to say which box a caption is "
                    "of. Name one with --columns index=NAME, bbox=NAME or crop=NAME."
                )
            return found
        found[several & (boxes.index >= 0)] = Miss.ORDER_UNKNOWN
        if several.any() and self.release_labels != []:
            through = self._through_labels(targets, boxes, report)
            found = np.where(through == Miss.ORDER_UNKNOWN, found, through)
        return found

    def _through_labels(self, targets: Targets, boxes: References, report: Report) -> Indices:
        """By position in the release's label file, then to our box with those coordinates."""
        listed, usable = targets.rows, np.ones(len(boxes), bool)
        if self.release_labels is not None:
            listed, labelled = release_rows(self.release_labels, targets)
            usable = labelled[boxes.images]
        own = np.flatnonzero(usable)
        stated = StatedCategories(listed, None if boxes.category is None else boxes.category.take(own), len(own))
        found = np.full(len(boxes), Miss.ORDER_UNKNOWN, np.int64)
        found[own], note = rows_by_index(
            listed, boxes.images[own], boxes.index[own], stated, self._counting, plain_form=False, file=self._file
        )
        wrong = misfits(found)
        if np.count_nonzero(wrong) > len(own) * _MOST_MISFITS:
            report.notes.append(
                f"{np.count_nonzero(wrong):,} of {len(own):,} indexes of {self._file} do not fit the release's own "
                "label files, so they count over something else, and none is trusted."
            )
            return np.full(len(boxes), Miss.ORDER_UNKNOWN, np.int64)
        report.notes += [note] if note else []
        found[(boxes.contradicted(found) & ~wrong) | (found == Miss.NO_KEY)] = Miss.ORDER_UNKNOWN
        if self.release_labels is not None and len(hits := np.flatnonzero(found >= 0)):
            theirs = found[hits]
            stated = StatedCategories(
                targets.rows, texts(listed.class_names).take(listed.class_codes[theirs]), len(hits)
            )
            found[hits] = rows_by_coordinates(
                targets, boxes.images[hits], listed.given[theirs], ("xyxy",), stated, self._file
            )
        return found

    def _by_upstream_order(self, targets: Targets, boxes: References, unplaced: Mask, known: Indices) -> Indices:
        """Weigh the evidence, and keep a few captioned crops of it."""
        self._evidence = weigh_order(targets.rows, self.crowds, boxes, self._counting)
        placed, rows = self._evidence.found, targets.rows
        of_record = np.full(len(next(iter(self.rows.keys.values()))), -1)
        of_record[known] = boxes.of_record
        of_caption = of_record[self.rows.record]
        usable = unplaced & (placed >= 0) & np.append(rows.kept, False)[np.maximum(placed, -1)]
        self._by_order = int(np.count_nonzero(np.append(unplaced, False)[of_caption]))
        self._placeable = int(np.count_nonzero(np.append(usable, False)[of_caption]))

        shown = np.flatnonzero(usable)
        legible = shown[rows.bbox[placed[shown], 2:].min(axis=1) >= _SMALLEST_LEGIBLE_SIDE]
        shown = np.random.default_rng(0).permutation(legible if len(legible) >= _SAMPLES else shown)
        shown = np.sort(shown[first_of_each(boxes.images[shown])][:_SAMPLES])
        windows = crop_windows(rows.bbox[placed[shown]], targets.frames[boxes.images[shown]]).tolist()
        self._samples = [
            CaptionedCrop(
                self.members[boxes.images[box]],
                window,
                int(boxes.index[box]),
                str(rows.categories[rows.class_codes[placed[box]]]),
                [self.rows.text[at].as_py() for at in np.flatnonzero(of_caption == box)[:7].tolist()],
            )
            for box, window in zip(shown, windows, strict=True)
        ]
        return placed

    def _notes(self, targets: Targets, label_rows: Indices, by_order: Mask, report: Report) -> Column | None:
        order = texts([None, BY_ORDER_NOTE]).take(pa.array(by_order.astype(np.int8))) if by_order.any() else None
        if not self.mistake:
            return order
        wrong = faults.region_notes(self.mistake, targets.rows, label_rows)
        faults.count_marked(wrong, self.rows, report)
        return wrong if order is None else pc.coalesce(pc.binary_join_element_wise(wrong, order, "; "), wrong, order)
