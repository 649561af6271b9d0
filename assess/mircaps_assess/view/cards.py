"""What the page is sent: a page of the grid, and all about one image."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from mircaps_assess.view.grid import GridQuery, Shown, number_in, span_of
from mircaps_assess.view.index import SCORE_TITLES, FolderIndex, Place
from mircaps_assess.view.pixels import file_version
from mircaps_assess.view.server import Query
from mircaps_core.columns import texts
from mircaps_core.errors import MircapsError
from mircaps_core.folder.in_use import IMPORTED
from mircaps_core.folder.store import Folder
from mircaps_core.images.drawing import phrases
from mircaps_core.masks import edges_of
from mircaps_core.schemas import GROUNDED
from mircaps_core.selection import set_named

PAGE_SIZES = {"images": 60, "regions": 120}

_MOST_BOXES_ON_A_CARD = 60
_MOST_DUPLICATES = 24
_FACTS = ("image_id", "file_name", "width", "height", "source", "domain", "license", "attribution", "leaks", "metadata")


def grid_page(index: FolderIndex, query: Query) -> dict[str, Any]:
    shown = Shown(index, GridQuery.of(query))
    size = PAGE_SIZES["regions" if shown.regions else "images"]
    page = min(max(1, int(number_in(query, "page") or 1)), max(1, math.ceil(shown.total / size)))
    return outline(shown) | {
        "total": shown.total,
        "digest": shown.digest,
        "sets": caption_sets(index.folder),
        "page": page,
        "counts": shown.counts(),
        "score": shown.score,
        "histogram": shown.histogram(),
        "terms": [term._asdict() for term in shown.terms],
        "exact": shown.exact and _id_of(shown.exact),
        "cards": [card_of(shown, item) for item in shown.in_order((page - 1) * size, page * size).tolist()],
    }


def caption_sets(folder: Folder) -> list[tuple[str, str]]:
    """What can be compared: each name, and its title."""
    manifest = folder.manifest
    imported = any(entry.tables["captions"].rows for entry in manifest.sources.values() if "captions" in entry.tables)
    return [(IMPORTED, "Imported captions")] * imported + [(name, name) for name in manifest.caption_sets]


def sets_to_compare(folder: Folder, names: Sequence[str] | None) -> dict[str, str]:
    """The page's `left` and `right`."""
    if names and (isinstance(names, str) or len(names) != 2):
        raise MircapsError("--compare takes two caption sets, as in: --compare imported SET")
    return {side: set_named(folder, name) or "" for side, name in zip(("left", "right"), names or (), strict=False)}


def outline(shown: Shown) -> dict[str, Any]:
    """What the page offers before any filter is set."""
    return {
        "all": int(np.count_nonzero(shown.alive)),
        "indexing": not shown.has_captions,
        "categories": shown.index.categories,
        "scores": {kind: {"title": SCORE_TITLES[kind], "span": span_of(own)} for kind, own in shown.all_scores.items()},
    }


def card_of(shown: Shown, item: int) -> dict[str, Any]:
    """`opens` is the image or region that the card's caption describes."""
    index = shown.index
    part, image, region = place = index.place(item, region=shown.regions)
    first, end = part.first_object[image : image + 2].tolist() if region is None else (region, region + 1)
    bbox = part.bbox[first:end].astype(np.float64).round(2)
    names = [index.codes.names[code] for code in part.categories[first:end].tolist()]
    largest = np.argsort(-bbox[:, 2] * bbox[:, 3], kind="stable")[:_MOST_BOXES_ON_A_CARD].tolist()
    caption, described, is_scored = _caption_of(shown, place)
    return _pixels_of(index, place) | {
        "id": _id_of(place),
        "opens": _id_of(described),
        "caption": caption,
        "objects": end - first,
        "boxes": [[*bbox[at].tolist(), names[at]] for at in largest],
        "tags": (part.image_tags[image] if region is None else part.object_tags[region]).as_py() or [],
        "proposed": bool(part.proposed[first:end].any()),
        "score": round(float(shown.scores[item]), 2) if is_scored else None,
    }


def _caption_of(shown: Shown, place: Place) -> tuple[str, Place, bool]:
    """The caption that matched, or else the one with the score; what it describes; and whether the score is its."""
    part, image, region = place
    plain = part.first_captions[image].as_py() if region is None else ""
    if shown.exact and shown.exact[:2] == place[:2] and region is None:
        return plain, shown.exact, False
    if not shown.has_captions:
        return plain, place, False
    captions, own_slot = shown.index.captions_of(part), int(part.first_object[image]) + image
    slots = (
        slice(own_slot, part.first_object[image + 1] + image + 1)
        if region is None
        else slice(region + image + 1, region + image + 2)
    )
    start, end = captions.starts[slots.start], captions.starts[slots.stop]
    hits = start + np.flatnonzero(captions.matching(shown.terms)[start:end]) if shown.terms else []
    lowest, scored = captions.lowest.get(shown.score), None
    if lowest and np.isfinite(scores := lowest.scores[slots]).any():
        scored = int(lowest.captions[slots][np.nanargmin(scores)])
    query = shown.query
    if scored is not None and (query.bounded or query.order in ("lowest", "highest") or scored in hits):
        number = scored
    elif len(hits):
        number = int(hits[0])
    elif start < captions.starts[slots.start + 1]:
        number = int(start)
    else:
        return plain, place, False
    slot = captions.slot_of(number)
    return captions.words[number], Place(part, image, None if slot == own_slot else slot - image - 1), number == scored


def _id_of(place: Place) -> str:
    return str(place.part.ids[place.image].as_py()) if place.region is None else place.part.region_id(place.region)


def _pixels_of(index: FolderIndex, place: Place) -> dict[str, Any]:
    part, image, _ = place
    width, height = part.sizes[image].tolist()
    return {
        "image_id": part.ids[image].as_py(),
        "width": width,
        "height": height,
        "split": index.codes.names[part.image_values["split"].codes[image]],
        "version": file_version(index.folder, part.paths[image].as_py()),
    }


def details_of(index: FolderIndex, place: Place) -> dict[str, Any]:
    """Phrases name their objects by number. A mask is its height and its `masks.edges_of`."""
    image_id = place.part.ids[place.image].as_py()
    tables = place.part.rows.of_image(image_id)
    (row,), grounded = tables["image"].to_pylist(), tables[GROUNDED.name].to_pylist()
    captions = captions_by_id(index, tables)
    objects: dict[str, dict[str, Any]] = {}
    # Grounded rows come first, so that objects have the colours that `show` gives them.
    for lists in (each["objects"] for each in (*grounded, row)):
        for values in zip(*lists.values(), strict=True):
            own = dict(zip(lists, values, strict=True))
            if rle := own.get("mask"):
                own["mask"] = {"height": rle["size"][0], "edges": edges_of(rle).tolist()}
            objects.setdefault(own["region_id"], {"captions": captions.get(own["region_id"], [])}).update(own)
    first, end = place.part.first_object[place.image : place.image + 2].tolist()
    for region in range(first, end):
        own = objects[place.part.region_id(region)]
        own |= {"proposed": bool(place.part.proposed[region]), "tags": own.get("tags") or []}
    number_of = {region_id: number for number, region_id in enumerate(objects)}
    duplicates = (index.image_number(each) for each in index.contents.duplicates_of(image_id)[:_MOST_DUPLICATES])
    return {
        **{name: row[name] for name in _FACTS},
        **_pixels_of(index, place),
        "tags": row.get("tags") or [],
        "captions": captions[image_id],
        "objects": list(objects.values()),
        "duplicates": [_pixels_of(index, index.place(number)) for number in duplicates if number is not None],
        "grounded": [
            {
                "method": each["method"],
                "phrases": [
                    {"text": text, "objects": [number_of[region] for region in ids if region in number_of]}
                    for text, ids in phrases(each["caption"], each["spans"])
                ],
            }
            for each in grounded
        ],
    }


def captions_by_id(index: FolderIndex, tables: Mapping[str, pa.Table]) -> dict[str, list[dict[str, Any]]]:
    """The captions of these rows' images and regions, each with its `caption_info` and CLIPScore."""
    images, regions = tables["image"].to_pylist(), tables["region"].to_pylist()
    found = {
        row.get("region_id", row["image_id"]): [
            {"text": text, **info} for text, info in zip(row["captions"], row["caption_info"], strict=True)
        ]
        for row in (*images, *regions)
    }
    if index.contents.scores:
        captions = [caption for own in found.values() for caption in own]
        ids = texts([row["image_id"] for row in images for _ in row["captions"]])
        crops = texts([row["image"]["path"] for row in regions for _ in row["captions"]])
        scores = index.contents.clip_scores(ids, crops, texts([caption["text"] for caption in captions]))
        for caption, score in zip(captions, scores.tolist(), strict=True):
            caption["clip"] = score
    return found
