"""How long edits take to reach the rows. Each is undone again, so the folder ends as it began.

python -m benchmarks.edit FOLDER [--many 10000]

For the paper's size, give the folder that `python -m benchmarks.rehearsal WORK_DIR --scales 1 --only "^stand_in|fetch"`
leaves in WORK_DIR/1/mircaps. The edited images are drawn evenly from the whole dataset.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import mircaps
from benchmarks.timing import cost_of
from mircaps_core.folder.commit import catch_up
from mircaps_core.folder.store import read_folder


def edits_of(root, count, chance):
    """Half rewrite a region's caption, a quarter an image's, and a quarter nudge a box."""
    folder, edits = read_folder(root), []
    total = {config: sum(folder.manifest.row_counts(config).values()) for config in ("image", "region")}
    for config, share in (("image", 0.25), ("region", 0.75)):
        for _, shard in folder.manifest.shards(config):
            wanted = int(count * share * shard.file.rows / total[config] + chance.random())
            rows = folder.rows(shard).take(chance.sample(range(shard.file.rows), wanted)) if wanted else None
            for row in rows.to_pylist() if rows else ():
                name = row.get("region_id", row["image_id"])
                if config == "region" and chance.random() < 1 / 3:
                    x, y, width, height = row["bbox"]
                    edits.append({"id": name, "field": "bbox", "new": [x, y, width * 0.9, height]})
                elif row["captions"]:
                    edits.append({"id": name, "field": "caption", "old": row["captions"][0], "new": "A new caption."})
    chance.shuffle(edits)
    return edits


def from_the_command_line(edits, root):
    with tempfile.TemporaryDirectory() as directory:
        (file := Path(directory, "edits.jsonl")).write_text("\n".join(map(json.dumps, edits)))
        seconds, _, memory = cost_of(["-m", "mircaps_cli", "edit", str(file), "--root", str(root)], Path(directory))
    mircaps.undo(root)
    return seconds, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=lambda path: Path(path).resolve())
    parser.add_argument("--many", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    catch_up(root := options.root)
    edits, times = edits_of(root, options.many, random.Random(0)), []
    for edit in edits[: options.repeats]:
        start = time.perf_counter()
        mircaps.edit([edit], root=root)
        times.append(time.perf_counter() - start)
        mircaps.undo(root)
    print(f"One edit in a running process: {statistics.median(times):.2f} s, at most {max(times):.2f} s; target 1 s")
    times = [from_the_command_line([edit], root)[0] for edit in edits[-options.repeats :]]
    print(f"One edit from the command line: {statistics.median(times):.2f} s, at most {max(times):.2f} s; target 2 s")
    seconds, memory = from_the_command_line(edits, root)
    print(
        f"{len(edits):,} edits from the command line: {seconds:.1f} s and {memory / 1e9:.2f} GB; target 10 s and 2 GB"
    )


if __name__ == "__main__":
    main()
