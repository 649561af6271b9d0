"""What the two models are shown, built by the same code in training and in use."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image

from mircaps_build.captioning.recipe import load_recipe
from mircaps_build.grounding.drawing import Views
from mircaps_build.grounding.image import Item, Picture
from mircaps_build.grounding.scenes.prompts import scene_prompt
from mircaps_build.grounding.scenes.writer import neighbourhoods
from mircaps_build.grounding.wording import Lexicon
from mircaps_build.training.examples import Captioned, reading
from mircaps_core import masks
from mircaps_core.boxes import crop_windows
from mircaps_core.chosen import Filters
from mircaps_core.columns import positions, whole
from mircaps_core.errors import MircapsError
from mircaps_core.images.files import FILE_COLUMNS, ImageFile
from mircaps_core.spans import composition_of, marked_text

MOST_REGIONS, MOST_SCENE_OBJECTS = 8, 45


class Regions(NamedTuple):
    """One pass of DRC. The masks have the image's size."""

    image: Image.Image
    names: Sequence[str]
    crops: Sequence[Image.Image]
    masks: Sequence[Image.Image]
    descriptions: Sequence[str]


def passes_over(items: Sequence[Item]) -> list[Sequence[Item]]:
    return list(neighbourhoods(items, MOST_REGIONS)) if items else []


def regions_of(views: Views, items: Sequence[Item], lexicon: Lexicon) -> Regions:
    image = views.whole()
    return Regions(
        image,
        [lexicon.name(item.category) for item in items],
        [views.cut_out(item) for item in items],
        [_mask(item, image.size) for item in items],
        [item.description or "" for item in items],
    )


class GroundedImages:
    """The chosen `grounded` rows, held as Arrow columns and opened one at a time."""

    def __init__(self, chosen: Filters) -> None:
        tables, sources = [], dict[str, pa.Table]()
        for part in chosen.parts(["image_id", "image", "caption", "spans", "objects", "method"]):
            if part.source not in sources:
                sources = {part.source: chosen.folder.table(part.source, "images")}
            images = sources[part.source]
            own = positions(part.rows["image_id"], whole(images["image_id"]))
            rows = part.rows
            for name in FILE_COLUMNS:
                rows = rows.append_column(name, images[name].take(own))
            tables.append(rows)
        if not tables:
            raise MircapsError("No chosen training image is grounded. Run `mircaps ground`, or choose others.")
        self._rows = pa.concat_tables(tables)

    def __iter__(self) -> Iterator[tuple[Picture, dict[str, Any]]]:
        for batch in self._rows.to_batches(1000):
            yield from map(_opened, batch.to_pylist())

    def __getitem__(self, at: int) -> tuple[Picture, dict[str, Any]]:
        return _opened(self._rows.slice(at, 1).to_pylist()[0])


class RegionExamples:
    """One for each group of neighbouring objects that have descriptions."""

    def __init__(self, images: GroundedImages) -> None:
        self._images, self._lexicon = images, Lexicon(load_recipe())
        self._places: list[tuple[int, int]] = []
        self.left_out: Counter[str] = Counter()
        for at, (image, _) in enumerate(images):
            passes = _described(image)
            self._places += [(at, group) for group in range(len(passes))]
            self.left_out["objects were left out: they have no description"] += len(image.items) - sum(map(len, passes))
        if not self._places:
            raise MircapsError("No chosen training object has a description. Run `mircaps ground` first.")

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, at: int) -> Regions:
        row, group = self._places[at]
        image, _ = self._images[row]
        with reading(image.file):
            return regions_of(Views(image), _described(image)[group], self._lexicon)


class SceneExamples:
    """One for each scene that stage 3 wrote and that links all its objects."""

    def __init__(self, images: GroundedImages, *, composed: bool) -> None:
        self._images, self._lexicon = images, Lexicon(load_recipe())
        reasons = [_unfit(image, row, composed) for image, row in images]
        self._places = [at for at, reason in enumerate(reasons) if not reason]
        self.left_out = Counter(f"scenes were left out: {reason}" for reason in reasons if reason)
        if not self._places:
            counts = "".join(f" {count:,} {reason}." for reason, count in self.left_out.items())
            raise MircapsError(f"There is no scene to learn from.{counts} Run `mircaps ground` with a large model.")

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, at: int) -> Captioned:
        image, row = self._images[self._places[at]]
        numbers = {region_id: number for number, region_id in enumerate(row["objects"]["region_id"], 1)}
        prompt = scene_prompt(image, image.items, self._lexicon, whole=True, as_json=False)
        with reading(image.file):
            marked = Views(image).numbered(image.items, whole=True)
        return Captioned(marked, prompt, marked_text(composition_of(row), numbers, brackets=True))


def _opened(row: dict[str, Any]) -> tuple[Picture, dict[str, Any]]:
    objects = zip(*(row["objects"][name] for name in ("category", "bbox", "mask", "description")), strict=True)
    items = [
        Item(at, category, bbox, mask=mask if mask and mask["counts"] else None, description=description)
        for at, (category, bbox, mask, description) in enumerate(objects)
    ]
    file = ImageFile.of(row["image"]["path"], row)
    return Picture(row["image_id"], "", file, row["width"], row["height"], items=items), row


def _described(image: Picture) -> list[Sequence[Item]]:
    return passes_over([item for item in image.items if item.description and image.shows(item)])


def _unfit(image: Picture, row: dict[str, Any], composed: bool) -> str | None:
    if row["method"].startswith("scm"):
        return "an SCM wrote them"
    if row["method"] != "model" and not composed:
        return "rules composed them, wholly or in part (--composed takes those too)"
    if len(image.items) > MOST_SCENE_OBJECTS:
        return f"they have over {MOST_SCENE_OBJECTS} objects"
    linked = {region_id for ids in row["spans"]["region_ids"] for region_id in ids}
    is_whole = linked and linked == set(row["objects"]["region_id"]) and all(map(image.shows, image.items))
    return None if is_whole else "they do not link, or do not show, every object"


def _mask(item: Item, frame: tuple[int, int]) -> Image.Image:
    """Without a mask, the box."""
    shape = Image.new("L", frame)
    if item.mask:
        bounds = masks.bounds(item.mask)
        shape.paste(Image.fromarray(masks.decode_window(item.mask, bounds)), bounds[:2])
    else:
        shape.paste(255, tuple(crop_windows(np.array([item.bbox], np.float64), np.array([frame]))[0].tolist()))
    return shape
