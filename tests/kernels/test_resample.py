import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close, assert_gradient, channel_slice, normal, on_any_threads, planned_steps

from hotloop.kernels.ops import resample as ops

KINDS = "nearest", "nearest-exact", "linear", "cubic", "average", "reflect", "replicate", "circular"
CHANNELS = 1, 2, 3, 8, 19, 32, 77, 300


def random_case(rng, kind):
    """The spatial sizes, the maps, and PyTorch's function."""
    rank = 2 if kind == "cubic" else int(rng.integers(1, 4))
    sizes, outs = (rng.integers(1, [400, 40, 10][rank - 1], rank).tolist() for _ in range(2))
    if kind == "average":
        pool = getattr(F, f"adaptive_avg_pool{rank}d")
        return sizes, tuple(map(ops.adaptive_average, sizes, outs)), lambda x: pool(x, outs)
    if kind in ("reflect", "replicate", "circular"):
        pads = [rng.integers(-(size // 3), size - size // 3, 2).tolist() for size in sizes]
        axes = tuple(ops.padded(size, *pair, kind) for size, pair in zip(sizes, pads, strict=True))
        return sizes, axes, lambda x: F.pad(x, [amount for pair in pads[::-1] for amount in pair], kind)
    scales, options = [None] * rank, {"size": outs}
    if rng.integers(2):
        scales = [float(rng.choice([0.6, 1.1, 2, 2.2, 3])) if size > 1 else 2.0 for size in sizes]
        outs, options = [int(size * scale) for size, scale in zip(sizes, scales, strict=True)], {"scale_factor": scales}
    if kind.startswith("nearest"):
        axes = tuple(ops.nearest(*axis, kind != "nearest") for axis in zip(sizes, outs, scales, strict=True))
        return sizes, axes, lambda x: F.interpolate(x, mode=kind, **options)
    aligned, mode = bool(rng.integers(2)), ["", "bi", "tri"][rank - 1] + kind
    axes = tuple(map(getattr(ops, kind), sizes, outs, [aligned] * rank, scales))
    return sizes, axes, lambda x: F.interpolate(x, mode=mode, align_corners=aligned, **options)


def by_matrices(x, matrices):
    """The definition: each spatial axis is multiplied by a matrix."""
    for axis, matrix in enumerate(matrices, 2):
        x = np.moveaxis(np.tensordot(matrix, x.astype(np.float64), (1, axis)), 0, axis)
    return x


@pytest.mark.parametrize("kind", KINDS)
def test_random_maps_agree_with_pytorch(kind, dtype):
    for seed, channels in enumerate(CHANNELS):
        rng = np.random.default_rng([seed, KINDS.index(kind)])
        sizes, axes, function = random_case(rng, kind)
        outs, forward_axes = [axis.out for axis in axes], axes
        x, dy = (normal(rng, dtype, 1 + seed % 2, channels, *spatial) for spatial in (sizes, outs))
        if kind.startswith("nearest"):
            scales, exact = [axis.options[0] for axis in axes], kind != "nearest"
            forward_axes = ops.nearest_forward(x.shape, outs, scales, exact, False)
        ty = function(tx := torch.from_numpy(x.copy()).requires_grad_())
        (tdx,) = torch.autograd.grad(ty, tx, torch.from_numpy(dy.copy()))
        y, dx = on_any_threads(lambda: (ops.resample(x, forward_axes), ops.resample_backward(dy, axes)))  # noqa: B023
        assert_close(y, ty, dtype)  # PyTorch works in this dtype too, since the dtype rounds the positions
        assert_close(dx, tdx, dtype)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("channels_last", [False, True])
def test_nearest_positions_are_rounded_as_in_either_kernel_of_pytorch(exact, channels_last, dtype):
    operator = torch.ops.aten._upsample_nearest_exact2d if exact else torch.ops.aten.upsample_nearest2d
    cases = [(size, out, None) for size in (2, 14, 26, 62, 84) for out in (41, 46, 82, 123, 141, 164, 166, 237)]
    for size, out, scale in [*cases, (3, 6, 2.2), (70, 140, 2.01), (130, 130, 1.005)]:
        x = np.arange(2 * size * 4, dtype=dtype).reshape(1, 2, size, 4).transpose(0, 3, 1, 2)
        expected = operator(torch.from_numpy(x if channels_last else x.copy()), (2, out), None, scale)
        axes = ops.nearest_forward(x.shape, (2, out), (None, scale), exact, channels_last)
        np.testing.assert_array_equal(ops.resample(x, axes), expected)


def test_a_long_axis_is_rounded_as_in_pytorch(dtype):
    x = normal(np.random.default_rng(0), dtype, 1, 2, 30_011)
    y = ops.resample(x, [ops.linear(30_011, 100_003, False)])
    # One more rounding of a position, where PyTorch is built without fused multiply-adds, moves a weight by this much.
    assert_close(y, F.interpolate(torch.from_numpy(x.copy()), 100_003, mode="linear"), dtype, ulps=30_011)


@pytest.mark.parametrize("channels", CHANNELS)
def test_mixed_maps_between_slices_of_channels(channels, dtype):
    rng = np.random.default_rng(channels)
    axes = ops.adaptive_average(3, 2), ops.linear(3, 5, True), ops.padded(70, 3, 2, "circular")
    matrices = [
        np.array([[1, 1, 0], [0, 1, 1]]) / 2,
        np.array([[2, 0, 0], [1, 1, 0], [0, 2, 0], [0, 1, 1], [0, 0, 2]]) / 2,
        np.eye(70)[np.arange(-3, 72) % 70],
    ]
    (x, around_x), (y, around_y) = (
        channel_slice(rng, dtype, 2, channels, *sizes) for sizes in ((3, 3, 70), (2, 5, 75))
    )
    assert ops.resample(x, axes, out=y) is y
    assert_close(y, by_matrices(x, matrices), dtype, ulps=8)
    assert ops.resample_backward(y, axes, out=x) is x
    assert_close(x, by_matrices(y, [matrix.T for matrix in matrices]), dtype, ulps=8)
    assert around_x()
    assert around_y()


@pytest.mark.cpu
def test_slices_of_channels_are_not_copied():
    rng = np.random.default_rng(0)
    (x, _), (y, _) = (channel_slice(rng, np.float32, 2, 8, size) for size in (5, 10))
    assert len(planned_steps(lambda: ops.resample(x, [ops.nearest(5, 10)], out=y))) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_agree_with_finite_differences(kind):
    rng = np.random.default_rng(1)
    sizes, axes, _ = random_case(rng, kind)
    x, dy = normal(rng, np.float64, 1, 2, *sizes), normal(rng, np.float64, 1, 2, *(axis.out for axis in axes))
    dx = normal(rng, np.float64, *x.shape)
    ops.resample_backward(dy, axes, out=dx)
    assert_gradient(lambda: (ops.resample(x, axes) * dy).sum(), x, dx, rng, probes=2)


def test_a_nan_reaches_only_what_depends_on_it(dtype):
    x = np.array([[[1, np.nan, 3, np.inf]]], dtype)
    np.testing.assert_array_equal(ops.resample(x, [ops.linear(4, 7, True)]).ravel()[::2], x.ravel())
    np.testing.assert_array_equal(ops.resample(x, [ops.cubic(4, 4, False)]), x)
    np.testing.assert_array_equal(ops.resample(x, [ops.adaptive_average(4, 3)]).ravel(), [np.nan, np.nan, np.inf])
    dx = ops.resample_backward(x, [ops.padded(5, 1, -2, "reflect")])
    np.testing.assert_array_equal(dx.ravel(), [np.nan, 4, np.inf, 0, 0])


@pytest.mark.parametrize("shape", [(1, 1, 9000), (1, 11, 9000), (1, 300, 70, 70)])
def test_an_average_of_many_terms_stays_accurate(shape):
    x = np.moveaxis(np.full((1, *shape[2:], shape[1]), 0.1, np.float32), -1, 1)
    y = ops.resample(x, [ops.adaptive_average(size, 1) for size in shape[2:]])
    assert_close(y.ravel(), np.full(shape[1], 0.1), np.float32, ulps=32, scale=0.1)


def test_an_empty_batch():
    assert ops.resample(np.ones((0, 3, 4)), [ops.nearest(4, 9)]).shape == (0, 3, 9)


def test_wrong_arguments_are_refused():
    x = np.ones((1, 2, 4))
    with pytest.raises(ValueError, match=r"dy must have the spatial sizes \(8,\)"):
        ops.resample_backward(x, [ops.nearest(4, 8)])
    with pytest.raises(ValueError, match="out must not share memory with x"):
        ops.resample(x, [ops.nearest(4, 4)], out=x)
    with pytest.raises(ValueError, match="padding must be at most 3 for mode 'reflect'"):
        ops.padded(4, 4, 0, "reflect")
    with pytest.raises(ValueError, match="padding must leave some of the 4 positions"):
        ops.padded(4, -2, -2, "replicate")
