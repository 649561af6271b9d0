"""The report's sections on pixels, CLIPScore and near-duplicates."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from mircaps_assess.report import paper
from mircaps_assess.report.label_sections import LEVELS
from mircaps_assess.report.markup import (
    DASH,
    TIMES,
    Content,
    Html,
    collapsed,
    histogram,
    id_link,
    long_table,
    note,
    share,
    table,
    tag,
    to_viewer,
)
from mircaps_assess.report.thumbnails import Thumbnails
from mircaps_assess.statistics.figures import FAULTS
from mircaps_core.assessment import (
    MOST_LISTED,
    QUALITY_MEASURES,
    Assessment,
    DuplicatePair,
    Figure,
    Overlap,
    ScoredPair,
)
from mircaps_core.parallel import in_parallel
from mircaps_core.printable import counted
from mircaps_core.schemas import SPLITS

Finding = TypeVar("Finding")

TITLES = {
    "width": "Width", "height": "Height", "aspect_ratio": "Aspect ratio",
    "red_mean": "Red, mean", "green_mean": "Green, mean", "blue_mean": "Blue, mean",
    "red_std": "Red, deviation", "green_std": "Green, deviation", "blue_std": "Blue, deviation",
    "brightness": "Brightness", "contrast": "Contrast", "sharpness": "Sharpness",
    "niqe": "NIQE", "brisque": "BRISQUE", "piqe": "PIQE",
}  # fmt: skip

_CHARTED = ("width", "height", "aspect_ratio", "brightness", "contrast", "sharpness")
_FAULT_TITLES = {
    "darkest": "Darkest", "brightest": "Brightest", "flattest": "Flattest", "blurriest": "Blurriest",
    "narrowest": "Narrowest", "widest": "Widest", "smallest": "Smallest",
    "niqe": "Worst NIQE", "brisque": "Worst BRISQUE", "piqe": "Worst PIQE",
}  # fmt: skip
_CARDS_SHOWN = 12
_WORST_SHOWN = 6
_LONGEST_CAPTION = 300


def images(assessment: Assessment) -> Content:
    overall, integrity = assessment.overall, assessment.overall.integrity
    rate = f"{integrity.rate:.2%}"
    if integrity.interval:
        rate += f" (95% interval {integrity.interval[0]:.2%} to {integrity.interval[1]:.2%})"
    facts = [
        ["Smallest", _size(overall.smallest), _paper(_size(paper.SMALLEST))],
        ["Largest", _size(overall.largest), _paper(_size(paper.LARGEST))],
        [f"Corrupted: {integrity.corrupted:,} of {integrity.checked:,}", rate, _paper(f"{paper.CORRUPTED_RATE:.2%}")],
    ]
    return [
        _charts(assessment, _CHARTED),
        _measures(assessment, [name for name in TITLES if name not in QUALITY_MEASURES]),
        note(
            "Brightness and contrast are the mean and deviation of an image's luma; sharpness is the variance of its "
            f"Laplacian. The paper's sizes are read as height {TIMES} width, as its aspect ratio implies."
        ),
        tag("div.narrow", table(["", "This build", "Paper"], facts)),
        _listed(
            ["Corrupted image", "Why"],
            [[id_link(name), why] for name, why in assessment.corrupted.items()],
            integrity.corrupted,
            "pictures.csv",
        ),
        _by_source(assessment, _CHARTED),
    ]


def quality(assessment: Assessment) -> Content:
    if "quality" in assessment.left_out:
        return note(assessment.left_out["quality"])
    overall = assessment.overall
    opened = overall.integrity.checked - overall.integrity.corrupted
    unscored = opened - (overall.measures["niqe"].count if "niqe" in overall.measures else 0)
    return [
        _charts(assessment, QUALITY_MEASURES),
        _measures(assessment, QUALITY_MEASURES),
        note(
            "Lower is better. The paper does not name its implementations, and they differ by several points. ",
            f"NIQE is not defined for {counted(unscored, 'image')}: too small or too flat." if unscored else None,
        ),
        _by_source(assessment, QUALITY_MEASURES),
    ]


def worst_images(assessment: Assessment, thumbnails: Thumbnails) -> Content:
    def value(fault: str, number: float) -> str:
        return f"{number:,.0f} pixels" if fault == "smallest" else f"{number:,.2f}"

    def card(finding: tuple[str, str, float]) -> Html:
        fault, name, number = finding
        words = tag("figcaption", tag("b", value(fault, number)), id_link(name))
        return tag("figure.card", to_viewer(thumbnails.of_image(name), id=name), words)

    parts: list[Content] = []
    for fault, worst in assessment.worst_images.items():
        ranked = [(fault, *each) for each in worst.items()]
        rest = [[id_link(name), value(fault, number)] for _, name, number in ranked[_WORST_SHOWN:]]
        measure = TITLES.get(FAULTS[fault][0], "Size")
        parts += [
            tag("h3", _FAULT_TITLES[fault], " ", None if fault in QUALITY_MEASURES else tag("small", measure.lower())),
            _cards("div.cards", card, ranked[:_WORST_SHOWN]),
            collapsed(len(rest), tag("div.narrow.dense", table(["Image", measure], rest))),
        ]
    return parts and [parts, note("Every image's measures are in ", tag("code", "pictures.csv"), ".")]


def clip_score(assessment: Assessment, thumbnails: Thumbnails) -> Content:
    scores, titles = assessment.overall.clip_score, LEVELS | {"overall": "All pairs"}
    if not scores:
        return note(assessment.left_out.get("clip_score") or assessment.left_out["clip_pairs"])
    sampled, cut = assessment.sample is not None, assessment.clip_cut_captions
    rows = [
        [
            titles[level],
            *_mean(own, sampled),
            _paper(f"{paper.CLIP_SCORE[level]:.2f}"),
            f"{own.count:,}",
            _paper(f"{paper.CLIP_PAIRS[level]:,}"),
            f"{cut.get(level, sum(cut.values())):,}",
        ]
        for level, own in scores.items()
    ]
    by_source = [
        [name, *(_estimate(own.clip_score.get(level)) for level in scores)]
        for name, own in assessment.sources.items()
        if own.clip_score
    ]

    def caption(pair: ScoredPair) -> str:
        return pair.caption if len(pair.caption) <= _LONGEST_CAPTION else pair.caption[:_LONGEST_CAPTION] + "…"

    def card(pair: ScoredPair) -> Html:
        name = pair.region_id or pair.image_id
        words = tag("figcaption", tag("b", f"{pair.score:.1f}"), " ", caption(pair), id_link(name))
        return tag("figure.card", to_viewer(thumbnails.of_image(pair.image_id, pair.bbox), id=name), words)

    def worst(level: str, pairs: list[ScoredPair]) -> Content:
        rest = [
            [[caption(pair), " ", id_link(pair.region_id or pair.image_id)], f"{pair.score:.1f}"]
            for pair in pairs[_CARDS_SHOWN:]
        ]
        more = collapsed(len(rest), tag("div.dense", table(["Caption", "CLIPScore"], rest)))
        return [tag("h3", f"Worst {LEVELS[level].lower()}"), _cards("div.cards", card, pairs), more]

    return [
        tag("div.grid", (histogram(titles[level], own, paper.CLIP_SCORE[level]) for level, own in scores.items())),
        table(["", *_mean_heads(sampled), "Paper", "Pairs", "Paper's pairs", "Cut at CLIP's limit"], rows),
        note(
            "100 times the cosine under ",
            tag("code", assessment.clip_model),
            ". The paper names no model, and scores of different models cannot be compared. "
            "Of a caption that is too long for the model (77 tokens for OpenAI's), only the start is scored.",
        ),
        table(["Source", *(titles[level] for level in scores)], by_source) if len(by_source) > 1 else None,
        (worst(level, pairs) for level, pairs in assessment.worst_pairs.items()),
        note(
            to_viewer("Every pair's score", score="clip", order="lowest"),
            " is in ",
            tag("code", "clip_scores.parquet"),
            ".",
        ),
    ]


def duplicates(assessment: Assessment, thumbnails: Thumbnails) -> Content:
    duplicates, overall = assessment.duplicates, assessment.overall
    definition = "Near-duplicates are re-encoded, resized, flipped or lightly cropped copies, and neighbouring frames."
    if not (duplicates.pictures_with_twin or duplicates.leaking):
        return [
            tag("p", "No image has a near-duplicate, so nothing leaks between splits or sources."),
            note(definition),
        ]
    held_out, leaks = overall.counts.pictures - overall.splits["train"].pictures, sum(duplicates.leaks.values())
    facts = [
        [
            to_viewer("Images with a near-duplicate", has="a near-duplicate"),
            f"{duplicates.pictures_with_twin:,}",
            share(duplicates.pictures_with_twin, overall.counts.pictures),
        ],
        [
            "Byte-for-byte copies",
            f"{duplicates.identical_copies:,}",
            share(duplicates.identical_copies, overall.counts.pictures),
        ],
        [
            to_viewer("Held-out images with a near-duplicate in train", has="a near-duplicate in train"),
            f"{leaks:,}",
            share(leaks, held_out),
        ],
        *([f"{DASH} of {source}", f"{count:,}", ""] for source, count in duplicates.leaks.items() if count),
        ["Groups of near-duplicates", f"{duplicates.groups:,}", ""],
        ["Images in the largest group", f"{duplicates.largest_group:,}", ""],
    ]
    sources = sorted({overlap.of for overlap in duplicates.between_sources})
    return [
        tag("div.pair", table(["", "Count", "Share"], facts), _overlaps(duplicates.between_splits, SPLITS)),
        tag("div.fitted", _overlaps(duplicates.between_sources, sources)) if len(assessment.sources) > 1 else None,
        note(definition, " The leaks column of each row marks held-out images that have one in train."),
        _listed(
            ["Leak", "Its near-duplicate in train"],
            [[id_link(name), id_link(other) if other else "not here"] for name, other in duplicates.leaking.items()],
            leaks,
            "pictures.csv",
        ),
        _cards("div.cards.duplicates", lambda pair: _duplicate_card(pair, thumbnails), duplicates.examples),
        note("Every pair is in ", tag("code", "twins.csv"), "."),
    ]


def against(assessment: Assessment, thumbnails: Thumbnails) -> Content:
    if not (own := assessment.against):
        return None
    rows = [
        [f"in {place}", f"{count:,}", share(count, own.pictures)]
        for place, count in [*own.by_split.items(), *own.by_source.items()]
    ]
    examples = list({pair.twin: pair for pair in own.pairs}.values())
    return [
        tag(
            "p",
            f"Of {counted(own.pictures, 'image')} in ",
            tag("code", own.folder_name),
            f", the dataset has a near-duplicate of {own.pictures_with_twin:,}.",
        ),
        [
            tag("div.narrow", table(["With a near-duplicate", "Images", "Share"], rows)),
            _cards("div.cards.duplicates", lambda pair: _duplicate_card(pair, thumbnails), examples),
            _listed(
                ["Your image", "Its near-duplicate", "Split"],
                [[tag("code", pair.twin), id_link(pair.image_id), pair.split] for pair in own.pairs[:MOST_LISTED]],
                len(own.pairs),
                "against.csv",
            ),
        ]
        if rows
        else None,
        _listed(
            ["Not checked", "Why"], list(own.unreadable.items())[:MOST_LISTED], len(own.unreadable), "assessment.json"
        ),
    ]


def _charts(assessment: Assessment, names: Sequence[str]) -> Html:
    measures = assessment.overall.measures
    return tag(
        "div.grid", (histogram(TITLES[name], measures[name], paper.MEANS[name]) for name in names if name in measures)
    )


def _measures(assessment: Assessment, names: Sequence[str]) -> Html:
    sampled, rows = assessment.sample is not None, []
    for name in names:
        if own := assessment.overall.measures.get(name):
            theirs = f"{paper.MEANS[name]:,.2f}" + (
                f" ± {paper.DEVIATIONS[name]:,.2f}" if name in paper.DEVIATIONS else ""
            )
            band = paper.band_of(name, own.mean)
            spread = (f"{value:,.2f}" for value in (own.std, own.min, own.median, own.max))
            rows.append(
                [[TITLES[name], band and tag("span.band", band)], *_mean(own, sampled), _paper(theirs), *spread]
            )
    return table(["", *_mean_heads(sampled), "Paper", "Deviation", "Lowest", "Median", "Highest"], rows)


def _by_source(assessment: Assessment, names: Sequence[str]) -> Content:
    if len(assessment.sources) < 2:
        return None
    rows = (
        [source, *(_estimate(own.measures.get(name)) for name in names)] for source, own in assessment.sources.items()
    )
    return [
        tag("h3", "Means by source"),
        tag("div.narrow" if len(names) < 4 else "div", table(["Source", *(TITLES[name] for name in names)], rows)),
    ]


def _mean_heads(sampled: bool) -> list[str]:
    return ["Mean", "95% interval"] if sampled else ["Mean"]


def _mean(figure: Figure, sampled: bool) -> list[Content]:
    interval = f"{figure.interval[0]:,.2f} to {figure.interval[1]:,.2f}" if figure.interval else DASH
    return [tag("b", f"{figure.mean:,.2f}"), *[interval] * sampled]


def _estimate(figure: Figure | None) -> Content:
    if figure is None:
        return DASH
    return [f"{figure.mean:,.2f}", figure.interval and tag("small", f" ± {figure.interval[1] - figure.mean:,.2f}")]


def _paper(text: str) -> Html:
    return tag("span.paper.alone", text)


def _size(size: tuple[int, int] | None) -> str:
    return f"{size[0]:,} {TIMES} {size[1]:,}" if size else DASH


def _listed(head: list[str], rows: Sequence[Sequence[Content]], count: int, all_in: str) -> Content:
    rest = note(f"These are {len(rows):,} of {count:,}. All are in ", tag("code", all_in), ".")
    return [tag("div.dense.names", long_table(head, rows)), rest if count > len(rows) else None] if rows else None


def _overlaps(overlaps: list[Overlap], names: Sequence[str]) -> Html:
    counts = {(overlap.of, overlap.within): overlap.pictures for overlap in overlaps}

    def cell(of: str, within: str) -> Content:
        count = counts.get((of, within), 0)
        return tag("span.cell.partly" if count and of != within else "span.cell", f"{count:,}")

    return table(
        ["Of ↓ with a near-duplicate in →", *names], ([of, *(cell(of, within) for within in names)] for of in names)
    )


def _cards(element: str, card: Callable[[Finding], Html], findings: Sequence[Finding]) -> Html:
    return tag(element, in_parallel(card, findings[:_CARDS_SHOWN], "Drawing the report"))


def _duplicate_card(pair: DuplicatePair, thumbnails: Thumbnails) -> Html:
    def side(name: str, split: str | None) -> Html:
        image = to_viewer(thumbnails.of_image(name), id=name) if split else thumbnails.of_own(name)
        words = [tag("span.band", split or "yours"), id_link(name) if split else tag("code", name)]
        return tag("div", image, tag("figcaption", words))

    return tag("figure.card", side(pair.image_id, pair.split), side(pair.twin, pair.twin_split))
