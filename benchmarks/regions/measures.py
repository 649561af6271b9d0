"""What is counted of a run's captions."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from textwrap import wrap

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from benchmarks.regions.commands import Caption, Run
from benchmarks.regions.photos import COLOURS, Box, Photo
from mircaps_build.captioning.facts import name_of
from mircaps_build.captioning.recipe import load_recipe
from mircaps_build.engines import Job, open_engine
from mircaps_build.runs.views import SharedImage, context_window
from mircaps_build.verification.verifier import Claim
from mircaps_core import masks
from mircaps_core.categories import category_of
from mircaps_core.images.files import ImageFile

FILLER_BOXES = 3
RECIPE = load_recipe()


def called(box: Box) -> str:
    return name_of(RECIPE, category_of(box.name), box.name)


def is_low(caption: Caption) -> bool:
    return caption.score is not None and caption.score < 0.5


def filler(captions: list[Caption]) -> list[bool]:
    """Whether each is the same sentence, class name aside, on three boxes or more."""
    texts = [re.sub(rf"\b(an? )?{called(each.box).lower()}\b", "X", each.text.lower()) for each in captions]
    boxes = Counter(text for text, _ in {(text, each.box) for text, each in zip(texts, captions, strict=True)})
    return [boxes[text] >= FILLER_BOXES for text in texts]


def good_count(run: Run) -> int:
    return sum(not (dull or is_low(each)) for each, dull in zip(run.captions, filler(run.captions), strict=True))


def colours_in(text: str) -> list[str]:
    return re.findall(rf"\b({'|'.join(COLOURS)})\b", text.lower())


def whose_colour(run: Run, photos: list[Photo]) -> Counter[str]:
    """For the crowded boxes, by the first planted colour that the caption names."""
    said = {each.box: colours_in(each.text)[:1] for each in run.captions}
    counts: Counter[str] = Counter()
    for box in (box for photo in photos for box in photo.boxes if box.crowded):
        if said.get(box) == [box.colour]:
            counts["own"] += 1
        elif any(said.get(box) == [other.colour] for other in box.neighbours):
            counts["neighbour's"] += 1
        else:
            counts["another" if box in said else "no caption"] += 1
    return counts


def mismatches(run: Run, judge: str) -> list[bool]:
    """Whether the judge finds each caption truer of the nearest other box of its class than of its own.

    It sees each object alone, cut out along COCO's outline, which the writer never had.
    """
    pairs = [(each, rival) for each in run.captions if (rival := _nearest_of_its_class(each.photo, each.box))]
    asked: dict[Box, tuple[Photo, list[str]]] = {}
    for each, rival in pairs:
        for box in (each.box, rival):
            asked.setdefault(box, (each.photo, []))[1].append(each.text)

    def ask(box: Box, texts: list[str]) -> Iterator:
        replies = yield [Claim("statement", text).question for text in texts]
        return box, {text: reply.log_odds for text, reply in zip(texts, replies, strict=True)}

    jobs = (Job(partial(_cut_out, photo, box), ask(box, texts)) for box, (photo, texts) in asked.items())
    odds = dict(open_engine(judge).run(jobs))
    return [odds[rival][each.text] >= odds[each.box][each.text] for each, rival in pairs]


def contact_sheet(run: Run, path: Path, count: int = 50) -> None:
    """A seeded sample of the captions, each beside its crop with COCO's outline of the object."""
    chosen = np.random.default_rng(0).permutation(len(run.captions))[:count]
    sheet = Image.new("RGB", (5 * 310, -(-len(chosen) // 5) * 135), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for place, each in enumerate(run.captions[at] for at in chosen):
        pixels, inside = np.array(each.photo.image()), masks.decode(each.box.mask)
        grown = np.any([np.roll(inside, step, axis) for step in (-1, 1) for axis in (0, 1)], axis=0)
        pixels[grown & ~inside] = 255, 0, 255
        crop = Image.fromarray(pixels).crop(context_window(each.box.bbox, inside.shape[::-1], 0.25))
        left, top = place % 5 * 310, place // 5 * 135
        sheet.paste(crop.resize([max(1, side * 130 // max(crop.size)) for side in crop.size]), (left, top))
        pen.text((left + 134, top), "\n".join(wrap(f"{place + 1}. {each.text}", 26)), "black", font)
    sheet.save(path)


def _nearest_of_its_class(photo: Photo, box: Box) -> Box | None:
    def centre(of: Box) -> np.ndarray:
        return np.add(of.bbox[:2], np.divide(of.bbox[2:], 2))

    others = [other for other in photo.boxes if other is not box and other.name == box.name and other.large_enough]
    return min(others, key=lambda other: np.hypot(*(centre(other) - centre(box))), default=None)


def _cut_out(photo: Photo, box: Box) -> Image.Image:
    return SharedImage(ImageFile(photo.file)).focused(box.bbox, box.mask)
