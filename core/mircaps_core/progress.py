"""Progress of long work, on standard error."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

from rich import filesize

if TYPE_CHECKING:
    from rich.progress import Progress

Advance = Callable[[int], None]

_SECONDS_BETWEEN_LOG_LINES = 15
_lock = threading.Lock()
_display: "Progress | None" = None


@contextmanager
def progress(description: str, total: int | None, *, in_bytes: bool = False) -> Iterator[Advance]:
    """Yield a function that takes the amount just done. Several threads may each hold a bar.

    A terminal gets a bar that vanishes at the end; a log file gets a line now and then.
    """
    done, logged_at = 0, time.monotonic()

    def amount() -> str:
        show = format_bytes if in_bytes else "{:,}".format
        return show(done) if total is None else f"{show(done)} of {show(total)}"

    with _bar(description, total) if sys.stderr.isatty() else nullcontext() as redraw:

        def advance(step: int) -> None:
            nonlocal done, logged_at
            with _lock:
                done += step
                if redraw:
                    redraw(done, amount())
                elif time.monotonic() - logged_at > _SECONDS_BETWEEN_LOG_LINES:
                    logged_at = time.monotonic()
                    print(f"{description}: {amount()}", file=sys.stderr, flush=True)

        yield advance


def format_bytes(count: float) -> str:
    """`1536000` gives `1.5 MB`."""
    return filesize.decimal(round(count))


@contextmanager
def _bar(description: str, total: int | None) -> Iterator[Callable[[int, str], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    global _display
    with _lock:
        if _display is None:
            label, amount = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[amount]}"))
            columns = (label, BarColumn(), amount, TimeRemainingColumn())
            _display = Progress(*columns, console=Console(stderr=True), transient=True)
            _display.start()
        display = _display
        task = display.add_task(description, total=total, amount="")
    try:
        yield lambda done, text: display.update(task, completed=done, amount=text)
    finally:
        with _lock:
            display.remove_task(task)
            if not display.tasks:
                display.stop()
                _display = None
