"""JSON Lines, JSON lists and COCO JSON as columns of strings."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import msgspec
import pyarrow as pa

from mircaps_core.columns import Column, texts
from mircaps_core.errors import MircapsError
from mircaps_core.images.reading import IMAGE_SUFFIXES
from mircaps_core.lenient_json import decode_json, json_lines
from mircaps_fetch.tree import Member

MOST_COLUMNS = 1000
RECORDS_PER_BATCH = 50_000
MOST_CELLS_OF_A_SMALL_FILE = 20_000_000


def check_cells(file: Member, count: int) -> None:
    """Cells that a row leaves out take memory as the others do, but no room in the file."""
    if count > max(MOST_CELLS_OF_A_SMALL_FILE, file.size):
        raise MircapsError(
            f"{file.path} makes a table of over {MOST_CELLS_OF_A_SMALL_FILE:,} cells, more than it has bytes, so "
            "nearly all are empty. Leave out the columns that few rows have."
        )


def json_columns(file: Member, data: bytes) -> tuple[list[str], list[Column]]:
    """A list of strings under one key spreads over `key_1`, `key_2`, ... like a wide CSV."""
    tables, fields, count = [], set[str](), 0
    try:
        records = iter(_records(data))
        while batch := [_flattened(record) for record in islice(records, RECORDS_PER_BATCH)]:
            keys = dict.fromkeys(key for record in batch for key in record)
            fields.update(keys)
            if len(fields) > MOST_COLUMNS:
                raise ValueError(f"it has over {MOST_COLUMNS:,} fields, the limit")
            count += len(batch)
            check_cells(file, count * len(fields))
            tables.append(pa.table({key: texts([record.get(key) for record in batch]) for key in keys}))
    except (ValueError, RecursionError) as error:
        raise MircapsError(f"{file.path} is not COCO JSON, JSON Lines or a JSON list of records: {error}.") from None
    table = pa.concat_tables(tables, promote_options="default") if tables else pa.table({})
    return table.column_names, [column.fill_null("") for column in table.columns]


def _records(data: bytes) -> Iterable[Any]:
    try:
        document = decode_json(data, dict[str, msgspec.Raw] | list[msgspec.Raw])
    except ValueError as error:
        if "trailing characters" not in str(error):
            raise
        return json_lines(data)
    if isinstance(document, list):
        return map(decode_json, document)
    if "annotations" in document:
        return _coco_records(document)
    record = {key: decode_json(value) for key, value in document.items()}
    if record and all(name.lower().endswith(tuple(IMAGE_SUFFIXES)) for name in record):
        return [{"file_name": name, "caption": captions} for name, captions in record.items()]
    return [record]


def _coco_records(document: dict[str, msgspec.Raw]) -> Iterator[Any]:
    images, categories = (
        decode_json(document.get(key, b"[]"), list[dict[str, Any]]) for key in ("images", "categories")
    )
    annotations = decode_json(document["annotations"], list[msgspec.Raw])
    file_names = {str(image.get("id")): image.get("file_name") for image in images}
    names = {str(category.get("id")): category.get("name") for category in categories}
    for annotation in map(decode_json, annotations):
        if isinstance(annotation, dict):
            annotation.pop("segmentation", None)
            if file_names:
                image_id = annotation.pop("image_id", None)
                annotation["file_name"] = file_names.get(str(image_id)) or f"image id {image_id}"
            if names and "category_id" in annotation:
                annotation["category"] = names.get(str(annotation.pop("category_id")))
        yield annotation


def _flattened(record: Any) -> dict[str, str]:
    if not isinstance(record, dict):
        raise ValueError(f"found {str(record)[:40]!r} where a record belongs")
    cells = {}
    for key, value in record.items():
        if isinstance(value, str):
            cells[key] = value
        elif isinstance(value, list) and "box" not in key.lower() and all(isinstance(item, str) for item in value):
            cells |= {f"{key}_{number}": item for number, item in enumerate(value, 1)}
        elif value is not None:
            cells[key] = json.dumps(value, ensure_ascii=False)
    return cells
