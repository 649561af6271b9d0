"""What the scene's writer is told. Every prompt is bounded, however many objects the image has."""

from collections.abc import Sequence

from mircaps_build.grounding.image import Item, Picture
from mircaps_build.grounding.scenes.checks import Checked
from mircaps_build.grounding.wording import Lexicon
from mircaps_core.spans import concatenated, marked_text
from mircaps_core.text.compose import Composition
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
    image: Picture, items: Sequence[Item], lexicon: Lexicon, *, whole: bool, as_json: bool, short: bool = False
) -> str:
    """For `Views.numbered(items, whole=whole)`. `short` leaves out the details, for a model with little context."""
    listing = _listing(image, items, lexicon, short=short)
    return f"{_WHOLE if whole else _PART}\n{listing}\n\n{_WRITE} {_RULES}\n{_AS_JSON if as_json else _AS_TEXT}"


def merge_prompt(
    image: Picture,
    items: Sequence[Item],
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


def complaints(checked: Checked, items: Sequence[Item]) -> str:
    """What to add to a prompt when the last answer to it left objects out."""
    mentioned = checked.mentioned
    omitted = ", ".join(str(number) for number, item in enumerate(items, 1) if item.id not in mentioned)
    failed = [finding for finding in checked.findings if not finding.repaired][:_MOST_COMPLAINTS]
    faults = "".join(f' It had {finding.fault}: "{finding.text[:80]}".' for finding in failed)
    return f"\nAn earlier answer did not link these objects: {omitted}.{faults} Link every object this time."


def _listing(image: Picture, items: Sequence[Item], lexicon: Lexicon, *, short: bool) -> str:
    lines, most = [], _MOST_SHORT_WORDS if short else _MOST_WORDS
    for number, item in enumerate(items, 1):
        said = " ".join((item.description or " ".join(item.captions)).split()[:most])[: most * _MOST_CHARACTERS_A_WORD]
        lines.append(f"{number}. {_named(image, item, lexicon)}" + f": {said}" * bool(said))
    return "\n".join(lines)


def _named(image: Picture, item: Item, lexicon: Lexicon) -> str:
    x, y, width, height = item.bbox
    corners = (x / image.width, y / image.height, (x + width) / image.width, (y + height) / image.height)
    return f"{lexicon.name(item.category)[:80]}, {place(corners)}"
