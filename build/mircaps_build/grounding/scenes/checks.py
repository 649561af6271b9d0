"""Hold a scene's links against its objects. A wrong link is put right if one object fits; else its sentence goes."""

# ruff: noqa: SIM905 (word lists read best as prose)

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from mircaps_build.captioning.answers import Reason, fault_of, repeats
from mircaps_build.grounding.asking import Lexicon, speaks_of_marks
from mircaps_build.grounding.image import Instance
from mircaps_build.verification.things import content_words, is_part, is_plural, things_in, words_of
from mircaps_core.text.linking import Composition, Span


class Fault(StrEnum):
    UNKNOWN_ID = "an unknown id"
    WRONG_CATEGORY = "an id of another category"
    SWAPPED = "the id of a look-alike"
    WRONG_COUNT = "a number that does not match its ids"
    LOOP = "a loop"
    MARKS = "talk of outlines or ids"
    NO_SENTENCE = "no sentence"
    UNVERIFIED = "the pixels do not bear it out"


@dataclass(frozen=True)
class Finding:
    fault: Fault
    text: str
    repaired: bool = False

    @property
    def reason(self) -> str:
        return f"link repaired: {self.fault}" if self.repaired else f"scene sentence dropped: {self.fault}"


@dataclass
class CheckedScene:
    """The sentences that hold, their spans now naming `Instance.id`s."""

    sentences: list[Composition] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def mentioned(self) -> set[str]:
        return ids_in(self.sentences)


_COLOURS = frozenset("black blue brown gray green orange pink purple red silver white yellow".split())
_MALE, _FEMALE = frozenset("man men boy boys".split()), frozenset("woman women girl girls lady ladies".split())
_COUNTS = {
    word: count
    for count, words in enumerate("a an one another|two both|three|four|five|six|seven|eight|nine|ten".split("|"), 1)
    for word in words.split()
}
_COLLECTIVE = re.compile(r"\b(?:of|few|dozen|crowd|couple|cluster|and)\b")
# "A man and a woman", but not "a man with a hat and a scarf".
_PAIR = re.compile(r"(?:(?! (?:with|in|on|wearing|holding|carrying) ).)* and an? ")
# From here on, a clause speaks of something else.
_TURN = re.compile(
    r"[;:]|\b(?:next to|near|beside|behind|in front of|above|below|under|between|while|whereas|past|towards?|and an?"
    r"|to the (?:left|right) of|on an?|on the(?! (?:far )?(?:left|right)))\b"
)
# The "red umbrella" of "opens a red umbrella": a colour that is not of the subject, nor of what it wears.
_OTHER_COLOURED_THING = re.compile(
    r"(?<!\bin)(?<!\bis)(?<!\bhas)(?<!with)(?<!wears)(?<!wearing) (?:an?|the|his|her|its|some) (?:[\w-]+ )??"
    rf"((?:{'|'.join(sorted(_COLOURS))}|grey) [\w-]+)"
)
_SIDE = re.compile(
    r"\b(?:on|at|in(?= the (?:top|bottom|upper|lower))) the (?:(?:far|top|bottom|upper|lower)[ -])?(left|right)"
    r"(?:-hand)?+(?: side| edge| corner)?+"
    r"(?! (?:of (?!the (?:image|picture|frame|scene|photo))|hand|arm|leg|foot|lane))\b"
)
# A centre this far past the middle is on the other side, whoever judges.
_CLEARLY = 0.1


def ids_in(sentences: Iterable[Composition]) -> set[str]:
    return {id_ for sentence in sentences for span in sentence.spans for id_ in span.region_ids}


def check_scene(
    sentences: Sequence[Composition], items: Sequence[Instance], width: int, lexicon: Lexicon
) -> CheckedScene:
    """`sentences` name `items` by number, from 1. `width` is the whole image's, which "on the left" refers to."""
    return _SceneChecker(sentences, items, width, lexicon).run()


class _SceneChecker:
    def __init__(
        self, sentences: Sequence[Composition], items: Sequence[Instance], width: int, lexicon: Lexicon
    ) -> None:
        self._sentences, self._width, self._lexicon = sentences, width, lexicon
        self._items = {str(number): item for number, item in enumerate(items, 1)}
        self._rightly_named = {
            self._items[number]
            for sentence in sentences
            for span in sentence.spans
            for number in span.region_ids
            if number in self._items
            and lexicon.agrees(sentence.caption[span.start : span.end], self._items[number].category)
        }

    def run(self) -> CheckedScene:
        checked, mentioned = CheckedScene(), set[str]()
        for sentence in self._sentences:
            linked, findings = self._linked(sentence)
            if fault := self._fault_of(linked, checked.sentences, mentioned):
                findings = [Finding(fault, sentence.caption)]
            if failed := [finding for finding in findings if not finding.repaired]:
                checked.findings.append(failed[0])
            else:
                checked.sentences.append(linked)
                checked.findings += findings
                mentioned |= ids_in([linked])
        return checked

    def _fault_of(self, sentence: Composition, earlier: Sequence[Composition], mentioned: set[str]) -> Fault | None:
        if reason := fault_of(sentence.caption, "stop"):
            return Fault.LOOP if reason == Reason.LOOP else Fault.NO_SENTENCE
        if speaks_of_marks(sentence.caption):
            return Fault.MARKS
        # Two look-alikes may well get the same words, so only a sentence that names nothing new can be a repeat.
        own = ids_in([sentence])
        alike = (other.caption for other in earlier if own <= ids_in([other]))
        return Fault.LOOP if own <= mentioned and repeats(sentence.caption, alike, ()) else None

    def _linked(self, sentence: Composition) -> tuple[Composition, list[Finding]]:
        caption, spans, findings = sentence.caption, list[Span](), list[Finding]()
        for at, span in enumerate(sentence.spans):
            phrase = caption[span.start : span.end]
            until = sentence.spans[at + 1].start if at + 1 < len(sentence.spans) else len(caption)
            after = _TURN.split(caption[span.end : until], maxsplit=1)[0]
            after = _OTHER_COLOURED_THING.sub(self._if_it_tells_apart, after)
            # What follows a later phrase may still be about the sentence's subject, so it counts only after a fault.
            clause = f"{_lead(caption[: span.start])} {phrase}{after}" if at == 0 else phrase + after * bool(findings)
            items, fault = self._meant(phrase, clause.lower(), span.region_ids)
            if fault:
                findings.append(Finding(fault, phrase, repaired=bool(items)))
            if items:
                spans.append(Span(span.start, span.end, [item.id for item in items]))
        # Half of a swap was put right, and now two phrases name one object.
        if findings and len({tuple(span.region_ids) for span in spans}) < len(spans):
            findings.append(Finding(Fault.SWAPPED, caption))
        return Composition(caption, spans), findings

    def _if_it_tells_apart(self, thing: re.Match[str]) -> str:
        return thing[0] if any(thing[1] in _brief(item).lower() for item in self._items.values()) else ""

    def _meant(self, phrase: str, clause: str, numbers: Sequence[str]) -> tuple[list[Instance], Fault | None]:
        """The objects that the phrase names. None at all, without a fault, for a word such as "it"."""
        fitting = [item for item in self._items.values() if self._lexicon.agrees(phrase, item.category)]
        given = [self._items[number] for number in numbers if number in self._items]
        agreeing = [item for item in given if item in fitting]
        fault = Fault.UNKNOWN_ID if len(given) < len(numbers) else None
        if not fitting:
            is_no_object = all(map(is_part, things_in(phrase)))
            return [], None if is_no_object and not fault else fault or Fault.WRONG_CATEGORY
        fault = fault or (Fault.WRONG_CATEGORY if len(agreeing) < len(given) else None)
        count = _count_of(phrase)
        if count != 1:
            if _takes_in_a_look_alike(phrase.lower(), agreeing, fitting):
                return [], Fault.SWAPPED
            fits = count in (None, len(agreeing)) and not any(self._misplaced(item, clause) for item in agreeing)
            return (agreeing, fault) if fits and agreeing else ([], fault or Fault.WRONG_COUNT)
        if len(agreeing) == 1:
            return self._unless_swapped(agreeing[0], fitting, clause, fault)
        if not agreeing and words_of(phrase)[0] not in ("the", "this", "that"):
            # "Another bus" cannot be the bus that has its own phrase.
            fitting = [item for item in fitting if item not in self._rightly_named]
        return self._only_match(agreeing or fitting, clause), fault or Fault.WRONG_COUNT

    def _unless_swapped(
        self, item: Instance, fitting: Sequence[Instance], clause: str, fault: Fault | None
    ) -> tuple[list[Instance], Fault | None]:
        if self._misplaced(item, clause) or _other_sex(item, clause):
            return self._only_match(fitting, clause), Fault.SWAPPED
        if _other_colour(item, clause):
            # A colour that its brief caption lacks may be true of it too, unless another object fits better.
            rivals = [other for other in fitting if _colours(_brief(other)) & _colours(clause)]
            if better := [other for other in rivals if _support(other, clause) > _support(item, clause)]:
                return self._only_match(better, clause), Fault.SWAPPED
        return [item], fault

    def _only_match(self, items: Sequence[Instance], clause: str) -> list[Instance]:
        """The one object that the clause can mean, if there is just one."""
        possible = [item for item in items if not (self._misplaced(item, clause) or _other_sex(item, clause))]
        possible = [item for item in possible if not _other_colour(item, clause)]
        if len(possible) > 1 and _colours(clause):
            best = max(_support(item, clause) for item in possible)
            possible = [item for item in possible if _support(item, clause) == best]
        return possible if len(possible) == 1 else []

    def _misplaced(self, item: Instance, clause: str) -> bool:
        sides = set(_SIDE.findall(clause))
        offset = (item.bbox[0] + item.bbox[2] / 2) / self._width - 0.5
        return (sides == {"left"} and offset > _CLEARLY) or (sides == {"right"} and offset < -_CLEARLY)


def _lead(text: str) -> str:
    """The "On the left" that opens a sentence, unless the sentence goes on about something unlinked."""
    side = _SIDE.match(text.lower())
    return f"{side[0]}," if side and not things_in(text[side.end() :]) else ""


def _count_of(phrase: str) -> int | None:
    """How many objects the phrase speaks of; None for an open plural."""
    words = [word for word in words_of(phrase) if word != "the"]
    head = (things_in(phrase) or [phrase])[0]
    stated = int(words[0]) if words[0].isdecimal() and len(words[0]) < 6 else _COUNTS.get(words[0])
    if stated and stated > 1:
        return stated
    before_the_head = phrase.lower().partition(head)[0] + head
    if is_plural(head) or _PAIR.match(phrase) or _COLLECTIVE.search(re.sub(r"\w+ and (?!an? )", "", before_the_head)):
        return None
    return 1 if stated or not head.endswith(("sheep", "craft", "deer", "fish")) else None


def _brief(item: Instance) -> str:
    return item.brief or " ".join(item.captions)


def _colours(text: str) -> frozenset[str]:
    return _COLOURS & set(re.findall("[a-z]+", text.lower().replace("grey", "gray")))


def _other_colour(item: Instance, clause: str) -> bool:
    said, own = _colours(clause), _colours(_brief(item))
    return bool(said and own and said.isdisjoint(own))


def _other_sex(item: Instance, clause: str) -> bool:
    said, own = ({word for thing in things_in(text)[:1] for word in thing.split()} for text in (clause, _brief(item)))
    return bool((said & _MALE and own & _FEMALE) or (said & _FEMALE and own & _MALE))


def _takes_in_a_look_alike(phrase: str, named: Sequence[Instance], fitting: Sequence[Instance]) -> bool:
    """Whether "two women" has a man's id, or "two red cars" a blue one's while a red one is left out."""
    if len(things_in(phrase)) > 1:
        return False
    has_rival = any(_colours(_brief(item)) & _colours(phrase) for item in fitting if item not in named)
    return any(_other_sex(item, phrase) or (has_rival and _other_colour(item, phrase)) for item in named)


def _support(item: Instance, clause: str) -> tuple[int, int]:
    """How many of the clause's words the object's description has, and how many its brief caption."""
    words = content_words(clause)
    return len(words & content_words(item.description or _brief(item))), len(words & content_words(_brief(item)))
