"""What every engine takes and gives."""

import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Generic, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

from PIL import Image

from mircaps_core.errors import MircapsError

T = TypeVar("T")

KEY_VARIABLE = "MIRCAPS_API_KEY"

# What is in flight at once, unless a concurrency is given.
IMAGES_ON_A_CPU, IMAGES_ON_CUDA, REQUESTS_TO_A_SERVER = 16, 192, 64

# A server's address, or those of several replicas that serve one model.
Endpoints: TypeAlias = str | Sequence[str]
Stop: TypeAlias = Literal["sentence", "line"]
Finish: TypeAlias = Literal["stop", "length", "error"]


@dataclass(frozen=True, slots=True)
class Sampling:
    """Temperature 0 is greedy. A request's random draws depend on its seed alone, never on its batch.

    Requests with equal seeds draw equal numbers, so derive the seed from the image and the attempt.
    """

    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not (self.temperature >= 0 and 0 < self.top_p <= 1):
            raise MircapsError(f"{self} cannot be used. Give a temperature of 0 or more and a top_p in (0, 1].")


GREEDY = Sampling()


@dataclass(frozen=True, slots=True)
class Request:
    """Ask for text about the image. Requests do not see each other: quote earlier answers in `prompt`.

    `stop` ends the answer after its first sentence or line. `answer_start` ("The bus is") is forced where
    `EngineInfo.forces_answer_start` holds, and is only asked for in the prompt elsewhere. `json_schema`, as JSON
    text, constrains the answer where `EngineInfo.constrains_json` holds. A server may ignore it, so check the answer.
    """

    prompt: str
    max_new_tokens: int = 64
    sampling: Sampling = GREEDY
    stop: Stop | None = None
    answer_start: str = ""
    json_schema: str = ""

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise MircapsError(f"An answer cannot fit in {self.max_new_tokens} tokens. Allow at least 1.")

    @property
    def prompt_asking_for_start(self) -> str:
        """The prompt for an engine that cannot force `answer_start`."""
        start = self.answer_start.strip()
        return f'{self.prompt.strip()}\nBegin your answer with "{start}".' if start else self.prompt.strip()


@dataclass(frozen=True, slots=True)
class YesNo:
    """Ask a closed question. The prompt is sent as it is, so it should itself ask for Yes or No."""

    prompt: str


@dataclass(frozen=True, slots=True)
class Reply:
    """`text` is the whole answer, stripped, with its forced start.

    `finish` is "stop" if the answer ended by itself or at the requested stop, "length" if it was cut off, and
    "error" if there is none, with the cause in `error`. `log_odds` is log P(Yes) - log P(No), for a `YesNo` put to
    an engine that has probabilities.
    """

    text: str
    finish: Finish
    log_odds: float | None = None
    error: str | None = None

    @property
    def yes(self) -> bool | None:
        """Whether the answer is Yes or No; None if it is neither."""
        first_word = "".join(char if char.isalpha() else " " for char in self.text).lower().split()[:1]
        return {"yes": True, "no": False}.get("".join(first_word))


Ask: TypeAlias = Request | YesNo
Dialogue: TypeAlias = Generator[Sequence[Ask], list[Reply], T]


@dataclass(frozen=True, slots=True)
class Job(Generic[T]):
    """One image and everything that is asked about it.

    `dialogue` yields a list of requests, is sent their replies in the same order, may yield again, and returns the
    job's result. It runs on the caller's thread. `load` is called at most once, on a worker thread, and only if the
    dialogue asks something; if it raises OSError or MircapsError, every request gets an "error" reply.
    """

    load: Callable[[], Image.Image]
    dialogue: Dialogue[T]


@dataclass(frozen=True, slots=True)
class EngineInfo:
    """What to record beside an answer. A server does not tell its revision or dtype, and its device is its host."""

    model: str
    revision: str | None
    device: str
    dtype: str | None
    max_pixels: int
    forces_answer_start: bool
    on_this_machine: bool
    constrains_json: bool = False


class Tokens(NamedTuple):
    read: int = 0
    written: int = 0

    def __str__(self) -> str:
        return f"Tokens, as the server counts them: {self.read:,} in and {self.written:,} out."


class TokenCounter:
    def __init__(self) -> None:
        self._tokens, self._lock = Tokens(), threading.Lock()

    def add(self, more: Tokens) -> None:
        with self._lock:
            self._tokens = Tokens(self._tokens.read + more.read, self._tokens.written + more.written)

    def take(self) -> Tokens:
        """All since the last call."""
        with self._lock:
            taken, self._tokens = self._tokens, Tokens()
        return taken

    @contextmanager
    def announced(self, announce: Callable[[str], None] | None = None) -> Iterator[None]:
        """Ends with the totals, if a server was used, on standard error by default. A failed run is paid for too."""
        self.take()
        try:
            yield
        finally:
            if any(tokens := self.take()):
                (announce or partial(print, file=sys.stderr))(str(tokens))


# Of every server that this process asks. A worker hands its count to the command with its results.
TOKENS_USED = TokenCounter()


class Engine(Protocol):
    @property
    def info(self) -> EngineInfo: ...

    def run(self, jobs: Iterable[Job[T]]) -> Iterator[T]:
        """Yield each job's result as it finishes, in any order. `jobs` is read only a little ahead of the work.

        Raises MircapsError when the engine as a whole cannot go on, as when its server is gone.
        """
