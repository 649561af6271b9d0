"""`mircaps eval`: any of the four tasks, by name."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from inspect import signature
from typing import Any, Unpack

from mircaps_assess.evaluation.captions import evaluate_captions
from mircaps_assess.evaluation.detection import evaluate_detection
from mircaps_assess.evaluation.grounded import evaluate_grounded
from mircaps_assess.evaluation.predicting import ModelRun
from mircaps_assess.evaluation.referring import evaluate_referring
from mircaps_assess.evaluation.result import Evaluation, Scoring
from mircaps_core.arguments import File, FilterKeywords, Names, changed_keywords, refuse_keywords, with_keywords
from mircaps_core.chosen import Filters
from mircaps_core.errors import MircapsError, check_choice
from mircaps_core.folder.store import Root

# Each task's function, and the keywords that it takes for running a model.
_TASKS: dict[str, tuple[Callable[..., Evaluation], list[str]]] = {
    "captions": (evaluate_captions, [field.name for field in fields(ModelRun)]),
    "detection": (evaluate_detection, ["model", "save"]),
    "grounded": (evaluate_grounded, []),
    "referring": (evaluate_referring, []),
}


@with_keywords
def evaluate(
    task: str,
    predictions: File | None = None,
    *,
    references: File | None = None,
    baseline: File | None = None,
    resamples: int = 1000,
    seed: int = 0,
    keep_leaks: bool = False,
    device: str | None = None,
    level: str = "image",
    images: File | None = None,
    metrics: Names = None,
    text_model: str | None = None,
    clip_model: str | None = None,
    masks: bool = False,
    strict: bool = False,
    confidence: float | None = None,
    reference_masks: File | None = None,
    model: str | None = None,
    endpoint: str | Sequence[str] | None = None,
    prompt: str | None = None,
    max_new_tokens: int = 50,
    max_pixels: int | None = None,
    save: File | None = None,
    send_restricted: bool = False,
    root: Root = None,
    **chosen: Unpack[FilterKeywords],
) -> Evaluation:
    """Score predictions, or a model, with 95% intervals. By default the truth is the dataset's test split.

    Args:
        task: `captions`, `detection`, `grounded` or `referring`.
        predictions: A file of them, or a folder. For `captions` and `detection`, `model` may take its place.
        references: A file of ground truth, in place of the dataset's rows.
        baseline: Other predictions for the same rows. Each score then comes with its gain over them.
        resamples: Of the images, for the intervals; 0 for none.
        seed: Chooses the resamples.
        keep_leaks: Also score rows that have a near-duplicate in a training split.
        device: For the models that run here: `cuda`, `cuda:N`, `mps` or `cpu`.
        level: Whose captions: `image` or `region`.
        images: The folder of the images of region `references`, such as RefCOCOg's, for a model to describe.
        metrics: Of captions: `bleu`, `cider`, `meteor`, `chair`, `bertscore`, `clipscore`, or `all`.
        text_model: The BERT-like model that compares texts.
        clip_model: The model of CLIPScore.
        masks: In `detection`, compare masks in place of boxes.
        strict: In `detection`, count a prediction as false even where the source never labels its category.
        confidence: In `detection`, the cut for precision, recall and IoU; by default the one with the best F1.
        reference_masks: For `grounded`, GLaMM's mask ground truth; by default the one named like `references`.
        model: A Hub id, a folder such as `train` writes, or a server's name for a model.
        endpoint: An OpenAI-compatible server that runs the captioner, or several replicas.
        prompt: By default the one that the captioner was trained with.
        max_new_tokens: The longest caption; 50 in the paper.
        max_pixels: The most pixels of an image that the captioner is shown; by default as in its training.
        save: Where the model's predictions go; by default `predictions/` in the dataset folder.
        send_restricted: Send images without an open licence even to a server on another machine.
        root: The dataset folder; by default `MIRCAPS_ROOT`, or `./mircaps`.
    """
    given = changed_keywords(evaluate, locals(), "task", "predictions", "root")
    check_choice("The task", task, tuple(_TASKS))
    score, of_model = _TASKS[task]

    def taken(names: Sequence[str]) -> dict[str, Any]:
        return {name: given.pop(name) for name in names if name in given}

    scoring = Scoring(filters=Filters(root, **chosen), **taken([field.name for field in fields(Scoring)]))
    run = taken(of_model)
    refuse_keywords(given.keys() - signature(score).parameters, f"the {task} task")
    if run if predictions else not (model or endpoint):
        raise MircapsError("Give either a file of predictions, or --model with its options.")
    return score(predictions or ModelRun(**run), scoring, **given)
