"""Which rows go into which shard and row group. No image is read here."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from xxhash import xxh3_64_intdigest

from mircaps_card.publishing.clearance import Clearance, quotes_withheld
from mircaps_core.chosen import Filters
from mircaps_core.columns import (
    Indices,
    Mask,
    is_in,
    numbers,
    positions,
    python_values,
    texts,
)
from mircaps_core.errors import MircapsError
from mircaps_core.folder.store import Folder
from mircaps_core.published import is_composed, restricted_name
from mircaps_core.report import Report
from mircaps_core.schemas import CONFIGS, IMAGE, SPLITS

SHARD_BYTES = 128_000_000
GROUPS_PER_SHARD = 4
_PLACES = 1 << 24


class LocalShard(NamedTuple):
    config: str
    split: str
    digest: str
    rows: int
    open: Callable[[], AbstractContextManager[pq.ParquetFile]]


@dataclass(frozen=True)
class ShardPlan:
    path: str
    config: str
    # The local shards of one source, config and split, and the chosen rows, counted through all of them.
    files: tuple[LocalShard, ...]
    rows: Indices
    # For each chosen row: its row in the source's `images` table, and the bytes of its image or crop.
    images: Indices
    sizes: Indices
    # Where each row group starts among the chosen rows, and the last one ends.
    groups: list[int]
    weight: int


def plan_source(
    clearance: Clearance, source: str, images: pa.Table, shard_bytes: int, report: Report
) -> list[ShardPlan]:
    """`images` is `Clearance.images(source)`."""
    plans: list[ShardPlan] = []
    folder, chosen = clearance.folder, clearance.chosen
    local = list(_chosen_shards(chosen, source) if chosen else _stored_shards(folder, source))
    for config, split in product(CONFIGS, SPLITS):
        if files := tuple(shard for shard in local if (shard.config, shard.split) == (config, split)):
            rows = _LocalRows(folder, source, config, files, images, report)
            plans += rows.plans(config, split, rows.is_open & rows.is_wanted, shard_bytes)
            plans += rows.plans(restricted_name(config), split, ~rows.is_open & rows.is_wanted, shard_bytes)
    return plans


def _stored_shards(folder: Folder, source: str) -> Iterator[LocalShard]:
    for config in CONFIGS:
        for name, shard in folder.manifest.shards(config):
            if name == source:
                file = shard.file
                yield LocalShard(config, shard.split, file.sha256, file.rows, partial(folder.parquet, file))


def _chosen_shards(chosen: Filters, source: str) -> Iterator[LocalShard]:
    """The chosen rows, as shards in memory. They hold paths, so they are small."""
    for part in chosen.parts(IMAGE.schema.names, source):
        for config, declared in CONFIGS.items():
            rows = part.rows if declared is IMAGE else chosen.beside(part, config, declared.schema.names)
            if declared.of_regions and chosen.categories:
                rows = rows.filter(is_in(rows["category"], texts(chosen.categories)))
            if len(rows):
                pq.write_table(rows, sink := pa.BufferOutputStream(), row_group_size=1000, compression="zstd")
                key = str(xxh3_64_intdigest(content := sink.getvalue()))
                yield LocalShard(config, part.shard.split, key, len(rows), partial(pq.ParquetFile, content))


def stable_cuts(weights: Indices, priorities: Indices, most: int) -> list[int]:
    """Bounds of runs that weigh at most `most`, unless they are one item, and mostly over a quarter of it.

    A heavy run is cut in its middle half, before the item of the lowest priority. So when items come, go or change
    their weight, cuts elsewhere nearly always stay.
    """
    before = np.concatenate([[0], np.cumsum(weights)])

    def cuts(start: int, end: int) -> Iterator[int]:
        weight = before[end] - before[start]
        if weight > most and end - start > 1:
            window = np.searchsorted(before, before[start] + np.array([0.25, 0.75]) * weight)
            low, high = window.clip(start + 1, end - 1).tolist()
            cut = low + int(priorities[low : high + 1].argmin())
            yield from (*cuts(start, cut), cut, *cuts(cut, end))

    return [0, *cuts(0, len(weights)), len(weights)]


def file_size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        raise MircapsError(f"{path} is missing, so nothing was published. Run: mircaps verify") from None


class _LocalRows:
    """A few numbers for each local row of one source, config and split."""

    def __init__(
        self,
        folder: Folder,
        source: str,
        config: str,
        files: tuple[LocalShard, ...],
        images: pa.Table,
        report: Report,
    ) -> None:
        self._source, self._files, self._images = source, files, images
        is_open, boxless = numbers(images["restriction"].is_null()), numbers(images["boxless"])
        owners, sizes, wanted = [], [], []
        for shard in files:
            with shard.open() as file:
                rows = file.read(["image_id", "image.path", *(["caption", "method"] * CONFIGS[config].woven)])
            own = positions(rows["image_id"], images["image_id"])
            paths = pc.struct_field(rows["image"], "path").filter(is_open[own])
            size = np.zeros(len(rows), np.int64)
            size[is_open[own]] = np.fromiter(map(file_size, python_values(paths)), np.int64, len(paths))
            owners.append(own)
            sizes.append(size)
            wanted.append(_publishable(rows, is_open[own], boxless[own], report) if CONFIGS[config].woven else own >= 0)
        self._owners, self._sizes = np.concatenate(owners), np.concatenate(sizes)
        self.is_open: Mask = is_open[self._owners]
        self.is_wanted: Mask = np.concatenate(wanted)
        # Text counts as a constant, so that new captions never move an image to another shard or row group.
        self._weights = self._sizes + CONFIGS[config].text_bytes
        if config == "image":
            for row in np.flatnonzero(self.is_open & numbers(images["deep"])[self._owners]).tolist():
                self._weights[row] += file_size(f"{folder.images_dir(source)}/{images['file_name'][self._owners[row]]}")

    def plans(self, config: str, split: str, chosen: Mask, shard_bytes: int) -> list[ShardPlan]:
        rows = np.flatnonzero(chosen)
        if not len(rows):
            return []
        owners = self._owners[rows]
        # The regions of one image stay together.
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        weights, offsets = np.add.reduceat(self._weights[rows], starts), np.append(starts, len(rows))
        ids = self._images["image_id"].take(owners[starts]).to_pylist()
        priorities = np.array([_hash(f"cut {image_id}") for image_id in ids], np.int64)
        runs = sorted(pairwise(stable_cuts(weights, priorities, shard_bytes)), key=lambda run: _hash(ids[run[0]]))
        plans = []
        for rank, (start, end) in enumerate(runs):
            # Names sort each source's shards evenly through the split, and those of one source out of id order.
            place = (rank * _PLACES + _hash(self._source) % _PLACES) // len(runs)
            groups = stable_cuts(weights[start:end], priorities[start:end], shard_bytes // GROUPS_PER_SHARD)
            own = rows[offsets[start] : offsets[end]]
            plans.append(
                ShardPlan(
                    path=f"data/{config}/{split}-{place:06x}-{self._source}.parquet",
                    config=config,
                    files=self._files,
                    rows=own,
                    images=self._owners[own],
                    sizes=self._sizes[own],
                    groups=(offsets[start:][groups] - offsets[start]).tolist(),
                    weight=int(weights[start:end].sum()),
                )
            )
        return plans


def _publishable(rows: pa.Table, is_open: Mask, boxless: Mask, report: Report) -> Mask:
    """Which grounded captions can go out."""
    composed = boxless & is_composed(rows["method"])
    report.add_all("grounded caption left out: it is composed from withheld boxes", rows["image_id"].filter(composed))
    unfit = ~is_open & ~composed & quotes_withheld(rows["caption"], boxless)
    report.add_all("grounded caption left out: it quotes withheld data", rows["image_id"].filter(unfit))
    fit: Mask = ~composed & ~unfit
    return fit


def _hash(text: str) -> int:
    return xxh3_64_intdigest(text.encode()) >> 1
