"""The work that the caption benchmarks time: seven prompts an image, by an engine or by plain `generate`."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL import Image

from mircaps_build.engines import Ask, Dialogue, Engine, Job, Reply, Request
from mircaps_build.engines.local.chat import ChatFormat

NEW_TOKENS = 32
PROMPTS = [
    "Name the main objects that you can see in this image, in one sentence.",
    "How large is the main object, compared with the things around it? Answer in one sentence.",
    "What colours does the main object have? Answer in one sentence.",
    "Say in one sentence what the main object in this image is doing.",
    "In what state or condition is the main object? Answer in one sentence.",
    "Describe the scene and the surroundings in this image, in one sentence.",
    "Give one further detail about the main object that is easy to miss, in one sentence.",
]
REQUESTS = [Request(prompt, NEW_TOKENS) for prompt in PROMPTS]


def run_engine(
    engine: Engine, images: Sequence[Image.Image], rounds: Callable[[int], Sequence[Sequence[Ask]]] | None = None
) -> tuple[float, list[list[Reply]]]:
    """Seconds an image, image preparation included, and each image's replies to its `rounds` or the prompts."""

    def dialogue(index: int) -> Dialogue[tuple[int, list[Reply]]]:
        replies: list[Reply] = []
        for asks in rounds(index) if rounds else [REQUESTS]:
            replies += yield asks
        return index, replies

    start = time.perf_counter()
    results = dict(engine.run(Job(image.copy, dialogue(index)) for index, image in enumerate(images)))
    seconds = time.perf_counter() - start
    if errors := {reply.error for replies in results.values() for reply in replies if reply.error}:
        raise SystemExit(f"Requests failed, so the time means nothing: {errors}")
    return seconds / len(images), [results[index] for index in range(len(images))]


def run_generate(
    model: Any, processor: Any, images: Sequence[Image.Image], batch_rows: int, **options: Any
) -> tuple[float, list[str]]:
    """Seconds an image and the texts, on the pixels that the engine sees. Preparing them is not counted."""
    chat = ChatFormat(model, processor, None)
    rows = [(chat.fit(image), request) for image in images for request in REQUESTS]
    seconds, texts = 0.0, []
    for first in range(0, len(rows), batch_rows):
        inputs = chat.inputs(*zip(*rows[first : first + batch_rows], strict=True)).to(model.device, model.dtype)
        start = time.perf_counter()
        with torch.inference_mode():
            tokens = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, **options).cpu()
        seconds += time.perf_counter() - start
        texts += processor.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return seconds / len(images), [text.strip() for text in texts]
