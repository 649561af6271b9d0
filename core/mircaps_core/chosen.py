"""`Filters`: the one way to choose rows, and to read them as Arrow tables."""

import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self, Unpack

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from mircaps_core.arguments import OPTIONS, File, FilterKeywords, Names, one_or_many, with_keywords
from mircaps_core.boxes import Floats
from mircaps_core.categories import category_of
from mircaps_core.columns import Indices, Mask, is_in, numbers, offsets_of, owners_of, positions, texts, whole
from mircaps_core.errors import MircapsError, check_number
from mircaps_core.folder.chunks import Chunk
from mircaps_core.folder.commit import open_folder
from mircaps_core.folder.in_use import chunks_in_use
from mircaps_core.folder.manifest import Shard
from mircaps_core.folder.store import Folder, Root, digest
from mircaps_core.images.files import FILE_COLUMNS, ImageFiles
from mircaps_core.licences import stated_licence
from mircaps_core.printable import first_few
from mircaps_core.schemas import CONFIGS, DOMAINS, ROWS, SPLITS
from mircaps_core.selection import COMMERCIAL, ORIGINS, Matcher, passing_captions
from mircaps_core.shards import content_digest

LEAKING = "left out: held out, but with a near-duplicate in a training split"
AMBIGUOUS = "referring expressions left out: nothing tells the object from another of its kind"


class Part(NamedTuple):
    """The chosen rows of one shard."""

    source: str
    shard: Shard
    rows: pa.Table


class Boxes(NamedTuple):
    """The boxes of some images, in order. `owner` is each one's image."""

    owner: Indices
    bbox: Floats
    category: pa.Array
    region_id: pa.Array

    def where(self, kept: Mask) -> "Boxes":
        return Boxes(self.owner[kept], self.bbox[kept], self.category.filter(kept), self.region_id.filter(kept))

    def offsets(self, images: int) -> Indices:
        return offsets_of(self.owner, images)


class Filters:
    """A dataset folder and which of its rows: those that pass every filter that is given.

    `open` gives a copy that reads one config. `open_tables` serves commands that work on the stored tables.
    """

    # Set by `open`. `leaking` counts the rows that were left out for their `leaks` flag.
    folder: Folder
    config: str
    leaking: int
    _keep_leaks: bool
    _matcher: Matcher

    @with_keywords
    def __init__(self, root: Root = None, **chosen: Unpack[FilterKeywords]) -> None:
        """Args:
        root: The dataset folder; by default `MIRCAPS_ROOT`, or `./mircaps`.
        """
        self.root = root
        self.sources = _listed(chosen.get("sources"), str)
        self.categories = _listed(chosen.get("categories"), category_of)
        self.domain = _listed(chosen.get("domain"), _one_of("domain", DOMAINS))
        self.license = _listed(chosen.get("license"), _licence)
        self.split = _listed(chosen.get("split"), _one_of("split", SPLITS))
        self.ids = None if (ids := chosen.get("ids")) is None else tuple(sorted(set(_read_ids(ids))))
        self.tags = _listed(chosen.get("tags"), str)
        self.min_score = chosen.get("min_score")
        self.aspects = _listed(chosen.get("aspects"), str)
        self.origin = _listed(chosen.get("origin"), _one_of("origin", ORIGINS))
        self.caption_set = chosen.get("caption_set")
        check_number("--min-score", self.min_score)
        if empty := [name for name, value in self.keywords.items() if value == ()]:
            raise MircapsError(f"The list of {empty[0]} is empty, so no row is chosen. Name some, or leave it out.")

    def __repr__(self) -> str:
        given = ({"root": self.root} if self.root else {}) | self.keywords
        return f"Filters({', '.join(f'{name}={reprlib.repr(value)}' for name, value in given.items())})"

    @property
    def keywords(self) -> dict[str, Any]:
        """The filters that are given, by keyword. Empty if every row is chosen."""
        return {name: getattr(self, name) for name in OPTIONS if getattr(self, name) is not None}

    @property
    def chooses_captions(self) -> bool:
        return not self.keywords.keys().isdisjoint(("min_score", "aspects", "origin", "caption_set"))

    def but(self, root: Root = None, **chosen: Unpack[FilterKeywords]) -> "Filters":
        """These filters, with those that are given here in place of their own."""
        given: dict[str, Any] = {name: value for name, value in chosen.items() if value is not None}
        return Filters(root or self.root, **self.keywords | given)

    def options(self, ids_file: str = "FILE") -> list[str]:
        """The filters as the words of a command."""
        given = self.keywords | ({"ids": ids_file} if self.ids else {})
        values = {name: value if isinstance(value, tuple) else [value] for name, value in given.items()}
        return [word for name, own in values.items() for value in own for word in (OPTIONS[name], str(value))]

    def open(
        self,
        config: str = "image",
        split: Names = None,
        *,
        keep_leaks: bool = False,
        with_regions: bool = False,
        folder: Folder | None = None,
    ) -> Self:
        """A copy that reads the config's chosen rows. If there is none, the error says which filter left none.

        Args:
            split: What is read unless the filters name splits. By default all three.
            keep_leaks: Keep held-out images that have a near-duplicate in training.
            with_regions: Under a filter on captions, keep an image also for a caption of one of its regions.
            folder: The folder, if it is open already.
        """
        opened = self._opened(config, split, keep_leaks, with_regions, folder)
        opened.shards  # noqa: B018 (an empty selection is refused here)
        return opened

    def open_tables(self, folder: Folder | None = None) -> Self:
        """`open` for `ids_in` and `chunks`: every chosen image, whether it leaks or has captions of its own or not."""
        opened = self._opened("image", None, True, True, folder)
        if not opened.source_names:
            raise MircapsError(opened._matcher.why_none())
        return opened

    def _opened(self, config: str, split: Names, keep_leaks: bool, with_regions: bool, folder: Folder | None) -> Self:
        if config not in CONFIGS:
            raise MircapsError(f"There is no config named {config!r}. Choose from: {', '.join(CONFIGS)}.")
        opened = copy(self)
        opened.folder, opened.config, opened.leaking = folder or open_folder(self.root), config, 0
        opened._keep_leaks, splits = keep_leaks, self.split or one_or_many(split) or SPLITS
        opened._matcher = Matcher(self, opened.folder, config, splits, with_regions=with_regions)
        return opened

    @property
    def shards(self) -> list[tuple[str, Shard]]:
        """Those that hold a chosen row, with their sources."""
        return self._matcher.shards

    @property
    def source_names(self) -> list[str]:
        """The sources that have a chosen row."""
        return self._matcher.source_names

    def ids_in(self, source: str) -> tuple[pa.Array, pa.Array]:
        """The ids of the source's chosen images, and of its chosen regions."""
        return self._matcher.ids_in(source)

    def chunks(self, source: str) -> Iterator[Chunk]:
        """`in_use.chunks_in_use`, with only the chosen images, boxes and captions."""
        return self._matcher.chunks(source)

    def whole_images(self, source: str) -> Iterator[Chunk]:
        """All of the source's images and boxes, with only the chosen captions."""
        chunks = chunks_in_use(self.folder, source, self._matcher.caption_set)
        return (replace(each, captions=each.captions.filter(self.passing_captions(each.captions))) for each in chunks)

    def passing_captions(self, captions: pa.Table) -> Mask:
        """Which rows of a table with `aspect`, `origin` and `score` pass the filters on those."""
        return passing_captions(self, captions)

    def choose(self, rows: pa.Table) -> pa.Table:
        """Those of a shard's rows that are chosen, with their chosen captions."""
        kept = self._matcher.mask(rows)
        if not self._keep_leaks:
            leaks = kept & numbers(rows["leaks"])
            self.leaking += int(leaks.sum())
            kept &= ~leaks
        return self._matcher.narrowed(rows, kept)

    def parts(self, columns: Sequence[str], only_source: str | None = None) -> Iterator[Part]:
        for source, shard in self.shards:
            if only_source in (None, source) and len(rows := self.choose(self._matcher.read(shard, columns))):
                yield Part(source, shard, rows.select(columns))

    def table(self, columns: Sequence[str]) -> pa.Table:
        if tables := [part.rows for part in self.parts(columns)]:
            return pa.concat_tables(tables)
        raise MircapsError(
            "Every chosen row has a near-duplicate in a training split. Choose another split, or keep leaks."
        )

    def beside(self, part: Part, config: str, columns: Sequence[str]) -> pa.Table:
        """Another config's rows about the part's images, whatever their category."""
        columns = list(dict.fromkeys(["image_id", *columns]))
        if not (shard := self._matcher.finder.beside(part.source, part.shard, config)):
            return ROWS[config].empty_table().select(columns)
        rows = self._matcher.read(shard, columns)
        kept = is_in(rows["image_id"], part.rows["image_id"])
        if "region_id" in rows.column_names:
            kept &= self._matcher.listed(rows) & self._matcher.captioned(rows)
        return self._matcher.narrowed(rows, kept).select(columns)

    @property
    def identity(self) -> str:
        """Changes whenever the rows would."""
        return digest(self._matcher.key(), self._keep_leaks, [shard.file.sha256 for _, shard in self.shards])

    def content_digest(self) -> str:
        """As `identity`, but the same wherever the folder lies."""
        return digest(self._matcher.key(), self._keep_leaks, content_digest(self.folder, self.shards))

    def files(self, rows: pa.Table) -> ImageFiles:
        """What a model is shown of each row."""
        paths = pc.struct_field(rows["image"], "path")
        if CONFIGS[self.config].of_regions:
            return ImageFiles.at(paths)
        columns = ["image_id", *FILE_COLUMNS]
        images = pa.concat_tables(self.folder.table(source, "images", columns) for source in dict(self.shards))
        return ImageFiles.at(paths, images.take(positions(rows["image_id"], images["image_id"])))

    def labelled(self, part: Part, *, model_boxes: bool = False) -> Mask:
        """Which images have box labels. One that nobody labelled is not one without objects."""
        has_labels: Mask = numbers(pc.list_value_length(part.rows["labelled_categories"])) > 0
        if model_boxes:
            has_labels |= numbers(pc.list_value_length(pc.struct_field(part.rows["objects"], "category"))) > 0
        return has_labels

    def boxes(self, part: Part, *, model_boxes: bool = False) -> Boxes:
        """The boxes that the source came with, and with `model_boxes` those that a model discovered."""
        objects = whole(part.rows["objects"])
        flat = {name: objects.field(name).flatten() for name in ("bbox", "category", "region_id", "origin")}
        owner = owners_of(objects.field("category"))
        boxes = Boxes(owner, numbers(flat["bbox"].flatten()).reshape(-1, 4), flat["category"], flat["region_id"])
        # The sample has no other boxes than model-labelled ones.
        if model_boxes or self.folder.source(part.source).kind == "sample":
            return boxes
        return boxes.where(numbers(pc.not_equal(flat["origin"], "model")))

    def labelled_images(self, *, model_boxes: bool = False) -> tuple[pa.Table, Boxes, int]:
        """Every image that has box labels, their boxes, and how many images have none."""
        columns = ["image", "image_id", "source", "labelled_categories"]
        tables, unlabelled = [ROWS["image"].empty_table().select(columns)], 0
        boxes = [Boxes(np.empty(0, np.int64), np.empty((0, 4)), texts([]), texts([]))]
        for part in self.parts([*columns, "objects"]):
            rows = part.rows.filter(self.labelled(part, model_boxes=model_boxes))
            unlabelled += len(part.rows) - len(rows)
            own = self.boxes(part._replace(rows=rows), model_boxes=model_boxes)
            boxes.append(own._replace(owner=own.owner + sum(map(len, tables))))
            tables.append(rows.select(columns))
        owner, bbox, *names = zip(*boxes, strict=True)
        together = Boxes(np.concatenate(owner), np.concatenate(bbox), *map(pa.concat_arrays, names))
        return pa.concat_tables(tables), together, unlabelled


def _listed(names: Names, normalise: Callable[[str], str]) -> tuple[str, ...] | None:
    return None if names is None else tuple(sorted({normalise(name) for name in one_or_many(names)}))


def _read_ids(given: File | Iterable[str]) -> list[str]:
    """The ids, which may be the lines of a file. A single string is an id unless a file has that name."""
    if not isinstance(given, str | os.PathLike):
        return list(map(str, given))
    path = Path(given).expanduser()
    if isinstance(given, str) and not os.path.isfile(path):
        return [given]
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise MircapsError(f"The ids in {path} cannot be read ({error}). Give a UTF-8 file, one id a line.") from None
    return [line.strip() for line in lines if line.strip()]


def _one_of(what: str, choices: tuple[str, ...]) -> Callable[[str], str]:
    def checked(name: str) -> str:
        if name.lower() not in choices:
            raise MircapsError(f"There is no {what} named {name!r}. Choose from: {', '.join(choices)}.")
        return name.lower()

    return checked


def _licence(name: str) -> str:
    return COMMERCIAL if name.lower() == COMMERCIAL else stated_licence(name)


EVERYTHING = Filters()


def paths_of(rows: pa.Table) -> list[str]:
    paths: list[str] = pc.struct_field(rows["image"], "path").to_pylist()
    return paths


def class_names(folder: Folder, discovered: Iterable[str] = ()) -> list[str]:
    """The folder's classes, so that each has one number under every selection, then any others that are given."""
    manifest = folder.manifest
    return list(dict.fromkeys([*manifest.class_names, *sorted(manifest.labelled_categories), *sorted(discovered)]))


def coco_id(name: str) -> int:
    """An image or region id as COCO's tools want it: a number, the same in every export, that a float holds exactly."""
    return xxh3_64_intdigest(name.encode()) >> 12


def unlabelled_warnings(labelled: Iterable[tuple[str, Sequence[str]]], boxed: set[str]) -> list[str]:
    """One line, if any source does not label all of the `boxed` categories. `labelled` gives each source's."""
    if not (lacking := sorted({source for source, own in labelled if boxed.difference(own)})):
        return []
    names = first_few(lacking, 3)
    return [
        f"Warning: not all {len(boxed):,} categories are labelled in {names}, so a detector takes the others for "
        "background there. See the rows' labelled_categories."
    ]
