"""`mircaps review --judge`: a model answers the raters' questions."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

from PIL import Image

from mircaps_assess.review.answers import QUESTIONS, Answers
from mircaps_assess.review.study import Item, Study
from mircaps_assess.view.pixels import image_file
from mircaps_build.engines import Dialogue, Job, Reply, YesNo
from mircaps_build.runs.models import ModelOptions, Models, origin_of
from mircaps_build.runs.restricted import HOW_TO_SEND, WITHHELD, withheld_hashes
from mircaps_core.columns import is_in, texts
from mircaps_core.errors import MircapsError, check_number
from mircaps_core.folder.ratings import append_ratings, read_ratings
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
    items, unanswered = study.items[:limit], Counter[str]()
    options = replace(options, verify=False)
    restricted = is_in(texts([item.rated.sha256 for item in items]), withheld_hashes(study.folder, options))
    if restricted.all():
        raise MircapsError(f"Every image of the sample is restricted, and nothing was sent. {HOW_TO_SEND}")
    unanswered[WITHHELD] = int(restricted.sum()) * len(QUESTIONS)
    items = [item for item, withheld in zip(items, restricted, strict=True) if not withheld]
    engine = Models(options).open().engine
    name, answers = origin_of(engine.info), Answers(read_ratings(study.folder))
    numbers = range(1, len(QUESTIONS) + 1)
    pending = [
        (item, [n for n in numbers if not answers.get((True, name.casefold()), item.rated, n)]) for item in items
    ]
    asked, answered = sum(len(questions) for _, questions in pending), 0
    jobs = (Job(partial(_load, study, item), _ask(item, questions)) for item, questions in pending if questions)
    with progress("judging", asked) as advance:
        for item, replies in engine.run(jobs):
            given = {number: reply.yes for number, reply in replies.items() if reply.yes is not None}
            append_ratings(study.folder, [answers.new(item.rated, name, True, *each) for each in given.items()])
            answered += len(given)
            unanswered.update(_why(reply) for reply in replies.values() if reply.yes is None)
            advance(len(replies))
    return Judged(name, answered, len(items) * len(QUESTIONS) - asked, dict(+unanswered))


def _load(study: Study, item: Item) -> Image.Image:
    return Image.fromarray(item.file._replace(path=image_file(study.folder, item.path)).read())


def _ask(item: Item, questions: list[int]) -> Dialogue[tuple[Item, dict[int, Reply]]]:
    # The captions come first, so that an engine computes what the questions share only once.
    captions = "\n".join(f"- {' '.join(caption.split())}" for caption in item.captions)
    start = f"These captions were written for the image:\n{captions}\n\n"
    replies = yield [YesNo(f"{start}{QUESTIONS[number - 1].text} Answer Yes or No.") for number in questions]
    return item, dict(zip(questions, replies, strict=True))


def _why(reply: Reply) -> str:
    return f"failed: {reply.error}" if reply.error else "the answer was neither yes nor no"
