"""People's ratings: kept by image hash, box and captions, so that they survive `remove`, a new `add` and `clean`.

They are one JSON line each in `ratings/answers.jsonl`, with a lock of their own, so that rating can go on while
another command writes to the folder.
"""

import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

import msgspec
from filelock import FileLock

from mircaps_core.boxes import Bbox
from mircaps_core.folder.files import replace_file
from mircaps_core.folder.journal import appending, whole_lines
from mircaps_core.folder.store import Folder
from mircaps_core.published import Sha256

Answer: TypeAlias = bool | Literal["tie"] | None
RaterName = Annotated[str, msgspec.Meta(pattern=r"\A[^\x00-\x1f\x7f-\x9f]+\Z", max_length=200)]

# The one question of a pairwise study. True prefers the captions that sort first.
PREFERENCE = 0


class Rated(msgspec.Struct, frozen=True, gc=False):
    """What was judged: an image, or the region that was first seen at `bbox`, and a digest of its captions."""

    sha256: Sha256
    bbox: Bbox | None
    captions: str


class Rating(msgspec.Struct, frozen=True, gc=False):
    """Of a rater's answers to one question about one thing, the latest counts. None takes an answer back."""

    rated: Rated
    rater: RaterName
    by_model: bool
    question: Annotated[int, msgspec.Meta(ge=PREFERENCE, le=8)]
    answer: Answer
    # Milliseconds since 1970.
    time: Annotated[int, msgspec.Meta(ge=0, lt=2**47)]

    def __post_init__(self) -> None:
        if self.answer == "tie" and self.question != PREFERENCE:
            raise ValueError("only a pairwise study has ties")


def ratings_dir(folder: Folder) -> Path:
    return folder.root / "ratings"


def ratings_report_dir(folder: Folder) -> Path:
    return ratings_dir(folder) / "report"


def read_ratings(folder: Folder) -> list[Rating]:
    """All that were ever given, in the order of their arrival. A line that a kill or a full disk tore is left out."""
    return list(whole_lines(_answers(folder), Rating))


def append_ratings(folder: Folder, ratings: Iterable[Rating]) -> None:
    """When this returns, they are on the disk."""
    if not (lines := msgspec.json.Encoder().encode_lines(ratings)):
        return
    with _locked(folder), appending(_answers(folder)) as file:
        file.write(lines)
        file.flush()
        os.fsync(file.fileno())


def purge_ratings(folder: Folder, hashes: Collection[str]) -> int:
    """Delete the ratings of these images and of their crops, and say how many there were."""
    if not _answers(folder).exists():
        return 0
    with _locked(folder):
        ratings = read_ratings(folder)
        kept = [rating for rating in ratings if rating.rated.sha256 not in hashes]
        if len(kept) < len(ratings):
            # The report first: a rerun after a kill would see no reason to delete it.
            shutil.rmtree(ratings_report_dir(folder), ignore_errors=True)
            replace_file(_answers(folder), [msgspec.json.Encoder().encode_lines(kept)])
    return len(ratings) - len(kept)


def _answers(folder: Folder) -> Path:
    return ratings_dir(folder) / "answers.jsonl"


@contextmanager
def _locked(folder: Folder) -> Iterator[None]:
    ratings_dir(folder).mkdir(exist_ok=True)
    with FileLock(ratings_dir(folder) / ".lock"):
        yield
