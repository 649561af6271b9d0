"""What a run has to do, as a few flags for each image and box. Stored results are read only as they are needed."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mircaps_build.captioning.plan import SourcePlan, share_limit
from mircaps_build.captioning.recipe import Recipe
from mircaps_build.grounding.image import GroundingImage, Instance
from mircaps_build.grounding.models import Settings
from mircaps_build.runs.restricted import withheld_hashes
from mircaps_build.runs.runner import Scope
from mircaps_core.boxes import Floats, bbox_of
from mircaps_core.columns import Column, Indices, Mask, is_in, numbers, offsets_of
from mircaps_core.folder.chunks import Chunk
from mircaps_core.folder.grounding import GroundedChunk, Grounding, Kind
from mircaps_core.folder.in_use import chunks_in_use
from mircaps_core.folder.store import Folder
from mircaps_core.images.files import ImageFile, visible_heights

_IMAGES_READ_AT_ONCE = 512
# Rough costs, in descriptions, by which a trial on a few images is scaled to the rest.
_COST_OF_ENCODING, _COST_OF_DISCOVERY, _COST_OF_A_MENTION = 1.0, 15.0, 0.3


@dataclass(frozen=True)
class Coverage:
    """What a command covers. Under a limit, `limited` holds the ids of the images that it leaves."""

    scope: Scope
    limited: Column | None
    restricted: Column

    def images(self, source: str, images: pa.Table) -> Mask:
        return self.scope.images(source, images) if self.limited is None else is_in(images["image_id"], self.limited)


def coverage_of(folder: Folder, scope: Scope, settings: Settings, recipe: Recipe) -> Coverage:
    """A limit chooses the same images as it does for `caption`."""
    restricted = withheld_hashes(folder, settings.models)
    if scope.limit is None:
        return Coverage(scope, None, restricted)
    plans = [SourcePlan(folder, source, scope, recipe, ["image"]) for source in scope.sources]
    for plan in plans:
        plan.withhold(restricted)
    share_limit(plans, scope.limit)
    chosen = [plan.images["image_id"].filter(plan.wanted[: len(plan.images)]) for plan in plans]
    return Coverage(scope, pa.chunked_array([part for own in chosen for part in own.chunks], pa.string()), restricted)


class ChunkPlan:
    """By kind: the images or boxes that the command `covers`, and of those the ones that it `wants` a result for.

    Results of runs before `since` do not count.
    """

    def __init__(
        self,
        source: str,
        grounding: Grounding,
        own: Chunk,
        coverage: Coverage,
        settings: Settings,
        recipe: Recipe,
        since: int,
    ) -> None:
        self.source, self.results = source, GroundedChunk(grounding, own)
        self.chunk = chunk = self.results.chunk
        images, owners = chunk.images, chunk.image_of_box
        self.chosen = coverage.images(source, images)
        self.withheld = self.chosen & is_in(images["sha256"], coverage.restricted)
        self.discovered = ~is_in(chunk.boxes["box"], own.boxes["box"])
        self.chosen_boxes = self.chosen[owners] & (self.discovered | coverage.scope.boxes(source, chunk.boxes))
        self.too_small = recipe.region.too_small(bbox_of(chunk.boxes), visible_heights(images)[owners])

        askable, stages = self.chosen & ~self.withheld, settings.stages
        open_world = ~numbers(images["labelled"]) if settings.discover is None else settings.discover
        searchable = askable if settings.discovery_asks_the_model else self.chosen
        self.covers: dict[Kind, Mask] = {
            "discoveries": searchable & open_world & ("masks" in stages),
            "masks": self.chosen_boxes & ("masks" in stages and not settings.boxes_only),
            "descriptions": askable[owners] & self.chosen_boxes & ~self.too_small & ("objects" in stages),
            "scenes": askable & (np.diff(chunk.box_offsets) > 0) & ("scene" in stages),
        }
        made = {kind: self.results.runs(kind, final_only=True) for kind in grounding}
        self.wants = wants = {kind: self.covers[kind] & (made[kind] < since) for kind in grounding}
        # A discovered object's mask is made anew only with the others of its image, or they would overlap.
        wants["masks"] &= ~self.discovered | ((made["masks"] < 0) & ~wants["discoveries"][owners])
        newer = wants["descriptions"] | (made["descriptions"] > made["scenes"][owners])
        wants["scenes"] |= self.covers["scenes"] & (self.per_image(newer) > 0)

    def per_image(self, boxes: Mask) -> Indices:
        """How many of these boxes each image has."""
        return np.bincount(self.chunk.image_of_box[boxes], minlength=len(self.chunk.images))

    def costs(self) -> Floats:
        """Of each image; 0 if it wants nothing."""
        wants = self.wants
        costs: Floats = (
            _COST_OF_DISCOVERY * wants["discoveries"]
            + _COST_OF_ENCODING * (self.per_image(wants["masks"]) > 0)
            + self.per_image(wants["descriptions"])
            + _COST_OF_A_MENTION * wants["scenes"] * np.diff(self.chunk.box_offsets)
        )
        return costs

    def images(self, folder: Folder, chosen: Indices) -> Iterator[GroundingImage]:
        """These images, with all that is stored about their objects."""
        chunk, offsets, bbox = self.chunk, self.chunk.box_offsets, bbox_of(self.chunk.boxes)
        box_captions = _Captions(*chunk.box_captions, len(chunk.boxes))
        for start in range(0, len(chosen), _IMAGES_READ_AT_ONCE):
            some = chosen[start : start + _IMAGES_READ_AT_ONCE]
            boxes = np.flatnonzero(np.isin(chunk.image_of_box, some))
            masks = iter(self.results.rows("masks", ["counts"], boxes)["counts"].to_pylist())
            described = iter(self.results.rows("descriptions", ["brief", "text"], boxes).to_pylist())
            for at, image in zip(some.tolist(), chunk.images.take(some).to_pylist(), strict=True):
                grounded = GroundingImage(
                    **{name: image[name] for name in ("image_id", "sha256", "width", "height")},
                    file=ImageFile.of(folder.images_dir(self.source) / image["file_name"], image),
                    wants_discovery=bool(self.wants["discoveries"][at]),
                    wants_scene=bool(self.wants["scenes"][at]),
                    withheld=bool(self.withheld[at]),
                )
                for box in range(offsets[at], offsets[at + 1]):
                    counts, description = next(masks), next(described)
                    item = Instance(
                        subject=int(self.results.subjects["masks"][box]),
                        category=chunk.boxes["category"][box].as_py(),
                        bbox=bbox[box].tolist(),
                        discovered=bool(self.discovered[box]),
                        mask={"size": [grounded.height, grounded.width], "counts": counts} if counts else None,
                        brief=description["brief"],
                        description=description["text"],
                        captions=box_captions.of(box),
                        wants_mask=bool(self.wants["masks"][box]),
                        wants_description=bool(self.wants["descriptions"][box]),
                    )
                    grounded.items.append(item)
                yield grounded


def plan_chunks(
    folder: Folder, coverage: Coverage, settings: Settings, recipe: Recipe, since: int = 0, *, with_logs: bool = False
) -> list[ChunkPlan]:
    grounding = Grounding(folder, with_logs=with_logs)
    return [
        ChunkPlan(source, grounding, chunk, coverage, settings, recipe, since)
        for source in coverage.scope.sources
        for chunk in chunks_in_use(folder, source)
        if coverage.images(source, chunk.images).any()
    ]


class _Captions:
    def __init__(self, captions: pa.Table, owners: Indices, owner_count: int) -> None:
        self._texts, self._offsets = captions["text"], offsets_of(owners, owner_count)

    def of(self, owner: int) -> list[str]:
        return list(self._texts[self._offsets[owner] : self._offsets[owner + 1]].to_pylist())
