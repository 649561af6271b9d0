"""Training examples, held as Arrow columns and opened one at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
from PIL import Image

from mircaps_core.boxes import Floats, corners_of
from mircaps_core.chosen import Filters, class_names, unlabelled_warnings
from mircaps_core.columns import Indices, positions, python_values, texts
from mircaps_core.conversations import each_caption, prompt_for
from mircaps_core.errors import MircapsError
from mircaps_core.images.files import ImageFile
from mircaps_core.images.reading import BadImage
from mircaps_core.printable import counted
from mircaps_core.schemas import CONFIGS


class CaptionExample(NamedTuple):
    image: Image.Image
    prompt: str
    caption: str


class Regions(NamedTuple):
    """One pass of DRC. The masks have the image's size."""

    image: Image.Image
    names: Sequence[str]
    crops: Sequence[Image.Image]
    masks: Sequence[Image.Image]
    descriptions: Sequence[str]


class Boxed(NamedTuple):
    """`boxes` are centres and sizes, as fractions of the image."""

    image: Image.Image
    classes: Indices
    boxes: Floats


@contextmanager
def reading(file: ImageFile) -> Iterator[None]:
    try:
        yield
    except (OSError, BadImage) as error:
        raise MircapsError(f"{file.path} is missing or damaged. Run `mircaps verify`, then go on.") from error


def open_image(file: ImageFile) -> Image.Image:
    with reading(file):
        return Image.fromarray(file.read())


class CaptionExamples:
    """One for each caption, with the prompts of `mircaps.load_dataset(format="trl")`."""

    def __init__(self, chosen: Filters, prompt: str | None) -> None:
        self._config, self._prompt = chosen.config, prompt
        columns = ["caption"] if CONFIGS[chosen.config].woven else ["captions", "caption_info"]
        rows = chosen.table(["image", "image_id", *columns])
        self._captions, self._owners, self._aspects = each_caption(rows, chosen.config)
        self._files = chosen.files(rows)
        if not len(self):
            raise MircapsError("No chosen training image has a caption. Run `mircaps caption`, or choose others.")

    def __len__(self) -> int:
        return len(self._owners)

    def __getitem__(self, at: int) -> CaptionExample:
        prompt = self._prompt or prompt_for(self._config, self._aspects[at].as_py())
        row = self._owners[at]
        return CaptionExample(open_image(self._files[row]), prompt, self._captions[at].as_py())


class BoxExamples:
    """One for each labelled image, with or without objects."""

    def __init__(self, chosen: Filters, *, model_boxes: bool, classes: list[str] | None = None) -> None:
        """`classes` are another split's, which must hold every category of these boxes."""
        rows, boxes, unlabelled = chosen.labelled_images(model_boxes=model_boxes)
        if not len(boxes.owner):
            raise MircapsError("No chosen training image has a box. Choose other sources, or add --model-boxes.")
        boxed = set(pc.unique(boxes.category).to_pylist())
        labels = zip(rows["source"].to_pylist(), python_values(rows["labelled_categories"]), strict=True)
        label_sets = {(source, tuple(names)) for source, names in labels if names}
        self.classes = classes or class_names(chosen.folder, boxed)
        self.notes = unlabelled_warnings(sorted(label_sets), boxed)
        self.notes += [f"Left out {counted(unlabelled, 'image')} without box labels."] if unlabelled else []
        self._classes = positions(boxes.category, texts(self.classes))
        self._files = chosen.files(rows)
        self._offsets, self._corners = boxes.offsets(len(rows)), corners_of(boxes.bbox)

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, at: int) -> Boxed:
        own = slice(self._offsets[at], self._offsets[at + 1])
        image = open_image(self._files[at])
        # A box ends where the shown image does, and one wholly below that is no target.
        starts, ends = np.hsplit((self._corners[own] / np.tile(image.size, 2)).clip(0, 1), 2)
        shown = (ends > starts).all(axis=1)
        return Boxed(image, self._classes[own][shown], np.hstack([(starts + ends) / 2, ends - starts])[shown])
