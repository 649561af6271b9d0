"""Running a model over the scored rows. Its predictions become a file, which is scored like any other."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from mircaps_assess.evaluation.caption_truth import CaptionTruth, RegionInImage, regions_in_dataset
from mircaps_assess.evaluation.result import Scoring
from mircaps_build.extras import require_extra
from mircaps_core.arguments import File
from mircaps_core.columns import texts
from mircaps_core.conversations import prompt_for
from mircaps_core.errors import MircapsError, check_number
from mircaps_core.folder.files import replace_file
from mircaps_core.folder.locks import locked_output
from mircaps_core.folder.restrictions import are_restricted
from mircaps_core.folder.store import digest, read_folder
from mircaps_core.images.files import ImageFile
from mircaps_core.progress import progress

Records = list[dict[str, Any]]

# As COCO's protocol wants: average precision is hurt by a cut, never by more unsure boxes.
_LEAST_CONFIDENCE = 0.001


@dataclass(frozen=True)
class ModelRun:
    """A model to score in place of a predictions file. `mircaps.evaluate` describes the fields."""

    model: str | None = None
    endpoint: str | Sequence[str] | None = None
    prompt: str | None = None
    max_new_tokens: int = 50
    max_pixels: int | None = None
    save: File | None = None
    send_restricted: bool = False

    def __post_init__(self) -> None:
        check_number("--max-new-tokens", self.max_new_tokens, least=1)
        check_number("--max-pixels", self.max_pixels, least=1)


def check_one_of(predictions: File | ModelRun, scoring: Scoring) -> None:
    if isinstance(predictions, ModelRun) and scoring.references is not None:
        raise MircapsError(
            "A model needs the images: `mircaps add` them and leave --references out, or for regions give --images."
        )


def predict_captions(run: ModelRun, scoring: Scoring, level: str, truth: CaptionTruth, notes: list[str]) -> Path:
    from mircaps_build.training.describing import describe
    from mircaps_build.training.output import trained_with

    _refuse_to_send_restricted(run, scoring, truth.images)
    ids, trained = truth.rows.ids, trained_with(run.model)
    if trained.get("kind") == "drc" and run.endpoint is None:
        if level != "region" or run.prompt:
            raise MircapsError(f"{run.model} is a DRC, which describes regions. Give --level region, and no --prompt.")
        regions = truth.regions or regions_in_dataset(scoring, ids)
        shown = [(os.fspath(each.file.path), *each[1:]) for each in regions]
        by_drc = partial(_by_drc, run, scoring, ids, regions)
        return _predicted("region-captions", run, scoring, ids, shown, by_drc, notes)
    prompt = run.prompt or trained.get("prompt") or prompt_for(level)
    max_pixels = run.max_pixels or trained.get("max_pixels")

    def predict(places: list[int]) -> Iterator[tuple[int, Records]]:
        options = (run.model, run.endpoint, scoring.device, max_pixels)
        for at, caption in describe([truth.files[at] for at in places], prompt, run.max_new_tokens, *options):
            yield places[at], [{f"{level}_id": ids[places[at]], "caption": caption}]

    # A crop is named after its window, so a moved box is described anew.
    names: object = [(os.fspath(each.file.path), each.bbox) for each in truth.regions] or [
        Path(file.path).name for file in truth.files
    ]
    return _predicted(f"{level}-captions", run, scoring, ids, names, predict, notes)


def _by_drc(
    run: ModelRun, scoring: Scoring, ids: Sequence[str], regions: Sequence[RegionInImage], places: list[int]
) -> Iterator[tuple[int, Records]]:
    """The dataset's regions share passes with their neighbours, as in `ground`. RefCOCOg's go one at a time."""
    from mircaps_build.captioning.recipe import load_recipe
    from mircaps_build.grounding.asking import Lexicon
    from mircaps_build.grounding.image import GroundingImage, Instance, Views
    from mircaps_build.grounding.labellers import Labeller, passes_over, regions_of
    from mircaps_build.training.examples import Regions, open_image

    def shown(group: Sequence[Instance]) -> Regions:
        file = regions[group[0].subject].file
        image = GroundingImage("", "", file, *open_image(ImageFile(file.path)).size)
        return regions_of(Views(image), group, lexicon)

    together: dict[object, list[Instance]] = {}
    for at in places:
        file, category, bbox, mask = regions[at]
        together.setdefault(at if scoring.references else file, []).append(Instance(at, category, bbox, mask=mask))
    waiting = [group for own in together.values() for group in passes_over(own)]
    drc, lexicon = Labeller.at(str(run.model), "drc"), Lexicon(load_recipe())
    model = replace(drc, max_pixels=run.max_pixels or drc.max_pixels).region_captioner(scoring.device, None)
    while waiting:
        some, waiting = waiting[: model.batch], waiting[model.batch :]
        replies = chain.from_iterable(model.describe(list(map(shown, some)), run.max_new_tokens))
        for at, reply in zip((each.subject for group in some for each in group), replies, strict=True):
            if reply.error:
                raise MircapsError(f"No caption for {ids[at]}: {reply.error}. Put that right, and run it again.")
            yield at, [{"region_id": ids[at], "caption": reply.text}]


def predict_boxes(
    run: ModelRun, scoring: Scoring, ids: list[str], files: list[ImageFile], categories: list[str], notes: list[str]
) -> Path:
    from mircaps_build.perception import open_detector
    from mircaps_build.training.examples import open_image
    from mircaps_build.training.output import trained_with

    require_extra("assess", "Running a detector")
    trained_with(run.model)  # refuses a run that has not finished

    def predict(places: list[int]) -> Iterator[tuple[int, Records]]:
        detector = open_detector(str(run.model), scoring.device, _LEAST_CONFIDENCE)
        for at in places:
            records = []
            for category, score, (left, top, right, bottom) in detector.detect(open_image(files[at]), categories):
                bbox = [round(value, 2) for value in (left, top, right - left, bottom - top)]
                records.append({"image_id": ids[at], "category": category, "bbox": bbox, "score": round(score, 6)})
            yield at, records

    return _predicted("boxes", run, scoring, ids, categories, predict, notes)


def _predicted(
    kind: str,
    run: ModelRun,
    scoring: Scoring,
    ids: Sequence[str],
    shown: object,
    predict: Callable[[list[int]], Iterator[tuple[int, Records]]],
    notes: list[str],
) -> Path:
    """`shown` is whatever decides the model's input, beyond the images' own pixels."""
    if scoring.references is None:
        folder = read_folder(scoring.filters.root)
        sources = sorted({each.partition("/")[0] for each in ids})
        content, home = [folder.source(source).tables.get("images") for source in sources], folder.root
    else:
        content, home = [], Path()
    weights = _weights_stamp(run.model)
    settings = (run.model, weights, run.endpoint, run.prompt, run.max_new_tokens, run.max_pixels)
    key = digest(kind, settings, ids, content, shown)[:8]
    name = re.sub(r"[^\w.-]", "_", Path(run.model or "served").name)
    file = Path(run.save or home / "predictions" / f"{kind}-{name}-{key}.json").expanduser()
    notes.append(f"Predictions: {file}")
    log = file.with_name(f".{file.name}.{key}.log")
    with locked_output(file, is_file=True):
        # Behind a Hub id or a server there may be other weights by now.
        if not (kept := file.exists() and (run.save or (weights and run.endpoint is None))):
            _predict_into(file, log, len(ids), predict)
        if log.exists():
            log.unlink()
    if kept and run.save:
        raise MircapsError(f"{file} exists. To score it, give it in place of the model; or choose another --save.")
    return file


def _predict_into(
    file: Path, log: Path, rows: int, predict: Callable[[list[int]], Iterator[tuple[int, Records]]]
) -> None:
    """Each row's answer is logged as it comes, so that an interrupted run resumes."""
    decode = partial(msgspec.json.decode, type=tuple[int, msgspec.Raw])
    with log.open("a+b") as lines:
        lines.seek(0)
        whole_lines = lines.read().rpartition(b"\n")[0]
        lines.truncate(len(whole_lines) + bool(whole_lines))
        done = {at: bytes(records) for at, records in map(decode, whole_lines.splitlines())}
        if waiting := [at for at in range(rows) if at not in done]:
            with progress("Predicting", len(waiting)) as advance:
                for at, records in predict(waiting):
                    done[at] = msgspec.json.encode(records)
                    lines.write(b"[%d,%b]\n" % (at, done[at]))
                    lines.flush()
                    advance(1)
    replace_file(file, [b"[", b",\n".join(done[at][1:-1] for at in sorted(done) if done[at] != b"[]"), b"]\n"])


def _weights_stamp(model: str | None) -> list[tuple[str, int]]:
    """Changes when a folder's model is trained again."""
    if not (model and os.path.isdir(model)):
        return []
    return sorted((each.name, each.stat().st_mtime_ns) for each in os.scandir(model))


def _refuse_to_send_restricted(run: ModelRun, scoring: Scoring, image_ids: Sequence[str]) -> None:
    from mircaps_build.engines import is_this_machine
    from mircaps_build.runs.restricted import HOW_TO_SEND

    if run.endpoint is None or run.send_restricted or is_this_machine(run.endpoint):
        return
    if scoring.references is not None:
        raise MircapsError(f"The images of --images have no stated licence, so nothing was sent. {HOW_TO_SEND}")
    if (restricted := are_restricted(read_folder(scoring.filters.root), texts(image_ids))).any():
        raise MircapsError(f"{image_ids[int(restricted.argmax())]} is restricted, so nothing was sent. {HOW_TO_SEND}")
