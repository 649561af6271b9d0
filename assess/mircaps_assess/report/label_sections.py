"""The report's sections on counts, captions and boxes."""

from mircaps_assess.report import paper
from mircaps_assess.report.markup import (
    DASH,
    TIMES,
    Content,
    bars,
    beside,
    histogram,
    long_table,
    note,
    share,
    stacked,
    table,
    tag,
    to_viewer,
)
from mircaps_assess.statistics.tallies import BOX_SIZES
from mircaps_core.assessment import Assessment, Counts
from mircaps_core.catalogue import ABSTRACT_BOXES, ABSTRACT_TOTAL, CATALOGUE, IN_PAPER, TABLE_1_TOTAL, PaperCounts
from mircaps_core.categories import CATEGORIES
from mircaps_core.folder.store import Folder
from mircaps_core.printable import counted
from mircaps_core.schemas import SPLITS

LEVELS = {
    "image": "Image captions",
    "region": "Region captions",
    "grounded": "Grounded captions",
    "object": "Object descriptions",
}

_COUNT_COLUMNS = ("Images", "Labelled", "Boxes", "Captions", "Region captions", "With metadata")


def counts(assessment: Assessment, folder: Folder) -> Content:
    def row(name: Content, own: Counts, theirs: PaperCounts | None = None, boxes: int | None = None) -> list[Content]:
        ours = [getattr(own, field) for field in own.__struct_fields__]
        papers = (theirs.images, theirs.images, boxes, *theirs[1:]) if theirs else (None,) * len(ours)
        pairs = zip(ours, papers, strict=True)
        return [name, *(beside(f"{one:,}", None if other is None else f"{other:,}") for one, other in pairs)]

    of_paper = {name for name in assessment.sources if folder.source(name).kind == "paper" and name in IN_PAPER}
    rows = [
        row(to_viewer(name, source=name), own.counts, CATALOGUE[name].paper if name in of_paper else None)
        for name, own in assessment.sources.items()
    ]
    by_split = [
        [
            name,
            *(f"{own.splits[split].pictures:,}" for split in SPLITS),
            stacked({s: own.splits[s].pictures for s in SPLITS}),
        ]
        for name, own in assessment.sources.items()
    ]
    absent = [name for name in IN_PAPER if name not in of_paper]
    return [
        table(["Source", *_COUNT_COLUMNS], rows, row("All", assessment.overall.counts, TABLE_1_TOTAL, ABSTRACT_BOXES)),
        note(
            f"The paper's totals are for its 13 sources, of which this build has {len(of_paper)}",
            f" (absent: {', '.join(absent)}). " if of_paper and absent else ". ",
            f"Its abstract gives higher ones: {ABSTRACT_TOTAL.captions:,} captions and "
            f"{ABSTRACT_TOTAL.region_captions:,} region captions.",
        ),
        tag("h3", "By split"),
        table(
            ["Split", *_COUNT_COLUMNS],
            (row(to_viewer(split, split=split), own) for split, own in assessment.overall.splits.items()),
        ),
        table(["Images of", *_keyed(SPLITS), ""], by_split) if len(by_split) > 1 else None,
    ]


def captions(assessment: Assessment) -> Content:
    levels, published = assessment.overall.captions, paper.CAPTIONS | paper.DENSEWORLD_CAPTIONS
    if not levels:
        return note("There are no captions yet. Run mircaps caption.")
    columns = {
        "captions": ",.0f",
        "subjects": ",.0f",
        "per_subject": ".2f",
        "characters": ",.1f",
        "words": ",.1f",
        "sentences": ".1f",
    }
    rows = []
    for level, title in LEVELS.items():
        own, theirs = levels.get(level), published[level]
        values = {name: getattr(own, name) for name in columns} | {"words": own.words.mean} if own else {"captions": 0}
        cells = (
            beside(
                format(values[name], form) if name in values else DASH,
                format(theirs[name], form) if name in theirs else None,
            )
            for name, form in columns.items()
        )
        rows.append([title, *cells])
    rows.append(["Masks", beside(f"{assessment.overall.masks:,}", f"{paper.DENSEWORLD_MASKS:,}"), *[""] * 5])
    origins = (
        f"{LEVELS[level]}: {', '.join(f'{origin} ({count:,})' for origin, count in own.origins.items())}. "
        for level, own in levels.items()
    )
    return [
        table(["", "Count", "Images or boxes", "For each", "Characters", "Words", "Sentences"], rows),
        note("Under the last three rows stand DenseWorld's figures for its scene, object and pixel levels."),
        tag(
            "div.grid.wide",
            (
                histogram(f"Words in {LEVELS[level].lower()}", own.words, paper.CAPTIONS.get(level, {}).get("words"))
                for level, own in levels.items()
            ),
        ),
        note(tag("b", "Origins. "), origins),
    ]


def boxes(assessment: Assessment) -> Content:
    overall = assessment.overall
    if not overall.box_scale:
        return note("There are no boxes.")
    sizes = [
        [
            to_viewer(name, category=name, of="regions"),
            *(share(count, overall.categories[name]) for count in own.values()),
            stacked(own),
        ]
        for name, own in assessment.box_sizes_by_category.items()
    ]
    everything = [
        "All",
        *(share(count, overall.counts.boxes) for count in overall.box_sizes.values()),
        stacked(overall.box_sizes),
    ]
    shown = overall.categories | {name: 0 for name in paper.CATEGORIES if name not in overall.categories}
    return [
        bars(shown, overall.images_by_category, paper.CATEGORIES, ABSTRACT_BOXES),
        note("The marks are the paper's shares, for the six categories whose counts it gives."),
        tag("h3", "Box sizes"),
        tag(
            "div.pair",
            tag("div.dense", long_table(["Category", *_keyed(BOX_SIZES), ""], [everything, *sizes])),
            tag(
                "div",
                histogram("Box side over image side", overall.box_scale),
                note(
                    f"As in COCO, small is under 32 {TIMES} 32 pixels and medium under 96 {TIMES} 96. "
                    "The chart shows the square root of a box's share of its image."
                ),
            ),
        ),
    ]


def coverage(assessment: Assessment) -> Content:
    rows = []
    for source, unlabelled in assessment.unlabelled.items():
        figures, cells = assessment.sources[source], []
        for category, missed in unlabelled.items():
            count, images = figures.categories.get(category, 0), figures.counts.pictures
            kind = "unlabelled" if missed == images else "partly" if missed else "labelled"
            tip = f"{category}: labelled in {images - missed:,} of {counted(images, 'image')}"
            cells.append(tag(f"span.cell.{kind}", f"{count:,}" if count or missed < images else DASH, title=tip))
        rows.append([source, *cells])
    keys = {"labelled": "labelled", "partly": "labelled in some images only", "unlabelled": "not labelled"}
    return [
        tag("p", "Where a source does not label a category, a missing box is no sign that the object is absent."),
        tag("div.matrix", table(["Boxes", *CATEGORIES], rows)),
        note([tag(f"span.cell.{kind}.legend", text), " "] for kind, text in keys.items()),
    ]


def other_datasets(assessment: Assessment) -> Content:
    def quoted(name: str, *cells: str) -> list[Content]:
        return [name, *(tag("span.paper.alone", cell or DASH) for cell in cells)]

    rows: list[list[Content]] = []
    for level, theirs in paper.CAPTIONS.items():
        if own := assessment.overall.captions.get(level):
            ours = (f"{assessment.overall.counts.pictures:,}", f"{own.captions:,}", f"{own.per_subject:.2f}")
            rows.append([tag("b", "This build"), *ours, f"{own.words.mean:.1f}", level, "", ""])
        published = (f"{number:,}" for number in (ABSTRACT_TOTAL.images, *theirs.values()))
        rows.append(quoted("MIRCaps", *published, level, "automatic", "CCTV and general"))
        rows += [quoted(name, *cells) for name, cells in paper.OTHER_CAPTIONS.items() if cells[4] == level]
    return [
        tag("p", "The coloured rows are quoted from the MIRCaps paper. We have not measured or checked them."),
        tag("h3", "Captions"),
        tag(
            "div.dense",
            table(["Dataset", "Images", "Captions", "For each", "Words", "Level", "Method", "Domain"], rows),
        ),
        note("For each: MIRCaps and this build count by captioned image or box, the others by image."),
        tag("h3", "Detectors"),
        tag("div.dense", table(["Dataset", *paper.DETECTION_COLUMNS], (quoted(*row) for row in paper.DETECTION))),
        note(
            "Each was tested on its own dataset. For this build's row, run ", tag("code", "mircaps eval detection"), "."
        ),
    ]


def _keyed(names: tuple[str, ...]) -> list[Content]:
    """Column heads in the colours of `stacked`."""
    return [[tag(f"i.dot.part{at}"), name.capitalize()] for at, name in enumerate(names)]
