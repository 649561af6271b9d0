"""`mircaps export`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Unpack

import pyarrow as pa
import pyarrow.compute as pc

from mircaps_card.exports.coco import write_coco
from mircaps_card.exports.conversations import write_internvl, write_llava, write_qwen
from mircaps_card.exports.destination import destination
from mircaps_card.exports.glamm import write_glamm
from mircaps_card.exports.job import ExportJob, Options
from mircaps_card.exports.paper import write_paper
from mircaps_card.exports.webdataset import write_webdataset
from mircaps_card.exports.yolo import write_yolo
from mircaps_core.arguments import File, FilterKeywords, Names, one_or_many, with_keywords
from mircaps_core.chosen import EVERYTHING, LEAKING, Filters
from mircaps_core.columns import whole
from mircaps_core.errors import MircapsError, check_number
from mircaps_core.folder.restrictions import are_restricted
from mircaps_core.folder.store import Root, digest
from mircaps_core.images.reading import MOST_PIXELS
from mircaps_core.printable import Printable, count_lines, counted, split_lines

# Those of Qwen2.5-VL's published processor.
QWEN_MIN_PIXELS, QWEN_MAX_PIXELS = 4 * 28 * 28, 16_384 * 28 * 28


class _Format(NamedTuple):
    write: Callable[[ExportJob], None]
    tasks: tuple[str, ...] = ()
    usual_tasks: tuple[str, ...] = ()


_CAPTIONS = ("image", "region", "dense")
FORMATS = {
    "yolo": _Format(write_yolo),
    "coco": _Format(write_coco),
    "llava": _Format(write_llava, _CAPTIONS, _CAPTIONS),
    "qwen": _Format(write_qwen, (*_CAPTIONS, "boxes", "referring"), (*_CAPTIONS, "boxes")),
    "internvl": _Format(write_internvl, (*_CAPTIONS, "boxes", "referring", "grounded"), (*_CAPTIONS, "boxes")),
    "glamm": _Format(write_glamm),
    "webdataset": _Format(write_webdataset, ("image", "region", "grounded"), ("image",)),
    "mircaps": _Format(write_paper),
}


@dataclass(frozen=True)
class Export(Printable):
    """`written` counts each kind of thing by split; `counts` is what was left out, copied or converted, by reason."""

    format: str
    directory: Path
    written: dict[str, dict[str, int]]
    counts: dict[str, int]
    notes: list[str]

    def lines(self) -> Iterator[str]:
        yield f"Exported as {self.format} to {self.directory}"
        yield from (*split_lines(self.written), *count_lines(self.counts), *self.notes)


@with_keywords
def export(
    format: str,
    directory: File,
    filters: Filters = EVERYTHING,
    *,
    tasks: Names = None,
    model_boxes: bool = False,
    only_categories: bool = False,
    keep_leaks: bool = False,
    link: bool = False,
    overwrite: bool = False,
    qwen_version: str = "2.5",
    min_pixels: int = QWEN_MIN_PIXELS,
    max_pixels: int = QWEN_MAX_PIXELS,
    shard_megabytes: float = 500,
    root: Root = None,
    **selection: Unpack[FilterKeywords],
) -> Export:
    """Write the chosen rows into `directory`, which is empty or an earlier export. The dataset is only read.

    Args:
        format: `yolo`, `coco`, `llava`, `qwen`, `internvl`, `glamm`, `webdataset` or `mircaps`.
        filters: `root` and the filters below as one value.
        tasks: What the examples teach, or for `webdataset` which config the samples are.
        model_boxes: Also write as labels the boxes that `mircaps ground --discover` found.
        only_categories: Write only the chosen categories' boxes. Otherwise an image keeps all its objects.
        keep_leaks: Keep held-out images that have a near-duplicate in training. The `mircaps` format always does.
        link: Link to the dataset's images in place of copying them. Editing one then changes the dataset.
        overwrite: Replace an export of other rows or with other options, once the new one is complete.
        qwen_version: `2.5` writes boxes in pixels of the image resized to `min_pixels`..`max_pixels`; `3`, in 0-1000.
        shard_megabytes: The size at which `webdataset` begins a new tar.
        root: The dataset folder; by default `MIRCAPS_ROOT`, or `./mircaps`.
    """
    if format not in FORMATS:
        raise MircapsError(f"There is no export format named {format!r}. Choose from: {', '.join(FORMATS)}.")
    if qwen_version not in ("2.5", "3"):
        raise MircapsError(f"There is no Qwen version {qwen_version!r}. Give 2.5, or 3 (which also suits Qwen2-VL).")
    check_number("--min-pixels", min_pixels, least=1, most=MOST_PIXELS)
    check_number("--max-pixels", max_pixels, least=min_pixels)
    check_number("--shard-megabytes", shard_megabytes, above=0, most=10**9)
    filters = filters.but(root, **selection)
    if only_categories and filters.categories is None:
        raise MircapsError("--only-categories keeps the boxes of the chosen categories. Choose some with --category.")
    asked = _tasks(format, tasks)
    config = asked[0] if format == "webdataset" else "image"
    chosen = filters.open(config, keep_leaks=keep_leaks or format == "mircaps", with_regions=format != "webdataset")
    shard_bytes = int(shard_megabytes * 1e6)
    options = Options(asked, link, model_boxes, only_categories, qwen_version, min_pixels, max_pixels, shard_bytes)
    path, folder = Path(directory).expanduser().resolve(), chosen.folder
    # Formats read other configs, and number their classes over all sources.
    state = [entry.packed for entry in folder.manifest.sources.values()]
    request = digest(format, options, chosen.identity, state, str(folder.root))
    with destination(path, folder.root, format, request, overwrite=overwrite) as out:
        job = ExportJob(chosen, out, options, Path(directory).expanduser())
        FORMATS[format].write(job)
        job.counts[f"images {LEAKING} (--keep-leaks keeps them)"] += chosen.leaking
        written = {what: dict(by_split) for what, by_split in job.written.items() if by_split.total()}
        if not written:
            why = (
                "; ".join(f"{count:,} x {reason}" for reason, count in (+job.counts).items()) or "they have no captions"
            )
            raise MircapsError(f"The chosen images have nothing for {format}: {why}. Widen the selection.")
    ids = pc.unique(pa.chunked_array(map(whole, job.image_ids), pa.string()))
    if restricted := int(are_restricted(folder, ids).sum()):
        job.notes.append(
            f"This export has {counted(restricted, 'restricted image')}, so do not pass it on. "
            "--license commercial keeps only open ones."
        )
    return Export(format, path, written, dict(+job.counts), job.notes)


def _tasks(format: str, tasks: Names) -> tuple[str, ...]:
    offered = FORMATS[format].tasks
    asked = tuple(dict.fromkeys(one_or_many(tasks) or FORMATS[format].usual_tasks))
    if unknown := [task for task in asked if task not in offered]:
        advice = f"Choose from: {', '.join(offered)}." if offered else "Leave --task out."
        raise MircapsError(f"The {format} format has no task {unknown[0]!r}. {advice}")
    if format == "webdataset" and len(asked) > 1:
        raise MircapsError("A WebDataset holds samples of one kind. Export each task to a folder of its own.")
    return asked
