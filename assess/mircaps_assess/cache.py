"""Results kept between runs, under keys made from content, so that none can go stale."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from xxhash import xxh3_64_intdigest

from mircaps_core.boxes import Keys
from mircaps_core.columns import Mask, sorted_positions


def keys_of(texts: Iterable[str]) -> Keys:
    return np.fromiter((xxh3_64_intdigest(text.encode(errors="surrogatepass")) for text in texts), np.uint64)


class Cache:
    """A file of fixed-size records, each a key and `width` numbers. It only grows, so a kill loses little.

    `get` knows what the file contained when it was opened.
    """

    def __init__(self, path: Path, width: int, kind: DTypeLike = np.float64) -> None:
        self._record = np.dtype([("value", kind, (width,)), ("key", "<u8")])
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("ab")
        # A kill or a full disk may have torn the last record.
        count = path.stat().st_size // self._record.itemsize
        self._file.truncate(count * self._record.itemsize)
        records = np.fromfile(path, self._record, count)
        order = np.argsort(records["key"])
        self._keys, self._values = records["key"][order], records["value"][order]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def get(self, keys: Keys) -> tuple[NDArray[Any], Mask]:
        """A row of numbers for each key, and which of the rows were found. The others are zero."""
        values = np.zeros((len(keys), *self._values.shape[1:]), self._values.dtype)
        at = sorted_positions(keys, self._keys)
        found = at >= 0
        values[found] = self._values[at[found]]
        return values, found

    def put(self, keys: Keys, values: ArrayLike) -> None:
        records = np.empty(len(keys), self._record)
        records["key"], records["value"] = keys, values
        self._file.write(records.tobytes())
