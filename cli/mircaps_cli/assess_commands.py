"""`view`, `assess` and `review`."""

import os
import shlex
import signal
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

import mircaps
from mircaps_cli.options import (
    BrowserOption,
    DeviceOption,
    JsonOption,
    PortOption,
    RayOption,
    filter_options,
    in_panel,
    keywords,
    model_options,
    with_options,
)

if TYPE_CHECKING:
    from mircaps_assess.view.server import LocalServer

app = typer.Typer()

_saving = in_panel("Saving a sample")


@app.command()
@with_options(filter_options)
def view(
    port: PortOption = 0,
    browser: BrowserOption = True,
    read_only: Annotated[bool, typer.Option("--read-only", help="Offer no editing.")] = False,
    search: Annotated[str, typer.Option(metavar="WORDS", help="Start with this search.", show_default=False)] = "",
    compare: Annotated[
        tuple[str, str] | None, typer.Option(metavar="A B", help="Two caption sets, or imported, side by side.")
    ] = None,
    html: Annotated[Path | None, _saving(metavar="FILE", help="Save a sample as one page, and serve nothing.")] = None,
    sample: Annotated[int | None, _saving(metavar="N", help="How many images. Default: 60.")] = None,
    seed: Annotated[int | None, _saving(metavar="N", help="Chooses the sample.")] = None,
    include_restricted: Annotated[
        bool, _saving("--include-restricted", help="Also save images that may not be passed on.")
    ] = False,
    **shared: Any,
) -> None:
    """Browse and correct the images' boxes and captions."""
    # Parquet's reader keeps to the allocator that Arrow was imported with, and Arrow's own holds 150 MB too much.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    viewed = mircaps.view(**keywords(locals()))
    if hasattr(viewed, "url"):
        serve(cast("LocalServer", viewed), "The viewer")
    else:
        print(viewed)


def serve(server: "LocalServer", what: str) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is closed as at Ctrl-C
    with server, suppress(KeyboardInterrupt):
        print(f"{what} is at {server.url}\nPress Ctrl-C to stop.", flush=True)
        server.wait()


@app.command()
@with_options(filter_options)
def assess(
    as_json: JsonOption = False,
    sample: Annotated[int | None, typer.Option(metavar="N", help="Open only N images, and give 95% intervals.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Chooses the sample.")] = 0,
    against: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Your own images, to check for near-duplicates.")
    ] = None,
    quality: Annotated[bool, typer.Option("--quality/--no-quality", help="NIQE, BRISQUE and PIQE.")] = True,
    clip: Annotated[bool, typer.Option("--clip/--no-clip", help="CLIPScore. Needs the assess extra.")] = True,
    clip_model: Annotated[
        str | None,
        typer.Option(
            "--clip-model",
            "--model",
            metavar="ID",
            help="A CLIP model's Hub id or folder. Default: openai/clip-vit-base-patch32.",
            rich_help_panel="Models",
        ),
    ] = None,
    device: DeviceOption = None,
    ray: RayOption = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Put the report and its files here too.")] = None,
    **shared: Any,
) -> None:
    """Measure the dataset as the paper does, and write an HTML report."""
    given = keywords(locals(), "as_json")
    from mircaps_core.folder import files

    # Ray prints its warnings, which must not get into the JSON.
    with redirect_stdout(sys.stderr):
        result = mircaps.assess(**given)
    if as_json:
        sys.stdout.buffer.write(files.as_json(result.assessment))
        print(*result.closing_lines(), sep="\n", file=sys.stderr)
    else:
        print(result)


_of_sample, _of_results, _of_models = map(in_panel, ("Sample", "Results", "Models"))


@app.command()
@with_options(filter_options, model_options)
def review(
    rater: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Who rates. For tables and --export: whom to count. Repeatable."),
    ] = None,
    port: PortOption = 0,
    browser: BrowserOption = True,
    seed: Annotated[int | None, _of_sample(metavar="N", help="Chooses the sample. Default: 0.")] = None,
    per_source: Annotated[
        int | None, _of_sample(metavar="N", help="Images from each source, and as many crops. Default: 142.")
    ] = None,
    compare: Annotated[
        tuple[str, str] | None,
        _of_sample(metavar="A B", help="Choose blindly between two caption sets, or one and imported."),
    ] = None,
    redraw: Annotated[bool, _of_sample("--redraw", help="Draw anew, from the folder as it is now.")] = False,
    report: Annotated[bool, _of_results("--report", help="Print and write the tables.")] = False,
    as_json: Annotated[bool, _of_results("--json", help="Print them as JSON, and nothing else.")] = False,
    export: Annotated[
        Path | None, _of_results(metavar="FILE", help="Save the sample and the ratings for another machine.")
    ] = None,
    merge: Annotated[list[Path] | None, _of_results(metavar="FILE", help="Merge such a file. Repeatable.")] = None,
    judge: Annotated[
        str | None, _of_models(metavar="MODEL", help="Have this model answer: a Hub id, folder or served name.")
    ] = None,
    limit: Annotated[int | None, _of_models(metavar="N", help="Judge only the first N items.")] = None,
    **shared: Any,
) -> None:
    """Rate captions as in the paper's study, or compare two caption sets."""
    report = report or as_json
    reviewed = mircaps.review(**keywords(locals(), "as_json"))
    if reviewed.server:
        print(*reviewed.study.summary(), sep="\n")
        serve(reviewed.server, "The study")
        pair = ["--compare", *compare] if compare else []
        print("\nEvery answer is saved. For the tables, run: mircaps review", shlex.join([*pair, "--report"]))
    elif as_json and reviewed.report:
        print(*reviewed.lines(tables=False), sep="\n", file=sys.stderr)
        sys.stdout.buffer.write(reviewed.report.path.with_name("results.json").read_bytes())
    else:
        print(reviewed)
