"""`mircaps view`."""

import threading
from contextlib import suppress
from typing import Any

from mircaps_assess.view.details import details_of
from mircaps_assess.view.grid import PAGE_SIZE, grid_page, path_of
from mircaps_assess.view.index import ImageIndex
from mircaps_assess.view.pages import assemble
from mircaps_assess.view.pixels import as_jpeg
from mircaps_assess.view.server import (
    LocalServer,
    Query,
    Response,
    Site,
    html_response,
    jpeg_response,
    json_response,
    parameter,
)
from mircaps_core.assessment import assessment_path
from mircaps_core.columns import release_memory
from mircaps_core.errors import MircapsError
from mircaps_core.folder.commit import open_folder
from mircaps_core.folder.store import MANIFEST, Folder, Root, read_folder
from mircaps_core.images.drawing import PALETTE

THUMBNAIL_SIDE, _FULL_SIDE = 480, 4096


def view(root: Root = None, *, port: int = 0, browser: bool = True) -> LocalServer:
    """Start the viewer in the background. The result has its `url`, `wait()` and `close()`.

    Args:
        root: The dataset folder; by default `MIRCAPS_ROOT`, or `./mircaps`.
        port: The port on 127.0.0.1; by default any free one.
        browser: Open the page, if this machine has a screen.
    """
    viewer = _Viewer(open_folder(root))
    reads = {"": viewer.page, "grid": viewer.grid, "details": viewer.details, "image": viewer.image}
    return LocalServer(Site(reads), port, browser=browser)


def viewer_page(folder: Folder, source_script: str, data: dict[str, Any]) -> str:
    """`source_script` tells the page where its images come from."""
    sample = any(entry.kind == "sample" for entry in folder.manifest.sources.values())
    data = {"name": folder.root.name, "demo": sample, "palette": PALETTE, "pageSize": PAGE_SIZE, **data}
    scripts = [source_script, "stage.js", "details.js", "filters.js", "viewer.js"]
    return assemble("mircaps_assess.view", "viewer.html", ["viewer.css"], scripts, data)


class _Viewer:
    def __init__(self, folder: Folder) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._state: list[object] = []
        self._index: ImageIndex | None = None
        self._current()

    def page(self, _: Query) -> Response:
        return html_response(viewer_page(self._current().folder, "served.js", {}))

    def grid(self, query: Query) -> Response:
        return json_response(grid_page(self._current(), query))

    def details(self, query: Query) -> Response:
        index = self._current()
        return json_response(details_of(index, index.number_of(parameter(query, "id"))))

    def image(self, query: Query) -> Response:
        index = self._current()
        path = path_of(index, index.number_of(parameter(query, "id")))
        side, quality = (THUMBNAIL_SIDE, 82) if "small" in query else (_FULL_SIDE, 92)
        return jpeg_response(as_jpeg(index.folder, path, side, quality))

    def _current(self) -> ImageIndex:
        """The index, made anew when another command has changed the rows or assessed them."""
        with self._lock:
            paths = (self._folder.root / MANIFEST, assessment_path(self._folder))
            state: list[object] = [(stat.st_ino, stat.st_mtime_ns) for stat in (p.stat() for p in paths if p.exists())]
            if self._index is None or state != self._state:
                self._index = None  # frees its memory first
                self._index, self._state = ImageIndex(read_folder(self._folder.root)), state
                threading.Thread(target=self._prepare_search, args=(self._index,)).start()
            return self._index

    def _prepare_search(self, index: ImageIndex) -> None:
        """Index the captions while the user looks at the first page. A search that meets a fault reports it."""
        with suppress(MircapsError, OSError):
            for block in index.blocks:
                if index is self._index and threading.main_thread().is_alive():
                    block.content()
        release_memory()
