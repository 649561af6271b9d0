"""What a run was asked to do, as plain values, and the models that any process opens from them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from mircaps_build import perception
from mircaps_build.captioning.dialogue import Captioner
from mircaps_build.captioning.recipe import Recipe, load_recipe
from mircaps_build.engines import Engine
from mircaps_build.executors import Executor
from mircaps_build.grounding.asking import Asking
from mircaps_build.grounding.discovery import Discoverer
from mircaps_build.grounding.labellers import Labeller, RegionDescriber, SceneMerger
from mircaps_build.grounding.objects import Describer, ObjectDescriber
from mircaps_build.grounding.plain import PlainDescriber, PlainWriter
from mircaps_build.grounding.scenes.writer import Composer, Narrator, SceneWriter
from mircaps_build.perception import DEFAULT_DETECTOR, Detector, Segmenter
from mircaps_build.runs.models import ModelOptions, Models, OpenModels, PairedEngine, chosen_settings, origin_of
from mircaps_core.arguments import Names, one_or_many
from mircaps_core.categories import CATEGORIES, category_of
from mircaps_core.errors import MircapsError, check_number
from mircaps_core.folder.grounding import Kind

if TYPE_CHECKING:
    from mircaps_build.training.drc import RegionCaptioner

GroundStage = Literal["masks", "objects", "scene"]
STAGES: tuple[GroundStage, ...] = get_args(GroundStage)

_MOST_CATEGORIES = 500


@dataclass(frozen=True, kw_only=True)
class Settings:
    """See `ground`. `device` and `dtype` are those of the segmenter, the detector, DRC and SCM."""

    stages: tuple[GroundStage, ...] = STAGES
    discover: bool | None = None
    categories: tuple[str, ...] = ()
    boxes_only: bool = False
    segmenter: str | None = None
    detector: str = DEFAULT_DETECTOR
    threshold: float | None = None
    drc: str | None = None
    scm: str | None = None
    device: str | None = None
    dtype: str | None = None
    models: ModelOptions = field(default_factory=ModelOptions)

    def __post_init__(self) -> None:
        check_number("--threshold", self.threshold, least=0, below=1)
        if self.discover is False and self.categories:
            raise MircapsError("--look-for limits discovery, which --no-discover turns off. Leave out one of them.")
        if (self.discover or self.categories) and "masks" not in self.stages:
            given = "--discover" if self.discover else "--look-for"
            raise MircapsError(f"Discovery is part of the masks stage. Add --stage masks, or leave out {given}.")
        if self.boxes_only and self.segmenter:
            raise MircapsError("--boxes-only makes no masks, so it needs no --segmenter. Leave out one of them.")
        for option, stage in (("drc", "objects"), ("scm", "scene")):
            if getattr(self, option) and stage not in self.stages:
                raise MircapsError(f"--{option} does the {stage} stage. Add --stage {stage}, or leave out --{option}.")

    @property
    def discovery_asks_the_model(self) -> bool:
        return not self.categories

    def named(self, executor: Executor) -> Self:
        """With the default models of the chosen stages filled in, as they are where the workers run."""
        segmenter, models = self.segmenter, self.models
        if "masks" in self.stages and not (self.boxes_only or segmenter):
            segmenter = executor.ask(partial(perception.default_segmenter, self.device), gpu=True)
        return replace(
            self, segmenter=segmenter, models=models if self.stages == ("masks",) else models.named(executor)
        )


def stages_of(asked: Names) -> tuple[GroundStage, ...]:
    names = set(one_or_many(asked))
    if unknown := sorted(names - set(STAGES)):
        raise MircapsError(f"--stage cannot be {unknown[0]!r}. Choose from: {', '.join(STAGES)}.")
    return tuple(stage for stage in STAGES if stage in names or not names)


def categories_of(asked: Names) -> tuple[str, ...]:
    """Names, or lists of them with commas between. `paper` stands for the paper's 15."""
    names = {category_of(name) for each in one_or_many(asked) for name in each.split(",")}
    if names == {"anything"}:
        return ()
    if names == {""} or len(names) > _MOST_CATEGORIES:
        raise MircapsError(f"--look-for takes 1 to {_MOST_CATEGORIES} names, as in helmet,vest; or `paper` for the 15.")
    return tuple(sorted((names | set(CATEGORIES) if "paper" in names else names) - {"paper", ""}))


class GroundingModels:
    """Each model is loaded when it is first needed."""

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
        return {kind: chosen_settings(own) for kind, own in identity.items()}

    def origin_of(self, labeller: Labeller | None) -> str:
        """Of what this labeller writes, or without one the chat model."""
        return f"model:{labeller.name}" if labeller else origin_of(self.opened.writer)

    def load(self, *, segmenter: bool, detector: bool, describer: bool, narrator: bool) -> None:
        """Before the engine opens, since that takes for its batches whatever memory is still free."""
        if detector:
            self._announce(f"Detection by {self.detector.origin.removeprefix('model:')}.")
        if segmenter:
            self._announce(f"Masks by {self.segmenter.origin.removeprefix('model:')}.")
        if describer and self.drc:
            self._announce(f"Descriptions by {self.drc.name}, on {self._drc_model.device}.")
        if narrator and self.scm:
            self._announce(f"Scenes by {self.scm.name}, on {self._scm_engine.info.device}.")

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
        return PlainDescriber(self.asking) if self._writer_is_small else ObjectDescriber(self.asking)

    @cached_property
    def narrator(self) -> Narrator:
        if self.scm:
            return SceneMerger(self._asking_of(self.scm))
        if self._writer_is_tiny:
            self._announce("This model is too small to write a scene, so scenes are composed from its descriptions.")
            return Composer()
        plain = PlainWriter(self.asking)
        return plain if self._writer_is_small else SceneWriter(self.asking, fallback=plain)

    @cached_property
    def _drc_model(self) -> "RegionCaptioner":
        assert self.drc
        return self.drc.region_captioner(self.settings.device, self.settings.dtype)

    @cached_property
    def _scm_engine(self) -> Engine:
        assert self.scm
        return self.scm.engine(self.settings.device, self.settings.dtype)

    def scene_engine(self) -> Engine:
        if self.scm and self.settings.models.verify:
            return PairedEngine(self._scm_engine, self.opened.engine)
        return self._scm_engine if self.scm else self.opened.engine

    def _asking_of(self, labeller: Labeller) -> Asking:
        verifier = self.opened.verifier.model if self.settings.models.verify else None
        return Asking(Captioner.for_models(self.recipe, labeller.base, verifier), rejected=self.rejected)

    @property
    def _writer_is_small(self) -> bool:
        model = self._models.identity["model"]
        return self.recipe.is_small(model) or "smolvlm" in model.lower()

    @property
    def _writer_is_tiny(self) -> bool:
        return self._writer_is_small and "256m" in self._models.identity["model"].lower()

    @cached_property
    def _segmenter_name(self) -> str:
        return self.settings.segmenter or perception.default_segmenter(self.settings.device)
