"""`demo`, `add`, `fetch` and `sources`."""

import os
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import mircaps
from mircaps_cli.options import (
    BboxFormatOption,
    ColumnsOption,
    DryRunOption,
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


def _files(help: str) -> typer.models.OptionInfo:
    return typer.Option(metavar="FILE", help=f"{help} May be repeated.")  # type: ignore[no-any-return]


@app.command()
def demo(root: RootOption = None) -> None:
    """Build the dataset folder from a bundled sample, offline, and load all three configs."""
    from mircaps_cli.demo import SAMPLE

    print(summary := mircaps.demo(root))
    # Stock `datasets` would otherwise report each load to a download counter.
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    import datasets

    datasets.disable_progress_bars()
    location = "mircaps" if summary.root == Path("mircaps").resolve() else str(summary.root)
    for config in summary.rows:
        row = datasets.load_dataset(location, config, split="train")[0]
        print(f'\ndatasets.load_dataset("{location}", "{config}")["train"][0]')
        print(f"  {row['image_id']}, {row['image'].width}x{row['image'].height} pixels")
        print(textwrap.fill(row.get("caption") or row["captions"][0], 100, initial_indent="  ", subsequent_indent="  "))
    print(f"\nThis is a model-labelled sample, not MIRCaps. Credits: {SAMPLE / 'CREDITS.md'}")
    print("Your first real source replaces it: mircaps add PATH --name NAME")


@app.command()
def add(
    name: Annotated[str, typer.Option(help="The source to create, or to add to.")],
    path: Annotated[
        str | None,
        typer.Argument(help="A folder, archive, video, Parquet file or Hub id. Leave it out to add only captions."),
    ] = None,
    captions: Annotated[list[Path] | None, _files("Image captions: CSV, TSV, Excel, Parquet or JSON.")] = None,
    region_captions: Annotated[list[Path] | None, _files("Box captions, by index, coordinates or crop name.")] = None,
    metadata: Annotated[list[Path] | None, _files("A row of facts for each image.")] = None,
    labels: Annotated[
        Path | None, typer.Option(help="A folder, archive or file of labels, in place of PATH's labels.")
    ] = None,
    class_map: Annotated[
        list[str] | None,
        typer.Option("--map", metavar="OLD=NEW", help="Rename a class; OLD= drops it. May be repeated."),
    ] = None,
    license: Annotated[str | None, typer.Option(metavar="SPDX", help="For images that state no licence.")] = None,
    attribution: Annotated[str, typer.Option(help="For images that state no credit.")] = "",
    domain: Annotated[Literal["general", "cctv"] | None, typer.Option(help="Default: general.")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Make the source exactly this input.")] = False,
    format: Annotated[
        str | None, typer.Option(metavar="NAME", help="Such as yolo, coco, voc, mot or images. Default: recognised.")
    ] = None,
    columns: ColumnsOption = None,
    index_from: IndexFromOption = None,
    index_per_category: IndexPerCategoryOption = False,
    bbox_format: BboxFormatOption = None,
    box_frame: Annotated[
        Literal["upright", "stored"] | None, typer.Option(help="How EXIF-rotated images were shown when labelled.")
    ] = None,
    fps: Annotated[
        float | None, typer.Option(help="Frames a second from videos. Default: those in which something changed.")
    ] = None,
    config: Annotated[str | None, typer.Option(help="Which config of a Hugging Face dataset.")] = None,
    keep_splits: Annotated[
        bool, typer.Option("--keep-splits", help="Keep the input's own train, validation and test split.")
    ] = False,
    dry_run: DryRunOption = False,
    root: RootOption = None,
) -> None:
    """Add your own images, with their labels and captions."""
    maps = {"class_map": pairs("--map", class_map), "columns": pairs("--columns", columns, split_at_commas=True)}
    print(mircaps.add(**keywords(locals() | maps, "maps")))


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
