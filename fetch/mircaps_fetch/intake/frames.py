"""Which frame an image's boxes were drawn in: the upright image, the pixels as stored, or a resized copy."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from mircaps_core.images.reading import Header
from mircaps_core.report import Report
from mircaps_fetch.intake.spec import BoxFrame
from mircaps_fetch.intake.staging import Probe
from mircaps_fetch.labels.model import LabelledImage

# Tools disagree by a pixel or so about an image's size.
_SLACK = 2


class Placement(NamedTuple):
    """Multiply the corners by `scale`, then, if `stored`, turn them upright."""

    scale: tuple[float, float] = (1, 1)
    stored: bool = False


def place_boxes(
    images: Sequence[LabelledImage], probes: Sequence[Probe], forced: BoxFrame | None, report: Report
) -> list[Placement]:
    """A placement for each image. One whose labels were made for another image's size gets `dropped`."""
    evident = [
        None if probe.dropped or forced else _evident_frame(image, probe.header)
        for image, probe in zip(images, probes, strict=True)
    ]
    votes = Counter(filter(None, evident))
    # Current labelling tools show the image upright.
    usual = forced or ("stored" if votes["stored"] > votes["upright"] else "upright")
    placements = []
    for image, probe, frame in zip(images, probes, evident, strict=True):
        header, declared = probe.header, image.declared_size
        if probe.dropped or not image.boxes:
            placements.append(Placement())
            continue
        stored = header.orientation != 1 and (frame or usual) == "stored"
        if stored:
            report.add("boxes turned: the image is EXIF-rotated", image.member.path)
        elif header.orientation != 1 and not (frame or forced):
            report.add("boxes taken as drawn upright on an EXIF-rotated image (see --box-frame)", image.member.path)
        size = header.stored_size if stored else (header.width, header.height)
        scale: tuple[float, float] = size if image.normalised else (1, 1)
        if declared and min(declared) > 0 and not _near(declared, size):
            detail = f"labelled at {declared[0]:g}x{declared[1]:g}, is {size[0]}x{size[1]}"
            if _same_shape(declared, size):
                scale = (size[0] / declared[0], size[1] / declared[1])
                report.add("boxes scaled: the image was resized after labelling", image.member.path, detail)
            elif not forced:
                probe.dropped = "image dropped: its labels are for another size (--box-frame upright keeps it)"
                probe.detail = detail
        placements.append(Placement(scale, stored))
    return placements


def _evident_frame(image: LabelledImage, header: Header) -> BoxFrame | None:
    """Only a quarter turn of an image that is not square leaves evidence."""
    if header.orientation < 5 or image.normalised:
        return None
    sizes: dict[BoxFrame, tuple[int, int]] = {"upright": (header.width, header.height), "stored": header.stored_size}
    if image.declared_size and min(image.declared_size) > 0:
        fitting = [frame for frame, size in sizes.items() if _same_shape(image.declared_size, size)]
    else:
        fitting = [
            frame
            for frame, (width, height) in sizes.items()
            if not any(box.x2 > width + _SLACK or box.y2 > height + _SLACK for box in image.boxes or ())
        ]
    return fitting[0] if len(fitting) == 1 else None


def _near(declared: tuple[float, float], size: tuple[int, int]) -> bool:
    return abs(declared[0] - size[0]) <= _SLACK and abs(declared[1] - size[1]) <= _SLACK


def _same_shape(declared: tuple[float, float], size: tuple[int, int]) -> bool:
    return _near(declared, size) or abs(declared[0] * size[1] / (declared[1] * size[0]) - 1) < 0.01
