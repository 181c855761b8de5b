"""Activations that a user writes."""

import math

import numpy as np
import pytest
import torch
from support import assert_close, assert_gradient, leaves, normal, with_gradients

from hotloop import kernels
from hotloop.kernels import math as m

# Each is written once, for our functions and for PyTorch's.
FORMULAS = {
    "arithmetic": lambda f, x: (3 - x) / (x * x + 2) - 1 / (abs(x) + 1) + np.float32(2) * -x,
    "powers": lambda f, x: (
        x**3 + (x * x + 1) ** -2 + (x * x + 1) ** 0.5 + (x * x + 0.5) ** 1.3 + 2**x + (x * x + 1) ** (x / 4)
    ),
    "exponentials": lambda f, x: f.exp(x) + f.expm1(x) + f.log(x * x + 1) + f.log1p(x * x) + f.sqrt(x * x + 1),
    "gates": lambda f, x: f.tanh(x) * f.sigmoid(x) + f.erf(x) + f.sign(x) + f.cos(x),
    "pieces": lambda f, x: f.clip(x, -0.5, 1) + f.relu(x) + f.maximum(x, x * x) + f.minimum(x, -x * x),
    "masks": lambda f, x: f.where((x > 0) & ~(x >= 1) | (x < -2), x * x, 0.25) + (x <= 0.5) * x,
}


@pytest.mark.parametrize("name", FORMULAS)
def test_values_and_derivatives_agree_with_pytorch_and_with_plain_numbers(name, dtype):
    rng = np.random.default_rng(0)
    x, dy = normal(rng, dtype, 203), normal(rng, dtype, 203)
    (tx,), function = leaves(x), lambda v: FORMULAS[name](m, v)
    ours = kernels.activate(x, function), kernels.activate_backward(dy, x, function).dx
    for actual, expected in zip(ours, with_gradients(FORMULAS[name](torch, tx), [tx], dy), strict=True):
        assert_close(actual, expected, dtype, ulps=16)
    assert_close(ours[0], function(x.astype(np.float64)), dtype, ulps=16)


@pytest.mark.parametrize(
    ("function", "x", "values", "slopes"),
    [
        (lambda x: m.where(x > 0, m.log(x), 0), [-1, 0, 1], [0, 0, 0], [0, 0, 1]),
        (m.softplus, [-1e4, 1e4, np.nan], [0, 1e4, np.nan], [0, 1, np.nan]),
        (lambda x: m.maximum(0, x), [-1, 0, np.nan], [0, 0, np.nan], [0, 1, np.nan]),
        (m.log1p, [-1, -2, np.inf], [-np.inf, np.nan, np.inf], [np.inf, -1, 0]),
        (m.expm1, [-np.inf, 1e4], [-1, np.inf], [0, np.inf]),
        (lambda x: m.sqrt(m.relu(x)), [-2, 0, 4], [0, 0, 2], [0, 0, 0.25]),
        (lambda x: m.clip(x, 0, 1) ** 0.7, [-2, 2], [0, 1], [0, 0]),
        (lambda x: x**66, [-1], [1], [-66]),
        (lambda x: 3, [np.nan], [3], [0]),
    ],
)
def test_edges(function, x, values, slopes, dtype):
    x = np.array(x, dtype)
    np.testing.assert_array_equal(
        [kernels.activate(x, function), kernels.activate_backward(np.ones_like(x), x, function).dx], [values, slopes]
    )


def test_the_sine_and_its_derivative_are_accurate_for_all_angles(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    sizes = np.concatenate([np.exp2(rng.uniform(-9, info.maxexp - 0.01, 2000)), np.arange(999) ** 3 * np.pi / 2])
    x = np.append(sizes * rng.choice([-1, 1], sizes.size), [info.max, np.inf, np.nan]).astype(dtype)
    ours = kernels.activate(x, m.sin), kernels.activate_backward(np.ones_like(x), x, m.sin).dx
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(ours, [np.sin(x.astype(float)), np.cos(x.astype(float))], rtol=4 * info.eps)


def test_a_captured_constant_counts_also_when_it_changes(dtype):
    def scaled(by):
        return lambda x: x * by[0]

    x, box = np.ones((1, 1), dtype), [2]
    changing = scaled(box)
    results = [kernels.matmul(x, x, activation=function) for function in (scaled([2]), scaled([3]), changing)]
    box[0] = 5
    assert [*results, kernels.matmul(x, x, activation=changing)] == [2, 3, 2, 5]


@pytest.mark.parametrize("operation", ["matmul", "direct", "winograd", "depthwise"])
def test_is_fused_into_a_kernel_and_its_backward_pass(operation):
    rng, function = np.random.default_rng(0), lambda x: x * m.sigmoid(1.5 * x)
    x, w, bias = rng.standard_normal((2, 6, 7, 6)), rng.standard_normal((6, 6, 3, 3)) / 7, rng.standard_normal(6)
    forward, backward, options = kernels.conv, kernels.conv_backward, {"algorithm": operation}
    if operation == "matmul":
        forward, backward, options, w = kernels.matmul, kernels.matmul_backward, {}, w[..., 0, 0]
    elif operation == "depthwise":
        options, w = {"groups": 6}, w[:, :1]
    y = forward(x, w, bias, activation=function, **options)
    assert_close(y, function(forward(x, w, bias, **options)), y.dtype)
    dy = rng.standard_normal(y.shape)
    for array, gradient in zip(
        (x, w, bias), backward(dy, x, w, bias=bias, y=y, activation=function, **options), strict=True
    ):
        assert_gradient(lambda: (forward(x, w, bias, activation=function, **options) * dy).sum(), array, gradient, rng)


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("cannot branch on its values", lambda x: x if x > 0 else 0),
        ("cannot branch on its values", lambda x: max(x, 0)),
        ("not plain numbers", math.tanh),
        ("ufunc", np.tanh),
        ("plain numbers, got ndarray", lambda x: x * np.ones(3)),
        ("plain numbers, got NoneType", lambda x: None),
        ("missing 1 required", lambda x, y: x),
    ],
)
def test_is_refused(message, function):
    with pytest.raises(TypeError, match=f"activation must be a function of one value.*{message}"):
        kernels.activate(np.ones(1), function)
