"""The study's sample. It is drawn once and kept, so that later changes to the dataset waste nobody's answers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any, Unpack

import msgspec
import numpy as np
import pyarrow as pa

from mircaps_assess.review.answers import LEVELS, QUESTIONS
from mircaps_assess.review.items import NOUNS, Place, StudyItem, candidates_in, items_in
from mircaps_core.arguments import OPTIONS, FilterKeywords, with_keywords
from mircaps_core.boxes import Bbox, bbox_of, box_keys
from mircaps_core.chosen import Filters
from mircaps_core.errors import MircapsError, check_number
from mircaps_core.folder.commit import open_folder
from mircaps_core.folder.in_use import content_digest
from mircaps_core.folder.locks import replace_output
from mircaps_core.folder.ratings import PREFERENCE, ratings_dir, read_ratings
from mircaps_core.folder.store import Folder, Root, digest
from mircaps_core.published import Sha256, SourceName
from mircaps_core.schemas import BBOX

PAPER_PER_SOURCE = 142
DENSEWORLD_PAIRS = 100

# For each source, its items and the state of the source that they were read from.
ItemCache = dict[str, tuple[str, list[StudyItem]]]


class Drawn(msgspec.Struct, frozen=True, array_like=True):
    source: SourceName
    sha256: Sha256
    bbox: Bbox | None


class StudySample(msgspec.Struct, frozen=True, omit_defaults=True):
    """A file in `ratings/`. `drawn` is in the order of rating, and `sources` are those that it was drawn from."""

    seed: int
    per_source: Annotated[int, msgspec.Meta(ge=1)]
    sources: list[SourceName]
    drawn: list[Drawn]
    # The two caption sets of a pairwise study.
    compare: tuple[str, str] | None = None
    # The other filters that it was drawn with, by keyword. Those on captions also choose what raters see.
    lists: dict[str, tuple[str, ...]] = {}
    min_score: float | None = None
    caption_set: str | None = None

    @property
    def questions(self) -> Sequence[int]:
        return [PREFERENCE] if self.compare else range(1, len(QUESTIONS) + 1)

    @property
    def filters(self) -> Filters:
        given: dict[str, Any] = {name: values for name, values in self.lists.items() if name in OPTIONS}
        return Filters(**given).but(min_score=self.min_score, caption_set=self.caption_set)

    @property
    def sets(self) -> Sequence[str | None]:
        """Whose captions are rated. None is those that the rows show."""
        return self.compare or [self.caption_set]

    def holds(self, other: "StudySample") -> bool:
        """Whether the other study is this one, or a part of it."""

        def shown(sample: StudySample) -> object:
            return set(sample.sets), sample.min_score, sample.lists.get("aspects"), sample.lists.get("origin")

        return shown(self) == shown(other) and self.places >= other.places

    @property
    def places(self) -> set[Place]:
        return {(each.sha256, each.bbox) for each in self.drawn}


@dataclass(frozen=True)
class Study:
    folder: Folder
    sample: StudySample
    items: list[StudyItem]
    cache: ItemCache = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def of(cls, folder: Folder, sample: StudySample, cache: ItemCache | None = None) -> "Study":
        cache = dict(cache or {})
        return cls(folder, sample, _items_of(folder, sample, cache), cache)

    def summary(self) -> list[str]:
        """The sample's size, and whatever makes it other than what was asked for."""
        sample, lines = self.sample, []
        if sample.compare:
            lines.append(f"Comparing {' with '.join(sample.compare)}, where both have captions and they differ.")
        if options := sample.filters.options():
            lines.append(f"Drawn with {' '.join(options)}.")
        for level, noun in NOUNS.items():
            own = [each.source for each in sample.drawn if (each.bbox is None) == (level == "image")]
            if sources := set(own):
                each = len(own) // len(sources)
                where = f"each of {len(sources)} sources" if len(sources) > 1 else own[0]
                short = f" (the smallest has no more; {sample.per_source:,} were asked for)"
                lines.append(f"{noun.capitalize()}: {each:,} from {where}")
                lines[-1] += short * (each < sample.per_source and len(sources) > 1) + f", seed {sample.seed}."
            if without := sorted(set(sample.sources) - sources):
                lines.append(f"Without captioned {noun} when the sample was drawn: {', '.join(without)}.")
        if absent := len(sample.drawn) - len(self.items):
            lines.append(f"Drawn, but not in this folder with captions: {absent:,}.")
        if outside := sorted(self.folder.manifest.sources.keys() - set(sample.sources)):
            lines.append(f"Sources outside the study: {', '.join(outside)}. To include them, give --redraw.")
        return lines

    def as_it_is_now(self) -> "Study":
        """After changes to the dataset, or a new draw."""
        folder = open_folder(self.folder.root)
        sample = read_sample(folder, self.sample.compare) or self.sample
        return Study.of(folder, sample, self.cache)


@with_keywords
def open_study(
    root: Root = None,
    *,
    seed: int | None = None,
    per_source: int | None = None,
    compare: Sequence[str] | None = None,
    redraw: bool = False,
    **chosen: Unpack[FilterKeywords],
) -> Study:
    """The folder's study. Its sample is drawn if there is none, or if an argument asks for another.

    A sample that people have begun to rate is replaced only with `redraw`.
    Drawing anew deletes no rating: each counts again whenever its image or crop is in the sample.

    Args:
        root: The dataset folder; by default `MIRCAPS_ROOT`, or `./mircaps`.
        seed: Chooses the sample. At first 0, later the study's.
        per_source: Images from each source, and as many crops. At first 142, or 100 with `compare`; later the
            study's. If a source has fewer, every source gives that many.
        compare: Two caption sets, or one and `imported`. Raters then choose between them. Each pair has its own study.
        redraw: Draw from the folder as it is now, with only the filters that are given now.
    """
    check_number("--per-source", per_source, least=1)
    folder, filters = open_folder(root), Filters(root, **chosen)
    pair = _pair(compare, filters)
    for name in filters.sources or ():
        folder.source(name)
    if kept := read_sample(folder, pair):
        seed, per_source = kept.seed if seed is None else seed, per_source or kept.per_source
        before = kept.filters.but(sources=kept.sources).keywords
        same = (seed, per_source) == (kept.seed, kept.per_source) and filters.keywords.items() <= before.items()
        if not redraw:
            if same and (study := Study.of(folder, kept)).items:
                return study
            if is_under_way(folder, kept):
                raise MircapsError(_why_kept(folder, kept, same=same))
            present = [name for name in kept.sources if name in folder.manifest.sources]
            filters = kept.filters.but(root, sources=present or None).but(**filters.keywords)
    sample = _draw(folder, seed or 0, per_source or (DENSEWORLD_PAIRS if pair else PAPER_PER_SOURCE), filters, pair)
    write_sample(folder, sample)
    return Study.of(folder, sample)


def sample_path(folder: Folder, compare: tuple[str, str] | None) -> Path:
    return ratings_dir(folder) / (f"comparison-{digest(sorted(compare))}.json" if compare else "sample.json")


def read_sample(folder: Folder, compare: tuple[str, str] | None) -> StudySample | None:
    path = sample_path(folder, compare)
    try:
        # Results are of the set that is named first, whichever that was when the sample was drawn.
        return msgspec.structs.replace(msgspec.json.decode(path.read_bytes(), type=StudySample), compare=compare)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise MircapsError(f"{path} is damaged ({error}). Delete it, and give the study's seed again.") from None


def write_sample(folder: Folder, sample: StudySample) -> None:
    replace_output(sample_path(folder, sample.compare), [msgspec.json.encode(sample), b"\n"])


def is_under_way(folder: Folder, sample: StudySample) -> bool:
    """Whether a person has rated any of it."""
    places, questions = sample.places, sample.questions
    given = (each.rated for each in read_ratings(folder) if not each.by_model and each.question in questions)
    return any((rated.sha256, rated.bbox) in places for rated in given)


def _items_of(folder: Folder, sample: StudySample, cache: ItemCache) -> list[StudyItem]:
    """What the folder holds of the sample. An image counts under whatever name and source it has now."""
    wanted = {(each.sha256, each.bbox): each.source for each in sample.drawn}
    sets = [folder.manifest.caption_sets.get(name) for name in sample.sets if name]
    found: dict[Place, StudyItem] = {}
    for source in sorted(folder.manifest.sources):
        state = digest(content_digest(folder, source), sample, sets)
        if source not in cache or cache[source][0] != state:
            cache[source] = state, items_in(folder, source, wanted.keys(), sample.sets, sample.filters)
        for item in cache[source][1]:
            place = item.rated.sha256, item.rated.bbox
            # Where two sources have the image, the captions of the one that it was drawn from are rated.
            if place not in found or source == wanted[place] != found[place].source:
                found[place] = item
    return [found[place] for place in wanted if place in found]


def _pair(compare: Sequence[str] | None, filters: Filters) -> tuple[str, str] | None:
    if compare is None:
        return None
    if isinstance(compare, str) or len(compare) != 2 or compare[0] == compare[1]:
        raise MircapsError("--compare takes two different names: two caption sets, or one and `imported`.")
    if filters.caption_set:
        raise MircapsError("--compare names the caption sets already. Leave --caption-set out.")
    return compare[0], compare[1]


def _why_kept(folder: Folder, kept: StudySample, *, same: bool) -> str:
    sources, other = ", ".join(kept.sources), "For another sample add --redraw, which deletes no rating."
    if same:
        return (
            f"People have rated the present sample, so it was kept, but {folder.root} holds none of it with captions. "
            f"Add its sources again ({sources}). {other}"
        )
    return (
        f"People have rated the present sample (seed {kept.seed}, {kept.per_source} from each of {sources}), so it "
        f"was kept. To go on with it, leave out the sample's options. {other}"
    )


def _draw(folder: Folder, seed: int, per_source: int, filters: Filters, pair: tuple[str, str] | None) -> StudySample:
    """Each source gives those with the lowest hash of the seed and themselves.

    So the sample depends on no name, order or machine, and a larger one holds the smaller.
    """
    opened = [(filters.but(caption_set=name)).open_tables(folder) for name in pair or [None]]
    sources = sorted(set(opened[0].source_names).intersection(*(each.source_names for each in opened)))
    by_level: dict[str, list[list[Drawn]]] = {level: [] for level in LEVELS}
    taken: set[Place] = set()
    for source in sources:
        for level, candidates in candidates_in(opened, source).items():
            own: list[Drawn] = []
            for place in _in_lot_order(candidates, seed, whole_images=level == "image"):
                if place not in taken:
                    taken.add(place)
                    own.append(Drawn(source, *place))
                    if len(own) == per_source:
                        break
            by_level[level] += [own] if own else []
    if not (turns := [own[: min(map(len, lists))] for lists in by_level.values() for own in lists]):
        raise MircapsError(
            f"No chosen image or region has different captions in {pair[0]} and in {pair[1]}. "
            "Write both for the same images, with `mircaps caption`."
            if pair
            else f"{folder.root} has no captions to rate in the chosen sources. "
            "Write some with `mircaps caption`, or bring them with `mircaps add --captions`."
        )
    # The sources take turns, so that a study that is stopped early is balanced too.
    drawn = [each for turn in zip_longest(*turns) for each in turn if each]
    lists = {name: own for name, own in filters.keywords.items() if isinstance(own, tuple) and name != "sources"}
    names = list(filters.sources or sorted(folder.manifest.sources))
    return StudySample(seed, per_source, names, drawn, pair, lists, filters.min_score, filters.caption_set)


def _in_lot_order(candidates: pa.Table, seed: int, *, whole_images: bool) -> Iterator[Place]:
    count = len(candidates)
    order = np.argsort(box_keys(candidates["sha256"], pa.repeat(f"seed {seed}", count), bbox_of(candidates)))
    for start in range(0, count, 1024):
        for row in candidates.take(order[start : start + 1024]).to_pylist():
            x, y, width, height = (row[side] for side in BBOX)
            yield row["sha256"], None if whole_images else (x, y, width, height)
