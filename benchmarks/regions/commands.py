"""Run `mircaps add` and `mircaps caption` as a user would, from this checkout or from another."""

import json
import os
import re
import resource
import subprocess
import sys
import time
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq

from benchmarks.regions.photos import Box, Photo, write_source
from mircaps_core.schemas import BBOX

HERE = Path(__file__).parents[2]
_ROOTS = ("", "core", "fetch", "build", "assess", "dataset_card", "cli")


class Caption(NamedTuple):
    photo: Photo
    box: Box
    aspect: str
    text: str
    score: float | None


@dataclass
class Run:
    captions: list[Caption]
    thrown_away: int
    seconds: float
    cpu_seconds: float


def variables_for(checkout: Path) -> dict[str, str]:
    return {"PYTHONPATH": os.pathsep.join(str(checkout / root) for root in _ROOTS), "MIRCAPS_ROOT": "dataset"}


def mircaps(checkout: Path, work: Path, *arguments: object) -> str:
    command = [sys.executable, "-m", "mircaps_cli", *map(str, arguments)]
    done = subprocess.run(command, cwd=work, env=os.environ | variables_for(checkout), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def timed(checkout: Path, work: Path, *arguments: object) -> dict:
    def cpu_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    start, cpu_start = time.perf_counter(), cpu_seconds()
    printed = mircaps(checkout, work, *arguments)
    return {"printed": printed, "seconds": time.perf_counter() - start, "cpu_seconds": cpu_seconds() - cpu_start}


def caption_regions(checkout: Path, work: Path, photos: list[Photo], options: list[str], only: str = "") -> Run:
    """With the default recipe, or `only` one aspect of it. A run that `work` already holds is read, not repeated."""
    record = work / "run.json"
    if not record.exists():
        mircaps(checkout, work, "add", write_source(photos, work / "source"), "--name", "photos")
        if only:
            tables = re.split(r"^(?=\[)", mircaps(checkout, work, "recipe"), flags=re.MULTILINE)
            kept = [table for table in tables if not table.startswith("[aspects.") or f".{only}]" in table]
            (work / "recipe.toml").write_text("".join(kept))
            options = [*options, "--recipe", "recipe.toml"]
        record.write_text(json.dumps(timed(checkout, work, "caption", "--level", "region", "--yes", *options)))
    run = json.loads(record.read_text())
    by_hash = {sha256((work / "source" / f"{each.file.stem}.png").read_bytes()).hexdigest(): each for each in photos}
    captions = []
    for part in sorted((work / "dataset" / "generated" / "captions").glob("*/*.parquet")):
        for row in pq.read_table(part).to_pylist():
            if row["text"]:
                photo, bbox = by_hash[row["sha256"]], [row[name] for name in BBOX]
                box = min(photo.boxes, key=lambda box: np.abs(np.subtract(box.bbox, bbox)).sum())
                captions.append(Caption(photo, box, row["aspect"], row["text"], row["score"]))
    thrown_away = int(re.search(r"turned down ([\d,]+) answer", run["printed"])[1].replace(",", ""))
    return Run(captions, thrown_away, run["seconds"], run["cpu_seconds"])
