"""`mircaps train`: any of the four kinds of model, by name."""

import shlex
from collections.abc import Callable
from dataclasses import fields, replace
from inspect import signature
from typing import Unpack

from mircaps_build.labellers import train_drc, train_scm
from mircaps_build.training import Trained, Training, train_captioner, train_detector
from mircaps_core.arguments import File, FilterKeywords, changed_keywords, refuse_keywords, with_keywords
from mircaps_core.chosen import Filters
from mircaps_core.errors import check_choice
from mircaps_core.folder.store import Root

_KINDS: dict[str, Callable[..., Trained]] = {
    "captioner": train_captioner,
    "detector": train_detector,
    "drc": train_drc,
    "scm": train_scm,
}
_SCORED_AS = {
    ("captioner", "image"): "captions",
    ("captioner", "region"): "captions --level region",
    ("detector", "image"): "detection",
}


@with_keywords
def train(
    kind: str,
    out: File,
    *,
    model: str | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    accumulate: int = 1,
    learning_rate: float | None = None,
    warmup: float | None = None,
    lora_rank: int | None = None,
    seed: int = 0,
    dtype: str | None = None,
    device: str | None = None,
    save_every: int = 500,
    max_minutes: float | None = None,
    gradient_checkpointing: bool = False,
    workers: int | None = None,
    level: str = "image",
    prompt: str | None = None,
    max_pixels: int | None = None,
    train_vision: bool = False,
    image_size: int = 640,
    model_boxes: bool = False,
    patience: int = 10,
    composed: bool = False,
    root: Root = None,
    **chosen: Unpack[FilterKeywords],
) -> Trained:
    """Fine-tune a model, by default on the training split. The same call resumes.

    What is left at None is the kind's own default.

    Args:
        kind: `captioner`, `detector`, `drc` (DenseWorld's region captioner) or `scm` (its scene writer).
        out: An empty folder, or that of the same run, which then resumes.
        model: The Hub id or the folder to start from.
        steps: Optimizer steps; in place of `epochs`.
        epochs: Passes over the examples.
        batch_size: Examples on each device at once.
        accumulate: Batches in one step.
        learning_rate: The peak of the cosine schedule.
        warmup: The share of the steps over which the rate rises, before its cosine decay.
        lora_rank: Train adapters of this rank, which are merged in at the end; 0 trains the weights themselves.
        seed: For the order of the examples, and for new weights.
        dtype: Of the arithmetic: `bfloat16`, `float16` or `float32`. By default 16 bits where the device has them.
        device: `cuda`, `mps` or `cpu`.
        save_every: Steps between checkpoints.
        max_minutes: Stop at a checkpoint after this long. The same call goes on from there.
        gradient_checkpointing: Less memory, for about a third more time.
        workers: Processes that load images; by default some with a GPU, and none without.
        level: A captioner's captions: `image`, `region` (on the crops) or `dense` (the grounded captions' text).
        prompt: A captioner's prompt for every example, in place of one that names the caption's aspect.
        max_pixels: The most pixels of an image that a vision-language model is shown.
        train_vision: Also train such a model's vision encoder.
        image_size: A detector sees images stretched to a square of this side.
        model_boxes: A detector also learns from the boxes that `ground` discovered.
        patience: A detector stops after this many epochs without a better validation mAP; 0 never does.
        composed: An `scm` also learns from scenes that rules put together.
        root: The dataset folder; by default `MIRCAPS_ROOT`, or `./mircaps`.
    """
    given = changed_keywords(train, locals(), "kind", "root")
    check_choice("The kind of model", kind, tuple(_KINDS))
    training = Training(**{field.name: given.pop(field.name) for field in fields(Training) if field.name in given})
    refuse_keywords(given.keys() - signature(_KINDS[kind]).parameters, f"a {kind}")
    trained = _KINDS[kind](training, Filters(root, **chosen), **given)
    if scored_as := _SCORED_AS.get((kind, level)):
        arguments = ["--model", trained.directory, *(["--root", root] if root else [])]
        return replace(trained, scored_by=f"mircaps eval {scored_as} {shlex.join(map(str, arguments))}")
    return trained
