# mypy: disable-error-code="import-not-found, import-untyped, no-untyped-def, untyped-decorator"
"""`Operations` as four Triton kernels, for CUDA. Triton reads annotations as code, so the kernels have only its own.

Each image's cache is a tensor of its own. The kernels find it by its distance from the step's first cache.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from mircaps_build.engines.local.operations import Operations, Shape, TreeSlice
from mircaps_build.engines.local.tree import FIRST, LAST

# Distances are given in units of this many elements, which also tells the compiler that wide loads are safe.
_ALIGNMENT = 16
_QUERIES_PER_BLOCK = 64
_KEYS_PER_PASS = 32
_GATE_BLOCK = 1024


@triton.jit
def _add_and_norm(stream, update, weight, out, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ADD: tl.constexpr):
    channel = tl.arange(0, BLOCK)
    inside, at = channel < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + channel
    x = tl.load(stream + at, inside, 0)
    if ADD:
        x += tl.load(update + at, inside, 0)
        tl.store(stream + at, x, inside)
    exact = x.to(tl.float32)
    scale = tl.rsqrt(tl.sum(exact * exact) / WIDTH + epsilon)
    tl.store(out + at, (exact * scale).to(x.dtype) * tl.load(weight + channel, inside), inside)


@triton.jit
def _gate(gate_and_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channel < WIDTH
    gate = tl.load(gate_and_up + token * 2 * WIDTH + channel, inside).to(tl.float32)
    up = tl.load(gate_and_up + token * 2 * WIDTH + WIDTH + channel, inside).to(tl.float32)
    tl.store(out + token * WIDTH + channel, gate * tl.sigmoid(gate) * up, inside)


@triton.jit(do_not_specialize=["layer"])
def _rotate_and_store(
    qkv, norms, cos, sin, caches, places, layer, epsilon,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    NORM: tl.constexpr, ALIGNMENT: tl.constexpr,
):  # fmt: skip
    """One token: norm and rotate its queries in place, and put its keys and values in its image's cache."""
    token = tl.program_id(0).to(tl.int64)
    head, channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, SIZE // 2)[None, :]
    inside, turned = head < HEADS + 2 * KEY_HEADS, head < HEADS + KEY_HEADS
    source = qkv + (token * (HEADS + 2 * KEY_HEADS) + head) * SIZE + channel
    low, high = tl.load(source, inside, 0).to(tl.float32), tl.load(source + SIZE // 2, inside, 0).to(tl.float32)
    a, b = low, high
    if NORM:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1) / SIZE + epsilon)[:, None]
        a *= scale * tl.load(norms + head * SIZE + channel, turned, 0)
        b *= scale * tl.load(norms + head * SIZE + SIZE // 2 + channel, turned, 0)
    c, s = tl.load(cos + token * SIZE + channel), tl.load(sin + token * SIZE + channel)
    low, high = tl.where(turned, a * c - b * s, low), tl.where(turned, b * c + a * s, high)
    tl.store(source, low, head < HEADS)
    tl.store(source + SIZE // 2, high, head < HEADS)
    cache = caches + tl.load(places + token * 3) * ALIGNMENT
    slots, slot = tl.load(places + token * 3 + 1), tl.load(places + token * 3 + 2)
    target = cache + ((layer * 2 * KEY_HEADS + head - HEADS) * slots + slot) * SIZE + channel
    tl.store(target, low, inside & (head >= HEADS))
    tl.store(target + SIZE // 2, high, inside & (head >= HEADS))


@triton.jit(do_not_specialize=["layer"])
def _attend(
    qkv, out, caches, blocks, firsts, lasts, layer, scale,
    GROUP: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
):  # fmt: skip
    """Flash attention of one block of an image's queries, over one key head of its tree."""
    block, key_head = blocks + tl.program_id(0) * 6, tl.program_id(1)
    cache, slots = caches + tl.load(block) * ALIGNMENT, tl.load(block + 1)
    start, end = tl.load(block + 2).to(tl.int32), tl.load(block + 3).to(tl.int32)
    first_token, tree = tl.load(block + 4), tl.load(block + 5)
    query, channel = tl.arange(0, QUERIES), tl.arange(0, SIZE)[None, :]
    slot, token, head = start + query // GROUP, first_token + query // GROUP, key_head * GROUP + query % GROUP
    real = slot < end
    q = tl.load(qkv + (token * (GROUP + 2) * KEY_HEADS + head)[:, None] * SIZE + channel, real[:, None], 0)
    row = tl.load(firsts + tree + slot, real, 0)[:, None]
    keys = cache + (layer * 2 * KEY_HEADS + key_head) * slots * SIZE
    values = keys + KEY_HEADS * slots * SIZE
    # Every query sees slot 0, so `peak` is finite after the first pass.
    peak, mass = tl.full([QUERIES], -float("inf"), tl.float32), tl.zeros([QUERIES], tl.float32)
    total = tl.zeros([QUERIES, SIZE], tl.float32)
    for begin in range(0, end, KEYS):
        key = begin + tl.arange(0, KEYS)
        stored = key < end
        k = tl.load(keys + key[:, None] * SIZE + channel, stored[:, None], 0)
        first, last = tl.load(firsts + tree + key, stored, 0), tl.load(lasts + tree + key, stored, -1)
        visible = (first[None, :] <= row) & (row <= last[None, :]) & (key[None, :] <= slot[:, None])
        scores = tl.where(visible, tl.dot(q, tl.trans(k), input_precision="ieee") * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        v = tl.load(values + key[:, None] * SIZE + channel, stored[:, None], 0)
        total = tl.dot(weights.to(v.dtype), v, total * fade[:, None], input_precision="ieee")
        peak, mass = new_peak, mass * fade + tl.sum(weights, 1)
    tl.store(out + (token * GROUP * KEY_HEADS + head)[:, None] * SIZE + channel, total / mass[:, None], real[:, None])


def try_a_kernel(device: torch.device) -> None:
    """Raises where Triton cannot build or launch one."""
    with torch.cuda.device(device):
        _gate[(1, 1)](torch.ones(2, device=device), torch.empty(1, device=device), 1, _GATE_BLOCK)


class KernelOperations(Operations):
    @staticmethod
    def fits(shape: Shape) -> bool:
        return shape.head_size in (16, 32, 64, 128) and shape.group <= _QUERIES_PER_BLOCK

    def __init__(self, shape: Shape, segments: Sequence[TreeSlice], cos: Tensor, sin: Tensor) -> None:
        self.shape, self._cos, self._sin = shape, cos.contiguous(), sin.contiguous()
        self._caches = segments[0].cache
        origin, unit = self._caches.data_ptr(), self._caches.element_size() * _ALIGNMENT
        tokens_per_block = _QUERIES_PER_BLOCK // shape.group
        images, blocks, token, tree = [], [], 0, 0
        for cache, _, start, end in segments:
            distance, slots = (cache.data_ptr() - origin) // unit, cache.shape[3]
            images.append((distance, slots, start - token))
            for begin in range(start, end, tokens_per_block):
                blocks.append((distance, slots, begin, min(end, begin + tokens_per_block), token + begin - start, tree))
            token, tree = token + end - start, tree + end
        places = np.repeat(np.array(images, np.int64), [end - start for _, _, start, end in segments], 0)
        places[:, 2] += np.arange(token)
        firsts, lasts = (np.concatenate([each.table[line, : each.end] for each in segments]) for line in (FIRST, LAST))
        self._places, self._blocks, self._firsts, self._lasts = (
            torch.from_numpy(array).to(cos.device, non_blocking=True)
            for array in (places, np.array(blocks, np.int64), firsts, lasts)
        )

    def add_and_norm(self, stream: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        out, width = torch.empty_like(stream), stream.shape[1]
        _add_and_norm[(len(stream),)](
            stream, stream if update is None else update, weight, out, self.shape.epsilon,
            width, triton.next_power_of_2(width), update is not None, num_warps=8,
        )  # fmt: skip
        return out

    def gate(self, gate_and_up: Tensor) -> Tensor:
        out = gate_and_up.new_empty(len(gate_and_up), gate_and_up.shape[1] // 2)
        _gate[(len(out), triton.cdiv(out.shape[1], _GATE_BLOCK))](gate_and_up, out, out.shape[1], _GATE_BLOCK)
        return out

    def attend(self, layer: int, qkv: Tensor, head_norms: Tensor | None) -> Tensor:
        shape, heads_per_block = self.shape, 16
        _rotate_and_store[(len(qkv), triton.cdiv(shape.heads + 2 * shape.key_heads, heads_per_block))](
            qkv, qkv if head_norms is None else head_norms, self._cos, self._sin, self._caches, self._places,
            layer, shape.epsilon,
            shape.heads, shape.key_heads, shape.head_size, heads_per_block, head_norms is not None, _ALIGNMENT,
        )  # fmt: skip
        out = qkv.new_empty(len(qkv), shape.heads * shape.head_size)
        scale, stages = math.log2(math.e) / math.sqrt(shape.head_size), 3 if qkv.element_size() == 2 else 2
        _attend[(len(self._blocks), shape.key_heads)](
            qkv, out, self._caches, self._blocks, self._firsts, self._lasts, layer, scale,
            shape.group, shape.key_heads, shape.head_size, _QUERIES_PER_BLOCK, _KEYS_PER_PASS, _ALIGNMENT,
            num_stages=stages,
        )  # fmt: skip
        return out
