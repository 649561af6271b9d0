"""`verify`, `remove` and `clean`."""

from typing import Annotated

import typer

from mircaps_cli.options import RootOption
from mircaps_core.errors import MircapsError
from mircaps_core.progress import format_bytes

app = typer.Typer()

_PROBLEMS_SHOWN = 10


@app.command()
def verify(
    repair: Annotated[bool, typer.Option("--repair", help="Make damaged shards, crops, labels and CSVs anew.")] = False,
    root: RootOption = None,
) -> None:
    """Check every file against the manifest."""
    from mircaps_core.folder.verify import REMEDIES, verify

    result = verify(root, repair=repair)
    if result.repaired:
        print(f"Repaired {len(result.repaired):,} files.")
    for kind, remedy in REMEDIES.items():
        if own := [problem for problem in result.problems if problem.kind == kind]:
            for problem in own[:_PROBLEMS_SHOWN]:
                print(f"{kind} {'missing' if problem.missing else 'changed'}: {problem.path}")
            more = len(own) - _PROBLEMS_SHOWN
            print(f"  and {more:,} more. {remedy}" if more > 0 else f"  {remedy}")
    if result.problems:
        raise MircapsError(f"{len(result.problems):,} of {result.files_checked:,} files do not match the manifest.")
    print(f"All {result.files_checked:,} files match the manifest.")


@app.command()
def remove(
    source: Annotated[str, typer.Argument(help="The source's name.")],
    purge: Annotated[bool, typer.Option("--purge", help="Also delete its generated rows and its ratings.")] = False,
    root: RootOption = None,
) -> None:
    """Take a source out of the dataset."""
    from mircaps_core.folder.clean import remove

    result = remove(source, root, purge=purge)
    ratings = f", {result.purged_ratings:,} ratings" if result.purged_ratings else ""
    purged = f"{result.purged:,} generated rows{ratings}"
    if result.images is None:
        print(f"{source} was already out. Purged {purged}.")
    else:
        print(f"Took out {source}: {result.images:,} images" + (f", {purged}." if purge else "."))
    print("Its files stay on disk for jobs that still read them. To free the space, run: mircaps clean")


@app.command()
def clean(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say how much would be freed.")] = False,
    root: RootOption = None,
) -> None:
    """Delete superseded files and caches. Not while a job that started before the last change still runs."""
    from mircaps_core.folder.clean import clean

    result = clean(root, dry_run=dry_run)
    print(f"{'Would free' if dry_run else 'Freed'} {format_bytes(result.bytes_freed)} in {result.files:,} files.")
