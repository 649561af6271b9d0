"""The segmenter and the detector behind two small interfaces. Torch is imported only when one is opened."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from PIL import Image

from mircaps_build.extras import require_extra
from mircaps_core.boxes import Floats
from mircaps_core.masks import Rle

DEFAULT_DETECTOR = "google/owlv2-base-patch16-ensemble"


class ScoredMask(NamedTuple):
    """`score` is the segmenter's own estimate of the mask's IoU with the object."""

    mask: Rle
    score: float


class Detection(NamedTuple):
    """`corners` are left, top, right and bottom in pixels, inside the image and at least a pixel apart."""

    category: str
    score: float
    corners: Sequence[float]


class BoxMasks(Protocol):
    def from_boxes(self, corners: Floats) -> list[ScoredMask]:
        """A mask within each box."""


class Embedding(BoxMasks, Protocol):
    """An image that has been encoded, once, and can be prompted any number of times."""

    def from_points(self, points: Floats, corners: Floats) -> list[ScoredMask]:
        """A mask within each box for its points, given as [box, point, x and y]."""

    def everything(self, taken: Sequence[Rle]) -> list[ScoredMask]:
        """The sure and stable masks at a grid of points outside `taken`. They may overlap."""


class Segmenter(Protocol):
    origin: str

    def embed(self, image: Image.Image, size: Sequence[int]) -> Embedding:
        """Masks will have this height and width, of which `image` may lack the last rows."""

    def for_boxes(self, image: Image.Image, size: Sequence[int]) -> BoxMasks:
        """As `embed`, for a few of the image's boxes. Where that is slow, their masks may be a little coarser."""


class Detector(Protocol):
    origin: str
    # The categories that it knows; None if it finds whatever it is told to.
    vocabulary: frozenset[str] | None

    def detect(self, image: Image.Image, categories: Sequence[str]) -> list[Detection]: ...


def default_segmenter(device: str | None) -> str:
    _require_build_extra()
    from mircaps_build.engines.local.devices import choose_device

    return "facebook/sam-vit-huge" if choose_device(device).type == "cuda" else "facebook/sam-vit-base"


def open_segmenter(name: str, device: str | None, dtype: str | None) -> Segmenter:
    _require_build_extra()
    from mircaps_build.perception.sam import load_sam

    return load_sam(name, device, dtype)


def open_detector(name: str, device: str | None, threshold: float | None) -> Detector:
    _require_build_extra()
    from mircaps_build.perception.detectors import load_detector

    return load_detector(name, device, threshold)


def _require_build_extra() -> None:
    require_extra("build", "Making masks and discovering objects", "Or do without: --boxes-only --no-discover")
