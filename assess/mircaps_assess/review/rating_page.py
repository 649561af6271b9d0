"""The page on which people rate."""

import threading
from http import HTTPStatus
from typing import Annotated

import msgspec

from mircaps_assess.review.answers import QUESTIONS, Answers, rater_name
from mircaps_assess.review.report import report_html
from mircaps_assess.review.study import Item, Study
from mircaps_assess.review.tables import results_of
from mircaps_assess.view.pages import assemble
from mircaps_assess.view.pixels import as_jpeg
from mircaps_assess.view.server import (
    LocalServer,
    Query,
    Refused,
    Response,
    Site,
    html_response,
    jpeg_response,
    json_response,
    parameter,
)
from mircaps_core.errors import MircapsError
from mircaps_core.folder.ratings import append_ratings, read_ratings
from mircaps_core.folder.store import digest

_LONGEST_SIDE = 2560


def review(study: Study, *, rater: str | None = None, port: int = 0, browser: bool = True) -> LocalServer:
    """Start the rating page in the background. The result has its `url`, `wait()` and `close()`.

    Args:
        study: From `open_study`.
        rater: Who rates. Without it, the page asks; several people can then use it at once.
        port: The port on 127.0.0.1; by default any free one.
        browser: Open the page, if this machine has a screen.
    """
    page = _RatingPage(study, None if rater is None else rater_name(rater))
    reads = {"": page.page, "answers": page.answers, "image": page.image, "results": page.results}
    return LocalServer(Site(reads, {"answer": page.save}), port, browser=browser)


class _Given(msgspec.Struct):
    rater: str
    item: str
    question: Annotated[int, msgspec.Meta(ge=1, le=len(QUESTIONS))]
    answer: bool | None


class _RatingPage:
    def __init__(self, study: Study, rater: str | None) -> None:
        self._study, self._rater = study, rater
        self._items = {digest(item.rated): item for item in study.items}
        self._lock = threading.Lock()
        self._answers = Answers(read_ratings(study.folder))

    def page(self, _: Query) -> Response:
        """It holds no source, origin or score, which would sway a rater."""
        with self._lock:
            raters = {each.rater.casefold(): each.rater for each in self._answers if not each.by_model}
        data = {
            "rater": self._rater,
            "raters": sorted(raters.values()),
            "questions": [question._asdict() for question in QUESTIONS],
            "items": [
                {"key": key, "level": item.level, "captions": item.captions} for key, item in self._items.items()
            ],
        }
        return html_response(assemble("mircaps_assess.review", "review.html", ["review.css"], ["review.js"], data))

    def answers(self, query: Query) -> Response:
        """One rater's own: for each item, true, false or null for each question."""
        name = _checked(parameter(query, "rater"))
        with self._lock:
            # A merge, or a page on another port, may have added some.
            self._answers = answers = Answers(read_ratings(self._study.folder))
        rater, questions = (False, name.casefold()), range(1, len(QUESTIONS) + 1)
        given = [[answers.get(rater, item.rated, number) for number in questions] for item in self._items.values()]
        return json_response({"rater": name, "answers": [[each and each.answer for each in own] for own in given]})

    def image(self, query: Query) -> Response:
        path = self._item(parameter(query, "item")).path
        return jpeg_response(as_jpeg(self._study.folder, path, _LONGEST_SIDE, 95))

    def results(self, _: Query) -> Response:
        return html_response(report_html(results_of(self._study)))

    def save(self, body: bytes) -> Response:
        try:
            given = msgspec.json.decode(body, type=_Given)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise Refused(HTTPStatus.BAD_REQUEST, f"That is not an answer: {error}") from None
        rated, name = self._item(given.item).rated, _checked(given.rater)
        with self._lock:
            rating = self._answers.new(rated, name, False, given.question, given.answer)
            append_ratings(self._study.folder, [rating])
            self._answers.add(rating)
        return json_response({})

    def _item(self, key: str) -> Item:
        if key not in self._items:
            raise Refused(HTTPStatus.NOT_FOUND, "The study has no such image. Reload the page.")
        return self._items[key]


def _checked(name: str) -> str:
    try:
        return rater_name(name)
    except MircapsError as error:
        raise Refused(HTTPStatus.BAD_REQUEST, str(error)) from None
