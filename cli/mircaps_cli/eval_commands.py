"""`eval captions`, `eval detection`, `eval grounded` and `eval referring`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mircaps_cli.filter_options import KeepLeaksOption, filter_options, of_rows
from mircaps_cli.model_options import DeviceOption, EndpointOption, MaxPixelsOption, SendRestrictedOption
from mircaps_cli.options import in_panel, with_options
from mircaps_cli.printing import print_counts
from mircaps_core.errors import MircapsError

if TYPE_CHECKING:
    from mircaps_assess.evaluation import Evaluation, ModelRun, Scoring
    from mircaps_assess.evaluation.result import Scores
    from mircaps_core.chosen import Filters

app = typer.Typer()
tasks = typer.Typer(help="Score a model or its predictions, with 95% intervals.", no_args_is_help=True)
app.add_typer(tasks, name="eval")


_of_models = in_panel("Models", show_default=True)


Predictions = Annotated[Path, typer.Argument(metavar="PRED", help="A file of predictions, or a folder of them.")]
PredictionsOrModel = Annotated[Path | None, typer.Argument(metavar="[PRED]", help="Predictions; or give --model.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else.")]
Model = Annotated[str | None, _of_models(metavar="ID", help="Score this model: a Hub id, a folder or a served name.")]
Save = Annotated[Path | None, _of_models(metavar="FILE", help="Where the model's predictions go.")]
TextModel = Annotated[str | None, _of_models(metavar="ID", help="The BERT-like model that compares texts.")]


@with_options(filters=filter_options)
def _scoring(
    *,
    references: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The truth. Default: the dataset's rows.")
    ] = None,
    baseline: Annotated[
        Path | None, typer.Option(metavar="PRED", help="Also give the gain over these predictions.")
    ] = None,
    resamples: Annotated[int, typer.Option(metavar="N", help="For the intervals; 0 for none.")] = 1000,
    seed: Annotated[int, typer.Option(metavar="N", help="Chooses the resamples.")] = 0,
    device: DeviceOption = None,
    split: Annotated[list[str] | None, of_rows(metavar="NAME", help="Default: test. May be repeated.")] = None,
    filters: "Filters",
    keep_leaks: KeepLeaksOption = False,
) -> "Scoring":
    options = dict(locals())
    from mircaps_assess.evaluation import Scoring

    return Scoring(splits=tuple(options.pop("split") or ()), **options)


@tasks.command()
@with_options(scoring=_scoring)
def captions(
    predictions: PredictionsOrModel = None,
    *,
    scoring: "Scoring",
    level: Annotated[str, typer.Option(metavar="image|region", help="Whose captions.")] = "image",
    metric: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="bleu, cider, meteor, chair, bertscore, clipscore or all. May be repeated."),
    ] = None,
    as_json: AsJson = False,
    model: Model = None,
    endpoint: EndpointOption = None,
    prompt: Annotated[str | None, _of_models(metavar="TEXT", help="Default: the one used in training.")] = None,
    max_new_tokens: Annotated[int, _of_models(metavar="N", help="The longest caption.")] = 50,
    max_pixels: MaxPixelsOption = None,
    save: Save = None,
    send_restricted: SendRestrictedOption = False,
    text_model: TextModel = None,
    clip_model: Annotated[str | None, _of_models(metavar="ID", help="The model of CLIPScore.")] = None,
) -> None:
    """BLEU, CIDEr-D, METEOR, CHAIR, BERTScore and CLIPScore."""
    from mircaps_assess.evaluation import ModelRun, evaluate_captions

    run = ModelRun(model, endpoint, prompt, max_new_tokens, max_pixels, save, send_restricted)
    result = evaluate_captions(
        _either(predictions, run), scoring, level=level, metrics=metric, text_model=text_model, clip_model=clip_model
    )
    _print(result, as_json)


@tasks.command()
@with_options(scoring=_scoring)
def detection(
    predictions: PredictionsOrModel = None,
    *,
    scoring: "Scoring",
    masks: Annotated[bool, typer.Option("--masks", help="Compare masks in place of boxes.")] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Count predictions of categories that their source never labels.")
    ] = False,
    confidence: Annotated[
        float | None, typer.Option(metavar="X", help="The cut for precision, recall and IoU. Default: the best F1's.")
    ] = None,
    as_json: AsJson = False,
    model: Model = None,
    save: Save = None,
) -> None:
    """mAP@50, mAP@75, mAP@50:95, precision, recall and IoU."""
    from mircaps_assess.evaluation import ModelRun, evaluate_detection

    scored = _either(predictions, ModelRun(model, save=save))
    _print(evaluate_detection(scored, scoring, masks=masks, strict=strict, confidence=confidence), as_json)


@tasks.command()
@with_options(scoring=_scoring)
def grounded(
    predictions: Predictions,
    *,
    scoring: "Scoring",
    reference_masks: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: the mask_gt file beside the references.")
    ] = None,
    as_json: AsJson = False,
    text_model: TextModel = None,
) -> None:
    """METEOR, CIDEr-D, AP50, mIoU and Recall of grounded captions, as GLaMM computes them."""
    from mircaps_assess.evaluation import evaluate_grounded

    _print(evaluate_grounded(predictions, scoring, reference_masks=reference_masks, text_model=text_model), as_json)


@tasks.command()
@with_options(scoring=_scoring, without=("device",))
def referring(
    predictions: Predictions,
    *,
    scoring: "Scoring",
    as_json: AsJson = False,
) -> None:
    """cIoU and gIoU of referring segmentation."""
    from mircaps_assess.evaluation import evaluate_referring

    _print(evaluate_referring(predictions, scoring), as_json)


def _either(predictions: Path | None, run: "ModelRun") -> "Path | ModelRun":
    if predictions is None and (run.model or run.endpoint):
        return run
    if predictions is None or run != type(run)():
        raise MircapsError("Give either a file of predictions, or --model with its options.")
    return predictions


def _print(result: "Evaluation", as_json: bool) -> None:
    if as_json:
        import msgspec

        print(msgspec.json.format(msgspec.json.encode(result)).decode())
        return
    only = next(iter(result.by_source)) if len(result.by_source) == 1 else None
    for title, scores in {only or "Overall": result.overall, **result.by_source}.items():
        _print_scores(title, scores)
    print_counts(result.left_out)
    for note in result.notes:
        print(note)


def _print_scores(title: str, scores: "Scores") -> None:
    print(f"{title}: {scores.pictures:,} images" + (", with 95% intervals" if scores.intervals else ""))
    for name, value in scores.scores.items():
        line = f"  {name:<12}{value:>8.4f}"
        if name in scores.intervals:
            line += "  [{:.4f}, {:.4f}]".format(*scores.intervals[name])
        if name in scores.gains:
            line += f"   gain {scores.gains[name]:+.4f}"
        if name in scores.gain_intervals:
            line += "  [{:+.4f}, {:+.4f}]".format(*scores.gain_intervals[name])
        print(line)
