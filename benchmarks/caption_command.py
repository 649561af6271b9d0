"""The whole `mircaps caption` command on a CPU, start-up included, beside its alternatives.

    python -m benchmarks.caption_command COCO_DIR [--checkout OLD] [--server URL]

Images: `--level image --no-verify` on 32 photos. Batched `generate` and a server get the same requests, through the
same command. They are timed on fewer photos, and their time after start-up is scaled to 32.
Regions: good captions a second with default settings, masks included. `benchmarks.regions` says what is good.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.regions.commands import HERE, caption_regions, mircaps, variables_for
from benchmarks.regions.measures import good_count
from benchmarks.regions.photos import half_of, natural, write_source

IMAGES = 32
COMMAND = ["-m", "mircaps_cli"]
ON_GENERATE = [
    "-c",
    "from mircaps_build.engines.local import loading; from mircaps_cli.main import main; "
    "loading.fits_decoder = lambda _: False; main()",
]


def seconds_for_all(checkout: Path, work: Path, program: list[str], images: int, *options: str) -> float:
    arguments = ["caption", "--level", "image", "--no-verify", "--yes", "--limit", str(images), *options]
    variables = os.environ | variables_for(checkout) | {"PYTHONUNBUFFERED": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    start, ready, printed = time.perf_counter(), 0.0, ""
    with subprocess.Popen([sys.executable, *program, *arguments], cwd=work, env=variables, **pipes) as process:
        for line in process.stdout:
            printed += line
            ready = time.perf_counter() - start if "Running on" in line else ready
    if process.returncode or not ready:
        sys.exit(printed)
    return ready + (time.perf_counter() - start - ready) * IMAGES / images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("coco", type=Path)
    parser.add_argument("--checkout", type=lambda path: Path(path).resolve(), help="another version of mircaps")
    parser.add_argument("--server", help="the address of a server whose name for its model holds SmolVLM-256M")
    parser.add_argument("--baseline-images", type=int, default=8, help="for `generate`")
    parser.add_argument("--server-images", type=int, default=2)
    parser.add_argument("--only", choices=("images", "regions"))
    args = parser.parse_args()
    half = half_of(args.coco, tuning=False)
    contenders = {"mircaps": (HERE, COMMAND, IMAGES), "batched generate": (HERE, ON_GENERATE, args.baseline_images)}
    contenders |= {"the other checkout": (args.checkout, COMMAND, IMAGES)} if args.checkout else {}
    contenders |= {"the server": (HERE, COMMAND, args.server_images, "--endpoint", args.server)} if args.server else {}
    with tempfile.TemporaryDirectory() as scratch:
        times = {}
        for name, (checkout, *command) in contenders.items() if args.only != "regions" else ():
            work = Path(scratch, name)
            mircaps(checkout, work, "add", write_source(half[:IMAGES], work / "source"), "--name", "photos")
            times[name] = seconds_for_all(checkout, work, *command)
            print(f"{IMAGES} images, {name}: {times[name]:.1f} s, {times[name] / times['mircaps']:.1f}x", flush=True)
        checkouts = {"mircaps": HERE} | ({"the other checkout": args.checkout} if args.checkout else {})
        for name, checkout in checkouts.items() if args.only != "images" else ():
            run = caption_regions(checkout, Path(scratch, f"regions, {name}"), natural(half, 48), [])
            good = good_count(run)
            print(f"regions, {name}: {good} good captions in {run.seconds:.1f} s, {good / run.seconds:.2f} a second")


if __name__ == "__main__":
    main()
