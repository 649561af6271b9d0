import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from mircaps_core import masks
from mircaps_core.errors import MircapsError

quick = settings(max_examples=100, derandomize=True, deadline=None)
shapes = st.tuples(st.integers(1, 12), st.integers(1, 12))
bitmaps = shapes.flatmap(lambda shape: arrays(bool, shape))
pairs = shapes.flatmap(lambda shape: st.tuples(arrays(bool, shape), arrays(bool, shape)))


def reference(mask):
    theirs = pytest.importorskip("pycocotools.mask").encode(np.asfortranarray(mask, np.uint8))
    return {"size": theirs["size"], "counts": theirs["counts"].decode()}


@quick
@given(bitmaps)
def test_rle_equals_that_of_pycocotools_and_decodes_to_the_mask(mask):
    rle = masks.encode(mask)

    assert np.array_equal(masks.decode(rle), mask)
    assert rle == reference(mask)


def test_long_runs_of_a_4k_image_equal_those_of_pycocotools():
    mask = np.zeros((2160, 3840), bool)
    mask[100:2000, 3000:3100] = mask[:, 5:900] = mask[7, 3500] = mask[-1, -1] = True

    assert masks.encode(mask) == reference(mask)
    assert np.array_equal(masks.decode(reference(mask)), mask)


@quick
@given(pairs)
def test_geometry_on_rle_equals_geometry_on_bitmaps(pair):
    one, other = pair
    first, second = masks.encode(one), masks.encode(other)
    rows, columns = np.nonzero(one)
    corners = (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1) if one.any() else (0, 0, 0, 0)
    rest = masks.covered([masks.edges_of(first)], without=[masks.edges_of(second)])

    assert masks.area(first) == one.sum()
    assert masks.bounds(first) == corners
    assert masks.union([first, second]) == masks.encode(one | other)
    assert masks.iou(first, second) == (one & other).sum() / max((one | other).sum(), 1)
    assert masks.from_edges(rest, one.shape) == masks.encode(one & ~other)


@quick
@given(bitmaps)
def test_a_mask_is_rebuilt_from_the_window_around_it(mask):
    rle = masks.encode(mask)
    left, top, _, _ = window = masks.bounds(rle)

    assert masks.encode_window(masks.decode_window(rle, window), left, top, mask.shape) == rle


@pytest.mark.parametrize("counts", ["", "2", "23", "2b", "2 2", "é", "o" * 20 + "0"])
def test_damaged_counts_are_refused(counts):
    with pytest.raises(MircapsError, match="counts"):
        masks.decode({"size": [2, 2], "counts": counts})
