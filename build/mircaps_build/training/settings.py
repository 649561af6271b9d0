"""What every kind of training takes and gives."""

import os
from dataclasses import dataclass, fields, replace
from pathlib import Path

from mircaps_core.errors import MircapsError, check_number


@dataclass(frozen=True, kw_only=True)
class Training:
    """What is left at None is the kind's own default.

    Attributes:
        out: An empty folder, or that of the same run, which then resumes.
        model: The Hub id or the folder to start from.
        steps: Optimizer steps; in place of `epochs`.
        batch_size: Examples on each device at once.
        accumulate: Batches in one step.
        warmup: The share of the steps over which the rate rises, before its cosine decay.
        lora_rank: Train adapters of this rank, which are merged in at the end; 0 trains the weights themselves.
        dtype: Of the arithmetic: `bfloat16`, `float16` or `float32`. By default 16 bits where the device has them.
        device: `cuda`, `mps` or `cpu`.
        save_every: Steps between checkpoints.
        max_minutes: Stop at a checkpoint after this long. The same call goes on from there.
        gradient_checkpointing: Less memory, for about a third more time.
        workers: Processes that load images; by default some with a GPU, and none without.
    """

    out: str | os.PathLike[str]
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
        unset = {field.name for field in fields(self) if getattr(self, field.name) is None}
        unset -= {"epochs"} if self.steps else set()
        return replace(self, **{name: value for name, value in defaults.items() if name in unset})  # type: ignore[arg-type]


@dataclass(frozen=True)
class Trained:
    """Once `steps` is `total_steps`, `directory` holds the model in the Hub's form. `losses` are by step."""

    directory: Path
    examples: int
    steps: int
    total_steps: int
    losses: dict[int, float]
    notes: list[str]
