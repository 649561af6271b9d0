"""Which rows go into which shard and row group, and writing each shard from the local ones."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from xxhash import xxh3_64_intdigest

from mircaps_card.publishing.clearance import Exposure, needs_scrubbing, scrubbed
from mircaps_core.columns import (
    Indices,
    Mask,
    lists,
    numbers,
    offsets_of,
    owners_of,
    positions,
    python_values,
    table_of,
    whole,
    with_column,
)
from mircaps_core.errors import MircapsError
from mircaps_core.folder.files import PARTIAL, read_small
from mircaps_core.folder.manifest import StoredFile
from mircaps_core.folder.store import Folder
from mircaps_core.published import PUBLISHED, is_composed, local_config, restricted_name
from mircaps_core.report import Report
from mircaps_core.schemas import CONFIGS, IMAGE_CELL, ROWS, SPLITS

SHARD_BYTES = 128_000_000
GROUPS_PER_SHARD = 4
# A row's text counts as a constant, so that new captions never move an image to another shard or row group.
_TEXT_BYTES = {"image": 4000, "region": 1000, "grounded": 16_000}
_PLACES = 1 << 24
PIXEL_COLUMNS = ("image.bytes", "original")


@dataclass(frozen=True)
class ShardPlan:
    path: str
    config: str
    # The local shards of one source, config and split, and the chosen rows, counted through all of them.
    files: tuple[StoredFile, ...]
    rows: Indices
    # For each chosen row: its row in the source's `images` table, and the bytes of its image or crop.
    images: Indices
    sizes: Indices
    # Where each row group starts among the chosen rows, and the last one ends.
    groups: list[int]
    weight: int


def plan_source(folder: Folder, source: str, images: pa.Table, shard_bytes: int, report: Report) -> list[ShardPlan]:
    """`images` is `Clearance.images(source)`."""
    plans: list[ShardPlan] = []
    for config in CONFIGS:
        shards = [shard for name, shard in folder.manifest.shards(config) if name == source]
        for split in SPLITS:
            if files := tuple(shard.file for shard in shards if shard.split == split):
                rows = _LocalRows(folder, source, config, files, images, report)
                plans += rows.plans(config, split, rows.is_open & rows.is_wanted, shard_bytes)
                plans += rows.plans(restricted_name(config), split, ~rows.is_open & rows.is_wanted, shard_bytes)
    return plans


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
        files: tuple[StoredFile, ...],
        images: pa.Table,
        report: Report,
    ) -> None:
        self._source, self._files, self._images = source, files, images
        is_open, boxless = numbers(images["restriction"].is_null()), numbers(images["boxless"])
        owners, sizes, wanted = [], [], []
        for file in files:
            rows = folder.read(file, ["image_id", "image.path", *(["caption", "method"] * (config == "grounded"))])
            own = positions(rows["image_id"], images["image_id"])
            paths = pc.struct_field(rows["image"], "path").filter(is_open[own])
            size = np.zeros(len(rows), np.int64)
            size[is_open[own]] = np.fromiter(map(file_size, python_values(paths)), np.int64, len(paths))
            owners.append(own)
            sizes.append(size)
            wanted.append(_publishable(rows, is_open[own], boxless[own], report) if config == "grounded" else own >= 0)
        self._owners, self._sizes = np.concatenate(owners), np.concatenate(sizes)
        self.is_open: Mask = is_open[self._owners]
        self.is_wanted: Mask = np.concatenate(wanted)
        self._weights = self._sizes + _TEXT_BYTES[config]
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
    """Which grounded captions can go out. Scrubbing one would shift its spans, so it goes whole or not at all."""
    composed = boxless & is_composed(rows["method"])
    report.add_all("grounded caption left out: it is composed from withheld boxes", rows["image_id"].filter(composed))
    unfit = np.zeros(len(rows), bool)
    for exposure, own in zip(Exposure, (is_open, ~is_open, boxless), strict=True):
        if (own := own & ~composed).any():
            unfit[own] |= needs_scrubbing(rows["caption"].filter(own), exposure)
    report.add_all("grounded caption left out: it quotes a local path or withheld data", rows["image_id"].filter(unfit))
    fit: Mask = ~composed & ~unfit
    return fit


def _hash(text: str) -> int:
    return xxh3_64_intdigest(text.encode()) >> 1


def write_shard(
    folder: Folder, source: str, images: pa.Table, plan: ShardPlan, target: Path, group_bytes: int
) -> list[str]:
    """Write the file, holding one row group at a time. Returns the `image_id` of each row whose text was scrubbed."""
    schema, partial, changed = PUBLISHED[plan.config], target.with_name(target.name + PARTIAL), []
    target.parent.mkdir(parents=True, exist_ok=True)
    with pq.ParquetWriter(partial, schema, **_writer_options(schema.remove_metadata())) as writer:
        for (start, end), local in zip(pairwise(plan.groups), _local_groups(folder, plan), strict=True):
            own = images.take(plan.images[start:end])
            if "image" in schema.names:
                rows, cleaned = scrubbed(local.drop_columns("image"), Exposure.EVERYTHING)
                added = {"image": _embedded(whole(local["image"]), plan.sizes[start:end])}
                added["original"] = _originals(folder, source, own) if "original" in schema.names else None
            else:
                rows, cleaned = _restricted(local, schema, numbers(own["boxless"]))
                added = {"restriction": own["restriction"]}
            changed += [local["image_id"][row].as_py() for row in sorted(cleaned)]
            columns = {name: rows[name] for name in rows.column_names}
            table = table_of(schema, **columns, **added, sha256=own["sha256"])
            # The plan guessed the size of the text; a crowd with masks can be far larger.
            pieces = max(1, table.nbytes // (2 * group_bytes) * 2)
            writer.write_table(table, row_group_size=-(-len(table) // pieces))
    partial.replace(target)
    return changed


@cache
def _writer_options(schema: pa.Schema) -> dict[str, Any]:
    empty = pa.BufferOutputStream()
    pq.write_table(schema.empty_table(), empty)
    text = [column.path for column in pq.ParquetFile(empty.getvalue()).schema if column.path not in PIXEL_COLUMNS]
    return {
        # Images are stored as they are, so that Xet finds the same bytes in other configs and versions.
        "compression": dict.fromkeys(text, "zstd") | dict.fromkeys(PIXEL_COLUMNS, "none"),
        # One new value would renumber a dictionary, and so change every page after it.
        "use_dictionary": False,
        "write_statistics": text,
        "write_page_index": True,
        "use_content_defined_chunking": True,
    }


def _local_groups(folder: Folder, plan: ShardPlan) -> Iterator[pa.Table]:
    """The local rows of each planned row group."""
    pieces, pending = _local_pieces(folder, plan), list[pa.Table]()
    for start, end in pairwise(plan.groups):
        while sum(map(len, pending)) < end - start:
            pending.append(next(pieces))
        rows = pa.concat_tables(pending)
        yield rows[: end - start].combine_chunks()
        pending = [rows[end - start :]]


def _local_pieces(folder: Folder, plan: ShardPlan) -> Iterator[pa.Table]:
    columns = [name for name in ROWS[local_config(plan.config)].names if name in PUBLISHED[plan.config].names]
    first = 0

    def chosen(count: int) -> Indices:
        low, high = np.searchsorted(plan.rows, [first, first + count])
        return plan.rows[low:high] - first

    for stored in plan.files:
        if not len(chosen(stored.rows)):
            first += stored.rows
            continue
        with folder.parquet(stored) as file:
            for group in range(file.num_row_groups):
                count = file.metadata.row_group(group).num_rows
                if len(rows := chosen(count)):
                    yield file.read_row_group(group, columns, use_threads=False).take(rows)
                first += count


def _embedded(cells: pa.Array, sizes: Indices) -> pa.Array:
    """`Image` cells that hold the files' bytes, read straight into one Arrow buffer, and their bare names."""
    paths, offsets = cells.field("path"), np.concatenate([[0], np.cumsum(sizes)])
    buffer = pa.allocate_buffer(int(offsets[-1]))
    view = memoryview(buffer).cast("B")
    for path, (start, end) in zip(paths.to_pylist(), pairwise(offsets.tolist()), strict=True):
        with open(path, "rb", buffering=0) as file:
            while start < end:
                if not (count := file.readinto(view[start:end])):
                    raise MircapsError(f"{path} changed while it was being read. Run: mircaps verify")
                start += count
    data = pa.Array.from_buffers(pa.large_binary(), len(sizes), [None, pa.py_buffer(offsets), buffer])
    names = pc.replace_substring_regex(paths, r"^.*[/\\]", "")
    return pa.StructArray.from_arrays([data.cast(pa.binary()), names], fields=list(IMAGE_CELL))


def _originals(folder: Folder, source: str, images: pa.Table) -> pa.Array:
    """The file of each image whose `image` is only an 8-bit view of it."""
    directory, files = folder.images_dir(source), zip(numbers(images["deep"]), images["file_name"], strict=True)
    return pa.array([read_small(f"{directory}/{name}") if deep else None for deep, name in files], pa.binary())


def _restricted(rows: pa.Table, schema: pa.Schema, boxless: Mask) -> tuple[pa.Table, set[int]]:
    if "objects" in rows.column_names:
        parts = {
            field.name: pc.struct_field(whole(rows["objects"]), field.name) for field in schema.field("objects").type
        }
        owners = owners_of(parts["bbox"])
        parts["bbox"] = lists(offsets_of(owners, len(rows)), _nulled(parts["bbox"].flatten(), boxless[owners]))
        name, column = "objects", pa.StructArray.from_arrays(list(parts.values()), list(parts))
    else:
        name, column = "bbox", _nulled(whole(rows["bbox"]), boxless)
    rows = with_column(rows, name, column)
    if boxless.all() or not boxless.any():
        return scrubbed(rows, Exposure.NO_BOXES if boxless[0] else Exposure.NO_PIXELS)
    halves = [(np.flatnonzero(boxless), Exposure.NO_BOXES), (np.flatnonzero(~boxless), Exposure.NO_PIXELS)]
    results = [(own, *scrubbed(rows.take(own), exposure)) for own, exposure in halves]
    order = np.argsort(np.concatenate([own for own, _, _ in results]))
    changed = {int(own[row]) for own, _, cleaned in results for row in cleaned}
    return pa.concat_tables(half for _, half, _ in results).take(order), changed


def _nulled(values: pa.Array, which: Mask) -> pa.Array:
    return values.take(pa.array(np.arange(len(values)), mask=which))
