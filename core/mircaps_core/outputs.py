"""Telling what mircaps wrote from the user's own files: ours is no input, and theirs is never overwritten."""

from collections.abc import Mapping
from pathlib import Path

from mircaps_core.errors import MircapsError
from mircaps_core.folder.files import PARTIAL

EXPORT_MARK = "mircaps-export.json"
# The file that marks a directory as an export, staged version, training run or dataset, and a word near its start.
MARKS = {
    EXPORT_MARK: b'"request"',
    "release.json": b"mircaps_release_format",
    f"release.json{PARTIAL}": b"mircaps_release_format",
    "mircaps-training.json": b'"settings"',
    "manifest.json": b"mircaps_format_version",
}
# The files of `assess --out`, which may lie among the user's own, each with words near its start.
ASSESSMENT = "assessment.json"
REPORT_FILES = {
    "report.html": b"<title>Quality report: ",
    ASSESSMENT: b'"overall":',
    "pictures.csv": b"aspect_ratio",
    "twins.csv": b"twin_split",
    "against.csv": b"identical",
    "clip_scores.parquet": b"PAR1",
}
_START_BYTES = 4096


def is_own_output(starts: Mapping[str, bytes]) -> bool:
    """Whether mircaps wrote a directory, from the starts of those of its files that `MARKS` names."""
    return any(MARKS[name] in start[:_START_BYTES] for name, start in starts.items())


def is_report_file(name: str, content: bytes) -> bool:
    return REPORT_FILES[name] in content[:_START_BYTES]


def start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_START_BYTES)


def refuse_foreign(path: Path, mark: bytes) -> None:
    """Raise unless `path` is free to write: missing, empty, or a file of ours, which has `mark` near its start."""
    if path.is_dir():
        raise MircapsError(f"{path} is a folder. Give the name of a file.")
    if path.exists() and not (path.is_file() and (not path.stat().st_size or mark in start_of(path))):
        raise MircapsError(f"{path} was not written by this command, so it was left alone. Give another name.")
