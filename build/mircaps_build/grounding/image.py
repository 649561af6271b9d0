"""An image on its way through the stages, as plain values that any process can take, and the views of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageFont

from mircaps_build.runs.views import SharedImage, ambiguous, context_window
from mircaps_core import masks
from mircaps_core.boxes import box_keys, corners_of, crop_windows
from mircaps_core.columns import texts
from mircaps_core.folder.grounding import scene_subjects, with_captions
from mircaps_core.images.drawing import colour_of
from mircaps_core.images.files import ImageFile
from mircaps_core.masks import Rle


@dataclass(eq=False)
class Instance:
    """One object. `description` begins with `brief`; `captions` are the region captions that its box already has."""

    subject: int
    category: str
    bbox: Sequence[float]
    discovered: bool = False
    mask: Rle | None = None
    brief: str | None = None
    description: str | None = None
    captions: Sequence[str] = ()
    wants_mask: bool = False
    wants_description: bool = False

    @property
    def id(self) -> str:
        """What stands for the object in a span, until packing puts its `region_id` there."""
        return str(self.subject)


@dataclass(eq=False)
class GroundingImage:
    """The stages fill in `items` as they go."""

    image_id: str
    sha256: str
    file: ImageFile
    width: int
    height: int
    items: list[Instance] = field(default_factory=list)
    wants_discovery: bool = False
    wants_scene: bool = False
    # A restricted image is shown to no model on another machine.
    withheld: bool = False

    @property
    def frame(self) -> tuple[int, int]:
        """The width and height of what models see."""
        return self.width, self.file.visible_height(self.height)

    @property
    def subject(self) -> int:
        return self.subject_of("", (0, 0, 0, 0))

    @property
    def scene_subject(self) -> int:
        boxes = np.array([item.subject for item in self.items], np.uint64)
        return int(scene_subjects(np.array([self.subject], np.uint64), boxes, np.zeros(len(boxes), np.int64))[0])

    @property
    def written_scene_subject(self) -> int:
        """That of a scene which a model writes now. Where region captions stand in, it lasts as long as they do."""
        if all(item.description or not item.captions for item in self.items):
            return self.scene_subject
        boxes = np.array([item.subject for item in self.items for _ in item.captions], np.uint64)
        captions = texts([caption for item in self.items for caption in item.captions])
        scenes = np.array([self.scene_subject], np.uint64)
        return int(with_captions(scenes, captions, boxes, np.zeros(len(boxes), np.int64))[0])

    def subject_of(self, category: str, bbox: Sequence[float]) -> int:
        return int(box_keys(texts([self.sha256]), texts([category]), np.array([bbox], np.float64))[0])

    def shows(self, item: Instance) -> bool:
        return item.bbox[1] + 1 <= self.frame[1]


Window = tuple[int, int, int, int]

OUTLINE_COLOUR = "magenta"

_BLANK = (255, 255, 255)
_CUT_OUT_CONTEXT, _CLOSE_UP_CONTEXT, _PART_CONTEXT = 0.05, 0.4, 0.08
# An outline drawn on a larger image would be lost when the engine reduces it.
_CANVAS_PIXELS = 896 * 896
_OUTLINE_WIDTH, _NUMBER_SIZE = 4, 20


class Views:
    """The file is decoded once, when the first view is asked for. Any thread may ask."""

    def __init__(self, image: GroundingImage) -> None:
        self._image, self._frame = image, image.frame
        self._shared = SharedImage(image.file)

    def whole(self) -> Image.Image:
        return self._shared.whole()

    def close_up(self, item: Instance, context: float = _CLOSE_UP_CONTEXT) -> Image.Image:
        """The object with what is next to it, unmarked."""
        return self._shared.region(item.bbox, context)

    def focused(self, item: Instance) -> Image.Image:
        """The object alone, on grey."""
        return self._shared.focused(item.bbox, item.mask)

    def shows_a_look_alike(self, item: Instance) -> bool:
        """Whether its `close_up` shows another of its kind, for which a model may take it. Ask after discovery."""
        return item in self._with_look_alikes

    @cached_property
    def _with_look_alikes(self) -> set[Instance]:
        items = self._image.items
        _, kinds = np.unique([item.category for item in items], return_inverse=True)
        found = ambiguous(np.array([item.bbox for item in items], np.float64), kinds, _CLOSE_UP_CONTEXT)
        return set(compress(items, found))

    def cut_out(self, item: Instance) -> Image.Image:
        """The object alone on a blank ground. Without a mask, its box."""
        crop = self._shared.region(item.bbox, _CUT_OUT_CONTEXT)
        shape = self._shape(item, context_window(item.bbox, self._frame, _CUT_OUT_CONTEXT), crop.size)
        return Image.composite(crop, Image.new("RGB", crop.size, _BLANK), shape)

    def outlined(self, item: Instance) -> Image.Image:
        canvas = self._canvas.copy()
        _outline(canvas, self._shape(item, (0, 0, *self._frame), canvas.size), OUTLINE_COLOUR)
        return canvas

    def numbered(self, items: Sequence[Instance], *, whole: bool) -> Image.Image:
        """The objects outlined and numbered from 1, in the whole image or in the part of it around them."""
        if whole:
            window, canvas = (0, 0, *self._frame), self._canvas.copy()
        else:
            corners = corners_of(np.array([item.bbox for item in items], np.float64))
            low, high = corners[:, :2].min(axis=0), corners[:, 2:].max(axis=0)
            window = context_window([*low, *(high - low)], self._frame, _PART_CONTEXT)
            canvas = _as_canvas(self.whole().crop(window))
        shapes = [self._shape(item, window, canvas.size) for item in items]
        for place, shape in enumerate(shapes):
            _outline(canvas, shape, colour_of(place))
        pen, font = ImageDraw.Draw(canvas), ImageFont.load_default(_NUMBER_SIZE)
        for place, shape in enumerate(shapes):
            # On the upper edge, where it hides least of a small object.
            if box := shape.getbbox():
                top_row = np.flatnonzero(np.asarray(shape.crop((0, box[1], shape.width, box[1] + 1))))
                spot = np.clip((top_row[len(top_row) // 2], box[1]), _NUMBER_SIZE, np.array(canvas.size) - _NUMBER_SIZE)
                left, top, right, bottom = pen.textbbox(tuple(spot), str(place + 1), font, "mm")
                pen.rectangle((left - 3, top - 3, right + 3, bottom + 3), colour_of(place))
                pen.text(tuple(spot), str(place + 1), "black", font, "mm")
        return canvas

    @cached_property
    def _canvas(self) -> Image.Image:
        return _as_canvas(self.whole())

    def _shape(self, item: Instance, window: Window, size: tuple[int, int]) -> Image.Image:
        """The object's mask, or else its box, within `window` and at this size."""
        if item.mask:
            own = masks.bounds(item.mask)
        else:
            own = tuple(crop_windows(np.array([item.bbox], np.float64), np.array([self._frame]))[0].tolist())
        scale = np.tile(np.divide(size, np.subtract(window[2:], window[:2])), 2)
        left, top, right, bottom = ((np.array(own) - np.tile(window[:2], 2)) * scale).round().astype(int).tolist()
        patch = Image.fromarray(masks.decode_window(item.mask, own) if item.mask else np.ones((1, 1), bool))
        patch = patch.convert("L").resize((max(1, right - left), max(1, bottom - top)), Image.Resampling.BILINEAR)
        shape = Image.new("L", size)
        shape.paste(patch, (left, top))
        return shape


def _as_canvas(view: Image.Image) -> Image.Image:
    scale = math.sqrt(_CANVAS_PIXELS / (view.width * view.height))
    size = (max(1, int(view.width * scale)), max(1, int(view.height * scale)))
    return view.resize(size, Image.Resampling.BICUBIC, reducing_gap=3)


def _outline(canvas: Image.Image, shape: Image.Image, colour: str) -> None:
    """Outside the shape, so that the object's own pixels keep their colours."""
    if box := shape.getbbox():
        left, top = box[0] - _OUTLINE_WIDTH, box[1] - _OUTLINE_WIDTH
        near = shape.crop((left, top, box[2] + _OUTLINE_WIDTH, box[3] + _OUTLINE_WIDTH))
        near = near.point(lambda value: 255 * (value > 127))
        grown = near.filter(ImageFilter.BoxBlur(_OUTLINE_WIDTH)).point(lambda value: 255 * (value > 0))
        canvas.paste(colour, (left, top), ImageChops.subtract(grown, near))
