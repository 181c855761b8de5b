import numpy as np
import pytest
from launching import launch

from hotloop.kernels.cpu.jit.memory import Ptr
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel, Schedule
from hotloop.kernels.cpu.simd import vmath
from hotloop.kernels.cpu.simd.vector import lanes, load_first, store_first


def kernel_of(function):
    def sweep(item: Item, x: Ptr, y: Ptr, count: int) -> None:
        for i in range(0, count, lanes(x)):
            store_first(y + i, function(load_first(x + i, count - i)), count - i)

    kernel = Kernel(sweep, f"test_{function.__name__}")

    def apply(x):
        y = np.empty_like(x)
        launch(kernel, x.dtype, Schedule(1), x, y, x.size)
        return y

    return apply


EXACT = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
OURS = {name: kernel_of(getattr(vmath, name)) for name in EXACT}


@pytest.mark.parametrize("name", EXACT)
def test_error_is_within_four_ulp(name, dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    if np.finfo(np.longdouble).nmant <= info.nmant:
        pytest.skip("the oracle needs a wider long double")
    magnitudes = np.exp2(rng.uniform(info.minexp + 2, info.maxexp - 1, 200_000))
    parts = (
        magnitudes,
        -magnitudes,
        rng.uniform(-2, 2, 300_000),
        rng.uniform(-20, 20, 300_000),
        rng.uniform(-800, 800, 300_000),
    )
    x = np.concatenate(parts).astype(dtype)
    x = x[x <= 80] if name == "expm1" else x
    with np.errstate(all="ignore"):
        exact = EXACT[name](x.astype(np.longdouble))
    normal = (abs(exact) >= 2 * info.tiny) & (abs(exact) <= info.max)
    errors = abs(OURS[name](x)[normal] - exact[normal]) / np.spacing(abs(exact[normal]).astype(dtype))
    assert normal.sum() > 300_000
    assert errors.max() <= 4


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("exp", [np.nan, np.inf, 0, 1, 1, 0, np.inf]),
        ("log", [np.nan, np.inf, np.nan, -np.inf, -np.inf, np.nan, np.log(1000)]),
        ("tanh", [np.nan, 1, -1, 0, -0.0, -1, 1]),
        ("sigmoid", [np.nan, 1, 0, 0.5, 0.5, 0, 1]),
    ],
)
def test_special_values(name, expected, dtype):
    actual = OURS[name](np.array([np.nan, np.inf, -np.inf, 0, -0.0, -1000, 1000], dtype))
    np.testing.assert_allclose(actual, expected, rtol=np.finfo(dtype).eps, atol=0)
    assert name != "tanh" or np.signbit(actual[3:5]).tolist() == [False, True]
