"""Options of the commands that run a model."""

import sys
from functools import partial
from typing import Annotated, Any

import typer

from mircaps_cli.options import RootOption, in_panel

_option = in_panel("Models")

ModelOption = Annotated[
    str | None,
    _option("--model", metavar="ID", help="A Hub id, a folder or a served name. Default: the best that fits."),
]
EndpointOption = Annotated[
    list[str] | None,
    _option(
        "--endpoint",
        metavar="URL",
        help="An OpenAI-compatible server; repeat it for replicas. Its key goes in $MIRCAPS_API_KEY.",
    ),
]
RevisionOption = Annotated[str | None, _option(metavar="REV", help="The model's commit, branch or tag on the Hub.")]
DeviceOption = Annotated[str | None, _option(metavar="NAME", help="cuda, cuda:N, mps or cpu. Default: the best.")]
DtypeOption = Annotated[str | None, _option(metavar="TYPE", help="bfloat16, float16 or float32.")]
MaxPixelsOption = Annotated[int | None, _option(metavar="N", help="The most pixels that a model sees of an image.")]
ConcurrencyOption = Annotated[int | None, _option(metavar="N", help="The most requests or images in flight.")]
SendRestrictedOption = Annotated[
    bool, _option("--send-restricted", help="Send images without an open licence to a server on another machine.")
]
RayOption = Annotated[
    str | None,
    _option("--ray", metavar="ADDRESS", help="Run on a Ray cluster: auto, or HOST:PORT. Needs the ray extra."),
]


def run_options(
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Count the work and time a short trial of it. Stores nothing.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before a run of over an hour.")] = False,
    model: ModelOption = None,
    endpoint: EndpointOption = None,
    revision: RevisionOption = None,
    device: DeviceOption = None,
    dtype: DtypeOption = None,
    max_pixels: MaxPixelsOption = None,
    concurrency: ConcurrencyOption = None,
    verify: Annotated[
        bool, _option("--verify/--no-verify", help="Check what the model writes against the pixels. On by default.")
    ] = True,
    verifier: Annotated[
        str | None, _option(metavar="ID", help="Another model for the checks, run here unless it has an endpoint.")
    ] = None,
    verifier_endpoint: Annotated[
        list[str] | None,
        _option(metavar="URL", help="The verifier's server. Its key goes in $MIRCAPS_VERIFIER_API_KEY."),
    ] = None,
    send_restricted: SendRestrictedOption = False,
    ray: RayOption = None,
    root: RootOption = None,
) -> dict[str, Any]:
    """The arguments that `caption` and `ground` have in common, for `with_options`."""
    return dict(locals()) | {
        "confirm": partial(typer.confirm, err=True) if sys.stdin.isatty() else None,
        "announce": partial(print, flush=True),
    }
