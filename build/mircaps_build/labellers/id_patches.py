"""DRC's one new layer, which adds each object's id embedding to the vision patches under its mask."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

LAYER = "id_patches"
# Inputs with a row for each patch that an object touches: the patch, the object's token, and its mask there (0 to 255).
MARKS = ("id_places", "id_tokens", "id_cover")

# A convolution over all of a text embedding's channels would take 514 million weights in Qwen2.5-VL-3B.
_CHANNELS = 16


@dataclass(frozen=True)
class Layout:
    """`cut` turns one image's `pixel_values` into (patch, colour, pixel), in the order of `embedder`'s output."""

    embedder: str
    cut: Callable[[Tensor, int], Tensor]


def _cut_tiles(values: Tensor, side: int) -> Tensor:
    return values[0].unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 1, 4, 5).reshape(-1, 3, side * side)


def _first_frame(values: Tensor, side: int) -> Tensor:
    return values.reshape(len(values), 3, -1, side * side)[:, :, 0]


_SMOLVLM = Layout("vision_model.embeddings", _cut_tiles)
# Qwen's encoder sorts patches into windows only after `patch_embed`, so the ids are sorted with them.
LAYOUTS = {"idefics3": _SMOLVLM, "smolvlm": _SMOLVLM, "qwen2_5_vl": Layout("visual.patch_embed", _first_frame)}


class IdPatches(nn.Module):
    """A 1x1 convolution and a patch convolution over the id map. The second starts at zero.

    Both are linear and the map is empty outside the masks, so the map itself is never built.
    """

    def __init__(self, text_width: int, vision_width: int, side: int) -> None:
        super().__init__()
        self.narrow = nn.Parameter(torch.randn(_CHANNELS, text_width) / text_width**0.5)
        self.kernel = nn.Parameter(torch.zeros(vision_width, _CHANNELS, side, side))

    def forward(self, embeddings: Tensor, cover: Tensor) -> Tensor:
        ids = nn.functional.normalize(embeddings.to(self.narrow.dtype), dim=-1) * embeddings.shape[-1] ** 0.5
        # Adam moves all of a patch's weights alike, so without the division a step would grow with the patch's size.
        filled = (ids @ self.narrow.T)[:, :, None] * (cover[:, None].to(ids.dtype) / 255 / self.kernel.shape[-1])
        return nn.functional.linear(filled.flatten(1), self.kernel.flatten(1))


class Marking:
    """Gives `model` the new layer. Its `forward` then also takes `MARKS`; for `generate`, use `showing`."""

    def __init__(self, model: Any) -> None:
        self._model, config = model, model.config
        self._marks: list[Tensor] = []
        vision = config.vision_config
        layer = IdPatches(config.get_text_config().hidden_size, vision.hidden_size, vision.patch_size)
        model.add_module(LAYER, layer.to(model.device))
        model.model.register_forward_pre_hook(self._take_marks, with_kwargs=True)
        model.model.get_submodule(LAYOUTS[config.model_type].embedder).register_forward_hook(self._add_ids)

    @contextmanager
    def showing(self, inputs: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """Yields the other inputs."""
        self._marks = [inputs[name] for name in MARKS if name in inputs]
        try:
            yield {name: tensor for name, tensor in inputs.items() if name not in MARKS}
        finally:
            self._marks = []

    def _take_marks(self, _: nn.Module, args: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self._marks = [inputs.pop(name) for name in MARKS if name in inputs] or self._marks
        return args, inputs

    def _add_ids(self, _: nn.Module, __: Any, patches: Tensor) -> Tensor:
        if not self._marks:
            return patches
        (places, tokens, cover), self._marks = self._marks, []
        ids = getattr(self._model, LAYER)(self._model.get_input_embeddings()(tokens), cover)
        return patches.flatten(0, -2).index_add(0, places, ids.to(patches.dtype)).view_as(patches)
