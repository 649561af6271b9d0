"""The columns of the stored tables and of the three configs."""

import json
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from mircaps_core.categories import CLASS_LABELS

SPLITS = ("train", "validation", "test")
SOURCE_NAME = r"[a-z0-9][a-z0-9_-]{0,63}"
DOMAINS = ("general", "cctv")
ASPECTS = ("object", "size", "colour", "action", "state", "scene", "detail")
BBOX = ("x", "y", "width", "height")

_TEXT = pa.string()
_CAPTION_INFO = {"aspect": _TEXT, "origin": _TEXT, "score": pa.float32(), "note": _TEXT}
_BBOX_COLUMNS = dict.fromkeys(BBOX, pa.float64())
_BBOX, _TAGS = pa.list_(pa.float64()), pa.list_(_TEXT)

# The `origin` of what a person wrote or moved.
HUMAN = "human"

# One of each per source. Those with an `image_id` are sorted by it.
TABLES = {
    "images": pa.schema(
        {
            "image_id": _TEXT,
            "file_name": _TEXT,
            "original_path": _TEXT,
            "input": _TEXT,  # a key of the source's `inputs` in the manifest
            "sha256": _TEXT,
            "width": pa.int32(),
            "height": pa.int32(),
            "deep": pa.bool_(),  # transparent, or more than 8 bits a channel
            "hidden_bottom": pa.int32(),  # rows of pixels that models and crops must not see
            "labelled": pa.bool_(),
            "split": _TEXT,
            "license": _TEXT,
            "attribution": _TEXT,
            "metadata": _TEXT,
            # Whether the image brought these itself, so that no option replaces them. Null where that is not known.
            "own_license": pa.bool_(),
            "own_attribution": pa.bool_(),
            "tags": _TAGS,
        }
    ),
    "boxes": pa.schema(
        {
            "image_id": _TEXT,
            "box": pa.uint64(),  # the region's id: its `boxes.box_keys` when it was first seen
            "row": pa.int32(),  # in the label file as given
            **_BBOX_COLUMNS,
            "category": _TEXT,
            "source_class": _TEXT,
            "origin": _TEXT,
            "anchor": _BBOX,  # where it was first seen, if it has moved since
            "mask": _TEXT,  # the `counts` of the source's own outline
            "tags": _TAGS,
        }
    ),
    # `box` is 0 for a caption of the whole image. A caption whose box has left stays, for when the box returns.
    # `key` is a hash of how its file named the box.
    "captions": pa.schema({"image_id": _TEXT, "box": pa.uint64(), "text": _TEXT, **_CAPTION_INFO, "key": pa.uint64()}),
    # The images (`box` 0) and regions that have left, so that they get their ids back. A box lies at its anchor.
    "departed": pa.schema(
        {
            "image_id": _TEXT,
            "content": pa.uint64(),  # a hash of the image's `sha256`
            "box": pa.uint64(),
            **_BBOX_COLUMNS,
            "category": _TEXT,
            "source_class": _TEXT,
        }
    ),
    # One row for each image (`box` 0) or region that a person has changed: see `folder.edits.Edit`.
    "edits": pa.schema(
        {
            "image_id": _TEXT,
            "sha256": _TEXT,
            "box": pa.uint64(),
            "dropped": pa.bool_(),
            "drawn": pa.bool_(),
            "first_bbox": _BBOX,
            "first_category": _TEXT,
            "bbox": _BBOX,
            "anchor": _BBOX,
            "category": _TEXT,
            "tags": _TAGS,
            "captions": pa.list_(pa.struct({"old": _TEXT, "new": _TEXT, "aspect": _TEXT})),
            "runs_before": pa.int32(),
            "digest": pa.uint64(),  # of the other columns
        }
    ),
    "unmatched": pa.schema({"origin": _TEXT, "picture": _TEXT, "key": _TEXT, "text": _TEXT, "reason": _TEXT}),
    "fingerprints": pa.schema({"sha256": _TEXT, "fingerprint": pa.binary()}),
    "twins": pa.schema({"sha256": _TEXT, "twin": _TEXT}),
    # Images that leak by a published version's word, which holds even if their near-duplicates are not here.
    "leaks": pa.schema({"sha256": _TEXT}),
    # The held-out images that have a near-duplicate in any source's training split.
    "leaking": pa.schema({"sha256": _TEXT}),
    # These two list derived files, so that damage and edits can be told.
    "crops": pa.schema({"name": _TEXT, "checksum": pa.uint64()}),
    "layout": pa.schema({"name": _TEXT, "checksum": pa.uint64()}),
}
# What a takedown takes rows from, with the column that names the image. They wait in `excluded_*` until `clean`.
TAKEN_DOWN = dict.fromkeys(("images", "boxes", "captions"), "image_id") | {"fingerprints": "sha256", "twins": "sha256"}
TABLES |= {f"excluded_{name}": TABLES[name] for name in TAKEN_DOWN}
# These outlive their source.
LASTING_TABLES = ("departed", "edits")

# One row for each aspect that a model was asked about. The box and its category are null for a whole image.
GENERATED_CAPTIONS = pa.schema(
    {
        "subject": pa.uint64(),  # see folder.generated.Subjects
        "sha256": _TEXT,
        **_BBOX_COLUMNS,
        "category": _TEXT,
        "aspect": _TEXT,
        "rank": pa.int8(),  # the aspect's place in the recipe
        "text": _TEXT,  # null if there is no caption, with the `reason` and its `detail`
        "score": pa.float32(),
        "reason": _TEXT,
        "detail": _TEXT,
        "settled": pa.bool_(),  # false if the next run should ask again
        "attempts": pa.int32(),
        "sampling": _TEXT,
    }
)

_EVERY_KIND = {
    "subject": pa.uint64(),
    "sha256": _TEXT,
    "run": pa.int32(),  # a place in the manifest's `grounding.runs`
    "origin": _TEXT,  # the models that made it
    "settled": pa.bool_(),  # false if the next run should ask again
    "reason": _TEXT,  # why the result is missing or partial, with its `detail`
    "detail": _TEXT,
}
_FOUND = pa.struct({**_BBOX_COLUMNS, "category": _TEXT, "score": pa.float32()})
_SPAN = pa.struct({"start": pa.int32(), "end": pa.int32(), "subjects": pa.list_(pa.uint64())})
# What `ground` makes, by kind. See `folder.grounding`.
GROUNDING = {
    # `score` is the detector's, and null for an object that only the segmenter found.
    "discoveries": pa.schema({**_EVERY_KIND, "objects": pa.list_(_FOUND)}),
    "masks": pa.schema({**_EVERY_KIND, "counts": _TEXT, "score": pa.float32()}),
    "descriptions": pa.schema({**_EVERY_KIND, "brief": _TEXT, "text": _TEXT, "score": pa.float32()}),
    "scenes": pa.schema(
        {**_EVERY_KIND, "caption": _TEXT, "spans": pa.list_(_SPAN), "method": _TEXT, "mentioned": pa.int32()}
    ),
}

IMAGE_CELL = pa.struct({"bytes": pa.binary(), "path": _TEXT})
MASK = pa.struct({"size": pa.list_(pa.int32()), "counts": _TEXT})
_OBJECT = {"region_id": _TEXT, "bbox": _BBOX, "category": _TEXT, "category_id": pa.int64()}
_CAPTIONS = {"captions": pa.list_(_TEXT), "caption_info": pa.list_(pa.struct(_CAPTION_INFO))}
_PROVENANCE = {"source": _TEXT, "domain": _TEXT, "license": _TEXT, "attribution": _TEXT, "leaks": pa.bool_()}


def _parallel_lists(**columns: pa.DataType) -> pa.DataType:
    return pa.struct({name: pa.list_(kind) for name, kind in columns.items()})


def features_of(schema: pa.Schema) -> dict[str, Any]:
    """The schema as `datasets.Features.from_dict` reads it, in the spelling that 3.6 and later all accept."""

    def feature(name: str, kind: pa.DataType) -> Any:
        if kind == IMAGE_CELL:
            return {"_type": "Image", "mode": "RGB", "decode": name != "context"}
        if pa.types.is_struct(kind):
            return {field.name: feature(field.name, field.type) for field in kind}
        if pa.types.is_list(kind):
            item = feature(name, kind.value_type)
            # A Sequence of dicts would mean a dict of lists.
            return {"_type": "Sequence", "feature": item} if "_type" in item else [item]
        if name == "category_id":
            return {"_type": "ClassLabel", "names": list(CLASS_LABELS)}
        return {"_type": "Value", "dtype": {"float": "float32", "double": "float64"}.get(str(kind), str(kind))}

    return {field.name: feature(field.name, field.type) for field in schema}


def with_features(fields: Any) -> pa.Schema:
    """A schema that tells `datasets` its features."""
    schema = pa.schema(fields)
    return schema.with_metadata({"huggingface": json.dumps({"info": {"features": features_of(schema)}})})


def _config_schema(**columns: pa.DataType) -> pa.Schema:
    return with_features({"image": IMAGE_CELL, "image_id": _TEXT, **columns, **_PROVENANCE, "tags": _TAGS})


@dataclass(frozen=True, kw_only=True)
class Config:
    """All that tells one config from another, but for how `folder.rows` builds its rows."""

    name: str
    schema: pa.Schema
    # For messages: what a row stands for, and why there may be none.
    row: str
    why_empty: str
    # A row shows a crop and has a `region_id`, where others show a whole image and list its `objects`.
    of_regions: bool = False
    # A row has one `caption` that is woven from others, in place of `captions` and `caption_info`.
    woven: bool = False
    # What a model is asked for a caption without an aspect, and what a question about one aspect calls the object.
    prompt: str
    prompt_object: str = ""
    # What a commit compares, to say what it changed.
    compared: tuple[str, ...]
    # The only columns of its own that a restricted image's published row has, so that a new one cannot leak.
    restricted: tuple[str, ...]
    # About what a published row weighs without its pixels.
    text_bytes: int


IMAGE_FACTS = ("file_name", "license", "attribution", "metadata", "domain")
IMAGE = Config(
    name="image",
    schema=_config_schema(
        file_name=_TEXT,
        width=pa.int32(),
        height=pa.int32(),
        **_CAPTIONS,
        objects=_parallel_lists(**_OBJECT, origin=_TEXT, tags=_TAGS),
        labelled_categories=pa.list_(_TEXT),
        metadata=_TEXT,
    ),
    row="image",
    why_empty="it has no images yet. Run `mircaps fetch`, `mircaps demo` or `mircaps add PATH --name NAME`",
    prompt="Describe the image.",
    prompt_object="the main object",
    compared=(*IMAGE_FACTS, "tags", "captions", "objects"),
    restricted=(
        "file_name",
        "width",
        "height",
        "captions",
        "caption_info",
        "objects",
        "labelled_categories",
        "metadata",
    ),
    text_bytes=4000,
)
REGION = Config(
    name="region",
    schema=_config_schema(**_OBJECT, **_CAPTIONS, context=IMAGE_CELL),
    row="box that has captions",
    why_empty="no box has a caption yet. Run `mircaps caption --level region`, or `mircaps add --region-captions`",
    of_regions=True,
    prompt="Describe the object in the image.",
    prompt_object="the object",
    compared=("region_id", "captions"),
    restricted=("region_id", "bbox", "category", "category_id", "captions", "caption_info"),
    text_bytes=1000,
)
GROUNDED = Config(
    name="grounded",
    schema=_config_schema(
        caption=_TEXT,
        spans=_parallel_lists(start=pa.int32(), end=pa.int32(), region_ids=pa.list_(_TEXT)),
        objects=_parallel_lists(**_OBJECT, origin=_TEXT, description=_TEXT, mask=MASK, mask_origin=_TEXT),
        method=_TEXT,
    ),
    row="image with a grounded caption",
    why_empty="no image has boxes yet. Run `mircaps ground`, or `mircaps add` on labelled images",
    woven=True,
    prompt="Describe the image in detail, saying where each object is.",
    compared=("caption", "objects.region_id", "objects.mask"),
    restricted=("caption", "spans", "objects", "method"),
    text_bytes=16_000,
)
CONFIGS = {config.name: config for config in (IMAGE, REGION, GROUNDED)}
ROWS = {name: config.schema for name, config in CONFIGS.items()}
