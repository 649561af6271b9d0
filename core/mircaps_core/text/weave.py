"""Take a region caption apart so that it can continue a sentence that already names the object."""

# ruff: noqa: SIM905 (word lists read best as prose)

import re
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from mircaps_core.text.cleanse import is_closed
from mircaps_core.text.nouns import Noun


class Form(Enum):
    """How the rest of the sentence follows the composer's noun phrase, here in brackets."""

    MODIFIER = auto()  # On the left is [a bus] parked at a stop.
    RELATIVE = auto()  # On the left is [a bus] that has a ladder.
    APPOSITION = auto()  # On the left is [a person], a man in a coat.
    QUOTED = auto()  # On the left is [a person]: two hands hold a map.
    OPEN = auto()  # On the left, [a bus] with a ladder turns. The rest may hold a verb, so the composer adds none.


class Description(NamedTuple):
    """A caption as adjectives for the composer's own noun phrase, and the rest of the sentence after that phrase."""

    adjectives: str
    rest: str
    form: Form


_ADJECTIVES = frozenset(
    "beige black blue bright brown colorful colourful cream dark gold golden gray green grey light maroon navy orange "
    "pale pink purple red silver tan teal white yellow big compact enormous giant huge large little long low "
    "medium-sized narrow round short slender slim small tall thick thin tiny wide adult elderly modern new old older "
    "vintage young blurred blurry clean damaged dense dirty distant empty faint fluffy glossy heavy moving parked "
    "rusty shiny sleek smiling stationary striped colored coloured "
    "cardboard ceramic glass leather metal plastic steel wooden cargo "
    "city commercial delivery double-decker military passenger pickup protective reflective safety school sports "
    "fine high-visibility and very".split()
)
_ARTICLES = frozenset(["a", "an", "the", "this"])
_PEOPLE = (
    "man woman boy girl child kid baby toddler lady guy adult teenager worker pedestrian player rider cyclist skier "
    "surfer skateboarder driver passenger astronaut soldier officer"
)
_OTHER_NAMES = {
    category: frozenset(names.split())
    for category, names in {
        "person": _PEOPLE,
        "aircraft": "airplane aeroplane plane jet airliner jetliner helicopter biplane glider",
        "watercraft": "boat ship vessel warship ferry yacht sailboat tanker canoe kayak",
        "vehicle": "car bus truck lorry van tractor pickup",
        "car": "sedan hatchback taxi SUV van minivan",
        "truck": "lorry pickup van",
        "bicycle": "bike",
        "motorcycle": "bike motorbike scooter moped",
        "helmet": "hat hardhat",
        "bird": "gull seagull pigeon sparrow duck parrot owl eagle",
    }.items()
}
_PREAMBLE = re.compile(
    r"(?:Th(?:e|is) (?:image|picture|photo|crop) (?:shows|depicts|features)|Th(?:ere|is) is) (?=an? )"
)
_AUXILIARIES = frozenset(["is", "has", "was", "appears", "seems", "looks", "wears", "can"])
_VERBS = frozenset(
    "carries covers crosses drifts drives faces fills flies floats hangs holds leans lies moves perches plays rests "
    "rides rises runs sails sits smiles stands takes travels turns waits walks burns billows".split()
)
_LINKS = frozenset(
    "above against along among at atop behind below beside between by full held in inside made near next of on "
    "outside over seen that under which who with without worn".split()
)
_FINITE = _AUXILIARIES | _VERBS
_KNOWN_VERBS = _FINITE | frozenset("are were have had can will sit stand walk ride play sat stood rode".split())
_NOUNS_IN_S = frozenset(
    "its his this as bus towards arms boots buildings clothes doors ears engines eyes feathers flames glasses gloves "
    "goggles hands headlights jeans legs pants shoes shorts skis sleeves stripes sunglasses trees trousers wheels "
    "windows wings".split()
)
_BEFORE_NOUNS = _ARTICLES | _ADJECTIVES | _LINKS | frozenset("from to its his her some several two three four".split())
_HUMANS = frozenset(["person", *_PEOPLE.split()])
# Such a place is one in the crop, and would be false of the whole image.
_PLACE_IN_CROP = re.compile(r" of the (?:image|picture|photo|frame|crop)| (?:fills|filling) the (?:image|frame)")
_COMMON_OPENERS = _ARTICLES | _ADJECTIVES | frozenset(
    f"{_PEOPLE} it its he his she her they their there these some several one two three someone only part men women "
    "people in on".split()
)  # fmt: skip


def is_lone_token(caption: str) -> bool:
    """Whether a caption is one word or code, such as `NA`. Other scripts write whole sentences without a space."""
    return " " not in caption and caption.isascii()


def closed(caption: str) -> str:
    """Make sure that another sentence can follow; cleansing leaves addresses and other scripts without a stop."""
    return caption if caption[-1] == "." or is_closed(caption) else caption + "."


def describe(caption: str, noun: Noun) -> Description | None:
    """Return the parts of a cleansed region caption, or None if it has nothing true to add to the whole image."""
    if is_lone_token(caption):
        word = caption.rstrip(".").lower()
        return Description(f"{word} ", ".", Form.MODIFIER) if _are_adjectives(word) else None
    if " the " in caption and _PLACE_IN_CROP.search(caption):
        return None
    if caption.startswith("Th") and (preamble := _PREAMBLE.match(caption)):
        caption = caption[preamble.end() :]
    caption = closed(caption)
    first = caption.partition(" ")[0].lower()
    lowered = caption[0].lower() + caption[1:]

    # Only a known adjective may stand before the category's name: a toy bus is not described as a bus.
    before, found, rest = lowered.partition(noun.name)
    if found and (not before or before[-1] == " "):
        adjectives = before[len(first) + 1 :] if first in _ARTICLES else before
        if not adjectives or _are_adjectives(adjectives):
            if rest == ".":
                return Description(adjectives, rest, Form.MODIFIER) if adjectives else None
            if description := _after_subject(adjectives, rest, noun):
                return description

    if first in ("a", "an") and _names_object(caption, noun) and not _may_have_verb(caption):
        return Description("", f", {lowered}", Form.APPOSITION)
    return Description("", f": {lowered if first in _COMMON_OPENERS or first == noun.name else caption}", Form.QUOTED)


def follow_up(used: str, captions: Sequence[str], noun: Noun, said: set[str]) -> str:
    """Return one more sentence, such as " It is parked.", from a caption that adds to `used`, and note it as said."""
    for caption in captions:
        if caption in said or not (description := describe(caption, noun)):
            continue
        _, rest, form = description
        if form is Form.RELATIVE:
            predicate = rest[rest.index(" ", 1) :]
        elif form is Form.OPEN and _next_word(rest) in _FINITE:
            predicate = rest
        elif form is Form.MODIFIER and _next_word(rest).endswith(("ing", "ed")):
            predicate = f" is{rest}"
        else:
            continue
        content = [word.strip(".,") for word in predicate.split()[1:] if len(word) > 3]
        if 2 * sum(word in used for word in content) < len(content):
            said.add(caption)
            return f" This {noun.name}{predicate}" if noun.name in _HUMANS else f" It{predicate}"
    return ""


def _are_adjectives(text: str) -> bool:
    words = text.replace(",", "").split()
    return bool(words) and _ADJECTIVES.issuperset(words) and words[0] != "and" and words[-1] not in ("and", "very")


def _next_word(rest: str) -> str:
    return rest[1:].partition(" ")[0].rstrip(".,")


def _after_subject(adjectives: str, rest: str, noun: Noun) -> Description | None:
    """Fit what follows the category's name; None if that name may be part of a longer one ("bus stop")."""
    if not rest.startswith(" "):
        return None
    word = _next_word(rest)
    if word in _AUXILIARIES and not (word == "is" and _next_word(rest[3:]).endswith(("ing", "ed"))):
        return Description(adjectives, f" {'who' if noun.name in _HUMANS else 'that'}{rest}", Form.RELATIVE)
    if word in _FINITE:
        return Description(adjectives, rest, Form.OPEN)
    if word in _LINKS or word.endswith(("ing", "ed")):
        return Description(adjectives, rest, Form.OPEN if _may_have_verb(rest) else Form.MODIFIER)
    return None


def _names_object(caption: str, noun: Noun) -> bool:
    """Whether the caption's opening noun phrase is the category or another name for it."""
    names = _OTHER_NAMES.get(noun.name, ())
    for word in caption[:-1].split(" ", 6)[1:6]:
        if word in names or word == noun.name:
            return True
        if word in _LINKS:
            break
    return False


def _may_have_verb(text: str) -> bool:
    """Err towards yes: a wrong yes costs a little fluency, and a wrong no puts two verbs in one clause."""
    previous = ""
    for word in text.replace(",", " ").replace(".", " ").split():
        if word in _KNOWN_VERBS:
            if previous not in ("that", "who", "which"):
                return True
        elif word[-1] == "s" and word not in _NOUNS_IN_S and previous not in _BEFORE_NOUNS and word[-2:] != "ss":
            return True
        previous = word
    return False
