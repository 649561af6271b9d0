"""What verification does to object hallucination (CHAIR), on COCO photos whose labels the prompts never see.

python benchmarks/verification.py COCO_DIR --fit     # on the tuning half: prints a calibration for the verifier
python benchmarks/verification.py COCO_DIR           # on the other half: exits with 1 if a target is missed

COCO_DIR holds images/, instances.json and captions.json. Images fall into the two halves in turn, by name.
"""

import argparse
import json
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from logistic import logistic
from verification_answers import KeptAnswers

from mircaps_build.captioning.dialogue import Captioner
from mircaps_build.captioning.facts import Facts
from mircaps_build.captioning.recipe import load_recipe
from mircaps_build.engines import Dialogue
from mircaps_build.runs.models import ModelOptions, Models
from mircaps_build.runs.views import SharedImage
from mircaps_build.verification.chair import Chair
from mircaps_build.verification.things import things_in
from mircaps_build.verification.verifier import Claim, Curve
from mircaps_core.images.files import ImageFile

T = TypeVar("T")
Captions = dict[str, list[str]]

# The share of true claims that each threshold gives up.
LOSS = {"thing": 1 / 8, "statement": 1 / 50}


class Half:
    def __init__(self, coco: Path, tuning: bool, answers: KeptAnswers, chair: Chair) -> None:
        self.chair, self._answers = chair, answers
        self._files = sorted((coco / "images").iterdir())[0 if tuning else 1 :: 2]
        instances = json.loads((coco / "instances.json").read_bytes())
        names = {image["id"]: image["file_name"] for image in instances["images"]}
        categories = {category["id"]: category["name"] for category in instances["categories"]}
        labels, references = defaultdict(list), defaultdict(list)
        for box in instances["annotations"]:
            labels[names[box["image_id"]]].append(categories[box["category_id"]])
        for reference in json.loads((coco / "captions.json").read_bytes())["annotations"]:
            references[names[reference["image_id"]]].append(reference["caption"])
        self.present = {file.name: chair.present(labels[file.name], references[file.name]) for file in self._files}

    def ask(self, dialogue: Callable[[str], Dialogue[T]]) -> dict[str, T]:
        jobs = ((file.name, SharedImage(ImageFile(file)).whole, partial(dialogue, file.name)) for file in self._files)
        return self._answers.run(jobs)

    def captions(self, captioner: Captioner) -> Captions:
        """As `mircaps caption --level image --no-discover` writes them for images without labels."""
        described = self.ask(lambda name: captioner.describe(int(re.sub(r"\D", "", name) or 0), "image", Facts(), {}))
        return {name: [each.text for each in own.outcomes.values() if each.text] for name, own in described.items()}

    def most_like(self, name: str) -> str:
        own = self.present[name]
        others = (other for other in self.present if other != name)
        return max(others, key=lambda other: len(own & self.present[other]) / (1 + len(own | self.present[other])))


def fit(half: Half, captions: Captions, model: str) -> None:
    """Things are true or false by COCO's labels. False statements are the captions of the most similar image."""

    def judged(name: str) -> Dialogue[list[tuple[str, bool, float | None]]]:
        truths = {Claim("statement", text): False for text in captions[half.most_like(name)]}
        truths |= {Claim("statement", text): True for text in captions[name]}
        for thing in (thing for text in captions[name] for thing in things_in(text)):
            # A bus stop is no bus.
            found = half.chair.mentions(thing)
            if found and found != half.chair.mentions(thing.rpartition(" ")[0]):
                truths[Claim("thing", thing)] = found[-1] in half.present[name]
        replies = yield [claim.question for claim in truths]
        return [
            (claim.kind, true, reply.log_odds) for (claim, true), reply in zip(truths.items(), replies, strict=True)
        ]

    rows = [row for own in half.ask(judged).values() for row in own if row[2] is not None]
    if not rows:
        sys.exit("This verifier gives no log-probabilities, so it cannot be calibrated.")
    print(f'[calibrations."{model}"]')
    for kind, loss in LOSS.items():
        true, odds = (np.array([row[column] for row in rows if row[0] == kind]) for column in (1, 2))
        curve = Curve(*logistic(odds, true), threshold=float(np.quantile(odds[true], loss)))
        auroc = (odds[true][:, None] > odds[~true]).mean()
        values = f"slope = {curve.slope:.2f}, intercept = {curve.intercept:.2f}, threshold = {curve.threshold:.1f}"
        print(f"{kind} = {{ {values} }}  # {true.sum()} true, {(~true).sum()} false, AUROC {auroc:.2f}")


def report(half: Half, unverified: Captions, verified: Captions) -> bool:
    """Print both runs and the three targets, with 95% intervals from resampling the images."""
    for label, captions in (("unverified", unverified), ("verified", verified)):
        score = half.chair.score(captions, half.present)
        print(
            f"{label:>10}: {score.captions} captions, {score.correct_mentions} correct and "
            f"{score.hallucinated_mentions} wrong mentions, CHAIR-i {score.chair_i:.1%}, CHAIR-s {score.chair_s:.1%}"
        )
    counts = []
    for name in half.present:
        scores = [half.chair.score({name: run[name]}, half.present) for run in (unverified, verified)]
        own = [count for score in scores for count in (score.hallucinated_mentions, score.correct_mentions)]
        counts.append([*own, len(verified[name]) >= 5])
    draws = np.random.default_rng(0).integers(len(counts), size=(2000, len(counts)))
    draws[0] = np.arange(len(counts))
    wrong, right, wrong_after, right_after, enough = np.array(counts, float)[draws].mean(axis=1).T
    ratio = wrong_after / (wrong_after + right_after) / np.maximum(wrong / (wrong + right), 1e-9)
    targets = (
        ("CHAIR-i left", ratio, "at most 50%", ratio[0] <= 0.5),
        ("correct mentions kept", right_after / right, "at least 90%", right_after[0] >= 0.9 * right[0]),
        ("images with five captions or more", enough, "at least 90%", enough[0] >= 0.9),
    )
    for label, values, target, met in targets:
        low, high = np.quantile(values, [0.025, 0.975])
        print(f"{label}: {values[0]:.0%} ({low:.0%} to {high:.0%}); target {target}: {'met' if met else 'MISSED'}")
    return all(met for *_, met in targets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("coco", type=Path)
    parser.add_argument("--fit", action="store_true", help="calibrate on the tuning half")
    parser.add_argument("--tuning-half", action="store_true", help="report on the tuning half")
    parser.add_argument("--answers", type=Path, help="keep these models' answers here, to resume or score again")
    parser.add_argument("--synonyms", type=Path, help="another list of the categories' names")
    parser.add_argument("--show", action="store_true", help="print the verified captions")
    for option in ("--recipe", "--model", "--endpoint", "--verifier", "--verifier-endpoint"):
        parser.add_argument(option)
    args = parser.parse_args()
    options = {name: getattr(args, name) for name in ("model", "endpoint", "verifier", "verifier_endpoint")}
    models = Models(ModelOptions(**options))
    captioner = Captioner.for_models(load_recipe(args.recipe), models.identity["model"], models.identity["verifier"])
    chair = Chair(args.synonyms.read_text()) if args.synonyms else Chair()
    with tempfile.TemporaryDirectory() as scratch:
        answers = KeptAnswers(args.answers or Path(scratch, "answers"), lambda: models.open().engine)
        half = Half(args.coco, args.fit or args.tuning_half, answers, chair)
        unverified = half.captions(replace(captioner, verify=False))
        if args.fit:
            return fit(half, unverified, models.identity["verifier"])
        verified = half.captions(captioner)
    for name, captions in verified.items() if args.show else ():
        print(name, *captions, sep="\n  ")
    return sys.exit(0 if report(half, unverified, verified) else 1)


if __name__ == "__main__":
    main()
