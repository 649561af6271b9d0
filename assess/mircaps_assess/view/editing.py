"""The page's edits. Each is on disk before it is answered; the shards catch up when the user pauses."""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import Any, Literal
from urllib.parse import parse_qs

import msgspec

from mircaps_assess.view.cards import details_of
from mircaps_assess.view.following import LiveIndex
from mircaps_assess.view.grid import GridQuery, Shown
from mircaps_assess.view.server import Query, Refused, Response, decoded, json_response
from mircaps_core.columns import Column, release_memory, texts
from mircaps_core.errors import MircapsError, explained, full_disk_behind
from mircaps_core.folder import history
from mircaps_core.folder.changes import Changes
from mircaps_core.folder.commit import catch_up
from mircaps_core.folder.editing import StaleEdit, edit
from mircaps_core.folder.locks import Busy
from mircaps_core.folder.packing import MOST_IMAGES_AT_ONCE

# Shards are rewritten once nobody touches the page, and the next edit stops that.
# mircaps's own readers do not depend on it.
IDLE_SECONDS = 2.0
_MOST_AT_ONCE = 200_000


class _PageWrite(msgspec.Struct, kw_only=True):
    # What the page shows, so that the answer can bring it as it is afterwards.
    query: str = ""
    id: str | None = None


class _EditRequest(_PageWrite):
    edits: list[dict[str, str]]


class _EditAllRequest(_PageWrite):
    digest: str
    field: Literal["tag", "drop"]
    old: str = ""
    new: str = ""


class _UndoRequest(_PageWrite):
    commit: int


class PageEditor:
    def __init__(self, live: LiveIndex, grid: Callable[[Query], dict[str, Any]]) -> None:
        self._live, self._grid, self._lock = live, grid, threading.Lock()
        self._closing, self._last_touched = threading.Event(), 0.0
        # Runs for as long as the shards are behind.
        self._packer: threading.Thread | None = None
        self._is_behind, self._edit_waits = False, threading.Event()
        # The images of each commit that went straight to the shards.
        self._packed_at_once: dict[int | None, Column] = {}

    def version(self, query: Query) -> Response:
        if "touched" in query:
            self._last_touched = time.monotonic()
        return json_response(self._live.version)

    def edit(self, body: bytes) -> Response:
        asked = decoded(body, _EditRequest, "an edit")
        with self._writing():
            return self._stored(asked, asked.edits, [each.get("id", "") for each in asked.edits])

    def edit_all(self, body: bytes) -> Response:
        asked = decoded(body, _EditAllRequest, "an edit")
        with self._writing():
            ids = self._ids_shown(asked)
            records = ({"id": each, "field": asked.field, "old": asked.old, "new": asked.new} for each in ids)
            return self._stored(asked, records, ids)

    def undo(self, body: bytes) -> Response:
        asked = decoded(body, _UndoRequest, "an edit")
        with self._writing():
            if (images := self._packed_at_once.get(asked.commit)) is not None:
                self._live.make_room(images)
            undone = history.undo(self._live.root, commit=asked.commit, pack=images is not None)
            return self._answer(asked, (undone.commit, undone.changes), {})

    def close(self) -> None:
        self._closing.set()
        try:
            self._catch_up()
        except (MircapsError, OSError) as error:
            logging.getLogger("mircaps").warning(
                "Your edits are saved, and the next mircaps command puts them in the shards. %s", explained(error)
            )

    def _ids_shown(self, asked: _EditAllRequest) -> list[str]:
        shown = Shown(self._live.current(), GridQuery.of(parse_qs(asked.query)))
        if shown.digest != asked.digest:
            raise StaleEdit("The filters now leave others than the page showed. Nothing was changed; look again.")
        if shown.total > _MOST_AT_ONCE:
            raise MircapsError(f"The page edits at most {_MOST_AT_ONCE:,} at once. Narrow the filters.")
        return shown.ids()

    def _stored(self, asked: _PageWrite, records: Iterable[dict[str, str]], ids: list[str]) -> Response:
        images = texts(list({each.partition("#")[0] for each in ids}))
        # For so many, rewriting the shards at once is quicker than showing the edits over them.
        if pack := len(images) > MOST_IMAGES_AT_ONCE:
            self._live.make_room(images)
        summary = edit(records, pack=pack, root=self._live.root)
        if pack:
            self._packed_at_once[summary.commit] = images
        answer = {"commit": summary.commit, "regions": summary.new_regions, "note": _set_aside(summary.changes)}
        return self._answer(asked, (summary.commit, summary.changes), answer)

    def _answer(self, asked: _PageWrite, latest: tuple[int | None, Changes], answer: dict[str, Any]) -> Response:
        """The edit is stored, so nothing that fails here may say otherwise: the page then asks again by itself."""
        self._is_behind = True
        with suppress(MircapsError, OSError):
            index = self._live.current(latest)
            if asked.id and index.image_number(asked.id) is not None:
                answer["details"] = details_of(index, index.find(asked.id))
            else:
                answer["grid"] = self._grid(parse_qs(asked.query))
        return json_response(answer)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        self._edit_waits.set()
        with self._lock:
            self._edit_waits.clear()
            try:
                yield
            except (MircapsError, OSError) as error:
                raise _refusal(error) from None
            finally:
                self._last_touched = time.monotonic()
                if self._is_behind and self._packer is None:
                    self._packer = threading.Thread(target=self._catch_up_when_idle, daemon=False)
                    self._packer.start()

    def _catch_up_when_idle(self) -> None:
        while time.monotonic() - self._last_touched < IDLE_SECONDS and threading.main_thread().is_alive():
            if self._closing.wait(0.1):
                return
        # If this fails, the next edit or `close` tries again.
        with suppress(MircapsError, OSError):
            self._catch_up()
            self._live.current()

    def _catch_up(self) -> None:
        with self._lock:
            self._packer = None
            if self._is_behind:
                release_memory()
                catch_up(self._live.root, until=self._edit_waits)
                self._is_behind = False


def _set_aside(changes: Changes) -> str:
    """Whoever moves or relabels a box does not expect to lose anything."""
    lost = {kind: count for kind, count in changes.removed.items() if kind in ("region captions", "masks")}
    if not (lost and "boxes" in changes.changed):
        return ""
    return f"{Changes(removed=lost)} Captions and masks belong to the box as it was. Undo brings them back."


def _refusal(error: Exception) -> Refused:
    """In words for someone who has a page before them, not a file or a command."""
    if full_disk_behind(error):
        return Refused(HTTPStatus.INSUFFICIENT_STORAGE, "The disk is full. Free some space, and save again.")
    if isinstance(error, Busy):
        return Refused(HTTPStatus.SERVICE_UNAVAILABLE, "Another mircaps command is storing its work. Try again.")
    status = HTTPStatus.CONFLICT if isinstance(error, StaleEdit) else HTTPStatus.BAD_REQUEST
    return Refused(status, re.sub(r"^Edit \d+: ", "", str(error)))
