"""Where an answer's first sentence or line ends."""

import re
from collections.abc import Iterator

from mircaps_build.engines.interface import Reply, Request

_SENTENCE_END = re.compile(r"""(?<![.!?])[.!?]++["'\u201d\u2019)\]]*(?=\s|\Z)|[\u3002\uff01\uff1f]""")
# An initial, a list's number, or a short form such as "St." or "U.S.".
_NOT_AN_END = re.compile(r"(?:\b(?:[A-Z]|Mrs?|Ms|Dr|St|Mt|Jr|No|vs|approx|[a-z]\.[a-z]|e|i)|\A\W*\d+)\Z")
_LONGEST_LIST_MARK = 20
# Some chat templates open the thought in the prompt, so an answer may hold only its closing tag.
_THINKING = re.compile(
    r"(?:.*?[<\[\u25c1]/think(?:ing)?[>\]\u25b7]|\s*[<\[\u25c1]think(?:ing)?[>\]\u25b7].*)?\s*(?:<answer>\s*)?",
    re.DOTALL | re.IGNORECASE,
)
_ONE_SENTENCE = Request("", stop="sentence")
_ENDING_MARKS = frozenset('.!?"\u201d\u3002\uff01\uff1f\n')


def may_end_at(piece: str) -> bool:
    """False if neither this piece of text nor the next one can bring a stop, which saves looking for it."""
    return not _ENDING_MARKS.isdisjoint(piece)


def after_thoughts(text: str) -> str:
    """What follows a reasoning model's thoughts; nothing, if they never end."""
    return _THINKING.sub("", text, count=1)


def stopped_text(text: str, request: Request, *, complete: bool) -> str | None:
    """`text` up to the request's stop, or None if it has not come. `complete` says that no more text will follow."""
    if request.stop is None:
        return None
    begin = len(text) - len(after_thoughts(text))
    line, newline, _ = text[begin:].partition("\n")
    if request.stop == "sentence":
        for mark in _SENTENCE_END.finditer(line):
            before, sentence = line[: mark.start()], line[: mark.end()]
            may_be_decimal = before[-1:].isdigit() and sentence == line and not complete
            shortened = mark.group() == "." and _NOT_AN_END.search(before, max(0, len(before) - _LONGEST_LIST_MARK))
            in_quotes = sentence.count('"') % 2 or sentence.count("\u201c") > sentence.count("\u201d")
            in_forced_start = sentence.strip() in request.answer_start
            if not (may_be_decimal or shortened or in_quotes or in_forced_start):
                return text[: begin + mark.end()]
    return text[: begin + len(line)] if newline else None


def sentences_in(text: str) -> Iterator[str]:
    while text := text.strip():
        sentence = stopped_text(text, _ONE_SENTENCE, complete=True) or text
        yield sentence
        text = text[len(sentence) :]


def reply_from(text: str, request: Request, *, ended: bool) -> Reply:
    """The reply for all the `text` that a model wrote; `ended` says that the model ended it by itself."""
    stopped = stopped_text(text, request, complete=ended)
    if stopped is not None:
        return Reply(stopped.strip(), "stop")
    return Reply(text.strip(), "stop" if ended else "length")
