"""What the tables alone tell: counts, captions and boxes. One source is in memory at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mircaps_core.assessment import Counts
from mircaps_core.boxes import frames_of
from mircaps_core.categories import CATEGORIES
from mircaps_core.chosen import Filters
from mircaps_core.columns import Column, distinct, numbers, positions, texts, value_counts
from mircaps_core.folder.chunks import Chunk
from mircaps_core.folder.store import Folder
from mircaps_core.schemas import GROUNDED, SPLITS

BOX_SIZES = ("small", "medium", "large")

_BOX_AREA_LIMITS = (32**2, 96**2)
_SENTENCE_BREAK = r"""[.!?]["'”’)]*\s+["'“‘(]*[\p{Lu}\d]|[。！？]\s*\pL"""  # noqa: RUF001
_GROUNDED_ROWS_AT_ONCE = 1000


@dataclass
class CaptionTally:
    subjects: int = 0
    characters: int = 0
    sentences: int = 0
    words: list[NDArray[np.int32]] = field(default_factory=list)
    origins: Counter[str] = field(default_factory=Counter)

    def add(self, captions: Column, origins: Column, subjects: int) -> None:
        if not len(captions):
            return
        self.subjects += subjects
        self.characters += pc.sum(pc.utf8_length(captions)).as_py()
        self.sentences += len(captions) + pc.sum(pc.count_substring_regex(captions, _SENTENCE_BREAK)).as_py()
        self.words.append(numbers(pc.list_value_length(pc.utf8_split_whitespace(pc.utf8_trim_whitespace(captions)))))
        self.origins += value_counts(origins.fill_null("unknown"))


@dataclass
class SourceTally:
    """Of one source, or the sum of several."""

    # A row for each split, and a column for each field of `Counts`.
    counts: NDArray[np.int64] = field(
        default_factory=lambda: np.zeros((len(SPLITS), len(Counts.__struct_fields__)), np.int64)
    )
    captions: defaultdict[str, CaptionTally] = field(default_factory=lambda: defaultdict(CaptionTally))
    masks: int = 0
    # The images that have labels, by the folder or archive that they came from.
    labelled: Counter[str] = field(default_factory=Counter)
    # By category and size.
    boxes: Counter[tuple[str, str]] = field(default_factory=Counter)
    images_by_category: Counter[str] = field(default_factory=Counter)
    box_scales: list[NDArray[np.float32]] = field(default_factory=list)

    def add_chunk(self, chunk: Chunk) -> None:
        images = chunk.images
        (of_images, described), (of_boxes, boxes) = chunk.image_captions, chunk.box_captions
        self.captions["image"].add(of_images["text"], of_images["origin"], len(np.unique(described)))
        self.captions["region"].add(of_boxes["text"], of_boxes["origin"], len(np.unique(boxes)))

        self.labelled += value_counts(images["input"].filter(images["labelled"]))
        splits = positions(images["split"], texts(SPLITS))
        has_metadata = positions(images["metadata"].fill_null(""), texts(["", "{}"])) < 0
        owners = (
            slice(None), numbers(images["labelled"]), chunk.image_of_box, described, chunk.image_of_box[boxes],
            has_metadata,
        )  # fmt: skip
        self.counts += np.column_stack([np.bincount(splits[own], minlength=len(SPLITS)) for own in owners])

        areas = numbers(chunk.boxes["width"]) * numbers(chunk.boxes["height"])
        frames = frames_of(images).prod(axis=1)
        self.box_scales.append(np.sqrt(areas / frames[chunk.image_of_box]).astype(np.float32))
        names, categories = distinct(chunk.boxes["category"])
        cells = np.bincount(categories * len(BOX_SIZES) + np.digitize(areas, _BOX_AREA_LIMITS))
        for cell in np.flatnonzero(cells).tolist():
            self.boxes[names[cell // len(BOX_SIZES)], BOX_SIZES[cell % len(BOX_SIZES)]] += int(cells[cell])
        having = np.unique(categories * len(images) + chunk.image_of_box) // max(len(images), 1)
        self.images_by_category.update(dict(zip(names, np.bincount(having).tolist(), strict=True)))

    def add_grounded(self, folder: Folder, source: str, selection: Filters | None) -> None:
        """From the rows, since composed captions are stored nowhere else."""
        for rows in _grounded_rows(folder, source, selection):
            self.captions["grounded"].add(rows["caption"], rows["method"], len(rows))
            lists = rows["objects"].field("description")
            descriptions, methods = lists.flatten(), rows["method"].take(pc.list_parent_indices(lists))
            given = descriptions.drop_null()
            self.captions["object"].add(given, methods.filter(descriptions.is_valid()), len(given))
            self.masks += pc.count(rows["objects"].field("mask").flatten()).as_py()


def _grounded_rows(folder: Folder, source: str, selection: Filters | None) -> Iterator[pa.RecordBatch]:
    if selection:
        for part in selection.parts(["image_id"], source):
            yield from selection.beside(part, GROUNDED.name, ["caption", "method", "objects"]).to_batches()
        return
    columns = ["caption", "method", "objects.description", "objects.mask"]
    for shard in (shard for name, shard in folder.manifest.shards(GROUNDED.name) if name == source):
        with folder.parquet(shard.file) as file:
            yield from file.iter_batches(_GROUNDED_ROWS_AT_ONCE, columns=columns)


def total(tallies: Iterable[SourceTally]) -> SourceTally:
    result = SourceTally()
    for tally in tallies:
        result.counts += tally.counts
        result.masks += tally.masks
        result.boxes += tally.boxes
        result.images_by_category += tally.images_by_category
        result.box_scales += tally.box_scales
        for level, part in tally.captions.items():
            own = result.captions[level]
            own.subjects += part.subjects
            own.characters += part.characters
            own.sentences += part.sentences
            own.words += part.words
            own.origins += part.origins
    return result


def unlabelled(folder: Folder, source: str, tally: SourceTally) -> dict[str, int]:
    """For each of the 15 categories, the images whose labels do not cover it."""
    images, label_sets = int(tally.counts[:, 0].sum()), folder.source(source).inputs
    return {
        category: images - sum(count for key, count in tally.labelled.items() if category in label_sets.get(key, ()))
        for category in CATEGORIES
    }
