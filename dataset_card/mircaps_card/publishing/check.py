"""The last word before an upload: every staged file is read back and held against the folder's own tables.

Nothing here trusts the plan or the writer, and nothing turns it off.
"""

import hashlib
import html
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from xxhash import xxh3_64_intdigest

from mircaps_card.card.facts import Tally
from mircaps_card.publishing.clearance import Clearance, Exposure, lacks_credit, public_text, scrubbed
from mircaps_core.columns import (
    Column,
    Indices,
    Mask,
    is_in,
    numbers,
    owners_of,
    positions,
    sorted_positions,
    texts,
    whole,
)
from mircaps_core.errors import MircapsError
from mircaps_core.folder.crops import owners_of_crops
from mircaps_core.folder.exclusions import is_excluded
from mircaps_core.folder.files import files_under
from mircaps_core.folder.locks import OUTPUT_LOCK
from mircaps_core.folder.restrictions import restricted_by_terms
from mircaps_core.parallel import in_parallel
from mircaps_core.published import EXCLUDED_FILE, PUBLISHED, RELEASE_FILE, PublishedFile, is_composed
from mircaps_core.schemas import SPLITS

CARD_FILE, CHART_FILE, CROISSANT_FILE = "README.md", "categories.svg", "croissant.json"
DOCUMENTS = (RELEASE_FILE, EXCLUDED_FILE, CROISSANT_FILE, CHART_FILE, CARD_FILE)
SHARD_PATH = re.compile(rf"data/({'|'.join(PUBLISHED)})/({'|'.join(SPLITS)})-[0-9a-f]{{6}}-([a-z0-9_-]+)\.parquet")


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
        elif path not in DOCUMENTS:
            raise Unfit(path, "is no shard of a published source")
    files: dict[str, PublishedFile] = {}
    tallies = {}
    for source, paths in by_source.items():
        # Large ones first, so that no core is left alone with one at the end.
        paths.sort(key=lambda path: -(directory / path).stat().st_size)
        check = partial(_SourceCheck(clearance, source).shard, directory)
        results = list(in_parallel(check, paths, f"{source}: checking shards"))
        files |= {path: file for path, (file, _) in zip(paths, results, strict=True)}
        tallies[source] = Tally.of(tally for _, tally in results)
    return CheckedShards(dict(sorted(files.items())), tallies)


def check_documents(directory: Path) -> None:
    for name in DOCUMENTS:
        # As a visitor sees it: an escape could hide a path, or make other text look like one.
        text = html.unescape((directory / name).read_text(encoding="utf-8"))
        if public_text(text, Exposure.NO_PIXELS) != text:
            raise Unfit(name, "holds a local path or an embedded image")


class _SourceCheck:
    def __init__(self, clearance: Clearance, source: str) -> None:
        folder, self._source = clearance.folder, source
        self._images = images = folder.table(source, "images", ["image_id", "sha256", "license", "deep"])
        hashes = images["sha256"]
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
        yield "a row of another source", (at < 0) | _differs(rows["source"], self._source)
        yield "a hash that is not its image's", _differs(rows["sha256"], self._images["sha256"].take(at))
        yield "an image on the takedown list", self._excluded[at]
        if "image" in rows.column_names:
            yield "a restricted image", self._restricted[at] | restricted_by_terms(self._source, rows["license"])
            yield "an image without the attribution that its licence asks for", lacks_credit(rows)
            yield "pixels that are not those of its image", self._foreign_pixels(config, rows, at)
            names = pc.struct_field(rows["image"], "path")
            yield "a local path", numbers(pc.match_substring_regex(names, r"[/\\]").fill_null(False))
            yield "a local path", _unscrubbed(rows.drop_columns("image"), np.ones(len(rows), bool), Exposure.EVERYTHING)
            return
        boxless = self._boxless[at]
        yield "a withheld box", boxless & _has_box(rows)
        if "method" in rows.column_names:
            yield "a caption composed from withheld boxes", boxless & is_composed(rows["method"])
        yield "a local path or an image in its text", _unscrubbed(rows, ~boxless, Exposure.NO_PIXELS)
        yield "a local path, an image or a box in its text", _unscrubbed(rows, boxless, Exposure.NO_BOXES)

    def _foreign_pixels(self, config: str, rows: pa.Table, at: Indices) -> Mask:
        pixels, hashes = whole(pc.struct_field(rows["image"], "bytes")), rows["sha256"]
        deep = numbers(self._images["deep"])[at]
        foreign = np.zeros(len(rows), bool)
        if (cut := deep | (config == "region")).any():
            checksums = np.fromiter(map(xxh3_64_intdigest, _views(pixels, cut)), np.uint64) + at[cut].astype(np.uint64)
            foreign[cut] = sorted_positions(checksums, self._crops) < 0
        foreign[~cut] = _differs(_hashes(pixels, ~cut), hashes.filter(~cut))
        if "original" in rows.column_names:
            whole_files = deep | numbers(rows["original"].is_valid())
            foreign[whole_files] |= _differs(_hashes(whole(rows["original"]), whole_files), hashes.filter(whole_files))
        return foreign


def _views(values: pa.Array, which: Mask) -> Iterator[memoryview]:
    _, offsets, data = values.buffers()
    bounds, view = np.frombuffer(offsets, np.int32, len(values) + 1, values.offset * 4), memoryview(data or b"")
    return (view[start:end] for (start, end), wanted in zip(pairwise(bounds.tolist()), which, strict=True) if wanted)


def _hashes(values: pa.Array, which: Mask) -> pa.Array:
    return texts([hashlib.sha256(view).hexdigest() for view in _views(values, which)])


def _differs(column: Column, expected: Column | str) -> Mask:
    return numbers(pc.not_equal(column, expected).fill_null(True))


def _has_box(rows: pa.Table) -> Mask:
    if "bbox" in rows.column_names:
        return numbers(rows["bbox"].is_valid())
    boxes = whole(pc.struct_field(rows["objects"], "bbox"))
    owners = owners_of(boxes)[numbers(boxes.flatten().is_valid())]
    return np.bincount(owners, minlength=len(rows)) > 0


def _unscrubbed(rows: pa.Table, which: Mask, exposure: Exposure) -> Mask:
    chosen, found = np.flatnonzero(which), np.zeros(len(rows), bool)
    if len(chosen):
        found[chosen[list(scrubbed(rows if which.all() else rows.take(chosen), exposure)[1])]] = True
    return found
