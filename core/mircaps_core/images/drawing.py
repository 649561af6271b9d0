"""A row as one image: its boxes and masks, and under them its captions, each phrase in its object's colour."""

import io
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFilter, ImageFont

from mircaps_core import masks
from mircaps_core.errors import MircapsError
from mircaps_core.images.reading import as_rgb, decode

Row = Mapping[str, Any]

# Light enough for dark text on them, and told apart on most photographs.
PALETTE = (
    "#ffc53d", "#4cc9f0", "#ff7aa8", "#6fdc8c", "#b79cff", "#ff9452",
    "#3fe0cf", "#d6e84a", "#7fa6ff", "#f08cf5", "#ff7b72", "#d9b38c",
)  # fmt: skip

_INK, _SOFT, _PAPER, _BLANK = "#1c2430", "#626d7c", "#ffffff", "#dfe3ea"
_NARROWEST, _MARGIN, _LINE, _TEXT_SIZE, _LABEL_SIZE = 160, 12, 22, 15, 12
_MOST_LABELS = 30
# Pillow's own font has little beyond ASCII.
_FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf", "segoeui.ttf")
_WORD = re.compile(r"\S+\s*|\s+")


class CaptionPiece(NamedTuple):
    """A stretch of a grounded caption. Between spans, `region_ids` is empty."""

    text: str
    region_ids: list[str]


class _Outline(NamedTuple):
    bbox: Sequence[float]
    label: str
    colour: str
    mask: masks.Rle | None = None


# Text, and the colour behind it.
_Run = tuple[str, str | None]


def colour_of(number: int) -> str:
    return PALETTE[number % len(PALETTE)]


def phrases(caption: str, spans: Row) -> list[CaptionPiece]:
    """The whole caption, cut wherever a span starts or ends. Where spans overlap, the shorter one's ids come first."""
    linked = sorted(zip(spans["start"], spans["end"], spans["region_ids"], strict=True), key=lambda s: s[1] - s[0])
    pieces = []
    for start, end in pairwise(sorted({0, len(caption), *spans["start"], *spans["end"]})):
        ids = (region for first, last, regions in linked if first <= start and end <= last for region in regions)
        pieces.append(CaptionPiece(caption[start:end], list(dict.fromkeys(ids))))
    return pieces


def show(row: Row, *, size: int = 720, text: bool = True) -> Image.Image:
    """Draw a row of any config, local or published, and display it if this is a notebook.

    Args:
        row: One row, such as `dataset[0]`.
        size: The width of the drawing, and the greatest height of the image in it.
        text: Write the captions under the image.

    Returns:
        The drawing, which `save` writes to a file.
    """
    if not isinstance(row, Mapping) or not isinstance(row.get("image_id"), str):
        raise MircapsError(
            "show takes one row of the image, region or grounded config, such as dataset[0]: "
            "not a dataset, a batch or an example loaded with format='trl'."
        )
    if size < _NARROWEST:
        raise MircapsError(f"A drawing cannot be {size} pixels wide. Give a size of {_NARROWEST} or more.")
    image = _region_view(row, size) if "bbox" in row else _image_view(row, size)
    drawing = _with_text(image, list(_paragraphs(row)), size) if text else image
    _display_in_notebook(drawing)
    return drawing


def _opened(cell: Any) -> Image.Image | None:
    """An image as `datasets` gives it, decoded or not. Restricted rows have none."""
    if isinstance(cell, Mapping):
        try:
            cell = decode(cell.get("bytes") or Path(cell["path"]).read_bytes())
        except OSError as error:
            raise MircapsError(f"The row's image cannot be read ({error}). Load the dataset again.") from None
    if isinstance(cell, np.ndarray):
        cell = Image.fromarray(cell)
    if cell is not None and not isinstance(cell, Image.Image):
        raise MircapsError(f"The row's image is a {type(cell).__name__}. Take it from dataset.with_format(None).")
    return cell and as_rgb(cell).copy()


def _image_view(row: Row, size: int) -> Image.Image:
    objects = row.get("objects") or {"bbox": [], "category": []}
    rles = objects.get("mask", [None] * len(objects["bbox"]))
    outlines = [
        _Outline(bbox, category, colour_of(number), rle)
        for number, (bbox, category, rle) in enumerate(zip(objects["bbox"], objects["category"], rles, strict=True))
        if bbox is not None
    ]
    image = _opened(row.get("image"))
    frame = (row["width"], row["height"]) if "width" in row and "height" in row else image and image.size
    return _drawn(image, frame or _frame_around(outlines), outlines, (size, size))


def _region_view(row: Row, size: int) -> Image.Image:
    """The crop, and beside it the whole image with the box, where the row has that."""
    crop, context = _opened(row.get("image")), _opened(row.get("context"))
    half = (size - _MARGIN) // 2
    views = [_drawn(crop, crop.size if crop else (4, 3), [], (half, half))]
    if context:
        views.append(_drawn(context, context.size, [_Outline(row["bbox"], row["category"], PALETTE[0])], (half, half)))
    both = Image.new("RGB", (sum(v.width + _MARGIN for v in views) - _MARGIN, max(v.height for v in views)), _PAPER)
    both.paste(views[0])
    both.paste(views[-1], (both.width - views[-1].width, 0))
    return both


def _frame_around(outlines: list[_Outline]) -> tuple[float, float]:
    corners = [(x + width, y + height) for x, y, width, height in (outline.bbox for outline in outlines)] or [(4, 3)]
    return max(x for x, _ in corners), max(y for _, y in corners)


def _drawn(
    image: Image.Image | None, frame: tuple[float, float], outlines: list[_Outline], within: tuple[int, int]
) -> Image.Image:
    scale = min(within[0] / frame[0], within[1] / frame[1])
    size = (max(1, round(frame[0] * scale)), max(1, round(frame[1] * scale)))
    canvas = image.resize(size, reducing_gap=3) if image else Image.new("RGB", size, _BLANK)
    pen, font = ImageDraw.Draw(canvas), _font(_LABEL_SIZE)
    if image is None:
        pen.text((size[0] / 2, size[1] / 2), "This row has no image", _SOFT, font, "mm")
    outlines = sorted(outlines, key=lambda outline: -outline.bbox[2] * outline.bbox[3])
    for outline in outlines:
        if outline.mask is not None:
            _paint_mask(canvas, outline.mask, outline.colour)
    few = len(outlines) <= _MOST_LABELS
    for outline in outlines:
        x, y, width, height = (value * scale for value in outline.bbox)
        corners = (x, y, max(x, x + width - 1), max(y, y + height - 1))
        pen.rectangle(corners, outline=outline.colour, width=2 if few else 1)
    labelled: list[tuple[float, float, float]] = []
    for outline in outlines if few else ():
        label = " ".join(outline.label.split())
        width, height = font.getlength(label) + 8, _LABEL_SIZE + 6
        x, y = max(0, min(outline.bbox[0] * scale, size[0] - width)), max(0, outline.bbox[1] * scale - height)
        if any(x < right and left < x + width and abs(y - top) < height for left, right, top in labelled):
            continue  # it would cover a larger object's label
        labelled.append((x, x + width, y))
        pen.rectangle((x, y, x + width, y + height), outline.colour)
        pen.text((x + 4, y + height / 2), label, _INK, font, "lm")
    return canvas


def _paint_mask(canvas: Image.Image, rle: masks.Rle, colour: str) -> None:
    """Only the window around the mask is decoded: a crowd has hundreds of small masks on a large image."""
    window = masks.bounds(rle)
    if window[2] == 0:
        return
    left, top, right, bottom = (round(side * canvas.width / rle["size"][1]) for side in window)
    inside = Image.fromarray(masks.decode_window(rle, window).astype(np.uint8) * 255)
    inside = inside.resize((max(1, right - left), max(1, bottom - top)), Image.Resampling.BILINEAR)
    inside = inside.crop((-1, -1, inside.width + 1, inside.height + 1))
    core = np.asarray(inside.filter(ImageFilter.MinFilter(3)))
    # Solid at the rim, and a tint within.
    opacity = Image.fromarray(np.asarray(inside) - (core * 0.62).astype(np.uint8))
    canvas.paste(ImageColor.getrgb(colour), (left - 1, top - 1), opacity)


def _paragraphs(row: Row) -> Iterator[tuple[list[_Run], str]]:
    """Each paragraph's runs, and its ink."""
    if "category" in row:
        yield [(row["category"], PALETTE[0])], _INK
    if "spans" in row:
        ids = row["objects"]["region_id"] if "objects" in row else ()
        colours = {region: colour_of(number) for number, region in enumerate(ids)}
        pieces = phrases(row["caption"], row["spans"])
        yield [(text, colours.get(regions[0]) if regions else None) for text, regions in pieces], _INK
    for caption in row.get("captions", ()):
        yield [(f"\N{MIDDLE DOT} {caption}", None)], _INK
    credits = [row.get("region_id", row["image_id"]), row.get("license"), row.get("attribution")]
    yield [(" \N{MIDDLE DOT} ".join(filter(None, credits)), None)], _SOFT


def _with_text(image: Image.Image, paragraphs: list[tuple[list[_Run], str]], width: int) -> Image.Image:
    placed, y = [], image.height + _MARGIN
    for runs, ink in paragraphs:
        font, x = _font(_LABEL_SIZE if ink == _SOFT else _TEXT_SIZE), float(_MARGIN)
        for word, colour in _words(runs, font, width - 2 * _MARGIN):
            if x + font.getlength(word.rstrip()) > width - _MARGIN:
                x, y = _MARGIN, y + _LINE
            placed.append((x, y, word, font, ink, colour))
            x += font.getlength(word)
        y += _LINE + 2
    page = Image.new("RGB", (width, y + _MARGIN // 2), _PAPER)
    page.paste(image, ((width - image.width) // 2, 0))
    pen = ImageDraw.Draw(page)
    for x, y, word, font, ink, colour in placed:
        if colour:
            pen.rectangle((x - 1, y + 1, x + font.getlength(word), y + _LINE - 2), colour)
        pen.text((x, y + _LINE / 2), word, ink, font, "lm")
    return page


def _words(runs: list[_Run], font: ImageFont.FreeTypeFont | ImageFont.ImageFont, width: int) -> Iterator[_Run]:
    """The pieces between which a line may break. A word that is longer than a line breaks anywhere."""
    for text, colour in runs:
        for word in _WORD.findall(re.sub(r"\s+", " ", text)):
            yield from ((piece, colour) for piece in ([word] if font.getlength(word) <= width else word))


@cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in _FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)


def _display_in_notebook(drawing: Image.Image) -> None:
    """At once, so that a loop shows every row; and not a second time when the drawing is also the cell's value."""
    ipython = sys.modules.get("IPython")
    if ipython is None or (shell := ipython.get_ipython()) is None:
        return
    cell = shell.execution_count

    def display() -> None:
        drawing.save(png := io.BytesIO(), "PNG", compress_level=3)
        ipython.display.display(ipython.display.Image(png.getvalue()))

    def display_in_later_cells() -> None:
        if shell.execution_count != cell:
            display()

    display()
    vars(drawing)["_ipython_display_"] = display_in_later_cells
