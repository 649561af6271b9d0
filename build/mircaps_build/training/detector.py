"""`mircaps train detector`: RT-DETR with the settings of the paper's Appendix F."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from mircaps_build.training.examples import Boxed, BoxExamples
from mircaps_build.training.run import train
from mircaps_build.training.settings import Trained, Training
from mircaps_core.chosen import EVERYTHING, Filters
from mircaps_core.errors import MircapsError
from mircaps_core.folder.store import digest

if TYPE_CHECKING:
    import torch

    from mircaps_build.training.fitting import Learner

# The paper's rtdetr-l.pt is in Ultralytics' format. This is the standard model of RT-DETR's authors.
DEFAULT_MODEL = "PekingU/rtdetr_r50vd"
# The paper gives no length for its warm-up; Ultralytics' is three epochs.
APPENDIX_F = {"epochs": 43, "batch_size": 2, "learning_rate": 1e-4, "warmup": 3 / 43}

_STRIDE = 32


def train_detector(
    training: Training, filters: Filters = EVERYTHING, *, image_size: int = 640, model_boxes: bool = False
) -> Trained:
    """Fine-tune RT-DETR, or another DETR of transformers, on the training split's boxes.

    Args:
        image_size: Images are stretched to a square of this side.
        model_boxes: Also learn from the boxes that `mircaps ground --discover` found.
    """
    if image_size < _STRIDE or image_size % _STRIDE:
        raise MircapsError(f"--image-size cannot be {image_size}. Give a multiple of {_STRIDE}, such as 640.")
    if training.lora_rank:
        raise MircapsError("A detector gets new output layers and is trained in full. Leave --lora-rank out.")
    training = training.with_defaults(model=DEFAULT_MODEL, **APPENDIX_F)
    chosen = filters.open("image", "train")
    examples = BoxExamples(chosen, model_boxes=model_boxes)
    load = partial(_load, str(training.model), examples.classes, image_size)
    settings: dict[str, Any] = {
        "rows": digest(chosen.content_digest(), examples.classes),
        "image_size": image_size,
        "model_boxes": model_boxes,
    }
    return train(training, examples, load, examples.notes, kind="detector", **settings)


def _load(name: str, classes: list[str], image_size: int, dtype: "torch.dtype") -> "Learner":
    import transformers

    from mircaps_build.checkpoints import Checkpoint, loading
    from mircaps_build.training.fitting import Learner

    checkpoint, size = Checkpoint(name), {"height": image_size, "width": image_size}
    with loading(name, "an RT-DETR or another DETR-like model"):
        checkpoint.config.id2label = dict(enumerate(classes))
        checkpoint.config.label2id = {name: at for at, name in enumerate(classes)}
        model = checkpoint.model(transformers.AutoModelForObjectDetection, dtype=dtype, ignore_mismatched_sizes=True)
        processor = checkpoint.load(transformers.models.auto.image_processing_auto.AutoImageProcessor, size=size)
    model.register_forward_pre_hook(_mirror_half, with_kwargs=True)
    # The decay and the clipping are those of RT-DETR's authors.
    return Learner(model, processor, partial(_collate, processor), weight_decay=1e-4, max_grad_norm=0.1)


def _collate(processor: Any, examples: Sequence[Boxed]) -> dict[str, Any]:
    import torch

    pixels = processor(images=[each.image for each in examples], return_tensors="pt")["pixel_values"]
    labels = [
        {"class_labels": torch.tensor(classes), "boxes": torch.tensor(boxes, dtype=torch.float32)}
        for _, classes, boxes in examples
    ]
    return {"pixel_values": pixels, "labels": labels}


def _mirror_half(_model: Any, _arguments: Any, batch: dict[str, Any]) -> None:
    """Done as the step runs: batches are made ahead, by random numbers that a checkpoint cannot restore."""
    import torch

    for pixels, labels in zip(batch["pixel_values"], batch["labels"], strict=True):
        if torch.rand(()) < 0.5:
            pixels.copy_(pixels.flip(-1))
            labels["boxes"][:, 0] = 1 - labels["boxes"][:, 0]
