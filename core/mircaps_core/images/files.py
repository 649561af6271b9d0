"""A stored image as models see it.

One source prints a copyright strip along the foot of its images. The file keeps the strip, and the images table
says how high it is. Callers pass an `ImageFile` on whole and read through it, so they need not know.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mircaps_core.columns import Column, joined, numbers, python_values, whole
from mircaps_core.images.reading import Pixels, decode

# What the functions here need of the images table.
FILE_COLUMNS = ("file_name", "sha256", "width", "height", "hidden_bottom")
FILE_TYPE = pa.struct({"path": pa.string(), "hidden_bottom": pa.int32()})


class ImageFile(NamedTuple):
    """Models do not see the last `hidden_bottom` rows of pixels."""

    path: str | Path
    hidden_bottom: int = 0

    @classmethod
    def of(cls, path: str | Path, image: Mapping[str, Any]) -> "ImageFile":
        """`image` is the file's row of the images table."""
        return cls(path, image["hidden_bottom"])

    def visible_height(self, height: int) -> int:
        return max(1, height - self.hidden_bottom)

    def visible(self, pixels: Pixels) -> Pixels:
        return pixels[: self.visible_height(len(pixels))]

    def read(self) -> Pixels:
        """Upright and in RGB. Raises OSError or BadImage."""
        return self.visible(decode(Path(self.path).read_bytes()))


class ImageFiles:
    """Many files, held as one Arrow column of `FILE_TYPE`."""

    def __init__(self, column: Column) -> None:
        self.column = column

    @classmethod
    def at(cls, paths: Column, images: pa.Table | None = None) -> "ImageFiles":
        """`images` has each path's row of the images table. Crops need none, as they are cut from what is visible."""
        hidden = pa.repeat(pa.scalar(0, pa.int32()), len(paths)) if images is None else images["hidden_bottom"]
        return cls(pa.StructArray.from_arrays([whole(paths), whole(hidden)], fields=list(FILE_TYPE)))

    @classmethod
    def under(cls, directory: Path, images: pa.Table) -> "ImageFiles":
        """The files of these rows of a source's images table."""
        return cls.at(joined(f"{directory}/", images["file_name"]), images)

    def __len__(self) -> int:
        return len(self.column)

    def __getitem__(self, row: int) -> ImageFile:
        return ImageFile(**self.column[row].as_py())

    def __iter__(self) -> Iterator[ImageFile]:
        return (ImageFile(**fields) for fields in python_values(self.column))


def visible_heights(images: pa.Table) -> NDArray[Any]:
    return np.asarray(np.maximum(numbers(images["height"]) - numbers(images["hidden_bottom"]), 1))


def visible_content(images: pa.Table) -> Column:
    """For each image, a key that changes whenever what models see of it does."""
    return joined(images["sha256"], images["hidden_bottom"])
