"""`Filters`: the one way to choose rows, and to read them as Arrow tables."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from typing import Any, NamedTuple, Self, Unpack

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest, xxh3_128

from mircaps_core.arguments import OPTIONS, FilterKeywords, Names, one_or_many, with_keywords
from mircaps_core.boxes import Floats
from mircaps_core.categories import CATEGORIES, category_of
from mircaps_core.columns import (
    Indices,
    Mask,
    is_in,
    map_distinct,
    numbers,
    offsets_of,
    owners_of,
    positions,
    texts,
    whole,
)
from mircaps_core.errors import MircapsError, check_number
from mircaps_core.folder.chunks import Chunk
from mircaps_core.folder.commit import open_folder
from mircaps_core.folder.in_use import chunks_in_use
from mircaps_core.folder.manifest import Shard
from mircaps_core.folder.readme import WHY_EMPTY
from mircaps_core.folder.store import Folder, Root, digest
from mircaps_core.images.files import FILE_COLUMNS, ImageFiles
from mircaps_core.licences import stated_licence
from mircaps_core.schemas import CONFIGS, DOMAINS, ROWS, SPLITS
from mircaps_core.selection import (
    COMMERCIAL,
    ORIGINS,
    IdList,
    caption_info,
    categories_in,
    listed_in,
    origin_kind,
    read_ids,
    repointed,
    restricted_ids,
    with_only,
    within,
)

LEAKING = "left out: held out, but with a near-duplicate in a training split"
AMBIGUOUS = "referring expressions left out: another object in the image has the same description"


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
    shards: list[tuple[str, Shard]]
    leaking: int
    _keep_leaks: bool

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
        self.ids = None if (ids := chosen.get("ids")) is None else tuple(sorted(set(read_ids(ids))))
        self.tags = _listed(chosen.get("tags"), str)
        self.min_score = chosen.get("min_score")
        self.aspects = _listed(chosen.get("aspects"), str)
        self.origin = _listed(chosen.get("origin"), _one_of("origin", ORIGINS))
        self.caption_set = chosen.get("caption_set")
        check_number("--min-score", self.min_score)
        if empty := [name for name, value in self.keywords.items() if value == ()]:
            raise MircapsError(f"The list of {empty[0]} is empty, so no row is chosen. Name some, or leave it out.")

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
        if config not in CONFIGS:
            raise MircapsError(f"There is no config named {config!r}. Choose from: {', '.join(CONFIGS)}.")
        opened = copy(self)
        opened.folder, opened.config, opened.leaking = folder or open_folder(self.root), config, 0
        opened._keep_leaks = keep_leaks
        opened._resolve(by_any_caption=config == "grounded" or (with_regions and config == "image"))
        opened.shards = opened._in_splits(opened._matching_shards(), self.split or one_or_many(split) or SPLITS)
        return opened

    def open_tables(self, folder: Folder | None = None) -> Self:
        """`open` for `ids_in` and `chunks`: every chosen image, whether it leaks or has captions of its own or not."""
        return self.open(keep_leaks=True, with_regions=True, folder=folder)

    @property
    def source_names(self) -> list[str]:
        """The sources that have a chosen row."""
        return list(dict(self.shards))

    def ids_in(self, source: str) -> tuple[pa.Array, pa.Array]:
        """The ids of the source's chosen images, and of its chosen regions."""
        images, regions = [texts([])], [texts([])]
        for part in self.parts(["image_id", "objects"], source):
            boxes = self.boxes(part, model_boxes=True)
            kept = self._listed(pa.table({"image_id": part.rows[0].take(boxes.owner), "region_id": boxes.region_id}))
            if self.categories:
                kept &= is_in(boxes.category, texts(self.categories))
            if self.chooses_captions:
                kept &= is_in(boxes.region_id, self.beside(part, "region", ["region_id"])["region_id"])
            images.append(whole(part.rows["image_id"]))
            regions.append(boxes.region_id.filter(kept))
        return pa.concat_arrays(images), pa.concat_arrays(regions)

    def chunks(self, source: str) -> Iterator[Chunk]:
        """`in_use.chunks_in_use`, with only the chosen images, boxes and captions."""
        chunks = chunks_in_use(self.folder, source)
        if self.keywords.keys() <= {"sources", "domain"}:
            return chunks if source in self.source_names else iter(())
        images, regions = (frozenset(ids.to_pylist()) for ids in self.ids_in(source))
        narrowed = (within(chunk, images, regions, self.passing_captions(chunk.captions)) for chunk in chunks)
        return (chunk for chunk in narrowed if len(chunk.images))

    def passing_captions(self, captions: pa.Table) -> Mask:
        """Which rows of a table with `aspect`, `origin` and `score` pass the filters on those."""
        kept = np.ones(len(captions), bool)
        if self.min_score is not None:
            # Scores are stored in single precision, where 0.7 is a little less than the 0.7 that was typed.
            kept &= numbers(captions["score"]) >= np.float32(self.min_score)
        if self.aspects:
            kept &= is_in(captions["aspect"], texts(self.aspects))
        if self.origin:
            kept &= is_in(map_distinct(captions["origin"], origin_kind, pa.string()), texts(self.origin))
        return kept

    def choose(self, rows: pa.Table) -> pa.Table:
        """Those of a shard's rows that are chosen, with their chosen captions."""
        kept = self._mask(rows)
        if not self._keep_leaks:
            leaks = kept & numbers(rows["leaks"])
            self.leaking += int(leaks.sum())
            kept &= ~leaks
        return self._narrowed(rows, kept)

    def parts(self, columns: Sequence[str], only_source: str | None = None) -> Iterator[Part]:
        for source, shard in self.shards:
            if only_source not in (None, source):
                continue
            rows = self.choose(self.folder.read(shard.file, self._with_needed(self.config, [*columns, "leaks"])))
            if len(rows):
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
        packed = next(shards for shards in self._packed[part.source] if part.shard in shards)
        for shard in packed:
            if (shard.config, shard.split) == (config, part.shard.split):
                rows = self.folder.read(shard.file, self._with_needed(config, columns))
                kept = is_in(rows["image_id"], part.rows["image_id"])
                if config == "region":
                    kept &= self._listed(rows) & self._captioned(rows)
                return self._narrowed(rows, kept).select(columns)
        return ROWS[config].empty_table().select(columns)

    @property
    def identity(self) -> str:
        """Changes whenever the rows would."""
        return digest(self._key(), self._keep_leaks, [shard.file.sha256 for _, shard in self.shards])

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
        return digest(self._key(), self._keep_leaks, hasher.hexdigest())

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

    def _key(self) -> dict[str, Any]:
        # Checkpoints hold a digest of this, so a filter that is not given must not change it.
        key = {"sources": self.sources, "categories": self.categories, "domains": self.domain, "licences": self.license}
        others = {
            "lists": [sorted(listed.ids) for listed in self._lists],
            "captions": self.chooses_captions and (self.min_score, self.aspects, self.origin),
            "restricted": sorted(self._restricted),
            "described": sorted(self._described or ()),
        }
        return key | {name: value for name, value in others.items() if value}

    def _resolve(self, *, by_any_caption: bool) -> None:
        """Look the filters' names up in the folder. A misspelt one among right ones would silently narrow them."""
        manifest = self.folder.manifest
        for source in self.sources or ():
            self.folder.source(source)
        labelled = manifest.labelled_categories
        if unknown := set(self.categories or ()) - labelled - set(CATEGORIES):
            raise MircapsError(
                f"No source labels {', '.join(sorted(unknown))}. Labelled: {', '.join(sorted(labelled)) or 'nothing'}."
            )
        if self.tags or self.caption_set:
            raise MircapsError("This folder has no tags, and its caption sets cannot be chosen.")
        self._packed = {source: list(entry.shards.values()) for source, entry in manifest.sources.items()}
        self._lists = [IdList(self.ids)] if self.ids else []
        if self.ids:
            self._check_ids(frozenset(self.ids))
        self._restricted = frozenset(restricted_ids(self.folder) if COMMERCIAL in (self.license or ()) else ())
        self._described: frozenset[str] | None = None
        if self.chooses_captions and by_any_caption:
            shards = [*self._shards_of("image"), *self._shards_of("region")]
            tables = (self.folder.read(shard.file, self._with_needed(shard.config)) for _, shard in shards)
            kept = (rows["image_id"].filter(self._mask(rows)).unique().to_pylist() for rows in tables)
            self._described = frozenset().union(*kept)

    def _check_ids(self, absent: frozenset[str]) -> None:
        for _, shard in self.folder.manifest.shards("image"):
            rows = self.folder.read(shard.file, ["image_id", "objects.region_id"])
            regions = whole(pc.struct_field(rows["objects"], "region_id")).flatten()
            if not (absent := absent.difference(rows["image_id"].to_pylist(), regions.to_pylist())):
                return
        if len(absent) == len(self.ids or ()):
            raise MircapsError(
                f"No image or region has any of the ids, such as {min(absent)!r}. "
                "Give a file with one `image_id` or `region_id` on each line, or a list of them."
            )
        # Not an error: a saved list outlives the images that are dropped.
        logging.getLogger("mircaps").warning(
            f"{len(absent):,} of the ids are not in the dataset: {min(absent)!r} is one."
        )

    def _shards_of(self, config: str) -> list[tuple[str, Shard]]:
        entries = self.folder.manifest.sources
        return [
            (source, shard)
            for source, shard in self.folder.manifest.shards(config)
            if (self.sources is None or source in self.sources)
            and (self.domain is None or entries[source].domain in self.domain)
        ]

    def _matching_shards(self) -> list[tuple[str, Shard]]:
        manifest, config = self.folder.manifest, self.config
        if not (shards := self._shards_of(config)):
            if not (others := manifest.shards(config)):
                raise MircapsError(f"The {config} config of {self.folder.root} is empty: {WHY_EMPTY[config]}.")
            having = ", ".join(dict.fromkeys(f"{name} ({manifest.sources[name].domain})" for name, _ in others))
            raise MircapsError(
                f"No {config} row is of the chosen sources and domains. These have {config} rows: {having}. "
                f"If a source lacks them, {WHY_EMPTY[config]}."
            )
        if not self.keywords.keys() - {"sources", "domain", "split"}:
            return shards
        if matching := [(source, shard) for source, shard in shards if self._any_row(shard)]:
            return matching
        rows = pa.concat_tables(self.folder.read(shard.file, self._with_needed(config)) for _, shard in shards)
        raise MircapsError(self._why_none(rows))

    def _why_none(self, rows: pa.Table) -> str:
        """What the chosen sources do have, for each filter that is given."""
        held = {}
        if self.categories or self.license:
            held = {"categories": categories_in(rows)[0], "licences": rows["license"]}
        if self.chooses_captions and "caption_info" in rows.column_names:
            captions = caption_info(rows)[0]
            held["caption aspects"] = captions["aspect"]
            held["caption origins"] = map_distinct(captions["origin"], origin_kind, pa.string())
            held["best score"] = texts([(best := pc.max(captions["score"]).as_py()) and f"{best:.3g}"])
        listings = {name: ", ".join(sorted(pc.unique(own).drop_null().to_pylist())) for name, own in held.items()}
        having = ", and ".join(f"the {name} {listing or '(none)'}" for name, listing in listings.items())
        advice = ", or state the licence of your own images with `mircaps add --license`" if self.license else ""
        return (
            f"No {self.config} row passes {' '.join(self.options())}. "
            + f"The chosen sources have {having}. " * bool(having)
            + f"Widen the selection{advice}."
        )

    def _in_splits(self, shards: list[tuple[str, Shard]], wanted: Sequence[str]) -> list[tuple[str, Shard]]:
        if kept := [(source, shard) for source, shard in shards if shard.split in wanted]:
            return kept
        present = " and ".join(split for split in SPLITS if any(shard.split == split for _, shard in shards))
        raise MircapsError(
            f"No chosen {self.config} row is in the {' or '.join(wanted)} split; they are in {present}. "
            "Choose another split, widen the selection, or bring more images with `mircaps add`."
        )

    def _any_row(self, shard: Shard) -> bool:
        columns = self._with_needed(shard.config)
        with self.folder.parquet(shard.file) as file:
            return any(self._mask(file.read_row_group(group, columns)).any() for group in range(file.num_row_groups))

    def _with_needed(self, config: str, columns: Sequence[str] = ()) -> list[str]:
        needed = ["license"]
        if self.categories or self.license:
            needed.append(
                "category" if config == "region" else "objects" if "objects" in columns else "objects.category"
            )
        if self.ids or self.tags or self.license or self.chooses_captions:
            needed += ["image_id", *["region_id"] * (config == "region")]
        if self.chooses_captions and config != "grounded":
            needed.append("caption_info")
        return list(dict.fromkeys([*columns, *needed]))

    def _mask(self, rows: pa.Table) -> Mask:
        """An image passes the categories if any of its objects does."""
        kept = self._listed(rows)
        kept &= self._captioned(rows) if self._described is None else listed_in(rows["image_id"], self._described)
        if self.license:
            allowed = is_in(rows["license"], texts(self.license))
            if COMMERCIAL in self.license:
                allowed |= ~listed_in(rows["image_id"], self._restricted)
            kept &= allowed
        if self.categories:
            names, owners = categories_in(rows)
            kept &= np.bincount(owners[is_in(names, texts(self.categories))], minlength=len(rows)) > 0
        return kept

    def _listed(self, rows: pa.Table) -> Mask:
        kept = np.ones(len(rows), bool)
        for listed in self._lists:
            is_region = "region_id" in rows.column_names
            kept &= (
                listed.regions(rows["image_id"], rows["region_id"]) if is_region else listed.images(rows["image_id"])
            )
        return kept

    def _captioned(self, rows: pa.Table) -> Mask:
        if not self.chooses_captions:
            return np.ones(len(rows), bool)
        captions, owners = caption_info(rows)
        return np.bincount(owners[self.passing_captions(captions)], minlength=len(rows)) > 0

    def _narrowed(self, rows: pa.Table, kept: Mask) -> pa.Table:
        rows = rows if kept.all() else rows.filter(kept)
        if self.chooses_captions and "caption_info" in rows.column_names:
            rows = with_only(rows, self.passing_captions(caption_info(rows)[0]))
        return repointed(rows, self.folder)


def _listed(names: Names, normalise: Callable[[str], str]) -> tuple[str, ...] | None:
    return None if names is None else tuple(sorted({normalise(name) for name in one_or_many(names)}))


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
    """The paper's 15, then what else any source labels, so that a class has one number under every selection."""
    return list(dict.fromkeys([*CATEGORIES, *sorted(folder.manifest.labelled_categories), *sorted(discovered)]))


def coco_id(name: str) -> int:
    """An image or region id as COCO's tools want it: a number, the same in every export, that a float holds exactly."""
    return xxh3_64_intdigest(name.encode()) >> 12


def unlabelled_warnings(labelled: Iterable[tuple[str, Sequence[str]]], boxed: set[str]) -> list[str]:
    """One line, if any source does not label all of the `boxed` categories. `labelled` gives each source's."""
    if not (lacking := sorted({source for source, own in labelled if boxed.difference(own)})):
        return []
    names = ", ".join(lacking[:3]) + (f" and {len(lacking) - 3:,} more" if len(lacking) > 3 else "")
    return [
        f"Warning: not all {len(boxed):,} categories are labelled in {names}, so a detector takes the others for "
        "background there. See the rows' labelled_categories."
    ]
