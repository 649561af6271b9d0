"""The page on which people rate. It follows the dataset and the sample as they change."""

import io
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Literal

import msgspec

from mircaps_assess.pixels.stage import file_stamp
from mircaps_assess.review.answers import PAIRWISE_QUESTION, QUESTIONS, Answers, rater_name
from mircaps_assess.review.items import StudyItem
from mircaps_assess.review.report import report_html
from mircaps_assess.review.study import Study, sample_path
from mircaps_assess.review.tables import results_of
from mircaps_assess.view.pages import assemble
from mircaps_assess.view.server import (
    LocalServer,
    Query,
    Refused,
    Response,
    Site,
    decoded,
    html_response,
    jpeg_response,
    json_response,
    parameter,
)
from mircaps_core.errors import MircapsError
from mircaps_core.folder.ratings import Answer, Rated, Rating, append_ratings, read_ratings
from mircaps_core.folder.store import MANIFEST, digest
from mircaps_core.images.reading import BadImage

_LONGEST_SIDE = 2560
# What the page has in place of an answer from another sitting. Sent back, it restores that answer.
_EARLIER = "earlier"
# Each button's words, its key and its answer. In a pairwise study, True on the page is the left side.
_YES_OR_NO = (("Yes", "y", True), ("No", "n", False))
_LEFT_OR_RIGHT = (("Left", "l", True), ("Equal", "e", "tie"), ("Right", "r", False))


def review(study: Study, *, rater: str | None = None, port: int = 0, browser: bool = True) -> LocalServer:
    """Start the rating page in the background. The result has its `url`, `wait()` and `close()`.

    Args:
        study: From `open_study`.
        rater: Who rates. Without it, the page asks; several people can then use it at once.
        port: The port on 127.0.0.1; by default any free one.
        browser: Open the page, if this machine has a screen.
    """
    page = _RatingPage(study, None if rater is None else rater_name(rater))
    reads = {"": page.page, "session": page.session, "version": page.version, "image": page.image}
    return LocalServer(Site(reads | {"results": page.results}, {"answer": page.save}), port, browser=browser)


@dataclass
class _Visit:
    """One sitting under one name. Anyone can type any name, so a sitting is shown only the answers given in it."""

    # By item and question: the answer given in it, and the one that it found there.
    given: dict[tuple[Rated, int], Rating] = field(default_factory=dict)
    found: dict[tuple[Rated, int], Answer] = field(default_factory=dict)


class _Given(msgspec.Struct):
    rater: str
    item: str
    # From 1, as on the page.
    question: int
    answer: bool | Literal["tie", "earlier"] | None
    visit: str = ""
    # A page's name for itself, and how many answers it has sent.
    sent: tuple[str, int] | None = None


class _RatingPage:
    def __init__(self, study: Study, rater: str | None) -> None:
        self._study, self._rater = study, rater
        self._choices = _LEFT_OR_RIGHT if study.sample.compare else _YES_OR_NO
        self._lock = threading.RLock()
        self._stamps: list[str] = []
        self._items: dict[str, StudyItem] = {}
        self._version = ""
        self._answers = Answers(read_ratings(study.folder))
        self._last_sent: dict[str, int] = {}
        self._visits: dict[tuple[str, str], _Visit] = defaultdict(_Visit)
        self._follow()

    def page(self, _: Query) -> Response:
        """Neither it nor a session holds a source, a set's name, an origin or a score, which would sway a rater."""
        with self._lock:
            levels = [item.level for item in self._follow().values()]
            raters = {each.rater.casefold(): each.rater for each in self._answers if not each.by_model}
        data = {
            "rater": self._rater,
            "raters": sorted(raters.values()),
            "images": levels.count("image"),
            "crops": levels.count("region"),
            "questions": [
                each._asdict() for each in ([PAIRWISE_QUESTION] if self._study.sample.compare else QUESTIONS)
            ],
            "choices": self._choices,
        }
        return html_response(assemble("mircaps_assess.review", "review.html", ["review.css"], ["review.js"], data))

    def version(self, _: Query) -> Response:
        with self._lock:
            self._follow()
            return json_response(self._version)

    def session(self, query: Query) -> Response:
        """The items with one rater's own answers, and the item that they answered last."""
        name = _checked(parameter(query, "rater"))
        with self._lock:
            items, version, questions = self._follow(), self._version, self._study.sample.questions
            # A merge, or a page on another port, may have added some.
            self._answers = answers = Answers(read_ratings(self._study.folder))
            own = set(self._visit(name, parameter(query, "visit")).given.values())
        shown, latest = [], (0, "")

        def seen(rating: Rating | None, turned: bool) -> Answer | str:
            if rating is None or rating.answer is None:
                return None
            return _as_seen(rating.answer, turned) if rating in own or self._is_host(name) else _EARLIER

        for key, item in items.items():
            given = [answers.get((False, name.casefold()), item.rated, number) for number in questions]
            latest = max([latest, *((each.time, key) for each in given if each)])
            turned = _is_turned(item, name)
            shown.append(
                {
                    "key": key,
                    "image": digest(item.rated.sha256, item.bbox),
                    "level": item.level,
                    "sides": item.sides[:: -1 if item.first_side != turned else 1],
                    "answers": [seen(each, turned) for each in given],
                }
            )
        return json_response({"rater": name, "version": version, "items": shown, "latest": latest[1]})

    def image(self, query: Query) -> Response:
        item = self._item(parameter(query, "item"))
        try:
            image = item.image(self._study.folder)
        except (OSError, BadImage):
            raise Refused(HTTPStatus.NOT_FOUND, "The image is missing or damaged. Run: mircaps verify") from None
        image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        image.save(file := io.BytesIO(), "JPEG", quality=95, subsampling=0)
        return jpeg_response(file.getvalue())

    def results(self, query: Query) -> Response:
        """Other people's answers would sway a rater, and so would the names of the compared sets."""
        name = parameter(query, "rater", self._rater or "")
        with self._lock:
            items, study = self._follow().values(), self._study
            has_rated = None in self._visit(name, parameter(query, "visit")).found.values()
        answers, rater = Answers(read_ratings(study.folder)), (False, name and _checked(name).casefold())
        given = (answers.get(rater, item.rated, number) for item in items for number in study.sample.questions)
        if not (items and all(each and each.answer is not None for each in given)):
            raise Refused(HTTPStatus.FORBIDDEN, "The results show once you have rated every item.")
        if not (has_rated or self._is_host(name)):
            raise Refused(
                HTTPStatus.FORBIDDEN,
                "This name was finished in another sitting. For the results, run: mircaps review --report",
            )
        return html_response(report_html(results_of(study)))

    def save(self, body: bytes) -> Response:
        given = decoded(body, _Given, "an answer")
        questions, name = self._study.sample.questions, _checked(given.rater)
        allowed = (None, _EARLIER, *(each[2] for each in self._choices))
        if not 0 < given.question <= len(questions) or given.answer not in allowed:
            raise Refused(HTTPStatus.BAD_REQUEST, "That is not an answer to a question of this study.")
        with self._lock:
            item = self._item(given.item)
            if given.sent:
                # One that the page gave up on may still arrive, after its correction.
                page, count = given.sent
                if count < self._last_sent.get(page, 0):
                    raise Refused(HTTPStatus.CONFLICT, "A later answer came first.")
                self._last_sent[page] = count
            visit, asked = self._visit(name, given.visit), (item.rated, questions[given.question - 1])
            stored = self._answers.get((False, name.casefold()), *asked)
            if stored is None or stored != visit.given.get(asked):
                visit.found[asked] = stored.answer if stored else None
            answer = visit.found[asked] if given.answer == "earlier" else _as_seen(given.answer, _is_turned(item, name))
            rating = self._answers.new(item.rated, name, False, asked[1], answer)
            append_ratings(self._study.folder, [rating])
            self._answers.add(rating)
            if given.answer != _EARLIER:
                visit.given[asked] = rating
        return json_response({})

    def _visit(self, name: str, visit: str) -> _Visit:
        return self._visits[name.casefold(), visit] if visit else _Visit()

    def _is_host(self, name: str) -> bool:
        """Whether the command was started for this rater."""
        return self._rater is not None and name.casefold() == self._rater.casefold()

    def _follow(self) -> dict[str, StudyItem]:
        """The items as they are now, by key. Needs the lock."""
        folder = self._study.folder
        stamps = [
            file_stamp(str(path)) for path in (folder.root / MANIFEST, sample_path(folder, self._study.sample.compare))
        ]
        if stamps != self._stamps:
            self._study = self._study.as_it_is_now()
            self._items = {digest(item.rated): item for item in self._study.items}
            self._stamps, self._version = stamps, digest([(key, item.bbox) for key, item in self._items.items()])
        return self._items

    def _item(self, key: str) -> StudyItem:
        with self._lock:
            if item := self._follow().get(key):
                return item
        raise Refused(HTTPStatus.NOT_FOUND, "This item has left the study, or its captions have changed.")


def _is_turned(item: StudyItem, rater: str) -> bool:
    """Whether this rater has the item's `first_side` on the right: a coin that falls the same at every visit."""
    return len(item.sides) > 1 and int(digest(item.rated, rater.casefold()), 16) % 2 == 1


def _as_seen(answer: Answer, turned: bool) -> Answer:
    """From the stored answer to the page's, or back."""
    return answer != turned if isinstance(answer, bool) else answer


def _checked(name: str) -> str:
    try:
        return rater_name(name)
    except MircapsError as error:
        raise Refused(HTTPStatus.BAD_REQUEST, str(error)) from None
