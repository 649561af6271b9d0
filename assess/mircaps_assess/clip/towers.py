"""CLIP's two encoders, rebuilt over the weights of a `transformers.CLIPModel` to do only what a score needs."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mircaps_build.engines.local.linear import Linear

_QUICK_GELU = 1.702


class _ClipLayer:
    def __init__(self, layer: Any, config: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._heads = config.num_attention_heads
        self._activation = mlp.activation_fn
        if config.hidden_act == "quick_gelu":
            # x * sigmoid(k * x) is silu(k * x) / k: one pass in place of three, with k moved into the weights.
            mlp = deepcopy(mlp)
            mlp.fc1.weight *= _QUICK_GELU
            mlp.fc1.bias *= _QUICK_GELU
            mlp.fc2.weight /= _QUICK_GELU
            self._activation = torch.nn.SiLU(inplace=True)
        self._before_attention, self._before_mlp = deepcopy(layer.layer_norm1), deepcopy(layer.layer_norm2)
        self._query_key_value = Linear(attention.q_proj, attention.k_proj, attention.v_proj)
        self._out, self._up, self._down = Linear(attention.out_proj), Linear(mlp.fc1), Linear(mlp.fc2)

    def __call__(self, states: Tensor, causal: bool, only: Tensor | None = None) -> Tensor:
        """With `only`, the result for that one position of each sequence."""
        batch, length, width = states.shape
        parts = self._query_key_value(self._before_attention(states)).view(batch, length, 3, self._heads, -1)
        query, key, value = parts.permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=causal)
        mixed = mixed.transpose(1, 2).reshape(batch, length, width)
        if only is not None:
            rows = torch.arange(batch, device=states.device)
            mixed, states = mixed[rows, only], states[rows, only]
        states = self._out(mixed).add_(states)
        result: Tensor = self._down(self._activation(self._up(self._before_mlp(states)))).add_(states)
        return result


class _Tower:
    """Keeps copies, so that the model and the file mapped behind it can be let go."""

    def __init__(self, tower: Any, config: Any, norm: Any, projection: Any) -> None:
        self._embeddings = deepcopy(tower.embeddings)
        self._layers = [_ClipLayer(layer, config) for layer in tower.encoder.layers]
        self._norm, self._projection = deepcopy(norm), deepcopy(projection)

    def _pooled(self, states: Tensor, at: Tensor, *, causal: bool) -> Tensor:
        for layer in self._layers[:-1]:
            states = layer(states, causal)
        return functional.normalize(self._projection(self._norm(self._layers[-1](states, causal, at))), dim=-1)


class ImageTower(_Tower):
    def __init__(self, model: Any) -> None:
        tower = model.vision_model
        super().__init__(tower, model.config.vision_config, tower.post_layernorm, model.visual_projection)
        self._first_norm = deepcopy(tower.pre_layrnorm)

    def __call__(self, pixels: Tensor) -> Tensor:
        """Unit vectors for a batch x 3 x side x side tensor of normalised pixels."""
        first = torch.zeros(len(pixels), dtype=torch.long, device=pixels.device)
        return self._pooled(self._first_norm(self._embeddings(pixels)), first, causal=False)


class TextTower(_Tower):
    def __init__(self, model: Any) -> None:
        tower = model.text_model
        super().__init__(tower, model.config.text_config, tower.final_layer_norm, model.text_projection)

    def __call__(self, tokens: Tensor, ends: Tensor) -> Tensor:
        """Unit vectors. No token sees those after it, so what pads a row beyond its end needs no mask."""
        return self._pooled(self._embeddings(tokens), ends, causal=True)
