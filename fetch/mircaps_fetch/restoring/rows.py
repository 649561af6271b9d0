"""A source's published rows, turned back into the stored tables."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.boxes import Keys, bbox_of, region_ids
from mircaps_core.columns import (
    Column,
    first_of_each,
    is_in,
    numbers,
    owners_of,
    positions,
    table_of,
    take_or_null,
    texts,
    whole,
    with_column,
)
from mircaps_core.errors import MircapsError
from mircaps_core.folder.files import read_small
from mircaps_core.folder.store import digest
from mircaps_core.published import PUBLISHED, blinded_id, blinding_key, box_keys_of, restricted_name
from mircaps_core.schemas import BBOX, GROUNDED, SPLITS, TABLES
from mircaps_fetch.restoring.version import Version

_IMAGE_COLUMNS = ("image_id", "file_name", "sha256", "width", "height", "license", "attribution", "metadata", "tags")
_BOXES_AT_ONCE = 65_536
_PLAIN_NAME = r"[^\x00-\x1f/\\:]{1,250}"


@dataclass(frozen=True)
class PublishedImages:
    """`images` and `boxes` are sorted by `image_id`. The coordinates of a withheld box are null."""

    images: pa.Table
    boxes: pa.Table
    inputs: dict[str, list[str]]
    # For each of `images`: why its pixels are withheld, or null; and whether it leaks.
    restrictions: Column
    leaks: Column
    # The hash that the row states, and that of the publisher's own file, from which metadata may have been taken.
    stated_hashes: Column
    source_hashes: Column


def read_images(version: Version, source: str, in_place: set[str]) -> PublishedImages:
    """`in_place` are the hashes of the files that the source has already."""
    columns = [*_IMAGE_COLUMNS, "objects", "labelled_categories", "leaks"]
    groups = [
        *version.groups(source, "image", [*columns, "source_sha256"]),
        *version.groups(source, restricted_name("image"), [*columns, "restriction"]),
    ]
    rows = pa.concat_tables(groups, promote_options="default").sort_by("image_id")
    stated = rows["sha256"]
    originals = pc.coalesce(rows["source_sha256"], stated) if "source_sha256" in rows.column_names else stated
    _refuse_unsafe(with_column(rows, "sha256", originals), source, version.location)
    _refuse_unsafe(rows.select(["sha256"]).group_by("sha256").aggregate([]), source, version.location)
    # An image that is here with its metadata stays as it is, with all that was made for it.
    rows = with_column(rows, "sha256", pc.if_else(is_in(originals, texts(list(in_place))), originals, stated))
    rows = with_column(rows, "sha256", _told_apart(rows, version, source))
    label_sets = rows["labelled_categories"].to_pylist()
    keys = [digest(names) for names in label_sets]
    boxes = _with_masks(_boxes(rows), version, source)
    images = table_of(
        TABLES["images"],
        **{name: rows[name] for name in (*_IMAGE_COLUMNS, "split")},
        original_path=rows["file_name"],
        input=keys,
        deep=False,
        own_license=True,
        own_attribution=True,
        hidden_bottom=version.release.sources[source].hidden_bottom,
        labelled=[bool(names) for names in label_sets],
    )
    restrictions = rows["restriction"] if "restriction" in rows.column_names else pa.nulls(len(rows), pa.string())
    inputs = dict(zip(keys, label_sets, strict=True))
    return PublishedImages(images, boxes, inputs, restrictions, rows["leaks"], stated, originals)


def open_files(version: Version, source: str, image_ids: Column) -> Iterator[tuple[str, bytes]]:
    """The id and file of each of these images, checked against the hash that its row states."""
    columns = ["image.bytes", "original", "sha256", "image_id"]
    for rows in version.groups(source, "image", columns) if len(image_ids) else ():
        files = pc.coalesce(rows["original"], pc.struct_field(rows["image"], "bytes"))
        for at in np.flatnonzero(is_in(rows["image_id"], image_ids)).tolist():
            if hashlib.sha256(data := files[at].as_py() or b"").hexdigest() != (sha256 := rows["sha256"][at].as_py()):
                raise MircapsError(
                    f"An image in {version.location} does not have the hash {sha256} that its row states, so it was "
                    "changed after publishing. Ask the repository's owner about it."
                )
            yield rows["image_id"][at].as_py(), data


def marked(data: bytes, image_id: str) -> bytes:
    """The file with bytes after its end, which decoders pass over. They are a `free` box, as AVIF needs."""
    return data + b"\0\0\0\x28free" + hashlib.sha256(image_id.encode()).digest()


def _told_apart(rows: pa.Table, version: Version, source: str) -> Column:
    """Files that differed only in their metadata are now the same, and a source's files must all differ."""
    repeats = rows["image_id"].filter(~first_of_each(positions(rows["sha256"], rows["sha256"])))
    own = {name: hashlib.sha256(marked(data, name)).hexdigest() for name, data in open_files(version, source, repeats)}
    return pc.coalesce(texts([own.get(image_id) for image_id in rows["image_id"].to_pylist()]), rows["sha256"])


def published_keys(version: Version, boxes: pa.Table, path_of: Mapping[str, str]) -> Keys:
    """The key under which each box would be published, if it is withheld. `path_of` gives its image's file."""
    if version.release.mircaps_release_format == 1:
        return numbers(boxes["box"])
    key_of = cache(lambda image_id: blinding_key(read_small(path_of[image_id])))
    keys = [np.zeros(0, np.uint64)]
    # As Python objects, a million boxes would take half a gigabyte.
    for some in (boxes.slice(start, _BOXES_AT_ONCE) for start in range(0, len(boxes), _BOXES_AT_ONCE)):
        rows = zip(some["image_id"].to_pylist(), region_ids(some).to_pylist(), bbox_of(some).tolist(), strict=True)
        keys.append(box_keys_of(texts([blinded_id(name, bbox, key_of(image)) for image, name, bbox in rows])))
    return np.concatenate(keys)


def read_captions(version: Version, source: str) -> pa.Table:
    """A `captions` table in which each image's and each box's captions keep their published order."""
    tables = [TABLES["captions"].empty_table()]
    for config in ("image", "region", restricted_name("image"), restricted_name("region")):
        of_boxes = "region_id" in PUBLISHED[config].names
        for rows in version.groups(source, config, ["image_id", "captions", "caption_info", *["region_id"] * of_boxes]):
            owners, info = owners_of(rows["captions"]), whole(pc.list_flatten(rows["caption_info"]))
            columns = {field.name: part for field, part in zip(info.type, info.flatten(), strict=True)}
            columns["box"] = box_keys_of(rows["region_id"])[owners] if of_boxes else 0
            ids, text = rows["image_id"].take(owners), pc.list_flatten(rows["captions"])
            tables.append(table_of(TABLES["captions"], image_id=ids, text=text, **columns))
    captions = pa.concat_tables(tables)
    return captions.take(
        np.argsort(positions(captions["image_id"], pc.unique(captions["image_id"]).sort()), kind="stable")
    )


def _boxes(rows: pa.Table) -> pa.Table:
    lists = {
        name: whole(pc.struct_field(rows["objects"], name))
        for name in ("region_id", "bbox", "category", "origin", "tags")
    }
    owners, values = owners_of(lists["region_id"]), {name: column.flatten() for name, column in lists.items()}
    return table_of(
        TABLES["boxes"],
        image_id=rows["image_id"].take(owners),
        box=box_keys_of(values["region_id"]),
        row=np.arange(len(owners)) - np.searchsorted(owners, owners),
        **{side: pc.list_element(values["bbox"], at) for at, side in enumerate(BBOX)},
        category=values["category"],
        source_class=values["category"],
        origin=values["origin"],
        # A version of format 1 has no tags.
        tags=values["tags"] if len(values["tags"]) == len(owners) else None,
    )


def _with_masks(boxes: pa.Table, version: Version, source: str) -> pa.Table:
    """Those that came with the source's labels. The others are a model's results."""
    if not version.release.sources[source].source_masks:
        return boxes
    keys, masks = [np.zeros(0, np.uint64)], [texts([])]
    for rows in version.groups(source, GROUNDED.name, ["objects"]):
        ids, own, origins = (
            whole(pc.list_flatten(pc.struct_field(rows["objects"], name)))
            for name in ("region_id", "mask", "mask_origin")
        )
        imported = pc.equal(origins, "source")
        keys.append(box_keys_of(ids.filter(imported)))
        masks.append(pc.struct_field(own, "counts").filter(imported))
    at = positions(boxes["box"], np.concatenate(keys))
    return with_column(boxes, "mask", take_or_null(pa.chunked_array(masks), at))


def _refuse_unsafe(rows: pa.Table, source: str, location: str) -> None:
    """Anyone can publish, and these values name files in the folder."""
    patterns = {
        "image_id": f"{re.escape(source)}/{_PLAIN_NAME}",
        "file_name": rf"(?!\.+$){_PLAIN_NAME}",
        "sha256": "[0-9a-f]{64}",
        "split": "|".join(SPLITS),
    }
    for name in filter(rows.column_names.__contains__, patterns):
        values, matches = rows[name].to_pylist(), re.compile(patterns[name]).fullmatch
        wrong = [value for value in values if not matches(value or "")]
        if wrong or (name != "split" and len(set(values)) < len(values)):
            problem = f"the {name} {wrong[0]!r}" if wrong else f"one {name} twice"
            raise MircapsError(f"{location} has {problem}, which mircaps never publishes. Ask its owner about it.")
