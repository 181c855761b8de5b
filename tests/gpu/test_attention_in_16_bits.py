"""Attention in 16 bits, whose products on the tensor cores take weights and their gradients in 16 bits too."""

import ml_dtypes
import numpy as np
import pytest
from attentions import both_passes, in_float64, operands, soft_cap
from narrow import BFLOAT16, FLOAT16, exact
from support import assert_close, normal, on_any_threads

from hotloop import kernels

from . import mirror

pytestmark = pytest.mark.every_case


@pytest.fixture(autouse=True)
def _mirrored(monkeypatch):
    mirror.install(monkeypatch)


def check(q, k, v, dy, mask=None, **options):
    """A result has been through up to four roundings, of half a unit each: of y, weights, gradients, and its own."""
    logsumexp, *results = on_any_threads(lambda: both_passes(q, k, v, dy, mask, **options))
    expected_logsumexp, *expected = in_float64(q, k, v, dy, mask, **options)
    assert_close(logsumexp, expected_logsumexp, np.float32)
    for found, tensor in zip(results, expected, strict=True):
        values = tensor.detach().numpy()
        assert (found.dtype, found.shape) == (q.dtype, values.shape)
        bound = 2 * float(ml_dtypes.finfo(q.dtype).eps) * abs(values).max(initial=1)
        np.testing.assert_allclose(*exact(found), values, 0, bound)
    return results


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "sizes",  # N, H, G, T, S, D, E
    [(1, 1, 1, 1, 1, 1, 1), (2, 4, 2, 70, 33, 17, 9), (1, 1, 1, 260, 330, 64, 64), (1, 2, 1, 130, 140, 72, 128)],
    ids=str,
)
def test_sizes_round_the_tile_edges(sizes, causal):
    check(*operands(np.random.default_rng(sizes), FLOAT16, *sizes), causal=causal)


def test_heads_that_are_too_wide_for_the_tensor_cores():
    check(*operands(np.random.default_rng(0), BFLOAT16, 1, 1, 1, 35, 40, 130, 7))


@pytest.mark.parametrize("shape", [(2, 2, 70, 90), (70, 90), (2, 1, 1, 90)], ids=str)
def test_masks_and_dropout(shape):
    rng = np.random.default_rng(0)
    arrays = operands(rng, BFLOAT16, 2, 2, 1, 70, 90, 16, 24)
    check(*arrays, rng.random(shape) < 0.7, causal=True)
    check(*arrays, normal(rng, BFLOAT16, *shape), dropout=0.3, seed=1)


@pytest.mark.parametrize("hidden", [-np.inf, ml_dtypes.finfo(BFLOAT16).min], ids=["-inf", "lowest"])
def test_a_mask_that_hides_whole_rows(hidden):
    i, j = np.ogrid[:70, :90]
    mask = np.where((j > 20) & (j <= i + 3), 0, hidden).astype(BFLOAT16)
    check(*operands(np.random.default_rng(0), BFLOAT16, 1, 1, 1, 70, 90, 8, 8), mask)


def test_a_score_function_and_a_mask_on_wide_heads():
    rng = np.random.default_rng(0)
    check(*operands(rng, FLOAT16, 1, 2, 1, 45, 100, 128, 80), rng.random((45, 100)) < 0.9, score=soft_cap)


def test_an_address_that_is_not_aligned_gives_the_same_bits():
    memory = np.random.default_rng(0).standard_normal((4, 1, 2, 80, 32)).astype(FLOAT16)
    found = [both_passes(*arrays) for arrays in (memory[..., 1:17], memory[..., 1:17].copy())]
    for pair in zip(*found, strict=True):
        np.testing.assert_array_equal(*pair)


def test_float16_overflows_in_no_score_and_a_nan_survives():
    q, v = np.full((1, 1, 20, 4), 300, FLOAT16), np.full((1, 1, 20, 4), 60000, FLOAT16)
    v[..., 3] = np.nan
    np.testing.assert_array_equal(kernels.attention(q, q, v, causal=True).y, v)
