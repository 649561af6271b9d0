"""What the card and the Croissant metadata are made from: counts, credit, and what configs and columns mean."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.columns import Column
from mircaps_core.published import DUPLICATE, Release, local_config

TITLE = "MIRCaps"
SUMMARY = (
    "Images from general and CCTV sources with boxes, model-labelled captions of each image and region, and "
    "grounded captions whose phrases are linked to boxes."
)
PAPERS = ("https://arxiv.org/abs/2606.21419", "https://arxiv.org/abs/2506.24102")
MIRCAPS_CITATION = """@misc{roberto2026mircaps,
  title = {MIRCaps: A Large-Scale Mixed-Domain Dataset with Image-Level and Region-Level Captions for
           Fine-Grained Vision-Language Learning},
  author = {Roberto, Arlindo Luciano Tulumba and Kim, Hyungjoon},
  year = {2026},
  eprint = {2606.21419},
  archivePrefix = {arXiv}
}"""
DENSEWORLD_CITATION = """@misc{li2025denseworld,
  title = {DenseWorld-1M: Towards Detailed Dense Grounded Caption in the Real World},
  author = {Li, Xiangtai and others},
  year = {2025},
  eprint = {2506.24102},
  archivePrefix = {arXiv}
}"""

_SUBJECTS = {"image": "image", "region": "box that has captions", "grounded": "image with a grounded caption"}

COLUMNS = {
    "image": "The image, in its original bytes. In `region`, the crop of the box.",
    "image_id": "The source and the file's stem. It is the same in all configs and versions, so rows join on it.",
    "file_name": "The image's file name.",
    "width": "In pixels, once the image is upright.",
    "height": "In pixels, once the image is upright.",
    "captions": "Model-labelled captions of the image or region, unless their origin says otherwise.",
    "caption_info": "For each caption: its aspect, its origin, a score if it was checked, and a note.",
    "objects": "The image's boxes, as parallel lists. Grounded rows add descriptions, and open ones COCO RLE masks.",
    "labelled_categories": "The categories that the source labels at all. Other objects may be there without a box.",
    "metadata": "A JSON object of facts from the source, such as a bird's species.",
    "region_id": "Names the box: a hash of the image id, the category and the coordinates.",
    "bbox": "x, y, width and height in pixels of the upright image, from its top-left corner. Null if withheld.",
    "category": "The category's name, in lower case.",
    "category_id": "The paper's 15 categories (0 person to 14 watercraft), and 15 for any other.",
    "caption": "One paragraph about the image and its objects, in plain text.",
    "spans": "The phrases of the caption that name regions: character offsets, end exclusive, with their region ids.",
    "method": "How the grounded caption was made. `composed` means by rules, from the other captions and the boxes.",
    "source": "The dataset that the image comes from.",
    "domain": "`general` or `cctv`.",
    "license": "The image's licence, as an SPDX id.",
    "attribution": "Whom to credit for the image.",
    "leaks": "Whether this validation or test image has a near-duplicate in a training split.",
    "sha256": "The SHA-256 of the whole image's file.",
    "original": "Null, unless the file has over 8 bits a channel: then this is the file, and `image` an 8-bit view.",
    "restriction": "Why the pixels are withheld: `terms`, `twin` or `attribution`.",
}


def config_meaning(config: str) -> str:
    subject = _SUBJECTS[local_config(config)]
    return f"One row per {subject}, " + ("with pixels." if config in _SUBJECTS else "without pixels.")


def page_of(release: Release) -> str:
    return f"https://huggingface.co/datasets/{release.repo}"


def shard_pattern(config: str, split: str = "*") -> str:
    return f"data/{config}/{split}-*.parquet"


class Tally(defaultdict[str, Counter[str]]):
    """Counters by topic, such as `counts`, `licences` and `categories`."""

    def __init__(self) -> None:
        super().__init__(Counter)

    @classmethod
    def of(cls, tallies: Iterable["Tally"]) -> "Tally":
        total = cls()
        for tally in tallies:
            for topic, counter in tally.items():
                total[topic].update(counter)
        return total

    def add_rows(self, config: str, rows: pa.Table) -> None:
        level, counts = local_config(config), self["counts"]
        if level == "grounded":
            counts["grounded captions"] += len(rows)
            self._count("methods", rows["method"])
            return
        origins = pc.struct_field(pc.list_flatten(rows["caption_info"]), "origin")
        counts["captions" if level == "image" else "region captions"] += len(origins)
        self._count("origins", origins)
        if level == "image":
            categories = pc.list_flatten(pc.struct_field(rows["objects"], "category"))
            counts.update({"pictures": len(rows), "boxes": len(categories)})
            self._count("categories", categories)
            self._count("box origins", pc.list_flatten(pc.struct_field(rows["objects"], "origin")))
            self._count("licences", rows["license"])
            if level != config:
                counts["restricted pictures"] += len(rows)
                self._count("restrictions", rows["restriction"])
                self._count("twins", rows["sha256"].filter(pc.equal(rows["restriction"], DUPLICATE)))

    def _count(self, topic: str, values: Column) -> None:
        for found in pc.value_counts(values).to_pylist():
            self[topic][found["values"] or "unknown"] += found["counts"]
