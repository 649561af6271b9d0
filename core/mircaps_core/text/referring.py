"""Referring expressions: a region's caption, with whatever it needs to fit no other box of its image."""

from collections.abc import Callable, Sequence

from mircaps_core.text.linking import SceneObject, area_of, described_traits, differ
from mircaps_core.text.nouns import spoken_noun
from mircaps_core.text.phrases import is_person, phrases_in
from mircaps_core.text.weave import Description, Form, describe, sentences_of

_MOST_COMPARED = 15
_ORDINALS = ("second", "third")
# Of two objects, one is the larger if it has this many times the area.
_LARGER = 2


def referring_expressions(objects: Sequence[SceneObject]) -> dict[str, str | None]:
    """By region id, for each captioned one of all an image's objects. None where nothing tells it from the others.

    Another box of its kind may well fit its caption, whether or not that has one: it was written from a crop.

    >>> boats = [SceneObject(str(x), "watercraft", (x, 0, 9, 9), ["A boat is moving."]) for x in (0, 50)]
    >>> referring_expressions(boats)
    {'0': 'The leftmost boat is moving.', '50': 'The rightmost boat is moving.'}
    """
    categories = frozenset(item.category for item in objects)
    kinds: dict[frozenset[str], _Kind] = {}
    found = {}
    for item in objects:
        if item.captions:
            caption, description = _described(item)
            # "A van" may be labelled `car` or `truck`, and a `cyclist` is a person too.
            named = next(phrases_in(f"a {description.name}", categories), None)
            people = filter(is_person, categories) if is_person(item.category) else ()
            alike = frozenset([item.category, *(named.categories if named else ()), *people])
            if alike not in kinds:
                kinds[alike] = _Kind([other for other in objects if other.category in alike])
            found[item.region_id] = kinds[alike].expression(item, caption, description)
    return found


def _described(item: SceneObject) -> tuple[str, Description]:
    """Its first usable caption in parts, and also whole if all of it is about the object."""
    for caption in item.captions:
        if description := describe(caption, item.category):
            subject = next(phrases_in(caption, frozenset([item.category])), None)
            is_whole = subject and not subject.start and len(sentences_of(caption)) == 1 + len(description.more)
            return caption if is_whole else "", description
    return "", Description("", "", ".", Form.FRAGMENT)


class _Kind:
    """The objects that go by one name."""

    def __init__(self, objects: Sequence[SceneObject]) -> None:
        self._objects = objects
        self._traits = {item.region_id: described_traits(item) for item in objects[: _MOST_COMPARED + 1]}
        across, down = (sorted(objects, key=lambda item: _centre(item, axis)) for axis in (0, 1))
        by_size = sorted(objects, key=area_of)
        ends: list[tuple[str, Sequence[SceneObject], Callable[[SceneObject, SceneObject], bool]]] = [
            ("leftmost", across[:2], _apart),
            ("rightmost", across[:-3:-1], _apart),
            ("largest", by_size[:-3:-1], _unequal),
            ("topmost", down[:2], lambda one, other: _apart(one, other, 1)),
            ("lowest", down[:-3:-1], lambda one, other: _apart(one, other, 1)),
            ("smallest", by_size[:2], _unequal),
        ]
        self._superlatives = {pair[0].region_id: word for word, pair, clear in ends[::-1] if pair[1:] and clear(*pair)}
        self._ordinals: dict[str, tuple[str, str]] = {}
        if len({item.category for item in objects}) == 1:
            for at, ordinal in reversed(list(enumerate(_ORDINALS, 1))):
                for side, row in (("right", across[::-1]), ("left", across)):
                    if len(row) > at + 1 and all(map(_apart, row, row[1 : at + 2])):
                        self._ordinals[row[at].region_id] = ordinal, side

    def expression(self, item: SceneObject, caption: str, description: Description) -> str | None:
        noun = spoken_noun(item.category)
        name = noun.definite("the").removeprefix("the ")
        rest = " ".join([description.rest, *description.more])
        phrase = f"{description.modifiers}{description.name or name}{rest}"
        if len(self._objects) == 1 or (caption and self._differs_from_all(item, caption)):
            return caption or f"The {phrase}"
        if superlative := self._superlatives.get(item.region_id):
            return f"The {superlative} {phrase}"
        if item.region_id in self._ordinals:
            # "The second red boat" would count only the red ones.
            ordinal, side = self._ordinals[item.region_id]
            is_plain = not description.modifiers and description.name in ("", name)
            return f"The {ordinal} {noun.unit}{noun.name} from the {side}{rest if is_plain else f': the {phrase}'}"
        return None

    def _differs_from_all(self, item: SceneObject, caption: str) -> bool:
        """Whether every other one's caption gives it another colour or sex."""
        if len(self._objects) > _MOST_COMPARED or caption != item.captions[0]:
            return False
        own = self._traits[item.region_id]
        return all(differ(own, traits) for region_id, traits in self._traits.items() if region_id != item.region_id)


def _centre(item: SceneObject, axis: int) -> float:
    return item.bbox[axis] + item.bbox[axis + 2] / 2


def _apart(one: SceneObject, other: SceneObject, axis: int = 0) -> bool:
    """Whether neither has its centre within the other's extent, so that anybody puts them in the same order."""
    return 2 * abs(_centre(one, axis) - _centre(other, axis)) > max(one.bbox[axis + 2], other.bbox[axis + 2])


def _unequal(one: SceneObject, other: SceneObject) -> bool:
    smaller, larger = sorted(map(area_of, (one, other)))
    return larger >= _LARGER * smaller
