"""SmolVLM-256M on a CPU: the engine against a loop of `generate`, batched `generate`, and servers.

    python -m benchmarks.caption_cpu IMAGE_FOLDER [--server NAME URL IMAGES]...

Each image is one 512-pixel tile and gets seven greedy answers. Every contender writes exactly 32 tokens an answer,
or with --natural-ends stops where the model does. Model loading is not timed. Start a server afresh for each run,
or it answers from its cache; docs/engines.md says how to give it the same tile and lengths.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from benchmarks.caption_workload import NEW_TOKENS, PROMPTS, run_engine, run_generate
from mircaps_build.engines import Request, open_engine
from mircaps_build.engines.local.devices import cpu_has_bfloat16

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TILE = (512, 512)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=16, help="for the engine")
    parser.add_argument("--baseline-images", type=int, default=2, help="for `generate`; 0 leaves it out")
    parser.add_argument("--natural-ends", action="store_true")
    parser.add_argument("--server", action="append", default=[], nargs=3, metavar=("NAME", "URL", "IMAGES"))
    parser.add_argument("--concurrency", type=int, help="for the servers; give llama.cpp its number of slots")
    return parser.parse_args()


def warm_up(engine: Any) -> None:
    run_engine(engine, [Image.new("RGB", TILE)], lambda _: [[Request("What is this?", 2)]])


def main() -> None:
    options = arguments()
    transformers.logging.disable_progress_bar()
    print(f"{torch.get_num_threads()} threads, torch {torch.__version__}, transformers {transformers.__version__}")
    # Resized here, so that a server sees the same pixels as the others.
    files = sorted(options.folder.glob("*.jpg"))[-options.images :]
    images = [Image.open(file).convert("RGB").resize(TILE, Image.Resampling.LANCZOS) for file in files]
    times: dict[str, float] = {}
    texts: dict[str, list[str]] = {}

    def time_engine(name: str, engine: Any, sample: list[Image.Image]) -> None:
        warm_up(engine)
        times[name], replies = run_engine(engine, sample)
        texts[name] = [reply.text for image in replies for reply in image]
        print(f"timed {name}: {times[name]:.2f}", file=sys.stderr)

    for dtype in ["float32", "bfloat16"] if cpu_has_bfloat16() else ["float32"]:
        engine: Any = open_engine(MODEL, device="cpu", dtype=dtype)
        if not options.natural_ends:
            engine.chat.end_tokens = frozenset()
        time_engine(f"engine, {dtype}", engine, images)
        if sample := images[: options.baseline_images]:
            model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype)
            processor = transformers.AutoProcessor.from_pretrained(MODEL)
            ends = {} if options.natural_ends else {"eos_token_id": None}
            for name, count, rows in (("loop", 1, 1), ("batched", len(sample), len(sample) * len(PROMPTS))):
                name = f"generate, {name}, {dtype}"
                times[name], texts[name] = run_generate(model, processor, sample[:count], rows, **ends)
                print(f"timed {name}: {times[name]:.2f}", file=sys.stderr)
    for name, url, count in options.server:
        server = open_engine(endpoint=url, concurrency=options.concurrency)
        time_engine(name, server, images[: int(count)])

    fastest = min(seconds for name, seconds in times.items() if name.startswith("engine"))
    print(f"{'':36} s/image  x fastest engine  same text as the engine in float32 (at most {NEW_TOKENS} tokens)")
    for name, seconds in times.items():
        same = sum(ours == theirs for ours, theirs in zip(texts["engine, float32"], texts[name], strict=False))
        print(f"{name:36} {seconds:9.2f} {seconds / fastest:17.1f}  {same} of {len(texts[name])}")


if __name__ == "__main__":
    main()
