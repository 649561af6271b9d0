"""The files that rows point at, as JPEGs for a browser."""

import io
from http import HTTPStatus
from pathlib import Path

from PIL import Image, ImageOps

from mircaps_assess.view.server import Refused
from mircaps_core.folder.store import Folder


def image_file(folder: Folder, path_in_row: str) -> Path:
    """Where a row's image lies now. A link, or a row, that leads out of the dataset is refused."""
    path = Path(path_in_row)
    if path.is_relative_to(folder.manifest.root):
        # The shards of a moved folder that is read-only still hold its old paths.
        path = folder.root / path.relative_to(folder.manifest.root)
    path = path.resolve()
    # These two may themselves be links to a larger disk.
    if not any(path.is_relative_to((folder.root / name).resolve()) for name in ("datasets", "crops")):
        raise Refused(HTTPStatus.FORBIDDEN, "The image lies outside the dataset folder. Run: mircaps verify")
    return path


def as_jpeg(folder: Folder, path_in_row: str, longest_side: int, quality: int = 90) -> bytes:
    """The pixels that `load_dataset` gives, made smaller if need be.

    Never the file itself: browsers read other formats, orientations and profiles differently, and EXIF can hold a
    place and a name.
    """
    path = image_file(folder, path_in_row)
    try:
        with Image.open(path) as image:
            scale = min(1, longest_side / max(image.size))
            image.draft(None, (max(1, int(image.width * scale)), max(1, int(image.height * scale))))
            ImageOps.exif_transpose(image, in_place=True)
            image.info.clear()
            rgb = image.convert("RGB")
    except Exception as error:  # Pillow's decoders raise many kinds of error on damaged files
        raise Refused(HTTPStatus.NOT_FOUND, f"{path.name} is missing or damaged. Run: mircaps verify") from error
    rgb.thumbnail((longest_side, longest_side), Image.Resampling.BILINEAR)
    rgb.save(file := io.BytesIO(), "JPEG", quality=quality, subsampling=0 if quality >= 90 else 2)
    return file.getvalue()
