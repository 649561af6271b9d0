"""What a segmenting model is trained on and scored against, from a row of the `grounded` config."""

from collections.abc import Collection

from mircaps_core.masks import Rle
from mircaps_core.spans import Row, glamm_masks
from mircaps_core.text.linking import SceneObject
from mircaps_core.text.referring import referring_expressions


def masked_phrases(row: Row) -> list[tuple[int, int, Rle]]:
    """The start, end and mask of each phrase whose objects all have a mask."""
    spans = zip(row["spans"]["start"], row["spans"]["end"], glamm_masks(row), strict=True)
    return [(start, end, mask) for start, end, mask in spans if mask]


def referring_objects(row: Row, categories: Collection[str] | None) -> tuple[list[tuple[str, str, Rle]], int]:
    """The region id, expression and mask of each object with a mask and a description, and how many are ambiguous."""
    objects = row["objects"]
    captions = ([description] if description else [] for description in objects["description"])
    scene = list(map(SceneObject, objects["region_id"], objects["category"], objects["bbox"], captions))
    expressions = referring_expressions(scene)
    described = [
        (item.region_id, expressions[item.region_id], mask)
        for item, mask in zip(scene, objects["mask"], strict=True)
        if item.captions and mask and (categories is None or item.category in categories)
    ]
    unique = [(region_id, expression, mask) for region_id, expression, mask in described if expression]
    return unique, len(described) - len(unique)
