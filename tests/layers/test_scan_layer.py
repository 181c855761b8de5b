"""What the selective scan's layer has beyond its row in the table of all layers."""

import numpy as np
from support import assert_close

from hotloop import layers as L
from hotloop import optim, training


def test_stepping_gives_the_outputs_of_the_whole_sequence():
    net = L.MultiLayerNetwork([L.SelectiveScanLayer(5, n_states=3)], input_shape=(None, 4), seed=0)
    x = np.random.default_rng(0).standard_normal((2, 40, 4)).astype(np.float32)
    pieces = [net.rnn_time_step(x[:, :7]), net.rnn_time_step(x[:, 7])[:, None], net.rnn_time_step(x[:, 8:])]
    assert_close(np.concatenate(pieces, 1), net.output(x), np.float32)
    assert [state.shape for state in net.rnn_get_previous_state(0)] == [(2, 5, 3)]


def test_it_starts_with_mambas_rates_and_step_sizes():
    net = L.MultiLayerNetwork([layer := L.SelectiveScanLayer(200, n_states=3)], input_shape=(6, 4), seed=0)
    assert net.num_params() == 200 * (4 + 1 + 14 + 8 + 1 + 3 + 1)
    assert_close(np.exp(layer.param_table()["logA"]), np.tile([1, 2, 3], (200, 1)), np.float32)
    exponents = np.log10(np.logaddexp(0, layer.param_table()["Db"]))
    np.testing.assert_allclose(np.quantile(exponents, [0, 0.5, 1]), [-3, -2, -1], atol=0.2)


def test_truncated_backpropagation_carries_the_state():
    layers = [L.SelectiveScanLayer(5), L.RnnOutputLayer(3)]
    net = L.MultiLayerNetwork(layers, input_shape=(None, 4), seed=0, tbptt_length=4, tbptt_back_length=3)
    rng = np.random.default_rng(1)
    x, y = 3 * rng.standard_normal((2, 12, 4)).astype(np.float32), rng.integers(3, size=(2, 12))
    loss = training.train_on_batch(net, optim.SGD(net.parameters(), lr=0), x, y)
    assert_close(np.float32(loss), net.score(x, y), np.float32)
    assert all(gradient.any() for gradient in net.gradient_table().values())
