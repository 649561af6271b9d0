"""What the decoder does between its matrix products, in plain PyTorch, for any device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mircaps_build.engines.local.tree import FIRST, LAST, Table


class TreeSlice(NamedTuple):
    """The tokens `start` to `end` of one image's tree. `cache` is [layer, key or value, head, slot, channel]."""

    cache: Tensor
    table: Table
    start: int
    end: int


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    key_heads: int
    head_size: int
    epsilon: float

    @property
    def group(self) -> int:
        return self.heads // self.key_heads


class Operations:
    """Made for one step over `segments`, whose tokens lie one after another in every tensor."""

    def __init__(self, shape: Shape, segments: Sequence[TreeSlice], cos: Tensor, sin: Tensor) -> None:
        self.shape = shape
        half = shape.head_size // 2
        self._cos, self._signed_sin = cos[:, None], torch.cat([-sin[:, :half], sin[:, half:]], -1)[:, None]
        self._counts = [end - start for _, _, start, end in segments]
        self._new = [cache[:, :, :, start:end].unbind() for cache, _, start, end in segments]
        self._keys = [cache[:, :1, :, :end].unbind() for cache, _, _, end in segments]
        self._values = [cache[:, 1:, :, :end].unbind() for cache, _, _, end in segments]
        self._masks = [self._mask(segment) for segment in segments]

    def add_and_norm(self, stream: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        """Add `update` to `stream` in place, and return the sum's RMS norm."""
        if update is not None:
            stream += update
        return self._norm(stream, weight)

    def gate(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, -1)
        return functional.silu(gate).mul_(up)

    def attend(self, layer: int, qkv: Tensor, head_norms: Tensor | None) -> Tensor:
        """Store the new keys and values, and attend. `head_norms` has a weight for each query and key head."""
        shape, count = self.shape, len(qkv)
        heads = qkv.view(count, -1, shape.head_size)
        turned = heads[:, : shape.heads + shape.key_heads]
        normed = turned if head_norms is None else self._norm(turned, head_norms)
        torch.addcmul(normed * self._cos, normed.roll(shape.head_size // 2, -1), self._signed_sin, out=turned)
        new = heads[:, shape.heads :].view(count, 2, shape.key_heads, -1).permute(1, 2, 0, 3)
        # The query heads that share a key head are treated as more queries, so that no key is repeated.
        queries = heads[:, : shape.heads].view(count, shape.key_heads, shape.group, -1).transpose(0, 1).flatten(1, 2)
        outputs = []
        by_image = torch.split(queries[None], [count * shape.group for count in self._counts], 2)
        for index, (query, added) in enumerate(zip(by_image, torch.split(new, self._counts, 2), strict=True)):
            self._new[index][layer].copy_(added)
            keys, values = self._keys[index][layer], self._values[index][layer]
            outputs.append(functional.scaled_dot_product_attention(query, keys, values, self._masks[index]))
        return torch.cat(outputs, 2).view(shape.key_heads, count, -1).transpose(0, 1).reshape(count, -1)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        exact = x.float()
        scale = exact.square().mean(-1, keepdim=True).add_(self.shape.epsilon).rsqrt_()
        return (exact * scale).to(x.dtype).mul_(weight)

    def _mask(self, segment: TreeSlice) -> Tensor:
        cache, table, start, end = segment
        first, last = torch.from_numpy(table[[FIRST, LAST], :end])
        rows = first[start:, None]
        visible = ((first <= rows) & (rows <= last)).tril_(start)
        mask = torch.full(visible.shape, -torch.inf, dtype=cache.dtype).masked_fill_(visible, 0)
        return mask.to(cache.device).repeat_interleave(self.shape.group, 0)
