"""Detectors that transformers maintains: OWLv2, OWL-ViT and Grounding DINO, and closed-set ones such as DETR."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from mircaps_build.checkpoints import Checkpoint, loading, quietly
from mircaps_build.engines.local.devices import choose_device
from mircaps_build.perception import Detection
from mircaps_build.perception.loading import origin_of, running
from mircaps_core.categories import category_of

# Scores mean something else in each family.
_OPEN_THRESHOLDS = {"owlv2": 0.3, "owlvit": 0.15, "grounding-dino": 0.4, "mm-grounding-dino": 0.4}
_CLOSED_THRESHOLD = 0.5
_DETR_THRESHOLD = 0.9
_MOST_DETECTIONS = 300
_SPOKEN = {"watercraft": "boat", "aircraft": "airplane", "vest": "safety vest", "head": "human head"}
# Grounding DINO reads 256 tokens at most.
_NAMES_AT_ONCE = 40

# DETR's published weights name the layers of timm's ResNet, and timm needs torchvision. Transformers has the same net.
_RESNET = "backbone.(?:conv_encoder.)?model."
_TIMM_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}
_TIMM_PARTS = {
    **{f"conv{n + 1}": f"layer.{n}.convolution" for n in range(3)},
    **{f"bn{n + 1}": f"layer.{n}.normalization" for n in range(3)},
    "downsample.0": "shortcut.convolution",
    "downsample.1": "shortcut.normalization",
}
_FROM_TIMM = {
    rf"{_RESNET}conv1\.": "backbone.model.embedder.embedder.convolution.",
    rf"{_RESNET}bn1\.": "backbone.model.embedder.embedder.normalization.",
    **{
        rf"{_RESNET}layer{stage + 1}\.(\d+)\.{old}\.": rf"backbone.model.encoder.stages.{stage}.layers.\1.{new}."
        for stage in range(4)
        for old, new in _TIMM_PARTS.items()
    },
}


def load_detector(name: str, device: str | None, threshold: float | None) -> "ClosedDetector | OpenDetector":
    chosen, checkpoint = choose_device(device), Checkpoint(name)
    with loading(name, "an OWLv2, OWL-ViT, Grounding DINO or DETR-like model", "detector", "--detector"):
        if (kind := checkpoint.config.model_type) in _OPEN_THRESHOLDS:
            model = checkpoint.model(transformers.AutoModelForZeroShotObjectDetection)
            processor = checkpoint.load(transformers.AutoProcessor)
            least = _OPEN_THRESHOLDS[kind] if threshold is None else threshold
            return OpenDetector(model.to(chosen), processor, origin_of(checkpoint), least)
        model = _closed_model(checkpoint)
        processor = checkpoint.load(transformers.models.auto.image_processing_auto.AutoImageProcessor)
        least = (_DETR_THRESHOLD if kind == "detr" else _CLOSED_THRESHOLD) if threshold is None else threshold
        return ClosedDetector(model.to(chosen), processor, origin_of(checkpoint), least)


class ClosedDetector:
    def __init__(self, model: Any, processor: Any, origin: str, threshold: float) -> None:
        self.origin, self._model, self._processor, self._threshold = origin, model.eval(), processor, threshold
        labels = model.config.id2label.items()
        self._categories = {number: category_of(name) for number, name in labels if name != "N/A"}
        self.vocabulary: frozenset[str] | None = frozenset(self._categories.values())

    @running("detector")
    @torch.inference_mode()
    def detect(self, image: Image.Image, categories: Sequence[str]) -> list[Detection]:
        outputs = self._model(**self._processor(images=image, return_tensors="pt").to(self._model.device))
        (found,) = self._processor.post_process_object_detection(outputs, self._threshold, [image.size[::-1]])
        names = [self._categories.get(label, "") for label in found["labels"].tolist()]
        return _surest(_detections(image, names, found["scores"], found["boxes"]))


class OpenDetector:
    vocabulary: frozenset[str] | None = None

    def __init__(self, model: Any, processor: Any, origin: str, threshold: float) -> None:
        self.origin, self._model, self._processor, self._threshold = origin, model.eval(), processor, threshold

    @running("detector")
    @torch.inference_mode()
    def detect(self, image: Image.Image, categories: Sequence[str]) -> list[Detection]:
        kind = self._model.config.model_type
        # OWLv2 pads an image to a square, and its boxes are fractions of that.
        frame = (max(image.size),) * 2 if kind == "owlv2" else image.size
        ask, at_once = (self._ask_owl, len(categories)) if kind.startswith("owl") else (self._ask_dino, _NAMES_AT_ONCE)
        found: list[Detection] = []
        for start in range(0, len(categories), at_once):
            some = categories[start : start + at_once]
            chances, boxes = ask(image, [_SPOKEN.get(category, category) for category in some])
            scores, labels = chances.max(-1)
            sure = scores > self._threshold
            centres, sizes = (boxes[sure].cpu() * torch.tensor(frame).repeat(2)).chunk(2, -1)
            corners = torch.cat([centres - sizes / 2, centres + sizes / 2], -1)
            found += _detections(image, [some[label] for label in labels[sure].tolist()], scores[sure], corners)
        return _surest(iter(found))

    def _ask_owl(self, image: Image.Image, names: Sequence[str]) -> tuple[Tensor, Tensor]:
        """The chance of each name for each box, and the boxes as centres and sizes."""
        texts = [[f"a photo of a {name}" for name in names]]
        inputs = self._processor(images=image, text=texts, truncation=True, return_tensors="pt")
        outputs = self._model(**inputs.to(self._model.device))
        return outputs.logits[0].sigmoid(), outputs.pred_boxes[0]

    def _ask_dino(self, image: Image.Image, names: Sequence[str]) -> tuple[Tensor, Tensor]:
        """A box gets the name that holds its likeliest token. Decoding the tokens would splice two names together."""
        text = " ".join(f"{name.replace('.', ' ')}." for name in names)
        inputs = self._processor(images=image, text=text, return_tensors="pt").to(self._model.device)
        outputs = self._model(**inputs)
        tokens = inputs["input_ids"][0, : outputs.logits.shape[-1]]
        stops = tokens == self._processor.tokenizer.convert_tokens_to_ids(".")
        owners = stops.cumsum(0).masked_fill(stops, -1)
        owners[0] = -1
        chances = outputs.logits[0, :, : len(tokens)].sigmoid()
        by_name = [(chances * (owners == place)).amax(-1) for place in range(len(names))]
        return torch.stack(by_name, -1), outputs.pred_boxes[0]


def _closed_model(checkpoint: Checkpoint) -> Any:
    config = checkpoint.config
    backbone = getattr(config, "backbone_config", None)
    depths = _TIMM_DEPTHS.get(getattr(backbone, "backbone", ""))
    if config.model_type != "detr" or depths is None or config.dilation:
        return checkpoint.model(transformers.AutoModelForObjectDetection)
    config.backbone_config = transformers.AutoConfig.for_model("resnet", depths=depths, out_features=["stage4"])
    with quietly():  # it would list timm's unused batch counters
        return checkpoint.model(transformers.AutoModelForObjectDetection, key_mapping=_FROM_TIMM)


def _detections(image: Image.Image, names: Sequence[str], scores: Tensor, corners: Tensor) -> Iterator[Detection]:
    inside = corners.double().cpu().numpy().clip(0, np.tile(image.size, 2))
    for name, score, box in zip(names, scores.tolist(), inside, strict=True):
        if name and (box[2:] - box[:2] >= 1).all():
            yield Detection(name, score, tuple(box.tolist()))


def _surest(detections: Iterator[Detection]) -> list[Detection]:
    return sorted(detections, key=lambda each: -each.score)[:_MOST_DETECTIONS]
