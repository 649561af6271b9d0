"""Which images or regions the filters leave, and in which order."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, reduce
from http import HTTPStatus

import numpy as np
import pyarrow as pa

from mircaps_assess.view.index import FolderIndex, Place
from mircaps_assess.view.parts import Scores
from mircaps_assess.view.server import Query, Refused, parameter
from mircaps_assess.view.words import Term, WordIndex, parse
from mircaps_core.boxes import region_ids
from mircaps_core.columns import Indices, Mask, texts
from mircaps_core.schemas import SPLITS
from mircaps_core.selection import COMMERCIAL

FACETS = ("source", "split", "category", "tag", "has", "domain", "license")

_BARS = 32
_LONGEST_SEARCH = 500
# These come first in a facet, and the rest by name.
_FIRST = (*SPLITS, COMMERCIAL, "masks", "region captions", "proposed boxes", "edits", "no caption", "no box")


@dataclass(frozen=True)
class GridQuery:
    """An item must have one of the chosen values of each facet, a caption that matches, and a score in range."""

    regions: bool = False
    facets: Mapping[str, Sequence[str]] = field(default_factory=dict)
    search: str = ""
    # Whether the search's last word may be unfinished.
    typing: bool = False
    score: str = ""
    low: float | None = None
    high: float | None = None
    order: str = ""

    @classmethod
    def of(cls, query: Query) -> "GridQuery":
        if len(search := parameter(query, "q")) > _LONGEST_SEARCH:
            raise Refused(HTTPStatus.BAD_REQUEST, f"A search may have {_LONGEST_SEARCH} characters. Shorten it.")
        return cls(
            regions=parameter(query, "of") == "regions",
            facets={name: query[name] for name in FACETS if name in query},
            search=search,
            typing="typing" in query,
            score=parameter(query, "score"),
            low=number_in(query, "low"),
            high=number_in(query, "high"),
            order=parameter(query, "order"),
        )

    @property
    def bounded(self) -> bool:
        return (self.low, self.high) != (None, None)

    @property
    def needs_captions(self) -> bool:
        return bool(self.search.strip()) or "has" in self.facets or self.bounded or self.order in ("lowest", "highest")


class Shown:
    """The answer to a query. Its items are images, or regions."""

    def __init__(self, index: FolderIndex, query: GridQuery) -> None:
        self.index, self.query, self.regions = index, query, query.regions
        self.has_captions = query.needs_captions or not index.unread
        self.alive = index.alive_regions if self.regions else index.alive
        # A region has its image's source, split and so on.
        self._own = dict(index.region_values if self.regions else index.image_values)
        self._inherited = {name: values for name, values in index.image_values.items() if name not in self._own}
        kinds = index.score_kinds if self.has_captions else []
        if self.has_captions:
            self._own["has"] = index.region_has if self.regions else index.image_has
        self.all_scores = {kind: index.scores(kind, regions=self.regions) for kind in kinds}
        self.all_scores = {kind: scores for kind, scores in self.all_scores.items() if np.isfinite(scores).any()}
        self.score = query.score if query.score in self.all_scores else next(iter(self.all_scores), "")
        self.scores: Scores = self.all_scores.get(self.score, np.full(len(self.alive), np.nan, np.float32))
        self.terms: tuple[Term, ...] = ()
        # The one image or region whose whole id was searched for.
        self.exact: Place | None = None
        self._passing = {name: self._having(name, wanted) for name, wanted in query.facets.items() if wanted}
        if query.search.strip():
            self._passing["search"] = self._searched(query.search)
        if query.bounded:
            low, high = -math.inf if query.low is None else query.low, math.inf if query.high is None else query.high
            with np.errstate(over="ignore"):
                self._passing["score"] = (self.scores >= np.float32(low)) & (self.scores <= np.float32(high))

    @cached_property
    def chosen(self) -> Mask:
        return reduce(np.logical_and, self._passing.values(), self.alive)

    @cached_property
    def total(self) -> int:
        return int(np.count_nonzero(self.chosen))

    @property
    def leaks(self) -> int:
        """How many of the chosen items are held out, and have a near-duplicate in train."""
        return int(np.count_nonzero(self.chosen & self._per_item(self.index.joined(lambda part: part.leaks, bool))))

    @property
    def digest(self) -> str:
        """Changes with which items are chosen."""
        keys = self.index.region_keys if self.regions else self.index.keys
        return f"{self.total}-{keys.sum(where=self.chosen):x}"

    def in_order(self, start: int, end: int) -> Indices:
        """The items at these places. Only they are sorted."""
        if start >= (end := min(end, self.total)):
            return np.zeros(0, np.int64)
        keys = self._sort_keys()
        own = keys if self.total == len(keys) else keys[self.chosen]
        # One at a time, NumPy selects with vector instructions.
        least, most = (np.partition(own, place)[place] for place in (start, end - 1))
        near, before = np.flatnonzero((least <= keys) & (keys <= most) & self.chosen), np.count_nonzero(own < least)
        return near[np.argsort(keys[near], kind="stable")][start - before : end - before]

    def ids(self) -> list[str]:
        index, images = self.index, np.arange(len(self.index.keys))
        ids = index.ids.take(self._per_item(images)[self.chosen])
        if self.regions:
            ids = region_ids(pa.table({"image_id": ids, "box": index.region_keys[self.chosen]}))
        return sorted(ids.to_pylist())

    def values_of(self, item: int) -> dict[str, list[str]]:
        """An item's values in each facet."""
        image = int(np.searchsorted(self.index.first_object, item, "right")) - 1 if self.regions else item
        found = {}
        for name in self._facets:
            (codes, owners), owner = (self._own[name], item) if name in self._own else (self._inherited[name], image)
            found[name] = sorted(
                self.index.codes.names[code] for code in codes[[owner] if owners is None else owners == owner]
            )
        return found

    def counts(self) -> dict[str, dict[str, int]]:
        """For each value of each facet, how many items the other filters leave."""
        counts = {}
        for name in self._facets:
            # Listed by image, which is quicker than by region.
            listed = self._own["has"] if name == "has" else self.index.image_values[name]
            alive = self.alive if name == "has" else self.index.alive
            names = self._named(np.bincount(listed.codes[alive if listed.owners is None else alive[listed.owners]]))
            ordered = sorted(names, key=lambda value: (_FIRST.index(value) if value in _FIRST else len(_FIRST), value))
            counts[name] = dict.fromkeys(ordered, 0) | self._counted(name, self._ignoring(name))
        return counts

    def histogram(self) -> list[int]:
        if not self.score:
            return []
        scores, counts = np.unique(self.scores[self._ignoring("score") & np.isfinite(self.scores)], return_counts=True)
        bars, _ = np.histogram(scores.astype(np.float64).round(2), _BARS, span_of(self.scores), weights=counts)
        return list(bars.tolist())

    @property
    def _facets(self) -> list[str]:
        return [name for name in FACETS if name in self._own or name in self._inherited]

    def _per_item(self, of_images: np.ndarray) -> np.ndarray:
        return np.repeat(of_images, self.index.object_counts) if self.regions else of_images

    def _ignoring(self, name: str) -> Mask:
        if name not in self._passing:
            return self.chosen
        return reduce(np.logical_and, (mask for other, mask in self._passing.items() if other != name), self.alive)

    def _having(self, name: str, wanted: Sequence[str]) -> Mask:
        codes = self.index.codes.known(wanted)
        if name in self._own:
            return self._own[name].having(codes, len(self.alive))
        return self._per_item(self._inherited[name].having(codes, len(self.index.alive)))

    def _counted(self, name: str, among: Mask) -> dict[str, int]:
        if name in self._own:
            codes, owners = self._own[name]
            return self._named(np.bincount(codes[among if owners is None else among[owners]]))
        codes, owners = self._inherited[name]
        weights = self._chosen_per_image if among is self.chosen else self._per_image(among)
        return self._named(np.bincount(codes, weights if owners is None else weights[owners]))

    def _named(self, counts: np.ndarray) -> dict[str, int]:
        return {self.index.codes.names[code]: int(counts[code]) for code in np.flatnonzero(counts)}

    def _per_image(self, regions: Mask) -> Indices:
        sums = np.add.reduceat(np.append(regions, False), self.index.first_object, dtype=np.int32)[:-1]
        return np.where(self.index.object_counts > 0, sums, 0)

    @cached_property
    def _chosen_per_image(self) -> Indices:
        return self._per_image(self.chosen)

    def _searched(self, search: str) -> Mask:
        index, text = self.index, search.strip()
        with suppress(Refused):
            self.exact = index.find(text)
            part, image, region = self.exact
            at = index.parts.index(part)
            if self.regions and region is not None:
                return _only(int(index.first_region[at]) + region, len(self.alive))
            return self._per_item(_only(int(index.first_image[at]) + image, len(index.alive)))
        found: Mask = self._per_item(index.named(text)).copy()
        if not (terms := parse(search)):
            return found
        categories = _index_of(*index.categories)
        # A word that is whole already stays so: `cat` does not bring "catcher" while the cursor is behind it.
        indexes = (categories, *(each.words for each in index.captions))
        if self.query.typing and not any(words.has(terms[-1].words[-1]) for words in indexes):
            terms = parse(search, prefix=True)
        self.terms = terms
        found |= index.joined(lambda part: index.captions_of(part).hits(terms, regions=self.regions), bool)
        if classes := [index.categories[at] for at in np.flatnonzero(categories.matching(terms))]:
            found |= self._having("category", classes)
        return found

    def _sort_keys(self) -> np.ndarray:
        """Ties go by the image's hash, so that an item keeps its place when others come and go."""
        index, order = self.index, self.query.order
        ties = self._per_item((index.keys >> np.uint64(32)).astype(np.uint32))
        if order == "id":
            first = self._per_item(index.ranks_by_id)
        elif order == "objects":
            first = -self._per_item(index.object_counts)
        elif order in ("lowest", "highest"):
            hundredths = self.scores * (100 if order == "lowest" else -100)
            first = np.fmin(hundredths.round(), 1e9).clip(-1e9)  # NaN comes last
        elif order in ("smallest", "largest") and self.regions:
            areas = index.joined(lambda part: part.bbox[:, 2] * part.bbox[:, 3], np.float32).clip(0, 1e9)
            first = areas if order == "smallest" else -areas
        else:
            return ties
        keys = first.astype(np.int64)
        keys <<= 32
        keys |= ties
        return keys


@lru_cache(1)
def _index_of(*names: str) -> WordIndex:
    return WordIndex(texts(names))


def _only(item: int, count: int) -> Mask:
    mask = np.zeros(count, bool)
    mask[item] = True
    return mask


def span_of(scores: Scores) -> tuple[float, float]:
    low, high = (round(float(end(scores)), 2) for end in (np.nanmin, np.nanmax))
    return low, max(high, low + 0.01)


def number_in(query: Query, name: str) -> float | None:
    if not (text := parameter(query, name)):
        return None
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise Refused(HTTPStatus.BAD_REQUEST, f"{name} must be a number.")
