"""A whole pass of a network: fused layers, and memory."""

import numpy as np
import pytest
from support import assert_close, assert_gradient, peak_bytes, run_python

from hotloop import _demo, kernels, optim, training
from hotloop import layers as L
from hotloop.kernels.graph import fuse
from hotloop.kernels.ops import batch_norm
from hotloop.layers.networks import fusion


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("activation", ["tanh", lambda x: kernels.math.tanh(x)], ids=["joined", "layer by layer"])
def test_batch_norm_is_folded_into_a_convolution_at_inference(activation, has_bias, dtype, monkeypatch):
    rng, folds, folded = np.random.default_rng(0), [], batch_norm.folded
    monkeypatch.setattr(fusion, "folded", lambda w, *rest: folds.append(w.shape) or folded(w, *rest))
    scaled = fuse._scaled_weights
    monkeypatch.setattr(fuse, "_scaled_weights", lambda *args: folds.append(args[2].shape) or scaled(*args))
    parts = [L.ConvolutionLayer(6, 3, groups=2, has_bias=has_bias), L.BatchNormalization()]
    net = L.MultiLayerNetwork([*parts, L.ActivationLayer(activation)], input_shape=(4, 9, 9), dtype=dtype)
    x = rng.standard_normal((5, 4, 9, 9)).astype(dtype)
    for _ in range(2):  # nothing is kept from the first parameters
        net.params()[:] = rng.uniform(0.05, 0.5, net.num_params())
        expected, before = x, net.params().copy()
        for layer in net.layers:
            expected = layer.forward(expected)
        assert_close(net.output(x), expected, dtype)
        assert np.array_equal(net.params(), before)
    assert set(folds) == {(6, 2, 3, 3)}


def test_layers_take_a_users_activation():
    rng, function = np.random.default_rng(0), lambda x: x * kernels.math.sigmoid(2 * x)
    parts = [L.ConvolutionLayer(3, 2, activation=function), L.BatchNormalization(), L.ActivationLayer(function)]
    net = L.MultiLayerNetwork(
        [*parts, L.OutputLayer(2, loss="mse", activation=function)], input_shape=(2, 4, 4), seed=0, dtype="float64"
    )
    x, y = rng.standard_normal((5, 2, 4, 4)), rng.standard_normal((5, 2))
    net.compute_gradient_and_score(x, y)
    gradient = net.gradient_table()["0_W"] / 5
    assert_gradient(lambda: net.compute_gradient_and_score(x, y), net.param_table()["0_W"], gradient, rng)


@pytest.mark.parametrize("kind", [np.float32, np.uint8])
def test_a_steady_step_allocates_nothing_large(kind):
    net, x, y = _demo.network((3, 32, 32)), np.ones((32, 3, 32, 32), kind), np.arange(32) % 10
    opt = optim.Adam(net.parameters())

    def steps():
        for rows in 32, 32, 27, 32:  # an epoch's last batch is short
            training.train_on_batch(net, opt, x[:rows], y[:rows])

    assert peak_bytes(steps) < 300_000  # the first layer's outputs have 4 MB


def test_memory_that_is_still_referred_to_is_not_used_again():
    kept = []

    class Keeper(L.ActivationLayer):
        def forward(self, x, training=False):
            kept.append((x[1:], x[1:].copy()))
            return super().forward(x, training)

    net = L.MultiLayerNetwork([L.DenseLayer(500), Keeper("relu"), L.OutputLayer(2)], input_shape=(3,))
    for seed in range(3):
        net.compute_gradient_and_score(np.random.default_rng(seed).random((100, 3)), np.zeros(100, int))
    assert all(np.array_equal(view, copy) for view, copy in kept)


@pytest.mark.parametrize("options", [{"algorithm": "direct"}, {"algorithm": "winograd"}, {"groups": 64}], ids=str)
def test_scratch_does_not_grow_with_the_batch(options):
    code = f"""
        import numpy as np
        from hotloop import kernels
        from hotloop.kernels.cpu.runtime import scratch
        options = dict(padding=1, **{options})
        w = np.ones((64, 64 // options.get("groups", 1), 3, 3), "f4")
        for batch in 16, 160:
            x = np.ones((batch, 64, 28, 28), "f4")
            kernels.conv_backward(kernels.conv(x, w, **options), x, w, **options)
            print(scratch.borrow(0).size)
    """
    small, large = map(int, run_python(code, env={"NUMBA_NUM_THREADS": 2}).stdout.split())
    assert large < min(small + (8 << 20), 16 << 20)


@pytest.mark.parametrize(
    ("name", "activation"), [("conv", "relu"), ("conv", "swish"), ("conv_transpose", None), ("conv_transpose", "tanh")]
)
def test_a_large_batch_goes_backward_in_parts(name, activation):
    rng, forward, backward = np.random.default_rng(0), getattr(kernels, name), getattr(kernels, f"{name}_backward")
    x, w = rng.standard_normal((101, 2, 10_000)), rng.standard_normal((6, 2, 1) if name == "conv" else (2, 6, 1))
    y = forward(x, w, activation=activation)
    dy, out = np.cos(y)[::-1], [np.empty_like(x), np.empty_like(w), np.empty(6)]
    assert peak_bytes(lambda: backward(dy, x, w, y=y, activation=activation, out=out)) < 3 * (8 << 20) < y.nbytes
    dz = kernels.activate_backward(dy, forward(x, w), activation).dx.copy()
    for actual, expected in zip(out, backward(dz, x, w), strict=True):
        assert_close(actual, expected, actual.dtype, ulps=100)


def test_a_layer_takes_an_algorithm():
    x = np.random.default_rng(0).standard_normal((4, 64, 16, 16))
    for algorithm in "direct", "winograd":
        net = L.MultiLayerNetwork(
            [L.ConvolutionLayer(64, 3, algorithm=algorithm)], input_shape=x.shape[1:], dtype="float64"
        )
        assert np.array_equal(net.output(x), kernels.conv(x, net.param_table()["0_W"], algorithm=algorithm))
    with pytest.raises(ValueError, match=r"layers\[0\].* algorithm='winograd' needs"):
        L.MultiLayerNetwork([L.ConvolutionLayer(4, 7, algorithm="winograd")], input_shape=x.shape[1:])
