"""The trained models as stages of `mircaps ground`. The checks are the stages' own."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from PIL import Image
from xxhash import xxh3_64_hexdigest

from mircaps_build.engines import Engine, Job, Reply, open_engine
from mircaps_build.engines.job_queue import UNREADABLE, failure, why_unreadable
from mircaps_build.engines.tasks import Task
from mircaps_build.extras import require_extra
from mircaps_build.grounding.asking import Asking, Lexicon
from mircaps_build.grounding.image import GroundingImage, Instance, Views
from mircaps_build.grounding.objects import ObjectDescriber, ObjectDescription
from mircaps_build.grounding.scenes.writer import Scene, SceneWriter, neighbourhoods
from mircaps_build.training.examples import Regions
from mircaps_build.training.output import RECORD, trained_with
from mircaps_core import masks
from mircaps_core.boxes import crop_windows
from mircaps_core.errors import MircapsError

if TYPE_CHECKING:
    from mircaps_build.training.drc import RegionCaptioner

MOST_REGIONS, MOST_SCENE_OBJECTS = 8, 45


@dataclass(frozen=True)
class Labeller:
    """A finished run's folder. `name` holds no path, and differs between runs whose folders have the same name."""

    directory: str
    name: str
    base: str
    max_pixels: int | None

    @classmethod
    def at(cls, directory: str, kind: str) -> Self:
        path = Path(directory).expanduser().resolve()
        settings = trained_with(str(path))
        if settings.get("kind") != kind:
            raise MircapsError(f"{directory} holds no {kind.upper()}. Give the --out folder of `mircaps train {kind}`.")
        name = f"{kind}/{path.name}@{xxh3_64_hexdigest((path / RECORD).read_bytes())[:12]}"
        return cls(str(path), name, settings["model"], settings.get("max_pixels"))

    def engine(self, device: str | None, dtype: str | None) -> Engine:
        return open_engine(self.directory, device=device, dtype=dtype, max_pixels=self.max_pixels)

    def region_captioner(self, device: str | None, dtype: str | None) -> "RegionCaptioner":
        require_extra("build", "Running DRC")
        from mircaps_build.training.drc import RegionCaptioner

        return RegionCaptioner(self.directory, device, dtype, self.max_pixels)


class RegionDescriber:
    """Stage 2 by DRC."""

    def __init__(self, model: "RegionCaptioner", asking: Asking) -> None:
        self._model, self._asking, self._checks = model, asking, ObjectDescriber(asking)
        self._replies: dict[Instance, Reply] = {}

    def read_ahead(self, images: Iterable[tuple[Views, Sequence[Instance]]]) -> None:
        """Write about many images in shared batches, before `describe` is called for each."""
        waiting = [(views, group) for views, items in images for group in passes_over(items)]
        # A batch lasts as long as its longest answer.
        waiting.sort(key=lambda each: -len(each[1]))
        while waiting:
            some, waiting = waiting[: self._model.batch], waiting[self._model.batch :]
            passes, items = [], list[Instance]()
            for views, group in some:
                try:
                    passes.append(regions_of(views, group, self._asking.lexicon))
                    items += group
                except UNREADABLE as error:
                    self._replies |= dict.fromkeys(group, failure(why_unreadable(error)))
            replies = [reply for row in self._model.describe(passes) for reply in row] if passes else []
            self._replies.update(zip(items, replies, strict=True))

    def describe(
        self, views: Views, items: Sequence[Instance], keep: Callable[[Instance, ObjectDescription], None]
    ) -> Task[None]:
        def one(item: Instance) -> Task[None]:
            checks = self._checks.checked(item, self._replies.pop(item))
            if self._asking.captioner.verify:
                (description,) = yield [Job(partial(views.close_up, item), checks)]
            else:  # nothing is asked then, so no other model need be loaded
                description = yield from checks  # type: ignore[misc]
            keep(item, description)

        self.read_ahead([(views, [item for item in items if item not in self._replies])])
        yield [one(item) for item in items]


class SceneMerger:
    """Stage 3 by SCM. Its tasks need an engine that sends requests to that model."""

    def __init__(self, asking: Asking) -> None:
        self._writer = SceneWriter(asking, MOST_SCENE_OBJECTS)

    def write(self, image: GroundingImage, views: Views) -> Task[Scene]:
        scene = yield from self._writer.write(image, views)
        return replace(scene, method=scene.method.replace("model", "scm"))


def passes_over(items: Sequence[Instance]) -> list[Sequence[Instance]]:
    return list(neighbourhoods(items, MOST_REGIONS)) if items else []


def regions_of(views: Views, items: Sequence[Instance], lexicon: Lexicon) -> Regions:
    image = views.whole()
    return Regions(
        image,
        [lexicon.name(item.category) for item in items],
        [views.cut_out(item) for item in items],
        [_mask(item, image.size) for item in items],
        [item.description or "" for item in items],
    )


def _mask(item: Instance, frame: tuple[int, int]) -> Image.Image:
    """Without a mask, the box."""
    shape = Image.new("L", frame)
    if item.mask:
        bounds = masks.bounds(item.mask)
        shape.paste(Image.fromarray(masks.decode_window(item.mask, bounds)), bounds[:2])
    else:
        shape.paste(255, tuple(crop_windows(np.array([item.bbox], np.float64), np.array([frame]))[0].tolist()))
    return shape
