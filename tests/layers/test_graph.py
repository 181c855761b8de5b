"""Graphs, open lengths, other orders of axes, frozen layers, and what construction refuses."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from layer_oracles import dense
from support import assert_close, assert_gradient, leaves

from hotloop import layers as L
from hotloop import optim, training
from hotloop.layers import preprocessors as P

RNG = np.random.default_rng(0)
IMAGES, EXTRA = RNG.standard_normal((6, 3, 5, 5)), RNG.standard_normal((6, 2))
CLASSES, VALUES = RNG.integers(3, size=6), RNG.standard_normal(6)


def two_by_two(dtype="float64", **options):
    vertices = {
        "value": (L.OutputLayer(1, loss="l2"), "joined"),  # in no particular order
        "stem": (L.ConvolutionLayer(3, 3, padding=1), "image"),
        "act": (L.ActivationLayer("tanh"), "stem"),
        "inner": (L.ConvolutionLayer(3, 1), "act"),
        "sum": (L.ElementWiseVertex("add"), "inner", "act", "act"),
        "pool": (L.GlobalPoolingLayer("avg"), "sum"),
        "joined": (L.MergeVertex(), ["pool", "extra"]),
        "kind": (L.OutputLayer(3), "joined"),
    }
    inputs = {"image": (3, None, None), "extra": (2,)}
    return L.ComputationGraph(vertices, inputs=inputs, outputs=["kind", "value"], seed=0, dtype=dtype, **options)


def test_several_inputs_and_outputs_agree_with_pytorch(dtype):
    net = two_by_two(dtype, defaults={"l2": 0.1})
    p = dict(zip(net.param_table(), leaves(*net.param_table().values()), strict=True))
    a = F.conv2d(torch.tensor(IMAGES), p["stem_W"], p["stem_b"], padding=1).tanh()
    joined = torch.cat([(F.conv2d(a, p["inner_W"], p["inner_b"]) + 2 * a).mean((2, 3)), torch.tensor(EXTRA)], 1)
    logits, value = dense(p, joined, "kind_"), dense(p, joined, "value_")
    each = F.cross_entropy(logits, torch.tensor(CLASSES), reduction="none") + (value[:, 0] - torch.tensor(VALUES)) ** 2
    each.sum().backward()
    penalty = 0.05 * sum((w**2).sum().item() for key, w in p.items() if key.endswith("W"))

    for ours, theirs in zip(net.output({"extra": EXTRA, "image": IMAGES}), (logits.softmax(1), value), strict=True):
        assert_close(ours, theirs, dtype)
    x, y = [IMAGES, EXTRA], {"value": VALUES, "kind": CLASSES}
    assert_close(net.feed_forward(x)["joined"], joined, dtype)
    assert_close(net.score_examples(x, y, add_regularization=True), each + penalty, dtype)
    assert net.compute_gradient_and_score(x, y) == pytest.approx(each.mean().item() + penalty, rel=1e-5)
    for key, gradient in net.gradient_table().items():
        assert_close(gradient, p[key].grad, dtype, ulps=64)


def test_the_loop_takes_a_graph():
    net, x, y = two_by_two(), [IMAGES, EXTRA], [CLASSES, VALUES]
    opt = optim.Adam(net.parameters(), lr=0.05)
    history = training.fit(net, opt, x, y, batch_size=4, epochs=80, metrics=["accuracy"], seed=0, verbose=0).history
    assert (history["kind_accuracy"][-1], list(history)) == (
        1,
        ["loss", "kind_loss", "value_loss", "kind_accuracy", "value_accuracy"],
    )
    assert training.evaluate(net, x, y, batch_size=4)["loss"] == pytest.approx(net.score(x, y))
    for batched, whole in zip(training.predict(net, x, batch_size=4), net.output(x), strict=True):
        assert_close(batched, whole, np.float64)


def test_summary(capsys):
    layers = [L.FrozenLayer(L.LSTM(3)), L.BatchNormalization(name="norm"), L.RnnOutputLayer(1000)]
    L.MultiLayerNetwork(layers, input_shape=(None, 2)).summary()
    assert capsys.readouterr().out.splitlines() == [
        "Name    Class               Inputs  Output           Parameters  Their shapes",
        "input   InputVertex                 (N, None, 2)              0",
        "0       FrozenLayer(LSTM)   input   (N, None, 3)             72  W (12, 2), RW (12, 3), b (12,)",
        "1 norm  BatchNormalization  0       (N, None, 3)             12  gamma (3,), beta (3,), mean (3,), var (3,)",
        "2       RnnOutputLayer      1       (N, None, 1000)       4,000  W (1000, 3), b (1000,)",
        "4,084 parameters: 4,006 trainable, 72 frozen, 6 statistics",
    ]


def test_open_lengths_are_checked_when_they_are_known():
    net = L.MultiLayerNetwork([L.ConvolutionLayer(2, 3), L.SubsamplingLayer(strict=True)], input_shape=(3, None, 8))
    assert (net.output_shape, net.output(np.ones((1, 3, 12, 8))).shape) == ((2, None, 3), (1, 2, 5, 3))
    with pytest.raises(ValueError, match=r"layers\[1\].*strict=True"):
        net.output(np.ones((1, 3, 11, 8)))
    with pytest.raises(ValueError, match=r"x must have shape \(N, 3, None, 8\)"):
        net.output(np.ones((1, 3, 12, 10)))
    with pytest.raises(ValueError, match=r"layers\[0\].* must keep their shapes"):
        L.MultiLayerNetwork([L.PReLU()], input_shape=(4, 2)).output(np.ones((1, 5, 2)))


@pytest.mark.parametrize(("name", "shape", "axes"), [("NFT", (5, 3), (0, 2, 1)), ("NHWC", (3, 4, 5), (0, 2, 3, 1))])
def test_another_data_format_is_a_transpose_of_all_arrays(name, shape, axes):
    def network(shape, **options):
        parts = (
            [L.LSTM(4), L.RnnOutputLayer(2)] if name == "NFT" else [L.ConvolutionLayer(2, 1), L.CnnLossLayer(loss="l2")]
        )
        return L.MultiLayerNetwork(parts, input_shape=shape, seed=0, dtype="float64", **options)

    x, usual = RNG.standard_normal((2, *shape)), network(shape)
    other, y = network(x.transpose(axes).shape[1:], data_format=name), RNG.random((2, *usual.output_shape))
    mask = RNG.random((2, 5) if name == "NFT" else (2, 4, 5)) < 0.7
    assert np.array_equal(other.output(x.transpose(axes), mask=mask), usual.output(x, mask=mask).transpose(axes))
    assert other.score(x.transpose(axes), y.transpose(axes), label_mask=mask) == usual.score(x, y, label_mask=mask)
    assert other.output_shape == y.transpose(axes).shape[1:]


def test_weights_are_shared_by_stacking():
    vertices = {"both": (L.StackVertex(), "a", "b"), "code": (L.DenseLayer(3, activation="tanh"), "both")}
    vertices |= {f"code{i}": (L.UnstackVertex(i, 2), "code") for i in range(2)}
    vertices |= {"far": (L.L2Vertex(), "code0", "code1"), "loss": (L.LossLayer(loss="l2"), "far")}
    net = L.ComputationGraph(vertices, inputs={"a": (2,), "b": (2,)}, outputs="loss", dtype="float64", seed=0)
    x = [EXTRA, EXTRA[::-1]]
    net.compute_gradient_and_score(x, VALUES)
    assert_gradient(lambda: net.score(x, VALUES), net.params(), net.gradients_view() / 6, RNG)
    with pytest.raises(ValueError, match=r"y must have shape \(6, 1\)"):
        net.score(x, VALUES[:4])


def test_an_output_is_never_the_input_itself():
    net = L.MultiLayerNetwork([L.DropoutLayer(), L.RepeatVector(2)], input_shape=(2,), dtype="float64")
    y = net.output(EXTRA)
    assert y.flags.writeable
    assert not np.shares_memory(y, EXTRA)
    assert net.output(EXTRA[:0]).shape == (0, 2, 2)


def trained(*layers):
    net = L.MultiLayerNetwork(list(layers), input_shape=(3, 5, 5), seed=1, dtype="float64", defaults={"l2": 0.1})
    before = {key: value.copy() for key, value in net.param_table().items()}
    training.train_on_batch(net, optim.Adam(net.parameters()), IMAGES, CLASSES)
    return net, [key for key, value in net.param_table().items() if not np.array_equal(value, before[key])]


def test_frozen_layers_do_not_move_and_one_kind_stops_those_before():
    def moved(freeze):
        middle = L.ConvolutionLayer(2, 1), L.BatchNormalization(), L.ActivationLayer("tanh")
        return trained(L.ConvolutionLayer(2, 2), *map(freeze, middle), L.OutputLayer(3))[1]

    assert moved(L.FrozenLayer) == ["4_W", "4_b"]
    assert moved(L.FrozenLayerWithBackprop) == ["0_W", "0_b", "4_W", "4_b"]
    assert trained(L.ConvolutionLayer(2, 2), L.FrozenLayer(L.ActivationLayer("tanh")), L.OutputLayer(3))[1] == [
        "2_W",
        "2_b",
    ]


def test_transfer_learning_by_clones():
    old, _ = trained(L.ConvolutionLayer(4, 2), L.BatchNormalization(), L.ActivationLayer("tanh"), L.OutputLayer(3))
    new, moved = trained(*(L.FrozenLayer(layer.clone()) for layer in old.layers[:3]), old.layers[3].clone(lr=0))
    assert not moved
    assert not np.shares_memory(new.params(), old.params())
    assert_close(new.output(IMAGES), old.output(IMAGES), np.float64)
    expected = old.score(IMAGES, CLASSES) - 0.05 * np.sum(old.param_table()["0_W"] ** 2)
    assert new.compute_gradient_and_score(IMAGES, CLASSES) == pytest.approx(expected)
    with pytest.raises(ValueError, match=r"a clone's W must keep its shape \(3, 64\)"):
        trained(old.layers[3].clone())


def test_a_failed_construction_leaves_its_layers_new():
    layer = L.DenseLayer(2)
    with pytest.raises(ValueError, match="params must have the network's keys"):
        L.MultiLayerNetwork([layer], input_shape=(3,), params={"0_W": np.ones((2, 3))})
    net = L.MultiLayerNetwork([layer], input_shape=(1,), params={"0_W": np.ones((2, 1)), "0_b": np.arange(2)})
    assert net.output(np.ones((1, 1))).tolist() == [[1, 2]]


@dataclasses.dataclass(eq=False)
class Liar(L.Layer):
    def forward(self, x, training=False):
        return x[:, 1:]

    def backward(self, dy, needs_dx=True):
        return dy


def graph(outputs="a", **vertices):
    return L.ComputationGraph(vertices, inputs={"x": (4,), "seq": (None, 4)}, outputs=outputs)


def chain(*layers, shape=(4,), **options):
    return L.MultiLayerNetwork(list(layers), input_shape=shape, **options)


def D(n=2):
    return L.DenseLayer(n)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (
            "no cycle, got 'a' -> 'c' -> 'b' -> 'a'",
            lambda: graph(a=(D(), "b"), b=(L.MergeVertex(), "x", "c"), c=(D(), "a")),
        ),
        ("no cycle, got 'a' -> 'a'", lambda: graph(a=(D(), "a"))),
        ("vertex 'a' must read .* unknown name 'z'", lambda: graph(a=(D(), "z"))),
        (r"outputs must name .* got \['z'\]", lambda: graph("z", a=(D(), "x"))),
        ("vertex 'x' must not have the name of an input", lambda: graph(x=(D(), "x"))),
        (r"vertices\['a'\] must be a layer or a vertex and then", lambda: graph(a=D())),
        (r"vertex 'b' \(DenseLayer\) must lead to one of the outputs", lambda: graph(a=(D(), "x"), b=(D(), "x"))),
        ("vertex 'b' .* must end the graph, but 'a' reads it", lambda: graph(a=(D(), "b"), b=(L.OutputLayer(2), "x"))),
        ("vertex 'a' .*MergeVertex", lambda: graph(a=(D(), "x", "x"))),
        (
            r"vertex 'a' \(ElementWiseVertex\), on inputs \(4,\), \(2,\)",
            lambda: graph(a=(L.ElementWiseVertex(), "x", "b"), b=(D(), "x")),
        ),
        ("vertex 'a' .* one shape but for axis 1", lambda: graph(a=(L.MergeVertex(), "x", "seq"))),
        ("vertex 'a' .* 2 inputs, got 3", lambda: graph(a=(L.ElementWiseVertex("subtract"), "x", "x", "x"))),
        ("vertex 'a' .* less than the 4 features", lambda: graph(a=(L.SubsetVertex(1, 4), "x"))),
        ("vertex 'a' .* whole examples of 4 values", lambda: graph(a=(L.ReshapeVertex((-1, 3)), "x"))),
        ("vertex 'a' must refer to one of the inputs", lambda: graph(a=(L.LastTimeStepVertex("a"), "seq"))),
        ("vertex 'a' .*among the graph's inputs", lambda: graph(a=(L.InputVertex((4,)), "x"))),
        ("vertex 'b' must be a new layer", lambda: graph(a=(twice := D(4), "x"), b=(twice, "a"), outputs="b")),
        ("cannot be run", lambda: graph(a=(D(), "x")).vertices["x"].forward([EXTRA])),
        (r"x must have the keys \['image', 'extra'\]", lambda: two_by_two().output({"image": IMAGES})),
        ("x must have an array for each of", lambda: two_by_two().output(IMAGES)),
        (r"x\['extra'\] must have 6 examples", lambda: two_by_two().output([IMAGES, EXTRA[:2]])),
        (r"y\['value'\] must be a NumPy array", lambda: two_by_two().score([IMAGES, EXTRA], {"kind": CLASSES})),
        (
            r"layers\[0\] \(DenseLayer 'top'\).* fixed size",
            lambda: chain(L.DenseLayer(2, name="top"), shape=(3, None, 4)),
        ),
        (r"layers\[0\] .* use RnnOutputLayer", lambda: chain(L.OutputLayer(2), shape=(3, 4))),
        (r"layers\[0\] .* a sequence \(T, features\)", lambda: chain(L.LSTM(2))),
        (r"layers\[0\] .* must leave something", lambda: chain(L.Cropping1DLayer(2), shape=(4, 1))),
        (r"layers\[0\] .* must divide the height", lambda: chain(L.SpaceToDepth(), shape=(1, 3, 4))),
        ("preprocessor must have no parameters", lambda: chain(D(), preprocessors={0: D()})),
        ("each key of preprocessors", lambda: chain(D(), preprocessors={1: P.CnnToFeedForward()})),
        (r"pass its clone\(\)", lambda: L.FrozenLayer(chain(D()).layers[0])),
        ("must not be an output layer", lambda: L.TimeDistributedLayer(L.OutputLayer(2))),
        ("data_format must be one of", lambda: chain(D(), data_format="NCW")),
        (r"layers\[0\] \(Liar\) must give the shape \(4,\)", lambda: chain(Liar()).output(np.ones((1, 4)))),
    ],
)
def test_is_refused(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: d[:1].copy(), r"Careless.backward must have shape \(6, 3, 2\)"),
        (lambda d: d.astype(np.float64), "Careless.backward must be float32"),
        (lambda d: None, "Careless.backward must be a NumPy array"),
    ],
)
def test_a_wrong_gradient_from_a_users_layer_reaches_no_kernel(spoil, message):
    class Careless(L.Layer):
        def forward(self, x, training=False):
            return x

        def backward(self, dy, needs_dx=True):
            return spoil(dy)

    net = chain(D(), L.Cropping1DLayer(), Careless(), L.RnnLossLayer(loss="l2"), shape=(5, 5))
    with pytest.raises((TypeError, ValueError), match=message):
        net.compute_gradient_and_score(IMAGES[:, 0], np.ones((6, 3, 2)))


def test_a_users_loss_gets_labels_of_the_networks_dtype():
    class Squares(L.BaseOutputLayer):
        def losses(self, logits, labels, weights):
            return (logits - labels) ** 2

        def loss_gradient(self, logits, labels, weights):
            return 2 * (logits - labels)

    nets = [
        chain(L.LastTimeStepLayer(L.LSTM(2)), last, shape=(5, 5), seed=0)
        for last in (Squares(), L.LossLayer(loss="l2"))
    ]
    for net in nets:
        net.compute_gradient_and_score(IMAGES[:, 0], EXTRA)
    assert_close(nets[0].gradients_view(), nets[1].gradients_view(), np.float32)
    for layer in nets[0].layers[0], chain(L.EmbeddingLayer(2, 2, has_bias=True), shape=(1,)).layers[0]:
        y = layer.forward(
            np.ones((6, 1) if isinstance(layer, L.EmbeddingLayer) else (6, 5, 5), np.float32), training=True
        )
        with pytest.raises(TypeError, match="dy must be float32"):
            layer.backward(y.astype(np.float64))
