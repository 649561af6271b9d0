"""What `chosen.Filters` does to a table of rows, without touching an image."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.arguments import File, Names
from mircaps_core.boxes import region_ids
from mircaps_core.columns import (
    Column,
    Indices,
    Mask,
    is_in,
    joined,
    lists,
    numbers,
    offsets_of,
    owners_of,
    whole,
    with_column,
)
from mircaps_core.errors import MircapsError
from mircaps_core.folder.chunks import Chunk
from mircaps_core.folder.restrictions import are_restricted
from mircaps_core.folder.rows import image_cells
from mircaps_core.folder.store import Folder
from mircaps_core.schemas import IMAGE_CELL

__all__ = ["COMMERCIAL", "Names"]

COMMERCIAL = "commercial"
ORIGINS = ("source", "model", "human")

_REGION_PART = re.compile(r"#[0-9a-f]{16}$")


class IdList:
    """Ids of images and of regions. A listed image brings all its regions, and a listed region its image."""

    def __init__(self, ids: Iterable[str]) -> None:
        self.ids = frozenset(ids)
        self._images = frozenset(_REGION_PART.sub("", each) for each in self.ids)

    def images(self, image_ids: Column) -> Mask:
        return listed_in(image_ids, self._images)

    def regions(self, image_ids: Column, region_ids: Column) -> Mask:
        return listed_in(image_ids, self.ids) | listed_in(region_ids, self.ids)


def listed_in(column: Column, listed: frozenset[str]) -> Mask:
    """Arrow would hash the whole list anew for each of a thousand small tables."""
    return np.fromiter(map(listed.__contains__, column.to_pylist()), bool, len(column))


def read_ids(given: File | Iterable[str]) -> list[str]:
    """The ids, which may be the lines of a file. A single string is an id unless a file has that name."""
    if not isinstance(given, str | os.PathLike):
        return list(map(str, given))
    path = Path(given).expanduser()
    if isinstance(given, str) and not os.path.isfile(path):
        return [given]
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise MircapsError(f"The ids in {path} cannot be read ({error}). Give a UTF-8 file, one id a line.") from None
    return [line.strip() for line in lines if line.strip()]


def restricted_ids(folder: Folder) -> list[str]:
    """The images that `publish` would withhold, whatever licence their own row states."""
    ids = pa.concat_tables(folder.table(source, "images", ["image_id"]) for source in folder.manifest.sources)[0]
    return list(ids.filter(are_restricted(folder, ids)).to_pylist())


def origin_kind(origin: str | None) -> str:
    """Which of `ORIGINS` a caption's stored origin, such as `model:ORG/NAME@rev` or a file's name, belongs to."""
    kind = (origin or "").partition(":")[0]
    return kind if kind in ORIGINS else "source"


def categories_in(rows: pa.Table) -> tuple[pa.Array, Indices]:
    """Every category in the rows, and the row that each stands in."""
    if "category" in rows.column_names:
        return rows["category"], np.arange(len(rows))
    per_row = whole(pc.struct_field(rows["objects"], "category"))
    return per_row.flatten(), owners_of(per_row)


def caption_info(rows: pa.Table) -> tuple[pa.Table, Indices]:
    """The `aspect`, `origin` and `score` of every caption in the rows, and the row that each stands in."""
    per_row = whole(rows["caption_info"])
    return pa.Table.from_struct_array(per_row.flatten()), owners_of(per_row)


def with_only(rows: pa.Table, kept: Mask) -> pa.Table:
    """The rows with only these of all their captions."""
    offsets = offsets_of(owners_of(rows["caption_info"])[kept], len(rows))
    for name in {"captions", "caption_info"}.intersection(rows.column_names):
        rows = with_column(rows, name, lists(offsets, whole(rows[name]).flatten().filter(kept)).cast(rows[name].type))
    return rows


def within(chunk: Chunk, image_ids: frozenset[str], regions: frozenset[str], passing: Mask) -> Chunk:
    """The chunk with only these images and regions, and with those of their captions that are `passing`."""
    images, boxes = listed_in(chunk.images["image_id"], image_ids), listed_in(region_ids(chunk.boxes), regions)
    captions, keys = chunk.captions, chunk.known_keys
    of_image = (numbers(captions["box"]) == 0) & is_in(captions["image_id"], chunk.images["image_id"].filter(images))
    kept = passing & (of_image | is_in(captions["box"], chunk.boxes["box"].filter(boxes)))
    known = None if keys is None else keys[np.concatenate([images, boxes])]
    tables = {"images": chunk.images.filter(images), "boxes": chunk.boxes.filter(boxes)}
    return replace(chunk, **tables, captions=captions.filter(kept), known_keys=known)


def repointed(rows: pa.Table, folder: Folder) -> pa.Table:
    """For a moved folder whose shards cannot be repaired, such as a read-only mount."""
    if folder.manifest.root != str(folder.root):
        for number, field in enumerate(rows.schema):
            if field.type == IMAGE_CELL:
                inside = pc.utf8_slice_codeunits(pc.struct_field(rows[number], "path"), len(folder.manifest.root))
                rows = rows.set_column(number, field, image_cells(joined(str(folder.root), inside)))
    return rows
