"""What the table of every class does not show of self-attention and learned positions."""

import numpy as np
import pytest

from hotloop import layers as L

X = np.random.default_rng(0).standard_normal((2, 5, 3))


def network(layer):
    return L.ComputationGraph({"it": (layer, "x")}, inputs={"x": (None, 3)}, outputs="it", dtype="float64")


def test_the_heads_must_divide_the_width():
    with pytest.raises(ValueError, match="n_heads must divide n_out, which is 4; got 3"):
        network(L.SelfAttentionLayer(4, 3))


def test_a_sequence_must_not_outrun_the_positions_but_its_padding_may():
    net = network(L.PositionEmbeddingLayer(4))
    for mask in None, np.tile([1, 0, 0, 1, 1], (2, 1)):
        with pytest.raises(ValueError, match="at most max_length=4 steps, got 5"):
            net.output(X, mask=mask)
    np.testing.assert_array_equal(net.output(X, mask=np.tile([0, 1, 1, 1, 1], (2, 1)))[:, 1:], net.output(X[:, 1:]))
