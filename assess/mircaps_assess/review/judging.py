"""`mircaps review --judge`: a model answers the raters' questions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from mircaps_assess.review.answers import QUESTIONS, Answers
from mircaps_assess.review.items import StudyItem
from mircaps_assess.review.study import Study
from mircaps_build.engines import TOKENS_USED, Dialogue, Job, Reply, YesNo
from mircaps_build.runs.models import ModelOptions, Models, origin_of
from mircaps_build.runs.restricted import HOW_TO_SEND, WITHHELD, withheld_hashes
from mircaps_core.columns import is_in, texts
from mircaps_core.errors import MircapsError, check_number
from mircaps_core.folder.ratings import Answer, append_ratings, read_ratings
from mircaps_core.progress import progress


@dataclass(frozen=True)
class Judged:
    """Counts of questions. Those that are `unanswered`, here by reason, are asked again by the next run."""

    rater: str
    answered: int
    already_answered: int
    unanswered: dict[str, int]


def judge(study: Study, options: ModelOptions, *, limit: int | None = None) -> Judged:
    """Have a model answer the study's questions. Each item's answers are saved as they come, so a rerun resumes.

    Args:
        study: From `open_study`.
        options: The model, and where it runs.
        limit: Judge only the first so many items of the sample.
    """
    check_number("--limit", limit, least=1)
    items, numbers, unanswered = study.items[:limit], study.sample.questions, Counter[str]()
    options = replace(options, verify=False)
    restricted = is_in(texts([item.rated.sha256 for item in items]), withheld_hashes(study.folder, options))
    if restricted.all():
        raise MircapsError(f"Every image of the sample is restricted, and nothing was sent. {HOW_TO_SEND}")
    unanswered[WITHHELD] = int(restricted.sum()) * len(numbers)
    items = [item for item, withheld in zip(items, restricted, strict=True) if not withheld]
    engine = Models(options).open().engine
    name, answers = origin_of(engine.info), Answers(read_ratings(study.folder))
    pending = [
        (item, [n for n in numbers if not answers.get((True, name.casefold()), item.rated, n)]) for item in items
    ]
    asked, answered = sum(len(questions) for _, questions in pending), 0
    jobs = (Job(partial(item.image, study.folder), _ask(item, questions)) for item, questions in pending if questions)
    with TOKENS_USED.announced(), progress("judging", asked) as advance:
        for item, replies in engine.run(jobs):
            given = {number: _answer(own) for number, own in replies.items() if not _why_none(own)}
            append_ratings(study.folder, [answers.new(item.rated, name, True, *each) for each in given.items()])
            answered += len(given)
            unanswered.update(filter(None, map(_why_none, replies.values())))
            advance(len(replies))
    return Judged(name, answered, len(items) * len(numbers) - asked, dict(+unanswered))


def _ask(item: StudyItem, questions: list[int]) -> Dialogue[tuple[StudyItem, dict[int, Sequence[Reply]]]]:
    sides = ["\n".join(f"- {' '.join(caption.split())}" for caption in captions) for captions in item.sides]
    if len(sides) > 1:
        # Models favour a position, so they are asked both ways round.
        pair = sides[item.first_side], sides[1 - item.first_side]
        prompt = (
            "Captions A:\n{}\n\nCaptions B:\n{}\n\nDo captions A describe the image more truthfully and more fully "
        )
        replies = yield [
            YesNo(prompt.format(*order) + "than captions B? Answer Yes or No.") for order in (pair, pair[::-1])
        ]
        return item, {questions[0]: replies}
    # The captions come first, so that an engine computes what the questions share only once.
    start = f"These captions were written for the image:\n{sides[0]}\n\n"
    replies = yield [YesNo(f"{start}{QUESTIONS[number - 1].text} Answer Yes or No.") for number in questions]
    return item, {number: [reply] for number, reply in zip(questions, replies, strict=True)}


def _answer(replies: Sequence[Reply]) -> Answer:
    return "tie" if len(replies) > 1 and replies[0].yes == replies[1].yes else replies[0].yes


def _why_none(replies: Sequence[Reply]) -> str | None:
    reasons = (reply.error for reply in replies if reply.yes is None)
    return next((f"failed: {error}" if error else "the answer was neither yes nor no" for error in reasons), None)
