"""An image's fingerprint: a thumbnail from which near-duplicates are found without opening the image again.

Dataset folders keep fingerprints for ever, so the layout is frozen: 32 x 32 bytes of luma, then 8 x 8 of Cb and
8 x 8 of Cr (full-range BT.601, as in JPEG), each row by row, with the image stretched to a square.
"""

import numpy as np
from numpy.typing import NDArray

from mircaps_core.columns import Column

LUMA_SIDE = 32
CHROMA_SIDE = 8
FINGERPRINT_BYTES = LUMA_SIDE**2 + 2 * CHROMA_SIDE**2

_SAMPLES_PER_CELL = 8
# Midpoints of 256 equal steps, in 512ths of a side, ordered so that adding whole slabs adds up each cell.
_MIDPOINTS = np.arange(1, 2 * LUMA_SIDE * _SAMPLES_PER_CELL, 2).reshape(LUMA_SIDE, _SAMPLES_PER_CELL).T.copy()


def fingerprint(rgb: NDArray[np.uint8]) -> bytes:
    """The `FINGERPRINT_BYTES` bytes of an upright height x width x 3 image, the same on every machine."""
    height, width, _ = rgb.shape
    rows, columns = _MIDPOINTS * height >> 9, _MIDPOINTS * width >> 9
    # Reading whole rows is only quick along memory, so a turned or mirrored view is read as it is stored.
    turned = abs(rgb.strides[0]) < abs(rgb.strides[1])
    if turned:
        rgb, rows, columns = rgb.transpose(1, 0, 2), columns, rows
    if rgb.strides[1] < 0:
        rgb, columns = rgb[:, ::-1], rgb.shape[1] - 1 - columns

    bands = rgb[rows].sum(axis=0, dtype=np.uint16).reshape(LUMA_SIDE, -1)
    cells = bands.T[3 * columns[:, None] + np.arange(3)[:, None]].sum(axis=0, dtype=np.int32)
    red, green, blue = cells if turned else cells.transpose(0, 2, 1)

    luma = 77 * red + 150 * green + 29 * blue
    block = LUMA_SIDE // CHROMA_SIDE
    differences = np.stack([blue, red]) - (luma >> 8)
    differences = differences.reshape(2, CHROMA_SIDE, block, LUMA_SIDE).sum(axis=2).reshape(2, -1, block).sum(axis=2)
    chroma = np.minimum(128 + ((differences * [[144], [182]] + (1 << 17)) >> 18), 255)
    return bytes(((luma + (1 << 13)) >> 14).astype(np.uint8).tobytes() + chroma.astype(np.uint8).tobytes())


def fingerprint_matrix(column: Column) -> NDArray[np.uint8]:
    """A column of fingerprints as an array with a row for each."""
    return np.frombuffer(b"".join(column.to_pylist()), np.uint8).reshape(-1, FINGERPRINT_BYTES)
