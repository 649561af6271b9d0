"""The last word before an upload: every staged file is read back and compared with the folder's own tables.

Nothing here trusts the plan or the writer, and nothing turns it off.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from xxhash import xxh3_64_intdigest

from mircaps_card.card.facts import Tally
from mircaps_card.publishing.clearance import Clearance, lacks_credit, quotes_withheld, without_withheld_text
from mircaps_card.stripping import stripped
from mircaps_core.columns import (
    Column,
    Indices,
    Mask,
    is_in,
    map_distinct,
    numbers,
    owners_of,
    positions,
    sorted_positions,
    texts,
    whole,
)
from mircaps_core.errors import MircapsError
from mircaps_core.folder.crops import owners_of_crops, plan_crops
from mircaps_core.folder.exclusions import is_excluded
from mircaps_core.folder.files import PARTIAL, files_under, read_small
from mircaps_core.folder.in_use import shown_tables
from mircaps_core.folder.locks import OUTPUT_LOCK
from mircaps_core.folder.restrictions import restricted_by_terms
from mircaps_core.parallel import in_parallel
from mircaps_core.published import EXCLUDED_FILE, PUBLISHED, RELEASE_FILE, PublishedFile, box_keys_of, is_composed
from mircaps_core.schemas import SPLITS

CARD_FILE, CHART_FILE, CROISSANT_FILE = "README.md", "categories.svg", "croissant.json"
DOCUMENTS = (RELEASE_FILE, EXCLUDED_FILE, CROISSANT_FILE, CHART_FILE, CARD_FILE)
SHARD_PATH = re.compile(rf"data/({'|'.join(PUBLISHED)})/({'|'.join(SPLITS)})-[0-9a-f]{{6}}-([a-z0-9_-]+)\.parquet")

# Models and caption files are named without their directory where their origin is made.
_ORIGIN_WITH_PATH = r"(file|model):(~|\.\.?|[A-Za-z]:)?[/\\]"

T = TypeVar("T")


class Unfit(MircapsError):
    """A staged file holds something that must not be published."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(
            f"The staged {path} {problem}, so nothing was published. Run `mircaps verify` to see whether a file of "
            "the dataset folder was changed; if none was, please report this."
        )


@dataclass(frozen=True)
class CheckedShards:
    files: dict[str, PublishedFile]
    tallies: dict[str, Tally]


def staged_paths(directory: Path) -> list[str]:
    return sorted({Path(path).relative_to(directory).as_posix() for path in files_under(directory)} - {OUTPUT_LOCK})


def check_shards(directory: Path, clearance: Clearance) -> CheckedShards:
    """Raise `Unfit` unless every file but the documents is a shard that holds only what is cleared."""
    by_source: dict[str, list[str]] = {source: [] for source in clearance.sources}
    for path in staged_paths(directory):
        if (named := SHARD_PATH.fullmatch(path)) and named[3] in by_source:
            by_source[named[3]].append(path)
        elif path.removesuffix(PARTIAL) not in DOCUMENTS:
            raise Unfit(path, "is no shard of a published source")
    files: dict[str, PublishedFile] = {}
    tallies = {}
    for source, paths in by_source.items():
        # Large ones first, so that no core is left alone with one at the end.
        paths.sort(key=lambda path: -(directory / path).stat().st_size)
        check = partial(_SourceCheck(clearance, source).shard, directory)
        results: dict[str, tuple[PublishedFile, Tally]] = {}
        for what, own in images_first(paths, lambda path: path.split("/")[1]):
            results |= zip(own, in_parallel(check, own, f"{source}: checking {what}"), strict=True)
        files |= {path: file for path, (file, _) in results.items()}
        tallies[source] = Tally.of(tally for _, tally in results.values())
    return CheckedShards(dict(sorted(files.items())), tallies)


def images_first(shards: list[T], config_of: Callable[[T], str]) -> list[tuple[str, list[T]]]:
    """Two rounds of work, with their names. Other rows state the hash of their image's file in the `image` config."""
    first, rest = ([each for each in shards if (config_of(each) == "image") == wanted] for wanted in (True, False))
    return [("images", first), ("other shards", rest)]


class _SourceCheck:
    def __init__(self, clearance: Clearance, source: str) -> None:
        folder, self._source = clearance.folder, source
        images, boxes = shown_tables(folder, source)
        self._images, self._crops_directory = images, folder.crops_dir(source)
        self._has_unlisted_crops = bool(clearance.chosen and clearance.chosen.caption_set)
        hashes, self._directory = images["sha256"], folder.images_dir(source)
        # Each image's hash as published. The `image` config's shards show where that is not the stored one.
        self._hashes = np.array(hashes.to_pylist(), object)
        self._box_keys = np.sort(numbers(boxes["box"]))
        self._restricted = is_in(hashes, clearance.restricted) | restricted_by_terms(source, images["license"])
        self._boxless = is_in(hashes, clearance.boxless)
        self._excluded = is_excluded(folder, images)
        # Adding the image's row ties each recorded checksum to one image.
        crops = folder.table(source, "crops")
        self._crops = np.sort(numbers(crops["checksum"]) + owners_of_crops(crops["name"], hashes).astype(np.uint64))

    def shard(self, directory: Path, path: str) -> tuple[PublishedFile, Tally]:
        config, split, _ = SHARD_PATH.findall(path)[0]
        tally = Tally()
        with pa.memory_map(str(directory / path)) as mapped:
            content = mapped.read_buffer()
            try:
                file = pq.ParquetFile(content)
                if not file.schema_arrow.equals(PUBLISHED[config]):
                    raise Unfit(path, f"has other columns than the {config} config")
                for group in range(file.num_row_groups):
                    rows = file.read_row_group(group, use_threads=False)
                    for problem, which in self._problems(config, rows):
                        if which.any():
                            raise Unfit(path, f"holds {problem} ({rows['image_id'][int(which.argmax())]})")
                    tally.add_rows(config, rows)
            except (pa.ArrowException, OSError) as error:
                raise Unfit(path, f"cannot be read ({error})") from None
            sha256 = hashlib.sha256(content).hexdigest()
            return PublishedFile(config, split, self._source, file.metadata.num_rows, len(content), sha256), tally

    def _problems(self, config: str, rows: pa.Table) -> Iterator[tuple[str, Mask]]:
        """Each thing that can be wrong, and the rows of which it is true. Each test relies on those before it."""
        at = positions(rows["image_id"], self._images["image_id"])
        yield "a row of another source, or of a dropped image", (at < 0) | _differs(rows["source"], self._source)
        yield "an image on the takedown list", self._excluded[at]
        if "caption_info" in rows.column_names:
            origins = pc.struct_field(pc.list_flatten(rows["caption_info"]), "origin")
            has_path = numbers(map_distinct(origins, _has_path, pa.bool_()))
            yield "a local path", np.bincount(owners_of(rows["caption_info"])[has_path], minlength=len(rows)) > 0
        if "image" in rows.column_names:
            yield "a restricted image", self._restricted[at] | restricted_by_terms(self._source, rows["license"])
            yield "an image without the attribution that its licence asks for", lacks_credit(rows)
            if config == "image":
                yield "pixels that are not those of its image", self._changed_on_disk(rows, at)
        yield "a hash that is not its image's", _differs(rows["sha256"], texts(self._hashes[at].tolist()))
        if "image" in rows.column_names:
            yield "pixels that are not those of its image", self._foreign_pixels(config, rows, at)
            names = pc.struct_field(rows["image"], "path")
            yield "a local path", numbers(pc.match_substring_regex(names, r"[/\\]").fill_null(False))
            return
        boxless = self._boxless[at]
        yield "a withheld box", boxless & self._tells_a_box(rows)
        if "method" in rows.column_names:
            yield "a caption composed from withheld boxes", boxless & is_composed(rows["method"])
            yield "an image or a box in its text", quotes_withheld(rows["caption"], boxless)
        yield "an image or a box in its text", without_withheld_text(rows, boxless)[1]

    def _changed_on_disk(self, rows: pa.Table, at: Indices) -> Mask:
        """A row that states another hash than the stored one must hold the stored file without its metadata.

        `_foreign_pixels` then holds those bytes to the stated hash.
        """
        stored = self._images.select(["sha256", "file_name", "deep"]).take(at)
        for row in np.flatnonzero(_differs(rows["sha256"], stored["sha256"])).tolist():
            original = read_small(f"{self._directory}/{stored['file_name'][row]}")
            is_intact = hashlib.sha256(original).hexdigest() == stored["sha256"][row].as_py()
            embedded = rows["original"][row] if stored["deep"][row].as_py() else rows["image"][row]["bytes"]
            if not is_intact:
                self._hashes[at[row]] = ""
            elif original != stripped(original) == embedded.as_py():
                self._hashes[at[row]] = rows["sha256"][row].as_py()
        changed: Mask = self._hashes[at] == ""
        return changed

    def _foreign_pixels(self, config: str, rows: pa.Table, at: Indices) -> Mask:
        pixels, hashes = whole(pc.struct_field(rows["image"], "bytes")), rows["sha256"]
        deep = numbers(self._images["deep"])[at]
        foreign = np.zeros(len(rows), bool)
        if (cut := deep | (config == "region")).any():
            checksums = np.fromiter(map(xxh3_64_intdigest, _views(pixels, cut)), np.uint64) + at[cut].astype(np.uint64)
            foreign[cut] = sorted_positions(checksums, self._crops) < 0
            if self._has_unlisted_crops and config == "region" and foreign.any():
                foreign[foreign] = self._differ_from_files(rows.filter(foreign), at[foreign])
        foreign[~cut] = _differs(_hashes(pixels, ~cut), hashes.filter(~cut))
        if "original" in rows.column_names:
            files = deep | numbers(rows["original"].is_valid())
            foreign[files] |= _differs(_hashes(whole(rows["original"]), files), hashes.filter(files))
        return foreign

    def _differ_from_files(self, rows: pa.Table, at: Indices) -> list[bool]:
        """For the crops of a caption set that is not in use, which were cut just now and are in no table."""
        names = plan_crops(self._images, at, numbers(pc.list_flatten(rows["bbox"])).reshape(-1, 4))["name"].to_pylist()
        crops = pc.struct_field(rows["image"], "bytes").to_pylist()
        return [read_small(f"{self._crops_directory}/{name}") != crop for name, crop in zip(names, crops, strict=True)]

    def _tells_a_box(self, rows: pa.Table) -> Mask:
        """By its coordinates, or by an id that is their plain hash."""
        if "bbox" in rows.column_names:
            owners, boxes, ids = np.arange(len(rows)), rows["bbox"], rows["region_id"]
        else:
            per_row, id_lists = (whole(pc.struct_field(rows["objects"], name)) for name in ("bbox", "region_id"))
            owners, boxes, ids = owners_of(per_row), per_row.flatten(), id_lists.flatten()
        told = numbers(boxes.is_valid()) | (sorted_positions(box_keys_of(ids), self._box_keys) >= 0)
        return np.bincount(owners[told], minlength=len(rows)) > 0


def _has_path(origin: str | None) -> bool:
    return bool(re.match(_ORIGIN_WITH_PATH, origin or ""))


def _views(values: pa.Array, which: Mask) -> Iterator[memoryview]:
    _, offsets, data = values.buffers()
    bounds, view = np.frombuffer(offsets, np.int32, len(values) + 1, values.offset * 4), memoryview(data or b"")
    return (view[start:end] for (start, end), wanted in zip(pairwise(bounds.tolist()), which, strict=True) if wanted)


def _hashes(values: pa.Array, which: Mask) -> pa.Array:
    return texts([hashlib.sha256(view).hexdigest() for view in _views(values, which)])


def _differs(column: Column, expected: Column | str) -> Mask:
    return numbers(pc.not_equal(column, expected).fill_null(True))
