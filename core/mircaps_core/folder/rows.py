"""The rows of the three configs, built from a chunk of the stored tables."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise, repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.boxes import bbox_lists, bbox_of, region_ids
from mircaps_core.categories import CLASS_LABELS
from mircaps_core.columns import (
    Column,
    Indices,
    equals,
    is_in,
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
from mircaps_core.schemas import CONFIGS, HUMAN, IMAGE_CELL, MASK, ROWS
from mircaps_core.text.compose import NO_OPENING_ASPECTS, compose
from mircaps_core.text.contacts import NEED_MASKS
from mircaps_core.text.linking import Composition, SceneObject, Span

_MOST_LISTED_CATEGORIES = 1000


class RowBuilder:
    def __init__(self, folder: Folder, source: str, grounded: GroundedChunk) -> None:
        self._folder, self._source, self._grounded_chunk, self._chunk = folder, source, grounded, grounded.chunk
        self._entry = folder.source(source)

    def configs(self, leaking: Column, configs: Iterable[str] = CONFIGS) -> Iterator[tuple[str, pa.Table]]:
        """Each config's name, and its rows with their `split` as a last column. `leaking` holds image hashes."""
        images = self._chunk.images.append_column("leaks", pa.array(is_in(self._chunk.images["sha256"], leaking)))
        builders = dict(zip(CONFIGS, (self._image, self._region, self._grounded), strict=True))
        for config in configs:
            owners, columns = builders[config]()
            shared = {name: images[name].take(owners) for name in ("image_id", "license", "attribution", "leaks")}
            shared["tags"] = self._image_tags.take(owners)
            rows = table_of(ROWS[config], source=self._source, domain=self._entry.domain, **(shared | columns))
            yield config, rows.append_column("split", images["split"].take(owners))

    def crops(self) -> pa.Table:
        """The plan of every crop that the rows show, with the `file_name` of its image."""
        plan = pa.concat_tables([self._region_crops, plan_deep_views(self._chunk.images)])
        return plan.append_column("file_name", self._chunk.images["file_name"].take(plan["image"]))

    def categories(self) -> frozenset[str]:
        return frozenset(pc.unique(self._chunk.boxes["category"]).to_pylist())

    def _image(self) -> tuple[Indices, dict[str, Any]]:
        images = self._chunk.images
        return np.arange(len(images)), {
            "image": self._images,
            **{name: images[name] for name in ("file_name", "width", "height", "metadata")},
            **self._image_captions,
            "objects": _parallel_lists(self._chunk.box_offsets, self._objects | {"tags": self._box_tags}),
            "labelled_categories": self._labelled_categories(),
        }

    def _labelled_categories(self) -> pa.Array:
        """Those of each image's input, and any that a person has given one of its boxes.

        Of a vocabulary as large as V3Det's, an image lists only the 15 and those of its own boxes.
        """
        chunk, label_sets = self._chunk, [*self._entry.inputs.values(), []]
        vast = np.array([len(own) > _MOST_LISTED_CATEGORIES for own in label_sets])
        label_sets = [
            sorted(set(own) & set(CLASS_LABELS)) if cut else own for own, cut in zip(label_sets, vast, strict=True)
        ]
        label_set = positions(chunk.images["input"], texts(list(self._entry.inputs)))
        label_set = np.where(numbers(chunk.images["labelled"]), label_set, len(label_sets) - 1)
        of_vast_set = vast[label_set[chunk.image_of_box]] & equals(chunk.boxes["origin"], "source")
        named = np.flatnonzero(equals(chunk.boxes["origin"], HUMAN) | of_vast_set)
        categories = chunk.boxes["category"].take(named).to_pylist()
        for image, category in zip(chunk.image_of_box[named], categories, strict=True):
            if category not in (own := label_sets[label_set[image]]):
                label_set[image] = len(label_sets)
                label_sets.append(sorted([*own, category]))
        return pa.array(label_sets, pa.list_(pa.string())).take(label_set)

    def _region(self) -> tuple[Indices, dict[str, Any]]:
        captioned = np.unique(self._chunk.box_captions[1])
        images, own = self._chunk.image_of_box[captioned], self._objects | self._box_captions
        tags, of_boxes = self._image_tags.take(images), self._box_tags.take(captioned)
        if len(of_boxes.flatten()):
            both = zip(tags.to_pylist(), of_boxes.to_pylist(), strict=True)
            tags = pa.array([sorted({*one, *other}) for one, other in both], tags.type)
        return images, {
            "image": image_cells(self._crop_paths(self._region_crops)),
            "context": self._images.take(images),
            "tags": tags,
            **{name: column.take(captioned) for name, column in own.items() if name != "origin"},
        }

    def _grounded(self) -> tuple[Indices, dict[str, Any]]:
        chunk, results = self._chunk, self._grounded_chunk
        images = np.unique(chunk.image_of_box)
        stored = results.rows("scenes", ["caption", "spans", "method"], images)
        descriptions = results.rows("descriptions", ["text"])
        masks = self._masks()
        scenes = list(self._scenes(images, stored, descriptions["text"], pc.struct_field(masks["mask"], "counts")))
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
            **masks,
        }
        return images, {
            "image": self._images.take(images),
            "caption": [scene.caption for scene in scenes],
            "spans": _parallel_lists(np.cumsum([0, *(len(scene.spans) for scene in scenes)]), span_columns),
            "objects": _parallel_lists(chunk.box_offsets, self._objects | described).take(images),
            "method": stored["method"].fill_null("composed"),
        }

    def _scenes(self, images: Indices, stored: pa.Table, descriptions: Column, masks: Column) -> Iterator[Composition]:
        """The caption that a model wrote for just these boxes, or else one composed here.

        A composed one is never taken from the store: it opens with the image's caption, which may have changed.
        Where `ground` has composed one, it names every object.
        """
        chunk = self._chunk
        ids, categories = self._objects["region_id"].to_pylist(), chunk.boxes["category"].to_pylist()
        captions, owners = chunk.box_captions
        box_captions = _texts_by_owner(captions["text"], owners, len(chunk.boxes))
        described = np.flatnonzero(numbers(descriptions.is_valid()))
        for at, text in zip(described.tolist(), descriptions.take(described).to_pylist(), strict=True):
            box_captions[at] = [text, *(other for other in box_captions[at] if other != text)]
        needed = np.isin(chunk.image_of_box, chunk.image_of_box[is_in(chunk.boxes["category"], texts([*NEED_MASKS]))])
        outlines = pc.if_else(needed, masks, None).to_pylist() if needed.any() else repeat(None)
        bboxes = zip(*bbox_of(chunk.boxes).T.tolist(), strict=True)
        # Half the time of calling the class, which counts in a crowd.
        objects = list(map(tuple.__new__, repeat(SceneObject), zip(ids, categories, bboxes, box_captions, outlines)))  # noqa: B905
        captions, owners = chunk.image_captions
        fit = ~is_in(captions["aspect"], texts(NO_OPENING_ASPECTS))
        openings = _texts_by_owner(captions["text"].filter(fit), owners[fit], len(chunk.images))
        widths, heights = chunk.images["width"].to_pylist(), chunk.images["height"].to_pylist()
        offsets = chunk.box_offsets.tolist()
        written = (stored[name].to_pylist() for name in ("caption", "spans", "method"))
        for at, caption, spans, method in zip(images.tolist(), *written, strict=True):
            own = slice(offsets[at], offsets[at + 1])
            if caption is None or method == "composed":
                yield compose(widths[at], heights[at], openings[at], objects[own], every=caption is not None)
            else:
                id_of = dict(zip(self._grounded_chunk.subjects["masks"][own].tolist(), ids[own], strict=True))
                linked = [Span(span["start"], span["end"], [id_of[key] for key in span["subjects"]]) for span in spans]
                yield Composition(caption, linked)

    def _masks(self) -> dict[str, Column]:
        chunk = self._chunk
        counts, origins = map(whole, self._grounded_chunk.rows("masks", ["counts", "origin"]).columns)
        sizes = np.column_stack([numbers(chunk.images[side]) for side in ("height", "width")])[chunk.image_of_box]
        size = lists(np.arange(len(counts) + 1) * 2, pa.array(sizes.ravel()))
        masks = pa.StructArray.from_arrays([size, counts], fields=list(MASK), mask=counts.is_null())
        return {"mask": masks, "mask_origin": pc.if_else(counts.is_valid(), origins, None)}

    @cached_property
    def _region_crops(self) -> pa.Table:
        chunk, captioned = self._chunk, np.unique(self._chunk.box_captions[1])
        return plan_crops(chunk.images, chunk.image_of_box[captioned], bbox_of(chunk.boxes)[captioned])

    @cached_property
    def _image_tags(self) -> pa.Array:
        return whole(self._chunk.images["tags"]).fill_null([])

    @cached_property
    def _box_tags(self) -> pa.Array:
        return whole(self._chunk.boxes["tags"]).fill_null([])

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
            "bbox": bbox_lists(bbox_of(boxes)),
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


def _texts_by_owner(column: Column, owners: Indices, owner_count: int) -> list[Sequence[str]]:
    offsets, flat = offsets_of(owners, owner_count).tolist(), tuple(column.to_pylist())
    return [flat[start:end] for start, end in pairwise(offsets)]


def _caption_lists(captions: pa.Table, owners: Indices, owner_count: int) -> dict[str, Column]:
    offsets = offsets_of(owners, owner_count)
    fields = list(ROWS["image"].field("caption_info").type.value_type)
    info = pa.StructArray.from_arrays([whole(captions[field.name]) for field in fields], fields=fields)
    return {"captions": lists(offsets, captions["text"]), "caption_info": lists(offsets, info)}


def _parallel_lists(offsets: Indices, columns: dict[str, Column]) -> pa.Array:
    return pa.StructArray.from_arrays([lists(offsets, column) for column in columns.values()], list(columns))
