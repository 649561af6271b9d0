"""Carrying a study and its ratings from one machine to another."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from mircaps_assess.review.answers import Answers, chosen_raters, names_of, rater_of
from mircaps_assess.review.study import Study, StudySample, read_sample, write_sample
from mircaps_core.arguments import File, Names, one_or_many
from mircaps_core.errors import MircapsError
from mircaps_core.folder.commit import open_folder
from mircaps_core.folder.locks import replace_output
from mircaps_core.folder.ratings import Rating, append_ratings, read_ratings
from mircaps_core.folder.store import Root
from mircaps_core.outputs import refuse_foreign

LARGEST_FILE = 500_000_000


class _Exported(msgspec.Struct):
    mircaps_ratings_format: Literal[1]
    sample: StudySample
    ratings: list[Rating]


@dataclass(frozen=True)
class Merged:
    """Counts of each rater's latest answers in the files.

    `corrected` are those that the rater changed after an earlier export. `replaced` and `outdated` are where one name
    answered differently on two machines: the later answer was the file's, or the folder's.
    """

    new: int
    known: int
    corrected: int
    replaced: int
    outdated: int
    raters: list[str]
    # Whether the folder took over the files' sample.
    sample_adopted: bool
    # The caption sets, if the files are of a pairwise study.
    compare: tuple[str, str] | None


def export_ratings(study: Study, path: File, *, raters: Names = None) -> int:
    """Write the sample and the folder's ratings as JSON, and say how many. It holds no image or caption.

    Args:
        study: From `open_study`.
        path: The file to write.
        raters: Only these people's. By default everyone's, and those of models.
    """
    target = Path(path).expanduser().resolve()
    refuse_foreign(target, b"mircaps_ratings_format")
    stored = read_ratings(study.folder)
    # Writing over a colleague's file must not lose what only that file holds.
    if target.exists() and target.stat().st_size and any(map(Answers(stored).add, _read(target).ratings)):
        raise MircapsError(f"{target} holds ratings that this folder lacks. Merge it first, or give another name.")
    wanted, questions = chosen_raters(raters, stored), study.sample.questions
    # Earlier answers go along. They show a merge that a rater corrected them, and was not two people.
    ratings = [each for each in stored if each.question in questions and (not wanted or rater_of(each) in wanted)]
    replace_output(target, [msgspec.json.encode(_Exported(1, study.sample, ratings)), b"\n"])
    return sum(rating.answer is not None for rating in Answers(ratings))


def merge_ratings(paths: File | Iterable[File], root: Root = None, *, redraw: bool = False) -> Merged:
    """Add files from `export_ratings` to the folder's ratings. Neither their order nor a repeat changes the result.

    Args:
        paths: The files. Each must be of the folder's sample, or of a part of it. A folder without one takes theirs.
        root: The dataset folder; by default `MIRCAPS_ROOT`, or `./mircaps`.
        redraw: Take the files' sample in place of the folder's. That deletes no rating.
    """
    folder = open_folder(root)
    files = {name: _read(name) for name in sorted(Path(path).expanduser() for path in one_or_many(paths))}
    if not files:
        raise MircapsError("Name a file to merge.")
    largest = max(files, key=lambda name: len(files[name].sample.drawn))
    own = None if redraw else read_sample(folder, files[largest].sample.compare)
    sample = own or files[largest].sample
    if other := next((name for name, file in files.items() if not sample.holds(file.sample)), None):
        raise MircapsError(
            f"{other} is of another sample than {'this folder' if own else largest}, so nothing was merged. "
            + ("To rate the file's sample here, add --redraw, which deletes no rating. " if own else "")
            + "For one study, give every rater the same file from: mircaps review --export FILE"
        )
    if not (own or Study.of(folder, sample).items):
        raise MircapsError(
            f"{folder.root} holds none of the captioned images of {largest}, so nothing was merged. "
            f"Add its sources first ({', '.join(sample.sources)}), or give the right --root."
        )
    stored = read_ratings(folder)
    answers, seen, counts = Answers(stored), dict.fromkeys(stored), Counter[str]()
    known_before = len(seen)
    for file in files.values():
        history = set(file.ratings)
        for rating in Answers(file.ratings):
            before = answers.get(rater_of(rating), rating.rated, rating.question)
            newer = answers.add(rating)
            if before is None:
                counts["new"] += rating.answer is not None
            elif before.answer == rating.answer or rating in seen:
                counts["known"] += 1
            else:
                counts["corrected" if before in history else "replaced" if newer else "outdated"] += 1
        seen |= dict.fromkeys(file.ratings)
    append_ratings(folder, list(seen)[known_before:])
    if not own:
        write_sample(folder, sample)
    raters = sorted(names_of(rating for file in files.values() for rating in file.ratings).values())
    numbers = {name: counts[name] for name in ("new", "known", "corrected", "replaced", "outdated")}
    return Merged(**numbers, raters=raters, sample_adopted=not own, compare=sample.compare)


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
