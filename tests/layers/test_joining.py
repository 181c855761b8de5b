"""A training pass that is joined into one plan gives the bits of one that runs through Python."""

import copy
import dataclasses
import gc
import weakref

import numpy as np
import pytest
from layer_cases import CASES, Rig
from layer_oracles import reals

import hotloop
from hotloop import kernels, optim, training
from hotloop import layers as L
from hotloop.layers import activations, initializers, noise
from hotloop.layers.networks import joining


@pytest.fixture
def joined(monkeypatch):
    """The networks of the training passes that were joined, one entry for each pass."""
    seen, join = [], joining.joined_pass

    def watched(net, kind, *arguments, **options):
        passed = None if hasattr(net, "never_joined") else join(net, kind, *arguments, **options)
        if passed is not None and kind == "gradients":
            seen.append(net)
        return passed

    monkeypatch.setattr(joining, "joined_pass", watched)
    return seen


def assert_trains_alike(net, draw, joined, is_joined=True, steps=3):
    """The network trains as a twin does whose passes are never joined."""
    twin, rng = copy.deepcopy(net), np.random.default_rng(0)
    twin.never_joined = True
    opts = [optim.SGD(each.parameters(), lr=0.01) for each in (net, twin)]
    for step in range(steps):
        hotloop.set_num_threads(1 + step // 2)
        data = draw(rng)
        scores = [training.train_on_batch(each, opt, **data) for each, opt in zip((net, twin), opts, strict=True)]
        assert np.array_equal(*scores, equal_nan=True)
        assert net.gradients_view().tobytes() == twin.gradients_view().tobytes()
        assert net.params().tobytes() == twin.params().tobytes()
    outputs = [each.output(data["x"]) for each in (net, twin)]
    assert outputs[0].tobytes() == outputs[1].tobytes()
    scores = [each.score(data["x"], data["y"]) for each in (net, twin)]
    assert np.array_equal(*scores, equal_nan=True)
    assert net._rng.bit_generator.state == twin._rng.bit_generator.state
    assert joined == [net] * (steps if is_joined else 0)


def around(case):
    """The case between built-in layers that learn."""
    names, unit = [f"x{i}" for i in range(len(case.shapes))], case.make()
    read = names[: 1 if isinstance(unit, L.DuplicateToTimeSeriesVertex) else None]
    vertices = {} if case.indices else {f"n{name}": (L.BatchNormalization(), name) for name in read}
    vertices["it"] = unit, list(vertices) or names
    if not case.labels:
        steps = len(*Rig(case, np.float32).net.output_shapes.values()) == 2
        vertices["out"] = (L.RnnOutputLayer if steps else L.OutputLayer)(2, loss="mse"), "it"
    inputs = dict(zip(names, case.shapes, strict=True))
    return L.ComputationGraph(vertices, inputs=inputs, outputs=list(vertices)[-1], seed=0)


UNJOINED = {
    *("cell", "frozen vertex", *(name for name in CASES if name.startswith("samediff"))),  # a user's code
    *(
        "embedding",
        "embedding of sequences",
        "mask zero",
        "centre loss",
        "one class",
        "yolo",
    ),  # values are read or kept
    *("space to batch", "stack", "unstack", "reshape", "reshape by columns"),  # the labels are checked in the pass
    *("to rows", "to rows and back", "to frames", "to frames and back"),
}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_every_class(name, weighted, joined):
    net = around(case := CASES[name])

    def draw(rng):
        x = [rng.integers(9, size=(4, *shape)) if case.indices else reals(rng, (4, *shape)) for shape in case.shapes]
        shape = net.output(x).shape
        weights = rng.integers(3, size=shape[0]) if weighted else None
        return {"x": x, "y": (case.labels or reals)(rng, shape), "sample_weight": weights}

    assert_trains_alike(net, draw, joined, name not in UNJOINED)


def draw_classes(rng):
    return {"x": rng.standard_normal((6, 2)), "y": rng.integers(3, size=6)}


class Halving(noise.Dropout):
    def apply(self, x, rng):
        return x / 2, lambda dy: dy / 2


@pytest.mark.parametrize(
    ("settings", "is_joined"),
    [
        ({"dropout": 0.3, "weight_noise": noise.DropConnect(0.2), "l2": 0.1}, True),
        (
            {
                "dropout": noise.GaussianNoise(0.3),
                "weight_noise": noise.WeightNoise(initializers.Normal(1, 0.1), False),
            },
            True,
        ),
        ({"weight_init": lambda rng, shape: rng.random(shape)}, True),
        ({"weight_noise": noise.WeightNoise(initializers.Uniform(0, 0.1))}, False),
        ({"dropout": Halving()}, False),
    ],
)
def test_settings(settings, is_joined, joined):
    net = L.MultiLayerNetwork([L.DenseLayer(4), L.OutputLayer(3)], input_shape=(2,), seed=0, defaults=settings)
    assert_trains_alike(net, draw_classes, joined, is_joined)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8])
def test_data_that_need_converting(dtype, order, joined):
    parts = [L.ConvolutionLayer(2, 3), L.CnnLossLayer(loss="mse")]
    net = L.MultiLayerNetwork(parts, input_shape=(3, 5, 5), seed=0)
    shapes = {"x": (4, 3, 5, 5), "y": (4, 2, 3, 3)}
    assert_trains_alike(
        net, lambda rng: {k: rng.integers(3, size=s).astype(dtype, order) for k, s in shapes.items()}, joined
    )


HEADS = [{"loss": name} for name in kernels.LOSSES if name not in ("fmeasure", "mixture_density")] + [
    {"loss": "mse", "loss_options": {"weights": [1, 2, 3]}, "activation": "tanh"},
    {"loss": "mcxent", "loss_options": {"weights": [1, 2, 3]}},
    {"loss": "xent", "activation": "softmax"},
]


@pytest.mark.parametrize("head", HEADS, ids=lambda head: "-".join(map(str, head.values())))
def test_each_loss(head, joined):
    net = L.MultiLayerNetwork([L.OutputLayer(3, **head)], input_shape=(2,), seed=0)
    shapes = {"x": (6, 2), "y": (6, 3), "label_mask": (6,)}
    assert_trains_alike(net, lambda rng: {name: rng.random(shape) for name, shape in shapes.items()}, joined)


@pytest.mark.parametrize("activation", [*activations.NAMES, activations.ELU(2)], ids=str)
def test_each_activation(activation, joined):
    net = L.MultiLayerNetwork([L.DenseLayer(4, activation=activation), L.OutputLayer(3)], input_shape=(2,), seed=0)
    assert_trains_alike(net, draw_classes, joined)


def test_a_network_whose_results_share_memory_and_whose_kernels_take_threads(joined):
    from hotloop import _demo

    net = _demo.network((3, 20, 20))
    assert_trains_alike(
        net, lambda rng: {"x": rng.random((16, 3, 20, 20), "f"), "y": rng.integers(10, size=16)}, joined
    )


def test_changes_are_noticed_and_results_are_the_callers_own(joined):
    slope = [1.0]
    parts = [L.DropoutLayer(0), L.ActivationLayer(), L.OutputLayer(1, loss="mse", weight_init=1.0)]
    net, x, y = L.MultiLayerNetwork(parts, input_shape=(1,)), np.ones((50, 1)), np.zeros(50)
    outputs = [net.score_and_output(x * i, y, backprop=True).predictions for i in range(4)]
    assert ([output[0, 0] for output in outputs], len(joined)) == ([0, 1, 2, 3], 4)
    parts[0].rate = 0.5
    assert net.compute_gradient_and_score(x, y) != 1
    parts[0].rate, parts[1].activation = 0, lambda v: v * slope[0]
    for slope[0] in 1.0, 2.0, 3.0, 4.0:
        assert net.compute_gradient_and_score(x, y) == slope[0] ** 2


def test_where_shapes_keep_changing_only_those_that_come_often_are_joined(joined):
    net = L.MultiLayerNetwork([L.RnnOutputLayer(3)], input_shape=(None, 2))

    def is_joined(steps):
        joined.clear()
        net.compute_gradient_and_score(np.ones((2, steps, 2), "f"), np.zeros((2, steps), int))
        return bool(joined)

    assert [is_joined(steps) for steps in range(1, 8)] == [True] * 4 + [False] * 3
    assert [is_joined(9) for _ in range(34)] == [False] * 31 + [True] * 3
    assert (is_joined(1), is_joined(7)) == (True, False)


def test_labels_that_a_callback_spoils_are_refused():
    class Spoiling(training.Callback):
        def on_batch_end(self, batch, logs):
            y[4 * (batch + 1) :] = -(10**9) * (batch == 3)

    net, y = L.MultiLayerNetwork([L.OutputLayer(3)], input_shape=(1,)), np.zeros(40, int)
    with pytest.raises(ValueError, match=r"must be in \[0, 3\)"):
        training.fit(net, optim.Adam(net.parameters()), y * 1.0, y, batch_size=4, shuffle=False, callbacks=[Spoiling()])


def test_a_subclass_of_a_built_in_layer_runs_in_every_pass():
    @dataclasses.dataclass(eq=False)
    class Counting(L.DenseLayer):
        passes: int = 0

        def forward(self, x, training=False):
            self.passes += 1
            return super().forward(x, training)

    net = L.MultiLayerNetwork([Counting(4), L.OutputLayer(3)], input_shape=(2,))
    for _ in range(3):
        net.compute_gradient_and_score(**draw_classes(np.random.default_rng(0)))
    assert net.layers[0].passes == 3


def test_a_plan_keeps_neither_the_parameters_nor_the_batch_alive():
    net = L.MultiLayerNetwork([L.DenseLayer(4, dropout=0.5), L.OutputLayer(3)], input_shape=(2,))
    x = np.ones((6, 2), "f")
    net.compute_gradient_and_score(x, np.zeros(6, int))
    references = [*map(weakref.ref, (net.params(), net.gradients_view(), x))]
    del net, x
    gc.collect()
    assert all(reference() is None for reference in references)
