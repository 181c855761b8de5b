"""A convolution's three passes against PyTorch."""

import numpy as np
import torch.nn.functional as F
from support import assert_close, leaves, normal, on_any_threads, with_gradients

from hotloop import kernels


def winograd_case(rng, dtype):
    """Random operands and options that Winograd's algorithm can take."""
    rank, groups = int(rng.choice([2, 2, 3])), int(rng.choice([1, 1, 1, 3]))
    channels, filters = rng.choice([1, 3, 8, 16, 17, 33, 48, 70], 2)
    taps, stride = np.array([(3, 1), (3, 1), (3, 1), (5, 1), (3, 2), (4, 2)])[rng.integers(6, size=rank)].T
    if rank == 3 and rng.random() < 0.4:
        taps[axis := rng.integers(3)], stride[axis] = 1, 1
    dilation, pads = (
        np.where(stride == 1, rng.choice([1, 1, 2, 3], rank), 1),
        rng.integers(0, 6, (rank, 2)) * rng.integers(2),
    )
    sizes = np.maximum((taps - 1) * dilation + 1 - pads.sum(1), 1) + rng.integers(0, [30, 8][rank - 2], rank)
    x, w = (
        normal(rng, dtype, rng.integers(1, 4), channels * groups, *sizes),
        normal(rng, dtype, filters * groups, channels, *taps),
    )
    options = {"stride": stride.tolist(), "padding": pads.tolist(), "dilation": dilation.tolist(), "groups": groups}
    return x, w, normal(rng, dtype, len(w)), options


def check_against_torch(rng, x, w, bias, options, ulps=32):
    """`options["padding"]` is a (before, after) pair for each axis."""
    tx, tw, tb = inputs = leaves(x, w, bias)
    padded = F.pad(tx, [pad for pair in reversed(options["padding"]) for pad in pair])
    theirs = {name: value for name, value in options.items() if name not in ("padding", "algorithm")}
    ty = getattr(F, f"conv{x.ndim - 2}d")(padded, tw, tb, **theirs)
    dy = normal(rng, x.dtype, *ty.shape)
    ours = on_any_threads(lambda: (kernels.conv(x, w, bias, **options), *kernels.conv_backward(dy, x, w, **options)))
    for actual, expected in zip(ours, with_gradients(ty, inputs, dy), strict=True):
        assert_close(actual, expected, x.dtype, ulps, max(expected.abs().max().item(), (dy.size / len(w)) ** 0.5))


def with_a_hole_and_a_fill_value(dtype):
    """Row-major x and w for which "auto" takes Winograd's algorithm, with a padding of 1. x serves as dy too."""
    rng = np.random.default_rng(0)
    x, w = rng.uniform(0.5, 1, (4, 64, 24, 24)).astype(dtype), rng.uniform(0.5, 1, (64, 64, 3, 3)).astype(dtype)
    x[0, :, 5:14, 7:19], x[1, :, 10, 10] = 0, 1e18
    return x, w


def assert_each_is_right_by_its_own_size(results, x, w):
    """Of y, dx and dw for those. All their terms are positive, so each has its own relative error, and a zero none."""
    tx, tw = inputs = leaves(x, w)
    for actual, expected in zip(results, with_gradients(F.conv2d(tx, tw, padding=1), inputs, x), strict=True):
        np.testing.assert_allclose(np.asarray(actual), expected.detach(), rtol=1024 * np.finfo(x.dtype).eps)
