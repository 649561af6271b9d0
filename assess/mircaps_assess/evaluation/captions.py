"""`mircaps eval captions`: the metrics of the paper's Table 7, and CHAIR."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from mircaps_assess.clip import ClipUnavailable, find_model, open_scorer
from mircaps_assess.evaluation.caption_truth import CaptionTruth, regions_in_file, truth_in_dataset, truth_in_file
from mircaps_assess.evaluation.files import Id, read_records
from mircaps_assess.evaluation.meteor import meteor, meteor_scores
from mircaps_assess.evaluation.ngrams import are_tokenized, bleu, ngram_scores, tokenize
from mircaps_assess.evaluation.predicting import ModelRun, check_one_of, predict_captions
from mircaps_assess.evaluation.result import USUAL, Evaluation, Measure, Scoring, evaluation, mean, summed
from mircaps_build.extras import require_extra
from mircaps_build.verification.chair import Chair
from mircaps_core.arguments import File, Names, one_or_many
from mircaps_core.columns import Indices
from mircaps_core.errors import MircapsError
from mircaps_core.progress import progress

if TYPE_CHECKING:
    from mircaps_assess.evaluation.bert import TextEncoder

METRICS = ("bleu", "cider", "meteor", "chair", "bertscore", "clipscore")
BERTSCORE_MODEL = "FacebookAI/roberta-large"
# Aligning two captions takes time in the product of their lengths.
MOST_CHARACTERS = 20_000

_SHAPE = '[{"image_id": 1, "caption": "..."}]'
_TABLE_6 = "On RefCOCOg, DenseWorld's Table 6 gives its DRC a CIDEr of 1.166 and a METEOR of 0.169."
_NEED_A_MODEL = ("bertscore", "clipscore")


class _PredictedCaption(msgspec.Struct, gc=False):
    caption: str
    image_id: Id = ""
    region_id: Id = ""


@dataclass
class _Scored:
    """The rows that every system has a caption for."""

    truth: CaptionTruth
    places: list[int]
    systems: list[list[str]]
    references: list[list[str]]
    images: Indices


class _NoTorch(MircapsError):
    """The base install can still score a served model by its words."""


def evaluate_captions(
    predictions: File | ModelRun,
    scoring: Scoring = USUAL,
    *,
    level: str = "image",
    metrics: Names = None,
    text_model: str | None = None,
    clip_model: str | None = None,
    images: File | None = None,
) -> Evaluation:
    """Score a file of captions, or a model's. Rows without a prediction are left out and counted, as COCO does.

    Args:
        level: `image` or `region`.
        metrics: Some of `METRICS`, or `all`. By default all for a model, and those that need no model for a file.
        text_model: For BERTScore; by default RoBERTa-large.
        clip_model: For CLIPScore; by default ViT-B/32.
        images: The folder of the images of region `references`, for a model or CLIPScore.
    """
    if level not in ("image", "region"):
        raise MircapsError(f"There is no caption level {level!r}. Give image or region.")
    if images is None:
        check_one_of(predictions, scoring)
    elif level != "region" or scoring.references is None:
        raise MircapsError("--images goes with --level region and --references. Add those, or leave it out.")
    left_out = Counter[str]()
    with TemporaryDirectory() as scratch:
        if scoring.references is None:
            truth = truth_in_dataset(scoring, level, left_out)
        elif level == "region":
            truth = regions_in_file(scoring.references, images, Path(scratch))
        else:
            truth = truth_in_file(scoring.references)
        result = _evaluated(predictions, scoring, level, truth, left_out, metrics, text_model, clip_model)
    if "refcocog" in Path(scoring.references or "").name.lower():
        result.notes.append(_TABLE_6)
    return result


def _evaluated(
    predictions: File | ModelRun,
    scoring: Scoring,
    level: str,
    truth: CaptionTruth,
    left_out: Counter[str],
    metrics: Names,
    text_model: str | None,
    clip_model: str | None,
) -> Evaluation:
    notes: list[str] = []
    wanted, required = _chosen_metrics(metrics, truth, isinstance(predictions, ModelRun), notes)
    baseline = [] if scoring.baseline is None else [_read(scoring.baseline, truth, Counter())]
    if isinstance(predictions, ModelRun):
        predictions = predict_captions(predictions, scoring, level, truth, notes)
    found = [_read(predictions, truth, left_out), *baseline]
    places = [at for at in range(len(truth.references)) if all(at in system for system in found)]
    if not places:
        raise MircapsError("The predictions and the baseline have no row in common. Make both for the same rows.")
    left_out["rows left out: no prediction"] += len(truth.references) - len(places)
    _, first, images = np.unique([truth.images[at] for at in places], return_index=True, return_inverse=True)
    references = [truth.references[at] for at in places]
    scored = _Scored(truth, places, [[system[at] for at in places] for system in found], references, images)

    measures = word_measures(scored.systems, references, images, wanted, notes)
    more = [_chair(scored)] if "chair" in wanted else []
    if "bertscore" in wanted:
        try:
            more.append(_bertscore(scored, text_model or BERTSCORE_MODEL, scoring.device, notes))
        except _NoTorch as error:
            if "bertscore" in required or text_model:
                raise
            notes.append(f"No BERTScore. {error}")
    if "clipscore" in wanted:
        try:
            more.append(_clipscore(scored, clip_model, scoring.device, left_out, notes))
        except ClipUnavailable as error:
            if "clipscore" in required or clip_model:
                raise
            notes.append(f"No CLIPScore. {error}")
    systems = [[*own, *others] for own, *others in zip(measures, *more, strict=True)]
    return evaluation("captions", systems, [truth.sources[places[at]] for at in first], scoring, left_out, notes)


def word_measures(
    systems: Sequence[Sequence[str]],
    references: Sequence[Sequence[str]],
    images: Indices,
    wanted: Sequence[str],
    notes: list[str],
) -> list[list[Measure]]:
    """For each system, those of BLEU, CIDEr-D and METEOR that are wanted."""
    every_reference = list(chain.from_iterable(references))
    if len(longest := max(chain(every_reference, *systems), key=len)) > MOST_CHARACTERS:
        raise MircapsError(f"The caption {longest[:40]!r}... is over {MOST_CHARACTERS:,} characters. Shorten it.")
    words_of = str.split if are_tokenized(every_reference) else tokenize
    truth = [list(map(words_of, own)) for own in references]
    found: list[list[Measure]] = []
    for system in systems:
        candidates, measures = list(map(tokenize, system)), []
        if "bleu" in wanted or "cider" in wanted:
            counts, cider = ngram_scores(candidates, truth)
            measures += [summed(counts, images, bleu)] if "bleu" in wanted else []
            measures += [mean("CIDEr-D", cider, images)] if "cider" in wanted else []
        if "meteor" in wanted:
            counts, original = meteor_scores(candidates, truth)
            measures += [summed(counts, images, meteor), mean("METEOR-2005", original, images)]
        found.append(measures)
    if "meteor" in wanted:
        notes.append("METEOR is Meteor 1.5's formula on exact and stem matches, without synonyms or paraphrases.")
    return found


def open_encoder(name: str, device: str | None, *, tuned_layer: bool) -> "TextEncoder":
    require_extra("assess", "Comparing texts with BERT", error=_NoTorch)
    from mircaps_assess.evaluation.bert import TextEncoder

    return TextEncoder(name, device, tuned_layer=tuned_layer)


def _chosen_metrics(
    metrics: Names, truth: CaptionTruth, of_model: bool, notes: list[str]
) -> tuple[list[str], set[str]]:
    """The metrics to compute, and those of them that were asked for by name."""
    asked = {name.lower() for name in one_or_many(metrics)}
    if unknown := asked - {*METRICS, "all"}:
        raise MircapsError(f"There is no caption metric {min(unknown)!r}. Choose from: {', '.join(METRICS)}, all.")
    lacking = {} if truth.files else {"clipscore": "images"}
    lacking |= {} if any(labelled for _, labelled in truth.objects) else {"chair": "whole images with box labels"}
    if impossible := asked.intersection(lacking):
        name = min(impossible)
        raise MircapsError(f"{name} needs {lacking[name]}. Score against such rows of the dataset, or leave it out.")
    possible = [name for name in METRICS if name not in lacking]
    if "all" in asked or (of_model and not asked):
        return possible, asked
    if not asked:
        skipped = " and ".join(name for name in possible if name in _NEED_A_MODEL)
        notes.append(f"--metric all adds what needs a model: {skipped}.")
    return [name for name in possible if name in asked or not (asked or name in _NEED_A_MODEL)], asked


def _read(file: File, truth: CaptionTruth, left_out: Counter[str]) -> dict[int, str]:
    records = read_records(file, _PredictedCaption, _SHAPE)
    ids = [each.image_id if each.region_id == "" else each.region_id for each in records]
    if "" in ids:
        raise MircapsError(f"A prediction in {file} has no image_id or region_id. The form is {_SHAPE}.")
    return truth.rows.one_each(ids, [each.caption for each in records], file, left_out)


def _chair(scored: _Scored) -> list[Measure]:
    """A mention counts only if the image's source labels that category: of any other, nothing is known."""
    chair, known = Chair(), dict[tuple[str, ...], set[str]]()
    counts = np.zeros((len(scored.systems), len(scored.places), 4))
    for item, at in enumerate(scored.places):
        boxed, labelled = scored.truth.objects[at]
        if (key := tuple(labelled)) not in known:
            known[key] = chair.present(labelled)
        present = chair.present(set(boxed), scored.references[item])
        for row, system in zip(counts, scored.systems, strict=True):
            wrong = [name not in present for name in chair.mentions(system[item]) if name in known[key]]
            row[item] = sum(wrong), len(wrong), any(wrong), bool(known[key])
    return [
        summed(own, scored.images, lambda wrong, named, bad, judged: {"CHAIRi": wrong / named, "CHAIRs": bad / judged})
        for own in counts
    ]


def _bertscore(scored: _Scored, model: str, device: str | None, notes: list[str]) -> list[Measure]:
    encoder = open_encoder(model, device, tuned_layer=True)
    from mircaps_assess.evaluation.bert import bert_scores

    notes.append(f"BERTScore is F1 from layer {encoder.layer} of {model}, not rescaled.")
    return [mean("BERTScore", own, scored.images) for own in bert_scores(encoder, scored.systems, scored.references)]


def _clipscore(
    scored: _Scored, name: str | None, device: str | None, left_out: Counter[str], notes: list[str]
) -> list[Measure]:
    model, rows = find_model(name), []
    images = (scored.truth.files[at] for at in scored.places)
    with progress("CLIPScore", len(scored.places)) as advance:
        for own in open_scorer(model, device).scores(zip(images, zip(*scored.systems, strict=True), strict=True)):
            rows.append(own)
            advance(1)
    cosines = np.array(rows, np.float64).T / 100
    left_out["rows left out of CLIPScore: the image could not be read"] += int(np.isnan(cosines[0]).sum())
    notes.append(f"CLIPScore is the mean cosine by {model.name}, on Table 7's scale.")
    return [mean("CLIPScore", own, scored.images) for own in cosines]
