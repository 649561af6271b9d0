"""The dataset card: `template.md` and a chart, filled from what the staged shards hold."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from pathlib import PurePath
from string import Template
from typing import Any

import yaml

from mircaps_card.card import facts
from mircaps_card.card.facts import Tally
from mircaps_core.assessment import Assessment, Figure
from mircaps_core.catalogue import CATALOGUE, IN_PAPER
from mircaps_core.folder.store import digest
from mircaps_core.published import COUNTS, RESTRICTIONS, Release, count_name
from mircaps_core.schemas import SPLITS

_MOST_TABLE_ROWS = 30
_SIZE_CATEGORIES = ("n<1K", "1K<n<10K", "10K<n<100K", "100K<n<1M", "1M<n<10M", "10M<n<100M")
_GATE_PROMPT = (
    "Each image is under its own licence, which its row states, and the restricted images are under their "
    "sources' terms. Some images come from surveillance cameras and show people who may be identifiable."
)
_GATE_NOTE = "First accept the terms on this page, and sign in with `hf auth login`."
_GATE_FIELDS = {
    "Affiliation": "text",
    "Intended use": "text",
    "I will follow each image's licence and each source's terms": "checkbox",
    "I will not use the data to identify, track or profile anyone": "checkbox",
}
_MOST_BARS = 20
_LONGEST_LABEL = 22
_WIDTH, _ROW, _TOP, _LEFT, _LONGEST_BAR = 680, 22, 40, 160, 430


def readme(release: Release, total: Tally, assessment: Assessment | None) -> str:
    counts, rows = total["counts"], release.row_counts()
    first = next(iter(rows))
    body = Template(files(__package__).joinpath("template.md").read_text(encoding="utf-8")).substitute(
        repo=release.repo,
        version=release.version,
        page=facts.page_of(release),
        summary=facts.SUMMARY,
        totals=", ".join(f"{counts[what]:,} {count_name(what)}" for what in COUNTS if what != "restricted pictures"),
        openness=_openness(counts),
        coverage=_coverage(release),
        access=_GATE_NOTE if release.gated else "",
        usage="\n".join(f"{name} = {_load(release, name, own)}" for name, own in rows.items()),
        captions_only="captions = "
        + _load(release, first, rows[first], ', streaming=True, columns=["image_id", "captions"]')
        + "  # `columns` needs datasets 4",
        rows=_table(
            ["Config", "Holds", *SPLITS],
            (
                [f"`{name}`", facts.config_meaning(name), *(own[split] for split in SPLITS)]
                for name, own in rows.items()
            ),
        ),
        columns=_columns(release),
        categories=_counts_table("Category", "Boxes", total["categories"]),
        sources=_sources(release),
        restrictions=_restrictions(release, total["restrictions"]),
        credits="\n".join(_credit(name, source.kind) for name, source in release.sources.items()),
        origins=_counts_table("Origin", "Captions", total["origins"]),
        grounded=_grounded(total),
        quality=_quality(release, assessment),
        excluded=f"{release.excluded:,} so far" if release.excluded else "none so far",
        history="\n\n".join(
            f"### {notes.version} ({notes.date})\n\n" + "\n".join(f"- {change}" for change in notes.changes)
            for notes in release.history
        ),
        citations=f"{facts.MIRCAPS_CITATION}\n\n{facts.DENSEWORLD_CITATION}",
    )
    header = yaml.safe_dump(_header(release, rows), sort_keys=False, allow_unicode=True, width=10_000)
    return f"---\n{header}---\n\n" + re.sub(r"\n{3,}", "\n\n", body)


def _header(release: Release, rows: dict[str, dict[str, int]]) -> dict[str, Any]:
    # `datasets` would serve the cached rows of an earlier staging in a folder of the same name.
    label = f"Version {release.version}, {digest(release.files)}"
    configs: list[dict[str, Any]] = [
        {
            "config_name": name,
            "description": label,
            "data_files": [
                {"split": split, "path": facts.shard_pattern(name, split)} for split in SPLITS if own[split]
            ],
        }
        for name, own in rows.items()
    ]
    configs[0]["default"] = True
    digits = len(str(sum(sum(own.values()) for own in rows.values())))
    gate = {"extra_gated_prompt": _GATE_PROMPT, "extra_gated_fields": _GATE_FIELDS}
    return {
        "pretty_name": facts.TITLE,
        "language": ["en"],
        "license": "other",
        "license_name": "per-image",
        "license_link": f"{facts.page_of(release)}#sources-and-licences",
        "annotations_creators": ["machine-generated", "found"],
        "task_categories": ["image-to-text", "object-detection"],
        "tags": ["image-captioning", "region-captioning", "grounded-captioning", "cctv"],
        "size_categories": [_SIZE_CATEGORIES[min(max(digits - 3, 0), len(_SIZE_CATEGORIES) - 1)]],
        "configs": configs,
        **(gate if release.gated else {}),
    }


def _load(release: Release, config: str, rows: dict[str, int], more: str = "") -> str:
    split = next(split for split in SPLITS if rows[split])
    return f'load_dataset("{release.repo}", "{config}", split="{split}", revision="v{release.version}"{more})'


def _coverage(release: Release) -> str:
    papers = sum(source.kind == "paper" and name in IN_PAPER for name, source in release.sources.items())
    own = len(release.sources) - papers
    more = f", and {own:,} that the publisher added" if own else ""
    return f"It draws on {papers or 'none'} of the paper's {len(IN_PAPER)} sources{more}."


def _openness(counts: Counter[str]) -> str:
    restricted = counts["restricted pictures"]
    if not restricted:
        return "All the images are here."
    return (
        f"{counts['pictures'] - restricted:,} images are here. The other {restricted:,} may not be redistributed, "
        "so the `_restricted` configs hold their captions and hashes without pixels."
    )


def _columns(release: Release) -> str:
    having: dict[str, list[str]] = {}
    for config, columns in release.columns.items():
        for column in columns:
            having.setdefault(column, []).append(config)

    def where(configs: list[str]) -> str:
        return "all" if len(configs) == len(release.columns) else ", ".join(f"`{config}`" for config in configs)

    rows = ([f"`{name}`", where(configs), facts.COLUMNS.get(name, "")] for name, configs in having.items())
    return _table(["Column", "Configs", "Meaning"], rows)


def _sources(release: Release) -> str:
    rows = (
        [
            f"`{name}`",
            source.domain,
            *(source.counts[what] for what in COUNTS),
            ", ".join(f"{_plain(licence)} ({count:,})" for licence, count in source.licences.items()),
        ]
        for name, source in release.sources.items()
    )
    return _table(
        ["Source", "Domain", *(count_name(what).capitalize() for what in COUNTS), "Licences of the images"], rows
    )


def _restrictions(release: Release, reasons: Counter[str]) -> str:
    if not reasons:
        return ""
    rows = ([f"`{name}`", meaning, reasons[name]] for name, meaning in RESTRICTIONS.items() if reasons[name])
    text = _table(["`restriction`", "An image is here without pixels because", "Images"], rows)
    if five := [f"`{name}`" for name in release.sources if name in CATALOGUE and CATALOGUE[name].restricted]:
        text += (
            f"\n\nAs in the paper, the boxes of {', '.join(five)} are withheld too: `bbox` is null, and there are no "
            "grounded captions composed from them. `region_id` still says which box each region caption is about."
        )
    return text


def _credit(name: str, kind: str) -> str:
    if kind != "paper" or name not in CATALOGUE:
        return f"- `{name}` was added by the publisher, and is no part of the paper's dataset. Its rows give the terms."
    source = CATALOGUE[name]
    return (
        f"- `{name}`: **[{source.title}]({source.homepage})**, by {source.makers.rstrip('.')}. {_plain(source.terms)}\n"
        f"  Cite: {_plain(source.citation)}"
    )


def _grounded(total: Tally) -> str:
    text = "Boxes come from the sources' own labels unless their `origin` says otherwise:\n\n"
    text += _counts_table("Origin", "Boxes", total["box origins"])
    if total["methods"]:
        text += (
            "\n\nA grounded caption whose `method` is `composed` was made by rules, from the other captions and "
            "the geometry of the boxes. Any other is model-labelled, wholly or in part.\n\n"
        )
        text += _counts_table("Method", "Grounded captions", total["methods"])
    return text


def _quality(release: Release, assessment: Assessment | None) -> str:
    """Source by source: the assessment's totals would include sources that are not published."""
    if assessment is None:
        return "This version was not assessed."
    sources = {name: assessment.sources[name] for name in release.sources if name in assessment.sources}
    figures: dict[str, dict[str, Figure | None]] = {
        "Words per image caption": {
            name: source.captions["image"].words if "image" in source.captions else None
            for name, source in sources.items()
        },
        **{
            f"CLIPScore, {level}": {name: source.clip_score.get(level) for name, source in sources.items()}
            for level in ("image", "region")
        },
        **{
            title: {name: source.measures.get(title.lower()) for name, source in sources.items()}
            for title in ("NIQE", "BRISQUE", "PIQE", "Brightness", "Contrast", "Sharpness")
        },
    }
    measured = {title: column for title, column in figures.items() if any(column.values())}
    rows = (
        [
            f"`{name}`",
            *(f"{figure.mean:,.2f}" if (figure := column[name]) else "" for column in measured.values()),
            source.integrity.corrupted,
            assessment.duplicates.leaks.get(name, 0),
        ]
        for name, source in sources.items()
    )
    text = "Means measured by `mircaps assess`, restricted images included."
    if assessment.sample:
        text += f" Pixels and CLIPScore were measured on a random sample of {assessment.sample.size:,} images."
    if assessment.clip_model:
        # Only the name, since it may be a folder on the publisher's disk.
        text += f" CLIPScore uses {_plain(PurePath(assessment.clip_model).name)}."
    return f"{text}\n\n" + _table(["Source", *measured, "Corrupted", "Held-out images that leak"], rows)


def _counts_table(what: str, unit: str, counts: Counter[str]) -> str:
    ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    rows = [[_unlinked(name), count] for name, count in ranked[:_MOST_TABLE_ROWS]]
    if rest := ranked[_MOST_TABLE_ROWS:]:
        rows.append([f"{len(rest):,} more", sum(count for _, count in rest)])
    return _table([what, unit], rows) if rows else f"This version has no {unit.lower()}."


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    body = list(rows)
    rule = ["---:" if body and isinstance(body[0][at], int) else "---" for at in range(len(header))]
    cells = ([f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row] for row in (header, rule, *body))
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def _plain(text: str) -> str:
    """Text that Markdown shows as it is, on one line."""
    return _escaped(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)", " ".join(text.split()))


def _unlinked(text: str) -> str:
    """A user's text, in which not even a bare address becomes a link."""
    return _escaped(r"@|:(?=//)|(?<=www)\.", _plain(text))


def _escaped(pattern: str, text: str) -> str:
    return re.sub(pattern, lambda found: f"&#{ord(found[0])};", text)


def category_chart(boxes: Counter[str]) -> str:
    """An SVG of horizontal bars, with a background of its own so that it reads on a dark page too."""
    bars = sorted(boxes.items(), key=lambda bar: (-bar[1], bar[0]))
    if len(bars) > _MOST_BARS:
        bars, rest = bars[: _MOST_BARS - 1], bars[_MOST_BARS - 1 :]
        bars.append((f"{len(rest):,} other categories", sum(count for _, count in rest)))
    height, most = _TOP + _ROW * len(bars) + 12, max((count for _, count in bars), default=1)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}" '
        'font-family="sans-serif" font-size="13" fill="#222" role="img">',
        "<title>Boxes by category</title>",
        f'<rect width="{_WIDTH}" height="{height}" fill="#fff"/>',
        f'<text x="{_LEFT}" y="24" font-weight="bold">{boxes.total():,} boxes, by category</text>',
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
