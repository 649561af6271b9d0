"""CSV, TSV, JSON Lines and JSON files as tables of strings. No cell is ever turned into a number or a null."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mircaps_core.columns import Column, texts, whole
from mircaps_core.errors import MircapsError
from mircaps_core.images.reading import IMAGE_SUFFIXES
from mircaps_core.spreadsheet import without_formula_guard
from mircaps_fetch.tables.json_cells import MOST_COLUMNS, RECORDS_PER_BATCH, check_cells, json_columns
from mircaps_fetch.tree import Member

_SEPARATORS = ",;\t|"
_LINES_ABOVE_HEADER = 50
_LONGEST_START = 1_000_000
_EXTENSIONS = "|".join(suffix[1:] for suffix in sorted(IMAGE_SUFFIXES))
_IMAGE_NAME = re.compile(rf"(?i).+\.({_EXTENSIONS})(#\d+)?")
_SWALLOWED_ROW = rf"(?i)[\r\n][^\r\n]*\.({_EXTENSIONS})\"?[{_SEPARATORS}]"
_FIRST_CHARACTER = re.compile(rb"\s*(\S)")


class Cells(NamedTuple):
    """`header` is None for a file that starts with its data. Empty cells are ""."""

    header: list[str] | None
    columns: list[Column]
    # Whether some row had more cells than the header, and the surplus went into its last.
    overfull: bool = False


def read_cells(file: Member, is_header: Callable[[Sequence[str]], bool]) -> Cells:
    """Rows above the first that `is_header`, or that names an image, are a title and are passed over."""
    if file.suffix in (".xlsx", ".xls", ".ods", ".parquet", ".numbers"):
        raise MircapsError(f"{file.path} is not a text file. Save it as CSV (UTF-8).")
    data = file.text().encode()
    if not (start := _FIRST_CHARACTER.match(data)):
        raise MircapsError(f"{file.path} is empty, as a failed export leaves it. Export it again, or leave it out.")
    if file.suffix in (".json", ".jsonl", ".ndjson") or (start[1] == b"{" and file.suffix not in (".csv", ".tsv")):
        header, columns = json_columns(file, data)
        return Cells(header, [pc.utf8_trim_whitespace(column) for column in columns])
    separator, first_row, has_header, offset = _find_start(
        file, data[:_LONGEST_START].decode(errors="ignore"), is_header
    )
    columns, overfull = _delimited(file, memoryview(data)[offset:], separator, len(first_row))
    del data, start
    for number, column in enumerate(columns):
        columns[number] = _tidied(file, whole(column))
    return Cells(first_row if has_header else None, columns, overfull)


def _tidied(file: Member, column: pa.Array) -> Column:
    """Trimmed, and without formula guards. A look at the bytes spares most columns the slow passes."""
    if not len(column):
        return column
    offsets = np.frombuffer(column.buffers()[1], np.int32, len(column) + 1, column.offset * 4)
    if offsets[0] == offsets[-1]:
        return column
    content = np.frombuffer(column.buffers()[2], np.uint8, offsets[-1])
    has_line_breaks = content.min() <= ord("\r")
    first, last = content.take(offsets[:-1], mode="clip"), content.take(offsets[1:] - 1, mode="clip")
    if min(first.min(), last.min()) <= ord(" ") or max(first.max(), last.max()) > 127 or (first == ord("'")).any():
        column = without_formula_guard(pc.utf8_trim_whitespace(column))
    if has_line_breaks and len(swallowed := column.filter(pc.match_substring_regex(column, _SWALLOWED_ROW))):
        raise MircapsError(
            f"{file.path}: the cell starting {swallowed[0].as_py()[:60]!r} runs over the rows below it, "
            "because a quotation mark is not closed. Close it, or double it."
        )
    return column


def names_an_image(cell: str) -> bool:
    return _IMAGE_NAME.fullmatch(cell) is not None


def _find_start(
    file: Member, text: str, is_header: Callable[[Sequence[str]], bool]
) -> tuple[str, list[str], bool, int]:
    """The separator, the first row, whether it is a header, and where the data starts."""
    offset = 0
    above: list[str] = []
    for line in islice(io.StringIO(text, newline=""), _LINES_ABOVE_HEADER):
        rows = sorted(((_split(line, each), each) for each in _SEPARATORS), key=lambda pair: -len(pair[0]))
        if len(rows[0][0]) > MOST_COLUMNS:
            raise MircapsError(f"{file.path} has over {MOST_COLUMNS:,} columns, the limit.")
        for row, separator in rows:
            if len(row) > 1 and is_header(row) and not any(map(names_an_image, row)):
                return separator, row, True, offset + len(line.encode())
        for row, separator in sorted(rows, key=lambda pair: len(pair[0][0])):
            if any(row[1:]) and any(map(names_an_image, row)):
                # A full row just above the data is a header, though not one that the caller knows.
                if above and sum(map(bool, header := _split(above[-1], separator))) > 1:
                    return separator, header, True, offset
                return separator, row, False, offset
        if line.strip(_SEPARATORS + " \r\n"):
            above.append(line)
        offset += len(line.encode())
    raise MircapsError(
        f"{file.path} has no header that names an image column; it starts {''.join(above)[:200]!r}. "
        "Start it with a header such as `file_name,caption`, or name the columns with --columns."
    )


def _split(line: str, separator: str) -> list[str]:
    try:
        row = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return [line]
    return [cell.strip() for cell in row] or [""]


def _delimited(file: Member, data: memoryview, separator: str, width: int) -> tuple[list[Column], bool]:
    names = [str(number) for number in range(width)]
    # Arrow is many times quicker, but takes only rows of one width and reads `a, "b, c"` as three cells.
    if _FIRST_CHARACTER.match(data) and f'{separator} "'.encode() not in bytes(data[:10_000]):
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(column_names=names),
                pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
            return list(table.columns), False
        except pa.ArrowInvalid:
            pass
    lines = io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    chunks: list[list[pa.Array]] = [[] for _ in names]
    overfull = False
    try:
        while rows := list(islice(reader, RECORDS_PER_BATCH)):
            check_cells(file, (len(chunks[0]) * RECORDS_PER_BATCH + len(rows)) * width)
            overfull |= any(any(row[width:]) for row in rows)
            batch = [_fitted(row, width, separator) for row in rows]
            for chunk, cells in zip(chunks, zip(*batch, strict=True), strict=True):
                chunk.append(texts(cells))
    except csv.Error as error:
        raise MircapsError(
            f"{file.path}, {reader.line_num} lines below the header: {error}. Is a quotation mark not closed?"
        ) from None
    return [pa.chunked_array(chunk, pa.string()) for chunk in chunks], overfull


def _fitted(row: list[str], width: int, separator: str) -> list[str]:
    """A short row is padded. In a long one, the last cell is text that was typed with the separator in it."""
    if len(row) <= width:
        return row + [""] * (width - len(row))
    return [*row[: width - 1], f"{separator} ".join(filter(None, row[width - 1 :]))]
