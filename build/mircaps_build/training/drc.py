"""DRC: loading it, and describing objects with it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from mircaps_build.checkpoints import quietly
from mircaps_build.engines import Reply
from mircaps_build.engines.local.devices import NO_MEMORY, choose_device, choose_dtype, is_out_of_memory
from mircaps_build.engines.local.families import FAMILIES
from mircaps_build.engines.local.linear import can_pack, speed_up
from mircaps_build.training.drc_inputs import ID_TOKENS, LAYER, LAYOUTS, MOST_TOKENS_AN_OBJECT, Marking, RegionFormat
from mircaps_build.training.examples import Regions
from mircaps_build.training.fitting import Learner
from mircaps_build.training.vision_language import VISION_ENCODERS, load_model
from mircaps_core.errors import MircapsError


def load_drc(name: str, dtype: torch.dtype) -> tuple[Any, Any, Marking]:
    """A trained DRC, or a base model with the id tokens and with the new layer at zero."""
    trained = _stored_layer(Path(name))
    with quietly(bool(trained)):  # it would report the layer's weights as unexpected
        model, processor = load_model(name, dtype)
    if (kind := model.config.model_type) not in LAYOUTS:
        raise MircapsError(f"DRC is built on Qwen2.5-VL or SmolVLM, and {name} is {kind}. Give --model one of those.")
    _add_id_tokens(model, processor.tokenizer)
    marking = Marking(model)
    if trained:
        getattr(model, LAYER).load_state_dict(trained)
    return model, processor, marking


def drc_learner(
    name: str, dtype: torch.dtype, max_pixels: int | None, *, train_vision: bool, id_embedding: bool
) -> Learner:
    model, processor, _ = load_drc(name, dtype)
    collate = RegionFormat(model, processor, max_pixels, id_embedding=id_embedding).collate
    return Learner(model, processor, collate, frozen=() if train_vision else VISION_ENCODERS, in_full=(LAYER,))


class RegionCaptioner:
    """`batch` is the number of passes to give `describe` at once."""

    def __init__(self, directory: str, device: str | None, dtype: str | None, max_pixels: int | None) -> None:
        if not _stored_layer(Path(directory)):
            raise MircapsError(f"The DRC in {directory} lacks the weights of its layer {LAYER}. Train it again.")
        chosen = choose_device(device)
        self._model, processor, self._marking = load_drc(directory, choose_dtype(dtype, chosen))
        self._model.to(chosen).eval().requires_grad_(False)
        vision = getattr(self._model.model, FAMILIES[self._model.config.model_type].vision)
        if can_pack(next(vision.parameters())):
            speed_up(vision)
        self._format, self._tokenizer = RegionFormat(self._model, processor, max_pixels), processor.tokenizer
        self.device = chosen
        self.batch = 32 if chosen.type == "cuda" else 8

    def describe(self, passes: Sequence[Regions], most_tokens: int = MOST_TOKENS_AN_OBJECT) -> list[list[Reply]]:
        """A greedy reply for each object of each pass. Running out of memory halves the batch."""
        try:
            return self._generate(passes, most_tokens)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        if len(passes) == 1:
            return [[NO_MEMORY] * len(passes[0].names)]
        self.batch = half = len(passes) // 2
        return self.describe(passes[:half], most_tokens) + self.describe(passes[half:], most_tokens)

    @torch.inference_mode()
    def _generate(self, passes: Sequence[Regions], most_tokens: int) -> list[list[Reply]]:
        form, counts = self._format, [len(regions.names) for regions in passes]
        batch = form.batch([form.encode(regions, form.ids[: len(regions.names)]) for regions in passes])
        turns = _Turns(form, counts, most_tokens)
        # A description ends with the end token but the answer does not, so only `turns` may stop it.
        settings: Any = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "eos_token_id": None}
        with self._marking.showing({name: each.to(self._model.device) for name, each in batch.items()}) as inputs:
            self._model.generate(
                **inputs,
                **settings,
                max_new_tokens=max(counts) * (most_tokens + 1),
                pad_token_id=form.pad,
                logits_processor=[turns.force],
                stopping_criteria=[turns.read],
            )
        return [[self._reply(tokens) for tokens in row] for row in turns.said]

    def _reply(self, tokens: list[int]) -> Reply:
        text = self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return Reply(text.strip(), "stop" if tokens[-1] == self._format.end else "length")


class _Turns:
    """Gives each object its turn by forcing its token, so that none can be skipped, repeated or invented."""

    def __init__(self, form: RegionFormat, counts: Sequence[int], most_tokens: int) -> None:
        self._ids, self._end, self._counts, self._most = form.ids, form.end, counts, most_tokens
        self.said: list[list[list[int]]] = [[] for _ in counts]
        self._speaking = [False] * len(counts)

    def force(self, _: Tensor, scores: Tensor) -> Tensor:
        scores[:, self._ids] = -torch.inf
        for row, said in enumerate(self.said):
            if not self._speaking[row] and len(said) < self._counts[row]:
                scores[row, self._ids[len(said)]] = torch.inf
        return scores

    def read(self, tokens: Tensor, _: Any, **__: Any) -> Tensor:
        """Which rows are finished."""
        for row, (said, token) in enumerate(zip(self.said, tokens[:, -1].tolist(), strict=True)):
            if self._speaking[row]:
                said[-1].append(token)
                self._speaking[row] = token != self._end and len(said[-1]) < self._most
            elif len(said) < self._counts[row]:
                said.append([])
                self._speaking[row] = True
        rows = zip(self.said, self._counts, self._speaking, strict=True)
        return torch.tensor([len(said) == count and not busy for said, count, busy in rows], device=tokens.device)


def _add_id_tokens(model: Any, tokenizer: Any) -> None:
    """Their embeddings are random, at the scale of the others, so that they differ even if they are never trained."""
    known = len(tokenizer)
    if not tokenizer.add_tokens(list(ID_TOKENS), special_tokens=True):
        return
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    ids = tokenizer.convert_tokens_to_ids(list(ID_TOKENS))
    outputs, inputs = model.get_output_embeddings().weight.data, model.get_input_embeddings().weight.data
    outputs[ids] = outputs[:known].mean(0)
    inputs[ids] = inputs[:known].mean(0) + inputs[:known].std(0) * torch.randn_like(inputs[ids])


def _stored_layer(directory: Path) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for path in directory.glob("model*.safetensors"):
        file: Any = safe_open(path, "pt")
        names = file.keys()
        weights |= {name.rpartition(".")[2]: file.get_tensor(name) for name in names if LAYER in name.split(".")}
    return weights
