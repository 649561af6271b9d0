"""Matrix products with fixed weights."""

from typing import Any

import torch
from torch import Tensor, nn

from mircaps_build.engines.local.devices import cpu_has_bfloat16

_USUAL_ROWS = 256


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


def attend_one_head(query: Tensor, key: Tensor, transposed_value: Tensor) -> Tensor:
    """Attention on oneDNN, for a query that is scaled already."""
    return _product(_product(query, key).softmax(-1), transposed_value)


def _product(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none", variant: str = ""
) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], variant)  # type: ignore[no-any-return]


def can_pack(weight: Tensor) -> bool:
    on_x86 = weight.is_cpu and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    supported = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and cpu_has_bfloat16())
    return bool(on_x86 and supported and torch.backends.mkldnn.is_available())  # type: ignore[no-untyped-call]
