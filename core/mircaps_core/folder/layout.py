"""The paper's layout (its section 2.4): YOLO labels and CSVs beside the images, written from our tables."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64, xxh3_64_intdigest

from mircaps_core.boxes import Floats, bbox_of, frames_of, region_ids
from mircaps_core.columns import Indices, joined, lists, numbers, offsets_of, positions, table_of, texts
from mircaps_core.folder.chunks import CHUNKS_AT_ONCE, IMPORTED_TABLES, Chunk
from mircaps_core.folder.files import PARTIAL, drafted, names_in, replace_small, write_small
from mircaps_core.folder.in_use import Layers, content_digest, shown_images
from mircaps_core.folder.manifest import ChunkPlace
from mircaps_core.folder.store import Folder, digest
from mircaps_core.parallel import on_threads
from mircaps_core.schemas import TABLES
from mircaps_core.spreadsheet import csv_bytes

# Fine enough to give back every hundredth of a pixel in the largest image.
_DECIMALS = 8
CLASS_FILE, METADATA_TABLE, UNMATCHED_TABLE = "classes.txt", "metadata.csv", "unmatched_captions.csv"
BOX_GONE = "its box is no longer in the labels"
METADATA_COLUMNS = ["file_name", "license", "attribution", "metadata"]


def write_sidecars(folder: Folder, source: str, *, restore: bool = False) -> list[Path]:
    """Write the files whose content changed, or with `restore` all that differ on disk. The source must be packed.

    A file that someone edited is moved to `edited/` first; returns where such files now are.
    """
    entry, classes = folder.source(source), folder.manifest.class_names
    if sidecars_are_current(folder, source) and not restore:
        return []
    writer, directory = _SidecarWriter(folder, source, restore), folder.layout_dir(source)
    layers = Layers(folder, source)
    writer.put(CLASS_FILE, class_lines(classes))
    makers = {f"{directory.name.lower()}_{ending}": make for ending, make in CAPTION_TABLES.items()}
    makers[UNMATCHED_TABLE] = _set_aside
    # An unchanged chunk's bytes are copied from the former CSV. Making them anew would add seconds to every edit.
    earlier = entry.csv_ranges if all(map(writer.is_as_written, makers)) else {}
    images, ranges = folder.table(source, "images", ["file_name"]), dict[str, list[tuple[int, int]]]()

    def written(chunk_at: tuple[str, ChunkPlace]) -> tuple[str, list[bytes] | None]:
        """Writes the chunk's label files, and gives its part of each CSV unless that is as before."""
        key, place = chunk_at
        if key in earlier and writer.keep(images[slice(*place.rows["images"])]):
            return key, None
        chunk = layers.read(place)
        for name, text in label_files(chunk, classes):
            writer.put(name, text)
        return key, [csv_bytes(make(chunk), header=False) for make in makers.values()]

    with ExitStack() as stack:
        files = [stack.enter_context(writer.csv(name)) for name in makers]
        empty = Chunk(*(TABLES[name].empty_table() for name in IMPORTED_TABLES))
        for file, make in zip(files, makers.values(), strict=True):
            file.write(csv_bytes(make(empty)))
        files[-1].writelines(csv_bytes(rows, header=False) for rows in folder.row_groups(source, "unmatched"))
        for key, pieces in on_threads(written, zip(entry.shards, layers.places, strict=True), 1, CHUNKS_AT_ONCE):
            ranges[key] = []
            for at, (name, file) in enumerate(zip(makers, files, strict=True)):
                start = file.tell()
                file.write(_read_range(directory / name, *earlier[key][at]) if pieces is None else pieces[at])
                ranges[key].append((start, file.tell()))
        if files[-1].tell() == len(csv_bytes(_set_aside(empty))):
            files[-1].truncate(0)
    with writer.csv(f"{directory.name.lower()}_{METADATA_TABLE}") as file:
        file.write(csv_bytes(shown_images(folder, source, METADATA_COLUMNS)))
    folder.set_table(source, "layout", writer.finish())
    entry.laid_out, entry.csv_ranges = digest(content_digest(folder, source), classes), ranges
    return writer.rescued


def sidecars_are_current(folder: Folder, source: str) -> bool:
    return folder.source(source).laid_out == digest(content_digest(folder, source), folder.manifest.class_names)


def class_lines(classes: list[str]) -> bytes:
    return "".join(f"{name}\n" for name in classes).encode()


def label_names(chunk: Chunk) -> dict[str, int]:
    """The path of each labelled image's YOLO file in the source's directory, with the image's row."""
    labelled = np.flatnonzero(numbers(chunk.images["labelled"]) | (np.diff(chunk.box_offsets) > 0))
    names = chunk.images["file_name"].take(labelled).to_pylist()
    return dict(zip(map(_label_name, names), labelled.tolist(), strict=True))


def _label_name(file_name: str) -> str:
    return f"labels/{file_name.rpartition('.')[0]}.txt"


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


def _set_aside(chunk: Chunk) -> pa.Table:
    aside = chunk.aside
    columns = {"origin": aside["origin"], "picture": aside["image_id"], "key": region_ids(aside), "text": aside["text"]}
    return table_of(TABLES["unmatched"], reason=BOX_GONE, **columns)


# By how their names end.
CAPTION_TABLES = {"global_captions.csv": _global_captions, "region_captions.csv": _region_captions}


def _read_range(path: Path, start: int, end: int) -> bytes:
    if start == end:
        return b""
    with path.open("rb") as file:
        file.seek(start)
        return file.read(end - start)


class _SidecarWriter:
    def __init__(self, folder: Folder, source: str, restore: bool) -> None:
        self._directory, self._restore = folder.layout_dir(source), restore
        self._rescue_dir = folder.root / "edited" / self._directory.name
        recorded = folder.table(source, "layout")
        self._recorded = dict(zip(recorded["name"].to_pylist(), recorded["checksum"].to_pylist(), strict=True))
        self._present = names_in(self._directory) | {f"labels/{name}" for name in names_in(self._directory / "labels")}
        self._folder, self._source = folder, source
        self._written: dict[str, int] = {}
        self._kept: list[str] = []
        self.rescued: list[Path] = []

    def put(self, name: str, data: bytes) -> None:
        checksum = self._written[name] = xxh3_64_intdigest(data)
        path = f"{self._directory}/{name}"
        if name not in self._present and name not in self._recorded:
            write_small(path, data)
        elif name not in self._present or self._make_way(name, checksum, data):
            replace_small(path, data)

    def keep(self, images: pa.Table) -> bool:
        """Leave these images' label files as they are, unless one of them is gone."""
        names = [name for name in map(_label_name, images["file_name"].to_pylist()) if name in self._recorded]
        if not self._present.issuperset(names):
            return False
        self._kept += names
        return True

    def is_as_written(self, name: str) -> bool:
        return not self._restore and checksum_of(self._directory / name) == self._recorded.get(name)

    @contextmanager
    def csv(self, name: str) -> Iterator[BinaryIO]:
        """A file that is left empty is not kept."""
        with drafted(self._directory / (name + PARTIAL)) as partial:
            with partial.open("wb") as file:
                yield file
            if partial.stat().st_size:
                checksum = self._written[name] = checksum_of(partial) or 0
                if name not in self._present or self._make_way(name, checksum):
                    partial.replace(self._directory / name)

    def finish(self) -> pa.Table:
        self._written |= {name: self._recorded[name] for name in self._kept}
        for name in (self._recorded.keys() & self._present) - self._written.keys():
            self._make_way(name, None)
            (self._directory / name).unlink(missing_ok=True)
        written = table_of(TABLES["layout"], name=list(self._written), checksum=list(self._written.values()))
        return written.sort_by("name")

    def _make_way(self, name: str, checksum: int | None, data: bytes = b"") -> bool:
        """Whether the file has to change; if so, and it is not as we wrote it, it is moved aside."""
        if checksum == (recorded := self._recorded.get(name)) and not self._restore:
            return False
        found = checksum_of(path := self._directory / name)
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
        start = data[: (self._directory / name).stat().st_size]
        return name not in self._recorded and (found == xxh3_64_intdigest(start) or (name, found) in self._former)

    @cached_property
    def _former(self) -> set[tuple[str, int | None]]:
        tables = self._folder.every_version(self._source, "layout")
        return {(row["name"], row["checksum"]) for table in tables for row in table.to_pylist()}
