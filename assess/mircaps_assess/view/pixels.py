"""The files that rows point at, as JPEGs for a browser."""

import io
import math
import os
from http import HTTPStatus
from pathlib import Path

from PIL import Image, ImageOps

from mircaps_assess.view.server import Refused
from mircaps_core.folder.store import Folder, digest

# The left, top, right and bottom of a part of an image, as shares of its width and height.
Window = tuple[float, float, float, float]

WHOLE: Window = (0, 0, 1, 1)


def image_file(folder: Folder, path_in_row: str) -> Path:
    """Where a row's image lies now. A link, or a row, that leads out of the dataset is refused."""
    path = _moved(folder, path_in_row).resolve()
    # These two may themselves be links to a larger disk.
    if not any(path.is_relative_to((folder.root / name).resolve()) for name in ("datasets", "crops")):
        raise Refused(HTTPStatus.FORBIDDEN, "The image lies outside the dataset folder. Run: mircaps verify")
    return path


def file_version(folder: Folder, path_in_row: str) -> str:
    """Part of the image's address, so that a browser never shows old pixels for a new file of the same name."""
    try:
        status = os.stat(path_in_row if os.path.exists(path_in_row) else _moved(folder, path_in_row))
    except OSError:
        return ""
    return digest(os.path.basename(path_in_row), status.st_ino, status.st_size, status.st_mtime_ns)


def as_jpeg(folder: Folder, path_in_row: str, longest_side: int, quality: int = 90, window: Window = WHOLE) -> bytes:
    """The pixels that `load_dataset` gives, or those in a window, made smaller if need be.

    Never the file itself: browsers read other formats, orientations and profiles differently, and EXIF can hold a
    place and a name.
    """
    path = image_file(folder, path_in_row)
    try:
        with Image.open(path) as image:
            left, top, right, bottom = window
            scale = min(1, longest_side / max(image.size) / min(right - left, bottom - top))
            image.draft(None, (max(1, int(image.width * scale)), max(1, int(image.height * scale))))
            ImageOps.exif_transpose(image, in_place=True)
            image.info.clear()
            rgb = image.convert("RGB")
    except Exception as error:  # Pillow's decoders raise many kinds of error on damaged files
        raise Refused(HTTPStatus.NOT_FOUND, f"{path.name} is missing or damaged. Run: mircaps verify") from error
    box = (left * rgb.width, top * rgb.height, right * rgb.width, bottom * rgb.height)
    sides = box[2] - box[0], box[3] - box[1]
    # A window is enlarged too, which keeps its edges exact where they fall between pixels.
    scale = min(1 if window == WHOLE else math.inf, longest_side / max(sides))
    width, height = (max(1, round(side * scale)) for side in sides)
    rgb = rgb.resize((width, height), Image.Resampling.BILINEAR, box, reducing_gap=2)
    rgb.save(file := io.BytesIO(), "JPEG", quality=quality, subsampling=0 if quality >= 90 else 2)
    return file.getvalue()


def _moved(folder: Folder, path_in_row: str) -> Path:
    """The shards of a moved folder that is read-only still hold its old paths."""
    path, before = Path(path_in_row), folder.manifest.root
    return folder.root / path.relative_to(before) if path.is_relative_to(before) else path
