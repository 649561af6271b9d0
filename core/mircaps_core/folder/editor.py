"""What each field of an edit does, checked against what the rows show."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from mircaps_core.boxes import Bbox, Floats, Keys, anchors_of, bbox_of, box_keys, corners_of, fit_to_frame, only_nudged
from mircaps_core.categories import category_of
from mircaps_core.columns import Mask, is_in, numbers, texts, with_column
from mircaps_core.errors import MircapsError
from mircaps_core.folder.chunks import Chunk, rows_about
from mircaps_core.folder.edit_files import EditRecord
from mircaps_core.folder.edits import CaptionEdit, Edit, edits_table
from mircaps_core.folder.grounding import GroundedChunk, Grounding
from mircaps_core.folder.in_use import Layers
from mircaps_core.folder.store import Folder

LONGEST_CAPTION, LONGEST_NAME = 20_000, 200
_ID = re.compile(r"([^/#]+/[^#]+)(?:#([0-9a-fA-F]{16}))?")
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class StaleEdit(MircapsError):
    """An edit names something that the rows no longer show."""


@dataclass
class _Editable:
    """An image or region as the rows show it, with the edits so far."""

    edit: Edit
    frame: tuple[int, int]
    tags: list[str]
    # The imported and generated captions: each text with its aspect.
    below: dict[str, str | None] = field(default_factory=dict)
    bbox: Bbox | None = None
    anchor: Bbox | None = None
    category: str | None = None
    proposed: bool = False

    @property
    def captions(self) -> dict[str, str | None]:
        hidden = {each.old for each in self.edit.captions}
        written = {each.new: each.aspect for each in self.edit.captions if each.new}
        return {text: aspect for text, aspect in self.below.items() if text not in hidden} | written


class Editor:
    """Applies records to some images of one source. Each method says whether it changed anything."""

    def __init__(self, folder: Folder, source: str, layers: Layers, records: Sequence[EditRecord]) -> None:
        self._folder, self._source, layers = folder, source, copy(layers)
        self.new_regions: list[str] = []
        self._subjects: dict[tuple[str, int], _Editable] = {}
        named = {parsed_id(each) for each in records}
        image_ids = sorted({image_id for image_id, _ in named})
        own = rows_about(layers.edits, texts(image_ids))
        edits = msgspec.convert(own.to_pylist(), list[Edit])
        self._edits = {(each.image_id, each.sha256, each.box): each for each in edits}
        # What edits hide is read too, since it can be brought back.
        own = with_column(own, "captions", pa.nulls(len(own), own["captions"].type))
        layers.edits = with_column(own, "dropped", pa.repeat(False, len(own)))
        boxes = np.array([*(box for _, box in named), *(each.box for each in edits)], np.uint64)
        drawn_on = texts([each.id for each in records if each.field == "region"])
        for place, chunk in layers.of_images(image_ids):
            shown = GroundedChunk(Grounding(folder, place), chunk).chunk
            wanted = np.append(boxes, numbers(rows_about(shown.boxes, drawn_on)["box"]))
            self._load(shown, wanted, ~is_in(shown.boxes["box"], chunk.boxes["box"]))
        self._fields: dict[str, Callable[[EditRecord, _Editable], bool]] = {
            "caption": self._caption,
            "tag": self._tag,
            "bbox": self._bbox,
            "category": self._category,
            "region": self._region,
            "drop": self._drop,
            "restore": self._restore,
            "accept": self._accept,
        }

    def apply(self, record: EditRecord) -> bool:
        image_id, box = parsed_id(record)
        if record.field not in self._fields:
            raise _refusal(record, f"There is no field {record.field!r}. Choose from: {', '.join(self._fields)}")
        if record.field in ("drop", "restore", "accept") and (record.old or record.new):
            raise _refusal(record, f"{record.field} takes neither an old nor a new value")
        if record.field in (("region",) if box else ("bbox", "category", "accept")):
            raise _refusal(record, f"{record.field} needs the id of {'an image' if box else 'a region'}")
        if (subject := self._subjects.get((image_id, box))) is None:
            raise stale(record, f"No {'region' if box else 'image'} has the id {record.id!r}")
        was_dropped = subject.edit.dropped or self._subjects[image_id, 0].edit.dropped
        changed = self._fields[record.field](record, subject)
        if changed and record.field not in ("drop", "restore"):
            if was_dropped:
                raise stale(record, f"{record.id} was dropped. Restore it first")
            # A later run of `ground` could propose other boxes, and the edit would be lost.
            subject.edit.drawn |= subject.proposed
        return changed

    def table(self) -> pa.Table:
        """All edits of the records' images, the earlier ones too."""
        return edits_table(each for each in self._edits.values() if each.changes_something)

    def _load(self, chunk: Chunk, boxes: Keys, proposed: Mask) -> None:
        for image in chunk.images.select(["image_id", "sha256", "width", "height", "tags"]).to_pylist():
            edit = self._edit_of(image["image_id"], image["sha256"], 0)
            self._subjects[edit.image_id, 0] = _Editable(edit, (image["width"], image["height"]), image["tags"] or [])
        rows = chunk.boxes.filter(named := is_in(chunk.boxes["box"], boxes))
        columns = rows.select(["image_id", "box", "category", "tags"]).to_pylist()
        places = zip(bbox_of(rows).tolist(), anchors_of(rows).tolist(), proposed[named].tolist(), strict=True)
        for row, (bbox, anchor, is_proposed) in zip(columns, places, strict=True):
            region = self._add_region(row["image_id"], row["box"], tuple(bbox), tuple(anchor), row["category"])
            region.tags, region.proposed = row["tags"] or [], is_proposed
        captions = chunk.captions.select(["image_id", "box", "text", "aspect"])
        for row in captions.filter(is_in(captions["box"], np.append(boxes, np.uint64(0)))).to_pylist():
            self._subjects[row["image_id"], row["box"]].below[row["text"]] = row["aspect"]
        # A dropped region is among no boxes if it was only proposed, or has left the labels since.
        for key in zip(*(chunk.edits[name].to_pylist() for name in ("image_id", "sha256", "box")), strict=True):
            if (edit := self._edits[key]).dropped and (edit.image_id, edit.box) not in self._subjects:
                self._add_region(edit.image_id, edit.box, edit.first_bbox, edit.first_bbox, edit.first_category)

    def _edit_of(self, image_id: str, sha256: str, box: int) -> Edit:
        return self._edits.setdefault((image_id, sha256, box), Edit(image_id, sha256, box))

    def _add_region(self, image_id: str, box: int, bbox: Any, anchor: Any, category: str | None) -> _Editable:
        image = self._subjects[image_id, 0]
        edit = self._edit_of(image_id, image.edit.sha256, box)
        edit.first_bbox, edit.first_category = edit.first_bbox or anchor, edit.first_category or category
        self._subjects[image_id, box] = region = _Editable(edit, image.frame, [], {}, bbox, anchor, category)
        return region

    def _caption(self, record: EditRecord, subject: _Editable) -> bool:
        # A spreadsheet or a browser may have changed the kind of space.
        shown = subject.captions
        old = next((text for text in shown if text.split() == record.old.split()), record.old)
        new, edit = _plain(record, record.new, LONGEST_CAPTION), subject.edit
        if not (old or new):
            raise _refusal(record, "Give the old caption, the new one, or both")
        if old and old not in shown:
            taken_out = any(each.old == old for each in edit.captions)
            if any(each.new == new for each in edit.captions) if new else taken_out:
                return False
            raise stale(record, f"{record.id} has no caption {old!r}")
        if new == old or (not old and new in shown):
            return False
        if (change := next((each for each in edit.captions if each.new == old), None)) is None:
            edit.captions.append(change := CaptionEdit(old or None, None, shown.get(old)))
        elif all(each.old != old for each in edit.captions):
            # A person's words may lie below too, once a corrected file or a published version has brought them.
            edit.captions.append(CaptionEdit(old, None))
        change.new = new if new and all(each.new != new for each in edit.captions) else None
        # Writing the first text again takes the edit back, if that text is still there to show.
        if change.old == change.new and (not change.new or change.new in subject.below):
            edit.captions.remove(change)
        if old:
            edit.runs_before = len(self._folder.manifest.grounding.runs)
        return True

    def _tag(self, record: EditRecord, subject: _Editable) -> bool:
        old, new = record.old, _plain(record, record.new, LONGEST_NAME)
        if not (old or new):
            raise _refusal(record, "Give the tag to take off as old, or the one to put on as new")
        if old and old not in subject.tags and new and new not in subject.tags:
            raise stale(record, f"{record.id} has no tag {old!r}")
        tags = sorted({*subject.tags} - {old} | {new} - {""})
        if changed := tags != subject.tags:
            subject.tags = subject.edit.tags = tags
        return changed

    def _bbox(self, record: EditRecord, subject: _Editable) -> bool:
        bbox, edit = _fitted(record, record.new, subject.frame), subject.edit
        if bbox == subject.bbox:
            return False
        if record.old and not np.allclose(_numbers(record, record.old), np.array(subject.bbox), rtol=0, atol=0.011):
            raise stale(record, f"{record.id} is now at {' '.join(f'{side:g}' for side in subject.bbox or ())}")
        back, stays = only_nudged(np.array([edit.first_bbox, subject.anchor]), np.array([bbox, bbox]))
        if back or not stays:
            edit.anchor, subject.anchor = (None, edit.first_bbox) if back else (bbox, bbox)
        edit.bbox = subject.bbox = bbox
        return True

    def _category(self, record: EditRecord, subject: _Editable) -> bool:
        category = _category(record, record.new)
        if category == subject.category:
            return False
        if record.old and category_of(record.old) != subject.category:
            raise stale(record, f"{record.id} is now of the class {subject.category}")
        subject.edit.category = subject.category = category
        return True

    def _region(self, record: EditRecord, image: _Editable) -> bool:
        if record.old or not (found := re.fullmatch(r"(.+?)((?:[\s,]+[-\d.e+]+){4})", record.new[: 2 * LONGEST_NAME])):
            raise _refusal(record, "Give a new region as its class and its box, as in: car 50 38 64 48")
        category, bbox = _category(record, found[1]), _fitted(record, found[2], image.frame)
        box = int(box_keys(texts([image.edit.image_id]), texts([category]), np.array([bbox]))[0])
        # A region that began here may have been moved or dropped since.
        while taken := self._subjects.get((image.edit.image_id, box)):
            if (taken.bbox, taken.category, taken.edit.dropped) == (bbox, category, False):
                return False
            box += 1
        self._add_region(image.edit.image_id, box, bbox, bbox, category).edit.drawn = True
        self.new_regions.append(f"{image.edit.image_id}#{box:016x}")
        return True

    def _drop(self, _: EditRecord, subject: _Editable) -> bool:
        changed, subject.edit.dropped = not subject.edit.dropped, True
        return changed

    def _restore(self, _: EditRecord, subject: _Editable) -> bool:
        edit = subject.edit
        changed, edit.dropped = edit.dropped, False
        # If the labels have lost the region since it was dropped, only the edit can bring it back.
        edit.drawn |= changed and edit.box != 0 and edit.box in self._departed
        return changed

    @cached_property
    def _departed(self) -> Keys:
        return numbers(self._folder.table(self._source, "departed", ["box"])[0])

    def _accept(self, _: EditRecord, subject: _Editable) -> bool:
        return subject.proposed and not subject.edit.drawn


def parsed_id(record: EditRecord) -> tuple[str, int]:
    if not (found := _ID.fullmatch(record.id)):
        raise _refusal(record, f"{record.id!r} is no image_id or region_id")
    return found[1], int(found[2] or "0", 16)


def _plain(record: EditRecord, text: str, longest: int) -> str:
    """A person's words stay as written, but on one line."""
    if len(text) > longest:
        raise _refusal(record, f"The text has {len(text):,} characters, and the limit is {longest:,}")
    return " ".join(_UNPRINTABLE.sub(" ", text).split())


def _category(record: EditRecord, text: str) -> str:
    if not (category := category_of(_plain(record, text, LONGEST_NAME))):
        raise _refusal(record, "Give the new class")
    return category


def _numbers(record: EditRecord, text: str) -> Floats:
    with suppress(ValueError):
        sides = np.array([float(side) for side in re.split(r"[\s,]+", text.strip("[](), "))])
        if len(sides) == 4 and (np.abs(sides) < 1e9).all():
            return sides
    raise _refusal(record, f"{text!r} is no box. Give x, y, width and height in pixels, as in: 50 38 64 48")


def _fitted(record: EditRecord, text: str, frame: tuple[int, int]) -> Bbox:
    sides = _numbers(record, text)
    fitted = fit_to_frame(corners_of(sides[None]), np.array([frame], float))
    if fitted.empty[0] or fitted.outside[0] or ((sides <= 1).all() and (sides % 1).any()):
        raise _refusal(record, f"The box {text.strip()} covers no pixel of the image, which is {frame[0]}x{frame[1]}")
    x, y, width, height = fitted.bbox[0].tolist()
    return x, y, width, height


def _refusal(record: EditRecord, problem: str) -> MircapsError:
    return MircapsError(f"{record.where}: {problem}. Nothing was changed.")


def stale(record: EditRecord, problem: str) -> StaleEdit:
    return StaleEdit(f"{record.where}: {problem}. Nothing was changed; look at the row as it is now.")
