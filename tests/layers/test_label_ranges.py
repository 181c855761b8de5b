"""Labels, and the inputs of autoencoders, must lie where their loss is defined; and one column has two classes."""

import numpy as np
import pandas as pd
import pytest

from hotloop import layers as L
from hotloop import optim, training
from hotloop.layers import distributions

X = np.random.default_rng(0).random((40, 3))
YES = np.arange(40) % 3 == 0


def network(*layers):
    net = L.MultiLayerNetwork(list(layers), input_shape=(3,), seed=0, dtype="float64")
    return net, optim.SGD(net.parameters(), lr=0.1)


def test_the_best_of_one_column_is_a_yes_or_a_no():
    net, _ = network(L.OutputLayer(1))
    right = ((net.output(X)[:, 0] > 0.5) == YES).mean()
    logs = training.evaluate(net, X, YES, metrics=["top_1_accuracy", "top_2_accuracy"])
    assert right < 1
    assert (logs["top_1_accuracy"], logs["top_2_accuracy"]) == (right, 1)


def test_the_classes_of_a_hinge_loss_are_weighted_by_their_signs():
    signs, found = np.where(YES, 1, -1), []
    for weights in {"class_weight": {-1: 0.5, 1: 3}}, {"sample_weight": np.where(YES, 3, 0.5)}:
        net, opt = network(L.OutputLayer(1, loss="hinge"))
        training.fit(net, opt, X, signs, seed=0, verbose=0, **weights)
        found.append(net.params())
    np.testing.assert_array_equal(*found)


@pytest.mark.parametrize("argument", ["mask", "label_mask", "sample_weight"])
def test_a_class_that_only_hidden_examples_have_needs_no_weight(argument):
    classes, found = np.arange(40) % 3, []
    options = {argument: classes > 0, "class_weight": {1: 0.5, 2: 3}, "seed": 0, "verbose": 0}
    for labels in classes, np.where(classes, classes, 2):
        net, opt = network(L.OutputLayer(3))
        training.fit(net, opt, X, labels, **options)
        found.append(net.params())
    np.testing.assert_array_equal(*found)
    with pytest.raises(ValueError, match="got none for 0"):
        training.fit(net, opt, X, classes[::-1] % 2, **options)


@pytest.mark.parametrize(
    ("loss", "label"),
    [("mcxent", -1), ("mcxent", 2.5), ("kl_divergence", -0.5), ("kl_divergence", 2), ("msle", -1), ("poisson", -0.5)],
)
def test_a_label_that_its_loss_is_not_defined_for_is_refused_unless_hidden(loss, label):
    net, _ = network(L.OutputLayer(2, loss=loss, activation="softmax"))
    y = np.full((40, 2), 0.5)
    shown = np.arange(40) != 7
    expected = net.score(X, y, label_mask=shown)
    y[7, 1] = label
    with pytest.raises(ValueError, match=r"y must .* in row 7, column 1"):
        net.score(X, y)
    assert net.score(X, y, label_mask=shown) == expected


def variational(distribution):
    return L.VariationalAutoencoder(2, encoder_sizes=[3], decoder_sizes=[3], distribution=distribution)


@pytest.mark.parametrize(
    "make",
    [
        lambda: L.AutoEncoder(2, activation="sigmoid", loss="xent"),
        lambda: variational(distributions.Bernoulli()),
        lambda: variational(distributions.Exponential()),
        lambda: variational(distributions.LossFunctionWrapper("xent", "sigmoid")),
        lambda: variational(distributions.Composite([(2, distributions.Gaussian()), (1, distributions.Bernoulli())])),
    ],
)
def test_an_autoencoder_refuses_what_it_cannot_rebuild_before_any_step(make):
    net, opt = network(make())
    frame = pd.DataFrame(X.copy(), columns=["age", "size", "rate"])
    training.pretrain(net, opt, frame, batch_size=8, verbose=0)
    before, frame.loc[37, "rate"] = net.params().copy(), -2
    with pytest.raises(ValueError, match=r"the inputs of .* got -2.0 in row 37, column 'rate'"):
        training.pretrain(net, opt, frame, batch_size=8, verbose=0)
    with pytest.raises(ValueError, match="row 37, column 'rate'"):
        net.compute_pretrain_gradient_and_score(frame, 0)
    np.testing.assert_array_equal(net.params(), before)


def test_the_range_is_that_of_the_autoencoders_own_inputs():
    coder = L.AutoEncoder(2, activation="sigmoid", loss="xent")
    net, _ = network(L.ActivationLayer("sigmoid"), coder)
    assert np.isfinite(net.compute_pretrain_gradient_and_score(X * 9 - 4, 1))
    net, _ = network(
        variational(distributions.Composite([(2, distributions.Gaussian()), (1, distributions.Bernoulli())]))
    )
    assert np.isfinite(net.compute_pretrain_gradient_and_score(X * [9, -9, 1], 0))


def test_a_missing_value_is_not_reconstructed():
    net, _ = network(L.AutoEncoder(2))
    with pytest.raises(ValueError, match="got nan in row 1, column 2"):
        net.layers[0].reconstruct(np.array([[0, 0, 0], [0, 0, np.nan]]))


def test_a_missing_value_is_no_weight_of_a_column_and_no_state():
    with pytest.raises(ValueError, match="weights must be finite"):
        L.OutputLayer(2, loss_options={"weights": [1, np.nan]})
    net = L.MultiLayerNetwork([L.GRU(2)], input_shape=(None, 3))
    with pytest.raises(ValueError, match=r"state\[0\] must .* got nan in row 0, column 1"):
        net.rnn_set_previous_state(0, [np.array([[0, np.nan]])])
    assert net.rnn_get_previous_state(0) is None
