"""The Parquet shards in `shards/` that `load_dataset` reads, and the same rows made straight from the store."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice, product
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.columns import Column, Mask, conformed, is_in, numbers, release_memory, texts, whole
from mircaps_core.errors import MircapsError
from mircaps_core.folder.changes import RowComparison
from mircaps_core.folder.chunks import (
    CHUNKS_AT_ONCE,
    Chunk,
    by_chunk,
    chunk_places,
    differing_images,
    read_chunk,
    rows_about,
)
from mircaps_core.folder.crops import NO_CROPS, cut_unlisted_crops, ensure_crops
from mircaps_core.folder.grounding import GroundedChunk, Grounding
from mircaps_core.folder.in_use import ROWS_VERSION, Layers, content_digest
from mircaps_core.folder.manifest import ChunkPlace, Shard, StoredFile
from mircaps_core.folder.rows import RowBuilder
from mircaps_core.folder.store import Folder, digest, read_folder
from mircaps_core.parallel import ahead, on_threads
from mircaps_core.progress import progress
from mircaps_core.schemas import CONFIGS, ROWS, SPLITS, TABLES

ROWS_PER_GROUP = 1000
# A shard is patched so many rows at a time. With captions of every box, a whole one takes 250 MB.
_ROWS_AT_ONCE = 4000
# The rows of more images than this are made `in_chunks`.
MOST_IMAGES_AT_ONCE = 200
# Statistics let a reader skip row groups. Those of long texts would cost much and skip none.
_FILTERED_BY = ["image_id", "source", "domain", "license", "leaks", "category", "category_id", "method"]


class _Packed(NamedTuple):
    shards: list[Shard]
    # The images that were packed, their crops, and the classes of their boxes.
    image_ids: Column | None = None
    crops: pa.Table | None = None
    categories: frozenset[str] = frozenset()


class _Survey(NamedTuple):
    imported: Chunk
    # A digest of all that the chunk's rows are made from, edits aside.
    key: str
    # Of that: what holds for every image, the categories that each input labels, and the images that leak.
    shared: object
    label_sets: dict[str, list[str]]
    leaks: set[str]


def pack(folder: Folder, source: str, comparison: RowComparison) -> None:
    """Bring the source's crops and shards up to date, keeping every shard that would not change.

    A chunk in which only edits or a few images differ is patched: their rows are made anew, and the others copied.
    """
    entry, manifest = folder.source(source), folder.manifest
    below_edits = content_digest(folder, source, with_edits=False)
    wanted = digest(str(folder.root), below_edits, entry.tables.get("leaking"), manifest.grounding.files)
    if (entry.packed, entry.packed_edits) == (wanted, manifest.edits(source)):
        return
    packer = _Packer(folder, source, comparison)
    former = {key.partition("-")[0]: (key, shards) for key, shards in entry.shards.items()}
    places, edited = packer.layers.places, by_chunk(packer.layers.places, _edited_since_packing(folder, source))

    def patched(item: tuple[int, tuple[str, _Survey | None]]) -> tuple[str, _Packed | Chunk | None]:
        number, (base, survey) = item
        key, place, own = f"{base}-{packer.edits_digest(number)}", places[number], edited.get(number, [])
        if base in former:
            packed_as, shards = former[base]
            return key, _Packed(shards) if packed_as == key else packer.patch(place, shards, texts(own))
        if survey and former and (near := packer.nearly_as_saved(place, survey)) and near[0] in former:
            return key, packer.patch(place, former[near[0]][1], texts(sorted({*own, *near[1]})), SPLITS)
        return key, survey.imported if survey else None

    if entry.packed == wanted and len(former) == len(places):
        found = on_threads(patched, enumerate((base, None) for base in former), 1, CHUNKS_AT_ONCE)
    else:
        surveys = ahead(map(packer.survey, places), CHUNKS_AT_ONCE)
        found = map(patched, enumerate((survey.key, survey) for survey in surveys))
    done: dict[str, _Packed] = {}
    with progress(f"{source}: packing", len(places)) as advance:
        for place, (key, result) in zip(places, found, strict=True):
            done[key] = result if isinstance(result, _Packed) else packer.write(place, result)
            advance(1)
    release_memory()
    manifest.add_classes({name for each in done.values() for name in each.categories})
    if entry.packed != wanted or any(each.crops is not None for each in done.values()):
        _update_crops(folder, source, [each for each in done.values() if each.crops is not None])
    entry.shards = {key: each.shards for key, each in done.items()}
    entry.packed, entry.packed_edits = wanted, manifest.edits(source)


def pending_images(folder: Folder) -> list[str]:
    """The images with an edit that is stored but not yet in the shards."""
    return [image_id for source in folder.manifest.sources for image_id in _edited_since_packing(folder, source)]


def rows_of_images(
    folder: Folder, image_ids: Iterable[str], caption_set: str | None = None, configs: Collection[str] = CONFIGS
) -> dict[str, pa.Table]:
    """By config: these images' rows with their `split`, made from the store. Their crops may not have been cut."""
    found = {config: [ROWS[config].empty_table().append_column("split", texts([]))] for config in configs}
    for source, own in _by_source(folder, image_ids).items():
        leaking = folder.table(source, "leaking")[0]
        for place, chunk in Layers(folder, source, caption_set).of_images(own):
            for config, rows in _builder(folder, source, place, chunk).configs(leaking, configs):
                found[config].append(rows)
    return {config: pa.concat_tables(tables) for config, tables in found.items()}


def in_chunks(folder: Folder, image_ids: Iterable[str]) -> Iterator[list[str]]:
    """The ids, a chunk's at a time, so that the rows of very many images need not be in memory at once."""
    for source, own in _by_source(folder, image_ids).items():
        yield from by_chunk(chunk_places(folder, source), own).values()


def _by_source(folder: Folder, image_ids: Iterable[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for image_id in image_ids:
        found.setdefault(image_id.partition("/")[0], []).append(image_id)
    return {source: found[source] for source in sorted(found.keys() & folder.manifest.sources.keys())}


def rows_with_set(
    folder: Folder,
    source: str,
    shard: Shard,
    caption_set: str | None,
    config: str,
    passing: Callable[[pa.Table], Mask] | None = None,
) -> pa.Table:
    """The rows of a config about the images of a shard of `image`, with this set's captions or else those in use.

    Only captions that are `passing` count. Cuts the rows' crops.
    """
    image_ids, leaks = folder.read(shard.file, ["image_id", "leaks"]).columns
    found = [ROWS[config].empty_table()]
    for place, chunk in Layers(folder, source, caption_set).of_images(image_ids.to_pylist()):
        if passing:
            chunk = replace(chunk, captions=chunk.captions.filter(passing(chunk.captions)))
        builder = _builder(folder, source, place, chunk)
        leaking = rows_about(chunk.images, image_ids.filter(leaks))["sha256"]
        found.append(next(rows for _, rows in builder.configs(leaking, [config])).drop_columns("split"))
        if config == "region":
            cut_unlisted_crops(folder, source, builder.crops())
    return pa.concat_tables(found)


class _Packer:
    def __init__(self, folder: Folder, source: str, comparison: RowComparison) -> None:
        self._folder, self._source, self._comparison = folder, source, comparison
        self.layers, self._leaking = Layers(folder, source), folder.table(source, "leaking")[0]
        edits = self.layers.edits
        firsts = [place.first_id for place in self.layers.places[1:]]
        starts = [bisect_left(edits["image_id"], first, key=pa.StringScalar.as_py) for first in firsts]
        self._edit_digests = np.split(numbers(edits["digest"]), starts)

    def edits_digest(self, number: int) -> str:
        return f"{self._edit_digests[number].sum():x}"

    def survey(self, place: ChunkPlace) -> _Survey:
        folder, entry = self._folder, self._folder.source(self._source)
        chunk = read_chunk(folder, self._source, place)
        label_sets = {key: entry.inputs[key] for key in pc.unique(chunk.images["input"]).to_pylist()}
        leaks = chunk.images["image_id"].filter(is_in(chunk.images["sha256"], self._leaking)).to_pylist()
        generated = folder.manifest.generated
        grounded = [generated[name][at] for name, own in place.parts.items() if "grounding/" in name for at in own]
        shared = (ROWS_VERSION, str(folder.root), entry.domain, self.layers.parts(place), grounded)
        return _Survey(chunk, digest(shared, label_sets, chunk.digest(), leaks), shared, label_sets, set(leaks))

    def nearly_as_saved(self, place: ChunkPlace, now: _Survey) -> tuple[str, set[str]] | None:
        """The key that the chunk has in the saved manifest, and the images that differ from then, if they are few."""
        # The former tables may be the damaged ones that this commit replaces.
        with suppress(MircapsError, OSError):
            saved = self._saved
            for former in (each for each in saved.layers.places if each.first_id == place.first_id):
                then = saved.survey(former)
                relabelled = any(own != then.label_sets.get(key, own) for key, own in now.label_sets.items())
                if then.shared == now.shared and not relabelled:
                    differing = {*islice(differing_images(then.imported, now.imported), MOST_IMAGES_AT_ONCE + 1)}
                    if len(differing) <= MOST_IMAGES_AT_ONCE:
                        return then.key, differing | (then.leaks ^ now.leaks)
        return None

    @cached_property
    def _saved(self) -> "_Packer":
        return _Packer(read_folder(self._folder.root), self._source, self._comparison)

    def write(self, place: ChunkPlace, imported: Chunk | None) -> _Packed:
        imported = imported or read_chunk(self._folder, self._source, place)
        builder = _builder(self._folder, self._source, place, self.layers.over(imported, place))
        shards = []
        for config, rows in ahead(builder.configs(self._leaking), len(CONFIGS)):
            for split in SPLITS:
                own = _of_split(rows, split)
                shards += self._store(config, split, [own], len(own))
        return _Packed(shards, imported.images["image_id"], builder.crops(), builder.categories())

    def patch(self, place: ChunkPlace, shards: list[Shard], image_ids: Column, were_in: Iterable[str] = ()) -> _Packed:
        """`were_in` are the splits that the images may have left."""
        imported = read_chunk(self._folder, self._source, place, image_ids)
        builder = _builder(self._folder, self._source, place, self.layers.over(imported, place))
        made, splits = dict(builder.configs(self._leaking)), {*were_in, *imported.images["split"].to_pylist()}
        former = {(shard.config, shard.split): [shard] for shard in shards}

        def patched(item: tuple[str, str]) -> tuple[list[Shard], bool]:
            """The shard, if it has a row, and whether it shows other crops now."""
            (config, split), before = item, former.get(item, [])
            if split not in splits:
                return before, False
            count, read = sum(shard.file.rows for shard in before), partial(self._pieces, before)
            # A small shard is read only once.
            pieces = read if count > _ROWS_AT_ONCE else partial(iter, list(read()))
            edited = (rows.filter(is_in(rows["image_id"], image_ids)) for rows in pieces())
            old, new = pa.concat_tables([ROWS[config].empty_table(), *edited]), _of_split(made[config], split)
            if old.equals(new):
                return before, False
            self._comparison.add_both(config, old, new)
            after = self._store(config, split, _spliced(pieces(), image_ids, new), count - len(old) + len(new))
            self._comparison.account_for(*before, *after)
            return after, not old["image"].equals(new["image"])

        results = list(on_threads(patched, product(CONFIGS, SPLITS), 1))
        crops = builder.crops() if any(recropped for _, recropped in results) else None
        return _Packed([shard for own, _ in results for shard in own], image_ids, crops, builder.categories())

    def _pieces(self, shards: list[Shard]) -> Iterator[pa.Table]:
        for shard in shards:
            with self._folder.parquet(shard.file) as file:
                # Shards are patched side by side, and Arrow's threads would only add their own cost.
                for batch in file.iter_batches(_ROWS_AT_ONCE, use_threads=False):
                    self._folder.give_way()
                    yield conformed(pa.Table.from_batches([batch]), ROWS[shard.config])

    def _store(self, config: str, split: str, pieces: Iterable[pa.Table], count: int) -> list[Shard]:
        if not count:  # a shard without rows would break its whole config
            return []
        stem = f"shards/{config}/{self._source}-{split}"
        file = self._folder.store(stem, ROWS[config], pieces, ROWS_PER_GROUP, write_statistics=_FILTERED_BY)
        return [Shard(config, split, file)]


def _builder(folder: Folder, source: str, place: ChunkPlace, chunk: Chunk) -> RowBuilder:
    return RowBuilder(folder, source, GroundedChunk(Grounding(folder, place), chunk))


def _of_split(rows: pa.Table, split: str) -> pa.Table:
    return rows.filter(pc.equal(rows["split"], split)).drop_columns("split")


def _spliced(pieces: Iterable[pa.Table], image_ids: Column, new: pa.Table) -> Iterator[pa.Table]:
    """The pieces with `new` in place of these images' rows. All are sorted by `image_id`."""
    for rows in pieces:
        end = bisect_right(new["image_id"], rows["image_id"][-1].as_py(), key=pa.StringScalar.as_py)
        both, new = pa.concat_tables([rows, new[:end]]), new[end:]
        kept = np.flatnonzero(np.append(~is_in(rows["image_id"], image_ids), np.ones(end, bool)))
        yield both.take(kept[numbers(pc.sort_indices(both["image_id"].take(kept)))])
    yield new


def edited_images(folder: Folder, *files: StoredFile | None) -> list[str]:
    """The images in which two tables of edits differ."""
    if files[0] == files[1]:
        return []
    columns = ["image_id", "digest"]
    old, new = (folder.read(file, columns) if file else TABLES["edits"].empty_table().select(columns) for file in files)
    differing = [one.filter(~is_in(one["digest"], other["digest"])) for one, other in ((old, new), (new, old))]
    return sorted(pc.unique(pa.concat_tables(differing)["image_id"]).to_pylist())


def _edited_since_packing(folder: Folder, source: str) -> list[str]:
    return edited_images(folder, folder.source(source).packed_edits, folder.manifest.edits(source))


def _update_crops(folder: Folder, source: str, packed: list[_Packed]) -> None:
    images = folder.table(source, "images", ["image_id", "sha256"])
    repacked = pa.chunked_array([whole(each.image_ids) for each in packed], pa.string())
    plan = pa.concat_tables([NO_CROPS, *(each.crops for each in packed)])
    ensure_crops(folder, source, plan, images["sha256"].filter(~is_in(images["image_id"], repacked)))
