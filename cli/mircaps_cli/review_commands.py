"""`review`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import mircaps
from mircaps_cli.options import (
    BrowserOption,
    PortOption,
    filter_options,
    in_panel,
    keywords,
    model_options,
    with_options,
)
from mircaps_cli.view_commands import serve

app = typer.Typer()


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
