"""Take a region caption apart, so that its own name for the object can stand in a sentence of ours."""

# ruff: noqa: SIM905 (word lists read best as prose)

import re
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from mircaps_core.text.cleanse import is_closed
from mircaps_core.text.phrases import ADJECTIVES, AUXILIARIES, LINKS, PEOPLE, VERBS, phrases_in


class Form(Enum):
    """What follows the object's noun phrase, here in brackets."""

    FRAGMENT = auto()  # On the left is [a bus] parked at a stop.
    PROPERTY = auto()  # On the left is [a bus] that has a ladder. On the left, [the bus] has a ladder.
    CLAUSE = auto()  # On the left, [a bus] with a ladder turns. It may hold a verb, so we add none.
    QUOTED = auto()  # On the left is [a person]: two hands hold a map.


class Description(NamedTuple):
    """A caption in parts. `name` is empty where it does not name the object, and `modifiers` end in a space.

    `rest` ends the first sentence. `more` holds any others.
    """

    modifiers: str
    name: str
    rest: str
    form: Form
    plural: bool = False
    more: tuple[str, ...] = ()


_PREAMBLE = re.compile(
    r"(?:(?:Th(?:e|is) (?:image|picture|photo|crop) (?:shows|depicts|features)|Th(?:ere|is) is"
    r"|In th(?:e|is) (?:image|picture|photo),?(?: there is| we can see)?|A close-up(?: view)? of) )+(?=an? )"
)
_NOUNS_IN_S = frozenset(
    "its his this as bus towards arms boots buildings clothes doors ears engines eyes feathers flames glasses gloves "
    "goggles hands headlights jeans legs pants shoes shorts sleeves stripes sunglasses trees trousers wheels "
    "windows wings".split()
)
_NO_MORE: tuple[str, ...] = ()
_ARTICLES = frozenset(["a", "an", "the", "this"])
_BEFORE_NOUNS = _ARTICLES | ADJECTIVES | LINKS | frozenset("its his her some several two three four".split())
# Such a place is one in the crop, and would be false of the whole image.
_PLACE_IN_CROP = re.compile(r" of the (?:image|picture|photo|frame|crop)| (?:fills|filling) the (?:image|frame)")
_COMMON_OPENERS = _BEFORE_NOUNS | PEOPLE | frozenset(
    "it he she they their there these one someone only part men women people".split()
)  # fmt: skip
# Not after an initial or a title, as in "U.S. Navy" and "St. Paul".
_SENTENCE_BREAK = re.compile(r" (?<=[.!?] )(?<!\b[A-Z]\. )(?<!\b(?!It)[A-Z][a-z]\. )(?=[A-Z])")


def is_lone_token(caption: str) -> bool:
    """Whether a caption is one word or code, such as `NA`. Other scripts write whole sentences without a space."""
    return " " not in caption and caption.isascii()


def closed(caption: str) -> str:
    """Make sure that another sentence can follow; cleansing leaves addresses and other scripts without a stop."""
    return caption if caption[-1] == "." or is_closed(caption) else caption + "."


def sentences_of(text: str) -> list[str]:
    """Of cleansed text. A quotation is never cut."""
    return _SENTENCE_BREAK.split(text) if ". " in text and '"' not in text and "“" not in text else [text]


def describe(caption: str, category: str) -> Description | None:
    """Return the parts of a cleansed region caption, or None if it has nothing true to add to the whole image."""
    if is_lone_token(caption):
        word = caption.rstrip(".").lower()
        return Description(f"{word} ", "", ".", Form.FRAGMENT) if word in ADJECTIVES else None
    text, more = closed(caption), _NO_MORE
    if ". " in text or " of the " in text or " fill" in text:
        if not (sentences := [each for each in sentences_of(text) if not _PLACE_IN_CROP.search(each)]):
            return None
        text, more = sentences[0], tuple(sentences[1:])
    if preamble := _PREAMBLE.match(text):
        text = text[preamble.end() :]
    for phrase in phrases_in(text, frozenset((category,))):
        if phrase.number > 1 or (phrase.plural and phrase.name.lower() not in (category, "flames")):
            continue  # a crop shows the neighbours too
        modifiers, name = phrase.modifiers, phrase.name
        if not phrase.start and not phrase.determiner:
            modifiers, name = (modifiers[0].lower() + modifiers[1:], name) if modifiers else ("", name.lower())
        # In "A man wears a yellow helmet", only the phrase itself is about the helmet.
        rest = "." if phrase.start else text[phrase.end :]
        if rest == "." and not modifiers and not more and name == category:
            return None
        return Description(modifiers, name, rest, _form_of(rest), phrase.plural, more)
    first, _, rest = text.partition(" ")
    if first in ("It", "He", "She") and rest.partition(" ")[0] in VERBS:
        return Description("", "", f" {rest}", _form_of(f" {rest}"), more=more)
    quoted = text[0].lower() + text[1:] if first.lower() in _COMMON_OPENERS else text
    return Description("", "", f": {quoted}", Form.QUOTED, more=more)


def predicate_of(description: Description) -> str:
    """What can follow "It", such as " is parked."; empty if the caption has no such part."""
    rest, word = description.rest, _next_word(description.rest)
    if description.form is Form.FRAGMENT:
        is_participle = rest[0] == " " and word.endswith(("ing", "ed"))
        return f" {'are' if description.plural else 'is'}{rest}" if is_participle else ""
    return rest if description.form is not Form.QUOTED and word in VERBS else ""


def adds_to(said: str, words: Iterable[str]) -> bool:
    """Whether over half of the words that tell something are missing from what was `said`."""
    known = [word.rstrip(".,") in said for word in words if len(word) > 3]
    return 2 * sum(known) < len(known)


def _next_word(rest: str) -> str:
    return rest[1:].partition(" ")[0].rstrip(".,")


def _form_of(rest: str) -> Form:
    word = _next_word(rest)
    if word in AUXILIARIES and not (word in ("is", "are") and _is_doing(_next_word(rest[len(word) + 1 :]))):
        return Form.PROPERTY
    return Form.CLAUSE if word in VERBS or _may_have_verb(rest) else Form.FRAGMENT


def _is_doing(word: str) -> bool:
    return word.endswith(("ing", "ed")) and word != "red"


def _may_have_verb(text: str) -> bool:
    """Err towards yes: a wrong yes costs a little fluency, and a wrong no puts two verbs in one clause."""
    previous = ""
    for word in text.replace(",", " ").replace(".", " ").split():
        if word in VERBS:
            if previous not in ("that", "who", "which", "to") and (word != "skis" or not previous):
                return True
        elif word[-1] == "s" and word not in _NOUNS_IN_S and previous not in _BEFORE_NOUNS and word[-2:] != "ss":
            return True
        previous = word
    return False
