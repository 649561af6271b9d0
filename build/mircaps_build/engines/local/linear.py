"""Matrix products with fixed weights, and a vision encoder moved onto them. On a CPU it is half of an image's time."""

import math
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from mircaps_build.engines.local.devices import cpu_has_bfloat16

_USUAL_ROWS = 256

_ATTENTION = "mircaps_onednn"
_FUSED_ACTIVATIONS = {"gelu": ("gelu", "none"), "gelu_pytorch_tanh": ("gelu", "tanh")}
# Below, a call for each head costs more than it saves; above, one head's scores no longer fit in the cache.
_TOKENS_WORTH_IT = range(512, 2049)
_SHIFT, _EXACT_SUMS = 48.0, (1e-30, 1e-5)


class Linear(nn.Module):
    """One or more `nn.Linear` over the same input, as one product.

    On a CPU the weights are laid out for oneDNN once. PyTorch would otherwise do so at every call, or use a BLAS that
    runs at half the speed on AMD processors. That is worth these private operators, which torch.compile itself emits.
    """

    def __init__(self, *parts: Any, activation: tuple[str, str] | None = None) -> None:
        super().__init__()
        weight = torch.cat([part.weight for part in parts]) if len(parts) > 1 else parts[0].weight.detach()
        self._bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
        self._packed = can_pack(weight)
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS) if self._packed else weight
        self._activation, self._variant = activation or ("none", "")

    def forward(self, x: Tensor) -> Tensor:
        if not self._packed:
            return nn.functional.linear(x, self._weight, self._bias)
        return _product(x, self._weight, self._bias, self._activation, self._variant)


class QuantizedLinear(nn.Module):
    """`Linear` in 8 bits, at twice the speed. Weights are scaled by output, and each input by its own range."""

    def __init__(self, part: Any, activation: tuple[str, str] | None = None) -> None:
        super().__init__()
        weight = part.weight.detach().float()
        # Without VNNI, two products are added in 16 bits, which weights of a full 8 would overflow.
        largest = 127 if torch.cpu._is_vnni_supported() else 63
        self._scales = weight.abs().amax(1).clamp_min(1e-12) / largest
        self._zeros = torch.zeros(len(weight), dtype=torch.long)
        integers = (weight / self._scales[:, None]).round_().to(torch.int8)
        self._weight = torch.ops.onednn.qlinear_prepack(integers, [_USUAL_ROWS, weight.shape[1]])
        self._bias = None if part.bias is None else part.bias.detach().float()
        self._activation, self._variant = activation or ("none", "")

    def forward(self, x: Tensor) -> Tensor:
        low, high = (float(bound) for bound in x.aminmax())
        if not math.isfinite(high - low):
            return x.new_full((*x.shape[:-1], len(self._scales)), math.nan)
        scale = (max(high, 0) - min(low, 0)) / 253 or 1.0
        zero = round(-min(low, 0) / scale) + 1
        # Unsigned: for signed inputs, oneDNN falls back on a kernel that is thousands of times slower.
        integers = torch.add(torch.tensor([zero + 0.5]), x, alpha=1 / scale).to(torch.uint8)
        weights = (self._weight, self._scales, self._zeros, self._bias)
        return torch.ops.onednn.qlinear_pointwise(  # type: ignore[no-any-return]
            integers, scale, zero, *weights, 1.0, 0, x.dtype, self._activation, [], self._variant
        )


def attend_one_head(query: Tensor, key: Tensor, transposed_value: Tensor) -> Tensor:
    """Attention on oneDNN, for a query that is scaled already.

    Far below zero a sigmoid is the exponential, and oneDNN applies it as the product comes out. That saves softmax's
    passes over the scores. Where a row's scores are too high or too low for it, its sum tells.
    """
    weights = _product(query, key, key.new_full((len(key),), -_SHIFT), "sigmoid")
    sums = weights.sum(-1, keepdim=True)
    lowest, highest = sums.aminmax()
    if _EXACT_SUMS[0] < float(lowest) and float(highest) < _EXACT_SUMS[1]:
        return _product(weights, transposed_value).div_(sums)
    return _product(_product(query, key).softmax(-1), transposed_value)


def _product(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none", variant: str = ""
) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], variant)  # type: ignore[no-any-return]


def can_pack(weight: Tensor) -> bool:
    on_x86 = weight.is_cpu and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    supported = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and cpu_has_bfloat16())
    return bool(on_x86 and supported and torch.backends.mkldnn.is_available())  # type: ignore[no-untyped-call]


def can_quantize(device: torch.device) -> bool:
    return device.type == "cpu" and can_pack(torch.empty(0))


def speed_up(vision: Any, *, quantized: bool = False) -> None:
    activation = _FUSED_ACTIVATIONS.get(vision.config.hidden_act)
    product = QuantizedLinear if quantized else Linear
    for module in list(vision.modules()):
        if activation and hasattr(module, "fc1") and hasattr(module, "activation_fn"):
            module.fc1, module.activation_fn = product(module.fc1, activation=activation), nn.Identity()
        if isinstance(module, nn.Conv2d):  # or the patches come out transposed, and every layer has to copy them
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
        for name, child in module.named_children():
            if type(child) is nn.Linear:
                # A few of the inputs of `fc2` are a hundred times the rest, which 8 bits would round to nothing.
                setattr(module, name, Linear(child) if name == "fc2" else product(child))
    transformers.AttentionInterface.register(_ATTENTION, attention)
    transformers.AttentionMaskInterface.register(_ATTENTION, sdpa_mask)
    vision.config._attn_implementation = _ATTENTION


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    **options: Any,
) -> Any:
    """Head by head. PyTorch's fused kernel takes twice as long here, as it uses neither oneDNN nor 16-bit products."""
    if attention_mask is not None or query.shape[2] not in _TOKENS_WORTH_IT:
        return sdpa_attention_forward(module, query, key, value, attention_mask, scaling=scaling, **options)

    tiles = zip((query * scaling).contiguous(), key.contiguous(), value.mT.contiguous(), strict=True)
    return torch.stack([torch.stack(list(map(attend_one_head, *tile)), 1) for tile in tiles]), None
