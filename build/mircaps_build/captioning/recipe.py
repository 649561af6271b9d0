"""The recipe: every prompt and every choice about what is asked. `recipe.toml` is the default, and explains itself."""

import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from importlib.resources import files
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec
import numpy as np
from msgspec import Meta, Struct
from xxhash import xxh32_intdigest

from mircaps_build.engines import Sampling
from mircaps_build.verification.things import stem
from mircaps_build.verification.verifier import Calibration
from mircaps_core.arguments import File
from mircaps_core.boxes import Floats, visible_sides
from mircaps_core.columns import Mask
from mircaps_core.errors import MircapsError
from mircaps_core.folder.store import digest
from mircaps_core.text.nouns import noun_for

LEVELS = ("image", "region")
PLACEHOLDERS = ("name", "a_name", "is", "has", "s", "largest", "share", "objects", "a_kind")

Form = Literal["sentence", "paragraph", "question"]

_ASKS_FOR: dict[Form, re.Pattern[str]] = {
    "question": re.compile(r"\b(?:a|one) (?:\w+ )?question\b.*\banswer|question.and.answer|\bq ?& ?a\b", re.I | re.S),
    "paragraph": re.compile(r"paragraph|\bsentences\b", re.I),
}
_SURROUNDINGS = re.compile(r"\b(?:background|setting|scene|surround|around|behind|near|next to|where|doing)", re.I)
_ROOM: dict[Form, int] = {"sentence": 1, "question": 3, "paragraph": 6}
_PLACEHOLDER = re.compile(r"\{ *(\w+) *\}")
_MOST_ASPECTS = 32  # one bit each, in the plan
_MOST_BYTES = 1_000_000


class Aspect(Struct, frozen=True, forbid_unknown_fields=True):
    prompt: Annotated[str, Meta(min_length=1)]
    retry_prompt: str = ""
    before: str = ""
    after: str = ""
    start: str | tuple[str, ...] = ()
    retry_start: str | tuple[str, ...] = ()
    applies: str = ""
    needs: str = ""
    forbids: str = ""
    names: bool = True
    skip: bool = False
    form: Form | None = None
    surroundings: bool | None = None
    least_side: Annotated[float, Meta(ge=0)] = 0
    if_unrecognised: bool = False
    most_tries: Annotated[int, Meta(ge=1)] = 10

    @property
    def answer_form(self) -> Form:
        """The `form`, or else what the prompt asks for."""
        return self.form or next((form for form, words in _ASKS_FOR.items() if words.search(self.prompt)), "sentence")

    @property
    def needs_surroundings(self) -> bool:
        """As `surroundings` says, or else as the prompt suggests."""
        return bool(_SURROUNDINGS.search(self.prompt)) if self.surroundings is None else self.surroundings

    @property
    def room(self) -> int:
        """In multiples of the recipe's `max_new_tokens`."""
        return _ROOM[self.answer_form]

    def lines(self, *, retry: bool) -> list[str]:
        after = self.after.splitlines()
        if self.answer_form != "sentence":
            after = [line for line in after if "in one sentence" not in line]
        return [*self.before.splitlines(), *((retry and self.retry_prompt) or self.prompt).splitlines(), *after]

    def starts(self, *, retry: bool) -> tuple[str, ...]:
        starts = (retry and self.retry_start) or self.start
        return (starts,) if isinstance(starts, str) else starts


class Try(Struct, frozen=True, forbid_unknown_fields=True):
    temperature: Annotated[float, Meta(ge=0, le=10)] = 0.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0


class RegionRules(Struct, frozen=True, forbid_unknown_fields=True):
    context: Annotated[float, Meta(ge=0, le=100)] = 0.25
    shortest_side: Annotated[float, Meta(ge=1, le=1e12)] = 10
    least_area: Annotated[float, Meta(ge=0, le=1e24)] = 400
    recognisable: str = ""

    def too_small(self, bbox: Floats, visible_heights: Floats) -> Mask:
        """Which boxes show too little to be described."""
        width, height = visible_sides(bbox, visible_heights)
        small: Mask = (np.minimum(width, height) < self.shortest_side) | (width * height < self.least_area)
        return small


class KindSources(Struct, frozen=True, forbid_unknown_fields=True):
    metadata: tuple[str, ...] = ()
    classes: dict[str, str] = {}


class Recipe(Struct, forbid_unknown_fields=True, dict=True):
    aspects: Annotated[dict[str, dict[str, Any]], Meta(min_length=1, max_length=_MOST_ASPECTS)]
    max_new_tokens: Annotated[int, Meta(ge=1, le=100_000)] = 48
    tries: Annotated[tuple[Try, ...], Meta(min_length=1, max_length=10)] = (Try(), Try(0.5, 0.9), Try(0.8, 0.9))
    region: RegionRules = RegionRules()
    small_models: tuple[str, ...] = ()
    every_aspect: dict[str, Any] = {}
    names: dict[str, str] = {}
    other_names: dict[str, str] = {}
    groups: Annotated[dict[str, str], Meta(max_length=100)] = {}
    kinds: dict[str, KindSources] = {}
    calibrations: dict[str, Calibration] = {}

    @classmethod
    def of(cls, written: dict[str, Any]) -> Self:
        """Raises ValueError for tables that are no recipe."""
        recipe = msgspec.convert(written, cls)
        recipe.__dict__["written"] = written
        recipe.check()
        return recipe

    @property
    def written(self) -> dict[str, Any]:
        """The file's own tables. A set stores these, and no default, so that a new field changes nothing for it."""
        return dict(self.__dict__["written"])

    @property
    def digest(self) -> str:
        """Names what was written; comments and spacing do not count."""
        return digest(self.written)[:8]

    def asks_as(self, other: "Recipe") -> bool:
        """With today's defaults filled in. The order of aspects, groups and other names counts too."""
        ordered = ("aspects", "groups", "other_names")
        return self == other and all(list(getattr(self, name)) == list(getattr(other, name)) for name in ordered)

    def is_small(self, model: str) -> bool:
        return any(part.lower() in model.lower() for part in self.small_models)

    def aspects_for(self, level: str, name: str, *, small: bool, focused: bool = False) -> dict[str, Aspect]:
        """The aspects as they stand for this level, the group of this name, this size of model and this view."""
        words = name.lower().split() or [""]
        group = self._group_of.get(stem("_".join(words))) or self._group_of.get(stem(words[-1]))
        return self._variants[level, group or "", "small" * small, "focused" * focused]

    def sampling(self, subject: object, attempt: int) -> Sampling:
        """The same for the same subject and attempt, on any machine."""
        style = self.tries[min(attempt, len(self.tries) - 1)]
        seed = xxh32_intdigest(f"{subject}|{attempt}".encode()) >> 1 if style.temperature else 0
        return Sampling(style.temperature, style.top_p, seed)

    def words_for(self, name: str) -> frozenset[str]:
        """The stems by which a caption may name this subject."""
        last = name.lower().rpartition(" ")[2]
        return self._other_names.get(stem(last), frozenset()) | _stems([last])

    @cached_property
    def _other_names(self) -> dict[str, frozenset[str]]:
        found: dict[str, frozenset[str]] = {}
        for category, others in self.other_names.items():
            found |= dict.fromkeys(_stems([category]), _stems([category, *others.split()]))
        for category, others in self.other_names.items():
            for word in _stems(others.split()):
                found.setdefault(word, _stems([category, *others.split()]))
        return found

    @cached_property
    def _group_of(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for group, members in self.groups.items():
            for member in members.split():
                found = dict.fromkeys(_stems([member, *self.other_names.get(member, "").split()]), group) | found
        return found

    @cached_property
    def _variants(self) -> dict[tuple[str, ...], dict[str, Aspect]]:
        cases = product(LEVELS, ("", *self.groups), ("", "small"), ("", "focused"))
        return {case: {name: self._variant(name, case) for name in self.aspects} for case in cases}

    def _variant(self, name: str, case: tuple[str, ...]) -> Aspect:
        inner = {*LEVELS, *self.groups, "small", "focused"}

        def fields_of(table: object) -> dict[str, Any]:
            own = msgspec.convert(table, dict[str, Any])
            fields = {key: value for key, value in own.items() if key not in inner}
            for key in filter(own.__contains__, case):
                fields |= fields_of(own[key])
            return fields

        try:
            return msgspec.convert(fields_of(self.every_aspect) | fields_of(self.aspects[name]), Aspect)
        except msgspec.ValidationError as error:
            raise ValueError(f"in [aspects.{name}] or [every_aspect]: {error}") from None

    def check(self) -> None:
        """Raise ValueError now for anything that would go wrong in the middle of a run."""
        _check_placeholders("[region]", self.region.recognisable)
        for name, aspect in {item for aspects in self._variants.values() for item in aspects.items()}:
            for retry in (False, True):
                texts = (aspect.applies, *aspect.lines(retry=retry), *aspect.starts(retry=retry))
                _check_placeholders(f"[aspects.{name}]", " ".join(texts))
            if "\b" in aspect.needs + aspect.forbids:
                raise ValueError(f"in [aspects.{name}]: in double quotes \\b is a backspace; use single quotes")
            try:
                re.compile(aspect.needs), re.compile(aspect.forbids)
            except re.error as error:
                raise ValueError(f"in [aspects.{name}]: {error.pattern!r} is no regular expression ({error})") from None


def recipe() -> str:
    """The default captioning recipe as TOML, to edit for `caption(recipe=...)`."""
    return files(__package__).joinpath("recipe.toml").read_text("utf-8")


def load_recipe(path: File | None = None) -> Recipe:
    """The recipe in this TOML file, or the default one."""
    try:
        if path is not None and Path(path).expanduser().stat().st_size > _MOST_BYTES:
            raise ValueError(f"it is larger than {_MOST_BYTES:,} bytes")
        text = recipe() if path is None else Path(path).expanduser().read_text("utf-8-sig")
        return Recipe.of(tomllib.loads(text))
    except (OSError, ValueError, RecursionError, OverflowError) as error:
        raise MircapsError(
            f"The recipe {path} cannot be used: {error}.\nIt is a TOML file in UTF-8; `mircaps recipe` prints one."
        ) from None


def filled(template: str, values: Mapping[str, str]) -> str | None:
    """The template with its placeholders replaced, or None if one has no value. Values are never read as templates."""
    if not all(key in values for key in _PLACEHOLDER.findall(template)):
        return None
    return _PLACEHOLDER.sub(lambda match: values[match[1]], template)


def fillable(templates: Sequence[str], values: Mapping[str, str]) -> Iterator[str]:
    """Those of the templates that can be filled, each with a capital."""
    texts = (filled(template, values) for template in templates)
    return (text[0].upper() + text[1:] for text in texts if text)


def _check_placeholders(where: str, text: str) -> None:
    if unknown := [key for key in _PLACEHOLDER.findall(text) if key not in PLACEHOLDERS]:
        raise ValueError(f"in {where}: there is no placeholder {{{unknown[0]}}}; use {', '.join(PLACEHOLDERS)}")


def _stems(words: Sequence[str]) -> frozenset[str]:
    return frozenset(stem(form) for word in words for form in (word, _plural(word)))


def _plural(word: str) -> str:
    noun = noun_for(word)
    return word if noun.unit else noun.plural
