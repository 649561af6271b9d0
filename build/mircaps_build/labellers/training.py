"""`mircaps train drc` and `mircaps train scm`."""

from collections import Counter
from typing import TYPE_CHECKING

from mircaps_build.labellers.examples import GroundedImages, RegionExamples, SceneExamples
from mircaps_build.training.captioner import with_chat_defaults
from mircaps_build.training.run import train
from mircaps_build.training.settings import Trained, Training
from mircaps_core.chosen import EVERYTHING, Filters
from mircaps_core.errors import MircapsError
from mircaps_core.schemas import GROUNDED

if TYPE_CHECKING:
    import torch

    from mircaps_build.training.fitting import Learner


def train_drc(
    training: Training,
    filters: Filters = EVERYTHING,
    *,
    max_pixels: int | None = None,
    train_vision: bool = False,
    id_embedding: bool = True,
) -> Trained:
    """Train the Detailed Region Caption model on the training split's object descriptions.

    Args:
        training: Its `model` is a Qwen2.5-VL, by default the paper's 3B, or a SmolVLM.
        max_pixels: The most pixels of an image that the model is shown.
        train_vision: Also train the vision encoder.
        id_embedding: False leaves the new layer at zero, to measure what it adds.
    """
    training = with_chat_defaults(training, "qwen2.5-vl", 4, max_pixels)
    chosen = filters.open(GROUNDED.name, "train")
    images = GroundedImages(chosen)
    # A model that learns from its own output only learns its mistakes again.
    examples = RegionExamples(images, images.described_by_a_drc())
    own = {"train_vision": train_vision, "id_embedding": id_embedding}

    def load(dtype: "torch.dtype") -> "Learner":
        from mircaps_build.training.drc import drc_learner

        return drc_learner(str(training.model), dtype, max_pixels, **own)

    notes = _notes(examples.left_out)
    return train(
        training, examples, load, notes, kind="drc", rows=chosen.content_digest(), max_pixels=max_pixels, **own
    )


def train_scm(
    training: Training,
    filters: Filters = EVERYTHING,
    *,
    max_pixels: int | None = None,
    train_vision: bool = False,
    composed: bool = False,
) -> Trained:
    """Train the Spatial Caption Merging model on the training split's scenes.

    Args:
        training: Its `model` is any chat model that `train_captioner` takes; by default the paper's InternVL3-8B.
        max_pixels: The most pixels of an image that the model is shown.
        train_vision: Also train the vision encoder.
        composed: Also learn from scenes that rules put together.
    """
    training = with_chat_defaults(training, "OpenGVLab/InternVL3-8B-hf", 4, max_pixels)
    chosen = filters.open(GROUNDED.name, "train")
    examples = SceneExamples(GroundedImages(chosen), composed=composed)

    def load(dtype: "torch.dtype") -> "Learner":
        from mircaps_build.training.vision_language import UNPROMPTED, load_captioner

        learner = load_captioner(str(training.model), dtype, max_pixels, train_vision=train_vision)
        if learner.model.config.model_type in UNPROMPTED:
            raise MircapsError(f"{training.model} takes no prompt, so it cannot be an SCM. Give --model a chat model.")
        return learner

    own = {"max_pixels": max_pixels, "train_vision": train_vision, "composed": composed}
    return train(training, examples, load, _notes(examples.left_out), kind="scm", rows=chosen.content_digest(), **own)


def _notes(left_out: Counter[str]) -> list[str]:
    return [f"{count:,} {reason}." for reason, count in (+left_out).items()]
