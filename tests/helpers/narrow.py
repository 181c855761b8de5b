"""What the tests of 16-bit arrays share."""

import ml_dtypes
import numpy as np

BFLOAT16, FLOAT16 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)


def exact(*arrays):
    """The values of 16-bit arrays as float64, for a reference. None stays None."""
    return [None if array is None else np.asarray(array).astype(np.float64) for array in arrays]


def assert_rounded(actual, expected, half, ulps=32, scale=None):
    """`actual` is the float64 `expected`, rounded once to `half` after the float32 error that `assert_close` allows.

    One rounding errs by half a unit in the last place. That is all that is allowed, so that a second one shows.
    """
    assert actual.dtype == half
    expected = np.asarray(expected.detach() if hasattr(expected, "detach") else expected, np.float64)
    assert actual.shape == expected.shape
    scale = scale or np.abs(expected[np.isfinite(expected)]).max(initial=1)
    slack = ulps * np.finfo(np.float32).eps * scale
    with np.errstate(over="ignore", invalid="ignore"):
        low, high, got = exact((expected - slack).astype(half), (expected + slack).astype(half), actual)
    is_right = np.where(np.isnan(expected), np.isnan(got), (low <= got) & (got <= high))
    assert is_right.all(), f"{(~is_right).sum()} of {got.size}: got {got[~is_right][:5]} for {expected[~is_right][:5]}"
