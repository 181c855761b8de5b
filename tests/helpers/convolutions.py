"""A convolution's three passes against PyTorch."""

import numpy as np
import torch.nn.functional as F
from support import assert_close, leaves, normal, on_any_threads, with_gradients

from hotloop import kernels

# In roundings of the bounds below. A tile's largest input can be 32 times a window's, and the transforms amplify it.
ROUNDINGS = {np.dtype(np.float32): 128, np.dtype(np.float64): 1024}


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


def exact(x, w, dy, options):
    """y, dx and dw by PyTorch, in float64."""
    tx, tw = inputs = leaves(x, w)
    padded = F.pad(tx, [pad for pair in reversed(options["padding"]) for pad in pair])
    y = getattr(F, f"conv{x.ndim - 2}d")(padded, tw, **{name: options[name] for name in options if name != "padding"})
    return [array.detach().numpy() for array in with_gradients(y, inputs, dy)]


def magnitudes(images, groups):
    """In every channel of a pixel, the largest of its group."""
    grouped = abs(images.astype(np.float64)).reshape(len(images), groups, -1, *images.shape[2:])
    return np.broadcast_to(grouped.max(2, keepdims=True), grouped.shape).reshape(images.shape)


def finite(array):
    return np.where(np.isfinite(array), array, 0)


def assert_errors_stay_in_their_windows(results, x, w, dy, options):
    """Each of y, dx and dw is near the exact value by the measure of the pixels that it reads, so exactly 0 where they
    are; and it is finite unless it reads a value that is not."""
    groups, ones = options.get("groups", 1), np.ones(w.shape)
    expected = exact(finite(x), w, finite(dy), options)
    bounds = exact(magnitudes(finite(x), groups), ones * abs(w).max(), magnitudes(finite(dy), groups), options)
    spoilt = [count > 0 for count in exact(~np.isfinite(x), ones, ~np.isfinite(dy), options)]
    spoilt[2] = exact(~np.isfinite(x), ones, np.ones(dy.shape), options)[2] > 0
    spoilt[2][~np.isfinite(dy).all((0, *range(2, dy.ndim)))] = True  # even the padding's zeros may make a NaN of it
    for name, actual, value, bound, skipped in zip(("y", "dx", "dw"), results, expected, bounds, spoilt, strict=True):
        within = abs(actual - value) <= ROUNDINGS[x.dtype] * np.finfo(x.dtype).eps * bound
        assert (within | skipped).all(), f"{name} is wrong at {np.argwhere(~within & ~skipped)[:5].tolist()}"
        assert name == "dw" or not np.isfinite(actual[skipped]).any(), f"{name} hides a value that is not finite"


def roughen(rng, images, largest):
    """Give some regions the habits of real data: blanks, fill values, outliers and other scales."""
    for _ in range(rng.integers(1, 7)):
        starts = [rng.integers(size) for size in images.shape]
        region = [slice(start, start + rng.choice([1, 2, 5, 12])) for start in starts]
        region[1] = slice(None) if rng.random() < 0.8 else region[1]
        habit = rng.integers(5)
        if habit == 0:
            images[tuple(region)] = 0
        elif habit == 1:
            images[tuple(region)] = rng.choice([-9999, largest, np.inf, -np.inf, np.nan])
        elif habit == 2:
            images[tuple(region)] = finite(images[tuple(region)]).clip(-9, 9) * rng.choice([1e-6, 1 / 30, 30, 1e6])
        elif habit == 3:  # an object on a blank background
            kept = images[tuple(region)].copy()
            images[region[0]] = 0
            images[tuple(region)] = kept
        else:  # scattered pixels
            images[...] = np.where(rng.random(images[:, :1].shape) < 0.3, images, 0)


def passes(x, w, dy, **options):
    return kernels.conv(x, w, **options), *kernels.conv_backward(dy, x, w, **options)[:2]
