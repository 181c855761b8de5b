"""Attention in 16 bits: each result is the float64 one of the same inputs, rounded once."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from attentions import both_passes, in_float64, operands, soft_cap
from narrow import BFLOAT16, FLOAT16, assert_rounded, exact
from support import assert_close, normal, on_any_threads, place, planned_steps

from hotloop import kernels
from hotloop.kernels import reference
from hotloop.kernels.core.plan import plans
from hotloop.kernels.cpu.attention import passes, plan

pytestmark = pytest.mark.cpu
SIZES = [  # N, H, G, T, S, D, E
    (1, 1, 1, 1, 1, 1, 1),
    (2, 3, 3, 5, 7, 3, 9),
    (1, 6, 1, 31, 33, 17, 15),
    (1, 2, 2, 65, 129, 65, 66),
    (8, 2, 1, 70, 301, 20, 33),
    (1, 1, 1, 300, 531, 7, 5),  # one head whose queries and keys are dealt to parts
    (2, 4, 2, 1, 530, 24, 41),  # one query against a cache
    (1, 1, 1, 1, 2700, 17, 17),
    (1, 2, 2, 3, 600, 33, 7),
    (1, 1, 1, 600, 20, 8, 8),  # one head that is split along its queries alone, and along its keys alone
    (1, 1, 1, 9, 1100, 8, 8),
    (1, 1, 1, 9, 250, 500, 520),  # more keys than the backward pass packs at a time
]
FEW_AND_MANY = pytest.mark.parametrize(("queries", "keys"), [(1, 700), (45, 100), (300, 290)])


def check(q, k, v, dy, mask=None, **options):
    """Compares both passes with float64, and returns y and the gradients."""
    logsumexp, *results = on_any_threads(lambda: both_passes(q, k, v, dy, mask, **options))
    expected_logsumexp, *expected = in_float64(q, k, v, dy, mask, **options)
    assert_close(logsumexp, expected_logsumexp, np.float32)
    for pair in zip(results, expected, strict=True):
        assert_rounded(*pair, q.dtype)
    return results


@pytest.fixture(params=["one block of keys", "several"])
def key_blocks(request, monkeypatch):
    """The backward pass's two ways to find the deltas. It takes the second by itself for many keys or few heads."""
    if request.param == "several":
        monkeypatch.setattr(plan, "_join_keys", lambda *_: False)
    plans.clear()
    yield
    plans.clear()


@pytest.mark.usefixtures("key_blocks")
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_both_passes_round_once_on_every_path(sizes):
    rng = np.random.default_rng(sizes)
    q, k, v, dy = operands(rng, BFLOAT16, *sizes)
    check(q, k, v, dy, causal=True)
    shape = [rng.choice([1, length]) for length in q.shape[:3]] + [k.shape[2]]
    check(q, k, v, dy, place(rng.random(shape) < 0.7, rng))
    check(q, k, v, dy, normal(rng, BFLOAT16, *shape), causal=rng.random() < 0.3, dropout=0.3, seed=1)


@pytest.mark.parametrize("queries", [1, 37])
def test_a_mask_broadcasts_in_every_way(queries):
    rng = np.random.default_rng(0)
    arrays, full = operands(rng, BFLOAT16, 2, 2, 1, queries, 35, 5, 6), (2, 2, queries, 35)
    for shape in sorted({*itertools.product(*[(1, length) for length in full]), full[2:], ()}):
        check(*arrays, normal(rng, BFLOAT16, *shape))


@pytest.mark.usefixtures("key_blocks")
@FEW_AND_MANY
def test_a_score_function(queries, keys):
    check(*operands(np.random.default_rng(0), BFLOAT16, 1, 2, 1, queries, keys, 9, 5), score=soft_cap)


@pytest.mark.usefixtures("key_blocks")
@FEW_AND_MANY
@pytest.mark.parametrize("hidden", [-np.inf, ml_dtypes.finfo(BFLOAT16).min], ids=["-inf", "lowest"])
def test_masks_that_hide_runs_of_keys_and_whole_rows(hidden, queries, keys):
    rng, (i, j) = np.random.default_rng(0), np.ogrid[:queries, :keys]
    arrays = operands(rng, BFLOAT16, 3, 1, 1, queries, keys, 4, 3)
    by_query = [(j > 20) & (j <= i + 3), abs(2 * i - j) < 27, (j <= i + 40) & (j % 31 != 7) & (i != 17)]
    for allowed in by_query, [j < 33, j > 60, j < 0]:
        check(*arrays, np.where(np.stack(allowed)[:, None], 0, hidden).astype(BFLOAT16))


def test_float16_whose_lowest_value_hides_no_key_that_scores_higher():
    rng = np.random.default_rng(0)
    q, k, v, dy = operands(rng, FLOAT16, 1, 2, 2, 40, 70, 4, 9)
    mask = np.where(np.arange(70) < 50, 0, np.finfo(FLOAT16).min).astype(FLOAT16)
    assert not check(q, k, v, dy, mask)[2][:, :, 50:].any()
    q[...], k[:, :, -1] = 256, 256
    np.testing.assert_array_equal(kernels.attention(q, k, v, mask).y, np.broadcast_to(v[:, :, -1:], dy.shape))


def test_float16_overflows_only_in_a_result_and_a_nan_survives():
    q, v = np.full((1, 1, 20, 4), 300, FLOAT16), np.full((1, 1, 20, 4), 60000, FLOAT16)
    v[..., 3] = np.nan
    y, logsumexp = kernels.attention(q, q, v, causal=True)
    np.testing.assert_array_equal(y, v)
    dv = kernels.attention_backward(v, q, q, v, y=y, logsumexp=logsumexp, causal=True).dv
    np.testing.assert_array_equal(dv[0, 0, [0, -1]], [[np.inf] * 3 + [np.nan], [3000] * 3 + [np.nan]])


@pytest.mark.parametrize("shape", [(9, 40), (3, 1, 9, 40), (4, 1, 40)], ids=str)
def test_a_shared_masks_gradient_is_rounded_after_the_last_heads(shape, monkeypatch):
    rng = np.random.default_rng(0)
    monkeypatch.setattr(passes, "_DMASK_BYTES", 1)
    plans.clear()
    check(*operands(rng, BFLOAT16, 3, 4, 2, 9, 40, 5, 6), normal(rng, BFLOAT16, *shape))
    plans.clear()


@FEW_AND_MANY
@pytest.mark.parametrize("accumulate", [False, True])
def test_given_outputs_and_each_gradient_alone(accumulate, queries, keys):
    rng = np.random.default_rng(queries)
    (q, k, v, dy), mask = operands(rng, BFLOAT16, 1, 2, 1, queries, keys, 5, 19), normal(rng, BFLOAT16, queries, keys)
    _, expected, *gradients = in_float64(q, k, v, dy, mask)
    y, logsumexp = kernels.attention(q, k, v, mask, out=normal(rng, BFLOAT16, *dy.shape))
    assert_rounded(y, expected, BFLOAT16)
    for index, gradient in enumerate(gradients):
        needs, given = [i == index for i in range(4)], normal(rng, BFLOAT16, *gradient.shape)
        expected, out = gradient.numpy() + exact(given)[0] * accumulate, [given if n else None for n in needs]
        options = {"needs": needs, "out": out, "accumulate": accumulate}
        assert kernels.attention_backward(dy, q, k, v, mask, y=y, logsumexp=logsumexp, **options)[index] is given
        assert_rounded(given, expected, BFLOAT16)


@pytest.mark.parametrize("empty", ["N", "T", "S", "D", "E"])
def test_an_axis_may_be_empty(empty):
    sizes = {"N": 2, "H": 4, "G": 2, "T": 3, "S": 5, "D": 6, "E": 7} | {empty: 0}
    q, k, v, dy = operands(np.random.default_rng(0), BFLOAT16, *sizes.values())
    logsumexp, y, *gradients = both_passes(q, k, v, dy)
    expected = reference.attention(q, k, v)
    assert_rounded(y, expected[0], BFLOAT16)
    assert_close(logsumexp, expected[1], np.float32)
    assert [(gradient.shape, gradient.dtype) for gradient in gradients] == [(x.shape, BFLOAT16) for x in (q, k, v)]


def test_no_operand_or_result_is_copied_where_heads_are_many():
    q = np.ones((8, 8, 200, 8), BFLOAT16)
    assert len(planned_steps(lambda: both_passes(q, q, q, q))) == 2


@pytest.mark.parametrize(
    ("name", "dtype", "message"),
    [
        ("k", np.float32, "k must .*bfloat16.*float32"),
        ("dy", FLOAT16, "dy must .*bfloat16.* float16"),
        ("mask", np.float32, "mask must be bool, or bfloat16 like the other arrays; got float32"),
        ("logsumexp", BFLOAT16, "logsumexp must .*float32.*bfloat16"),
    ],
)
def test_mixed_dtypes_are_refused_by_name(name, dtype, message):
    arguments = dict.fromkeys(("dy", "q", "k", "v", "mask", "y"), np.ones((1, 1, 3, 3), BFLOAT16))
    arguments["logsumexp"] = np.ones((1, 1, 3), np.float32)
    with pytest.raises(TypeError, match=message):
        kernels.attention_backward(**arguments | {name: arguments[name].astype(dtype)})
