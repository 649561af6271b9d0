"""Compose a grounded caption without a model, from captions and the geometry of boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mircaps_core.text.nouns import Noun, noun_for
from mircaps_core.text.places import Corners, enclosing, place, relation, shared_place
from mircaps_core.text.weave import Description, Form, closed, describe, follow_up, is_lone_token

MOST_OBJECTS = 15
# A captioned object outranks an uncaptioned one of up to this many times its area.
_CAPTIONED_BONUS = 1.3
# Only the most prominent objects get a second sentence; fifteen objects with seven captions each are no paragraph.
_OBJECTS_WITH_FOLLOW_UP = 3
_PLACE_LAST_VERBS = (("appears", "appear"), ("can be seen", "can be seen"), ("is visible", "are visible"))


class SceneObject(NamedTuple):
    """A labelled box: `bbox` is x, y, width and height in pixels, and `captions` are cleansed, maybe none."""

    region_id: str
    category: str
    bbox: Sequence[float]
    captions: Sequence[str]


class Span(NamedTuple):
    """The characters `start` to `end` (exclusive) of a caption name these regions."""

    start: int
    end: int
    region_ids: list[str]


class Composition(NamedTuple):
    """A paragraph and its linked phrases, in reading order."""

    caption: str
    spans: list[Span]


@dataclass(slots=True)
class _Mention:
    """What one noun phrase will name: a described object, or all the undescribed ones of a category."""

    category: str
    noun: Noun
    region_ids: list[str]
    boxes: list[Corners]
    description: Description | None = None
    follow_up: str = ""


def compose(
    width: int, height: int, image_captions: Sequence[str], objects: Sequence[SceneObject], most: int = MOST_OBJECTS
) -> Composition:
    """Write one paragraph: an image caption, then the most prominent objects, `most` at most, each linked.

    Places and relations come from the boxes alone. Only noun phrases built here are linked, never words found in a
    caption. An object may be linked twice, when a later one is placed by it. The same input gives the same paragraph.
    """
    opening = opening_of(image_captions)
    ranked = sorted(objects, key=lambda item: _prominence(item, width, height), reverse=True)
    paragraph = _Paragraph(opening, ranked, most)

    # A clause holds one described object, or all the undescribed ones that share a place.
    clauses: list[tuple[str, list[_Mention]]] = []
    undescribed_at: dict[str, list[_Mention]] = {}
    for mention in _mentions(ranked[:most], width, height, opening):
        where = place(mention.boxes[0]) if len(mention.boxes) == 1 else shared_place(mention.boxes)
        if mention.description:
            clauses.append((where, [mention]))
        elif where in undescribed_at:
            undescribed_at[where].append(mention)
        else:
            undescribed_at[where] = [mention]
            clauses.append((where, undescribed_at[where]))
    for where, mentions in clauses:
        paragraph.add(where, mentions)
    return Composition(paragraph.text, paragraph.spans)


def opening_of(image_captions: Sequence[str]) -> str:
    """The first of an image's captions that can open a paragraph, or nothing."""
    return next((closed(caption) for caption in image_captions if not is_lone_token(caption)), "")


def _prominence(item: SceneObject, width: int, height: int) -> float:
    """Area, falling to half as the centre nears a corner."""
    x, y, box_width, box_height = item.bbox
    across, down = (x + box_width / 2) / width - 0.5, (y + box_height / 2) / height - 0.5
    area = box_width * box_height * (1 - across * across - down * down)
    return area * _CAPTIONED_BONUS if item.captions else area


def _mentions(chosen: Sequence[SceneObject], width: int, height: int, opening: str) -> list[_Mention]:
    mentions: list[_Mention] = []
    groups: dict[str, _Mention] = {}
    said = {opening}
    for region_id, category, (x, y, box_width, box_height), captions in chosen:
        box = (x / width, y / height, (x + box_width) / width, (y + box_height) / height)
        noun = noun_for(category)
        for index, caption in enumerate(captions):
            if caption not in said and (description := describe(caption, noun)):
                said.add(caption)
                wants_more = len(mentions) < _OBJECTS_WITH_FOLLOW_UP
                more = follow_up(caption, captions[index + 1 :], noun, said) if wants_more else ""
                mentions.append(_Mention(category, noun, [region_id], [box], description, more))
                break
        else:
            if group := groups.get(category):
                group.region_ids.append(region_id)
                group.boxes.append(box)
            else:
                groups[category] = _Mention(category, noun, [region_id], [box])
                mentions.append(groups[category])
    return mentions


class _Paragraph:
    """The text and spans so far, and what the next clause may refer back to."""

    def __init__(self, opening: str, ranked: Sequence[SceneObject], most: int) -> None:
        self.text = opening
        self.spans: list[Span] = []
        self._categories = [item.category for item in ranked[:most]]
        self._left_out = {item.category for item in ranked[most:]}
        self._introduced: dict[str, int] = {}
        self._last_place = ""
        self._previous: _Mention | None = None
        self._landmark: _Mention | None = None
        self._last_anchor: _Mention | None = None
        self._can_extend = False
        # Wording rotates from a start that differs between images.
        self._turn = len(opening) + int(ranked[0].bbox[0])

    def add(self, where: str, mentions: list[_Mention]) -> None:
        """Write one clause that puts `mentions` at `where`."""
        self._turn += 1
        first = mentions[0]
        alone = len(mentions) == 1
        plural = not alone or len(first.boxes) > 1
        anchor, direction = self._anchor_for(first) if alone else (None, "")
        short = alone and not first.description

        extends = short and self._can_extend
        if extends:
            self.text = self.text[:-1] + (", and " if self._turn % 3 else ", while ")
        elif self.text:
            self.text += " "
        # An anchor mostly replaces the place; "on the right, to the right of the bus" would only stutter.
        if anchor and (where == self._last_place or direction.startswith("to the") or not self._turn % 2):
            where = location = ""
        elif not self.spans and where.endswith(("left", "right", "centre", "top", "bottom", "middle")):
            location = f"{where} of the picture"
        else:
            location = f"also {where}" if where == self._last_place else where

        if first.description:
            self._locate(location, anchor, direction, capital=True)
            self._describe(first, first.description)
        elif self._turn % 2 and not anchor and where != self._last_place:
            self._list(mentions, capital=not extends)
            self.text += f" {_PLACE_LAST_VERBS[self._turn % 3][plural]} {location}."
        else:
            self._locate(location, anchor, direction, capital=not extends)
            self.text += " are " if plural else " is "
            self._list(mentions, capital=False)
            self.text += "."

        self._can_extend = short and not extends
        self._last_place = where
        self._last_anchor = anchor
        self._previous = None if plural else first
        if not self._landmark and not plural and self._is_only_one(first):
            self._landmark = first

    def _is_only_one(self, mention: _Mention) -> bool:
        return self._categories.count(mention.category) == 1 and mention.category not in self._left_out

    def _anchor_for(self, mention: _Mention) -> tuple[_Mention | None, str]:
        """Find an object already named by which to place this one. Each third clause goes without, for variety."""
        if self._turn % 3 or len(self._categories) < 4:
            for anchor in (self._previous, self._landmark):
                if anchor and anchor is not self._last_anchor:
                    direction = relation(enclosing(mention.boxes), anchor.boxes[0])
                    # A group's outline can overlap what none of its members does.
                    if direction and (direction != "overlapping" or len(mention.boxes) == 1):
                        return anchor, direction
        return None, ""

    def _locate(self, location: str, anchor: _Mention | None, direction: str, *, capital: bool) -> None:
        """Write "on the right", "above the bus" or "on the right, above the bus,"."""
        words = location if not anchor else f"{location}, {direction} " if location else f"{direction} "
        self.text += words[0].upper() + words[1:] if capital else words
        if anchor:
            self._link(anchor.noun.definite("the" if self._is_only_one(anchor) else "this"), anchor)
            if location:
                self.text += ","

    def _describe(self, mention: _Mention, description: Description) -> None:
        adjectives, rest, form = description
        if form is Form.OPEN:
            self.text += " " if self.text[-1] == "," else ", "
        else:
            self.text += " is " if self._turn % 4 or self.text[-1] == "," else " there is "
        self._link(self._introduce(mention, adjectives), mention)
        self.text += rest + mention.follow_up

    def _list(self, mentions: list[_Mention], *, capital: bool) -> None:
        """Write "a cup, a fork and two plates"."""
        for index, mention in enumerate(mentions):
            if index:
                self.text += " and " if index == len(mentions) - 1 else ", "
            phrase = self._introduce(mention, "")
            if len(mention.boxes) > 1 and mention.category in self._left_out:
                self.text += "At least " if capital else "at least "
            elif capital:
                phrase = phrase[0].upper() + phrase[1:]
            self._link(phrase, mention)
            capital = False

    def _introduce(self, mention: _Mention, adjectives: str) -> str:
        earlier, count = self._introduced.get(mention.category, 0), len(mention.boxes)
        self._introduced[mention.category] = earlier + count
        if count > 1:
            return mention.noun.several(count, more=earlier > 0)
        return mention.noun.one(adjectives, earlier=earlier)

    def _link(self, phrase: str, mention: _Mention) -> None:
        start = len(self.text)
        self.text += phrase
        self.spans.append(Span(start, start + len(phrase), mention.region_ids.copy()))
