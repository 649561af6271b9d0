"""Which model writes, which verifies, and where they run."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property, partial
from pathlib import PurePath
from typing import Any, Generic, NamedTuple, Self

from PIL import Image

from mircaps_build.engines import (
    KEY_VARIABLE,
    Ask,
    Dialogue,
    Endpoints,
    Engine,
    EngineInfo,
    Job,
    Reply,
    Request,
    YesNo,
    default_model,
    open_engine,
)
from mircaps_build.engines.interface import IMAGES_ON_A_CPU, IMAGES_ON_CUDA, REQUESTS_TO_A_SERVER, T
from mircaps_build.engines.job_queue import advance
from mircaps_build.executors import Executor
from mircaps_core.arguments import one_or_many
from mircaps_core.errors import MircapsError


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """`arguments.StageKeywords` describes the fields. They are plain values, so that any worker can open the models."""

    model: str | None = None
    endpoint: Endpoints | None = None
    revision: str | None = None
    device: str | None = None
    dtype: str | None = None
    max_pixels: int | None = None
    concurrency: int | None = None
    verify: bool = True
    verifier: str | None = None
    verifier_endpoint: Endpoints | None = None
    send_restricted: bool = False

    @classmethod
    def among(cls, keywords: Mapping[str, Any]) -> Self:
        """From a command's keywords, of which the others are left alone."""
        return cls(**{field.name: keywords[field.name] for field in fields(cls) if field.name in keywords})

    def __post_init__(self) -> None:
        if self.has_verifier and not self.verify:
            raise MircapsError("A verifier was named, but verification is turned off. Leave out one of the two.")
        if (self.device or self.dtype) and not self.runs_here:
            raise MircapsError("A server chooses its own device and dtype. Leave them out with an endpoint.")

    @property
    def has_verifier(self) -> bool:
        return self.verifier is not None or self.verifier_endpoint is not None

    @property
    def runs_here(self) -> bool:
        """Whether the writer or the verifier is loaded, rather than served."""
        return self.endpoint is None or (self.has_verifier and self.verifier_endpoint is None)

    @property
    def loaded(self) -> list[str]:
        """The named models that are not served. A server's name for one may be a path that only it has."""
        places = ((self.model, self.endpoint), (self.verifier, self.verifier_endpoint))
        return [model for model, endpoint in places if model and endpoint is None]

    @property
    def batch(self) -> tuple[int, int]:
        """How many jobs the writer holds at once, on a CPU and on a GPU."""
        if self.endpoint is None:
            return self.concurrency or IMAGES_ON_A_CPU, self.concurrency or IMAGES_ON_CUDA
        jobs = (self.concurrency or REQUESTS_TO_A_SERVER) * len(one_or_many(self.endpoint))
        return jobs, jobs

    def named(self, executor: Executor) -> Self:
        """With the default models filled in. They depend on the GPU or the server that the workers have."""
        if self.model and (self.verifier or not self.has_verifier):
            return self
        identity = executor.ask(partial(_identity, self), gpu=self.endpoint is None)
        verifier = identity["verifier"] if self.has_verifier else None
        return replace(self, model=identity["model"], verifier=verifier)


class OpenModels(NamedTuple):
    """`engine` sends each `YesNo` to the verifier and each `Request` to the writer. They may be one model."""

    engine: Engine
    writer: EngineInfo
    verifier: EngineInfo


class Models:
    """The models that the options ask for. Weights are loaded by `open`, so that work can be planned without them."""

    def __init__(self, options: ModelOptions) -> None:
        self.options = options

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What was asked for that changes the answers. Results with one identity may be mixed."""
        options = self.options
        model = self._name(options.model, options.endpoint)
        verifier = self._name(options.verifier, options.verifier_endpoint) if options.has_verifier else model
        return {
            "model": model,
            "served": options.endpoint is not None,
            "revision": options.revision,
            "max_pixels": options.max_pixels,
            "verifier": verifier if options.verify else None,
        }

    def open(self, revision: str | None = None, verifier_revision: str | None = None) -> OpenModels:
        """The revisions are those of an earlier run that this one continues."""
        options, identity = self.options, self.identity
        writer = self._open(identity["model"], options.endpoint, revision or options.revision)
        same = (identity["verifier"], options.verifier_endpoint) == (identity["model"], options.endpoint)
        if same or not options.has_verifier:
            return OpenModels(writer, writer.info, writer.info)
        verifier = self._open(identity["verifier"], options.verifier_endpoint, verifier_revision)
        return OpenModels(PairedEngine(writer, verifier), writer.info, verifier.info)

    def _name(self, model: str | None, endpoint: Endpoints | None) -> str:
        if model:
            return model
        return default_model(self.options.device) if endpoint is None else self._open(None, endpoint, None).info.model

    def _open(self, model: str | None, endpoint: Endpoints | None, revision: str | None) -> Engine:
        options = self.options
        device, dtype = (options.device, options.dtype) if endpoint is None else (None, None)
        # One server must not learn another's key.
        is_the_writers = set(one_or_many(endpoint)) <= set(one_or_many(options.endpoint))
        return open_engine(
            model,
            endpoint=endpoint,
            revision=revision,
            device=device,
            dtype=dtype,
            max_pixels=options.max_pixels,
            concurrency=options.concurrency,
            key_variable=KEY_VARIABLE if is_the_writers else "MIRCAPS_VERIFIER_API_KEY",
        )


def chosen_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without what was left unset. They are stored and compared so, and a new option then stops no run resuming."""
    return {name: value for name, value in settings.items() if value is not None and value is not False and value != []}


def _identity(options: ModelOptions) -> dict[str, Any]:
    return Models(options).identity


def public_name(model: str) -> str:
    """The name for rows, which may be published: a path on somebody's disk is cut down to its last part."""
    looks_like_a_hub_id = len(PurePath(model).parts) <= 2 and not model.startswith((".", "~", "/"))
    # `runs/best` could be either, and what is on disk is what gets loaded.
    return model if looks_like_a_hub_id and not os.path.exists(model) else os.path.basename(os.path.abspath(model))


def origin_of(info: EngineInfo) -> str:
    """A row's `origin`, as in `model:OpenGVLab/InternVL3_5-14B-HF@226b96d5912e`. A server tells no revision."""
    return f"model:{public_name(info.model)}" + (f"@{info.revision[:12]}" if info.revision else "")


class PairedEngine:
    """Sends each `Request` to the writer and each `YesNo` to the verifier.

    Jobs flow through the writer and then the verifier, and go round again until they end. Those that come round go
    ahead of new ones, so only about as many are under way as the two engines hold.
    """

    def __init__(self, writer: Engine, verifier: Engine) -> None:
        self._writer, self._verifier = writer, verifier
        self.info = writer.info

    def run(self, jobs: Iterable[Job[T]]) -> Iterator[T]:
        new = map(_Passing, jobs)
        come_round: deque[_Passing[T]] = deque()

        def for_writer() -> Iterator[Job[_Passing[T]]]:
            while job := come_round.popleft() if come_round else next(new, None):
                yield job.visit(Request)

        while True:
            for job in self._verifier.run(written.visit(YesNo) for written in self._writer.run(for_writer())):
                if job.asks:
                    come_round.append(job)
                else:
                    yield job.result
            if not come_round:
                return


class _Passing(Generic[T]):
    """A job between engines. `asks` is its present round, and is empty once it has its `result`."""

    result: T

    def __init__(self, job: Job[T]) -> None:
        self._dialogue = job.dialogue
        self._load: Callable[[], Image.Image] = cache(job.load)
        self._replies: dict[int, Reply] = {}
        self.asks: Sequence[Ask] = self._advance(None)

    def visit(self, kind: type[Ask]) -> "Job[_Passing[T]]":
        return Job(self._load, self._ask_all(kind))

    def _ask_all(self, kind: type[Ask]) -> "Dialogue[_Passing[T]]":
        while own := [at for at, ask in enumerate(self.asks) if isinstance(ask, kind) and at not in self._replies]:
            replies = yield [self.asks[at] for at in own]
            self._replies.update(zip(own, replies, strict=True))
            if len(self._replies) == len(self.asks):
                self.asks = self._advance([self._replies.pop(at) for at in range(len(self.asks))])
        return self

    def _advance(self, replies: list[Reply] | None) -> Sequence[Ask]:
        return advance(self._dialogue, replies, partial(setattr, self, "result"))
