"""`caption`, `sets` and `recipe`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from mircaps_cli.options import RootOption, SourcesOption, at_the_terminal, model_options, stage_options, with_options
from mircaps_cli.printing import print_counts
from mircaps_core.errors import MircapsError

if TYPE_CHECKING:
    from mircaps_build.captioning.run import CaptionSummary
    from mircaps_build.captioning.sets import SetSummary

app = typer.Typer()

UseOption = Annotated[
    Literal["replace", "fill", "off"] | None,
    typer.Option(help="Show the set in place of other captions, only where there are none, or not at all."),
]

_USES = {"replace": "replaces other captions", "fill": "fills gaps", "off": "off", None: "not in use"}


@app.command()
@with_options(stage_options, model_options)
def caption(
    *,
    level: Annotated[Literal["image", "region"] | None, typer.Option(help="Only images, or only boxes.")] = None,
    source: SourcesOption = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="Only N images, with their boxes.")] = None,
    recipe: Annotated[Path | None, typer.Option(metavar="FILE", help="Your own prompts; see `mircaps recipe`.")] = None,
    set_name: Annotated[
        str | None, typer.Option("--set", metavar="NAME", help="The set to write. Default: named after the model.")
    ] = None,
    use: UseOption = None,
    root: RootOption = None,
    **run: Any,
) -> None:
    """Write seven checked captions for each image and box. Run it again to resume."""
    from mircaps_build import caption

    summary = caption(
        level=level,
        sources=source or (),
        limit=limit,
        recipe=recipe,
        set_name=set_name,
        use=use,
        root=root,
        **run,
        **at_the_terminal(),
    )
    (_print_dry_run if run["dry_run"] else _print_run)(summary)
    for note in summary.notes:
        print(note)
    if summary.last_error:
        raise MircapsError(
            f"Some requests got no answer; the last because {summary.last_error}\n"
            "Put that right and run the command again. It asks only for what is missing."
        )
    if summary.missing and not run["dry_run"] and not (summary.caption_set and summary.caption_set.captions):
        raise MircapsError(f"{summary.model} wrote nothing usable. Read its answers in {summary.report}")


@app.command()
def sets(
    name: Annotated[str | None, typer.Argument(help="One set. Default: all.")] = None,
    use: UseOption = None,
    source: SourcesOption = None,
    root: RootOption = None,
) -> None:
    """List the sets of generated captions, or choose where one is used."""
    from mircaps_build import caption_sets, use_caption_set

    if (use and not name) or (source and not use):
        raise MircapsError("Name a set and its use, as in: mircaps sets NAME --use fill [--source SOURCE]")
    found = [use_caption_set(name, use, source or (), root)] if name and use else caption_sets(root, name)
    for summary in found:
        _print_set(summary)
    if not found:
        print("There are no generated captions. `mircaps caption` writes a set.")


@app.command()
def recipe() -> None:
    """Print the default captioning recipe, to edit for `caption --recipe`."""
    from mircaps_build.captioning.recipe import default_recipe_text

    sys.stdout.write(default_recipe_text())


def _print_dry_run(summary: "CaptionSummary") -> None:
    from mircaps_build.runs.runner import format_duration

    print(
        f"Would write up to {summary.most_captions:,} captions to the set {summary.set_name}; "
        f"{summary.already_done:,} images and boxes are done already."
    )
    print_counts(summary.left_out)
    if summary.estimated_seconds is not None:
        print(f"That would take about {format_duration(summary.estimated_seconds)}, judging by a short trial.")


def _print_run(summary: "CaptionSummary") -> None:
    from mircaps_build.runs.runner import format_duration

    if summary.images or summary.boxes:
        print(
            f"Wrote {summary.new_captions:,} captions in {format_duration(summary.seconds)}, "
            f"and turned down {summary.rejected.total():,} answers on the way."
        )
    else:
        print(f"There is nothing left to describe; {summary.already_done:,} images and boxes are done.")
    if counts := dict(sorted((summary.left_out | summary.missing).items())):
        print_counts(counts)
        print(f"Each is listed in {summary.report}")
    if summary.failed:
        print(f"The same command asks again for the {summary.failed:,} that failed.")
    if summary.caption_set:
        _print_set(summary.caption_set)


def _print_set(summary: "SetSummary") -> None:
    verifier = summary.settings.get("verifier", {}).get("model")
    checked = f"checked by {verifier}" if verifier else "not checked"
    print(f"Set {summary.name}: {summary.captions:,} captions")
    print(f"  {summary.origin}, recipe {summary.settings['recipe']}, {checked}")
    for source, own in summary.sources.items():
        print(f"  {source}: {own.captions:,} captions, {own.region_captions:,} region captions; {_USES[own.use]}")
    if any(own.use != "replace" for own in summary.sources.values()):
        print(
            f"  To show it in place of other captions, run: mircaps sets {summary.name} --use replace [--source NAME]"
        )
