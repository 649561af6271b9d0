"""`export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import mircaps
from mircaps_cli.options import KeepLeaksOption, ModelBoxesOption, filter_options, keywords, with_options

app = typer.Typer()


@app.command()
@with_options(filter_options)
def export(
    format: Annotated[str, typer.Argument(help="yolo, coco, llava, qwen, internvl, glamm, webdataset or mircaps.")],
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="An empty folder, or an earlier export.")],
    tasks: Annotated[
        list[str] | None,
        typer.Option(
            "--task", metavar="NAME", help="image, region, dense, boxes, referring or grounded. May be repeated."
        ),
    ] = None,
    model_boxes: ModelBoxesOption = False,
    only_categories: Annotated[
        bool, typer.Option("--only-categories", help="Write only the boxes of the chosen categories.")
    ] = False,
    link: Annotated[bool, typer.Option("--link/--copy", help="Link to the dataset's images, or copy them.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a different export in DIR.")] = False,
    qwen_version: Annotated[str, typer.Option(metavar="2.5|3", help="Whose box coordinates qwen writes.")] = "2.5",
    min_pixels: Annotated[int, typer.Option(metavar="N", help="As in your Qwen2.5-VL training.")] = 3136,
    max_pixels: Annotated[int, typer.Option(metavar="N", help="As in your Qwen2.5-VL training.")] = 12_845_056,
    shard_megabytes: Annotated[float, typer.Option(metavar="N", help="The size of a WebDataset shard.")] = 500,
    keep_leaks: KeepLeaksOption = False,
    **shared: Any,
) -> None:
    """Write the dataset in a format that another trainer reads."""
    print(mircaps.export(**keywords(locals())))
