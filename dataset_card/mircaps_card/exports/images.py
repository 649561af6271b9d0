"""Images in an export: copies without private metadata, converted where a reader would misread one, or links.

Each linked image has its own link. Through a linked directory, a reader's caches and deletions would reach ours.
"""

import io
import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from PIL import Image

from mircaps_card.stripping import JPEG_START, as_png, stripped
from mircaps_core.errors import MircapsError, full_disk_behind
from mircaps_core.folder.files import PARTIAL, read_small, replace_small
from mircaps_core.images.reading import BadImage, Pixels, decode, encode_crop, peek_header
from mircaps_core.parallel import on_threads

_JPEG_END = b"\xff\xd9"
_METADATA_SEGMENT, _FIRST_SCAN = 0xE1, 0xDA
_HEAD_BYTES = 4096
_JPEG_SUFFIXES = ("jpg", "jpeg")
_OTHER_COMMON_FORMATS = ("PNG", "BMP", "WEBP")

_REWRITTEN = "copied: a JPEG without its end mark, which Ultralytics would save again in place"
_TURNED = "converted: turned upright, since many readers ignore EXIF"
_UNUSUAL = "converted: not every reader opens this kind of file"
_ENLARGED = "converted: enlarged to the smallest size that the reader takes"
_PAINTED = "converted: the copyright strip is painted black, as its owner asks that no model sees it"
_NO_LINKS = "copied: links cannot be made here"


class _Plan(NamedTuple):
    suffix: str
    reason: str = ""  # none for the file as it is
    strip: int = 0


@dataclass(frozen=True)
class Images:
    counts: Counter[str]
    link: bool
    # Keep every file's name and format.
    verbatim: bool = False
    # An image with a shorter side is enlarged.
    smallest: int = 0
    three_letter_suffixes: bool = False

    def put(
        self,
        originals: Sequence[str],
        directory: str,
        stems: Sequence[str],
        shortest_sides: Iterable[float] = (),
        strips: Iterable[int] = (),
    ) -> list[str]:
        """Returns the files' names in `directory`. `strips` are the heights of the images' copyright strips."""

        def put_one(image: tuple[str, str, float | None, int | None]) -> tuple[str, str]:
            original, stem, side, strip = image
            try:
                plan = _Plan("jpg", _PAINTED, strip) if strip else self._plan(original, side or math.inf)
                target = f"{directory}/{stem}.{plan.suffix}"
                if self.link and not plan.reason and not _link(original, target):
                    plan = _Plan(plan.suffix, _NO_LINKS)
                if (plan.reason or not self.link) and not os.path.lexists(target):
                    self._write(original, target, plan)
            except (FileNotFoundError, BadImage) as error:
                raise damaged(original) from error
            return f"{stem}.{plan.suffix}", plan.reason

        images = zip_longest(originals, stems, shortest_sides, strips)
        done = list(map(put_one, images) if self.link else on_threads(put_one, images, 32))
        self.counts.update(reason for _, reason in done if reason)
        return [name for name, _ in done]

    def _plan(self, original: str, shortest_side: float) -> _Plan:
        suffix = original.rpartition(".")[2]
        is_jpeg, has_metadata, has_end = _look_at(original)
        is_rewritten = self.link and is_jpeg and not has_end
        if self.verbatim:
            return _Plan(suffix, _REWRITTEN if is_rewritten else "")
        if shortest_side < self.smallest:
            return _Plan("png", _ENLARGED)
        if is_jpeg:
            suffix = suffix if suffix.lower() in _JPEG_SUFFIXES and not self.three_letter_suffixes else "jpg"
            if has_metadata and peek_header(read_small(original)).orientation != 1:
                return _Plan(suffix, _TURNED)
            return _Plan(suffix, _REWRITTEN if is_rewritten else "")
        data = read_small(original)
        if peek_header(data).orientation != 1:
            return _Plan("png", _TURNED)
        try:
            with Image.open(io.BytesIO(data), formats=_OTHER_COMMON_FORMATS) as image:
                image.verify()  # Ultralytics skips a PNG with a wrong checksum, though it decodes
                suffix = str(image.format).lower()
                if not getattr(image, "is_animated", False) and not (self.three_letter_suffixes and len(suffix) != 3):
                    return _Plan(suffix)
        except (OSError, SyntaxError):
            pass
        return _Plan("png", _UNUSUAL)

    def _write(self, original: str, target: str, plan: _Plan) -> None:
        data = read_small(original)
        if plan.reason in (_TURNED, _UNUSUAL, _ENLARGED, _PAINTED):
            image = Image.fromarray(_painted(data, plan.strip))
            if (times := math.ceil(self.smallest / min(image.size))) > 1:
                image = image.resize((image.width * times, image.height * times), Image.Resampling.NEAREST)
            replace_small(target, as_png(image) if plan.suffix == "png" else encode_crop(np.asarray(image)))
        elif (public := stripped(data)) is not data or not _clone(original, target, len(data)):
            replace_small(target, public)


def _painted(data: bytes, strip: int) -> Pixels:
    """Cutting the strip off would move the boxes, which are scaled to the whole image."""
    pixels = np.array(decode(data))
    pixels[max(1, len(pixels) - strip) :] = 0
    return pixels


def _link(original: str, target: str) -> bool:
    try:
        os.symlink(original, target)
    except FileExistsError:
        pass
    except OSError as error:
        if full_disk_behind(error):
            raise
        return False
    return True


def _clone(original: str, target: str, size: int) -> bool:
    """Have Linux make the copy, which on Btrfs, XFS and ZFS is a reflink that takes no room."""
    if not hasattr(os, "copy_file_range"):
        return False
    with suppress(OSError):
        with open(original, "rb", buffering=0) as source, open(target + PARTIAL, "wb", buffering=0) as copy:
            is_whole = os.copy_file_range(source.fileno(), copy.fileno(), size) == size
        if is_whole:
            os.replace(target + PARTIAL, target)
            return True
    return False


def upright_jpeg(original: str, counts: Counter[str], strip: int) -> bytes:
    """The file's own pixels if it is one already."""
    try:
        data = read_small(original)
        if strip:
            counts[_PAINTED] += 1
            return encode_crop(_painted(data, strip))
        if data.startswith(JPEG_START) and peek_header(data).orientation == 1:
            return stripped(data)
        counts["converted: to an upright JPEG, so that all samples have the same fields"] += 1
        return encode_crop(decode(data))
    except (FileNotFoundError, BadImage) as error:
        raise damaged(original) from error


def damaged(path: str) -> MircapsError:
    return MircapsError(f"{path} is missing or damaged. Run `mircaps verify`, then export again.")


def _look_at(path: str) -> tuple[bool, bool, bool]:
    """Whether the file is a JPEG, may state an orientation, and has its end mark. Reads only its two ends."""
    file = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        head = os.read(file, _HEAD_BYTES)
        if not head.startswith(JPEG_START):
            return False, True, True
        os.lseek(file, -2, os.SEEK_END)
        has_end = os.read(file, 2) == _JPEG_END
    finally:
        os.close(file)
    at = 2
    while at + 4 <= len(head) and head[at] == 0xFF and head[at + 1] not in (_METADATA_SEGMENT, 0xFF):
        if head[at + 1] == _FIRST_SCAN:
            return True, False, has_end
        at += 2 + (head[at + 2] << 8 | head[at + 3])
    return True, True, has_end
