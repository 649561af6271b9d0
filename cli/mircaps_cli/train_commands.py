"""`train` and `eval`, each with its four subcommands."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

import mircaps
from mircaps_cli.options import (
    DeviceOption,
    EndpointOption,
    JsonOption,
    KeepLeaksOption,
    MaxPixelsOption,
    ModelBoxesOption,
    SendRestrictedOption,
    filter_options,
    in_panel,
    keywords,
    with_options,
)

app = typer.Typer()
kinds = typer.Typer(help="Fine-tune a model on the training split. The same command resumes.", no_args_is_help=True)
app.add_typer(kinds, name="train")


_option = in_panel("Training", show_default=True)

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
    max_pixels: MaxPixelsOption = None,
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
    patience: Annotated[
        int, typer.Option(metavar="N", help="Stop after N epochs without a better validation mAP; 0 never does.")
    ] = 10,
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
    max_pixels: MaxPixelsOption = None,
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
    max_pixels: MaxPixelsOption = None,
    train_vision: TrainVision = False,
    **shared: Any,
) -> None:
    """DenseWorld's scene writer, on the grounded captions, for `ground --scm`."""
    _train("scm", locals())


def _train(kind: str, options: dict[str, Any]) -> None:
    trained = mircaps.train(kind, **keywords(options))
    if os.environ.get("RANK", "0") == "0":
        print(trained)


tasks = typer.Typer(help="Score a model or its predictions, with 95% intervals.", no_args_is_help=True)
app.add_typer(tasks, name="eval")


_of_models = in_panel("Models", show_default=True)


Predictions = Annotated[Path, typer.Argument(metavar="PRED", help="A file of predictions, or a folder of them.")]
PredictionsOrModel = Annotated[Path | None, typer.Argument(metavar="[PRED]", help="Predictions; or give --model.")]
Model = Annotated[str | None, _of_models(metavar="ID", help="Score this model: a Hub id, a folder or a served name.")]
Save = Annotated[Path | None, _of_models(metavar="FILE", help="Where the model's predictions go.")]
TextModel = Annotated[str | None, _of_models(metavar="ID", help="The BERT-like model that compares texts.")]


def _scoring(
    references: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The truth. Default: the dataset's rows.")
    ] = None,
    baseline: Annotated[
        Path | None, typer.Option(metavar="PRED", help="Also give the gain over these predictions.")
    ] = None,
    resamples: Annotated[int, typer.Option(metavar="N", help="For the intervals; 0 for none.")] = 1000,
    seed: Annotated[int, typer.Option(metavar="N", help="Chooses the resamples.")] = 0,
    device: DeviceOption = None,
    keep_leaks: KeepLeaksOption = False,
    as_json: JsonOption = False,
) -> None:
    """What the four tasks share."""


@tasks.command()
@with_options(_scoring, filter_options)
def captions(
    predictions: PredictionsOrModel = None,
    level: Annotated[str, typer.Option(metavar="image|region", help="Whose captions.")] = "image",
    images: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The images of region --references, such as RefCOCOg's.")
    ] = None,
    metrics: Annotated[
        list[str] | None,
        typer.Option(
            "--metric", metavar="NAME", help="bleu, cider, meteor, chair, bertscore, clipscore or all. May be repeated."
        ),
    ] = None,
    model: Model = None,
    endpoint: EndpointOption = None,
    prompt: Annotated[str | None, _of_models(metavar="TEXT", help="Default: the one used in training.")] = None,
    max_new_tokens: Annotated[int, _of_models(metavar="N", help="The longest caption.")] = 50,
    max_pixels: MaxPixelsOption = None,
    save: Save = None,
    send_restricted: SendRestrictedOption = False,
    text_model: TextModel = None,
    clip_model: Annotated[str | None, _of_models(metavar="ID", help="The model of CLIPScore.")] = None,
    **shared: Any,
) -> None:
    """BLEU, CIDEr-D, METEOR, CHAIR, BERTScore and CLIPScore."""
    _evaluate("captions", locals())


@tasks.command()
@with_options(_scoring, filter_options)
def detection(
    predictions: PredictionsOrModel = None,
    masks: Annotated[bool, typer.Option("--masks", help="Compare masks in place of boxes.")] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Count predictions of categories that their source never labels.")
    ] = False,
    confidence: Annotated[
        float | None, typer.Option(metavar="X", help="The cut for precision, recall and IoU. Default: the best F1's.")
    ] = None,
    model: Model = None,
    save: Save = None,
    **shared: Any,
) -> None:
    """mAP@50, mAP@75, mAP@50:95, precision, recall and IoU."""
    _evaluate("detection", locals())


@tasks.command()
@with_options(_scoring, filter_options)
def grounded(
    predictions: Predictions,
    reference_masks: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: the mask_gt file beside the references.")
    ] = None,
    text_model: TextModel = None,
    **shared: Any,
) -> None:
    """METEOR, CIDEr-D, AP50, mIoU and Recall of grounded captions, as GLaMM computes them."""
    _evaluate("grounded", locals())


@tasks.command()
@with_options(_scoring, filter_options, without=("device",))
def referring(predictions: Predictions, **shared: Any) -> None:
    """cIoU and gIoU of referring segmentation."""
    _evaluate("referring", locals())


def _evaluate(task: str, options: dict[str, Any]) -> None:
    result = mircaps.evaluate(task, **keywords(options, "as_json"))
    if options["shared"]["as_json"]:
        import msgspec

        print(msgspec.json.format(msgspec.json.encode(result)).decode())
    else:
        print(result)
