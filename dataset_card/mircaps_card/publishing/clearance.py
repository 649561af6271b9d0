"""What may be published: which sources, whose pixels and boxes, and which of their text."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.catalogue import CATALOGUE
from mircaps_core.chosen import EVERYTHING, Filters
from mircaps_core.columns import Column, Mask, is_in, lists, numbers, offsets_of, owners_of, texts, whole, with_column
from mircaps_core.errors import MircapsError
from mircaps_core.folder.in_use import shown_images
from mircaps_core.folder.restrictions import (
    boxless_hashes,
    how_to_confirm,
    restricted_by_terms,
    restricted_hashes,
    source_hashes,
    unconfirmed_hashes,
)
from mircaps_core.folder.store import Folder
from mircaps_core.printable import counted
from mircaps_core.published import DUPLICATE, NO_CREDIT, TERMS

# Both `re` and Arrow's RE2 read these patterns.
_EMBEDDED = r"data:image/"
_FOUR_NUMBERS = r"-?\d+(?:\.\d+)?(?:[\s,;]+-?\d+(?:\.\d+)?){3}"
_COORDINATES = rf"[\[(]\s*{_FOUR_NUMBERS}\s*[\])]"

_PIXEL_KEY = re.compile(r"mask|segmentation|polygon|thumbnail|\brle\b")
_BOX_KEY = re.compile(
    r"box|bounds|\b(rect|rectangle|coords?|coordinates|c?[xy]c?\d?|[xy]m(in|ax)|left|top|right|bottom)\b"
)
_PIXEL_VALUE = re.compile(rf"{_EMBEDDED}|[A-Za-z0-9+/]{{200}}")
_BOX_VALUE = re.compile(_FOUR_NUMBERS)


@dataclass(frozen=True)
class Clearance:
    folder: Folder
    sources: tuple[str, ...]
    # Hashes of images whose pixels stay here, and of those whose boxes do too.
    restricted: pa.Array
    boxless: pa.Array
    # Open, unless every row of the sources is published.
    chosen: Filters | None = None

    def images(self, source: str) -> pa.Table:
        """The source's `images` table, with `restriction` (null for an open image), `boxless` and `source_sha256`."""
        images = shown_images(self.folder, source)
        restriction = np.full(len(images), None, object)
        restriction[lacks_credit(images)] = NO_CREDIT
        restriction[is_in(images["sha256"], self.restricted)] = DUPLICATE
        restriction[restricted_by_terms(source, images["license"])] = TERMS
        images = images.append_column("restriction", texts(restriction.tolist()))
        images = images.append_column("source_sha256", source_hashes(self.folder, images["sha256"]))
        return images.append_column("boxless", pa.array(is_in(images["sha256"], self.boxless)))


def choose_sources(folder: Folder, include: Iterable[str], filters: Filters) -> tuple[str, ...]:
    """The paper's sources in its order, then the included ones. Refuses at once what the user has to put right."""
    existing, included = folder.manifest.sources, sorted({*include, *(filters.sources or ())})
    if folder.manifest.is_demo:
        raise MircapsError(
            f"{folder.root} holds the demo's model-labelled sample, which is never published. "
            "Run `mircaps fetch` for the real sources, or `mircaps add` for your own."
        )
    own = [name for name in included if folder.source(name).kind == "user"]
    chosen = [name for name in CATALOGUE if name in existing and existing[name].kind == "paper"] + own
    having_rows = filters.open_tables(folder).source_names if chosen and filters.keywords else existing
    if not (chosen := [name for name in chosen if name in having_rows and existing[name].shards]):
        raise MircapsError(
            f"{folder.root} has no {'chosen ' * bool(filters.keywords)}row of the paper's sources. "
            "Run `mircaps fetch`, or publish a source of your own with --include NAME. "
            f"Its sources: {', '.join(sorted(existing)) or 'none'}."
        )
    for name in own:
        images = shown_images(folder, name, ["image_id", "license", "attribution"])
        images = images.filter(~restricted_by_terms(name, images["license"]))
        if count := len(unconfirmed_hashes(folder, name)):
            raise MircapsError(f"{how_to_confirm(name, count)} Nothing was published.")
        if len(bare := images.filter(lacks_credit(images))):
            raise MircapsError(
                f"{name} has no attribution for {counted(len(bare), 'image')}, such as {bare['image_id'][0]}, "
                f"whose licence {bare['license'][0]} asks for credit. "
                f"Run: mircaps add PATH --name {name} --attribution TEXT"
            )
    return tuple(chosen)


def clear(folder: Folder, include: Iterable[str], filters: Filters = EVERYTHING) -> Clearance:
    sources, restricted = choose_sources(folder, include, filters), texts(list(restricted_hashes(folder)))
    chosen = filters.open_tables(folder) if filters.keywords.keys() - {"sources", "domain"} else None
    return Clearance(folder, sources, restricted, boxless_hashes(folder), chosen)


def lacks_credit(rows: pa.Table) -> Mask:
    asks = pc.match_substring_regex(rows["license"], "^(CC-BY|MIT$)")
    return numbers(pc.and_(asks, pc.equal(pc.utf8_trim_whitespace(rows["attribution"].fill_null("")), "")))


def quotes_withheld(text: Column, boxless: Mask) -> Mask:
    """Which texts of restricted images hold an image, or coordinates where the boxes are withheld."""
    found = numbers(pc.match_substring(text, _EMBEDDED).fill_null(False))
    if boxless.any():
        found = found | (boxless & numbers(pc.match_substring_regex(text, _COORDINATES).fill_null(False)))
    return found


def without_withheld_text(rows: pa.Table, boxless: Mask) -> tuple[pa.Table, Mask]:
    """Restricted rows without the captions, descriptions and metadata fields that would give away what is withheld.

    Text goes whole or not at all. Also returns which rows lost some.
    """
    changed = np.zeros(len(rows), bool)
    if "captions" in rows.column_names:
        owners = owners_of(rows["captions"])
        if (unfit := quotes_withheld(pc.list_flatten(rows["captions"]), boxless[owners])).any():
            changed[owners[unfit]], offsets = True, offsets_of(owners[~unfit], len(rows))
            for name in ("captions", "caption_info"):
                rows = with_column(rows, name, lists(offsets, pc.list_flatten(rows[name]).filter(~unfit)))
    if "caption" in rows.column_names:
        described = whole(pc.struct_field(rows["objects"], "description"))
        owners = owners_of(described)
        if (unfit := quotes_withheld(described.flatten(), boxless[owners])).any():
            changed[owners[unfit]] = True
            rows = with_field(rows, "objects", description=nulled(described, unfit))
    if "metadata" in rows.column_names:
        given = rows["metadata"].to_pylist()
        public = texts(list(map(_public_metadata, given, boxless.tolist())))
        changed |= numbers(pc.not_equal(public, rows["metadata"]))
        rows = with_column(rows, "metadata", public)
    return rows, changed


def with_field(rows: pa.Table, column: str, **fields: pa.Array) -> pa.Table:
    """The rows with these fields in place of those of a column of structs."""
    parts = dict(zip(rows[column].type.names, whole(rows[column]).flatten(), strict=True)) | fields
    return with_column(rows, column, pa.StructArray.from_arrays(list(parts.values()), list(parts)))


def nulled(per_row: pa.Array, which: Mask) -> pa.Array:
    """A column of lists, with null for these items."""
    items = per_row.flatten().take(pa.array(np.arange(len(which)), mask=which))
    return lists(offsets_of(owners_of(per_row), len(per_row)), items)


@lru_cache(maxsize=4096)
def _public_metadata(text: str, boxless: bool) -> str:
    facts = json.loads(text)
    kept = _public_facts(facts, boxless)
    return text if kept == facts else json.dumps(kept, ensure_ascii=False, sort_keys=True)


def _public_facts(value: Any, boxless: bool) -> Any:
    if isinstance(value, dict):
        return {
            key: _public_facts(part, boxless) for key, part in value.items() if not _is_withheld(key, part, boxless)
        }
    return [_public_facts(part, boxless) for part in value] if isinstance(value, list) else value


def _is_withheld(key: str, value: Any, boxless: bool) -> bool:
    words, text = key.lower().replace("_", " "), "" if isinstance(value, dict) else json.dumps(value)
    if _PIXEL_KEY.search(words) or _PIXEL_VALUE.search(text):
        return True
    return boxless and bool(_BOX_KEY.search(words) or _BOX_VALUE.search(text))
