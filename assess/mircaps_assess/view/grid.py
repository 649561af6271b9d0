"""Which images the filters leave, in which order, and what the grid shows of each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from http import HTTPStatus
from typing import Any

import numpy as np
import pyarrow.compute as pc

from mircaps_assess.view.index import ImageIndex, SearchHits
from mircaps_assess.view.scores import TITLES, Scores
from mircaps_assess.view.server import Query, Refused, parameter
from mircaps_assess.view.words import parse
from mircaps_core.columns import Indices, Mask, numbers, positions, texts

PAGE_SIZE = 60

_BARS = 32
_MOST_BOXES_ON_A_CARD = 60
_LONGEST_SEARCH = 500


@dataclass(frozen=True)
class GridFilters:
    """An image must have one of the chosen values of each facet, a caption that matches, and a score in range."""

    facets: Mapping[str, Sequence[str]] = field(default_factory=dict)
    search: str = ""
    score: str = ""
    low: float | None = None
    high: float | None = None


class Shown:
    def __init__(self, index: ImageIndex, filters: GridFilters) -> None:
        self._index = index
        self._passing = {
            name: index.facets[name].having(wanted, index.count) for name, wanted in filters.facets.items() if wanted
        }
        if len(filters.search) > _LONGEST_SEARCH:
            raise Refused(HTTPStatus.BAD_REQUEST, f"A search may have {_LONGEST_SEARCH} characters. Shorten it.")
        self._matches: SearchHits | None = None
        if filters.search.strip():
            self._passing["search"] = index.named(filters.search)
            if terms := parse(filters.search):
                self._matches = index.matches(terms)
                self._passing["search"] = self._passing["search"] | (self._matches.blocks >= 0)
        self.score = filters.score if filters.score in index.scores else next(iter(index.scores), "")
        self.scores: Scores = index.scores.get(self.score, np.full(index.count, np.nan))
        if self.score and (filters.low, filters.high) != (None, None):
            low, high = (-math.inf if filters.low is None else filters.low), filters.high
            self._passing["score"] = (self.scores >= low) & (self.scores <= (math.inf if high is None else high))

    def chosen(self, ignoring: str = "") -> Mask:
        masks = (mask for name, mask in self._passing.items() if name != ignoring)
        return reduce(np.logical_and, masks, np.ones(self._index.count, bool))

    def in_order(self, order: str) -> Indices:
        index = self._index
        images = index.by_id if order == "id" else index.mixed
        images = images[self.chosen()[images]]
        keys = {"lowest": self.scores, "highest": -self.scores, "objects": -index.object_counts}
        return images[np.argsort(keys[order][images], kind="stable")] if order in keys else images

    def counts(self) -> dict[str, dict[str, int]]:
        """For each value of each facet, how many images the other filters leave."""
        return {name: facet.counts(self.chosen(ignoring=name)) for name, facet in self._index.facets.items()}

    def histogram(self) -> list[int]:
        if not self.score:
            return []
        scores = self.scores[self.chosen(ignoring="score") & np.isfinite(self.scores)]
        return list(np.histogram(scores, _BARS, _span(self.scores))[0].tolist())

    def card(self, image: int) -> dict[str, Any]:
        index = self._index
        row = index.row_of(image)
        (card,) = row.select(["image_id", "width", "height", "captions"]).to_pylist()
        captions = card.pop("captions")
        if self._matches and (block := self._matches.blocks[image]) >= 0:
            captions = [index.blocks[block].content()[0][self._matches.captions[image]].as_py()]
        objects = row["objects"][0]
        bbox = numbers(objects["bbox"].values.flatten()).reshape(-1, 4)
        largest = np.argsort(-bbox[:, 2] * bbox[:, 3])[:_MOST_BOXES_ON_A_CARD]
        categories = positions(objects["category"].values, texts(index.facets["category"].names))
        return {
            **card,
            "split": index.split_of(image),
            "caption": captions[0] if captions else "",
            "objects": len(bbox),
            "boxes": np.column_stack([bbox, categories])[largest].round(1).tolist(),
            "score": float(self.scores[image]),
        }


def outline(index: ImageIndex) -> dict[str, Any]:
    """What the page offers before any filter is set."""
    return {
        "images": index.count,
        "categories": index.facets["category"].names,
        "scores": {name: {"title": TITLES[name], "span": _span(scores)} for name, scores in index.scores.items()},
    }


def grid_page(index: ImageIndex, query: Query) -> dict[str, Any]:
    facets = {name: query.get(name, []) for name in index.facets}
    low, high, page = (_number(query, name) for name in ("low", "high", "page"))
    found = Shown(index, GridFilters(facets, parameter(query, "q"), parameter(query, "score"), low, high))
    images = found.in_order(parameter(query, "order"))
    page = min(max(1, int(page or 1)), max(1, math.ceil(len(images) / PAGE_SIZE)))
    return outline(index) | {
        "total": len(images),
        "page": page,
        "counts": found.counts(),
        "score": found.score,
        "histogram": found.histogram(),
        "terms": [term._asdict() for term in parse(parameter(query, "q"))],
        "cards": [found.card(image) for image in images[(page - 1) * PAGE_SIZE :][:PAGE_SIZE].tolist()],
    }


def path_of(index: ImageIndex, image: int) -> str:
    return str(pc.struct_field(index.row_of(image)["image"], "path")[0].as_py())


def _span(scores: Scores) -> tuple[float, float]:
    low, high = float(np.nanmin(scores)), float(np.nanmax(scores))
    return low, max(high, low + 0.01)


def _number(query: Query, name: str) -> float | None:
    if not (text := parameter(query, name)):
        return None
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise Refused(HTTPStatus.BAD_REQUEST, f"{name} must be a number.")
