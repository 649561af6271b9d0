"""Named sets of generated captions: which one a run writes, what each holds, and where it is used."""

import re
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from mircaps_build.captioning.recipe import Recipe, load_recipe
from mircaps_build.runs.models import chosen_settings, public_name
from mircaps_build.runs.runner import chosen_sources
from mircaps_core.arguments import Names
from mircaps_core.columns import runs
from mircaps_core.errors import MircapsError, check_choice
from mircaps_core.folder.changes import Changes
from mircaps_core.folder.commit import commit, open_folder, writing
from mircaps_core.folder.generated import caption_results
from mircaps_core.folder.in_use import choose_use, subjects_of
from mircaps_core.folder.manifest import CaptionSet, CaptionUse
from mircaps_core.folder.store import Folder, Root, digest
from mircaps_core.printable import Printable, counted
from mircaps_core.schemas import SOURCE_NAME

_DEFAULT_RECIPE_OF_FORMAT_1 = "854b826b"
_USES = {"replace": "replaces other captions", "fill": "fills gaps", "off": "off", None: "not in use"}


@dataclass(frozen=True)
class SetInSource:
    """`use` is None until someone has chosen."""

    captions: int
    region_captions: int
    use: CaptionUse | None


@dataclass(frozen=True)
class SetSummary(Printable):
    """`captions` counts also those of images that no source holds now."""

    name: str
    origin: str
    settings: dict[str, Any]
    captions: int
    sources: dict[str, SetInSource]

    def lines(self) -> Iterator[str]:
        verifier = self.settings.get("verifier", {}).get("model")
        checked = f"checked by {verifier}" if verifier else "not checked"
        yield f"Set {self.name}: {counted(self.captions, 'caption')}"
        yield f"  {self.origin}, recipe {self.settings['recipe']}, {checked}"
        for source, own in self.sources.items():
            captions = f"{counted(own.captions, 'caption')}, {counted(own.region_captions, 'region caption')}"
            yield f"  {source}: {captions}; {_USES[own.use]}"
        if any(own.use != "replace" for own in self.sources.values()):
            yield f"  To show it in place of other captions: mircaps sets {self.name} --use replace [--source NAME]"


@dataclass(frozen=True)
class SetListing(Printable):
    """`changes` is None unless a use was chosen."""

    sets: list[SetSummary]
    changes: Changes | None = None

    def lines(self) -> Iterator[str]:
        for summary in self.sets:
            yield from summary.lines()
        if not self.sets:
            yield "There are no generated captions. `mircaps caption` writes a set."
        if self.changes is not None:
            yield str(self.changes)


def sets(
    name: str | None = None, *, use: CaptionUse | None = None, sources: Names = None, root: Root = None
) -> SetListing:
    """List the sets of generated captions, a run under way included, or choose where one is used. Nothing is deleted.

    Args:
        name: One set. By default all.
        use: `replace` shows the set's captions in place of any others, for each image and box that it describes.
            `fill` shows them only for those that have none. `off` shows none.
        sources: Where `use` holds. By default in every source that the set has captions for.
    """
    check_use(use)
    if (use and not name) or (sources and not use):
        raise MircapsError("Name a set and its use, as in: mircaps sets NAME --use fill [--source SOURCE]")
    with writing(root) if use else nullcontext(open_folder(root)) as folder:
        changes = None
        if name is not None:
            folder.caption_set(name)  # raises if there is none
        if name and use:
            caption_results(folder, name).compact()
            for source in chosen_sources(folder, sources) if sources else summarise_sets(folder, [name])[0].sources:
                choose_use(folder, name, source, use)
            changes = commit(folder, f"sets {name} --use {use}")
        return SetListing(summarise_sets(folder, [name] if name else folder.manifest.caption_sets), changes)


def use_caption_set(name: str, use: CaptionUse, sources: Names = None, root: Root = None) -> SetSummary:
    """`sets` for one set and its use."""
    return sets(name, use=use, sources=sources, root=root).sets[0]


def summarise_sets(folder: Folder, names: Iterable[str]) -> list[SetSummary]:
    sets = {name: folder.manifest.caption_sets[name] for name in names}
    subjects = {source: subjects_of(folder, source) for source in sorted(folder.manifest.sources) if sets}
    summaries = []
    for name, caption_set in sets.items():
        total, counts = 0, {source: np.zeros(2, np.int64) for source in subjects}
        for rows in caption_results(folder, name).rows(["subject", "reason"]):
            keys = rows["subject"].filter(rows["reason"].is_null())
            total += len(keys)
            heads, run = runs(keys)
            for source, own in subjects.items():
                at = own.find(heads)[run]
                counts[source] += np.bincount(own.boxes[at[at >= 0]] != 0, minlength=2)
        sources = {
            source: SetInSource(int(count[0]), int(count[1]), _use_in(caption_set, source))
            for source, count in counts.items()
            if count.any()
        }
        summaries.append(SetSummary(name, caption_set.origin, caption_set.settings, total, sources))
    return summaries


def _use_in(caption_set: CaptionSet, source: str) -> CaptionUse | None:
    use = caption_set.use.get(source)
    return "fill" if use == "default" else use


def set_for(folder: Folder, models: dict[str, Any], recipe: Recipe | None, asked: str | None) -> tuple[str, Recipe]:
    """The set that a run continues or begins, and its recipe. A set never mixes models or recipes.

    Without a `recipe`, a set that began with the default one keeps that, whatever the default has become since.
    """
    sets, new = folder.manifest.caption_sets, recipe or load_recipe()
    if asked is not None and not re.fullmatch(SOURCE_NAME, asked):
        raise MircapsError(f"{asked!r} cannot name a set: use up to 64 lower-case letters, digits, `_` and `-`.")
    stem = re.sub(r"[^a-z0-9]+", "-", public_name(models["model"]).rpartition("/")[2].lower()).strip("-")
    name = asked or f"{stem[:50] or 'model'}-{digest(models, new.digest)[:6]}"
    # A set that nobody named comes before one that a trial was given.
    candidates = [name] if asked or name in sets else sorted(sets, key=lambda each: not each.startswith(stem[:50]))
    for each in filter(sets.__contains__, candidates):
        settings = sets[each].settings
        former = chosen_settings(settings.get("identity", {}) | {"recipe": None})
        changes = [
            f"{key} {former.get(key)}, not {models.get(key)}"
            for key in models | former
            if former.get(key) != models.get(key)
        ]
        if (own := _recipe_to_continue(settings, new, is_default=recipe is None)) is None:
            changes.append(f"recipe {settings['recipe']}, not {new.digest}")
        elif not changes:
            return each, own
        if each == name:
            raise MircapsError(
                f"The set {name} was written with {'; '.join(changes)}. "
                "Use the same options to continue it, or give another name with --set."
            )
    return name, new


def _recipe_to_continue(settings: dict[str, Any], asked: Recipe, *, is_default: bool) -> Recipe | None:
    if settings["recipe"] == asked.digest:
        return asked
    with suppress(KeyError, ValueError):
        own = Recipe.of(settings["recipe_content"])
        was_default = settings.get("default_recipe", settings["recipe"] == _DEFAULT_RECIPE_OF_FORMAT_1)
        if (is_default and was_default) or own.asks_as(asked):
            return own
    return None


def check_use(use: str | None) -> None:
    check_choice("--use", use, get_args(CaptionUse))
