"""Choose the next tokens, each row by its own settings and its own random numbers."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from mircaps_build.engines.interface import Reply, Sampling
from mircaps_build.engines.job_queue import failure

# Sorting a whole vocabulary for every row would take as long as the model itself.
CANDIDATES = 64
NOT_A_NUMBER = -1
OVERFLOW = failure("the model's output was not a number; try the dtype bfloat16 or float32")


class Sampler:
    def __init__(self, sampling: Sampling) -> None:
        self.sampling = sampling
        self.draw = random.Random(sampling.seed).random if sampling.temperature > 0 else None


def choose_tokens(logits: Tensor, samplers: Sequence[Sampler]) -> Tensor:
    """One token for each row of `logits`, or NOT_A_NUMBER."""
    best, chosen = logits.max(-1)
    drawn = {
        row: (sampler.sampling.temperature, sampler.sampling.top_p, sampler.draw())
        for row, sampler in enumerate(samplers)
        if sampler.draw
    }
    if drawn:
        rows = torch.tensor(list(drawn)).to(logits.device, non_blocking=True)
        settings = torch.tensor(list(drawn.values())).to(logits.device, non_blocking=True)
        temperature, top_p, draw = settings.chunk(3, 1)
        scores, tokens = logits[rows].topk(min(CANDIDATES, logits.shape[-1]))
        chances = ((scores.float() - best[rows, None]) / temperature).softmax(-1)
        chances = chances * (chances.cumsum(-1) - chances < top_p)
        reach = chances.cumsum(-1)
        rank = (reach < draw * reach[:, -1:]).sum(-1, keepdim=True)
        chosen[rows] = tokens.gather(1, rank)[:, 0]
    return chosen.masked_fill(~best.isfinite(), NOT_A_NUMBER)


def log_odds(yes_logits: Tensor, no_logits: Tensor) -> Tensor:
    return yes_logits.float().logsumexp(-1) - no_logits.float().logsumexp(-1)


def verdict(odds: float) -> Reply:
    return Reply("Yes" if odds > 0 else "No", "stop", log_odds=odds) if odds == odds else OVERFLOW
