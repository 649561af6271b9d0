"""Image files as a person sees them: upright, in RGB, and on white where they are transparent."""

import io
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from mircaps_core.errors import MircapsError

Pixels = NDArray[np.uint8]

IMAGE_SUFFIXES = frozenset((
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm",
))  # fmt: skip
# Above this Pillow refuses a file, so a user could not load its row.
MOST_PIXELS = 178_956_970
# The most that a JPEG crop can have.
LONGEST_SIDE = 65_500

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_BAND_PIXELS = 1 << 22
_PNG_ORIENTATION_MARKS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")
# Pillow would fill the missing part with grey and say nothing.
_LOST_PIXELS = ("premature end of data segment", "bad Huffman code")


class BadImage(MircapsError):
    """The bytes are no image, or not a whole one."""


class ImageTooLarge(BadImage):
    """The image is past MOST_PIXELS or LONGEST_SIDE."""


class Header(NamedTuple):
    width: int
    height: int
    orientation: int
    # Whether Pillow's plain RGB of the file is wrong, so that rows show a view of it: over 8 bits, or transparent.
    deep: bool

    @property
    def stored_size(self) -> tuple[int, int]:
        """Width and height before the EXIF orientation is applied."""
        return (self.height, self.width) if self.orientation >= 5 else (self.width, self.height)


def read_header(data: bytes) -> Header:
    """Decodes only an image with an alpha channel, as most of those turn out to be opaque."""
    image, header = _open(data)
    if image.has_transparency_data and not header.deep:
        with suppress(Exception):  # `decode` reports the damage
            return header._replace(deep=any(_is_transparent(band) for _, band in _bands(image)))
    return header


def peek_header(data: bytes) -> Header:
    """The upright size and the EXIF orientation, without decoding any pixel. `deep` tells only of the bits."""
    return _open(data)[1]


def suffix_of(data: bytes) -> str:
    """For an image that has no file name. Bytes that are no image get one too, and fail when they are read."""
    if not data.startswith(b"\xff\xd8"):
        with suppress(BadImage):
            return f".{_open(data)[0].format}".lower()
    return ".jpg"


def decode(data: bytes) -> Pixels:
    """Upright 8-bit RGB pixels, height x width x 3. Raises BadImage if any are missing."""
    image, header = _open(data)
    if image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L"):
        try:
            return upright(simplejpeg.decode_jpeg(data), header.orientation)
        except ValueError as error:
            # It also objects to harmless oddities, such as stray bytes between markers; Pillow decides on those.
            if any(sign in str(error) for sign in _LOST_PIXELS):
                raise BadImage(str(error)) from None
    try:
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        if header.deep:
            return np.repeat(_eight_bits(np.asarray(image))[:, :, None], 3, axis=2)
        return _rgb(image)
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds of error on damaged files
        raise BadImage(str(error)) from None


def _open(data: bytes) -> tuple[Image.Image, Header]:
    too_large = f"the limit is {MOST_PIXELS:,} pixels, and {LONGEST_SIDE:,} a side"
    try:
        image = Image.open(io.BytesIO(data), formats=_known_formats(data))
        if image.width * image.height > MOST_PIXELS or max(image.size) > LONGEST_SIDE:
            raise Image.DecompressionBombError
        # Asking a PNG for its EXIF decodes all of it.
        plain = image.format == "PNG" and not any(mark in data for mark in _PNG_ORIENTATION_MARKS)
        orientation = 1 if plain else image.getexif().get(ExifTags.Base.Orientation)
    except Image.DecompressionBombError:
        raise ImageTooLarge(too_large) from None
    except UnidentifiedImageError:
        raise BadImage("not an image" if data else "the file is empty") from None
    except Exception as error:
        raise BadImage(str(error)) from None
    orientation = orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1
    # For a TIFF, Pillow already gives the upright size.
    width, height = image.size[::-1] if orientation >= 5 and image.format != "TIFF" else image.size
    return image, Header(width, height, orientation, deep=image.mode[0] in "IF")


def _known_formats(data: bytes) -> tuple[str, ...]:
    if data.startswith(b"\xff\xd8"):
        return ("JPEG",)
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def as_rgb(image: Image.Image) -> Image.Image:
    """On white where it is transparent. Pillow's own conversion shows the colour that hides there, often black."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    rgba, ground = image.convert("RGBA"), Image.new("RGB", image.size, "white")
    ground.paste(rgba, mask=rgba)
    return ground


def _is_transparent(image: Image.Image) -> bool:
    return any(image.convert("RGBA").getchannel("A").histogram()[:255])


def _bands(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Strips, each with its first row. In one piece, Pillow would hold two more copies of the image on the way."""
    rows = max(1, _BAND_PIXELS // image.width)
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def _rgb(image: Image.Image) -> Pixels:
    if image.width * image.height <= _BAND_PIXELS:
        return np.asarray(as_rgb(image))
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    for top, band in _bands(image):
        pixels[top : top + band.height] = np.asarray(as_rgb(band))
    return pixels


def upright(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """A view of a stored image or mask, with the EXIF orientation applied."""
    if orientation in (2, 3, 7, 8):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 6, 7):
        pixels = pixels[::-1]
    return pixels.swapaxes(0, 1) if orientation >= 5 else pixels


def _eight_bits(values: NDArray[np.generic]) -> Pixels:
    """Pillow would clip deep values at 255, which turns most such images white."""
    levels = np.nan_to_num(values.astype(np.float32)).clip(0, None)
    brightest = float(levels.max())
    # Cameras often put 8 or 12 bits into a 16-bit file; floating-point files often run from 0 to 1.
    scales = (1, 255, 4095, 65535) if values.dtype.kind == "f" else (255, 4095, 65535)
    full = next((scale for scale in scales if brightest <= scale), brightest)
    return np.asarray((levels * (255 / full)).round(), np.uint8)


def encode_crop(pixels: Pixels) -> bytes:
    """A JPEG with no visible loss: quality 95, and colour at full resolution, which small crops need."""
    # The encoder reads a window of a larger image in place, unless that is a turned view.
    in_place = pixels.strides[0] > 0 and pixels.strides[1:] == (3, 1)
    return bytes(
        simplejpeg.encode_jpeg(pixels if in_place else np.ascontiguousarray(pixels), 95, "RGB", "444", fastdct=False)
    )
