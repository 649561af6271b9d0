"""What labels and metadata say about a subject, in words for prompts."""

import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from mircaps_build.captioning.recipe import Recipe, filled
from mircaps_build.verification.things import is_plural, things_in, with_article
from mircaps_core.printable import listed
from mircaps_core.text.nouns import noun_for

_MOST_CATEGORIES = 6
_LONGEST_NAME = 80
# An image is about one box if that has this many times the area of the next of its category, else about them all.
_DOMINANCE = 2
_SHARES = (
    (0.01, "a tiny part"), (0.07, "a small part"), (0.14, "about a tenth"), (0.225, "about a fifth"),
    (0.29, "about a quarter"), (0.41, "about a third"), (0.59, "about half"), (0.9, "most"),
)  # fmt: skip
# Safety datasets name a wearer after the gear: `NO-Safety Vest` is a person, and `with_mask` a head.
_GEAR_CLASS = re.compile(r"(?:no|non|not wearing|with(?:out)?)[ -]+(?:\w+ )?(\w+?)(?:e?s)?", re.IGNORECASE)
_WEARERS = {
    **dict.fromkeys(("helmet", "hardhat", "hat", "cap", "mask", "goggl", "glass", "earmuff"), "head"),
    **dict.fromkeys(("vest", "jacket", "harness", "uniform", "suit", "ppe", "seatbelt", "belt"), "person"),
    "glov": "hand",
    "glove": "hand",
    "boot": "foot",
    "sho": "foot",
}
_QUALIFIED = re.compile(r"(.+?)[ -](?:with|without|wearing|not wearing|no|w/o)[ -].+", re.IGNORECASE)


class BoxFacts(NamedTuple):
    """`share` is the part of the visible image that the box covers, and `side` that of a square of its area."""

    category: str
    source_class: str | None
    share: float
    side: float = math.inf


@dataclass(frozen=True)
class Facts:
    """Everything is empty for an image without labels. `known` holds the names of things that labels vouch for."""

    name: str = ""
    kind: str = ""
    largest: str = ""
    share: str = ""
    objects: str = ""
    known: tuple[str, ...] = ()
    side: float = math.inf

    def named(self, name: str) -> "Facts":
        return replace(self, name=name)

    def placeholders(self) -> dict[str, str]:
        """Those that have a value."""
        values = {"largest": self.largest, "share": self.share, "objects": self.objects}
        values = {key: value for key, value in values.items() if value}
        if self.kind:
            values["a_kind"] = with_article(self.kind)
        if self.name:
            verbs = ("are", "have", "") if is_plural(self.name) else ("is", "has", "s")
            values |= dict(zip(("is", "has", "s"), verbs, strict=True))
            values |= {"name": self.name, "a_name": with_article(self.name)}
        return values


def region_facts(recipe: Recipe, box: BoxFacts, metadata: str | None) -> Facts:
    name, kind = name_of(recipe, box.category, box.source_class), _kind(recipe, box, metadata)
    return Facts(name, kind, known=(name, box.category, *things_in(f"A {kind}")), side=box.side)


def image_facts(recipe: Recipe, boxes: Sequence[BoxFacts], metadata: str | None) -> Facts:
    """An image is about its largest box, or about all of that category where none stands out."""
    if not boxes:
        return Facts()
    boxes = sorted(boxes, key=lambda box: -box.share)
    names = [name_of(recipe, box.category, box.source_class) for box in boxes]
    counts = Counter(names)
    facts = region_facts(recipe, boxes[0], metadata)
    plurals = {name: noun_for(name.lower()).plural for name in counts}
    objects = listed([_counted(name, count) for name, count in list(counts.items())[:_MOST_CATEGORIES]])
    facts = replace(
        facts,
        largest=f"pair of {facts.name}" if is_plural(facts.name) else facts.name,
        share=next((words for limit, words in _SHARES if boxes[0].share < limit), "nearly all"),
        objects=objects,
        known=(*facts.known, *counts, *(plurals[name] for name in counts if counts[name] > 1)),
        side=math.inf,
    )
    peers = [box for box, name in zip(boxes, names, strict=True) if name == facts.name]
    if len(peers) > 1:
        facts = replace(facts, largest=f"largest {facts.largest}")
        alike = boxes[0].share < _DOMINANCE * peers[1].share
        if alike and not facts.kind and not noun_for(facts.name.lower()).unit:
            facts = facts.named(plurals[facts.name])
    return facts


def name_of(recipe: Recipe, category: str, source_class: str | None = None) -> str:
    """What prompts call a box."""
    if name := recipe.names.get(_plain(source_class or "").lower()) or recipe.names.get(category):
        return name
    label = _plain(category)
    if gear := _GEAR_CLASS.fullmatch(label):
        return _WEARERS.get(gear[1].lower(), label)
    return qualified[1] if (qualified := _QUALIFIED.fullmatch(label)) else label


def _kind(recipe: Recipe, box: BoxFacts, metadata: str | None) -> str:
    if (sources := recipe.kinds.get(box.category)) is None:
        return ""
    if kind := sources.classes.get(_plain(box.source_class or "").lower()):
        return kind
    facts = json.loads(metadata or "{}")
    values = {key.lower(): _plain(str(value)) for key, value in facts.items() if isinstance(value, str | int)}
    kinds = (filled(pattern, {key: value for key, value in values.items() if value}) for pattern in sources.metadata)
    kind = next(filter(None, kinds), "")
    # "Cessna" and "Cessna 172" make one "Cessna 172".
    return sources.classes.get(kind.lower()) or re.sub(r"^(.+ )\1", r"\1", kind)


def _plain(label: str) -> str:
    """A label as words on one line: `001.Black_footed_Albatross` gives `Black footed Albatross`."""
    return " ".join(re.sub(r"^\d+\.(?=[^\W\d])", "", label).replace("_", " ").split())[:_LONGEST_NAME]


def _counted(name: str, count: int) -> str:
    """Sources leave objects unlabelled, so a count is never given as a number."""
    noun = noun_for(name.lower())
    if count == 1 or noun.unit:
        return with_article(name)
    return f"many {noun.plural}" if count > 8 else noun.plural
