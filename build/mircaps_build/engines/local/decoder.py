"""The language model of every tuned family: a Llama or Qwen decoder over the trees of many images at once."""

import logging
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mircaps_build.engines.local.devices import is_out_of_memory
from mircaps_build.engines.local.linear import Linear
from mircaps_build.engines.local.operations import Operations, Shape, TreeSlice
from mircaps_build.engines.local.sampling import log_odds
from mircaps_build.engines.local.tree import POSITIONS, TOKEN

_PLAIN_DECODERS = ("llama", "qwen2", "qwen3")
_THREE_POSITION_DECODERS = ("qwen2_5_vl_text", "qwen3_vl_text")

_log = logging.getLogger(__name__)


def fits_decoder(language_model: Any) -> bool:
    """Experts, sliding windows, quantised weights and rotations that change with length are left to `generate`."""
    config = language_model.config
    return bool(
        config.model_type in _PLAIN_DECODERS + _THREE_POSITION_DECODERS
        and config.hidden_act == "silu"
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention"}
        and language_model.rotary_emb.rope_type not in ("dynamic", "longrope")
        and type(language_model.layers[0].mlp.down_proj) is torch.nn.Linear
    )


def fastest_operations(shape: Shape, device: torch.device) -> type[Operations]:
    """Triton comes with PyTorch's Linux builds for CUDA, and needs an Ampere card or later."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0) or find_spec("triton") is None:
        return Operations
    try:
        from mircaps_build.engines.local.kernels import KernelOperations, try_a_kernel

        try_a_kernel(device)
    except Exception as error:  # it builds its launcher with the machine's C compiler, which can fail in many ways
        if is_out_of_memory(error):
            raise
        _log.warning(
            "Triton cannot build its kernels here (%s), so the model runs several times slower. Install a C compiler "
            "and Python's headers; on Debian or Ubuntu: apt install gcc python%d.%d-dev",
            type(error).__name__,
            *sys.version_info[:2],
        )
        return Operations
    return KernelOperations if KernelOperations.fits(shape) else Operations


class _Layer:
    def __init__(self, layer: Any, shape: Shape) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.attention_norm = layer.input_layernorm.weight
        self.qkv = Linear(attention.q_proj, attention.k_proj, attention.v_proj).forward
        self.head_norms = None
        if hasattr(attention, "q_norm"):
            weights = [attention.q_norm.weight] * shape.heads + [attention.k_norm.weight] * shape.key_heads
            self.head_norms = torch.stack(weights)
        self.out = Linear(attention.o_proj).forward
        self.mlp_norm = layer.post_attention_layernorm.weight
        self.gate_and_up = Linear(mlp.gate_proj, mlp.up_proj).forward
        self.down = Linear(mlp.down_proj).forward


class Decoder:
    def __init__(self, language_model: Any, head: Any, yes_tokens: list[int], no_tokens: list[int]) -> None:
        """Takes the layers out of `language_model` one by one, so that the weights never exist twice."""
        config, layers = language_model.config, language_model.layers
        head_size = layers[0].self_attn.head_dim
        self.shape = Shape(
            len(layers), config.num_attention_heads, config.num_key_value_heads, head_size, config.rms_norm_eps
        )
        self._layers = [_Layer(layers.pop(0), self.shape) for _ in range(len(layers))]
        self._embeddings, self._norm = language_model.embed_tokens.weight, language_model.norm.weight
        self._rotation = language_model.rotary_emb
        self._three_positions = config.model_type in _THREE_POSITION_DECODERS
        self._yes, self._no = head.weight[yes_tokens].float(), head.weight[no_tokens].float()
        self.logits = Linear(head).forward
        self.device: torch.device = self._norm.device
        self.operations = fastest_operations(self.shape, self.device)
        size = self._norm.element_size()
        self.cache_bytes_per_token: int = len(self._layers) * 2 * self.shape.key_heads * head_size * size
        self.working_bytes_per_token: int = (4 * config.intermediate_size + 8 * config.hidden_size) * size

    def new_cache(self, slots: int) -> Tensor:
        shape = self.shape
        return self._norm.new_empty(shape.layers, 2, shape.key_heads, slots, shape.head_size)  # type: ignore[no-any-return]

    def read(self, segments: Sequence[TreeSlice], images: Sequence[tuple[int, Tensor]], wanted: list[int]) -> Tensor:
        """Read the segments' tokens, and return the final states of those numbered in `wanted`.

        Each of `images` is an offset and a tensor [depth, token, channel]. Depth 0 replaces the embeddings from the
        offset on, and depth n is added after n layers (Qwen3-VL's DeepStack).
        """
        columns = np.concatenate([table[:, start:end] for _, table, start, end in segments], 1)
        tokens = torch.from_numpy(columns).to(self.device)
        kept = torch.tensor(wanted, dtype=torch.long).to(self.device)
        stream = self._embeddings[tokens[TOKEN]]
        for offset, image in images:
            stream[offset : offset + image.shape[1]] = image[0]
        positions = tokens[POSITIONS, None].long()
        cos, sin = self._rotation(stream, positions if self._three_positions else positions[0])
        operations = self.operations(self.shape, segments, cos[0], sin[0])
        depth = len(images[0][1]) if images else 1
        update = None
        for index, layer in enumerate(self._layers):
            if 0 < index < depth:
                for offset, image in images:
                    stream[offset : offset + image.shape[1]] += image[index]
            normed = operations.add_and_norm(stream, update, layer.attention_norm)
            attended = operations.attend(index, layer.qkv(normed), layer.head_norms)
            if layer is self._layers[-1]:
                # Its keys and values are stored, and nothing else is needed of a token that predicts nothing.
                stream, attended = stream[kept], attended[kept]
                if not wanted:
                    return stream  # type: ignore[no-any-return]
            normed = operations.add_and_norm(stream, layer.out(attended), layer.mlp_norm)
            update = layer.down(operations.gate(layer.gate_and_up(normed)))
        return operations.add_and_norm(stream, update, self._norm)

    def log_odds(self, states: Tensor) -> Tensor:
        """In 32 bits: a 16-bit logit near 20 is rounded to an eighth, which would blur a calibrated threshold."""
        return log_odds(states.float() @ self._yes.T, states.float() @ self._no.T)
