"""Near-duplicates across the whole folder: the stored pairs, their groups, and the leaks that they cause."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mircaps_core.columns import Column, is_in, positions, release_memory, table_of, texts
from mircaps_core.folder.edits import dropped_images
from mircaps_core.folder.in_use import shown_images
from mircaps_core.folder.store import ROWS_PER_TABLE_GROUP, Folder, digest
from mircaps_core.images.duplicates import pairs_among
from mircaps_core.images.fingerprint import FINGERPRINT_BYTES, fingerprint_matrix
from mircaps_core.schemas import TABLES

Label = TypeVar("Label")


def duplicate_pairs(folder: Folder) -> pa.Table:
    """The `twins` tables of all sources."""
    return folder.of_all_sources("twins")


def duplicates_of_absent(folder: Folder, absent: pa.Table, sources: Iterable[str]) -> pa.Table:
    """Pairs of near-duplicates between these sources and images of which only `sha256` and `fingerprint` are left."""
    absent = absent.select(TABLES["fingerprints"].names).drop_null()
    existing = pa.concat_tables(
        [absent[:0], *(folder.table(source, "fingerprints") for source in sources if len(absent))]
    )
    if not len(existing):
        return TABLES["twins"].empty_table()
    pairs = pairs_among(fingerprint_matrix(absent["fingerprint"]), fingerprint_matrix(existing["fingerprint"]))
    everyone = pa.concat_tables([absent, existing])["sha256"]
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


def add_fingerprints(folder: Folder, source: str, hashes: Column, new: Mapping[str, bytes]) -> None:
    """Make the stored fingerprints those of `hashes`, the `new` ones last."""
    existing = folder.table(source, "fingerprints", ["sha256"])["sha256"]
    staying = is_in(existing, hashes) & ~is_in(existing, texts(list(new)))

    def pieces() -> Iterator[pa.Table]:
        start = 0
        for batch in folder.row_groups(source, "fingerprints"):
            yield batch.filter(staying[start : (start := start + len(batch))])
        items = iter(new.items())
        while some := dict(islice(items, ROWS_PER_TABLE_GROUP)):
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


def leaking_images(folder: Folder) -> dict[str, Column]:
    """For each source, the hashes of its held-out images that have a near-duplicate in any source's training split."""
    sources = folder.manifest.sources
    if not sources:
        return {}
    images = {source: shown_images(folder, source, ["sha256", "split"]) for source in sources}
    everything = pa.concat_tables(images.values())
    trained = everything["sha256"].filter(pc.equal(everything["split"], "train"))
    pairs = duplicate_pairs(folder)
    seen = [*trained.chunks, *(chunk for source in sources for chunk in folder.table(source, "leaks")[0].chunks)]
    for one, other in (("sha256", "twin"), ("twin", "sha256")):
        seen += pairs[one].filter(is_in(pairs[other], trained)).chunks
    held_out = everything["sha256"].filter(pc.not_equal(everything["split"], "train"))
    leaking = held_out.filter(is_in(held_out, pa.chunked_array(seen, pa.string())))
    return {
        source: own["sha256"].filter(pc.and_(pc.not_equal(own["split"], "train"), is_in(own["sha256"], leaking)))
        for source, own in images.items()
    }


def update_leaks(folder: Folder) -> None:
    """Store `leaking_images`, unless nothing has changed that they depend on."""

    def made_from(source: str) -> object:
        dropped = dropped_images(folder.table(source, "edits", ["sha256", "box", "dropped"]))["sha256"]
        return source, [folder.stored(source, name) for name in ("images", "twins", "leaks")], dropped.to_pylist()

    wanted = digest(list(map(made_from, sorted(folder.manifest.sources))))
    if folder.manifest.leaks_from != wanted:
        for source, leaking in leaking_images(folder).items():
            folder.set_table(source, "leaking", table_of(TABLES["leaking"], sha256=leaking))
            folder.source(source).leaks = len(leaking)
        folder.manifest.leaks_from = wanted


def _fingerprints(folder: Folder, sources: list[str]) -> tuple[Column, NDArray[np.uint8]]:
    count = sum(folder.source(source).tables["fingerprints"].rows for source in sources)
    prints = np.empty((count, FINGERPRINT_BYTES), np.uint8)
    owners, filled = [], 0
    for source in sources:
        for batch in folder.row_groups(source, "fingerprints"):
            prints[filled : (filled := filled + len(batch))] = fingerprint_matrix(batch["fingerprint"])
            owners += batch["sha256"].chunks
    release_memory()
    return pa.chunked_array(owners, pa.string()), prints
