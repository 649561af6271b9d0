"""Why a caption was not joined."""

from enum import IntEnum


class Miss(IntEnum):
    """Stands where a position would, for a caption that has none."""

    UNKNOWN_IMAGE = -1
    SEVERAL_IMAGES = -2
    IMAGE_DROPPED = -3
    NO_KEY = -4
    NO_SUCH_BOX = -5
    SEVERAL_BOXES = -6
    OTHER_CATEGORY = -7
    BOX_DROPPED = -8
    BOX_GONE = -9
    ORDER_UNKNOWN = -10


REASONS = {
    Miss.UNKNOWN_IMAGE: "no picture has that name",
    Miss.SEVERAL_IMAGES: "several pictures have that name",
    Miss.IMAGE_DROPPED: "its picture was dropped",
    Miss.NO_KEY: "its box key is missing or not a number",
    Miss.NO_SUCH_BOX: "the picture has no such box",
    Miss.SEVERAL_BOXES: "it fits several boxes",
    Miss.OTHER_CATEGORY: "its category is not that box's",
    Miss.BOX_DROPPED: "its box was dropped",
    Miss.BOX_GONE: "its box is no longer in the labels",
    Miss.ORDER_UNKNOWN: "the order of the boxes that it counts is unknown",
}
