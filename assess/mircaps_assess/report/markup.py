"""The parts of a page: tags, tables and charts. Whatever is not `Html` is escaped, so text stays text."""

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib.resources import files
from typing import TypeAlias
from urllib.parse import urlencode

from mircaps_assess.statistics.figures import round_step
from mircaps_core.assessment import Figure

_WIDTH, _HEIGHT = 320, 128
_LEFT, _RIGHT, _TOP, _BASE = 14, 306, 20, 108
_MOST_TICKS = 7


class Html(str):
    """Markup that is ready for the page."""


Content: TypeAlias = "str | Iterable[Content] | None"

ROWS_SHOWN = 25
DASH = "\N{EN DASH}"
TIMES = "\N{MULTIPLICATION SIGN}"


def html(content: Content) -> Html:
    if content is None or isinstance(content, Html):
        return content or Html()
    return Html(escape(content) if isinstance(content, str) else "".join(map(html, content)))


def tag(name: str, /, *content: Content, **attributes: object) -> Html:
    """`tag("td.note", text)` gives the element a class. `_` in an attribute's name is written `-`."""
    name, *classes = name.split(".")
    named = {"class": " ".join(classes) or None, **attributes}
    written = "".join(
        f' {key.replace("_", "-")}="{escape(str(value))}"' for key, value in named.items() if value is not None
    )
    return Html(f"<{name}{written}>" + ("" if name in ("img", "meta", "link") else f"{html(content)}</{name}>"))


def document(title: str, body: Content, style_sheet: str | None = None) -> str:
    """A whole page, which runs no script and fetches nothing but a `style_sheet` from beside it on the disk."""
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline' file:"
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("title", title),
        tag("style", Html((files("mircaps_assess.report") / "report.css").read_text(encoding="utf-8"))),
        style_sheet and tag("link", rel="stylesheet", href=style_sheet),
    ]
    return "<!doctype html>\n" + tag("html", tag("head", head), tag("body", tag("main", body)), lang="en") + "\n"


def table(head: Sequence[Content], rows: Iterable[Sequence[Content]], total: Sequence[Content] | None = None) -> Html:
    """The first column names the row, and the others hold numbers."""

    def line(cells: Sequence[Content]) -> Html:
        return tag("tr", tag("th", cells[0], scope="row"), (tag("td", cell) for cell in cells[1:]))

    header = tag("thead", tag("tr", (tag("th", cell, scope="col") for cell in head)))
    return tag("div.scroll", tag("table", header, tag("tbody", map(line, rows)), total and tag("tfoot", line(total))))


def long_table(head: Sequence[Content], rows: Sequence[Sequence[Content]]) -> Html:
    """A table of any length. All but its first rows are collapsed."""
    return tag("div", table(head, rows[:ROWS_SHOWN]), collapsed(len(rows) - ROWS_SHOWN, table(head, rows[ROWS_SHOWN:])))


def collapsed(count: int, content: Content) -> Content:
    return tag("details", tag("summary", f"{count:,} more"), content) if count > 0 else None


def to_viewer(*content: Content, **query: str) -> Html:
    """A link that works where `mircaps view` serves the report."""
    return tag("a.view", *content, href=f"./#{urlencode(query)}")


def id_link(image_or_region: str) -> Html:
    return to_viewer(tag("code", image_or_region), id=image_or_region)


def beside(ours: Content, paper: str | None) -> Content:
    """Our figure with the paper's under it."""
    return [ours, paper and tag("span.paper", paper)]


def note(*content: Content) -> Html:
    return tag("p.note", *content)


def share(part: float, whole: float) -> str:
    if not part:
        return "0%"
    return "<0.1%" if part < whole / 1000 else f"{part / whole:.1%}"


def histogram(title: str, figure: Figure, paper: float | None = None) -> Html:
    """With a solid line at our mean and a dashed one at the paper's."""
    edges, counts = figure.histogram.edges, figure.histogram.counts
    marks = {"ours": figure.mean} | ({} if paper is None else {"theirs": paper})
    step = edges[1] - edges[0]
    low, high = min(edges[0], *marks.values()) - step, max(edges[-1], *marks.values()) + step

    def x(value: float) -> float:
        return round(_LEFT + (value - low) / (high - low) * (_RIGHT - _LEFT), 1)

    parts: list[Content] = []
    for start, end, count in zip(edges, edges[1:], counts, strict=False):
        if count:
            height = round(max(1, count / max(counts) * (_BASE - _TOP - 4)), 1)
            width = round(max(1.5, x(end) - x(start) - 1), 1)
            tip = tag("title", f"{start:,g} to {end:,g}: {count:,}")
            parts.append(tag("rect", tip, x=x(start), y=round(_BASE - height, 1), width=width, height=height))
    parts.append(tag("line.axis", x1=_LEFT, x2=_RIGHT, y1=_BASE, y2=_BASE))
    for tick in _ticks(low, high):
        parts.append(tag("line.axis", x1=x(tick), x2=x(tick), y1=_BASE, y2=_BASE + 3))
        parts.append(tag("text", f"{tick:,g}", x=x(tick), y=_BASE + 15, text_anchor="middle"))
    parts += [tag(f"line.{kind}", x1=x(value), x2=x(value), y1=_TOP - 12, y2=_BASE) for kind, value in marks.items()]
    digits = 0 if abs(figure.mean) >= 500 else 2
    key = [tag("span.key.ours", f"mean {figure.mean:,.{digits}f}")]
    if paper is not None:
        key.append(tag("span.key.theirs", f"paper {paper:,.{digits}f}"))
    drawing = tag("svg", parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=f"Histogram: {title}")
    return tag("figure.chart", tag("figcaption", tag("b", title), tag("span.keys", key)), drawing)


def bars(counts: Mapping[str, int], images: Mapping[str, int], paper: Mapping[str, int], paper_total: int) -> Html:
    """Each category's share of all boxes, with a mark at the paper's share where it gives one."""
    whole = sum(counts.values())
    longest = max(max(count / whole, paper.get(name, 0) / paper_total) for name, count in counts.items())
    rows: list[list[Content]] = []
    for name, count in counts.items():
        track = [tag("i.bar", style=f"width:{count / whole / longest:.2%}") if count else None]
        theirs = None
        if name in paper:
            track.append(tag("i.mark", style=f"left:{paper[name] / paper_total / longest:.2%}"))
            theirs = tag("span.paper.alone", f"{paper[name]:,} · {share(paper[name], paper_total)}")
        ours = [f"{images.get(name, 0):,}", f"{count:,}", share(count, whole)]
        rows.append([to_viewer(name, category=name) if count else name, *ours, theirs, tag("span.track", track)])
    return tag("div.dense.bars", long_table(["Category", "Images", "Boxes", "Share", "Paper", ""], rows))


def stacked(parts: Mapping[str, int]) -> Html:
    """One bar divided among up to three parts."""
    pieces = (
        tag(f"i.part{at}", style=f"flex:{count}", title=f"{name}: {count:,}")
        for at, (name, count) in enumerate(parts.items())
        if count
    )
    return tag("span.stack", pieces)


def _ticks(low: float, high: float) -> list[float]:
    step = round_step((high - low) / _MOST_TICKS)
    return [round(step * index, 6) for index in range(math.ceil(low / step), math.floor(high / step) + 1)]
