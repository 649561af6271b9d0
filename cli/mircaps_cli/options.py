"""Options that several commands share, and the means to declare them once."""

import sys
from collections.abc import Callable
from functools import partial
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from mircaps_core.arguments import OPTIONS
from mircaps_core.errors import MircapsError

Command = Callable[..., Any]

RootOption = Annotated[
    Path | None, typer.Option("--root", metavar="DIR", help="The dataset folder. Default: $MIRCAPS_ROOT, or ./mircaps.")
]
ColumnsOption = Annotated[
    list[str] | None,
    typer.Option(metavar="MEANING=NAME", help="Name a table's columns, as in image=img,caption=text."),
]
IndexFromOption = Annotated[
    int | None, typer.Option(metavar="0|1", help="Where box indexes start, if the data does not show it.")
]
IndexPerCategoryOption = Annotated[
    bool, typer.Option("--index-per-category", help="Box indexes count within each category.")
]
BboxFormatOption = Annotated[
    Literal["xywh", "xyxy", "cxcywh"] | None, typer.Option(help="Of a table's boxes, if the data does not show it.")
]


def in_panel(title: str, *, show_default: bool = False) -> Callable[..., Any]:
    """`typer.Option`, for the options that `--help` lists under this title."""
    return partial(typer.Option, rich_help_panel=title, show_default=show_default)


def with_options(*groups: Command, without: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Replace a command's `**shared` by the parameters of the `groups`, except those named in `without`.

    Typer has no groups of options, so each group is declared as a function that does nothing.
    """

    def decorate(command: Command) -> Command:
        *own, _ = signature(command).parameters.values()
        shared = [each for group in groups for each in signature(group).parameters.values() if each.name not in without]
        parameters = [each.replace(kind=Parameter.KEYWORD_ONLY) for each in (*own, *shared)]
        command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate


def keywords(options: dict[str, Any], *but: str) -> dict[str, Any]:
    """A command's `locals()` as keywords for its function. Those without a value, and those in `but`, are left out."""
    flat = options | options.get("shared", {})
    return {name: value for name, value in flat.items() if value not in (None, []) and name not in ("shared", *but)}


def pairs(option: str, values: list[str] | None, *, split_at_commas: bool = False) -> dict[str, str]:
    """`KEY=VALUE` options as a dict."""
    items = [item for value in values or () for item in (value.split(",") if split_at_commas else [value])]
    if wrong := [item for item in items if "=" not in item]:
        raise MircapsError(f"{option} {wrong[0]!r} has no `=`. Write it as in `{option} old=new`.")
    return {key.strip(): value.strip() for key, _, value in (item.rpartition("=") for item in items)}


of_rows, of_models = in_panel("Choosing rows"), in_panel("Models")

DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Only say what would happen.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else.")]
PortOption = Annotated[
    int, typer.Option(metavar="N", help="The port on 127.0.0.1. Default: any free one.", show_default=False)
]
BrowserOption = Annotated[bool, typer.Option("--browser/--no-browser", help="Open the page.")]
KeepLeaksOption = Annotated[
    bool, of_rows("--keep-leaks", help="Keep held-out images that have a near-duplicate in train.")
]
ModelBoxesOption = Annotated[bool, typer.Option("--model-boxes", help="Include model-labelled boxes.")]


def _names(keyword: str, metavar: str, help: str) -> Any:
    return of_rows(OPTIONS[keyword], metavar=metavar, help=f"{help} May be repeated.")


SourcesOption = Annotated[list[str] | None, _names("sources", "NAME", "Only this source.")]


def filter_options(
    sources: SourcesOption = None,
    categories: Annotated[list[str] | None, _names("categories", "NAME", "Its regions, or images with one.")] = None,
    domain: Annotated[str | None, of_rows(metavar="NAME", help="general or cctv.")] = None,
    license: Annotated[list[str] | None, _names("license", "SPDX", "A licence, or commercial.")] = None,
    split: Annotated[list[str] | None, _names("split", "NAME", "train, validation or test.")] = None,
    ids: Annotated[Path | None, of_rows(metavar="FILE", help="These images or regions, one id a line.")] = None,
    tags: Annotated[list[str] | None, _names("tags", "NAME", "What has this tag.")] = None,
    min_score: Annotated[float | None, of_rows(metavar="X", help="Captions with at least this score.")] = None,
    aspects: Annotated[list[str] | None, _names("aspects", "NAME", "Captions of this aspect.")] = None,
    origin: Annotated[list[str] | None, _names("origin", "KIND", "Captions by source, model or human.")] = None,
    caption_set: Annotated[str | None, of_rows(metavar="NAME", help="This set's captions, in use or not.")] = None,
    root: RootOption = None,
) -> None:
    """`root` and `arguments.FilterKeywords`."""


ModelOption = Annotated[
    str | None,
    of_models("--model", metavar="ID", help="A Hub id, a folder or a served name. Default: the best that fits."),
]
EndpointOption = Annotated[
    list[str] | None,
    of_models(
        "--endpoint",
        metavar="URL",
        help="An OpenAI-compatible server; repeat it for replicas. Its key goes in $MIRCAPS_API_KEY.",
    ),
]
RevisionOption = Annotated[str | None, of_models(metavar="REV", help="The model's commit, branch or tag on the Hub.")]
DeviceOption = Annotated[str | None, of_models(metavar="NAME", help="cuda, cuda:N, mps or cpu. Default: the best.")]
DtypeOption = Annotated[str | None, of_models(metavar="TYPE", help="bfloat16, float16 or float32.")]
MaxPixelsOption = Annotated[int | None, of_models(metavar="N", help="The most pixels that a model sees of an image.")]
ConcurrencyOption = Annotated[int | None, of_models(metavar="N", help="The most requests or images in flight.")]
SendRestrictedOption = Annotated[
    bool, of_models("--send-restricted", help="Send images without an open licence to a server on another machine.")
]
RayOption = Annotated[
    str | None,
    of_models("--ray", metavar="ADDRESS", help="Run on a Ray cluster: auto, or HOST:PORT. Needs the ray extra."),
]


def model_options(
    endpoint: EndpointOption = None,
    revision: RevisionOption = None,
    device: DeviceOption = None,
    dtype: DtypeOption = None,
    max_pixels: MaxPixelsOption = None,
    concurrency: ConcurrencyOption = None,
    send_restricted: SendRestrictedOption = False,
) -> None:
    """`arguments.ModelKeywords`."""


def stage_options(
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Count the work and time a short trial of it. Stores nothing.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before a run of over an hour.")] = False,
    model: ModelOption = None,
    verify: Annotated[
        bool, of_models("--verify/--no-verify", help="Check what the model writes against the pixels. On by default.")
    ] = True,
    verifier: Annotated[
        str | None, of_models(metavar="ID", help="Another model for the checks, run here unless it has an endpoint.")
    ] = None,
    verifier_endpoint: Annotated[
        list[str] | None,
        of_models(metavar="URL", help="The verifier's server. Its key goes in $MIRCAPS_VERIFIER_API_KEY."),
    ] = None,
    ray: RayOption = None,
) -> None:
    """What `caption` and `ground` share beyond `filter_options` and `model_options`."""


def at_the_terminal() -> dict[str, Any]:
    """How a stage says what it will do, and asks before a long run."""
    return {
        "confirm": partial(typer.confirm, err=True) if sys.stdin.isatty() else None,
        "announce": partial(print, flush=True),
    }
