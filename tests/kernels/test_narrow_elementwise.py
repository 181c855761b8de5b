import numpy as np
import pytest
from narrow import BFLOAT16, assert_rounded, exact
from support import normal, on_any_threads, place

from hotloop import kernels
from hotloop.kernels import reference
from hotloop.kernels.math import tanh
from hotloop.kernels.ops import copying

pytestmark = pytest.mark.cpu


def assert_same_numbers(actual, expected):
    """The same bits, or else NaN in both."""
    is_nan = np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(actual), is_nan)
    bits = f"u{expected.itemsize}"
    np.testing.assert_array_equal(actual.view(bits)[~is_nan], expected.view(bits)[~is_nan])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("step", [1, 2], ids=["vectors", "scalars"])
def test_every_number_is_widened_exactly_and_every_tie_is_rounded_to_even(step, half):
    def converted(values, dtype):
        return copying.copy(values.repeat(step)[::step], np.empty(len(values), dtype))

    numbers = np.arange(1 << 16, dtype=np.uint16).view(half)
    assert_same_numbers(converted(numbers, np.float32), numbers.astype(np.float32))
    wide = numbers.astype(np.float64)
    ties = np.append((wide[1:] + wide[:-1]) / 2, [65520, -65520]).astype(np.float32)
    edges = np.uint32([0x7F800001, 0xFFFFFFFF, 0x7FFFFFFF, 0x7F7FFFFF, 0x7F7F8000, 1]).view(np.float32)
    values = np.concatenate([wide.astype(np.float32), edges, ties, *(np.nextafter(ties, s * ties) for s in (0, 2))])
    assert_same_numbers(converted(values, half), values.astype(half))


@pytest.mark.parametrize("seed", range(20))
def test_copies_between_any_layouts(seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 3, 4, 5, 8, 17, 40], 3)
    for source_dtype, dtype in (BFLOAT16, BFLOAT16), (BFLOAT16, np.float32), (np.float32, BFLOAT16):
        source, dest = normal(rng, source_dtype, *shape), normal(rng, dtype, *shape)
        total = (dest.astype(np.float32) + source.astype(np.float32)).astype(dtype)
        assert_same_numbers(copying.copy(source, dest, add=True), total)
        assert_same_numbers(copying.copy(source, dest), source.astype(dtype))


def mixed(x, y, factor):
    return tanh(x * factor) * y + x


@pytest.mark.parametrize("seed", range(12))
def test_a_formula_and_its_gradients(seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 2, 7, 16, 33, 130], 3)
    x, dy = normal(rng, BFLOAT16, *shape), normal(rng, BFLOAT16, *shape)
    y = normal(rng, BFLOAT16, *np.where(rng.random(3) < 0.3, 1, shape))
    (result,) = on_any_threads(lambda: (kernels.elementwise(mixed, x, y, 1.001),))
    wide_x, wide_y, wide_dy = exact(x, y, dy)
    gate = np.tanh(wide_x * 1.001)
    assert_rounded(result, gate * wide_y + wide_x, BFLOAT16)
    shared = tuple(axis for axis in range(3) if y.shape[axis] == 1)
    expected = wide_dy * (1 + (1 - gate**2) * 1.001 * wide_y), (wide_dy * gate).sum(shared, keepdims=True)
    out = [normal(rng, BFLOAT16, *v.shape) for v in (x, y)]
    before, needs = exact(*out), (True, True, False)
    kernels.elementwise_backward(dy, mixed, x, y, 1.001, needs=needs, out=[*out, None], accumulate=True)
    made = kernels.elementwise_backward(dy, mixed, x, y, 1.001, needs=needs)
    for new, added, gradient, start in zip(made[:2], out, expected, before, strict=True):
        assert_rounded(new, gradient, BFLOAT16)
        assert_rounded(added, gradient + start, BFLOAT16)


@pytest.mark.parametrize("length", [1, 2, 3, 7, 8, 9, 30, 31, 1001])
def test_the_gradient_of_an_activation_does_not_come_from_its_rounded_result(length, half):
    rng = np.random.default_rng(length)
    x, dy, dx = (place((3 * rng.standard_normal(length)).astype(half), rng, "row-major") for _ in range(3))
    y, (start,) = kernels.activate(x, "tanh"), exact(dx)
    assert_rounded(y, np.tanh(*exact(x)), half)
    expected = reference.activate_backward(*exact(dy, x), "tanh")
    assert_rounded(kernels.activate_backward(dy, x, "tanh", y=y).dx, expected, half)
    kernels.activate_backward(dy, x, "tanh", y=y, out=(dx,), accumulate=True)
    assert_rounded(dx, expected + start, half)


def test_dropout_draws_what_it_does_in_float32():
    x = normal(np.random.default_rng(0), BFLOAT16, 5, 37)
    expected = kernels.dropout(x.astype(np.float32), 0.3, seed=1).astype(BFLOAT16)
    assert_same_numbers(kernels.dropout(x, 0.3, seed=1), expected)
    assert_same_numbers(kernels.dropout_backward(x, 0.3, seed=1).dx, expected)
