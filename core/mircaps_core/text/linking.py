"""Link the phrases of plain text to boxes, wherever it is certain which boxes they mean."""

# ruff: noqa: SIM905 (word lists read best as prose)

import re
from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from mircaps_core.text.phrases import COLOURS, Phrase, phrases_in

PAIR = "two"
"""The `name` of a phrase such as "a man and a woman"."""

# A box with this many times the area of the next of its kind is the one that a caption speaks of.
_DOMINANCE = 4
# "Some cars" are all the cars only if there are few, and none is a speck beside the largest.
_MOST_IN_A_GROUP, _GROUP_SPREAD = 15, 16
# A centre this far from the middle is on one side, whoever judges.
_CLEARLY = 0.1
# People, and so labels, call one thing by either name.
_CONFUSED = [
    frozenset(kinds.split(","))
    for kinds in (
        "car,truck,bus,vehicle",
        "bicycle,motorcycle",
        "cup,wine glass",
        "chair,couch,bench",
        "tv,laptop",
        "backpack,handbag,suitcase",
    )
]
_CATEGORY = attrgetter("category")
_UNREAL = frozenset("toy stuffed model miniature fake paper plush inflatable lego".split())
_DENIED = re.compile(
    r"\b(?:without|no|not|nor|(?:statue|sculpture|painting|drawing|poster|shadow|shape|reflection)s? of) $", re.I
)
_ONE_OF_SEVERAL = frozenset("another other second third each every one".split())
_FAR = re.compile(r"\b(?:background|distance|distant|far|behind (?:him|her|it|them))\b")
_SIDE = re.compile(r",? (?:on|at) the (left|right)(?: side)?\b(?! (?:of (?!the (?:image|frame))|hand|arm|lane))")
_SEXES = dict.fromkeys("man boy guy gentleman male".split(), "male") | dict.fromkeys(
    "woman girl lady female".split(), "female"
)


class SceneObject(NamedTuple):
    """A labelled box: `bbox` is x, y, width and height in pixels, and `captions` are cleansed, maybe none.

    `mask` is the `counts` of its RLE.
    """

    region_id: str
    category: str
    bbox: Sequence[float]
    captions: Sequence[str]
    mask: str | None = None


class Span(NamedTuple):
    """The characters `start` to `end` (exclusive) of a caption name these regions."""

    start: int
    end: int
    region_ids: list[str]


class Composition(NamedTuple):
    """A paragraph and its linked phrases, in reading order."""

    caption: str
    spans: list[Span]


class LinkedPhrase(NamedTuple):
    phrase: Phrase
    objects: list[SceneObject]

    @property
    def span(self) -> Span:
        return Span(self.phrase.start, self.phrase.end, [item.region_id for item in self.objects])


def link(text: str, objects: Sequence[SceneObject], width: int) -> Composition:
    """Cleansed text about an image of this width, with a span for each phrase whose objects are certain.

    `objects` must be all that the image has. The text may be a person's caption or a model's paragraph.

    >>> cat, dogs = SceneObject("c", "cat", (0, 0, 9, 9), ()), [SceneObject(n, "dog", (0, 0, 9, 9), ()) for n in "ab"]
    >>> link("A dog sniffs his cat.", [cat, *dogs], 100).spans
    [Span(start=13, end=20, region_ids=['c'])]
    """
    return Composition(text, [each.span for each in links_in(text, objects, width)])


def links_in(text: str, objects: Sequence[SceneObject], width: int) -> list[LinkedPhrase]:
    categories = frozenset(map(_CATEGORY, objects))
    found = [phrase for phrase in phrases_in(text, categories) if _is_there(text, phrase)]
    if len(found) < 2:
        return [
            LinkedPhrase(each, meant)
            for each in found
            if (meant := _meant(text, each, found, objects, categories, width))
        ]
    found = _paired(text, found)
    firsts = [_antecedent(phrase, found[:at]) or phrase for at, phrase in enumerate(found)]
    new = list(dict.fromkeys(firsts))
    chosen = {phrase: _meant(text, phrase, new, objects, categories, width) for phrase in new}
    # Two phrases that would take one object cancel each other.
    taken = [item.region_id for each in chosen.values() for item in each]
    links = (LinkedPhrase(phrase, chosen[first]) for phrase, first in zip(found, firsts, strict=True) if chosen[first])
    return [each for each in links if all(taken.count(item.region_id) == 1 for item in each.objects)]


def _meant(
    text: str, phrase: Phrase, new: list[Phrase], objects: Sequence[SceneObject], categories: frozenset[str], width: int
) -> list[SceneObject]:
    """`new` are all the phrases that bring in an object, and `categories` those of the `objects`."""
    kinds = phrase.categories
    fitting = [item for item in objects if item.category in kinds]
    chosen = []
    if len(fitting) > 1:
        fitting.sort(key=area_of, reverse=True)
        chosen = _singled_out(text, phrase, fitting, width)
    if not chosen and (len(new) == 1 or sum(not set(kinds).isdisjoint(each.categories) for each in new) == 1):
        chosen = _by_number(text, phrase, fitting, width)
    if chosen and len(categories) > 1:
        # "A car" may well mean a far larger box that is labelled `truck`.
        rivals = (confused_with(chosen[0].category) & categories).difference(*[each.categories for each in new])
        if rivals and any(item.category in rivals and area_of(item) > 2 * area_of(chosen[0]) for item in objects):
            return []
    return chosen


def area_of(item: SceneObject) -> float:
    return item.bbox[2] * item.bbox[3]


@lru_cache(maxsize=4096)
def confused_with(category: str) -> frozenset[str]:
    """The categories, itself among them, by whose name such an object might be called."""
    return next((kinds for kinds in _CONFUSED if category in kinds), frozenset([category]))


@lru_cache(maxsize=4096)
def traits_of(phrase: Phrase) -> tuple[frozenset[str], frozenset[str]]:
    """The colours and the sex that a phrase gives; either may be empty."""
    colours = COLOURS.intersection(phrase.modifiers.lower().replace("grey", "gray").replace(",", "").split())
    if not colours.isdisjoint(("white", "silver", "gray")):  # one car is called all three
        colours |= {"white", "silver", "gray"}
    sex = _SEXES.get(phrase.name.lower())
    return colours, frozenset([sex] if sex else [])


def described_traits(item: SceneObject) -> tuple[frozenset[str], frozenset[str]]:
    """Those that its first caption gives it."""
    phrase = next(phrases_in(item.captions[0], frozenset([item.category])), None) if item.captions else None
    return traits_of(phrase) if phrase else (frozenset(), frozenset())


def differ(one: Sequence[frozenset[str]], other: Sequence[frozenset[str]]) -> bool:
    """Whether two sets of traits cannot be of one object."""
    return any(mine and theirs and mine.isdisjoint(theirs) for mine, theirs in zip(one, other, strict=True))


def _is_there(text: str, phrase: Phrase) -> bool:
    if phrase.determiner == "no" or not _UNREAL.isdisjoint(phrase.modifiers.lower().split()):
        return False
    return not phrase.start or not _DENIED.search(text, max(phrase.start - 16, 0), phrase.start)


def _paired(text: str, found: list[Phrase]) -> list[Phrase]:
    """Make one phrase of "a man and a woman": it is certain of two people, though neither half is."""
    for at in range(len(found) - 1):
        one, other = found[at : at + 2]
        is_alike = one.categories == other.categories and one.number == other.number == 1
        if is_alike and text[one.end : other.start] == " and ":
            both = one._replace(end=other.end, modifiers="", name=PAIR, number=2, plural=True)
            return [*found[:at], both, *_paired(text, found[at + 2 :])]
    return found


def _antecedent(phrase: Phrase, earlier: Sequence[Phrase]) -> Phrase | None:
    """What "the man" refers back to, if just one man came before."""
    if phrase.determiner not in ("the", "this") or not earlier:
        return None
    same = [each for each in earlier if each.name.lower() == phrase.name.lower()]
    if same and all(each.determiner in ("the", "this") for each in same[1:]):
        return same[0] if set(phrase.modifiers.split()) <= set(same[0].modifiers.split()) else None
    return None


def _singled_out(text: str, phrase: Phrase, fitting: list[SceneObject], width: int) -> list[SceneObject]:
    """The one of several that is on the side named, or that alone is described as the phrase has it."""
    if phrase.number != 1 or len(fitting) > _MOST_IN_A_GROUP:
        return []
    if side := _SIDE.match(text, phrase.end):
        sign = 1 if side[1] == "right" else -1
        there = [item for item in fitting if sign * _offset(item, width) > -_CLEARLY]
        return there if len(there) == 1 and sign * _offset(there[0], width) > _CLEARLY else []
    if not any(said := traits_of(phrase)):
        return []
    # Those far smaller than the largest are not what a caption speaks of.
    least = area_of(fitting[0]) / _DOMINANCE
    seen = [item for item in fitting if area_of(item) > least]
    if len(seen) == 1 or not all(item.captions for item in seen):
        return []
    left = [(item, own) for item in seen if not differ(said, own := described_traits(item))]
    return [left[0][0]] if len(left) == 1 and any(map(frozenset.intersection, said, left[0][1])) else []


def _by_number(text: str, phrase: Phrase, fitting: list[SceneObject], width: int) -> list[SceneObject]:
    """All that fit if the phrase has their number, else as many as it has, if they dwarf the others."""
    count, largest = phrase.number, fitting[0]
    if not count:
        few = len(fitting) <= _MOST_IN_A_GROUP and _GROUP_SPREAD * area_of(fitting[-1]) > area_of(largest)
        is_uncounted = not phrase.plural or phrase.name.lower() in ("flames", *phrase.categories)
        return fitting if phrase.general and few and (len(fitting) > 1 or is_uncounted) else []
    if count > len(fitting) or not _ONE_OF_SEVERAL.isdisjoint([phrase.determiner, *phrase.modifiers.split()]):
        return fitting if phrase.determiner == "one" and len(fitting) == 1 else []
    side = _SIDE.match(text, phrase.end)
    if side and (1 if side[1] == "left" else -1) * _offset(largest, width) > _CLEARLY:
        return []
    if count == len(fitting):
        return fitting
    if area_of(fitting[count - 1]) < _DOMINANCE * area_of(fitting[count]) or _FAR.search(text, phrase.start):
        return []
    # Somebody at the edge is large for being near the camera, and is seldom the subject.
    if count == 1 and (abs(_offset(largest, width)) > 0.3 or differ(traits_of(phrase), described_traits(largest))):
        return []
    return fitting[:count]


def _offset(item: SceneObject, width: int) -> float:
    """Of its centre from the middle, as a share of the width."""
    return (item.bbox[0] + item.bbox[2] / 2) / width - 0.5
