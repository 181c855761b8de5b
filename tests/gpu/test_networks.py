"""Networks with `device="cuda"` against the same on the CPU."""

import copy
import pickle

import cupy
import numpy as np
import pytest
from layer_cases import CASES, Rig
from own_layers import CUSTOM
from support import assert_close

import hotloop
from hotloop import _demo, optim, training
from hotloop import layers as L
from hotloop.layers import constraints, distributions, initializers, noise


def on_gpu(net):
    twin = L.from_config(net.config, CUSTOM, params=net.param_table(), device="cuda")
    twin._rng.bit_generator.state = net._rng.bit_generator.state
    return twin


@pytest.fixture
def step(request):
    """`train_on_batch`. The emulator shows that nothing is read back before the step's last launch."""

    def checked(net, *args, **options):
        if request.config.getoption("gpu") != "emulated" or net.device == "cpu":
            return training.train_on_batch(net, *args, **options)
        gpu = request.getfixturevalue("emulated")
        gpu.events = []
        loss = training.train_on_batch(net, *args, **options)
        assert set(gpu.events[gpu.events.index("download") :]) == {"download"}
        assert gpu.events[0] != "download"
        return loss

    return checked


def trained_alike(step, net, make_optimizer, *data, steps=2, ulps=256, **options):
    twin, close = on_gpu(net), {"rel": ulps * float(np.finfo(net.dtype).eps)}
    ours, theirs = (make_optimizer(each.parameters()) for each in (twin, net))
    for _ in range(steps):
        assert step(twin, ours, *data, **options) == pytest.approx(step(net, theirs, *data, **options), **close)
        assert_close(twin.params().get(), net.params(), net.dtype, ulps)
    return twin


def sgd(params):
    return optim.SGD(params, lr=0.01)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_class(case, step):
    rig = Rig(case, np.float64)
    twin = trained_alike(step, rig.net, sgd, rig.x, rig.y, **rig.masks)
    assert_close(twin.output(rig.x, mask=rig.mask).get(), rig.net.output(rig.x, mask=rig.mask), np.float64, 256)
    if case.labels:
        scores = (net.score_examples(rig.x, rig.y, **rig.masks) for net in (twin, rig.net))
        assert_close(next(scores).get(), next(scores), np.float64, 256)


def test_the_demo_network_trains_as_on_the_cpu(dtype, step):
    rng, net = np.random.default_rng(0), _demo.network((1, 12, 12))
    net = L.from_config(net.config, dtype=dtype)
    x, y = rng.random((8, 1, 12, 12)), rng.integers(10, size=8)
    # With so large an eps, a gradient that is only rounding moves nothing: that of a bias before a batch norm.
    twin = trained_alike(step, net, lambda params: optim.Adam(params, lr=1e-3, eps=1e-2), x, y, steps=4)
    assert_close(twin.output(x).get(), net.output(x), dtype, 256)


def small(*hidden, **options):
    layers = [*(hidden or [L.DenseLayer(6, activation="tanh")]), L.OutputLayer(3)]
    return L.MultiLayerNetwork(layers, **{"input_shape": (5,), "seed": 0, "dtype": "float64"} | options)


X, Y = np.random.default_rng(1).standard_normal((12, 5)), np.arange(12) % 3


@pytest.mark.parametrize(
    "defaults",
    [
        {"l1": 0.01, "l2": 0.1},
        {"weight_decay": 0.1},
        {"gradient_normalization": "renormalize_l2_per_layer"},
        {"gradient_normalization": "clip_l2_per_param_type", "gradient_threshold": 0.1},
        {"gradient_normalization": "clip_element_wise_absolute_value", "gradient_threshold": 0.01},
        {"constraints": [constraints.MaxNorm(0.5)], "dropout": 0.2},
        {"weight_noise": noise.WeightNoise(initializers.Uniform(0.9, 1.1), additive=False)},
        {"weight_noise": noise.WeightNoise(initializers.Normal(1, 0.1), additive=False)},
    ],
    ids=str,
)
def test_settings(defaults, step):
    trained_alike(step, small(defaults=defaults), sgd, X, Y, sample_weight=np.arange(12.0))


def test_a_norm_whose_squares_overflow():
    net = small(defaults={"gradient_normalization": "renormalize_l2_per_layer"}, dtype="float32")
    twin = on_gpu(net)
    for each in net, twin:
        each.compute_gradient_and_score(X, Y)
        each.gradients_view().fill(1e30)
        training.apply_gradients(each, sgd(each.parameters()), 1)
    assert_close(twin.params().get(), net.params(), np.float32)


@pytest.mark.parametrize("kind", [optim.ProximalGradientDescent, optim.Adam, optim.FTRL])
def test_embeddings_with_row_sparse_steps(kind, step):
    layers = L.EmbeddingSequenceLayer(20, 4), L.LastTimeStepLayer(L.LSTM(5))
    x = np.random.default_rng(2).integers(20, size=(12, 7))
    trained_alike(step, small(*layers, input_shape=(7,)), kind, x, Y, mask=np.arange(7) <= np.arange(12)[:, None])


@pytest.mark.parametrize(
    "make",
    [
        lambda: [L.LastTimeStepLayer(L.MaskZeroLayer(L.GRU(4)))],
        lambda: [L.MaskZeroLayer(L.BatchNormalization()), L.GlobalPoolingLayer("avg")],
        lambda: [L.MaskZeroLayer(L.GlobalPoolingLayer("max"))],
        lambda: [L.MaskZeroLayer(L.LastTimeStepLayer(L.DenseLayer(4)))],
    ],
)
def test_masks_that_are_made_on_the_gpu_stay_there(make, step):
    x = np.random.default_rng(3).standard_normal((12, 6, 5)) * (np.arange(6) <= np.arange(12)[:, None])[..., None]
    trained_alike(step, small(*make(), input_shape=(6, 5)), sgd, x, Y, mask=np.tile(np.arange(6) != 2, (12, 1)))


@pytest.mark.parametrize("wrap", [lambda layer: layer, L.MaskZeroLayer], ids=["bare", "with a mask made on the GPU"])
def test_windows_and_statistics_over_padded_sequences(wrap):
    layers = L.Convolution1DLayer(4, 3, stride=2, padding="same"), L.BatchNormalization(), L.Subsampling1DLayer("avg")
    mask = np.arange(12) <= np.arange(12)[:, None]
    x = np.where(mask[..., None], np.random.default_rng(3).standard_normal((12, 12, 5)), np.nan)
    net = small(*map(wrap, layers), L.GlobalPoolingLayer("avg"), input_shape=(12, 5))
    trained_alike(training.train_on_batch, net, sgd, x, Y, mask=mask)


def test_truncated_bptt_and_stepping():
    layers, rng = [L.LSTM(4), L.RnnOutputLayer(3)], np.random.default_rng(4)
    net = L.MultiLayerNetwork(layers, input_shape=(None, 2), tbptt_length=3, tbptt_back_length=2, dtype="float64")
    x = rng.standard_normal((3, 7, 2))
    twin = trained_alike(training.train_on_batch, net, sgd, x, rng.integers(3, size=(3, 7)))
    twin.rnn_time_step(x[:, :4])
    twin.rnn_set_previous_state(0, [state.get() for state in twin.rnn_get_previous_state(0)])
    assert_close(twin.rnn_time_step(x[:, 4]).get(), net.output(x)[:, 4], np.float64)


@pytest.mark.parametrize(
    "make",
    [
        lambda: L.AutoEncoder(4, sparsity=0.2, activation="sigmoid"),
        lambda: L.VariationalAutoencoder(
            2, encoder_sizes=[4], decoder_sizes=[4], distribution=distributions.Gaussian()
        ),
    ],
)
def test_pretraining(make):
    net = small(make())
    twin = on_gpu(net)
    for each in net, twin:
        training.pretrain(each, sgd(each.parameters()), X, batch_size=5, verbose=0)
    assert_close(twin.params().get(), net.params(), np.float64, 256)


@pytest.mark.parametrize("place", [np.asarray, lambda array: cupy.asarray(array)], ids=["host data", "GPU data"])
def test_fit_evaluate_and_predict(place):
    def run(net, x, y):
        stopping = training.EarlyStopping(restore_best_weights=True, mode="max", patience=1)
        options = {"metrics": ["accuracy", "top_2_accuracy"], "batch_size": 5, "verbose": 0}
        history = training.fit(
            net, optim.Adam(net.parameters(), lr=0.01), x, y, epochs=3, validation_split=0.25, callbacks=[stopping],
            class_weight={0: 1, 1: 2, 2: 3}, **options,
        )  # fmt: skip
        scores = training.evaluate(net, x, y, **options)
        return np.hstack([*history.history.values(), *scores.values(), *training.predict(net, x, batch_size=5)])

    net = small()
    assert_close(run(on_gpu(net), place(X), place(Y)), run(net, X, Y), np.float64, 256)


def test_saving_copying_and_moving(tmp_path):
    net = small(device="cuda")
    original = net, optim.Adam(net.parameters())
    training.train_on_batch(*original, X, Y)
    hotloop.save(path := tmp_path / "model", *original)
    pairs = original, hotloop.load(path), copy.deepcopy(original), pickle.loads(pickle.dumps(original))
    for pair in *pairs, (moved := hotloop.load(path, device="cpu")):
        training.train_on_batch(*pair, X, Y)
    assert len({each.params().get().tobytes() for each, _ in pairs}) == 1
    assert_close(moved[0].params(), net.params().get(), np.float64)
    assert_close(small(net.layer(0).clone()).layer(0).params(), net.layer(0).params().get(), np.float64, 0)


def test_an_output_shares_no_memory_with_the_input():
    x = cupy.asarray(X)
    L.MultiLayerNetwork([L.DropoutLayer(0.5)], input_shape=(5,), dtype="float64", device="cuda").output(x).fill(0)
    np.testing.assert_array_equal(x.get(), X)


def test_what_is_refused():
    with pytest.raises(ValueError, match="x must be on the CPU like the other arrays, got an array on GPU 0"):
        small().output(cupy.asarray(X))
    with pytest.raises(ValueError, match=r"y must be in \[0, 3\), got 4"):
        small(device="cuda").score(X, cupy.asarray(Y * 2))
