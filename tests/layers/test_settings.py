"""Training settings, against the update written out in NumPy; and row-sparse gradients."""

import math

import numpy as np
import pytest
from support import assert_close, assert_gradient, peak_bytes, planned_steps

from hotloop import layers as L
from hotloop import optim, training
from hotloop.layers import constraints, initializers, noise

RNG = np.random.default_rng(0)
X, Y = 3 * RNG.standard_normal((5, 4)), RNG.integers(3, size=5)


def network(defaults=None, **settings):
    layers = [L.DenseLayer(6, activation="tanh", **settings), L.BatchNormalization(), L.OutputLayer(3)]
    net = L.MultiLayerNetwork(layers, input_shape=(4,), seed=0, dtype="float64", defaults=defaults)
    net.param_table()["0_b"][...] = np.linspace(-1, 1, 6)
    return net


def step(net, opt=None):
    """The parameters before, their mean gradients, and the parameters after."""
    before = {key: value.copy() for key, value in net.param_table().items()}
    net.compute_gradient_and_score(X, Y)
    gradients = {
        key: g / 5 if net.updater_divide_by_minibatch(key) else g.copy() for key, g in net.gradient_table().items()
    }
    training.apply_gradients(net, opt or optim.SGD(net.parameters(), lr=0.5), 5)
    return before, gradients, net.param_table()


NORMALISED = {
    "none": lambda g, whole: g,
    "renormalize_l2_per_layer": lambda g, whole: g / whole,
    "renormalize_l2_per_param_type": lambda g, whole: g / np.linalg.norm(g),
    "clip_element_wise_absolute_value": lambda g, whole: g.clip(-0.05, 0.05),
    "clip_l2_per_layer": lambda g, whole: g * min(1, 0.05 / whole),
    "clip_l2_per_param_type": lambda g, whole: g * min(1, 0.05 / np.linalg.norm(g)),
}


@pytest.mark.parametrize("by_lr", [True, False])
@pytest.mark.parametrize("mode", NORMALISED)
def test_the_order_of_a_step(mode, by_lr):
    settings = {"l1": 0.01, "l2": {"b": 0.2}, "weight_decay": 0.1, "weight_decay_by_lr": by_lr}
    net = network(
        {"gradient_normalization": mode, "gradient_threshold": 0.05}, **settings, constraints=constraints.MaxNorm(0.9)
    )
    old, g, new = step(net, optim.AdaGrad(net.parameters(), lr=0.5, initial_accumulator_value=0.3, eps=0))
    for layer, keys in ("0", "Wb"), ("1", ("gamma", "beta")), ("2", "Wb"):
        whole = math.hypot(*(np.linalg.norm(g[f"{layer}_{key}"]) for key in keys))
        for key in (f"{layer}_{key}" for key in keys):
            d = NORMALISED[mode](g[key], whole) + {"0_W": 0.01 * np.sign(old[key]), "0_b": 0.2 * old[key]}.get(key, 0)
            expected = old[key] - 0.5 * d / np.sqrt(0.3 + d**2)
            if key == "0_W":
                expected -= 0.1 * old[key] * (0.5 if by_lr else 1)
                expected *= np.minimum(1, 0.9 / np.linalg.norm(expected, axis=1, keepdims=True))
            assert_close(new[key], expected, np.float64)
    assert_close(new["1_var"], old["1_var"] - g["1_var"], np.float64)  # no setting reaches a statistic


def test_the_score_has_the_penalties_whose_gradient_the_step_adds():
    net, plain = network({"l2": 0.3}, l1={"weights": 0.1, "biases": 0.2}), network()
    p = net.param_table()
    penalty = (
        0.1 * abs(p["0_W"]).sum() + 0.2 * abs(p["0_b"]).sum() + 0.15 * ((p["0_W"] ** 2).sum() + (p["2_W"] ** 2).sum())
    )
    assert net.score(X, Y) == pytest.approx(plain.score(X, Y) + penalty)
    step(net, optim.SGD(net.parameters(), lr=0))
    stepped = net.gradient_table()["0_W"].copy()
    assert_gradient(lambda: net.compute_gradient_and_score(X, Y), p["0_W"], stepped, RNG)


def test_the_innermost_setting_holds():
    inner = L.BidirectionalLayer(L.SimpleRnn(2, l2={"RW": 0}), weight_decay={"bW": 0.5}, l1=0.25)
    net = L.MultiLayerNetwork([inner], input_shape=(3, 1), defaults={"l2": 2, "l1": {"biases": 4}, "dropout": 0.5})
    found = {key[2:]: slot.settings for key, slot in net._slots.items()}
    assert (found["fW"], found["bW"]) == ({"l1": 0.25, "l2": 2}, {"l1": 0.25, "weight_decay": 0.5})
    assert (found["fRW"], found["bb"]) == ({"l1": 0.25, "l2": 0}, {"l1": 4})
    assert (inner._binding.dropout, inner.layer._binding.dropout) == (None, noise.Dropout(0.5))


def test_a_scheduled_coefficient_follows_the_optimiser():
    net = network(weight_decay=optim.schedules.Map({0: 0.5, 1: 0.25}), weight_decay_by_lr=False)
    opt, start = optim.SGD(net.parameters(), lr=0), net.param_table()["0_W"].copy()
    for _ in range(2):
        training.train_on_batch(net, opt, X, Y)
    assert_close(net.param_table()["0_W"], start * 0.5 * 0.75, np.float64)


def test_an_own_rate_or_updater():
    net = network(lr={"W": 0.01}, updater={"biases": optim.Updater(optim.SGD, lr=2, momentum=0.5)})
    old, g, new = step(net, opt := optim.Adam(net.parameters(), lr=0.1, eps=0))
    for key, move in ("0_W", 0.01 * np.sign(g["0_W"])), ("0_b", 2 * g["0_b"]), ("2_W", 0.1 * np.sign(g["2_W"])):
        assert_close(new[key], old[key] - move, np.float64)
    assert [(group.get("updater"), group["lr"]) for group in opt.param_groups] == [
        (None, 0.1),
        (None, 0.01),
        ("SGD", 2),
    ]
    assert list(opt.state[net.parameters()[1]]) == ["step", "momentum_buffer"]


def test_a_parameter_that_the_optimiser_lacks_is_left_alone():
    net = network(weight_decay=0.5, constraints=constraints.UnitNorm())
    old, _, new = step(net, optim.SGD(net.layers[2].parameters()))
    assert np.array_equal(new["0_W"], old["0_W"])


def test_two_optimisers_or_a_rebound_gradient_give_the_usual_step():
    expected, shared, rebound = step(network(l2=0.1))[2], network(l2=0.1), network(l2=0.1)
    shared.compute_gradient_and_score(X, Y)
    for layer in shared.layers:
        training.apply_gradients(shared, optim.SGD(layer.parameters(), lr=0.5), 5)
    rebound.compute_gradient_and_score(X, Y)
    for param in rebound.parameters():
        param.grad = param.grad.copy()
    rebound.gradient_table()["0_W"][...] = np.nan
    training.apply_gradients(rebound, optim.SGD(rebound.parameters(), lr=0.5), 5)
    for net in shared, rebound:
        assert all(map(np.array_equal, net.param_table().values(), expected.values()))


@pytest.mark.parametrize(
    "make", [lambda: L.GravesBidirectionalLSTM(2, dropout=0), lambda: L.FrozenLayer(L.LSTM(2), dropout=0.5)]
)
def test_a_wrapper_can_keep_dropout_away(make):
    net = L.MultiLayerNetwork([make(), L.RnnLossLayer(loss="l2")], input_shape=(4, 1), defaults={"dropout": 0.5})
    assert net.compute_gradient_and_score(X[..., None], np.ones((5, 4, 2))) == net.score(
        X[..., None], np.ones((5, 4, 2))
    )


def test_without_mini_batch_nothing_is_divided():
    nets = [
        L.MultiLayerNetwork([L.OutputLayer(3)], input_shape=(4,), seed=0, mini_batch=flag) for flag in (True, False)
    ]
    losses = [
        training.train_on_batch(net, optim.SGD(net.parameters(), lr=lr), X, Y)
        for net, lr in zip(nets, (0.5, 0.1), strict=True)
    ]
    assert losses[1] == pytest.approx(5 * losses[0])
    assert_close(nets[1].params(), nets[0].params(), np.float32)


@pytest.mark.parametrize(("size", "norm"), [(0, 0), (1e30, 1)])
def test_renormalising_a_gradient_of_zeros_or_of_huge_values(size, norm):
    net = L.MultiLayerNetwork([L.OutputLayer(3, gradient_normalization="renormalize_l2_per_layer")], input_shape=(4,))
    net.compute_gradient_and_score(X, Y)
    net.gradients_view()[...] = size
    training.apply_gradients(net, optim.SGD(net.parameters()), 1)
    assert np.linalg.norm(net.gradients_view()) == pytest.approx(norm)


def test_settings_that_are_off_launch_nothing():
    def launches(net):
        steps = planned_steps(lambda: training.train_on_batch(net, optim.SGD(net.parameters()), X, Y))
        return [kernel.name for kernel, _, _ in steps]

    off = {"l1": 0, "l2": 0, "dropout": 0, "constraints": [], "gradient_normalization": "none"}
    assert launches(network(off)) == launches(network()) != launches(network(l2=1))


W = RNG.standard_normal((6, 4))
NORMS = np.linalg.norm(W, axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [
        (constraints.NonNegative(), W.clip(0)),
        (constraints.UnitNorm(), W / NORMS),
        (constraints.UnitNorm(axes=0), W / np.linalg.norm(W, axis=0)),
        (constraints.MinMaxNorm(1.5, 2, rate=0.25), W * (0.75 + 0.25 * NORMS.clip(1.5, 2) / NORMS)),
        ([constraints.NonNegative(), constraints.MaxNorm(1, axes=(0, 1))], W.clip(0) / np.linalg.norm(W.clip(0))),
    ],
)
def test_constraints(constraint, expected):
    net = network(constraints=constraint, weight_init=lambda rng, shape: W)
    old, _, new = step(net, optim.SGD(net.parameters(), lr=0))
    assert_close(new["0_W"], expected, np.float64)
    assert np.array_equal(new["0_b"], old["0_b"])


TRUNCATED = 0.7737  # the variance of a normal distribution that is cut at two deviations
FANS = 40 * 9, 50 * 9 / 2
VARIANCES = {
    **dict.fromkeys(("xavier", "xavier_uniform", "var_scaling_uniform_fan_avg"), 2 / sum(FANS)),
    **dict.fromkeys(("relu", "relu_uniform"), 2 / FANS[0]),
    **dict.fromkeys(
        ("normal", "lecun_normal", "xavier_fan_in", "lecun_uniform", "var_scaling_uniform_fan_in"), 1 / FANS[0]
    ),
    "var_scaling_uniform_fan_out": 1 / FANS[1],
    "var_scaling_normal_fan_in": TRUNCATED / FANS[0],
    "var_scaling_normal_fan_out": TRUNCATED / FANS[1],
    "var_scaling_normal_fan_avg": TRUNCATED * 2 / sum(FANS),
    "uniform": 1 / FANS[0] / 3,
    "sigmoid_uniform": 32 / sum(FANS),
    "xavier_legacy": 1 / 90,
    "orthogonal": 1 / FANS[0],
    "zero": 0,
    "ones": 1,
    initializers.Uniform(0, 3): 3,
    initializers.Binomial(1, 0.5): 0.5,
    initializers.LogNormal(0, 0.25): math.exp(0.125),
    initializers.TruncatedNormal(0, 2): 4 * TRUNCATED,
}


@pytest.mark.parametrize("init", VARIANCES, ids=str)
def test_an_initialisers_mean_square(init):
    layer = L.ConvolutionLayer(50, 3, stride=(2, 1), weight_init=init, bias_init=0.5)
    L.MultiLayerNetwork([layer], input_shape=(40, 3, 3), seed=0)
    assert np.mean(layer.param_table()["W"] ** 2) == pytest.approx(VARIANCES[init], rel=0.04)  # 4 deviations
    assert set(layer.param_table()["b"]) == {0.5}


def test_structured_initialisers_and_those_that_a_setting_leaves():
    assert set(initializers.NAMES) - set(VARIANCES) == {"identity"}
    images = RNG.standard_normal((1, 2, 4, 4))
    same = L.ConvolutionLayer(2, 3, padding=1, weight_init="identity")
    assert_close(L.MultiLayerNetwork([same], input_shape=(2, 4, 4), dtype="float64").output(images), images, np.float64)
    layers = [L.LSTM(2, weight_init={"RW": "orthogonal"}), L.DenseLayer(3, has_layer_norm=True), L.PReLU([1])]
    p = L.MultiLayerNetwork(layers, input_shape=(None, 1), defaults={"weight_init": 7, "bias_init": 3}).param_table()
    np.testing.assert_allclose(p["0_RW"].T @ p["0_RW"], np.eye(2), atol=1e-6)
    assert p["0_b"].tolist() == [0, 0, 1, 1, 0, 0, 0, 0]
    assert [set(p[key].flat) for key in ("0_W", "1_b", "1_g", "2_W")] == [{7}, {3}, {1}, {0}]


@pytest.mark.parametrize(
    ("variant", "mean", "variance"),
    [
        (noise.DropConnect(0.25), 1.5, 0.75),
        (noise.WeightNoise(initializers.Normal(1, 0.5)), 3, 0.25),
        (noise.WeightNoise(initializers.Normal(1, 0.5), additive=False), 2, 1),
        (noise.WeightNoise(initializers.Uniform(0, 3)), 3.5, 0.75),
        (noise.WeightNoise(initializers.Uniform(0, 3), additive=False), 3, 3),
    ],
    ids=str,
)
def test_weight_noise_acts_in_training_only(variant, mean, variance):
    layer = L.OutputLayer(20_000, loss="mse", weight_init=2, weight_noise=variant)
    net, x, y = (
        L.MultiLayerNetwork([layer], input_shape=(1,), dtype="float64", seed=0),
        np.ones((1, 1)),
        np.zeros((1, 20_000)),
    )
    state = net._rng.bit_generator.state
    noisy = net.score_and_output(x, y, backprop=True).predictions
    assert (noisy.mean(), noisy.var()) == pytest.approx((mean, variance), rel=0.04)
    assert set(net.output(x).flat) == {2}

    def score():
        net._rng.bit_generator.state = state
        return net.compute_gradient_and_score(x, y)

    assert_gradient(score, net.params(), net.gradients_view().copy(), RNG, probes=2)


def test_dropout_differs_from_pass_to_pass_and_repeats_with_a_seed():
    def scores():
        net = network(dropout=0.5)
        return [net.compute_gradient_and_score(X, Y) for _ in range(3)]

    assert scores() == scores()
    assert len(set(scores())) == 3


def test_centres_move_as_in_the_paper():
    net = L.MultiLayerNetwork([L.CenterLossOutputLayer(3, alpha=0.5)], input_shape=(4,), dtype="float64")
    net.param_table()["0_cL"][...] = 1
    centres = step(net)[2]["0_cL"]
    assert_close(centres, [1 - 0.5 * (1 - X[k == Y]).sum(0) / (1 + np.sum(k == Y)) for k in range(3)], np.float64)


def test_the_logarithm_of_the_deviation_moves_as_the_variance_does():
    layers = [L.BatchNormalization(use_log_std=True, decay=0.75), L.OutputLayer(3)]
    stored = step(L.MultiLayerNetwork(layers, input_shape=(4,), dtype="float64"))[2]["0_log10stdev"]
    assert_close(10 ** (2 * stored), 0.75 + 0.25 * X.var(0), np.float64)


def embedded(rows=30, **settings):
    layers = [L.EmbeddingSequenceLayer(rows, 8, **settings), L.GlobalPoolingLayer("sum"), L.OutputLayer(3)]
    return L.MultiLayerNetwork(layers, input_shape=(None,), seed=0, dtype="float64")


@pytest.mark.parametrize("settings", [{}, {"gradient_normalization": "renormalize_l2_per_layer"}, {"l2": 0.1}], ids=str)
def test_a_sparse_step_is_the_dense_one(settings):
    sparse, dense = embedded(**settings), embedded(**settings)
    # Weight decay, however slight, makes AdaGrad ask for dense gradients.
    pairs = [
        (net, optim.AdaGrad(net.parameters(), lr=0.1, weight_decay=d)) for net, d in ((sparse, 0), (dense, 1e-300))
    ]
    for seed in range(4):
        x = np.random.default_rng(seed).integers(30, size=(5, 3))
        for pair in pairs:
            training.train_on_batch(*pair, x, Y)
    assert_close(sparse.params(), dense.params(), np.float64)
    assert_close(sparse.gradients_view(), dense.gradients_view(), np.float64)


def test_rows_that_a_user_has_added_to_the_gradient_are_stepped_too():
    net = embedded()
    net.compute_gradient_and_score(np.full((5, 1), 3), Y)
    earlier, before = net.gradients_view().copy(), net.param_table()["0_W"].copy()
    net.compute_gradient_and_score(np.full((5, 1), 8), Y)
    net.gradients_view()[...] += earlier
    training.apply_gradients(net, optim.SGD(net.parameters()), 10)
    assert np.flatnonzero((net.param_table()["0_W"] != before).any(1)).tolist() == [3, 8]


def test_a_sparse_step_touches_only_its_rows():
    net = embedded(500_000)
    opt, table = optim.ProximalGradientDescent(net.parameters(), lr=0.1, l1=0.1), net.param_table()["0_W"]
    before, x = table.copy(), np.array([[7, 499_999, -1]] * 5)
    assert peak_bytes(lambda: training.train_on_batch(net, opt, x, Y, mask=x >= 0)) < 100_000
    assert np.flatnonzero((table != before).any(1)).tolist() == [7, 499_999]
    net._slots["0_W"].grad[3] = 1  # behind the network's back: a pass that went over the whole table would clear it
    training.train_on_batch(net, opt, x, Y, mask=x >= 0)
    assert net.gradient_table()["0_W"][3].tolist() == [1] * 8


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("l2 must be in", lambda: L.DenseLayer(2, l2=-1)),
        (r"l1\['W'\] must be a real", lambda: L.DenseLayer(2, l1={"W": "much"})),
        (r"layers\[0\].* keys of l2 must be among .* got 'RW'", lambda: network(l2={"RW": 1})),
        ("either l2 or weight_decay", lambda: network(l2=1, weight_decay=1)),
        ("each key of defaults must be one of", lambda: network({"l3": 1})),
        ("gradient_normalization must be one of", lambda: network(gradient_normalization="clip")),
        ("updater must be an object such as", lambda: network(updater=optim.SGD)),
        ("SGD takes the options .* got betas", lambda: optim.Updater("SGD", betas=(0, 0))),
        ("lr must be in", lambda: optim.Updater("SGD", lr=-1)),
        ("constraint's axes", lambda: network(constraints=constraints.MaxNorm(1, axes=2))),
        ("0_W: .*needs a square matrix", lambda: network(weight_init="identity")),
        ("weight_init must be one of", lambda: network(weight_init="he")),
        ("dropout must be in", lambda: network(dropout=1)),
        ("must not be indices", lambda: embedded(dropout=0.5)),
        (r"x must be in \[0, 30\), got 30", lambda: embedded().output(np.array([[30]]))),
        ("x must hold whole numbers", lambda: embedded().output(np.array([[0.5]]))),
    ],
)
def test_is_refused(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_setting_cannot_change_once_it_has_been_read():
    with pytest.raises(AttributeError, match=r"clone\(l2="):
        network().layers[0].l2 = 0.5
