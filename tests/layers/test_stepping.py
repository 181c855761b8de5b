"""`rnn_time_step` gives what `output` gives for the whole sequence, or refuses the network."""

import numpy as np
import pytest

from hotloop import layers as L

X = np.random.default_rng(0).standard_normal((2, 6, 4))


def network(layer):
    nodes = {"read": (L.GRU(3), "x"), "it": (layer, "read")}
    return L.ComputationGraph(nodes, inputs={"x": (None, 4)}, outputs="it", dtype="float64")


@pytest.mark.parametrize("layer", [L.Convolution1DLayer(2, 1, padding="causal"), L.Upsampling1D(2)], ids=repr)
def test_a_layer_that_takes_each_step_alone_can_be_stepped(layer):
    net = network(layer)
    np.testing.assert_allclose(np.hstack([net.rnn_time_step(X[:, :3]), net.rnn_time_step(X[:, 3:])]), net.output(X))


@pytest.mark.parametrize(
    "layer",
    [
        L.Convolution1DLayer(2, 3, padding="causal"),
        L.Convolution1DLayer(2, 1, stride=2),
        L.FrozenLayer(L.Subsampling1DLayer()),
        L.GlobalPoolingLayer(),
        L.ZeroPadding1DLayer(),
        L.SelfAttentionLayer(2, causal=True),
        L.PositionEmbeddingLayer(6),
        L.ReverseTimeSeriesVertex(),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_a_layer_that_would_miss_the_other_steps_is_refused(layer):
    with pytest.raises(ValueError, match="rnn_time_step needs layers that"):
        network(layer).rnn_time_step(X)
