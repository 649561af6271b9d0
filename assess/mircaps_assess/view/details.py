"""Everything that the three configs hold about one image."""

from typing import Any

import numpy as np

from mircaps_assess.view.index import ImageIndex
from mircaps_assess.view.scores import clip_scores_of
from mircaps_core.images.drawing import phrases
from mircaps_core.masks import edges_of

_FACTS = ("image_id", "file_name", "width", "height", "source", "domain", "license", "attribution", "leaks", "metadata")


def details_of(index: ImageIndex, image: int) -> dict[str, Any]:
    """Phrases name their objects by number. A mask is its height and its `masks.edges_of`."""
    (row,) = index.configs["image"].rows([image])
    regions, grounded = (
        index.configs[config].rows(np.flatnonzero(index.owners[config] == image).tolist())
        for config in ("region", "grounded")
    )
    clip = clip_scores_of(index.folder, row["image_id"]) if "clip" in index.scores else {}

    def captions(of: dict[str, Any]) -> list[dict[str, Any]]:
        return [
            {"text": text, "clip": clip.get((of.get("region_id"), text)), **info}
            for text, info in zip(of["captions"], of["caption_info"], strict=True)
        ]

    objects: dict[str, dict[str, Any]] = {}
    # Grounded rows come first, so that objects have the colours that `show` gives them.
    for lists in (each["objects"] for each in (*grounded, row)):
        for values in zip(*lists.values(), strict=True):
            own = dict(zip(lists, values, strict=True))
            if rle := own.get("mask"):
                own["mask"] = {"height": rle["size"][0], "edges": edges_of(rle).tolist()}
            objects.setdefault(own["region_id"], own | {"captions": []})
    for region in regions:
        objects[region["region_id"]]["captions"] = captions(region)
    number_of = {region_id: number for number, region_id in enumerate(objects)}
    return {name: row[name] for name in _FACTS} | {
        "split": index.split_of(image),
        "captions": captions(row),
        "objects": list(objects.values()),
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
