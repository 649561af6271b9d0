"""Writing one published shard from the local ones."""

import hashlib
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mircaps_card.publishing.clearance import nulled, with_field, without_withheld_text
from mircaps_card.publishing.plan import ShardPlan
from mircaps_card.stripping import stripped
from mircaps_core.columns import (
    Indices,
    conformed,
    lists,
    numbers,
    offsets_of,
    owners_of,
    positions,
    table_of,
    texts,
    whole,
    with_column,
)
from mircaps_core.errors import MircapsError
from mircaps_core.folder.files import PARTIAL, read_small
from mircaps_core.folder.store import Folder
from mircaps_core.images.reading import BadImage
from mircaps_core.published import PUBLISHED, blinded_id, blinding_key, local_config
from mircaps_core.schemas import IMAGE_CELL, ROWS

PIXEL_COLUMNS = ("image.bytes", "original")
# Either way a changed row leaves the other pages as they were, for Xet to find. The first hashes every byte.
_PAGES_BY_CONTENT: dict[str, Any] = {"use_content_defined_chunking": True}
_A_PAGE_AN_IMAGE: dict[str, Any] = {"data_page_size": 65_536, "write_batch_size": 1}


class WrittenShard(msgspec.Struct):
    # The `image_id` of each row that lost some text.
    shortened: list[str] = []
    # By `image_id`, the hash of each image's file once its metadata is out, if that differs.
    stripped: dict[str, str] = {}


def write_shard(
    folder: Folder, source: str, images: pa.Table, plan: ShardPlan, target: Path, group_bytes: int
) -> WrittenShard:
    """Write the file, holding one row group at a time.

    The `image` config finds which files change. For the others, `images` has their hashes as `public_sha256`.
    """
    schema, partial, written = PUBLISHED[plan.config], target.with_name(target.name + PARTIAL), WrittenShard()
    target.parent.mkdir(parents=True, exist_ok=True)
    directory = folder.images_dir(source)
    paging = _A_PAGE_AN_IMAGE if "image" in schema.names and plan.config != "region" else _PAGES_BY_CONTENT
    with pq.ParquetWriter(partial, schema, **_writer_options(schema.remove_metadata()), **paging) as writer:
        for (start, end), rows in zip(pairwise(plan.groups), _local_groups(plan), strict=True):
            own = images.take(plan.images[start:end])
            added = {"sha256": own["public_sha256"]}
            if "image" not in schema.names:
                rows, shortened = without_withheld_text(
                    _restricted(rows, schema, own, directory), numbers(own["boxless"])
                )
                written.shortened += rows["image_id"].filter(shortened).to_pylist()
                added["restriction"] = own["restriction"]
            elif plan.config == "region":
                added["image"] = _embedded(whole(rows["image"]), plan.sizes[start:end])
            else:
                added |= _whole_images(rows, own, directory, plan.config, int(plan.sizes[start:end].sum()), written)
            table = table_of(schema, **{name: rows[name] for name in rows.column_names} | added)
            # The plan guessed the size of the text; a crowd with masks can be far larger.
            pieces = max(1, table.nbytes // (2 * group_bytes) * 2)
            writer.write_table(table, row_group_size=-(-len(table) // pieces))
    partial.replace(target)
    return written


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
    }


def _local_groups(plan: ShardPlan) -> Iterator[pa.Table]:
    """The local rows of each planned row group."""
    pieces, pending = _local_pieces(plan), list[pa.Table]()
    for start, end in pairwise(plan.groups):
        while sum(map(len, pending)) < end - start:
            pending.append(next(pieces))
        rows = pa.concat_tables(pending)
        yield rows[: end - start].combine_chunks()
        pending = [rows[end - start :]]


def _local_pieces(plan: ShardPlan) -> Iterator[pa.Table]:
    schema = ROWS[local_config(plan.config)]
    columns = [name for name in schema.names if name in PUBLISHED[plan.config].names]
    first = 0

    def chosen(count: int) -> Indices:
        low, high = np.searchsorted(plan.rows, [first, first + count])
        return plan.rows[low:high] - first

    for stored in plan.files:
        if not len(chosen(stored.rows)):
            first += stored.rows
            continue
        with stored.open() as file:
            for group in range(file.num_row_groups):
                count = file.metadata.row_group(group).num_rows
                if len(rows := chosen(count)):
                    own = file.read_row_group(group, columns, use_threads=False).take(rows)
                    yield conformed(own, schema, columns)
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
    return _cells(buffer, offsets, paths)


def _whole_images(
    rows: pa.Table, images: pa.Table, directory: Path, config: str, size: int, written: WrittenShard
) -> dict[str, Any]:
    """`image`, and for the `image` config the file behind each view and the hashes, all without private metadata."""
    paths, originals, hashes = whole(pc.struct_field(rows["image"], "path")), [], []
    # One buffer, of about the right size: thousands of `bytes` would cost as much in fresh pages as the reading.
    shown, offsets = pa.allocate_buffer(size, resizable=True), [0]
    columns = ["image_id", "file_name", "deep", "sha256", "public_sha256"]
    for path, image in zip(paths.to_pylist(), images.select(columns).to_pylist(), strict=True):
        public = given = read_small(f"{directory}/{image['file_name']}" if image["deep"] else path)
        if config == "image" or image["public_sha256"] != image["sha256"]:
            try:
                public = stripped(given)
            except BadImage as error:
                raise MircapsError(f"{image['image_id']} is damaged ({error}). Run: mircaps verify") from None
        if public is not given and config == "image":
            written.stripped[image["image_id"]] = hashlib.sha256(public).hexdigest()
        hashes.append(written.stripped.get(image["image_id"], image["public_sha256"]))
        content = read_small(path) if image["deep"] else public
        offsets.append(offsets[-1] + len(content))
        if offsets[-1] > shown.size:
            shown.resize(offsets[-1] * 9 // 8)
        memoryview(shown).cast("B")[offsets[-2] : offsets[-1]] = content
        originals.append(public if image["deep"] else None)
    former = pc.if_else(pc.equal(images["sha256"], texts(hashes)), None, images["sha256"])
    return {
        "image": _cells(shown, np.array(offsets, np.int64), paths),
        "original": originals,
        "sha256": hashes,
        "source_sha256": pc.coalesce(images["source_sha256"], former),
    }


def _cells(buffer: pa.Buffer, offsets: Indices, paths: pa.Array) -> pa.Array:
    content = pa.Array.from_buffers(pa.large_binary(), len(paths), [None, pa.py_buffer(offsets), buffer])
    names = pc.replace_substring_regex(paths, r"^.*[/\\]", "")
    return pa.StructArray.from_arrays([content.cast(pa.binary()), names], fields=list(IMAGE_CELL))


def _restricted(rows: pa.Table, schema: pa.Schema, images: pa.Table, directory: Path) -> pa.Table:
    """Without masks; and for withheld boxes, without coordinates and with blinded ids."""
    boxless, is_nested = numbers(images["boxless"]), "objects" in rows.column_names
    if is_nested:
        parts = {name: whole(pc.struct_field(rows["objects"], name)) for name in schema.field("objects").type.names}
        rows = with_column(rows, "objects", pa.StructArray.from_arrays(list(parts.values()), list(parts)))
    if not boxless.any():
        return rows
    if is_nested:
        owners, ids, boxes = owners_of(parts["bbox"]), parts["region_id"].flatten(), parts["bbox"].flatten()
    else:
        owners, ids, boxes = np.arange(len(rows)), whole(rows["region_id"]), whole(rows["bbox"])
    withheld, names = boxless[owners], images["file_name"].take(owners[boxless[owners]]).to_pylist()
    keys = {name: blinding_key(read_small(f"{directory}/{name}")) for name in set(names)}
    own = zip(ids.filter(withheld).to_pylist(), boxes.filter(withheld).to_pylist(), names, strict=True)
    blinded = pc.replace_with_mask(
        ids, withheld, texts([blinded_id(each, bbox, keys[name]) for each, bbox, name in own])
    )
    if not is_nested:
        return with_column(with_column(rows, "region_id", blinded), "bbox", pc.if_else(withheld, None, boxes))
    region_ids = lists(offsets_of(owners, len(rows)), blinded)
    rows = with_field(rows, "objects", region_id=region_ids, bbox=nulled(parts["bbox"], withheld))
    if "spans" not in rows.column_names:
        return rows
    per_row = whole(pc.struct_field(rows["spans"], "region_ids"))
    per_span = per_row.flatten()
    named = lists(offsets_of(owners_of(per_span), len(per_span)), blinded.take(positions(per_span.flatten(), ids)))
    return with_field(rows, "spans", region_ids=lists(offsets_of(owners_of(per_row), len(rows)), named))
