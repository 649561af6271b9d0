"""The stored result of `mircaps assess`: its schema, its place in the folder, and a reader that is never stale."""

from pathlib import Path
from typing import Any

import msgspec

from mircaps_core.folder.in_use import content_digest
from mircaps_core.folder.store import Folder, digest

# Raise this when a field changes its meaning: older results then count as absent.
ASSESSMENT_VERSION = 1

# Lists of findings end here. The CSV files have the rest.
MOST_LISTED = 1000

# The keys of `Figures.measures`. A key is absent where nothing was measured; `Assessment.left_out` says why.
SIZE_MEASURES = ("width", "height", "aspect_ratio")
PLAIN_MEASURES = (
    "red_mean", "green_mean", "blue_mean", "red_std", "green_std", "blue_std", "brightness", "contrast", "sharpness",
)  # fmt: skip
QUALITY_MEASURES = ("niqe", "brisque", "piqe")


class Histogram(msgspec.Struct):
    """`counts[i]` values lie from `edges[i]` up to `edges[i + 1]`. The outer bins also hold whatever lies beyond."""

    edges: list[float]
    counts: list[int]


class Figure(msgspec.Struct):
    """One quantity over `count` images, boxes or captions."""

    count: int
    mean: float
    std: float
    min: float
    median: float
    max: float
    histogram: Histogram
    # The 95% interval of the mean, where it was estimated from a sample.
    interval: tuple[float, float] | None = None


class Counts(msgspec.Struct):
    """The paper's Table 1. Its `# Annotations` is `labelled_pictures`."""

    pictures: int = 0
    labelled_pictures: int = 0
    boxes: int = 0
    captions: int = 0
    region_captions: int = 0
    pictures_with_metadata: int = 0


class CaptionFigures(msgspec.Struct):
    """The paper's Table 2 and DenseWorld's Table 7, for one level of caption."""

    captions: int
    # The images or boxes that have at least one.
    subjects: int
    per_subject: float
    characters: float
    words: Figure
    sentences: float
    # Captions by what wrote them.
    origins: dict[str, int]


class Integrity(msgspec.Struct):
    """Of the images that were opened, those that are missing, changed or cannot be decoded."""

    checked: int = 0
    corrupted: int = 0
    rate: float = 0.0
    interval: tuple[float, float] | None = None


class Figures(msgspec.Struct):
    """Everything that is reported both for the whole folder and for each source."""

    counts: Counts
    splits: dict[str, Counts]
    # By level: `image`, `region`, `grounded` (DenseWorld's scene level), `object` (its object level).
    captions: dict[str, CaptionFigures]
    masks: int
    # Boxes by category, most first.
    categories: dict[str, int]
    # Boxes by COCO's classes: `small` is under 32 x 32 pixels, `medium` under 96 x 96, and the rest `large`.
    box_sizes: dict[str, int]
    # The square root of a box's share of its image.
    box_scale: Figure | None
    # Width and height of the images with the fewest and the most pixels.
    smallest: tuple[int, int] | None
    largest: tuple[int, int] | None
    measures: dict[str, Figure]
    integrity: Integrity
    # On the paper's scale of 0 to 100, by level: `image`, `region`, `overall`.
    clip_score: dict[str, Figure]
    # The images that have a box of each category.
    images_by_category: dict[str, int] = {}


class ScoredPair(msgspec.Struct):
    image_id: str
    caption: str
    score: float
    region_id: str | None = None
    bbox: list[float] | None = None


class DuplicatePair(msgspec.Struct):
    image_id: str
    split: str
    # An `image_id`, or for `Against` a path in the user's folder.
    twin: str
    twin_split: str | None
    identical: bool


class Overlap(msgspec.Struct):
    """`pictures` of the split or source `of` have a near-duplicate in `within`."""

    of: str
    within: str
    pictures: int


class Duplicates(msgspec.Struct):
    """Near-duplicates are re-encoded, resized, flipped or lightly cropped copies, and neighbouring frames."""

    pictures_with_twin: int
    groups: int
    largest_group: int
    # Images beyond the first with the same bytes.
    identical_copies: int
    # Validation and test images with a near-duplicate in a training split, by source.
    leaks: dict[str, int]
    between_splits: list[Overlap]
    between_sources: list[Overlap]
    # A few, leaks first. `twins.csv` beside the stored result has every pair.
    examples: list[DuplicatePair]
    # The first thousand leaks, each with a near-duplicate in train, or None if only a published version knows of it.
    leaking: dict[str, str | None] = {}


class Against(msgspec.Struct):
    """A user's own images, checked for near-duplicates in the folder."""

    folder_name: str
    pictures: int
    # Files that could not be read, and why.
    unreadable: dict[str, str]
    pictures_with_twin: int
    # The user's images with a near-duplicate, by the near-duplicate's split and source.
    by_split: dict[str, int]
    by_source: dict[str, int]
    pairs: list[DuplicatePair]


class Sample(msgspec.Struct):
    """Pixels and CLIPScore were measured on `size` of the images. Counts, sizes and duplicates are always of all."""

    size: int
    seed: int


class Assessment(msgspec.Struct):
    version: int
    # `rows_described` of the folder when it was assessed.
    rows: str
    sample: Sample | None
    overall: Figures
    sources: dict[str, Figures]
    # For each source and each of the paper's 15 categories, the images in which nobody looked for it.
    unlabelled: dict[str, dict[str, int]]
    box_sizes_by_category: dict[str, dict[str, int]]
    # The reason by `image_id`, for the first thousand.
    corrupted: dict[str, str]
    # A Hub id, or a folder's name: results get passed around, so they hold no local path.
    clip_model: str | None
    # The lowest CLIPScores by level, lowest first.
    worst_pairs: dict[str, list[ScoredPair]]
    duplicates: Duplicates
    against: Against | None
    # What was not measured (`quality`, `clip_score`, `clip_pairs`), each with the reason and the remedy.
    left_out: dict[str, str]
    # The papers' own figures, under the same names.
    paper: dict[str, Any] = {}
    # For each fault, such as `darkest` or `blurriest`, the measure by `image_id`, worst first.
    worst_images: dict[str, dict[str, float]] = {}
    # By level, the scored captions of which CLIP read only the start.
    clip_cut_captions: dict[str, int] = {}
    # The filters, as the words of a command. With any, the figures are of those rows alone.
    selection: list[str] = []


def assessment_dir(folder: Folder) -> Path:
    """Holds the result, the report and the per-image cache. Nothing in it is part of the dataset."""
    return folder.root / "assessment"


def assessment_path(folder: Folder) -> Path:
    return assessment_dir(folder) / "assessment.json"


def rows_described(folder: Folder) -> str:
    """Changes with any row of any source, but not when the folder is moved."""
    sources = sorted(folder.manifest.sources.items())
    tables = [(name, content_digest(folder, name), entry.tables.get("twins")) for name, entry in sources]
    return digest(tables, folder.manifest.grounding.files)


def read_assessment(folder: Folder) -> Assessment | None:
    """The last result of `mircaps assess`, or None if there is none of all the rows as they are now."""
    try:
        assessment = msgspec.json.decode(assessment_path(folder).read_bytes(), type=Assessment)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    current = assessment.version == ASSESSMENT_VERSION and assessment.rows == rows_described(folder)
    return assessment if current and not assessment.selection else None
