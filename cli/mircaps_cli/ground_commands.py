"""`ground`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from mircaps_cli.options import (
    RootOption,
    SourcesOption,
    at_the_terminal,
    in_panel,
    model_options,
    stage_options,
    with_options,
)
from mircaps_cli.printing import print_counts
from mircaps_core.errors import MircapsError

if TYPE_CHECKING:
    from mircaps_build.grounding.summary import GroundSummary

app = typer.Typer()

_option = in_panel("Masks and discovery")


@app.command()
@with_options(stage_options, model_options)
def ground(
    *,
    stage: Annotated[
        list[str] | None, typer.Option(metavar="masks|objects|scene", help="Only this stage. May be repeated.")
    ] = None,
    redo: Annotated[bool, typer.Option("--redo", help="Replace what these stages made before.")] = False,
    source: SourcesOption = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="Only N images.")] = None,
    discover: Annotated[
        bool | None,
        _option("--discover/--no-discover", help="Find objects that have no box. Default: in images without labels."),
    ] = None,
    categories: Annotated[
        list[str] | None, _option(metavar="NAMES", help="Discover only these, as in helmet,vest; `paper` for the 15.")
    ] = None,
    boxes_only: Annotated[bool, _option("--boxes-only", help="Make no masks.")] = False,
    segmenter: Annotated[str | None, _option(metavar="ID", help="A SAM model. Default: by the device.")] = None,
    detector: Annotated[str | None, _option(metavar="ID", help="OWLv2 (default), Grounding DINO or DETR.")] = None,
    threshold: Annotated[float | None, _option(metavar="SCORE", help="The least score of a detection.")] = None,
    drc: Annotated[str | None, typer.Option(metavar="DIR", help="Describe objects with a `train drc` model.")] = None,
    scm: Annotated[str | None, typer.Option(metavar="DIR", help="Write scenes with a `train scm` model.")] = None,
    root: RootOption = None,
    **run: Any,
) -> None:
    """Make masks, object descriptions and a dense grounded caption for each image. Run it again to resume."""
    arguments = dict(locals())
    from mircaps_build import ground

    summary = ground(
        stages=arguments.pop("stage") or (),
        sources=arguments.pop("source") or (),
        categories=arguments.pop("categories") or (),
        **arguments.pop("run"),
        **arguments,
        **at_the_terminal(),
    )
    (_print_dry_run if run["dry_run"] else _print_run)(summary)
    for note in summary.notes:
        print(note)
    if summary.last_error:
        raise MircapsError(
            f"{summary.failed:,} results could not be made; the last because {summary.last_error}\n"
            "Put that right and run the command again. It asks only for what is missing."
        )


def _print_dry_run(summary: "GroundSummary") -> None:
    from mircaps_build.runs.runner import format_duration

    print(f"Would work on {summary.images:,} images" + (", and make:" if summary.images else "."))
    print_counts(+summary.wanted)
    if summary.wanted["discoveries"]:
        print("Discovered objects come on top of these.")
    if summary.estimated_seconds is not None:
        print(f"That would take about {format_duration(summary.estimated_seconds)}, judging by a short trial.")


def _print_run(summary: "GroundSummary") -> None:
    from mircaps_build.runs.runner import format_duration

    if summary.images:
        print(f"Worked on {summary.images:,} images in {format_duration(summary.seconds)}.")
    else:
        print("There is nothing left to ground.")
    if summary.rejected:
        print("Repaired or turned down on the way:")
        print_counts(dict(sorted(summary.rejected.items())))
    print(
        f"There are now {summary.objects:,} objects ({summary.discovered:,} discovered), "
        f"{summary.masks:,} with a mask and {summary.descriptions:,} with a description."
    )
    for method, count in sorted(summary.methods.items()):
        share = count.mentioned / count.objects
        print(f"{count.images:>11,}  scenes by method {method}, which mention {share:.0%} of their objects")
    if summary.missing:
        print_counts(dict(sorted(summary.missing.items())))
        print(f"Each is listed in {summary.report}")
