"""Losses as layers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_gradient

from hotloop import kernels, optim, training
from hotloop import layers as L

WEIGHTS = {"weights": [0.5, 0, 2, 1, 1, 3]}
CASES = [{"loss": name} for name in (*kernels.LOSSES, "l1", "l2") if name != "msle"] + [
    {"loss": "msle", "activation": "softplus"},
    {"loss": "huber", "activation": "tanh", "loss_options": {"delta": 0.2, **WEIGHTS}},
    {"loss": "mse", "activation": "softmax"},
    {"loss": "xent", "activation": "softmax", "loss_options": WEIGHTS},
    {"loss": "sparse_mcxent", "loss_options": WEIGHTS},
    {"loss": "sparse_mcxent", "activation": "sigmoid", "loss_options": WEIGHTS},
]


def network(n_out=6, **options):
    return L.MultiLayerNetwork([L.OutputLayer(n_out, **options)], input_shape=(4,), seed=0, dtype="float64")


@pytest.mark.parametrize("options", CASES, ids=str)
def test_gradients_are_those_of_the_score_times_the_batch(options):
    rng, name = np.random.default_rng(0), options["loss"]
    net = network(2 if name == "fmeasure" else 6, **options)
    x, y = (
        rng.standard_normal((5, 4)),
        rng.uniform(0.1, 0.9, (5, 1 if name == "mixture_density" else net.output_shape[0])),
    )
    y = rng.integers(6, size=5) if name == "sparse_mcxent" else y
    assert net.compute_gradient_and_score(x, y) == net.score(x, y)
    assert_gradient(lambda: net.score(x, y), net.params(), net.gradients_view() / 5, rng)
    config = net.layers[0].config
    assert config.pop("class") == "OutputLayer"
    assert network(**config).score(x, y) == net.score(x, y)


@pytest.mark.parametrize(
    ("loss", "oracle", "factor"),
    [
        ("huber", F.huber_loss, 1),
        ("mse", F.mse_loss, 1),
        ("l2", F.mse_loss, 6),
        ("l1", F.l1_loss, 6),
        ("xent", F.binary_cross_entropy, 6),
    ],
)
def test_columns_are_averaged_or_summed(loss, oracle, factor):
    rng, net = np.random.default_rng(0), network(loss=loss)
    x, y = rng.standard_normal((5, 4)), rng.random((5, 6))
    assert net.score(x, y) == pytest.approx(factor * oracle(torch.tensor(net.output(x)), torch.tensor(y)).item())


def test_huber_regression_withstands_outliers():
    x = np.random.default_rng(0).standard_normal((400, 4))
    y, errors = x @ [1, -2, 0, 3], {}
    y[::20] += 100
    for loss in "huber", "mse":
        net = network(1, loss=loss)
        opt = optim.Adam(net.parameters(), lr=optim.schedules.Poly(0.3, 1, 120))
        training.fit(net, opt, x, y, batch_size=100, epochs=30, seed=0, verbose=0)
        errors[loss] = abs(net.params() - [1, -2, 0, 3, 0]).max()
    assert errors["huber"] < 0.1 < 1 < errors["mse"]


@pytest.mark.parametrize(("loss", "columns", "no"), [("xent", 1, 0), ("xent", 3, 0), ("hinge", 1, -1)])
def test_accuracy_of_columns_that_are_a_yes_or_a_no(loss, columns, no):
    net, x = network(columns, loss=loss), np.random.default_rng(0).standard_normal((8, 4)) / 10
    y = np.where((net.output(x) > (1 + no) / 2) ^ (np.arange(8) < 2)[:, None], 1, no)
    assert training.evaluate(net, x, y, metrics=["accuracy"])["accuracy"] == 0.75


def test_poisson_is_computed_from_the_logits():
    net = L.MultiLayerNetwork([L.OutputLayer(1, loss="poisson")], input_shape=(1,))
    net.params()[:] = 1, 0
    assert net.compute_gradient_and_score(np.array([[-120.0]]), np.ones(1)) == 120
    assert (net.gradients_view().tolist(), net.output(np.zeros((1, 1))).item()) == ([120, -1], 1)


@pytest.mark.parametrize(("columns", "activation"), [(1, "sigmoid"), (3, "softmax")])
def test_a_loss_layer_takes_no_logits_for_probabilities(columns, activation):
    def chain(first, last):
        layers = [L.DenseLayer(columns, activation=first), L.LossLayer(activation=last)]
        return L.MultiLayerNetwork(layers, input_shape=(4,), seed=0, dtype="float64")

    x, y = np.random.default_rng(0).standard_normal((8, 4)), np.arange(8) % 2
    assert chain(activation, "identity").score(x, y) == pytest.approx(chain("identity", activation).score(x, y))
    opt = optim.SGD((net := chain("identity", "identity")).parameters())
    with pytest.raises(ValueError, match=f"for logits, give the output layer activation='{activation}'"):
        training.fit(net, opt, x, y, verbose=0)
    assert opt.iteration == 0


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("loss must be one of", lambda: network(loss="l3")),
        ("delta must be positive", lambda: network(loss="huber", loss_options={"delta": 0})),
        ("takes no options, got delta", lambda: network(loss="mse", loss_options={"delta": 1})),
        ("weights must be 6 numbers", lambda: network(loss="mse", loss_options={"weights": [1, 2]})),
        ("takes no weights", lambda: network(loss="cosine_proximity", loss_options=WEIGHTS)),
        ("n_out must be 1 or 2", lambda: network(loss="fmeasure")),
        (r"y must have shape \(2, 6\), got \(2,\)", lambda: network(loss="mse").score(np.ones((2, 4)), np.ones(2))),
        ("y must have L columns", lambda: network(loss="mixture_density").score(np.ones((2, 4)), np.ones((2, 2)))),
    ],
)
def test_is_refused(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
