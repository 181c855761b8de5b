"""A convolution's three passes against PyTorch."""

import torch.nn.functional as F
from support import assert_close, leaves, normal, on_any_threads, with_gradients

from hotloop import kernels


def check_against_torch(rng, x, w, bias, options, ulps=32):
    """`options["padding"]` is a (before, after) pair for each axis."""
    tx, tw, tb = inputs = leaves(x, w, bias)
    padded = F.pad(tx, [pad for pair in reversed(options["padding"]) for pad in pair])
    theirs = {name: value for name, value in options.items() if name not in ("padding", "algorithm")}
    ty = getattr(F, f"conv{x.ndim - 2}d")(padded, tw, tb, **theirs)
    dy = normal(rng, x.dtype, *ty.shape)
    ours = on_any_threads(lambda: (kernels.conv(x, w, bias, **options), *kernels.conv_backward(dy, x, w, **options)))
    for actual, expected in zip(ours, with_gradients(ty, inputs, dy), strict=True):
        assert_close(actual, expected, x.dtype, ulps, max(expected.abs().max().item(), (dy.size / len(w)) ** 0.5))
