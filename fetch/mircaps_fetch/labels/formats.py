"""The label formats, and recognising which of them a tree is in."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple

from mircaps_core.errors import MircapsError
from mircaps_core.report import Report
from mircaps_fetch.labels.model import NO_OPTIONS, UNNAMED_CLASS, Box, Labelled, LabelledImage, ReadOptions, note_unread
from mircaps_fetch.labels.pairing import class_directories, images_in, leave_out_mask_files
from mircaps_fetch.tree import VIDEO_SUFFIXES, Member


class Reader(NamedTuple):
    """A format: its module in this package, which is imported only for an input that has one of its `suffixes`.

    There, `find(members, options)` quickly gives the files that are in the format, damaged ones too, and
    `read(members, report, options)` gives `Labelled`. In a module with several formats, both end in `_<kind>`.
    """

    module: str
    suffixes: Collection[str]
    kind: str = ""

    def find(self, members: Sequence[Member], options: ReadOptions) -> Sequence[Member]:
        found: Sequence[Member] = self._function("find")(members, options)
        return found

    def read(self, members: Sequence[Member], report: Report, options: ReadOptions) -> Labelled:
        labelled: Labelled = self._function("read")(members, report, options)
        return labelled

    def _function(self, verb: str) -> Any:
        return getattr(import_module(f"{__package__}.{self.module}"), f"{verb}_{self.kind}".rstrip("_"))


# The first that finds files is read, but of VOC and YOLO the one that labels more images.
READERS = {
    "paper": Reader("paper", [".csv"]),
    "parquet": Reader("dataset_formats", [".parquet", ".arrow"], "parquet"),
    "coco": Reader("coco", [".json"], "coco"),
    "voc": Reader("voc", [".xml"], "voc"),
    "yolo": Reader("yolo", [".txt"]),
    "yolo-box": Reader("yolo", [], "boxes"),
    "yolo-polygon": Reader("yolo", [], "polygons"),
    "cvat-video": Reader("clips", [".xml"], "cvat"),
    "cvat": Reader("cvat", [".xml"]),
    "labelme": Reader("labelme", [".json"]),
    "sa1b": Reader("sa1b", [".json"]),
    "label-studio": Reader("label_studio", [".json"]),
    "csv": Reader("box_table", [".csv", ".tsv", ".xlsx", ".parquet", ".json", ".jsonl", ".ndjson"]),
    "mot": Reader("clips", [".txt"], "mot"),
    "imagefolder": Reader("dataset_formats", [".jsonl", ".csv", ".parquet"], "imagefolder"),
    "webdataset": Reader("dataset_formats", [".json", ".cls"], "webdataset"),
    "video": Reader("clips", VIDEO_SUFFIXES, "videos"),
}
FORMATS = (*READERS, "images")
# Those that `--labels` can be in.
LABEL_FORMATS = tuple(name for name in READERS if name not in ("paper", "video"))
# Formats whose own files hold the images.
BRINGING_IMAGES = ("parquet", "cvat-video", "mot", "video")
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
    from mircaps_fetch.labels import paper, yolo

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
    if name not in BRINGING_IMAGES and not images_in(members):
        kinds = Counter(member.suffix for member in members).most_common(5)
        listed = ", ".join(f"{count} {kind or 'other'}" for kind, count in kinds)
        if any(member.suffix in VIDEO_SUFFIXES for member in members):
            raise MircapsError(
                f"There are videos, and {name} labels, which are for image files. Export the labels with their images, "
                "or as CVAT for video or MOT. To add the videos without them, give --format video."
            )
        raise MircapsError(
            f"Found no images (files: {listed or 'none'}). Give the folder or archive that holds them; "
            "archives inside another are not opened."
        )
    for member in members:
        if member.suffix in _UNSUPPORTED_IMAGES:
            report.add("image dropped: unsupported file type", member.path)
        elif member.suffix in _ARCHIVES:
            report.add("file skipped: an archive inside the input", member.path)
    if name == "images":
        labelled = Labelled(name, list(map(LabelledImage, images_in(members))))
    else:
        labelled = _with_mapped_ids(READERS[name].read(members, report, options), options.class_names)
    if format != "images":
        leave_out_mask_files(labelled)
    if name == "images" and not format:
        # Only on request, since metadata goes into prompts and is published, and a directory may be named anything.
        classes = class_directories([image.member for image in labelled.images])
        note_unread(report, "the names of directories, which may be classes", classes, "--format imagefolder")
    _refuse_if_fractions(labelled)
    used = {box.class_name for image in labelled.images for box in image.boxes or ()}
    if len(longest := max({*labelled.classes, *used}, key=len, default="")) > LONGEST_CLASS_NAME:
        raise MircapsError(
            f"The class {longest[:40]!r}... has over {LONGEST_CLASS_NAME:,} characters, the limit. Check the labels."
        )
    return labelled


def readers_for(files: Sequence[Member], options: ReadOptions) -> Iterator[tuple[str, Reader]]:
    """Those that these kinds of file call for. Region captions with coordinates are a table of boxes."""
    suffixes = {file.suffix for file in files}
    for name, reader in READERS.items():
        if not suffixes.isdisjoint(reader.suffixes) or (name == "csv" and options.region_captions):
            yield name, reader


def _with_mapped_ids(labelled: Labelled, class_names: Mapping[str, str] | None) -> Labelled:
    """An id that the class list lacks becomes a class of that name, for `--map` to rename."""
    for image in labelled.images if class_names else ():
        for box in image.boxes or ():
            if box.dropped == UNNAMED_CLASS and box.class_name in (class_names or ()):
                box.dropped = ""
                if box.class_name not in labelled.classes:
                    labelled.classes.append(box.class_name)
    return labelled


def _recognise(members: Sequence[Member], options: ReadOptions) -> str:
    finds = ((name, reader.find(members, options)) for name, reader in readers_for(members, options))
    name, found = next((each for each in finds if each[1]), ("images", ()))
    if name in ("webdataset", "video", "images"):  # the first would take any JSON file
        _refuse_if_unsupported(members)
    return "yolo" if name == "voc" and len(READERS["yolo"].find(members, options)) > len(found) else name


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

    def boxes() -> Iterator[Box]:
        return (box for image in in_pixels for box in image.boxes or () if not box.dropped)

    if all(box.x2 <= 2 and box.y2 <= 2 for box in boxes()) and any(0 < box.x2 - box.x1 < 1 for box in boxes()):
        raise MircapsError(
            f"The boxes of {in_pixels[0].member.path} and of all others hold fractions of the image's size, where "
            f"{labelled.format} labels have pixels. Multiply them by the image's width and height."
        )
