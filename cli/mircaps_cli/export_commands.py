"""`export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mircaps_cli.filter_options import KeepLeaksOption, filter_options, of_rows
from mircaps_cli.options import with_options
from mircaps_cli.printing import print_counts, print_rows

if TYPE_CHECKING:
    from mircaps_core.chosen import Filters

app = typer.Typer()


@app.command()
@with_options(filters=filter_options)
def export(
    format: Annotated[str, typer.Argument(help="yolo, coco, llava, qwen, internvl, glamm, webdataset or mircaps.")],
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="An empty folder, or an earlier export.")],
    task: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="image, region, dense, boxes, referring or grounded. May be repeated."),
    ] = None,
    model_boxes: Annotated[bool, typer.Option("--model-boxes", help="Include model-labelled boxes.")] = False,
    only_categories: Annotated[
        bool, typer.Option("--only-categories", help="Write only the boxes of the chosen categories.")
    ] = False,
    copy: Annotated[bool, typer.Option("--copy", help="Copy the images in place of linking them.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a different export in DIR.")] = False,
    qwen_version: Annotated[str, typer.Option(metavar="2.5|3", help="Whose box coordinates qwen writes.")] = "2.5",
    min_pixels: Annotated[int, typer.Option(metavar="N", help="As in your Qwen2.5-VL training.")] = 3136,
    max_pixels: Annotated[int, typer.Option(metavar="N", help="As in your Qwen2.5-VL training.")] = 12_845_056,
    shard_megabytes: Annotated[float, typer.Option(metavar="N", help="The size of a WebDataset shard.")] = 500,
    split: Annotated[list[str] | None, of_rows(metavar="NAME", help="Only this split. May be repeated.")] = None,
    *,
    filters: "Filters",
    keep_leaks: KeepLeaksOption = False,
) -> None:
    """Write the dataset in a format that another trainer reads."""
    from mircaps_card.exports import export

    result = export(
        format,
        directory,
        filters,
        splits=split,
        tasks=task,
        model_boxes=model_boxes,
        only_categories=only_categories,
        keep_leaks=keep_leaks,
        copy=copy,
        overwrite=overwrite,
        qwen_version=qwen_version,
        min_pixels=min_pixels,
        max_pixels=max_pixels,
        shard_megabytes=shard_megabytes,
    )
    print(f"Exported as {format} to {result.directory}")
    print_rows(result.written)
    print_counts(result.counts)
    for note in result.notes:
        print(note)
