"""`fetch` and `sources`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from mircaps_cli.options import (
    BboxFormatOption,
    ColumnsOption,
    IndexFromOption,
    IndexPerCategoryOption,
    RootOption,
    pairs,
)
from mircaps_cli.printing import print_summary, print_table
from mircaps_core.errors import MircapsError
from mircaps_core.progress import format_bytes

if TYPE_CHECKING:
    from mircaps_core.catalogue import SourceFacts
    from mircaps_fetch.fetching.outcome import FetchResult, Outcome

app = typer.Typer()

Sources = Annotated[
    list[str] | None, typer.Argument(metavar="[SOURCE]...", help="Names from `mircaps sources`. Default: all 13.")
]


@app.command()
def fetch(
    sources: Sources = None,
    accept_license: Annotated[
        bool, typer.Option("--accept-license", help="Accept the terms of restricted sources.")
    ] = False,
    archive: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A source's own archive or folder, in place of its host. May be repeated."),
    ] = None,
    release: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", help="A copy of the release on disk, or a version: hf://datasets/ORG/NAME@vX.Y.Z."
        ),
    ] = None,
    upstream: Annotated[
        bool, typer.Option("--upstream", help="Take images and labels from the sources' own hosts.")
    ] = False,
    box_order: Annotated[
        Literal["certain", "upstream"] | None,
        typer.Option(help="upstream also joins, and marks, region captions that only the order of boxes can place."),
    ] = None,
    columns: ColumnsOption = None,
    index_from: IndexFromOption = None,
    index_per_category: IndexPerCategoryOption = False,
    bbox_format: BboxFormatOption = None,
    skip_checksum: Annotated[
        bool, typer.Option("--skip-checksum", help="Use files whose size or checksum is unexpected.")
    ] = False,
    keep_archives: Annotated[
        bool, typer.Option("--keep-archives", help="Keep the downloads of fully joined sources.")
    ] = False,
    again: Annotated[bool, typer.Option("--again", help="Fetch anew, forgetting a source's earlier options.")] = False,
    root: RootOption = None,
) -> None:
    """Download the paper's sources and join them with the MIRCaps captions."""
    from mircaps_fetch import FetchIncomplete, fetch

    try:
        result = fetch(
            sources or (),
            accept_license=accept_license or (sys.stdin.isatty() and _ask),
            archives=archive or (),
            release=release,
            upstream=upstream,
            box_order=box_order,
            columns=pairs("--columns", columns, split_at_commas=True),
            index_from=index_from,
            index_per_category=index_per_category,
            bbox_format=bbox_format,
            skip_checksum=skip_checksum,
            keep_archives=keep_archives,
            again=again,
            root=root,
            on_outcome=_print_outcome,
        )
    except FetchIncomplete as error:
        _print_result(error.result)
        raise
    _print_result(result)


@app.command()
def sources(
    sources: Sources = None,
    check: Annotated[
        bool, typer.Option("--check", help="Test every link and the release's layout; takes up to a minute.")
    ] = False,
    root: RootOption = None,
) -> None:
    """List the 13 sources with licence, size, access and local state."""
    from mircaps_fetch import check_sources, list_sources

    if check:
        report = check_sources(sources or ())
        print(report, flush=True)
        if report.failed:
            raise MircapsError(f"Failed: {', '.join(report.failed)}. Please paste the report above into a bug.")
        return
    statuses = list_sources(sources or (), root=root)
    rows = [["Source", "Licence of the images", "Images", "Size", "From", "Own host", "Here"]]
    for status in statuses:
        facts, held = status.facts, status.holdings.images
        licence = facts.licence.removeprefix("LicenseRef-")
        if licence == "unknown":
            licence = "none stated" if facts.restricted else "one for each image"
        rows.append(
            [
                facts.name,
                licence + " *" * facts.needs_consent,
                f"{facts.paper.images:,}",
                format_bytes(status.size) if status.size else "unknown",
                "release" if facts.released else "own host",
                status.access,
                status.state + f", {held:,} images" * bool(held),
            ]
        )
    print_table(rows, right=(2, 3))
    print("\n* Needs your consent to its terms. Images: the paper's count. Size: what its own host sends, roughly.")
    for status in statuses if sources else ():
        print(f"\n{status.facts.title}: {status.facts.homepage}\n{status.facts.terms}\n{status.facts.citation}")


def _ask(facts: "SourceFacts") -> bool:
    return typer.confirm(f"Do you accept the terms of {facts.title}?", err=True)


def _print_outcome(outcome: "Outcome") -> None:
    if outcome.summary:
        print_summary(outcome.summary)
        print(flush=True)
    elif outcome.problem:
        # Steps in full, so that the user can take them while the other sources download.
        problem = outcome.problem if outcome.state == "needs you" else outcome.problem.splitlines()[0]
        print(f"{outcome.source}: {outcome.state}. {problem}\n", flush=True)


def _print_result(result: "FetchResult") -> None:
    rows = [["Source", "State", "Images", "(paper)", "Captions", "(paper)", "Region captions", "(paper)", "Aside"]]
    counts = []
    for outcome in result.outcomes.values():
        ours, paper = outcome.holdings, outcome.paper
        own = [ours.images, paper.images, ours.captions, paper.captions, ours.region_captions, paper.region_captions]
        counts.append([*own, ours.captions_aside])
        rows.append([outcome.source, outcome.state, *(f"{count:,}" for count in counts[-1])])
    if len(counts) > 1:
        rows.append(["total", "", *(f"{sum(column):,}" for column in zip(*counts, strict=True))])
    print_table(rows, right=range(2, 9))
    for note in result.notes:
        print(note)
    sys.stdout.flush()
