"""What captions can be joined to: the images, and every row of their label files."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from mircaps_core.boxes import Floats, Keys
from mircaps_core.categories import CATEGORIES, category_of
from mircaps_core.columns import Column, Indices, Mask, distinct
from mircaps_fetch.captions.names import ImageNames, Miss


@dataclass
class LabelRows:
    """Rows are in file order, image by image. `categories[code]` is None for a class that is not kept."""

    image: Indices
    offsets: Indices
    class_codes: Indices
    class_names: list[str]
    categories: list[str | None]
    class_numbers: dict[str, str]
    # Corners in pixels, as the file gives them; then upright, clipped and rounded.
    given: Floats
    bbox: Floats
    # 0 for a row that is no box. A repeated row has its first's key, and is not `kept`.
    keys: Keys
    kept: Mask
    # Where the labels have any: each row's id in its label file, and its mask as RLE counts in the upright frame.
    numbers: Column | None = None
    masks: Column | None = None

    @cached_property
    def category_code_of_class(self) -> Indices:
        names = [category or name for name, category in zip(self.class_names, self.categories, strict=True)]
        return np.unique(np.array(names, str), return_inverse=True)[1].astype(np.int64)

    @cached_property
    def _by_image_and_category(self) -> tuple[Indices, Indices]:
        """The rows in that order, followed by -1, and the group of each."""
        groups = self.image * len(self.class_names) + self.category_code_of_class[self.class_codes]
        order = np.argsort(groups, kind="stable")
        return np.append(order, -1), groups[order]

    def nth_of_category(self, images: Indices, category_codes: Indices, n: Indices) -> Indices:
        """The row that is the image's n-th (from 0) of the category, or -1."""
        order, groups = self._by_image_and_category
        wanted = images * len(self.class_names) + category_codes
        first, end = (np.searchsorted(groups, wanted, side) for side in ("left", "right"))
        return order[np.where((category_codes >= 0) & (n >= 0) & (first + n < end), first + n, -1)]


@dataclass(frozen=True)
class Targets:
    """Images are numbered as the reader listed them, dropped ones included."""

    names: ImageNames
    rows: LabelRows
    # Upright width and height.
    frames: Floats
    # The image that stands for each: itself, the copy that was kept, or -1.
    keeper: Indices


class StatedCategories:
    """A record may name its box's class as the label file does, or by its category, in words or by id."""

    def __init__(self, rows: LabelRows, column: Column | None, records: int) -> None:
        self._rows = rows
        self._values, self._codes = distinct(pa.repeat("", records) if column is None else column)
        self.given = any(self._values)
        by_name: dict[str, list[int]] = {}
        for code, (name, category) in enumerate(zip(rows.class_names, rows.categories, strict=True)):
            for key in {category_of(name), category or ""} - {""}:
                by_name.setdefault(key, []).append(code)
        # The classes that each different value of the column can mean.
        self._classes = [by_name.get(category_of(self._in_words(value)), []) for value in self._values]
        width = len(rows.class_names)
        self._pairs = np.array([at * width + code for at, own in enumerate(self._classes) for code in own], np.int64)
        self._blank = np.array([not value for value in self._values], bool)

    def _in_words(self, value: str) -> str:
        number = value.removesuffix(".0")
        if not number.isdecimal() or value in self._rows.class_names:
            return value
        if self._rows.class_numbers:
            return self._rows.class_numbers.get(number, value)
        return CATEGORIES[int(number)] if len(number) < 3 and int(number) < len(CATEGORIES) else value

    def agree(self, records: Indices, label_rows: Indices) -> Mask:
        codes = self._codes[records]
        pairs = codes * len(self._rows.class_names) + self._rows.class_codes[label_rows]
        return np.asarray(np.isin(pairs, self._pairs) | self._blank[codes])

    def cross_check(self, found: Indices) -> Indices:
        """`found` has a label row or a Miss for each record; rows of another category become misses."""
        if self.given:
            records = np.flatnonzero(found >= 0)
            found[records[~self.agree(records, found[records])]] = Miss.OTHER_CATEGORY
        return found

    def category_codes(self) -> Indices:
        """For each record, the code that `LabelRows.nth_of_category` takes, or -1."""
        codes = [self._rows.category_code_of_class[own[0]] if own else -1 for own in self._classes]
        return np.array(codes, np.int64)[self._codes]
