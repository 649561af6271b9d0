"""The report as a whole."""

from mircaps_assess import paper
from mircaps_assess.report import image_sections, label_sections
from mircaps_assess.report.markup import Content, beside, counted, document, note, tag
from mircaps_assess.report.thumbnails import Thumbnails
from mircaps_core.assessment import Assessment
from mircaps_core.catalogue import ABSTRACT_BOXES, ABSTRACT_TOTAL
from mircaps_core.folder.store import Folder


def report_html(assessment: Assessment, folder: Folder, thumbnails: Thumbnails) -> str:
    parts = [
        ("counts", "Counts", "Table 1", label_sections.counts(assessment, folder)),
        ("captions", "Captions", "Table 2; DenseWorld's Table 7", label_sections.captions(assessment)),
        ("categories", "Categories", "Figure 4", label_sections.boxes(assessment)),
        ("unlabelled", "Unlabelled categories", "", label_sections.coverage(assessment)),
        ("images", "Images", "Tables 11 and 12", image_sections.images(assessment)),
        ("quality", "Image quality", "Table 10", image_sections.quality(assessment)),
        ("clip", "CLIPScore", "Table 3", image_sections.clip_score(assessment, thumbnails)),
        ("twins", "Duplicates and leaks", "", image_sections.duplicates(assessment, thumbnails)),
        ("against", "Your images", "", image_sections.against(assessment, thumbnails)),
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
    return document(title, body)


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
            f"Pixels and CLIPScore were measured on a random sample of {sample.size:,} images (seed {sample.seed}), "
            "with 95% intervals. Counts, sizes and near-duplicates are of all images.",
        )
    if any(entry.kind == "sample" for entry in folder.manifest.sources.values()):
        remarks.insert(0, "This is the demo's model-labelled sample, not MIRCaps.")
    return [
        note(
            f"{counted(len(assessment.sources), 'source')}. The paper's figures are in ",
            tag("span.paper.alone", "this colour"),
            ".",
        ),
        tag(
            "div.tiles",
            (tag("div", tag("small", name), beside(tag("b", ours), theirs)) for name, ours, theirs in tiles),
        ),
        (tag("p.remark", remark) for remark in remarks),
    ]
