"""`view`."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mircaps_cli.options import RootOption, in_panel
from mircaps_core.errors import MircapsError

if TYPE_CHECKING:
    from mircaps_assess.view.server import LocalServer

app = typer.Typer()

PortOption = Annotated[
    int, typer.Option(metavar="N", help="The port on 127.0.0.1. Default: any free one.", show_default=False)
]
BrowserOption = Annotated[bool, typer.Option("--browser/--no-browser", help="Open the page.")]


_saving = in_panel("Saving a sample")


@app.command()
def view(
    port: PortOption = 0,
    browser: BrowserOption = True,
    html: Annotated[Path | None, _saving(metavar="FILE", help="Save a sample as one page, and serve nothing.")] = None,
    sample: Annotated[int | None, _saving(metavar="N", help="How many images. Default: 60.")] = None,
    seed: Annotated[int | None, _saving(metavar="N", help="Chooses the sample.")] = None,
    source: Annotated[list[str] | None, _saving(metavar="NAME", help="Only this source. Repeatable.")] = None,
    split: Annotated[list[str] | None, _saving(metavar="NAME", help="Only this split. Repeatable.")] = None,
    category: Annotated[list[str] | None, _saving(metavar="NAME", help="Only images with one. Repeatable.")] = None,
    domain: Annotated[str | None, _saving(metavar="NAME", help="general or cctv.")] = None,
    license: Annotated[list[str] | None, _saving(metavar="SPDX", help="A licence, or commercial. Repeatable.")] = None,
    search: Annotated[str | None, _saving(metavar="WORDS", help="Only images with such a caption.")] = None,
    include_restricted: Annotated[
        bool, _saving("--include-restricted", help="Also save images that may not be passed on.")
    ] = False,
    root: RootOption = None,
) -> None:
    """Browse the images with their boxes, masks and captions."""
    from mircaps_assess.view import save_html, view

    choices: dict[str, Any] = {"sample": sample, "seed": seed, "sources": source, "splits": split}
    choices |= {"categories": category, "domain": domain, "license": license, "search": search}
    given = {name: value for name, value in choices.items() if value is not None}
    if html is None:
        if given or include_restricted:
            raise MircapsError("These options choose what --html saves. Add --html FILE, or filter in the page itself.")
        serve(view(root, port=port, browser=browser), "The viewer")
        return
    saved = save_html(html, root, include_restricted=include_restricted, **given)
    print(f"Saved {saved.images:,} of {saved.matching:,} images in {saved.path}")
    if saved.withheld:
        print(f"Restricted, and so left out of the draw: {saved.withheld:,}. See --include-restricted.")
    if saved.unreadable:
        print(f"Saved without their pixels, which cannot be read: {len(saved.unreadable):,}. Run: mircaps verify")


def serve(server: "LocalServer", what: str) -> None:
    with server, suppress(KeyboardInterrupt):
        print(f"{what} is at {server.url}\nPress Ctrl-C to stop.", flush=True)
        server.wait()
