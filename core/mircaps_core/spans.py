"""Grounded captions as DenseWorld's and GLaMM's tagged text, and back.

A row is a row of the `grounded` config, or any mapping with its `caption`, `spans` and `objects["region_id"]`.
"""

# ruff: noqa: SIM905 (word lists read best as prose)

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mircaps_core.errors import MircapsError
from mircaps_core.masks import Rle, union
from mircaps_core.printable import counted
from mircaps_core.text.cleanse import cleanse
from mircaps_core.text.linking import Composition, Span

Row = Mapping[str, Any]

_MARKERS = re.compile(r"(?:\[(?P<phrase>(?:(?!<obj)[^\[\]])*)\])?(?P<markers>(?: ?<obj ?\d{1,9}>(?:,(?= ?<obj))?)+)")
_SEGMENT = re.compile(r"<p>(?P<phrase>(?:(?!</?p>).)*)</p> ?\[SEG\]", re.DOTALL)
# A caption's own text must not pass for a tag, so a backslash is put before each look-alike and each backslash.
_LOOKS_LIKE_A_TAG = re.compile(r"[\\\[\]]|<(?=obj|/?p>)")
_ESCAPED = re.compile(r"\\([\\\[\]<])")
_STAND_INS = dict(zip("\\[]<", "\ufdd0\ufdd1\ufdd2\ufdd3", strict=True))  # non-characters, for such internal use
_RESTORED = str.maketrans({stand_in: mark for mark, stand_in in _STAND_INS.items()})

_OPENERS = frozenset(
    "a an the this that these those its his her their some several many another each both two three four five six "
    "seven eight nine ten eleven twelve thirteen fourteen fifteen".split()
)
_BEFORE_A_PHRASE = frozenset(
    "above across against along among are around at behind below beside between but by for from has have holding in "
    "inside into is near next on onto over past through to towards under was wearing were while with".split()
)
_LONGEST_PHRASE = 200


class GlammText(NamedTuple):
    """`region_ids` has one list for each `[SEG]` in `text`, in order."""

    text: str
    region_ids: list[list[str]]


def to_denseworld(row: Row, *, brackets: bool = False) -> str:
    """The caption with `<objN>` after each phrase, N being the object's place in `objects`, from 0.

    DenseWorld's text does not say where a phrase begins. `brackets` does: `[A red bus]<obj0> waits.`

    >>> spans = {"start": [0], "end": [9], "region_ids": [["bus"]]}
    >>> to_denseworld({"caption": "A red bus waits.", "spans": spans, "objects": {"region_id": ["bus"]}})
    'A red bus <obj0> waits.'
    """
    numbers = {region_id: number for number, region_id in enumerate(row["objects"]["region_id"])}
    return marked_text(composition_of(row), numbers, brackets=brackets)


def from_denseworld(text: str, region_ids: Sequence[str]) -> dict[str, Any]:
    """The `caption` and `spans` of a row, from text in which `<objN>` names `region_ids[N]`.

    Without brackets, a phrase is taken to begin at the nearest article or number, or after a preposition or a mark.
    """
    caption, spans = read_marked_text(text)
    if unknown := [number for span in spans for number in span.region_ids if int(number) >= len(region_ids)]:
        raise MircapsError(f"The text names <obj{unknown[0]}>, but got only {counted(len(region_ids), 'region id')}.")
    named = [span._replace(region_ids=[region_ids[int(number)] for number in span.region_ids]) for span in spans]
    return columns_of(Composition(caption, named))


def to_glamm(row: Row) -> GlammText:
    """The caption with each phrase as `<p> A red bus </p> [SEG]`. `glamm_masks` gives the masks to go with it."""
    composition = composition_of(row)
    text = _tagged(composition, lambda phrase, _: f"<p> {phrase} </p> [SEG]")
    return GlammText(text, [span.region_ids for span in composition.spans])


def glamm_masks(row: Row) -> list[Rle | None]:
    """For each `[SEG]`, the union of its objects' masks; None if one of them has no mask."""
    masks = dict(zip(row["objects"]["region_id"], row["objects"]["mask"], strict=True))
    groups = ([masks[region_id] for region_id in ids] for ids in row["spans"]["region_ids"])
    return [union(group) if all(group) else None for group in groups]


def from_glamm(text: str, region_ids: Sequence[Sequence[str]]) -> dict[str, Any]:
    """The `caption` and `spans` of a row, from text whose nth `[SEG]` stands for `region_ids[n]`."""
    caption, spans = _untagged(text, _SEGMENT, lambda _: [])
    if len(spans) != len(region_ids):
        raise MircapsError(
            f"The text has {counted(len(spans), 'phrase')} of the form `<p> ... </p> [SEG]`, "
            f"but {counted(len(region_ids), 'list')} of "
            "region ids were given. Give one list for each."
        )
    named = [span._replace(region_ids=list(ids)) for span, ids in zip(spans, region_ids, strict=True)]
    return columns_of(Composition(caption, named))


def composition_of(row: Row) -> Composition:
    spans = row["spans"]
    return Composition(row["caption"], list(map(Span, spans["start"], spans["end"], spans["region_ids"])))


def columns_of(composition: Composition) -> dict[str, Any]:
    spans = {name: [getattr(span, name) for span in composition.spans] for name in Span._fields}
    return {"caption": composition.caption, "spans": spans}


def marked_text(composition: Composition, numbers: Mapping[str, int], *, brackets: bool) -> str:
    """DenseWorld's text, with the number of each region."""

    def mark(phrase: str, span: Span) -> str:
        markers = "".join(f"<obj{numbers[region_id]}>" for region_id in span.region_ids)
        return f"[{phrase}]{markers}" if brackets else f"{phrase} {markers}"

    return _tagged(composition, mark)


def read_marked_text(text: str) -> Composition:
    """DenseWorld's text, with or without brackets. The spans' ids are the markers' numbers, as strings."""
    return _untagged(text, _MARKERS, lambda match: [str(int(n)) for n in re.findall(r"\d+", match["markers"])])


def cleansed(composition: Composition) -> Composition:
    """The cleansed caption, with each span moved to the same words. A span without a letter or digit is dropped."""
    raw, clean = composition.caption, cleanse(composition.caption)
    # Cleansing changes spaces, marks and capitals only, so the nth letter or digit stays the nth.
    before, after = ([at for at, char in enumerate(text) if char.isalnum()] for text in (raw, clean))
    moved = dict(zip(before, after, strict=True)) if len(before) == len(after) else {}
    spans = []
    for start, end, region_ids in composition.spans:
        if kept := [moved[at] for at in range(start, end) if at in moved]:
            spans.append(Span(kept[0], kept[-1] + 1, region_ids))
    return Composition(clean, spans)


def concatenated(parts: Iterable[Composition]) -> Composition:
    """One paragraph of the parts, with a space between each two."""
    texts: list[str] = []
    spans: list[Span] = []
    offset = 0
    for caption, own in parts:
        if caption:
            texts.append(caption)
            spans += [Span(start + offset, end + offset, region_ids) for start, end, region_ids in own]
            offset += len(caption) + 1
    return Composition(" ".join(texts), spans)


def _tagged(composition: Composition, tag: Callable[[str, Span], str]) -> str:
    caption, pieces, done = composition.caption, [], 0
    for span in composition.spans:
        if not done <= span.start < span.end <= len(caption):
            raise MircapsError(f"The span {span.start}:{span.end} is empty, out of order or outside its caption.")
        pieces += [_escaped(caption[done : span.start]), tag(_escaped(caption[span.start : span.end]), span)]
        done = span.end
    return "".join([*pieces, _escaped(caption[done:])])


def _escaped(text: str) -> str:
    return _LOOKS_LIKE_A_TAG.sub(r"\\\g<0>", text)


def _untagged(text: str, tag: re.Pattern[str], ids_of: Callable[[re.Match[str]], list[str]]) -> Composition:
    text = _ESCAPED.sub(lambda match: _STAND_INS[match[1]], text)
    pieces, spans, length, done = [], [], 0, 0
    for match in tag.finditer(text):
        before, phrase = text[done : match.start()], (match["phrase"] or "").strip()
        start = length + (_phrase_start(before) if match["phrase"] is None else len(before))
        pieces += [before, phrase]
        length, done = length + len(before) + len(phrase), match.end()
        if start < length:
            spans.append(Span(start, length, list(dict.fromkeys(ids_of(match)))))
    return Composition("".join([*pieces, text[done:]]).translate(_RESTORED), spans)


def _phrase_start(text: str) -> int:
    """Where the noun phrase that ends the text begins."""
    words = list(re.compile(r"\S+").finditer(text, max(0, len(text) - _LONGEST_PHRASE)))
    start = fallback = len(text)
    for word in reversed(words):
        plain, is_last = word[0].lower(), start == len(text)
        if not is_last and (plain in _BEFORE_A_PHRASE or plain[-1] in ".!?;:"):
            break
        # "A tall, red bus" and "a red and white bus" go on past these, but only if an article is then found.
        if not is_last and fallback == len(text) and (plain[-1] == "," or plain in ("and", "or")):
            fallback = start
        start = word.start()
        if plain in _OPENERS or plain.isdigit():
            return start
    return start if fallback == len(text) else fallback
