"""How `chosen.Filters` are matched against a folder: a column at a time, and without touching an image."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.boxes import region_ids
from mircaps_core.columns import (
    Column,
    Indices,
    Mask,
    conformed,
    is_in,
    lists,
    map_distinct,
    numbers,
    offsets_of,
    owners_of,
    texts,
    whole,
    with_column,
)
from mircaps_core.errors import MircapsError
from mircaps_core.folder.chunks import Chunk
from mircaps_core.folder.in_use import IMPORTED, chunks_in_use
from mircaps_core.folder.manifest import Shard
from mircaps_core.folder.restrictions import are_restricted
from mircaps_core.folder.store import Folder
from mircaps_core.schemas import ASPECTS, CONFIGS, ROWS, SPLITS
from mircaps_core.shards import ShardFinder, repointed

if TYPE_CHECKING:
    from mircaps_core.chosen import Filters

COMMERCIAL = "commercial"
ORIGINS = ("source", "model", "human")

# The filters that tell the rows of one shard apart, whatever their captions.
_OF_ROWS = {"categories", "license", "ids", "tags"}
_REGION_PART = re.compile(r"#[0-9a-f]{16}$")


class IdList:
    """Ids of images and of regions. A listed image brings all its regions, and a listed region its image."""

    def __init__(self, ids: Iterable[str]) -> None:
        self.ids = frozenset(ids)
        self._images = frozenset(_REGION_PART.sub("", each) for each in self.ids)

    def images(self, image_ids: Column) -> Mask:
        return listed_in(image_ids, self._images)

    def regions(self, image_ids: Column, region_ids: Column) -> Mask:
        return listed_in(image_ids, self.ids) | listed_in(region_ids, self.ids)


class Matcher:
    """The filters with their names looked up in a folder, for one config. Only `Filters` makes and asks one.

    A misspelt name among right ones would silently narrow the selection, so each is checked.
    """

    def __init__(
        self, filters: "Filters", folder: Folder, config: str, splits: Sequence[str], *, with_regions: bool
    ) -> None:
        self._filters, self._folder, self._config, self._splits = filters, folder, config, splits
        self._by_any_caption = CONFIGS[config].woven or (with_regions and not CONFIGS[config].of_regions)
        for source in filters.sources or ():
            folder.source(source)
        self._sources = [
            name
            for name, entry in folder.manifest.sources.items()
            if name in (filters.sources or [name]) and entry.domain in (filters.domain or [entry.domain])
        ]
        self.caption_set = set_named(folder, filters.caption_set)
        self._rule = (filters.min_score, filters.aspects, filters.origin)
        passing = partial(passing_captions, filters) if self._rule != (None, None, None) else None
        self.finder = ShardFinder(folder, self.caption_set, passing, self._rule)
        self._lists = [_found_ids(folder, filters.ids)] if filters.ids else []
        self._lists += [_tagged(folder, filters.tags)] if filters.tags else []
        self._restricted = _restricted_ids(folder) if COMMERCIAL in (filters.license or ()) else frozenset()
        self._check_categories()
        self._check_aspects()

    def key(self) -> dict[str, Any]:
        # Checkpoints hold a digest of this, so a filter that is not given must not change it.
        own = self._filters
        key = {"sources": own.sources, "categories": own.categories, "domains": own.domain, "licences": own.license}
        others = {
            "lists": [sorted(listed.ids) for listed in self._lists],
            "captions": own.chooses_captions and (own.caption_set, *self._rule),
            "restricted": sorted(self._restricted),
            "described": own.chooses_captions and self._by_any_caption and sorted(self._described),
        }
        return key | {name: value for name, value in others.items() if value}

    @cached_property
    def shards(self) -> list[tuple[str, Shard]]:
        if shards := self._matching(self._splits):
            return shards
        others = [split for split in SPLITS if split not in self._splits and self._matching([split])]
        raise MircapsError(
            f"No chosen {self._config} row is in the {' or '.join(self._splits)} split; they are in "
            f"{' and '.join(others)}. Choose another split, widen the selection, or bring more images with "
            "`mircaps add`."
            if others
            else self.why_none()
        )

    @cached_property
    def source_names(self) -> list[str]:
        if self._filters.chooses_captions and self._by_any_caption:
            return [source for source in self._sources if next(self.chunks(source), None)]
        return list(dict(self.shards))

    def read(self, shard: Shard, columns: Sequence[str] = ()) -> pa.Table:
        """These columns, and those that the filters look at."""
        rows = self._folder.read(shard.file, self._with_needed(shard.config, [*columns, "leaks"]))
        # Shards of format 1 lack some.
        for name in set(columns).difference(rows.column_names):
            rows = rows.append_column(name, conformed(rows, ROWS[shard.config], [name])[0])
        return rows

    def mask(self, rows: pa.Table) -> Mask:
        kept = self._passes_but_for_captions(rows)
        if self._filters.chooses_captions:
            kept &= listed_in(rows["image_id"], self._described) if self._by_any_caption else self.captioned(rows)
        return kept

    def listed(self, rows: pa.Table) -> Mask:
        """Which rows pass `ids` and `tags`."""
        kept, of_regions = np.ones(len(rows), bool), "region_id" in rows.column_names
        for each in self._lists:
            kept &= each.regions(rows["image_id"], rows["region_id"]) if of_regions else each.images(rows["image_id"])
        return kept

    def captioned(self, rows: pa.Table) -> Mask:
        """Which rows have a chosen caption, if captions are chosen."""
        if not self._filters.chooses_captions:
            return np.ones(len(rows), bool)
        captions, owners = caption_info(rows)
        return np.bincount(owners[passing_captions(self._filters, captions)], minlength=len(rows)) > 0

    def narrowed(self, rows: pa.Table, kept: Mask) -> pa.Table:
        """The kept rows, with only their chosen captions."""
        rows = rows if kept.all() else rows.filter(kept)
        if self._filters.chooses_captions and "caption_info" in rows.column_names:
            rows = with_only(rows, passing_captions(self._filters, caption_info(rows)[0]))
        return repointed(rows, self._folder)

    def ids_in(self, source: str) -> tuple[pa.Array, pa.Array]:
        if self._filters.chooses_captions:
            return _joined((chunk.images["image_id"], region_ids(chunk.boxes)) for chunk in self.chunks(source))
        return _joined(self._ids_but_for_captions(source))

    def chunks(self, source: str) -> Iterator[Chunk]:
        if source not in self._sources:
            return
        narrows = len(self._splits) < len(SPLITS) or self._filters.keywords.keys() & _OF_ROWS
        ids = [frozenset(own.to_pylist()) for own in _joined(self._ids_but_for_captions(source))] if narrows else None
        for chunk in chunks_in_use(self._folder, source, self.caption_set) if ids is None or ids[0] else ():
            if ids:
                images, boxes = listed_in(chunk.images["image_id"], ids[0]), listed_in(region_ids(chunk.boxes), ids[1])
                chunk = _within(chunk, images, boxes)
            if self._filters.chooses_captions:
                captions = chunk.captions.filter(passing_captions(self._filters, chunk.captions))
                images = is_in(chunk.images["image_id"], captions["image_id"])
                chunk = _within(replace(chunk, captions=captions), images, is_in(chunk.boxes["box"], captions["box"]))
            if len(chunk.images):
                yield chunk

    def why_none(self) -> str:
        """What the chosen sources do have, for each filter that is given."""
        filters, manifest, config = self._filters, self._folder.manifest, self._config
        shards = [shard for _, shard in self.finder.of(config, self._sources, SPLITS)]
        if not shards and not self.caption_set:
            if not (others := manifest.shards(config)):
                return f"The {config} config of {self._folder.root} is empty: {CONFIGS[config].why_empty}."
            having = ", ".join(dict.fromkeys(f"{name} ({manifest.sources[name].domain})" for name, _ in others))
            return (
                f"No {config} row is of the chosen sources and domains. These have {config} rows: {having}. "
                f"If a source lacks them, {CONFIGS[config].why_empty}."
            )
        found: dict[str, set[str]] = {}
        for rows in map(self.read, shards):
            for name, column in _facts(rows, filters):
                found.setdefault(name, set()).update(pc.unique(column).drop_null().to_pylist())
        if "best score" in found:
            found["best score"] = set(sorted(found["best score"], key=float)[-1:])
        having = ", and ".join(f"the {name} {', '.join(sorted(own)) or '(none)'}" for name, own in found.items())
        advice = ", or state the licence of your own images with `mircaps add --license`" if filters.license else ""
        return (
            f"No {config} row passes {' '.join(filters.options())}. "
            + f"The chosen sources have {having}. " * bool(having)
            + f"Widen the selection{advice}."
        )

    @cached_property
    def _described(self) -> frozenset[str]:
        """The images that have a chosen caption, of their own or of a chosen region."""
        chunks = (chunk for source in self._sources for chunk in self.chunks(source))
        return frozenset().union(*(chunk.images["image_id"].to_pylist() for chunk in chunks))

    def _matching(self, splits: Sequence[str]) -> list[tuple[str, Shard]]:
        shards = self.finder.of(self._config, self._sources, splits)
        if not (self._filters.keywords.keys() & _OF_ROWS or self._filters.chooses_captions):
            return shards
        return [(source, shard) for source, shard in shards if self._any_row(shard)]

    def _any_row(self, shard: Shard) -> bool:
        columns = self._with_needed(shard.config)
        with self._folder.parquet(shard.file) as file:
            return any(self.mask(file.read_row_group(group, columns)).any() for group in range(file.num_row_groups))

    def _with_needed(self, config: str, columns: Sequence[str] = ()) -> list[str]:
        needed = ["image_id", "license"]
        if CONFIGS[config].of_regions:
            needed += ["region_id", "category"]
        elif "objects" not in columns and (self._filters.categories or self._filters.license):
            needed.append("objects.category")
        if self._filters.chooses_captions and not CONFIGS[config].woven:
            needed.append("caption_info")
        return list(dict.fromkeys([*columns, *needed]))

    def _passes_but_for_captions(self, rows: pa.Table) -> Mask:
        """An image passes the categories if any of its objects does."""
        kept = self.listed(rows)
        if licences := self._filters.license:
            allowed = is_in(rows["license"], texts(licences))
            kept &= allowed | ~listed_in(rows["image_id"], self._restricted) if COMMERCIAL in licences else allowed
        if categories := self._filters.categories:
            names, owners = categories_in(rows)
            kept &= np.bincount(owners[is_in(names, texts(categories))], minlength=len(rows)) > 0
        return kept

    def _ids_but_for_captions(self, source: str) -> Iterator[tuple[Column, Column]]:
        """A box without captions has no row of its own, so regions are taken from their images' rows."""
        for name, shard in self._folder.manifest.shards("image") if source in self._sources else ():
            if name == source and shard.split in self._splits:
                rows = self._folder.read(shard.file, ["image_id", "license", "objects.region_id", "objects.category"])
                rows = rows.filter(self._passes_but_for_captions(rows))
                categories, owners = categories_in(rows)
                regions = rows.select(["image_id", "license"]).take(owners).append_column("category", categories)
                regions = regions.append_column("region_id", _of_objects(rows, "region_id"))
                yield rows["image_id"], regions["region_id"].filter(self._passes_but_for_captions(regions))

    def _check_categories(self) -> None:
        labelled = self._folder.manifest.labelled_categories
        if unknown := set(self._filters.categories or ()) - labelled - set(self._folder.manifest.class_names):
            raise MircapsError(
                f"No source labels {', '.join(sorted(unknown))}. Labelled: {', '.join(sorted(labelled)) or 'nothing'}."
            )

    def _check_aspects(self) -> None:
        """A recipe or a caption file may have aspects of its own."""
        wanted, known = set(self._filters.aspects or ()), set(ASPECTS)
        chunks = (chunk for name in self._sources for chunk in chunks_in_use(self._folder, name, self.caption_set))
        while not wanted <= known:
            if not (chunk := next(chunks, None)):
                raise MircapsError(
                    f"There is no aspect {min(wanted - known)!r}. Choose from: {', '.join(sorted(known))}."
                )
            known.update(pc.unique(chunk.captions["aspect"]).drop_null().to_pylist())


def listed_in(column: Column, listed: frozenset[str]) -> Mask:
    """Arrow would hash the whole list anew for each of a thousand small tables."""
    return np.fromiter(map(listed.__contains__, column.to_pylist()), bool, len(column))


def passing_captions(filters: "Filters", captions: pa.Table) -> Mask:
    kept = np.ones(len(captions), bool)
    if filters.min_score is not None:
        # Scores are stored in single precision, where 0.7 is a little less than the 0.7 that was typed.
        kept &= numbers(captions["score"]) >= np.float32(filters.min_score)
    if filters.aspects:
        kept &= is_in(captions["aspect"], texts(filters.aspects))
    if filters.origin:
        kept &= is_in(map_distinct(captions["origin"], origin_kind, pa.string()), texts(filters.origin))
    return kept


def origin_kind(origin: str | None) -> str:
    """Which of `ORIGINS` a caption's stored origin, such as `model:ORG/NAME@rev` or a file's name, belongs to."""
    kind = (origin or "").partition(":")[0]
    return kind if kind in ORIGINS else "source"


def categories_in(rows: pa.Table) -> tuple[pa.Array, Indices]:
    """Every category in the rows, and the row that each stands in."""
    if "category" in rows.column_names:
        return rows["category"], np.arange(len(rows))
    per_row = whole(pc.struct_field(rows["objects"], "category"))
    return per_row.flatten(), owners_of(per_row)


def caption_info(rows: pa.Table) -> tuple[pa.Table, Indices]:
    """The `aspect`, `origin` and `score` of every caption in the rows, and the row that each stands in."""
    per_row = whole(rows["caption_info"])
    return pa.Table.from_struct_array(per_row.flatten()), owners_of(per_row)


def with_only(rows: pa.Table, kept: Mask) -> pa.Table:
    """The rows with only these of all their captions."""
    offsets = offsets_of(owners_of(rows["caption_info"])[kept], len(rows))
    for name in {"captions", "caption_info"}.intersection(rows.column_names):
        rows = with_column(rows, name, lists(offsets, whole(rows[name]).flatten().filter(kept)).cast(rows[name].type))
    return rows


def _of_objects(rows: pa.Table, name: str) -> pa.Array:
    return whole(pc.struct_field(rows["objects"], name)).flatten()


def _joined(pairs: Iterable[tuple[Column, Column]]) -> tuple[pa.Array, pa.Array]:
    images, regions = zip((texts([]), texts([])), *pairs, strict=True)
    return pa.concat_arrays(list(map(whole, images))), pa.concat_arrays(list(map(whole, regions)))


def _within(chunk: Chunk, images: Mask, boxes: Mask) -> Chunk:
    """Only these images and boxes, with their captions."""
    chunk = replace(chunk, boxes=chunk.boxes.filter(boxes)).only(chunk.images["image_id"].filter(images))
    described = chunk.captions["box"]
    return replace(
        chunk, captions=chunk.captions.filter((numbers(described) == 0) | is_in(described, chunk.boxes["box"]))
    )


def _facts(rows: pa.Table, filters: "Filters") -> Iterator[tuple[str, Column]]:
    if filters.categories or filters.license:
        yield from (("categories", categories_in(rows)[0]), ("licences", rows["license"]))
    if "caption_info" not in rows.column_names:
        return
    captions = caption_info(rows)[0]
    if filters.aspects:
        yield "caption aspects", captions["aspect"]
    if filters.origin:
        yield "caption origins", map_distinct(captions["origin"], origin_kind, pa.string())
    if filters.min_score is not None:
        yield "best score", texts([None if (best := pc.max(captions["score"]).as_py()) is None else f"{best:.3g}"])


def set_named(folder: Folder, name: str | None) -> str | None:
    if name is None or name in folder.manifest.caption_sets:
        return name
    if name not in ("imported", IMPORTED):
        sets = ", ".join([*folder.manifest.caption_sets, "imported"])
        raise MircapsError(f"{folder.root} has no caption set named {name!r}. Choose from: {sets}.")
    return IMPORTED


def _found_ids(folder: Folder, ids: Sequence[str]) -> IdList:
    absent = set(ids)
    for _, shard in folder.manifest.shards("image"):
        if absent:
            rows = folder.read(shard.file, ["image_id", "objects.region_id"])
            absent.difference_update(rows["image_id"].to_pylist(), _of_objects(rows, "region_id").to_pylist())
    if len(absent) == len(ids):
        raise MircapsError(
            f"No image or region has any of the ids, such as {min(absent)!r}. "
            "Give a file with one `image_id` or `region_id` on each line, or a list of them."
        )
    if absent:
        # Not an error: a saved list outlives the images that are dropped.
        logging.getLogger("mircaps").warning(f"The dataset lacks {len(absent):,} of the ids, such as {min(absent)!r}.")
    return IdList(ids)


def _tagged(folder: Folder, tags: Sequence[str]) -> IdList:
    ids, known = [], set()
    for _, shard in folder.manifest.shards("image"):
        rows = folder.read(shard.file, ["image_id", "tags", "objects.region_id", "objects.tags"])
        if "tags" in rows.column_names:  # format 1 has none
            of_regions = _of_objects(rows, "region_id"), _of_objects(rows, "tags")
            for owners, own in ((rows["image_id"], whole(rows["tags"])), of_regions):
                known.update(pc.unique(own.flatten()).to_pylist())
                ids += owners.take(owners_of(own)[is_in(own.flatten(), texts(tags))]).to_pylist()
    if unknown := set(tags) - known:
        existing = ", ".join(sorted(known)) or "none; `mircaps view` and `mircaps edit` put them on"
        raise MircapsError(f"Nothing has the tag {min(unknown)!r}. The tags in use: {existing}.")
    return IdList(ids)


def _restricted_ids(folder: Folder) -> frozenset[str]:
    """The images that `publish` would withhold, whatever licence their own row states."""
    ids = folder.of_all_sources("images", ["image_id"])[0]
    return frozenset(ids.filter(are_restricted(folder, ids)).to_pylist())
