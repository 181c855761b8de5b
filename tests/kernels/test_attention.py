import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from attentions import both_passes, is_additive, operands
from support import assert_close, assert_gradient, leaves, normal, on_any_threads, place, with_gradients

from hotloop import kernels
from hotloop.kernels import math as m
from hotloop.kernels import reference
from hotloop.kernels.core.plan import plans
from hotloop.kernels.cpu.attention import passes

SIZES = [  # N, H, G, T, S, D, E
    (1, 1, 1, 1, 1, 1, 1),
    (2, 3, 3, 5, 7, 3, 9),
    (2, 4, 2, 6, 16, 8, 16),
    (1, 6, 1, 31, 33, 17, 15),
    (1, 2, 2, 64, 32, 64, 64),
    (1, 1, 1, 65, 129, 65, 130),
    (1, 2, 1, 197, 63, 20, 33),
    (1, 1, 1, 300, 531, 7, 5),
    (1, 1, 1, 40, 1, 4, 4),
    (2, 4, 2, 1, 530, 24, 40),  # one query against a cache
    (1, 1, 1, 1, 2500, 16, 16),
    (1, 2, 2, 3, 600, 33, 7),
    (1, 1, 1, 600, 20, 8, 8),  # one head that is split along its queries alone, and along its keys alone
    (1, 1, 1, 9, 1100, 8, 8),
    (1, 1, 1, 9, 250, 250, 260),  # more keys than the backward pass packs at a time
]


def by_pytorch(q, k, v, dy, mask=None, causal=False, scale=None):
    """y and the gradients, in float64."""
    inputs = leaves(q, k, v, *[mask] * is_additive(mask))
    bias = torch.zeros(*q.shape[:3], k.shape[2], dtype=torch.float64)
    if mask is not None:
        bias = bias + inputs[3] if is_additive(mask) else bias.masked_fill(~torch.from_numpy(mask.copy()), -math.inf)
    if causal:
        bias = bias.masked_fill(torch.ones(bias.shape[2:], dtype=bool).triu(1), -math.inf)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        y = F.scaled_dot_product_attention(*inputs[:3], bias, scale=scale, enable_gqa=True)
    return with_gradients(y, inputs, dy)


def check(q, k, v, dy, mask=None, **options):
    """Compares both passes with the reference and PyTorch, and returns their results."""
    logsumexp, y, *gradients = results = on_any_threads(lambda: both_passes(q, k, v, dy, mask, **options))
    for actual, expected in zip((y, logsumexp), reference.attention(q, k, v, mask, **options), strict=True):
        assert_close(actual, expected, q.dtype)
    for actual, expected in zip((y, *gradients), by_pytorch(q, k, v, dy, mask, **options), strict=True):
        assert_close(actual, expected, q.dtype)
    return results


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_both_passes_agree_with_pytorch_and_the_reference(sizes, causal, dtype):
    rng = np.random.default_rng([*sizes, causal])
    q, k, v, dy = operands(rng, dtype, *sizes)
    check(q, k, v, dy, causal=causal)
    shape = [rng.choice([1, length]) for length in q.shape[:3]] + [k.shape[2]]
    mask = place(rng.random(shape) < 0.7, rng) if rng.random() < 0.5 else normal(rng, dtype, *shape)
    check(q, k, v, dy, mask, causal=causal, scale=-0.2)


@pytest.mark.parametrize("queries", [1, 37])
def test_a_mask_broadcasts_in_every_way(queries, dtype):
    rng = np.random.default_rng(0)
    arrays, full = operands(rng, dtype, 2, 2, 1, queries, 35, 5, 6), (2, 2, queries, 35)
    for shape in sorted({*itertools.product(*[(1, length) for length in full]), full[1:], full[2:], full[3:], ()}):
        causal = rng.random() < 0.3
        check(*arrays, normal(rng, dtype, *shape), causal=causal)
        options = {"mask": place(rng.random(shape) < 0.7, rng), "causal": causal}
        assert_close(kernels.attention(*arrays[:3], **options).y, reference.attention(*arrays[:3], **options)[0], dtype)
    dmask = check(*arrays, np.broadcast_to(normal(rng, dtype, 35), full))[-1]
    assert dmask.shape == full


def test_results_have_their_operands_memory_order_and_inputs_may_be_broadcast(dtype):
    rng = np.random.default_rng(0)
    q, k, v = normal(rng, dtype, 2, 19, 3, 4, 8, layout="row-major").transpose(2, 0, 3, 1, 4)  # one merged projection
    _, y, *gradients = check(q, k, v, np.broadcast_to(dtype.type(1), q.shape))
    assert all(array.transpose(0, 2, 1, 3).flags.c_contiguous for array in (y, *gradients))
    _, y, dq, _, _ = check(np.asfortranarray(q), np.broadcast_to(k[:1, :1], k.shape), v[::-1, ::-1, ::-1], y)
    assert y.flags.f_contiguous
    assert dq.flags.f_contiguous


@pytest.mark.parametrize("layout", ["row-major", "scrambled"])
def test_given_outputs_and_each_gradient_alone(layout, dtype):
    rng = np.random.default_rng(0)
    (q, k, v, dy), mask = operands(rng, dtype, 2, 4, 2, 9, 40, 5, 70), normal(rng, dtype, 4, 9, 40)
    logsumexp, expected, *gradients = both_passes(q, k, v, dy, mask, causal=True)
    y = place(np.full((2, 4, 9, 73), np.nan, dtype), rng, layout)[..., :70]
    assert kernels.attention(q, k, v, mask, causal=True, out=y).y is y
    assert_close(y, expected, dtype)
    for (index, gradient), accumulate in itertools.product(enumerate(gradients), (False, True)):
        needs, given = [i == index for i in range(4)], normal(rng, dtype, *gradient.shape, layout=layout)
        expected, out = gradient + given * accumulate, [given if needed else None for needed in needs]
        results = kernels.attention_backward(
            dy, q, k, v, mask, y=y, logsumexp=logsumexp, causal=True, needs=needs, out=out, accumulate=accumulate
        )
        assert all(result is array for result, array in zip(results, out, strict=True))
        assert_close(given, expected, dtype)


@pytest.mark.parametrize("empty", ["N", "H", "T", "S", "D", "E"])
def test_an_axis_may_be_empty(empty, dtype):
    rng, sizes = np.random.default_rng(0), {"N": 2, "H": 4, "G": 2, "T": 3, "S": 5, "D": 6, "E": 7} | {empty: 0}
    (q, k, v, dy), mask = operands(rng, dtype, *sizes.values()), normal(rng, dtype, sizes["T"], sizes["S"])
    logsumexp, y, *gradients = both_passes(q, k, v, dy, mask)
    for actual, expected in zip((y, logsumexp), reference.attention(q, k, v, mask), strict=True):
        assert_close(actual, expected, dtype)
    expected = by_pytorch(q, k, v, dy, mask, scale=1)[1:] if empty == "D" else map(np.zeros_like, (q, k, v, mask))
    for pair in zip(gradients, expected, strict=True):
        assert_close(*pair, dtype)


# Masks and scores at their extremes.

FEW_AND_MANY = pytest.mark.parametrize(("queries", "keys"), [(1, 700), (45, 300)])


@FEW_AND_MANY
@pytest.mark.parametrize("additive", [False, True])
def test_a_query_that_sees_no_key_gives_zeros(additive, queries, keys, dtype):
    rng = np.random.default_rng(0)
    q, k, v, dy = operands(rng, dtype, 3, 2, 2, queries, keys, 8, 8)
    allowed = rng.random((3, 1, queries, keys)) < 0.5
    allowed[0] = allowed[:, :, 1::3] = allowed[1, ..., :-5] = (
        False  # in example 1, whole blocks come before the first key
    )
    logsumexp, y, dq, dk, dv, *_ = check(
        q, k, v, dy, np.where(allowed, 0, -np.inf).astype(dtype) if additive else allowed
    )
    assert not any(part.any() for part in (y[0], dq[0], dk[0], dv[0], y[:, :, 1::3], dq[:, :, 1::3]))
    assert (logsumexp[0] == -np.inf).all()


@FEW_AND_MANY
def test_a_mask_of_the_lowest_value_hides_keys_and_averages_a_row_that_it_fills(queries, keys, dtype):
    rng = np.random.default_rng(0)
    q, k, v, dy = operands(rng, dtype, 3, 2, 1, queries, keys, 8, 8)
    mask = np.zeros((3, 1, queries, keys), dtype)
    mask[0] = mask[1, ..., :-5] = mask[2, ..., 9:] = mask[2, :, 3:7] = np.finfo(dtype).min
    _, y, _, dk, *_ = check(q, k, v, dy, mask)
    assert_close(y[0], np.broadcast_to(v[0].mean(1, float, keepdims=True), y[0].shape), dtype)
    assert not dk[1, :, :-5].any()


@pytest.mark.parametrize("hidden", [False, -np.inf, "lowest"])
@pytest.mark.parametrize("causal", [False, True])
def test_masks_that_hide_runs_of_keys(hidden, causal, dtype):
    """A causal mask after padding, a window, and a causal mask with gaps; then masks for padding alone."""
    rng, (i, j) = np.random.default_rng(0), np.ogrid[:150, :290]
    arrays = operands(rng, dtype, 3, 1, 1, 150, 290, 4, 3)
    by_query = [(j > 20) & (j <= i + 3), abs(2 * i - j) < 27, (j <= i + 140) & (j % 101 != 70) & (i != 77)]
    for allowed in by_query, [j < 133, j > 140, j < 0]:
        mask = np.stack(allowed)[:, None]
        if hidden is not False:
            mask = np.where(mask, 0, np.finfo(dtype).min if hidden == "lowest" else hidden).astype(dtype)
        check(*arrays, mask, causal=causal)


@pytest.mark.parametrize("shape", [(9, 40), (3, 1, 9, 40), (4, 1, 40)], ids=str)
@pytest.mark.parametrize("most_bytes", [1, 12000])
def test_a_shared_masks_gradient_may_be_summed_a_few_heads_at_a_time(shape, most_bytes, monkeypatch):
    rng, dtype = np.random.default_rng(0), np.dtype(np.float32)
    arrays, mask = operands(rng, dtype, 3, 4, 2, 9, 40, 5, 6), normal(rng, dtype, *shape)
    options = {"dropout": 0.3, "seed": 1, "score": capped_alibi_in_a_window}
    expected = both_passes(*arrays, mask, **options)
    monkeypatch.setattr(passes, "_DMASK_BYTES", most_bytes)
    plans.clear()
    for pair in zip(both_passes(*arrays, mask, **options), expected, strict=True):
        assert_close(*pair, dtype)
    plans.clear()


@FEW_AND_MANY
@pytest.mark.parametrize("size", [30, 2.0**40])
def test_large_scores_do_not_overflow(size, queries, keys, dtype):
    """Whole numbers make the scores exact, so only the softmax itself can add an error."""
    rng = np.random.default_rng(0)
    q, k, v, dy = operands(rng, dtype, 1, 2, 2, queries, keys, 4, 8)
    q, k = q.round() * dtype.type(size), k.round()
    logsumexp, y, dq, dk, dv = both_passes(q, k, v, dy, scale=1)
    for actual, expected in zip((y, logsumexp), reference.attention(q, k, v, scale=1), strict=True):
        assert_close(actual, expected, dtype)
    # A weight is exp(score - logsumexp), whose exponent is rounded like a number of up to 1024.
    assert_close(dv, by_pytorch(q, k, v, dy, scale=1)[3], dtype, ulps=512)
    assert np.isfinite(dq).all()
    assert np.isfinite(dk).all()


@FEW_AND_MANY
def test_a_nan_key_spoils_only_the_queries_that_see_it(queries, keys, dtype):
    rng = np.random.default_rng(0)
    q, k, v, _ = operands(rng, dtype, 2, 2, 2, queries, keys, 8, 8)
    allowed, spoiled = rng.random((2, 2, queries, keys)) < 0.5, k.copy()
    allowed[0, ..., 20], allowed[1, 0, :, 20], spoiled[:, :, 20, 3] = False, True, np.nan
    for options, sees in ({"mask": allowed}, allowed[..., 20]), ({"causal": True}, np.arange(queries) >= 20):
        expected = np.where(sees[..., None], np.nan, reference.attention(q, k, v, **options)[0])
        assert_close(kernels.attention(q, spoiled, v, **options).y, expected, dtype)


# Score functions.


def capped_alibi_in_a_window(s, i, j, head):
    """Outside the window the root is NaN, and so is its slope. The last queries of a long sequence see no key."""
    capped = 3 * m.tanh(s / 3) * m.sqrt(1 - abs(i - j) / 12.5)
    return m.where(abs(i - j) <= 12, capped - 2 ** -(head + 1) * abs(i - j) + 0.01 * j, -math.inf)


@pytest.mark.parametrize(
    "sizes", [(2, 4, 2, 70, 45, 9, 5), (1, 4, 1, 1, 300, 16, 16), (1, 1, 1, 280, 290, 4, 4)], ids=str
)
def test_a_score_function_agrees_with_the_reference_and_its_finite_differences(sizes, dtype):
    rng = np.random.default_rng(0)
    (q, k, v, dy), options = operands(rng, dtype, *sizes), {"score": capped_alibi_in_a_window}
    mask = normal(rng, dtype, *sizes[3:5])
    logsumexp, y, *gradients = on_any_threads(lambda: both_passes(q, k, v, dy, mask, **options))
    inputs = [np.array(array, float) for array in (q, k, v, mask)]
    with np.errstate(invalid="ignore"):
        for actual, expected in zip((y, logsumexp), reference.attention(*inputs, **options), strict=True):
            assert_close(actual, expected, dtype)
        for index, gradient in enumerate(gradients):
            direction, totals = rng.standard_normal(gradient.shape), []
            for step in 1e-6, -1e-6:
                moved = [array + step * direction if i == index else array for i, array in enumerate(inputs)]
                totals.append((reference.attention(*moved, **options)[0] * dy).sum())
            # The differences are good to 1e-6. The gradient's own roundings add up like a random walk.
            error = 1e-6 + 32 * float(np.finfo(dtype).eps * np.linalg.norm(gradient))
            assert (gradient * direction).sum() == pytest.approx((totals[0] - totals[1]) / 2e-6, abs=error)


@pytest.mark.cpu
def test_a_score_function_keeps_its_defaults_and_a_changed_constant_is_noticed():
    q, k, v, _ = operands(np.random.default_rng(0), np.float32, 1, 2, 2, 5, 6, 4, 4)
    slopes = [0.5]

    def score(s, i, j, shift=2):
        return s - slopes[0] * abs(i + shift - j)

    for slopes[0] in 0.5, 0.25, 0.5:
        bias = -slopes[0] * abs(np.arange(5)[:, None] + 2 - np.arange(6))
        assert_close(kernels.attention(q, k, v, score=score).y, reference.attention(q, k, v, bias)[0], np.float32)


# Dropout.


def kept_weights(dtype, n, heads, groups, queries, keys, **options):
    """The factors by which dropout multiplies the weights: with equal scores, an identity for v shows them in y."""
    q, k = np.zeros((n, heads, queries, 1), dtype), np.zeros((n, groups, keys, 1), dtype)
    v = np.broadcast_to(np.eye(keys, dtype=dtype), (n, groups, keys, keys))
    return kernels.attention(q, k, v, **options).y * keys


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_keeps_each_weight_independently(rate, dtype):
    first, second = (kept_weights(dtype, 2, 4, 2, 100, 128, dropout=rate, seed=seed) for seed in (0, 1))
    assert_close(first, (first != 0) / (1 - rate), dtype)
    draws = ((np.stack([first, second]) == 0) - rate) / math.sqrt(rate * (1 - rate))  # of mean 0 and variance 1
    samples = [draws, draws[..., :100] * draws[..., :100].mT * ~np.eye(100, dtype=bool) / math.sqrt(2)]
    for axis, length in enumerate(draws.shape):
        along = np.moveaxis(draws, axis, 0)
        samples += [along[lag:] * along[:-lag] for lag in (1, 2, 8, 16, 32, 64) if lag < length]
    assert max(abs(sample.sum()) / math.sqrt(sample.size) for sample in samples) < 5  # standard deviations


@pytest.mark.parametrize(
    "sizes", [(2, 4, 2, 37, 70, 5, 6), (2, 4, 2, 1, 150, 8, 8), (1, 1, 1, 140, 290, 4, 4)], ids=str
)
def test_both_passes_drop_the_same_weights(sizes, dtype):
    rng, options = np.random.default_rng(0), {"dropout": 0.3, "seed": 2**70, "first_row": 5}
    (q, k, v, dy), mask = operands(rng, dtype, *sizes), normal(rng, dtype, *sizes[3:5])
    logsumexp, y, *gradients = on_any_threads(lambda: both_passes(q, k, v, dy, mask, **options))
    factors = torch.from_numpy((kept_weights(dtype, *sizes[:5], **options) != 0) / 0.7)
    inputs = leaves(q, k, v, mask)
    keys, values = (tensor.repeat_interleave(sizes[1] // sizes[2], 1) for tensor in inputs[1:3])
    scores = inputs[0] @ keys.mT / math.sqrt(sizes[5]) + inputs[3]
    expected = scores.logsumexp(-1), *with_gradients((scores.softmax(-1) * factors) @ values, inputs, dy)
    for pair in zip((logsumexp, y, *gradients), expected, strict=True):
        assert_close(*pair, dtype)


@pytest.mark.parametrize("first_row", [0, 3, 2**32 // (4 * 40 * 70)])  # in the last, the positions pass 2**32
def test_dropout_draws_the_numbers_of_the_operation_dropout(first_row, dtype):
    options = {"seed": 3, "first_row": first_row}
    expected = kernels.dropout(np.ones((2, 4, 40, 70), dtype), 0.4, **options)
    assert_close(kept_weights(dtype, 2, 4, 2, 40, 70, dropout=0.4, **options), expected, dtype)
    causal = kept_weights(dtype, 2, 4, 4, 40, 70, dropout=0.4, causal=True, **options)
    np.testing.assert_array_equal(causal != 0, np.tril(expected) != 0)


@pytest.mark.cpu
@pytest.mark.parametrize("shape", [(2, 4, 7, 9), (4, 1, 9), (2, 1, 1, 9), (7, 9), (2, 1, 7, 1)], ids=str)
def test_gradients_agree_with_finite_differences(shape):
    rng, options = np.random.default_rng(0), {"causal": True, "dropout": 0.25, "seed": 1}
    (q, k, v, dy), mask = operands(rng, float, 2, 4, 2, 7, 9, 3, 5), normal(rng, float, *shape)
    for array, gradient in zip((q, k, v, mask), both_passes(q, k, v, dy, mask, **options)[2:], strict=True):
        assert_gradient(lambda: (kernels.attention(q, k, v, mask, **options).y * dy).sum(), array, gradient, rng)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": np.ones((4, 3, 5))}, ValueError, r"q must have the four axes \(N, H, T, D\), got shape \(4, 3, 5\)"),
        ({"k": np.ones((2, 2, 6, 4))}, ValueError, r"k must have shape \(2, G, S, 5\)"),
        ({"k": np.ones((2, 3, 6, 5))}, ValueError, "k must have a number of heads that divides the 4 of q"),
        ({"v": np.ones((2, 2, 5, 7))}, ValueError, r"v must have the \(N, G, S\) of k, which are \(2, 2, 6\)"),
        ({"mask": np.ones((2, 6), bool)}, ValueError, r"mask must broadcast to \(N, H, T, S\)"),
        ({"mask": np.ones(6, int)}, TypeError, "mask must be bool, or float64 like the other arrays; got int64"),
        ({"dropout": 1.0, "seed": 0}, ValueError, r"dropout must be in \[0, 1\), got 1.0"),
        ({"dropout": 0.5}, TypeError, "seed must be an integer with dropout=0.5, got None"),
        ({"score": lambda s: s}, TypeError, r"score must be a function of \(s, i, j\)"),
        ({"score": lambda s, i, j: s if i > j else 0}, TypeError, "score must be .* cannot branch"),
        ({"needs": (True,) * 4}, ValueError, "needs must leave out dmask unless the mask is additive"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    arguments = {"q": np.ones((2, 4, 3, 5)), "k": np.ones((2, 2, 6, 5)), "v": np.ones((2, 2, 6, 7))} | change
    y = np.ones((2, 4, 3, 7))
    with pytest.raises(error, match=message):
        kernels.attention_backward(y, y=y, logsumexp=y[..., 0], **arguments)
    if "needs" not in change:
        with pytest.raises(error, match=message):
            kernels.attention(**arguments)
