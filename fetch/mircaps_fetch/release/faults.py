"""The known faults of the release's labels, found from the data and corrected."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from mircaps_core.categories import CATEGORIES, category_of
from mircaps_core.columns import Column, Indices, distinct, numbers, texts
from mircaps_core.errors import MircapsError
from mircaps_core.report import Report
from mircaps_fetch.captions.reading import CaptionRows
from mircaps_fetch.captions.targets import LabelRows
from mircaps_fetch.labels.model import Box
from mircaps_fetch.sources.declaration import Source

# Wrong name to right name.
Mistake = Mapping[str, str]

# D-Fire's two shares are 0.447 and 0.553. A smaller sample, or one this far from both, shows nothing.
_FEWEST_BOXES = 1000
_SHARE_TOLERANCE = 0.02
_DECISIVE = 10


def correct_labels(source: Source, labels: Sequence[tuple[str, list[Box]]], whose: str, report: Report) -> Mistake:
    """Rename wrongly named boxes in place, and say what the mistake was. `labels` are files with their rows."""
    counts = Counter(category_of(box.class_name) for _, boxes in labels for box in boxes if not box.dropped)
    fix = {
        wrong: right
        for confusion in source.confusions
        for wrong, right in confusion.items()
        if counts[wrong] and wrong not in source.categories
    }
    fixed = Counter[str]()
    for name, count in counts.items():
        fixed[fix.get(name, name)] += count
    if _is_swapped(source, fixed, whose, report):
        swap = dict(zip(source.box_counts, reversed(list(source.box_counts)), strict=True))
        fix = {name: swap.get(fix.get(name, name), name) for name in counts}
    fix = {wrong: right for wrong, right in fix.items() if wrong != right}
    for path, boxes in labels if fix else ():
        for row, box in enumerate(boxes):
            if right := fix.get(wrong := category_of(box.class_name)):
                report.add(f"box corrected: {right}, where {whose} has {wrong}", path, f"row {row}")
                box.class_name = right
    return fix


def refuse_foreign_labels(source: Source, labels: Sequence[tuple[str, list[Box]]], report: Report) -> None:
    """Boxes of categories that the source does not label mean that its ids were never unified."""
    counts = Counter(box.class_name for _, boxes in labels for box in boxes if not box.dropped)
    if not (foreign := {name: count for name, count in counts.items() if name not in source.categories}):
        return
    listing = ", ".join(f"{count:,} {name}" for name, count in sorted(foreign.items()))
    finding = f"The release's labels hold {listing}, but {source.name} labels only {', '.join(source.categories)}."
    if sum(foreign.values()) * 2 > counts.total():
        raise MircapsError(f"{finding} Their ids cannot be trusted. Take the boxes from the source: add --upstream.")
    report.notes.append(f"{finding} They are kept as they are; --upstream takes the boxes from the source.")


def _is_swapped(source: Source, counts: Counter[str], whose: str, report: Report) -> bool:
    if not source.box_counts:
        return False
    (first, expected_first), (second, expected_second) = source.box_counts.items()
    total, expected = counts[first] + counts[second], expected_first / (expected_first + expected_second)
    finding = (
        f"{counts[first]:,} {first} and {counts[second]:,} {second} boxes, where the owner counts "
        f"{expected_first:,} and {expected_second:,}"
    )
    if total >= _FEWEST_BOXES and abs(counts[first] / total - expected) < _SHARE_TOLERANCE:
        return False
    if total >= _FEWEST_BOXES and abs(counts[second] / total - expected) < _SHARE_TOLERANCE:
        report.notes.append(f"{whose.capitalize()} has {finding}. The two classes were swapped, and are corrected.")
        return True
    report.notes.append(f"{whose.capitalize()} has {finding}, so whether the two are swapped cannot be told.")
    return False


def stated_categories(
    source: Source, column: Column | None, images: Indices, rows: LabelRows, in_labels: Mistake
) -> tuple[Column | None, Mistake]:
    """A caption file's category column in the right words, and the mistake that its prompts were made with.

    The column shows what the prompts said. Without one, they are taken to have followed the release's labels.
    """
    values, codes = distinct(column) if column is not None else ([], images)
    if not any(values):
        return None, in_labels
    words = [_in_words(source, value) for value in values]
    labelled = np.array([-1 if name is None else CATEGORIES.index(name) for name in rows.categories], np.int64)
    present = np.zeros((len(rows.offsets), len(CATEGORIES) + 1), bool)
    present[rows.image, labelled[rows.class_codes]] = True
    present[:, -1] = False

    def misfits(mistake: Mistake) -> int:
        """Records whose image has no box of their category. This needs no index, so no guess about one."""
        meant = [mistake.get(word, word) for word in words]
        ids = np.array([CATEGORIES.index(name) if name in CATEGORIES else -1 for name in meant], np.int64)
        return int(np.count_nonzero(~present[images, ids[codes]]))

    mistake = in_labels
    for rival in ({}, *source.confusions):
        if misfits(rival) * _DECISIVE < misfits(mistake):
            mistake = rival
    mistake = {wrong: right for wrong, right in mistake.items() if wrong in words}
    if len(source.categories) == 1:
        return None, mistake  # it can tell no boxes apart, and may hold a model or a species
    return texts([mistake.get(word, word) for word in words]).take(codes), mistake


def region_notes(mistake: Mistake, rows: LabelRows, label_rows: Indices) -> Column:
    """For each record, a note if its box's category was misnamed."""
    wrong = {right: name for name, right in mistake.items()}
    notes = [
        f"prompted with the wrong class: the release has this {name} as {wrong[name]}" if name in wrong else None
        for name in rows.categories
    ]
    codes = np.append(rows.class_codes, len(notes))[np.where(label_rows < 0, -1, label_rows)]
    return texts([*notes, None]).take(codes)


def image_notes(mistake: Mistake, rows: LabelRows, images: Indices) -> Column:
    """For each record, a note if the mistake changed which categories its image was said to show."""
    wrong = {right: name for name, right in mistake.items()}

    def categories_shown(renamed: Mapping[str, str]) -> Indices:
        bits = [1 << CATEGORIES.index(renamed.get(name, name)) if name else 0 for name in rows.categories]
        shown = np.zeros(len(rows.offsets), np.int64)
        np.bitwise_or.at(shown, rows.image, np.array(bits, np.int64)[rows.class_codes])
        return shown

    changed = (categories_shown({}) != categories_shown(wrong))[np.where(images < 0, -1, images)]
    listing = " and ".join(f"{right} as {name}" for right, name in sorted(wrong.items()))
    return texts([None, f"prompted with the wrong class: the release has {listing}"]).take(changed.astype(np.int8))


def count_marked(notes: Column, rows: CaptionRows, report: Report) -> None:
    marked = rows.record[numbers(notes.is_valid())[rows.record]]
    images = rows.keys["image" if "image" in rows.keys else "crop"]
    report.add_all("caption marked: prompted with the wrong class", images.take(marked), rows.file.level)


def _in_words(source: Source, value: str) -> str:
    """Numbers are the unified ids, as in the release's labels."""
    number = value.removesuffix(".0")
    if number.isdecimal() and len(number) < 3 and int(number) < len(CATEGORIES):
        return CATEGORIES[int(number)]
    return source.category_of(value) or category_of(value)
