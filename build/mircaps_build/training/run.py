"""One run of any kind, from its folder to its result. Imports torch only if there is something to train."""

import os
from collections.abc import Callable, Sized
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mircaps_build.extras import require_extra
from mircaps_build.training.output import delete_checkpoints, open_record
from mircaps_build.training.settings import Trained, Training
from mircaps_core.folder.locks import locked_output

if TYPE_CHECKING:
    import torch

    from mircaps_build.training.fitting import Learner

# A resumed run may change these.
_INCIDENTAL = ("out", "device", "save_every", "max_minutes", "gradient_checkpointing", "workers")


def train(
    training: Training,
    examples: Sized,
    load: "Callable[[torch.dtype], Learner]",
    notes: list[str],
    **settings: str | int | bool | None,
) -> Trained:
    """Train, resume, or find the run finished.

    Args:
        training: With the kind's defaults filled in.
        examples: Indexable. A list of them goes to the learner's `collate`.
        load: Gives the learner. Its argument is the dtype in which frozen weights may be held.
        notes: For the closing summary.
        settings: Whatever else decides the result, such as the `kind` and a digest of the `rows`.
    """
    out = Path(training.out).expanduser().resolve()
    decisive: dict[str, Any] = {name: value for name, value in asdict(training).items() if name not in _INCIDENTAL}
    decisive |= {"model": _named(str(training.model)), "processes": int(os.environ.get("WORLD_SIZE", "1"))}
    leads = os.environ.get("RANK", "0") == "0"
    with locked_output(out) if leads else nullcontext():
        record = open_record(out, settings | decisive)
        steps = record.total_steps
        if not record.finished:
            require_extra("train", "Training")
            from mircaps_build.training.fitting import fit

            steps = fit(training, out, record, examples, load)
        if record.finished and leads:
            delete_checkpoints(out)
    if record.stopped_early:
        notes = [*notes, "Stopped early: the validation mAP had ceased to rise. --patience 0 trains to the end."]
    return Trained(out, len(examples), steps, record.total_steps, record.losses, notes, scores=record.scores)


def _named(model: str) -> str:
    """The record travels with the weights, so it holds no path of this machine."""
    return Path(model).resolve().name if Path(model).is_dir() else model
