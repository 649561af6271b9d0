"""`mircaps add`: the user's own folder or archive as a source."""

import dataclasses
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

from mircaps_core.arguments import File, one_or_many
from mircaps_core.errors import MircapsError, check_choice, check_number
from mircaps_core.folder.commit import writing
from mircaps_core.folder.manifest import SourceEntry
from mircaps_core.folder.store import Folder, Root, digest, find_root
from mircaps_core.licences import UNKNOWN, stated_licence
from mircaps_core.report import Report
from mircaps_core.schemas import DOMAINS, SOURCE_NAME
from mircaps_fetch.captions.boxes import Counting
from mircaps_fetch.captions.found import captions_of
from mircaps_fetch.captions.join import FileCaptions, JoinOptions
from mircaps_fetch.captions.reading import CaptionFile
from mircaps_fetch.ingest import BoxFrame, SourceSpec
from mircaps_fetch.ingest.boxes import named_map
from mircaps_fetch.ingest.pipeline import Summary, ingest, ingest_with
from mircaps_fetch.ingest.repeats import LastAdd
from mircaps_fetch.ingest.splitting import find_own_splits
from mircaps_fetch.inputs import Given, find_input, open_input, with_originals
from mircaps_fetch.labels.formats import FORMATS, LABEL_FORMATS, read_labels, with_labels
from mircaps_fetch.tables.headers import BBOX_FORMATS
from mircaps_fetch.tree import Member, file_member, open_tree

Files = File | Iterable[File] | None


def add(
    path: "Given | None" = None,
    name: str = "",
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
    fps: float | None = None,
    config: str | None = None,
    keep_splits: bool = False,
    replace: bool = False,
    dry_run: bool = False,
    sample: bool = False,
    root: Root = None,
) -> Summary:
    """Add images, with any labels and captions, to the source `name`.

    A source remembers how its inputs and caption files are read. An option that is given again overrides.

    Args:
        path: A folder, zip or tar; a video or Parquet file; a Hub dataset's id; or a `datasets` object. Leave it out
            to add only captions, to the images that the source holds.
        name: The source to create, or to add to.
        captions: Files of image captions: CSV, TSV, Excel, Parquet or JSON. They replace those in `path`.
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
        fps: Take this many frames a second from videos. By default, those in which something changed.
        config: Which config of a Hugging Face dataset to add.
        keep_splits: Keep the input's own train, validation and test split.
        replace: Make the source exactly this input. Otherwise it keeps the images and captions it has.
        dry_run: Only say what would change.
        sample: The data is a model-labelled sample, which the first real source takes out.
        root: The dataset folder; by default `MIRCAPS_ROOT`, or `./mircaps`.

    Raises:
        MircapsError: The input cannot be read for certain. The dataset is then as it was.
    """
    _check_name(name)
    check_choice("--domain", domain, DOMAINS)
    check_choice("--format", format, FORMATS)
    check_number("--fps", fps, above=0, most=1000)
    check_choice("--box-frame", box_frame, ("upright", "stored"))
    given = {"columns": dict(columns or {}), "index_per_category": index_per_category, "bbox_format": bbox_format}
    joining, report = {key: value for key, value in given.items() if value}, Report()
    joining |= {} if index_from is None else {"index_from": index_from}
    options = _join_options(joining)
    if path is None:
        how_to_read = (labels, class_map, format, box_frame, fps, config, keep_splits)
        if any(how_to_read) or metadata or license or attribution or domain or replace:
            raise MircapsError(
                "Without PATH, only captions can be added. For the other options, give the images again."
            )
        return _add_captions(name, _caption_files(captions, region_captions), joining, dry_run, root)
    licence = stated_licence(license) if license else UNKNOWN
    class_map = {str(old): new for old, new in (class_map or {}).items()}
    input = (opened := find_input(path, config)).key

    with writing(root, create=True, dry_run=dry_run) as folder, ExitStack() as trees:
        memory = _Memory(folder, name, report)
        reading = memory.recall(
            f"input {input}",
            format=format,
            labels=labels and str(_existing(labels).resolve()),
            box_frame=box_frame,
            columns=columns and dict(columns),
            bbox_format=bbox_format,
            fps=fps,
            keep_splits=keep_splits,
        )
        ids = memory.update(f"class ids {input}", {old: new for old, new in class_map.items() if old.isdecimal()})
        skip = find_root(root)
        members, how, exported = trees.enter_context(open_input(opened, folder, name, skip, report))
        everything, labels = members, reading.get("labels")
        relabelled = labels is not None and labels != str(opened.path and opened.path.resolve())
        if labels and relabelled:
            if not os.path.exists(labels):
                raise MircapsError(f"This input's labels were in {labels}, which is gone. Give --labels again.")
            apart = trees.enter_context(open_tree([("labels", Path(labels))], folder.root, report, skip=skip))
            members, everything = with_labels(members, apart), [*members, *apart]
        files = _caption_files(captions, region_captions, everything)
        facts = [(member, "") for member in _members(metadata, everything)]
        given_files = [*(file.member for file in files), *(member for member, _ in facts)]
        places = [os.fsencode(os.path.realpath(each.place)) for each in given_files if isinstance(each.place, str)]
        asked = (input, places, [file.level for file in files], class_map, licence, attribution, domain, replace)
        last = LastAdd(folder, name, [*everything, *given_files], (asked, sorted(reading.items()), joining))
        if summary := last.repeated(report):
            return summary
        members = with_originals(members, folder, name) if exported else members
        format = reading.get("format")
        how = dataclasses.replace(
            how,
            class_names={old: new or old for old, new in ids.items()},
            columns=reading.get("columns", {}),
            bbox_format=reading.get("bbox_format"),
            named=relabelled,
            fps=reading.get("fps"),
            given=given_files,
            region_captions=[file.member for file in files if file.level == "region"],
        )
        labelled = read_labels(members, report, format, how)
        if opened.datasets:  # which have no path to tell them apart
            input = digest(sorted(image.member.stamp for image in labelled.images))
        if keep_splits := reading.get("keep_splits", False):
            find_own_splits(labelled, members)
        if labels and labelled.format in ("images", "video") and not format:
            raise MircapsError(
                f"{labels} holds no labels of these images in a known format: {', '.join(LABEL_FORMATS)}."
            )
        if labelled.format == "paper":
            from mircaps_fetch.labels.paper import source_directories

            for directory, own in source_directories(members).items():
                within = directory and f"{directory}/"
                files += [_caption_file(each, "image", within) for each in own.captions if not captions]
                files += [_caption_file(each, "region", within) for each in own.region_captions if not region_captions]
                facts += [(each, within) for each in own.metadata if not metadata]
        if sample:
            files = [dataclasses.replace(file, origin="model:sample") for file in files]
        earlier_map = ids | memory.update("classes", {})
        by_name = named_map(labelled, (), class_map)
        memory.update("classes", {old: new for old, new in by_name.items() if not old.isdecimal()})
        joins = [memory.captions(file, joining) for file in files]
        found = captions_of(everything, labelled, joins, [member for member, _ in facts], how, report)
        spec = SourceSpec(
            name,
            input=input,
            kind="sample" if sample else "user",
            domain=domain,
            license=licence,
            attribution=attribution,
            class_map=class_map,
            earlier_map=earlier_map,
            reading=memory.reading,
            box_frame=reading.get("box_frame"),
            box_origin="model" if sample else labelled.origin,
            command="add",
            keep_splits=keep_splits,
            replace=replace,
            metadata=facts,
            metadata_columns=options.columns,
        )
        summary = ingest(folder, spec, labelled, found, report)
        if opened.path and not dry_run:  # a `datasets` object has no files to tell by
            last.remember(summary)
        return summary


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
    return add(None, **locals())


def _add_captions(name: str, files: list[CaptionFile], joining: dict[str, Any], dry_run: bool, root: Root) -> Summary:
    from mircaps_fetch.ingest.more_captions import store_more_captions

    if not files:
        raise MircapsError("Give a folder or archive of images, or --captions for those that the source holds.")
    with writing(root, dry_run=dry_run) as folder:
        if (kind := folder.source(name).kind) != "user":
            raise MircapsError(
                f"{name} is {'the demo' if kind == 'sample' else 'the paper'}'s source, which your captions must not "
                "pass for. Correct its captions with `mircaps edit`, or add its images under a name of your own."
            )
        memory = _Memory(folder, name, report := Report())
        joins = [memory.captions(file, joining) for file in files]
        spec = SourceSpec(name, input="", reading=memory.reading, command="add captions to")
        return ingest_with(folder, spec, "captions", lambda: store_more_captions(folder, spec, joins, report), report)


class _Memory:
    """The options that a source was read with. `reading` has what this command adds to them."""

    def __init__(self, folder: Folder, source: str, report: Report) -> None:
        self._earlier, self._report = folder.manifest.sources.get(source, SourceEntry()).reading, report
        self.reading: dict[str, dict[str, Any]] = {}

    def update(self, key: str, given: Mapping[str, Any]) -> dict[str, Any]:
        if options := {**self._earlier.get(key, {}), **given}:
            self.reading[key] = options
        return options

    def recall(self, key: str, **options: Any) -> dict[str, Any]:
        """The options that are given, and for the others those of the last time. The summary names these."""
        given = {name: value for name, value in options.items() if value}
        self._mention({name: value for name, value in self._earlier.get(key, {}).items() if name not in given})
        return self.update(key, given)

    def captions(self, file: CaptionFile, given: dict[str, Any]) -> FileCaptions:
        """A file's options depend on one another, so any that is given replaces them all."""
        place = file.member.place
        key = f"captions {digest(os.fsencode(os.path.realpath(place)) if isinstance(place, str) else file.member.path)}"
        if given:
            self.reading[key] = given
        else:
            self._mention(self._earlier.get(key, {}), f"{file.member.name} was read")
        return FileCaptions(file, _join_options(given or self._earlier.get(key, {})))

    def _mention(self, options: Mapping[str, Any], what: str = "Read") -> None:
        if options:
            self._report.notes.append(
                f"{what} with the {', '.join('--' + name.replace('_', '-') for name in options)} of last time."
            )


def _join_options(given: Mapping[str, Any]) -> JoinOptions:
    check_choice("--index-from", given.get("index_from"), (0, 1))
    check_choice("--bbox-format", given.get("bbox_format"), BBOX_FORMATS)
    counting = Counting(given.get("index_from"), given.get("index_per_category", False))
    return JoinOptions(given.get("columns", {}), counting, given.get("bbox_format"))


def _caption_files(captions: Files, region_captions: Files, tree: Sequence[Member] = ()) -> list[CaptionFile]:
    files = [_caption_file(member, "image") for member in _members(captions, tree)]
    return files + [_caption_file(member, "region") for member in _members(region_captions, tree)]


def _check_name(name: str) -> None:
    if not re.fullmatch(SOURCE_NAME, name):
        raise MircapsError(
            f"{name!r} cannot name a source: use up to 64 lower-case letters, digits, `_` and `-`, as in `my_cams`."
        )


def _existing(path: File) -> Path:
    if not (found := Path(path).expanduser()).exists():
        raise MircapsError(f"There is no folder or archive {found}. Check the path.")
    return found


def _members(files: Files, tree: Sequence[Member]) -> list[Member]:
    """A path that is not on the disk may be one inside the input."""

    def member(file: File) -> Member:
        inside = () if Path(file).expanduser().exists() else (each for each in tree if each.path == str(file))
        return next(iter(inside), None) or file_member(file)

    return list(map(member, one_or_many(files)))


def _caption_file(member: Member, level: Literal["image", "region"], within: str = "") -> CaptionFile:
    return CaptionFile(member, level, f"file:{member.name}", within)
