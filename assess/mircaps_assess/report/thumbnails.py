"""Small images for the report, as data URLs."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image, ImageOps

from mircaps_assess.pixels.memory import opened
from mircaps_assess.report.markup import Html, tag
from mircaps_core.boxes import crop_windows
from mircaps_core.folder.restrictions import restricted_hashes
from mircaps_core.folder.store import Folder, digest
from mircaps_core.images.reading import BadImage

_SIDE, _SHOWN_HEIGHT = 256, 120


class Thumbnails:
    """Reports get passed around, so restricted images go into a style sheet that stays in the dataset folder."""

    def __init__(self, folder: Folder, images: pa.Table, own_dir: Path | None) -> None:
        self._images, self._own_dir = images, own_dir
        self._restricted = restricted_hashes(folder)
        self._urls: dict[str, str | None] = {}
        self._in_style_sheet: set[str] = set()

    def of_image(self, image_id: str, bbox: Sequence[float] | None = None) -> Html:
        """An image of the dataset, or a box of it."""
        (row,) = self._images.slice(pc.index(self._images["image_id"], image_id).as_py(), 1).to_pylist()
        key = digest(row["sha256"], bbox)
        return self._drawn(key, row["path"], bbox, image_id, restricted=row["sha256"] in self._restricted)

    def of_own(self, name: str) -> Html:
        """One of the user's images. Nothing says that it may be passed on."""
        assert self._own_dir
        return self._drawn(digest(name), str(self._own_dir / name), None, name, restricted=True)

    def style_sheet(self) -> str:
        rule = '.thumb.t{} {{ background-image: url("{}"); color: transparent; }}\n'
        return "".join(rule.format(key, self._urls[key]) for key in sorted(self._in_style_sheet))

    def _drawn(self, key: str, path: str, bbox: Sequence[float] | None, name: str, *, restricted: bool) -> Html:
        if key not in self._urls:
            self._urls[key] = _data_url(path, bbox)
        if self._urls[key] is None:
            return tag("div.thumb", "Cannot be read")
        if restricted:
            self._in_style_sheet.add(key)
            return tag(f"div.thumb.t{key}", "No open licence: shown only in the dataset folder")
        return tag("div.thumb", tag("img", src=self._urls[key], alt=name))


def _data_url(path: str, bbox: Sequence[float] | None) -> str | None:
    try:
        image = (not bbox and _reduced_jpeg(path)) or _decoded(path, bbox)
    except (BadImage, OSError):
        return None
    image.thumbnail((_SIDE, _SIDE), Image.Resampling.BILINEAR)
    image.info.clear()
    image.save(file := io.BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _reduced_jpeg(path: str) -> Image.Image | None:
    """A JPEG decodes several times faster at a fraction of its size."""
    try:
        with Image.open(path, formats=["JPEG"]) as image:
            image.draft(None, (_SHOWN_HEIGHT, _SHOWN_HEIGHT))
            return ImageOps.exif_transpose(image).convert("RGB")
    except Exception:  # Pillow raises many kinds of error; the full decoder has the last word
        return None


def _decoded(path: str, bbox: Sequence[float] | None) -> Image.Image:
    with opened(path) as rgb:
        if bbox:
            left, top, right, bottom = crop_windows(np.array([bbox]), np.array([rgb.shape[1::-1]]))[0].tolist()
            rgb = rgb[top:bottom, left:right]
        stride = max(1, max(rgb.shape) // (4 * _SIDE))
        return Image.fromarray(rgb[::stride, ::stride])
