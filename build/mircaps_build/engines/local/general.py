"""Any image-text-to-text model, through batched `generate`. Each request pays for its image again."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

from mircaps_build.engines.interface import GREEDY, Ask, EngineInfo, Job, Reply, Request, T
from mircaps_build.engines.job_queue import Conversation, JobQueue
from mircaps_build.engines.local.chat import ChatFormat
from mircaps_build.engines.local.devices import NO_MEMORY, is_out_of_memory, release_memory
from mircaps_build.engines.local.sampling import NOT_A_NUMBER, OVERFLOW, Sampler, choose_tokens, log_odds, verdict

_Row = tuple[Image.Image, Ask]

# A model's own defaults would make its answers differ from the sampling that is recorded with them.
_NO_MODEL_DEFAULTS = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
_ROWS_PER_IMAGE = 8


class GeneralEngine:
    def __init__(self, model: Any, chat: ChatFormat, info: EngineInfo, images: int | None) -> None:
        self.info, self._model, self.chat = info, model, chat
        self._images = images or (8 if model.device.type == "cuda" else 2)
        self.batch_rows = self._images * _ROWS_PER_IMAGE

    def run(self, jobs: Iterable[Job[T]]) -> Iterator[T]:
        with JobQueue(jobs, self.chat.fit, ahead=self._images) as queue:
            active: list[Conversation[Image.Image]] = []
            while active or not queue.exhausted:
                while len(active) < self._images and (conversation := queue.take()):
                    active.append(conversation)
                replies = iter(self._answer([(each.image, ask) for each in active for ask in each.asks]))
                for each in active:
                    queue.answer(each, [next(replies) for _ in each.asks])
                active = [each for each in active if each.asks]
                yield from queue.results()

    def _answer(self, rows: list[_Row]) -> list[Reply]:
        alike: dict[object, list[int]] = {}
        for index, (image, ask) in enumerate(rows):
            # Without a template there may be no way to pad, so only equal prompts go together.
            prompt = None if self.info.forces_answer_start else ask.prompt
            alike.setdefault((type(ask), prompt, repr(self.chat.image_options(image))), []).append(index)
        replies: dict[int, Reply] = {}
        for indices in alike.values():
            replies.update(zip(indices, self._in_batches([rows[index] for index in indices]), strict=True))
        return [replies[index] for index in range(len(rows))]

    def _in_batches(self, rows: list[_Row]) -> list[Reply]:
        replies: list[Reply] = []
        while batch := rows[len(replies) : len(replies) + self.batch_rows]:
            try:
                replies += self._generate(batch)
                continue
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            release_memory(self._model.device)
            if len(batch) > 1:
                self.batch_rows = len(batch) // 2
            else:
                replies.append(NO_MEMORY)
                self.batch_rows = self._images * _ROWS_PER_IMAGE
        return replies

    def _generate(self, rows: list[_Row]) -> list[Reply]:
        asks = [ask for _, ask in rows]
        inputs = self.chat.inputs([image for image, _ in rows], asks)
        if refusals := [refusal for ask in asks if (refusal := self.chat.refusal(inputs["input_ids"].shape[1], ask))]:
            return refusals if len(rows) == 1 else [reply for row in rows for reply in self._generate([row])]
        writer = _RowDecoder(self.chat, asks)
        with torch.inference_mode():
            self._model.generate(
                **inputs.to(self._model.device, self._model.dtype),
                **_NO_MODEL_DEFAULTS,
                max_new_tokens=max(ask.max_new_tokens if isinstance(ask, Request) else 1 for ask in asks),
                logits_processor=transformers.LogitsProcessorList([writer.choose]),
                stopping_criteria=transformers.StoppingCriteriaList([writer.finished]),
            )
        return [writer.replies[index] for index in range(len(asks))]


class _RowDecoder:
    """Takes the choice of tokens and the decision to stop away from `generate`, to make them row by row."""

    def __init__(self, chat: ChatFormat, asks: list[Ask]) -> None:
        self._chat, self._asks = chat, asks
        self._samplers = [Sampler(ask.sampling if isinstance(ask, Request) else GREEDY) for ask in asks]
        self._written: list[list[int]] = [[] for _ in asks]
        self.replies: dict[int, Reply] = {}

    def choose(self, _tokens: Tensor, logits: Tensor) -> Tensor:
        chosen = choose_tokens(logits, self._samplers)
        for index, (ask, token) in enumerate(zip(self._asks, chosen.tolist(), strict=True)):
            if index not in self.replies and (reply := self._reply(ask, self._written[index], token, logits[index])):
                self.replies[index] = reply
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen.clamp(min=0)[:, None], 0)

    def finished(self, tokens: Tensor, _logits: Tensor, **_: Any) -> Tensor:
        return torch.tensor([index in self.replies for index in range(len(tokens))], device=tokens.device)

    def _reply(self, ask: Ask, written: list[int], token: int, logits: Tensor) -> Reply | None:
        if not isinstance(ask, Request):
            return verdict(log_odds(logits[self._chat.yes_tokens], logits[self._chat.no_tokens]).item())
        if token == NOT_A_NUMBER:
            return OVERFLOW
        written.append(token)
        return self._chat.finished_reply(ask, written)
