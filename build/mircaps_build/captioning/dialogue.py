"""Everything that is asked about one image or box: write, check, and try again."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Self

from mircaps_build.captioning.answers import (
    Reason,
    fault_of,
    lists_labels,
    misfit_of,
    repeats,
    says_the_same,
    statements_of,
    without_the_unseen,
)
from mircaps_build.captioning.facts import Facts
from mircaps_build.captioning.recipe import Aspect, Recipe, fillable
from mircaps_build.engines import GREEDY, Dialogue, Reply, Request, Sampling, YesNo
from mircaps_build.engines.interface import Finish
from mircaps_build.runs.views import MARK_COLOUR, View
from mircaps_build.verification.things import things_in, without_clause_about
from mircaps_build.verification.verifier import Calibration, SentenceVerdict, Verifier, calibration_for

# The engine has already retried an error as far as that can help.
_NOT_TRIED_AGAIN = (None, Reason.NOT_APPLICABLE, Reason.ERROR)
# For large models. A small one would describe the grey, and cannot follow the mark.
_EXPLANATIONS: dict[View, str] = {
    "plain": "",
    "focused": "Everything but the {name} has been painted grey. Never mention that.",
    "marked": f"Only the {{name}} in the {MARK_COLOUR} rectangle is meant. Never mention the rectangle.",
}


@dataclass(frozen=True)
class AspectOutcome:
    """An aspect's caption, or the reason why it has none. `attempts` counts over all runs.

    A `shortened` caption is an answer less a closing clause, or less some sentences, that did not pass.
    """

    text: str | None = None
    score: float | None = None
    reason: Reason | None = None
    detail: str | None = None
    attempts: int = 0
    sampling: Sampling = GREEDY
    shortened: bool = False
    # Those of `text`, until it has been checked.
    statements: tuple[str, ...] = ()

    @property
    def final(self) -> bool:
        return self.reason is None or self.reason.final


@dataclass
class Described:
    """What a dialogue added, by aspect, and how many answers it turned down on the way."""

    outcomes: dict[str, AspectOutcome] = field(default_factory=dict)
    rejected: Counter[Reason] = field(default_factory=Counter)


@dataclass(frozen=True)
class Captioner:
    """Plain values, so that any process can make the same dialogues.

    `guesses` are the writer's answers about a blank image, by the subject's name.
    """

    recipe: Recipe
    verify: bool = True
    calibration: Calibration | None = None
    small: bool = False
    guesses: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @classmethod
    def for_models(cls, recipe: Recipe, writer: str, verifier: str | None) -> Self:
        """`verifier` is None for a run without verification."""
        calibration = calibration_for(verifier, recipe.calibrations) if verifier else None
        return cls(
            recipe, verifier is not None, calibration, recipe.is_small(writer) or recipe.is_small(verifier or "")
        )

    def describe(
        self,
        key: int,
        level: str,
        facts: Facts,
        earlier: Mapping[str, AspectOutcome],
        view: View = "plain",
        *,
        last_view: bool = True,
    ) -> Dialogue[Described]:
        """Ask for the aspects that `earlier` did not finish. `key` names the subject, and seeds its retries.

        A focused view cannot show surroundings. Those aspects are left to the next view, unless this is the last.
        """
        return _Description(self, key, level, facts, earlier, view).run(last_view=last_view)

    def guess(self, names: Iterable[str]) -> Dialogue[Self]:
        """With `guesses` for boxes of these names. Run it on `views.blank`."""
        views: tuple[View, ...] = ("plain", "focused")
        asked = dict.fromkeys(
            (name, request)
            for name, view in product(names, views)
            for request in _Description(self, 0, "region", Facts(name), {}, view).first_requests()
        )
        guesses: dict[str, list[str]] = {}
        for (name, _), reply in zip(asked, (yield [request for _, request in asked]), strict=True):
            guesses.setdefault(name, []).append(reply.text)
        return replace(self, guesses=guesses)


class _Description:
    def __init__(
        self, captioner: Captioner, key: int, level: str, facts: Facts, earlier: Mapping[str, AspectOutcome], view: View
    ) -> None:
        self._recipe, self._key, self._level, self._facts, self._view = captioner.recipe, key, level, facts, view
        self._verifier = None
        if captioner.verify:
            of_box = level == "region"
            self._verifier = Verifier(captioner.calibration, facts.known, summary_first=not of_box, region=of_box)
        self._small = captioner.small
        self._guesses = captioner.guesses.get(facts.name, ()) if level == "region" else ()
        self._outcomes = dict(earlier)
        self._new = Described()
        self._seen: list[str] = []

    def run(self, *, last_view: bool) -> Dialogue[Described]:
        wanted = [name for name in self._recipe.aspects if not (name in self._outcomes and self._outcomes[name].final)]
        if not last_view:
            wanted = [name for name in wanted if not self._aspects[name].needs_surroundings]
        if not self._facts.name:
            first = next(iter(self._recipe.aspects))
            if first in wanted:
                wanted.remove(first)
                yield from self._write((yield from self._applicable([first])))
            if (opening := self._outcomes[first]).final:
                self._name_after(opening.text)
            else:
                # The others depend on it, so they fail with it and are asked again with it.
                for name in wanted:
                    self._record(name, AspectOutcome(reason=opening.reason, detail=opening.detail))
                return self._new
        yield from self._write((yield from self._applicable(wanted)))
        return self._new

    def first_requests(self) -> list[Request]:
        return [self._request(name) for name, aspect in self._aspects.items() if not self._why_not(aspect)]

    def _name_after(self, caption: str | None) -> None:
        """The subject is the caption's first thing or, if no caption passed, the first thing that did."""
        if things := things_in(caption or "") or self._seen:
            self._facts = self._facts.named(things[0])

    @property
    def _aspects(self) -> dict[str, Aspect]:
        return self._recipe.aspects_for(
            self._level, self._facts.name, small=self._small, focused=self._view == "focused"
        )

    def _why_not(self, aspect: Aspect) -> Reason | None:
        if aspect.skip or (aspect.applies and self._small):
            return Reason.NOT_APPLICABLE
        if not any(fillable(aspect.prompt.splitlines(), self._facts.placeholders())):
            return Reason.UNKNOWN_FACT
        if self._facts.side < aspect.least_side:
            return Reason.TOO_UNCLEAR
        return Reason.CROWDED if aspect.needs_surroundings and self._view == "focused" else None

    def _applicable(self, wanted: list[str]) -> Dialogue[list[str]]:
        recognisable = self._recipe.region.recognisable if self._verifier and self._level == "region" else ""
        conditions: list[tuple[str, str, Reason]] = []
        for name in wanted:
            if reason := self._why_not(aspect := self._aspects[name]):
                self._record(name, AspectOutcome(reason=reason))
                continue
            needed = {
                Reason.TOO_UNCLEAR: "" if aspect.if_unrecognised else recognisable,
                Reason.NOT_APPLICABLE: aspect.applies,
            }
            for reason, template in needed.items():
                conditions += [(name, each, reason) for each in fillable([template], self._facts.placeholders())]
        questions = list(dict.fromkeys(question for _, question, _ in conditions))
        replies = dict(zip(questions, (yield list(map(YesNo, questions))), strict=True))
        for name, question, reason in conditions:
            if (reply := replies[question]).finish == "error":
                self._record(name, AspectOutcome(reason=Reason.ERROR, detail=reply.error))
            elif reply.yes is False:
                self._record(name, AspectOutcome(reason=reason))
        return [name for name in wanted if name not in self._new.outcomes]

    def _write(self, wanted: list[str]) -> Dialogue[None]:
        dropped: dict[str, AspectOutcome] = {}
        for number in range(len(self._recipe.tries)):
            wanted = [name for name in wanted if number < self._aspects[name].most_tries]
            requests = {name: self._request(name) for name in wanted}
            replies = yield list(requests.values())
            tried = {name: self._read(name, requests[name], reply) for name, reply in zip(wanted, replies, strict=True)}
            if self._verifier:
                tried |= yield from self._verified(self._verifier, tried)
            for name, outcome in tried.items():
                # Only now, since a caption that failed its check should not shut out the ones that resemble it.
                self._record(name, self._unless_repeat(name, outcome))
            self._new.rejected.update(reason for name in wanted if (reason := self._outcomes[name].reason))
            wanted = [name for name in wanted if self._outcomes[name].reason not in _NOT_TRIED_AGAIN]
            dropped |= {name: self._outcomes[name] for name in wanted if self._outcomes[name].final}
        # A sentence that was judged and dropped finishes the aspect, even if the last try was no sentence at all.
        for name, outcome in dropped.items():
            if self._outcomes[name].reason not in _NOT_TRIED_AGAIN:
                self._record(name, replace(outcome, attempts=self._attempts(name)))

    def _verified(self, verifier: Verifier, tried: dict[str, AspectOutcome]) -> Dialogue[dict[str, AspectOutcome]]:
        """A statement that fails over a thing in a closing clause is checked again without that clause."""
        written = {name: outcome for name, outcome in tried.items() if outcome.text}
        current = {(name, at): text for name, outcome in written.items() for at, text in enumerate(outcome.statements)}
        judged: dict[tuple[str, int], tuple[str, SentenceVerdict]] = {}
        while current:
            verdicts, shorter = (yield from verifier.check(list(current.values()))), {}
            for (place, text), verdict in zip(current.items(), verdicts, strict=True):
                judged[place] = text, verdict
                self._seen += verdict.seen
                rest = verdict.doubted not in (None, text) and without_clause_about(text, verdict.doubted or "")
                if rest and not self._fault(place[0], rest, opening=not place[1]):
                    shorter[place] = rest
            current = shorter
        return {
            name: _after_checks(outcome, [judged[name, at] for at in range(len(outcome.statements))])
            for name, outcome in written.items()
        }

    def _fault(self, name: str, sentence: str, finish: Finish = "stop", *, opening: bool = True) -> Reason | None:
        """Only an answer's opening has to name the subject and keep to the aspect."""
        aspect = self._aspects[name] if opening else Aspect("-", names=False)
        if reason := fault_of(sentence, finish) or misfit_of(sentence, aspect, self._names()):
            return reason
        if lists_labels(sentence, self._facts.known):
            return Reason.LABELS
        return Reason.GUESS if any(says_the_same(sentence, guess, self._names()) for guess in self._guesses) else None

    def _request(self, name: str) -> Request:
        recipe, aspect, attempts = self._recipe, self._aspects[name], self._attempts(name)
        values = self._facts.placeholders()
        retry = attempts % 2 == 1
        return Request(
            "\n".join(fillable([*aspect.lines(retry=retry), "" if self._small else _EXPLANATIONS[self._view]], values)),
            recipe.max_new_tokens * aspect.room,
            recipe.sampling(f"{self._key}|{name}", attempts),
            stop="sentence" if aspect.answer_form == "sentence" else None,
            answer_start=next(fillable(aspect.starts(retry=retry), values), ""),
        )

    def _read(self, name: str, request: Request, reply: Reply) -> AspectOutcome:
        form, forbids = self._aspects[name].answer_form, self._aspects[name].forbids
        statements = statements_of(reply, form)
        # A longer answer that was cut off has only lost its last sentence.
        finish = "stop" if form != "sentence" and reply.finish == "length" and statements[0] else reply.finish
        kept: list[str] = []
        reason = None
        for statement in statements:
            given = request.prompt if self._small else None
            text, unseen = without_the_unseen(statement, self._view, given=given, forbids=forbids)
            fault = fault_of(statement, finish) or unseen or self._fault(name, text, opening=not kept)
            if fault and not kept:
                reason = fault
                break
            kept += [] if fault or repeats(text, kept, self._names()) else [text]
        # An error says nothing about the sampling, so the next run makes the same try again.
        outcome = AspectOutcome(
            " ".join(kept),
            attempts=self._attempts(name) + (reason != Reason.ERROR),
            sampling=request.sampling,
            shortened=kept != statements and not reason,
            statements=tuple(kept),
        )
        return _rejected(outcome, reason, reply.error or reply.text) if reason else self._unless_repeat(name, outcome)

    def _unless_repeat(self, name: str, outcome: AspectOutcome) -> AspectOutcome:
        """The first aspect sums the subject up. One with its own test of relevance may single out a part of that."""
        others = {other: each.text for other, each in self._outcomes.items() if each.text}
        summary = others.pop(next(iter(self._recipe.aspects)), "") if self._aspects[name].needs else ""
        text, names = outcome.text, self._names()
        if text and (repeats(text, others.values(), names) or says_the_same(text, summary, names)):
            return _rejected(outcome, Reason.REPEAT, text)
        return outcome

    def _names(self) -> frozenset[str]:
        if not self._facts.name:
            return frozenset()
        return self._recipe.words_for(self._facts.name) | self._recipe.words_for(self._facts.kind or self._facts.name)

    def _attempts(self, name: str) -> int:
        return self._outcomes[name].attempts if name in self._outcomes else 0

    def _record(self, name: str, outcome: AspectOutcome) -> None:
        self._outcomes[name] = self._new.outcomes[name] = outcome


def _after_checks(outcome: AspectOutcome, judged: list[tuple[str, SentenceVerdict]]) -> AspectOutcome:
    """The statements that passed, if they are the first and at least half of all. The others lean on the first."""
    if error := next((verdict.error for _, verdict in judged if verdict.error), None):
        return _rejected(replace(outcome, attempts=outcome.attempts - 1), Reason.ERROR, error)
    passed = {text: verdict.score for text, verdict in judged if verdict.passed}
    if judged[0][1].passed and 2 * len(passed) >= len(judged):
        text, scores = " ".join(passed), [score for score in passed.values() if score is not None]
        return replace(
            outcome, text=text, score=min(scores, default=None), shortened=outcome.shortened or text != outcome.text
        )
    text, verdict = next(each for each in judged if not each[1].passed)
    detail = text if verdict.doubted == text else f"{text} (doubted: {verdict.doubted})"
    return _rejected(replace(outcome, score=verdict.score), Reason.UNVERIFIED, detail)


def _rejected(outcome: AspectOutcome, reason: Reason, detail: str) -> AspectOutcome:
    return replace(outcome, text=None, reason=reason, detail=detail[:300])
