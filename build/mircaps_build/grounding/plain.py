"""Stages 2 and 3 for a small model, which can neither follow an outline nor write markers."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from mircaps_build.captioning.answers import Reason, fault_of, sentence_of
from mircaps_build.engines import Dialogue, Job, Reply, Request
from mircaps_build.engines.stops import sentences_in
from mircaps_build.engines.tasks import Task
from mircaps_build.grounding.asking import Asking
from mircaps_build.grounding.image import GroundingImage, Instance, Views
from mircaps_build.grounding.objects import ObjectDescriber, ObjectDescription
from mircaps_build.grounding.scenes.checks import Fault, Finding, check_scene, ids_in
from mircaps_build.grounding.scenes.writer import Scene, scene_objects
from mircaps_build.verification.things import content_words, is_plural, with_article, without_clause_about
from mircaps_build.verification.verifier import SentenceVerdict
from mircaps_core.text.compose import compose
from mircaps_core.text.linking import Composition, SceneObject, Span, described_traits, differ, link, traits_of
from mircaps_core.text.phrases import is_person, phrases_in
from mircaps_core.text.weave import closed, describe

# A small model repeats long instructions in place of following them. Each question has the start of its answer.
_BRIEF = "Write a short caption for this picture of {a_name}."
_LOOKS = (
    ("Describe this {name} in detail: its colours, parts and materials.", "The {name}"),
    ("What parts of the {name} can be seen?", "The {name} {has}"),
    ("What shape and surface does the {name} have?", "The {name} {be}"),
)
# Asked about hair, hands or shoes, it makes them up.
_LOOKS_OF_PEOPLE = (
    ("What is the {name} wearing?", "The {name} is wearing"),
    ("Describe this {name} in detail: hair, clothes and pose.", "The {name}"),
)
_SURROUNDINGS = (
    ("What {be} the {name} doing, and where?", "The {name} {be}"),
    ("Describe this {name} and what is next to it.", "The {name}"),
    ("What is beside the {name}?", "Next to the {name}"),
    ("What can be seen behind the {name}?", "Behind the {name}"),
)
_SCENE = "Describe this image in one paragraph. It shows: {names}."
_DETAIL_TOKENS, _SCENE_TOKENS, _MOST_NAMES = 64, 128, 6
# In pixels. Of a smaller object, it describes what such things usually look like.
_LEAST_AREA_FOR_DETAILS = 64 * 64
# The longer it goes on, the more it makes up.
_MOST_DETAILS_A_VIEW = 4
# Of the details that it only just confirms, too many are false.
_LEAST_SCORE_OF_A_DETAIL = 0.7

# From here on, it guesses or pads.
_GUESS = re.compile(
    r",? (?:(?:and|as|which|who|that)(?: it| he| she| they)? )?(?:(?:is|are) )?(?:likely|possibly|probably|perhaps"
    r"|suggest\w*|indicat\w+|adding|adds|providing|creating|giving|emphasi\w+|highlighting|enjoying|engag\w+|designed"
    r"|used (?:for|to)|typical\w*|common(?:ly)?|(?:appear|seem)(?:s|ing)? to|m(?:ay|ight) be|could be)\b|, which "
)
_PADDING = re.compile(
    r"\b(?:atmosphere|overall|captures|condition|well-maintained|design|(?:main|central) (?:focus|subject|object)"
    r"|(an? \w+ (?!and\b)\w+)\b.* \1)\b"
)
_JUST_BEING_THERE = content_words("sitting placed positioned located situated")
# It cannot read, tell left from right or judge an age, and it gives every face the same eyes.
_BEYOND_IT = re.compile(
    r'[\d"\u201c]|\b(?:left|right|cent(?:er|re)|text|words?|logo|letters?|twenties|thirties|eyes|made of|not|no)\b'
)
# About an object on grey, where it is and whether it moves are made up.
_MADE_UP_PLACE = re.compile(
    r",?(?: and)?(?: it)?(?: (?:is|are))?(?: (?:parked|placed|shown|seen|displayed|positioned|sitting|standing|walking"
    r"|driving|lying|floating|flying|resting|scattered))\b.*"
    r"|,?(?: (?:is|are))?(?: \w+ing)? (?:on|in|against|near|next to)"
    r" (?:an?|the) (?:[\w-]+ ){0,3}(?:background|backdrop|surface|floor|ground|room|street|road|lot|table|wall)\b.*"
)
# A sentence that ends so holds without the side.
_SIDE = re.compile(r"(?<!\bis)(?<!\bare)(?<!ed) on (?:the|its|his|her) (?:left|right)(?: side)?(?: of \w+ \w+)?(?=\.$)")
_NEXT_CLAUSE = re.compile(r", and (?=(?:it|he|she|they|its|his|her|there)\b|the (?:\w+ ){1,3}(?:is|are|has) )")
_SUBJECT = re.compile(r"(?:(?P<owner>Its|His|Her|Their)|(?:It|He|She|They)(?P<be>'s| is| are)|It|He|She)\b")
_DEFINITION = re.compile(r"The (?:[\w-]+ ){1,3}?is (an? .*)")
_PRONOUNS = {frozenset(["male"]): "He", frozenset(["female"]): "She"}
_REFERS_BACK = re.compile(r"(?:Its?|He|His|She|Her|They|Their|This|These|Another|Additionally|Also)\b")
_OPENER = re.compile(r"\A(?:In th(?:e|is) (?:image|picture|photo),|The image captures(?: an? \w+ scene of)?) (\w)")


class PlainDescriber(ObjectDescriber):
    """An object's looks are asked and verified on the object alone.

    What it does and where is asked and verified on a close-up, unless that shows another of its kind.
    """

    def __init__(self, asking: Asking) -> None:
        super().__init__(asking)
        self._small, self._brief_prompt, self._free_start = True, _BRIEF, "A"

    def describe(
        self, views: Views, items: Sequence[Instance], keep: Callable[[Instance, ObjectDescription], None]
    ) -> Task[None]:
        def one(item: Instance) -> Task[None]:
            is_large = item.bbox[2] * item.bbox[3] >= _LEAST_AREA_FOR_DETAILS
            ((brief, found),) = yield [Job(partial(views.focused, item), self._alone(item, is_large=is_large))]
            if is_large and found.text and found.final and not views.shows_a_look_alike(item):
                dialogue = self._extended(item, found, _SURROUNDINGS, on_grey=False)
                (found,) = yield [Job(partial(views.close_up, item), dialogue)]
            return keep(item, brief if found.final and found.text == found.brief else self._polished(item, found))

        yield [one(item) for item in items]

    def _alone(self, item: Instance, *, is_large: bool) -> Dialogue[tuple[ObjectDescription, ObjectDescription]]:
        """The brief caption, and the description so far."""
        brief = yield from self._briefs(item)
        if not isinstance(brief, ObjectDescription):
            brief = yield from self._first_verified(item, brief, self._verifier(item, brief), ObjectDescription())
        if not (is_large and brief.final) or (item.discovered and not brief.text):
            return brief, brief
        # A label vouches for "A dog.", which details can follow though no brief caption holds.
        start = brief if brief.text else ObjectDescription(self._bare(item), self._bare(item))
        questions = _LOOKS_OF_PEOPLE if is_person(item.category) else _LOOKS
        return brief, (yield from self._extended(item, start, questions, on_grey=True))

    def _read_brief(self, item: Instance, reply: Reply) -> tuple[str, Reason | None]:
        brief = "" if _PADDING.search(reply.text) else _SIDE.sub("", _unplaced(reply.text))
        return super()._read_brief(item, replace(reply, text=brief))

    def _bare(self, item: Instance) -> str:
        return _capitalised(f"{with_article(self._lexicon.name(item.category))}.")

    def _name(self, item: Instance, so_far: ObjectDescription) -> str:
        """What its brief caption calls it, so that "a man" does not go on as "the person"."""
        parts = describe(so_far.brief, item.category) if so_far.brief else None
        is_known = parts and parts.name and self._lexicon.agrees(f"the {parts.name}", item.category)
        return parts.name if parts and is_known else self._lexicon.name(item.category)

    def _extended(
        self, item: Instance, so_far: ObjectDescription, questions: Sequence[tuple[str, str]], *, on_grey: bool
    ) -> Dialogue[ObjectDescription]:
        name, said = self._name(item, so_far), list(sentences_in(so_far.text or ""))
        words = {"name": name, **({"be": "are", "has": "have"} if is_plural(name) else {"be": "is", "has": "has"})}
        replies = yield [
            Request(question.format_map(words), _DETAIL_TOKENS, answer_start=start.format_map(words))
            for question, start in questions
        ]
        written = [each for reply in replies for each in self._statements(item, name, words["be"], reply)]
        trimmed = (_without_guesses(_SIDE.sub("", each)) for each in written)
        fit = [each for each in (map(_unplaced, trimmed) if on_grey else trimmed) if _is_a_statement(each)]
        new = self._new(item, fit, said)
        self._asking.rejected["detail dropped: a guess, a repeat, or about something else"] += len(written) - len(new)
        verifier = self._verifier(item, new)
        verdicts = (yield from verifier.check(new)) if verifier and new else [SentenceVerdict()] * len(new)
        if error := next(filter(None, [each.error for each in replies] + [each.error for each in verdicts]), None):
            return replace(so_far, reason=Reason.ERROR, detail=error)
        passed = [
            (sentence, verdict.score)
            for sentence, verdict in zip(new, verdicts, strict=True)
            if verdict.passed and (verdict.score or 1) >= _LEAST_SCORE_OF_A_DETAIL
        ]
        self._asking.rejected[f"detail {Reason.UNVERIFIED.text}"] += len(new) - len(passed)
        kept = dict(passed[:_MOST_DETAILS_A_VIEW])
        scores = [score for score in (so_far.score, *kept.values()) if score is not None]
        return replace(so_far, text=" ".join([*said, *kept]), score=min(scores, default=None))

    def _statements(self, item: Instance, name: str, be: str, reply: Reply) -> Iterator[str]:
        """Each clause as a sentence that names the object, so that it can be verified alone. Empty for any other.

        Left to go on, the model describes a thing that it has just made up, and then that thing's parts.
        """
        is_own = True
        for sentence in self._usable_sentences(item, reply)[0]:
            for clause in _NEXT_CLAUSE.split(sentence):
                clause = _capitalised(closed(clause))
                if pronoun := _SUBJECT.match(clause):
                    link = "'s" if pronoun["owner"] else f" {be}" if pronoun["be"] else ""
                    clause = f"The {name}{link}{clause[pronoun.end() :]}"
                elif re.match(r"(?:An?|Another|There) ", clause):
                    is_own = False
                else:
                    is_own = clause.startswith(f"The {name}'s ") or self._lexicon.is_about(clause, item.category)
                yield re.sub(r"^The \w+(?= (?:is|has|also) )", lambda _: f"The {name}", clause) if is_own else ""

    def _polished(self, item: Instance, found: ObjectDescription) -> ObjectDescription:
        """Say first what it is, in place of a bare label if that is all there is, and then not always by name."""
        if not (found.brief and found.text):
            return found
        brief, name = found.brief, self._name(item, found)
        details = sorted(sentences_in(found.text[len(brief) :].strip()), key=lambda each: not _DEFINITION.match(each))
        definition = _DEFINITION.match(details[0]) if details and brief == self._bare(item) else None
        if definition and not self._misfit(item, fuller := _capitalised(definition[1])):
            brief, details = fuller, details[1:]
        _, sex = described_traits(SceneObject("", item.category, item.bbox, [brief]))
        pronoun = "They" if is_plural(name) else _PRONOUNS.get(sex) if is_person(item.category) else "It"
        text, may_refer = brief, True
        for detail in details:
            rest = detail.removeprefix(f"The {name} ")
            text += f" {pronoun} {rest}" if pronoun and may_refer and rest != detail else f" {detail}"
            may_refer = rest != detail and not may_refer
        return replace(found, brief=brief, text=text)

    def _new(self, item: Instance, sentences: Iterable[str], said: Sequence[str]) -> list[str]:
        """Those that are half new, do not say again what the object is, and give it no other colour or sex."""
        kind, new = frozenset([item.category]), list[str]()
        for sentence in sentences:
            earlier = " ".join([*said, *new])
            words = content_words(sentence) - self._lexicon.stems(item.category) - _JUST_BEING_THERE
            traits = [traits_of(phrase) for phrase in phrases_in(earlier, kind)]
            conflicts = any(differ(traits_of(phrase), each) for phrase in phrases_in(sentence, kind) for each in traits)
            conflicts |= bool(_DEFINITION.match(sentence) and any(map(_DEFINITION.match, [*said, *new])))
            if 2 * len(words - content_words(earlier)) >= max(len(words), 1) and not conflicts:
                new.append(sentence)
        return new


class PlainWriter:
    """The model writes plain sentences, which are verified, linked by rules and checked as marked ones are.

    They open the scene. Places come from the boxes, in the composed sentences that follow.
    """

    def __init__(self, asking: Asking) -> None:
        self._asking, self._lexicon = asking, asking.lexicon

    def write(self, image: GroundingImage, views: Views) -> Task[Scene]:
        ((sentences, error),) = yield [Job(views.whole, self._verified(image))]
        objects = scene_objects(image.items)
        opening = " ".join(self._checked(image, objects, _while_linked(sentences, objects, image.width)))
        scene = compose(image.width, image.height, [opening] if opening else [], objects, every=True)
        # A paragraph without any link is no better than the image's own caption, which a composed scene opens with.
        is_written = scene.caption.startswith(opening) and scene.spans[0].end <= len(opening)
        return Scene(scene, "model+composed" if is_written else "composed", error)

    def _verified(self, image: GroundingImage) -> Dialogue[tuple[list[str], str | None]]:
        """The sentences, with an empty one for each that was dropped, and the error if the model gave no answer."""
        largest_first = sorted(image.items, key=lambda item: -item.bbox[2] * item.bbox[3])
        names = list(dict.fromkeys(self._lexicon.name(item.category)[:80] for item in largest_first))
        (reply,) = yield [Request(_SCENE.format(names=", ".join(names[:_MOST_NAMES])), _SCENE_TOKENS)]
        text = _OPENER.sub(lambda match: match[1].upper(), sentence_of(reply))
        written = list(sentences_in(text))[: -1 if reply.finish == "length" else None]
        counts = Counter(item.category for item in image.items)
        sentences = [each if _may_stand(each, counts) else "" for each in map(_without_guesses, written)]
        self._asking.rejected["scene sentence dropped: a guess, a side, a quotation or a count"] += sentences.count("")
        verifier, asked = self._asking.verifier(names), list(filter(None, sentences))
        if reply.error or not verifier or not asked:
            return sentences, reply.error
        verdicts = dict(zip(asked, (yield from verifier.check(asked)), strict=True))
        # The paragraph is lost with its first sentence, which may hold without the clause in doubt.
        doubted = sentences[0] and verdicts[sentences[0]].doubted
        if doubted and (shorter := without_clause_about(sentences[0], doubted)):
            sentences[0], (verdicts[shorter],) = shorter, (yield from verifier.check([shorter]))
        if error := next((verdict.error for verdict in verdicts.values() if verdict.error), None):
            return [], error
        self._asking.rejected[Finding(Fault.UNVERIFIED, "").reason] += sum(not v.passed for v in verdicts.values())
        return [each if each and verdicts[each].passed else "" for each in sentences], None

    def _checked(self, image: GroundingImage, objects: Sequence[SceneObject], sentences: list[str]) -> list[str]:
        """Without a sentence the others may link otherwise, so the first that fails goes, and the rest start over."""
        while sentences and sentences[0]:  # only the first says what the image shows
            for at, sentence in enumerate(sentences[1:], 1):
                if _REFERS_BACK.match(sentence) and not sentences[at - 1]:
                    sentences[at] = ""
            places = [at for at, sentence in enumerate(sentences) if sentence]
            linked = _linked([sentences[at] for at in places], objects, image.width)
            for count, at in enumerate(places, 1):
                if findings := check_scene(linked[:count], image.items, image.width, self._lexicon).findings:
                    self._asking.rejected[replace(findings[0], repaired=False).reason] += 1
                    sentences[at] = ""
                    break
            else:
                return [sentence.caption for sentence in linked]
        return []


def _while_linked(sentences: list[str], objects: Sequence[SceneObject], width: int) -> list[str]:
    """The longest start that links the most objects: a later "the boat" may make "a sailboat" doubtful."""

    def linked_objects(start: list[str]) -> int:
        return len(ids_in([link(" ".join(filter(None, start)), objects, width)]))

    return max((sentences[:count] for count in range(len(sentences), -1, -1)), key=linked_objects)


def _linked(sentences: Sequence[str], objects: Sequence[SceneObject], width: int) -> list[Composition]:
    """Linked as one paragraph, and then apart, with the objects numbered from 1."""
    numbered = [item._replace(region_id=str(number)) for number, item in enumerate(objects, 1)]
    spans, parts, offset = link(" ".join(sentences), numbered, width).spans, [], 0
    for sentence in sentences:
        own = [
            Span(start - offset, end - offset, ids) for start, end, ids in spans if 0 <= start - offset < len(sentence)
        ]
        parts.append(Composition(sentence, own))
        offset += len(sentence) + 1
    return parts


def _may_stand(sentence: str, counts: Counter[str]) -> bool:
    """No later check sees a phrase that is not linked, so none may count more boxes than there are."""
    phrases = phrases_in(sentence, frozenset(counts))
    too_many = any(phrase.number > sum(counts[category] for category in phrase.categories) for phrase in phrases)
    return bool(sentence) and not too_many and not fault_of(sentence, "stop")


def _without_guesses(sentence: str) -> str:
    """Up to where it begins to guess; empty if that leaves no statement, or one that it cannot know."""
    if guess := _GUESS.search(sentence):
        head = sentence[: guess.start()]
        is_whole = guess[0].startswith((",", " and")) and re.search(r"\b(?:is|are|has|have)\b", head)
        sentence = f"{head}." if is_whole else ""
    return "" if _PADDING.search(sentence) or _BEYOND_IT.search(sentence) else sentence


def _is_a_statement(sentence: str) -> bool:
    return bool(re.search(r"\b(?:is|are|has|have|\w+s (?:an?|the))\b", sentence)) and not fault_of(sentence, "stop")


def _capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def _unplaced(sentence: str) -> str:
    return _MADE_UP_PLACE.sub(".", sentence)
