"""What the grid needs of every image, held in memory as columns. Nothing is written to disk."""

import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from http import HTTPStatus
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mircaps_assess.view.scores import Scores, clip_scores, lowest_scores
from mircaps_assess.view.server import Refused
from mircaps_assess.view.shards import ConfigRows, items_of
from mircaps_assess.view.words import Term, WordIndex
from mircaps_core.columns import Column, Indices, Mask, distinct, numbers, positions, texts, whole
from mircaps_core.errors import MircapsError
from mircaps_core.folder.store import Folder
from mircaps_core.licences import is_open
from mircaps_core.schemas import ROWS, SPLITS
from mircaps_core.selection import COMMERCIAL

_IN_MEMORY = ["image.path", "image_id", "file_name", "width", "height", "captions", "license", "leaks"]
_IN_MEMORY += ["objects.bbox", "objects.category", "caption_info.list.element.score"]


class Facet(NamedTuple):
    """A filter's values. Image `images[i]` has the value `names[codes[i]]`; it may have several, or none."""

    names: list[str]
    images: Indices
    codes: Indices

    def having(self, wanted: Sequence[str], image_count: int) -> Mask:
        chosen = np.zeros(image_count, bool)
        chosen[self.images[np.isin(self.names, wanted)[self.codes]]] = True
        return chosen

    def counts(self, among: Mask) -> dict[str, int]:
        counts = np.bincount(self.codes[among[self.images]], minlength=len(self.names))
        return dict(zip(self.names, counts.tolist(), strict=True))


class CaptionBlock:
    """The captions of one shard. They are read and indexed once, by the first thread that needs them."""

    def __init__(self, read: Callable[[], tuple[pa.Array, Indices]]) -> None:
        self._read, self._lock = read, threading.Lock()
        self._content: tuple[pa.Array, Indices, WordIndex] | None = None

    def content(self) -> tuple[pa.Array, Indices, WordIndex]:
        """The captions, the image of each, and their words."""
        with self._lock:
            if self._content is None:
                captions, images = self._read()
                self._content = captions, images, WordIndex(captions)
            return self._content


class SearchHits(NamedTuple):
    """For each image, the block and the number in it of its first matching caption. The block is -1 without one."""

    blocks: NDArray[np.int32]
    captions: NDArray[np.int32]


class ImageIndex:
    """Images are numbered as the rows of the `image` config."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.configs = {config: ConfigRows(folder, config) for config in ROWS}
        images = self.configs["image"]
        if not images.shards:
            raise MircapsError(f"{folder.root} has no images. Add some with `mircaps add PATH --name NAME`.")
        self._tables = images.read_all(_IN_MEMORY)
        self.images = pa.concat_tables(self._tables)
        self.ids = whole(self.images["image_id"])
        self.count = len(self.ids)
        regions = self._all("region", ["image_id", "caption_info.list.element.score"])
        grounded = self._all("grounded", ["image_id", "method", "objects.mask.list.element.size"])
        # The image of each row of the other two configs.
        self.owners = {"region": positions(regions["image_id"], self.ids)}
        self.owners["grounded"] = positions(grounded["image_id"], self.ids)
        self._composed = numbers(pc.equal(grounded["method"], "composed"))
        categories, of_object = items_of(self.images["objects"], "category")
        self.object_counts = np.bincount(of_object, minlength=self.count)
        self.facets = self._facets(categories, of_object, grounded)
        self.scores = self._scores(regions)
        self.blocks = [
            CaptionBlock(partial(self._captions_in, config, shard))
            for config, rows in self.configs.items()
            for shard in range(len(rows.shards))
        ]

    def number_of(self, image_id: str) -> int:
        if (number := pc.index(self.ids, image_id).as_py()) < 0:
            raise Refused(HTTPStatus.NOT_FOUND, f"The dataset has no image with the id {image_id}.")
        return int(number)

    def row_of(self, image: int) -> pa.Table:
        shard, place = self.configs["image"].locate(image)
        return self._tables[shard].slice(place, 1)

    def split_of(self, image: int) -> str:
        images = self.configs["image"]
        return images.shards[images.locate(image)[0]][1].split

    def matches(self, terms: Sequence[Term]) -> SearchHits:
        found = SearchHits(np.full(self.count, -1, np.int32), np.zeros(self.count, np.int32))
        # Backwards, because the last assignment wins.
        for number, block in reversed(list(enumerate(self.blocks))):
            _, images, words = block.content()
            captions = words.matching(terms)[::-1]
            found.blocks[images[captions]], found.captions[images[captions]] = number, captions
        return found

    def named(self, text: str) -> Mask:
        """The images with this file name, or, if it has a `/`, whose id or region id starts like this."""
        text = text.strip()
        if "/" not in text:
            return numbers(pc.or_(pc.equal(self.images["file_name"], text), pc.ends_with(self.ids, f"/{text}")))
        return numbers(pc.or_(pc.starts_with(self.ids, text), pc.equal(self.ids, text.rpartition("#")[0])))

    @cached_property
    def mixed(self) -> Indices:
        """A fixed order in which the sources are mixed."""
        return np.random.default_rng(0).permutation(self.count)

    @cached_property
    def by_id(self) -> Indices:
        return numbers(pc.sort_indices(self.ids)).astype(np.int64)

    def _all(self, config: str, columns: list[str]) -> pa.Table:
        tables = self.configs[config].read_all(columns)
        return pa.concat_tables(tables) if tables else ROWS[config].empty_table()

    def _facets(self, categories: Column, of_object: Indices, grounded: pa.Table) -> dict[str, Facet]:
        images, everyone = self.configs["image"], np.arange(self.count)
        shard_of = np.repeat(np.arange(len(images.shards)), np.diff(images.starts))

        def by_shard(values: list[str], key: Callable[[str], int | str] = str) -> Facet:
            names = sorted(set(values), key=key)
            return Facet(names, everyone, positions(texts(values), texts(names))[shard_of])

        names, codes = distinct(categories)
        pairs = numbers(pc.unique(pa.array(of_object * len(names) + codes)))
        category = Facet(names, *np.divmod(pairs, max(1, len(names))))
        names, codes = distinct(self.images["license"])
        licences = {name: codes == code for code, name in sorted(enumerate(names), key=lambda pair: pair[1])}
        masks, masked = items_of(grounded["objects"], "mask")
        captioned = numbers(pc.list_value_length(self.images["captions"])) > 0
        contents = {
            "masks": self._any(self.owners["grounded"][masked[numbers(masks.is_valid())]]),
            "region captions": self._any(self.owners["region"]),
            "no caption": ~captioned,
            "no box": self.object_counts == 0,
            "a near-duplicate in train": numbers(self.images["leaks"]),
        }
        return {
            "source": by_shard([source for source, _ in images.shards]),
            "split": by_shard([shard.split for _, shard in images.shards], SPLITS.index),
            "category": category,
            "domain": by_shard([self.folder.source(source).domain for source, _ in images.shards]),
            "license": _facet_of({COMMERCIAL: np.array(list(map(is_open, names)))[codes], **licences}),
            "has": _facet_of(contents),
        }

    def _any(self, images: Indices) -> Mask:
        return np.bincount(images, minlength=self.count) > 0

    def _scores(self, regions: pa.Table) -> dict[str, Scores]:
        own, of_image = items_of(self.images["caption_info"])
        of_regions, of_region = items_of(regions["caption_info"])
        values = np.concatenate([numbers(info.field("score")) for info in (own, of_regions)])
        stored = lowest_scores(values, np.concatenate([of_image, self.owners["region"][of_region]]), self.count)
        kinds = {"clip": clip_scores(self.folder, self.ids), "caption": stored}
        return {name: scores for name, scores in kinds.items() if scores is not None and np.isfinite(scores).any()}

    def _captions_in(self, config: str, shard: int) -> tuple[pa.Array, Indices]:
        """What is searched of one shard, and the image of each text."""
        rows = self.configs[config]
        start, end = rows.starts[shard : shard + 2]
        if config == "image":
            captions, places = items_of(self._tables[shard]["captions"])
            return captions, places + start
        if config == "region":
            captions, places = items_of(rows.read(shard, ["captions"])["captions"])
        else:
            captions, places = items_of(rows.read(shard, ["objects.description"])["objects"], "description")
            captions, places = captions.drop_null(), places[numbers(captions.is_valid())]
            # A composed caption only repeats the others.
            if len(written := np.flatnonzero(~self._composed[start:end])):
                scenes = whole(rows.read(shard, ["caption"])["caption"].take(written))
                captions, places = pa.concat_arrays([captions, scenes]), np.concatenate([places, written])
        return captions, self.owners[config][places + start]


def _facet_of(having: dict[str, Mask]) -> Facet:
    found = {name: np.flatnonzero(mask) for name, mask in having.items() if mask.any()}
    codes = np.repeat(np.arange(len(found)), [len(images) for images in found.values()])
    return Facet(list(found), np.concatenate([np.empty(0, np.int64), *found.values()]), codes)
