"""Near-duplicates across the whole folder, and the near-duplicates of those."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mircaps_core.columns import Column, table_of
from mircaps_core.folder.store import Folder
from mircaps_core.images.duplicates import pairs_among
from mircaps_core.images.fingerprint import FINGERPRINT_BYTES
from mircaps_core.schemas import TABLES

Label = TypeVar("Label")


def duplicate_pairs(folder: Folder) -> pa.Table:
    """The `twins` tables of all sources."""
    tables = (folder.table(source, "twins") for source in folder.manifest.sources)
    return pa.concat_tables([TABLES["twins"].empty_table(), *tables])


def duplicates_of_absent(folder: Folder, absent: pa.Table, sources: Iterable[str]) -> pa.Table:
    """Pairs of near-duplicates between these sources and images of which only `sha256` and `fingerprint` are left."""
    absent = absent.select(TABLES["fingerprints"].names).drop_null()
    held = pa.concat_tables([absent[:0], *(folder.table(source, "fingerprints") for source in sources if len(absent))])
    if not len(held):
        return TABLES["twins"].empty_table()
    pairs = pairs_among(_matrix(absent["fingerprint"]), _matrix(held["fingerprint"]))
    everyone = pa.concat_tables([absent, held])["sha256"]
    return table_of(TABLES["twins"], sha256=everyone.take(pairs[:, 0]), twin=everyone.take(pairs[:, 1]))


def spread(seeds: Mapping[str, Label], pairs: pa.Table) -> dict[str, Label]:
    """Every hash that a chain of near-duplicates links to a seed, with the nearest seed's label. Seeds are included.

    Chains count because, among many look-alikes, each image is paired only with its nearest few.
    """
    neighbours = defaultdict(list)
    for one, other in zip(pairs["sha256"].to_pylist(), pairs["twin"].to_pylist(), strict=True):
        neighbours[one].append(other)
        neighbours[other].append(one)
    reached, queue = dict(seeds), list(seeds)
    for sha256 in queue:
        for duplicate in neighbours.get(sha256, ()):
            if duplicate not in reached:
                reached[duplicate] = reached[sha256]
                queue.append(duplicate)
    return reached


def _matrix(fingerprints: Column) -> NDArray[np.uint8]:
    return np.frombuffer(b"".join(fingerprints.to_pylist()), np.uint8).reshape(-1, FINGERPRINT_BYTES)
