"""Boxes for images without labels, before they are captioned (MIRCaps, section 2.1.1)."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_build import perception
from mircaps_build.captioning.answers import Reason
from mircaps_build.captioning.plan import SourcePlan
from mircaps_build.engines.job_queue import UNREADABLE, why_unreadable
from mircaps_build.executors import Announce, Needs
from mircaps_build.runs.models import ModelOptions
from mircaps_build.runs.runner import Round, RunSummary, Stage, grounding_run
from mircaps_build.runs.storage import shared_paths
from mircaps_build.runs.views import SharedImage
from mircaps_core.boxes import Keys, box_keys, fit_to_frame, model_boxes
from mircaps_core.categories import CATEGORIES
from mircaps_core.columns import whole
from mircaps_core.folder.generated import Generated, Row, grounding_results
from mircaps_core.folder.grounding import GroundingResults, duplicates
from mircaps_core.folder.store import Folder
from mircaps_core.images.files import ImageFile
from mircaps_core.schemas import BBOX

# The paper's detectors know a fixed set of classes too. This one has COCO's 80.
DEFAULT_DETECTOR = "facebook/detr-resnet-50"


class Unlabelled(NamedTuple):
    file: ImageFile
    columns: dict[str, Any]


@dataclass
class DetectStep:
    detector: str
    device: str | None

    def open(self, announce: Announce) -> None:
        self._detector = perception.open_detector(self.detector, self.device, None)

    def run(
        self,
        items: Iterable[Unlabelled],
        keep: Callable[[Unlabelled, Row], None],
        finished: Callable[[Unlabelled], None],
    ) -> None:
        for item in items:
            keep(item, item.columns | self._found(item.file))
            finished(item)

    def _found(self, file: ImageFile) -> dict[str, Any]:
        try:
            image = SharedImage(file).whole()
        except UNREADABLE as error:
            return {"settled": False, "reason": Reason.ERROR, "detail": why_unreadable(error)}
        objects: list[dict[str, Any]] = []
        for each in self._detector.detect(image, [name for name in CATEGORIES if name != "vehicle"]):
            bbox = fit_to_frame(np.array([each.corners], np.float64), np.array([image.size], np.float64)).bbox[0]
            box = {**dict(zip(BBOX, bbox.tolist(), strict=True)), "category": each.category, "score": each.score}
            own, surer = pa.Table.from_pylist([box]), pa.Table.from_pylist(objects)
            if not (objects and duplicates(own, np.zeros(1, np.int64), surer, np.array([0, len(objects)]))[0]):
                objects.append(box)
        return {"settled": True, "origin": self._detector.origin, "objects": objects}


@dataclass
class Detected(RunSummary):
    images: int = 0
    boxes: int = 0


class Detecting(Stage[Unlabelled, Row]):
    """What is found is stored by image, and outlives the source. A copy joins the source's boxes, marked `model`."""

    doing, command = "detecting", "caption: detect boxes"
    summary: Detected

    def __init__(self, folder: Folder, plans: list[SourcePlan], detector: str, options: ModelOptions) -> None:
        self.folder, self._detector, self._device = folder, detector, options.device
        self._store, self.summary = grounding_results(folder, "discoveries"), Detected()
        self.summary.notes.append("Images without labels get boxes from a detector first, which are not counted here.")
        self._images = {plan.source: images for plan in plans if len(images := plan.without_boxes())}

    @property
    def has_work(self) -> bool:
        """Not so once every image without a box has been searched in vain."""
        if not self._images:
            return False
        results = self._results()
        return any(
            (results.runs(_subjects(images), final_only=True) < 0).any() or len(_boxes(images, results))
            for images in self._images.values()
        )

    def rounds(self) -> Iterator[Round[Unlabelled]]:
        results, run = self._results(), grounding_run(self.folder, self._identity)
        items = {}
        for source, images in self._images.items():
            new = results.runs(subjects := _subjects(images), final_only=True) < 0
            for subject, image in zip(subjects[new].tolist(), images.filter(new).to_pylist(), strict=True):
                file = ImageFile.of(self.folder.images_dir(source) / image["file_name"], image)
                items[subject] = Unlabelled(file, {"subject": subject, "sha256": image["sha256"], "run": run})
        if items:
            self.summary.images = len(items)
            yield Round(iter(items.values()), len(items), cost=len(items))

    def step(self, announce: Announce) -> tuple[DetectStep, Needs]:
        announce(f"Detector: {self._detector}. Images without labels: {self.summary.images:,}.")
        paths = shared_paths(self.folder, self._images, self._detector)
        needs = Needs(items=self.summary.images, gpu=True, paths=paths, batch=(1, 1))
        return DetectStep(self._detector, self._device), needs

    def register(self, models: None) -> None:
        grounding_run(self.folder, self._identity, enter=True)

    def stores(self) -> dict[str, Generated]:
        return {"discoveries": self._store}

    def rows(self, result: Row) -> Iterator[tuple[str, Sequence[Row]]]:
        yield "discoveries", [result]

    def conclude(self) -> None:
        results = self._results()
        for source, images in self._images.items():
            if len(boxes := _boxes(images, results)):
                self.summary.boxes += len(boxes)
                joined = pa.concat_tables([self.folder.table(source, "boxes"), boxes])
                self.folder.set_table(source, "boxes", joined.sort_by("image_id"))

    def report(self) -> None:
        count = self.summary.boxes
        self.summary.notes = [f"Boxes that a detector gave the images without labels: {count:,}, of origin `model`."]

    @property
    def _identity(self) -> dict[str, Any]:
        return {"discoveries": {"detector": self._detector}}

    def _results(self) -> GroundingResults:
        return GroundingResults(self._store, self._store.pieces())


def _subjects(images: pa.Table) -> Keys:
    """Not the images' own, or `ground` would take its wider search to be done."""
    return box_keys(images["sha256"], pa.repeat("detected", len(images)), np.zeros((len(images), 4)))


def _boxes(images: pa.Table, results: GroundingResults) -> pa.Table:
    listed = whole(results.rows(_subjects(images), ["objects"])["objects"])
    found = pa.Table.from_struct_array(pc.list_flatten(listed))
    return model_boxes(images["image_id"].take(pc.list_parent_indices(listed)), found)
