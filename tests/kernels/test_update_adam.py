import numpy as np
import pytest
from support import assert_close, normal, on_any_threads, place

from hotloop import kernels
from hotloop.kernels import reference

OPTIONS = [
    {},
    {"weight_decay": 0.1},
    {"weight_decay": 0.1, "decoupled_weight_decay": True},
    {"maximize": True, "eps": 0.1},
]


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("shape", [(), (0,), (15,), (17, 3), (3, 5, 4001)])
def test_agrees_with_the_reference(shape, options, amsgrad, dtype):
    rng = np.random.default_rng(shape)
    param, grad, first = (normal(rng, dtype, *shape) for _ in range(3))
    second, peak = (rng.uniform(0.5, 2, shape).astype(dtype) for _ in range(2))

    def step():
        p, m, v, top = (place(a, rng) for a in (param, first, second, peak))
        assert kernels.adam_step(p, grad, m, v, 3, lr=0.1, max_exp_avg_sq=top if amsgrad else None, **options) is p
        return (p, m, v, top)[: 3 + amsgrad]

    expected = reference.adam_step(
        param, grad, first, second, 3, lr=0.1, max_exp_avg_sq=peak if amsgrad else None, **options
    )
    for actual, value in zip(on_any_threads(step), expected[: 3 + amsgrad], strict=True):
        assert_close(actual, value, dtype, ulps=4)


@pytest.mark.parametrize("where", ["grad", "peak"])
def test_a_nan_lands_on_its_element_with_amsgrad(where, dtype):
    arrays = {name: np.ones(20, dtype) for name in ("param", "grad", "first", "second", "peak")}
    arrays[where][11] = np.nan
    *positional, peak = arrays.values()
    kernels.adam_step(*positional, 1, max_exp_avg_sq=peak)
    assert np.flatnonzero(np.isnan(arrays["param"])).tolist() == np.flatnonzero(np.isnan(peak)).tolist() == [11]
