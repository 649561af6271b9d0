"""`review`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mircaps_cli import options as models
from mircaps_cli.options import RootOption, in_panel
from mircaps_cli.printing import print_table
from mircaps_cli.view_commands import BrowserOption, PortOption, serve
from mircaps_core.errors import MircapsError

if TYPE_CHECKING:
    from mircaps_assess.review.exchange import Merged
    from mircaps_assess.review.report import ReviewReport

app = typer.Typer()


_of_sample, _of_results, _of_models = map(in_panel, ("Sample", "Results", "Models"))


@app.command()
def review(
    rater: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Who rates. For the tables: whom to count. Repeatable.")
    ] = None,
    port: PortOption = 0,
    browser: BrowserOption = True,
    seed: Annotated[int | None, _of_sample(metavar="N", help="Chooses the sample. Default: 0.")] = None,
    per_source: Annotated[
        int | None, _of_sample(metavar="N", help="Images from each source, and as many crops. Default: 142.")
    ] = None,
    source: Annotated[list[str] | None, _of_sample(metavar="NAME", help="Only this source. Repeatable.")] = None,
    redraw: Annotated[bool, _of_sample("--redraw", help="Draw anew, from the folder as it is now.")] = False,
    report: Annotated[bool, _of_results("--report", help="Print and write Tables 5, 6, 13 and 14.")] = False,
    as_json: Annotated[bool, _of_results("--json", help="Print them as JSON, and nothing else.")] = False,
    export: Annotated[
        Path | None, _of_results(metavar="FILE", help="Save the sample and the ratings for another machine.")
    ] = None,
    merge: Annotated[list[Path] | None, _of_results(metavar="FILE", help="Take in such a file. Repeatable.")] = None,
    judge: Annotated[
        str | None, _of_models(metavar="MODEL", help="Have this model answer: a Hub id, folder or served name.")
    ] = None,
    limit: Annotated[int | None, _of_models(metavar="N", help="Judge only the first N items.")] = None,
    endpoint: models.EndpointOption = None,
    revision: models.RevisionOption = None,
    device: models.DeviceOption = None,
    dtype: models.DtypeOption = None,
    max_pixels: models.MaxPixelsOption = None,
    concurrency: models.ConcurrencyOption = None,
    send_restricted: models.SendRestrictedOption = False,
    root: RootOption = None,
) -> None:
    """Rate captions as in the paper's study, and compute its tables."""
    from mircaps_assess import review as reviewing
    from mircaps_build import ModelOptions

    def say(line: str) -> None:
        print(line, file=sys.stderr if as_json else sys.stdout)

    options: dict[str, Any] = {"endpoint": endpoint, "revision": revision, "device": device, "dtype": dtype}
    options |= {"max_pixels": max_pixels, "concurrency": concurrency, "send_restricted": send_restricted}
    if not judge and (limit is not None or any(options.values())):
        raise MircapsError("The model options are for --judge. Add --judge MODEL, or leave them out.")
    tables = bool(report or as_json or merge or judge)
    if not tables and len(rater or ()) > 1:
        raise MircapsError("Give one --rater, or none: the page then asks each person for a name.")
    if merge:
        for line in _merge_summary(reviewing.merge_ratings(merge, root)):
            say(line)
    study = reviewing.open_study(root, seed=seed, per_source=per_source, sources=source, redraw=redraw)
    if judge:
        judged = reviewing.judge(study, ModelOptions(model=judge, **options), limit=limit)
        say(f"{judged.rater} gave {judged.answered:,} answers; {judged.already_answered:,} were there already.")
        for reason, count in judged.unanswered.items():
            say(f"{count:>11,}  unanswered: {reason}")
        if not judged.answered + judged.already_answered:
            raise MircapsError("The model answered no question. Put the cause above right, or try another model.")
    if export:
        say(f"Saved the sample and {reviewing.export_ratings(study, export):,} answers in {export}")
    if tables:
        written = reviewing.review_report(study, raters=rater)
        if as_json:
            sys.stdout.buffer.write(written.path.with_name("results.json").read_bytes())
        else:
            _print_tables(written)
        say(f"Report: {written.path}")
    elif not export:
        print(*study.summary(), sep="\n")
        serve(reviewing.review(study, rater=rater[0] if rater else None, port=port, browser=browser), "The study")
        print("\nEvery answer is saved. For the tables, run: mircaps review --report")


def _merge_summary(merged: "Merged") -> list[str]:
    lines = [f"Merged {merged.new:,} new answers; {merged.known:,} were there already."]
    if merged.raters:
        lines.append(f"Raters in the files: {', '.join(merged.raters)}.")
    if differing := merged.replaced + merged.outdated:
        lines.append(
            f"Answers that differ under one rater's name: {differing:,}. The later ones count "
            f"({merged.replaced:,} from the files). Two people must not share a name."
        )
    if merged.sample_adopted:
        lines.append("This folder now uses the merged study's sample.")
    lines += [f"{path} is of another sample. Only answers about this one count." for path in merged.other_samples]
    return lines


def _print_tables(report: "ReviewReport") -> None:
    from mircaps_assess.review.report import remarks, text_tables

    for table in text_tables(report.results):
        print(table.title)
        print_table([table.head, *table.rows], right=range(1, len(table.head)), indent="  ")
        print(f"  {table.remark}\n" if table.remark else "")
    print(*remarks(report.results), sep="\n")
