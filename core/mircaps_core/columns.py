"""Small helpers for working on whole Arrow columns at once."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Column: TypeAlias = pa.Array | pa.ChunkedArray
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]


def whole(column: Column) -> pa.Array:
    """The column in one piece."""
    if isinstance(column, pa.ChunkedArray):
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def numbers(column: Column) -> NDArray[Any]:
    """The column as a NumPy array."""
    array: NDArray[Any] = column.to_numpy(zero_copy_only=False)
    return array


def texts(values: Sequence[str | None]) -> pa.Array:
    """A string column, also when it is empty or all null."""
    return pa.array(values, pa.string())


def joined(*parts: Column | str) -> Column:
    """The parts of each row, written one after another."""
    return pc.binary_join_element_wise(*(p if isinstance(p, str) else p.cast(pa.string()) for p in parts), "")


def positions(values: Column | NDArray[Any], among: Column | NDArray[Any]) -> Indices:
    """Where each value first stands in `among`, or -1."""
    found = pc.index_in(values, value_set=pa.array(among) if isinstance(among, np.ndarray) else among)
    return numbers(found.fill_null(-1)).astype(np.int64)


def sorted_positions(values: NDArray[Any], ordered: NDArray[Any]) -> Indices:
    """As `positions`, among sorted values. For many look-ups it saves building a hash table each time."""
    if not len(ordered):
        return np.full(len(values), -1)
    at = np.minimum(np.searchsorted(ordered, values), len(ordered) - 1)
    return np.where(ordered[at] == values, at, -1)


def take_or_null(rows: Column | pa.Table, at: Indices) -> Any:
    """The rows at these positions, and null for each -1."""
    return rows.take(pa.array(at, mask=at < 0))


def with_column(table: pa.Table, name: str, column: Column) -> pa.Table:
    """The table with this column in place of the one of that name."""
    return table.set_column(table.schema.get_field_index(name), name, column)


def is_in(values: Column | NDArray[Any], among: Column | NDArray[Any]) -> Mask:
    """Which values stand in `among`."""
    return positions(values, among) >= 0


def equals(column: Column, value: object) -> Mask:
    """Which rows hold this value. A null holds none."""
    return numbers(pc.equal(column, value).fill_null(False))


def value_counts(column: Column) -> Counter[Any]:
    """How many rows hold each value."""
    values, counts = pc.value_counts(column).flatten()
    return Counter(dict(zip(values.to_pylist(), counts.to_pylist(), strict=True)))


def distinct(column: Column) -> tuple[list[Any], Indices]:
    """The different values, and for each row which of them it holds."""
    heads, run = runs(column)
    values = pc.unique(heads)
    return values.to_pylist(), positions(heads, values)[run]


def runs(column: Column) -> tuple[Column, Indices]:
    """The first of each run of equal rows, and each row's run. Comparing neighbours is far cheaper than hashing."""
    starts = run_starts(column)
    return column.filter(starts), np.cumsum(starts, dtype=np.int64) - 1


def run_starts(column: Column) -> Mask:
    """Which rows differ from the one before."""
    starts = np.ones(len(column), bool)
    if len(column) > 1:
        starts[1:] = numbers(pc.not_equal(column[1:], column[:-1]).fill_null(True))
    return starts


def map_distinct(column: Column, function: Callable[[Any], Any], kind: pa.DataType) -> pa.Array:
    """`function` of each row, called once for each different value."""
    values, codes = distinct(column)
    return pa.array([function(value) for value in values], kind).take(codes)


def first_of_each(keys: NDArray[Any]) -> Mask:
    """Which rows are the first with their key."""
    first = np.zeros(len(keys), bool)
    first[np.unique(keys, return_index=True)[1]] = True
    return first


def offsets_of(owners: Indices, owner_count: int) -> Indices:
    """Where the rows of each owner start, and the last ones end, once rows are sorted by owner."""
    return np.concatenate([[0], np.cumsum(np.bincount(owners, minlength=owner_count))]).astype(np.int64)


def concatenated_ranges(starts: Indices, counts: Indices) -> Indices:
    """`range(start, start + count)` for each pair, one after another: `[5, 0], [2, 3]` gives `5, 6, 0, 1, 2`."""
    ranges: Indices = np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
    return ranges


def lists(offsets: Indices, values: Column) -> pa.Array:
    """The values cut into lists at the offsets."""
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), whole(values))


def owners_of(per_row: Column) -> Indices:
    """For each item of a column of lists, the row that it stands in."""
    return numbers(pc.list_parent_indices(whole(per_row)))


def python_values(column: Column) -> Iterator[Any]:
    """The values one by one, without holding them all as Python objects."""
    for start in range(0, len(column), 65_536):
        yield from column.slice(start, 65_536).to_pylist()


def conformed(table: pa.Table, schema: pa.Schema, columns: Sequence[str] | None = None) -> pa.Table:
    """These columns, or all, as the schema has them. Those that an earlier format version lacked are null."""
    fields = [schema.field(name) for name in columns or schema.names]
    present = set(table.column_names)
    values = [table[field.name] if field.name in present else pa.nulls(len(table), field.type) for field in fields]
    return pa.table(values, schema=pa.schema(fields, schema.metadata))


def release_memory() -> None:
    """Arrow's allocator and C's each keep what a finished step freed, and the next step may need the other."""
    pa.default_memory_pool().release_unused()
    pa.system_memory_pool().release_unused()


def table_of(schema: pa.Schema, **columns: Any) -> pa.Table:
    """A table from columns, sequences or single values that hold for every row. Columns left out are null."""
    values = [columns.get(name) for name in schema.names]
    single = (str, int, type(None))
    length = next(len(value) for value in values if not isinstance(value, single))

    def column(value: Any, kind: pa.DataType) -> Column:
        if isinstance(value, single):
            return pa.repeat(pa.scalar(value, kind), length)
        return value.cast(kind) if isinstance(value, pa.Array | pa.ChunkedArray) else pa.array(value, kind)

    return pa.table([column(value, kind) for value, kind in zip(values, schema.types, strict=True)], schema=schema)


def connected(count: int, pairs: Indices) -> Indices:
    """For each of `count` items, the lowest item that a chain of pairs leads to. SciPy is not in the base install."""
    leader = np.arange(count)
    while len(pairs := np.sort(leader[pairs[leader[pairs[:, 0]] != leader[pairs[:, 1]]]], axis=1)):
        np.minimum.at(leader, pairs[:, 1], pairs[:, 0])
        while (leader[leader] != leader).any():
            leader = leader[leader]
    return leader
