"""Train, validation and test: about 80/10/10, with related images kept together."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mircaps_core.columns import connected
from mircaps_core.schemas import SPLITS

Pair = tuple[int, int]

_ROBOFLOW_SUFFIX = re.compile(r"(_(?:jpe?g|png|bmp|webp|tiff?|gif))*\.rf\.[0-9a-z]{6,}$")
_VARIANTS = "aug|augmented|augment|flip|flipped|hflip|vflip|rot|rotated|mirrored|copy"
_VARIANT_MARK = re.compile(rf"(?:[ _-]+(?:{_VARIANTS})[ _-]?(?:\d+|\(\d+\))?)+$|^(?:aug|augmented)[_-]")
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:(train(?:ing|val)?|restval)|(val(?:id|idation)?|(?<![^/])dev(?=$|\.arrow|-0))|(test(?:ing|a|b)?))(?![a-z])"
)
# Directories that hold another view of the same scenes, or that say nothing about them.
_NO_PLACE = re.compile(
    rf"(?:{_VARIANTS}|original|raw|rgb|visible|ir|infrared|thermal|depth|left|right|images?|imgs?|frames)\d?"
    r"|(?:train|training|val|valid|validation|test|testing)(?:\d{4})?"
)
_BARE_COUNTER = re.compile(r"(?:frame|image|img|im|pic|photo)?[ _.-]*")
_FRAME = re.compile(r".*(?:frame|[_.-](?:mp4|avi|mov|mkv|webm|mpe?g|m4v|wmv|flv))[ _.-]*")
_CLIP = re.compile(r"(?<![a-z])(?:clip|video|vid|seq|sequence)[ _-]?\d")
# A name that turns up in more places than this is each place's own numbering.
_MOST_PLACES = 3
# One second of video. Frames further apart share a group only when their pixels say so.
_NEIGHBOURING_FRAMES = 30
# A group with more than this many images and over a tenth of its source would swamp a held-out split.
_LARGEST_HELD_OUT_GROUP = 100


class _Name(NamedTuple):
    """`a/img_07_aug2.jpg` has the key `img_07`, in the series `img_`, and is a variant."""

    key: str
    series: str
    number: int | None
    is_variant: bool
    # Its input, and the directories that tell it from others there.
    place: tuple[str, str]


class RelatedNames:
    """What the paths of one source's images say about which belong together. Pairs are positions among the paths."""

    def __init__(self, paths: Sequence[str], inputs: Sequence[str] | None = None) -> None:
        self._names = names = list(map(_name, paths, inputs or [""] * len(paths)))
        self.keys, self.variants = [name.key for name in names], [name.is_variant for name in names]
        counts = Counter(self.keys)
        self._namesakes = [at for at, key in enumerate(self.keys) if counts[key] > 1]
        originals = [names[at] for at in self._namesakes if not names[at].is_variant]
        places = Counter(key for key, _ in {(name.key, name.place) for name in originals})
        # Every clip may have a 0000.jpg, so such names count only within one place.
        self._local = {
            name.series
            for name in originals
            if places[name.key] > 1 and (places[name.key] > _MOST_PLACES or _BARE_COUNTER.fullmatch(name.series))
        }

    def links(self) -> Iterator[Pair]:
        """Variants of one name, and frames of one clip."""
        scoped = ((self.keys[at], self._scope(self._names[at])) for at in self._namesakes)
        yield from ((self._namesakes[first], self._namesakes[other]) for first, other in chained(scoped))
        yield from chained(name.place if _in_a_clip(name.place[1]) else None for name in self._names)
        for series, (earlier, first), (later, second) in self._successive:
            if _in_a_clip(series) or (later - earlier <= _NEIGHBOURING_FRAMES and _counts_frames(series)):
                yield first, second

    def neighbours(self) -> list[Pair]:
        """Images that follow one another in a numbered series, which may or may not be a video's frames."""
        return [(first, second) for _, (_, first), (_, second) in self._successive]

    def _scope(self, name: _Name) -> Hashable:
        return name.place if name.series in self._local else None

    @cached_property
    def _successive(self) -> list[tuple[str, Pair, Pair]]:
        """The series, and the number and position of two images that follow one another in it."""
        numbered = defaultdict(list)
        for image, name in enumerate(self._names):
            if name.number is not None:
                numbered[name.series, self._scope(name)].append((name.number, image))
        return [(series, *pair) for (series, _), members in numbered.items() for pair in pairwise(sorted(members))]


def assign_splits(
    source: str, keys: Sequence[str], hashes: Sequence[str], stored: Sequence[str | None], links: Iterable[Pair]
) -> list[str]:
    """A split for each image of one source. Those that have a `stored` split keep it, and their groups follow.

    `keys` are those of `RelatedNames`, and `links` the pairs that must share a split.
    """
    groups, leaders = defaultdict(list), connected(len(keys), np.array(list(links), np.int64).reshape(-1, 2)).tolist()
    for image, group in enumerate(leaders):
        groups[group].append(image)
    groups_with_key = Counter(key for key, _ in set(zip(keys, leaders, strict=True)))

    splits = [""] * len(keys)
    for members in groups.values():
        if taken := [split for member in members if (split := stored[member])]:
            split = min(taken, key=SPLITS.index)
        elif len(members) > max(_LARGEST_HELD_OUT_GROUP, len(keys) / 10):
            split = "train"
        else:
            key = min(keys[member] for member in members)
            # Unrelated groups of one name would all fall the same way.
            split = _split_by_hash(source, key if groups_with_key[key] == 1 else min(hashes[at] for at in members))
        for member in members:
            splits[member] = stored[member] or split
    return splits


def chained(keys: Iterable[Hashable]) -> Iterator[Pair]:
    """Pairs that link all positions with the same key. None links nothing."""
    first_with_key: dict[Hashable, int] = {}
    for at, key in enumerate(keys):
        if key is not None and (first := first_with_key.setdefault(key, at)) != at:
            yield first, at


@lru_cache(maxsize=4096)
def split_named_in(text: str) -> str | None:
    """`valid`, `val2017` and `instances_val.json` all name the validation split. Of several, the last counts.

    Karpathy's `restval` is trained on, and RefCOCO has a `testA` and a `testB`.
    """
    words = _SPLIT_WORD.findall(text.lower())
    return next(split for split, word in zip(SPLITS, words[-1], strict=True) if word) if words else None


def without_roboflow_suffix(stem: str) -> str:
    """`img_7_jpg.rf.<hash>` gives `img_7`, in lower case."""
    stem = stem.lower()
    return _ROBOFLOW_SUFFIX.sub("", stem) if ".rf." in stem else stem


def key_of(path: str) -> tuple[str, bool]:
    """The name that an image shares with its variants, and whether it is marked as one."""
    name = path.rpartition("/")[2].lower()
    stem = name.rpartition(".")[0] or name
    plain = without_roboflow_suffix(stem)
    key = _VARIANT_MARK.sub("", plain) or plain
    return key, key != stem


def _name(path: str, input: str) -> _Name:
    key, is_variant = key_of(path)
    series = key.rstrip("0123456789")
    number = int(key[len(series) :]) if 0 < len(key) - len(series) <= 12 else None
    return _Name(key, series, number, is_variant, (input, _place(path.rpartition("/")[0])))


@lru_cache(maxsize=4096)
def _place(directory: str) -> str:
    return "/".join(part for part in directory.lower().split("/") if not _NO_PLACE.fullmatch(part))


@lru_cache(maxsize=4096)
def _in_a_clip(name: str) -> bool:
    return bool(_CLIP.search(name.rpartition("/")[2]))


@lru_cache(maxsize=4096)
def _counts_frames(series: str) -> bool:
    return bool(_FRAME.fullmatch(series))


def _split_by_hash(source: str, key: str) -> str:
    tenth = int.from_bytes(hashlib.sha256(f"{source}/{key}".encode()).digest()[:8]) % 10
    return SPLITS[max(0, tenth - 7)]
