"""Which image and which model works when. It knows no dataset folder, so any process can run it."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias

from mircaps_build.engines.tasks import run_tasks
from mircaps_build.executors import Announce
from mircaps_build.grounding.image import GroundingImage
from mircaps_build.grounding.labellers import RegionDescriber
from mircaps_build.grounding.models import GroundingModels, Settings
from mircaps_build.grounding.pipeline import ImagePipeline, Keep
from mircaps_core.folder.grounding import Kind

# A row of that kind, or the answers that were turned down since the last image was finished.
Result: TypeAlias = tuple[Kind, Mapping[str, Any]] | Counter[str]

_IMAGES_A_TURN = 64


class Grounder(GroundingModels):
    """Takes images through the stages. Set `describer` or `narrator` to replace stage 2 or 3."""

    def run(
        self, images: Iterable[GroundingImage], run: int, keep: Keep, finished: Callable[[GroundingImage], None]
    ) -> None:
        """Do what each image wants. Every result goes to `keep` the moment it exists, marked with `run`."""
        self.run_apart(images, run, lambda _: keep, finished)

    def run_apart(
        self,
        images: Iterable[GroundingImage],
        run: int,
        keep_for: Callable[[GroundingImage], Keep],
        finished: Callable[[GroundingImage], None],
    ) -> None:
        """As `run`, with each image's results kept apart."""
        pipelines = (ImagePipeline(self, image, run, keep_for(image)) for image in images)
        if not (self.drc or self.scm):
            run_tasks(lambda: self.opened.engine, (each.all_stages() for each in pipelines), finished)
            return
        # Each stage has its own model now, so they take turns over enough images to fill their batches.
        while some := list(islice(pipelines, _IMAGES_A_TURN)):
            run_tasks(lambda: self.opened.engine, (each.masks_stage() for each in some), lambda _: None)
            wanted = [(each.views, items) for each in some if (items := each.undescribed())]
            if wanted and isinstance(self.describer, RegionDescriber):
                self.describer.read_ahead(wanted)
            run_tasks(lambda: self.opened.engine, (each.objects_stage() for each in some), lambda _: None)
            run_tasks(self.scene_engine, (each.scene_stage() for each in some), finished)


@dataclass
class GroundStep:
    """`wanted` counts the results to make, by kind, and so decides which models are loaded at the start."""

    settings: Settings
    run_number: int
    wanted: Counter[str]

    @property
    def runs_a_model(self) -> bool:
        """Rather than only talking to a server."""
        settings = self.settings
        return bool(self._segments or self._discovers or settings.drc or settings.scm or settings.models.runs_here)

    def open(self, announce: Announce) -> None:
        self._grounder = Grounder(self.settings, announce)
        describes = self._discovers or self.wanted["descriptions"] > 0
        narrates = describes or self.wanted["scenes"] > 0
        self._grounder.load(segmenter=self._segments, detector=self._discovers, describer=describes, narrator=narrates)

    def run(
        self,
        items: Iterable[GroundingImage],
        keep: Callable[[GroundingImage, Result], None],
        finished: Callable[[GroundingImage], None],
    ) -> None:
        def keep_for(image: GroundingImage) -> Keep:
            return lambda kind, row: keep(image, (kind, row))

        def finish(image: GroundingImage) -> None:
            keep(image, +self._grounder.rejected)
            self._grounder.rejected.clear()
            finished(image)

        self._grounder.run_apart(items, self.run_number, keep_for, finish)

    @property
    def _discovers(self) -> bool:
        return self.wanted["discoveries"] > 0

    @property
    def _segments(self) -> bool:
        return self.wanted["masks"] > 0 or (self._discovers and not self.settings.boxes_only)
