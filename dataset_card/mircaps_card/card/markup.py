"""The card's tables and chart, and users' text in them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape

from mircaps_core.printable import counted

_MOST_TABLE_ROWS = 30
_MOST_BARS = 20
_LONGEST_LABEL = 22
_WIDTH, _ROW, _TOP, _LEFT, _LONGEST_BAR = 680, 22, 40, 160, 430


def counts_table(what: str, unit: str, counts: Counter[str]) -> str:
    ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    rows = [[unlinked(name), count] for name, count in ranked[:_MOST_TABLE_ROWS]]
    if rest := ranked[_MOST_TABLE_ROWS:]:
        rows.append([f"{len(rest):,} more", sum(count for _, count in rest)])
    return table([what, unit], rows)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    body = list(rows)
    rule = ["---:" if body and isinstance(body[0][at], int) else "---" for at in range(len(header))]
    cells = ([f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row] for row in (header, rule, *body))
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def plain(text: str) -> str:
    """Text that Markdown shows as it is, on one line."""
    return _escaped(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)", " ".join(text.split()))


def paragraph(text: str) -> str:
    """The publisher's words, which begin no heading or list. A bare address stays a link."""
    return _escaped(r"^[#+=-]|(?<=\d)[.)](?= )", plain(text))


def unlinked(text: str) -> str:
    """A user's text, in which not even a bare address becomes a link."""
    return _escaped(r"@|:(?=//)|(?<=www)\.", plain(text))


def _escaped(pattern: str, text: str) -> str:
    return re.sub(pattern, lambda found: f"&#{ord(found[0])};", text)


def category_chart(boxes: Counter[str]) -> str:
    """An SVG of horizontal bars, with a background of its own so that it reads on a dark page too."""
    bars = sorted(boxes.items(), key=lambda bar: (-bar[1], bar[0]))
    if len(bars) > _MOST_BARS:
        bars, rest = bars[: _MOST_BARS - 1], bars[_MOST_BARS - 1 :]
        bars.append((counted(len(rest), "other category"), sum(count for _, count in rest)))
    height, most = _TOP + _ROW * len(bars) + 12, max((count for _, count in bars), default=1)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}" '
        'font-family="sans-serif" font-size="13" fill="#222" role="img">',
        "<title>Boxes by category</title>",
        f'<rect width="{_WIDTH}" height="{height}" fill="#fff"/>',
        f'<text x="{_LEFT}" y="24" font-weight="bold">{counted(boxes.total(), "box")}, by category</text>',
    ]
    for number, (name, count) in enumerate(bars):
        top, length = _TOP + _ROW * number, max(1, round(_LONGEST_BAR * count / most))
        label = "".join(filter(str.isprintable, name))
        label = label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 1]}…"
        lines += [
            f'<text x="{_LEFT - 8}" y="{top + 13}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{_LEFT}" y="{top}" width="{length}" height="{_ROW - 5}" fill="#3b6ea8"/>',
            f'<text x="{_LEFT + length + 6}" y="{top + 13}">{count:,}</text>',
        ]
    return "\n".join([*lines, "</svg>\n"])
