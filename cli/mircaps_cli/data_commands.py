"""`demo` and `add`."""

import os
import textwrap
from pathlib import Path
from typing import Annotated, Literal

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
