"""The rows that a selection chooses, as Arrow tables: what exports, training and scoring read."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest, xxh3_128

from mircaps_core.arguments import one_or_many
from mircaps_core.boxes import Floats
from mircaps_core.categories import CATEGORIES
from mircaps_core.columns import Indices, Mask, joined, numbers, offsets_of, owners_of, positions, texts, whole
from mircaps_core.errors import MircapsError
from mircaps_core.folder.commit import open_folder
from mircaps_core.folder.manifest import Shard
from mircaps_core.folder.rows import image_cells
from mircaps_core.folder.store import Folder, Root, digest
from mircaps_core.images.files import FILE_COLUMNS, ImageFiles
from mircaps_core.schemas import IMAGE_CELL, ROWS, SPLITS
from mircaps_core.selection import Names, Selection

LEAKING = "left out: held out, but with a near-duplicate in a training split"
AMBIGUOUS = "referring expressions left out: another object in the image has the same description"


@dataclass(frozen=True)
class Filters:
    """The dataset folder and the filters of `mircaps.load_dataset`, under the same names."""

    root: Root = None
    sources: Names = None
    categories: Names = None
    domain: Names = None
    license: Names = None


EVERYTHING = Filters()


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


class ChosenRows:
    """Counts in `leaking` the rows that it has left out for their `leaks` flag."""

    def __init__(self, filters: Filters, config: str, splits: Names = None, *, keep_leaks: bool = False) -> None:
        self.folder, self.config, self._keep_leaks, self.leaking = open_folder(filters.root), config, keep_leaks, 0
        self.selection = Selection.of(filters.sources, filters.categories, filters.domain, filters.license)
        wanted = one_or_many(splits) or list(SPLITS)
        if unknown := [split for split in wanted if split not in SPLITS]:
            raise MircapsError(f"There is no split named {unknown[0]!r}. Choose from: {', '.join(SPLITS)}.")
        shards = self.selection.shards(self.folder, config)
        self.shards = [(source, shard) for source, shard in shards if shard.split in wanted]
        if not self.shards:
            present = " and ".join(split for split in SPLITS if any(shard.split == split for _, shard in shards))
            raise MircapsError(
                f"No chosen {config} row is in the {' or '.join(wanted)} split; they are in {present}. "
                "Choose another split, widen the selection, or bring more images with `mircaps add`."
            )

    @property
    def identity(self) -> str:
        """Changes whenever the rows would."""
        return digest(self.selection, self._keep_leaks, [shard.file.sha256 for _, shard in self.shards])

    def content_digest(self) -> str:
        """As `identity`, but the same wherever the folder lies: it reads the shards' bytes except their paths."""
        hasher = xxh3_128()
        for _, shard in self.shards:
            with self.folder.parquet(shard.file) as file:
                groups = map(file.metadata.row_group, range(file.num_row_groups))
                columns = [group.column(at) for group in groups for at in range(group.num_columns)]
            content = memoryview((self.folder.root / shard.file.path).read_bytes())
            for column in columns:
                if column.path_in_schema not in ("image.path", "context.path"):
                    start = column.dictionary_page_offset or column.data_page_offset
                    hasher.update(content[start : start + column.total_compressed_size])
        return digest(self.selection, self._keep_leaks, hasher.hexdigest())

    def parts(self, columns: Sequence[str]) -> Iterator[Part]:
        needed = ["leaks", "license", "category" if self.config == "region" else "objects"]
        for source, shard in self.shards:
            rows = self.choose(self.folder.read(shard.file, list(dict.fromkeys([*columns, *needed]))))
            if len(rows):
                yield Part(source, shard, rows.select(columns))

    def table(self, columns: Sequence[str]) -> pa.Table:
        if tables := [part.rows for part in self.parts(columns)]:
            return pa.concat_tables(tables)
        raise MircapsError(
            "Every chosen row has a near-duplicate in a training split. Choose another split, or keep leaks."
        )

    def choose(self, rows: pa.Table) -> pa.Table:
        """Those of a shard's rows that are chosen."""
        kept = self.selection.mask(rows)
        if not self._keep_leaks:
            leaks = kept & numbers(rows["leaks"])
            self.leaking += int(leaks.sum())
            kept &= ~leaks
        return repointed(rows if kept.all() else rows.filter(kept), self.folder)

    def beside(self, part: Part, config: str, columns: Sequence[str]) -> pa.Table:
        """Another config's rows about the part's images."""
        columns = list(dict.fromkeys(["image_id", *columns]))
        packed = next(shards for shards in self.folder.source(part.source).shards.values() if part.shard in shards)
        for shard in packed:
            if (shard.config, shard.split) == (config, part.shard.split):
                rows = self.folder.read(shard.file, columns)
                return repointed(rows.filter(pc.is_in(rows["image_id"], part.rows["image_id"])), self.folder)
        return ROWS[config].empty_table().select(columns)

    def files(self, rows: pa.Table) -> ImageFiles:
        """What a model is shown of each row."""
        paths = pc.struct_field(rows["image"], "path")
        if self.config == "region":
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

    def labelled_pictures(self, *, model_boxes: bool = False) -> tuple[pa.Table, Boxes, int]:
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


def repointed(rows: pa.Table, folder: Folder) -> pa.Table:
    """For a moved folder whose shards cannot be repaired, such as a read-only mount."""
    if folder.manifest.root != str(folder.root):
        for number, field in enumerate(rows.schema):
            if field.type == IMAGE_CELL:
                inside = pc.utf8_slice_codeunits(pc.struct_field(rows[number], "path"), len(folder.manifest.root))
                rows = rows.set_column(number, field, image_cells(joined(str(folder.root), inside)))
    return rows


def paths_of(rows: pa.Table) -> list[str]:
    paths: list[str] = pc.struct_field(rows["image"], "path").to_pylist()
    return paths


def class_names(folder: Folder, discovered: Iterable[str] = ()) -> list[str]:
    """The paper's 15, then what else any source labels, so that a class has one number under every selection."""
    return list(dict.fromkeys([*CATEGORIES, *sorted(folder.manifest.labelled_categories), *sorted(discovered)]))


def coco_id(name: str) -> int:
    """An image or region id as COCO's tools want it: a number, the same in every export, that a float holds exactly."""
    return xxh3_64_intdigest(name.encode()) >> 12


def unlabelled_warnings(labelled: Iterable[tuple[str, Sequence[str]]], boxed: set[str]) -> list[str]:
    """For sources with the categories that they label: which of the `boxed` ones a detector would learn to miss."""
    missing: dict[str, set[str]] = {}
    for source, own in labelled:
        missing.setdefault(source, set()).update(boxed.difference(own))
    return [
        f"Warning: {source} never labels {', '.join(sorted(names))}. A detector takes any there for background."
        for source, names in missing.items()
        if names
    ]
