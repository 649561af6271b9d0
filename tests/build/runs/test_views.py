import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mircaps_build.runs.views import SharedImage, ambiguous, context_window
from mircaps_core import masks
from mircaps_core.images.files import ImageFile

RED, GREY, MAGENTA = (255, 0, 0), (128, 128, 128), (255, 0, 255)


@pytest.fixture
def red(tmp_path):
    Image.new("RGB", (100, 100), RED).save(tmp_path / "red.png")
    return SharedImage(ImageFile(tmp_path / "red.png"))


def across(view, *shares):
    return [view.getpixel((int(share * view.width), view.height // 2)) for share in shares]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.tuples(st.integers(1, 5000), st.integers(1, 5000)), st.lists(st.floats(0, 1), min_size=4, max_size=4))
def test_a_window_holds_its_box_and_stays_in_the_frame(frame, shares):
    (x1, x2), (y1, y2) = (sorted(share * side for share in shares[at::2]) for at, side in enumerate(frame))

    left, top, right, bottom = context_window((x1, y1, x2 - x1, y2 - y1), frame, 0.25)

    assert 0 <= left < right <= frame[0] and 0 <= top < bottom <= frame[1]
    assert left <= x1 and top <= y1 and right >= x2 - 1e-6 and bottom >= y2 - 1e-6


def test_a_thin_box_gets_more_context_across():
    assert context_window((495, 400, 10, 200), (1000, 1000), 0.25) == (425, 350, 575, 650)


@pytest.mark.parametrize(("mask_width", "right_half"), [(20, GREY), (1, RED), (0, RED)])
def test_a_focused_view_shows_the_mask_or_if_that_is_a_speck_the_box(red, mask_width, right_half):
    mask = masks.encode_window(np.ones((40, mask_width), bool), 30, 30, (100, 100))

    assert across(red.focused((30, 30, 40, 40), mask), 0.02, 0.3, 0.7, 0.98) == [GREY, RED, right_half, GREY]


def test_a_mark_lies_outside_its_box_and_shows_at_the_frames_edge_too(red):
    assert across(red.marked((30, 30, 40, 40), 0.25), 0.1, 0.163, 0.175) == [RED, MAGENTA, RED]
    assert across(red.marked((0, 30, 40, 40), 0.25), 0) == [MAGENTA]


def test_a_box_is_ambiguous_if_its_view_shows_enough_of_another_of_its_kind():
    large, small_on_it, other_kind, far = (0, 0, 100, 100), (40, 40, 20, 20), (0, 0, 90, 90), (500, 0, 100, 100)

    found = ambiguous(np.array([large, small_on_it, other_kind, far], float), np.array([0, 0, 1, 0]), 0.25)

    assert found.tolist() == [False, True, False, False]
