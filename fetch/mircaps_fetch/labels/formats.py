"""Recognising a tree's label format."""

from collections import Counter
from collections.abc import Mapping, Sequence

from mircaps_core.errors import MircapsError
from mircaps_core.report import Report
from mircaps_fetch.labels import box_table, coco, cvat, label_studio, labelme, paper, voc, yolo
from mircaps_fetch.labels.model import NO_OPTIONS, UNNAMED_CLASS, Labelled, LabelledImage, Reader, ReadOptions
from mircaps_fetch.labels.pairing import folded, images_in
from mircaps_fetch.tree import Member

READERS = {
    "paper": Reader(
        lambda members, _: [
            file for own in paper.source_directories(members).values() for kind in own for file in kind
        ],
        lambda members, report, _: paper.read_paper(members, report),
    ),
    "coco": Reader(
        lambda members, _: list(filter(coco.is_coco, coco.label_files(members))),
        lambda members, report, _: coco.read_coco(members, report),
    ),
    "voc": Reader(
        lambda members, _: voc.label_files(members), lambda members, report, _: voc.read_voc(members, report)
    ),
    "yolo": Reader(
        lambda members, _: yolo.label_files(members),
        lambda members, report, options: yolo.read_yolo(members, report, options.class_names),
    ),
    "cvat": Reader(
        lambda members, _: cvat.label_files(members), lambda members, report, _: cvat.read_cvat(members, report)
    ),
    "labelme": Reader(
        lambda members, _: list(filter(labelme.is_labelme, members)),
        lambda members, report, _: labelme.read_labelme(members, report),
    ),
    "label-studio": Reader(
        lambda members, _: label_studio.label_files(members),
        lambda members, report, _: label_studio.read_label_studio(members, report),
    ),
    "csv": Reader(
        lambda members, _: box_table.label_files(members),
        lambda members, report, _: box_table.read_box_table(members, report),
    ),
    "images": Reader(
        lambda *_: (), lambda members, *_: Labelled("images", list(map(LabelledImage, images_in(members))))
    ),
}
FORMATS = tuple(READERS)
LONGEST_CLASS_NAME = 1000

_UNSUPPORTED_IMAGES = (".heic", ".heif", ".jxl", ".jp2", ".dng", ".cr2", ".nef", ".arw", ".svg", ".psd")
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar")
_LABELS = (".txt", ".xml", ".json", ".csv", ".tsv")
# Formats that are not read, each with words that its files hold.
_UNSUPPORTED_LABELS = {
    "Label Studio's JSON-MIN or CSV export": (b'"original_width"', b'labels"'),
    "Create ML's JSON": (b'"image"', b'"annotations"', b'"coordinates"'),
    "a file of the VGG Image Annotator": (b"shape_attributes",),
    "Supervisely's JSON": (b'"classTitle"', b'"exterior"'),
    "BDD100K's JSON": (b'"box2d"',),
}


def with_labels(members: Sequence[Member], given: Sequence[Member]) -> list[Member]:
    """The tree with the `given` labels in place of its own. Its class names stay, unless the given have theirs."""
    if paper.source_directories(members):
        raise MircapsError("The paper's layout has its labels in it. Put them there, or give its images/ as the path.")
    named = bool(yolo.find_class_names(given))
    staying = [each for each in members if (not named if yolo.may_name_classes(each) else each.suffix not in _LABELS)]
    labels = [each for each in given if each.suffix in _LABELS or yolo.may_name_classes(each)]
    return sorted(staying + labels, key=lambda member: member.path)


def read_labels(
    members: Sequence[Member], report: Report, format: str | None = None, options: ReadOptions = NO_OPTIONS
) -> Labelled:
    """Read the tree in the given format, or the one recognised."""
    if not images_in(members):
        kinds = ", ".join(
            f"{count} {kind or 'other'}" for kind, count in Counter(m.suffix for m in members).most_common(5)
        )
        raise MircapsError(
            f"Found no images (files: {kinds or 'none'}). Give the folder or archive that holds them; "
            "archives inside another are not opened."
        )
    for member in members:
        if member.suffix in _UNSUPPORTED_IMAGES:
            report.add("image dropped: unsupported file type", member.path)
        elif member.suffix in _ARCHIVES:
            report.add("file skipped: an archive inside the input", member.path)
    labelled = _with_mapped_ids(
        READERS[format or _recognise(members, report)].read(members, report, options), options.class_names
    )
    _refuse_if_fractions(labelled)
    boxes = (box for image in labelled.images for box in image.boxes or ())
    if (
        len(longest := max({*labelled.classes, *(box.class_name for box in boxes)}, key=len, default=""))
        > LONGEST_CLASS_NAME
    ):
        raise MircapsError(
            f"The class {longest[:40]!r}... has over {LONGEST_CLASS_NAME:,} characters, the limit. Check the labels."
        )
    return labelled


def _with_mapped_ids(labelled: Labelled, class_names: Mapping[str, str] | None) -> Labelled:
    """An id that the class list lacks becomes a class of that name, for `--map` to rename."""
    for image in labelled.images if class_names else ():
        for box in image.boxes or ():
            if box.dropped == UNNAMED_CLASS and box.class_name in (class_names or ()):
                box.dropped = ""
                labelled.classes += [box.class_name] * (box.class_name not in labelled.classes)
    return labelled


def _recognise(members: Sequence[Member], report: Report) -> str:
    if paper.source_directories(members):
        return "paper"
    images = images_in(members)
    names = {folded(image.stem) for image in images} | {folded(image.name) for image in images}
    covered = {
        "coco": len(images) * any(map(coco.is_coco, coco.label_files(members))),
        "voc": sum(folded(label.stem) in names for label in voc.label_files(members)),
        "yolo": sum(folded(label.stem) in names for label in members if label.suffix == ".txt"),
    }
    if not any(covered.values()):
        return _recognise_export(members, names, report)
    chosen, *others = sorted((name for name in covered if covered[name]), key=lambda name: -covered[name])
    if others:
        report.notes.append(f"There are {' and '.join(others)} labels too; --format chooses which are read.")
    return chosen


def _recognise_export(members: Sequence[Member], image_names: set[str], report: Report) -> str:
    """The labelling tools' own formats, which count only where there is none of the usual ones."""
    if cvat.label_files(members):
        return "cvat"
    if any(labelme.is_labelme(member) for member in members if folded(member.stem) in image_names):
        return "labelme"
    if label_studio.label_files(members):
        return "label-studio"
    if box_table.label_files(members):
        return "csv"
    unread = [member for member in members if member.suffix in _LABELS]
    for member in unread:
        if member.stem.lower() == "annotations" and not member.size:
            raise MircapsError(f"{member.path} is empty, as a failed export leaves it. Export it again, or delete it.")
        if member.name.lower() == "_annotations.csv":
            raise MircapsError(
                f"{member.path} has no rows of filename, class, xmin, ymin, xmax and ymax. Export it again, or give "
                "--format images to add the images without labels."
            )
        known = next((name for name, words in _UNSUPPORTED_LABELS.items() if member.holds(*words)), None)
        if known or member.name.lower().startswith("_annotations."):
            raise MircapsError(
                f"{member.path} is {known or 'a kind of Roboflow export'}, which is not read. Export the labels as "
                "COCO JSON, YOLO or Pascal VOC. To add the images without them, give --format images."
            )
    if others := [each for each in unread if each.suffix not in (".csv", ".tsv") or "annotations" in each.name]:
        report.notes.append(f"No labels were recognised; files such as {others[0].path} were not read as labels.")
    return "images"


def _refuse_if_fractions(labelled: Labelled) -> None:
    """Each box would be a speck in its image's corner."""
    in_pixels = [image for image in labelled.images if image.boxes and not image.normalised]
    boxes = [box for image in in_pixels for box in image.boxes or () if not box.dropped]
    if boxes and all(box.x2 <= 2 and box.y2 <= 2 for box in boxes) and any(0 < box.x2 - box.x1 < 1 for box in boxes):
        raise MircapsError(
            f"The boxes of {in_pixels[0].member.path} and of all others hold fractions of the image's size, where "
            f"{labelled.format} labels have pixels. Multiply them by the image's width and height."
        )
