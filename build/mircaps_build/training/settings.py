"""What every kind of training takes and gives."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

from mircaps_core.arguments import File
from mircaps_core.errors import MircapsError, check_number
from mircaps_core.printable import Printable, counted


@dataclass(frozen=True, kw_only=True)
class Training:
    """What is left at None is the kind's own default. `mircaps.train` describes each setting."""

    out: File
    model: str | None = None
    steps: int | None = None
    epochs: float | None = None
    batch_size: int | None = None
    accumulate: int = 1
    learning_rate: float | None = None
    warmup: float | None = None
    lora_rank: int | None = None
    seed: int = 0
    dtype: str | None = None
    device: str | None = None
    save_every: int = 500
    max_minutes: float | None = None
    gradient_checkpointing: bool = False
    workers: int | None = None

    def __post_init__(self) -> None:
        for name in ("steps", "epochs", "batch_size", "accumulate", "learning_rate", "save_every", "max_minutes"):
            check_number(f"--{name.replace('_', '-')}", getattr(self, name), above=0)
        check_number("--lora-rank", self.lora_rank, least=0)
        check_number("--workers", self.workers, least=0)
        check_number("--seed", self.seed, least=0, below=2**32)
        check_number("--warmup", self.warmup, least=0, below=1)
        if self.steps and self.epochs:
            raise MircapsError("Give --steps or --epochs, not both.")

    def with_defaults(self, **defaults: str | float) -> "Training":
        unset = {each.name for each in fields(self) if getattr(self, each.name) is None}
        unset -= {"epochs"} if self.steps else set()
        return replace(self, **{name: value for name, value in defaults.items() if name in unset})  # type: ignore[arg-type]


def best_step(scores: dict[int, float]) -> int:
    """The latest of equals: a model that has found nothing yet is still warming up."""
    return max(scores, key=lambda step: (scores[step], step))


@dataclass(frozen=True)
class Trained(Printable):
    """Once `steps` is `total_steps`, `directory` holds the model in the Hub's form. `losses` are by step."""

    directory: Path
    examples: int
    steps: int
    total_steps: int
    losses: dict[int, float]
    notes: list[str]
    # The command that scores the model, if there is one.
    scored_by: str = ""
    # The mAP on the validation split, by step. `directory` holds the weights of the best.
    scores: dict[int, float] = field(default_factory=dict)

    def lines(self) -> Iterator[str]:
        losses = list(self.losses.values())
        trend = f"; the loss went from {losses[0]:.3f} to {losses[-1]:.3f}" if losses else ""
        yield f"{self.steps:,} of {counted(self.total_steps, 'step')} on {counted(self.examples, 'example')}{trend}."
        yield from self.notes
        if self.scores:
            best = best_step(self.scores)
            yield f"The best validation mAP, {self.scores[best]:.3f}, came at step {best:,}. Those weights are kept."
        if self.steps < self.total_steps:
            yield "Stopped at a checkpoint. The same command goes on from there."
            return
        yield f"The model is in {self.directory}"
        if self.scored_by:
            yield f"To score it: {self.scored_by}"
