"""The ways in which Hugging Face datasets are stored: Parquet and Arrow files, imagefolder and WebDataset."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import starmap
from typing import Any, NamedTuple

import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from mircaps_core.errors import MircapsError
from mircaps_core.folder.files import put_small, read_small
from mircaps_core.images.reading import IMAGE_SUFFIXES, suffix_of
from mircaps_core.lenient_json import decode_json, json_lines
from mircaps_core.parallel import ahead
from mircaps_core.progress import progress
from mircaps_core.report import Report
from mircaps_core.splits import split_named_in
from mircaps_fetch.labels.dataset_card import class_labels
from mircaps_fetch.labels.dataset_rows import DatasetRows
from mircaps_fetch.labels.model import Labelled, LabelledImage, ReadOptions, note_unread
from mircaps_fetch.labels.pairing import (
    LARGEST_LABEL,
    MISSING_IMAGE,
    UNREADABLE_LABEL,
    Listings,
    class_directories,
    images_in,
)
from mircaps_fetch.space import require_space
from mircaps_fetch.tables.cells import read_cells
from mircaps_fetch.tables.headers import as_option, image_column, squeezed
from mircaps_fetch.tables.records import check_columns
from mircaps_fetch.tree import MOST_EXPANSION, MOST_FILES, VIDEO_SUFFIXES, Member, Unreadable, path_parts

NO_IMAGE = "row skipped: it holds no image, or several"
NO_ROW = "image kept without labels: the metadata file has no row for it"

_ROWS_AT_ONCE = 32
_IMAGE_COLUMNS = ("image", "img", "jpg", "png", "jpeg", "webp", "images")
_NAME_COLUMNS = ("filename", "imagename", "imageid", "key")
_FILE_NAME = re.compile(rb"(?i)file[_ ]name")
_WRITTEN_BY_DATASETS = ("state.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_SAMPLE_FIELDS = (".json", ".txt", ".cls")


class _Table(NamedTuple):
    schema: pa.Schema
    batches: Iterable[pa.RecordBatch | pa.Table]
    rows: int | None = None


def find_parquet(members: Sequence[Member], options: ReadOptions) -> list[Member]:
    """The files that hold images, with any damaged ones. Where nothing else could hold them, all are to be read."""
    files, found, damaged = [each for each in members if each.suffix in (".parquet", ".arrow")], [], []
    for file in files:
        try:
            with _opened(file, options) as table:
                if _image_columns(table.schema, options):
                    found.append(file)
        except MircapsError:
            damaged.append(file)
    if found or not files:
        return damaged + found
    return [] if any(each.suffix in IMAGE_SUFFIXES or each.suffix in VIDEO_SUFFIXES for each in members) else files


def read_parquet(members: Sequence[Member], report: Report, options: ReadOptions) -> Labelled:
    """Images are written out as the bytes that the rows hold, without being decoded."""
    if not (files := find_parquet(members, options)):
        raise MircapsError("There is no Parquet file with a column of images. Leave --format out.")
    rows, unpacker, count = DatasetRows(options, report), _Unpacker(members, options), 0
    require_space(options.workspace.images, 2 * sum(file.size for file in files), "unpacking the images")
    for file in files:
        with (
            _opened(file, options) as table,
            progress(f"Reading {file.path}", table.rows) as advance,
            ExitStack() as threads,
        ):
            writer = threads.enter_context(ThreadPoolExecutor(1))
            if not (columns := _image_columns(table.schema, options)):
                raise MircapsError(
                    f"The dataset has no column of images, only {table.schema.names[:20]}. If one holds "
                    "paths or URLs, add `dataset.cast_column(NAME, datasets.Image())` in Python."
                )
            column, *others = columns
            for other in others:
                note_unread(report, "the dataset", [other], f"--columns image={as_option(other, column=True)}")
            labels = class_labels(options.features) | class_labels(_features_in(table.schema))
            split, first, size = split_named_in(file.path) or "", count, 0
            for batch in threads.enter_context(closing(ahead(table.batches, 2))):
                _check_size(file, count + len(batch), size := size + batch.nbytes)
                for row in batch.drop_columns(others).to_pylist():
                    if member := unpacker.member(row.pop(column), row, file, split):
                        rows.add(member, row, labels, split)
                    else:
                        report.add(NO_IMAGE, f"row {count - first}", file.path)
                    count += 1
                unpacker.write(writer)
                advance(len(batch))
            unpacker.write(writer).result()
    if not count:
        raise MircapsError("The dataset has no rows. Check the filter or the export that made it.")
    if loose := [each for each in images_in(members) if each.path not in rows.images]:
        note_unread(report, "", [each.path for each in loose], "--format images")
    beside = [each for each in members if each.name in _WRITTEN_BY_DATASETS]
    return rows.labelled("dataset" if options.datasets else "parquet", "the dataset", [*files, *loose, *beside])


def _features_in(schema: pa.Schema) -> Any:
    with suppress(ValueError, LookupError, TypeError):
        return decode_json(schema.metadata[b"huggingface"])["info"]["features"]


class _Unpacker:
    """Gives each row's image a file, and a path that no other image has."""

    def __init__(self, members: Sequence[Member], options: ReadOptions) -> None:
        self._listings, self._options = Listings(members, Report()), options
        self._by_content: dict[str, Member] = {}
        self._paths: set[str] = set()
        self._unwritten: dict[str, bytes] = {}
        self._writing: Future[Any] | None = None

    def write(self, writer: ThreadPoolExecutor) -> Future[Any]:
        """Start writing the new images, once the last ones are written."""
        if self._writing:
            self._writing.result()
        files, self._unwritten = self._unwritten, {}
        self._writing = writer.submit(lambda: list(starmap(put_small, files.items())))
        return self._writing

    def member(self, cell: Any, row: Mapping[str, Any], file: Member, split: str) -> Member | None:
        cell = cell[0] if isinstance(cell, list) and len(cell) == 1 else cell
        data, path = (cell["bytes"], str(cell["path"] or "")) if isinstance(cell, dict) else (cell, "")
        if not data and path:
            if file.path not in self._options.datasets:
                # A path in a downloaded file must not reach whatever else is on this machine.
                return self._listings.locate(path, file)
            data = read_small(path) if os.path.isfile(path) else _downloaded(path)
        if not isinstance(data, bytes) or not data:
            return None
        if (stamp := xxh3_64_hexdigest(data)) not in self._by_content:
            # A row's number is no name: another image has it once the dataset is shuffled or filtered.
            named = {squeezed(name): str(value) for name, value in row.items() if isinstance(value, str | int)}
            given = next(filter(None, (path.partition("::")[0], *map(named.get, _NAME_COLUMNS))), stamp)
            # The last directories may name a clip. Those above them are only somebody's machine.
            *directories, name = [part for part in path_parts(given) if part != ".."][-3:] or [stamp]
            if posixpath.splitext(name)[1].lower() not in IMAGE_SUFFIXES:
                name += suffix_of(data)
            if (path := posixpath.join(split, *directories, name)) in self._paths:
                path = posixpath.join(split, stamp, name)
            self._paths.add(path)
            self._unwritten[place := f"{self._options.workspace.images}/{stamp}"] = data
            self._by_content[stamp] = Member(path, len(data), stamp, place)
        return self._by_content[stamp]


def _downloaded(path: str) -> bytes | None:
    """A streamed dataset's rows name their images by address."""
    import datasets

    with suppress(OSError):
        (cell,) = datasets.Image().embed_storage(pa.array([{"bytes": None, "path": path}], datasets.Image.pa_type))
        return bytes(cell["bytes"].as_py() or b"")
    return None


@contextmanager
def _opened(file: Member, options: ReadOptions) -> Iterator[_Table]:
    if (dataset := options.datasets.get(file.path)) is not None:
        tables = dataset.with_format("arrow")
        # A streamed dataset may not know its features.
        schema = dataset.features.arrow_schema if dataset.features else next(iter(tables.iter(1)), pa.table({})).schema
        yield _Table(schema, tables.iter(_ROWS_AT_ONCE), getattr(dataset, "num_rows", None))
        return
    import pyarrow.parquet as pq

    try:
        with pa.OSFile(file.place) if isinstance(file.place, str) else pa.BufferReader(file.read()) as source:
            if file.suffix == ".arrow":
                stream = pa.ipc.open_stream(source)
                table = _Table(stream.schema, (part for batch in stream for part in _sliced(batch)))
            else:
                parquet = pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
                groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
                _check_size(file, parquet.metadata.num_rows, sum(group.total_byte_size for group in groups))
                batches = parquet.iter_batches(_ROWS_AT_ONCE, use_threads=False)
                table = _Table(parquet.schema_arrow, batches, parquet.metadata.num_rows)
            check_columns(file, len(table.schema))
            yield table
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise MircapsError(f"{file.path} is damaged or incomplete ({error}). Download or write it again.") from None


def _sliced(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    return (batch.slice(start, _ROWS_AT_ONCE) for start in range(0, len(batch), _ROWS_AT_ONCE))


def _check_size(file: Member, rows: int, size: int) -> None:
    if rows > MOST_FILES:
        raise MircapsError(f"With {file.path}, the dataset has over {MOST_FILES:,} rows, the limit. Add it in parts.")
    if file.size and size > max(10**9, file.size * MOST_EXPANSION):
        raise MircapsError(f"{file.path} unpacks to over 1 GB and {MOST_EXPANSION} times its size, the limit.")


def _image_columns(schema: pa.Schema, options: ReadOptions) -> list[str]:
    """The one to read comes first."""
    wanted = (squeezed(options.columns.get("image", "")), *_IMAGE_COLUMNS)

    def holds_images(name: str, kind: pa.DataType) -> bool:
        kind = kind.value_type if pa.types.is_list(kind) or pa.types.is_large_list(kind) else kind
        if pa.types.is_struct(kind):
            return {field.name for field in kind} == {"bytes", "path"} and name not in ("audio", "video", "pdf")
        return "binary" in str(kind) and squeezed(name).removesuffix("bytes").removesuffix("data") in ("", *wanted)

    names = [field.name for field in schema if holds_images(field.name, field.type)]
    return sorted(names, key=lambda name: wanted.index(squeezed(name)) if squeezed(name) in wanted else len(wanted))


def find_imagefolder(members: Sequence[Member], options: ReadOptions) -> list[Member]:
    """Other tools write a `metadata.csv` too, but seldom with a `file_name` in it."""
    files = [each for each in members if each.name.lower() in ("metadata.jsonl", "metadata.csv", "metadata.parquet")]
    if options.named and not files:
        files = [each for each in members if each.suffix in (".jsonl", ".parquet") and each.holds(b"bbox")]
    files = [each for each in files if not any(map(each.is_same, options.given))]
    if options.named or "image" in options.columns:
        return files
    if not (files and images_in(members)):
        return []
    return [each for each in files if _FILE_NAME.search(each.read().replace(b"\0", b""))]


def read_imagefolder(members: Sequence[Member], report: Report, options: ReadOptions) -> Labelled:
    rows, listings, files = DatasetRows(options, report), Listings(members, report), find_imagefolder(members, options)
    by_path, labels = {image.path: image for image in listings.images}, class_labels(options.features)
    if not files and class_directories(listings.images):
        images = [
            LabelledImage(each, metadata={"label": posixpath.basename(each.directory)}) for each in listings.images
        ]
        return Labelled("imagefolder", images)
    for file in files:
        for row in _metadata_rows(file, options):
            if not (key := _name_column(tuple(row), options)) or not isinstance(name := row.pop(key), str) or not name:
                report.add("row skipped: it names no image", str(row)[:200], file.path)
            elif member := by_path.get(posixpath.join(file.directory, name)) or listings.locate(name, file):
                rows.add(member, row, labels)
    if not rows.images:
        raise MircapsError(
            f"{files[0].path if files else 'No metadata.jsonl or metadata.csv'} lists none of the images. Name their "
            "column with --columns image=NAME, or give --format images to add them without it."
        )
    for image in listings.images:
        if image.path not in rows.images:
            rows.images[image.path] = LabelledImage(image)
            report.add(NO_ROW, image.path)
    return rows.labelled("imagefolder", files[0].path, files)


def _name_column(names: tuple[str, ...], options: ReadOptions) -> str | None:
    if "file_name" in names and "image" not in options.columns:
        return "file_name"
    at = image_column(names, options.columns)
    return None if at is None else names[at]


def _metadata_rows(file: Member, options: ReadOptions) -> Iterator[dict[str, Any]]:
    if file.suffix == ".parquet":
        with _opened(file, options) as table:
            yield from (row for batch in table.batches for row in batch.to_pylist())
    elif file.suffix == ".csv":
        cells = read_cells(file, lambda row: image_column(row, options.columns) is not None)
        rows = zip(*(column.to_pylist() for column in cells.columns), strict=True) if cells.header else ()
        yield from (dict(zip(cells.header or (), row, strict=True)) for row in rows if any(row))
    else:
        try:
            yield from json_lines(file.utf8(), dict[str, Any])
        except (ValueError, RecursionError) as error:
            raise MircapsError(f"{file.path} is not JSON Lines: {error}. Correct it.") from None


def find_webdataset(members: Sequence[Member], options: ReadOptions) -> list[Member]:
    """A sample's files share their path up to the name's first dot. Text alone is a plain folder's caption."""
    in_tars = (each for each in members if options.named or not (isinstance(each.place, str) or each.zipped))
    fields = [each for each in in_tars if each.suffix in _SAMPLE_FIELDS]
    if all(each.suffix == ".txt" for each in fields):
        return []
    keys = set(map(_sample_key, images_in(members)))
    fields = [each for each in fields if _sample_key(each) in keys]
    return fields if any(each.suffix != ".txt" for each in fields) else []


def read_webdataset(members: Sequence[Member], report: Report, options: ReadOptions) -> Labelled:
    rows, files = DatasetRows(options, report), find_webdataset(members, options)
    labels = class_labels(options.features)
    labels = {key[key[0] == "json" :]: names for key, names in labels.items() if key}
    images, fields = defaultdict(list), defaultdict(list)
    for image in images_in(members):
        images[_sample_key(image)].append(image)
    for file in files:
        fields[_sample_key(file)].append(file)
    for key, own in images.items():
        # Beside `a.jpg`, `a.mask.png` is no sample of its own. Roboflow's `a.rf.1.jpg` and `a.rf.2.jpg` are.
        stems = {file.stem for file in fields[key]}
        samples = [image for image in own if image.stem in stems] or ([] if len(own) > 1 and not stems else own[:1])
        for image in own:
            if samples and image not in samples:
                note_unread(report, "the samples", [image.name.partition(".")[2]], "--format images")
                continue
            try:
                mine = [file for file in fields[key] if len(samples) == 1 or file.stem == image.stem]
                rows.add(image, dict(each for at, file in enumerate(mine) for each in _fields_of(file, at)), labels)
            except Unreadable as error:
                report.add("label skipped: unreadable", key, str(error))
                rows.images[image.path] = LabelledImage(image, dropped=UNREADABLE_LABEL)
    for file in members:
        if file.suffix in _SAMPLE_FIELDS and _sample_key(file) not in images and file.stem.isdecimal():
            report.add(MISSING_IMAGE, file.path)
    return rows.labelled("webdataset", "the samples", [*files, *images_in(members)])


def _sample_key(file: Member) -> str:
    return f"{file.directory}/{file.name.partition('.')[0]}"


def _fields_of(file: Member, number: int) -> Iterable[tuple[str, Any]]:
    if file.size > LARGEST_LABEL:
        raise Unreadable(f"{file.path} is over {LARGEST_LABEL:,} bytes, the limit for one image's labels")
    try:
        if file.suffix == ".json":
            return list(decode_json(file.utf8(), dict[str, Any]).items())
        if file.suffix == ".cls":
            return [("cls", int(text) if (text := file.text().strip()).isdecimal() else text)]
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"{file.path} is not a JSON object: {error}") from None
    # The number makes it a caption beside those of the sample's other files.
    return [(f"caption_0{number}", file.text())]
