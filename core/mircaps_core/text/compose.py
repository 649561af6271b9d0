"""Compose a grounded caption without a model, from captions and the geometry of boxes."""

import re
from collections.abc import Sequence
from itertools import islice
from operator import attrgetter

from mircaps_core.text.contacts import CARRIED, Contact, contact_of
from mircaps_core.text.linking import PAIR, Composition, LinkedPhrase, SceneObject, links_in
from mircaps_core.text.nouns import Noun, noun_for, spoken_noun
from mircaps_core.text.paragraph import Mention, Paragraph
from mircaps_core.text.phrases import PEOPLE
from mircaps_core.text.places import place, shared_place
from mircaps_core.text.weave import Description, Form, adds_to, closed, describe, is_lone_token, predicate_of

MOST_OBJECTS = 15
NO_OPENING_ASPECTS = ("size", "colour", "state", "detail")
"""Captions of these aspects speak of something that the reader has not met yet."""

# A captioned object outranks an uncaptioned one of up to this many times its area.
_CAPTIONED_BONUS = 1.3
# Only the most prominent objects get a second sentence; fifteen objects with seven captions each are no paragraph.
_OBJECTS_WITH_FOLLOW_UP = 3
_OPENINGS_TRIED = 3
_MOST_IN_AN_OVERVIEW = 3
# The same for captions whose aspect is not known.
_NO_OPENING = re.compile(
    r"(?:Its?|They|Their|He|She|His|Her) (?!is an? |shows )|The (?:largest|smallest|size|colou?rs?) "
    r"|Th(?:e|is) [^.]*?\b(?:(?:takes?|taking) up|occup(?:y|ies|ying)|compared (?:to|with)|in (?:size|colou?r))\b"
)
_CAPTIONS = attrgetter("captions")
_SHIP = re.compile(r"(?:ship|vessel)s?\b")


def compose(
    width: int, height: int, image_captions: Sequence[str], objects: Sequence[SceneObject], *, every: bool = False
) -> Composition:
    """Write one paragraph: what the image shows, then its 15 most prominent objects, or `every` one, each linked.

    It opens with an image caption, whose phrases are linked where that is certain, and later sentences refer back
    to them. Places and relations come from the boxes and masks alone. The same input gives the same paragraph.
    """
    opening, links = _opening(image_captions, objects, width)
    named = {item.region_id for each in links for item in each.objects}
    ranked = _ranked(objects, width, height)
    chosen = ranked
    if not every and len(ranked) > MOST_OBJECTS:
        others = [item for item in ranked[:MOST_OBJECTS] if item.region_id not in named]
        chosen = [item for item in ranked if item.region_id in named] if named else []
        chosen += others[: max(MOST_OBJECTS - len(named), 0)]
    scene = _ScenePlan(width, height, Composition(opening, [each.span for each in links]), objects, chosen)
    return scene.written(links, named, every=every)


def complete(width: int, height: int, written: Composition, objects: Sequence[SceneObject]) -> Composition:
    """Go on from a linked text about `objects`, until every one of them is linked."""
    named = {region_id for span in written.spans for region_id in span.region_ids}
    omitted = _ranked([item for item in objects if item.region_id not in named], width, height)
    scene = _ScenePlan(width, height, written, objects, omitted)
    for item in objects:
        if item.region_id in named:
            scene.paragraph.note(item.category, scene.noun(item.category).name, 1)
    return scene.written([], set(), every=True)


def _opening(captions: Sequence[str], objects: Sequence[SceneObject], width: int) -> tuple[str, list[LinkedPhrase]]:
    """The first caption that says what the image shows, unless only one of the next can be linked."""
    first = ""
    for caption in islice(filter(_can_open, captions), _OPENINGS_TRIED):
        # A later caption that says "the bus" counts on an earlier one.
        if not (first and caption.startswith("The ")):
            links = links_in(text := closed(caption), objects, width)
            if links and not (first and links[0].phrase.determiner == "the"):
                return text, links
            first = first or text
    return first, []


def _can_open(caption: str) -> bool:
    return not is_lone_token(caption) and not _NO_OPENING.match(caption)


def _ranked(objects: Sequence[SceneObject], width: int, height: int) -> list[SceneObject]:
    def prominence(item: SceneObject) -> float:
        """Area, falling to half as the centre nears a corner."""
        x, y, box_width, box_height = item.bbox
        across, down = (x + box_width / 2) / width - 0.5, (y + box_height / 2) / height - 0.5
        area = box_width * box_height * (1 - across * across - down * down)
        return area * _CAPTIONED_BONUS if item.captions else area

    return sorted(objects, key=prominence, reverse=True) if len(objects) > 1 else list(objects)


class _ScenePlan:
    """Decides what is said of the `chosen` objects, and in which order."""

    def __init__(
        self, width: int, height: int, start: Composition, objects: Sequence[SceneObject], chosen: list[SceneObject]
    ) -> None:
        self._width, self._height, self._objects, self._chosen = width, height, objects, chosen
        self._opening = start.caption
        self.paragraph = Paragraph(start, int(chosen[0].bbox[0]) if chosen else 0)

    def noun(self, category: str) -> Noun:
        if category == "watercraft" and _SHIP.search(self._opening):
            return noun_for("vessel")
        return spoken_noun(category)

    def written(self, links: Sequence[LinkedPhrase], named: set[str], *, every: bool) -> Composition:
        paragraph, descriptions = self.paragraph, self._descriptions(named)
        carried = self._contacts(named, descriptions)
        # A head is part of somebody, and no object beside them.
        parts = {region_id for region_id, (contact, _) in carried.items() if contact == "part"}
        carried = {region_id: found for region_id, found in carried.items() if found[0] != "part"}
        chosen = [item for item in self._chosen if every or item.region_id not in parts] if parts else self._chosen
        if not every and len(chosen) < len(self._objects):
            ids = {item.region_id for item in chosen}
            paragraph.left_out = {item.category for item in self._objects if item.region_id not in ids}

        free = [item for item in chosen if item.region_id not in carried] if carried else chosen
        if self._opening:
            known = [self._known(each) for each in (_first_links(links) if len(links) > 1 else links)]
            for mention in known:
                if len(mention.objects) == 1:
                    mention.description = descriptions.get(mention.objects[0].region_id)
                paragraph.note(mention.objects[0].category, mention.known, len(mention.objects))
        else:
            known = self._overview(free, descriptions)
        mentions = self._mentions(known, free, descriptions)
        if carried:
            owners = {item.region_id: mention for mention in reversed(mentions) for item in mention.objects}
            for item in chosen:
                if found := carried.get(item.region_id):
                    owners[found[1]].carry(found[0], found[1], self._mention([item]))
        for where, together in _clauses(mentions):
            paragraph.add(where, together)
        return Composition(paragraph.text, paragraph.spans)

    def _mention(self, items: list[SceneObject]) -> Mention:
        width, height = self._width, self._height
        boxes = [(x / width, y / height, (x + w) / width, (y + h) / height) for _, _, (x, y, w, h), _, _ in items]
        return Mention(items, boxes, self.noun(items[0].category))

    def _known(self, link: LinkedPhrase) -> Mention:
        mention, phrase = self._mention(link.objects), link.phrase
        is_title = not phrase.name.islower() and (phrase.determiner or phrase.modifiers or phrase.name.isupper())
        mention.known, mention.plural = phrase.name if is_title else phrase.name.lower(), phrase.plural
        if phrase.name == PAIR:
            mention.known = mention.noun.several(2)
        return mention

    def _descriptions(self, named: set[str]) -> dict[str, Description]:
        """For each object, its first caption that names it and says something new; failing that, one to quote."""
        found: dict[str, Description] = {}
        said = {self._opening}
        for region_id, category, _, captions, _ in filter(_CAPTIONS, self._chosen):
            best = None
            for at, caption in enumerate(captions):
                if caption in said or not (description := describe(caption, category)):
                    continue
                if region_id in named:
                    more = tuple(each for each in description.more if adds_to(self._opening, each.split()[2:]))
                    description = description._replace(more=more)
                    is_repeat = not more and description.modifiers.lower() in self._opening.lower()
                    if is_repeat and not adds_to(self._opening, description.rest.split()):
                        continue
                if not best or description.form is not Form.QUOTED:
                    best = at, description
                if description.form is not Form.QUOTED:
                    break
            if best:
                at, description = best
                said.add(captions[at])
                if len(found) >= MOST_OBJECTS:
                    description = description._replace(more=())
                elif len(found) < _OBJECTS_WITH_FOLLOW_UP and not description.more and at + 1 < len(captions):
                    description = self._followed_up(description, category, captions[at:], said)
                found[region_id] = description
        return found

    def _followed_up(self, first: Description, category: str, captions: Sequence[str], said: set[str]) -> Description:
        """With one more sentence, such as "It is parked.", from a caption that adds to the first."""
        for caption in captions[1:]:
            if caption in said or not (other := describe(caption, category)):
                continue
            if adds_to(f"{captions[0]} {self._opening}", (predicate := predicate_of(other)).split()[1:]):
                said.add(caption)
                name = first.name or self.noun(category).name
                subject = f"The {name}" if name in PEOPLE else "They" if other.plural else "It"
                return Description(*first[:-1], (subject + predicate,))
        return first

    def _contacts(self, named: set[str], descriptions: dict[str, Description]) -> dict[str, tuple[Contact, str]]:
        """For each object of which there is nothing else to say, how it touches which other."""
        found: dict[str, tuple[Contact, str]] = {}
        plain = [item for item in self._chosen if item.category in CARRIED and item.region_id not in descriptions]
        if not plain:
            return found
        chosen = {item.region_id for item in self._chosen}
        # A crowd would take time in the square of its size.
        for item in [item for item in plain if item.region_id not in named][:MOST_OBJECTS]:
            # Any wearer will do for a head, so it needs no search of the crowd.
            among = self._chosen if item.category == "head" else self._objects
            contact = contact_of(item, among, [self._height, self._width])
            if contact and contact[1].region_id in chosen:
                found[item.region_id] = contact[0], contact[1].region_id
        hosts = {host for _, host in found.values()}
        return {region_id: contact for region_id, contact in found.items() if region_id not in hosts}

    def _overview(self, objects: Sequence[SceneObject], descriptions: dict[str, Description]) -> list[Mention]:
        """Open with the most prominent kinds of object."""
        kinds: dict[str, list[SceneObject]] = {}
        for item in objects:
            kinds.setdefault(item.category, []).append(item)
        mentions = [self._mention(items) for items in list(kinds.values())[:_MOST_IN_AN_OVERVIEW]]
        for mention in mentions:
            if len(mention.objects) == 1:
                mention.description = descriptions.get(mention.objects[0].region_id)
        if mentions:
            self.paragraph.open_with(mentions)
        return mentions

    def _mentions(
        self, known: list[Mention], objects: Sequence[SceneObject], descriptions: dict[str, Description]
    ) -> list[Mention]:
        """Those that the opening names, then one for each described object, and one for the rest of a category."""
        mentions: list[Mention] = []
        for mention in known:
            described = [item for item in mention.objects if item.region_id in descriptions]
            if len(mention.objects) > 1 and described:
                mention.is_placed = True
                for item in described:
                    member = self._mention([item])
                    member.description, member.is_member = descriptions[item.region_id], True
                    mentions.append(member)
            mentions.append(mention)
        named = {item.region_id for mention in known for item in mention.objects}
        groups: dict[tuple[str, str], list[SceneObject]] = {}
        for item in objects:
            if item.region_id not in named:
                groups.setdefault((item.category, item.region_id * (item.region_id in descriptions)), []).append(item)
        for (_, region_id), items in groups.items():
            mentions.append(self._mention(items))
            mentions[-1].description = descriptions.get(region_id)
        return mentions


def _first_links(links: Sequence[LinkedPhrase]) -> list[LinkedPhrase]:
    """Without those that refer back."""
    return [each for at, each in enumerate(links) if all(each.objects != other.objects for other in links[:at])]


def _clauses(mentions: Sequence[Mention]) -> list[tuple[str, list[Mention]]]:
    """A clause holds one object of which more is said, or all the others that share a place and are new, or are not."""
    clauses: list[tuple[str, list[Mention]]] = []
    sharing: dict[tuple[str, bool], list[Mention]] = {}
    for mention in mentions:
        where = place(mention.boxes[0]) if len(mention.boxes) == 1 else shared_place(mention.boxes)
        if mention.description or mention.carried:
            clauses.append((where, [mention]))
        elif not mention.is_placed:
            together = sharing.setdefault((where, not mention.known), [])
            if not together:
                clauses.append((where, together))
            together.append(mention)
    return clauses
