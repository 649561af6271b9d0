"""WebDataset: tar shards in which a sample is a `.jpg`, a `.json` with its row and a `.txt` with its first caption."""

import io
import os
import tarfile
from collections.abc import Iterator
from itertools import chain, count
from typing import Any

import msgspec

from mircaps_card.exports.images import upright_jpeg
from mircaps_card.exports.job import ExportJob
from mircaps_core.progress import Advance, progress
from mircaps_core.schemas import SPLITS
from mircaps_core.stripes import mixed_stripes, read_stripe

Row = dict[str, Any]


def write_webdataset(job: ExportJob) -> None:
    with progress("Exporting", sum(shard.file.rows for _, shard in job.chosen.shards)) as advance:
        for split in SPLITS:
            samples, numbers = enumerate(_rows(job, split, advance)), count()
            for first in samples:
                name = f"{split}/{split}-{next(numbers):06}.tar"
                own = _one_shard(job, split, chain([first], samples))
                if job.out.has(name):
                    for _ in own:
                        pass
                    continue
                with job.out.open(name) as file, tarfile.open(fileobj=file, mode="w") as archive:
                    for number, row in own:
                        _add_sample(job, archive, f"{split}{number:09}", row)


def _rows(job: ExportJob, split: str, advance: Advance) -> Iterator[Row]:
    """With the sources interleaved: a reader's shuffle buffer only mixes nearby samples."""
    files = [(source, shard.file) for source, shard in job.chosen.shards if shard.split == split]
    for stripe in mixed_stripes(files):
        rows = read_stripe(job.chosen.folder.root, stripe)
        for batch in job.chosen.choose(rows).to_batches(1000):
            job.image_ids.append(batch["image_id"])
            yield from batch.to_pylist()
        advance(len(rows))


def _one_shard(job: ExportJob, split: str, samples: Iterator[tuple[int, Row]]) -> Iterator[tuple[int, Row]]:
    """Goes by the originals' sizes, so that a resumed export finds the same cuts without reading them."""
    size = 0
    for number, row in samples:
        path = row["image"]["path"]
        size += os.path.getsize(path) if os.path.exists(path) else 0
        job.tally("samples", split, 1)
        yield number, row
        if size >= job.options.shard_bytes:
            return


def _add_sample(job: ExportJob, archive: tarfile.TarFile, key: str, row: Row) -> None:
    strip = 0 if "region_id" in row else job.strips.get(row["image_id"], 0)  # no crop has it
    image = upright_jpeg(row.pop("image")["path"], job.counts, strip)
    row.pop("context", None)  # a path on this machine
    caption = row["caption"] if "caption" in row else next(iter(row["captions"]), "")
    for suffix, data in (("jpg", image), ("json", msgspec.json.encode(row)), ("txt", caption.encode())):
        member = tarfile.TarInfo(f"{key}.{suffix}")
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))
