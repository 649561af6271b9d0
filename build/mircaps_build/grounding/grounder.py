"""Takes images through the stages. It knows no dataset folder, so any process can run one over its own images."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import cache, cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from mircaps_build.captioning.answers import Reason
from mircaps_build.captioning.dialogue import Captioner
from mircaps_build.captioning.recipe import Recipe, load_recipe
from mircaps_build.engines import Engine
from mircaps_build.engines.intake import UNREADABLE, why_unreadable
from mircaps_build.grounding import perception
from mircaps_build.grounding.asking import Asking
from mircaps_build.grounding.discovery import Discoverer, NoAnswer, box_row
from mircaps_build.grounding.drawing import Views
from mircaps_build.grounding.errands import Errand, run_errands
from mircaps_build.grounding.image import Item, Keep, Picture
from mircaps_build.grounding.objects import Describer, Description, ObjectDescriber
from mircaps_build.grounding.perception import Detector, Embedding, Segmenter
from mircaps_build.grounding.scenes.checks import ids_in
from mircaps_build.grounding.scenes.writer import Composer, Narrator, SceneWriter
from mircaps_build.grounding.settings import Settings
from mircaps_build.grounding.wording import Lexicon
from mircaps_build.labellers.stages import Labeller, RegionDescriber, SceneMerger
from mircaps_build.runs.models import Models, OpenModels, origin_of
from mircaps_build.runs.pairing import PairedEngine
from mircaps_core import masks
from mircaps_core.boxes import corners_of
from mircaps_core.errors import MircapsError
from mircaps_core.folder.grounding import Kind

if TYPE_CHECKING:
    from mircaps_build.labellers.region_model import RegionCaptioner

NO_PIXELS = "dropped: the segmenter found nothing in the box"

_IMAGES_A_TURN = 64


class Grounder:
    """Each model is loaded when it is first needed. Set `describer` or `narrator` to replace stage 2 or 3."""

    def __init__(self, settings: Settings, announce: Callable[[str], None] = lambda _: None) -> None:
        self.settings, self._announce = settings, announce
        self.recipe: Recipe = load_recipe()
        self.rejected: Counter[str] = Counter()
        self._models = Models(settings.models)
        self.drc = Labeller.at(settings.drc, "drc") if settings.drc else None
        self.scm = Labeller.at(settings.scm, "scm") if settings.scm else None

    @cached_property
    def identity(self) -> dict[Kind, Any]:
        """For each kind of result that the chosen stages make, the settings that shape it. Loads no weights."""
        settings, identity = self.settings, dict[Kind, Any]()
        if "masks" in settings.stages:
            segmenter = None if settings.boxes_only else self._segmenter_name
            detection = {name: getattr(settings, name) for name in ("detector", "threshold")}
            identity["discoveries"] = detection | {"segmenter": segmenter, "categories": list(settings.categories)}
            identity["masks"] = {"segmenter": segmenter}
        if "objects" in settings.stages:
            identity["descriptions"] = self._models.identity | ({"drc": self.drc.name} if self.drc else {})
        if "scene" in settings.stages:
            identity["scenes"] = self._models.identity | ({"scm": self.scm.name} if self.scm else {})
        return identity

    def run(self, images: Iterable[Picture], run: int, keep: Keep, finished: Callable[[Picture], None]) -> None:
        """Do what each image wants. Every result goes to `keep` the moment it exists, marked with `run`."""
        self.run_apart(images, run, lambda _: keep, finished)

    def run_apart(
        self,
        images: Iterable[Picture],
        run: int,
        keep_for: Callable[[Picture], Keep],
        finished: Callable[[Picture], None],
    ) -> None:
        """As `run`, with each image's results kept apart."""
        passages = (_Passage(self, image, run, keep_for(image)) for image in images)
        if not (self.drc or self.scm):
            run_errands(lambda: self.opened.engine, (each.errand() for each in passages), finished)
            return
        # Each stage has its own model now, so they take turns over enough images to fill their batches.
        while some := list(islice(passages, _IMAGES_A_TURN)):
            run_errands(lambda: self.opened.engine, (each.stage_one() for each in some), lambda _: None)
            wanted = [(each.views, items) for each in some if (items := each.undescribed())]
            if wanted and isinstance(self.describer, RegionDescriber):
                self.describer.read_ahead(wanted)
            run_errands(lambda: self.opened.engine, (each.stage_two() for each in some), lambda _: None)
            run_errands(self._scene_engine, (each.stage_three() for each in some), finished)

    def load_labellers(self, *, describer: bool, narrator: bool) -> None:
        """Like `load_perception`, before the engine opens."""
        if describer and self.drc:
            self._announce(f"Descriptions by {self.drc.name}, on {self._drc_model.device}.")
        if narrator and self.scm:
            self._announce(f"Scenes by {self.scm.name}, on {self._scm_engine.info.device}.")

    def origin_of(self, labeller: Labeller | None) -> str:
        """Of what this labeller writes, or without one the chat model."""
        return f"model:{labeller.name}" if labeller else origin_of(self.opened.writer)

    def load_perception(self, *, segmenter: bool, detector: bool) -> None:
        """Before the engine opens, since that takes for its batches whatever memory is still free."""
        if detector:
            self._announce(f"Detection by {self.detector.origin.removeprefix('model:')}.")
        if segmenter:
            self._announce(f"Masks by {self.segmenter.origin.removeprefix('model:')}.")

    @cached_property
    def segmenter(self) -> Segmenter:
        return perception.open_segmenter(self._segmenter_name, self.settings.device, self.settings.dtype)

    @cached_property
    def detector(self) -> Detector:
        settings = self.settings
        detector = perception.open_detector(settings.detector, settings.device, settings.threshold)
        if detector.vocabulary is not None and (unknown := sorted(set(settings.categories) - detector.vocabulary)):
            message = f"{settings.detector} cannot detect: {', '.join(unknown)}."
            if len(unknown) == len(settings.categories):
                raise MircapsError(f"{message} Choose an open-vocabulary --detector, or leave it out for OWLv2.")
            self._announce(message)
        return detector

    @cached_property
    def opened(self) -> OpenModels:
        opened = self._models.open()
        self._announce(f"Words by {opened.writer.model}, on {opened.writer.device}.")
        return opened

    @cached_property
    def asking(self) -> Asking:
        writer, verifier = self.opened.writer, self.opened.verifier.model if self.settings.models.verify else None
        return Asking(Captioner.for_models(self.recipe, writer.model, verifier), writer.constrains_json, self.rejected)

    @cached_property
    def discoverer(self) -> Discoverer:
        names_masks = not (self.settings.categories or self.settings.boxes_only)
        if names_masks and self._writer_is_small:
            self._announce("This model is too small to name a mask, so only the detector's objects are discovered.")
            names_masks = False
        return Discoverer(self.detector, self.settings.categories, lambda: self.asking, names_masks=names_masks)

    @cached_property
    def describer(self) -> Describer:
        if self.drc:
            return RegionDescriber(self._drc_model, self._asking_of(self.drc))
        return ObjectDescriber(self.asking)

    @cached_property
    def narrator(self) -> Narrator:
        if self.scm:
            return SceneMerger(self._asking_of(self.scm))
        if self._writer_is_small:
            self._announce("This model is too small to write a scene, so scenes are composed from its descriptions.")
            return Composer(Lexicon(self.recipe))
        return SceneWriter(self.asking)

    @cached_property
    def _drc_model(self) -> "RegionCaptioner":
        assert self.drc
        return self.drc.region_captioner(self.settings.device, self.settings.dtype)

    @cached_property
    def _scm_engine(self) -> Engine:
        assert self.scm
        return self.scm.engine(self.settings.device, self.settings.dtype)

    def _scene_engine(self) -> Engine:
        if self.scm and self.settings.models.verify:
            return PairedEngine(self._scm_engine, self.opened.engine)
        return self._scm_engine if self.scm else self.opened.engine

    def _asking_of(self, labeller: Labeller) -> Asking:
        verifier = self.opened.verifier.model if self.settings.models.verify else None
        return Asking(Captioner.for_models(self.recipe, labeller.base, verifier), rejected=self.rejected)

    @property
    def _writer_is_small(self) -> bool:
        return self.recipe.is_small(self._models.identity["model"])

    @cached_property
    def _segmenter_name(self) -> str:
        return self.settings.segmenter or perception.default_segmenter(self.settings.device)


class _Passage:
    """One image's way through the stages."""

    def __init__(self, grounder: Grounder, image: Picture, run: int, keep: Keep) -> None:
        self._grounder, self._image, self.views = grounder, image, Views(image)
        self._keep_row, self._run = keep, run
        self._scene_before = image.scene_subject
        self._stages = () if image.withheld else grounder.settings.stages

    def errand(self) -> Errand[Picture]:
        yield from self.stage_one()
        yield from self.stage_two()
        return (yield from self.stage_three())

    def undescribed(self) -> list[Item]:
        return [item for item in self._image.items if item.wants_description and "objects" in self._stages]

    def stage_two(self) -> Errand[None]:
        if wanting := self.undescribed():
            yield from self._grounder.describer.describe(self.views, wanting, self._keep_description)

    def stage_three(self) -> Errand[Picture]:
        image = self._image
        wanted = image.wants_scene or image.scene_subject != self._scene_before
        if image.items and "scene" in self._stages and wanted:
            yield from self._scene()
        return image

    def stage_one(self) -> Errand[None]:
        image, grounder = self._image, self._grounder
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
                self._keep_failure("masks", item.subject, cause)
            if image.wants_discovery:
                self._keep_failure("discoveries", image.subject, cause)
            return
        embed = cache(lambda: grounder.segmenter.embed(whole, (image.height, image.width)))
        if wanting:
            segments = embed().from_boxes(corners_of(np.array([item.bbox for item in wanting], np.float64)))
            for item, segment in zip(wanting, segments, strict=True):
                item.mask = segment.mask if masks.area(segment.mask) else None
                self._keep_mask(item, segment.score)
        if image.wants_discovery:
            yield from self._discover(None if grounder.settings.boxes_only else embed)

    def _discover(self, embed: Callable[[], Embedding] | None) -> Errand[None]:
        image, grounder = self._image, self._grounder
        try:
            found, labelled = yield from grounder.discoverer.discover(image, self.views, embed)
        except NoAnswer as error:
            self._keep_failure("discoveries", image.subject, str(error))
            return
        former = {item.subject: item for item in image.items}
        image.items = [item for item in image.items if not item.discovered]
        for item, _, mask_score in found:
            small = grounder.recipe.region.too_small(np.array([item.bbox]), np.array([image.frame[1]]))[0]
            item.wants_description = not small
            if same := former.get(item.subject):
                item.brief, item.description = same.brief, same.description
                item.wants_description = same.wants_description
            image.items.append(item)
            if item.mask:
                self._keep_mask(item, mask_score)
        # Last, so that a kill leaves no discovered object without its mask.
        objects = [box_row(each.item) | {"score": each.score} for each in (*found, *labelled)]
        self._keep("discoveries", image.subject, grounder.detector.origin, objects=objects)

    def _scene(self) -> Errand[None]:
        image, grounder = self._image, self._grounder
        scene = yield from grounder.narrator.write(image, self.views)
        caption, spans = scene.composition
        self._keep(
            "scenes",
            image.scene_subject,
            None if scene.method == "composed" else grounder.origin_of(grounder.scm),
            caption=caption,
            spans=[{"start": start, "end": end, "subjects": list(map(int, ids))} for start, end, ids in spans],
            method=scene.method,
            mentioned=len(ids_in([scene.composition])),
            **({"settled": False, "reason": Reason.ERROR, "detail": scene.error} if scene.error else {}),
        )

    def _keep_mask(self, item: Item, score: float | None) -> None:
        keep = partial(self._keep, "masks", item.subject, self._grounder.segmenter.origin)
        if item.mask:
            keep(counts=item.mask["counts"], score=score)
        else:
            keep(reason=NO_PIXELS)

    def _keep_description(self, item: Item, description: Description) -> None:
        # As in the folder, a failure does not displace what an earlier run made.
        if description.settled or not item.description:
            item.brief, item.description = description.brief, description.text
        origin = self._grounder.origin_of(self._grounder.drc)
        self._keep("descriptions", item.subject, origin, settled=description.settled, **asdict(description))

    def _keep_failure(self, kind: Kind, subject: int, cause: str) -> None:
        self._keep(kind, subject, None, settled=False, reason=Reason.ERROR, detail=cause)

    def _keep(self, kind: Kind, subject: int, origin: str | None, **columns: Any) -> None:
        row = {"subject": subject, "sha256": self._image.sha256, "run": self._run, "origin": origin, "settled": True}
        self._keep_row(kind, row | columns)
