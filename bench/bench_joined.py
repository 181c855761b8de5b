"""A network's `output` as one joined pass, against the same network run layer by layer."""

import functools
from unittest import mock

import numpy as np
import pytest
from graphs import Builder

from hotloop import layers as L
from hotloop.bench import timing
from hotloop.layers.networks import joining


def dense(shape):
    hidden = [L.DenseLayer(64, activation="relu") for _ in range(2)]
    return L.MultiLayerNetwork([*hidden, L.OutputLayer(10)], input_shape=shape)


def lenet(shape):
    stages = [(L.ConvolutionLayer(width, 5, activation="relu"), L.SubsamplingLayer()) for width in (20, 50)]
    head = L.DenseLayer(500, activation="relu"), L.OutputLayer(10)
    return L.MultiLayerNetwork([*stages[0], *stages[1], *head], input_shape=shape)


def resnet20(shape):
    b = Builder()
    x = b.relu(b.normed("x", 16))
    for block, channels in enumerate([16] * 3 + [32] * 3 + [64] * 3):
        stride = 2 if block in (3, 6) else 1
        y = b.normed(b.relu(b.normed(x, channels, stride=stride)), channels)
        x = b.relu(b.add(L.ElementWiseVertex(), y, x if stride == 1 else b.normed(x, channels, 1, stride=2)))
    return b.network(x, shape, "float32")


def unet(shape):
    b = Builder()
    skips = [b.relu(b.normed("x", 16))]
    for channels in 32, 64:
        skips.append(b.relu(b.normed(b.add(L.SubsamplingLayer(), skips[-1]), channels)))
    x = skips.pop()
    for channels in 32, 16:
        merged = b.add(L.MergeVertex(), b.add(L.Deconvolution2DLayer(channels, 2, stride=2), x), skips.pop())
        x = b.relu(b.normed(merged, channels))
    return b.network(x, shape, "float32")


CASES = [
    (dense, (32, 64)), (lenet, (64, 1, 28, 28)), (resnet20, (1, 3, 32, 32)), (resnet20, (32, 3, 32, 32)),
    (unet, (4, 3, 64, 64)),
]  # fmt: skip


@pytest.mark.parametrize(("build", "shape"), CASES)
def test_joined_against_layer_by_layer(build, shape, capsys):
    x, joined, separate = np.random.default_rng(0).random(shape, "f4"), build(shape[1:]), build(shape[1:])
    join = joining.joined_pass
    calls = {"joined": functools.partial(joined.output, x), "layer by layer": functools.partial(separate.output, x)}

    def join_only_one(net, *rest):
        outputs = join(net, *rest) if net is joined else None
        assert net is separate or outputs is not None, "the pass could not be joined"
        return outputs

    with mock.patch.object(joining, "joined_pass", join_only_one):
        times = timing.best_times(calls, 3)
    with capsys.disabled():
        print(f"\n{build.__name__} {shape}:", ", ".join(f"{name} {time * 1e3:.3f} ms" for name, time in times.items()))
