"""What the grid needs of one image shard and its region and grounded shards, as columns in memory.

A shard never changes, so a part is made once, and lasts for as long as its shards are in the dataset.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mircaps_assess.view.rows import PartRows
from mircaps_assess.view.words import Term, WordIndex
from mircaps_core.boxes import Keys, hashes_of
from mircaps_core.columns import (
    Column,
    Indices,
    Mask,
    distinct,
    equals,
    is_in,
    numbers,
    offsets_of,
    owners_of,
    positions,
    texts,
    whole,
)
from mircaps_core.folder.manifest import StoredFile
from mircaps_core.folder.store import Folder
from mircaps_core.schemas import GROUNDED
from mircaps_core.selection import IdList

Numbers = NDArray[np.int32]
# NaN where there is none.
Scores = NDArray[np.float32]
# See `ImageContents.clip_scores`.
ClipScorer = Callable[[Column, Column, Column], Scores]

_IMAGE_COLUMNS = ["image.path", "image_id", "file_name", "width", "height", "captions"]
_IMAGE_COLUMNS += ["source", "domain", "license", "leaks", "tags", "objects"]
_CAPTION_COLUMNS = ["captions", "caption_info.list.element.score", "caption_info.list.element.origin"]
_OBJECT_COLUMNS = ["objects.region_id", "objects.description", "objects.mask.list.element.size"]


class Codes:
    """A number for each value that a filter can have, the same in all parts."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._numbers: dict[str, int] = {}
        self._lock = threading.Lock()

    def of(self, column: Column) -> Numbers:
        names, which = distinct(column)
        with self._lock:
            for name in names:
                if self._numbers.setdefault(name, len(self.names)) == len(self.names):
                    self.names.append(name)
            return np.array([self._numbers[name] for name in names], np.int32)[which]

    def known(self, names: Sequence[str]) -> list[int]:
        return [self._numbers[name] for name in names if name in self._numbers]

    def flags(self, having: Mapping[str, Mask]) -> "Values":
        owners = [np.flatnonzero(mask).astype(np.int32) for mask in having.values()]
        return Values(np.repeat(self.of(texts(list(having))), list(map(len, owners))), np.concatenate(owners))


class Values(NamedTuple):
    """Item `owners[i]` has the value `codes[i]`; it may have several, or none. Without `owners`, each has one."""

    codes: Numbers
    owners: Numbers | None = None

    @classmethod
    def distinct(cls, codes: Numbers, owners: Indices) -> "Values":
        pairs = numbers(pc.unique(pa.array(owners.astype(np.int64) << 32 | codes)))
        return cls(pairs.astype(np.int32), (pairs >> 32).astype(np.int32))

    def having(self, wanted: Sequence[int], count: int) -> Mask:
        """Which of so many items have one of these codes."""
        fitting = reduce(np.logical_or, (self.codes == code for code in wanted), np.zeros(len(self.codes), bool))
        if self.owners is None:
            return fitting
        chosen = np.zeros(count, bool)
        chosen[self.owners[fitting]] = True
        return chosen


class IndexPart:
    """Its images and its objects are each numbered from 0. A slot is either: an image, then its objects, and so on."""

    def __init__(self, rows: PartRows, codes: Codes, folder: Folder, listed: IdList | None) -> None:
        self.rows, self._codes = rows, codes
        table = rows.images(_IMAGE_COLUMNS)
        self.ids, self.file_names = whole(table["image_id"]), whole(table["file_name"])
        self.paths = whole(pc.struct_field(table["image"], "path"))
        self.keys = hashes_of(self.ids)
        self.sizes = np.column_stack([numbers(table["width"]), numbers(table["height"])])
        self.first_captions = pc.binary_join(pc.list_slice(whole(table["captions"]), 0, 1), "")
        region_ids, image_of = items_of(table["objects"], "region_id")
        self.region_keys = region_keys(region_ids)
        self.first_object = offsets_of(image_of, len(table))
        self.bbox = numbers(items_of(table["objects"], "bbox")[0].flatten()).reshape(-1, 4).astype(np.float32)
        self.categories = codes.of(items_of(table["objects"], "category")[0])
        origins = items_of(table["objects"], "origin")[0]
        self.proposed, self.drawn = (numbers(pc.equal(origins, origin)) for origin in ("model", "human"))
        for source in table["source"].unique().to_pylist() if self.proposed.any() else ():
            imported = folder.remembered(_imported_by_model, folder.source(source).tables["boxes"])
            self.proposed = self.proposed & ~is_in(self.region_keys, imported)
        self.listed_images = listed.images(self.ids) if listed else None
        self.listed_regions = listed.regions(self.ids.take(image_of), region_ids) if listed else None
        if "tags" in table.column_names:
            self.image_tags, self.object_tags = whole(table["tags"]), items_of(table["objects"], "tags")[0]
        else:  # format 1
            self.image_tags, self.object_tags = (pa.nulls(len(of), pa.list_(pa.string())) for of in (table, region_ids))
        image_tags, tagged_images = items_of(self.image_tags)
        object_tags, tagged_objects = items_of(self.object_tags)
        inherited, heirs = items_of(self.image_tags.take(image_of) if len(image_tags) else self.image_tags)
        self.image_values = {
            "source": Values(codes.of(table["source"])),
            "split": Values(codes.of(table["split"])),
            "category": Values.distinct(self.categories, image_of),
            "tag": Values.distinct(
                codes.of(pa.concat_arrays([image_tags, object_tags])),
                np.append(tagged_images, image_of[tagged_objects]),
            ),
            "domain": Values(codes.of(table["domain"])),
            "license": Values(codes.of(table["license"]), np.arange(len(table), dtype=np.int32)),
        }
        self.region_values = {
            "category": Values(self.categories),
            "tag": Values.distinct(
                codes.of(pa.concat_arrays([inherited, object_tags])), np.append(heirs, tagged_objects)
            ),
        }
        self.leaks = numbers(table["leaks"])
        self.captions: PartCaptions | None = None
        self._lock = threading.Lock()

    @property
    def image_slots(self) -> Indices:
        """With one more at the end, which is how many slots there are."""
        return self.first_object + np.arange(len(self.first_object))

    @property
    def object_slots(self) -> Indices:
        return np.arange(len(self.bbox)) + np.repeat(np.arange(len(self.ids)) + 1, np.diff(self.first_object))

    def image_of(self, region: int) -> int:
        return int(np.searchsorted(self.first_object, region, "right")) - 1

    def region_id(self, region: int) -> str:
        return f"{self.ids[self.image_of(region)].as_py()}#{self.region_keys[region]:016x}"

    def forget_captions(self) -> None:
        with self._lock:
            self.captions = None

    def read_captions(self, clip: ClipScorer | None) -> "PartCaptions":
        """The slower half of a part. It is made once, by the first thread that needs it."""
        with self._lock:
            if self.captions is None:
                self.captions = PartCaptions(self, self._codes, clip)
            return self.captions


class Lowest(NamedTuple):
    """For each slot, the lowest score among its captions, and which caption has it."""

    scores: Scores
    captions: Numbers
    of_images: Scores
    of_regions: Scores


class PartCaptions:
    """All that is searched of a part, in the order of its slots. Slot `s` has those from `starts[s]` on."""

    def __init__(self, part: IndexPart, codes: Codes, clip: ClipScorer | None) -> None:
        image_slots, object_slots, read = part.image_slots, part.object_slots, part.rows.reader()
        images = read("image", ["image_id", *_CAPTION_COLUMNS])
        regions = read("region", ["region_id", "image.path", *_CAPTION_COLUMNS])
        grounded = read(GROUNDED.name, ["image_id", "method", *_OBJECT_COLUMNS])

        def of_images(ids: Column) -> Indices:
            return image_slots[positions(ids, part.ids)]

        def of_regions(ids: Column) -> Indices:
            return object_slots[positions(region_keys(ids), part.region_keys)]

        own, of_own = items_of(images["captions"])
        regional, of_regional = items_of(regions["captions"])
        region_slots = of_regions(regions["region_id"])
        slots = np.concatenate([of_images(images["image_id"])[of_own], region_slots[of_regional]])
        infos = [items_of(table["caption_info"])[0] for table in (images, regions)]
        scores = {"caption": np.concatenate([numbers(info.field("score")) for info in infos])}
        if clip:
            paths = pc.struct_field(regions["image"], "path").take(of_regional)
            scores["clip"] = clip(images["image_id"].take(of_own), paths, pa.chunked_array([own, regional]))
        is_human = np.concatenate([equals(info.field("origin"), "human") for info in infos])

        described = of_regions(items_of(grounded["objects"], "region_id")[0])
        descriptions = items_of(grounded["objects"], "description")[0]
        # Until `ground` has described an object, its first caption stands in. A composed caption only repeats others.
        firsts = regional.take(np.flatnonzero(np.diff(of_regional, prepend=-1)))
        repeated = pc.equal(
            descriptions, firsts.take(pc.index_in(described, pa.array(region_slots[np.unique(of_regional)])))
        )
        is_new = numbers(pc.and_(descriptions.is_valid(), pc.invert(repeated.fill_null(False))))
        written = np.flatnonzero(numbers(pc.not_equal(grounded["method"], "composed")))
        scenes = read(GROUNDED.name, ["caption"])["caption"].take(written) if len(written) else texts([])
        searched = pa.concat_arrays([own, regional, descriptions.filter(is_new), whole(scenes)])
        all_slots = np.concatenate([slots, described[is_new], of_images(grounded["image_id"].take(written))])

        count, order = image_slots[-1], np.argsort(all_slots, kind="stable")
        self.words = WordIndex(searched.take(order))
        self.starts = offsets_of(all_slots, count).astype(np.int32)
        self._image_starts, self._is_object = self.starts[image_slots], np.bincount(object_slots, minlength=count) > 0
        self._last_search: tuple[Sequence[Term], Mask] = (), np.zeros(0, bool)
        self.lowest = {
            kind: _lowest(part, values, slots, order) for kind, values in scores.items() if np.isfinite(values).any()
        }

        def at_slots(some: Indices) -> Mask:
            return np.bincount(some, minlength=count) > 0

        def in_images(of_objects: Mask) -> Mask:
            return any_in_runs(of_objects, part.first_object)

        captioned, edited = at_slots(slots), at_slots(slots[is_human])
        masked = at_slots(described[numbers(items_of(grounded["objects"], "mask")[0].is_valid())])[object_slots]
        self.captioned_regions, self.captioned_images = captioned[object_slots], any_in_runs(captioned, image_slots)
        edited_objects = edited[object_slots] | part.drawn
        self.image_has = codes.flags(
            {
                "masks": in_images(masked),
                "region captions": in_images(captioned[object_slots]),
                "proposed boxes": in_images(part.proposed),
                "edits": edited[image_slots[:-1]] | in_images(edited_objects),
                "no caption": ~captioned[image_slots[:-1]],
                "no box": np.diff(part.first_object) == 0,
                "a near-duplicate in train": part.leaks,
            }
        )
        self.region_has = codes.flags(
            {
                "masks": masked,
                "proposed boxes": part.proposed,
                "edits": edited_objects,
                "no caption": ~captioned[object_slots],
            }
        )

    def matching(self, terms: Sequence[Term]) -> Mask:
        """Which captions match. Paging, ticking a filter and editing all repeat the last search."""
        last_terms, found = self._last_search
        if last_terms != terms:
            self._last_search = _, found = terms, self.words.matching(terms)
        return found

    def hits(self, terms: Sequence[Term], *, regions: bool) -> Mask:
        """Which images, or regions, have a caption that matches."""
        if regions:
            return any_in_runs(self.matching(terms), self.starts)[self._is_object]
        return any_in_runs(self.matching(terms), self._image_starts)

    def slot_of(self, caption: int) -> int:
        return int(np.searchsorted(self.starts, caption, "right")) - 1


def any_in_runs(mask: Mask, starts: NDArray[np.integer]) -> Mask:
    """For each run from one start to the next, whether the mask is set anywhere in it."""
    found = np.zeros(len(starts) - 1, bool)
    if np.count_nonzero(mask) < len(starts) // 2:  # then looking each up is quicker than going through the runs
        found[starts.searchsorted(np.flatnonzero(mask).astype(starts.dtype), "right") - 1] = True
    else:
        np.logical_and(np.logical_or.reduceat(np.append(mask, False), starts)[:-1], starts[1:] > starts[:-1], out=found)
    return found


def items_of(column: Column, *fields: str) -> tuple[pa.Array, Indices]:
    """The items of a column of lists, which may lie in struct `fields`, and the row that each stands in."""
    per_row = whole(pc.struct_field(column, list(fields)) if fields else column)
    return per_row.flatten(), owners_of(per_row)


def region_keys(region_ids: Column) -> Keys:
    """The number after each `#`, which takes a seventh of the id's memory."""
    digits = whole(pc.binary_slice(region_ids.cast(pa.binary()), -16)).cast(pa.binary(16))
    text = digits.buffers()[1][: 16 * len(digits)].to_pybytes().decode() if len(digits) else ""
    return np.frombuffer(bytes.fromhex(text), ">u8").astype(np.uint64)


def _imported_by_model(folder: Folder, boxes: StoredFile) -> Keys:
    """Model-labelled boxes that came with the source, as the demo's do. Nobody proposed them."""
    rows = folder.read(boxes, ["box", "origin"])
    return numbers(rows["box"].filter(pc.equal(rows["origin"], "model")))


def _lowest(part: IndexPart, scores: Scores, slots: Indices, order: Indices) -> Lowest:
    """Rounded as the page shows them, so that a bound typed from the page includes the image."""
    *image_slots, count = part.image_slots.tolist()
    lowest, captions = np.full(count, np.nan, np.float32), np.zeros(count, np.int32)
    np.fmin.at(lowest, slots, scores)
    having = np.flatnonzero(scores == lowest[slots])[::-1]  # backwards, because the last assignment wins
    captions[slots[having]] = np.argsort(order, kind="stable")[having]
    lowest = lowest.round(2)
    return Lowest(lowest, captions, np.fmin.reduceat(lowest, image_slots), lowest[part.object_slots])
