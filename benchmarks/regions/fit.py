"""The verifier's curve for region claims, with planted colours as the truth."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.logistic import logistic
from benchmarks.regions.measures import called, colours_in
from benchmarks.regions.photos import Box, Photo
from mircaps_build.engines import Job, Request, open_engine
from mircaps_build.runs.views import SharedImage
from mircaps_build.verification.verifier import Claim
from mircaps_core.images.files import ImageFile


def fit(photos: list[Photo], work: Path, model: str | None) -> None:
    """Each box is said to have its own colour and a neighbour's, in a bare sentence and in one of the model's."""

    def judged(box: Box) -> Iterator:
        name = called(box)
        (reply,) = yield [
            Request(f"Describe the {name} and its color.", 32, stop="sentence", answer_start=f"The {name} is")
        ]
        wrong = box.neighbours[0].colour
        forms = [f"The {name} is {box.colour}.", *[reply.text] * (set(colours_in(reply.text)) == {box.colour})]
        claims = [
            (form.replace(box.colour, colour), colour == box.colour) for form in forms for colour in (box.colour, wrong)
        ]
        replies = yield [Claim("statement", text).question for text, _ in claims]
        return [(true, reply.log_odds) for (_, true), reply in zip(claims, replies, strict=True)]

    def jobs() -> Iterator[Job]:
        for photo in photos:
            photo.image().save(file := work / f"{photo.file.stem}.png", compress_level=1)
            image = SharedImage(ImageFile(file))
            for box in (box for box in photo.boxes if box.crowded):
                yield Job(partial(image.focused, box.bbox, box.mask), judged(box))

    engine = open_engine(model)
    true, odds = map(np.array, zip(*(row for rows in engine.run(jobs()) for row in rows), strict=True))
    (slope, intercept), auroc = logistic(odds, true), (odds[true][:, None] > odds[~true]).mean()
    print(f"region = {{ slope = {slope:.2f}, intercept = {intercept:.2f} }}", end="")
    print(f"  # {true.sum()} true, {(~true).sum()} false, AUROC {auroc:.2f}")
