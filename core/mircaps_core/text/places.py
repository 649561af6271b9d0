"""What boxes prove, in words: where they lie in the frame, and where they lie from one another."""

from collections.abc import Sequence

Corners = tuple[float, float, float, float]
"""Left, top, right and bottom, as fractions of the frame."""

MOST_OF_THE_FRAME = "across most of the frame"
_CELLS = (
    ("at the top left", "at the top", "at the top right"),
    ("on the left", "in the centre", "on the right"),
    ("at the bottom left", "at the bottom", "at the bottom right"),
)
_ROWS = ("across the top", "across the middle", "across the bottom")
_ROW_PARTS = ("in the upper part of the frame", "around the middle of the frame", "in the lower part of the frame")
_COLUMNS = ("on the left", "down the middle", "on the right")
_WIDE = 0.8
_LARGE_AREA = 0.6
_NEAR = 0.25


def _third(low: float, high: float) -> int:
    """Which third of the frame holds the midpoint."""
    return 0 if low + high < 2 / 3 else 2 if low + high > 4 / 3 else 1


def place(box: Corners) -> str:
    """Say where one box is, by the ninth of the frame that holds its centre unless it is too large for that."""
    left, top, right, bottom = box
    if right - left < _WIDE:
        return _CELLS[_third(top, bottom)][_third(left, right)]
    large = (right - left) * (bottom - top) > _LARGE_AREA
    return MOST_OF_THE_FRAME if large else _ROWS[_third(top, bottom)]


def shared_place(boxes: Sequence[Corners]) -> str:
    """Say where several boxes are, in the narrowest terms that hold for the centre of each."""
    columns = {_third(box[0], box[2]) for box in boxes}
    rows = {_third(box[1], box[3]) for box in boxes}
    if len(columns) == 1:
        return _CELLS[min(rows)][min(columns)] if len(rows) == 1 else _COLUMNS[min(columns)]
    if columns == {0, 2}:
        return "on the left and right"
    if len(columns) == 3:
        return _ROWS[min(rows)] if len(rows) == 1 else "across the frame"
    if len(rows) == 1 and 1 not in rows:
        return _ROW_PARTS[min(rows)]
    if all(box[0] + box[2] < 1 for box in boxes):
        return "in the left half of the frame"
    if all(box[0] + box[2] > 1 for box in boxes):
        return "in the right half of the frame"
    return "across the left and centre" if 0 in columns else "across the centre and right"


def relation(box: Corners, anchor: Corners) -> str:
    """Say where `box` is from `anchor`, in words that the anchor's name follows; "" where no relation is plain.

    A direction needs the two boxes wholly apart along it, yet near, and level with each other across it.
    """
    left, top, right, bottom = box
    anchor_left, anchor_top, anchor_right, anchor_bottom = anchor
    if anchor_top <= (top + bottom) / 2 <= anchor_bottom:
        if 0 <= anchor_left - right < _NEAR:
            return "to the left of"
        if 0 <= left - anchor_right < _NEAR:
            return "to the right of"
    elif anchor_left <= (left + right) / 2 <= anchor_right:
        if 0 <= anchor_top - bottom < _NEAR:
            return "above"
        if 0 <= top - anchor_bottom < _NEAR:
            return "below"
    return ""
