"""The captions that predictions are scored against, from the dataset or a COCO file."""

from collections import Counter
from dataclasses import dataclass

import msgspec
import pyarrow.compute as pc

from mircaps_assess.evaluation.files import CocoImage, Id, Rows, read_object
from mircaps_assess.evaluation.result import File, Scoring
from mircaps_core.chosen import LEAKING
from mircaps_core.errors import MircapsError
from mircaps_core.images.files import ImageFile

CAPTIONS_SHAPE = '{"images": [{"id": 1}], "annotations": [{"image_id": 1, "caption": "..."}]}'


class CocoCaption(msgspec.Struct, gc=False):
    image_id: Id
    caption: str
    labels: list[str] | None = None  # GLaMM's phrases


class CocoCaptions(msgspec.Struct):
    annotations: list[CocoCaption]
    images: list[CocoImage] = []


@dataclass
class CaptionTruth:
    """Lists with an entry for each row. Those that may be empty are known only of the dataset's rows."""

    rows: Rows
    references: list[list[str]]
    images: list[str]
    sources: list[str]
    files: list[ImageFile]
    # The categories of the image's boxes, and all that its source labels.
    objects: list[tuple[list[str], list[str]]]


def truth_in_dataset(scoring: Scoring, level: str, left_out: Counter[str]) -> CaptionTruth:
    chosen = scoring.rows(level)
    own_columns = ["region_id"] if level == "region" else ["objects", "labelled_categories"]
    everything = chosen.table(["image", "image_id", "source", "captions", *own_columns])
    table = everything.filter(pc.greater(pc.list_value_length(everything["captions"]), 0))
    if not len(table):
        raise MircapsError("No chosen image has a caption to score against. Run `mircaps caption`, or choose others.")
    left_out[f"rows {LEAKING}"] += chosen.leaking
    left_out["rows left out: no reference caption"] += len(everything) - len(table)
    images, objects = table["image_id"].to_pylist(), []
    if level == "image":
        boxed = pc.struct_field(table["objects"], "category").to_pylist()
        objects = list(zip(boxed, table["labelled_categories"].to_pylist(), strict=True))
    rows = Rows.of_dataset(table["region_id"].to_pylist() if level == "region" else images)
    references, sources = table["captions"].to_pylist(), table["source"].to_pylist()
    return CaptionTruth(rows, references, images, sources, list(chosen.files(table)), objects)


def truth_in_file(file: File) -> CaptionTruth:
    content = read_object(file, CocoCaptions, CAPTIONS_SHAPE)
    if not content.annotations:
        raise MircapsError(f"{file} holds no captions. It should be of the form {CAPTIONS_SHAPE}.")
    references: dict[str, list[str]] = {}
    for annotation in content.annotations:
        references.setdefault(str(annotation.image_id), []).append(annotation.caption)
    listed = {str(image.id): image for image in content.images}
    images = [listed.get(name) or CocoImage(name) for name in references]
    sources = [image.source for image in images]
    return CaptionTruth(Rows.of_coco(images, file), list(references.values()), list(references), sources, [], [])
