"""`mircaps view`."""

import ctypes
import os
import platform
import shlex
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any, Unpack
from urllib.parse import urlencode

import pyarrow as pa

from mircaps_assess.report import with_restricted_images
from mircaps_assess.view.cards import captions_by_id, details_of, grid_page, sets_to_compare
from mircaps_assess.view.editing import PageEditor
from mircaps_assess.view.following import LiveIndex
from mircaps_assess.view.grid import GridQuery, Shown
from mircaps_assess.view.index import KEYWORDS
from mircaps_assess.view.pixels import WHOLE, Window, as_jpeg
from mircaps_assess.view.saving import SavedSample, save_html, viewer_page
from mircaps_assess.view.server import (
    LocalServer,
    Query,
    Refused,
    Response,
    Site,
    html_response,
    jpeg_response,
    json_response,
    parameter,
)
from mircaps_core.arguments import File, FilterKeywords, with_keywords
from mircaps_core.assessment import assessment_dir, assessment_path
from mircaps_core.chosen import Filters
from mircaps_core.errors import MircapsError
from mircaps_core.folder.commit import open_folder
from mircaps_core.folder.manifest import FORMAT_VERSION
from mircaps_core.folder.packing import rows_of_images
from mircaps_core.folder.store import Root, read_folder
from mircaps_core.schemas import DOMAINS

# The longest side and the JPEG quality of each size that the page asks for.
_SIZES = {"crop": (224, 85), "card": (480, 82), "full": (4096, 92)}
_IDS_FILE = "ids.txt"
_M_ARENA_MAX = -8


@with_keywords
def view(
    root: Root = None,
    *,
    port: int = 0,
    browser: bool = True,
    read_only: bool = False,
    search: str = "",
    compare: Sequence[str] | None = None,
    html: File | None = None,
    sample: int | None = None,
    seed: int | None = None,
    include_restricted: bool = False,
    **chosen: Unpack[FilterKeywords],
) -> LocalServer | SavedSample:
    """Browse and correct the dataset in a browser, or save a sample of it as one page.

    Without `html` it serves in the background, and the result has `url`, `wait()` and `close()`.

    Args:
        root: The dataset folder; by default `MIRCAPS_ROOT`, or `./mircaps`.
        port: The port on 127.0.0.1; by default any free one.
        browser: Open the page, if this machine has a screen.
        read_only: Offer no editing.
        search: Start with this search; with `html`, save only what it finds.
        compare: Two caption sets to show side by side. `imported` stands for the captions that came with the images.
        html: Save a random sample of the chosen images in this file, which needs no server, and serve nothing.
        sample: How many images to save: 60 by default, and at most 1,000.
        seed: Chooses them.
        include_restricted: Also save images that may not be passed on.
    """
    if html is not None:
        given: dict[str, Any] = {
            name: value for name, value in {"sample": sample, "seed": seed}.items() if value is not None
        }
        return save_html(
            html, root, search=search, compare=compare, include_restricted=include_restricted, **given, **chosen
        )
    if (sample, seed, include_restricted) != (None, None, False):
        raise MircapsError("--sample, --seed and --include-restricted choose what --html saves. Add --html FILE.")
    folder, filters = (read_folder if read_only else open_folder)(root), Filters(root, **chosen)
    start = urlencode({"q": search} if search else {}), urlencode(sets_to_compare(folder, compare))
    # The captions of a set by itself are shown without edits.
    editable = not (read_only or filters.caption_set) and os.access(folder.root, os.W_OK)
    _reuse_freed_memory()
    site = _ViewerSite(LiveIndex(folder, filters), "&".join(filter(None, start)), editable)
    return LocalServer(site.routes(), port, browser=browser)


def _reuse_freed_memory() -> None:
    """Arrow's allocator, and glibc's for each thread, would each keep what they freed: a fifth of the viewer's peak."""
    if "ARROW_DEFAULT_MEMORY_POOL" not in os.environ:
        pa.set_memory_pool(pa.system_memory_pool())
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


class _ViewerSite:
    def __init__(self, live: LiveIndex, start: str, editable: bool) -> None:
        self._live, self._start, self._editable = live, start, editable
        live.read_ahead()

    def routes(self) -> Site:
        answers = {"grid": self.grid, "details": self.details, "compare": self.compare, "commands": self.commands}
        reads = {
            **{name: lambda query, answer=answer: json_response(answer(query)) for name, answer in answers.items()},
            "": self.page,
            "image": self.image,
            "report": self.report,
            "ids": lambda query: json_response(Shown(self._live.current(), GridQuery.of(query)).ids()),
            "version": lambda _: json_response(self._live.version),
        }
        if not self._editable:
            return Site(reads)
        editor = PageEditor(self._live, self.grid)
        reads["version"] = editor.version
        writes = {"edit": editor.edit, "edit-all": editor.edit_all, "undo": editor.undo}
        return Site(reads, writes, largest_body=1 << 18, on_close=editor.close)

    def page(self, _: Query) -> Response:
        data = {"editable": self._editable, "start": self._start}
        notice = shlex.join(self._live.filters.options("…")) or "read-only" * (not self._editable)
        return html_response(viewer_page(self._live.current().folder, "served.js", notice, data))

    def grid(self, query: Query) -> dict[str, Any]:
        # Taken first, so that the page hears of a change that comes while this is made.
        version, index = self._live.version, self._live.current()
        return grid_page(index, query) | {
            "version": version,
            "report": assessment_path(index.folder).is_file(),
            "upgrading": index.folder.manifest.mircaps_format_version != FORMAT_VERSION,
        }

    def details(self, query: Query) -> dict[str, Any]:
        index = self._live.current()
        return details_of(index, index.find(parameter(query, "id")))

    def compare(self, query: Query) -> list[dict[str, Any]]:
        index, image_ids = self._live.current(), query.get("id", [])
        return [
            captions_by_id(index, rows_of_images(index.folder, image_ids, name)) for name in query.get("set", [])[:2]
        ]

    def commands(self, query: Query) -> dict[str, str]:
        """What `export` and `load_dataset` take to choose the same. What no filter can say goes by ids."""
        asked, base = GridQuery.of(query), self._live.filters
        given: dict[str, Any] = {KEYWORDS[name]: values for name, values in asked.facets.items() if name in KEYWORDS}
        if set(given.get("domain", ())) >= set(DOMAINS):  # the option takes only one
            del given["domain"]
        narrows = all(set(values) <= set(getattr(base, name) or values) for name, values in given.items())
        if asked.search.strip() or asked.bounded or "has" in asked.facets or not narrows:
            given = {name: value for name, value in base.keywords.items() if name not in KEYWORDS.values()}
            chosen = Filters(**given).but(ids=[_IDS_FILE])
        else:
            chosen = base.but(**given)
        keywords = {name: list(value) if isinstance(value, tuple) else value for name, value in chosen.keywords.items()}
        keywords |= {"ids": _IDS_FILE} if chosen.ids else {}
        keywords |= {"split": "+".join(chosen.split)} if chosen.split else {}
        root = [] if base.root is None else ["--root", str(self._live.root)]
        keywords |= {"root": root[1]} if root else {}
        index = self._live.current()
        shown = Shown(index, asked)
        captioned = shown.regions and (shown.chosen & index.captioned_regions).any()
        arguments = [repr("region" if captioned else "image"), *(f"{key}={value!r}" for key, value in keywords.items())]
        notes = [f"They need {_IDS_FILE}, which the button saves."] * bool(chosen.ids)
        if shown.regions and (shown.chosen & ~index.captioned_regions).any():
            notes.append("The region config has only regions with a caption; the image config has every box.")
        if leaks := shown.leaks:
            notes.append(f"export leaves out the {leaks:,} with a near-duplicate in train, unless given --keep-leaks.")
        options = chosen.options(_IDS_FILE) + ["--only-categories"] * (asked.regions and bool(chosen.categories))
        return {
            "command": shlex.join(["mircaps", "export", "coco", "exported", *options, *root]),
            "python": f"mircaps.load_dataset({', '.join(arguments)})",
            "note": " ".join(["caption, assess, train, publish and the others take the same options.", *notes]),
        }

    def image(self, query: Query) -> Response:
        index = self._live.current()
        part, image, _ = index.find(parameter(query, "id"))
        side, quality = _SIZES.get(parameter(query, "size"), _SIZES["full"])
        return jpeg_response(as_jpeg(index.folder, part.paths[image].as_py(), side, quality, _window(query)))

    def report(self, _: Query) -> Response:
        if not assessment_path(folder := self._live.current().folder).is_file():
            raise Refused(HTTPStatus.NOT_FOUND, "There is no report yet. Run: mircaps assess")
        return html_response(with_restricted_images(assessment_dir(folder)).replace("<body", "<body data-served", 1))


def _window(query: Query) -> Window:
    if "window" not in query:
        return WHOLE
    try:
        left, top, right, bottom = map(float, parameter(query, "window").split(","))
        if 0 <= left <= right - 1e-6 and 0 <= top <= bottom - 1e-6 and max(right, bottom) <= 1:
            return left, top, right, bottom
    except ValueError:
        pass
    raise Refused(HTTPStatus.BAD_REQUEST, "A window is its left, top, right and bottom, each from 0 to 1.")
