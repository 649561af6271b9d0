"""The store of what models made: captions, discovered objects, masks, descriptions and grounded captions.

Each kind of result has a name, which is its directory under `generated/`. A result is first appended to a log there,
which needs no lock, and later compacted into Parquet parts that the manifest lists. Every result has the `sha256` of
its image and a `subject`, neither of which depends on a name or a source, so results survive `remove` and a new `add`.
"""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from io import FileIO
from itertools import islice
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

import msgspec
import numpy as np
import pyarrow as pa

from mircaps_core.boxes import Keys, anchors_of, box_keys, hashes_of
from mircaps_core.columns import Column, Indices, concatenated_ranges, is_in, numbers, positions, runs, sorted_positions
from mircaps_core.folder.journal import whole_lines
from mircaps_core.folder.manifest import StoredFile
from mircaps_core.folder.store import Folder
from mircaps_core.schemas import GENERATED_CAPTIONS, GROUNDING

Row = Mapping[str, Any]

_LOG = ".results"
_SECONDS_BETWEEN_SYNCS = 5
_RESULTS_PER_PART = 10_000


class Subjects:
    """What there is to describe: the images, and after them the boxes, in the order of their tables.

    A subject's key depends on the image's bytes, and on the box's category and anchor.
    """

    def __init__(self, images: pa.Table, boxes: pa.Table) -> None:
        hashes, owners = images["sha256"], positions(boxes["image_id"], images["image_id"])
        of_images = box_keys(hashes, pa.repeat("", len(hashes)), np.zeros((len(hashes), 4)))
        self.keys = np.concatenate([of_images, box_keys(hashes.take(owners), boxes["category"], anchors_of(boxes))])
        self.images: Indices = np.concatenate([np.arange(len(images)), owners])
        # As in a `captions` table: 0 for a whole image.
        self.boxes: Keys = np.concatenate([np.zeros(len(images), np.uint64), numbers(boxes["box"])])

    def find(self, keys: Column) -> Indices:
        """Which subject each key is, or -1."""
        ordered, order = self._ordered
        return order[sorted_positions(numbers(keys), ordered)]

    @cached_property
    def _ordered(self) -> tuple[Keys, Indices]:
        order = np.argsort(self.keys)
        return self.keys[order], np.append(order, -1)


class ResultLog:
    """A kill loses no result that was appended; a power cut, a few seconds of them."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / f"{time.time_ns():020}-{uuid4().hex[:8]}{_LOG}"
        self._file: FileIO | None = None
        self._synced_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            with self._file:
                os.fsync(self._file.fileno())

    def append(self, rows: Sequence[Row]) -> None:
        """Log one result. Its rows are read back together or not at all."""
        if self._file is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = FileIO(self._path, "x")
        line = msgspec.json.encode(rows) + b"\n"
        while line:
            line = line[self._file.write(line) :]
        if time.monotonic() - self._synced_at > _SECONDS_BETWEEN_SYNCS:
            os.fsync(self._file.fileno())
            self._synced_at = time.monotonic()


class Generated:
    """One kind of result: `captions/<set>`, for a set that the manifest lists, or `grounding/<kind>`."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self.name, self.directory = folder, name, folder.root / "generated" / name
        self._family, _, self._member = name.partition("/")
        self.schema = GENERATED_CAPTIONS if self._family == "captions" else GROUNDING[self._member]

    @property
    def parts(self) -> list[StoredFile]:
        """Those that the rows draw on, oldest first."""
        return self._folder.manifest.generated.get(self.name, [])

    def log(self) -> ResultLog:
        """A log for one process to append to."""
        return ResultLog(self.directory)

    def pieces(self) -> list[StoredFile | pa.Table]:
        """Every result, oldest first: also those that were undone, and those that a run has only logged."""
        return [*self.parts, *self._folder.manifest.undone.get(self.name, []), *self._logged(self._logs())]

    def read(self, piece: StoredFile | pa.Table, columns: Sequence[str]) -> pa.Table:
        return self._folder.read(piece, columns) if isinstance(piece, StoredFile) else piece.select(columns)

    def rows(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """As `pieces`, read one at a time."""
        for part in (*self.parts, *self._folder.manifest.undone.get(self.name, [])):
            yield self.read(part, columns)
        yield from (rows.select(columns) for rows in self._logged(self._logs()))

    def append(self, rows: pa.Table) -> None:
        """Needs the lock. Rows show them from the next commit."""
        self._add(self._store(rows))

    def compact(self) -> None:
        """Turn the logs into parts, and take back what was undone. Rows show them from the next commit.

        Needs the lock, and no process may still be appending. Parts are named after their content, so a log that a kill
        left behind after its commit adds nothing the second time.
        """
        for part in self._folder.manifest.undone.pop(self.name, []):
            self._add(part)
        for rows in self._logged(logs := self._logs()):
            self.append(rows)
        self._folder.spent_logs += logs

    def purge(self, hashes: Column) -> int:
        """Drop these images' results, also logged and undone ones, and say how many there were."""
        undone = self._folder.manifest.undone
        waiting = undone.pop(self.name, [])
        self.compact()
        purged = self._purge(self.parts, hashes) + self._purge(waiting, hashes)
        undone |= {self.name: waiting} if waiting else {}
        return purged

    def _purge(self, parts: list[StoredFile], hashes: Column) -> int:
        kept, purged = [], 0
        for part in parts:
            if not (doomed := is_in(self.read(part, ["sha256"])["sha256"], hashes)).any():
                kept.append(part)
                continue
            rows = self._folder.read(part)
            purged += len(rows["text"].filter(doomed).drop_null()) if self._family == "captions" else int(doomed.sum())
            kept += [] if doomed.all() else [self._store(rows.filter(~doomed))]
        parts[:] = kept
        return purged

    def parts_about(self, hashes: Column) -> list[int]:
        """The numbers of the parts that hold a result about one of these images."""
        if not self.parts:
            return []
        images, parts = self._folder.remembered(_images_in_parts, self.parts)
        wanted = hashes_of(hashes)
        first, end = (np.searchsorted(images, wanted, side) for side in ("left", "right"))
        return list(np.unique(parts[concatenated_ranges(first, end - first)]).tolist())

    def _store(self, rows: pa.Table) -> StoredFile:
        return self._folder.store(f"generated/{self.name}/part", self.schema, [rows])

    def _add(self, part: StoredFile) -> None:
        if self._family == "grounding":
            self._folder.manifest.grounding.parts.setdefault(self._member, [])
        if part not in (parts := self._folder.manifest.generated[self.name]):
            parts.append(part)

    def _logs(self) -> list[Path]:
        """Oldest first."""
        return sorted(set(self.directory.glob(f"*{_LOG}")).difference(self._folder.spent_logs))

    def _logged(self, logs: Sequence[Path]) -> Iterator[pa.Table]:
        for log in logs:
            # A reader holds no lock, so a writer may have compacted the log since it was listed. It is then empty.
            results = whole_lines(log, list[dict[str, Any]])
            while batch := list(islice(results, _RESULTS_PER_PART)):
                if rows := [row for result in batch for row in result]:
                    yield pa.Table.from_pylist(rows, self.schema)


def caption_results(folder: Folder, name: str) -> Generated:
    return Generated(folder, f"captions/{name}")


def grounding_results(folder: Folder, kind: str) -> Generated:
    return Generated(folder, f"grounding/{kind}")


def all_generated(folder: Folder) -> list[Generated]:
    sets = [caption_results(folder, name) for name in folder.manifest.caption_sets]
    return sets + [grounding_results(folder, kind) for kind in GROUNDING]


def _images_in_parts(folder: Folder, parts: list[StoredFile]) -> tuple[Keys, Indices]:
    """A sorted hash for each image of each part, and that part's number."""
    own = [np.unique(hashes_of(runs(folder.read(part, ["sha256"])[0].fill_null(""))[0])) for part in parts]
    order = np.argsort(images := np.concatenate(own))
    return images[order], np.repeat(np.arange(len(parts)), list(map(len, own)))[order]
