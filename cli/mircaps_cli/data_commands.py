"""`demo` and `add`."""

import os
import textwrap
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from mircaps_cli.options import (
    BboxFormatOption,
    ColumnsOption,
    IndexFromOption,
    IndexPerCategoryOption,
    RootOption,
    pairs,
)
from mircaps_cli.printing import print_summary
from mircaps_core.errors import MircapsError

app = typer.Typer()


def _files(help: str) -> typer.models.OptionInfo:
    return typer.Option(metavar="FILE", help=f"{help} May be repeated.")  # type: ignore[no-any-return]


@app.command()
def demo(root: RootOption = None) -> None:
    """Build the dataset folder from a bundled sample, offline, and load all three configs."""
    from mircaps_cli.demo import SAMPLE, demo

    summary = demo(root)
    print_summary(summary)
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
        Path | None,
        typer.Argument(help="A folder, zip or tar: images, with any labels. Leave it out to add only captions."),
    ] = None,
    captions: Annotated[list[Path] | None, _files("Image captions: CSV, TSV, JSON Lines or COCO JSON.")] = None,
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
        Literal["yolo", "coco", "voc", "cvat", "label-studio", "labelme", "csv", "paper", "images"] | None,
        typer.Option(help="Default: recognised."),
    ] = None,
    columns: ColumnsOption = None,
    index_from: IndexFromOption = None,
    index_per_category: IndexPerCategoryOption = False,
    bbox_format: BboxFormatOption = None,
    box_frame: Annotated[
        Literal["upright", "stored"] | None, typer.Option(help="How EXIF-rotated images were shown when labelled.")
    ] = None,
    root: RootOption = None,
) -> None:
    """Add your own images, with their labels and captions."""
    from mircaps_fetch import add, add_captions

    of_captions: dict[str, Any] = {
        "captions": captions,
        "region_captions": region_captions,
        "columns": pairs("--columns", columns, split_at_commas=True),
        "index_from": index_from,
        "index_per_category": index_per_category,
        "bbox_format": bbox_format,
        "root": root,
    }
    of_images: dict[str, Any] = {
        "metadata": metadata,
        "labels": labels,
        "class_map": pairs("--map", class_map),
        "license": license,
        "attribution": attribution,
        "domain": domain,
        "format": format,
        "box_frame": box_frame,
        "replace": replace,
    }
    if path is None and any(of_images.values()):
        raise MircapsError("Without PATH, only captions can be added. For the other options, give the images again.")
    print_summary(add(path, name, **of_captions, **of_images) if path else add_captions(name, **of_captions))
