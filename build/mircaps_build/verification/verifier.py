"""Ask a model whether each claim of a sentence holds."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec

from mircaps_build.engines import Dialogue, Reply, YesNo
from mircaps_build.verification.things import by_colour, is_only_a_colour, is_part, is_plural, things_in, with_article


class Curve(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The chance that a claim is true is the sigmoid of `slope` * log-odds + `intercept`.

    A claim fails if it is likelier false than true, or if the log-odds of Yes are below `threshold`.
    """

    slope: float
    intercept: float
    threshold: float = -math.inf

    def chance(self, log_odds: float) -> float:
        return 0.5 + 0.5 * math.tanh((self.slope * log_odds + self.intercept) / 2)


class Calibration(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What one model's answers are worth. It holds for the wording of the questions below and no other.

    `region` takes the place of `statement` for the view of a box, and `colour` if it only gives one colour.
    `margin` is added to the threshold of a thing that the first caption left out (see `Verifier`).
    """

    thing: Curve
    statement: Curve
    margin: float = 0.0
    region: Curve | None = None
    colour: Curve | None = None


# Fitted by benchmarks/verification.py and benchmarks/regions. The margin was chosen on its tuning half.
CALIBRATIONS = {
    "HuggingFaceTB/SmolVLM-256M-Instruct": Calibration(
        Curve(0.29, 0.67, 2.3), Curve(0.42, -0.76), margin=1.0, region=Curve(0.6, -0.66), colour=Curve(1.51, -0.18)
    ),
    # On 30 images and 16 regions. It leans to Yes, and without this passes nearly every sentence.
    "HuggingFaceTB/SmolVLM2-500M-Video-Instruct": Calibration(
        Curve(1.3, -0.48, 1.5), Curve(1.2, -1.65), region=Curve(0.66, -0.35)
    ),
}


class Claim(NamedTuple):
    kind: Literal["thing", "statement"]
    text: str

    @property
    def question(self) -> YesNo:
        if self.kind == "statement":
            return YesNo(f"Does this caption describe the image correctly? {self.text}\nAnswer Yes or No.")
        there_is = "Are there" if is_plural(self.text) else "Is there"
        return YesNo(f"{there_is} {with_article(self.text)} in the image? Answer Yes or No.")


@dataclass(frozen=True)
class SentenceVerdict:
    """`score` is the chance of the least likely claim, or None for a model without probabilities or calibration.

    `doubted` is the first claim that failed: a thing, one colour, or the sentence. `seen` are the things that passed.
    `error` says why the sentence could not be judged.
    """

    score: float | None = None
    doubted: str | None = None
    seen: tuple[str, ...] = ()
    error: str | None = None

    @property
    def passed(self) -> bool:
        return self.doubted is None and self.error is None


def calibration_for(model: str, extra: Mapping[str, Calibration]) -> Calibration | None:
    return extra.get(model) or CALIBRATIONS.get(model)


class Verifier:
    """For one image. No question is asked twice, however many sentences raise it.

    verdicts = yield from Verifier(calibration, known=["bus"]).check(["The bus is next to a tree."])
    """

    def __init__(
        self,
        calibration: Calibration | None,
        known: Collection[str] = (),
        *,
        summary_first: bool = False,
        region: bool = False,
    ) -> None:
        """`known` names things that labels vouch for. `region` says that the image is the view of a box.

        With `summary_first`, the first sentence to pass is taken to sum the image up. Models name what stands out
        first and invent things when asked for more, so things that it left out must clear the calibration's margin.
        """
        if region and calibration and calibration.region:
            # What surrounds a box is cut off, so the model is less sure of it than of a whole image's things.
            thing = msgspec.structs.replace(calibration.thing, threshold=-math.inf)
            calibration = Calibration(thing, calibration.region, colour=calibration.colour)
        self._margin = calibration.margin if calibration and summary_first else 0.0
        self._region = region
        self._summary: list[Claim] | None = None
        self._calibration, self._known = calibration, {name.lower() for name in known}
        self._replies: dict[Claim, Reply] = {}

    def check(self, sentences: Sequence[str]) -> Dialogue[list[SentenceVerdict]]:
        """A verdict on each sentence, from one round of questions."""
        claims = [self._claims(sentence) for sentence in sentences]
        new = list(dict.fromkeys(claim for own in claims for claim in own if claim not in self._replies))
        replies = self._replies | dict(zip(new, (yield [claim.question for claim in new]), strict=True))
        self._replies = {claim: reply for claim, reply in replies.items() if reply.finish != "error"}
        return [self._verdict(own, replies) for own in claims]

    def _claims(self, sentence: str) -> list[Claim]:
        # Small models deny that there is "a jacket" or "hair" in plain sight, so those are left to the statement.
        things = [thing for thing in things_in(sentence) if thing not in self._known and not is_part(thing)]
        # They also agree to any list of colours that has the right one in it.
        statements = [*(by_colour(sentence) if self._region else ()), sentence]
        return [*(Claim("thing", thing) for thing in things), *(Claim("statement", each) for each in statements)]

    def _verdict(self, claims: list[Claim], replies: dict[Claim, Reply]) -> SentenceVerdict:
        chances, doubted = [], []
        for claim in claims:
            reply = replies[claim]
            if self._calibration and reply.log_odds is not None:
                curve: Curve = getattr(self._calibration, claim.kind)
                if self._region and is_only_a_colour(claim.text):
                    curve = self._calibration.colour or curve
                chances.append(curve.chance(reply.log_odds))
                added = claim.kind == "thing" and self._summary is not None and claim not in self._summary
                holds = chances[-1] >= 0.5 and reply.log_odds >= curve.threshold + self._margin * added
            elif reply.yes is None:
                return SentenceVerdict(
                    error=reply.error or f"the verifier said neither Yes nor No, but {reply.text[:40]!r}"
                )
            else:
                holds = reply.yes
            if not holds:
                doubted.append(claim.text)
        if self._summary is None and not doubted:
            self._summary = claims
        seen = tuple(claim.text for claim in claims if claim.kind == "thing" and claim.text not in doubted)
        return SentenceVerdict(min(chances) if len(chances) == len(claims) else None, next(iter(doubted), None), seen)
