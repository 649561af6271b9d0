"""Train, validation and test: about 80/10/10, with related images kept together."""

import hashlib
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from mircaps_core.groups import connected
from mircaps_core.schemas import SPLITS

_ROBOFLOW_SUFFIX = re.compile(r"(_(?:jpe?g|png|bmp|webp|tiff?|gif))*\.rf\.[0-9a-z]{6,}$")
_VARIANT_MARK = re.compile(
    r"(?:[ _-]+(?:aug|augmented|augment|flip|flipped|hflip|vflip|rot|rotated|mirrored|copy)[ _-]?(?:\d+|\(\d+\))?)+$"
    r"|^(?:aug|augmented)[_-]"
)
_FRAME = re.compile(r"(.*(?:frame|[_.-](?:mp4|avi|mov|mkv|webm|mpe?g|m4v|wmv|flv)))[ _.-]*(\d{1,12})")
# One second of video. Frames further apart share a group only when their pixels say so.
_NEIGHBOURING_FRAMES = 30
# A group with more than this many images and over a tenth of its source would swamp a held-out split.
_LARGEST_HELD_OUT_GROUP = 100


def without_roboflow_suffix(stem: str) -> str:
    """`img_7_jpg.rf.<hash>` gives `img_7`, in lower case."""
    stem = stem.lower()
    return _ROBOFLOW_SUFFIX.sub("", stem) if ".rf." in stem else stem


def assign_splits(
    source: str, paths: Sequence[str], stored: Sequence[str | None], duplicates: Iterable[tuple[int, int]]
) -> list[str]:
    """A split for each image of one source. Those that have a `stored` split keep it, and their groups follow.

    `paths` are the images' original paths, and `twins` pairs of positions among them.
    """
    keys = [_group_key(path) for path in paths]
    links = np.array([*duplicates, *_related_by_name(keys)], np.int64).reshape(-1, 2)
    groups = defaultdict(list)
    for image, group in enumerate(connected(len(paths), links).tolist()):
        groups[group].append(image)

    splits = [""] * len(paths)
    for members in groups.values():
        if taken := [split for member in members if (split := stored[member])]:
            split = min(taken, key=SPLITS.index)
        elif len(members) > max(_LARGEST_HELD_OUT_GROUP, len(paths) / 10):
            split = "train"
        else:
            split = _split_by_hash(source, min(keys[member] for member in members))
        for member in members:
            splits[member] = stored[member] or split
    return splits


def _group_key(path: str) -> str:
    stem = without_roboflow_suffix(posixpath.splitext(posixpath.basename(path))[0])
    return _VARIANT_MARK.sub("", stem) or stem


def _related_by_name(keys: Sequence[str]) -> Iterator[tuple[int, int]]:
    first_with_key: dict[str, int] = {}
    clips = defaultdict(list)
    for image, key in enumerate(keys):
        if (first := first_with_key.setdefault(key, image)) != image:
            yield first, image
        elif frame := _FRAME.fullmatch(key):
            clips[frame[1]].append((int(frame[2]), image))
    for frames in clips.values():
        for (earlier, first), (later, second) in pairwise(sorted(frames)):
            if later - earlier <= _NEIGHBOURING_FRAMES:
                yield first, second


def _split_by_hash(source: str, key: str) -> str:
    tenth = int.from_bytes(hashlib.sha256(f"{source}/{key}".encode()).digest()[:8]) % 10
    return SPLITS[max(0, tenth - 7)]
