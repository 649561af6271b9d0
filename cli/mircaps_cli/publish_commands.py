"""`publish` and `exclude`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import mircaps
from mircaps_cli.options import filter_options, keywords, with_options

app = typer.Typer()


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
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    print(mircaps.publish(**keywords(locals())))
