"""What may be published: which sources, whose pixels and boxes, and which of their text."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.catalogue import CATALOGUE
from mircaps_core.columns import Column, Mask, is_in, numbers, texts, whole, with_column
from mircaps_core.errors import MircapsError
from mircaps_core.folder.restrictions import boxless_hashes, restricted_by_terms, restricted_hashes
from mircaps_core.folder.store import Folder
from mircaps_core.published import DUPLICATE, NO_CREDIT, TERMS

# Both `re` and Arrow's RE2 read these patterns.
_PATH_START = r"""file:/+|~/|\.\.?/|[A-Za-z]:[\\/]|\\\\+\w[^/\\"\n:]*\\|/[^/\s"':<>]{2,}/"""
_DIRECTORY = rf"""(^|[\s"'=:(\[,;])(?:{_PATH_START})(?:[^/\\"\n:]*[/\\])*"""
_EMBEDDED = r"data:image/\S*"
_FOUR_NUMBERS = r"-?\d+(?:\.\d+)?(?:[\s,;]+-?\d+(?:\.\d+)?){3}"
_COORDINATES = rf"[\[(]\s*{_FOUR_NUMBERS}\s*[\])]"

_PIXEL_KEY = re.compile(r"mask|segmentation|polygon|thumbnail|\brle\b")
_BOX_KEY = re.compile(
    r"box|bounds|\b(rect|rectangle|coords?|coordinates|c?[xy]c?\d?|[xy]m(in|ax)|left|top|right|bottom)\b"
)
_PIXEL_VALUE = re.compile(rf"{_EMBEDDED}|[A-Za-z0-9+/]{{200}}")
_BOX_VALUE = re.compile(_FOUR_NUMBERS)
# Made from file names, so they hold no directory, and must stay as they are.
_IDENTIFIERS = {"image_id", "region_id", "region_ids", "file_name", "sha256"}


@dataclass(frozen=True)
class Clearance:
    folder: Folder
    sources: tuple[str, ...]
    # Hashes of images whose pixels stay here, and of those whose boxes do too.
    restricted: pa.Array
    boxless: pa.Array

    def images(self, source: str) -> pa.Table:
        """The source's `images` table, with `restriction` (null for an open image) and `boxless`."""
        images = self.folder.table(source, "images")
        restriction = np.full(len(images), None, object)
        restriction[lacks_credit(images)] = NO_CREDIT
        restriction[is_in(images["sha256"], self.restricted)] = DUPLICATE
        restriction[restricted_by_terms(source, images["license"])] = TERMS
        images = images.append_column("restriction", texts(restriction.tolist()))
        return images.append_column("boxless", pa.array(is_in(images["sha256"], self.boxless)))


def choose_sources(folder: Folder, include: Iterable[str]) -> tuple[str, ...]:
    """The paper's sources in its order, then the included ones. Refuses at once what the user has to put right."""
    existing, included = folder.manifest.sources, sorted(set(include))
    if any(entry.kind == "sample" for entry in existing.values()):
        raise MircapsError(
            f"{folder.root} holds the demo's model-labelled sample, which is never published. "
            "Run `mircaps fetch` for the real sources, or `mircaps add` for your own."
        )
    own = [name for name in included if folder.source(name).kind == "user"]
    chosen = [name for name in CATALOGUE if name in existing and existing[name].kind == "paper"] + own
    if not (chosen := [name for name in chosen if existing[name].tables["images"].rows]):
        raise MircapsError(
            f"{folder.root} has none of the paper's sources. Run `mircaps fetch`, or publish a source of your own "
            f"with --include NAME. Its sources: {', '.join(sorted(existing)) or 'none'}."
        )
    for name in own:
        images = folder.table(name, "images", ["image_id", "license", "attribution"])
        if len(bare := images.filter(lacks_credit(images) & ~restricted_by_terms(name, images["license"]))):
            raise MircapsError(
                f"{len(bare):,} images of {name}, such as {bare['image_id'][0]}, are under {bare['license'][0]}, "
                f"which asks for credit, but have no attribution. "
                f"Run: mircaps add PATH --name {name} --attribution TEXT"
            )
    return tuple(chosen)


def clear(folder: Folder, include: Iterable[str]) -> Clearance:
    sources = choose_sources(folder, include)
    return Clearance(folder, sources, texts(list(restricted_hashes(folder))), boxless_hashes(folder))


def lacks_credit(rows: pa.Table) -> Mask:
    asks = pc.match_substring_regex(rows["license"], "^(CC-BY|MIT$)")
    return numbers(pc.and_(asks, pc.equal(pc.utf8_trim_whitespace(rows["attribution"].fill_null("")), "")))


class Exposure(Enum):
    """How much of an image is published. The value matches what its text must not hold."""

    EVERYTHING = _DIRECTORY
    NO_PIXELS = f"{_DIRECTORY}|{_EMBEDDED}"
    NO_BOXES = f"{_DIRECTORY}|{_EMBEDDED}|{_COORDINATES}"


@lru_cache(maxsize=4096)
def public_text(text: str, exposure: Exposure = Exposure.EVERYTHING) -> str:
    """The text with each local path cut down to its last part, and without what the exposure forbids."""
    while (cleaned := re.sub(exposure.value, lambda found: found[1] or "", text, flags=re.ASCII)) != text:
        text = cleaned
    return text


def needs_scrubbing(column: Column, exposure: Exposure) -> Mask:
    """Which strings `public_text` would change."""
    return numbers(pc.match_substring_regex(column, exposure.value).fill_null(False))


def scrubbed(rows: pa.Table, exposure: Exposure) -> tuple[pa.Table, set[int]]:
    """The rows with all their text made fit to publish, and the positions of those that changed."""
    changed: set[int] = set()
    for name in _unfit_columns(rows, exposure):
        values = rows[name].to_pylist()
        cleaned = [(_public_metadata if name == "metadata" else _public_value)(value, exposure) for value in values]
        changed.update(row for row, (old, new) in enumerate(zip(values, cleaned, strict=True)) if old != new)
        rows = with_column(rows, name, pa.array(cleaned, rows[name].type))
    return rows, changed


def _unfit_columns(rows: pa.Table, exposure: Exposure) -> list[str]:
    leaves = {name: list(_strings(name, whole(rows[name]))) for name in rows.column_names if name != "metadata"}

    def any_unfit(arrays: Iterable[pa.Array]) -> bool:
        return bool(needs_scrubbing(pa.chunked_array(list(arrays), pa.string()), exposure).any())

    # Each search compiles the pattern anew, and nearly all text is fit, so one search of everything comes first.
    unfit = [name for name, own in leaves.items() if any_unfit(own)] if any_unfit(chain(*leaves.values())) else []
    facts = pc.unique(rows["metadata"]).to_pylist() if "metadata" in rows.column_names else []
    return unfit + ["metadata"] * any(_public_metadata(text, exposure) != text for text in facts)


def _strings(name: str, array: pa.Array) -> Iterator[pa.Array]:
    if name in _IDENTIFIERS:
        return
    if pa.types.is_struct(array.type):
        for field, part in zip(array.type, array.flatten(), strict=True):
            yield from _strings(field.name, part)
    elif pa.types.is_list(array.type):
        yield from _strings(name, array.flatten())
    elif pa.types.is_string(array.type):
        yield array


def _public_value(value: Any, exposure: Exposure) -> Any:
    if isinstance(value, dict):
        return {key: part if key in _IDENTIFIERS else _public_value(part, exposure) for key, part in value.items()}
    if isinstance(value, list):
        return [_public_value(part, exposure) for part in value]
    return public_text(value, exposure) if isinstance(value, str) else value


@lru_cache(maxsize=4096)
def _public_metadata(text: str, exposure: Exposure) -> str:
    facts = json.loads(text)
    kept = _public_facts(facts, exposure)
    return text if kept == facts else json.dumps(kept, ensure_ascii=False, sort_keys=True)


def _public_facts(value: Any, exposure: Exposure) -> Any:
    if isinstance(value, dict):
        parts = ((key, part, _public_facts(part, exposure)) for key, part in value.items())
        return {public_text(key): kept for key, part, kept in parts if not _is_withheld(key, part, exposure)}
    if isinstance(value, list):
        return [_public_facts(part, exposure) for part in value]
    return public_text(value) if isinstance(value, str) else value


def _is_withheld(key: str, value: Any, exposure: Exposure) -> bool:
    if exposure is Exposure.EVERYTHING:
        return False
    words, text = key.lower().replace("_", " "), "" if isinstance(value, dict) else json.dumps(value)
    if _PIXEL_KEY.search(words) or _PIXEL_VALUE.search(text):
        return True
    return exposure is Exposure.NO_BOXES and bool(_BOX_KEY.search(words) or _BOX_VALUE.search(text))
