import copy
import dataclasses
import json
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close, assert_gradient
from torch import nn

from hotloop import layers as L
from hotloop import optim, training


def small_network(dtype="float64", seed=0):
    parts = [
        L.ConvolutionLayer(6, kernel_size=3, padding=1),
        L.BatchNormalization(),
        L.ActivationLayer("relu"),
        L.SubsamplingLayer("max", kernel_size=2, stride=2),
        L.ConvolutionLayer(4, (3, 2), padding=(1, 0), groups=2, has_bias=False, activation="tanh"),
        L.SubsamplingLayer("avg", 2, stride=1, padding=1),
        L.ActivationLayer("gelu"),
        L.DenseLayer(9),
        L.ActivationLayer("swish"),
        L.BatchNormalization(decay=0.8),
        L.ActivationLayer("softmax"),
        L.OutputLayer(5, activation="softmax", loss="mcxent"),
    ]
    return L.MultiLayerNetwork(parts, input_shape=(2, 8, 10), seed=seed, dtype=dtype)


def torch_twin(net):
    model = nn.Sequential(
        nn.Conv2d(2, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(6, 4, (3, 2), padding=(1, 0), groups=2, bias=False), nn.Tanh(),
        nn.AvgPool2d(2, 1, 1, count_include_pad=False), nn.GELU(), nn.Flatten(), nn.Linear(100, 9), nn.SiLU(),
        nn.BatchNorm1d(9, momentum=0.2), nn.Softmax(1), nn.Linear(9, 5),
    ).double()  # fmt: skip
    for mine, theirs in zip(net.parameters(), model.parameters(), strict=True):
        theirs.data.copy_(torch.tensor(mine.data))
    return model


def batch(rows=12):
    rng = np.random.default_rng(1)
    return rng.standard_normal((rows, 2, 8, 10)), rng.integers(5, size=rows)


def test_scores_outputs_and_summed_gradients_agree_with_pytorch(dtype):
    net, (x, y) = small_network(dtype), batch()
    model, tx, ty = torch_twin(net), torch.tensor(x), torch.tensor(y)
    assert_close(net.output(x), model.eval()(tx).softmax(1), dtype)
    assert net.score(x, y) == pytest.approx(F.cross_entropy(model(tx), ty).item(), rel=1e-5)
    loss = F.cross_entropy(model.train()(tx), ty, reduction="sum")
    loss.backward()
    net.gradients_view()[...] = np.nan
    for labels in y, np.eye(5)[y], np.eye(5, dtype=int)[y]:  # a second pass overwrites the first
        assert net.compute_gradient_and_score(x, labels) == pytest.approx(loss.item() / len(x), rel=1e-5)
        for mine, theirs in zip(net.parameters(), model.parameters(), strict=True):
            assert_close(mine.grad, theirs.grad, dtype, ulps=256)  # roundings add up over twelve layers
    assert np.isfinite(net.gradients_view()).all()


def test_training_follows_pytorch():
    net, (x, y) = small_network(), batch()
    model = torch_twin(net)
    # A large eps makes the step depend on the gradient's scale, and keeps gradients that are only rounding harmless.
    ours, theirs = (
        optim.Adam(net.parameters(), lr=0.01, eps=0.01),
        torch.optim.Adam(model.parameters(), lr=0.01, eps=0.01),
    )
    for _ in range(10):
        theirs.zero_grad()
        (loss := F.cross_entropy(model(torch.tensor(x)), torch.tensor(y))).backward()
        theirs.step()
        assert training.train_on_batch(net, ours, x, y) == pytest.approx(loss.item(), rel=1e-10)
    table = net.param_table()
    np.testing.assert_allclose(table["1_mean"], model[1].running_mean, atol=1e-10)
    biased = (model[11].running_var - 0.8**10) * 11 / 12 + 0.8**10  # PyTorch's running variance is unbiased
    np.testing.assert_allclose(table["9_var"], biased, atol=1e-10)


def test_gradients_agree_with_finite_differences():
    net, (x, y), rng = small_network(), batch(), np.random.default_rng(0)
    net.compute_gradient_and_score(x, y)
    gradients = {key: g / len(x) for key, g in net.gradient_table().items() if net.updater_divide_by_minibatch(key)}
    for key, gradient in gradients.items():
        assert_gradient(lambda: net.compute_gradient_and_score(x, y), net.param_table()[key], gradient, rng, probes=2)


def test_statistics_move_in_the_update_step_and_are_not_divided():
    net = L.MultiLayerNetwork([L.BatchNormalization(), L.OutputLayer(2)], input_shape=(1,), dtype="float64")
    table = net.param_table()
    net.compute_gradient_and_score(np.array([[1.0], [5.0]]), np.array([0, 1]))
    assert (table["0_mean"], table["0_var"]) == (0, 1)
    summed = net.gradient_table()["1_W"].copy()
    training.apply_gradients(net, optim.Adam(net.parameters()), 2)
    np.testing.assert_allclose([table["0_mean"], table["0_var"]], [[0.3], [1.3]])
    assert np.array_equal(net.gradient_table()["1_W"], summed / 2)


def test_the_trainable_contract():
    net = small_network("float32")
    table = net.param_table(backprop_only=False)
    assert list(table)[:7] == ["0_W", "0_b", "1_gamma", "1_beta", "1_mean", "1_var", "4_W"]
    assert (table["0_W"].shape, table["7_W"].shape, table["7_b"].shape) == ((6, 2, 3, 3), (9, 100), (9,))
    assert net.params().shape == net.gradients_view().shape == (net.num_params(),)
    assert not np.shares_memory(net.params(), net.gradients_view())
    net.params()[...] = np.arange(net.num_params())
    assert sorted(value for view in table.values() for value in view.flat) == list(range(net.num_params()))
    assert np.array_equal(np.concatenate([layer.params() for layer in net.layers]), net.params())
    net.layers[7].param_table()["W"][2, 3] = -1
    assert table["7_W"][2, 3] == -1
    assert [key for key in table if not net.updater_divide_by_minibatch(key)] == ["1_mean", "1_var", "9_mean", "9_var"]
    assert len(net.parameters()) == len(table) - 4
    assert [p for layer in net.layers for p in layer.parameters()] == net.parameters()
    with pytest.raises(KeyError, match="key must be one of"):
        net.updater_divide_by_minibatch("2_W")


def test_config_is_plain_data_that_rebuilds_the_network():
    net = small_network(seed=5)
    config = json.loads(json.dumps(net.config))
    parts = [getattr(L, options.pop("class"))(**options) for options in config.pop("layers")]
    twin = getattr(L, config.pop("class"))(parts, **config)
    assert twin.config == net.config
    assert np.array_equal(twin.params(), net.params())
    assert not np.array_equal(small_network(seed=6).params(), net.params())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copy_with_its_optimiser_trains_on_alone(duplicate):
    net, (x, y) = small_network(), batch()
    opt = optim.Adam(net.parameters())
    training.train_on_batch(net, opt, x, y)
    (twin, twin_opt), before = duplicate((net, opt)), net.params().copy()
    training.train_on_batch(twin, twin_opt, x, y)
    assert np.array_equal(net.params(), before)
    training.train_on_batch(net, opt, x, y)
    assert np.array_equal(net.params(), twin.params())


def test_zero_grad_is_undone_by_the_next_backward_pass():
    net, (x, y) = small_network(), batch()
    optim.Adam(net.parameters()).zero_grad()
    net.compute_gradient_and_score(x, y)
    assert all(np.shares_memory(p.grad, net.gradients_view()) for p in net.parameters())


def test_layers_before_the_first_parameters_and_flattening_order():
    net = L.MultiLayerNetwork([L.SubsamplingLayer("max", 1), L.OutputLayer(12)], input_shape=(3, 2, 2))
    net.param_table()["1_W"][...] = np.eye(12)
    x = np.eye(12, dtype=np.uint8).reshape(12, 3, 2, 2)
    assert net.output(x).argmax(1).tolist() == list(range(12))
    assert net.compute_gradient_and_score(x, np.arange(12)) == pytest.approx(np.log(np.e + 11) - 1)


@dataclasses.dataclass(eq=False)
class Scale(L.Layer):
    factor: float

    def forward(self, x, training=False):
        return x * self.factor

    def backward(self, dy, needs_dx=True):
        return dy * self.factor


def test_a_users_layer_works_before_and_after_the_first_parameters():
    net, (x, y) = build(Scale(2), L.DenseLayer(4), Scale(3), L.OutputLayer(5), dtype="float64", seed=0), batch()
    net.compute_gradient_and_score(x, y)
    gradient = net.gradients_view() / len(x)
    assert_gradient(lambda: net.score(x, y), net.params(), gradient, np.random.default_rng(0))


def test_a_copied_layer_is_new():
    layer = copy.deepcopy(small_network().layers[0])
    assert not layer.built
    assert build(layer).num_params() == 6 * 2 * 9 + 6


def test_rebinding_a_networks_parameter_is_refused():
    net = small_network()
    net.parameters()[0].data = net.parameters()[0].data.copy()
    with pytest.raises(ValueError, match="the data of 0_W must stay a view"):
        net.output(batch()[0])


def test_a_refused_or_repeated_update_changes_nothing():
    net, (x, y) = small_network(), batch()
    opt = optim.Adam(net.parameters())
    net.compute_gradient_and_score(x, y)
    summed = net.gradients_view().copy()
    opt.param_groups[0]["lr"] = -1
    with pytest.raises(ValueError, match="lr must be"):
        training.apply_gradients(net, opt, 12)
    assert np.array_equal(net.gradients_view(), summed)
    opt.param_groups[0]["lr"] = 0.1
    training.apply_gradients(net, opt, 12)
    stepped = net.params().copy()
    opt.zero_grad()
    training.apply_gradients(net, opt, 12)
    assert np.array_equal(net.params(), stepped)


def build(*parts, shape=(2, 8, 10), **options):
    return L.MultiLayerNetwork(list(parts), input_shape=shape, **options)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (
            ValueError,
            r"layers\[1\] \(ConvolutionLayer\), on inputs \(3,\)",
            lambda: build(L.DenseLayer(3), L.ConvolutionLayer(2)),
        ),
        (ValueError, r"layers\[0\] .* spans 9", lambda: build(L.ConvolutionLayer(2, 9))),
        (ValueError, "groups must divide the input's 2 channels", lambda: build(L.ConvolutionLayer(3, groups=3))),
        (ValueError, "must be a new layer", lambda: build(small_network().layers[0])),
        (ValueError, "must be a new layer", lambda: build(*[L.DenseLayer(2)] * 2)),
        (ValueError, "OutputLayer must come last", lambda: build(L.OutputLayer(2), L.DenseLayer(2))),
        (TypeError, r"layers\[0\] must be a Layer", lambda: build(L.DenseLayer)),
        (TypeError, "dtype must be float32 or float64", lambda: build(L.DenseLayer(2), dtype="float16")),
        (ValueError, "device must be one of 'cpu', 'cuda'", lambda: build(L.DenseLayer(2), device="gpu")),
        (ValueError, "n_out must be at least 1", lambda: L.DenseLayer(0)),
        (ValueError, "activation must be one of", lambda: L.DenseLayer(2, activation="rely")),
        (ValueError, "loss must be one of", lambda: L.OutputLayer(2, loss="hinged")),
        (ValueError, "pooling must be one of", lambda: L.SubsamplingLayer("min")),
        (ValueError, "decay must be in", lambda: L.BatchNormalization(decay=2)),
        (RuntimeError, "no parameters until", lambda: L.DenseLayer(2).params()),
        (RuntimeError, "needs a call of forward", lambda: small_network().layers[0].backward(batch()[0])),
        (
            ValueError,
            r"x must have shape \(N, 2, 8, 10\), got \(2, 8, 10\)",
            lambda: small_network().output(batch()[0][0]),
        ),
        (ValueError, r"must be in \[0, 5\)", lambda: small_network().score(batch()[0], batch()[1] + 1)),
        (ValueError, "needs an OutputLayer", lambda: build(L.DenseLayer(2)).score(*batch())),
    ],
)
def test_is_refused(error, message, call):
    with pytest.raises(error, match=message):
        call()
