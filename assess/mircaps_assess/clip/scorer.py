"""Scoring many captions of many images, each image encoded once."""

import gc
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from mircaps_assess.clip import ClipModel, ClipUnavailable
from mircaps_assess.clip.towers import ImageTower, TextTower
from mircaps_assess.pixels.memory import opened
from mircaps_build.checkpoints import Checkpoint, loading
from mircaps_build.engines.local.devices import choose_device
from mircaps_core.images.files import ImageFile
from mircaps_core.images.reading import BadImage, Pixels, as_rgb
from mircaps_core.parallel import thread_count

_BAND_PIXELS = 1 << 22
# A sliver one pixel wide would be blown up to gigabytes before its middle is cut out.
_LONGEST_RESIZED = 16_384

Shown = ImageFile | Image.Image | Pixels
Scores = NDArray[np.float32]
Tower = TypeVar("Tower")


@dataclass(frozen=True)
class Framing:
    """Resize the shorter side to `shortest`, then cut the middle `side` x `side`."""

    shortest: int
    side: int
    resample: Image.Resampling

    def __call__(self, rgb: Pixels) -> Pixels:
        height, width, _ = rgb.shape
        longest = int(self.shortest * max(height, width) / min(height, width))
        new_width, new_height = (self.shortest, longest) if width <= height else (longest, self.shortest)
        left, top = (new_width - self.side) // 2, (new_height - self.side) // 2
        if longest > _LONGEST_RESIZED:
            return self._middle(rgb, left * width / new_width, top * height / new_height)
        # Pillow resizes across and then down. Doing the first in bands gives the same without a copy of the image.
        narrow, rows = Image.new("RGB", (self.side, height)), max(1, _BAND_PIXELS // max(width, new_width))
        for start in range(0, height, rows):
            band = Image.fromarray(rgb[start : start + rows])
            narrow.paste(band.resize((new_width, band.height), self.resample), (-left, start))
        return np.asarray(narrow.resize((self.side, new_height), self.resample))[top : top + self.side].copy()

    def _middle(self, rgb: Pixels, left: float, top: float) -> Pixels:
        """The same to within two levels, from only the pixels that count."""
        extent = min(rgb.shape[:2]) * self.side / self.shortest
        margin = math.ceil(3 * max(1, extent / self.side))
        x, y = max(0, int(left) - margin), max(0, int(top) - margin)
        part = Image.fromarray(rgb[y : math.ceil(top + extent) + margin, x : math.ceil(left + extent) + margin])
        box = (left - x, top - y, min(left - x + extent, part.width), min(top - y + extent, part.height))
        return np.asarray(part.resize((self.side, self.side), self.resample, box))


class ClipScorer:
    """Computes in 32 bits on every device, so that scores can be compared and cached."""

    def __init__(self, model: ClipModel, device: str | None = None) -> None:
        self._device = choose_device(device)
        checkpoint = Checkpoint(model.name, model.revision)
        with loading(
            model.name, "a whole `CLIPModel` with its processor", "CLIP model", "--clip-model", ClipUnavailable
        ):
            config, processor = checkpoint.config, _processor(checkpoint)
            self._image_tower = _load_tower(ImageTower, checkpoint, self._device)
            self._text_tower = _load_tower(TextTower, checkpoint, self._device)
        images, vision = processor.image_processor, config.vision_config
        self._framing = Framing(images.size["shortest_edge"], vision.image_size, Image.Resampling(images.resample))
        self._mean, self._std = (
            255 * torch.tensor(values, device=self._device).view(3, 1, 1)
            for values in (images.image_mean, images.image_std)
        )
        self._tokenizer, self._most_tokens = processor.tokenizer, config.text_config.max_position_embeddings
        self._tokenizer.truncation_side = "right"
        self._images_per_step, self._tokens_per_batch = (64, 1024) if self._device.type == "cpu" else (256, 16_384)
        self._images_per_batch = max(1, self._tokens_per_batch // (vision.image_size // vision.patch_size) ** 2)

    def scores(self, subjects: Iterable[tuple[Shown, Sequence[str]]]) -> Iterator[Scores]:
        """For each image, in order, the score of each of its captions; NaN if it could not be read.

        A caption past the model's 77 tokens is cut before its end token, which is the one that CLIP reads.
        The CLIPScore of a set is `max(mean of the scores, 0)`.
        """
        waiting = iter(subjects)
        pool = ThreadPoolExecutor(thread_count())

        def next_step() -> list[tuple[Future[Pixels | None], Sequence[str]]]:
            step = islice(waiting, self._images_per_step)
            return [(pool.submit(self._framed, image), captions) for image, captions in step]

        try:
            step = next_step()
            while step:
                # The next images are decoded while the model works on these.
                current, step = step, next_step()
                yield from self._score([square.result() for square, _ in current], [own for _, own in current])
        finally:
            pool.shutdown(cancel_futures=True)

    def _framed(self, image: Shown) -> Pixels | None:
        if isinstance(image, Image.Image):
            return self._framing(np.asarray(as_rgb(image)))
        if not isinstance(image, ImageFile):
            return self._framing(image)
        try:
            with opened(str(image.path)) as rgb:
                return self._framing(image.visible(rgb))
        except (BadImage, OSError):
            return None

    @torch.inference_mode()
    def _score(self, squares: list[Pixels | None], captions: list[Sequence[str]]) -> list[Scores]:
        result = [np.full(len(own), np.nan, np.float32) for own in captions]
        usable = [(at, square) for at, square in enumerate(squares) if square is not None and len(captions[at])]
        if usable:
            texts = {text: row for row, text in enumerate(dict.fromkeys(t for at, _ in usable for t in captions[at]))}
            images = self._encode_images(np.stack([square for _, square in usable]))
            scores = (100 * images @ self._encode_texts(list(texts)).T).cpu().numpy()
            for row, (at, _) in zip(scores, usable, strict=True):
                result[at] = row[[texts[text] for text in captions[at]]]
        return result

    def _encode_images(self, squares: Pixels) -> Tensor:
        pixels = torch.from_numpy(squares).to(self._device).permute(0, 3, 1, 2)
        batches = torch.split(pixels, self._images_per_batch)
        return torch.cat([self._image_tower((batch - self._mean) / self._std) for batch in batches])

    def _encode_texts(self, texts: list[str]) -> Tensor:
        # A caption that spells out the end token stays text.
        rows = self._tokenizer(texts, truncation=True, max_length=self._most_tokens, split_special_tokens=True)
        tokens: list[list[int]] = rows["input_ids"]
        order = sorted(range(len(texts)), key=lambda at: -len(tokens[at]))
        vectors, start = [], 0
        while start < len(order):
            length = len(tokens[order[start]])
            batch = [tokens[at] for at in order[start : start + max(1, self._tokens_per_batch // length)]]
            padded = torch.tensor([row + [0] * (length - len(row)) for row in batch], device=self._device)
            vectors.append(self._text_tower(padded, torch.tensor([len(row) - 1 for row in batch], device=self._device)))
            start += len(batch)
        return torch.cat(vectors)[torch.tensor(order, device=self._device).argsort()]


def are_cut(model: ClipModel, captions: list[str]) -> list[bool]:
    """Whether each caption has more tokens than the model reads."""
    tokenizer, most = _tokenizer_of(model)
    # A token is at least a byte, and the start and end tokens come on top.
    long = [caption for caption in captions if len(caption) + 2 > most or not caption.isascii()]
    rows = tokenizer(long, truncation=True, max_length=most + 1, split_special_tokens=True)["input_ids"] if long else []
    cut = {caption for caption, tokens in zip(long, rows, strict=True) if len(tokens) > most}
    return [caption in cut for caption in captions]


@lru_cache(1)
def _tokenizer_of(model: ClipModel) -> tuple[Any, int]:
    checkpoint = Checkpoint(model.name, model.revision)
    with loading(model.name, "a `CLIPModel` with its processor", "CLIP model", "--clip-model", ClipUnavailable):
        return _processor(checkpoint).tokenizer, checkpoint.config.text_config.max_position_embeddings


def _processor(checkpoint: Checkpoint) -> Any:
    if (kind := checkpoint.config.model_type) != "clip":
        raise ValueError(f"it is a {kind} model")
    processor = checkpoint.load(transformers.CLIPProcessor)
    if not processor.image_processor.size.get("shortest_edge"):
        raise ValueError("its processor does not resize by the shorter side")
    # Without its files transformers makes up an empty tokenizer, and only warns.
    if len(processor.tokenizer) < 256:
        raise ValueError("its tokenizer files are missing")
    return processor


def _load_tower(kind: Callable[[Any], Tower], checkpoint: Checkpoint, device: torch.device) -> Tower:
    """The weights are mapped, not read, so loading them once for each tower keeps the other's out of memory."""
    tower = kind(checkpoint.model(transformers.CLIPModel).requires_grad_(False).to(device, torch.float32))
    gc.collect()
    return tower
