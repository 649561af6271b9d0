"""Write the scene in one pass, or part by part and then merged; compose whatever the model leaves out."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import numpy as np

from mircaps_build.engines import Dialogue, Job, Request
from mircaps_build.engines.tasks import Task
from mircaps_build.grounding.asking import Asking
from mircaps_build.grounding.image import GroundingImage, Instance, Views
from mircaps_build.grounding.scenes.checks import CheckedScene, Fault, Finding, check_scene, ids_in
from mircaps_build.grounding.scenes.prompts import answer_schema, complaints, merge_prompt, read_sentences, scene_prompt
from mircaps_build.verification.things import things_in
from mircaps_core.spans import concatenated
from mircaps_core.text.compose import complete
from mircaps_core.text.linking import Composition, SceneObject

MOST_IN_ONE_PASS = 15

_TRIES, _MERGE_TRIES = 3, 2
# With these, an image, its prompt and the answer fit in a context of 8,192 tokens.
_MOST_MERGED_OBJECTS, _MOST_MERGED_WORDS = 45, 750
_TOKENS, _TOKENS_AN_OBJECT, _MOST_TOKENS = 200, 110, 2800
# A server that is written in Go says "context deadline exceeded" or "context canceled" of a mere timeout.
_FULL_CONTEXT = re.compile(r"context(?! deadline| cancel)|(?<!took )too long|maximum model length|max_tokens")


@dataclass(frozen=True)
class Scene:
    """`method` is `model`, `composed`, or `model+composed`. With an `error`, the next run should ask again."""

    composition: Composition
    method: str
    error: str | None = None


@dataclass
class _Part:
    """The best that the model wrote about some objects."""

    items: Sequence[Instance]
    sentences: list[Composition] = field(default_factory=list)
    error: str | None = None


class Narrator(Protocol):
    def write(self, image: GroundingImage, views: Views) -> Task[Scene]: ...


class Composer:
    """For a model that is too small to write a scene, which is then not even loaded."""

    def write(self, image: GroundingImage, views: Views) -> Task[Scene]:
        yield []
        return Scene(completed(image), "composed")


class SceneWriter:
    """The paper's stage 3. A model that was trained to write a whole scene at once gets a higher `most_in_one_pass`."""

    def __init__(
        self, asking: Asking, most_in_one_pass: int = MOST_IN_ONE_PASS, fallback: Narrator | None = None
    ) -> None:
        """`fallback` writes the scene if this model's markers are of no use."""
        self._fallback = fallback
        self._asking, self._lexicon, self._most = asking, asking.lexicon, most_in_one_pass

    def write(self, image: GroundingImage, views: Views) -> Task[Scene]:
        shown = [item for item in image.items if image.shows(item)]
        groups = list(neighbourhoods(shown, self._most)) if shown else []
        whole = len(groups) == 1
        parts: list[_Part] = yield [
            Job(partial(views.numbered, group, whole=whole), self._draft(image, group, whole)) for group in groups
        ]
        error = _first_error(parts)
        # A paragraph that misses most of its objects is not worth completing.
        parts = [part for part in parts if 2 * len(ids_in(part.sentences)) >= len(part.items)]
        parts = yield [self._merged(image, views, run, len(shown)) for run in _mergeable(parts)]
        error = error or _first_error(parts)
        sentences = [sentence for part in parts for sentence in part.sentences]
        if self._fallback and not sentences and not error:
            return (yield from self._fallback.write(image, views))
        mentioned = ids_in(sentences)
        omitted = [item for item in image.items if item.id not in mentioned]
        if not omitted:
            return Scene(concatenated(sentences), "model", error)
        self._asking.rejected["object composed in: the model left it out"] += len(omitted)
        return Scene(completed(image, sentences), "model+composed" if sentences else "composed", error)

    def _draft(self, image: GroundingImage, items: Sequence[Instance], whole: bool) -> Dialogue[_Part]:
        prompt = partial(scene_prompt, image, items, self._lexicon, whole=whole, as_json=self._asking.constrains_json)
        part = yield from self._best(image, items, prompt(), _TRIES, _TOKENS_AN_OBJECT)
        if _overflowed(part):
            part = yield from self._best(image, items, prompt(short=True), _TRIES, _TOKENS_AN_OBJECT // 2)
        # No later run would find more room.
        return _Part(items, part.sentences) if _overflowed(part) else part

    def _merged(self, image: GroundingImage, views: Views, parts: Sequence[_Part], shown: int) -> Task[_Part]:
        """The parts as one paragraph if the model loses no object by it, else one after another."""
        sentences = [sentence for part in parts for sentence in part.sentences]
        mentioned = ids_in(sentences)
        items = [item for part in parts for item in part.items if item.id in mentioned]
        if len(parts) > 1:
            whole, as_json = sum(len(part.items) for part in parts) == shown, self._asking.constrains_json
            paragraphs = [part.sentences for part in parts]
            prompt = merge_prompt(image, items, paragraphs, self._lexicon, whole=whole, as_json=as_json)
            dialogue = self._best(image, items, prompt, _MERGE_TRIES, _TOKENS_AN_OBJECT)
            (merged,) = yield [Job(partial(views.numbered, items, whole=whole), dialogue)]
            if ids_in(merged.sentences) == mentioned:
                return _Part(items, merged.sentences)
            if merged.error and not _overflowed(merged):
                return _Part(items, sentences, merged.error)
            self._asking.rejected["merge turned down: it lost objects, so its parts stand"] += 1
        return _Part(items, sentences)

    def _best(
        self, image: GroundingImage, items: Sequence[Instance], prompt: str, tries: int, tokens: int
    ) -> Dialogue[_Part]:
        """Ask until every object is linked, each time saying what was wrong."""
        schema = answer_schema(len(items)) if self._asking.constrains_json else ""
        room = min(_TOKENS + tokens * len(items), _MOST_TOKENS)
        verify = self._verification(items)
        best, advice = _Part(items), ""
        for attempt in range(tries):
            sampling = self._asking.sampling(image.subject, attempt)
            (reply,) = yield [Request(prompt + advice, room, sampling, json_schema=schema)]
            checked = check_scene(read_sentences(reply), items, image.width, self._lexicon)
            if error := reply.error or (yield from verify(checked)):
                return _Part(items, best.sentences, error)
            self._asking.rejected.update(finding.reason for finding in checked.findings)
            if len(checked.mentioned) > len(ids_in(best.sentences)):
                best = _Part(items, checked.sentences)
            if len(checked.mentioned) == len(items):
                break
            self._asking.rejected["scene answer incomplete: objects are omitted"] += 1
            advice = complaints(checked, items)
        return best

    def _verification(self, items: Sequence[Instance]) -> Callable[[CheckedScene], Dialogue[str | None]]:
        """Takes out the sentences that the pixels do not bear out, and returns the error if it could not judge."""
        phrases = (thing for item in items for thing in things_in(item.description or ""))
        verifier = self._asking.verifier([*phrases, *(self._lexicon.name(item.category) for item in items)])

        def verify(checked: CheckedScene) -> Dialogue[str | None]:
            if verifier is None or not checked.mentioned:
                return None
            verdicts = yield from verifier.check([sentence.caption for sentence in checked.sentences])
            judged = list(zip(checked.sentences, verdicts, strict=True))
            checked.sentences = [sentence for sentence, verdict in judged if verdict.passed]
            checked.findings += [Finding(Fault.UNVERIFIED, each.caption) for each, verdict in judged if verdict.doubted]
            return next((verdict.error for verdict in verdicts if verdict.error), None)

        return verify


def neighbourhoods(items: Sequence[Instance], most: int) -> Iterator[Sequence[Instance]]:
    """As few groups of at most `most` as there can be, of like size, each near the next. Cuts cross the longer side."""
    if len(items) <= most:
        yield items
        return
    centres = np.array([(x + width / 2, y + height / 2) for x, y, width, height in (item.bbox for item in items)])
    order = np.argsort(centres[:, np.ptp(centres, axis=0).argmax()], kind="stable")
    groups = -(-len(items) // most)
    for half in np.split(order, [len(items) * (groups // 2) // groups]):
        yield from neighbourhoods([items[at] for at in half], most)


def _mergeable(parts: Sequence[_Part]) -> Iterator[list[_Part]]:
    """Runs of neighbouring parts that fit in one request. A crowd has several, which then follow one another."""
    run: list[_Part] = []
    for part in parts:
        objects = sum(len(each.items) for each in (*run, part))
        words = sum(len(sentence.caption.split()) for each in (*run, part) for sentence in each.sentences)
        if run and (objects > _MOST_MERGED_OBJECTS or words > _MOST_MERGED_WORDS):
            yield run
            run = []
        run.append(part)
    if run:
        yield run


def _first_error(parts: Sequence[_Part]) -> str | None:
    return next((part.error for part in parts if part.error), None)


def _overflowed(part: _Part) -> bool:
    return _FULL_CONTEXT.search((part.error or "").lower()) is not None


def scene_objects(items: Sequence[Instance]) -> list[SceneObject]:
    """As the composer and the linker take them."""
    return [
        SceneObject(
            item.id,
            item.category,
            item.bbox,
            [item.description] if item.description else item.captions,
            item.mask["counts"] if item.mask else None,
        )
        for item in items
    ]


def completed(image: GroundingImage, sentences: Sequence[Composition] = ()) -> Composition:
    """The sentences, and then composed ones about every object that they leave out."""
    return complete(image.width, image.height, concatenated(sentences), scene_objects(image.items))
