"""Writing one published shard from the local ones."""

from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mircaps_card.publishing.plan import ShardPlan
from mircaps_card.publishing.scrub import Exposure, scrubbed
from mircaps_core.columns import Indices, Mask, lists, numbers, offsets_of, owners_of, table_of, whole, with_column
from mircaps_core.errors import MircapsError
from mircaps_core.folder.files import PARTIAL, read_small
from mircaps_core.folder.store import Folder
from mircaps_core.published import PUBLISHED, local_config
from mircaps_core.schemas import IMAGE_CELL, ROWS

PIXEL_COLUMNS = ("image.bytes", "original")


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
    pieces, held = _local_pieces(folder, plan), list[pa.Table]()
    for start, end in pairwise(plan.groups):
        while sum(map(len, held)) < end - start:
            held.append(next(pieces))
        rows = pa.concat_tables(held)
        yield rows[: end - start].combine_chunks()
        held = [rows[end - start :]]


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
