"""`edit`, `exclude`, `remove`, `log`, `undo`, `verify` and `clean`."""

from pathlib import Path
from typing import Annotated

import typer

import mircaps
from mircaps_cli.options import DryRunOption, RootOption, keywords
from mircaps_core.errors import MircapsError

app = typer.Typer()


@app.command()
def edit(
    records: Annotated[Path, typer.Argument(metavar="FILE", help="CSV or JSON Lines, with id, field, old and new.")],
    dry_run: DryRunOption = False,
    root: RootOption = None,
) -> None:
    """Correct captions, boxes and tags, or drop regions and images."""
    print(mircaps.edit(**keywords(locals())))


@app.command()
def exclude(
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="None: show the list.")] = None,
    undo: Annotated[
        bool, typer.Option("--undo", help="Take these ids and their near-duplicates off the list.")
    ] = False,
    root: RootOption = None,
) -> None:
    """Take images and their near-duplicates down, from this folder and from every later build and version."""
    print(mircaps.exclude(**keywords(locals())))


@app.command()
def remove(
    source: Annotated[str, typer.Argument(help="The source's name.")],
    purge: Annotated[bool, typer.Option("--purge", help="Also delete its edits, ratings and generated rows.")] = False,
    root: RootOption = None,
) -> None:
    """Take a source out of the dataset."""
    print(mircaps.remove(**keywords(locals())))


@app.command()
def log(
    limit: Annotated[int | None, typer.Option(metavar="N", help="Only the last N.")] = None, root: RootOption = None
) -> None:
    """List the changes to the dataset, the newest first."""
    print(mircaps.log(**keywords(locals())))


@app.command()
def undo(
    commit: Annotated[
        int | None, typer.Option(metavar="N", help="Refuse unless this is the change to take back.")
    ] = None,
    root: RootOption = None,
) -> None:
    """Take the last change back."""
    print(mircaps.undo(**keywords(locals())))


@app.command()
def verify(
    repair: Annotated[bool, typer.Option("--repair", help="Make damaged shards, crops, labels and CSVs anew.")] = False,
    root: RootOption = None,
) -> None:
    """Check every file against the manifest."""
    print(result := mircaps.verify(**keywords(locals())))
    if result.problems:
        raise MircapsError(f"The manifest does not match {len(result.problems):,} of {result.files_checked:,} files.")


@app.command()
def clean(dry_run: DryRunOption = False, root: RootOption = None) -> None:
    """Delete superseded files and caches. Not while a job that started before the last change still runs."""
    print(mircaps.clean(**keywords(locals())))
