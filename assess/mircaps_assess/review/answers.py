"""The questions (Table 4 of Roberto and Kim, arXiv 2606.21419), and which of the stored answers count."""

import time
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mircaps_core.arguments import Names, one_or_many
from mircaps_core.errors import MircapsError
from mircaps_core.folder.ratings import Answer, Rated, Rating

LEVELS = ("image", "region")

_LONGEST_NAME = 40

# Whether it is a model, and its name without regard to letter case: "Kim" and "kim" are one rater.
Rater = tuple[bool, str]


class Question(NamedTuple):
    name: str
    text: str


_ONE_CAPTION = "Is there at least one caption that accurately describes the"

QUESTIONS = (
    Question(
        "Hallucination Check",
        "Are all objects, actions, or attributes mentioned in the captions visually present in the image?",
    ),
    Question("Object Presence Consistency", "Can every object named in the captions be verified in the image?"),
    Question("Size", f"{_ONE_CAPTION} size of a primary object?"),
    Question("Color", f"{_ONE_CAPTION} color of a primary object?"),
    Question("Action", f"{_ONE_CAPTION} action of a primary object?"),
    Question("State", f"{_ONE_CAPTION} state or condition of a primary object?"),
    Question("Scene Context", f"{_ONE_CAPTION} scene or environment in the image?"),
    Question(
        "Additional Information",
        "Is there at least one caption describing additional details such as airplane model, bird breed, ship type "
        "(civilian ship, warship), etc., beyond the primary object's basic features?",
    ),
)

PAIRWISE_QUESTION = Question("Which is better?", "Which side describes the image more truthfully, and more fully?")

# Tables 5 and 6: the eight questions, then the overall average.
PAPER_PERCENT_YES = {
    "image": (97.33, 92.24, 22.01, 93.86, 61.21, 70.91, 99.13, 95.02, 78.96),
    "region": (74.32, 71.52, 35.26, 90.68, 37.45, 57.37, 58.16, 32.56, 57.17),
}
PAPER_KAPPA = {
    "image": (0.1947, 0.3394, 0.4856, 0.6302, 0.6958, 0.3811, 0.7898, 0.3518, 0.4836),
    "region": (0.3206, 0.4929, 0.5547, 0.7051, 0.5175, 0.2388, 0.6542, 0.5197, 0.5004),
}


def rater_name(typed: str) -> str:
    name = " ".join(unicodedata.normalize("NFKC", typed).split())
    if not 0 < len(name) <= _LONGEST_NAME or any(unicodedata.category(char) in ("Cc", "Cs") for char in name):
        raise MircapsError(f"A rater's name has 1 to {_LONGEST_NAME} printable characters. Choose another.")
    return name


def rater_of(rating: Rating) -> Rater:
    return rating.by_model, rating.rater.casefold()


def names_of(ratings: Iterable[Rating]) -> dict[Rater, str]:
    """One spelling for each rater, whatever the order of the ratings."""
    spellings = {(rating.by_model, rating.rater) for rating in ratings}
    return {(by_model, name.casefold()): name for by_model, name in sorted(spellings, reverse=True)}


def chosen_raters(names: Names, ratings: Iterable[Rating]) -> set[Rater]:
    """Empty if nobody is named."""
    wanted = {(False, rater_name(name).casefold()) for name in one_or_many(names)}
    people = {rater: name for rater, name in names_of(ratings).items() if not rater[0]} if wanted else {}
    if unknown := wanted - people.keys():
        known = ", ".join(sorted(people.values())) or "none"
        raise MircapsError(f"Nobody named {min(unknown)[1]!r} has rated. Raters: {known}.")
    return wanted


class Answers:
    """Each rater's latest rating of each question about each thing, whatever order they arrived in."""

    def __init__(self, ratings: Iterable[Rating]) -> None:
        self._latest: dict[tuple[Rater, Rated, int], Rating] = {}
        for rating in ratings:
            self.add(rating)

    def __iter__(self) -> Iterator[Rating]:
        """Those that took an answer back are among them."""
        return iter(self._latest.values())

    def get(self, rater: Rater, rated: Rated, question: int) -> Rating | None:
        return self._latest.get((rater, rated, question))

    def add(self, rating: Rating) -> bool:
        """Say whether it now counts."""
        key = (rater_of(rating), rating.rated, rating.question)
        known = self._latest.get(key)
        if newer := known is None or (rating.time, str(rating.answer)) > (known.time, str(known.answer)):
            self._latest[key] = rating
        return newer

    def new(self, rated: Rated, rater: str, by_model: bool, question: int, answer: Answer) -> Rating:
        """A rating that will count, even if the last one came from a machine whose clock is ahead."""
        known = self.get((by_model, rater.casefold()), rated, question)
        now = max(time.time_ns() // 1_000_000, known.time + 1 if known else 0)
        return Rating(rated, rater, by_model, question, answer, now)
