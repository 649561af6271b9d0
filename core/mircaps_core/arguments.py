"""The keywords that several commands share, each declared once."""

import os
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from functools import wraps
from inspect import Parameter, cleandoc, signature
from typing import Annotated, Any, ParamSpec, TypedDict, TypeVar, get_args, get_origin

from mircaps_core.errors import MircapsError

File = str | os.PathLike[str]
Names = str | Iterable[str] | None

_One = TypeVar("_One", bound=File)
_Given = ParamSpec("_Given")
_Result = TypeVar("_Result")


class RowKeywords(TypedDict, total=False):
    """
    sources: Only these sources.
    categories: Only regions of these categories, and images that have one.
    domain: `general` or `cctv`.
    license: SPDX ids, or `commercial` for images that may be redistributed and used commercially.
    ids: Only these images or regions: a list of ids, or a file with one on each line.
    tags: Only images or regions that have one of these tags.
    min_score: Only captions with at least this score. One without a score does not pass.
    aspects: Only captions of these aspects, such as `colour`.
    origin: Only captions that came from the `source`, a `model` or a `human` edit.
    caption_set: Only the captions of this set, whether or not the folder shows it.
    """

    sources: Names
    categories: Names
    domain: Names
    license: Names
    ids: File | Iterable[str] | None
    tags: Names
    min_score: float | None
    aspects: Names
    origin: Names
    caption_set: str | None


class FilterKeywords(RowKeywords, total=False):
    """split: Only these of `train`, `validation` and `test`."""

    split: Names


# How the command line spells each filter.
OPTIONS = {name: f"--{name.replace('_', '-')}" for name in FilterKeywords.__annotations__} | {
    "sources": "--source",
    "categories": "--category",
    "tags": "--tag",
    "aspects": "--aspect",
}


class ModelKeywords(TypedDict, total=False):
    """
    endpoint: An OpenAI-compatible server, such as `http://localhost:8000/v1`, or a list of replicas. Its key goes
        in MIRCAPS_API_KEY.
    revision: A commit, branch or tag of the model on the Hub.
    device: `cuda`, `cuda:N`, `mps` or `cpu`, for the models that run here. By default every GPU is used.
    dtype: `bfloat16`, `float16` or `float32`, for the same.
    max_pixels: The most pixels of an image that a model is shown.
    concurrency: The most requests in flight to each server, or images in flight, for each worker.
    send_restricted: Send images without an open licence even to a server on another machine.
    """

    endpoint: str | Sequence[str] | None
    revision: str | None
    device: str | None
    dtype: str | None
    max_pixels: int | None
    concurrency: int | None
    send_restricted: Annotated[bool, False]


class FilterAndModelKeywords(FilterKeywords, ModelKeywords, total=False):
    pass


class StageKeywords(FilterAndModelKeywords, total=False):
    """
    model: A Hub id, a folder or a server's name for a model. By default the server's only model, or else the best
        that fits the device.
    verify: Check what is written against the pixels.
    verifier: Another model for those checks. It runs in this process unless it has an endpoint of its own.
    verifier_endpoint: The verifier's server or replicas. Unless they are among `endpoint`, their key goes in
        MIRCAPS_VERIFIER_API_KEY.
    """

    model: str | None
    verify: Annotated[bool, True]
    verifier: str | None
    verifier_endpoint: str | Sequence[str] | None


def with_keywords(function: Callable[_Given, _Result]) -> Callable[_Given, _Result]:
    """Spell out `**keywords: Unpack[Group]` for `help` and `inspect.signature`, and refuse any other keyword.

    A keyword's default is None, or else its `Annotated[type, default]`. Only what the caller gives is passed on. The
    groups' docstrings are added to the function's, which must end with its `Args:`.
    """
    declared = signature(function)
    *own, rest = declared.parameters.values()
    (group,) = get_args(rest.annotation)
    shared = [_parameter(name, kind) for name, kind in group.__annotations__.items()]
    known = {parameter.name for parameter in (*own, *shared)}

    @wraps(function)
    def checked(*arguments: _Given.args, **keywords: _Given.kwargs) -> _Result:
        if unknown := keywords.keys() - known:
            advice = "".join(f" Did you mean {name!r}?" for name in get_close_matches(min(unknown), known, 1))
            raise TypeError(f"{function.__qualname__}() has no keyword {min(unknown)!r}.{advice}")
        return function(*arguments, **keywords)

    checked.__signature__ = declared.replace(parameters=[*own, *shared])  # type: ignore[attr-defined]
    checked.__doc__ = "\n    ".join([cleandoc(function.__doc__ or ""), *_described(group)])
    return checked


def _parameter(name: str, kind: Any) -> Parameter:
    kind, default = get_args(kind) if get_origin(kind) is Annotated else (kind, None)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=kind)


def _described(group: Any) -> list[str]:
    # Before Python 3.12 a TypedDict forgets its bases.
    groups = [RowKeywords, FilterKeywords, ModelKeywords, StageKeywords]
    within = [each for each in groups if each.__annotations__.keys() <= group.__annotations__.keys()]
    return [line for each in dict.fromkeys([*within, group]) for line in cleandoc(each.__doc__ or "").splitlines()]


def changed_keywords(function: Callable[..., Any], values: dict[str, Any], *but: str) -> dict[str, Any]:
    """From a function's `locals()`: the parameters that are not at their default, except those in `but`."""
    defaults = {name: each.default for name, each in signature(function).parameters.items() if name not in but}
    return {name: value for name, value in values.items() if name in defaults and value != defaults[name]}


def refuse_keywords(names: Iterable[str], what: str) -> None:
    """For a function with several jobs, each of which takes only some of its keywords."""
    if unused := sorted(names):
        raise MircapsError(f"`{unused[0]}` has no meaning for {what}. Leave it out.")


def among(keywords: Any, group: Any) -> Any:
    """Those of the keywords that belong to the group, as in `Filters(root, **among(keywords, FilterKeywords))`."""
    return {name: value for name, value in keywords.items() if name in group.__annotations__}


def one_or_many(given: _One | Iterable[_One] | None) -> list[_One]:
    """A name or a path by itself is one thing, not a row of letters. None gives nothing."""
    return [given] if isinstance(given, str | os.PathLike) else list(given or ())
