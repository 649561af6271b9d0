"""Small images for the report, as data URLs."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from mircaps_assess.pixels.memory import opened
from mircaps_assess.report.markup import Html, tag
from mircaps_core.boxes import crop_windows
from mircaps_core.folder.restrictions import restricted_hashes
from mircaps_core.folder.store import Folder
from mircaps_core.images.reading import BadImage

_SIDE = 256


class Thumbnails:
    """Reports get passed around, so images that may not be, and their near-duplicates, are never put in one."""

    def __init__(self, folder: Folder, images: pa.Table, own_dir: Path | None) -> None:
        self._images, self._own_dir = images, own_dir
        self._withheld = restricted_hashes(folder, unstated=False)

    def of_image(self, image_id: str, bbox: Sequence[float] | None = None, copy: str | None = None) -> Html:
        """The image, a box of it, or the user's own `copy` of it, which lies in `own_dir`."""
        (row,) = self._images.slice(pc.index(self._images["image_id"], image_id).as_py(), 1).to_pylist()
        if row["sha256"] in self._withheld:
            return tag("div.thumb", "Restricted: see it in mircaps view")
        if copy and self._own_dir:
            return _thumbnail(str(self._own_dir / copy), Path(copy).name)
        return _thumbnail(row["path"], image_id, bbox)


def _thumbnail(path: str, name: str, bbox: Sequence[float] | None = None) -> Html:
    try:
        with opened(path) as rgb:
            if bbox:
                left, top, right, bottom = crop_windows(np.array([bbox]), np.array([rgb.shape[1::-1]]))[0].tolist()
                rgb = rgb[top:bottom, left:right]
            stride = max(1, max(rgb.shape) // (4 * _SIDE))
            image = Image.fromarray(rgb[::stride, ::stride])
    except (BadImage, OSError):
        return tag("div.thumb", "Cannot be read")
    image.thumbnail((_SIDE, _SIDE))
    image.save(file := io.BytesIO(), "JPEG", quality=80)
    return tag(
        "div.thumb", tag("img", src=f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}", alt=name)
    )
