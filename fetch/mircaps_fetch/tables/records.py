"""JSON and Parquet files as columns of strings, with the layouts of well-known caption sets unfolded into rows."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, TypeGuard

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.columns import texts
from mircaps_core.errors import MircapsError
from mircaps_core.lenient_json import as_list, decode_json, json_lines, starts_with_a_record
from mircaps_fetch.tables.headers import image_column, names_an_image, names_captions
from mircaps_fetch.tree import LARGEST_FILE, Member

MOST_COLUMNS = 1000
RECORDS_PER_BATCH = 50_000
MOST_CELLS_OF_A_SMALL_FILE = 20_000_000

Record = dict[str, Any]

_TEXT = frozenset([str])
_SENTENCE_FIELDS = ("raw", "sent", "sentence", "caption", "text")
_VERBS = "descri|caption|summar|explain|explanation|elaborate|analy[sz]e|account|narrat|interpretation"
_WHOLE = "image|picture|photo|photograph|scene|snapshot"
_OF_THE_WHOLE = f"{_WHOLE}|following|given|provided|content|main|key|visual|various|overall|element|detail|feature"
_OF_A_PART = rf"(?:describe|explain) (?:why|how|the (?!{_OF_THE_WHOLE}))"
_ASKS_FOR_A_CAPTION = re.compile(
    rf"(?is)|(?=.*(?:{_VERBS}))(?!.*{_OF_A_PART})(?!.*(?:\bregion\b|\bbox|\d, ?\d)).*\b(?:{_WHOLE}|caption)\b.*"
    rf"|describe(?: this| it| what you see)?(?: briefly| in detail)?\W*|what is this\W*"
    rf"|what(?: is|'s| do you (?:see|think is)| are the key elements)(?: happening| going on| shown)?"
    rf"(?: in)? (?:this|the) (?:{_WHOLE})(?: about)?\W*"
)


def check_columns(file: Member, count: int) -> None:
    if count > MOST_COLUMNS:
        raise MircapsError(f"{file.path} has over {MOST_COLUMNS:,} columns, the limit.")


def check_cells(file: Member, count: int) -> None:
    """Cells that a row leaves out take memory as the others do, but no room in the file."""
    if count > max(MOST_CELLS_OF_A_SMALL_FILE, file.size):
        raise MircapsError(
            f"{file.path} makes a table of over {MOST_CELLS_OF_A_SMALL_FILE:,} cells, more than it has bytes, so "
            "nearly all are empty. Leave out the columns that few rows have."
        )


def json_table(file: Member, data: bytes, most_rows: int | None) -> pa.Table:
    try:
        return _table(file, islice(_records(file, data), most_rows))
    except (ValueError, RecursionError) as error:
        raise MircapsError(f"{file.path} is not COCO JSON, JSON Lines or a JSON list of records: {error}.") from None


def parquet_table(file: Member, most_rows: int | None) -> pa.Table:
    import pyarrow.parquet as pq

    try:
        parquet = pq.ParquetFile(pa.BufferReader(file.read()))
        check_columns(file, len(parquet.schema_arrow))
        check_cells(file, parquet.metadata.num_rows * len(parquet.schema_arrow))
        batches, size = [], 0
        for batch in islice(parquet.iter_batches(most_rows or 1024), most_rows and 1):
            batches.append(batch)
            if (size := size + batch.nbytes) > LARGEST_FILE:
                raise MircapsError(f"{file.path} unpacks to over {LARGEST_FILE:,} bytes, the limit. Give it in parts.")
        table = pa.Table.from_batches(batches, parquet.schema_arrow)
        if any(pa.types.is_nested(kind) or "binary" in str(kind) for kind in table.schema.types):
            return _table(file, (record for batch in batches for record in batch.to_pylist()))
        columns = [pc.if_else(pc.is_null(each, nan_is_null=True), "", each.cast(pa.string())) for each in table.columns]
        return pa.table(columns, table.column_names)
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise MircapsError(f"{file.path} cannot be read as Parquet: {error}. Export it again.") from None


def _table(file: Member, records: Iterable[Any]) -> pa.Table:
    """A list of strings under one key spreads over `key_1`, `key_2`, ... like a wide CSV."""
    tables, fields, count = [], set[str](), 0
    rows = _rows(records)
    while batch := list(islice(rows, RECORDS_PER_BATCH)):
        keys = dict.fromkeys(chain.from_iterable(batch))
        fields.update(keys)
        if len(fields) > MOST_COLUMNS:
            raise ValueError(f"it has over {MOST_COLUMNS:,} fields, the limit")
        count += len(batch)
        check_cells(file, count * len(fields))
        tables.append(pa.table({key: texts([record.get(key) for record in batch]) for key in keys}))
    table = pa.concat_tables(tables, promote_options="default") if tables else pa.table({})
    return pa.table([column.fill_null("") for column in table.columns], table.column_names)


def _rows(records: Iterable[Any]) -> Iterator[dict[str, str]]:
    for record in records:
        if type(record) is dict and _TEXT.issuperset(map(type, record.values())) and "ref_id" not in record:
            yield record
        else:
            yield from map(_flattened, _unfolded(record))


def _records(file: Member, data: bytes) -> Iterable[Any]:
    try:
        document = decode_json(data, dict[str, msgspec.Raw] | list[msgspec.Raw])
    except ValueError:
        if not starts_with_a_record(data):
            raise
        return json_lines(data)
    if isinstance(document, list):
        return map(decode_json, document)
    if "annotations" in document:
        return _coco_records(file, document)
    record = {key: decode_json(value) for key, value in document.items()}
    lists = [key for key, value in record.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if "images" in lists:
        return map(_with_directory, record["images"])
    names_one = any(isinstance(value, str) and names_an_image(value) for value in record.values())
    if names_one or image_column(list(record), {}) is not None or "images" in record or "regions" in lists:
        return [record]
    if len(lists) == 1 and not names_an_image(lists[0]):
        return list(record[lists[0]])
    return ({"file_name": key} | (own if isinstance(own, dict) else {"caption": own}) for key, own in record.items())


def _coco_records(file: Member, document: dict[str, msgspec.Raw]) -> Iterator[Any]:
    def by_id(key: str, name: str) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for each in decode_json(document.get(key, b"[]"), list[Record]):
            if found.setdefault(number := str(each.get("id")), each.get(name)) != each.get(name):
                raise MircapsError(
                    f"{file.path} gives the id {number} to several {key}, {found[number]} and {each.get(name)}, so "
                    "their captions cannot be told apart. Give each its own id."
                )
        return {number: value for number, value in found.items() if value}

    file_names, names = by_id("images", "file_name"), by_id("categories", "name")
    for annotation in map(decode_json, decode_json(document["annotations"], list[msgspec.Raw])):
        if isinstance(annotation, dict):
            annotation.pop("segmentation", None)
            if file_names:
                image_id = annotation.pop("image_id", None)
                annotation["file_name"] = file_names.get(str(image_id)) or f"image id {image_id}"
            if names and "category_id" in annotation:
                annotation["category"] = names.get(str(annotation.pop("category_id")))
        yield annotation


def _with_directory(image: Any) -> Any:
    """Karpathy's `filepath` is the directory alone."""
    if isinstance(image, dict) and "filename" in image and not names_an_image(str(image.get("filepath", ""))):
        image["filename"] = f"{image.pop('filepath', '')}/{image['filename']}".lstrip("/")
    return image


def _unfolded(record: Any) -> Iterable[Record]:
    if not isinstance(record, dict):
        raise ValueError(f"found {str(record)[:40]!r} where a record belongs")
    if _is_records(regions := record.get("regions")):  # Visual Genome
        image = {key: value for key, value in record.items() if key != "regions"}
        return ({"image_id": record.get("id")} | image | region for region in regions)
    if _is_records(turns := record.get("conversations") or record.get("messages")):  # LLaVA, ShareGPT
        return _answers(record, turns)
    if "ref_id" in record and "image_id" in record:
        # RefCOCO's is the name of a crop that was never published.
        record.pop("file_name", None)
        if isinstance(ids := record.get("ann_id"), list) and len(ids) == 1:
            record["ann_id"] = ids[0]
    return (record,)


def _is_records(value: Any) -> TypeGuard[list[Record]]:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _answers(record: Record, turns: list[Record]) -> Iterator[Record]:
    """An answer is a `caption` if a description of the one image was asked for. Any other is an `answer`."""
    shown = record.get("image") or record.get("images") or ""
    images = list(dict.fromkeys(map(_file_name, as_list(shown))))
    for text, is_caption in answers_in(turns):
        column = "caption" if is_caption and len(images) == 1 else "answer"
        yield {"image": images[0] if len(images) == 1 else "", "caption": ""} | {column: text}


def answers_in(turns: list[Record]) -> Iterator[tuple[str, bool]]:
    """Each answer of a conversation, and whether a description of the image was asked for."""
    question = ""
    for turn in turns:
        said = turn.get("value", turn.get("content"))
        text = " ".join(str(part.get("text") or "") for part in said or ()) if _is_records(said) else str(said or "")
        if turn.get("from", turn.get("role")) not in ("gpt", "assistant"):
            question = text.replace("<image>", "").strip()
            continue
        yield text, _ASKS_FOR_A_CAPTION.fullmatch(question[:1000]) is not None


def _file_name(image: Any) -> str:
    """The `datasets` library stores an image as its `bytes` and `path`."""
    return str((image.get("path") if isinstance(image, dict) else image) or "")


def _flattened(record: Record) -> dict[str, str]:
    cells = {}
    for key, value in record.items():
        if type(value) in (str, int):
            cells[key] = str(value)
            continue
        if isinstance(value, list) and "box" not in key.lower():
            items = [_sentence(item) if isinstance(item, dict) else item for item in value if item is not None]
            if all(isinstance(item, str) for item in items):
                cells |= {f"{key}_{number}": item for number, item in enumerate(items, 1)}
                continue
        if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
            cells[key] = _file_name(value)
        elif isinstance(value, dict) and names_captions(key) and isinstance(sentence := _sentence(value), str):
            cells[key] = sentence
        elif isinstance(value, bytes):
            with suppress(UnicodeDecodeError):  # an image
                cells[key] = value.decode()
        elif isinstance(value, float) and value.is_integer() and key.lower().endswith("id"):
            cells[key] = str(int(value))
        elif value is not None:
            cells[key] = json.dumps(value, ensure_ascii=False, default=str)
    return cells


def _sentence(item: Record) -> Any:
    """Karpathy's and RefCOCO's files hold each sentence with its tokens. One with a box is of that box alone."""
    boxed = any("box" in key or key in ("x", "segmentation") for key in item)
    if boxed or item.keys().isdisjoint((*_SENTENCE_FIELDS, "tokens")):
        return None
    return next(filter(None, map(item.get, _SENTENCE_FIELDS)), "")
