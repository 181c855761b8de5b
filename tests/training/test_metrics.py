"""Metrics, and the weights of examples and classes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from loops import X, Y, fit, identity

from hotloop import layers as L
from hotloop import optim, training

RNG = np.random.default_rng(0)


def test_the_worked_weights():
    net, options = identity()[0], {"batch_size": 2, "metrics": ["mae"], "weighted_metrics": ["mae", "mse"]}
    found = training.evaluate(net, X, Y, sample_weight=np.array([1, 0, 0, 0, 3]), **options)
    assert found == {"loss": 15.2, "mae": 3, "weighted_mae": 4, "mse": 19}
    assert training.evaluate(net, X, Y, sample_weight=Y, **options) == {
        "loss": 0,
        "mae": 3,
        "weighted_mae": 0,
        "mse": 0,
    }


def test_class_weights_multiply_and_reach_a_split_but_no_validation_data():
    y, options = np.array([0, 1, 0, 1, 1.0]), {"class_weight": {0: 1, 1: 10}, "sample_weight": [2, 1, 1, 1, 1]}
    assert fit(y=y, validation_data=(X, y), **options).history == {"loss": [271 / 5], "val_loss": [36 / 5]}
    assert fit(y=y, validation_split=0.3, **options).history == {"loss": [7], "val_loss": [125]}


@pytest.mark.parametrize(
    "form", [lambda y: y, lambda y: y[:, None], lambda y: np.eye(3)[y]], ids=["numbers", "column", "one-hot"]
)
def test_weighted_training_agrees_with_pytorch(form):
    x, y, weights = RNG.standard_normal((40, 4)), RNG.integers(3, size=40), RNG.random(40)
    net = L.MultiLayerNetwork([L.OutputLayer(3)], input_shape=(4,), dtype="float64", seed=0)
    w, b = (torch.tensor(value, requires_grad=True) for value in net.param_table().values())
    peer, factors = torch.optim.SGD([w, b], lr=0.5), torch.tensor(weights * np.array([1, 5, 0.5])[y])
    for rows in torch.arange(40).split(8):
        peer.zero_grad()
        each = F.cross_entropy(F.linear(torch.tensor(x)[rows], w, b), torch.tensor(y)[rows], reduction="none")
        (each * factors[rows]).mean().backward()
        peer.step()
    options = {"sample_weight": weights, "class_weight": {0: 1, 1: 5, 2: 0.5}, "batch_size": 8, "shuffle": False}
    training.fit(net, optim.SGD(net.parameters(), lr=0.5), x, form(y), verbose=0, **options)
    np.testing.assert_allclose(net.param_table()["0_W"], w.detach(), atol=1e-12)


def confidence(labels, predictions):
    return np.take_along_axis(predictions, labels[..., None], -1)[..., 0]


def mean_confidence(labels, predictions):
    return confidence(labels, predictions).mean()


@pytest.mark.parametrize("batch_size", [1, 4, 9])
@pytest.mark.parametrize("head", ["label_mask", "mask"])
def test_masked_steps_count_in_no_metric(batch_size, head):
    last = [L.RnnOutputLayer(5)] if head == "label_mask" else [L.DenseLayer(5), L.RnnLossLayer(activation="softmax")]
    net = L.MultiLayerNetwork([L.GRU(4), *last], input_shape=(None, 2), dtype="float64", seed=0)
    x, y, weights = RNG.standard_normal((9, 6, 2)), RNG.integers(5, size=(9, 6)), RNG.random((9, 6))
    mask = np.arange(6) < np.array([6, 0, 3, 1, 2, 5, 6, 4, 3])[:, None]
    p, w = net.output(x, mask=mask)[mask], weights[mask]
    of_label, place = confidence(y[mask], p), (np.argsort(-p, 1) == y[mask][:, None]).argmax(1)
    expected = {
        "loss": -(w * np.log(of_label)).sum() / 9,
        "accuracy": (place == 0).mean(),
        "top_3_accuracy": (place < 3).mean(),
        "confidence": of_label.mean(),
        "mean_confidence": of_label.mean(),
        "weighted_top_3_accuracy": np.average(place < 3, weights=w),
        "weighted_confidence": np.average(of_label, weights=w),
    }
    options = {
        "metrics": ["accuracy", "top_3_accuracy", confidence, mean_confidence],
        "weighted_metrics": ["top_3_accuracy", confidence],
        **{"mask": mask, head: mask, "sample_weight": weights, "batch_size": batch_size},
    }
    assert training.evaluate(net, x, np.where(mask, y, -1), **options) == pytest.approx(expected)
    with pytest.raises(ValueError, match="mean_confidence must give a value for each example to be weighted"):
        training.evaluate(net, x, y, sample_weight=weights, weighted_metrics=[mean_confidence])
    with pytest.raises(ValueError, match=r"class_weight needs outputs of shape \(N, classes\)"):
        training.fit(net, optim.SGD(net.parameters(), lr=0), x, y, class_weight={0: 1})


def test_a_nan_under_the_mask_stays_out_and_equal_outputs_are_not_all_on_top():
    options = {
        "label_mask": [1, 1, 0, 1, 1],
        "metrics": ["mae", lambda y, p: abs(y - p), lambda y, p: abs(y - p).mean()],
    }
    found = training.evaluate(identity()[0], X, np.array([0, 0, np.nan, 0, 0]), **options)
    assert found == {"loss": 46 / 5, "mae": 3, "lambda": 3, "lambda_1": 3}
    net = L.MultiLayerNetwork([L.OutputLayer(5, weight_init=0.0)], input_shape=(1,))
    found = training.evaluate(net, X, np.arange(5), metrics=["accuracy", "top_1_accuracy", "top_2_accuracy"])
    assert list(found.values())[1:] == [0.2, 0.2, 0.4]


def test_each_output_has_its_loss_its_metrics_and_its_weights():
    heads = {"kind": (L.OutputLayer(3), ["a"]), "size": (L.OutputLayer(2, loss="mse"), ["b"])}
    net = L.ComputationGraph(heads, inputs={"a": (2,), "b": (4,)}, outputs=list(heads), dtype="float64", seed=0)
    data = {"a": RNG.random((7, 2)), "b": RNG.random((7, 4)), "kind": np.arange(7) % 3, "size": RNG.random((7, 2))}
    (p, sizes), w = net.output([data["a"], data["b"]]), RNG.random(7)
    kind, size = -np.log(confidence(data["kind"], p)), ((sizes - data["size"]) ** 2).mean(1)
    kind, size = (kind * np.array([1, 2, 3])[data["kind"]]).mean(), (w * size).mean()
    expected = {"loss": kind + size, "kind_loss": kind, "size_loss": size}
    expected |= {"kind_accuracy": (p.argmax(1) == data["kind"]).mean(), "size_mae": abs(sizes - data["size"]).mean()}
    history = training.fit(
        net, optim.SGD(net.parameters(), lr=0), data, data, batch_size=3, verbose=0, sample_weight=[None, w],
        class_weight={"kind": {0: 1, 1: 2, 2: 3}}, metrics={"kind": ["accuracy"], "size": ["mae"]},
    )  # fmt: skip
    assert {key: value for key, (value,) in history.history.items()} == pytest.approx(expected)
    for outputs in training.predict(net, data, batch_size=2), training.predict(net, [[data["a"], data["b"]]]):
        assert all(map(np.allclose, outputs, (p, sizes)))
