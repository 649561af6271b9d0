"""`train captioner`, `detector`, `drc` and `scm`."""

import os
import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mircaps_cli.filter_options import filter_options
from mircaps_cli.options import in_panel, with_options

if TYPE_CHECKING:
    from mircaps_build.training import Trained, Training
    from mircaps_core.chosen import Filters

app = typer.Typer()
kinds = typer.Typer(help="Fine-tune a model on the training split. The same command resumes.", no_args_is_help=True)
app.add_typer(kinds, name="train")


_option = in_panel("Training", show_default=True)

MaxPixels = Annotated[int | None, typer.Option(metavar="N", help="The most pixels shown of an image.")]
TrainVision = Annotated[bool, typer.Option("--train-vision", help="Train the vision encoder too.")]


def _training(
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the checkpoints and the model.")],
    steps: Annotated[int | None, _option(metavar="N", help="Optimizer steps, in place of epochs.")] = None,
    epochs: Annotated[float | None, _option(metavar="N", help="Passes over the examples.")] = None,
    batch_size: Annotated[int | None, _option(metavar="N", help="Examples on each device at once.")] = None,
    accumulate: Annotated[int, _option(metavar="N", help="Batches in one step.")] = 1,
    learning_rate: Annotated[float | None, _option(metavar="X", help="The peak of the cosine schedule.")] = None,
    warmup: Annotated[
        float | None, _option(metavar="X", help="The share of the steps over which the rate rises.")
    ] = None,
    lora_rank: Annotated[
        int | None, _option(metavar="N", help="The adapters' rank; 0 trains the weights themselves. Default: 16.")
    ] = None,
    seed: Annotated[int, _option(metavar="N", help="For the order of the examples, and for new weights.")] = 0,
    dtype: Annotated[
        str | None, _option(metavar="TYPE", help="bfloat16, float16 or float32. Default: the fastest.")
    ] = None,
    device: Annotated[str | None, _option(metavar="NAME", help="cuda, mps or cpu. Default: the best.")] = None,
    save_every: Annotated[int, _option(metavar="N", help="Steps between checkpoints.")] = 500,
    max_minutes: Annotated[float | None, _option(metavar="N", help="Stop at a checkpoint after this long.")] = None,
    gradient_checkpointing: Annotated[
        bool, _option("--gradient-checkpointing", help="Less memory, for more time.")
    ] = False,
    workers: Annotated[int | None, _option(metavar="N", help="Processes that load images.")] = None,
) -> "Training":
    options = dict(locals())
    from mircaps_build.training import Training

    return Training(**options)


@kinds.command()
@with_options(training=_training, filters=filter_options)
def captioner(
    *,
    training: "Training",
    model: Annotated[
        str, typer.Option(metavar="ID", help="smolvlm, blip, blip2, qwen2.5-vl, a Hub id or a folder.")
    ] = "smolvlm",
    level: Annotated[str, typer.Option(metavar="NAME", help="image, region or dense.")] = "image",
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="One prompt for every caption.")] = None,
    max_pixels: MaxPixels = None,
    train_vision: TrainVision = False,
    filters: "Filters",
) -> None:
    """A vision-language model, on captions. By default one epoch of LoRA, in batches of 8."""
    from mircaps_build.training import train_captioner

    result = train_captioner(
        replace(training, model=model),
        filters,
        level=level,
        prompt=prompt,
        max_pixels=max_pixels,
        train_vision=train_vision,
    )
    _print(result, {"image": "captions", "region": "captions --level region"}.get(level), filters)


@kinds.command()
@with_options(training=_training, filters=filter_options, without=("lora_rank", "gradient_checkpointing"))
def detector(
    *,
    training: "Training",
    model: Annotated[
        str | None, typer.Option(metavar="ID", help="A Hub id or a folder. Default: PekingU/rtdetr_r50vd.")
    ] = None,
    image_size: Annotated[int, typer.Option(metavar="N", help="The side of the square that the model sees.")] = 640,
    model_boxes: Annotated[bool, typer.Option("--model-boxes", help="Include model-labelled boxes.")] = False,
    filters: "Filters",
) -> None:
    """RT-DETR, on boxes. By default as in the paper: 43 epochs of AdamW at 1e-4, in batches of 2."""
    from mircaps_build.training import train_detector

    result = train_detector(replace(training, model=model), filters, image_size=image_size, model_boxes=model_boxes)
    _print(result, "detection", filters)


@kinds.command()
@with_options(training=_training, filters=filter_options)
def drc(
    *,
    training: "Training",
    model: Annotated[
        str | None, typer.Option(metavar="ID", help="qwen2.5-vl (default), smolvlm, a Hub id or a folder.")
    ] = None,
    max_pixels: MaxPixels = None,
    train_vision: TrainVision = False,
    filters: "Filters",
) -> None:
    """DenseWorld's region captioner, on the object descriptions, for `ground --drc`."""
    from mircaps_build.labellers import train_drc

    result = train_drc(replace(training, model=model), filters, max_pixels=max_pixels, train_vision=train_vision)
    _print(result, None, filters)


@kinds.command()
@with_options(training=_training, filters=filter_options)
def scm(
    *,
    training: "Training",
    model: Annotated[
        str | None, typer.Option(metavar="ID", help="A Hub id or a folder. Default: InternVL3-8B.")
    ] = None,
    composed: Annotated[bool, typer.Option("--composed", help="Also learn from scenes made by rules.")] = False,
    max_pixels: MaxPixels = None,
    train_vision: TrainVision = False,
    filters: "Filters",
) -> None:
    """DenseWorld's scene writer, on the grounded captions, for `ground --scm`."""
    from mircaps_build.labellers import train_scm

    result = train_scm(
        replace(training, model=model), filters, composed=composed, max_pixels=max_pixels, train_vision=train_vision
    )
    _print(result, None, filters)


def _print(result: "Trained", scored_as: str | None, filters: "Filters") -> None:
    if os.environ.get("RANK", "0") != "0":
        return
    losses = list(result.losses.values())
    trend = f"; the loss went from {losses[0]:.3f} to {losses[-1]:.3f}" if losses else ""
    print(f"{result.steps:,} of {result.total_steps:,} steps on {result.examples:,} examples{trend}.")
    for note in result.notes:
        print(note)
    if result.steps < result.total_steps:
        print("Stopped at a checkpoint. The same command goes on from there.")
        return
    print(f"The model is in {result.directory}")
    if scored_as:
        arguments = ["--model", result.directory, *(["--root", filters.root] if filters.root else [])]
        print(f"To score it: mircaps eval {scored_as} {shlex.join(map(str, arguments))}")
