"""Stage 2: a brief caption from the object alone, a detailed one from the whole image, and a check of both."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from mircaps_build.captioning.answers import Reason, fault_of, repeats, sentence_of
from mircaps_build.engines import Dialogue, Job, Reply, Request
from mircaps_build.engines.stops import sentences_in
from mircaps_build.engines.tasks import Task
from mircaps_build.grounding.asking import Asking, speaks_of_marks
from mircaps_build.grounding.image import OUTLINE_COLOUR, Instance, Views
from mircaps_build.verification.things import things_in, with_article, without_clause_about
from mircaps_build.verification.verifier import SentenceVerdict, Verifier

_BRIEF = (
    "The picture shows {a_name}, cut out of a photograph; blank parts are hidden or not its own. Write a caption for "
    "it in one sentence of at most 20 words: what it is, its colours and its main features."
)
_DETAIL = (
    "One object is outlined in {colour}. It is this: {brief}\n"
    "Describe that {name} in three to five sentences: its parts, materials, colours and condition, what it is doing, "
    "and where it is in relation to what is next to it. Describe no other object for its own sake, say only what is "
    "clearly visible, and never mention the outline or the picture."
)
_BRIEF_TOKENS, _DETAIL_TOKENS = 48, 220
_BRIEF_ROUNDS = 2
_MOST_SENTENCES = 8
_FILLER = re.compile(r" (?:is |are )?(?:shown |seen |visible |depicted )?in th(?:e|is) (?:image|picture|photo)\b")
# A place in the view is no place in the image, and a close-up could not check it.
_PLACE_IN_VIEW = re.compile(r"\bof th(?:e|is) (?:image|picture|photo|frame|screen)\b")
_QUOTE = re.compile('["\u201c]')
_GROUND = re.compile(
    r"\b(?:background|foreground|backdrop|isolated|cropped|silhouette|cartoon|3D|rendering|close-up"
    r"|(?:picture|image) of)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ObjectDescription:
    """`text` is `brief` and then the details that passed. `reason` says why either is missing."""

    brief: str | None = None
    text: str | None = None
    score: float | None = None
    reason: Reason | None = None
    detail: str | None = None

    @property
    def final(self) -> bool:
        return self.reason != Reason.ERROR


class Describer(Protocol):
    def describe(
        self, views: Views, items: Sequence[Instance], keep: Callable[[Instance, ObjectDescription], None]
    ) -> Task[None]:
        """Pass each item's description to `keep` as soon as it exists."""


class ObjectDescriber:
    """The paper's stage 2.

    Both captions are verified on an unmarked close-up. Neither the holes of a cut-out nor a look-alike elsewhere in
    the image can bear a sentence out there.
    """

    def __init__(self, asking: Asking) -> None:
        self._asking, self._lexicon, self._small = asking, asking.lexicon, asking.captioner.small
        self._brief_prompt, self._free_start = _BRIEF, ""

    def describe(
        self, views: Views, items: Sequence[Instance], keep: Callable[[Instance, ObjectDescription], None]
    ) -> Task[None]:
        def one(item: Instance) -> Task[None]:
            (briefs,) = yield [Job(partial(views.cut_out, item), self._briefs(item))]
            if isinstance(briefs, ObjectDescription):
                return keep(item, briefs)
            (reply,) = yield [Job(partial(views.outlined, item), self._detail(item, briefs[0]))]
            (description,) = yield [Job(partial(views.close_up, item), self.checked(item, reply, briefs))]
            return keep(item, description)

        yield [one(item) for item in items]

    def checked(self, item: Instance, reply: Reply, briefs: Sequence[str] = ()) -> Dialogue[ObjectDescription]:
        """The first of `briefs` that holds, and the sentences of `reply` that do. Run it on `Views.close_up`.

        Without `briefs`, as for a model that describes an object in one step, the reply's first sentence is the brief.
        """
        sentences, reason = self._usable_sentences(item, reply)
        if not briefs:
            briefs, sentences = sentences[:1], sentences[1:]
        verifier = self._verifier(item, [*briefs, *sentences])
        unwritten = ObjectDescription(reason=reason, detail=_quoted(reply))
        brief = yield from self._first_verified(item, briefs, verifier, unwritten)
        if not brief.brief:
            return brief
        new = self._new(item, sentences, [brief.brief])
        verdicts = (yield from verifier.check(new)) if verifier else [SentenceVerdict()] * len(new)
        if error := next((verdict.error for verdict in verdicts if verdict.error), None):
            return replace(brief, reason=Reason.ERROR, detail=error)
        passed = {sentence: verdict.score for sentence, verdict in zip(new, verdicts, strict=True) if verdict.passed}
        self._asking.rejected[f"detail {Reason.UNVERIFIED.text}"] += len(new) - len(passed)
        if not passed or 2 * len(passed) < len(new):
            reason = Reason.INCONSISTENT if new else Reason.REPEAT if sentences else reason or Reason.EMPTY
            return replace(brief, reason=reason, detail=_quoted(reply))
        scores = [score for score in (brief.score, *passed.values()) if score is not None]
        return ObjectDescription(brief.brief, " ".join([brief.brief, *passed]), min(scores, default=None))

    def _first_verified(
        self, item: Instance, briefs: Sequence[str], verifier: Verifier | None, brief: ObjectDescription
    ) -> Dialogue[ObjectDescription]:
        """`brief` is the result if there are no `briefs`."""
        for candidate in briefs:
            brief = yield from self._verified_brief(item, candidate, verifier)
            if brief.brief or not brief.final:
                break
        return brief

    def _new(self, item: Instance, sentences: Iterable[str], said: Sequence[str]) -> list[str]:
        """Those that repeat neither what was `said` nor one another."""
        new: list[str] = []
        for sentence in sentences:
            if not repeats(sentence, [*said, *new], self._lexicon.stems(item.category)):
                new.append(sentence)
        return new

    def _briefs(self, item: Instance) -> Dialogue[list[str] | ObjectDescription]:
        """Up to two, since the cut-out is gone by the time one fails its check; or else the reason for none."""
        a_name = with_article(self._lexicon.name(item.category))
        prompt = self._brief_prompt.format(a_name=a_name)
        # The first leaves the noun free, so that "a person" can become "a young woman".
        starts = (self._free_start, a_name[0].upper() + a_name[1:])
        for attempt in range(_BRIEF_ROUNDS):
            sampling = self._asking.sampling(item.subject, 2 * attempt)
            replies = yield [Request(prompt, _BRIEF_TOKENS, sampling, "sentence", start) for start in starts]
            if failed := next((reply for reply in replies if reply.finish == "error"), None):
                return ObjectDescription(reason=Reason.ERROR, detail=failed.error)
            read = [self._read_brief(item, reply) for reply in replies]
            self._asking.rejected.update(f"brief caption {reason.text}" for _, reason in read if reason)
            if usable := list(dict.fromkeys(brief for brief, reason in read if not reason)):
                return usable
        return ObjectDescription(reason=read[-1][1], detail=_quoted(replies[-1]))

    def _read_brief(self, item: Instance, reply: Reply) -> tuple[str, Reason | None]:
        brief = _FILLER.sub("", sentence_of(reply))
        if ground := _GROUND.search(brief):
            brief = without_clause_about(brief, ground[0]) or brief
        return brief, fault_of(brief, reply.finish) or self._misfit(item, brief)

    def _misfit(self, item: Instance, brief: str) -> Reason | None:
        if reason := Reason.ABOUT_THE_VIEW if _GROUND.search(brief) else self._unverifiable(brief):
            return reason
        return None if self._lexicon.is_about(brief, item.category) else Reason.UNNAMED

    def _unverifiable(self, sentence: str) -> Reason | None:
        if speaks_of_marks(sentence) or _PLACE_IN_VIEW.search(sentence):
            return Reason.ABOUT_THE_VIEW
        return Reason.QUOTATION if self._small and _QUOTE.search(sentence) else None

    def _verified_brief(self, item: Instance, brief: str, verifier: Verifier | None) -> Dialogue[ObjectDescription]:
        """A caption that names one thing too many may hold without that clause."""
        (verdict,) = (yield from verifier.check([brief])) if verifier else [SentenceVerdict()]
        shorter = verdict.doubted and without_clause_about(brief, verdict.doubted)
        if verifier and shorter and not (fault_of(shorter, "stop") or self._misfit(item, shorter)):
            brief, (verdict,) = shorter, (yield from verifier.check([shorter]))
        if verdict.passed:
            return ObjectDescription(brief, brief, verdict.score)
        if verdict.error:
            return ObjectDescription(reason=Reason.ERROR, detail=verdict.error)
        self._asking.rejected[f"brief caption {Reason.UNVERIFIED.text}"] += 1
        return ObjectDescription(reason=Reason.UNVERIFIED, detail=brief)

    def _detail(self, item: Instance, brief: str) -> Dialogue[Reply]:
        name = self._lexicon.name(item.category)
        prompt = _DETAIL.format(name=name, brief=brief, colour=OUTLINE_COLOUR)
        (reply,) = yield [Request(prompt, _DETAIL_TOKENS, answer_start=f"The {name}")]
        return reply

    def _usable_sentences(self, item: Instance, reply: Reply) -> tuple[list[str], Reason | None]:
        """With the reason why the last of the others was dropped."""
        sentences = list(sentences_in(_FILLER.sub("", sentence_of(reply))))
        reason: Reason | None = Reason.ERROR if reply.finish == "error" else None
        if reply.finish == "length":
            sentences, reason = sentences[:-1], Reason.CUT_OFF
        # The usual mistake is to describe the image's main object in place of the outlined one.
        if sentences and not self._lexicon.is_about(sentences[0], item.category):
            self._asking.rejected[f"detail {Reason.UNNAMED.text}"] += len(sentences)
            return [], fault_of(sentences[0], "stop") or Reason.UNNAMED
        usable = []
        for sentence in sentences[:_MOST_SENTENCES]:
            if fault := fault_of(sentence, "stop") or self._unverifiable(sentence):
                reason = fault
                self._asking.rejected[f"detail {fault.text}"] += 1
            else:
                usable.append(sentence)
        return usable, reason

    def _verifier(self, item: Instance, sentences: Sequence[str]) -> Verifier | None:
        """That the object is there is taken from a source's label, but not from a detector."""
        name = self._lexicon.name(item.category).lower()
        things = (thing for sentence in sentences for thing in things_in(sentence))
        known = [] if item.discovered else [thing for thing in things if thing.endswith(name)]
        return self._asking.verifier(known, region=True)


def _quoted(reply: Reply) -> str:
    return (reply.error or reply.text)[:300]
