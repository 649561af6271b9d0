"""What the scene's writer is told, and how its answer is read. Prompts are bounded, however many the objects."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import msgspec

from mircaps_build.captioning.answers import sentence_of
from mircaps_build.engines import Reply
from mircaps_build.engines.stops import sentences_in
from mircaps_build.grounding.asking import Lexicon
from mircaps_build.grounding.image import GroundingImage, Instance
from mircaps_build.grounding.scenes.checks import CheckedScene
from mircaps_core.spans import cleansed, concatenated, marked_text, read_marked_text
from mircaps_core.text.linking import Composition, Span
from mircaps_core.text.places import place

_WHOLE = "The objects in this picture are outlined and numbered."
_PART = (
    "This is one part of a larger picture, with its objects outlined and numbered. "
    "The places given below are places in the whole picture; use no others."
)
_WRITE = (
    "Write one detailed, fluent paragraph that describes the scene and every one of these objects: what each looks "
    "like, what it is doing, and where it is in relation to the others. Keep to what is said above or clearly visible."
)
_MERGE = (
    "Each paragraph above describes one part of the scene. Merge them into one fluent paragraph that keeps every "
    "object and every detail, says nothing twice, and adds only how the parts relate."
)
_RULES = "Call each object by a noun that says what it is. Never mention the outlines or write a number as a name."
_AS_JSON = (
    'Answer in JSON, sentence by sentence. Under "mentions", copy each noun phrase that names listed objects exactly '
    "as the sentence has it, with their numbers:\n"
    '{"sentences": [{"text": "A tall lamp stands beside two stools.", "mentions": '
    '[{"phrase": "A tall lamp", "ids": [1]}, {"phrase": "two stools", "ids": [2, 3]}]}]}'
)
_AS_TEXT = (
    "Put each noun phrase that names listed objects in square brackets, followed by their tags, like this:\n"
    "[A tall lamp]<obj1> stands beside [two stools]<obj2><obj3>."
)
_MOST_WORDS, _MOST_SHORT_WORDS = 70, 20
_MOST_CHARACTERS_A_WORD = 12
_MOST_COMPLAINTS = 5


def scene_prompt(
    image: GroundingImage,
    items: Sequence[Instance],
    lexicon: Lexicon,
    *,
    whole: bool,
    as_json: bool,
    short: bool = False,
) -> str:
    """For `Views.numbered(items, whole=whole)`. `short` leaves out the details, for a model with little context."""
    listing = _listing(image, items, lexicon, short=short)
    return f"{_WHOLE if whole else _PART}\n{listing}\n\n{_WRITE} {_RULES}\n{_AS_JSON if as_json else _AS_TEXT}"


def merge_prompt(
    image: GroundingImage,
    items: Sequence[Instance],
    parts: Sequence[Sequence[Composition]],
    lexicon: Lexicon,
    *,
    whole: bool,
    as_json: bool,
) -> str:
    numbers = {item.id: number for number, item in enumerate(items, 1)}
    listing = "\n".join(f"{numbers[item.id]}. {_named(image, item, lexicon)}" for item in items)
    paragraphs = "\n\n".join(marked_text(concatenated(part), numbers, brackets=True) for part in parts)
    form = _AS_JSON if as_json else _AS_TEXT
    return f"{_WHOLE if whole else _PART}\n{listing}\n\n{paragraphs}\n\n{_MERGE} {_RULES}\n{form}"


def complaints(checked: CheckedScene, items: Sequence[Instance]) -> str:
    """What to add to a prompt when the last answer to it left objects out."""
    mentioned = checked.mentioned
    omitted = ", ".join(str(number) for number, item in enumerate(items, 1) if item.id not in mentioned)
    failed = [finding for finding in checked.findings if not finding.repaired][:_MOST_COMPLAINTS]
    faults = "".join(f' It had {finding.fault}: "{finding.text[:80]}".' for finding in failed)
    return f"\nAn earlier answer did not link these objects: {omitted}.{faults} Link every object this time."


def _listing(image: GroundingImage, items: Sequence[Instance], lexicon: Lexicon, *, short: bool) -> str:
    lines, most = [], _MOST_SHORT_WORDS if short else _MOST_WORDS
    for number, item in enumerate(items, 1):
        said = " ".join((item.description or " ".join(item.captions)).split()[:most])[: most * _MOST_CHARACTERS_A_WORD]
        lines.append(f"{number}. {_named(image, item, lexicon)}" + f": {said}" * bool(said))
    return "\n".join(lines)


def _named(image: GroundingImage, item: Instance, lexicon: Lexicon) -> str:
    x, y, width, height = item.bbox
    corners = (x / image.width, y / image.height, (x + width) / image.width, (y + height) / image.height)
    return f"{lexicon.name(item.category)[:80]}, {place(corners)}"


_JSON_SENTENCE = re.compile(r'\{\s*"(?:text|mentions)"')
# Several times what any request allows, in case a server ignores the limit.
_MOST_CHARACTERS = 40_000


class _JsonMention(msgspec.Struct):
    phrase: str
    ids: list[int]


class _JsonSentence(msgspec.Struct):
    text: str
    mentions: list[_JsonMention] = []


def answer_schema(count: int) -> str:
    """Allows only the numbers 1 to `count`, and bounds the lists so that a loop must end."""

    def record(**fields: object) -> object:
        return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}

    def listing(item: object, least: int, most: int) -> object:
        return {"type": "array", "items": item, "minItems": least, "maxItems": most}

    number = {"type": "integer", "enum": list(range(1, count + 1))}
    mention = record(phrase={"type": "string"}, ids=listing(number, 1, count))
    sentence = record(text={"type": "string"}, mentions=listing(mention, 0, count))
    return json.dumps(record(sentences=listing(sentence, 1, 2 * count + 4)))


def read_sentences(reply: Reply) -> list[Composition]:
    """From JSON or from DenseWorld's text, whichever was asked for. What is whole of a cut-off answer is kept."""
    text = reply.text.rpartition("</think>")[2][:_MOST_CHARACTERS]
    if _JSON_SENTENCE.search(text):
        return list(_from_json(text))
    sentences = list(sentences_in(sentence_of(Reply(text, "stop"))))
    return [cleansed(read_marked_text(each)) for each in sentences[: -1 if reply.finish == "length" else None]]


def _from_json(text: str) -> Iterator[Composition]:
    for start in _JSON_SENTENCE.finditer(text):
        with suppress(ValueError, RecursionError, msgspec.ValidationError):
            written = msgspec.convert(
                json.JSONDecoder().raw_decode(text, start.start())[0], _JsonSentence, strict=False
            )
            written.text.encode()  # JSON can carry half a character, which no file can
            yield _located(written)


def _located(written: _JsonSentence) -> Composition:
    """Phrases are looked for after cleansing, the longest first. One that the sentence lacks links nothing."""
    caption = sentence_of(Reply(read_marked_text(written.text).caption, "stop"))
    spans: list[Span] = []
    for mention in sorted(written.mentions, key=lambda each: -len(each.phrase)):
        if words := re.findall(r"\w+", mention.phrase):
            pattern = r"(?<![\w-])" + r"\W+".join(words) + r"(?![\w-])"
            for found in re.finditer(pattern, caption, re.IGNORECASE):
                if all(found.end() <= span.start or span.end <= found.start() for span in spans):
                    spans.append(Span(*found.span(), list(dict.fromkeys(map(str, mention.ids)))))
                    break
    return Composition(caption, sorted(spans))
