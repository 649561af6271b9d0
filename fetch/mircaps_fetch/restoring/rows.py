"""A source's published rows, turned back into the stored tables."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.boxes import Keys
from mircaps_core.columns import Column, owners_of, positions, table_of, whole
from mircaps_core.errors import MircapsError
from mircaps_core.folder.store import digest
from mircaps_core.published import PUBLISHED, restricted_name
from mircaps_core.schemas import BBOX, SPLITS, TABLES
from mircaps_fetch.restoring.version import Version

_IMAGE_COLUMNS = ("image_id", "file_name", "sha256", "width", "height", "license", "attribution", "metadata")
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


def read_images(version: Version, source: str) -> PublishedImages:
    columns = [*_IMAGE_COLUMNS, "objects", "labelled_categories", "leaks"]
    groups = [
        *version.groups(source, "image", columns),
        *version.groups(source, restricted_name("image"), [*columns, "restriction"]),
    ]
    rows = pa.concat_tables(groups, promote_options="default").sort_by("image_id")
    _refuse_unsafe(rows, source, version.location)
    label_sets = rows["labelled_categories"].to_pylist()
    keys = [digest(names) for names in label_sets]
    boxes = _boxes(rows)
    images = table_of(
        TABLES["images"],
        **{name: rows[name] for name in (*_IMAGE_COLUMNS, "split")},
        original_path=rows["file_name"],
        input=keys,
        deep=False,
        hidden_bottom=version.release.sources[source].hidden_bottom,
        labelled=[bool(names) for names in label_sets],
    )
    restrictions = rows["restriction"] if "restriction" in rows.column_names else pa.nulls(len(rows), pa.string())
    return PublishedImages(images, boxes, dict(zip(keys, label_sets, strict=True)), restrictions, rows["leaks"])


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


def box_keys_of(region_ids: Column) -> Keys:
    digits = "".join(pc.utf8_slice_codeunits(region_ids, -16).to_pylist())
    return np.frombuffer(bytes.fromhex(digits), ">u8").astype(np.uint64)


def _boxes(rows: pa.Table) -> pa.Table:
    lists = {
        name: whole(pc.struct_field(rows["objects"], name)) for name in ("region_id", "bbox", "category", "origin")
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
    )


def _refuse_unsafe(rows: pa.Table, source: str, location: str) -> None:
    """Anyone can publish, and these values name files in the folder."""
    patterns = {
        "image_id": f"{re.escape(source)}/{_PLAIN_NAME}",
        "file_name": rf"(?!\.+$){_PLAIN_NAME}",
        "sha256": "[0-9a-f]{64}",
        "split": "|".join(SPLITS),
    }
    for name, pattern in patterns.items():
        values, matches = rows[name].to_pylist(), re.compile(pattern).fullmatch
        wrong = [value for value in values if not matches(value or "")]
        if wrong or (name != "split" and len(set(values)) < len(values)):
            problem = f"the {name} {wrong[0]!r}" if wrong else f"one {name} twice"
            raise MircapsError(f"{location} has {problem}, which mircaps never publishes. Ask its owner about it.")
