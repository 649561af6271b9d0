"""Everything that is asked about one image or box: write, check, and try again."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from mircaps_build.captioning.answers import Reason, fault_of, misfit_of, repeats, sentence_of
from mircaps_build.captioning.facts import Facts
from mircaps_build.captioning.recipe import Aspect, Recipe, fillable
from mircaps_build.engines import GREEDY, Dialogue, Reply, Request, Sampling, YesNo
from mircaps_build.engines.interface import Finish
from mircaps_build.verification.things import things_in, without_clause_about
from mircaps_build.verification.verifier import Calibration, Verifier, calibration_for


@dataclass(frozen=True)
class AspectOutcome:
    """An aspect's caption, or the reason why it has none. `attempts` counts over all runs.

    A `shortened` caption is an answer less a closing clause that failed its check.
    """

    text: str | None = None
    score: float | None = None
    reason: Reason | None = None
    detail: str | None = None
    attempts: int = 0
    sampling: Sampling = GREEDY
    shortened: bool = False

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
    """Plain values, so that any process can make the same dialogues."""

    recipe: Recipe
    verify: bool = True
    calibration: Calibration | None = None
    small: bool = False

    @classmethod
    def for_models(cls, recipe: Recipe, writer: str, verifier: str | None) -> Self:
        """`verifier` is None for a run without verification."""
        calibration = calibration_for(verifier, recipe.calibrations) if verifier else None
        return cls(
            recipe, verifier is not None, calibration, recipe.is_small(writer) or recipe.is_small(verifier or "")
        )

    def describe(self, key: int, level: str, facts: Facts, earlier: Mapping[str, AspectOutcome]) -> Dialogue[Described]:
        """Ask for the aspects that `earlier` runs did not finish. `key` names the subject, and seeds its retries."""
        return _Description(self, key, level, facts, earlier).run()


class _Description:
    def __init__(
        self, captioner: Captioner, key: int, level: str, facts: Facts, earlier: Mapping[str, AspectOutcome]
    ) -> None:
        self._recipe, self._key, self._level, self._facts = captioner.recipe, key, level, facts
        self._verifier = Verifier(captioner.calibration, facts.known, summary_first=True) if captioner.verify else None
        self._small = captioner.small
        self._outcomes = dict(earlier)
        self._new = Described()
        self._seen: list[str] = []

    def run(self) -> Dialogue[Described]:
        wanted = [name for name in self._recipe.aspects if not (name in self._outcomes and self._outcomes[name].final)]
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

    def _name_after(self, caption: str | None) -> None:
        """The subject is the caption's first thing or, if no caption passed, the first thing that did."""
        if things := things_in(caption or "") or self._seen:
            self._facts = self._facts.named(things[0])

    @property
    def _aspects(self) -> dict[str, Aspect]:
        return self._recipe.aspects_for(self._level, self._facts.name, small=self._small)

    def _applicable(self, wanted: list[str]) -> Dialogue[list[str]]:
        values, questions = self._facts.placeholders(), {}
        for name in wanted:
            aspect = self._aspects[name]
            if aspect.skip:
                self._record(name, AspectOutcome(reason=Reason.NOT_APPLICABLE))
            elif not any(fillable(aspect.prompt.splitlines(), values)):
                self._record(name, AspectOutcome(reason=Reason.UNKNOWN_FACT))
            elif aspect.applies and self._small:
                self._record(name, AspectOutcome(reason=Reason.NOT_APPLICABLE))
            elif question := next(fillable([aspect.applies], values), None):
                questions[name] = YesNo(question)
        for name, reply in zip(questions, (yield list(questions.values())), strict=True):
            if reply.finish == "error":
                self._record(name, AspectOutcome(reason=Reason.ERROR, detail=reply.error))
            elif reply.yes is False:
                self._record(name, AspectOutcome(reason=Reason.NOT_APPLICABLE))
        return [name for name in wanted if name not in self._new.outcomes]

    def _write(self, wanted: list[str]) -> Dialogue[None]:
        dropped: dict[str, AspectOutcome] = {}
        for _ in self._recipe.tries:
            requests = {name: self._request(name) for name in wanted}
            replies = yield list(requests.values())
            tried = {name: self._read(name, requests[name], reply) for name, reply in zip(wanted, replies, strict=True)}
            if self._verifier:
                tried |= yield from self._verified(self._verifier, tried)
            for name, outcome in tried.items():
                # Only now, since a caption that failed its check should not shut out the ones that resemble it.
                self._record(name, self._unless_repeat(outcome))
            self._new.rejected.update(reason for name in wanted if (reason := self._outcomes[name].reason))
            # The engine has already retried an error as far as that can help.
            final = (None, Reason.NOT_APPLICABLE, Reason.ERROR)
            wanted = [name for name in wanted if self._outcomes[name].reason not in final]
            dropped |= {name: self._outcomes[name] for name in wanted if self._outcomes[name].final}
        # A sentence that was judged and dropped finishes the aspect, even if the last try was no sentence at all.
        for name in dropped.keys() & set(wanted):
            self._record(name, replace(dropped[name], attempts=self._attempts(name)))

    def _verified(self, verifier: Verifier, tried: dict[str, AspectOutcome]) -> Dialogue[dict[str, AspectOutcome]]:
        """Check the captions. One that fails over a thing in a closing clause is checked again without that clause."""
        judged = {}
        while sentences := {name: outcome.text for name, outcome in tried.items() if outcome.text}:
            verdicts, shorter = (yield from verifier.check(list(sentences.values()))), {}
            for (name, sentence), verdict in zip(sentences.items(), verdicts, strict=True):
                outcome = replace(tried[name], score=verdict.score)
                if verdict.error:
                    outcome = _rejected(replace(outcome, attempts=outcome.attempts - 1), Reason.ERROR, verdict.error)
                elif verdict.doubted == sentence:
                    outcome = _rejected(outcome, Reason.UNVERIFIED, sentence)
                elif verdict.doubted:
                    if (rest := without_clause_about(sentence, verdict.doubted)) and not self._fault(name, rest):
                        shorter[name] = replace(outcome, text=rest, shortened=True)
                    outcome = _rejected(outcome, Reason.UNVERIFIED, f"{sentence} (doubted: {verdict.doubted})")
                self._seen += verdict.seen
                judged[name] = outcome
            tried = shorter
        return judged

    def _fault(self, name: str, sentence: str, finish: Finish = "stop") -> Reason | None:
        return fault_of(sentence, finish) or misfit_of(sentence, self._aspects[name], self._names())

    def _request(self, name: str) -> Request:
        recipe, aspect, attempts = self._recipe, self._aspects[name], self._attempts(name)
        values = self._facts.placeholders()
        retry = attempts % 2 == 1
        return Request(
            "\n".join(fillable(aspect.lines(retry=retry), values)),
            recipe.max_new_tokens,
            recipe.sampling(f"{self._key}|{name}", attempts),
            stop="sentence",
            answer_start=next(fillable(aspect.starts(retry=retry), values), ""),
        )

    def _read(self, name: str, request: Request, reply: Reply) -> AspectOutcome:
        sentence = sentence_of(reply)
        reason = self._fault(name, sentence, reply.finish)
        # An error says nothing about the sampling, so the next run makes the same try again.
        outcome = AspectOutcome(
            sentence, attempts=self._attempts(name) + (reason != Reason.ERROR), sampling=request.sampling
        )
        return _rejected(outcome, reason, reply.error or reply.text) if reason else self._unless_repeat(outcome)

    def _unless_repeat(self, outcome: AspectOutcome) -> AspectOutcome:
        if outcome.text and repeats(outcome.text, self._captions(), self._names()):
            return _rejected(outcome, Reason.REPEAT, outcome.text)
        return outcome

    def _names(self) -> frozenset[str]:
        if not self._facts.name:
            return frozenset()
        return self._recipe.words_for(self._facts.name) | self._recipe.words_for(self._facts.kind or self._facts.name)

    def _captions(self) -> list[str]:
        return [outcome.text for outcome in self._outcomes.values() if outcome.text]

    def _attempts(self, name: str) -> int:
        return self._outcomes[name].attempts if name in self._outcomes else 0

    def _record(self, name: str, outcome: AspectOutcome) -> None:
        self._outcomes[name] = self._new.outcomes[name] = outcome


def _rejected(outcome: AspectOutcome, reason: Reason, detail: str) -> AspectOutcome:
    return replace(outcome, text=None, reason=reason, detail=detail[:300])
