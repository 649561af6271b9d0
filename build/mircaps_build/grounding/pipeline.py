"""One image's way through the three stages, and the rows that come of it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from mircaps_build.captioning.answers import Reason
from mircaps_build.engines.job_queue import UNREADABLE, why_unreadable
from mircaps_build.engines.tasks import Task
from mircaps_build.grounding.discovery import FoundObject, NoAnswer, box_row
from mircaps_build.grounding.image import GroundingImage, Instance, Views
from mircaps_build.grounding.models import GroundingModels
from mircaps_build.grounding.objects import ObjectDescription
from mircaps_build.grounding.scenes.checks import ids_in
from mircaps_build.grounding.scenes.writer import Scene
from mircaps_build.perception import Embedding
from mircaps_core import masks
from mircaps_core.boxes import corners_of
from mircaps_core.errors import MircapsError
from mircaps_core.folder.grounding import Kind

Keep: TypeAlias = Callable[[Kind, Mapping[str, Any]], None]


class ImagePipeline:
    """One image's way through the stages."""

    def __init__(self, models: GroundingModels, image: GroundingImage, run: int, keep: Keep) -> None:
        self._models, self._image, self.views = models, image, Views(image)
        self._rows = _ResultRows(image, run, keep)
        self._scene_before = image.scene_subject
        self._stages = () if image.withheld else models.settings.stages

    def all_stages(self) -> Task[GroundingImage]:
        yield from self.masks_stage()
        yield from self.objects_stage()
        return (yield from self.scene_stage())

    def undescribed(self) -> list[Instance]:
        return [item for item in self._image.items if item.wants_description and "objects" in self._stages]

    def masks_stage(self) -> Task[None]:
        image, models = self._image, self._models
        wanting = [item for item in image.items if item.wants_mask]
        if not (wanting or image.wants_discovery):
            return
        try:
            whole = self.views.whole()
            if whole.size != image.frame:
                raise MircapsError("its size has changed since it was added; run `mircaps verify`")
        except UNREADABLE as error:
            cause = why_unreadable(error)
            for item in wanting:
                self._rows.failure("masks", item.subject, cause)
            if image.wants_discovery:
                self._rows.failure("discoveries", image.subject, cause)
            return
        embed = cache(lambda: models.segmenter.embed(whole, (image.height, image.width)))
        if wanting:
            segments = embed().from_boxes(corners_of(np.array([item.bbox for item in wanting], np.float64)))
            for item, segment in zip(wanting, segments, strict=True):
                item.mask = segment.mask if masks.area(segment.mask) else None
                self._rows.mask(item, models.segmenter.origin, segment.score)
        if image.wants_discovery:
            yield from self._discover(None if models.settings.boxes_only else embed)

    def objects_stage(self) -> Task[None]:
        if wanting := self.undescribed():
            yield from self._models.describer.describe(self.views, wanting, self._keep_description)

    def scene_stage(self) -> Task[GroundingImage]:
        image = self._image
        wanted = image.wants_scene or image.scene_subject != self._scene_before
        if image.items and "scene" in self._stages and wanted:
            scene = yield from self._models.narrator.write(image, self.views)
            self._rows.scene(scene, None if scene.method == "composed" else self._models.origin_of(self._models.scm))
        return image

    def _discover(self, embed: Callable[[], Embedding] | None) -> Task[None]:
        image, models = self._image, self._models
        try:
            found, labelled = yield from models.discoverer.discover(image, self.views, embed)
        except NoAnswer as error:
            self._rows.failure("discoveries", image.subject, str(error))
            return
        former = {item.subject: item for item in image.items}
        image.items = [item for item in image.items if not item.discovered]
        for item, _, mask_score in found:
            small = models.recipe.region.too_small(np.array([item.bbox]), np.array([image.frame[1]]))[0]
            item.wants_description = not small
            if same := former.get(item.subject):
                item.brief, item.description = same.brief, same.description
                item.wants_description = same.wants_description
            image.items.append(item)
            if item.mask:
                self._rows.mask(item, models.segmenter.origin, mask_score)
        # Last, so that a kill leaves no discovered object without its mask.
        self._rows.discoveries([*found, *labelled], models.detector.origin)

    def _keep_description(self, item: Instance, description: ObjectDescription) -> None:
        # As in the folder, a failure does not displace what an earlier run made.
        if description.final or not item.description:
            item.brief, item.description = description.brief, description.text
        self._rows.description(item, description, self._models.origin_of(self._models.drc))


@dataclass
class _ResultRows:
    """Hands each result on as a row of `schemas.GROUNDING`, the moment it exists."""

    image: GroundingImage
    run: int
    keep: Keep

    def discoveries(self, found: Iterable[FoundObject], origin: str) -> None:
        objects = [box_row(each.item) | {"score": each.score} for each in found]
        self._keep("discoveries", self.image.subject, origin, objects=objects)

    def mask(self, item: Instance, origin: str, score: float | None) -> None:
        if item.mask:
            self._keep("masks", item.subject, origin, counts=item.mask["counts"], score=score)
        else:
            self._keep("masks", item.subject, origin, reason=Reason.NO_PIXELS)

    def description(self, item: Instance, description: ObjectDescription, origin: str) -> None:
        self._keep("descriptions", item.subject, origin, settled=description.final, **asdict(description))

    def scene(self, scene: Scene, origin: str | None) -> None:
        caption, spans = scene.composition
        self._keep(
            "scenes",
            self.image.scene_subject if scene.method == "composed" else self.image.written_scene_subject,
            origin,
            caption=caption,
            spans=[{"start": start, "end": end, "subjects": list(map(int, ids))} for start, end, ids in spans],
            method=scene.method,
            mentioned=len(ids_in([scene.composition])),
            **({"settled": False, "reason": Reason.ERROR, "detail": scene.error} if scene.error else {}),
        )

    def failure(self, kind: Kind, subject: int, cause: str) -> None:
        self._keep(kind, subject, None, settled=False, reason=Reason.ERROR, detail=cause)

    def _keep(self, kind: Kind, subject: int, origin: str | None, **columns: Any) -> None:
        row = {"subject": subject, "sha256": self.image.sha256, "run": self.run, "origin": origin, "settled": True}
        self.keep(kind, row | columns)
