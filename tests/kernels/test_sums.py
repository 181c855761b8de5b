import numpy as np
import pytest
from support import assert_close, normal, on_any_threads

from hotloop.kernels.ops import sums


@pytest.mark.parametrize("channels", [1, 2, 3, 8, 16, 20, 32, 45, 144, 1100])
@pytest.mark.parametrize("pixels", [(1, 3), (7, 7), (64, 33)])
def test_sums_over_pixels_and_over_all_but_the_channels(pixels, channels, dtype):
    x = normal(np.random.default_rng(channels), dtype, 2, channels, *pixels, layout="channels-last")
    ours = on_any_threads(lambda: (sums.reduce_to(x, (2, channels, 1, 1)), sums.per_channel(x)))
    for actual, axes in zip(ours, [(2, 3), (0, 2, 3)], strict=True):
        expected = x.sum(axes, np.longdouble, keepdims=actual.ndim > 1)
        assert_close(actual, expected, dtype, ulps=32, scale=(x.size / channels) ** 0.5)
