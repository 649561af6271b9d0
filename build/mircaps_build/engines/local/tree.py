"""One image and its requests as a single sequence of tokens.

The requests of a wave are sorted and numbered as rows, and the tokens that they begin with in common are stored
once. Every token is visible to a range of rows, `first` to `last`, and looks only at earlier tokens that its own
first row can see. The image is visible to all rows, so its keys and values are read once per step, not once per row.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from mircaps_build.engines.interface import GREEDY, Ask, Request
from mircaps_build.engines.local.sampling import Sampler

# The lines of a token table. Qwen-VL gives a token three positions; other models use the first.
TOKEN, POSITIONS, FIRST, LAST = 0, slice(1, 4), 4, 5
Table = NDArray[np.int32]

_EVERY_ROW = np.iinfo(np.int32).max


@dataclass(eq=False)
class Row:
    """One request under way. `index` is its place in the round, `slot` that of its newest token in the tree."""

    index: int
    ask: Ask
    prompt: list[int]
    number: int = 0
    slot: int = 0
    position: int = 0
    written: list[int] = field(default_factory=list)
    sampler: Sampler = field(init=False)

    def __post_init__(self) -> None:
        self.sampler = Sampler(self.ask.sampling if isinstance(self.ask, Request) else GREEDY)

    @property
    def room(self) -> int:
        """How many of its answer's tokens the model may have to read back."""
        return self.ask.max_new_tokens - 1 if isinstance(self.ask, Request) else 0


class Tree:
    """The first `read` tokens have been through the model; those up to `length` are waiting."""

    def __init__(self, prefix: list[int]) -> None:
        self.prefix_length = self.length = len(prefix)
        self.read = 0
        self.table: Table = np.zeros((6, self.length), np.int32)
        self.table[TOKEN], self.table[LAST] = prefix, _EVERY_ROW
        self.place_prefix(np.arange(self.length, dtype=np.int32))

    @property
    def capacity(self) -> int:
        return int(self.table.shape[1])

    def place_prefix(self, positions: Table) -> None:
        """Set the image's positions, which must be done before any row is planted."""
        self.table[POSITIONS, : self.prefix_length] = positions

    def plant(self, rows: list[Row]) -> None:
        """Replace the last wave by `rows`, which are put in order, and keep the image."""
        rows.sort(key=lambda row: row.prompt)
        self.length, self.read = self.prefix_length, min(self.read, self.prefix_length)
        table = np.empty((6, self.length + sum(len(row.prompt) + row.room for row in rows)), np.int32)
        table[:, : self.length] = self.table[:, : self.length]
        after_prefix = int(table[POSITIONS, : self.length].max()) + 1
        previous: list[int] = []
        path: list[int] = []
        for number, row in enumerate(rows):
            # A row's last token is always its own: that is where its answer is read.
            shared = _common_length(previous[:-1], row.prompt[:-1])
            own = slice(self.length, self.length + len(row.prompt) - shared)
            table[TOKEN, own] = row.prompt[shared:]
            table[POSITIONS, own] = np.arange(shared, len(row.prompt)) + after_prefix
            table[FIRST, own] = number
            path[shared:] = range(own.start, own.stop)
            table[LAST, path] = number
            row.number, row.slot, row.position = number, own.stop - 1, after_prefix + len(row.prompt) - 1
            self.length, previous = own.stop, row.prompt
        self.table = table[:, : self.length + sum(row.room for row in rows)]

    def extend(self, rows: list[Row]) -> None:
        """Queue the token that each row has just written."""
        columns = []
        for slot, row in enumerate(rows, self.length):
            row.slot = slot
            row.position = position = row.position + 1
            columns.append((row.written[-1], position, position, position, row.number, row.number))
        if columns:
            self.table.T[self.length : self.length + len(rows)] = columns
            self.length += len(rows)


def _common_length(one: list[int], other: list[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
