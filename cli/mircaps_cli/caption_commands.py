"""`caption`, `sets`, `recipe` and `ground`."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import mircaps
from mircaps_cli.options import (
    RootOption,
    SourcesOption,
    at_the_terminal,
    filter_options,
    in_panel,
    keywords,
    model_options,
    stage_options,
    with_options,
)

app = typer.Typer()

UseOption = Annotated[
    Literal["replace", "fill", "off"] | None,
    typer.Option(help="Show the set in place of other captions, only where there are none, or not at all."),
]

_option = in_panel("Masks and discovery")
SegmenterOption = Annotated[str | None, _option(metavar="ID", help="A SAM model. Default: by the device.")]


@app.command()
@with_options(stage_options, model_options, filter_options)
def caption(
    *,
    level: Annotated[Literal["image", "region"] | None, typer.Option(help="Only images, or only boxes.")] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="Only N images, with their boxes.")] = None,
    recipe: Annotated[Path | None, typer.Option(metavar="FILE", help="Your own prompts; see `mircaps recipe`.")] = None,
    set_name: Annotated[
        str | None, typer.Option("--set", metavar="NAME", help="The set to write. Default: named after the model.")
    ] = None,
    use: UseOption = None,
    discover: Annotated[
        bool | None,
        _option("--discover/--no-discover", help="Detect boxes in images without labels. Default: unless on a server."),
    ] = None,
    detector: Annotated[str | None, _option(metavar="ID", help="DETR (default), OWLv2 or Grounding DINO.")] = None,
    boxes_only: Annotated[bool, _option("--boxes-only", help="Make no masks for crowded boxes.")] = False,
    segmenter: SegmenterOption = None,
    **shared: Any,
) -> None:
    """Write up to seven checked captions for each image and box. Run it again to resume."""
    summary = mircaps.caption(**keywords(locals()), **at_the_terminal())
    print(summary)
    summary.check()


@app.command()
def sets(
    name: Annotated[str | None, typer.Argument(help="One set. Default: all.")] = None,
    use: UseOption = None,
    sources: SourcesOption = None,
    root: RootOption = None,
) -> None:
    """List the sets of generated captions, or choose where one is used."""
    print(mircaps.sets(**keywords(locals())))


@app.command()
def recipe() -> None:
    """Print the default captioning recipe, to edit for `caption --recipe`."""
    sys.stdout.write(mircaps.recipe())


@app.command()
@with_options(stage_options, model_options, filter_options)
def ground(
    *,
    stages: Annotated[
        list[str] | None,
        typer.Option("--stage", metavar="masks|objects|scene", help="Only this stage. May be repeated."),
    ] = None,
    redo: Annotated[bool, typer.Option("--redo", help="Replace what these stages made before.")] = False,
    limit: Annotated[int | None, typer.Option(metavar="N", help="Only N images.")] = None,
    discover: Annotated[
        bool | None,
        _option("--discover/--no-discover", help="Find objects that have no box. Default: in images without labels."),
    ] = None,
    look_for: Annotated[
        list[str] | None,
        _option(
            "--look-for",
            "--categories",
            metavar="NAMES",
            help="Discover only these, as in helmet,vest; `paper` for the 15.",
        ),
    ] = None,
    boxes_only: Annotated[bool, _option("--boxes-only", help="Make no masks.")] = False,
    segmenter: SegmenterOption = None,
    detector: Annotated[str | None, _option(metavar="ID", help="OWLv2 (default), Grounding DINO or DETR.")] = None,
    threshold: Annotated[float | None, _option(metavar="SCORE", help="The least score of a detection.")] = None,
    drc: Annotated[str | None, typer.Option(metavar="DIR", help="Describe objects with a `train drc` model.")] = None,
    scm: Annotated[str | None, typer.Option(metavar="DIR", help="Write scenes with a `train scm` model.")] = None,
    **shared: Any,
) -> None:
    """Make masks, object descriptions and a dense grounded caption for each image. Run it again to resume."""
    summary = mircaps.ground(**keywords(locals()), **at_the_terminal())
    print(summary)
    summary.check()
