"""The selective scan: against the reference, PyTorch's gradients of a plain loop, and finite differences."""

import numpy as np
import pytest
import torch
from support import assert_close, assert_gradient, leaves, normal, on_any_threads, place

from hotloop import kernels
from hotloop.kernels import reference

# (N, T, C, S): round the edges of a time chunk, of a block of channels, and of the states that are transposed together.
SIZES = [(1, 1, 1, 1), (2, 31, 7, 3), (1, 32, 32, 16), (1, 33, 33, 9), (3, 64, 16, 4), (2, 70, 70, 17)]


def operands(rng, dtype, batch, steps, channels, states, layout=None):
    """x, delta, a, b, c and d, and then h0."""
    x, b, c = (normal(rng, dtype, batch, steps, size, layout=layout) for size in (channels, states, states))
    delta = place(rng.uniform(0, 0.5, x.shape).astype(dtype), rng, layout)
    a = place(-rng.uniform(0.1, 4, (channels, states)).astype(dtype), rng, layout)
    return [x, delta, a, b, c, normal(rng, dtype, channels)], normal(rng, dtype, batch, channels, states)


def by_pytorch(arrays, h0, dy, dh):
    """All seven gradients."""
    x, delta, a, b, c, d, h = inputs = leaves(*arrays, h0)
    dy, dh = leaves(dy, dh)
    loss = (dy * d * x).sum()
    for t in range(x.shape[1]):
        h = torch.einsum("nc,cs->ncs", delta[:, t], a).exp() * h
        h = h + torch.einsum("nc,nc,ns->ncs", delta[:, t], x[:, t], b[:, t])
        loss = loss + torch.einsum("nc,ncs,ns->", dy[:, t], h, c[:, t])
    return torch.autograd.grad(loss + (dh * h).sum(), inputs)


@pytest.mark.parametrize("layout", ["row-major", "channels-last", "scrambled"])
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_values_and_gradients(sizes, layout, dtype):
    rng = np.random.default_rng(sizes)
    arrays, h0 = operands(rng, dtype, *sizes, layout)
    dy, dh = normal(rng, dtype, *sizes[:3], layout=layout), normal(rng, dtype, *h0.shape)
    y, h, saved = kernels.selective_scan(*arrays, h0=h0)
    gradients = kernels.selective_scan_backward(dy, *arrays, h0=h0, dh=dh, saved=saved)
    expected = *reference.selective_scan(*arrays, h0=h0), *by_pytorch(arrays, h0, dy, dh)
    for ours, theirs in zip((y, h, *gradients), expected, strict=True):
        assert_close(ours, theirs, dtype)


def test_gradients_agree_with_finite_differences():
    rng = np.random.default_rng(0)
    arrays, h0 = operands(rng, np.float64, 2, 35, 3, 2)
    dy, dh = rng.standard_normal(arrays[0].shape), rng.standard_normal(h0.shape)

    def loss():
        y, h, _ = kernels.selective_scan(*arrays, h0=h0, training=False)
        return np.sum(y * dy) + np.sum(h * dh)

    gradients = kernels.selective_scan_backward(dy, *arrays, h0=h0, dh=dh)
    for array, gradient in zip([*arrays, h0], gradients, strict=True):
        assert_gradient(loss, array, gradient, rng, probes=2)


def test_the_bits_are_the_same_on_any_threads(dtype):
    rng = np.random.default_rng(1)
    arrays, h0 = operands(rng, dtype, 3, 40, 100, 5)
    dy = normal(rng, dtype, 3, 40, 100)

    def compute():
        y, h, saved = kernels.selective_scan(*arrays, h0=h0)
        return y, h, saved, *kernels.selective_scan_backward(dy, *arrays, h0=h0, dh=h, saved=saved)

    assert all(np.isfinite(result).all() for result in on_any_threads(compute))


def test_what_is_absent_counts_as_zeros(dtype):
    rng = np.random.default_rng(2)
    (*arrays, d), h0 = operands(rng, dtype, 2, 40, 5, 3)
    dy, dh = normal(rng, dtype, 2, 40, 5), normal(rng, dtype, *h0.shape)
    for ours, theirs in zip(kernels.selective_scan(*arrays), reference.selective_scan(*arrays), strict=False):
        assert_close(ours, theirs, dtype)
    for given, meant in ((dy, None), (dy, 0 * dh)), ((None, dh), (0 * dy, dh)):
        gradients = kernels.selective_scan_backward(given[0], *arrays, dh=given[1])
        for ours, theirs in zip(gradients, by_pytorch([*arrays, 0 * d], 0 * h0, *meant), strict=True):
            assert_close(ours, theirs, dtype)


def test_a_sequence_in_pieces_has_the_same_bits_and_the_checkpoints_are_its_states(dtype):
    arrays, h = operands(np.random.default_rng(3), dtype, 2, 70, 9, 10)
    arrays[1][:, 50] = 1000  # so large that the CPU takes this chunk's decay factors with more care
    whole, states = kernels.selective_scan(*arrays, h0=h), {}
    for start, stop in (0, 1), (1, 32), (32, 45), (45, 64), (64, 70):
        piece = [array[:, start:stop] if array.ndim == 3 else array for array in arrays]
        y, h, saved = kernels.selective_scan(*piece, h0=h, training=False)
        states[stop] = h
        assert saved is None
        np.testing.assert_array_equal(y, whole.y[:, start:stop])
    np.testing.assert_array_equal(h, whole.h)
    np.testing.assert_array_equal(whole.saved, np.stack([states[32], states[64]], 1))


def decay_factors(a):
    """`exp(a)` for a vector, as the state after one step."""
    ones, zeros = np.ones((1, 1, len(a)), a.dtype), np.zeros((1, 1, 1), a.dtype)
    return kernels.selective_scan(ones, ones, a[:, None], zeros, zeros, h0=ones.reshape(1, -1, 1)).h.ravel()


def test_decay_factors_are_accurate_and_have_the_limits(dtype):
    a = np.concatenate([np.linspace(-1, 1, 300), np.linspace(-80, 80, 100)]).astype(dtype)
    error = np.abs(decay_factors(a) / np.exp(a.astype(np.longdouble)) - 1)
    assert (error <= np.finfo(dtype).eps * (3 + np.abs(a))).all()  # rounding a * log2(e) costs |a| epsilon
    special = np.array([0, -800, -1e30, -np.inf, 800, 1e30, np.inf, np.nan], dtype)
    np.testing.assert_array_equal(decay_factors(special), [1, 0, 0, 0, np.inf, np.inf, np.inf, np.nan])


def test_a_long_sequence_of_small_steps_does_not_drift(dtype):
    arrays, h0 = operands(np.random.default_rng(4), dtype, 1, 1000, 2, 2)
    arrays[1] /= 500
    # The state remembers all steps, whose roundings add up to about the root of their number.
    assert_close(kernels.selective_scan(*arrays, h0=h0).h, reference.selective_scan(*arrays, h0=h0)[1], dtype, 64)


def test_a_step_of_zero_keeps_the_state_and_a_huge_one_forgets_it(dtype):
    rng = np.random.default_rng(5)
    arrays, h0 = operands(rng, dtype, 2, 40, 5, 3)
    arrays[1][0], arrays[2][:, 0], dy = 0, -1e10, normal(rng, dtype, 2, 40, 5)
    np.testing.assert_array_equal(kernels.selective_scan(*arrays, h0=h0).h[0], h0[0])
    gradients = kernels.selective_scan_backward(dy, *arrays, h0=h0, dh=h0)
    for ours, theirs in zip(gradients, by_pytorch(arrays, h0, dy, h0), strict=True):
        assert_close(ours[1:], theirs[1:], dtype)


@pytest.mark.parametrize("spoiled", range(5))
def test_a_nan_reaches_only_what_depends_on_it(spoiled, dtype):
    rng = np.random.default_rng(6)
    arrays, h0 = operands(rng, dtype, 2, 70, 5, 3)
    dy, payload = normal(rng, dtype, 2, 70, 5), np.array(-3, f"i{dtype.itemsize}").view(dtype)  # its low bits are set
    arrays[spoiled][(1, 1) if spoiled == 2 else (1, 40, 1)] = payload
    results = *kernels.selective_scan(*arrays, h0=h0)[:2], *kernels.selective_scan_backward(dy, *arrays, h0=h0, dh=h0)
    with np.errstate(invalid="ignore"):
        expected = *reference.selective_scan(*arrays, h0=h0), *by_pytorch(arrays, h0, dy, h0)
    for ours, theirs in zip(results, expected, strict=True):
        assert_close(ours, theirs, dtype)


@pytest.mark.parametrize("sizes", [(0, 40, 3, 2), (2, 0, 3, 2), (2, 40, 0, 2)], ids=str)
def test_empty_arrays(sizes, dtype):
    rng = np.random.default_rng(7)
    arrays, h0 = operands(rng, dtype, *sizes)
    y, h, saved = kernels.selective_scan(*arrays, h0=h0)
    *gradients, dh0 = kernels.selective_scan_backward(y, *arrays, dh=h0, saved=saved)
    assert y.shape == sizes[:3]
    np.testing.assert_array_equal([h, dh0], [h0, h0])
    assert all(g.shape == array.shape and not g.any() for g, array in zip(gradients, arrays, strict=True))


def test_out_needs_and_accumulate(dtype):
    rng = np.random.default_rng(8)
    arrays, h0 = operands(rng, dtype, 2, 40, 5, 3)
    y, _, saved = kernels.selective_scan(*arrays, h0=h0)
    out, saved_out = (normal(rng, dtype, *array.shape, layout="scrambled") for array in (y, saved))
    result = kernels.selective_scan(*arrays, h0=h0, out=out, saved_out=saved_out)
    assert result.y is out
    assert result.saved is saved_out
    np.testing.assert_array_equal(out, y)
    expected = kernels.selective_scan_backward(y, *arrays, h0=h0)
    outs = [normal(rng, dtype, *gradient.shape, layout="scrambled") for gradient in expected]
    for times, accumulate in (1, False), (2, True):
        kernels.selective_scan_backward(y, *arrays, h0=h0, saved=saved_out, out=outs, accumulate=accumulate)
        for ours, theirs in zip(outs, expected, strict=True):
            np.testing.assert_array_equal(ours, times * theirs)
    for index, needs in enumerate(np.eye(7, dtype=bool).tolist()):
        gradients = kernels.selective_scan_backward(y, *arrays, h0=h0, saved=saved, needs=needs)
        assert [gradient is not None for gradient in gradients] == needs
        np.testing.assert_array_equal(gradients[index], expected[index])


def test_mistakes_are_named():
    (x, delta, a, b, c, _), h0 = operands(np.random.default_rng(9), np.float32, 2, 40, 5, 3)
    given = {"x": x, "delta": delta, "a": a, "b": b, "c": c}
    for change, message in [
        ({"x": x[0]}, r"x must be \(N, T, C\), got shape \(40, 5\)"),
        ({"a": a[:4]}, r"a must be \(C, S\), with the 5 channels of x"),
        ({"a": a[:, :0]}, "at least one state"),
        ({"c": c[:, 1:]}, r"c must have shape \(2, 40, 3\), got \(2, 39, 3\)"),
        ({"h0": h0[:1]}, r"h0 must have shape \(2, 5, 3\)"),
        ({"out": delta}, "out must not share memory with delta"),
    ]:
        with pytest.raises(ValueError, match=message):
            kernels.selective_scan(**given | change)
    with pytest.raises(ValueError, match=r"saved must have shape \(2, 1, 5, 3\)"):
        kernels.selective_scan_backward(x, **given, saved=h0)
