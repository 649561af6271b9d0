import numpy as np
import pytest

from mircaps_assess.statistics.figures import choose, mean_interval, rate_interval
from mircaps_core.columns import texts

IDS = texts([f"source/{number}" for number in range(400)])


def test_a_larger_sample_contains_a_smaller_one_and_another_seed_gives_another():
    small, large = choose(IDS, 20, 0), choose(IDS, 100, 0)
    assert (small.sum(), large.sum(), (small & large).sum()) == (20, 100, 20)
    assert (small != choose(IDS, 20, 1)).any()


@pytest.mark.parametrize("size", [4, 8, 40, 300])
def test_intervals_hold_the_true_mean_95_times_in_100_although_captions_come_in_groups(size):
    rng = np.random.default_rng(0)
    images = np.repeat(np.arange(len(IDS)), 7)
    scores = rng.normal(28, 3, len(IDS))[images] + rng.normal(0, 1, len(images))
    hits = 0
    for seed in range(600):
        drawn = choose(IDS, size, seed)[images]
        low, high = mean_interval(scores[drawn], size / len(IDS), images[drawn])
        hits += low <= scores.mean() <= high
    assert 0.925 < hits / 600 < 0.975


def test_one_image_gives_no_interval():
    assert mean_interval(np.array([1.0, 2.0]), 0.1, np.array([5, 5])) is None


def test_a_clean_sample_does_not_prove_a_clean_dataset():
    assert rate_interval(0, 100, 0) == pytest.approx((0, 0.037), abs=1e-4)
