"""Carrying a study and its ratings from one machine to another."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from mircaps_assess.review.answers import Answers, rater_of
from mircaps_assess.review.study import Sample, Study, is_under_way, items_of, read_sample, write_sample
from mircaps_core.arguments import one_or_many
from mircaps_core.errors import MircapsError
from mircaps_core.folder.commit import open_folder
from mircaps_core.folder.locks import replace_output
from mircaps_core.folder.ratings import Rating, append_ratings, read_ratings
from mircaps_core.folder.store import Root

File = str | os.PathLike[str]

LARGEST_FILE = 500_000_000


class _Exported(msgspec.Struct):
    mircaps_ratings_format: Literal[1]
    sample: Sample
    ratings: list[Rating]


@dataclass(frozen=True)
class Merged:
    """Counts of answers. `replaced` and `outdated` are where a rater of one name answered differently: the later
    answer was the file's, or the folder's."""

    new: int
    known: int
    replaced: int
    outdated: int
    raters: list[str]
    # Whether the folder took over a file's sample, and the files whose sample is not the folder's.
    sample_adopted: bool
    other_samples: list[Path]


def export_ratings(study: Study, path: File) -> int:
    """Write the sample and all of the folder's ratings as JSON, and say how many. It holds no image or caption."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not (target.is_file() and _looks_exported(target)):
        raise MircapsError(f"{target} exists and is no file of ratings, so it was left alone. Give another name.")
    answers = Answers(read_ratings(study.folder))
    # Writing over a colleague's file must not lose what only that file holds.
    if target.exists() and any(answers.add(rating) for rating in _read(target).ratings):
        raise MircapsError(f"{target} holds ratings that this folder lacks. Merge it first, or give another name.")
    ratings = list(answers)
    replace_output(target, [msgspec.json.encode(_Exported(1, study.sample, ratings)), b"\n"])
    return sum(rating.answer is not None for rating in ratings)


def merge_ratings(paths: File | Iterable[File], root: Root = None) -> Merged:
    """Take in files from `export_ratings`. Neither their order nor a repeat changes the result.

    A folder in which nobody has rated its own sample takes over the first file's.
    """
    folder = open_folder(root)
    names = [Path(path).expanduser() for path in one_or_many(paths)]
    files = {name: _read(name) for name in names}
    answers, own = Answers(read_ratings(folder)), read_sample(folder)
    usable = (file.sample for file in files.values() if items_of(folder, file.sample))
    sample = own if own and is_under_way(folder, own) else next(usable, own)
    counts, added, raters = dict.fromkeys(("new", "known", "replaced", "outdated"), 0), [], {}
    for rating in (rating for file in files.values() for rating in file.ratings):
        before = answers.get(rater_of(rating), rating.rated, rating.question)
        if newer := answers.add(rating):
            added.append(rating)
        raters[rater_of(rating)] = rating.rater
        if before is None:
            counts["new"] += rating.answer is not None
        else:
            counts["known" if before.answer == rating.answer else "replaced" if newer else "outdated"] += 1
    append_ratings(folder, added)
    if sample and sample != own:
        write_sample(folder, sample)
    others = [name for name, file in files.items() if sample is None or set(file.sample.drawn) != set(sample.drawn)]
    return Merged(**counts, raters=sorted(raters.values()), sample_adopted=sample != own, other_samples=others)


def _looks_exported(path: Path) -> bool:
    with path.open("rb") as file:
        return b"mircaps_ratings_format" in file.read(200)


def _read(path: Path) -> _Exported:
    advice = "Nothing was changed. Make the file with: mircaps review --export FILE"
    if not path.is_file():
        raise MircapsError(f"There is no file {path}. {advice}")
    if path.stat().st_size > LARGEST_FILE:
        raise MircapsError(f"{path} is larger than the {LARGEST_FILE:,} bytes that ratings may take. {advice}")
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=_Exported)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise MircapsError(f"{path} is not a file of ratings ({error}). {advice}") from None
