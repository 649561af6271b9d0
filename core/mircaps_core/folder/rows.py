"""The rows of the three configs, built from a chunk of the stored tables."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.boxes import bbox_of, region_ids
from mircaps_core.categories import CLASS_LABELS
from mircaps_core.columns import (
    Column,
    Indices,
    Mask,
    joined,
    lists,
    numbers,
    offsets_of,
    positions,
    table_of,
    take_or_null,
    texts,
    whole,
)
from mircaps_core.folder.crops import plan_crops, plan_deep_views
from mircaps_core.folder.grounding import GroundedChunk
from mircaps_core.folder.store import Folder
from mircaps_core.schemas import IMAGE_CELL, MASK, ROWS
from mircaps_core.spans import concatenated
from mircaps_core.text.compose import Composition, SceneObject, Span, compose, opening_of


class RowBuilder:
    def __init__(self, folder: Folder, source: str, grounded: GroundedChunk) -> None:
        self._folder, self._source, self._grounded_chunk, self._chunk = folder, source, grounded, grounded.chunk
        self._entry = folder.source(source)

    def configs(self, leaks: Mask) -> Iterator[tuple[str, pa.Table, Column]]:
        """Each config's name, its rows, and the split of each row."""
        images = self._chunk.images.append_column("leaks", pa.array(leaks))
        for config, build in (("image", self._image), ("region", self._region), ("grounded", self._grounded)):
            pictures, columns = build()
            shared = {name: images[name].take(pictures) for name in ("image_id", "license", "attribution", "leaks")}
            rows = table_of(ROWS[config], source=self._source, domain=self._entry.domain, **shared, **columns)
            yield config, rows, images["split"].take(pictures)

    def _image(self) -> tuple[Indices, dict[str, Any]]:
        images = self._chunk.images
        label_sets = pa.array([*self._entry.inputs.values(), []], pa.list_(pa.string()))
        label_set = positions(images["input"], texts(list(self._entry.inputs)))
        return np.arange(len(images)), {
            "image": self._images,
            **{name: images[name] for name in ("file_name", "width", "height", "metadata")},
            **self._image_captions,
            "objects": _parallel_lists(self._chunk.box_offsets, self._objects),
            "labelled_categories": label_sets.take(
                np.where(numbers(images["labelled"]), label_set, len(label_sets) - 1)
            ),
        }

    def _region(self) -> tuple[Indices, dict[str, Any]]:
        chunk = self._chunk
        captioned = np.unique(chunk.box_captions[1])
        images = chunk.image_of_box[captioned]
        crops = plan_crops(chunk.images, images, bbox_of(chunk.boxes)[captioned])
        return images, {
            "image": image_cells(self._crop_paths(crops)),
            "context": self._images.take(images),
            **{name: column.take(captioned) for name, column in (self._objects | self._box_captions).items()},
        }

    def _grounded(self) -> tuple[Indices, dict[str, Any]]:
        chunk, results = self._chunk, self._grounded_chunk
        images = np.unique(chunk.image_of_box)
        stored = results.rows("scenes", ["caption", "spans", "method"], images)
        descriptions = results.rows("descriptions", ["brief", "text"])
        scenes = list(self._scenes(images, stored, descriptions["brief"]))
        spans = [span for scene in scenes for span in scene.spans]
        span_columns = {
            "start": pa.array([span.start for span in spans], pa.int32()),
            "end": pa.array([span.end for span in spans], pa.int32()),
            "region_ids": pa.array([span.region_ids for span in spans], pa.list_(pa.string())),
        }
        captions, owners = chunk.box_captions
        first = positions(np.arange(len(chunk.boxes)), owners)
        described = {
            "description": pc.coalesce(descriptions["text"], take_or_null(captions["text"], first)),
            "mask": self._masks(),
        }
        return images, {
            "image": self._images.take(images),
            "caption": [scene.caption for scene in scenes],
            "spans": _parallel_lists(np.cumsum([0, *(len(scene.spans) for scene in scenes)]), span_columns),
            "objects": _parallel_lists(chunk.box_offsets, self._objects | described).take(images),
            "method": stored["method"].fill_null("composed"),
        }

    def _scenes(self, images: Indices, stored: pa.Table, briefs: Column) -> Iterator[Composition]:
        """The caption that `ground` stored for just these boxes, or else one composed here."""
        chunk = self._chunk
        ids, categories = self._objects["region_id"].to_pylist(), chunk.boxes["category"].to_pylist()
        box_captions = self._box_captions["captions"].to_pylist()
        for at in np.flatnonzero(numbers(briefs.is_valid())).tolist():
            box_captions[at].insert(0, briefs[at].as_py())
        objects = list(map(SceneObject, ids, categories, bbox_of(chunk.boxes).tolist(), box_captions))
        widths, heights = chunk.images["width"].to_pylist(), chunk.images["height"].to_pylist()
        captions, offsets = self._image_captions["captions"].to_pylist(), chunk.box_offsets.tolist()
        written = (stored[name].to_pylist() for name in ("caption", "spans", "method"))
        for at, caption, spans, method in zip(images.tolist(), *written, strict=True):
            own = slice(offsets[at], offsets[at + 1])
            if caption is None:
                yield compose(widths[at], heights[at], captions[at], objects[own])
            else:
                id_of = dict(zip(self._grounded_chunk.subjects["masks"][own].tolist(), ids[own], strict=True))
                linked = [Span(span["start"], span["end"], [id_of[key] for key in span["subjects"]]) for span in spans]
                # Not stored with the scene: captions change, and each source that holds the image has its own.
                opening = opening_of(captions[at]) if method == "composed" else ""
                yield concatenated([Composition(opening, []), Composition(caption, linked)])

    def _masks(self) -> pa.Array:
        chunk = self._chunk
        counts = whole(self._grounded_chunk.rows("masks", ["counts"])["counts"])
        sizes = np.column_stack([numbers(chunk.images[side]) for side in ("height", "width")])[chunk.image_of_box]
        size = lists(np.arange(len(counts) + 1) * 2, pa.array(sizes.ravel()))
        return pa.StructArray.from_arrays([size, counts], fields=list(MASK), mask=counts.is_null())

    @cached_property
    def _images(self) -> pa.Array:
        images = self._chunk.images
        originals = whole(joined(f"{self._folder.images_dir(self._source)}/", images["file_name"]))
        views = whole(self._crop_paths(plan_deep_views(images)))
        return image_cells(pc.replace_with_mask(originals, whole(images["deep"]), views))

    def _crop_paths(self, plan: pa.Table) -> Column:
        return joined(f"{self._folder.crops_dir(self._source)}/", plan["name"])

    @cached_property
    def _objects(self) -> dict[str, Column]:
        boxes = self._chunk.boxes
        label = positions(boxes["category"], texts(CLASS_LABELS))
        return {
            "region_id": region_ids(boxes),
            "bbox": lists(np.arange(len(boxes) + 1) * 4, pa.array(bbox_of(boxes).ravel())),
            "category": boxes["category"],
            "category_id": pa.array(np.where(label < 0, CLASS_LABELS.index("other"), label)),
            "origin": boxes["origin"],
        }

    @cached_property
    def _image_captions(self) -> dict[str, Column]:
        return _caption_lists(*self._chunk.image_captions, len(self._chunk.images))

    @cached_property
    def _box_captions(self) -> dict[str, Column]:
        return _caption_lists(*self._chunk.box_captions, len(self._chunk.boxes))


def image_cells(paths: Column) -> pa.Array:
    """`Image` cells that point at files."""
    return pa.StructArray.from_arrays([pa.nulls(len(paths), pa.binary()), whole(paths)], fields=list(IMAGE_CELL))


def _caption_lists(captions: pa.Table, owners: Indices, owner_count: int) -> dict[str, Column]:
    offsets = offsets_of(owners, owner_count)
    fields = list(ROWS["image"].field("caption_info").type.value_type)
    info = pa.StructArray.from_arrays([whole(captions[field.name]) for field in fields], fields=fields)
    return {"captions": lists(offsets, captions["text"]), "caption_info": lists(offsets, info)}


def _parallel_lists(offsets: Indices, columns: dict[str, Column]) -> pa.Array:
    return pa.StructArray.from_arrays([lists(offsets, column) for column in columns.values()], list(columns))
