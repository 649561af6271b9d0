"""Joining the release's 2.7M captions, against reading the same CSVs with pandas.

python -m benchmarks.join [--key index|crop|corners] [--scale 1]

The files have the row counts of the paper's Table 1, and the images 1.39M boxes. The five restricted sources take
the careful join, with its evidence for upstream order. Labels are read before the clock starts.
"""

import argparse
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mircaps_core.columns import joined, texts
from mircaps_core.images.reading import Header
from mircaps_core.report import Report
from mircaps_fetch.captions.names import ImageNames
from mircaps_fetch.captions.targets import Targets
from mircaps_fetch.fetching.choosing import choose_images
from mircaps_fetch.ingest import SourceSpec
from mircaps_fetch.ingest.boxes import Placement, frames_of, unify_rows
from mircaps_fetch.ingest.captions import merged_captions, resolve, unmatched_table
from mircaps_fetch.ingest.staging import Probe
from mircaps_fetch.labels.model import Box, Labelled, LabelledImage
from mircaps_fetch.release import JoinSettings
from mircaps_fetch.release.finding import ReleaseFiles
from mircaps_fetch.release.paper import ReleasePart
from mircaps_fetch.sources import SOURCES
from mircaps_fetch.tree import Member, file_member

BOXES_PER_IMAGE = {"crowdhuman": 43, "od_virat_tiny": 14.5, "fgvc_aircraft": 1, "cub": 1, "mcships": 1}
VOCABULARY = (
    "large small red white dark parked moving bright vehicle person smoke near beside under road field sky building "
    "with and standing, flying wearing helmet clear cloudy street water trees behind"
)
WORDS = texts(VOCABULARY.split())


def sentences(count, chance):
    """About 13 words each, as in the paper, and nearly all different."""
    words = [WORDS.take(chance.integers(0, len(WORDS), count)) for _ in range(11)]
    return joined("A ", pc.binary_join_element_wise(*words, " "), " scene.")


def make_source(source, directory, key, scale, chance):
    paper = source.facts.paper
    count, captioned = int(paper.images * scale), int(paper.region_captions * scale) // 7
    names = texts([f"{source.name}_{number:012}.jpg" for number in range(count)])
    total = int(max(BOXES_PER_IMAGE.get(source.name, 0) * count, captioned, count))
    owners = np.sort(np.concatenate([np.arange(count), chance.integers(0, count, total - count)]))
    index = np.arange(total) - np.searchsorted(owners, owners)
    categories = texts(source.categories).take(chance.integers(0, len(source.categories), total))
    corners = chance.integers(0, 900, (total, 2))
    corners = np.hstack([corners, corners + chance.integers(10, 100, (total, 2))])
    images = [LabelledImage(Member(name, 0, "", ""), []) for name in names.to_pylist()]
    for owner, category, box in zip(owners.tolist(), categories.to_pylist(), corners.tolist(), strict=True):
        images[owner].boxes.append(Box(category, *box))

    of_caption = np.arange(int(paper.captions * scale)) // 7 % count
    whole = pa.table({"image_name": names.take(of_caption), "caption": sentences(len(of_caption), chance)})
    box = np.repeat(np.sort(chance.choice(total, captioned, replace=False)), 7)
    image, category = names.take(owners[box]), categories.take(box)
    stem = pc.replace_substring(image, ".jpg", "")
    keys = {
        "index": {"image_name": image, "box_index": index[box], "category": category},
        "crop": {"crop_name": joined(stem, "_", category, "_", pa.array(index[box]), ".jpg")},
        "corners": {"image_name": image, **dict(zip(("x1", "y1", "x2", "y2"), corners[box].T, strict=True))},
    }[key]
    paths = [directory / f"{source.facts.folder.lower()}_{level}_captions.csv" for level in ("global", "region")]
    pyarrow.csv.write_csv(whole, paths[0])
    pyarrow.csv.write_csv(pa.table(keys | {"caption": sentences(len(box), chance)}), paths[1])
    return Labelled("generated", images, source.categories), paths


def targets_of(source, labelled):
    count = len(labelled.images)
    probes = [Probe(str(number), Header(1000, 1000, 1, False)) for number in range(count)]
    ids = [f"{source.name}/{image.member.stem}" for image in labelled.images]
    spec = SourceSpec(source.name, "")
    rows = unify_rows(labelled, probes, [Placement()] * count, ids, np.ones(count, bool), spec, Report())
    return rows, frames_of(probes), ids


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--key", choices=["index", "crop", "corners"], default="index")
    parser.add_argument("--scale", type=float, default=1)
    arguments = parser.parse_args()
    seconds, rows, chance = Counter(), Counter(), np.random.default_rng(0)

    @contextmanager
    def timed(step):
        start = time.perf_counter()
        yield
        seconds[step] += time.perf_counter() - start

    for source in SOURCES.values():
        with tempfile.TemporaryDirectory() as directory:
            labelled, paths = make_source(source, Path(directory), arguments.key, arguments.scale, chance)
            with timed("pandas"):
                rows["read"] += sum(len(pd.read_csv(path)) for path in paths)
            report, rebuilt = Report(), source.facts.restricted
            with timed("read"):
                part = ReleasePart(source, ReleaseFiles(*map(file_member, paths)), JoinSettings(), report)
            with timed("join"):
                choose_images(source, labelled.images, part.names, report, rebuilt=False)
                files = part.captions(labelled, rebuilt=rebuilt)
            label_rows, frames, ids = targets_of(source, labelled)
            with timed("join"):
                targets = Targets(ImageNames(labelled.images, ids, ids), label_rows, frames, np.arange(len(ids)))
                resolved = [resolve(file.join(targets, report), targets) for file in files]
                rows["aside"] += sum(len(unmatched_table(each, report)) for each in resolved)
            with timed("cleanse"):
                rows["joined"] += sum(
                    map(len, merged_captions((), 0, resolved, np.arange(len(ids)), texts(ids), report))
                )

    base, ours = seconds["pandas"], seconds["read"] + seconds["join"]
    print(f"{rows['read']:,} captions keyed by {arguments.key}: {rows['joined']:,} joined, {rows['aside']:,} aside")
    print(f"pandas {pd.__version__} read_csv: {base:.2f} s")
    print(f"read ({seconds['read']:.2f} s) and join: {ours:.2f} s, {ours / base:.2f}x; the target is 3x at most")
    everything = ours + seconds["cleanse"]
    print(f"with cleansing and removing repeats: {everything:.2f} s, {everything / base:.2f}x")


if __name__ == "__main__":
    main()
