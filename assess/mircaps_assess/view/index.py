"""All parts as one: the folder at one moment, as the grid needs it."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from http import HTTPStatus
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_assess.clip.stored import stored_scores
from mircaps_assess.view.parts import Codes, IndexPart, Numbers, PartCaptions, Scores, Values
from mircaps_assess.view.rows import MemoryRows
from mircaps_assess.view.server import Refused
from mircaps_core.boxes import Keys, hashes_of
from mircaps_core.chosen import Filters
from mircaps_core.columns import Column, Indices, Mask, is_in, numbers, positions, sorted_positions, texts, whole
from mircaps_core.folder.duplicates import duplicate_pairs
from mircaps_core.folder.restrictions import are_restricted
from mircaps_core.folder.store import Folder
from mircaps_core.schemas import ROWS, TABLES
from mircaps_core.selection import COMMERCIAL, IdList

SCORE_TITLES = {"clip": "CLIPScore", "caption": "Caption score"}
# The page's facets that commands have too, with their keywords.
KEYWORDS = {
    "source": "sources",
    "split": "split",
    "category": "categories",
    "tag": "tags",
    "domain": "domain",
    "license": "license",
}

# A request waits for the captions of this many images and objects. With more unread, it does without if it can.
_QUICKLY_READ = 60_000
_REGION_ID = re.compile(r"(.+)#([0-9a-f]{16})", re.DOTALL)


class Place(NamedTuple):
    """An image, or a region of it, by its numbers in its part."""

    part: IndexPart
    image: int
    region: int | None = None


class ImageContents:
    """What is known of images by their hashes: near-duplicates, who may pass them on, and CLIPScores."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.scores = stored_scores(folder)
        self._open = WeakKeyDictionary[IndexPart, Mask]()

    @cached_property
    def _images(self) -> pa.Table:
        columns = ["image_id", "sha256"]
        tables = (self._folder.table(source, "images", columns) for source in self._folder.manifest.sources)
        return pa.concat_tables([TABLES["images"].empty_table().select(columns), *tables])

    @cached_property
    def _pairs(self) -> tuple[Column, Column]:
        one, other = duplicate_pairs(self._folder).columns
        return pa.chunked_array([*one.chunks, *other.chunks], pa.string()), pa.chunked_array(
            [*other.chunks, *one.chunks], pa.string()
        )

    @cached_property
    def duplicated(self) -> Keys:
        """The keys of the images that have a near-duplicate or a copy."""
        hashes, (one, other) = self._images["sha256"], self._pairs
        first = positions(hashes, hashes)
        having = (np.bincount(first, minlength=1)[first] > 1) | is_in(hashes, one.filter(is_in(other, hashes)))
        return hashes_of(self._images["image_id"].filter(having))

    @cached_property
    def _restricted(self) -> Keys:
        ids = self._images["image_id"]
        return np.sort(hashes_of(ids.filter(are_restricted(self._folder, ids))))

    def open_in(self, part: IndexPart) -> Mask:
        """The images that `license="commercial"` keeps. That depends on other sources too, so no part knows it."""
        if part not in self._open:
            self._open[part] = sorted_positions(part.keys, self._restricted) < 0
        return self._open[part]

    def duplicates_of(self, image_id: str) -> list[str]:
        if hashes_of(texts([image_id]))[0] not in self.duplicated:
            return []
        own, (one, other) = self._hashes(texts([image_id])).drop_null(), self._pairs
        alike = pa.chunked_array([*own.chunks, *other.filter(is_in(one, own)).chunks], pa.string())
        ids = self._images["image_id"].filter(is_in(self._images["sha256"], alike))
        return [each for each in ids.to_pylist() if each != image_id]

    def clip_scores(self, image_ids: Column, crops: Column, captions: Column) -> Scores:
        """`captions` has one for each image id, and then one for each crop's path."""
        if self.scores is None:
            return np.full(len(captions), np.nan, np.float32)
        subjects = pa.chunked_array([*self._hashes(image_ids).chunks, whole(crops)], pa.string())
        return self.scores.of(subjects.fill_null(""), captions)

    def _hashes(self, image_ids: Column) -> pa.ChunkedArray:
        # Narrowed first, because a hash table of all ids takes longer to build than to use.
        own = self._images.filter(pc.is_in(self._images["image_id"], pc.unique(image_ids)))
        return own["sha256"].take(pc.index_in(image_ids, own["image_id"]))


class FolderIndex:
    """The folder at one moment. Images, and regions, are numbered through all parts."""

    def __init__(
        self,
        folder: Folder,
        parts: Sequence[IndexPart],
        filters: Filters,
        codes: Codes,
        contents: ImageContents,
        current: Mask | None = None,
    ) -> None:
        """`current` leaves out the images that a later part has as edited."""
        self.folder, self.parts, self.filters, self.codes, self.contents = folder, parts, filters, codes, contents
        self.first_image = np.cumsum([0, *(len(part.ids) for part in parts)])
        self.first_region = np.cumsum([0, *(len(part.bbox) for part in parts)])
        self.keys: Keys = self.joined(lambda part: part.keys, np.uint64)
        self._current = np.ones(len(self.keys), bool) if current is None else current

    def of_images(self, numbers: Indices) -> "FolderIndex":
        """A small index of only these images, for which no other image's captions are read."""
        own = [part.rows.of_image(part.ids[image].as_py()) for part, image, _ in map(self.place, numbers.tolist())]
        tables = {
            config: pa.concat_tables((each[config] for each in own), promote_options="default") for config in ROWS
        }
        splits = [self.codes.names[code] for code in self.image_values["split"].codes[numbers]]
        tables["image"] = (
            tables["image"]
            .select([name for name in tables["image"].column_names if name != "split"])
            .append_column("split", texts(splits))
        )
        listed = IdList(self.filters.ids) if self.filters.ids else None
        part = IndexPart(MemoryRows(tables), self.codes, self.folder, listed)
        return FolderIndex(self.folder, [part], self.filters, self.codes, self.contents)

    @cached_property
    def alive(self) -> Mask:
        """The images that the command chose, as they are now."""
        if not self.filters.keywords:  # then an edit's answer need not wait for the facets
            return self._current
        alive = self._current & self._chosen(self.image_values, len(self.keys))
        if self.filters.ids:
            alive &= self.joined(lambda part: part.listed_images, bool)
        if self.filters.chooses_captions:
            alive &= self.joined(lambda part: self.captions_of(part).captioned_images, bool)
        return alive

    @cached_property
    def alive_regions(self) -> Mask:
        alive = np.repeat(self.alive, self.object_counts) & self._chosen(self.region_values, self.first_region[-1])
        if self.filters.ids:
            alive &= self.joined(lambda part: part.listed_regions, bool)
        if self.filters.chooses_captions:
            alive &= self.captioned_regions
        return alive

    @cached_property
    def captioned_regions(self) -> Mask:
        return self.joined(lambda part: self.captions_of(part).captioned_regions, bool)

    def _chosen(self, facets: Mapping[str, Values], count: int) -> Mask:
        chosen = np.ones(count, bool)
        for name, values in facets.items():
            if wanted := getattr(self.filters, KEYWORDS[name]):
                chosen &= values.having(self.codes.known(wanted), count)
        return chosen

    def joined(self, of_part: Callable[[IndexPart], Any], kind: type) -> np.ndarray:
        return np.concatenate([np.zeros(0, kind), *map(of_part, self.parts)])

    @cached_property
    def ids(self) -> pa.ChunkedArray:
        return pa.chunked_array([part.ids for part in self.parts], pa.string())

    @cached_property
    def region_keys(self) -> Keys:
        return self.joined(lambda part: part.region_keys, np.uint64)

    @cached_property
    def object_counts(self) -> Indices:
        return self.joined(lambda part: part.first_object[1:] - part.first_object[:-1], np.int64)

    @cached_property
    def first_object(self) -> Indices:
        return np.concatenate([[0], np.cumsum(self.object_counts)])

    @cached_property
    def ranks_by_id(self) -> Indices:
        ranks = np.empty(len(self.keys), np.int64)
        ranks[numbers(pc.sort_indices(self.ids.combine_chunks()))] = np.arange(len(ranks))
        return ranks

    @cached_property
    def image_values(self) -> dict[str, Values]:
        pieces = {name: [part.image_values[name] for part in self.parts] for name in KEYWORDS}
        pieces["license"].append(self.codes.flags({COMMERCIAL: self.joined(self.contents.open_in, bool)}))
        return {name: _all(own, np.append(self.first_image[:-1], 0)) for name, own in pieces.items()}

    @cached_property
    def region_values(self) -> dict[str, Values]:
        return {
            name: _all([part.region_values[name] for part in self.parts], self.first_region)
            for name in ("category", "tag")
        }

    @cached_property
    def categories(self) -> list[str]:
        return sorted(
            self.codes.names[code] for code in np.flatnonzero(np.bincount(self.image_values["category"].codes))
        )

    @property
    def unread(self) -> int:
        """How many images and objects have captions that a request should not wait for without need."""
        slots = sum(len(part.ids) + len(part.bbox) for part in self.parts if part.captions is None)
        return slots if slots > _QUICKLY_READ else 0

    def captions_of(self, part: IndexPart) -> PartCaptions:
        return part.read_captions(self.contents.clip_scores if self.contents.scores else None)

    @cached_property
    def captions(self) -> list[PartCaptions]:
        # In step with the thread that reads ahead, so that only one part is in the making.
        for part in self.largest_first:
            self.captions_of(part)
        return list(map(self.captions_of, self.parts))

    @property
    def largest_first(self) -> list[IndexPart]:
        """Reading a part takes several times the memory that it keeps, so the large ones go while there is room."""
        return sorted(self.parts, key=lambda part: -len(part.bbox))

    @cached_property
    def image_has(self) -> Values:
        duplicated = self.codes.flags({"a near-duplicate": is_in(self.keys, self.contents.duplicated)})
        return _all([*(each.image_has for each in self.captions), duplicated], np.append(self.first_image[:-1], 0))

    @cached_property
    def region_has(self) -> Values:
        return _all([each.region_has for each in self.captions], self.first_region)

    def scores(self, kind: str, *, regions: bool) -> Scores:
        """A region's is the lowest among its captions, and an image's the lowest among its own and its regions'."""

        def of_part(part: IndexPart) -> Scores:
            if (lowest := self.captions_of(part).lowest.get(kind)) is None:
                return np.full(len(part.bbox if regions else part.ids), np.nan, np.float32)
            return lowest.of_regions if regions else lowest.of_images

        return self.joined(of_part, np.float32)

    @cached_property
    def score_kinds(self) -> list[str]:
        return [kind for kind in SCORE_TITLES if any(kind in each.lowest for each in self.captions)]

    def place(self, number: int, *, region: bool = False) -> Place:
        firsts = self.first_region if region else self.first_image
        at = int(np.searchsorted(firsts, number, "right")) - 1
        part, own = self.parts[at], number - int(firsts[at])
        return Place(part, part.image_of(own), own) if region else Place(part, own)

    def image_number(self, image_id: str) -> int | None:
        found = np.flatnonzero(self.keys == hashes_of(texts([image_id]))[0])
        return next((number for number in found.tolist() if self.alive[number]), None)

    def find(self, any_id: str) -> Place:
        """An image or a region. For a region that is gone, its image."""
        match = _REGION_ID.fullmatch(any_id)
        if (number := self.image_number(any_id)) is not None:
            return self.place(number)
        if not match or (number := self.image_number(match[1])) is None:
            raise Refused(
                HTTPStatus.NOT_FOUND, f"The dataset has no image with the id {match[1] if match else any_id}."
            )
        part, image, _ = self.place(number)
        found = np.flatnonzero(part.region_keys == np.uint64(int(match[2], 16)))
        return Place(part, image, int(found[0]) if len(found) else None)

    def named(self, text: str) -> Mask:
        """The images with this file name or number, or, if it has a `/`, whose id starts like this."""
        if "/" in text:
            return numbers(pc.starts_with(self.ids, text))
        if text.isascii() and text.isdecimal():
            number = text.lstrip("0") or "0"
            found = numbers(pc.match_substring(self.ids, number))
            found[found] = numbers(pc.match_substring_regex(self.ids.filter(found), rf"/(.*\D)?0*{number}(\D|$)"))
            return found
        file_names = pa.chunked_array([part.file_names for part in self.parts], pa.string())
        return numbers(pc.or_(pc.equal(file_names, text), pc.ends_with(self.ids, f"/{text}")))


def _all(pieces: Sequence[Values], firsts: Indices) -> Values:
    none: Numbers = np.zeros(0, np.int32)
    owners = [
        piece.owners + np.int32(first) for piece, first in zip(pieces, firsts, strict=False) if piece.owners is not None
    ]
    return Values(
        np.concatenate([none, *(piece.codes for piece in pieces)]), np.concatenate(owners) if owners else None
    )
