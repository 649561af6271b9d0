"""Closing summaries. Plain `print`, so that users' text is never read as markup."""

from collections.abc import Mapping, Sequence


def print_rows(rows: Mapping[str, Mapping[str, int]]) -> None:
    """Rows by config and split."""
    from mircaps_core.schemas import SPLITS

    width = max(9, *map(len, rows))
    print(f"  {'rows':<{width}}" + "".join(f"{split:>12}" for split in SPLITS))
    for config, counts in rows.items():
        print(f"  {config:<{width}}" + "".join(f"{counts.get(split, 0):>12,}" for split in SPLITS))


def print_table(rows: Sequence[Sequence[str]], right: Sequence[int], indent: str = "") -> None:
    """The columns numbered in `right` are set flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.rjust(widths[at]) if at in right else cell.ljust(widths[at]) for at, cell in enumerate(row))
        print(indent + "  ".join(cells).rstrip())


def print_counts(counts: Mapping[str, int]) -> None:
    for reason, count in counts.items():
        print(f"{count:>11,}  {reason}")
