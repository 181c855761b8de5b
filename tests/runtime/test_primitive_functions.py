"""The accuracy and the special cases of the public element-wise functions."""

import itertools
import math
import re

import numba
import numpy as np
import pytest

from hotloop.kernels import primitives as p
from hotloop.kernels.primitives import Item, Ptr

EXACT = {
    "sin": np.sin,
    "cos": np.cos,
    "log": np.log,
    "log1p": np.log1p,
    "expm1": np.expm1,
    "softplus": lambda x: np.logaddexp(0, x),
    "erf": lambda x: np.vectorize(math.erf)(x.astype(float)).astype(np.longdouble),
    "power": np.power,
    "maximum": np.maximum,
    "minimum": np.minimum,
}
SPECIAL = [
    0.0,
    -0.0,
    1,
    -1,
    0.5,
    -0.5,
    2,
    -2,
    3,
    -3,
    2.5,
    -2.5,
    10,
    9,
    2.0**24 - 1,
    1e30,
    -1e30,
    np.inf,
    -np.inf,
    np.nan,
]


@p.inline
def evaluate(which, x, y, z, n):
    for i in range(0, n, p.lanes(x)):
        a, b = p.load_first(x + i, n - i), p.load_first(y + i, n - i)
        results = (
            p.sin(a), p.cos(a), p.log(a), p.log1p(a), p.expm1(a), p.softplus(a), p.erf(a), a**b, p.maximum(a, b),
            p.minimum(a, b),
        )  # fmt: skip
        p.store_first(z + i, results[which], n - i)


@numba.njit(fastmath=True)  # which must not reach the functions' insides. Subnormals are not flushed here
def in_numba(which, x, y, z):
    evaluate(which, p.pointer(x), p.pointer(y), p.pointer(z), x.size)


def ours(name, x, y=None):
    z = np.empty_like(x)
    in_numba(list(EXACT).index(name), x, x if y is None else y, z)
    return z


def worst_ulps(name, *args):
    dtype = args[0].dtype
    if np.finfo(np.longdouble).nmant <= np.finfo(dtype).nmant:
        pytest.skip("the oracle needs a wider long double")
    with np.errstate(all="ignore"):
        exact = EXACT[name](*(arg.astype(np.longdouble) for arg in args))
    finite = abs(exact) < np.finfo(dtype).max
    assert finite.mean() > 0.3
    return (abs(ours(name, *args)[finite] - exact[finite]) / np.spacing(abs(exact[finite]).astype(dtype))).max()


def of_all_sizes(rng, dtype, count=20_000):
    info = np.finfo(dtype)
    return (
        np.exp2(rng.uniform(info.minexp - info.nmant, info.maxexp - 0.01, count)) * rng.choice([-1, 1], count)
    ).astype(dtype)


@pytest.mark.parametrize("name", list(EXACT)[:7])
def test_error_is_within_four_ulp(name, dtype):
    rng = np.random.default_rng(0)
    x = np.concatenate([of_all_sizes(rng, dtype), rng.uniform(-1, 1, 20_000), rng.uniform(-30, 30, 20_000)])
    assert worst_ulps(name, x.astype(dtype)) <= 4


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_angles_near_multiples_of_a_right_angle(name, dtype):
    turns = np.concatenate([np.arange(200_000), np.exp2(np.linspace(17, 62, 50_000)).round()])
    hardest = 16367173 * 2.0**72 if dtype == np.float32 else 6381956970095103 * 2.0**797  # of all in the dtype
    x = np.append(turns.astype(np.longdouble) * np.arccos(np.longdouble(0)), [hardest, np.finfo(dtype).max])
    assert worst_ulps(name, np.concatenate([x, -x]).astype(dtype)) <= 4


def test_powers_are_accurate(dtype):
    rng = np.random.default_rng(0)
    x = np.concatenate([abs(of_all_sizes(rng, dtype)), rng.uniform(0.5, 2, 40_000).astype(dtype)])
    x = x[(x != 1) & (x > 0)]
    for most, ulps in (30, 2), (np.finfo(dtype).maxexp, 4 if dtype == np.float32 else 30):  # the result's exponent
        assert worst_ulps("power", x, (rng.uniform(-most, most, x.size) / np.log2(x)).astype(dtype)) <= ulps


@pytest.mark.parametrize("name", EXACT)
def test_special_values_are_numpys(name, dtype):
    x, y = np.array(list(itertools.product(SPECIAL, SPECIAL)), dtype).T.copy()
    with np.errstate(all="ignore"):
        expected = EXACT[name](*(x, y)[: 1 + (name in ("power", "maximum", "minimum"))]).astype(dtype)
    actual = ours(name, x, y)
    np.testing.assert_allclose(actual, expected, rtol=4 * np.finfo(dtype).eps)
    if name in ("sin", "erf", "power"):
        np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


@p.kernel
def powers_of_numbers(item: Item, x: Ptr, z: Ptr, n: int, y: float) -> None:
    for i in range(n):
        z[i] = x[i] ** y
        z[n + i] = p.power(x[i], -3)


@pytest.mark.parametrize("y", [0, 1, 2, 7, 8, -8, 9, -9, 0.5, -0.5, 2.5, np.inf, np.nan])
def test_one_exponent_for_all_lanes_in_a_kernel(y):
    x, z = np.array(SPECIAL), np.empty((2, len(SPECIAL)))
    powers_of_numbers.launch(1, x, z, x.size, y)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(z, [np.power(x, np.full_like(x, y)), x**-3.0], rtol=1e-15)


def test_a_power_of_numbers_calls_no_library():
    assert not re.search(r"\b_?pow\b", powers_of_numbers.assembly("float64"))


def test_a_number_gives_a_number_of_its_precision():
    @numba.njit
    def results(single, double, whole):
        singles = p.sqrt(single), p.fma(single, single, whole), p.where(whole > 0, single, 0), p.power(single, 2)
        doubles = p.exp(double), p.sqrt(whole), p.maximum(single, double), p.where(False, 1, double)
        return singles, doubles, (p.maximum(whole, 7), p.minimum(whole, 7), p.where(True, 1, 2), p.power(-3, whole - 1))

    singles, doubles, wholes = results(np.float32(9), 0.0, 4)
    assert (singles, doubles, wholes) == ((3, 85, 9, 81), (1, 2, 9, 0), (7, 4, 1, -27))
    kinds = numba.float32, numba.float64, numba.int64
    assert results.nopython_signatures[0].return_type.types == tuple(numba.types.UniTuple(kind, 4) for kind in kinds)
