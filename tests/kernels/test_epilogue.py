"""Epilogues with operands, through every algorithm of matmul and of the convolutions."""

import functools
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from convolutions import with_a_hole_and_a_fill_value
from support import assert_close, assert_gradient, leaves, normal, on_any_threads, with_gradients

from hotloop import kernels
from hotloop.kernels import math as m
from hotloop.kernels import reference
from hotloop.kernels.core import problems
from hotloop.kernels.core.views import backend_of
from hotloop.kernels.cpu import epilogue as cpu_epilogue
from hotloop.kernels.cpu.conv import passes, select
from hotloop.kernels.formulas import epilogue as formulas
from hotloop.kernels.ops import conv as conv_operation
from hotloop.kernels.ops import dispatch
from hotloop.kernels.ops.epilogue import checked_fusion


def mixed(z, skip, scale, number, math=m):
    """It changes every value, so that applying it twice, or before the last term, shows."""
    return math.tanh(z * scale + skip) * number + z


def residual(z, skip):
    return m.relu(z + skip)


def gated(z, gate):
    return z * m.sigmoid(gate)


def gemm(a, b, bias):
    return a @ b + (bias if b.ndim > 1 else bias[0])


def convolution(x, w, bias, algorithm="auto", **options):
    return getattr(F, f"conv{x.ndim - 2}d")(x, w, bias, **options)


def transposed(x, w, bias, algorithm="auto", **options):
    return F.conv_transpose2d(x, w, bias, **options)


OPERATIONS = {"matmul": gemm, "conv": convolution, "conv_transpose": transposed}
DIRECT, WINOGRAD = {"algorithm": "direct", "padding": 1}, {"algorithm": "winograd", "padding": 1}
CASES = {  # the operation, the shapes of its two arrays, and its options
    "gemm": ("matmul", (70, 50), (50, 130), {}),
    "gemm with shared panels": ("matmul", (300, 40), (40, 530), {}),
    "split-K": ("matmul", (20, 9000), (9000, 30), {}),
    "matvec": ("matmul", (300,), (300, 2501), {}),
    "split matvec": ("matmul", (1, 9000), (9000, 5), {}),
    "one column": ("matmul", (90, 50), (50,), {}),
    "dot": ("matmul", (50,), (50,), {}),
    "tall batch": ("matmul", (3, 11, 20), (20, 37), {}),
    "batch": ("matmul", (2, 1, 11, 20), (3, 20, 37), {}),
    "no terms": ("matmul", (5, 0), (0, 7), {}),
    "no rows": ("matmul", (0, 4), (4, 7), {}),
    "direct": ("conv", (2, 20, 23, 30), (70, 20, 3, 3), DIRECT),
    "direct in several k-tiles": ("conv", (2, 300, 5, 5), (100, 300, 3, 3), DIRECT),
    "groups": ("conv", (2, 6, 5, 6, 7), (40, 3, 2, 3, 1), DIRECT | {"groups": 2}),
    "thin": ("conv", (2, 48, 9, 11), (3, 48, 3, 3), DIRECT),
    "one filter": ("conv", (2, 5, 300), (1, 5, 4), {"stride": 2}),
    "no images": ("conv", (0, 5, 30), (4, 5, 3), {}),
    "1 x 1": ("conv", (3, 20, 13, 15), (37, 20, 1, 1), {}),
    "1 x 1, split-K": ("conv", (1, 9000, 6, 6), (20, 9000, 1, 1), {}),
    "depthwise": ("conv", (2, 64, 13, 21), (64, 1, 3, 3), {"groups": 64, "padding": 1}),
    "depthwise with a multiplier": ("conv", (1, 75, 9, 21), (150, 1, 3, 3), {"groups": 75, "stride": 2}),
    "winograd": ("conv", (2, 16, 18, 22), (80, 16, 3, 3), WINOGRAD),
    "winograd, dilated": ("conv", (1, 16, 18, 22), (38, 8, 3, 3), WINOGRAD | {"dilation": 2, "groups": 2}),
    "winograd in 3-D": ("conv", (1, 8, 5, 9, 10), (16, 8, 3, 3, 3), WINOGRAD),
    "transposed": ("conv_transpose", (2, 20, 9, 11), (20, 37, 3, 3), DIRECT | {"stride": 2}),
    "transposed, with gaps": ("conv_transpose", (2, 5, 4, 6), (5, 9, 2, 2), {"stride": 3}),
    "transposed 1 x 1": ("conv_transpose", (2, 20, 13, 15), (20, 37, 1, 1), {}),
    "transposed depthwise": ("conv_transpose", (2, 24, 9, 11), (24, 1, 3, 3), {"stride": 2, "groups": 24}),
    "transposed depthwise, multiplied": ("conv_transpose", (2, 24, 5, 6), (24, 1, 3, 3), {"groups": 12}),
    "transposed winograd": ("conv_transpose", (2, 16, 9, 11), (16, 24, 3, 3), WINOGRAD),
}


def make_case(name, rng, dtype, layout="channels-last"):
    operation, x_shape, w_shape, options = CASES[name]
    layout = "row-major" if operation == "matmul" and layout == "channels-last" else layout
    terms = x_shape[-1] if operation == "matmul" else np.prod(w_shape[1:])
    x, w = normal(rng, dtype, *x_shape, layout=layout), normal(rng, dtype, *w_shape, scale=max(terms, 1) ** -0.5)
    forward = functools.partial(getattr(kernels, operation), **options)
    shape = forward(x, w).shape
    channels = (shape[-1:] if w.ndim > 1 else ()) if operation == "matmul" else (shape[1], *[1] * (len(shape) - 2))
    bias, scale = normal(rng, dtype, channels[0] if channels else 1), normal(rng, dtype, *channels)
    return types.SimpleNamespace(
        forward=forward,
        backward=functools.partial(getattr(kernels, f"{operation}_backward"), **options),
        theirs=functools.partial(OPERATIONS[operation], **options),
        arrays=(x, w, bias),
        operands=(normal(rng, dtype, *shape, layout=layout), scale, 0.75),
        shape=shape,
    )


def check_against_torch(case, operands, dy, **more):
    (x, w, bias), fused = case.arrays, {"activation": mixed, "operands": operands}
    inputs = leaves(x, w, bias, *operands)
    theirs = with_gradients(mixed(case.theirs(*inputs[:3]), *inputs[3:], math=torch), inputs, dy)
    ours = on_any_threads(
        lambda: (case.forward(x, w, bias, **fused, **more).copy(), *case.backward(dy, x, w, bias=bias, **fused))
    )
    for actual, expected in zip(ours, theirs, strict=True):
        # Winograd's errors are the largest. A gradient that is a sum errs as the root of its length.
        largest = np.abs(expected.detach().numpy()).max(initial=1)
        assert_close(actual, expected, x.dtype, 256, max(largest, (dy.size / max(actual.size, 1)) ** 0.5))


@pytest.mark.parametrize("layout", ["row-major", "channels-last", "scrambled"])
@pytest.mark.parametrize("name", CASES)
def test_each_algorithm_agrees_with_pytorch(name, layout, dtype):
    rng = np.random.default_rng(len(name))
    case = make_case(name, rng, dtype, layout)
    out = {"out": normal(rng, dtype, *case.shape, layout=layout)} if layout == "scrambled" else {}
    check_against_torch(case, case.operands, normal(rng, dtype, *case.shape), **out)


@pytest.mark.parametrize("seed", range(2 * len(CASES)))
def test_operands_that_broadcast_in_any_way_at_any_strides(seed, dtype):
    rng = np.random.default_rng(seed)
    case = make_case([*CASES][seed % len(CASES)], rng, dtype, rng.choice(["row-major", "channels-last"]))
    shapes = [[n if rng.random() < 0.6 else 1 for n in case.shape][rng.integers(2) :] for _ in range(3)]
    operands = [normal(rng, dtype, *shape) for shape in shapes]
    check_against_torch(case, operands, normal(rng, dtype, *case.shape), out=normal(rng, dtype, *case.shape))


IN_REGISTERS = [
    lambda z, a, b: m.relu(z),
    lambda z, a, b: b + z,
    lambda z, a, b: m.clip(z + a, -0.3, 0.7),
    lambda z, a, b: m.minimum(m.where(a <= 0, 0, z + b), 0.5),
]
NEARLY_IN_REGISTERS = [
    lambda z, a, b: z + z,
    lambda z, a, b: a + b,
    lambda z, a, b: m.relu(z) + a,
    lambda z, a, b: m.relu(a),
    lambda z, a, b: m.maximum(m.minimum(z, -1), 1),
    lambda z, a, b: m.where(a <= 1, 0, z),
    lambda z, a, b: m.where(a <= 0, 1, z),
    lambda z, a, b: m.where(a < 0, 0, z),
    lambda z, a, b: m.where(z <= 0, 0, z + a),
]


@pytest.mark.cpu
def test_only_a_skip_a_gate_and_a_clamp_in_that_order_are_left_to_the_micro_kernel():
    for formula in IN_REGISTERS + NEARLY_IN_REGISTERS:
        assert (cpu_epilogue._tile_steps(formulas.formula_source(formula, 2)) is not None) == (formula in IN_REGISTERS)


@pytest.mark.cpu
@pytest.mark.parametrize("layout", ["row-major", "channels-last"])
@pytest.mark.parametrize("name", [name for name in CASES if "winograd" not in name and "depthwise" not in name])
def test_epilogues_in_registers_give_the_bits_of_a_separate_pass(name, layout, dtype):
    rng = np.random.default_rng(0)
    case = make_case(name, rng, dtype, layout)
    (x, w, bias), (skip, scale, _) = case.arrays, case.operands
    other = np.empty_like(skip)
    other[...] = rng.choice([-1, 0, 2, np.nan], skip.shape)
    bias[1:2] = np.nan
    z = case.forward(x, w, bias)
    for formula in IN_REGISTERS:
        for operands in (other, skip), (scale, skip):
            y = case.forward(x, w, bias, activation=formula, operands=operands)
            np.testing.assert_array_equal(y, formula(z, *operands).astype(dtype))


@pytest.mark.parametrize("name", CASES)
def test_gradients_agree_with_finite_differences(name):
    rng = np.random.default_rng(0)
    case = make_case(name, rng, np.float64)
    (x, w, bias), operands = case.arrays, (*case.operands[:2], np.array(0.75))
    dy, fused = rng.standard_normal(case.shape), {"activation": mixed, "operands": operands}
    for array, gradient in zip((x, w, bias, *operands), case.backward(dy, x, w, bias=bias, **fused), strict=True):
        assert_gradient(lambda: (case.forward(x, w, bias, **fused) * dy).sum(), array, gradient, rng, probes=1)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("name", "layout", "algorithm"),
    [
        ("direct", "channels-last", select.DIRECT),
        ("1 x 1", "row-major", select.GEMM),
        ("1 x 1, split-K", "row-major", select.GEMM),
        ("depthwise", "channels-last", select.DEPTHWISE),
        ("winograd", "channels-last", select.WINOGRAD),
    ],
)
def test_the_cases_reach_the_algorithms_that_they_are_named_for(name, layout, algorithm):
    rng, options = (
        np.random.default_rng(0),
        {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "algorithm": "auto"},
    )
    case = make_case(name, rng, np.float32, layout)
    (x, w, _), y = case.arrays, case.operands[0]
    g = conv_operation.convolution_of(x, w, **options | CASES[name][3])
    chosen, choice = passes.choose(problems.FORWARD, g, x, y, w, False)
    assert (chosen, choice.gemm.splits > 1) == (algorithm, "split-K" in name)


@pytest.mark.cpu
@pytest.mark.parametrize("layout", ["row-major", "channels-last"])
@pytest.mark.parametrize("masked", [False, True])
def test_pixels_that_the_guard_leaves_to_the_direct_kernel_get_the_epilogue_once(masked, layout, dtype):
    rng, (x, w) = np.random.default_rng(0), with_a_hole_and_a_fill_value(dtype)
    x = x if layout == "row-major" else np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
    w[..., -1, -1] *= not masked
    z, skip = kernels.conv(x, w, padding=1), normal(rng, dtype, *x.shape, layout=layout)
    y = kernels.conv(x, w, padding=1, activation=lambda z, skip: skip - z, operands=(skip,))
    assert np.array_equal(y, skip - z)


@pytest.mark.cpu
def test_a_depthwise_result_that_bypasses_the_cache():
    rng = np.random.default_rng(0)
    x, skip = (normal(rng, np.float32, 1, 64, 224, 224, layout="channels-last") for _ in range(2))
    w, options = normal(rng, np.float32, 64, 1, 3, 3), {"groups": 64, "padding": 1}
    y = kernels.conv(x, w, **options, activation=residual, operands=(skip,))
    assert np.array_equal(y, np.maximum(kernels.conv(x, w, **options) + skip, 0))


@pytest.mark.parametrize("name", ["gemm", "direct", "winograd", "depthwise"])
def test_packed_weights_and_numbers_that_change(name, dtype):
    case = make_case(name, np.random.default_rng(0), dtype)
    x, w, bias = case.arrays
    z, packed = case.forward(x, w, bias), kernels.pack(w)
    for number in 2.0, -0.5, 4, np.float32(8):
        y = case.forward(x, packed, bias, activation=lambda z, factor: z * factor, operands=(number,))
        assert_close(y, z * float(number), dtype)


@pytest.mark.parametrize("formula", [residual, gated, lambda z, skip: z + skip])
@pytest.mark.parametrize("name", ["tall batch", "direct"])
@pytest.mark.parametrize("seed", range(4))
def test_needs_out_and_accumulate_agree_with_the_reference(seed, name, formula, dtype, monkeypatch):
    monkeypatch.setattr(passes, "CONV_TEMPORARY_BYTES", 1)  # the backward pass takes one image at a time
    rng, (operation, *_, options) = np.random.default_rng(seed), CASES[name]
    case, options = make_case(name, rng, dtype), {key: options[key] for key in options.keys() - {"algorithm"}}
    (x, w, bias), dy = case.arrays, normal(rng, dtype, *case.shape)
    fused = {"activation": formula, "operands": [case.operands[seed // 2]]}
    y = case.forward(x, w, bias, **fused)
    assert_close(y, getattr(reference, operation)(x, w, bias, **options, **fused), dtype)
    dy[np.abs(case.forward(x, w, bias) + fused["operands"][0]) < 1e-4] = 0  # differences cannot cross relu's corner
    expected = getattr(reference, f"{operation}_backward")(dy, x, w, bias=bias, **options, **fused)

    needs, accumulate = [*map(bool, rng.random(3) < 0.7), True], seed % 2
    out = [normal(rng, dtype, *value.shape) if need else None for value, need in zip(expected, needs, strict=True)]
    before = [array.copy() if accumulate and array is not None else 0 for array in out]
    ours = case.backward(dy, x, w, bias=bias, y=y, needs=needs, out=out, accumulate=accumulate, **fused)
    assert all(actual is given for actual, given in zip(ours, out, strict=True))
    for i in np.flatnonzero(needs):
        scale = max(np.abs(expected[i]).max(), (dy.size / expected[i].size) ** 0.5)
        tolerance = max(32 * np.finfo(dtype).eps, 1e-9) * scale  # the reference's slopes are good to 1e-9
        np.testing.assert_allclose(ours[i], expected[i] + before[i], rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("formula", "wanted", "reads"),
    [
        (residual, (0, 1), "y"),
        (lambda z, skip: m.tanh(z + skip), (0, 1), "y"),
        (lambda z, skip: z + skip, (0, 1), ""),
        (lambda z, skip: m.relu(z) + skip, (0, 1), "z"),
        (gated, (0,), ""),
        (gated, (0, 1), "z"),
    ],
)
def test_the_sums_are_computed_again_only_if_the_formula_needs_them(formula, wanted, reads):
    assert formulas.vjp(formula, 1, wanted, True).reads == reads
    assert formulas.vjp(formula, 1, wanted, False).reads == (reads and "z")


@pytest.mark.parametrize("name", ["gemm", "direct"])
def test_the_gradient_of_a_residual_comes_from_the_saved_result(name, dtype):
    rng = np.random.default_rng(0)
    case = make_case(name, rng, dtype)
    (x, w, _), (y, dy) = case.arrays, (normal(rng, dtype, *case.shape) for _ in range(2))
    gradients = case.backward(dy, x, w, y=y, activation=residual, operands=case.operands[:1])
    assert gradients._fields[2:] == ("dbias", "doperand0")
    assert np.array_equal(gradients.doperand0, np.where(y > 0, dy, 0))
    assert case.backward(dy, x, w, activation=residual, operands=[1.0], needs=[True] * 3 + [False])[3] is None
    assert len(case.backward(dy, x, w, activation="relu", operands=())) == 3


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["gemm", "split-K", "direct", "1 x 1", "depthwise", "winograd"])
@pytest.mark.parametrize("layout", ["row-major", "channels-last"])
def test_a_back_end_adds_to_its_result_after_the_epilogue(name, layout, dtype):
    rng, (operation, *_, options) = np.random.default_rng(0), CASES[name]
    case = make_case(name, rng, dtype, layout)
    options = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "algorithm": "auto"} | options

    @dispatch.planned()
    def add_residual(x, w, bias, skip, total):
        backend, bias = backend_of(x), bias.copy()
        epilogue = checked_fusion(residual, (skip,), x, total.shape).epilogue(total.shape)
        if operation == "matmul":
            return backend.matmul.matmul(x, w, total, bias, epilogue, True)
        g = conv_operation.convolution_of(x, w, **options)
        backend.conv.convolve(problems.FORWARD, g, x, w, None, total, bias, epilogue, True)

    total, skip = normal(rng, dtype, *case.shape, layout=layout), case.operands[0]
    expected = total + case.forward(*case.arrays, activation=residual, operands=(skip,))
    add_residual(*case.arrays, skip, total)
    assert_close(total, expected, dtype)


@pytest.mark.parametrize("name", ["gemm", "direct", "transposed"])
def test_bad_operands_are_refused_before_any_write(name):
    case = make_case(name, np.random.default_rng(0), np.float32)
    skip, (x, w, _) = case.operands[0], case.arrays
    before = skip.copy()
    case.forward(x, w, activation=residual, operands=(skip,), out=np.empty_like(skip))  # its plan is reused below
    for error, message, options in [
        (ValueError, r"out must not share memory with operands\[0]", {"operands": (skip,), "out": skip}),
        (ValueError, r"operands\[0] must broadcast", {"operands": (skip[None],)}),
        (ValueError, r"operands\[0] must broadcast", {"operands": (skip[..., :-1],)}),
        (ValueError, "operands must have at most 8", {"operands": (1.0,) * 9}),
        (TypeError, r"operands\[0] must be float32", {"operands": (skip.astype("f8"),)}),
        (TypeError, r"operands\[0] must be a NumPy array", {"operands": (None,)}),
        (TypeError, "operands must be a tuple", {"operands": skip}),
        (TypeError, "activation must be a function of the sum and of 2", {"operands": (skip, skip)}),
        (TypeError, "activation must be a function of the sum", {"operands": (skip,), "activation": "relu"}),
        (TypeError, "activation must be a function of one value", {}),
    ]:
        with pytest.raises(error, match=message):
            case.forward(x, w, **{"activation": residual} | options)
    with pytest.raises(ValueError, match=r"doperand0\) must not share memory with operands\[0]"):
        case.backward(before, x, w, activation=residual, operands=(skip,), out=(None, None, None, skip))
    assert np.array_equal(skip, before)
