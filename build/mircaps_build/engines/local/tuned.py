"""The tuned engine: each image is encoded once, and every step mixes whatever tokens the images have waiting."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from mircaps_build.engines.interface import IMAGES_ON_A_CPU, IMAGES_ON_CUDA, EngineInfo, Job, Reply, Request, T
from mircaps_build.engines.job_queue import Conversation, JobQueue
from mircaps_build.engines.local.chat import ChatFormat
from mircaps_build.engines.local.decoder import Decoder
from mircaps_build.engines.local.devices import NO_MEMORY, is_out_of_memory, release_memory, spare_memory
from mircaps_build.engines.local.encoder import ImageEncoder
from mircaps_build.engines.local.operations import TreeSlice
from mircaps_build.engines.local.sampling import NOT_A_NUMBER, OVERFLOW, choose_tokens, verdict
from mircaps_build.engines.local.tree import Row, Tree

Prefix = dict[str, Tensor]

# Caches come in few sizes, so that the allocator can reuse them.
_CACHE_GRAIN = 128
# Rows of a wave are scored against each other's keys and then masked, which is only cheap while a wave is small.
_WAVE_TOKENS = 2048
_FEWEST_STEP_TOKENS = 64


@dataclass(frozen=True)
class BatchLimits:
    images: int  # in flight
    step_tokens: int
    wave_rows: int  # requests about one image that run together
    cache_bytes: int


class TunedEngine:
    def __init__(
        self, model: Any, chat: ChatFormat, info: EngineInfo, images: int | None, *, quantized: bool = False
    ) -> None:
        assert chat.family is not None
        self.info, self.chat = info, chat
        self.encoder = ImageEncoder(model, chat.family, quantized=quantized)
        language_model = getattr(model.model, chat.family.decoder)
        self.decoder = Decoder(language_model, model.lm_head, chat.yes_tokens, chat.no_tokens)
        device, per_token = self.decoder.device, self.decoder.working_bytes_per_token
        usual_images, usual_tokens = (IMAGES_ON_CUDA, 8192) if device.type == "cuda" else (IMAGES_ON_A_CPU, 1024)
        spare = spare_memory(device)
        step_tokens = max(_FEWEST_STEP_TOKENS, min(usual_tokens, spare // 8 // per_token))
        self.limits = BatchLimits(images or usual_images, step_tokens, wave_rows=64, cache_bytes=int(spare * 0.7))

    def run(self, jobs: Iterable[Job[T]]) -> Iterator[T]:
        with JobQueue(jobs, self._prepare, ahead=max(2, self.limits.images // 4)) as queue:
            batch = _Batch(self, queue)
            while batch.images or batch.waiting or not queue.exhausted:
                batch.advance()
                yield from queue.results()

    def _prepare(self, image: Image.Image) -> Prefix:
        inputs = self.chat.prefix_inputs(self.chat.fit(image))
        return {name: x.to(self.encoder.dtype) if x.is_floating_point() else x for name, x in inputs.items()}


class _CachedImage:
    """A conversation, with what the model holds of it. The requests of its round that have no reply run in waves."""

    def __init__(self, conversation: Conversation[Prefix]) -> None:
        self.conversation = conversation
        self.replies: dict[int, Reply] = {}
        self.forget()

    def forget(self) -> None:
        """Free the model's memory. Unanswered requests start over, and their seeds bring the same answers."""
        self.tree = Tree(self.conversation.image["input_ids"][0].tolist())
        self.rows: list[Row] = []
        self.states: Tensor | None = None
        self.cache: Tensor | None = None

    @property
    def slots(self) -> int:
        needed = -(-self.tree.capacity // _CACHE_GRAIN) * _CACHE_GRAIN
        return needed if self.cache is None else max(needed, self.cache.shape[3])


class _Step(NamedTuple):
    images: list[_CachedImage]
    outcomes: list[tuple[Iterable[Row], Tensor]]  # a token or the log-odds for each row that has caught up


class _Batch:
    """The images in flight in one run, oldest first."""

    def __init__(self, engine: TunedEngine, queue: JobQueue[Prefix, Any]) -> None:
        self._chat, self._encoder, self._decoder = engine.chat, engine.encoder, engine.decoder
        self._queue = queue
        self._limits = self._first_limits = engine.limits
        self.images: list[_CachedImage] = []
        self.waiting: deque[_CachedImage] = deque()
        self._step: _Step | None = None

    def advance(self) -> None:
        """Returns with a step under way, so that a GPU works while dialogues run and the caller stores results."""
        if self._step:
            self._collect(self._step)
            self._step = None
        if not self._try_launch():
            self._shrink()
        for image in self.images:
            self._refill(image)
        self.images = [image for image in self.images if image.rows]
        self._admit()

    def _admit(self) -> None:
        limits = self._limits
        tokens = sum(max(each.tree.length - each.tree.read, len(each.rows)) for each in self.images)
        slots = limits.cache_bytes // self._decoder.cache_bytes_per_token - sum(each.slots for each in self.images)
        while len(self.images) < limits.images and tokens < limits.step_tokens:
            if not self.waiting:
                conversation = self._queue.take()
                if conversation is None:
                    return
                self.waiting.append(_CachedImage(conversation))
            image = self.waiting[0]
            self._refill(image)
            if self.images and image.slots > slots:
                return
            self.waiting.popleft()
            if image.rows:
                self.images.append(image)
                tokens, slots = tokens + image.tree.length, slots - image.slots

    def _refill(self, image: _CachedImage) -> None:
        """Give an idle image its next wave, from this round or the next, unless its conversation is over."""
        conversation, replies = image.conversation, image.replies
        while conversation.asks and not image.rows:
            image.rows = self._next_wave(image)
            if image.rows:
                image.tree.plant(image.rows)
            else:
                self._queue.answer(conversation, [replies.pop(index) for index in range(len(conversation.asks))])

    def _next_wave(self, image: _CachedImage) -> list[Row]:
        rows: list[Row] = []
        tokens = 0
        for index, ask in enumerate(image.conversation.asks):
            if len(rows) == self._limits.wave_rows or tokens >= _WAVE_TOKENS:
                break
            if index in image.replies:
                continue
            row = Row(index, ask, self._chat.tokens_after_image(ask))
            if refusal := self._chat.refusal(image.tree.prefix_length + len(row.prompt), ask):
                image.replies[index] = refusal
            else:
                rows.append(row)
                tokens += len(row.prompt) + row.room
        return rows

    def _try_launch(self) -> bool:
        try:
            # Triton launches on the current device, whichever its tensors are on.
            device = self._decoder.device
            with torch.inference_mode(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                self._step = self._launch()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    def _launch(self) -> _Step | None:
        """Read up to `step_tokens` waiting tokens."""
        room, parts = self._limits.step_tokens, []
        for image in self.images:
            if count := min(room, image.tree.length - image.tree.read):
                parts.append((image, image.tree.read, image.tree.read + count))
                room -= count
        if not parts:
            return None
        self._encode([image for image, start, _ in parts if start == 0])
        segments, states, offset = [], [], 0
        writers: dict[Row, int] = {}
        judges: dict[Row, int] = {}
        for image, start, end in parts:
            segments.append(TreeSlice(self._cache(image), image.tree.table, start, end))
            if image.states is not None:
                states.append((offset, image.states[:, start:end]))
            for row in image.rows:
                if row.slot < end:
                    (writers if isinstance(row.ask, Request) else judges)[row] = offset + row.slot - start
            offset += end - start
            image.tree.read = end
            if end >= image.tree.prefix_length:
                image.states = None
        final = self._decoder.read(segments, states, [*writers.values(), *judges.values()])
        step = _Step([image for image, _, _ in parts], [])
        if writers:
            logits = self._decoder.logits(final[: len(writers)])
            step.outcomes.append((writers, choose_tokens(logits, [row.sampler for row in writers])))
        if judges:
            step.outcomes.append((judges, self._decoder.log_odds(final[len(writers) :])))
        return step

    def _encode(self, images: list[_CachedImage]) -> None:
        if not images:
            return
        encoded = self._encoder.encode([image.conversation.image for image in images])
        for image, (states, positions) in zip(images, encoded, strict=True):
            image.states = states
            if positions is not None:
                image.tree.place_prefix(positions)
                image.tree.plant(image.rows)

    def _cache(self, image: _CachedImage) -> Tensor:
        old, read = image.cache, image.tree.read
        if old is not None and old.shape[3] >= image.tree.capacity:
            return old
        image.cache = self._decoder.new_cache(image.slots)
        if old is not None:
            image.cache[:, :, :, :read] = old[:, :, :, :read]
        return image.cache

    def _collect(self, step: _Step) -> None:
        outcomes = {
            row: value for rows, values in step.outcomes for row, value in zip(rows, values.tolist(), strict=True)
        }
        for image in step.images:
            self._record(image, outcomes)

    def _record(self, image: _CachedImage, outcomes: dict[Row, float]) -> None:
        going_on, behind = [], []
        for row in image.rows:
            if row not in outcomes:
                behind.append(row)
            elif reply := self._reply(row, outcomes[row]):
                image.replies[row.index] = reply
            else:
                going_on.append(row)
        image.tree.extend(going_on)
        image.rows = behind + going_on

    def _reply(self, row: Row, outcome: float) -> Reply | None:
        if not isinstance(row.ask, Request):
            return verdict(outcome)
        if outcome == NOT_A_NUMBER:
            return OVERFLOW
        row.written.append(int(outcome))
        return self._chat.finished_reply(row.ask, row.written)

    def _shrink(self) -> None:
        """Halve the images and the step, then a lone image's wave; a request that does not fit alone fails."""
        limits, oldest = self._limits, self.images[0]
        step_tokens = max(min(_FEWEST_STEP_TOKENS, limits.step_tokens), limits.step_tokens // 2)
        if len(self.images) > 1:
            self._limits = replace(limits, images=len(self.images) // 2, step_tokens=step_tokens)
        elif len(oldest.rows) > 1 or step_tokens < limits.step_tokens:
            self._limits = replace(limits, wave_rows=max(1, len(oldest.rows) // 2), step_tokens=step_tokens)
        else:
            oldest.replies[oldest.rows[0].index] = NO_MEMORY
            # That request was the cause, and the others should not crawl because of it.
            self._limits = self._first_limits
        # The failed step may have drawn random numbers for any row, so all start over.
        for image in self.images:
            image.forget()
        self.waiting.extendleft(reversed(self.images))
        self.images = []
        release_memory(self._decoder.device)
