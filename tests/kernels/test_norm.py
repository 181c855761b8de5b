"""Layer, RMS, group and local response normalisation."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from kernel_pairs import check_pair
from support import assert_close, leaves, normal, place, with_gradients

from hotloop import kernels
from hotloop.kernels import math as m
from hotloop.kernels import reference

# Round the edges of a vector, of a tile and of a box; rows that are cut into parts; and no rows.
MATRICES = [(5,), (3, 1), (4, 15), (70, 16), (2, 67, 17), (9, 1100), (11, 70_001), (0, 4)]


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("shape", MATRICES)
def test_layer_norm(shape, affine, dtype):
    rng = np.random.default_rng(len(shape))
    arrays = [normal(rng, dtype, *shape), *(normal(rng, dtype, shape[-1]) for _ in range(2 * affine))]
    check_pair("layer_norm", lambda x, *rest: F.layer_norm(x, shape[-1:], *rest, eps=0.01), arrays, dtype, eps=0.01)


def test_layer_norm_of_constant_rows_and_of_a_large_mean():
    x = np.full((2, 37), 0.1, np.float32)
    assert not kernels.layer_norm(x, eps=0).any()
    assert not kernels.layer_norm_backward(x, x, eps=0).dx.any()
    x = (1e6 + np.random.default_rng(0).standard_normal((3, 200_000))).astype(np.float32)
    assert_close(kernels.layer_norm(x), reference.layer_norm(x), np.float32)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("shape", MATRICES)
def test_rms_norm(shape, weighted, dtype):
    rng = np.random.default_rng(len(shape))
    arrays = [normal(rng, dtype, *shape), *[normal(rng, dtype, shape[-1])] * weighted]
    check_pair("rms_norm", lambda x, *rest: F.rms_norm(x, shape[-1:], *rest, eps=0.01), arrays, dtype, eps=0.01)


def test_the_default_eps_of_rms_norm_is_that_of_the_dtype(dtype):
    x = normal(np.random.default_rng(0), dtype, 3, 9, scale=np.finfo(dtype).eps ** 0.5)
    assert_close(kernels.rms_norm(x), F.rms_norm(torch.tensor(x.copy()), (9,)), dtype)
    assert_close(kernels.rms_norm(x), reference.rms_norm(x), dtype)


@pytest.mark.parametrize("layout", ["row-major", "channels-last"])
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((5, 12), 3),
        ((3, 1, 19), 1),
        ((70, 6, 5), 2),
        ((2, 3, 4, 4), 3),  # channels-last, several pixels make a line
        ((3, 6, 37, 37), 2),  # and some pixels are left over
        ((2, 40, 3, 2, 7), 2),
        ((2, 34, 33), 34),
        ((2, 1100, 3), 10),  # a box has only some of the groups
        ((3, 20, 61, 60), 1),  # a box has only some of the columns or pixels
        ((1, 2, 300, 235), 2),
    ],
)
def test_group_norm(shape, groups, layout, dtype):
    rng = np.random.default_rng(groups)
    affine = [normal(rng, dtype, shape[1]) for _ in range(2 * (shape[0] != 70))]
    x = normal(rng, dtype, *shape, layout=layout)
    check_pair(
        "group_norm", lambda x, *rest: F.group_norm(x, groups, *rest, eps=0.01), [x, *affine], dtype, groups, eps=0.01
    )
    assert kernels.group_norm(x, groups).strides == x.strides or shape[1] == 1


def test_group_norm_of_scrambled_and_empty_arrays(dtype):
    rng = np.random.default_rng(0)
    check_pair(
        "group_norm", lambda x: F.instance_norm(x), [normal(rng, dtype, 2, 3, 4, 5, layout="scrambled")], dtype, 3
    )
    for x in np.ones((0, 4, 3), dtype), np.ones((2, 4, 0), dtype):
        dx, dweight, dbias = kernels.group_norm_backward(x, x, 2)
        assert kernels.group_norm(x, 2).shape == dx.shape == x.shape
        assert dweight.tolist() == dbias.tolist() == [0] * 4


# Each norm of x (N, 6, 50), with its arguments, its number of vectors and their length, and PyTorch's.
NORMS = {
    "layer_norm": ((), 2, 50, lambda x, *rest: F.layer_norm(x, (50,), *rest, eps=1e-5)),
    "rms_norm": ((), 1, 50, lambda x, *rest: F.rms_norm(x, (50,), *rest, eps=1e-5)),
    "group_norm": ((2,), 2, 6, lambda x, *rest: F.group_norm(x, 2, *rest)),
}
ORDERS = [
    ("layer_norm", "row-major"),
    ("rms_norm", "row-major"),
    ("group_norm", "row-major"),
    ("group_norm", "channels-last"),
]


@pytest.mark.parametrize(("name", "layout"), ORDERS)
def test_a_norm_with_an_activation(name, layout, dtype):
    rng, (args, count, length, oracle) = np.random.default_rng(1), NORMS[name]
    arrays = [normal(rng, dtype, 3, 6, 50, layout=layout), *(normal(rng, dtype, length) for _ in range(count))]
    activation, theirs = ("swish", F.silu) if args else ("tanh", F.tanh)
    check_pair(name, lambda *given: theirs(oracle(*given)), arrays, dtype, *args, eps=1e-5, activation=activation)
    backward, given = getattr(kernels, f"{name}_backward"), (np.cos(arrays[0]), arrays[0], *args, *arrays[1:])
    without_dx = backward(*given, activation=activation, needs=(False, *[True] * count))
    assert without_dx.dx is None
    assert all(map(np.array_equal, without_dx[1:], backward(*given, activation=activation)[1:]))


def test_a_norm_with_a_users_activation(dtype):
    x, options = normal(np.random.default_rng(2), dtype, 4, 21), {"activation": lambda z: z * m.sigmoid(1.5 * z)}
    inputs = leaves(x)
    z = F.layer_norm(*inputs, (21,))
    y, dx = with_gradients(z * torch.sigmoid(1.5 * z), inputs, x)
    assert_close(kernels.layer_norm(x, **options), y, dtype)
    assert_close(kernels.layer_norm_backward(x, x, **options).dx, dx, dtype)


@pytest.mark.parametrize(("name", "layout"), ORDERS)
def test_a_constant_row_gives_zeros_and_a_nan_stays_within_its_row(name, layout):
    rng, args = np.random.default_rng(3), NORMS[name][0]
    forward, backward = getattr(kernels, name), getattr(kernels, f"{name}_backward")
    x = place(np.full((3, 6, 50), 0 if name == "rms_norm" else 0.1, np.float32), rng, layout)
    x[1, 3, 49], spoilt = np.nan, np.zeros(x.shape, bool)
    spoilt[1, 3 : 6 if args else 4] = True
    for result in forward(x, *args, eps=0), backward(np.ones_like(x), x, *args, eps=0).dx:
        np.testing.assert_array_equal(result, np.where(spoilt, np.nan, 0))


@pytest.mark.parametrize("layout", ["row-major", "channels-last"])
@pytest.mark.parametrize("habit", ["large mean", "outlier first", "bright edge"])
def test_statistics_keep_their_digits(habit, layout):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((2, 4, 50_000)) + 1e6 * (habit == "large mean")
    values[:, :, : {"large mean": 0, "outlier first": 1, "bright edge": 6000}[habit]] += 1000
    x = place(values.astype(np.float32), rng, layout)
    assert_close(kernels.layer_norm(x), reference.layer_norm(x), np.float32)
    assert_close(kernels.group_norm(x, 2), reference.group_norm(x, 2), np.float32)
    inputs, dy = leaves(x), normal(rng, np.float32, *x.shape, layout=layout)
    expected = with_gradients(F.group_norm(inputs[0] - inputs[0].detach().mean(), 2), inputs, dy)[1]
    assert_close(kernels.group_norm_backward(dy, x, 2).dx, expected, np.float32, scale=expected.abs().max().item())


@pytest.mark.parametrize("layout", ["row-major", "channels-last"])
def test_results_that_bypass_the_cache(layout, dtype, monkeypatch):
    monkeypatch.setattr("hotloop.kernels.cpu.rows.UNCACHED_BYTES", 0)
    x = normal(np.random.default_rng(0), dtype, 2, 32, 48, layout=layout)
    check_pair("group_norm", lambda x: F.group_norm(x, 4), [x], dtype, 4)
    out = place(np.zeros(x.size + 1, dtype), np.random.default_rng(0), "row-major")[1:].reshape(x.shape)
    assert_close(kernels.group_norm(x.copy(), 4, out=out), reference.group_norm(x, 4), dtype)


@pytest.mark.parametrize(("size", "beta"), [(1, 0.5), (4, 0.75), (5, 0.75), (41, 1.3)])
@pytest.mark.parametrize("shape", [(3, 1, 2), (2, 7, 3, 3), (2, 16, 90), (1, 35, 2, 3, 4)])
def test_local_response_norm(shape, size, beta, dtype):
    x, options = normal(np.random.default_rng(size), dtype, *shape), {"alpha": 0.7, "beta": beta, "k": 2.0}
    check_pair("local_response_norm", lambda x: F.local_response_norm(x, size, **options), [x], dtype, size, **options)


def test_a_nan_stays_within_its_pixel_and_window():
    x = np.ones((4, 9))
    x[1, 8] = np.nan
    assert np.argwhere(np.isnan(kernels.local_response_norm(x, 3))).tolist() == [[1, 7], [1, 8]]
    assert np.isnan(kernels.local_response_norm_backward(np.ones_like(x), x, 3).dx).sum(1).tolist() == [0, 3, 0, 0]


X = np.ones((2, 3, 4))


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (r"weight must have shape \(4,\)", lambda: kernels.layer_norm(X, np.ones(3))),
        ("at least one value on its last axis", lambda: kernels.layer_norm(X[..., :0])),
        ("eps must be in", lambda: kernels.layer_norm(X, eps=-1)),
        ("groups must divide the 3 channels of x, got 2", lambda: kernels.group_norm(X, 2)),
        ("groups must be at least 1", lambda: kernels.group_norm_backward(X, X, 0)),
        (r"bias must have shape \(3,\)", lambda: kernels.group_norm(X, 3, None, np.ones(4))),
        (r"x must be \(N, C, ...\)", lambda: kernels.group_norm(X[0, 0], 1)),
        (r"flag for each of \(dx, dweight\)", lambda: kernels.rms_norm_backward(X, X, needs=(True,) * 3)),
        ("size must be at least 1", lambda: kernels.local_response_norm(X, 0)),
        ("k must be positive", lambda: kernels.local_response_norm(X, 3, k=0)),
    ],
)
def test_is_refused(message, call):
    with pytest.raises(ValueError, match=message):
        call()
