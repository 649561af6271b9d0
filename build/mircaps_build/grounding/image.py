"""An image on its way through the stages, as plain values that can be sent to another process."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from mircaps_core.boxes import box_keys
from mircaps_core.columns import texts
from mircaps_core.folder.grounding import Kind, scene_subjects
from mircaps_core.images.files import ImageFile
from mircaps_core.masks import Rle

# Takes one result, a row of `grounding.SCHEMAS[kind]`.
Keep: TypeAlias = Callable[[Kind, Mapping[str, Any]], None]


@dataclass(eq=False)
class Item:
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
class Picture:
    """The stages fill in `items` as they go."""

    image_id: str
    sha256: str
    file: ImageFile
    width: int
    height: int
    items: list[Item] = field(default_factory=list)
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

    def subject_of(self, category: str, bbox: Sequence[float]) -> int:
        return int(box_keys(texts([self.sha256]), texts([category]), np.array([bbox], np.float64))[0])

    def shows(self, item: Item) -> bool:
        return item.bbox[1] + 1 <= self.frame[1]
