"""`export` and `publish`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import mircaps
from mircaps_cli.options import KeepLeaksOption, ModelBoxesOption, filter_options, keywords, with_options

app = typer.Typer()

QwenPixels = Annotated[int, typer.Option(metavar="N", help="As in your Qwen2.5-VL training.")]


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
    min_pixels: QwenPixels = 3136,
    max_pixels: QwenPixels = 12_845_056,
    shard_megabytes: Annotated[float, typer.Option(metavar="N", help="The size of a WebDataset shard.")] = 500,
    keep_leaks: KeepLeaksOption = False,
    **shared: Any,
) -> None:
    """Write the dataset in a format that another trainer reads."""
    print(mircaps.export(**keywords(locals())))


@app.command()
@with_options(filter_options)
def publish(
    repo: Annotated[str, typer.Argument(metavar="ORG/NAME", help="The dataset repository on the Hugging Face Hub.")],
    version: Annotated[str, typer.Option(metavar="X.Y.Z", help="Becomes the tag vX.Y.Z. Never overwritten.")],
    include: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Also publish a source of yours.")] = None,
    title: Annotated[str | None, typer.Option(metavar="TEXT", help="The name on the card.")] = None,
    description: Annotated[str | None, typer.Option(metavar="TEXT", help="The words that open the card.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Make it public. A new repository is private.")] = False,
    gated: Annotated[bool, typer.Option("--gated", help="Make users accept the terms in a form.")] = False,
    review_requests: Annotated[
        bool, typer.Option("--review-requests", help="As --gated, and you approve each request.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only stage it in --out, with no network.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Stage the repository here, and keep it.")] = None,
    **shared: Any,
) -> None:
    """Publish a version to the Hub. Restricted images go out as captions and hashes only."""
    print(mircaps.publish(**keywords(locals())))
