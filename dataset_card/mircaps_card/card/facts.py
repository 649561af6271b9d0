"""What the card and the Croissant metadata are made from: counts, credit, and what configs and columns mean."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.catalogue import IN_PAPER
from mircaps_core.columns import Column, value_counts
from mircaps_core.printable import counted, listed
from mircaps_core.published import DUPLICATE, Release, local_config
from mircaps_core.schemas import CONFIGS

MIRCAPS_PAPER, DENSEWORLD_PAPER = "https://arxiv.org/abs/2606.21419", "https://arxiv.org/abs/2506.24102"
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


COLUMNS = {
    "image": "The image's file, without metadata such as EXIF; an 8-bit view on white if that is transparent or has "
    "over 8 bits. In a region's row, the crop of its box.",
    "image_id": "The source and the file's stem. It is the same in all configs and versions, so rows join on it.",
    "file_name": "The image's file name.",
    "width": "In pixels, once the image is upright.",
    "height": "In pixels, once the image is upright.",
    "captions": "The captions of the image or region. `caption_info` says where each comes from.",
    "caption_info": "For each caption: its aspect, its origin, a score if it was checked, and a note.",
    "objects": "The image's boxes, as parallel lists. In grounded rows, also any description and COCO RLE mask.",
    "labelled_categories": "The categories that the source labels at all. Other objects may be there without a box.",
    "metadata": "A JSON object of any other facts that the source gives.",
    "region_id": "Names the box. It is the same in all configs.",
    "bbox": "x, y, width and height in pixels of the upright image, from its top-left corner. Null if withheld.",
    "category": "The category's name, in lower case.",
    "category_id": "The category's place among MIRCaps's 15 (0 person to 14 watercraft), and 15 for any other.",
    "caption": "One paragraph about the image and its objects, in plain text.",
    "spans": "The phrases of the caption that name regions: character offsets, end exclusive, with their region ids.",
    "method": "How the grounded caption was made. `composed` means by rules, from the other captions and the boxes.",
    "source": "The dataset that the image comes from.",
    "domain": "`general` or `cctv`.",
    "license": "The image's licence, as an SPDX id, or `unknown`.",
    "attribution": "Whom to credit for the image, if that is stated.",
    "leaks": "Whether this validation or test image has a near-duplicate in a training split.",
    "tags": "The publisher's own labels for choosing rows. A region has its image's too.",
    "sha256": "The SHA-256 of the whole image's file, as published if it is here.",
    "source_sha256": "Null, unless metadata was taken out of the file: then its SHA-256 before that.",
    "original": "Null, unless the file is transparent or has over 8 bits: then this is the file, and `image` a view.",
    "restriction": "Why the pixels are withheld: `terms`, `twin` (a near-duplicate) or `attribution`.",
}


def config_meaning(config: str) -> str:
    return f"One row per {CONFIGS[local_config(config)].row}, " + (
        "with pixels." if config in CONFIGS else "without pixels."
    )


def paper_sources(release: Release) -> list[str]:
    return [name for name, source in release.sources.items() if source.kind == "paper" and name in IN_PAPER]


def title_of(release: Release) -> str:
    is_mircaps = len(paper_sources(release)) == len(release.sources)
    return " ".join(release.title.split()) or ("MIRCaps" if is_mircaps else release.repo.partition("/")[2])


def summary_of(release: Release, total: "Tally") -> str:
    counts, domains = total["counts"], {source.domain for source in release.sources.values()}
    cameras = {"cctv": " from CCTV cameras", "cctv general": " from CCTV and general sources"}
    names = {"boxes": "box", "captions": "image caption", "region captions": "region caption"}
    names |= {"grounded captions": "grounded caption", "masks": "mask"}
    having = [counted(counts[key], name) for key, name in names.items() if counts[key]]
    images = counted(counts["pictures"], "image") + cameras.get(" ".join(sorted(domains)), "")
    return f"This version has {images}" + (f", with {listed(having)}." if having else ".")


def limitations_of(release: Release, total: "Tally") -> dict[str, str]:
    """Those that apply to these rows, by their headlines."""
    kinds, found = total.caption_kinds(), {}
    if len(total["label sets"]) > 1:
        found["Boxes are incomplete."] = (
            "The images were not all labelled for the same categories, so an object can be there without a box. "
            "`labelled_categories` says what each image was labelled for."
        )
    if kinds & {"zenodo", "model"} or total["methods"].keys() - {"composed"}:
        found["Model-labelled captions may be wrong."] = "A model can describe things that are not there."
    if total["release levels"]["region"]:
        found["The paper's region captions are less tested."] = (
            "It fine-tuned no model on them, and its raters scored them lower."
        )
    if paper_sources(release):
        found["Sources bring their biases."] = (
            "Scenes and objects are unevenly spread, which can affect a model's fairness and how well it generalises."
        )
    return found


def privacy_of(release: Release) -> str:
    has_cctv = any(source.domain == "cctv" for source in release.sources.values())
    return (
        "Some images come from surveillance cameras, and could be misused to invade privacy. "
        * has_cctv
        + "Any people in the images may be identifiable, and may not know of this dataset. "
        "Do not use it to identify, track or profile anyone."
    )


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
        if CONFIGS[level].woven:
            counts["grounded captions"] += len(rows)
            self._count("methods", rows["method"])
            if level == config:
                masks, origins = (
                    pc.list_flatten(pc.struct_field(rows["objects"], name)) for name in ("mask", "mask_origin")
                )
                counts["masks"] += len(masks) - masks.null_count
                self._count("mask origins", origins.drop_null())
            return
        origins = pc.struct_field(pc.list_flatten(rows["caption_info"]), "origin")
        counts["captions" if level == "image" else "region captions"] += len(origins)
        self._count("origins", origins)
        self["release levels"][level] += pc.sum(pc.starts_with(origins, "zenodo:")).as_py() or 0
        if level == "image":
            categories = pc.list_flatten(pc.struct_field(rows["objects"], "category"))
            counts.update({"pictures": len(rows), "boxes": len(categories)})
            self._count("categories", categories)
            self._count("box origins", pc.list_flatten(pc.struct_field(rows["objects"], "origin")))
            self._count("licences", rows["license"])
            self._count("label sets", pc.binary_join(rows["labelled_categories"], "\n"))
            counts["leaks"] += pc.sum(rows["leaks"]).as_py() or 0
            if level != config:
                counts["restricted pictures"] += len(rows)
                self._count("restrictions", rows["restriction"])
                self._count("twins", rows["sha256"].filter(pc.equal(rows["restriction"], DUPLICATE)))

    def caption_kinds(self) -> set[str]:
        """What stands before the colon in the captions' origins."""
        return {origin.partition(":")[0] for origin in self["origins"]}

    def _count(self, topic: str, values: Column) -> None:
        for value, count in value_counts(values).items():
            self[topic][value or "unknown"] += count
