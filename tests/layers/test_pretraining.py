"""The autoencoders' own objectives, and the one-class layer."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from layer_oracles import dense
from support import assert_close, assert_gradient, leaves
from torch import distributions as D

from hotloop import layers as L
from hotloop import optim, training
from hotloop.layers import distributions, noise

RNG = np.random.default_rng(0)
X = RNG.uniform(0.05, 0.95, (6, 5))


def network(*layers, dtype="float64"):
    net = L.MultiLayerNetwork(list(layers), input_shape=(5,), seed=0, dtype=dtype)
    net.params()[...] = np.random.default_rng(1).normal(0, 0.4, net.num_params())
    return net


def check(net, oracle, dtype):
    """The first layer's objective, which `oracle(p, rng)` gives for each example."""
    table, state = net.layers[0].param_table(), net._rng.bit_generator.state
    p = dict(zip(table, leaves(*table.values()), strict=True))

    def score():
        net._rng.bit_generator.state = state
        return net.compute_pretrain_gradient_and_score(X, 0)

    loss = oracle(p, net._rng).sum()
    loss.backward()
    assert score() == pytest.approx(loss.item() / 6, rel=1e-5)
    for key, gradient in net.layers[0].gradient_table().items():
        assert_close(gradient, p[key].grad, dtype, ulps=64)
    if dtype == np.float64:
        assert_gradient(score, net.params(), net.gradients_view() / 6, RNG, probes=2)


@pytest.mark.parametrize("sparsity", [0, 0.2])
def test_the_autoencoder_rebuilds_the_clean_input(sparsity, dtype):
    def oracle(p, rng):
        corrupted = noise.DropConnect(0.3).apply(X, rng)[0]
        assert 0 < (corrupted == 0).sum() == (corrupted != X).sum()
        code = dense(p, torch.tensor(corrupted)).sigmoid()
        losses = F.binary_cross_entropy((code @ p["W"] + p["vb"]).sigmoid(), torch.tensor(X), reduction="none").sum(1)
        target = D.Bernoulli(torch.tensor(sparsity, dtype=torch.float64))
        return losses + (0.5 * D.kl_divergence(target, D.Bernoulli(code.mean(0))).sum() if sparsity else 0)

    layer = L.AutoEncoder(3, activation="sigmoid", loss="xent", sparsity=sparsity, sparsity_weight=0.5)
    check(network(layer, dtype=dtype), oracle, dtype)


def gaussian(z):
    return D.Normal(z[:, : z.shape[1] // 2], (z[:, z.shape[1] // 2 :] / 2).exp())


LOG_P = {
    distributions.Gaussian("tanh"): lambda z, x: gaussian(z.tanh()).log_prob(x),
    distributions.Bernoulli(): lambda z, x: D.Bernoulli(logits=z, validate_args=False).log_prob(x),
    distributions.Bernoulli("softmax"): lambda z, x: D.Bernoulli(z.softmax(1), validate_args=False).log_prob(x),
    distributions.Exponential(): lambda z, x: D.Exponential(z.exp()).log_prob(x),
    distributions.LossFunctionWrapper("mse", "tanh"): lambda z, x: -((z.tanh() - x) ** 2) / 5,
    distributions.Composite(((2, distributions.Gaussian()), (3, distributions.Exponential()))): lambda z, x: torch.cat(
        [gaussian(z[:, :4]).log_prob(x[:, :2]), D.Exponential(z[:, 4:].exp()).log_prob(x[:, 2:])], 1
    ),
}


def variational(distribution, dtype="float64"):
    sizes = {"encoder_sizes": [4], "decoder_sizes": [3, 4], "num_samples": 2}
    layer = L.VariationalAutoencoder(
        2, **sizes, activation="tanh", pzx_activation="softsign", distribution=distribution
    )
    return network(layer, dtype=dtype)


def decode(p, z):
    return dense(p, dense(p, dense(p, z, "d0").tanh(), "d1").tanh(), "pXZ")


@pytest.mark.parametrize("distribution", LOG_P, ids=str)
def test_the_variational_bound(distribution, dtype):
    def oracle(p, rng):
        x = torch.tensor(X)
        q = gaussian(
            F.softsign(torch.cat([dense(p, dense(p, x, "e0").tanh(), n) for n in ("pZXMean", "pZXLogStd2")], 1))
        )
        draws = [torch.tensor(noise.with_normal(np.zeros((6, 2)), 0, 1, rng)) for _ in range(2)]
        log_p = sum(LOG_P[distribution](decode(p, q.mean + q.stddev * e), x).sum(1) for e in draws) / 2
        return D.kl_divergence(q, D.Normal(0, 1)).sum(1) - log_p

    check(variational(distribution, dtype), oracle, dtype)


@pytest.mark.parametrize("distribution", LOG_P, ids=str)
def test_generating_and_scoring_reconstructions(distribution):
    net = variational(distribution)
    (layer,), z = net.layers, np.full((40_000, 2), 0.3)
    np.testing.assert_allclose(layer.generate(z, sample=True).mean(0), layer.generate(z[:1])[0], rtol=0.03, atol=0.03)
    p = dict(zip(layer.param_table(), leaves(*layer.param_table().values()), strict=True))
    at_mean = LOG_P[distribution](decode(p, torch.tensor(net.output(X))), torch.tensor(X)).sum(1)
    if isinstance(distribution, distributions.LossFunctionWrapper):
        assert_close(layer.reconstruction_error(X), -at_mean, np.float64)
        with pytest.raises(ValueError, match="distribution must be a probability"):
            layer.reconstruction_log_probability(X)
    else:
        layer.param_table()["d0W"][...] = p["d0W"].data[...] = 0  # so that all samples decode alike
        expected = LOG_P[distribution](decode(p, torch.zeros(6, 2, dtype=torch.float64)), torch.tensor(X)).sum(1)
        assert_close(layer.reconstruction_log_probability(X, 3), expected, np.float64)


def test_each_kind_of_training_moves_its_own_parameters():
    layers = (
        L.DenseLayer(4, dropout=0.5),
        L.AutoEncoder(3),
        L.VariationalAutoencoder(2, encoder_sizes=[], decoder_sizes=[]),
        L.OutputLayer(2),
    )
    net = L.MultiLayerNetwork(list(layers), input_shape=(5,), seed=0, defaults={"l2": 0.01})
    opt = optim.Adam(net.parameters(), lr=0.02)

    def moved(train):
        before = {key: value.copy() for key, value in net.param_table().items()}
        return train(), [key for key, value in net.param_table().items() if not np.array_equal(value, before[key])]

    histories, keys = moved(lambda: training.pretrain(net, opt, X, epochs=100, seed=0, verbose=0))
    assert keys == [key for key in net.param_table() if key[0] in "12"]
    assert [np.mean(h.history["loss"][-10:]) < np.mean(h.history["loss"][:10]) for h in histories.values()] == [
        True
    ] * 2
    assert moved(lambda: training.pretrain(net, opt, X, layers=[1], verbose=0))[1] == ["1_W", "1_b", "1_vb"]
    assert moved(lambda: training.train_on_batch(net, opt, X, np.arange(6) % 2))[1] == list(
        net.param_table(backprop_only=True)
    )
    assert not net.gradient_table()["1_vb"].any()
    assert layers[1].reconstruct(X[:, :4]).shape == (6, 4)
    with pytest.raises(ValueError, match=r"autoencoders, which are \['1', '2'\]"):
        training.pretrain(net, opt, X, layers=[0])


def test_the_one_class_threshold_becomes_a_quantile_of_the_last_outputs():
    net, x = network(L.OCNNOutputLayer(3, nu=0.25, window_size=40)), RNG.standard_normal((50, 5))
    training.fit(net, optim.SGD(net.parameters(), lr=0), x, batch_size=8, shuffle=False, verbose=0)
    s, r = net.output(x), net.param_table()["0_r"]
    assert r == pytest.approx(np.quantile(s[10:], 0.25))
    assert_close(net.score_examples(x), r - s, np.float64)
