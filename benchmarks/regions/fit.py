"""The verifier's curves for region claims. Half of the claims that they are fitted on are true."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.logistic import logistic
from benchmarks.regions.measures import called, colours_in
from benchmarks.regions.photos import Box, Photo
from mircaps_build.engines import Dialogue, Job, Request, open_engine
from mircaps_build.runs.views import SharedImage
from mircaps_build.verification.verifier import Claim
from mircaps_core.images.files import ImageFile

PROMPTS = ("Describe the {} and its color.", "What is the {} doing, and where?")


def fit(tinted: list[Photo], natural: list[Photo], work: Path, model: str | None) -> None:
    """A tinted box is said to have its own colour, and a neighbour's. Those claims are too easy to stand for all.

    So each natural box also gets the model's sentences about it, and those about a box of another photo.
    """
    engine, views = open_engine(model), dict(_views(tinted, natural, work))
    said = dict(engine.run(Job(view, _sentences(box)) for box, view in views.items()))
    claims: dict[Box, list[tuple[str, bool]]] = {}
    for box in (box for box in views if box.colour):
        forms = [f"The {called(box)} is {box.colour}.", *(s for s in said[box][:1] if colours_in(s) == [box.colour])]
        colours = (box.colour, box.neighbours[0].colour)
        claims[box] = [(form.replace(box.colour, each), each == box.colour) for form in forms for each in colours]
    for at, photo in enumerate(natural):
        others = [box for other in natural[at + 1 :] + natural[:at] for box in other.boxes if box in views]
        for box in (box for box in photo.boxes if box in views):
            other = max(others, key=lambda each: (each.name == box.name, each.name != "person"))
            claims[box] = [(text, True) for text in said[box]]
            claims[box] += [(text.replace(called(other), called(box)), False) for text in said[other]]
    judged = dict(engine.run(Job(views[box], _judged(box, own)) for box, own in claims.items()))
    for kind, boxes in (("region", list(judged)), ("colour", [box for box in judged if box.colour])):
        true, odds = map(np.array, zip(*(row for box in boxes for row in judged[box]), strict=True))
        (slope, intercept), auroc = logistic(odds, true), (odds[true][:, None] > odds[~true]).mean()
        print(
            f"{kind} = {{ slope = {slope:.2f}, intercept = {intercept:.2f} }}  # {len(true)} claims, AUROC {auroc:.2f}"
        )


def _views(tinted: list[Photo], natural: list[Photo], work: Path) -> Iterator[tuple[Box, Callable[[], Image.Image]]]:
    for photo in tinted:
        photo.image().save(file := work / f"{photo.file.stem}.png", compress_level=1)
        image = SharedImage(ImageFile(file))
        yield from ((box, partial(image.focused, box.bbox, box.mask)) for box in photo.boxes if box.crowded)
    for photo in natural:
        image = SharedImage(ImageFile(photo.file))
        yield from ((box, partial(image.region, box.bbox, 0.25)) for box in photo.boxes if box.large_enough)


def _sentences(box: Box) -> Dialogue[tuple[Box, list[str]]]:
    name = called(box)
    replies = yield [Request(each.format(name), 32, stop="sentence", answer_start=f"The {name} is") for each in PROMPTS]
    return box, [reply.text for reply in replies]


def _judged(box: Box, claims: list[tuple[str, bool]]) -> Dialogue[tuple[Box, list[tuple[bool, float | None]]]]:
    replies = yield [Claim("statement", text).question for text, _ in claims]
    return box, [(true, reply.log_odds) for (_, true), reply in zip(claims, replies, strict=True)]
