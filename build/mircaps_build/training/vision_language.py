"""Batches for captioners, tokenised just as they are when the model is asked."""

from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor

from mircaps_build.checkpoints import Checkpoint, loading
from mircaps_build.engines import Request
from mircaps_build.engines.local.chat import ChatFormat
from mircaps_build.engines.local.loading import processor_class
from mircaps_build.training.examples import CaptionExample
from mircaps_build.training.fitting import Learner
from mircaps_core.errors import MircapsError

Inputs = dict[str, Tensor]

IGNORED = -100
VISION_ENCODERS = ("vision_model", "vision_tower", "visual.")
# These only continue a text, so they are given no prompt.
UNPROMPTED = ("blip", "blip-2")

_MOST_BLIP_TOKENS = 512


class Encoding(Protocol):
    def __call__(self, example: CaptionExample) -> Inputs:
        """A batch of one, with `labels`."""


def load_captioner(name: str, dtype: torch.dtype, max_pixels: int | None, *, train_vision: bool) -> Learner:
    model, processor = load_model(name, dtype)
    is_blip = model.config.model_type in UNPROMPTED
    encode = BlipEncoding(model, processor) if is_blip else ChatEncoding(model, processor, max_pixels)
    collate = partial(_collate, encode, processor.tokenizer.pad_token_id or 0)
    return Learner(model, processor, collate, frozen=() if train_vision else VISION_ENCODERS)


def load_model(name: str, dtype: torch.dtype) -> tuple[Any, Any]:
    """A captioner and its processor."""
    with loading(name, "SmolVLM, BLIP, BLIP-2, Qwen-VL or another chat model that transformers runs by itself"):
        checkpoint = Checkpoint(name)
        config = checkpoint.config
        processor = checkpoint.load(processor_class(config))
        if config.is_encoder_decoder or not (
            config.model_type in UNPROMPTED or getattr(processor, "chat_template", None)
        ):
            raise ValueError("it is an encoder-decoder, or has no chat template")
        return checkpoint.model(transformers.AutoModelForImageTextToText, dtype=dtype), processor


def padded(examples: Sequence[Inputs], pad_token: int) -> Inputs:
    """One batch. Tokens are padded on the right; an image with fewer tiles gets blank ones, which models skip."""
    batch = {}
    for name in examples[0]:
        tensors = [example[name] for example in examples]
        filler = {"input_ids": pad_token, "labels": IGNORED}.get(name, 0)
        shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
        whole = [tensor.new_full((len(tensor), *shape), filler) for tensor in tensors]
        for frame, tensor in zip(whole, tensors, strict=True):
            frame[tuple(map(slice, tensor.shape))] = tensor
        batch[name] = torch.cat(whole)
    return batch


class ChatEncoding:
    def __init__(self, model: Any, processor: Any, max_pixels: int | None) -> None:
        self._chat = ChatFormat(model, processor, max_pixels)
        turns = [{"role": role, "content": [{"type": "text", "text": "x"}]} for role in ("user", "assistant")]
        tokens = processor.tokenizer.encode(processor.apply_chat_template(turns), add_special_tokens=False)
        ends = [token for token in tokens if token in self._chat.end_tokens]
        self._end = ends[-1] if ends else processor.tokenizer.eos_token_id

    def __call__(self, example: CaptionExample) -> Inputs:
        chat, answered = self._chat, Request(example.prompt, answer_start=example.caption)
        inputs = dict(chat.inputs([chat.fit(example.image)], [answered]))
        asked, whole = chat.tokens_after_image(Request(example.prompt)), chat.tokens_after_image(answered)
        shared = sum(1 for _ in takewhile(bool, map(int.__eq__, asked, whole)))
        length = inputs["input_ids"].shape[1]
        if chat.context_length and length >= chat.context_length:
            raise MircapsError(
                f"An example takes {length:,} tokens, and the model's context holds {chat.context_length:,}. "
                "Lower --max-pixels, or choose another model."
            )
        for name, tensor in inputs.items():
            if name in ("input_ids", "attention_mask") or name.endswith("token_type_ids"):
                last = {"input_ids": self._end, "attention_mask": 1}.get(name, 0)
                inputs[name] = torch.cat([tensor, tensor.new_tensor([[last]])], dim=1)
        return _with_labels(inputs, length - len(whole) + shared)


class BlipEncoding:
    """Begins and ends a caption with the tokens at which `generate` does."""

    def __init__(self, model: Any, processor: Any) -> None:
        self._processor, config, text = processor, model.config, model.config.text_config
        if config.model_type == "blip":
            self._start, self._end = [text.bos_token_id], text.sep_token_id
        else:
            ends = model.generation_config.eos_token_id or text.eos_token_id
            self._start = [config.image_token_index] * config.num_query_tokens + [text.bos_token_id]
            self._end = ends[0] if isinstance(ends, list) else ends
        self._room = min(_MOST_BLIP_TOKENS, text.max_position_embeddings) - len(self._start) - 1

    def __call__(self, example: CaptionExample) -> Inputs:
        words = self._processor.tokenizer.encode(example.caption, add_special_tokens=False, split_special_tokens=True)
        # A caption that is cut has no end, or the model would learn to stop in mid-sentence.
        tokens = torch.tensor([[*self._start, *[*words, self._end][: self._room + 1]]])
        pixels = self._processor.image_processor(example.image, return_tensors="pt")["pixel_values"]
        inputs = {"pixel_values": pixels, "input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        return _with_labels(inputs, len(self._start))


def _with_labels(inputs: Inputs, answer_start: int) -> Inputs:
    labels = inputs["input_ids"].clone()
    labels[:, :answer_start] = IGNORED
    return inputs | {"labels": labels}


def _collate(encode: Encoding, pad_token: int, examples: Sequence[CaptionExample]) -> Inputs:
    return padded(list(map(encode, examples)), pad_token)
