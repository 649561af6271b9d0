"""The paper's layout (its section 2.4): YOLO labels and CSVs beside the images, written from our tables."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64, xxh3_64_intdigest

from mircaps_core.boxes import Floats, bbox_of, frames_of
from mircaps_core.categories import CATEGORIES
from mircaps_core.columns import Indices, joined, lists, numbers, offsets_of, positions, table_of, texts
from mircaps_core.folder.chunks import Chunk
from mircaps_core.folder.files import PARTIAL, names_in, replace_small, write_small
from mircaps_core.folder.in_use import content_digest, stretches_of
from mircaps_core.folder.store import Folder, digest
from mircaps_core.parallel import ahead
from mircaps_core.schemas import TABLES
from mircaps_core.spreadsheet import csv_bytes, csv_parts

# Fine enough to give back every hundredth of a pixel in the largest image.
_DECIMALS = 8
CLASS_FILE, METADATA_TABLE = "classes.txt", "metadata.csv"
METADATA_COLUMNS = ["file_name", "license", "attribution", "metadata"]


def lay_out(folder: Folder, source: str, *, restore: bool = False) -> list[Path]:
    """Write the files whose content changed, or with `restore` all that differ on disk.

    A file that someone edited is moved to `edited/` first; returns where such files now are.
    """
    entry = folder.source(source)
    wanted = content_digest(folder, source)
    if entry.laid_out == wanted and not restore:
        return []
    writer, directory = _Writer(folder, source, restore), folder.layout_dir(source)
    classes = class_list(folder.table(source, "boxes", ["category"]))
    writer.put(CLASS_FILE, class_lines(classes))
    names = [f"{directory.name.lower()}_{ending}" for ending in CAPTION_TABLES]
    earlier = entry.csv_ranges if all(map(writer.is_as_written, names)) else {}
    ranges: dict[str, list[tuple[int, int]]] = {}
    with ExitStack() as stack:
        files = [stack.enter_context(writer.csv(name)) for name in names]
        for stretch, key in ahead((each, digest(each.digest(), classes)) for each in stretches_of(folder, source)):
            labels = label_names(stretch.own)
            if key not in earlier or not writer.keep(labels):
                for name, text in label_files(stretch.own, classes):
                    writer.put(name, text)
            # The first chunk has the header, so it is not the same as that chunk in a later place.
            header, ranges_now = not ranges, []
            for at, (name, file, table_of_chunk) in enumerate(zip(names, files, CAPTION_TABLES.values(), strict=True)):
                start = file.tell()
                if key in earlier and header == (earlier[key][at][0] == 0):
                    file.write(_read_range(directory / name, *earlier[key][at]))
                else:
                    file.write(csv_bytes(table_of_chunk(stretch.chunk), header=header))
                ranges_now.append((start, file.tell()))
            ranges[key] = ranges_now
    with writer.csv(f"{directory.name.lower()}_{METADATA_TABLE}") as file:
        file.write(csv_bytes(folder.table(source, "images", METADATA_COLUMNS)))
    if (unmatched := entry.tables.get("unmatched")) and unmatched.rows:
        with writer.csv("unmatched_captions.csv") as file:
            file.writelines(csv_parts(folder.row_groups(source, "unmatched")))
    folder.set_table(source, "layout", writer.finish())
    entry.laid_out, entry.csv_ranges = wanted, ranges
    return writer.rescued


def class_list(boxes: pa.Table) -> list[str]:
    """The 15 under the paper's ids, then any other classes."""
    return [*CATEGORIES, *sorted(set(pc.unique(boxes["category"]).to_pylist()) - set(CATEGORIES))]


def class_lines(classes: list[str]) -> bytes:
    return "".join(f"{name}\n" for name in classes).encode()


def label_names(chunk: Chunk) -> dict[str, int]:
    """The path of each labelled image's YOLO file in the source's directory, with the image's row."""
    labelled = np.flatnonzero(numbers(chunk.images["labelled"]) | (np.diff(chunk.box_offsets) > 0))
    names = chunk.images["file_name"].take(labelled).to_pylist()
    return {f"labels/{name.rpartition('.')[0]}.txt": at for name, at in zip(names, labelled.tolist(), strict=True)}


def label_files(chunk: Chunk, classes: list[str]) -> Iterator[tuple[str, bytes]]:
    class_ids = positions(chunk.boxes["category"], texts(classes))
    contents = yolo_texts(class_ids, bbox_of(chunk.boxes), frames_of(chunk.images), chunk.image_of_box)
    return ((name, contents[at]) for name, at in label_names(chunk).items())


def yolo_texts(class_ids: Indices, bbox: Floats, frames: Floats, owners: Indices) -> list[bytes]:
    """A label file for each frame (a row of width and height). `owners` gives each box its frame, in order."""
    relative = np.hstack([bbox[:, :2] + bbox[:, 2:] / 2, bbox[:, 2:]]) / np.tile(frames[owners], 2)
    fields = [part for values in relative.round(_DECIMALS).T for part in (" ", pa.array(values))]
    rows = lists(offsets_of(owners, len(frames)), joined(pa.array(class_ids), *fields, "\n"))
    contents: list[bytes] = pc.binary_join(rows, "").cast(pa.binary()).to_pylist()
    return contents


def checksum_of(path: Path | str) -> int | None:
    """As the `layout` and `crops` tables hold it; None for a missing file."""
    hasher = xxh3_64()
    try:
        with open(path, "rb", buffering=0) as file:
            while block := file.read(1 << 18):
                hasher.update(block)
    except FileNotFoundError:
        return None
    return hasher.intdigest()


def _global_captions(chunk: Chunk) -> pa.Table:
    captions, images = chunk.image_captions
    names = chunk.images["file_name"].take(images)
    return pa.table({"file_name": names, "aspect": captions["aspect"], "caption": captions["text"]})


def _region_captions(chunk: Chunk) -> pa.Table:
    captions, boxes = chunk.box_captions
    images = chunk.image_of_box[boxes]
    return pa.table(
        {
            "file_name": chunk.images["file_name"].take(images),
            "box_index": boxes - chunk.box_offsets[images],
            "category": chunk.boxes["category"].take(boxes),
            "aspect": captions["aspect"],
            "caption": captions["text"],
        }
    )


# By how their names end.
CAPTION_TABLES = {"global_captions.csv": _global_captions, "region_captions.csv": _region_captions}


def _read_range(path: Path, start: int, end: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(end - start)


class _Writer:
    def __init__(self, folder: Folder, source: str, restore: bool) -> None:
        self._directory, self._restore = folder.layout_dir(source), restore
        self._rescue_dir = folder.root / "edited" / self._directory.name
        recorded = folder.table(source, "layout")
        self._recorded = dict(zip(recorded["name"].to_pylist(), recorded["checksum"].to_pylist(), strict=True))
        self._present = names_in(self._directory) | {f"labels/{name}" for name in names_in(self._directory / "labels")}
        self._folder, self._source = folder, source
        self._written: dict[str, int] = {}
        self.rescued: list[Path] = []

    def put(self, name: str, data: bytes) -> None:
        checksum = self._written[name] = xxh3_64_intdigest(data)
        path = f"{self._directory}/{name}"
        if name not in self._present and name not in self._recorded:
            write_small(path, data)
        elif name not in self._present or self._make_way(name, checksum, data):
            replace_small(path, data)

    def keep(self, names: Collection[str]) -> bool:
        """Leave these files as they are, unless one of them is gone."""
        if not (self._present.issuperset(names) and all(name in self._recorded for name in names)):
            return False
        self._written |= {name: self._recorded[name] for name in names}
        return True

    def is_as_written(self, name: str) -> bool:
        return not self._restore and checksum_of(self._directory / name) == self._recorded.get(name, -1)

    @contextmanager
    def csv(self, name: str) -> Iterator[BinaryIO]:
        partial = self._directory / (name + PARTIAL)
        with partial.open("wb") as file:
            yield file
        checksum = self._written[name] = checksum_of(partial) or 0
        if name not in self._present or self._make_way(name, checksum):
            partial.replace(self._directory / name)
        else:
            partial.unlink()

    def finish(self) -> pa.Table:
        for name in (self._recorded.keys() & self._present) - self._written.keys():
            self._make_way(name, None)
            (self._directory / name).unlink(missing_ok=True)
        return table_of(TABLES["layout"], name=list(self._written), checksum=list(self._written.values()))

    def _make_way(self, name: str, checksum: int | None, data: bytes = b"") -> bool:
        """Whether the file has to change; if so, and it is not as we wrote it, it is moved aside."""
        recorded, path = self._recorded.get(name), self._directory / name
        if checksum == recorded and not self._restore:
            return False
        found = checksum_of(path)
        if found == checksum:
            return False
        if found != recorded and not self._left_by_us(name, found, data):
            kept = self._rescue_dir / name
            kept = kept.with_stem(f"{kept.stem}-{found:016x}")
            kept.parent.mkdir(parents=True, exist_ok=True)
            self.rescued.append(path.replace(kept))
        return True

    def _left_by_us(self, name: str, found: int | None, data: bytes) -> bool:
        """A kill or a full disk can cut a new file short, and a removed source leaves its files until `clean`."""
        if name in self._recorded:
            return False
        start = data[: (self._directory / name).stat().st_size]
        return found == xxh3_64_intdigest(start) or (name, found) in self._former

    @cached_property
    def _former(self) -> set[tuple[str, int | None]]:
        tables = self._folder.every_version(self._source, "layout")
        return {(row["name"], row["checksum"]) for table in tables for row in table.to_pylist()}
