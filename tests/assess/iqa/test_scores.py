import csv
import math

import numpy as np
import pytest

from mircaps_assess.iqa import coefficients, quality_scores
from mircaps_assess.pixels.batch import grey_of
from mircaps_core.images.reading import decode
from tests.builders import make_image


def textured(seed, size):
    noise = np.random.default_rng(seed).normal(0, 6, size[::-1])
    return (grey_of(np.asarray(make_image(seed, size))) + noise).clip(0, 255).astype(np.uint8)


@pytest.fixture(scope="module")
def errors(shared_data):
    """For each score, how far we and pyiqa are from MATLAB on each of the five images."""
    folder = shared_data / "metrics" / "iqa"
    (_, *names), *rows = csv.reader((folder / "expected.csv").read_text().splitlines())
    expected = {row[0]: np.array(row[1:], float) for row in rows}
    ours = [quality_scores(grey_of(decode((folder / "images" / name).read_bytes()))) for name in names]
    return {
        metric: (abs(np.array(own) - expected[metric]), abs(expected[f"{metric}(pyiqa)"] - expected[metric]))
        for metric, own in zip(ours[0]._fields, zip(*ours, strict=True), strict=True)
    }


def test_niqe_is_closer_to_matlab_than_pyiqa_is(errors):
    ours, pyiqa = errors["niqe"]
    assert ours.max() < 0.04 < pyiqa.max()


def test_piqe_equals_matlab_to_the_published_digits(errors):
    assert errors["piqe"][0].max() <= 0.005


def test_brisque_is_closer_to_matlab_than_pyiqa_is(errors):
    ours, pyiqa = errors["brisque"]
    assert ours.max() < pyiqa.max()


def slow_coefficients(plane, border):
    bell = np.exp(-0.5 * (np.arange(-3, 4) / (7 / 6)) ** 2)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(plane.astype(float), 3, border), (7, 7))
    mean, square = ((values * np.outer(bell, bell) / bell.sum() ** 2).sum((2, 3)) for values in (windows, windows**2))
    return (plane - mean) / (np.sqrt(abs(square - mean**2)) + 1)


@pytest.mark.parametrize("seed", range(12))
def test_coefficients_shared_between_scores_equal_those_computed_afresh(seed):
    rng = np.random.default_rng(seed)
    whole = rng.integers(0, 256, rng.integers(1, 70, 2), np.uint8)
    shared, plane = coefficients.normalised(whole, "edge"), whole
    for border in ("constant", "edge"):
        plane = plane[: rng.integers(1, plane.shape[0] + 1), : rng.integers(1, plane.shape[1] + 1)]
        found = coefficients.redo_borders(shared, plane, border)
        np.testing.assert_allclose(found, slow_coefficients(plane, border), atol=1e-5)


def test_scores_do_not_depend_on_how_the_image_is_cut_into_bands(monkeypatch):
    grey = textured(0, (333, 301))
    whole = quality_scores(grey)
    monkeypatch.setattr(coefficients, "_BAND_PIXELS", 1)
    assert quality_scores(grey) == pytest.approx(whole, abs=1e-3)


def test_piqe_judges_a_dim_image_as_if_it_were_stretched_to_white():
    dim = textured(1, (200, 120)) // 3
    dim[0, 0] = 85
    assert quality_scores(dim).piqe == quality_scores(dim * 3).piqe


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [(1, 1), (3, 500), (60, 60), (191, 96)])
def test_an_image_with_fewer_than_two_blocks_has_no_niqe(size):
    scores = quality_scores(textured(2, size))
    assert math.isnan(scores.niqe)
    assert scores.piqe > 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("level", [0, 90, 255])
def test_a_flat_image_has_no_niqe_and_the_worst_piqe(level):
    scores = quality_scores(np.full((200, 200), level, np.uint8))
    assert math.isnan(scores.niqe)
    assert scores.piqe == 100
