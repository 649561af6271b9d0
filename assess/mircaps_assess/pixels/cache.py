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


class KnownValues:
    """What a cache file contained when it was opened: records of fixed size, each `width` numbers and a key."""

    def __init__(self, path: Path, width: int, kind: DTypeLike = np.float64) -> None:
        self._record = np.dtype([("value", kind, (width,)), ("key", "<u8")])
        # A kill or a full disk may have torn the last record.
        records = np.fromfile(path, self._record, path.stat().st_size // self._record.itemsize)
        order = np.argsort(records["key"])
        self._keys, self._values = records["key"][order], records["value"][order]

    def get(self, keys: Keys) -> tuple[NDArray[Any], Mask]:
        """A row of numbers for each key, and which of the rows were found. The others are zero."""
        values = np.zeros((len(keys), *self._values.shape[1:]), self._values.dtype)
        at = sorted_positions(keys, self._keys)
        found = at >= 0
        values[found] = self._values[at[found]]
        return values, found


class Cache(KnownValues):
    """The same, open for adding. The file only grows, so a kill loses little."""

    def __init__(self, path: Path, width: int, kind: DTypeLike = np.float64) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("ab")
        super().__init__(path, width, kind)
        self._file.truncate(len(self._keys) * self._record.itemsize)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def put(self, keys: Keys, values: ArrayLike) -> None:
        records = np.empty(len(keys), self._record)
        records["key"], records["value"] = keys, values
        self._file.write(records.tobytes())
