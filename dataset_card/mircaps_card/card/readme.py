"""The dataset card: `template.md` and a chart, filled from what the staged shards hold."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from importlib.resources import files
from pathlib import PurePath
from string import Template
from typing import Any

import yaml

from mircaps_card.card import facts
from mircaps_card.card.facts import Tally
from mircaps_card.card.markup import counts_table, paragraph, plain, table, unlinked
from mircaps_core.assessment import Assessment, Figure
from mircaps_core.catalogue import CATALOGUE, IN_PAPER
from mircaps_core.folder.store import digest
from mircaps_core.printable import counted, listed
from mircaps_core.published import COUNTS, RESTRICTIONS, Release, count_name
from mircaps_core.schemas import SPLITS

_SIZE_CATEGORIES = ("n<1K", "1K<n<10K", "10K<n<100K", "100K<n<1M", "1M<n<10M", "10M<n<100M")
_ORIGINS = {
    "zenodo": "`zenodo:` is the release of the MIRCaps paper's authors, and is **model-labelled**. They prompted "
    "InternVL3.5-14B with each image or crop, its categories, and any species, aircraft model or ship type, then "
    "removed exact duplicates and tidied spacing, punctuation and capitals (*quoted from the paper*, section 2.3).",
    "model": "`model:` names the model that wrote the caption, which is **model-labelled**.",
    "file": "`file:` names the file from which the publisher imported the caption. Its source can say who wrote it.",
    "human": "`human` marks a caption that was written or corrected as an edit.",
}
_BOX_ORIGINS = {
    "source": "the source's own labels",
    "model": "found by a model",
    "human": "drawn or corrected as edits",
}
_PAPERS_FIGURES = """For the authors' whole release, *quoted from the paper* (Tables 3 and 5) and not measured here:

| *Quoted from the paper* | Image captions | Region captions |
|---|---:|---:|
| Mean CLIPScore | 28.50 | 28.62 |
| Raters found everything mentioned to be in the image | 97.33% | 74.32% |
| Raters' mean over eight questions | 78.96% | 57.17% |"""
_GATE_NOTE = "First accept the terms on this page, and sign in with `hf auth login`."
_GATE_FIELDS = {
    "Affiliation": "text",
    "Intended use": "text",
    "I will follow each image's licence and each source's terms": "checkbox",
    "I will not use the data to identify, track or profile anyone": "checkbox",
}


def readme(release: Release, total: Tally, assessment: Assessment | None) -> str:
    """Each sentence is there only if it is true of these rows."""
    counts, rows = total["counts"], release.row_counts()
    first, limitations = next(iter(rows)), facts.limitations_of(release, total)
    some_columns = f', streaming=True, columns=["image_id", "{"captions" if counts["captions"] else "objects"}"]'
    body = Template(files(__package__).joinpath("template.md").read_text(encoding="utf-8")).substitute(
        repo=release.repo,
        version=release.version,
        page=facts.page_of(release),
        title=unlinked(facts.title_of(release)),
        description="\n\n".join(map(paragraph, re.split(r"\n\s*\n", release.description))),
        summary=facts.summary_of(release, total),
        lineage=_lineage(release),
        openness=_openness(counts),
        access=_GATE_NOTE if release.gated else "",
        usage="\n".join(f"{name} = {_load(release, name, own)}" for name, own in rows.items()),
        without_images=f"rows = {_load(release, first, rows[first], some_columns)}  # `columns` needs datasets 4",
        way_back=_way_back(release),
        rows=table(
            ["Config", "Holds", *SPLITS],
            (
                [f"`{name}`", facts.config_meaning(name), *(own[split] for split in SPLITS)]
                for name, own in rows.items()
            ),
        ),
        leaks=_leaks(counts["leaks"]),
        columns=_columns(release),
        categories=_section("### Categories", *_categories(total)),
        terms=_terms(release, total),
        sources=_sources(release),
        restrictions=_restrictions(release, total["restrictions"]),
        credits=_credits(release),
        origins=_section("## Where the annotations come from", *_origins(total)),
        quality=_section(
            "## Quality", _quality(release, assessment), _PAPERS_FIGURES * ("zenodo" in total.caption_kinds())
        ),
        limitations=_section("## Limitations", "\n".join(f"- **{head}** {text}" for head, text in limitations.items())),
        privacy=facts.privacy_of(release),
        excluded=f"{release.excluded:,} so far" if release.excluded else "none so far",
        history="\n\n".join(
            f"### {notes.version} ({notes.date})\n\n" + "\n".join(f"- {change}" for change in notes.changes)
            for notes in release.history
        ),
        citation=_section("## Citation", *_citations(release, total)),
    )
    header = yaml.safe_dump(_header(release, total, rows), sort_keys=False, allow_unicode=True, width=10_000)
    return f"---\n{header}---\n\n" + re.sub(r"\n{3,}", "\n\n", re.sub(r" +\n", "\n", body)).rstrip() + "\n"


def _section(heading: str, *paragraphs: str) -> str:
    return "\n\n".join([heading, *paragraphs]) if any(paragraphs) else ""


def _header(release: Release, total: Tally, rows: dict[str, dict[str, int]]) -> dict[str, Any]:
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
    prompt = f"Each image is under its own licence, which its row states. {facts.privacy_of(release)}"
    gate = {"extra_gated_prompt": prompt, "extra_gated_fields": _GATE_FIELDS}
    counts, kinds = total["counts"], total.caption_kinds()
    made_by_model = total["methods"].keys() - {"composed"} or total["box origins"]["model"]
    creators = {"machine-generated": kinds & {"zenodo", "model"} or made_by_model}
    creators["found"] = kinds - {"zenodo", "model", "human"} or total["box origins"]["source"]
    tasks = {"image-to-text": kinds, "object-detection": counts["boxes"], "image-segmentation": counts["masks"]}
    tags = {
        "image-captioning": counts["captions"],
        "region-captioning": counts["region captions"],
        "grounded-captioning": counts["grounded captions"],
        "cctv": any(source.domain == "cctv" for source in release.sources.values()),
    }

    def those(conditions: Mapping[str, object]) -> list[str]:
        return [name for name, holds in conditions.items() if holds]

    header = {
        "pretty_name": facts.title_of(release),
        "language": those({"en": kinds == {"zenodo"}}),  # other captions may be in any language
        "license": "other",
        "license_name": "per-image",
        "license_link": f"{facts.page_of(release)}#sources-and-licences",
        "annotations_creators": those(creators),
        "task_categories": those(tasks),
        "tags": those(tags),
        "size_categories": [_SIZE_CATEGORIES[min(max(digits - 3, 0), len(_SIZE_CATEGORIES) - 1)]],
        "configs": configs,
        **(gate if release.gated else {}),
    }
    return {key: value for key, value in header.items() if value}


def _load(release: Release, config: str, rows: dict[str, int], more: str = "") -> str:
    split = next(split for split in SPLITS if rows[split])
    return f'load_dataset("{release.repo}", "{config}", split="{split}", revision="v{release.version}"{more})'


def _lineage(release: Release) -> str:
    if not (papers := len(facts.paper_sources(release))):
        return ""
    paper, own = f"the [MIRCaps paper]({facts.MIRCAPS_PAPER})", len(release.sources) - papers
    more = f", and on {counted(own, 'other source')}" if own else ""
    share = f"all {papers}" if papers == len(IN_PAPER) else f"{papers} of the {len(IN_PAPER)}"
    return f"It draws on {share} sources of {paper}{more}. It is not the release of that paper's authors."


def _openness(counts: Counter[str]) -> str:
    if not (restricted := counts["restricted pictures"]):
        return ""
    which = "None of the images may" if restricted == counts["pictures"] else f"Of the images, {restricted:,} may not"
    return f"{which} be passed on here, so the `_restricted` configs hold their rows without pixels."


def _way_back(release: Release) -> str:
    kinds = {source.kind for source in release.sources.values() if source.counts["restricted pictures"]}
    ways = {
        "paper": "It fetches the public sources' restricted images from their own hosts, once you accept their terms.",
        "user": "If you have the restricted images of the publisher's own sources, give them with `--archive`.",
    }
    return " ".join(way for kind, way in ways.items() if kind in kinds)


def _leaks(count: int) -> str:
    text = (
        f"A training split has a near-duplicate of {counted(count, 'validation or test image')}. "
        "To evaluate without these, keep the rows whose `leaks` is false."
    )
    return text if count else ""


def _categories(total: Tally) -> Iterator[str]:
    if total["categories"]:
        yield "![Boxes by category](categories.svg)"
        yield counts_table("Category", "Boxes", total["categories"])


def _terms(release: Release, total: Tally) -> str:
    sentences = {
        "Crops are adaptations of their images, and stay under the same terms.": "region" in release.columns,
        "The MIRCaps paper's authors released their captions under CC BY 4.0.": "zenodo" in total.caption_kinds(),
        "The boxes of public sources stay under those sources' terms.": bool(facts.paper_sources(release)),
    }
    return " ".join(sentence for sentence, holds in sentences.items() if holds)


def _columns(release: Release) -> str:
    having: dict[str, list[str]] = {}
    for config, columns in release.columns.items():
        for column in columns:
            having.setdefault(column, []).append(config)

    def where(configs: list[str]) -> str:
        return "all" if len(configs) == len(release.columns) else ", ".join(f"`{config}`" for config in configs)

    rows = ([f"`{name}`", where(configs), facts.COLUMNS.get(name, "")] for name, configs in having.items())
    return table(["Column", "Configs", "Meaning"], rows)


def _sources(release: Release) -> str:
    shown = [what for what in COUNTS if any(source.counts[what] for source in release.sources.values())]
    rows = (
        [
            f"`{name}`",
            source.domain,
            *(source.counts[what] for what in shown),
            ", ".join(f"{unlinked(licence)} ({count:,})" for licence, count in source.licences.items()),
        ]
        for name, source in release.sources.items()
    )
    headings = (count_name(what).capitalize() for what in shown)
    return table(["Source", "Domain", *headings, "Licences of the images"], rows)


def _restrictions(release: Release, reasons: Counter[str]) -> str:
    if not reasons:
        return ""
    rows = ([f"`{name}`", meaning, reasons[name]] for name, meaning in RESTRICTIONS.items() if reasons[name])
    text = table(["`restriction`", "An image is here without pixels because", "Images"], rows)
    if five := [f"`{name}`" for name in release.sources if name in CATALOGUE and CATALOGUE[name].restricted]:
        text += (
            f"\n\nAs in the paper, the boxes of {listed(five)} are withheld too: `bbox` is null, and no "
            "grounded caption is composed from them. Only someone who has the image can match a `region_id` to its box."
        )
    return text


def _credits(release: Release) -> str:
    lines = []
    for name, published in release.sources.items():
        if published.kind == "paper" and (source := CATALOGUE.get(name)):
            lines.append(
                f"- `{name}`: **[{source.title}]({source.homepage})**, by {source.makers.rstrip('.')}. "
                f"{plain(source.terms)}\n  Cite: {plain(source.citation)}"
            )
        else:
            lines.append(f"- `{name}` was added by the publisher. Its rows give what is known of the terms.")
    reading = "The terms below are the owners'. Where the paper's Table 15 differs, the stricter reading is used.\n\n"
    return reading * bool(facts.paper_sources(release)) + "\n".join(lines)


def _origins(total: Tally) -> Iterator[str]:
    if total["origins"]:
        yield "Each caption names its origin in `caption_info`."
        yield "\n".join(f"- {meaning}" for kind, meaning in _ORIGINS.items() if kind in total.caption_kinds())
        yield counts_table("Origin", "Captions", total["origins"])
    if boxes := total["box origins"]:
        yield "Each box names its origin in `objects`."
        rows = ([unlinked(name), _BOX_ORIGINS.get(name, ""), count] for name, count in boxes.most_common())
        yield table(["Origin", "Meaning", "Boxes"], rows)
    if total["mask origins"]:
        yield "Each mask's `mask_origin` is `source` for the source's own outline, or names the model that drew it."
        yield counts_table("Origin", "Masks", total["mask origins"])
    if methods := total["methods"]:
        yield (
            "A grounded caption is a paragraph whose phrases are linked to boxes, as in "
            f"[DenseWorld-1M]({facts.DENSEWORLD_PAPER})."
            + " `composed` ones were put together by rules, from the other captions and the boxes."
            * ("composed" in methods)
            + " Those whose `method` is not `composed` are **model-labelled**, wholly or in part."
            * bool(methods.keys() - {"composed"})
        )
        yield counts_table("Method", "Grounded captions", methods)


def _citations(release: Release, total: Tally) -> Iterator[str]:
    papers = [facts.MIRCAPS_CITATION] * bool(facts.paper_sources(release))
    if papers := papers + [facts.DENSEWORLD_CITATION] * bool(total["methods"].keys() - {"composed"}):
        yield "Please cite each source that you use, and the work that this version builds on:"
        yield "```bibtex\n" + "\n\n".join(papers) + "\n```"


def _quality(release: Release, assessment: Assessment | None) -> str:
    """Source by source: the assessment's totals would include sources that are not published."""
    if assessment is None:
        return ""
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
        text += f" Pixels and CLIPScore were measured on a random sample of {counted(assessment.sample.size, 'image')}."
    if assessment.clip_model:
        # Only the name, since it may be a folder on the publisher's disk.
        text += f" CLIPScore uses {plain(PurePath(assessment.clip_model).name)}."
    return f"{text}\n\n" + table(["Source", *measured, "Corrupted", "Held-out images that leak"], rows)
