"""`assess`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

import mircaps
from mircaps_cli.options import DeviceOption, JsonOption, RayOption, filter_options, keywords, with_options

app = typer.Typer()


@app.command()
@with_options(filter_options)
def assess(
    as_json: JsonOption = False,
    sample: Annotated[int | None, typer.Option(metavar="N", help="Open only N images, and give 95% intervals.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Chooses the sample.")] = 0,
    against: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Your own images, to check for near-duplicates.")
    ] = None,
    quality: Annotated[bool, typer.Option("--quality/--no-quality", help="NIQE, BRISQUE and PIQE.")] = True,
    clip: Annotated[bool, typer.Option("--clip/--no-clip", help="CLIPScore. Needs the assess extra.")] = True,
    clip_model: Annotated[
        str | None,
        typer.Option(
            "--clip-model",
            "--model",
            metavar="ID",
            help="A CLIP model's Hub id or folder. Default: openai/clip-vit-base-patch32.",
            rich_help_panel="Models",
        ),
    ] = None,
    device: DeviceOption = None,
    ray: RayOption = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Put the report and its files here too.")] = None,
    **shared: Any,
) -> None:
    """Measure the dataset as the paper does, and write an HTML report."""
    given = keywords(locals(), "as_json")
    from mircaps_core.folder import files

    # Ray prints its warnings, which must not get into the JSON.
    with redirect_stdout(sys.stderr):
        result = mircaps.assess(**given)
    if as_json:
        sys.stdout.buffer.write(files.as_json(result.assessment))
        print(*result.closing_lines(), sep="\n", file=sys.stderr)
    else:
        print(result)
