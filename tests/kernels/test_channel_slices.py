"""Operations that read and write a slice of the channels of a channels-last array in place."""

import numpy as np
import pytest
from support import assert_close, channel_slice, planned_steps

from hotloop import kernels

# For each operation: its arguments after x, and its options.
CASES = {
    "max_pool": ((3,), {"stride": 2, "padding": 1}),
    "avg_pool": ((3,), {"stride": 2, "padding": 1, "count_include_pad": False}),
    "activate": (("tanh",), {}),
    "group_norm": ((1,), {}),
}


def slices_and_calls(name, shape, dtype):
    """The slices x, y and dx with their checks, and a function that runs both passes on any arrays like them."""
    rng, (args, options) = np.random.default_rng(0), CASES[name]
    forward, backward = getattr(kernels, name), getattr(kernels, f"{name}_backward")
    y_shape = forward(np.zeros(shape, dtype), *args, **options).shape

    def both(x, y, dx):
        assert forward(x, *args, **options, out=y) is y
        outs = (dx, None, None) if name == "group_norm" else (dx,)
        assert backward(y, x, *args, **options, out=outs).dx is dx

    arrays, checks = zip(*(channel_slice(rng, dtype, *each) for each in (shape, y_shape, shape)), strict=True)
    return arrays, checks, both


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("shape", [(2, 1, 9), (2, 3, 7, 6), (1, 61, 3, 4, 5), (2, 32, 1, 1), (1, 128, 25, 27)])
def test_slices_give_what_dense_arrays_give(name, shape, dtype):
    arrays, checks, both = slices_and_calls(name, shape, dtype)
    dense = [array.copy("K") for array in arrays]
    both(*arrays)
    both(*dense)
    for actual, expected, others_are_untouched in zip(arrays, dense, checks, strict=True):
        assert_close(actual, expected, dtype, ulps=8)
        assert others_are_untouched()


@pytest.mark.cpu
@pytest.mark.parametrize("name", CASES)
def test_slices_are_not_copied(name):
    arrays, _, both = slices_and_calls(name, (2, 32, 6, 6), np.float32)
    dense = [array.copy("K") for array in arrays]
    assert len(planned_steps(lambda: both(*arrays))) == len(planned_steps(lambda: both(*dense)))
