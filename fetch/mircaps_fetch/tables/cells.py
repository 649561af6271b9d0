"""CSV, TSV, Excel, Parquet and JSON files as tables of strings. No cell is ever turned into a number or a null."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mircaps_core.columns import Column, texts, whole
from mircaps_core.errors import MircapsError
from mircaps_core.spreadsheet import without_formula_guard
from mircaps_fetch.tables.headers import IMAGE_EXTENSIONS, as_option, names_an_image
from mircaps_fetch.tables.records import RECORDS_PER_BATCH, check_cells, check_columns, json_table, parquet_table
from mircaps_fetch.tree import Member

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
SHEET_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
LARGEST_WORKBOOK = 500_000_000

_SEPARATORS = ",;\t|"
_LINES_ABOVE_HEADER = 50
_LONGEST_START = 1_000_000
_SWALLOWED_ROW = rf"(?i)[\r\n][^\r\n]*\.({IMAGE_EXTENSIONS})\"?[{_SEPARATORS}]"
_FIRST_CHARACTER = re.compile(rb"\s*(\S)")
_LINE = re.compile(r"([^\r\n]*+)(?:\r\n?|\n|)")
_OPEN_QUOTATION = re.compile(r'"[^"\r\n]*+(?!")')

IsHeader = Callable[[Sequence[str]], bool]


class Cells(NamedTuple):
    """`header` is None for a file that starts with its data. Empty cells are ""."""

    header: list[str] | None
    columns: list[Column]
    # Whether some row had more cells than the header, and the surplus went into its last.
    overfull: bool = False
    # Those of a workbook that hold something and were not read.
    other_sheets: Sequence[str] = ()


def read_cells(file: Member, is_header: IsHeader, most_rows: int | None = None) -> Cells:
    """Rows above the first that `is_header`, or that names an image, are a title and are passed over.

    Where the columns' numbers, counted from 1, make a header, they serve as one. `most_rows` is for a quick look.
    """
    if file.suffix in (".xls", ".ods", ".numbers"):
        raise MircapsError(f"{file.path} is a kind of spreadsheet that is not read. Save it as .xlsx or CSV (UTF-8).")
    if file.suffix in (".p", ".pkl", ".pickle"):
        raise MircapsError(f"{file.path} is a pickle, which can run any code and is never opened. Save it as JSON.")
    if file.suffix == ".xlsx":
        return _workbook_cells(file, is_header, most_rows)
    if file.suffix == ".parquet":
        table = parquet_table(file, most_rows)
    else:
        data = file.utf8()
        if not (start := _FIRST_CHARACTER.match(data)):
            raise MircapsError(f"{file.path} is empty, as a failed export leaves it. Export it again, or leave it out.")
        if file.suffix not in JSON_SUFFIXES and (start[1] != b"{" or file.suffix in SHEET_SUFFIXES):
            handed_over = [data]
            del data, start
            return _delimited_cells(file, handed_over, is_header, most_rows)
        table = json_table(file, data, most_rows)
    return Cells(table.column_names, [pc.utf8_trim_whitespace(column) for column in table.columns])


def path_option(file: Member) -> str:
    """How to give this file in a command. One in an archive is found by its path there."""
    return as_option(file.place if isinstance(file.place, str) else file.path)


def _workbook_cells(file: Member, is_header: IsHeader, most_rows: int | None) -> Cells:
    """The first sheet that has the header, or else the first that names images."""
    sheets, found, errors = dict(_sheets_as_csv(file, most_rows)), {}, []
    for name, data in sheets.items():
        try:
            found[name] = _delimited_cells(file, [data], is_header, most_rows)
        except MircapsError as error:
            errors.append(error)
    if not found:
        raise errors[0] if errors else MircapsError(f"{file.path} is empty. Export it again, or leave it out.")
    chosen = max(found, key=lambda name: is_header(found[name].header or ()))
    return found[chosen]._replace(other_sheets=[name for name in sheets if name != chosen])


def _sheets_as_csv(file: Member, most_rows: int | None) -> Iterator[tuple[str, bytes]]:
    import openpyxl  # type: ignore[import-untyped]

    content, count = io.BytesIO(file.read()), 0
    try:
        if sum(part.file_size for part in zipfile.ZipFile(content).infolist()) > LARGEST_WORKBOOK:
            raise MircapsError(f"{file.path} unpacks to over {LARGEST_WORKBOOK:,} bytes, the limit. Save it as CSV.")
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it does not know
            for sheet in openpyxl.load_workbook(content, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # which often count a million formatted rows
                rows = []
                for row in islice(sheet.iter_rows(values_only=True), most_rows and most_rows + _LINES_ABOVE_HEADER):
                    check_cells(file, count := count + (len(row) or 1))
                    if any(cells := [_as_text(value) for value in row]):
                        rows.append(cells[: max(at for at, cell in enumerate(cells) if cell) + 1])
                if rows:
                    text, width = io.StringIO(), max(map(len, rows))
                    check_cells(file, width * len(rows))
                    csv.writer(text).writerows(row + [""] * (width - len(row)) for row in rows)
                    yield sheet.title, text.getvalue().encode()
    except MircapsError:
        raise
    except Exception as error:  # openpyxl has no error of its own for a damaged workbook
        raise MircapsError(f"{file.path} cannot be read as an Excel workbook ({error}). Save it again.") from None


def _as_text(value: Any) -> str:
    return "" if value is None else str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _delimited_cells(file: Member, handed_over: list[bytes], is_header: IsHeader, most_rows: int | None) -> Cells:
    """The bytes come in a list, which is emptied, so that no caller keeps them alive while the columns are tidied."""
    data = handed_over.pop()
    start = data[:_LONGEST_START].decode(errors="ignore")
    separator, width, header, offset = _find_start(file, start, is_header)
    if most_rows:
        data = data[: data.rfind(b"\n", 0, _LONGEST_START) + 1 if len(data) > _LONGEST_START else None]
    columns, overfull = _plain_columns(memoryview(data)[offset:], separator, width), False
    if columns is None:
        columns, overfull = _lenient_columns(file, data[offset:].decode(), separator, width, most_rows)
    del data
    for number, column in enumerate(columns):
        columns[number] = _tidied(file, whole(column[:most_rows]))
    return Cells(header, columns, overfull)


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
        raise _not_closed(file, swallowed[0].as_py())
    return column


def _not_closed(file: Member, cell: str) -> MircapsError:
    return MircapsError(
        f"{file.path}: the cell starting {cell[:60]!r} runs over the rows below it, "
        "because a quotation mark is not closed. Close it, or double it."
    )


def _find_start(file: Member, text: str, is_header: IsHeader) -> tuple[str, int, list[str] | None, int]:
    """The separator, the number of columns, the header if there is one, and where the data starts."""
    offset = 0
    above: list[str] = []
    for line in islice(io.StringIO(text, newline=""), _LINES_ABOVE_HEADER):
        rows = sorted(((_split(line, each), each) for each in _SEPARATORS), key=lambda pair: -len(pair[0]))
        check_columns(file, len(rows[0][0]))
        for row, separator in rows:
            if len(row) > 1 and is_header(row) and not any(map(names_an_image, row)):
                return separator, len(row), row, offset + len(line.encode())
        for row, separator in sorted(rows, key=lambda pair: len(pair[0][0])):
            if any(row[1:]) and is_header(numbered := [str(number + 1) for number in range(len(row))]):
                return separator, len(row), numbered, offset
            if any(row[1:]) and any(map(names_an_image, row)):
                # A full row just above the data is a header, though not one that the caller knows.
                if above and sum(map(bool, header := _split(above[-1], separator))) > 1:
                    return separator, len(header), header, offset
                return separator, len(row), None, offset
        if line.strip(_SEPARATORS + " \r\n"):
            above.append(line)
        offset += len(line.encode())
    if not any(separator in line for separator in _SEPARATORS for line in above[:2]):
        advice = "Give it a column of image names and others, with commas or tabs between them."
    else:
        advice = "Name the columns, or give their numbers, as in --columns image=1,caption=2."
    raise MircapsError(
        f"{file.path} has no header that names an image column; it starts {''.join(above)[:200]!r}. {advice}"
    )


def _split(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(_lenient_rows(line, separator), [""])]


def _plain_columns(data: memoryview, separator: str, width: int) -> list[Column] | None:
    """A file as a program writes it. Arrow reads that seven times as fast as Python can, which a million rows show."""
    if not _FIRST_CHARACTER.match(data) or not _is_well_quoted(data, separator):
        return None
    names = [str(number) for number in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
            # `Member.utf8` has checked the encoding.
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    return list(table.columns)


def _is_well_quoted(data: memoryview, separator: str) -> bool:
    """Whether each quotation mark opens a cell, closes it or is doubled. In TSV, none may span lines either."""
    content, inside = np.frombuffer(data, np.uint8), 0
    at_an_edge = np.isin(np.arange(256), list(f'{separator}"\r\n'.encode()))
    for start in range(0, len(content), _LONGEST_START):
        part = content[start : start + _LONGEST_START]
        marks = np.flatnonzero(part == ord('"'))
        beside = np.concatenate([marks[inside::2] - 1, marks[1 - inside :: 2] + 1]) + start
        if not at_an_edge[content.take(beside, mode="clip")].all():
            return False
        if separator == "\t" and ((np.searchsorted(marks, np.flatnonzero(part == ord("\n"))) + inside) % 2).any():
            return False
        inside = (inside + len(marks)) % 2
    return not inside


def _lenient_columns(
    file: Member, text: str, separator: str, width: int, most_rows: int | None
) -> tuple[list[Column], bool]:
    chunks: list[list[pa.Array]] = [[] for _ in range(width)]
    overfull, reader = False, islice(_lenient_rows(text, separator, file), most_rows)
    while rows := list(islice(reader, RECORDS_PER_BATCH)):
        check_cells(file, (len(chunks[0]) * RECORDS_PER_BATCH + len(rows)) * width)
        overfull |= any(any(row[width:]) for row in rows)
        batch = [_fitted(row, width, separator) for row in rows]
        for chunk, cells in zip(chunks, zip(*batch, strict=True), strict=True):
            chunk.append(texts(cells))
    return [pa.chunked_array(chunk, pa.string()) for chunk in chunks], overfull


def _lenient_rows(text: str, separator: str, file: Member | None = None) -> Iterator[list[str]]:
    """A file as people type it. Quotation marks are part of the text unless they enclose a whole cell.

    TSV is mostly written without quoting, so there a quoted cell never includes the tab of a later row.
    """
    enclosed = r'(?:[^"\r\n]++|"")*+(?:[^"\t]++|"")*+' if separator == "\t" else r'(?:[^"]++|"")*+'
    cell = re.compile(rf' *+(?:"({enclosed})" *+(?![^{separator}\r\n])|([^{separator}\r\n]*+))(\r\n|.|)', re.S)
    at = 0
    while at < len(text) and (line := _LINE.match(text, at)):
        if '"' not in line[1]:
            yield line[1].split(separator)
            at = line.end()
            continue
        row, end = [], separator
        while end == separator and (found := cell.match(text, at)):
            (quoted, plain, end), at = found.groups(), found.end()
            if file and separator != "\t" and plain and _OPEN_QUOTATION.match(text, found.start(2)):
                raise _not_closed(file, plain)
            row.append(quoted.replace('""', '"') if plain is None else plain)
        yield row


def _fitted(row: list[str], width: int, separator: str) -> list[str]:
    """A short row is padded. In a long one, the last cell is text that was typed with the separator in it."""
    if len(row) <= width:
        return row + [""] * (width - len(row))
    return [*row[: width - 1], f"{separator} ".join(filter(None, map(str.lstrip, row[width - 1 :])))]
