"""The CLIPScore of a folder's captions. Pairs wait in a file, so the model and the tables never share memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, tee
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from mircaps_assess.clip import ClipModel, open_scorer
from mircaps_assess.clip.stored import mark_as_latest, pair_keys
from mircaps_assess.pixels.cache import Cache
from mircaps_assess.statistics.figures import PairScores
from mircaps_build.executors import Announce, Executor, Needs
from mircaps_core.assessment import ScoredPair
from mircaps_core.boxes import bbox_of, region_ids
from mircaps_core.columns import Mask, joined, numbers, table_of
from mircaps_core.folder.chunks import Chunk
from mircaps_core.folder.crops import plan_crops
from mircaps_core.folder.store import Folder
from mircaps_core.images.files import FILE_COLUMNS, FILE_TYPE, ImageFile, ImageFiles, visible_content
from mircaps_core.progress import progress
from mircaps_core.schemas import BBOX

SCORES = pa.schema({"image_id": pa.string(), "region_id": pa.string(), "caption": pa.string(), "score": pa.float32()})
WORST_LISTED = 20

# The scorer's step, and the next one that it reads meanwhile.
_BATCH = (128, 512)
_PAIRS = pa.schema(
    {
        **dict.fromkeys(("image_id", "region_id", "caption"), pa.string()),
        **dict.fromkeys(BBOX, pa.float64()),
        "image": pa.int32(),
        "file": FILE_TYPE,
        "key": pa.uint64(),
    }
)


class ImageCaptions(NamedTuple):
    """`keys` are those of the captions' scores in the cache."""

    image: ImageFile
    captions: list[str]
    keys: list[int]


@dataclass
class ClipStep:
    model: ClipModel
    device: str | None

    def open(self, announce: Announce) -> None:
        self._scorer = open_scorer(self.model, self.device)

    def run(
        self,
        items: Iterable[ImageCaptions],
        keep: Callable[[ImageCaptions, NDArray[np.float32]], None],
        finished: Callable[[ImageCaptions], None],
    ) -> None:
        subjects, ahead = tee(items)
        scored = self._scorer.scores((each.image, each.captions) for each in ahead)
        for scores, subject in zip(scored, subjects, strict=True):
            keep(subject, scores)
            finished(subject)


class ClipResult(NamedTuple):
    pairs: PairScores
    worst: dict[str, list[ScoredPair]]
    # Pairs whose image or crop could not be read.
    unscored: int
    # By level, the scored captions that are longer than the model reads.
    cut: dict[str, int]


class PairQueue:
    """Pairs in batches, each of one level, with the captions of an image or crop next to each other."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._writer = pa.ipc.new_stream(file, _PAIRS, options=pa.ipc.IpcWriteOptions(compression="lz4"))
        self._closed = False
        self.count = 0

    def add(self, folder: Folder, source: str, chunk: Chunk, first_row: int, wanted: Mask) -> None:
        """Queue the pairs of the chunk's `wanted` images, the first of which is the folder's `first_row`."""
        images = chunk.images

        def write(captions: pa.Table, owners: NDArray[np.int64], content: pa.Array, **columns: object) -> None:
            keys = pair_keys(content, captions["text"])
            own = {"image_id": captions["image_id"], "caption": captions["text"], "image": first_row + owners}
            self._writer.write_table(table_of(_PAIRS, key=keys, **own, **columns).combine_chunks())
            self.count += len(keys)

        captions, owners = chunk.image_captions
        if (kept := wanted[owners]).any():
            own = images.select(FILE_COLUMNS).take(owners[kept])
            files = ImageFiles.under(folder.images_dir(source), own)
            write(captions.filter(kept), owners[kept], visible_content(own), file=files.column)
        captions, boxes = chunk.box_captions
        if (kept := wanted[chunk.image_of_box[boxes]]).any():
            unique, repeats = np.unique(boxes[kept], return_inverse=True)
            own, owners = chunk.boxes.take(unique), chunk.image_of_box[unique]
            # A crop is named after its image's hash and its window.
            names = plan_crops(images, owners, bbox_of(own))["name"].take(repeats)
            files, ids = ImageFiles.at(joined(f"{folder.crops_dir(source)}/", names)), region_ids(own).take(repeats)
            bbox = {side: own[side].take(repeats) for side in BBOX}
            write(captions.filter(kept), owners[repeats], names, file=files.column, region_id=ids, **bbox)

    def batches(self) -> Iterator[pa.RecordBatch]:
        """May be called again, but nothing can be added afterwards."""
        if not self._closed:
            self._writer.close()
            self._closed = True
        self._file.seek(0)
        yield from pa.ipc.open_stream(self._file)


def score_pairs(
    queue: PairQueue, step: ClipStep, executor: Executor, shared: Sequence[Path], cache_dir: Path, out: Path
) -> ClipResult:
    """Score what the cache lacks, and write every score to the Parquet file `out`."""
    cache_file = cache_dir / f"clip-1-{step.model.identity}.bin"
    with Cache(cache_file, 1, np.float32) as known:
        _score_missing(queue, known, step, executor, shared)
    mark_as_latest(cache_file)
    cut = dict.fromkeys(("image", "region"), 0)
    columns: list[tuple[NDArray[np.float32], NDArray[np.int32], Mask]] = []
    worst: dict[str, list[ScoredPair]] = {}
    with (
        Cache(cache_file, 1, np.float32) as known,
        Cache(cache_dir / f"cut-1-{step.model.identity}.bin", 1, np.uint8) as known_cuts,
        pq.ParquetWriter(out, SCORES, compression="zstd") as writer,
    ):
        for batch in queue.batches():
            values, scored = known.get(numbers(batch["key"]))
            scores = values[:, 0]
            rows = pa.Table.from_batches([batch]).append_column("score", pa.array(scores)).filter(scored)
            writer.write_table(rows.select(SCORES.names))
            cut["region" if batch["region_id"].null_count == 0 else "image"] += _count_cut(rows, known_cuts, step.model)
            columns.append((scores[scored], numbers(rows["image"]), numbers(rows["region_id"].is_valid())))
            lowest = rows.take(np.argsort(scores[scored], kind="stable")[:WORST_LISTED]).to_pylist()
            for row in lowest:
                bbox = [row[side] for side in BBOX] if row["region_id"] else None
                pair = ScoredPair(row["image_id"], row["caption"], row["score"], row["region_id"], bbox)
                worst.setdefault("region" if bbox else "image", []).append(pair)
    pairs = PairScores(*(np.concatenate(parts) for parts in zip(*columns, strict=True)))
    worst = {level: sorted(own, key=lambda pair: pair.score)[:WORST_LISTED] for level, own in sorted(worst.items())}
    return ClipResult(pairs, worst, queue.count - len(pairs.scores), cut)


def _count_cut(rows: pa.Table, known: Cache, model: ClipModel) -> int:
    keys = numbers(rows["key"])
    cut, found = known.get(keys)
    if not found.all():
        from mircaps_assess.clip.scorer import are_cut

        cut[~found, 0] = are_cut(model, rows["caption"].filter(~found).to_pylist())
        known.put(keys[~found], cut[~found])
    return int(cut.sum())


def _score_missing(queue: PairQueue, known: Cache, step: ClipStep, executor: Executor, shared: Sequence[Path]) -> None:
    def missing() -> Iterator[pa.RecordBatch]:
        return (batch.filter(~known.get(numbers(batch["key"]))[1]) for batch in queue.batches())

    def keep(subject: ImageCaptions, scores: NDArray[np.float32]) -> None:
        if np.isfinite(scores).all():
            known.put(np.array(subject.keys, np.uint64), scores[:, None])

    if count := sum(map(len, missing())):
        subjects = (subject for rows in missing() if len(rows) for subject in _by_image(rows))
        needs = Needs(items=count, gpu=True, paths=shared, batch=_BATCH)
        with executor.start(step, needs) as workers, progress("CLIPScore", count) as advance:
            workers.run(subjects, keep, lambda subject: advance(len(subject.keys)))


def _by_image(rows: pa.RecordBatch) -> Iterator[ImageCaptions]:
    files, captions, keys = ImageFiles(rows["file"]), rows["caption"], numbers(rows["key"])
    paths = pc.struct_field(files.column, "path")
    changes = np.flatnonzero(numbers(pc.not_equal(paths[1:], paths[:-1]))) + 1
    for start, end in pairwise([0, *changes.tolist(), len(rows)]):
        yield ImageCaptions(files[start], captions[start:end].to_pylist(), keys[start:end].tolist())
