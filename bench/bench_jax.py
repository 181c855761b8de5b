"""The gradient of a CNN that is written with `jax.lax`, with and without `accelerate`."""

import itertools

import jax
import numpy as np
import pytest

from hotloop.interop.jax import accelerate

NETWORKS = {"small": (32, 32, (3, 32, 64, 64)), "large": (8, 64, (3, 64, 64, 128, 128))}  # batch, side, channels


def loss(weights, x):
    for index, w in enumerate(weights):
        strides, names = (1 + index % 2,) * 2, ("NHWC", "HWIO", "NHWC")
        x = jax.nn.softplus(jax.lax.conv_general_dilated(x, w, strides, "SAME", dimension_numbers=names))
    return (x**2).mean()


@pytest.mark.parametrize("accelerated", [True, False], ids=["hotloop", "jax"])
@pytest.mark.parametrize("network", NETWORKS)
def test_gradient(benchmark, network, accelerated):
    (batch, side, channels), rng = NETWORKS[network], np.random.default_rng(0)
    pairs = itertools.pairwise(channels)
    weights = [rng.standard_normal((3, 3, c, k), np.float32) * (9 * c) ** -0.5 for c, k in pairs]
    arguments = jax.device_put((weights, rng.standard_normal((batch, side, side, 3), np.float32)))
    gradient = jax.jit(jax.grad(accelerate(loss) if accelerated else loss))
    for found, expected in zip(gradient(*arguments), jax.jit(jax.grad(loss))(*arguments), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3 * abs(expected).max())
    benchmark.group = f"an accelerated CNN in JAX, {network}"
    benchmark(lambda: jax.block_until_ready(gradient(*arguments)))
