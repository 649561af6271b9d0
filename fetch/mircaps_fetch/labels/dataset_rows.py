"""Rows in the shape that Hugging Face datasets have: an image, its `objects`, captions and other columns."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from mircaps_core.errors import MircapsError
from mircaps_core.lenient_json import as_list, decode_json
from mircaps_core.report import Report
from mircaps_fetch.labels.dataset_boxes import Written, place_boxes
from mircaps_fetch.labels.dataset_card import ClassLabels
from mircaps_fetch.labels.model import (
    CROWD,
    MALFORMED,
    OBJECT,
    UNNAMED_CLASS,
    Box,
    Labelled,
    LabelledImage,
    ReadOptions,
    classes_of,
    note_unread,
    same_on_each_box,
    set_fact,
)
from mircaps_fetch.tables.headers import BBOX_FORMATS, as_option, meanings_of, names_captions, names_text, squeezed
from mircaps_fetch.tables.records import answers_in
from mircaps_fetch.tree import Member

Row = Mapping[str, Any]

LONGEST_VALUE = 1_000_000

# Each by preference, compared without case or punctuation.
_BOX_FIELDS = ("bbox", "bboxes", "boxes", "box", "boundingbox", "boundingboxes", "bboxxywh", "bboxxyxy")
_CLASS_FIELDS = (
    *("categoryname", "classname", "labelname", "category", "categories", "label", "labels", "class", "classes"),
    *("name", "names", "categoryid", "categoryids", "classid", "classids", "classlabels", "labelid"),
)
_MASK_FIELDS = ("segmentation", "segmentations", "polygon", "polygons", "mask")
_SIDES = (("xmin", "ymin", "xmax", "ymax"), ("x1", "y1", "x2", "y2"), ("left", "top", "right", "bottom"))
_ORIGINS_AND_SIZES = (("x", "y", "width", "height"), ("x", "y", "w", "h"), ("left", "top", "width", "height"))
_NEEDLESS = {"id", "bboxid", "imageid", "area", "iscrowd", "regionid", "origin"}
_SENTENCE_FIELDS = ("raw", "caption", "text", "sentence")


class DatasetRows:
    """Collects the rows of one input. The way that its boxes are written is decided from all of them."""

    def __init__(self, options: ReadOptions, report: Report) -> None:
        self._options, self._report = options, report
        self.images: dict[str, LabelledImage] = {}
        # Until `labelled` decides how their four numbers are meant.
        self._undecided: list[Written] = []
        self._class_numbers: dict[str, str] = {}
        self._classes: list[str] = []
        self._unread: set[str] = set()
        self._text_columns: set[str] = set()
        self._named_format: str | None = None
        # Of the objects: the fields that may hold their captions, and those that may hold their classes.
        self._text_fields: set[str] = set()
        self._class_fields: set[str] = set()
        # Where each row is one box: the boxes, which hold their rows' captions until `labelled`.
        self._of_rows: dict[str, list[Box]] = defaultdict(list)
        self._captions_in: dict[tuple[str, ...], list[str]] = {}

    def add(self, member: Member, row: Row, labels: ClassLabels, split: str = "") -> None:
        """`row` is without its image. An image may have several, as for each of its captions or boxes."""
        image = self.images.setdefault(member.path, LabelledImage(member, split=split))
        rest = {name: _parsed(value) for name, value in row.items()}
        rest, box = self._with_objects(image, rest, labels)
        said = [
            text for name in self._caption_columns(tuple(rest)) for text in _sentences(rest.pop(name), row.get(name))
        ]
        if box:
            box.captions = said
            self._of_rows[member.path].append(box)
        for name in [name for name in ("conversations", "messages") if _is_conversation(rest.get(name))]:
            answers = list(answers_in(rest.pop(name)))
            said = [*said, *(text for text, is_caption in answers if is_caption)]
            self._unread.update(f"other answers in {name}" for _, is_caption in answers if not is_caption)
        if said and not box:
            image.captions = list(dict.fromkeys([*image.captions, *said]))
        for name, value in rest.items():
            self._keep(image, name, value, labels.get((name,)))

    def labelled(self, format: str, where: str, files: Sequence[Member]) -> Labelled:
        place_boxes(self._undecided, self._options.bbox_format or self._named_format, where, self._report)
        self._decide_captions()
        images, report = list(self.images.values()), self._report
        note_unread(report, where, self._unread)
        for meaning, fields in (("caption", self._text_fields), ("category", self._class_fields)):
            note_unread(report, where, sorted(fields)[3:])
            for field in sorted(fields)[:3]:
                option = f"--columns {meaning}={as_option(field.rpartition('.')[2], column=True)}"
                note_unread(report, where, [field], option)
        if self._text_columns:
            report.notes.append(
                f"Kept as metadata: {', '.join(sorted(self._text_columns)[:12])}. To read one as captions: "
                f"--columns caption={as_option(min(self._text_columns), column=True)}"
            )
        boxes = (box for image in images for box in image.boxes or ())
        unnamed = {box.class_name for box in boxes if box.dropped == UNNAMED_CLASS}
        if not self._classes and (unnamed := unnamed - self._options.class_names.keys()):
            ids = sorted(unnamed, key=lambda number: (len(number), number))
            raise MircapsError(
                f"{where} uses the class ids {', '.join(ids[:20])}, and nothing names them. Name each id: "
                + " ".join(f"--map {number}=NAME" for number in ids[:20])
            )
        classes = list(dict.fromkeys([*self._classes, *(set(classes_of(images)) - unnamed)]))
        return Labelled(format, images, classes, self._class_numbers, files)

    def _decide_captions(self) -> None:
        """A row with one box has captions of that box only if they differ between the boxes of an image."""
        same = same_on_each_box(self._of_rows.values())
        if same is None and any(box.captions for boxes in self._of_rows.values() for box in boxes):
            self._report.notes.append("Each image has one box. Its captions were read as the image's, not the box's.")
        if same is not False:
            for path, boxes in self._of_rows.items():
                image = self.images[path]
                image.captions = list(
                    dict.fromkeys([*image.captions, *(text for box in boxes for text in box.captions)])
                )
                for box in boxes:
                    box.captions = ()

    def _caption_columns(self, names: tuple[str, ...]) -> list[str]:
        if names not in self._captions_in:
            found = meanings_of(names, self._options.columns).captions
            self._captions_in[names] = [names[at] for at in found]
        return self._captions_in[names]

    def _keep(self, image: LabelledImage, name: str, value: Any, class_names: Sequence[str] | None) -> None:
        """As metadata, if it is a plain value."""
        if value is None or value == "" or value != value or value == []:
            return
        if class_names and isinstance(value, list):
            value = [_class_of(each, class_names) for each in value]
        elif class_names:
            value = _class_of(value, class_names)
        if name.lower() == "split" and isinstance(value, str):
            image.split = value
        elif name.lower() in ("license", "licence", "attribution", "metadata") and isinstance(value, str | dict):
            set_fact(image, name.lower(), [value if isinstance(value, str) else json.dumps(value, default=str)])
        elif _is_plain(value):
            image.metadata = (image.metadata or {}) | {
                name: value if isinstance(value, int | float | list) else str(value)
            }
            if not class_names and any(isinstance(each, str) and " " in each for each in as_list(value)):
                self._text_columns.add(name)
        elif name != "caption_info":
            self._unread.add(name)

    def _with_objects(self, image: LabelledImage, row: Row, labels: ClassLabels) -> tuple[dict[str, Any], Box | None]:
        """Returns the columns that are left, and the box of a row that is one."""
        for column in sorted(row, key=lambda name: name != "objects"):
            if (objects := self._objects_in(column, row[column])) is not None:
                self._set_boxes(image, objects, (column,), labels, merge=False)
                return {name: value for name, value in row.items() if name != column}, None
        column = self._field(row, "bbox", _BOX_FIELDS)
        sides = [column] if column and isinstance(row[column], list | dict) else _named_sides(row)
        if not sides or row[sides[0]] in (None, ""):
            return dict(row), None
        # The boxes and their classes are columns of their own, or each row is one box.
        others = self._field(row, "category", _CLASS_FIELDS), self._field(row, "", _MASK_FIELDS)
        own = {name: row[name] for name in (*sides, *filter(None, others))}
        single = _is_one_box(row[sides[0]]) or not isinstance(row[sides[0]], list)
        self._set_boxes(image, [own] if single else _transposed(own), (), labels, merge=single)
        rest = {name: value for name, value in row.items() if name not in own}
        return rest, image.boxes[-1] if single and image.boxes else None

    def _objects_in(self, column: str, value: Any) -> list[Row] | None:
        """From a dict of lists or a list of dicts."""
        if isinstance(value, dict) and (field := self._field(value, "bbox", _BOX_FIELDS)):
            return [value] if _is_one_box(value[field]) else _transposed(value)
        if isinstance(value, dict) and (sides := _named_sides(value)) and isinstance(value[sides[0]], list):
            return _transposed(value)
        if isinstance(value, list) and all(isinstance(each, dict) for each in value):
            has_boxes = any(self._field(each, "bbox", _BOX_FIELDS) or _named_sides(each) for each in value[:1])
            return value if has_boxes or (not value and column in ("objects", "annotations")) else None
        return None

    def _field(self, row: Row, meaning: str, names: Sequence[str]) -> str:
        wanted = self._options.columns.get(meaning)
        spelled = {squeezed(name): name for name in row}
        return next(
            (spelled[name] for name in (names if wanted is None else [squeezed(wanted)]) if name in spelled), ""
        )

    def _set_boxes(
        self, image: LabelledImage, objects: Sequence[Row], path: tuple[str, ...], labels: ClassLabels, merge: bool
    ) -> None:
        boxes, fields = [], None
        for each in objects:
            if fields is None or each.keys() != fields:
                fields = each.keys()
                bbox, category = self._field(each, "bbox", _BOX_FIELDS), self._field(each, "category", _CLASS_FIELDS)
                mask, captions = self._field(each, "", _MASK_FIELDS), self._caption_fields(each)
                names = labels.get((*path, category))
                self._note_fields(each, path, bbox, category, names, [mask, *captions])
            box = self._box(image, each.get(bbox, each), each.get("area"))
            _set_class(box, each.get(category) if category else OBJECT, names)
            box.dropped = CROWD if each.get("iscrowd") else box.dropped
            box.mask, box.number = _outline(each.get(mask)), each.get("id")
            if box.mask is None and each.get(mask) and not (isinstance(each[mask], dict) and "counts" in each[mask]):
                self._unread.add(".".join((*path, mask)))
            box.captions = [text for name in captions for text in _sentences(each[name], each[name])] or ()
            boxes.append(box)
        if image.boxes and not merge:
            self._report.add("label skipped: the image is listed twice", image.member.path)
            boxes = max(image.boxes, boxes, key=len)
        image.boxes = [*(image.boxes or ()), *boxes] if merge else boxes

    def _caption_fields(self, fields: Row) -> list[str]:
        wanted = {"phrase", *map(squeezed, self._options.columns.get("caption", "").split("+"))}
        return [name for name in fields if names_captions(name) or squeezed(name) in wanted]

    def _note_fields(
        self,
        fields: Row,
        path: tuple[str, ...],
        bbox: str,
        category: str,
        names: Sequence[str] | None,
        read: Iterable[str],
    ) -> None:
        known = _NEEDLESS | set(map(squeezed, (bbox, category, *read, *_named_sides(fields))))
        for name in (name for name in fields if squeezed(name) not in known):
            if squeezed(name) not in _CLASS_FIELDS:
                others = self._unread if category or not isinstance(fields[name], str | int) else self._class_fields
                (self._text_fields if names_text(name) else others).add(".".join((*path, name)))
            elif not squeezed(name).endswith(("id", "ids")):
                self._class_fields.add(".".join((*path, name)))
        self._named_format = next((name for name in BBOX_FORMATS if bbox.endswith(name)), self._named_format)
        if names and not self._classes:
            self._classes, self._class_numbers = list(names), {str(at): name for at, name in enumerate(names)}

    def _box(self, image: LabelledImage, given: Any, area: Any) -> Box:
        try:
            sides = _named_sides(given) if isinstance(given, dict) else ()
            x, y, third, fourth = (float(value) for value in ([given[side] for side in sides] if sides else given))
        except (TypeError, ValueError, OverflowError):
            return Box("", dropped=MALFORMED)
        if not sides:
            box = Box("", x, y, third, fourth)
            self._undecided.append((image, box, area if type(area) in (int, float) and abs(area) < 1e18 else math.nan))
            return box
        is_size = sides in _ORIGINS_AND_SIZES
        return Box("", x, y, third + x * is_size, fourth + y * is_size)


def _class_of(value: Any, names: Sequence[str]) -> Any:
    return names[value] if type(value) is int and 0 <= value < len(names) else value


def _set_class(box: Box, value: Any, names: Sequence[str] | None) -> None:
    value = _class_of(int(value) if isinstance(value, float) and value.is_integer() else value, names or ())
    box.class_name = str(value).strip() if isinstance(value, str | int) else ""
    box.dropped = box.dropped or (UNNAMED_CLASS if isinstance(value, int) else "" if box.class_name else MALFORMED)


def _named_sides(box: Row) -> tuple[str, ...]:
    return next((sides for sides in (*_SIDES, *_ORIGINS_AND_SIZES) if box.keys() >= set(sides)), ())


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) and each.keys() & {"from", "role"} for each in value)


def _is_one_box(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and bool(value) and type(value[0]) in (int, float))


def _transposed(columns: Row) -> list[Row]:
    """A list that is shorter than the others leaves its objects without that field."""
    lists = {name: values for name, values in columns.items() if isinstance(values, list)}
    shared = {name: value for name, value in columns.items() if name not in lists}
    return [
        shared | {name: values[at] if at < len(values) else None for name, values in lists.items()}
        for at in range(max(map(len, lists.values()), default=0))
    ]


def _outline(value: Any) -> Any:
    """Polygons or a run-length code, in the form that COCO has them."""
    if isinstance(value := _parsed(value), dict):
        return value if value.get("counts") and value.get("size") else None
    if not isinstance(value, list) or not value:
        return None
    polygons = value if isinstance(value[0], list) and len(value[0]) != 2 else [value]
    with suppress(TypeError, ValueError, OverflowError):
        return [np.asarray(polygon, float).ravel().tolist() for polygon in polygons]
    return None


def _parsed(value: Any) -> Any:
    """A CSV cell, or a string column, may hold JSON or a Python literal."""
    if isinstance(value, str) and value[:1] in ("[", "{") and len(value) <= LONGEST_VALUE:
        for text in (value, value.replace("'", '"')):
            with suppress(ValueError, RecursionError):
                return decode_json(text.encode())
    return value


def _sentences(value: Any, as_written: Any) -> list[str]:
    """A caption that only looks like JSON stays as it was written."""
    items = [
        next((each[name] for name in _SENTENCE_FIELDS if name in each), None) if isinstance(each, dict) else each
        for each in as_list(value)
    ]
    if isinstance(as_written, str) and not all(isinstance(each, str) for each in items):
        items = [as_written]
    return [text for item in items for text in as_list(item) if isinstance(text, str) and text.strip()]


def _is_plain(value: Any) -> bool:
    if isinstance(value, list):
        return len(value) <= 100 and all(type(each) in (str, int, bool) and _is_plain(each) for each in value)
    if isinstance(value, float):
        return math.isfinite(value)
    return not isinstance(value, dict | bytes | tuple) and (not isinstance(value, str) or len(value) <= LONGEST_VALUE)
