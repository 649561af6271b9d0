"""Training examples from the grounded rows, built by the code that shows them to the models in use."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mircaps_build.captioning.recipe import load_recipe
from mircaps_build.grounding.asking import Lexicon
from mircaps_build.grounding.image import GroundingImage, Instance, Views
from mircaps_build.grounding.labellers import MOST_SCENE_OBJECTS, passes_over, regions_of
from mircaps_build.grounding.scenes.prompts import scene_prompt
from mircaps_build.training.examples import CaptionExample, Regions, reading
from mircaps_core.boxes import region_ids
from mircaps_core.chosen import Filters
from mircaps_core.columns import positions, whole
from mircaps_core.errors import MircapsError
from mircaps_core.folder.grounding import GroundedChunk, Grounding
from mircaps_core.folder.in_use import chunks_in_use
from mircaps_core.images.files import FILE_COLUMNS, ImageFile
from mircaps_core.spans import composition_of, marked_text


class GroundedImages:
    """The chosen `grounded` rows, held as Arrow columns and opened one at a time."""

    def __init__(self, chosen: Filters) -> None:
        self._chosen = chosen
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

    def described_by_a_drc(self) -> set[str]:
        """The ids of those regions."""
        grounding, found = Grounding(folder := self._chosen.folder), set[str]()
        for chunk in (each for source in self._chosen.source_names for each in chunks_in_use(folder, source)):
            results = GroundedChunk(grounding, chunk)
            rows = results.rows("descriptions", ["origin", "text"])
            own = pc.and_(pc.starts_with(rows["origin"], "model:drc/"), rows["text"].is_valid())
            found.update(region_ids(results.chunk.boxes.filter(own)).to_pylist())
        return found

    def __iter__(self) -> Iterator[tuple[GroundingImage, dict[str, Any]]]:
        for batch in self._rows.to_batches(1000):
            yield from map(_opened, batch.to_pylist())

    def __getitem__(self, at: int) -> tuple[GroundingImage, dict[str, Any]]:
        return _opened(self._rows.slice(at, 1).to_pylist()[0])


class RegionExamples:
    """One for each group of neighbouring objects that have descriptions. `by_a_drc` are the regions to leave out."""

    def __init__(self, images: GroundedImages, by_a_drc: Collection[str] = ()) -> None:
        self._images, self._by_a_drc, self._lexicon = images, by_a_drc, Lexicon(load_recipe())
        self._places: list[tuple[int, int]] = []
        self.left_out: Counter[str] = Counter()
        for at, (image, row) in enumerate(images):
            passes, own = self._passes(image, row), sum(each in by_a_drc for each in row["objects"]["region_id"])
            self._places += [(at, group) for group in range(len(passes))]
            unused = len(image.items) - sum(map(len, passes))
            self.left_out["of the objects left out: no description"] += unused - own
            self.left_out["of the objects left out: a DRC described them"] += own
        if not self._places:
            raise _nothing_to_learn("description", self.left_out)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, at: int) -> Regions:
        place, group = self._places[at]
        image, row = self._images[place]
        with reading(image.file):
            return regions_of(Views(image), self._passes(image, row)[group], self._lexicon)

    def _passes(self, image: GroundingImage, row: dict[str, Any]) -> list[Sequence[Instance]]:
        named = zip(image.items, row["objects"]["region_id"], strict=True)
        items = (item for item, region_id in named if region_id not in self._by_a_drc)
        return passes_over([item for item in items if item.description and image.shows(item)])


class SceneExamples:
    """One for each scene that stage 3 wrote and that links all its objects."""

    def __init__(self, images: GroundedImages, *, composed: bool) -> None:
        self._images, self._lexicon = images, Lexicon(load_recipe())
        reasons = [_unfit(image, row, composed) for image, row in images]
        self._places = [at for at, reason in enumerate(reasons) if not reason]
        self.left_out = Counter(f"of the scenes left out: {reason}" for reason in reasons if reason)
        if not self._places:
            raise _nothing_to_learn("scene", self.left_out)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, at: int) -> CaptionExample:
        image, row = self._images[self._places[at]]
        numbers = {region_id: number for number, region_id in enumerate(row["objects"]["region_id"], 1)}
        prompt = scene_prompt(image, image.items, self._lexicon, whole=True, as_json=False)
        with reading(image.file):
            marked = Views(image).numbered(image.items, whole=True)
        return CaptionExample(marked, prompt, marked_text(composition_of(row), numbers, brackets=True))


def _opened(row: dict[str, Any]) -> tuple[GroundingImage, dict[str, Any]]:
    objects = zip(*(row["objects"][name] for name in ("category", "bbox", "mask", "description")), strict=True)
    items = [
        Instance(at, category, bbox, mask=mask if mask and mask["counts"] else None, description=description)
        for at, (category, bbox, mask, description) in enumerate(objects)
    ]
    file = ImageFile.of(row["image"]["path"], row)
    return GroundingImage(row["image_id"], "", file, row["width"], row["height"], items=items), row


def _nothing_to_learn(what: str, left_out: Counter[str]) -> MircapsError:
    counts = "".join(f" {count:,} {reason}." for reason, count in (+left_out).items())
    return MircapsError(f"There is no {what} to learn from.{counts} Run `mircaps ground` with a large model.")


def _unfit(image: GroundingImage, row: dict[str, Any], composed: bool) -> str | None:
    if row["method"].startswith("scm"):
        return "an SCM wrote them"
    if row["method"] != "model" and not composed:
        return "rules composed them, wholly or in part (--composed takes those too)"
    if len(image.items) > MOST_SCENE_OBJECTS:
        return f"they have over {MOST_SCENE_OBJECTS} objects"
    linked = {region_id for ids in row["spans"]["region_ids"] for region_id in ids}
    is_whole = linked and linked == set(row["objects"]["region_id"]) and all(map(image.shows, image.items))
    return None if is_whole else "they do not link, or do not show, every object"
