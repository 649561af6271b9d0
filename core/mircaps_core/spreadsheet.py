"""CSV files whose cells stay text when a spreadsheet opens them."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mircaps_core.columns import Column

_FORMULA_START = r"'*[=+\-@\t\r]"


def csv_bytes(table: pa.Table, *, header: bool = True) -> bytes:
    """The table as UTF-8 CSV, with an apostrophe before each cell that would be taken for a formula."""
    columns = [
        _replace_start(column, f"^({_FORMULA_START})", r"'\1") if column.type == pa.string() else column
        for column in table.columns
    ]
    sink = pa.BufferOutputStream()
    if header:
        pyarrow.csv.write_csv(table.slice(0, 0), sink, pyarrow.csv.WriteOptions(quoting_header="none"))
    pyarrow.csv.write_csv(pa.table(columns, table.column_names), sink, pyarrow.csv.WriteOptions(include_header=False))
    return bytes(sink.getvalue())


def csv_parts(pieces: Iterable[pa.Table]) -> Iterator[bytes]:
    """One CSV file from the pieces of a table."""
    return (csv_bytes(piece, header=not number) for number, piece in enumerate(pieces))


def without_formula_guard(column: Column) -> Column:
    """Undo the apostrophes of `csv_bytes`."""
    return _replace_start(column, f"^'({_FORMULA_START})", r"\1")


def _replace_start(column: Column, pattern: str, replacement: str) -> Column:
    # Both patterns need a first character that is rare, and looking for those is several times quicker.
    firsts = pc.unique(pc.binary_slice(column.cast(pa.binary()), 0, 1)).drop_null().to_pylist()
    if not set(b"".join(firsts)).intersection(b"'=+-@\t\r"):
        return column
    return pc.replace_substring_regex(column, pattern, replacement, max_replacements=1)
