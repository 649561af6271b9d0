"""The study's sample. It is drawn once and kept, so that later changes to the dataset waste nobody's answers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Annotated

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_assess.review.answers import LEVELS
from mircaps_assess.view.shards import ConfigRows
from mircaps_core.arguments import one_or_many
from mircaps_core.boxes import Floats, Keys, box_keys
from mircaps_core.columns import is_in, numbers, positions, texts, whole
from mircaps_core.errors import MircapsError, check_number
from mircaps_core.folder.commit import open_folder
from mircaps_core.folder.locks import replace_output
from mircaps_core.folder.ratings import Bbox, Rated, ratings_dir, read_ratings
from mircaps_core.folder.store import Folder, Root, digest
from mircaps_core.images.files import FILE_COLUMNS, ImageFile
from mircaps_core.published import Sha256, SourceName
from mircaps_core.selection import Names

PAPER_PER_SOURCE = 142

_NOUNS = {"image": "images", "region": "crops"}


class Drawn(msgspec.Struct, frozen=True, array_like=True):
    source: SourceName
    sha256: Sha256
    bbox: Bbox | None


class Sample(msgspec.Struct, frozen=True):
    """`ratings/sample.json`. `drawn` is in the order of rating, and `sources` are those that it was drawn from."""

    seed: int
    per_source: Annotated[int, msgspec.Meta(ge=1)]
    sources: list[SourceName]
    drawn: list[Drawn]


@dataclass(frozen=True)
class Item:
    """An image or crop of the sample, as the dataset has it now. `id` is its image id or region id."""

    rated: Rated
    level: str
    source: str
    id: str
    file: ImageFile
    captions: list[str]

    @property
    def path(self) -> str:
        return str(self.file.path)


@dataclass(frozen=True)
class Study:
    folder: Folder
    sample: Sample
    items: list[Item]

    def summary(self) -> list[str]:
        """The sample's size, and whatever makes it other than what was asked for."""
        sample, lines = self.sample, []
        for level, noun in _NOUNS.items():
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
            lines.append(f"Sources outside the study: {', '.join(outside)}. To take them in, give --redraw.")
        return lines


def open_study(
    root: Root = None,
    *,
    seed: int | None = None,
    per_source: int | None = None,
    sources: Names = None,
    redraw: bool = False,
) -> Study:
    """The folder's study. Its sample is drawn if there is none, or if an argument asks for another.

    A sample that people have begun to rate is replaced only with `redraw`.
    Drawing anew deletes no rating: each counts again whenever its image or crop is in the sample.

    Args:
        root: The dataset folder; by default `MIRCAPS_ROOT`, or `./mircaps`.
        seed: Chooses the sample. At first 0, later the study's.
        per_source: Images from each source, and as many crops. At first 142, later the study's. If a source has
            fewer, every source gives that many.
        sources: The sources to draw from. At first all, later the study's.
        redraw: Draw from the folder as it is now; from all of its sources, unless `sources` are given.
    """
    check_number("--per-source", per_source, least=1)
    folder = open_folder(root)
    names = None if sources is None else sorted(set(one_or_many(sources)))
    for name in names or ():
        folder.source(name)
    if kept := read_sample(folder):
        seed, per_source = kept.seed if seed is None else seed, per_source or kept.per_source
        if not redraw and (seed, per_source, names or kept.sources) == (kept.seed, kept.per_source, kept.sources):
            if items := items_of(folder, kept):
                return Study(folder, kept, items)
            if is_under_way(folder, kept):
                raise MircapsError(
                    f"People have rated the present sample, so it was kept, but {folder.root} holds none of it with "
                    f"captions. Add its sources again ({', '.join(kept.sources)}). For another sample give --redraw, "
                    "which deletes no rating."
                )
        elif not redraw:
            if is_under_way(folder, kept):
                raise MircapsError(
                    f"People have rated the present sample (seed {kept.seed}, {kept.per_source} from each of "
                    f"{', '.join(kept.sources)}), so it was kept. To go on with it, leave out the sample's options. "
                    "For another sample add --redraw, which deletes no rating."
                )
            names = names or [name for name in kept.sources if name in folder.manifest.sources]
    sample = _draw(folder, seed or 0, per_source or PAPER_PER_SOURCE, names or sorted(folder.manifest.sources))
    write_sample(folder, sample)
    return Study(folder, sample, items_of(folder, sample))


def read_sample(folder: Folder) -> Sample | None:
    path = ratings_dir(folder) / "sample.json"
    try:
        return msgspec.json.decode(path.read_bytes(), type=Sample)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise MircapsError(f"{path} is damaged ({error}). Delete it, and give the study's seed again.") from None


def is_under_way(folder: Folder, sample: Sample) -> bool:
    """Whether a person has rated any of it."""
    drawn = {(each.sha256, each.bbox) for each in sample.drawn}
    return any((each.rated.sha256, each.rated.bbox) in drawn for each in read_ratings(folder) if not each.by_model)


def write_sample(folder: Folder, sample: Sample) -> None:
    replace_output(ratings_dir(folder) / "sample.json", [msgspec.json.encode(sample), b"\n"])


def items_of(folder: Folder, sample: Sample) -> list[Item]:
    """What the folder holds of the sample. An image counts under whatever name and source it has now."""
    found: dict[tuple[str, Bbox | None], Item] = {}
    wanted = {(each.sha256, each.bbox): each.source for each in sample.drawn}
    for level in LEVELS:
        rows, hashes = ConfigRows(folder, level), texts([each.sha256 for each in sample.drawn])
        for source in sorted(folder.manifest.sources):
            candidates = _captioned(folder, rows, level, source, hashes)
            places = {row["row"]: row for row in candidates.to_pylist() if _key(row) in wanted}
            columns = ["image.path", "captions", "image_id" if level == "image" else "region_id"]
            for place, row in zip(places.values(), rows.rows(places, columns), strict=True):
                key = _key(place)
                # Where two sources have the image, the captions of the one that it was drawn from are rated.
                if key not in found or source == wanted[key] != found[key].source:
                    rated = Rated(*key, digest(sorted(row["captions"])))
                    path = row["image"]["path"]
                    file = ImageFile.of(path, place) if level == "image" else ImageFile(path)
                    found[key] = Item(rated, level, source, row[columns[2]], file, row["captions"])
    return [found[key] for key in wanted if key in found]


def _key(row: dict[str, str | Sequence[float] | None]) -> tuple[str, Bbox | None]:
    return msgspec.convert((row["sha256"], row["bbox"]), tuple[str, Bbox | None])


def _captioned(folder: Folder, rows: ConfigRows, level: str, source: str, only: pa.Array | None = None) -> pa.Table:
    """`row`, `bbox` and the FILE_COLUMNS of the source's rows that have captions, in `only` these images."""
    images = folder.table(source, "images", ["image_id", *FILE_COLUMNS])
    if only is not None:
        images = images.filter(is_in(images["sha256"], only))
    places, owners, boxes = [np.empty(0, np.int64)], [np.empty(0, np.int64)], []
    for number in (number for number, (name, _) in enumerate(rows.shards) if name == source and len(images)):
        shard = rows.read(number, ["image_id", "bbox" if level == "region" else "caption_info.list.element.score"])
        pictures = positions(shard["image_id"], images["image_id"])
        kept = pictures >= 0
        if level == "region":
            boxes += shard["bbox"].filter(kept).chunks
        else:
            kept &= numbers(pc.list_value_length(shard["caption_info"])) > 0
        places.append(np.flatnonzero(kept) + rows.starts[number])
        owners.append(pictures[kept])
    table = images.take(np.concatenate(owners)).append_column("row", pa.array(np.concatenate(places)))
    return table.append_column("bbox", pa.chunked_array(boxes) if boxes else pa.nulls(len(table)))


def _draw(folder: Folder, seed: int, per_source: int, sources: list[str]) -> Sample:
    """Each source gives those with the lowest hash of the seed and themselves.

    So the sample depends on no name, order or machine, and a larger one holds the smaller.
    """
    turns: list[list[Drawn]] = []
    for level in LEVELS:
        rows, lists = ConfigRows(folder, level), []
        taken: set[tuple[str, Bbox | None]] = set()
        for source in sources:
            own: list[Drawn] = []
            for key in _in_lot_order(_captioned(folder, rows, level, source), seed):
                if key not in taken:
                    taken.add(key)
                    own.append(Drawn(source, *key))
                    if len(own) == per_source:
                        break
            lists += [own] if own else []
        turns += [own[: min(map(len, lists))] for own in lists]
    if not turns:
        raise MircapsError(
            f"{folder.root} has no captions to rate in the chosen sources. "
            "Write some with `mircaps caption`, or bring them with `mircaps add --captions`."
        )
    # The sources take turns, so that a study that is stopped early is balanced too.
    return Sample(seed, per_source, sources, [each for turn in zip_longest(*turns) for each in turn if each])


def _in_lot_order(candidates: pa.Table, seed: int) -> Iterator[tuple[str, Bbox | None]]:
    count = len(candidates)
    if not count:
        return
    whole_images = candidates["bbox"].null_count == count
    bbox: Floats = np.zeros(4 * count) if whole_images else numbers(whole(candidates["bbox"]).flatten())
    lots: Keys = box_keys(candidates["sha256"], pa.repeat(f"seed {seed}", count), bbox.reshape(-1, 4))
    order = np.argsort(lots, kind="stable")
    for start in range(0, count, 1024):
        yield from map(_key, candidates.take(order[start : start + 1024]).to_pylist())
