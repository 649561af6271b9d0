"""`view`."""

import signal
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

import mircaps
from mircaps_cli.options import BrowserOption, PortOption, filter_options, in_panel, keywords, with_options

if TYPE_CHECKING:
    from mircaps_assess.view.server import LocalServer

app = typer.Typer()

_saving = in_panel("Saving a sample")


@app.command()
@with_options(filter_options)
def view(
    port: PortOption = 0,
    browser: BrowserOption = True,
    read_only: Annotated[bool, typer.Option("--read-only", help="Offer no editing.")] = False,
    search: Annotated[str, typer.Option(metavar="WORDS", help="Start with this search.", show_default=False)] = "",
    compare: Annotated[
        tuple[str, str] | None, typer.Option(metavar="A B", help="Two caption sets, or imported, side by side.")
    ] = None,
    html: Annotated[Path | None, _saving(metavar="FILE", help="Save a sample as one page, and serve nothing.")] = None,
    sample: Annotated[int | None, _saving(metavar="N", help="How many images. Default: 60.")] = None,
    seed: Annotated[int | None, _saving(metavar="N", help="Chooses the sample.")] = None,
    include_restricted: Annotated[
        bool, _saving("--include-restricted", help="Also save images that may not be passed on.")
    ] = False,
    **shared: Any,
) -> None:
    """Browse and correct the images' boxes and captions."""
    viewed = mircaps.view(**keywords(locals()))
    if hasattr(viewed, "url"):
        serve(cast("LocalServer", viewed), "The viewer")
    else:
        print(viewed)


def serve(server: "LocalServer", what: str) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is closed as at Ctrl-C
    with server, suppress(KeyboardInterrupt):
        print(f"{what} is at {server.url}\nPress Ctrl-C to stop.", flush=True)
        server.wait()
