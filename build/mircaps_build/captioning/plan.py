"""What a run has to do. Kept as a few numbers for each image and box; subjects are made only as workers take them."""

from collections import Counter
from collections.abc import Collection, Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_build.captioning.answers import Reason
from mircaps_build.captioning.dialogue import AspectOutcome
from mircaps_build.captioning.facts import BoxFacts, image_facts, name_of, region_facts
from mircaps_build.captioning.recipe import Recipe
from mircaps_build.captioning.step import Crowded, Subject
from mircaps_build.runs.runner import Scope
from mircaps_build.runs.views import ambiguous
from mircaps_core.boxes import bbox_of, region_ids, visible_sides
from mircaps_core.columns import Column, Indices, Mask, is_in, numbers, offsets_of, positions
from mircaps_core.folder.generated import caption_results
from mircaps_core.folder.grounding import GroundedChunk, Grounding
from mircaps_core.folder.in_use import chunk_of, chunks_in_use, shown_tables, subjects_of
from mircaps_core.folder.store import Folder
from mircaps_core.images.files import FILE_COLUMNS, ImageFile, visible_heights
from mircaps_core.schemas import BBOX, GENERATED_CAPTIONS

_IMAGE_COLUMNS = ("image_id", *FILE_COLUMNS, "metadata", "labelled")
_BOX_COLUMNS = ("image_id", "box", *BBOX, "category", "source_class")
_EARLIER_COLUMNS = ("subject", "aspect", "text", "settled", "attempts")
# A model that is asked about the truck describes the van beside it.
_MISTAKEN_FOR_CARS = ("truck", "bus", "van", "vehicle")
_IMAGES_READ_AT_ONCE = 512


class SourcePlan:
    """Masks over a source's `Subjects`. `wanted` is what the command covers, and `pending` what is left of that."""

    def __init__(self, folder: Folder, source: str, scope: Scope, recipe: Recipe, levels: Collection[str]) -> None:
        self.source, self._folder, self._recipe = source, folder, recipe
        images, boxes = shown_tables(folder, source)
        self.images, self._boxes = images.select(_IMAGE_COLUMNS), boxes.select(_BOX_COLUMNS)
        self.subjects = subjects_of(folder, source)
        self.of_box: Mask = self.subjects.boxes != 0
        self.wanted: Mask = np.where(self.of_box, "region" in levels, "image" in levels)
        self.wanted &= np.concatenate([scope.images(source, images), scope.boxes(source, boxes)])
        self.withheld: Mask = np.zeros_like(self.wanted)
        self.pending: Mask = self.wanted.copy()
        self._earlier = GENERATED_CAPTIONS.empty_table().select(_EARLIER_COLUMNS)

        owners, bbox = self.subjects.images[self.of_box], bbox_of(self._boxes)
        widths = numbers(self.images["width"]).astype(np.float64)
        heights = visible_heights(self.images)
        width, height = visible_sides(bbox, heights[owners])
        self._shares = width * height / (widths * heights)[owners]
        self._sides = np.sqrt(width * height)
        small = recipe.region.too_small(bbox, heights[owners])
        self.too_small: Mask = np.concatenate([np.zeros(len(self.images), bool), small])
        self._box_offsets = offsets_of(owners, len(self.images))

    def keep_to_gaps(self, set_name: str) -> None:
        """Want only the subjects that have no caption from anywhere else. A dropped one leaves no gap to show in."""
        images, boxes = [np.zeros(0, bool)], []
        for chunk in chunks_in_use(self._folder, self.source, without=set_name):
            said = pa.concat_tables([chunk.captions, chunk.hidden]).select(["image_id", "box"])
            images.append(is_in(chunk.images["image_id"], said["image_id"].filter(numbers(said["box"]) == 0)))
            boxes.append(is_in(chunk.boxes["box"], said["box"]))
        self.wanted &= ~np.concatenate([*images, *boxes])

    def withhold(self, hashes: Column) -> None:
        self.withheld = self.wanted & is_in(self.images["sha256"], hashes)[self.subjects.images]

    @property
    def askable(self) -> Mask:
        return self.wanted & ~self.too_small & ~self.withheld

    def askable_images(self) -> Indices:
        return np.unique(self.subjects.images[self.askable])

    def keep_images(self, count: int) -> None:
        """Want nothing beyond the first `count` images that have something to ask."""
        images = self.askable_images()
        if count < len(images):
            self.wanted &= self.subjects.images < (images[count] if count else 0)
            self.withheld &= self.wanted

    def find_pending(self, set_name: str) -> None:
        """Leave out what the set has finished, and keep at hand what it holds of the subjects that it has begun."""
        final, begun = np.zeros(len(self.wanted), np.uint32), np.zeros(len(self.wanted), bool)
        exists = set_name in self._folder.manifest.caption_sets
        for rows in caption_results(self._folder, set_name).rows(["subject", "rank", "settled"]) if exists else ():
            at = self.subjects.find(rows["subject"])
            bits = numbers(rows["settled"]).astype(np.uint32) << numbers(rows["rank"]).astype(np.uint32)
            np.bitwise_or.at(final, at[at >= 0], bits[at >= 0])
            begun[at[at >= 0]] = True
        self.pending = self.askable & (final != 2 ** len(self._recipe.aspects) - 1)
        if (begun := begun & self.pending).any():
            pieces = caption_results(self._folder, set_name).rows(_EARLIER_COLUMNS)
            own = (rows.filter(np.append(begun, False)[self.subjects.find(rows["subject"])]) for rows in pieces)
            self._earlier = pa.concat_tables(own).sort_by("subject").combine_chunks()

    def item_ids(self, at: Indices) -> Column:
        """The `image_id` or `region_id` of each of these subjects."""
        image_ids = self.images["image_id"].take(self.subjects.images[at])
        regions = region_ids(pa.table({"image_id": image_ids, "box": self.subjects.boxes[at]}))
        return pc.if_else(self.of_box[at], regions, image_ids)

    def without_boxes(self) -> pa.Table:
        """The images to describe that came without labels, and have no box: not even one that a person dropped."""
        bare = self.askable[: len(self.images)] & ~numbers(self.images["labelled"]) & (np.diff(self._box_offsets) == 0)
        if bare.any():
            bare &= ~is_in(self.images["image_id"], self._folder.table(self.source, "boxes", ["image_id"])[0])
        return self.images.filter(bare)

    def pending_names(self) -> Counter[str]:
        """How many of the boxes to describe go by each name."""
        names: Counter[str] = Counter()
        boxes = self._boxes.filter(self.pending[self.of_box]).group_by(["category", "source_class"], use_threads=False)
        for row in boxes.aggregate([([], "count_all")]).to_pylist():
            names[name_of(self._recipe, row["category"], row["source_class"])] += row["count_all"]
        return names

    def lacks_masks(self) -> bool:
        return any(None in masks.values() for _, masks in self._batches())

    def _batches(self) -> Iterator[tuple[list[int], dict[int, str | None]]]:
        """The images that have something pending, with the mask of each ambiguous box, as in `Crowded`."""
        owners = np.unique(self.subjects.images[self.pending])
        bbox, pending, kinds = bbox_of(self._boxes), self.pending[self.of_box], self._kinds()
        for start in range(0, len(owners), _IMAGES_READ_AT_ONCE):
            some, crowded = owners[start : start + _IMAGES_READ_AT_ONCE], [np.zeros(0, np.int64)]
            for first, end in zip(self._box_offsets[some], self._box_offsets[some + 1], strict=True):
                if end - first > 1:
                    own = ambiguous(bbox[first:end], kinds[first:end], self._recipe.region.context)
                    crowded.append(first + np.flatnonzero(own & pending[first:end]))
            yield some.tolist(), self._masks_of(np.concatenate(crowded))

    def _kinds(self) -> Indices:
        """Equal for boxes that go by one name."""
        categories = self._boxes["category"].combine_chunks().dictionary_encode()
        names = [name_of(self._recipe, category) for category in categories.dictionary.to_pylist()]
        _, kinds = np.unique(["car" if name in _MISTAKEN_FOR_CARS else name for name in names], return_inverse=True)
        return np.take(kinds, numbers(categories.indices))

    def _masks_of(self, boxes: Indices) -> dict[int, str | None]:
        if not len(boxes):
            return {}
        own = self._boxes.take(boxes)
        chunk = chunk_of(self._folder, self.source, pc.unique(own["image_id"]).to_pylist())
        grounded = GroundedChunk(self._grounding, chunk)
        at = positions(own["box"], grounded.chunk.boxes["box"])
        counts, made = (
            grounded.rows("masks", ["counts"], at)[0].to_pylist(),
            grounded.runs("masks", final_only=True)[at],
        )
        return {
            box: (mask or "") if run >= 0 else None for box, mask, run in zip(boxes.tolist(), counts, made, strict=True)
        }

    @cached_property
    def _grounding(self) -> Grounding:
        return Grounding(self._folder, with_logs=True)

    def pending_subjects(self) -> Iterator[Subject]:
        """An image's follow one another."""
        earlier_keys, directory = numbers(self._earlier["subject"]), self._folder.images_dir(self.source)
        for owner, masks in ((owner, masks) for owners, masks in self._batches() for owner in owners):
            (image,) = self.images.slice(owner, 1).to_pylist()
            first, end = self._box_offsets[owner : owner + 2].tolist()
            rows = self._boxes.slice(first, end - first).to_pylist()
            sizes = zip(rows, self._shares[first:end].tolist(), self._sides[first:end].tolist(), strict=True)
            boxes = [BoxFacts(row["category"], row["source_class"], share, side) for row, share, side in sizes]
            file = ImageFile.of(directory / image["file_name"], image)
            for place, at in enumerate([owner, *range(len(self.images) + first, len(self.images) + end)], -1):
                if not self.pending[at]:
                    continue
                key = self.subjects.keys[at]
                identity = {"subject": int(key), "sha256": image["sha256"]}
                if place < 0:
                    seen = [box for box in boxes if box.share > 0]
                    facts = image_facts(self._recipe, seen, image["metadata"])
                else:
                    identity |= {name: rows[place][name] for name in (*BBOX, "category")}
                    facts = region_facts(self._recipe, boxes[place], image["metadata"])
                low, high = earlier_keys.searchsorted(key), earlier_keys.searchsorted(key, "right")
                earlier = _outcomes(self._earlier[low:high]) if high > low else {}
                crowded = None
                if place >= 0 and first + place in masks:
                    crowded = Crowded((image["height"], image["width"]), masks[first + place])
                yield Subject(file, identity, facts, earlier, crowded)


def leave_out_copies(plans: list[SourcePlan]) -> None:
    """An image that several sources hold is described once."""
    for later, plan in enumerate(plans):
        for other in plans[:later]:
            if is_in(plan.images["sha256"], other.images["sha256"]).any():
                plan.pending &= ~np.isin(plan.subjects.keys, other.subjects.keys[other.pending])


def share_limit(plans: list[SourcePlan], limit: int) -> None:
    """Keep `limit` images in all, from all sources alike. A higher limit keeps every image that a lower one did."""
    places = [np.arange(len(plan.askable_images())) * len(plans) + turn for turn, plan in enumerate(plans)]
    chosen = np.sort(np.concatenate(places))[:limit]
    for turn, plan in enumerate(plans):
        plan.keep_images(int(np.count_nonzero(chosen % len(plans) == turn)))


def _outcomes(rows: pa.Table) -> dict[str, AspectOutcome]:
    """Each aspect's first final outcome, or else its last."""
    found: dict[str, AspectOutcome] = {}
    for row in rows.to_pylist():
        if row["aspect"] not in found or not found[row["aspect"]].final:
            # All that counts of a stored reason is whether to ask again.
            reason = None if row["settled"] else Reason.ERROR
            found[row["aspect"]] = AspectOutcome(row["text"], None, reason, None, row["attempts"])
    return found
