"""A replayed pass gives the bits of one that runs through Python."""

import copy

import numpy as np
import pytest
from layer_cases import CASES
from layer_oracles import reals

import hotloop
from hotloop import kernels, optim, training
from hotloop import layers as L
from hotloop.kernels.core.replay import Recording
from hotloop.layers import activations


@pytest.fixture
def replays(monkeypatch):
    seen, replay = [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda self: (seen.append(self), replay(self)))
    return seen


def assert_replayed_alike(net, draw, replays, steps=5):
    """The twin never sees the same shapes twice."""
    twin, rng = copy.deepcopy(net), np.random.default_rng(0)
    opts = [optim.SGD(own.parameters(), lr=0.01) for own in (net, twin)]
    for step in range(steps):
        hotloop.set_num_threads(1 + step % 3)
        data, twin._replayer._last = draw(rng), None
        scores = [training.train_on_batch(own, opt, **data) for own, opt in zip((net, twin), opts, strict=True)]
        assert np.array_equal(*scores, equal_nan=True)
        assert net.params().tobytes() == twin.params().tobytes()
    assert len(replays) == steps - 2


def around(case):
    """The case between built-in layers that learn."""
    names = [f"x{i}" for i in range(len(case.shapes))]
    vertices = {f"n{name}": (L.BatchNormalization(), name) for name in names}
    vertices["it"] = (unit := case.make()), list(vertices)
    if not case.labels:
        steps = len(unit.output_shape(*case.shapes)) == 2
        vertices["out"] = (L.RnnOutputLayer if steps else L.OutputLayer)(2, loss="mse"), "it"
    inputs = dict(zip(names, case.shapes, strict=True))
    return L.ComputationGraph(vertices, inputs=inputs, outputs=list(vertices)[-1], seed=0)


def able(case):
    unit = case.make()
    return not case.indices and type(unit)._replays is not L.Layer._replays and around(case)._replayer.able()


ABLE = {name: case for name, case in CASES.items() if able(case)}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("case", ABLE.values(), ids=ABLE)
def test_each_layer_that_claims_it(case, weighted, replays):
    net = around(case)

    def draw(rng):
        x = [reals(rng, (4, *shape)) for shape in case.shapes]
        weights = rng.integers(3, size=4) if weighted else None
        return {"x": x, "y": (case.labels or reals)(rng, net.output(x).shape), "sample_weight": weights}

    assert_replayed_alike(net, draw, replays)


def test_the_usual_layers_are_among_them():
    kinds = {type(case.make()).__name__ for case in ABLE.values()}
    assert kinds >= {
        "DenseLayer",
        "ConvolutionLayer",
        "BatchNormalization",
        "SubsamplingLayer",
        "DropoutLayer",
        "OutputLayer",
    }


HEADS = [{"loss": name} for name in kernels.LOSSES if name not in ("fmeasure", "mixture_density")] + [
    {"loss": "mse", "loss_options": {"weights": [1, 2, 3]}, "activation": "tanh"},
    {"loss": "mcxent", "loss_options": {"weights": [1, 2, 3]}},
    {"loss": "xent", "activation": "softmax"},
]


@pytest.mark.parametrize("head", HEADS, ids=lambda head: "-".join(map(str, head.values())))
def test_each_loss(head, replays):
    net = L.MultiLayerNetwork([L.OutputLayer(3, **head)], input_shape=(2,), seed=0)
    shapes = {"x": (6, 2), "y": (6, 3), "label_mask": (6,)}
    assert_replayed_alike(net, lambda rng: {name: rng.random(shape) for name, shape in shapes.items()}, replays)


@pytest.mark.parametrize("activation", [*activations.NAMES, activations.ELU(2)], ids=str)
def test_each_activation(activation, replays):
    net = L.MultiLayerNetwork([L.DenseLayer(4, activation=activation), L.OutputLayer(3)], input_shape=(2,), seed=0)
    assert_replayed_alike(net, lambda rng: {"x": rng.standard_normal((6, 2)), "y": rng.integers(3, size=6)}, replays)


def test_a_network_whose_results_share_memory_and_whose_kernels_take_threads(replays):
    from hotloop import _demo

    net = _demo.network((3, 20, 20))
    assert_replayed_alike(
        net, lambda rng: {"x": rng.random((16, 3, 20, 20), "f"), "y": rng.integers(10, size=16)}, replays
    )


def test_changes_are_noticed_and_results_are_the_callers_own(replays):
    slope = [1.0]
    parts = [L.DropoutLayer(0), L.ActivationLayer(), L.OutputLayer(1, loss="mse", weight_init=1.0)]
    net, x, y = L.MultiLayerNetwork(parts, input_shape=(1,)), np.ones((50, 1)), np.zeros(50)
    outputs = [net.score_and_output(x * i, y, backprop=True).predictions for i in range(4)]
    assert ([output[0, 0] for output in outputs], len(replays)) == ([0, 1, 2, 3], 2)
    parts[0].rate = 0.5
    assert net.compute_gradient_and_score(x, y) != 1
    parts[0].rate, parts[1].activation = 0, lambda v: v * slope[0]
    for slope[0] in 1.0, 2.0, 3.0, 4.0:
        assert net.compute_gradient_and_score(x, y) == slope[0] ** 2


def test_labels_that_a_callback_spoils_are_refused():
    class Spoiling(training.Callback):
        def on_batch_end(self, batch, logs):
            y[4 * (batch + 1) :] = -(10**9) * (batch == 3)

    net, y = L.MultiLayerNetwork([L.OutputLayer(3)], input_shape=(1,)), np.zeros(40, int)
    with pytest.raises(ValueError, match=r"y must be in \[0, 3\)"):
        training.fit(net, optim.Adam(net.parameters()), y * 1.0, y, batch_size=4, shuffle=False, callbacks=[Spoiling()])
