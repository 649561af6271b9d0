"""Run a model's own vision half, and catch what it would hand to its language model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mircaps_build.engines.local.families import Family
from mircaps_build.engines.local.linear import can_pack, speed_up
from mircaps_build.engines.local.tree import Table

_ONE_PER_TOKEN = ("input_ids", "attention_mask", "mm_token_type_ids")


class ImageStates(NamedTuple):
    states: Tensor  # [depth, token, channel], as `Decoder.read` takes them
    positions: Table | None  # None where they simply count the tokens


class _Handover(Exception):
    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments


def _interrupt(_module: Any, _args: Any, arguments: dict[str, Any]) -> None:
    raise _Handover(arguments)


class ImageEncoder:
    """Tiling, pixel shuffles, projectors and Qwen's positions stay transformers' code, whatever its version."""

    def __init__(self, model: Any, family: Family, *, quantized: bool = False) -> None:
        self._model, self._family = model.model, family
        self._device, self.dtype = model.device, model.dtype
        getattr(self._model, family.decoder).register_forward_pre_hook(_interrupt, with_kwargs=True)
        if can_pack(model.lm_head.weight):
            speed_up(getattr(self._model, family.vision), quantized=quantized)

    def encode(self, prefixes: Sequence[dict[str, Tensor]]) -> list[ImageStates]:
        # One image already keeps a CPU busy, and more would not fit in its cache.
        batches = [[prefix] for prefix in prefixes] if self._device.type == "cpu" else [prefixes]
        return [encoded for batch in batches for encoded in self._encode_together(batch)]

    def _encode_together(self, prefixes: Sequence[dict[str, Tensor]]) -> list[ImageStates]:
        """The prefixes go through as one long prompt with many images, which needs no padding."""
        inputs = {
            name: torch.cat(
                [prefix[name].to(self._device) for prefix in prefixes],
                1 if name in _ONE_PER_TOKEN else self._family.tile_axis,
            )
            for name in prefixes[0]
        }
        handed = self._run(inputs)
        states = handed["inputs_embeds"]
        if deeper := handed.get("deepstack_visual_embeds"):
            states = torch.cat([states, states.new_zeros(len(deeper), *states.shape[1:])])
            states[1:, handed["visual_pos_masks"][0]] = torch.stack(deeper)
        lengths = [prefix["input_ids"].shape[1] for prefix in prefixes]
        if handed.get("position_ids") is None:
            return [ImageStates(part, None) for part in states.split(lengths, 1)]
        positions = handed["position_ids"][-3:, 0].int().cpu().split(lengths, 1)
        return [
            ImageStates(part, (places - places[0, 0]).numpy())
            for part, places in zip(states.split(lengths, 1), positions, strict=True)
        ]

    def _run(self, inputs: dict[str, Tensor]) -> dict[str, Any]:
        try:
            self._model(**inputs, use_cache=False)
        except _Handover as handover:
            return handover.arguments
        raise AssertionError("the model never called its language model")
