"""The Parquet shards in `data/` that `load_dataset` reads."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.boxes import bbox_of
from mircaps_core.columns import Column, Mask, is_in, numbers, release_memory, with_column
from mircaps_core.folder.crops import ensure_crops, plan_crops, plan_deep_views
from mircaps_core.folder.grounding import GroundedChunk, Grounding
from mircaps_core.folder.in_use import Stretch, content_digest, stretches_of
from mircaps_core.folder.manifest import Shard, StoredFile
from mircaps_core.folder.rows import RowBuilder
from mircaps_core.folder.store import Folder, digest
from mircaps_core.parallel import ahead
from mircaps_core.progress import progress
from mircaps_core.schemas import CONFIGS, SPLITS

ROWS_PER_GROUP = 1000
# About as many unchanged chunks as can be looked over while one is written.
_SURVEYED_AHEAD = 6


def leaking_images(folder: Folder) -> dict[str, Column]:
    """For each source, the hashes of its held-out images that have a near-duplicate in any source's training split."""
    sources = folder.manifest.sources
    if not sources:
        return {}
    images = {source: folder.table(source, "images", ["sha256", "split"]) for source in sources}
    everything = pa.concat_tables(images.values())
    trained = everything["sha256"].filter(pc.equal(everything["split"], "train"))
    pairs = pa.concat_tables(folder.table(source, "twins") for source in sources)
    seen = [*trained.chunks, *(chunk for source in sources for chunk in folder.table(source, "leaks")[0].chunks)]
    for one, other in (("sha256", "twin"), ("twin", "sha256")):
        seen += pairs[one].filter(is_in(pairs[other], trained)).chunks
    held_out = everything["sha256"].filter(pc.not_equal(everything["split"], "train"))
    leaking = held_out.filter(is_in(held_out, pa.chunked_array(seen, pa.string())))
    return {
        source: own["sha256"].filter(pc.and_(pc.not_equal(own["split"], "train"), is_in(own["sha256"], leaking)))
        for source, own in images.items()
    }


def pack(folder: Folder, source: str, leaking: Column) -> None:
    """Bring the source's crops and shards up to date with its tables, keeping every shard that would not change."""
    entry = folder.source(source)
    wanted = digest(
        str(folder.root), content_digest(folder, source), leaking.to_pylist(), folder.manifest.grounding.files
    )
    if entry.packed == wanted:
        return
    grounding, shards, plans = folder.remembered(_grounding, folder.manifest.grounding.files), {}, []

    def surveyed() -> Iterator[tuple[Stretch, Mask, str]]:
        before = 0
        for stretch in stretches_of(folder, source):
            images = stretch.own.images
            leaks, label_sets = is_in(images["sha256"], leaking), pc.unique(images["input"]).to_pylist()
            place = str(folder.root), entry.domain, [entry.inputs[key] for key in label_sets]
            results = GroundedChunk(grounding, stretch.own).digest()
            plans.append(_crops_of(stretch, before))
            before += len(images)
            yield stretch, leaks, digest(place, stretch.digest(), np.flatnonzero(leaks).tolist(), results)

    with progress(f"{source}: packing", entry.tables["images"].rows) as advance:
        for stretch, leaks, key in ahead(surveyed(), _SURVEYED_AHEAD):
            shards[key] = entry.shards.get(key) or _write_shards(
                folder, source, GroundedChunk(grounding, stretch.chunk), leaks
            )
            advance(len(leaks))
    release_memory()
    ensure_crops(folder, source, folder.table(source, "images", ["file_name"]), pa.concat_tables(plans))
    entry.shards, entry.leaks, entry.packed = shards, len(leaking), wanted


def _grounding(folder: Folder, _files: list[StoredFile]) -> Grounding:
    return Grounding(folder)


def _crops_of(stretch: Stretch, images_before: int) -> pa.Table:
    own = stretch.own
    captioned = np.flatnonzero(stretch.captioned_boxes())
    regions = plan_crops(own.images, own.image_of_box[captioned], bbox_of(own.boxes)[captioned])
    plan = pa.concat_tables([regions, plan_deep_views(own.images)])
    return with_column(plan, "image", pa.array(numbers(plan["image"]) + images_before))


def _write_shards(folder: Folder, source: str, chunk: GroundedChunk, leaks: Mask) -> list[Shard]:
    shards = []
    for config, rows, splits in ahead(RowBuilder(folder, source, chunk).configs(leaks), len(CONFIGS)):
        for split in SPLITS:
            # A shard without rows would break its whole config.
            if len(own := rows.filter(pc.equal(splits, split))):
                file = folder.store(f"data/{config}/{source}-{split}", rows.schema, [own], ROWS_PER_GROUP)
                shards.append(Shard(config, split, file))
    return shards
