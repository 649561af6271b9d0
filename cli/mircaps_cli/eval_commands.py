"""`eval captions`, `eval detection`, `eval grounded` and `eval referring`."""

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
    SendRestrictedOption,
    filter_options,
    in_panel,
    keywords,
    with_options,
)

app = typer.Typer()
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
def referring(
    predictions: Predictions,
    **shared: Any,
) -> None:
    """cIoU and gIoU of referring segmentation."""
    _evaluate("referring", locals())


def _evaluate(task: str, options: dict[str, Any]) -> None:
    result = mircaps.evaluate(task, **keywords(options, "as_json"))
    if options["shared"]["as_json"]:
        import msgspec

        print(msgspec.json.format(msgspec.json.encode(result)).decode())
    else:
        print(result)
