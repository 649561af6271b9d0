"""BERTScore (Zhang et al., 2020) with its authors' defaults, and GLaMM's similarity of phrases."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.functional import normalize

from mircaps_build.checkpoints import Checkpoint, loading, quietly
from mircaps_build.engines.local.devices import choose_device
from mircaps_core.boxes import Floats
from mircaps_core.progress import progress

# The layers that BERTScore's authors found to agree best with people. Other models use their last.
_LAYERS = {"roberta-large": 17, "roberta-base": 10, "bert-base-uncased": 9, "distilbert-base-uncased": 5}
_MOST_TOKENS, _TOKENS_PER_BATCH, _ITEMS_AT_ONCE = 512, 4096, 256


class TextEncoder:
    def __init__(self, name: str, device: str | None, *, tuned_layer: bool) -> None:
        self._device = choose_device(device)
        checkpoint = Checkpoint(name)
        with loading(name, "a BERT-like model", "text model", "--text-model"), quietly():
            config = checkpoint.config
            if tuned_layer:
                config.num_hidden_layers = _LAYERS.get(name.rpartition("/")[2], config.num_hidden_layers)
            self._tokenizer = checkpoint.load(transformers.AutoTokenizer)
            self._model = checkpoint.model(transformers.AutoModel, dtype=torch.float32).to(self._device)
        # RoBERTa spells a word differently at the start of a text.
        self._prefix = " " if config.model_type == "roberta" else ""
        self.layer: int = config.num_hidden_layers

    @torch.inference_mode()
    def states(self, texts: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        """Each different text with a vector for each of its tokens, the start and end marks included."""
        distinct = list(dict.fromkeys(texts))
        if not distinct:
            return
        spelt = [text.strip() and self._prefix + text.strip() for text in distinct]
        tokens = self._tokenizer(spelt, truncation=True, max_length=_MOST_TOKENS, split_special_tokens=True).input_ids
        waiting = sorted(range(len(distinct)), key=lambda at: -len(tokens[at]))
        while waiting:
            size = max(1, _TOKENS_PER_BATCH // len(tokens[waiting[0]]))
            batch, waiting = waiting[:size], waiting[size:]
            inputs = self._tokenizer.pad({"input_ids": [tokens[at] for at in batch]}, return_tensors="pt")
            states = self._model(**inputs.to(self._device)).last_hidden_state.cpu()
            yield from ((distinct[at], own[: len(tokens[at])]) for at, own in zip(batch, states, strict=True))


def bert_scores(encoder: TextEncoder, systems: Sequence[Sequence[str]], references: Sequence[Sequence[str]]) -> Floats:
    """For each system, each candidate's F1 against its best reference, with no weighting or rescaling."""
    scores = np.zeros((len(systems), len(references)))
    with progress("BERTScore", len(references)) as advance:
        for start in range(0, len(references), _ITEMS_AT_ONCE):
            some = range(start, min(start + _ITEMS_AT_ONCE, len(references)))
            texts = [text for at in some for text in (*(system[at] for system in systems), *references[at])]
            vectors = {text: normalize(states, dim=1) for text, states in encoder.states(texts)}
            for row, system in zip(scores, systems, strict=True):
                row[some] = [max(_f1(vectors[system[at]], vectors[text]) for text in references[at]) for at in some]
            advance(len(some))
    return scores


def _f1(candidate: Tensor, reference: Tensor) -> float:
    if min(len(candidate), len(reference)) <= 2:
        return 0.0
    cosines = (candidate @ reference.T).numpy()
    precision, recall = cosines[1:-1].max(axis=1).mean(), cosines[:, 1:-1].max(axis=0).mean()
    return float(2 * precision * recall / (precision + recall))


def phrase_similarities(encoder: TextEncoder, pairs: Sequence[tuple[str, str]]) -> list[float]:
    """The cosine between the means of two phrases' token vectors."""
    texts = [text for pair in pairs for text in pair]
    vectors = {text: normalize(states.mean(0), dim=0) for text, states in encoder.states(texts)}
    return [float(vectors[one] @ vectors[other]) for one, other in pairs]
