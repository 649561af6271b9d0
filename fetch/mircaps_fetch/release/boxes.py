"""The boxes that a region caption file refers to, and lists of label rows that its index may count over."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mircaps_core.categories import CATEGORIES
from mircaps_core.columns import Column, Indices, Mask, distinct, offsets_of
from mircaps_fetch.captions.join import only_candidate
from mircaps_fetch.captions.names import Miss
from mircaps_fetch.captions.targets import LabelRows, StatedCategories, Targets
from mircaps_fetch.labels.model import Box


@dataclass(frozen=True)
class References:
    """The different (image, index, category) of a file's records."""

    images: Indices
    # -1 where there is none.
    index: Indices
    category: Column | None
    # Equal for references to the same image and category.
    group: Indices
    # Which reference each record is.
    of_record: Indices

    def __len__(self) -> int:
        return len(self.images)

    def stated(self, rows: LabelRows) -> StatedCategories:
        return StatedCategories(rows, self.category, len(self))

    def contradicted(self, found: Indices) -> Mask:
        """The references of images where some index finds no box, or one of another category.

        The list that the authors counted over is then not ours, and the indexes that do fit may fit by chance.
        """
        return np.isin(self.images, self.images[misfits(found)])


def misfits(found: Indices) -> Mask:
    return np.isin(found, (Miss.NO_SUCH_BOX, Miss.OTHER_CATEGORY))


def references(images: Indices, index: Indices, category: Column | None) -> References:
    values, codes = ([""], np.zeros(len(images), np.int64)) if category is None else distinct(category)
    groups = np.unique(images * len(values) + codes, return_inverse=True)[1]
    _, own, of_record = np.unique(groups << 31 | index + 1, return_index=True, return_inverse=True)
    return References(images[own], index[own], None if category is None else category.take(own), groups[own], of_record)


@dataclass(frozen=True)
class RowList:
    """Some of the label rows, as if the others were not in their files."""

    rows: LabelRows
    chosen: Indices

    @classmethod
    def of(cls, rows: LabelRows, which: Mask) -> "RowList":
        chosen = np.flatnonzero(which)
        image = rows.image[chosen]
        offsets = offsets_of(image, len(rows.offsets) - 1)
        return cls(replace(rows, image=image, offsets=offsets, class_codes=rows.class_codes[chosen]), chosen)

    def in_whole(self, found: Indices) -> Indices:
        return np.where(found < 0, found, np.append(self.chosen, -1)[np.maximum(found, -1)])


def of_kept_classes(rows: LabelRows) -> Mask:
    """Rows that we drop for another reason still count: the authors may have captioned them."""
    return np.array([name is not None for name in rows.categories], bool)[rows.class_codes]


def sole_boxes(targets: Targets, boxes: References) -> Indices:
    """The image's only box of the category, unless the file itself numbers several of them."""
    candidates = RowList.of(targets.rows, of_kept_classes(targets.rows))
    found = only_candidate(replace(targets, rows=candidates.rows), boxes.images, boxes.stated(candidates.rows))
    several = np.bincount(boxes.group, boxes.index >= 0)[boxes.group] > 1
    return np.where(several & (found >= 0), Miss.SEVERAL_BOXES, candidates.in_whole(found))


def release_rows(labels: Sequence[tuple[str, list[Box]]], targets: Targets) -> tuple[LabelRows, Mask]:
    """The release's own label files as rows of our images, in pixels; and which images have such a file."""
    owners = np.array([targets.names.find(path.rpartition("/")[2].rpartition(".")[0]) for path, _ in labels], np.int64)
    labelled = np.bincount(owners[owners >= 0], minlength=len(targets.keeper)) == 1
    order = [at for at in np.argsort(owners).tolist() if owners[at] >= 0 and labelled[owners[at]]]
    image = np.repeat(owners[order], [len(labels[at][1]) for at in order])
    boxes = [box for at in order for box in labels[at][1]]
    names = list(dict.fromkeys([*CATEGORIES, *(box.class_name for box in boxes)]))
    codes = {name: code for code, name in enumerate(names)}
    corners = np.array([(box.x1, box.y1, box.x2, box.y2) for box in boxes], float).reshape(-1, 4)
    rows = replace(
        targets.rows,
        image=image,
        offsets=offsets_of(image, len(labelled)),
        class_codes=np.array([codes[box.class_name] for box in boxes], np.int64),
        class_names=names,
        categories=list(names),
        class_numbers={},
        given=corners * np.tile(targets.frames[image], 2),
    )
    return rows, labelled
