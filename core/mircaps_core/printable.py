"""Summaries that read the same in a terminal and in a notebook."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from mircaps_core.schemas import SPLITS


class Printable:
    """What a command returns. `print`, a prompt and a notebook all show its `lines`."""

    def __init_subclass__(cls) -> None:
        # Set on each class, or `dataclass` would write its own.
        cls.__repr__ = Printable.__repr__  # type: ignore[method-assign]

    def lines(self) -> Iterable[str]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n".join(self.lines())


def counted(count: int, noun: str) -> str:
    """`1 box`, `2,000 boxes`, `3 entries`."""
    plural = re.sub(r"(?<=[^aeiou])y$", "ie", noun) + ("es" if noun.endswith("x") else "s")
    return f"{count:,} {noun if abs(count) == 1 else plural}"


def first_few(names: Sequence[str], most: int, separator: str = ", ") -> str:
    """`a, b and 7 more`."""
    return separator.join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def listed(items: Sequence[str]) -> str:
    """`a, b and c`."""
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def count_lines(counts: Mapping[str, int]) -> Iterator[str]:
    """Counts by reason. One that starts with a plural, as `images left out` does, agrees with a count of 1."""
    for reason, count in counts.items():
        plural = re.match(r"[a-z]{3,}(?<![isu])s\b", reason)
        singular = plural and re.sub(r"(?<=x)e$", "", re.sub("ie$", "y", plural[0][:-1])) + reason[plural.end() :]
        yield f"{count:>11,}  {singular if singular and count == 1 else reason}"


def split_lines(rows: Mapping[str, Mapping[str, int]]) -> Iterator[str]:
    """Counts of each kind of row, by split."""
    width = max([9, *map(len, rows)])
    yield f"  {'rows':<{width}}" + "".join(f"{split:>12}" for split in SPLITS)
    for kind, counts in rows.items():
        yield f"  {kind:<{width}}" + "".join(f"{counts.get(split, 0):>12,}" for split in SPLITS)


def table_lines(rows: Sequence[Sequence[str]], right: Sequence[int], indent: str = "") -> Iterator[str]:
    """The columns numbered in `right` are set flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.rjust(widths[at]) if at in right else cell.ljust(widths[at]) for at, cell in enumerate(row))
        yield indent + "  ".join(cells).rstrip()
