"""Reading the records that `mircaps edit` is given: a CSV or JSON Lines file, or mappings in Python."""

import csv
import io
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from mircaps_core.arguments import File
from mircaps_core.errors import MircapsError

COLUMNS = ("id", "field", "old", "new")
LARGEST_FILE = 500_000_000
_SEPARATORS = ",;\t|"

Records = File | Iterable[Mapping[str, Any]]


class EditRecord(NamedTuple):
    where: str
    id: str
    field: str
    old: str
    new: str


def read_records(records: Records) -> list[EditRecord]:
    if not isinstance(records, str | os.PathLike):
        return [_record(f"Edit {number}", each) for number, each in enumerate(records, 1)]
    path = Path(records).expanduser()
    if not path.is_file():
        raise MircapsError(f"There is no file {path}. Check the path.")
    if path.stat().st_size > LARGEST_FILE:
        raise MircapsError(f"{path} is over {LARGEST_FILE // 10**6} MB, the limit. Split it.")
    content = path.read_bytes()
    try:
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise MircapsError(f"{path} is not UTF-8 or UTF-16 text ({error}). Save it as CSV UTF-8.") from None
    return list((_json_records if text.lstrip().startswith("{") else _csv_records)(path, text))


def _json_records(path: Path, text: str) -> Iterator[EditRecord]:
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            if line.strip():
                yield _record(f"{path}, line {number}", msgspec.json.decode(line, type=dict[str, Any]))
        except (msgspec.DecodeError, RecursionError) as error:
            raise MircapsError(f"{path}, line {number} is no JSON object ({error}). Nothing was changed.") from None


def _csv_records(path: Path, text: str) -> Iterator[EditRecord]:
    """The header is the first line that has the columns, so a title above it does no harm."""
    lines = io.StringIO(text, newline="")
    for above, line in enumerate(lines, 1):
        for separator in _SEPARATORS:
            header = [name.strip().strip('"').lower() for name in line.split(separator)]
            if {*COLUMNS} <= {*header}:
                yield from _csv_rows(path, csv.reader(lines, delimiter=separator, strict=True), header, above)
                return
    raise MircapsError(f"{path} has no header with the columns {','.join(COLUMNS)}, and is not JSON Lines.")


def _csv_rows(path: Path, reader: Any, header: list[str], above: int) -> Iterator[EditRecord]:
    where = f"{path}, line {above + 1}"
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]) or (
                0 < len(cells) < len(header) and "".join(cells).strip()
            ):
                raise MircapsError(
                    f"{where} has {len(cells)} cells, and the header {len(header)}. Put a text that holds the "
                    "separator in double quotes, and keep the separators of empty cells. Nothing was changed."
                )
            if "".join(cells).strip():
                yield _record(where, {name: cell for name, cell in zip(header, cells, strict=False) if name in COLUMNS})
            where = f"{path}, line {above + reader.line_num + 1}"
    except csv.Error as error:
        raise MircapsError(f"{where} cannot be read ({error}): check its quotes. Nothing was changed.") from None


def _record(where: str, given: Mapping[str, Any]) -> EditRecord:
    if not isinstance(given, Mapping):
        raise MircapsError(f"{where} is no mapping with the keys {', '.join(COLUMNS)}. Nothing was changed.")
    cells = {str(name).lower(): value for name, value in given.items()}
    # A misspelt `new` would turn a rewritten caption into a dropped one.
    if unknown := cells.keys() - set(COLUMNS):
        raise MircapsError(f"{where} has the key {min(unknown)!r}. Use only {', '.join(COLUMNS)}. Nothing was changed.")
    identifier, field, old, new = (_text(cells.get(name)) for name in COLUMNS)
    return EditRecord(where, identifier, field.lower(), old, new)


def _text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):  # as pandas gives an empty cell
        return ""
    return " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value).strip()
