"""The parts of the transformers engine that whole answers do not pin down."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from mircaps_build.engines import Sampling, YesNo  # noqa: E402
from mircaps_build.engines.local.devices import best_model  # noqa: E402
from mircaps_build.engines.local.families import FAMILIES  # noqa: E402
from mircaps_build.engines.local.sampling import Sampler, choose_tokens  # noqa: E402
from mircaps_build.engines.local.tree import FIRST, LAST, POSITIONS, TOKEN, Row, Tree  # noqa: E402


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5), min_size=1, max_size=8))
def test_every_row_of_a_tree_sees_the_image_and_exactly_its_own_prompt(prompts):
    tree, rows = Tree([7, 8]), [Row(index, YesNo(""), prompt) for index, prompt in enumerate(prompts)]

    tree.plant(rows)

    for row in rows:
        table = tree.table[:, : row.slot + 1]
        seen = table[:, (table[FIRST] <= row.number) & (row.number <= table[LAST])]
        assert seen[TOKEN].tolist() == [7, 8, *row.prompt]
        assert seen[POSITIONS].tolist() == [list(range(2 + len(row.prompt)))] * 3


def test_the_start_that_prompts_share_is_read_once():
    tree = Tree([7])

    tree.plant([Row(index, YesNo(""), [1, 2, 3, index]) for index in range(5)])

    assert tree.length == 1 + 3 + 5


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [(1, 1, [0.1, 0.6, 0.3]), (1, 0.8, [0, 2 / 3, 1 / 3]), (0.5, 1, [1 / 46, 36 / 46, 9 / 46]), (0, 1, [0, 1, 0])],
)
def test_tokens_are_drawn_as_often_as_the_sampling_says(temperature, top_p, expected):
    samplers = [Sampler(Sampling(temperature, top_p, seed)) for seed in range(4000)]

    tokens = choose_tokens(torch.tensor([0.1, 0.6, 0.3]).log().expand(4000, 3), samplers)

    assert (tokens.bincount(minlength=3) / 4000).tolist() == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize(
    ("device", "gibibytes", "name"),
    [("cuda", 79, "5-14B"), ("cuda", 23.6, "5-8B"), ("mps", 10.7, "5-2B"), ("cuda", 2, "256M"), ("cpu", 512, "256M")],
)
def test_the_default_model_is_the_largest_that_fits(device, gibibytes, name):
    assert name in best_model(device, gibibytes * 2**30)


def test_a_small_crop_is_not_blown_up_into_many_tiles():
    images = SimpleNamespace(size={"height": 448, "width": 448}, max_patches=12)

    tiles = [
        FAMILIES["internvl"].image_options(images, size, 896**2)["max_patches"] for size in [(40, 300), (4000, 3000)]
    ]

    assert tiles == [1, 4]
