"""Keeping memory flat however many threads work on however large images."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from mircaps_core.folder.files import read_small
from mircaps_core.images.reading import Pixels, decode, peek_header

# Measuring takes about 10 bytes a pixel. One image of 7200 x 10800 fits, but not two.
MOST_PIXELS_AT_ONCE = 80_000_000
_LARGEST_REUSED_BLOCK = 30_000_000

_turn = threading.Lock()
_freed = threading.Condition()
_pixels_in_use = 0


@contextmanager
def room_for(pixels: int) -> Iterator[None]:
    """Wait until the image fits beside those that other threads hold. One over the whole budget runs alone."""
    global _pixels_in_use
    with _turn, _freed:
        _freed.wait_for(lambda: not _pixels_in_use or _pixels_in_use + pixels <= MOST_PIXELS_AT_ONCE)
        _pixels_in_use += pixels
    try:
        yield
    finally:
        with _freed:
            _pixels_in_use -= pixels
            _freed.notify_all()


@contextmanager
def opened(path: str) -> Iterator[Pixels]:
    """The decoded image, once there is room for it."""
    data = read_small(path)
    header = peek_header(data)
    with room_for(header.width * header.height):
        yield decode(data)


def reuse_freed_memory() -> None:
    """Make glibc keep freed arrays for the next image, which halves the time of the plain measures.

    It returns them to the system, and faults them in again, until it has once freed a larger block.
    """
    np.empty(_LARGEST_REUSED_BLOCK, np.uint8)
