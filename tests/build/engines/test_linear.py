"""The CPU's faster products against the plain ones."""

import pytest

torch = pytest.importorskip("torch")

from mircaps_build.engines.local.linear import QuantizedLinear, attend_one_head, can_pack, can_quantize  # noqa: E402


def error_of(ours, exact):
    return float((ours - exact).norm() / exact.norm())


@pytest.mark.skipif(not can_quantize(torch.device("cpu")), reason="needs oneDNN")
@pytest.mark.parametrize(("spread", "offset"), [(1, 0), (1, 5), (1, -5), (0, 0)])
@torch.inference_mode()
def test_eight_bits_are_close_whatever_the_inputs_range(spread, offset):
    torch.manual_seed(0)
    exact, x = torch.nn.Linear(64, 32), torch.randn(1, 20, 64) * spread + offset

    assert error_of(QuantizedLinear(exact)(x), exact(x)) < 0.02


@pytest.mark.skipif(not can_quantize(torch.device("cpu")), reason="needs oneDNN")
@torch.inference_mode()
def test_the_largest_weights_times_the_largest_inputs_do_not_overflow():
    exact, x = torch.nn.Linear(64, 32), torch.ones(1, 20, 64)
    exact.weight.fill_(1)

    assert error_of(QuantizedLinear(exact)(x), exact(x)) < 0.02


@pytest.mark.skipif(not can_pack(torch.empty(0)), reason="needs oneDNN")
@pytest.mark.parametrize("offset", [-200, -20, 0, 30, 45, 200])
def test_attention_is_exact_however_high_or_low_its_scores(offset):
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 40, 16)
    query[:, 0], key[:, 0] = offset, 1

    assert error_of(attend_one_head(query, key, value.T.contiguous()), (query @ key.T).softmax(-1) @ value) < 1e-3
