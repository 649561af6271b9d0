"""`mircaps train detector`: RT-DETR with the settings of the paper's Appendix F."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from mircaps_build.training.examples import Boxed, BoxExamples
from mircaps_build.training.run import train
from mircaps_build.training.settings import Trained, Training
from mircaps_core.boxes import Floats
from mircaps_core.chosen import EVERYTHING, Filters
from mircaps_core.columns import Indices
from mircaps_core.errors import MircapsError, check_number
from mircaps_core.folder.store import digest
from mircaps_core.parallel import on_threads

if TYPE_CHECKING:
    import torch

    from mircaps_build.training.fitting import Learner

# The paper's rtdetr-l.pt is in Ultralytics' format. This is the standard model of RT-DETR's authors.
DEFAULT_MODEL = "PekingU/rtdetr_r50vd"
# The paper gives no length for its warm-up; Ultralytics' is three epochs.
APPENDIX_F = {"epochs": 43, "batch_size": 2, "learning_rate": 1e-4, "warmup": 3 / 43}

_STRIDE = 32
_NOT_VALIDATED = "No chosen validation image has a box and is held out, so the last weights are kept, not the best."
# Boxes are scored in a square of this side. Stretching an image changes no IoU.
_SCORED_SIDE = 1000


def train_detector(
    training: Training,
    filters: Filters = EVERYTHING,
    *,
    image_size: int = 640,
    model_boxes: bool = False,
    patience: int = 10,
) -> Trained:
    """Fine-tune RT-DETR, or another DETR of transformers, on the training split's boxes.

    Args:
        image_size: Images are stretched to a square of this side.
        model_boxes: Also learn from the boxes that `mircaps ground --discover` found.
        patience: Stop after this many epochs without a better mAP on the validation split; 0 never does.
    """
    check_number("--patience", patience, least=0)
    if image_size < _STRIDE or image_size % _STRIDE:
        raise MircapsError(f"--image-size cannot be {image_size}. Give a multiple of {_STRIDE}, such as 640.")
    if training.lora_rank:
        raise MircapsError("A detector gets new output layers and is trained in full. Leave --lora-rank out.")
    training = training.with_defaults(model=DEFAULT_MODEL, **APPENDIX_F)
    chosen = filters.open("image", "train")
    examples = BoxExamples(chosen, model_boxes=model_boxes)
    held_out = _held_out(filters, examples.classes)
    notes = examples.notes + [_NOT_VALIDATED] * (held_out is None)
    load = partial(_load, training, examples.classes, image_size, held_out, patience)
    settings: dict[str, Any] = {
        "rows": digest(chosen.content_digest(), examples.classes),
        "image_size": image_size,
        "model_boxes": model_boxes,
    }
    return train(training, examples, load, notes, kind="detector", **settings)


def _held_out(filters: Filters, classes: list[str]) -> BoxExamples | None:
    if "validation" in (filters.split or ()):
        return None
    try:
        return BoxExamples(filters.but(split="validation").open("image"), model_boxes=False, classes=classes)
    except MircapsError:  # the same filters have just chosen training images, so these are merely none
        return None


def _load(
    training: Training,
    classes: list[str],
    image_size: int,
    held_out: BoxExamples | None,
    patience: int,
    dtype: "torch.dtype",
) -> "Learner":
    import transformers

    from mircaps_build.checkpoints import Checkpoint, loading
    from mircaps_build.training.fitting import Learner

    name = str(training.model)
    checkpoint, size = Checkpoint(name), {"height": image_size, "width": image_size}
    with loading(name, "an RT-DETR or another DETR-like model"):
        checkpoint.config.id2label = dict(enumerate(classes))
        checkpoint.config.label2id = {name: at for at, name in enumerate(classes)}
        model = checkpoint.model(transformers.AutoModelForObjectDetection, dtype=dtype, ignore_mismatched_sizes=True)
        processor = checkpoint.load(transformers.models.auto.image_processing_auto.AutoImageProcessor, size=size)
    model.register_forward_pre_hook(_mirror_half, with_kwargs=True)
    collate = partial(_collate, processor)
    validate = partial(_mean_ap, model, processor, held_out, training.batch_size or 1) if held_out else None
    # The decay and the clipping are those of RT-DETR's authors.
    return Learner(
        model, processor, collate, weight_decay=1e-4, max_grad_norm=0.1, validate=validate, patience=patience
    )


def _mean_ap(model: Any, processor: Any, examples: BoxExamples, batch_size: int) -> float:
    """COCO's mAP over IoU 0.5 to 0.95, by which Ultralytics keeps its best. Processes share the images."""
    import torch.distributed as processes

    rank, count = (processes.get_rank(), processes.get_world_size()) if processes.is_initialized() else (0, 1)
    own = range(rank, len(examples), count)
    batches = (own[start : start + batch_size] for start in range(0, len(own), batch_size))
    # Rows of image, x, y, width, height, score and class.
    true, found = [np.empty((0, 7))], [np.empty((0, 7))]
    for numbers, batch in on_threads(lambda numbers: (numbers, [examples[at] for at in numbers]), batches, 1):
        outputs = model(pixel_values=_collate(processor, batch)["pixel_values"].to(model.device))
        outputs.logits, outputs.pred_boxes = outputs.logits.float(), outputs.pred_boxes.float()
        results = processor.post_process_object_detection(outputs, 0.0, [(_SCORED_SIDE, _SCORED_SIDE)] * len(batch))
        for number, (_, classes, boxes), result in zip(numbers, batch, results, strict=True):
            corners, scores, labels = (result[name].cpu().numpy() for name in ("boxes", "scores", "labels"))
            found.append(_rows(number, corners[:, :2], corners[:, 2:] - corners[:, :2], scores, labels))
            centres, sizes = np.hsplit(boxes * _SCORED_SIDE, 2)
            true.append(_rows(number, centres - sizes / 2, sizes, np.ones(len(boxes)), classes))
    shares: list[Any] = [(np.concatenate(true), np.concatenate(found))] * count
    if count > 1:
        processes.all_gather_object(shares, shares[0])
    all_true, all_found = map(np.concatenate, zip(*shares, strict=True))
    return _coco_ap(all_true, all_found, len(examples))


def _rows(image: int, corners: Floats, sizes: Floats, scores: Floats, classes: Indices) -> Floats:
    return np.column_stack([np.full(len(classes), image + 1), corners, sizes, scores, classes + 1])


def _coco_ap(true: Floats, found: Floats, images: int) -> float:
    import hotcoco

    annotations = [
        {"id": number, "image_id": int(image), "category_id": int(category), "bbox": bbox, "area": 1, "iscrowd": 0}
        for number, (image, *bbox, _, category) in enumerate(true.tolist(), 1)
    ]
    categories = [{"id": int(number), "name": str(number)} for number in np.unique(true[:, 6])]
    listed = [{"id": number + 1, "width": _SCORED_SIDE, "height": _SCORED_SIDE} for number in range(images)]
    found = found[np.isin(found[:, 6], true[:, 6]) & np.isfinite(found).all(axis=1)]
    if not len(found):
        return 0.0
    known = hotcoco.COCO({"images": listed, "annotations": annotations, "categories": categories})
    run: Any = hotcoco.COCOeval(known, known.load_res(found), "bbox")
    run.params.area_rng, run.params.area_rng_lbl, run.params.max_dets = [[0, 1e18]], ["all"], [100]
    run.evaluate()
    run.accumulate()
    return float(np.mean(run.eval["precision"]))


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

    if "labels" not in batch:  # validation
        return
    for pixels, labels in zip(batch["pixel_values"], batch["labels"], strict=True):
        if torch.rand(()) < 0.5:
            pixels.copy_(pixels.flip(-1))
            labels["boxes"][:, 0] = 1 - labels["boxes"][:, 0]
