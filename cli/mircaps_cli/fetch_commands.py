"""`fetch` and `sources`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import mircaps
from mircaps_cli.options import (
    BboxFormatOption,
    ColumnsOption,
    IndexFromOption,
    IndexPerCategoryOption,
    RootOption,
    keywords,
    pairs,
)
from mircaps_core.errors import MircapsError

if TYPE_CHECKING:
    from mircaps_core.catalogue import SourceFacts
    from mircaps_fetch.fetching.outcome import Outcome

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
    archives: Annotated[
        list[Path] | None,
        typer.Option(
            "--archive", metavar="FILE", help="A source's own archive or folder, in place of its host. May be repeated."
        ),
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
    given = keywords(locals())
    from mircaps_fetch import FetchIncomplete

    given["accept_license"] = accept_license or (sys.stdin.isatty() and _ask)
    given["columns"] = pairs("--columns", columns, split_at_commas=True)
    try:
        print(mircaps.fetch(**given, on_outcome=_print_outcome))
    except FetchIncomplete as error:
        print(error.result, flush=True)
        raise


@app.command()
def sources(
    sources: Sources = None,
    check: Annotated[
        bool, typer.Option("--check", help="Test every link and the release's layout; takes up to a minute.")
    ] = False,
    root: RootOption = None,
) -> None:
    """List the 13 sources with licence, size, access and local state."""
    listing = mircaps.sources(**keywords(locals()))
    print(listing, flush=True)
    if listing.links and listing.links.failed:
        raise MircapsError(f"Failed: {', '.join(listing.links.failed)}. Please paste the report above into a bug.")


def _ask(facts: "SourceFacts") -> bool:
    return typer.confirm(f"Do you accept the terms of {facts.title}?", err=True)


def _print_outcome(outcome: "Outcome") -> None:
    if outcome.summary:
        print(f"{outcome.summary}\n", flush=True)
    elif outcome.problem:
        # Steps in full, so that the user can take them while the other sources download.
        problem = outcome.problem if outcome.state == "needs you" else outcome.problem.splitlines()[0]
        print(f"{outcome.source}: {outcome.state}. {problem}\n", flush=True)
