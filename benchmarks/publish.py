"""Staging a version against `datasets`' own way, its memory, and the bytes that a next version sends again.

python benchmarks/publish.py WORK_DIR [--only staging|configs|memory|resend] [--images 10000]

WORK_DIR keeps the generated folders between runs, and needs about 6 GB. Each timing is a new process, with the images
in the page cache. It is given for the whole command, and from after the imports.
"""

import argparse
import json
import math
import os
import resource
import shutil
import subprocess
import sys
import time
from hashlib import sha256
from pathlib import Path

from generated_sources import COCO, real_photos, write_sources
from timing import cost_of, timed

sys.path.insert(0, str(Path(__file__).parents[1]))

REPO = "lab/mircaps"
SMALL = 1000


def captioned_images(root, count):
    """Real photos, each made distinct by its stated density, with their five captions. No boxes, so one config.

    The tables are written directly: staging never decodes an image, and `add` would spend minutes on these copies.
    """
    from mircaps_core.columns import table_of
    from mircaps_core.folder.commit import commit, writing
    from mircaps_core.folder.manifest import SourceEntry
    from mircaps_core.schemas import TABLES

    if (root / "README.md").exists():
        return root
    names = [image["file_name"] for image in json.loads((COCO / "instances.json").read_text())["images"]]
    photos = [((COCO / "images" / name).read_bytes(), *photo) for name, photo in zip(names, real_photos(), strict=True)]
    with writing(root, create=True) as folder:
        folder.manifest.folders["photos"], folder.manifest.sources["photos"] = "14_photos", SourceEntry(inputs={"": []})
        (directory := folder.images_dir("photos")).mkdir(parents=True)
        images, captions, listing = [], [], []
        for number in range(count):
            data, photo, _, texts = photos[number % len(photos)]
            jfif = b"\xff\xe0\0\x10JFIF\0\x01\x01\0" + (number + 0x10001).to_bytes(4) + b"\0\0"
            data = data[:2] + jfif + data[20 if data.startswith(jfif[:9], 2) else 2 :]
            (directory / (name := f"{number:07}.jpg")).write_bytes(data)
            split = {8: "validation", 9: "test"}.get(number % 10, "train")
            images.append((f"photos/{number:07}", name, sha256(data).hexdigest(), *photo.size, split))
            captions += [(f"photos/{number:07}", text) for text in texts]
            listing.append(json.dumps({"file_name": name, "captions": texts}))
        (directory / "metadata.jsonl").write_text("\n".join(listing))
        columns = zip(
            ("image_id", "file_name", "sha256", "width", "height", "split"), zip(*images, strict=True), strict=True
        )
        same = {"input": "", "deep": False, "hidden_bottom": 0, "labelled": False, "attribution": "", "metadata": "{}"}
        folder.set_table(
            "photos", "images", table_of(TABLES["images"], **dict(columns), **same, license="CC0-1.0", own_license=True)
        )
        ids, texts = zip(*captions, strict=True)
        folder.set_table("photos", "captions", table_of(TABLES["captions"], image_id=ids, box=0, text=texts))
        commit(folder)
    return root


def labelled_images(work):
    """Re-encoded photos that share no bytes, with boxes and region captions: all three configs."""
    if not (work / "labelled" / "README.md").exists():
        write_sources(work / "inputs", SMALL)
        add_labelled(work, work / "labelled")
    return work / "labelled"


def add_labelled(work, root, captions="captions.csv"):
    from mircaps_fetch import add

    inputs = work / "inputs"
    files = {"captions": inputs / captions, "region_captions": inputs / "regions.csv"}
    add(inputs / "coco.zip", "photos", **files, license="CC0-1.0", root=root)


def with_mircaps(root, out, shard_megabytes="128"):
    # Both sides load pandas: `datasets` when it is imported, and pyarrow on first use. Neither is timed.
    import pandas  # noqa: F401

    from mircaps_card import publish

    start = time.perf_counter()
    options = {"dry_run": True, "out": out, "shard_bytes": int(shard_megabytes) * 10**6}
    shards = len(publish(REPO, "1.0.0", include="photos", root=root, **options).release.files)
    return time.perf_counter() - start, shards


def with_datasets(root, out, how):
    """Load, then what `push_to_hub` does before each upload: cut into 500 MB shards, embed, write."""
    import datasets
    from datasets.table import embed_table_storage

    start, cache, shards = time.perf_counter(), f"{out}/cache", 0
    if how == "imagefolder":
        loaded = [datasets.load_dataset("imagefolder", data_dir=f"{root}/datasets/14_photos/images", cache_dir=cache)]
    else:
        loaded = [datasets.load_dataset(root, config, cache_dir=cache) for config in ("image", "region", "grounded")]
        loaded[1] = loaded[1].remove_columns("context")
    for split in (split for config in loaded for split in config.values()):
        count = max(1, math.ceil(split._estimate_nbytes() / 500e6))
        for index in range(count):
            shard = split.shard(count, index, contiguous=True).with_format("arrow")
            shard = shard.map(embed_table_storage, batched=True, batch_size=100, keep_in_memory=True)
            shard.with_format(None).to_parquet(f"{out}/{(shards := shards + 1)}.parquet", batch_size=100)
    return time.perf_counter() - start, shards


def measure(work, job, root, *arguments):
    """Seconds after the imports, shards, peak megabytes, and seconds of the whole process."""
    shutil.rmtree(work / "out", ignore_errors=True)
    os.sync()
    command = [sys.executable, __file__, "--job", job.__name__, root, work / "out", *arguments]
    quiet = {"HF_DATASETS_DISABLE_PROGRESS_BARS": "1", "HF_HUB_OFFLINE": "1"}
    seconds, ended = timed(subprocess.run, command, env=os.environ | quiet, stdout=subprocess.PIPE, check=True)
    shutil.rmtree(work / "out")
    return [*json.loads(ended.stdout), seconds]


def command_seconds(work, root):
    os.sync()
    options = ["--version", "1.0.0", "--include", "photos", "--dry-run", "--out", "out", "--root", root]
    seconds = cost_of(["-m", "mircaps_cli", "publish", REPO, *options], work).seconds
    shutil.rmtree(work / "out")
    return seconds


def compare(work, title, root, how, repeats):
    runs = [(measure(work, with_mircaps, root), measure(work, with_datasets, root, how)) for _ in range(repeats)]
    ours, theirs = (min(side) for side in zip(*runs, strict=True))
    print(
        f"{title}: mircaps {ours[0]:.2f} s, {ours[2]:.0f} MB; datasets {theirs[0]:.2f} s, {theirs[2]:.0f} MB; "
        f"{theirs[0] / ours[0]:.1f}x"
    )
    command = min(command_seconds(work, root) for _ in range(repeats))
    print(f"  whole commands: mircaps {command:.2f} s; datasets {theirs[3]:.2f} s; {theirs[3] / command:.1f}x")


def resend(work):
    from mircaps_card import publish
    from mircaps_core.folder.takedown import exclude
    from tests.builders import add_street
    from tests.standins.hub import Hub

    for storage in ("lfs", "xet"):
        scratch = work / "resend"
        shutil.rmtree(scratch, ignore_errors=True)
        root = shutil.copytree(labelled_images(work), scratch / "mircaps")
        reworded = (work / "inputs" / "captions.csv").read_text().replace(" a ", " one single ")
        (work / "inputs" / "new").mkdir(exist_ok=True)
        (work / "inputs" / "new" / "captions.csv").write_text(reworded)
        changes = {
            "first version": lambda root: add_street(root.parent / "small", "small", root, 40, license="CC0-1.0"),
            "a small source grows": lambda root: add_street(
                root.parent / "small", "small", root, 50, license="CC0-1.0"
            ),
            "new captions for the large source": lambda root: add_labelled(work, root, "new/captions.csv"),
            "a takedown in the large source": lambda root: exclude("photos/0000007", root),
        }
        with Hub(scratch / "hub", storage).serving(scratch / "home") as hub:
            for number, (title, change) in enumerate(changes.items()):
                change(root)
                before = hub.bytes_received()
                total = publish(REPO, f"1.{number}.0", include=["photos", "small"], root=root).total_bytes
                sent = hub.bytes_received() - before
                print(f"{storage}, {title}: sent {sent / 1e6:.2f} of {total / 1e6:.0f} MB ({sent / total:.1%})")
        shutil.rmtree(scratch)


def main():
    if sys.argv[1:2] == ["--job"]:
        result = globals()[sys.argv[2]](*sys.argv[3:])
        print(json.dumps([*result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]))
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", choices=["staging", "configs", "memory", "resend"])
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    work, count = options.work.resolve(), options.images
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if options.only in (None, "staging"):
        compare(
            work,
            f"{count:,} captioned images",
            captioned_images(work / f"p{count}", count),
            "imagefolder",
            options.repeats,
        )
    if options.only in (None, "configs"):
        compare(work, f"{SMALL:,} labelled images, three configs", labelled_images(work), "folder", options.repeats)
    if options.only in (None, "memory"):
        for images in (count // 4, count):
            _, shards, peak, _ = measure(work, with_mircaps, captioned_images(work / f"p{images}", images))
            print(f"{images:,} images in {shards} shards: peak {peak:.0f} MB")
    if options.only in (None, "resend"):
        resend(work)


if __name__ == "__main__":
    main()
