"""`mircaps add`: the user's own folder or archive as a source."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

from mircaps_core.arguments import File, one_or_many
from mircaps_core.errors import MircapsError, check_choice
from mircaps_core.folder.commit import writing
from mircaps_core.folder.store import Root, digest
from mircaps_core.licences import UNKNOWN, stated_licence
from mircaps_core.report import Report
from mircaps_core.schemas import DOMAINS, SOURCE_NAME
from mircaps_fetch.captions.boxes import BBOX_FORMATS, Counting
from mircaps_fetch.captions.join import FileCaptions, JoinOptions
from mircaps_fetch.captions.reading import CaptionFile
from mircaps_fetch.intake.more_captions import store_more_captions
from mircaps_fetch.intake.pipeline import take_in, take_in_with
from mircaps_fetch.intake.spec import BoxFrame, SourceSpec
from mircaps_fetch.intake.summary import Summary
from mircaps_fetch.labels.formats import FORMATS, read_labels, with_labels
from mircaps_fetch.labels.model import ReadOptions
from mircaps_fetch.labels.paper import source_directories
from mircaps_fetch.tree import Member, file_member, open_tree

Files = File | Iterable[File] | None


def add(
    path: File,
    name: str,
    *,
    captions: Files = None,
    region_captions: Files = None,
    metadata: Files = None,
    labels: File | None = None,
    class_map: Mapping[str, str] | None = None,
    license: str | None = None,
    attribution: str = "",
    domain: str | None = None,
    format: str | None = None,
    columns: Mapping[str, str] | None = None,
    index_from: int | None = None,
    index_per_category: bool = False,
    bbox_format: str | None = None,
    box_frame: BoxFrame | None = None,
    replace: bool = False,
    sample: bool = False,
    root: Root = None,
) -> Summary:
    """Add a folder, zip or tar of images, with any labels in it, to the source `name`.

    Args:
        captions: Files of image captions: CSV, TSV, JSON Lines or COCO JSON.
        region_captions: Files of box captions, keyed by index, coordinates or crop file name.
        metadata: Files with a row of facts for each image; `license` and `attribution` columns set those.
        labels: A folder, archive or single file with the labels, in place of any inside `path`.
        class_map: Class name or YOLO id to category; "" drops the class.
        license: An SPDX id, for images that bring no licence of their own.
        attribution: The credit, for images that bring none of their own.
        domain: `general` (the default) or `cctv`.
        format: One of `labels.formats.FORMATS`, such as `yolo`, `coco` or `images`; by default it is recognised.
        columns: Meaning to column name, for headers that are not understood.
        index_from: 0 or 1, where the data does not show how boxes are counted.
        index_per_category: The index counts only the boxes of the caption's category.
        bbox_format: `xywh`, `xyxy` or `cxcywh`, where the data does not show how coordinates are written.
        box_frame: `upright` or `stored`: how EXIF-rotated images were shown when they were labelled.
        replace: Make the source exactly this input. Otherwise it keeps the images and captions it has.
        sample: The data is a model-labelled sample, which the first real source takes out.
        root: The dataset folder; by default `MIRCAPS_ROOT`, or `./mircaps`.

    Raises:
        MircapsError: The input cannot be read for certain. The dataset is then as it was.
    """
    _check_name(name)
    check_choice("--domain", domain, DOMAINS)
    check_choice("--format", format, FORMATS)
    check_choice("--box-frame", box_frame, ("upright", "stored"))
    licence = stated_licence(license) if license else UNKNOWN
    path, elsewhere = _existing(path), [("labels", _existing(labels))] if labels else []
    files = _caption_files(captions, region_captions)
    facts = [(member, "") for member in _members(metadata)]
    class_map, report = {str(old): new for old, new in (class_map or {}).items()}, Report()
    options = _join_options(columns, index_from, index_per_category, bbox_format)

    with (
        writing(root, create=True) as folder,
        open_tree([("", path)], folder.root, report, skip=folder.root) as tree,
        open_tree(elsewhere, folder.root, report, skip=folder.root) as given,
    ):
        members = with_labels(tree, given) if labels else tree
        numbered = {old: new or old for old, new in class_map.items() if old.isdecimal()}
        labelled = read_labels(members, report, format, ReadOptions(numbered, options.columns, bbox_format))
        if labels and labelled.format == "images" and not format:
            raise MircapsError(
                f"{labels} holds no labels of these images in a known format: {', '.join(FORMATS[1:-1])}."
            )
        for directory, own in source_directories(members).items() if labelled.format == "paper" else ():
            within = directory and f"{directory}/"
            files += [_caption_file(member, "image", within) for member in own.captions if not captions]
            files += [_caption_file(member, "region", within) for member in own.region_captions if not region_captions]
            facts += [(member, within) for member in own.metadata if not metadata]
        if sample:
            files = [dataclasses.replace(file, origin="model:sample") for file in files]
        spec = SourceSpec(
            name,
            input=digest(str(path.resolve()).encode(errors="surrogateescape")),
            kind="sample" if sample else "user",
            domain=domain,
            license=licence,
            attribution=attribution,
            class_map=class_map,
            box_frame=box_frame,
            box_origin="model" if sample else "source",
            replace=replace,
            metadata=facts,
            metadata_columns=options.columns,
        )
        return take_in(folder, spec, labelled, [FileCaptions(file, options) for file in files], report)


def add_captions(
    name: str,
    *,
    captions: Files = None,
    region_captions: Files = None,
    columns: Mapping[str, str] | None = None,
    index_from: int | None = None,
    index_per_category: bool = False,
    bbox_format: str | None = None,
    root: Root = None,
) -> Summary:
    """Add captions to the images and boxes that your source `name` holds. The arguments are those of `add`."""
    options, report = _join_options(columns, index_from, index_per_category, bbox_format), Report()
    if not (files := [FileCaptions(file, options) for file in _caption_files(captions, region_captions)]):
        raise MircapsError("Give a folder or archive of images, or --captions for those that the source holds.")
    with writing(root) as folder:
        if (kind := folder.source(name).kind) != "user":
            raise MircapsError(
                f"{name} is {'the demo' if kind == 'sample' else 'the paper'}'s source, which your captions must not "
                "pass for. Add its images with your captions under a name of your own."
            )
        spec = SourceSpec(name, input="")
        return take_in_with(folder, spec, "captions", lambda: store_more_captions(folder, spec, files, report), report)


def _join_options(
    columns: Mapping[str, str] | None, index_from: int | None, per_category: bool, bbox_format: str | None
) -> JoinOptions:
    check_choice("--index-from", index_from, (0, 1))
    check_choice("--bbox-format", bbox_format, BBOX_FORMATS)
    return JoinOptions(columns or {}, Counting(index_from, per_category), bbox_format)


def _caption_files(captions: Files, region_captions: Files) -> list[CaptionFile]:
    files = [_caption_file(member, "image") for member in _members(captions)]
    return files + [_caption_file(member, "region") for member in _members(region_captions)]


def _check_name(name: str) -> None:
    if not re.fullmatch(SOURCE_NAME, name):
        raise MircapsError(
            f"{name!r} cannot name a source: use up to 64 lower-case letters, digits, `_` and `-`, as in `my_cams`."
        )


def _existing(path: File) -> Path:
    if not (found := Path(path).expanduser()).exists():
        raise MircapsError(f"There is no folder or archive {found}. Check the path.")
    return found


def _members(files: Files) -> list[Member]:
    return [file_member(file) for file in one_or_many(files)]


def _caption_file(member: Member, level: Literal["image", "region"], within: str = "") -> CaptionFile:
    return CaptionFile(member, level, f"file:{member.name}", within)
