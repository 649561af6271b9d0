"""`mircaps caption` with SmolVLM-256M: on a local Ray cluster, against a single process on the same cores.

    python -m benchmarks.ray_overhead IMAGE_FOLDER

The single process has a thread for each core, and Ray's workers divide the cores among them. Ray's own processes run
on those cores too. Starting the cluster and loading the model are not timed. The model computes in float32, where its
words do not depend on the batch, and the exit status is 1 unless both runs wrote the same rows. No boxes are
detected, since a detector's boxes and SAM's masks round differently with another number of threads.
"""

import argparse
import math
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import pyarrow as pa

from mircaps_build import caption
from mircaps_core.folder.generated import caption_results
from mircaps_core.folder.store import read_folder
from mircaps_core.parallel import core_count
from mircaps_fetch import add
from tests.standins.cluster import local_cluster

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLUMNS = ["subject", "rank", "text", "reason", "attempts", "sampling", "score"]
SCORE_TOLERANCE = 1e-3


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=72)
    parser.add_argument("--workers", type=int, default=2)
    return parser.parse_args()


def timed_rows(images: Path, root: Path, ray: str | None = None) -> tuple[float, list[dict[str, Any]]]:
    add(images, "photos", root=root)
    summary = caption(model=MODEL, device="cpu", dtype="float32", discover=False, yes=True, ray=ray, root=root)
    print(f"{'Ray' if ray else 'One process'}: {summary.seconds:.1f} s for {summary.new_captions} captions", flush=True)
    rows = pa.concat_tables(caption_results(read_folder(root), summary.set_name).rows(COLUMNS))
    return summary.seconds, rows.sort_by([("subject", "ascending"), ("rank", "ascending")]).to_pylist()


def same(one: dict[str, Any], other: dict[str, Any]) -> bool:
    close = math.isclose(one["score"] or 0, other["score"] or 0, abs_tol=SCORE_TOLERANCE)
    return close and one | {"score": None} == other | {"score": None}


def main() -> None:
    options, cores = arguments(), core_count()
    if options.workers < 1 or cores % options.workers:
        sys.exit(f"{cores} cores cannot be divided evenly among {options.workers} workers.")
    with tempfile.TemporaryDirectory() as scratch:
        (images := Path(scratch, "images")).mkdir()
        for path in sorted(options.folder.glob("*.jpg"))[: options.images]:
            shutil.copy(path, images)
        alone, expected = timed_rows(images, Path(scratch, "alone"))
        with local_cluster([cores // options.workers] * options.workers) as cluster:
            on_ray, rows = timed_rows(images, Path(scratch, "on-ray"), cluster.address)
    equal = sum(map(same, rows, expected))
    print(f"{options.workers} workers on {cores} cores take {on_ray / alone - 1:+.1%} against one process.")
    print(f"{equal} of {len(expected)} rows are the same, with scores within {SCORE_TOLERANCE}.")
    sys.exit(0 if equal == len(rows) == len(expected) else 1)


if __name__ == "__main__":
    main()
