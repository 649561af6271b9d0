"""A run's folder: its record, its checkpoints and, at the end, its model."""

import json
import shutil
from pathlib import Path
from typing import Any

import msgspec

from mircaps_core.errors import MircapsError
from mircaps_core.folder.files import PARTIAL, as_json, is_vacant, replace_file
from mircaps_core.folder.locks import OUTPUT_LOCK

RECORD = "mircaps-training.json"


class Record(msgspec.Struct):
    """`settings` are all that decides the result. `losses` and the validation's `scores` are by step."""

    settings: dict[str, Any]
    finished: bool = False
    stopped_early: bool = False
    total_steps: int = 0
    losses: dict[int, float] = {}
    scores: dict[int, float] = {}


def open_record(out: Path, settings: dict[str, Any]) -> Record:
    """That of the run in `out`, which must be the same run if it has anything to lose, or a new one."""
    if is_vacant(out, RECORD + PARTIAL, OUTPUT_LOCK):
        return Record(settings)
    if (record := _read(out)) is None:
        raise MircapsError(f"{out} is neither empty nor a mircaps training run, so it was left alone. Choose another.")
    if not record.finished and not _checkpoints(out):
        return Record(settings)
    for name, value in settings.items():
        if (former := record.settings.get(name)) != value:
            difference = "on other rows" if name == "rows" else f"with {name} {former}, not {value}"
            raise MircapsError(f"{out} holds a run {difference}. Repeat its command to resume it, or give a new --out.")
    return record


def save_record(out: Path, record: Record) -> None:
    replace_file(out / RECORD, [as_json(record)])


def trained_with(model: str | None) -> dict[str, Any]:
    """The settings that made this model, if it is the folder of a run."""
    record = _read(Path(model).expanduser()) if model else None
    if record and not record.finished:
        raise MircapsError(f"The run in {model} has not finished. Repeat its `mircaps train` command to resume it.")
    return record.settings if record else {}


def last_checkpoint(out: Path) -> Path | None:
    """The latest whole one. `Trainer` writes its state last, so one that a kill cut short has none."""
    for path in sorted(_checkpoints(out), key=lambda path: -int(path.name.rpartition("-")[2])):
        try:
            json.loads((path / "trainer_state.json").read_bytes())
        except (FileNotFoundError, ValueError):
            continue
        return path
    return None


def delete_checkpoints(out: Path) -> None:
    for path in _checkpoints(out):
        shutil.rmtree(path)
    delete_best_weights(out)
    for draft in out.glob(".tmp??????"):  # of safetensors, where a kill came while the model was saved
        draft.unlink()


def best_weights(out: Path, step: int) -> Path:
    return out / f"best-{step}.pt"


def delete_best_weights(out: Path, *, but: int | None = None) -> None:
    for path in out.glob("best-[0-9]*.pt"):
        if but is None or path != best_weights(out, but):
            path.unlink()


def _checkpoints(out: Path) -> list[Path]:
    return [path for path in out.glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdigit()]


def _read(out: Path) -> Record | None:
    try:
        return msgspec.json.decode((out / RECORD).read_bytes(), type=Record)
    except (OSError, msgspec.DecodeError):
        return None
