"""Move a vision encoder's products onto oneDNN. On a CPU, the encoder is half of an image's time."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from mircaps_build.engines.local.linear import Linear, attend_one_head

_ATTENTION = "mircaps_onednn"
_FUSED_ACTIVATIONS = {"gelu": ("gelu", "none"), "gelu_pytorch_tanh": ("gelu", "tanh")}
# Below, a call for each head costs more than it saves; above, one head's scores no longer fit in the cache.
_TOKENS_WORTH_IT = range(512, 2049)


def speed_up(vision: Any) -> None:
    activation = _FUSED_ACTIVATIONS.get(vision.config.hidden_act)
    for module in list(vision.modules()):
        if activation and hasattr(module, "fc1") and hasattr(module, "activation_fn"):
            module.fc1, module.activation_fn = Linear(module.fc1, activation=activation), nn.Identity()
        for name, child in module.named_children():
            if type(child) is nn.Linear:
                setattr(module, name, Linear(child))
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
