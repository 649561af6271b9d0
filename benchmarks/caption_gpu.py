"""InternVL3.5-14B's architecture with random weights: the engine against batched `generate`, on one CUDA card.

    PYTHONPATH=core:build python -m benchmarks.caption_gpu

Needs torch, transformers and a card of 48 GB or more, and no network. Every answer is 32 tokens long.
"""

import argparse
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.caption_models import internvl_14b
from benchmarks.caption_workload import NEW_TOKENS, PROMPTS, REQUESTS, run_engine, run_generate
from mircaps_build.engines import Sampling, YesNo
from mircaps_build.engines.local.loading import engine_for
from mircaps_build.engines.local.operations import Operations

PAPER_CAPTIONS = 2_720_000
THINGS = [
    "bus",
    "car",
    "person",
    "dog",
    "tree",
    "road",
    "sign",
    "boat",
    "bird",
    "truck",
    "helmet",
    "vest",
    "fire",
    "smoke",
]
CHECKS = [YesNo(f"Is there a {thing} in this image? Answer Yes or No.") for thing in THINGS]
SAMPLED = [replace(request, sampling=Sampling(0.7, 0.9, seed)) for seed, request in enumerate(REQUESTS)]


def images(count: int, width: int, height: int) -> list[Image.Image]:
    random = np.random.default_rng(0)
    distinct = [Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8)) for _ in range(min(count, 64))]
    return [distinct[index % len(distinct)] for index in range(count)]


def report(name: str, seconds: float, baseline: float | None = None) -> None:
    hours = seconds / len(PROMPTS) * PAPER_CAPTIONS / 3600
    peak = torch.cuda.max_memory_allocated() / 2**30
    ratio = f"  {baseline / seconds:.1f}x" if baseline else ""
    print(f"{name:58} {seconds * 1000:7.1f} ms/image {hours:6.1f} GPU-hours {peak:5.1f} GiB{ratio}", flush=True)
    torch.cuda.reset_peak_memory_stats()


def best_generate(model: Any, processor: Any, size: tuple[int, int], batch: int) -> float:
    """Doubles the batch until memory runs out, then tries halfway back."""
    run_generate(model, processor, images(1, *size), len(PROMPTS))
    times: list[float] = []

    def fits(count: int) -> bool:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        rows = count * len(PROMPTS)
        try:
            times.append(run_generate(model, processor, images(count, *size), rows, min_new_tokens=NEW_TOKENS)[0])
        except torch.OutOfMemoryError:
            print(f"generate, {size[0]}x{size[1]}, {rows} rows: out of memory", flush=True)
            return False
        report(f"generate, {size[0]}x{size[1]}, {rows} rows", times[-1])
        return True

    while fits(batch):
        batch *= 2
    fits(batch * 3 // 4)
    return min(times)


def busy_share(engine: Any, sample: list[Image.Image]) -> float:
    """How much of the time a kernel runs. The rest is the most that CUDA graphs could save."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds = run_engine(engine, sample)[0] * len(sample)
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.self_device_time_total)
    for kernel in kernels[:14]:
        print(f"  {kernel.self_device_time_total / 1e6 / seconds:6.1%} {kernel.key[:100]}")
    return float(sum(kernel.self_device_time_total for kernel in kernels) / 1e6 / seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=800, help="for each timing of the engine")
    count = parser.parse_args().images
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    model, processor = internvl_14b(PROMPTS + [check.prompt for check in CHECKS])
    print(f"{model.num_parameters() / 1e9:.2f} billion weights")
    small, large = (640, 480), (1280, 720)
    baselines = {small: best_generate(model, processor, small, 8), large: best_generate(model, processor, large, 4)}

    engine: Any = engine_for(model, processor, "InternVL3.5-14B")
    engine.chat.end_tokens = frozenset()
    print(engine.limits)
    run_engine(engine, images(32, *small), lambda _: [SAMPLED, CHECKS])
    torch.cuda.reset_peak_memory_stats()
    report("engine, 640x480 (1 tile)", run_engine(engine, images(count, *small))[0], baselines[small])
    report("engine, 1280x720 (3 tiles)", run_engine(engine, images(count // 2, *large))[0], baselines[large])
    report("engine, 640x480, only 16 images", run_engine(engine, images(16, *small))[0], baselines[small])
    seconds = run_engine(engine, images(count, *small), lambda _: [SAMPLED, CHECKS])[0]
    report(f"engine, 640x480, sampled, then {len(CHECKS)} Yes/No checks", seconds)
    print(f"kernels run {busy_share(engine, images(count // 2, *small)):.1%} of the time")
    engine.decoder.operations = Operations
    report("engine without Triton, 640x480", run_engine(engine, images(count // 8, *small))[0], baselines[small])


if __name__ == "__main__":
    main()
