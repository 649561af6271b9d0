"""The paper's own layout: a directory for each source, with its images, YOLO labels and CSVs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import groupby

import pyarrow as pa

from mircaps_card.exports.images import Images
from mircaps_card.exports.job import ExportJob
from mircaps_core.chosen import Part
from mircaps_core.columns import Column, is_in, texts
from mircaps_core.folder import layout
from mircaps_core.folder.chunks import Chunk
from mircaps_core.folder.grounding import GroundedChunk, Grounding
from mircaps_core.spreadsheet import csv_bytes


def write_paper(job: ExportJob) -> None:
    for source, parts in groupby(job.parts(), lambda part: part.source):
        _write_source(job, source, pa.chunked_array([ids for part in parts for ids in _tallied(job, part).chunks]))
    job.warn_of_unlabelled()


def _tallied(job: ExportJob, part: Part) -> Column:
    job.tally("images", part.shard.split, len(part.rows))
    job.tally("boxes", part.shard.split, len(job.boxes(part).owner))
    job.image_ids.append(part.rows["image_id"])
    return part.rows["image_id"]


def _write_source(job: ExportJob, source: str, ids: Column) -> None:
    folder, out = job.chosen.folder, job.out
    top, originals = folder.layout_dir(source).name, folder.images_dir(source)
    images, directory = Images(job.counts, job.options.link, verbatim=True), out.directory(f"{top}/images")
    out.directory(f"{top}/labels")
    out.write_label(out.place(f"{top}/{layout.CLASS_FILE}"), layout.class_lines(job.classes))
    tables: dict[str, Callable[[Chunk], pa.Table]] = {
        **{f"{top.lower()}_{ending}": table for ending, table in layout.CAPTION_TABLES.items()},
        f"{top.lower()}_{layout.METADATA_TABLE}": lambda chunk: chunk.images.select(layout.METADATA_COLUMNS),
        "splits.csv": lambda chunk: chunk.images.select(["file_name", "split"]),
    }
    with ExitStack() as stack:
        files = {name: stack.enter_context(out.open(f"{top}/{name}")) for name in tables}
        for number, chunk in enumerate(_chosen_chunks(job, source, ids)):
            names = chunk.images["file_name"].to_pylist()
            images.put(
                [f"{originals}/{name}" for name in names], directory, [name.rpartition(".")[0] for name in names]
            )
            for name, text in layout.label_files(chunk, job.classes):
                out.write_label(out.place(f"{top}/{name}"), text)
            for name, table in tables.items():
                files[name].write(csv_bytes(table(chunk), header=not number))


def _chosen_chunks(job: ExportJob, source: str, ids: Column) -> Iterator[Chunk]:
    grounding = Grounding(job.chosen.folder) if job.options.model_boxes else None
    for chunk in job.chosen.whole_images(source):
        chunk = chunk.only(chunk.images["image_id"].filter(is_in(chunk.images["image_id"], ids)))
        if grounding:
            chunk = GroundedChunk(grounding, chunk).chunk
        if job.options.only_categories:
            kept = is_in(chunk.boxes["category"], texts(job.chosen.categories or ()))
            chunk = Chunk(chunk.images, chunk.boxes.filter(kept), chunk.captions)
        yield chunk
