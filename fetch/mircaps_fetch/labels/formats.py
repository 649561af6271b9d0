"""The label formats, and recognising which of them a tree is in."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from mircaps_core.errors import MircapsError
from mircaps_core.report import Report
from mircaps_fetch.labels import (
    box_table,
    clips,
    coco,
    cvat,
    dataset_formats,
    label_studio,
    labelme,
    paper,
    sa1b,
    tracks,
    voc,
    yolo,
)
from mircaps_fetch.labels.model import NO_OPTIONS, UNNAMED_CLASS, Labelled, LabelledImage, Reader, ReadOptions
from mircaps_fetch.labels.pairing import beside_images, images_in, leave_out_mask_files
from mircaps_fetch.tree import Member


def _find_voc(members: Sequence[Member], options: ReadOptions) -> list[Member]:
    return beside_images(members, ".xml")


def _find_yolo(members: Sequence[Member], options: ReadOptions) -> list[Member]:
    files = beside_images(members, ".txt")
    return _without(files, caption_texts(files))


def _find_nothing(members: Sequence[Member], options: ReadOptions) -> list[Member]:
    return []


def _read_yolo(members: Sequence[Member], report: Report, options: ReadOptions, long_rows: str = "") -> Labelled:
    texts = caption_texts(beside_images(members, ".txt"))
    return yolo.read_yolo(_without(members, texts), report, options.class_names, long_rows)


def _read_images(members: Sequence[Member], report: Report, options: ReadOptions) -> Labelled:
    return Labelled("images", list(map(LabelledImage, images_in(members))))


# The first that finds files is read, but of VOC and YOLO the one that labels more images.
READERS = {
    "paper": Reader(paper.find, paper.read),
    "parquet": Reader(dataset_formats.find_parquet, dataset_formats.read_parquet),
    "coco": Reader(coco.find, coco.read_coco),
    "voc": Reader(_find_voc, voc.read_voc),
    "yolo": Reader(_find_yolo, _read_yolo),
    "yolo-box": Reader(_find_nothing, partial(_read_yolo, long_rows="box")),
    "yolo-polygon": Reader(_find_nothing, partial(_read_yolo, long_rows="polygon")),
    "cvat-video": clips.reader(tracks.is_cvat_video),
    "cvat": Reader(cvat.find, cvat.read),
    "labelme": Reader(labelme.find, labelme.read),
    "sa1b": Reader(sa1b.find, sa1b.read),
    "label-studio": Reader(label_studio.find, label_studio.read),
    "csv": Reader(box_table.find, box_table.read),
    "mot": clips.reader(tracks.is_mot),
    "imagefolder": Reader(dataset_formats.find_imagefolder, dataset_formats.read_imagefolder),
    "webdataset": Reader(dataset_formats.find_webdataset, dataset_formats.read_webdataset),
    "video": Reader(clips.find_videos, clips.read),
    "images": Reader(_find_nothing, _read_images),
}
FORMATS = tuple(READERS)
# Formats whose own files hold the images.
_BRINGING_IMAGES = ("parquet", "cvat-video", "mot", "video")
LONGEST_CLASS_NAME = 1000

_UNSUPPORTED_IMAGES = (".heic", ".heif", ".jxl", ".jp2", ".dng", ".cr2", ".nef", ".arw", ".svg", ".psd")
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar")
# Files that are counted as not read.
COUNTED_SUFFIXES = (*_UNSUPPORTED_IMAGES, *_ARCHIVES)
_LABELS = (".txt", ".xml", ".json", ".jsonl", ".csv", ".tsv", ".xlsx", ".parquet")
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
    options = replace(options, named=options.named or format is not None)
    name = format or _recognise(members, options)
    if name not in _BRINGING_IMAGES and not images_in(members):
        kinds = Counter(member.suffix for member in members).most_common(5)
        listed = ", ".join(f"{count} {kind or 'other'}" for kind, count in kinds)
        raise MircapsError(
            f"Found no images (files: {listed or 'none'}). Give the folder or archive that holds them; "
            "archives inside another are not opened."
        )
    for member in members:
        if member.suffix in _UNSUPPORTED_IMAGES:
            report.add("image dropped: unsupported file type", member.path)
        elif member.suffix in _ARCHIVES:
            report.add("file skipped: an archive inside the input", member.path)
    labelled = _with_mapped_ids(READERS[name].read(members, report, options), options.class_names)
    if format != "images":
        leave_out_mask_files(labelled)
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


def caption_texts(beside_images: Sequence[Member]) -> list[Member]:
    """Those of these text files that hold words, and not rows of numbers. A directory has one kind."""
    by_directory = defaultdict(list)
    for file in beside_images:
        by_directory[file.directory].append(file)
    texts = []
    for files in by_directory.values():
        filled = [file for file in files if 0 < file.size < 1_000_000]
        looked_at = filled[:: len(filled) // 5 + 1]
        texts += files if 2 * sum(map(yolo.holds_words, looked_at)) > len(looked_at) else []
    return texts


def _without(members: Sequence[Member], others: Sequence[Member]) -> list[Member]:
    paths = {file.path for file in others}
    return [member for member in members if member.path not in paths]


def _with_mapped_ids(labelled: Labelled, class_names: Mapping[str, str] | None) -> Labelled:
    """An id that the class list lacks becomes a class of that name, for `--map` to rename."""
    for image in labelled.images if class_names else ():
        for box in image.boxes or ():
            if box.dropped == UNNAMED_CLASS and box.class_name in (class_names or ()):
                box.dropped = ""
                labelled.classes += [box.class_name] * (box.class_name not in labelled.classes)
    return labelled


def _recognise(members: Sequence[Member], options: ReadOptions) -> str:
    for name, reader in READERS.items():
        if name == "webdataset":  # which would take any JSON file
            _refuse_if_unsupported(members)
        if found := reader.find(members, options):
            return "yolo" if name == "voc" and len(_find_yolo(members, options)) > len(found) else name
    return "images"


def _refuse_if_unsupported(members: Sequence[Member]) -> None:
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


def _refuse_if_fractions(labelled: Labelled) -> None:
    """Each box would be a speck in its image's corner."""
    in_pixels = [image for image in labelled.images if image.boxes and not image.normalised]
    boxes = [box for image in in_pixels for box in image.boxes or () if not box.dropped]
    if boxes and all(box.x2 <= 2 and box.y2 <= 2 for box in boxes) and any(0 < box.x2 - box.x1 < 1 for box in boxes):
        raise MircapsError(
            f"The boxes of {in_pixels[0].member.path} and of all others hold fractions of the image's size, where "
            f"{labelled.format} labels have pixels. Multiply them by the image's width and height."
        )
