"""`mircaps train captioner`."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING

from mircaps_build.training.examples import CaptionExamples
from mircaps_build.training.run import train
from mircaps_build.training.settings import Trained, Training
from mircaps_core.chosen import EVERYTHING, Filters
from mircaps_core.errors import MircapsError, check_number
from mircaps_core.schemas import GROUNDED

if TYPE_CHECKING:
    import torch

    from mircaps_build.training.fitting import Learner

# The paper's four, by short names.
MODELS = {
    "smolvlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "blip": "Salesforce/blip-image-captioning-base",
    "blip2": "Salesforce/blip2-opt-2.7b",
    "qwen2.5-vl": "Qwen/Qwen2.5-VL-3B-Instruct",
}
_CONFIGS = {"image": "image", "region": "region", "dense": GROUNDED.name}


def train_captioner(
    training: Training,
    filters: Filters = EVERYTHING,
    *,
    level: str = "image",
    prompt: str | None = None,
    max_pixels: int | None = None,
    train_vision: bool = False,
) -> Trained:
    """Fine-tune a vision-language model on the training split's captions. The loss counts the caption alone.

    By default: SmolVLM-256M, one epoch, batches of 8, LoRA of rank 16 at a rate of 2e-4 (2e-5 without LoRA).

    Args:
        training: Its `model` may also be a key of `MODELS`.
        level: `image`, `region` (on the crops) or `dense` (the grounded captions' text).
        prompt: For every example, in place of one that names the caption's aspect. BLIP and BLIP-2 take none.
        max_pixels: The most pixels of an image that the model is shown.
        train_vision: Also train the vision encoder.
    """
    if level not in _CONFIGS:
        raise MircapsError(f"There is no caption level {level!r}. Choose from: {', '.join(_CONFIGS)}.")
    training = with_chat_defaults(training, "smolvlm", 8, max_pixels)
    chosen = filters.open(_CONFIGS[level], "train")

    def load(dtype: "torch.dtype") -> "Learner":
        from mircaps_build.training.vision_language import load_captioner

        return load_captioner(str(training.model), dtype, max_pixels, train_vision=train_vision)

    settings = {"level": level, "prompt": prompt, "max_pixels": max_pixels, "train_vision": train_vision}
    return train(
        training, CaptionExamples(chosen, prompt), load, [], kind="captioner", rows=chosen.content_digest(), **settings
    )


def with_chat_defaults(training: Training, model: str, batch_size: int, max_pixels: int | None) -> Training:
    """For every kind that trains a vision-language model."""
    check_number("--max-pixels", max_pixels, least=1)
    rate = 2e-5 if training.lora_rank == 0 else 2e-4
    training = replace(training, model=model_named(training.model or model))
    return training.with_defaults(epochs=1, batch_size=batch_size, learning_rate=rate, warmup=0.03, lora_rank=16)


def model_named(name: str) -> str:
    """The Hub id for a short name, unless a folder has that name."""
    return name if os.path.isdir(name) else MODELS.get(name, name)
