"""What a commit added to the rows, changed in them and took out of them, found by comparing the rows themselves."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mircaps_core.boxes import Keys, hashes_of
from mircaps_core.columns import Column, Indices, is_in, joined, numbers, owners_of, whole
from mircaps_core.errors import MircapsError
from mircaps_core.folder.manifest import Manifest, Shard
from mircaps_core.folder.store import Folder
from mircaps_core.parallel import on_threads
from mircaps_core.printable import listed
from mircaps_core.schemas import CONFIGS, IMAGE_FACTS

_PLURALS = {"image": "images", "box": "boxes", "caption": "captions", "region caption": "region captions"}
_PLURALS |= {"mask": "masks", "grounded caption": "grounded captions"}
_ITEMS_AT_ONCE = 2_000_000
_MIX = np.uint64(0x9E3779B97F4A7C15)


@dataclass
class Changes:
    """Counts by kind: `images`, `boxes`, `captions`, `region captions`, `masks` and `grounded captions`."""

    added: dict[str, int] = field(default_factory=dict)
    changed: dict[str, int] = field(default_factory=dict)
    removed: dict[str, int] = field(default_factory=dict)
    # Of the removed region captions: those whose box left, moved far or changed class. They return with the box.
    set_aside: int = 0
    # The images that the takedown list took out.
    excluded: list[str] = field(default_factory=list)
    # Where the label and CSV files are now that someone had changed inside the folder.
    rescued: list[Path] = field(default_factory=list)
    # After a few edits that were only stored: the ids of their images, and `rows_of_images` of those.
    unpacked: tuple[list[str], dict[str, pa.Table]] | None = field(default=None, repr=False, compare=False)

    def __bool__(self) -> bool:
        return bool(self.added or self.changed or self.removed)

    def __str__(self) -> str:
        return self.told()

    def told(self, dry_run: bool = False) -> str:
        verbs = ("Would add", "Would change", "Would take out") if dry_run else ("Added", "Changed", "Took out")
        kinds = zip(verbs, (self.added, self.changed, self.removed), strict=True)
        sentences = [f"{verb} {_listing(counts)}." for verb, counts in kinds if counts]
        if self.set_aside:
            aside = _listing({"region captions": self.set_aside})
            sentences.append(f"Set aside until the box is as it was: {aside}.")
        return " ".join(sentences) or ("No row would change." if dry_run else "No row changed.")


class RowComparison:
    """Takes rows as they were and as they are. Rows that are given on neither side count as unchanged."""

    def __init__(self) -> None:
        # By kind and side: for each item, hashes of its image, of what it belongs to, and of its value.
        self._items: dict[tuple[str, bool], list[NDArray[np.uint64]]] = defaultdict(list)
        self._counts: Counter[tuple[str, bool]] = Counter()
        self._seen: set[Shard] = set()

    def add(self, config: str, rows: pa.Table, *, now: bool) -> None:
        for kind, items in _hashed_items(config, rows):
            self._items[kind, now].append(items)

    def add_both(self, config: str, old: pa.Table, new: pa.Table) -> None:
        """The same images' rows before and after. Only what differs is kept, so a large edit takes little memory."""
        for (kind, before), (_, after) in zip(_hashed_items(config, old), _hashed_items(config, new), strict=True):
            for now, items in zip((False, True), _differing(before, after), strict=True):
                self._items[kind, now].append(items)

    def account_for(self, *shards: Shard) -> None:
        """What differs between these shards has been given to `add`."""
        self._seen.update(shards)

    def add_shards(self, folder: Folder, before: Manifest) -> None:
        """Give every other shard that only one of the two states has."""
        sides = [
            {(source, shard) for config in CONFIGS for source, shard in manifest.shards(config)}
            for manifest in (before, folder.manifest)
        ]
        in_both = {source for source, _ in sides[0]} & {source for source, _ in sides[1]}

        def counted(item: tuple[str, Shard]) -> Counter[tuple[str, bool]]:
            (source, shard), now = item, item in sides[1]
            # Taking a source out is the remedy for its damaged files.
            with suppress(MircapsError, OSError):
                rows = folder.read(shard.file, ["image_id", *CONFIGS[shard.config].compared])
                if source not in in_both:
                    return Counter({(kind, now): len(owners) for kind, owners, _, _ in _items(shard.config, rows)})
                self.add(shard.config, rows, now=now)
            return Counter()

        for counts in on_threads(counted, (item for item in sides[0] ^ sides[1] if item[1] not in self._seen), 1):
            self._counts += counts

    def changes(self) -> Changes:
        added, changed, removed, set_aside = Counter[str](), Counter[str](), Counter[str](), 0
        # Images are compared in parts: the tables for ten million captions at once would take gigabytes.
        parts = 1 + sum(len(items) for own in self._items.values() for items in own) // _ITEMS_AT_ONCE
        for part in range(parts):
            gone = {}
            for kind in _PLURALS.values():
                old, new = _differing(*(_part_of(self._items[kind, now], part, parts) for now in (False, True)))
                subjects, codes = np.unique(np.concatenate([old[:, 1], new[:, 1]]), return_inverse=True)
                left, came = (np.bincount(own, minlength=len(subjects)) for own in np.split(codes, [len(old)]))
                both = int(np.minimum(left, came).sum())
                gone[kind] = old[came[codes[: len(old)]] == 0] if kind != "boxes" else old
                added[kind] += len(new) - both
                changed[kind] += both
                removed[kind] += len(old) - both
            lost = gone["region captions"]
            set_aside += int((is_in(lost[:, 1], gone["boxes"][:, 1]) & ~is_in(lost[:, 0], gone["images"][:, 0])).sum())
        for (kind, now), count in self._counts.items():
            (added if now else removed)[kind] += count
        return Changes(dict(+added), dict(+changed), dict(+removed), set_aside)


def _part_of(pieces: list[NDArray[np.uint64]], part: int, parts: int) -> NDArray[np.uint64]:
    """The items of some images. All of an image's items fall in the same part."""
    return np.concatenate([np.zeros((0, 3), np.uint64), *(items[items[:, 0] % parts == part] for items in pieces)])


def _differing(old: NDArray[np.uint64], new: NDArray[np.uint64]) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
    return old[~is_in(old[:, 2], new[:, 2])], new[~is_in(new[:, 2], old[:, 2])]


def _hashed_items(config: str, rows: pa.Table) -> Iterator[tuple[str, NDArray[np.uint64]]]:
    images = hashes_of(rows["image_id"])
    for kind, owners, subjects, values in _items(config, rows):
        subject = images[owners] if subjects is None else hashes_of(subjects)
        value = np.zeros(len(owners), np.uint64)
        for column in values:
            value = value * _MIX + (column if isinstance(column, np.ndarray) else hashes_of(column))
        yield kind, np.column_stack([images[owners], subject, subject * _MIX + value])


def _items(config: str, rows: pa.Table) -> Iterator[tuple[str, Indices, Column | None, list[Column | Keys]]]:
    """By kind: each item's row, the region that it belongs to if not to the image, and its values."""
    everyone = np.arange(len(rows))
    if not CONFIGS[config].woven:
        owners, captions = owners_of(rows["captions"]), pc.list_flatten(rows["captions"])
        if CONFIGS[config].of_regions:
            yield "region captions", owners, rows["region_id"].take(owners), [captions]
            return
        yield "captions", owners, None, [captions]
    objects = whole(rows["objects"])
    owners = owners_of(objects.field("region_id"))
    flat = {each.name: objects.field(each.name).flatten() for each in objects.type}
    if config == "image":
        # Format 1 has no tags. Its shards are compared in a dry run, and where migrating changes an image.
        tagged = "tags" in flat
        tags, box_tags = (_tags(rows["tags"]), _tags(flat["tags"])) if tagged else (pa.repeat("", len(rows)), "")
        yield "images", everyone, None, [*(rows[name].fill_null("") for name in IMAGE_FACTS), tags]
        sides = numbers(flat["bbox"].flatten()).reshape(-1, 4).view(np.uint64).T
        label = joined(flat["category"], " ", flat["origin"].fill_null(""), " ", box_tags)
        yield "boxes", owners, flat["region_id"], [label, *(side ^ (side >> np.uint64(32)) for side in sides)]
    else:
        yield "grounded captions", everyone, None, [rows["caption"]]
        masked = flat["mask"].is_valid()
        counts = pc.struct_field(flat["mask"].filter(masked), "counts")
        yield "masks", owners[numbers(masked)], flat["region_id"].filter(masked), [counts]


def _tags(column: Column) -> Column:
    return pc.binary_join(column, " ").fill_null("")


def _listing(counts: dict[str, int]) -> str:
    singulars = {plural: singular for singular, plural in _PLURALS.items()}
    return listed([f"{count:,} {singulars[kind] if count == 1 else kind}" for kind, count in counts.items()])
