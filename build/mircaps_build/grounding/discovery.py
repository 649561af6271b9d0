"""Stage 1 for objects that no source has labelled: tags, detection, segment-everything, merging and refinement."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image, ImageFilter

from mircaps_build.captioning.answers import sentence_of
from mircaps_build.engines import Dialogue, Job, Reply, Request
from mircaps_build.engines.tasks import Task
from mircaps_build.grounding.asking import Asking
from mircaps_build.grounding.image import GroundingImage, Instance, Views
from mircaps_build.grounding.merging import Candidate, distinct_objects
from mircaps_build.perception import Detection, Detector, Embedding
from mircaps_build.verification.things import is_part, things_in
from mircaps_core import masks
from mircaps_core.boxes import Floats, fit_to_frame
from mircaps_core.categories import CATEGORIES, category_of
from mircaps_core.errors import MircapsError
from mircaps_core.folder.grounding import duplicates
from mircaps_core.schemas import BBOX

_TAGS = "List the kinds of object in this picture, foreground and background, as singular nouns with commas between."
_NAME = (
    "The picture shows one thing or surface, cut out of a photograph. What is it? Answer with a singular noun, or "
    "with None if it is only a fragment."
)
# The prompt's own words, which a model that cannot tell gives back.
_ECHOES = ("surface", "fragment")
# Always looked for. A head is part of a person, and "vehicle" would only repeat the others.
_STANDING_TAGS = [name for name in CATEGORIES if name not in ("head", "vehicle")]
_MOST_TAGS = 40
_A_NAME = re.compile(r"(?!none$|unknown$)[a-z]+(?:[ -][a-z]+){0,2}")
_REFINING_POINTS = (3, 6)
_SAME_OBJECT_IOU = 0.5
_DEPTH_MAP_SIDE = 64


class FoundObject(NamedTuple):
    """`score` is the detector's, and None for an object that only the segmenter found."""

    item: Instance
    score: float | None
    mask_score: float | None


class Discovery(NamedTuple):
    """`labelled` are detections that repeat a source's box. Results are kept by image, and a copy may lack it."""

    new: list[FoundObject]
    labelled: list[FoundObject]


class NoAnswer(MircapsError):
    """The model gave no answer about one image."""


class Discoverer:
    """Segment-everything needs a chat model that `names_masks`. With `categories`, there are no tags either."""

    def __init__(
        self, detector: Detector, categories: Sequence[str], asking: Callable[[], Asking], *, names_masks: bool
    ) -> None:
        self._detector, self._categories, self._asking = detector, list(categories), asking
        self._names_masks = names_masks

    def discover(self, image: GroundingImage, views: Views, embed: Callable[[], Embedding] | None) -> Task[Discovery]:
        """The objects that `image.items` lack; as boxes alone without `embed`. Raises NoAnswer."""
        names = self._categories
        if not names and self._detector.vocabulary is None:
            (tags,) = yield [Job(views.whole, _ask(Request(_TAGS, 120)))]
            names = list(dict.fromkeys([*_STANDING_TAGS, *tags_in(_answered(tags))]))
        detections = [each for each in self._detector.detect(views.whole(), names) if self._wants(each.category)]
        found = boxes = [
            FoundObject(_item(image, each.category, each.corners), each.score, None) for each in detections
        ]
        if embed is not None:
            found = [
                FoundObject(
                    _item(image, each.category, each.corners or each.bounds, each.mask), each.score, each.mask_score
                )
                for each in self._segmented(image, embed(), detections)
            ]
            found = yield from self._named(image, views, found)
        own = [item for item in image.items if not item.discovered]
        new = _without_duplicates(found, own)
        labelled = [each for each in boxes if _repeats(each.item, own)]
        return Discovery(new, _without_duplicates(labelled, [each.item for each in new]))

    def _wants(self, category: str) -> bool:
        return not self._categories or category in self._categories

    def _segmented(
        self, image: GroundingImage, embedding: Embedding, detections: Sequence[Detection]
    ) -> list[Candidate]:
        known = [Candidate(item.mask, item.category) for item in image.items if item.mask and not item.discovered]
        segments = embedding.from_boxes(np.array([each.corners for each in detections]).reshape(-1, 4))
        candidates = [
            Candidate(segment.mask, each.category, each.score, each.corners, segment.score)
            for each, segment in zip(detections, segments, strict=True)
        ]
        if self._names_masks:
            taken = [each.mask for each in (*known, *candidates)]
            candidates += [Candidate(each.mask, mask_score=each.score) for each in embedding.everything(taken)]
        return distinct_objects(refined(embedding, distinct_objects(candidates, known)), known)

    def _named(self, image: GroundingImage, views: Views, found: list[FoundObject]) -> Task[list[FoundObject]]:
        unnamed = [each.item for each in found if not each.item.category]
        names = yield [Job(partial(views.focused, item), _ask(Request(_NAME, 10, stop="sentence"))) for item in unnamed]
        # A hole in a cut-out sky has the shape of an aircraft. What the detector knows, it alone may name.
        reserved = {*CATEGORIES, *(self._detector.vocabulary or ()), *_ECHOES}
        for item, name in zip(unnamed, names, strict=True):
            things = tags_in(_answered(name))[:1]
            item.category = next((thing for thing in things if not is_part(thing) and thing not in reserved), "")
        named = [item for item in unnamed if item.category]
        checks = yield [Job(partial(views.close_up, item, 0), self._check(item.category)) for item in named]
        for item, check in zip(named, checks, strict=True):
            item.category = item.category if _answered(check).yes else ""
            item.subject = image.subject_of(item.category, item.bbox)
        if dropped := sum(not item.category for item in unnamed):
            self._asking().rejected["mask dropped: the model could not name it"] += dropped
        return [each for each in found if each.item.category]

    def _check(self, name: str) -> Dialogue[Reply]:
        if (verifier := self._asking().verifier(())) is None:
            return Reply("Yes", "stop")
        (verdict,) = yield from verifier.check([f"The picture is a close-up of the {name}."])
        return Reply("Yes" if verdict.passed else "No", "error" if verdict.error else "stop", error=verdict.error)


def tags_in(reply: Reply) -> list[str]:
    """The categories that an answer names, be it a list or prose."""
    listed = replace(reply, text=re.sub(r"\n[\W\d]*", ", ", reply.text))
    pieces = re.split("[,;:]", sentence_of(listed))
    things = (thing for piece in pieces[: -1 if reply.finish == "length" else None] for thing in things_in(piece))
    return list(dict.fromkeys(category_of(thing) for thing in things if _A_NAME.fullmatch(thing)))[:_MOST_TAGS]


def refined(embedding: Embedding, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Each mask made anew from points inside it: the surest that still shows the same object, if it is any surer."""
    best = list(candidates)
    corners = np.array([each.corners or each.bounds for each in candidates], np.float64).reshape(-1, 4)
    for count in _REFINING_POINTS if candidates else ():
        points = np.array([inner_points(each, count) for each in candidates])
        for at, segment in enumerate(embedding.from_points(points, corners)):
            same = masks.iou(segment.mask, candidates[at].mask) > _SAME_OBJECT_IOU
            if same and segment.score > (best[at].mask_score or 0):
                best[at] = replace(best[at], mask=segment.mask, mask_score=segment.score)
    return best


def inner_points(candidate: Candidate, count: int) -> Floats:
    """Rows of x, y that lie well inside the mask and far from one another."""
    left, top = candidate.bounds[:2]
    window = masks.decode_window(candidate.mask, candidate.bounds)
    step = -(-max(window.shape) // _DEPTH_MAP_SIDE)
    step = step if window[::step, ::step].any() else 1
    coarse = np.pad(window[::step, ::step], 3)
    depth = np.asarray(Image.fromarray(coarse).convert("L").filter(ImageFilter.BoxBlur(2))) * coarse
    spots = np.argwhere(depth >= 0.9 * depth.max())[:, ::-1].astype(np.float64)
    chosen = [spots[np.square(spots - spots.mean(axis=0)).sum(axis=1).argmin()]]
    while len(chosen) < count:
        chosen.append(spots[np.square(spots[:, None] - np.array(chosen)).sum(axis=2).min(axis=1).argmax()])
    points: Floats = (np.array(chosen) - 3) * step + (left, top)
    return points


def _ask(request: Request) -> Dialogue[Reply]:
    (reply,) = yield [request]
    return reply


def _answered(reply: Reply) -> Reply:
    if reply.finish == "error":
        raise NoAnswer(reply.error)
    return reply


def _item(
    image: GroundingImage, category: str | None, corners: Sequence[float], mask: masks.Rle | None = None
) -> Instance:
    bbox = fit_to_frame(np.array([corners], np.float64), np.array([image.frame], np.float64)).bbox[0].tolist()
    return Instance(image.subject_of(category or "", bbox), category or "", bbox, discovered=True, mask=mask)


def _without_duplicates(found: Sequence[FoundObject], known: Sequence[Instance]) -> list[FoundObject]:
    kept: list[FoundObject] = []
    for each in sorted(found, key=lambda each: -(each.score or 0)):
        if not _repeats(each.item, known):
            kept.append(each)
            # Masks have already told overlapping objects apart, better than their boxes can.
            known = known if each.item.mask else [*known, each.item]
    return list({each.item.subject: each for each in kept}.values())


def _repeats(item: Instance, known: Sequence[Instance]) -> bool:
    """By the rule that packing applies, so that the scene is written about the objects that its row will have."""
    own = pa.Table.from_pylist([box_row(item)])
    others = pa.Table.from_pylist(list(map(box_row, known)), own.schema)
    return bool(duplicates(own, np.zeros(1, np.int64), others, np.array([0, len(known)]))[0])


def box_row(item: Instance) -> dict[str, Any]:
    return {**dict(zip(BBOX, map(float, item.bbox), strict=True)), "category": item.category}
