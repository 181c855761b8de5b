"""The guard of Winograd's algorithm holds under PyTorch, JAX and a network's joined steps. test_c.py has it for C."""

import jax
import numpy as np
import torch
from convolutions import assert_each_is_right_by_its_own_size, with_a_hole_and_a_fill_value

from hotloop import layers as L
from hotloop.interop import jax as hj
from hotloop.interop import torch as ht


def test_an_accelerated_module_also_once_it_has_a_plan():
    x, w = with_a_hole_and_a_fill_value(np.float32)
    conv = ht.accelerate(torch.nn.Conv2d(64, 64, 3, padding=1, bias=False))
    conv.weight.data.copy_(torch.from_numpy(w))
    for images in *[np.ones_like(x)] * 4, x:
        given = torch.from_numpy(images).requires_grad_()
        y = conv(given)
        gradients = torch.autograd.grad(y, (given, conv.weight), given.detach())
    assert_each_is_right_by_its_own_size([y.detach(), *gradients], x, w)


def test_a_jitted_function():
    @jax.jit
    def passes(x, w):
        y, vjp = jax.vjp(lambda x, w: hj.conv(x, w, padding=1), x, w)
        return y, *vjp(x)

    x, w = with_a_hole_and_a_fill_value(np.float32)
    assert_each_is_right_by_its_own_size(passes(x, w), x, w)


def test_a_blank_background_gives_the_direct_gradients_in_a_joined_step():
    """The derivative of a ReLU tells an exact zero from rounding noise."""
    rng, labels, found = np.random.default_rng(0), np.arange(16) % 3, []
    busy, blank = rng.random((16, 1, 28, 28), np.float32), np.zeros((16, 1, 28, 28), np.float32)
    blank[:, :, 10:18, 12:16] = busy[:, :, :8, :4]
    for algorithm in "direct", "auto":
        stack = [L.ConvolutionLayer(32, 3, padding=1, activation="relu", algorithm=algorithm) for _ in range(3)]
        net = L.MultiLayerNetwork([*stack, L.OutputLayer(3)], input_shape=(1, 28, 28), seed=0)
        for x in busy, busy, busy, blank:
            net.compute_gradient_and_score(x, labels)
        found.append(net.gradient_table())
    for key, expected in found[0].items():
        assert np.linalg.norm(found[1][key] - expected) < 1e-3 * np.linalg.norm(expected), key
    assert not np.array_equal(found[0]["1_W"], found[1]["1_W"])
