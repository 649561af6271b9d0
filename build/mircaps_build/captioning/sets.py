"""Named sets of generated captions: which one a run writes, what each holds, and where it is used."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from mircaps_build.runs.models import public_name
from mircaps_build.runs.runner import chosen_sources
from mircaps_core.columns import runs
from mircaps_core.errors import MircapsError, check_choice
from mircaps_core.folder.commit import commit, open_folder, writing
from mircaps_core.folder.generated import caption_results
from mircaps_core.folder.in_use import choose_use, subjects_of
from mircaps_core.folder.manifest import CaptionSet, CaptionUse
from mircaps_core.folder.store import Folder, Root, digest


@dataclass(frozen=True)
class SetInSource:
    """`use` is None until someone has chosen."""

    captions: int
    region_captions: int
    use: CaptionUse | None


@dataclass(frozen=True)
class SetSummary:
    """`captions` counts also those of images that no source holds now."""

    name: str
    origin: str
    settings: dict[str, Any]
    captions: int
    sources: dict[str, SetInSource]


def caption_sets(root: Root = None, name: str | None = None) -> list[SetSummary]:
    """Every set of generated captions, or the named one, with what a run that is under way has written so far."""
    folder = open_folder(root)
    if name is not None:
        check_set_exists(folder, name)
    return summarise_sets(folder, [name] if name else folder.manifest.caption_sets)


def use_caption_set(name: str, use: CaptionUse, sources: Iterable[str] | str = (), root: Root = None) -> SetSummary:
    """Choose what a set does in these sources; by default, in all that it has captions for. Nothing is deleted.

    Args:
        use: `replace` shows the set's captions in place of any others, for each image and box that it describes.
            `fill` shows them only for those that have none. `off` shows none.
    """
    check_use(use)
    with writing(root) as folder:
        check_set_exists(folder, name)
        caption_results(folder, name).compact()
        for source in chosen_sources(folder, sources) if sources else summarise_sets(folder, [name])[0].sources:
            choose_use(folder, name, source, use)
        commit(folder, f"sets {name} --use {use}")
        return summarise_sets(folder, [name])[0]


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


def set_name_for(folder: Folder, identity: dict[str, Any], asked: str | None) -> str:
    """The set that a run with this identity continues or begins. A set never mixes identities."""
    sets = folder.manifest.caption_sets
    if asked is None:
        stem = re.sub(r"[^a-z0-9]+", "-", public_name(identity["model"]).rpartition("/")[2].lower()).strip("-")
        asked = f"{stem[:50] or 'model'}-{digest(identity)[:6]}"
        if asked not in sets:
            return next((name for name, each in sets.items() if each.settings.get("identity") == identity), asked)
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", asked):
        raise MircapsError(f"{asked!r} cannot name a set: use up to 64 lower-case letters, digits, `_` and `-`.")
    if asked in sets and (former := sets[asked].settings.get("identity", {})) != identity:
        changes = [
            f"{key} {former.get(key)}, not {value}" for key, value in identity.items() if former.get(key) != value
        ]
        raise MircapsError(
            f"The set {asked} was written with {'; '.join(changes)}. "
            "Use the same options to continue it, or give another name with --set."
        )
    return asked


def check_use(use: str | None) -> None:
    check_choice("--use", use, get_args(CaptionUse))


def check_set_exists(folder: Folder, name: str) -> None:
    if name not in folder.manifest.caption_sets:
        held = ", ".join(folder.manifest.caption_sets) or "none; `mircaps caption` writes one"
        raise MircapsError(f"{folder.root} has no caption set named {name!r}. Its sets: {held}.")
