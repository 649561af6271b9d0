"""`train captioner`, `detector`, `drc` and `scm`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

import mircaps
from mircaps_cli.options import ModelBoxesOption, filter_options, in_panel, keywords, with_options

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
) -> None:
    """What the four kinds share."""


@kinds.command()
@with_options(_training, filter_options)
def captioner(
    model: Annotated[
        str | None, typer.Option(metavar="ID", help="smolvlm (default), blip, blip2, qwen2.5-vl, a Hub id or a folder.")
    ] = None,
    level: Annotated[str, typer.Option(metavar="NAME", help="image, region or dense.")] = "image",
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="One prompt for every caption.")] = None,
    max_pixels: MaxPixels = None,
    train_vision: TrainVision = False,
    **shared: Any,
) -> None:
    """A vision-language model, on captions. By default one epoch of LoRA, in batches of 8."""
    _train("captioner", locals())


@kinds.command()
@with_options(_training, filter_options, without=("lora_rank", "gradient_checkpointing"))
def detector(
    model: Annotated[
        str | None, typer.Option(metavar="ID", help="A Hub id or a folder. Default: PekingU/rtdetr_r50vd.")
    ] = None,
    image_size: Annotated[int, typer.Option(metavar="N", help="The side of the square that the model sees.")] = 640,
    model_boxes: ModelBoxesOption = False,
    **shared: Any,
) -> None:
    """RT-DETR, on boxes. By default as in the paper: 43 epochs of AdamW at 1e-4, in batches of 2."""
    _train("detector", locals())


@kinds.command()
@with_options(_training, filter_options)
def drc(
    model: Annotated[
        str | None, typer.Option(metavar="ID", help="qwen2.5-vl (default), smolvlm, a Hub id or a folder.")
    ] = None,
    max_pixels: MaxPixels = None,
    train_vision: TrainVision = False,
    **shared: Any,
) -> None:
    """DenseWorld's region captioner, on the object descriptions, for `ground --drc`."""
    _train("drc", locals())


@kinds.command()
@with_options(_training, filter_options)
def scm(
    model: Annotated[
        str | None, typer.Option(metavar="ID", help="A Hub id or a folder. Default: InternVL3-8B.")
    ] = None,
    composed: Annotated[bool, typer.Option("--composed", help="Also learn from scenes made by rules.")] = False,
    max_pixels: MaxPixels = None,
    train_vision: TrainVision = False,
    **shared: Any,
) -> None:
    """DenseWorld's scene writer, on the grounded captions, for `ground --scm`."""
    _train("scm", locals())


def _train(kind: str, options: dict[str, Any]) -> None:
    trained = mircaps.train(kind, **keywords(options))
    if os.environ.get("RANK", "0") == "0":
        print(trained)
