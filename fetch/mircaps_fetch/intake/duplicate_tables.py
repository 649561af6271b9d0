"""Keeping a source's fingerprints, and its near-duplicates among all sources, up to date."""

from collections.abc import Iterator, Mapping
from itertools import islice

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mircaps_core.columns import Column, is_in, positions, release_memory, table_of, texts
from mircaps_core.folder.store import FINGERPRINTS_PER_GROUP, Folder
from mircaps_core.images.duplicates import pairs_among
from mircaps_core.images.fingerprint import FINGERPRINT_BYTES
from mircaps_core.schemas import TABLES


def add_fingerprints(folder: Folder, source: str, hashes: Column, new: Mapping[str, bytes]) -> None:
    """Make the stored fingerprints those of `hashes`, the `new` ones last."""
    held = folder.table(source, "fingerprints", ["sha256"])["sha256"]
    staying = is_in(held, hashes) & ~is_in(held, texts(list(new)))

    def pieces() -> Iterator[pa.Table]:
        start = 0
        for batch in folder.row_groups(source, "fingerprints"):
            yield batch.filter(staying[start : (start := start + len(batch))])
        items = iter(new.items())
        while some := dict(islice(items, FINGERPRINTS_PER_GROUP)):
            yield table_of(TABLES["fingerprints"], sha256=list(some), fingerprint=list(some.values()))

    if new or not staying.all():
        folder.set_table(source, "fingerprints", pieces())


def update_duplicates(folder: Folder, source: str, hashes: Column, new_count: int) -> list[tuple[int, int]]:
    """Store the near-duplicates, anywhere in the folder, of the images whose fingerprints were just added.

    `hashes` are those of all the source's images; returns the near-duplicates among them, as pairs of positions.
    """
    duplicates = folder.table(source, "twins")
    if new_count:
        release_memory()
        owners, prints = _fingerprints(
            folder, [*(other for other in folder.manifest.sources if other != source), source]
        )
        pairs = pairs_among(prints[-new_count:], prints[:-new_count])
        pairs = (pairs - new_count) % len(prints)
        found = table_of(TABLES["twins"], sha256=owners.take(pairs[:, 0]), twin=owners.take(pairs[:, 1]))
        duplicates = pa.concat_tables([duplicates, found])
    # A pair is stored with the image that came later, and leaves with it.
    duplicates = duplicates.filter(is_in(duplicates["sha256"], hashes))
    folder.set_table(source, "twins", duplicates)
    pairs = np.column_stack([positions(duplicates[name], hashes) for name in ("sha256", "twin")])
    return [(first, second) for first, second in pairs[(pairs >= 0).all(axis=1)].tolist()]


def _fingerprints(folder: Folder, sources: list[str]) -> tuple[Column, NDArray[np.uint8]]:
    count = sum(folder.source(source).tables["fingerprints"].rows for source in sources)
    prints = np.empty((count, FINGERPRINT_BYTES), np.uint8)
    owners, filled = [], 0
    for source in sources:
        for batch in folder.row_groups(source, "fingerprints"):
            rows = np.frombuffer(b"".join(batch["fingerprint"].to_pylist()), np.uint8)
            prints[filled : (filled := filled + len(batch))] = rows.reshape(len(batch), -1)
            owners += batch["sha256"].chunks
    release_memory()
    return pa.chunked_array(owners, pa.string()), prints
