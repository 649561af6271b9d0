"""`caption`, `sets` and `recipe`."""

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
    **shared: Any,
) -> None:
    """Write seven checked captions for each image and box. Run it again to resume."""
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
