"""Images in an export: links to the originals, or files of its own where a reader would misread or rewrite one.

Each image has its own symbolic link. Through a linked directory, a reader's caches and deletions would reach ours.
"""

import io
import math
import os
from collections import Counter
from typing import NamedTuple

import numpy as np
from PIL import Image

from mircaps_core.errors import MircapsError, full_disk_behind
from mircaps_core.folder.files import read_small, replace_small
from mircaps_core.images.reading import BadImage, decode, encode_crop, peek_header

_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_METADATA_SEGMENT, _FIRST_SCAN = 0xE1, 0xDA
_HEAD_BYTES = 4096
_JPEG_SUFFIXES = ("jpg", "jpeg")
_OTHER_COMMON_FORMATS = ("PNG", "BMP", "WEBP")

_REWRITTEN = "copied: a JPEG without its end mark, which Ultralytics would save again in place"
_TURNED = "converted: turned upright, since many readers ignore EXIF"
_UNUSUAL = "converted: not every reader opens this kind of file"
_ENLARGED = "converted: enlarged to the smallest size that the reader takes"
_NO_LINKS = "copied: links cannot be made here"


class _Plan(NamedTuple):
    suffix: str
    reason: str = ""  # none for a link


class Images:
    """`verbatim` keeps every file's name and bytes. An image with a side under `smallest` is enlarged."""

    def __init__(self, counts: Counter[str], *, copy: bool, verbatim: bool = False, smallest: int = 0) -> None:
        self._counts, self._copy, self._verbatim, self._smallest = counts, copy, verbatim, smallest

    def put(self, original: str, directory: str, stem: str, shortest_side: float = math.inf) -> str:
        """Returns the file's name in `directory`."""
        try:
            plan = self._plan(original, shortest_side)
            name = f"{stem}.{plan.suffix}"
            target = f"{directory}/{name}"
            if plan.reason or self._copy or not self._link(original, target):
                self._write(original, target, plan)
        except (FileNotFoundError, BadImage) as error:
            raise damaged(original) from error
        return name

    def _plan(self, original: str, shortest_side: float) -> _Plan:
        suffix = original.rpartition(".")[2]
        is_jpeg, has_metadata, has_end = _look_at(original)
        if self._verbatim:
            return _Plan(suffix, _REWRITTEN if is_jpeg and not has_end else "")
        if shortest_side < self._smallest:
            return _Plan("png", _ENLARGED)
        if is_jpeg:
            suffix = suffix if suffix.lower() in _JPEG_SUFFIXES else "jpg"
            if has_metadata and peek_header(read_small(original)).orientation != 1:
                return _Plan(suffix, _TURNED)
            return _Plan(suffix, "" if has_end else _REWRITTEN)
        data = read_small(original)
        if peek_header(data).orientation != 1:
            return _Plan("png", _TURNED)
        try:
            with Image.open(io.BytesIO(data), formats=_OTHER_COMMON_FORMATS) as image:
                image.verify()  # Ultralytics skips a PNG with a wrong checksum, though it decodes
                if not getattr(image, "is_animated", False):
                    return _Plan(str(image.format).lower())
        except (OSError, SyntaxError):
            pass
        return _Plan("png", _UNUSUAL)

    def _link(self, original: str, target: str) -> bool:
        try:
            os.symlink(original, target)
        except FileExistsError:
            pass
        except OSError as error:
            if full_disk_behind(error):
                raise
            self._counts[_NO_LINKS] += 1
            return False
        return True

    def _write(self, original: str, target: str, plan: _Plan) -> None:
        if plan.reason:
            self._counts[plan.reason] += 1
        if os.path.lexists(target):
            return
        data = read_small(original)
        if plan.reason in (_TURNED, _UNUSUAL, _ENLARGED):
            image = Image.fromarray(decode(data))
            if (times := math.ceil(self._smallest / min(image.size))) > 1:
                image = image.resize((image.width * times, image.height * times), Image.Resampling.NEAREST)
            data = _png(image) if plan.suffix == "png" else encode_crop(np.asarray(image))
        replace_small(target, data)


def upright_jpeg(original: str, counts: Counter[str]) -> bytes:
    """The file's own bytes if it is one already."""
    try:
        data = read_small(original)
        if data.startswith(_JPEG_START) and peek_header(data).orientation == 1:
            return data
        counts["converted: to an upright JPEG, so that all samples have the same fields"] += 1
        return encode_crop(decode(data))
    except (FileNotFoundError, BadImage) as error:
        raise damaged(original) from error


def damaged(path: str) -> MircapsError:
    return MircapsError(f"{path} is missing or damaged. Run `mircaps verify`, then export again.")


def _png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _look_at(path: str) -> tuple[bool, bool, bool]:
    """Whether the file is a JPEG, may state an orientation, and has its end mark. Reads only its two ends."""
    file = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        head = os.read(file, _HEAD_BYTES)
        if not head.startswith(_JPEG_START):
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
