"""`publish` and `exclude`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import mircaps
from mircaps_cli.options import RootOption, filter_options, keywords, with_options
from mircaps_core.errors import MircapsError

app = typer.Typer()

_DUPLICATES_SHOWN = 10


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


@app.command()
def exclude(
    image_ids: Annotated[list[str] | None, typer.Argument(metavar="[IMAGE_ID]...", help="None: show the list.")] = None,
    undo: Annotated[
        bool, typer.Option("--undo", help="Take these ids and their near-duplicates off the list.")
    ] = False,
    root: RootOption = None,
) -> None:
    """Take images and their near-duplicates down, from this folder and from every later build and version."""
    from mircaps_core.folder import takedown

    if undo and not image_ids:
        raise MircapsError("--undo needs the ids to take off the list. See them with: mircaps exclude")
    if not image_ids:
        entries = takedown.takedown_list(root)
        for entry in entries:
            name = entry["image_id"] or entry["sha256"]
            print(name if entry["request"] == name else f"{name}  (near-duplicate of {entry['request']})")
        print(f"{len(entries):,} images are on the takedown list.")
    elif undo:
        count = takedown.readmit(image_ids, root)
        print(f"Took {count:,} images off the list. They return when you add or fetch their sources again.")
    else:
        result = takedown.exclude(image_ids, root)
        print(f"Took out {len(result.asked):,} images and {len(result.duplicates):,} near-duplicates.")
        for duplicate in result.duplicates[:_DUPLICATES_SHOWN]:
            print(f"  near-duplicate: {duplicate}")
        if result.waiting:
            print(f"{len(result.waiting):,} are of sources that are not here, and will be left out of their fetch.")
        print("To delete the files, run: mircaps clean. To take them off the Hub, publish a new version, then withdraw")
        print("the older ones as docs/publishing.md describes.")
