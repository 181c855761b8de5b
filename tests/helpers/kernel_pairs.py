"""The check of a kernel of one array and its backward pass."""

import numpy as np
from support import assert_close, assert_gradient, leaves, normal, on_any_threads, with_gradients

from hotloop import kernels
from hotloop.kernels import reference


def check_pair(name, oracle, arrays, dtype, *args, **options):
    """Against PyTorch, the reference and finite differences; and with `out` and `accumulate`."""
    rng, forward, backward = np.random.default_rng(0), getattr(kernels, name), getattr(kernels, f"{name}_backward")
    inputs, given = leaves(*arrays), (arrays[0], *args, *arrays[1:])
    y = oracle(*inputs)
    dy = normal(rng, dtype, *y.shape)
    ours = on_any_threads(lambda: (forward(*given, **options), *backward(dy, *given, **options)))
    for mine, theirs in zip(ours, with_gradients(y, inputs, dy), strict=False):
        assert_close(mine, theirs, dtype, ulps=64)
    assert_close(ours[0], getattr(reference, name)(*given, **options), dtype, ulps=64)
    outs = [normal(rng, dtype, *result.shape) for result in ours]
    expected = [ours[0], *(out + gradient for out, gradient in zip(outs[1:], ours[1:], strict=True))]
    forward(*given, **options, out=outs[0])
    backward(dy, *given, **options, out=outs[1:], accumulate=True)
    assert all(map(np.array_equal, outs, expected))
    if dtype == np.float64 and dy.size < 2000:
        for array, gradient in zip(arrays, ours[1:], strict=False):
            assert_gradient(lambda: np.sum(forward(*given, **options) * dy), array, gradient, rng, probes=1)
