"""Segment Anything: an image is encoded once, prompts go in batches, and a mask is enlarged only within its box."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from mircaps_build.checkpoints import Checkpoint, loading
from mircaps_build.engines.local.devices import choose_device, choose_dtype
from mircaps_build.engines.local.linear import Linear, attend_one_head, can_pack
from mircaps_build.perception import BoxMasks, ScoredMask
from mircaps_build.perception.loading import origin_of, running
from mircaps_build.runs.views import context_window
from mircaps_core import masks
from mircaps_core.boxes import Floats
from mircaps_core.masks import Rle

Logits = NDArray[np.float32]

_MEAN, _DEVIATION = np.array([[123.675, 116.28, 103.53], [58.395, 57.12, 57.375]], np.float32)
# Segment-everything keeps SAM's published thresholds. Specks, and masks of the whole frame, are no objects.
_LEAST_SCORE, _LEAST_STABILITY = 0.88, 0.95
_SHARES_OF_THE_FRAME = (0.003, 0.9)
_CLOSE_UP_CONTEXT = 0.25


def load_sam(name: str, device: str | None, dtype: str | None) -> "Sam":
    chosen = choose_device(device)
    precision = choose_dtype(dtype, chosen)
    checkpoint = Checkpoint(name)
    with loading(name, "a SAM model, such as facebook/sam-vit-base", "segmenter", "--segmenter"):
        if (kind := checkpoint.config.model_type) != "sam":
            raise ValueError(f"it is a {kind} model")
        model = checkpoint.model(transformers.SamModel, dtype=torch.float32)
        return Sam(model.to(chosen), origin_of(checkpoint), precision)


class Sam:
    def __init__(self, model: Any, origin: str, dtype: torch.dtype) -> None:
        self.origin, self.model, self.dtype = origin, model.eval(), dtype
        self.side: int = model.config.vision_config.image_size
        self.device: torch.device = model.device
        # A CPU is fastest on what fits in its cache.
        self.prompts_at_once, self.grid = (2, 16) if self.device.type == "cpu" else (64, 32)
        with torch.no_grad():
            self.positions = model.get_image_wide_positional_embeddings().to(dtype)
        # Prompts stay in 32 bits: 16 cannot tell neighbouring pixels apart.
        model.vision_encoder.to(dtype)
        model.mask_decoder.to(dtype)
        if can_pack(model.mask_decoder.iou_token.weight):
            speed_up(model.vision_encoder)

    @running("segmenter")
    @torch.inference_mode()
    def embed(self, image: Image.Image, size: Sequence[int]) -> "SamEmbedding":
        width, height = (max(1, int(side * self.side / max(image.size) + 0.5)) for side in image.size)
        pixels = np.zeros((1, self.side, self.side, 3), np.float32)
        resized = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR), np.float32)
        pixels[0, :height, :width] = (resized - _MEAN) / _DEVIATION
        features = self.model.get_image_embeddings(
            torch.from_numpy(pixels).permute(0, 3, 1, 2).to(self.device, self.dtype)
        )
        return SamEmbedding(self, features, image.size, (width / image.width, height / image.height), size)

    def for_boxes(self, image: Image.Image, size: Sequence[int]) -> BoxMasks:
        return CloseUps(self, image, size) if self.device.type == "cpu" else self.embed(image, size)


class CloseUps:
    """Encodes each box's crop at the size of one attention window, which takes a twentieth of a whole image's time."""

    def __init__(self, sam: Sam, image: Image.Image, size: Sequence[int]) -> None:
        self._sam, self._image, self._size = sam, image, size

    def from_boxes(self, corners: Floats) -> list[ScoredMask]:
        return list(map(self._mask, corners))

    def _mask(self, corners: Floats) -> ScoredMask:
        window = context_window([*corners[:2], *(corners[2:] - corners[:2])], self._image.size, _CLOSE_UP_CONTEXT)
        crop, side = self._image.crop(window), self._sam.side
        scale = side / crop.width, side / crop.height
        embedding = SamEmbedding(self._sam, self._features(crop), crop.size, scale, crop.size[::-1])
        ((mask, score),) = embedding.from_boxes(corners[None] - np.tile(window[:2], 2))
        return ScoredMask(masks.encode_window(masks.decode(mask), *window[:2], self._size), score)

    @running("segmenter")
    @torch.inference_mode()
    def _features(self, crop: Image.Image) -> Tensor:
        encoder, config = self._sam.model.vision_encoder, self._sam.model.config.vision_config
        resized = crop.resize((config.window_size * config.patch_size,) * 2, Image.Resampling.BICUBIC)
        pixels = torch.from_numpy((np.asarray(resized, np.float32) - _MEAN) / _DEVIATION).permute(2, 0, 1)[None]
        positions = nn.functional.adaptive_avg_pool2d(encoder.pos_embed.permute(0, 3, 1, 2), config.window_size)
        states = (encoder.patch_embed.projection(pixels.to(self._sam.dtype)) + positions).permute(0, 2, 3, 1)
        for layer in encoder.layers:
            states = layer(states)
        return nn.functional.interpolate(encoder.neck(states), self._sam.positions.shape[2:], mode="bilinear")


class SamEmbedding:
    def __init__(
        self, sam: Sam, features: Tensor, frame: tuple[int, int], scale: tuple[float, float], size: Sequence[int]
    ) -> None:
        self._sam, self._features, self._frame, self._size = sam, features, frame, size
        self._scale = np.array(scale)
        # From the image's pixels to the decoder's, which are four to each feature's side.
        self._to_logits = self._scale * 4 * features.shape[-1] / sam.side

    def from_boxes(self, corners: Floats) -> list[ScoredMask]:
        return self._within(None, corners)

    def from_points(self, points: Floats, corners: Floats) -> list[ScoredMask]:
        return self._within(points, corners)

    def everything(self, taken: Sequence[Rle]) -> list[ScoredMask]:
        """A mask at a point that is already covered would be suppressed as a part, so such points are not asked."""
        grid = self._sam.grid
        cells = np.random.default_rng(0).permutation(grid * grid)
        points = (np.column_stack(np.divmod(cells, grid)) + 0.5) / grid * self._frame
        pixels = points[:, 0].astype(np.int64) * self._size[0] + points[:, 1].astype(np.int64)
        open_points = np.ones(len(points), bool)
        found: list[ScoredMask] = []
        while True:
            for mask in taken:
                open_points &= np.searchsorted(masks.edges_of(mask), pixels, "right") % 2 == 0
            batch = np.flatnonzero(open_points)[: self._sam.prompts_at_once]
            if not len(batch):
                return found
            open_points[batch] = False
            new = [each for answer in self._decode(points[batch, None], None) for each in self._stable(*answer)]
            found, taken = found + new, [each.mask for each in new]

    def _within(self, points: Floats | None, corners: Floats) -> list[ScoredMask]:
        return [
            ScoredMask(self._enlarged(logits[0], box), float(scores[0]))
            for (logits, scores), box in zip(self._decode(points, corners), corners, strict=True)
        ]

    def _stable(self, logits: Logits, scores: Logits) -> Iterator[ScoredMask]:
        width, height = np.ceil(self._to_logits * self._frame).astype(int)
        for own, score in zip(logits, scores.tolist(), strict=True):
            seen = own[:height, :width]
            inside = seen > 0
            sized = _SHARES_OF_THE_FRAME[0] <= inside.mean() <= _SHARES_OF_THE_FRAME[1]
            if sized and score >= _LEAST_SCORE and (seen > 1).sum() >= _LEAST_STABILITY * (seen > -1).sum():
                columns, rows = np.flatnonzero(inside.any(axis=0)), np.flatnonzero(inside.any(axis=1))
                corners = np.array([columns[0] - 1, rows[0] - 1, columns[-1] + 2, rows[-1] + 2])
                yield ScoredMask(self._enlarged(own, corners / np.tile(self._to_logits, 2)), score)

    def _decode(self, points: Floats | None, corners: Floats | None) -> Iterator[tuple[Logits, Logits]]:
        """For each prompt, masks at low resolution and their scores: one for a box, and three for a bare point."""
        sam, count = self._sam, len(points if points is not None else corners if corners is not None else ())
        for start in range(0, count, sam.prompts_at_once):
            batch = slice(start, start + sam.prompts_at_once)
            with running("segmenter"), torch.inference_mode():
                spots = None if points is None else self._tensor(points[batch] * self._scale)
                boxes = None if corners is None else self._tensor(corners[batch] * np.tile(self._scale, 2))
                labels = None if spots is None else torch.ones(spots.shape[:-1], device=sam.device)
                sparse, dense = sam.model.prompt_encoder(spots, labels, boxes, None)
                logits, scores = sam.model.mask_decoder(
                    self._features,
                    sam.positions,
                    sparse.to(sam.dtype),
                    dense.to(sam.dtype),
                    multimask_output=boxes is None,
                )[:2]
            yield from zip(logits[0].float().cpu().numpy(), scores[0].float().cpu().numpy(), strict=True)

    def _tensor(self, values: Floats) -> Tensor:
        return torch.from_numpy(values.astype(np.float32))[None].to(self._sam.device)

    def _enlarged(self, logits: Logits, corners: Floats) -> Rle:
        """The mask at the image's resolution, cut to the whole pixels that the box touches."""
        left, top = (max(0, math.floor(value)) for value in corners[:2])
        right, bottom = (min(limit, math.ceil(value)) for value, limit in zip(corners[2:], self._frame, strict=True))
        if right <= left or bottom <= top:
            return masks.encode_window(np.zeros((0, 0), bool), 0, 0, self._size)
        part = np.minimum(np.array([left, top, right, bottom]) * np.tile(self._to_logits, 2), len(logits))
        window = Image.fromarray(logits).resize((right - left, bottom - top), Image.Resampling.BILINEAR, tuple(part))
        return masks.encode_window(np.asarray(window) > 0, left, top, self._size)


# The scores of this many queries stay in the cache.
_QUERIES_AT_ONCE = 128


def speed_up(encoder: Any) -> None:
    for layer in encoder.layers:
        layer.mlp.lin1, layer.mlp.lin2 = Linear(layer.mlp.lin1), Linear(layer.mlp.lin2)
        if layer.attn.use_rel_pos:
            layer.attn = FusedAttention(layer.attn)


class FusedAttention(nn.Module):
    """The bias is a term for the key's row plus one for its column. As further channels of the query, against a
    one-hot row and column in the key, both come out of the product that gives the scores."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.qkv, self.proj = Linear(attention.qkv), Linear(attention.proj)
        self._heads, self._scale = attention.num_attention_heads, attention.scale
        tables = attention.rel_pos_h.detach(), attention.rel_pos_w.detach()
        self._offsets = cache(lambda side: [attention.get_rel_pos(side, side, table) for table in tables])
        del attention.qkv, attention.proj  # or the weights would be kept twice

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, None]:
        windows, side, _, channels = hidden_states.shape
        query, key, value = (
            self.qkv(hidden_states).view(windows, side * side, 3, self._heads, -1).permute(2, 0, 3, 1, 4)
        )
        grid = query.unflatten(2, (side, side))
        by_row, by_column = self._offsets(side)
        rows = torch.einsum("bnhwc,hkc->bnhwk", grid, by_row).flatten(2, 3)
        columns = torch.einsum("bnhwc,wkc->bnhwk", grid, by_column).flatten(2, 3)
        query = torch.cat([query * self._scale, rows, columns], -1)
        one_hot = torch.eye(side, dtype=key.dtype)
        places = torch.cat([one_hot.repeat_interleave(side, 0), one_hot.repeat(side, 1)], 1)
        key = torch.cat([key, places.expand(windows, self._heads, -1, -1)], -1)
        attend = _attend_by_head if side * side > 4 * _QUERIES_AT_ONCE else _attend
        output = torch.stack([attend(*window) for window in zip(query, key, value, strict=True)])
        return self.proj(output.transpose(1, 2).reshape(windows, side, side, channels)), None


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return (query @ key.mT).softmax(-1) @ value


def _attend_by_head(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    heads = zip(query, key, value.mT.contiguous(), strict=True)
    return torch.stack(
        [torch.cat([attend_one_head(some, k, v) for some in q.split(_QUERIES_AT_ONCE)]) for q, k, v in heads]
    )
