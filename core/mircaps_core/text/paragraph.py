"""The sentences of a composed caption, and what each may refer back to."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from mircaps_core.text.contacts import Contact
from mircaps_core.text.linking import Composition, SceneObject, Span
from mircaps_core.text.nouns import NUMBERS, Noun, noun_for, with_article
from mircaps_core.text.phrases import PEOPLE, VERBS
from mircaps_core.text.places import MOST_OF_THE_FRAME, Corners, relation
from mircaps_core.text.weave import Description, Form, predicate_of

# As a share of the frame: nobody finds a cup by the fork beside it.
_LEAST_ANCHOR = 0.015
# Labellers stop at about a dozen of a kind, and mark the rest as a crowd.
_MANY = 10


@dataclass(slots=True)
class Mention:
    """What one noun phrase will name: one object, or several of a category."""

    objects: list[SceneObject]
    boxes: list[Corners]
    noun: Noun
    description: Description | None = None
    # What the text has called it, once it has.
    known: str = ""
    plural: bool = False
    # One of a group that the opening names, and such a group once its members have their own sentences.
    is_member: bool = False
    is_placed: bool = False
    # By contact and category: what it carries, and the ids of those of its objects that do.
    carried: dict[tuple[Contact, str], tuple["Mention", set[str]]] = field(default_factory=dict)

    def carry(self, contact: Contact, host: str, thing: "Mention") -> None:
        things, hosts = self.carried.setdefault((contact, thing.objects[0].category), (thing, set()))
        hosts.add(host)
        if things is not thing:
            things.objects += thing.objects


class Paragraph:
    """Wording rotates from `turn`, which differs between images."""

    def __init__(self, start: Composition, turn: int) -> None:
        self.text, self.spans = start.caption, list(start.spans)
        # The categories that have more objects than will be named.
        self.left_out: set[str] = set()
        self._turn = turn + len(start.caption)
        self._introduced: dict[str, int] = {}
        self._called: dict[str, int] = {}
        self._members: set[str] = set()
        self._anchors: list[Mention] = []
        self._last_anchor: Mention | None = None
        self._last_place = ""
        self._can_extend = self._was_known = False

    def note(self, category: str, name: str, count: int) -> None:
        """Count objects that the text has named."""
        self._introduced[category] = self._introduced.get(category, 0) + count
        self._called[name] = self._called.get(name, 0) + (count or 1)

    def open_with(self, mentions: Sequence[Mention]) -> None:
        self.text = "The image shows "
        self._list(mentions)
        self.text += "."
        for mention in mentions:
            if mention.description and mention.description.rest == "." and not mention.description.more:
                mention.description = None  # all of it has been said

    def add(self, where: str, mentions: list[Mention]) -> None:
        """Write one clause that puts `mentions` at `where`."""
        self._turn += 1
        first = mentions[0]
        is_short = len(mentions) == 1 and not first.description and not first.carried
        if extends := is_short and self._can_extend and bool(first.known) == self._was_known:
            self.text = self.text[:-1] + ", and "
        elif self.text:
            self.text += " "
        start, self._was_known = len(self.text), bool(first.known)

        anchor, direction = (None, "") if first.known else self._anchor_for(mentions)
        if first.description:
            self._describe(first, first.description, where, anchor, direction)
        else:
            plural = len(mentions) > 1 or (first.plural if first.known else len(first.objects) > 1)
            if first.known or (not anchor and not first.carried and (where.startswith("across") or self._turn % 2)):
                spread = any(len(each.objects) > 1 for each in mentions)
                self._list(mentions)
                self.text += _being(where, plural=plural, spread=spread, also=where == self._last_place)
            else:
                self._locate(where, anchor, direction)
                self.text += " are " if plural else " is "
                self._list(mentions)
            if first.carried:
                self._carried(first)
            self.text += "."
        if not extends:
            self.text = self.text[:start] + self.text[start].upper() + self.text[start + 1 :]
        self._can_extend = is_short and not extends
        self._last_place, self._last_anchor = "" if anchor else where, anchor
        for mention in mentions:
            left, top, right, bottom = mention.boxes[0]
            if len(mention.objects) == 1 and (right - left) * (bottom - top) > _LEAST_ANCHOR:
                self._anchors.append(mention)

    def _anchor_for(self, mentions: Sequence[Mention]) -> tuple[Mention | None, str]:
        """An object with a name of its own from which every one of these lies in the same direction."""
        for anchor in (*self._anchors[:2], *self._anchors[2:][-1:]):
            direction = relation(mentions[0].boxes[0], anchor.boxes[0]) if anchor is not self._last_anchor else ""
            others = (relation(box, anchor.boxes[0]) for each in mentions for box in each.boxes)
            if direction and self._is_the_only(anchor) and all(other == direction for other in others):
                return anchor, direction
        return None, ""

    def _is_the_only(self, mention: Mention) -> bool:
        """Whether the text has named nothing else that "the ..." could mean."""
        if mention.is_member or mention.known == mention.noun.name:
            return self._introduced[mention.objects[0].category] == 1
        return self._called.get(mention.known) == 1

    def _locate(self, where: str, anchor: Mention | None, direction: str) -> None:
        """Write "on the right" or "above the bus"."""
        if anchor:
            self.text += f"{direction} "
            self._link(f"the {anchor.known}", anchor)
        else:
            self.text += f"also {where}" if where == self._last_place else where

    def _describe(
        self, mention: Mention, description: Description, where: str, anchor: Mention | None, direction: str
    ) -> None:
        modifiers, _, rest, form, plural, more = description
        if mention.known and (predicate := predicate_of(description)):
            rest, form = predicate, Form.CLAUSE
        if mention.known and rest == ".":
            rest = _being(where, plural=plural, spread=False, also=where == self._last_place) + rest
        else:
            self._locate(where, anchor, direction)
            self.text += ", " if form is Form.CLAUSE else " are " if plural else " is "
        if not mention.known:
            self._link(self._introduce(mention), mention)
        elif plural != mention.plural:  # "flames" after "a fire"
            self._link(f"the {modifiers}{description.name or mention.noun.name}", mention)
        else:
            is_said = f"{modifiers}{mention.known}" in self.text
            self._link(f"the {'' if is_said else modifiers}{mention.known}", mention)
        if form is Form.PROPERTY:
            self.text += " who" if mention.known in PEOPLE or mention.noun.name in PEOPLE else " that"
        self.text += rest
        for sentence in more:
            self.text += " "
            subject = f"The {description.name or mention.noun.name}"
            if sentence.startswith(f"{subject} ") and sentence[len(subject) + 1 :].partition(" ")[0] in VERBS:
                self._link(f"The {mention.known}" if plural == mention.plural else subject, mention)
                sentence = sentence[len(subject) :]
            self.text += sentence
        if mention.carried:
            self.text += " "
            self._link(f"{'The' if self._is_the_only(mention) else 'This'} {mention.known}", mention)
            self._carried(mention, as_sentence=True)
            self.text += "."

    def _carried(self, host: Mention, *, as_sentence: bool = False) -> None:
        """Write ", wearing a helmet", ", with two cups on it" or ", three of them wearing helmets"."""
        together: dict[tuple[Contact, frozenset[str]], list[Mention]] = {}
        for (contact, _), (things, hosts) in host.carried.items():
            together.setdefault((contact, frozenset(hosts)), []).append(things)
        for at, ((contact, bearers), listed) in enumerate(together.items()):
            share = f"{'one' if len(bearers) == 1 else NUMBERS[len(bearers) - 2]} of them"
            is_every = len(bearers) == len(host.objects)
            if contact in ("on", "in"):
                self.text += " and " if at else " has " if as_sentence else ", with "
                self._list(listed)
                self.text += f" {contact} {'it' if len(host.objects) == 1 else 'them' if is_every else share}"
                continue
            self.text += " and " if at else " is " if as_sentence else ", "
            if len(host.objects) > 1:
                self.text += f"{share} " if not is_every else "both " if len(bearers) == 2 else "all "
            self.text += f"{contact} "
            self._list(listed, counted=len(bearers) == 1, plain=True)

    def _list(self, mentions: Sequence[Mention], *, counted: bool = True, plain: bool = False) -> None:
        """Write "a cup, a fork and two plates". `plain` leaves out "another" and "more"."""
        for index, mention in enumerate(mentions):
            if index:
                self.text += " and " if index == len(mentions) - 1 else ", "
            if mention.known:
                self._link(f"the {mention.known}", mention)
                continue
            phrase = self._introduce(mention, plain=plain)
            if not counted:
                phrase = mention.noun.plural
            elif len(mention.objects) >= (2 if mention.objects[0].category in self.left_out else _MANY):
                self.text += "at least "
            self._link(phrase, mention)

    def _introduce(self, mention: Mention, *, plain: bool = False) -> str:
        """The phrase that first names it: by its caption's word for it if there is one, else by its category."""
        noun, category, count = mention.noun, mention.objects[0].category, len(mention.objects)
        earlier = 0 if plain else self._introduced.get(category, 0)
        modifiers, name = mention.description[:2] if mention.description else ("", "")
        name = noun.name if name in ("", category) else name
        mention.plural = count > 1 or bool(mention.description and mention.description.plural)
        self.note(category, name, 0 if mention.is_member else count)
        if count > 1:
            mention.known = noun.plural
            return noun.several(count, more=earlier > 0)
        mention.known = noun.definite("the").removeprefix("the ") if name == noun.name else name
        if mention.plural or (mention.description and noun_for(name).unit == "patch of "):
            return modifiers + name
        if noun.unit == "pair of " and not mention.description:
            mention.plural = True
        if mention.is_member and not modifiers and name == noun.name:
            is_first = category not in self._members
            self._members.add(category)
            return f"{'one' if is_first else 'another'} {noun.unit}{name}"
        return noun.one(modifiers, earlier=earlier) if name == noun.name else with_article(modifiers + name)

    def _link(self, phrase: str, mention: Mention) -> None:
        start = len(self.text)
        self.text += phrase
        self.spans.append(Span(start, len(self.text), [item.region_id for item in mention.objects]))


def _being(where: str, *, plural: bool, spread: bool, also: bool) -> str:
    """The verb and the place that follow a subject."""
    too = " also" * also
    if where == MOST_OF_THE_FRAME:
        return f"{too} {'take' if plural else 'takes'} up most of the frame"
    if where.startswith("across") and not spread:
        return f"{too} {'stretch' if plural else 'stretches'} {where}"
    return f" {'are' if plural else 'is'}{too} {'spread ' * (spread and where.startswith(('across', 'down')))}{where}"
