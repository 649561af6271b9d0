"""The files that an assessment leaves: the report, its figures and its tables."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa

from mircaps_assess.report import REPORT, RESTRICTED_IMAGES, image_sections, label_sections, paper
from mircaps_assess.report.markup import Content, beside, document, note, tag
from mircaps_assess.report.thumbnails import Thumbnails
from mircaps_assess.statistics.duplicates import DuplicateFindings
from mircaps_core.assessment import SIZE_MEASURES, Assessment, assessment_dir
from mircaps_core.boxes import Floats
from mircaps_core.catalogue import ABSTRACT_BOXES, ABSTRACT_TOTAL
from mircaps_core.columns import texts
from mircaps_core.folder.files import PARTIAL, as_json, move_into_place, replace_file
from mircaps_core.folder.store import Folder
from mircaps_core.outputs import REPORT_FILES, refuse_foreign, start_of
from mircaps_core.printable import counted
from mircaps_core.spreadsheet import csv_parts

CLIP_SCORES = "clip_scores.parquet"

_FIGURES, _IMAGES, _DUPLICATES, _AGAINST = "assessment.json", "pictures.csv", "twins.csv", "against.csv"
_AGAINST_COLUMNS = pa.schema(
    {"twin": pa.string(), "image_id": pa.string(), "split": pa.string(), "identical": pa.bool_()}
)
_ROWS_AT_ONCE = 65_536


def write_outputs(
    folder: Folder,
    home: Path,
    assessment: Assessment,
    images: pa.Table,
    measures: Mapping[str, Floats],
    damage: Mapping[int, str],
    duplicates: DuplicateFindings,
    own_dir: Path | None,
) -> None:
    """A file that this run did not produce is removed, so that all of them describe one run."""
    table = images.select(["image_id", "source", "split", "width", "height"])
    for name, values in measures.items():
        if name not in SIZE_MEASURES[:2]:
            table = table.append_column(name, pa.array(values.round(4), mask=~np.isfinite(values)))
    table = table.append_column("twin_group", duplicates.groups)
    table = table.append_column("damage", texts([damage.get(at) for at in range(len(table))]))
    table = table.append_column("leaks", pa.array(duplicates.leaks))
    replace_file(home / _IMAGES, _csv_parts(table))
    replace_file(home / _DUPLICATES, _csv_parts(duplicates.pairs))
    if assessment.against:
        pairs = pa.Table.from_pylist(msgspec.to_builtins(assessment.against.pairs), _AGAINST_COLUMNS)
        replace_file(home / _AGAINST, _csv_parts(pairs.rename_columns({"twin": "file"})))
    else:
        _remove_ours(home / _AGAINST, REPORT_FILES[_AGAINST])
    if assessment.clip_model:
        move_into_place(home / (CLIP_SCORES + PARTIAL), home / CLIP_SCORES)
    else:
        (home / CLIP_SCORES).unlink(missing_ok=True)
    thumbnails = Thumbnails(folder, images, own_dir)
    page = report_html(assessment, folder, thumbnails)
    if home == assessment_dir(folder):
        replace_file(home / RESTRICTED_IMAGES, [thumbnails.style_sheet().encode()])
    replace_file(home / REPORT, [page.encode()])
    replace_file(home / _FIGURES, [as_json(assessment)])


def refuse_foreign_files(target: Path, *, against: bool, clip: bool) -> None:
    """Of the files that this run will write."""
    for name, mark in REPORT_FILES.items():
        if {_AGAINST: against, CLIP_SCORES: clip}.get(name, True):
            refuse_foreign(target / name, mark)


def copy_outputs(home: Path, target: Path) -> None:
    """What an earlier copy left is removed, so that the target too describes one run."""
    for name, mark in REPORT_FILES.items():
        if (home / name).is_file():
            with (home / name).open("rb") as file:
                replace_file(target / name, file)
        else:
            _remove_ours(target / name, mark)


def _remove_ours(path: Path, mark: bytes) -> None:
    if path.is_file() and mark in start_of(path):
        path.unlink()


def _csv_parts(table: pa.Table) -> Iterator[bytes]:
    return csv_parts(table.slice(start, _ROWS_AT_ONCE) for start in range(0, max(len(table), 1), _ROWS_AT_ONCE))


def report_html(assessment: Assessment, folder: Folder, thumbnails: Thumbnails) -> str:
    parts = [
        ("counts", "Counts", "Table 1", label_sections.counts(assessment, folder)),
        ("captions", "Captions", "Table 2; DenseWorld's Table 7", label_sections.captions(assessment)),
        ("categories", "Categories", "Figure 4", label_sections.boxes(assessment)),
        ("unlabelled", "Unlabelled categories", "", label_sections.coverage(assessment)),
        ("images", "Images", "Tables 11 and 12", image_sections.images(assessment)),
        ("quality", "Image quality", "Table 10", image_sections.quality(assessment)),
        ("worst", "Worst images", "", image_sections.worst_images(assessment, thumbnails)),
        ("clip", "CLIPScore", "Table 3", image_sections.clip_score(assessment, thumbnails)),
        ("duplicates", "Duplicates and leaks", "", image_sections.duplicates(assessment, thumbnails)),
        ("against", "Your images", "", image_sections.against(assessment, thumbnails)),
        ("others", "Other datasets", "Tables 2 and 8", label_sections.other_datasets(assessment)),
    ]
    parts = [part for part in parts if part[3]]
    title = f"Quality report: {folder.root.name}"
    body = [
        tag("header", tag("h1", title), _summary(assessment, folder)),
        tag("nav", (tag("a", name, href=f"#{key}") for key, name, _, _ in parts)),
        (
            tag("section", tag("h2", name, " ", tag("small", origin)), content, id=key)
            for key, name, origin, content in parts
        ),
        tag(
            "footer",
            "Made by mircaps assess. The papers are MIRCaps (Roberto and Kim, arXiv 2606.21419) and DenseWorld-1M (Li "
            "et al., arXiv 2506.24102). NIQE and BRISQUE come from LIVE and CPS, The University of Texas at Austin.",
        ),
    ]
    return document(title, body, RESTRICTED_IMAGES)


def _summary(assessment: Assessment, folder: Folder) -> Content:
    overall, counts = assessment.overall, assessment.overall.counts
    tiles: list[tuple[str, str, str | None]] = [
        ("Images", f"{counts.pictures:,}", f"{ABSTRACT_TOTAL.images:,}"),
        ("Boxes", f"{counts.boxes:,}", f"{ABSTRACT_BOXES:,}"),
        ("Captions", f"{counts.captions:,}", f"{ABSTRACT_TOTAL.captions:,}"),
        ("Region captions", f"{counts.region_captions:,}", f"{ABSTRACT_TOTAL.region_captions:,}"),
    ]
    if score := overall.clip_score.get("overall"):
        tiles.append(("CLIPScore", f"{score.mean:.2f}", f"{paper.CLIP_SCORE['overall']:.2f}"))
    tiles.append(("Corrupted", f"{overall.integrity.corrupted:,}", "0"))
    tiles.append(("Leaks into train", f"{sum(assessment.duplicates.leaks.values()):,}", None))
    remarks = list(assessment.left_out.values())
    if sample := assessment.sample:
        remarks.insert(
            0,
            f"Pixels and CLIPScore were measured on a random sample of {counted(sample.size, 'image')} "
            f"(seed {sample.seed}), "
            "with 95% intervals. Counts, sizes and near-duplicates are of all images.",
        )
    if assessment.selection:
        remarks.insert(0, f"Only the rows chosen by {' '.join(assessment.selection)}.")
    if folder.manifest.is_demo:
        remarks.insert(0, "This is the demo's model-labelled sample, not MIRCaps.")
    return [
        note(
            f"{counted(len(assessment.sources), 'source')}. The paper's figures are in ",
            tag("span.paper.alone", "this colour"),
            ". ",
            tag("span.unserved", "To open a finding, run ", tag("code", "mircaps view"), " and press Report."),
        ),
        tag(
            "div.tiles",
            (tag("div", tag("small", name), beside(tag("b", ours), theirs)) for name, ours, theirs in tiles),
        ),
        (tag("p.remark", remark) for remark in remarks),
    ]
