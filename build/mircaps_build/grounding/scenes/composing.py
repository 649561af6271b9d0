"""The scene without a model: every object, woven together from what stage 2 verified."""

import re
from collections.abc import Sequence

from mircaps_build.grounding.image import Item, Picture
from mircaps_build.grounding.wording import Lexicon, sentences_in
from mircaps_core.spans import concatenated
from mircaps_core.text.compose import MOST_OBJECTS, Composition, SceneObject, Span, compose


def compose_scene(image: Picture, items: Sequence[Item], lexicon: Lexicon) -> Composition:
    """A sentence for each described object, followed by its details if it is among the most prominent."""
    objects = [
        SceneObject(item.id, item.category, item.bbox, [item.brief] if item.brief else item.captions) for item in items
    ]
    caption, spans = compose(image.width, image.height, (), objects, most=len(objects))
    waiting = {item.id: item for item in items}
    parts: list[Composition] = []
    done = 0
    for span in [span for span in spans if len(span.region_ids) == 1]:
        item = waiting.pop(span.region_ids[0], None)
        if item and len(parts) < 2 * MOST_OBJECTS and (details := _details(item, lexicon)).caption:
            end = span.start + len(next(sentences_in(caption[span.start :])))
            # After a sentence that goes on to another object, the details would seem to be of that one.
            if end >= span.end and not any(span.end <= other.start < end for other in spans):
                parts += [_between(caption, spans, done, end), details]
                done = end + 1
    return concatenated([*parts, _between(caption, spans, done, len(caption))])


def _between(caption: str, spans: Sequence[Span], start: int, end: int) -> Composition:
    inside = [span for span in spans if start <= span.start < end]
    return Composition(caption[start:end], [Span(s.start - start, s.end - start, s.region_ids) for s in inside])


def _details(item: Item, lexicon: Lexicon) -> Composition:
    """The description after its brief caption. Its opening words are linked if they are plainly the object's name."""
    text = (item.description or "").removeprefix(item.brief or "").strip()
    subject = re.match(
        rf"The {re.escape(lexicon.name(item.category))}(?= (?:is|are|has|have|in|on|with|appears)\b)", text
    )
    return Composition(text, [Span(0, subject.end(), [item.id])] if subject else [])
