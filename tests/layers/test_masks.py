"""What a mask hides has no effect, and a padded example gives what it gives alone."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from layer_cases import CASES, Rig
from own_layers import Dot, N, Offset
from support import assert_close, assert_gradient, leaves

from hotloop import layers as L
from hotloop import optim, training
from hotloop.layers.core import masks
from hotloop.layers.core.shapes import channels_second

FILLS = -999, 1e20, np.nan, np.inf, -np.inf


def shown(mask, x):
    return np.broadcast_to(masks.spread(mask, x.ndim), x.shape)


def network(*layers, shape, **options):
    return L.MultiLayerNetwork(list(layers), input_shape=shape, seed=0, **{"dtype": "float64"} | options)


def outputs_and_mask(net, x, mask, node):
    batch = net._inputs(x, mask)
    with net._running(batch, False) as run:
        net._forward(run, batch, [index := net._index(node)])
    return run.values[index], run.masks[index]


def draw_mask(rng, kind, shape, is_sequence):
    if kind == "examples":
        return np.arange(N) != 1
    mask = rng.random((N, shape[0]) if is_sequence else (N, shape[0] if kind == "channels" else 1, *shape[1:])) < 0.6
    mask.reshape(N, -1)[:, 1:2] = True
    return mask


def is_sequence(case, shape):
    return len(shape) == 2 or (case.indices and shape != (1,))


def kinds_of_mask(case):
    shape = case.shapes[-1]
    kinds = ["steps"] if is_sequence(case, shape) else ["pixels", "channels"] if len(shape) > 2 else []
    return [*kinds, "examples"]


@pytest.mark.parametrize(("name", "kind"), [(n, kind) for n, case in CASES.items() for kind in kinds_of_mask(case)])
def test_hidden_values_reach_no_output_and_no_gradient(name, kind):
    rig, rng = Rig(case := CASES[name], np.float64), np.random.default_rng(1)
    rig.mask[:] = [
        draw_mask(rng, kind if len(shape) > 1 or case.indices else "examples", shape, is_sequence(case, shape))
        for shape in case.shapes
    ]
    rig.masks["label_mask"], clean = None, rig.x

    def results():
        return rig.score(), rig.net.gradients_view().copy(), rig.net.output(rig.x, mask=rig.mask)

    expected = results()
    assert all(np.isfinite(result).all() for result in expected)
    for number, (x, mask) in enumerate(zip(clean, rig.mask, strict=True)):
        assert not rig.net.gradient_table().get(f"dx{number}_x", 0 * x)[~shown(mask, x)].any()
    for fill in FILLS:
        rig.x = [np.where(shown(mask, x), x, fill) for x, mask in zip(clean, rig.mask, strict=True)]
        for found, wanted in zip(results(), expected, strict=True):
            np.testing.assert_array_equal(found, wanted, err_msg=f"with {fill}")
    if "Frozen" not in type(rig.unit).__name__ and not case.indices:
        gradient = rig.net.gradient_table()["dx0_x"] / N
        assert_gradient(rig.score, rig.net.param_table()["dx0_x"], gradient, rng, probes=1)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.labels and "and back" not in name])
def test_a_unit_that_is_called_directly_ignores_hidden_values_too(name):
    rig = Rig(CASES[name]._replace(masked=True), np.float64)
    unit, found = rig.unit, []
    for fill in 0, np.nan:
        x = [np.where(shown(mask, x), x, fill) for x, mask in zip(rig.x, rig.mask, strict=True)]
        rig.net._rng.bit_generator.state = rig._state
        y = unit.forward(x[0], True, rig.mask[0]) if isinstance(unit, L.Layer) else unit.forward(x, True, rig.mask)
        unit.backward(np.ones(y.shape))
        found.append((y, unit.gradients_view().copy()))
    for ours, theirs in zip(*found, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def pooled_graph(case, shapes):
    """The case, with a head whose result does not depend on where the present positions lie."""
    names, unit = [f"x{i}" for i in range(len(shapes))], case.make()
    vertices = {"it": (unit, names[: 1 if isinstance(unit, L.DuplicateToTimeSeriesVertex) else None])}
    vertices |= {"norm": (L.BatchNormalization(activation="tanh"), "it")}
    options = {"inputs": dict(zip(names, shapes, strict=True)), "dtype": "float64", "seed": 0}
    if len(unit.output_shape(*shapes, *shapes[:1] * (getattr(unit, "mask_input", None) is not None))) > 1:
        vertices["pool"] = L.GlobalPoolingLayer("avg"), "norm"
    vertices["out"] = L.LossLayer(loss="mse", activation="exp"), list(vertices)[-1]
    return L.ComputationGraph(vertices, outputs="out", **options)


def opened(case, shape):
    return (None, *shape[1:]) if is_sequence(case, shape) else (shape[0], *[None] * (len(shape) - 1))


# Those whose parameters or options follow from the lengths, or that cut the image into a fixed grid.
FIXED_SIZE = "dense on images", "layer vertex", "reshape", "reshape by columns", "space to depth", "space to batch"
PADDABLE = [
    name
    for name, case in CASES.items()
    if not (case.labels or case.random or name in FIXED_SIZE) and (len(case.shapes[-1]) > 1 or case.shapes == [(6,)])
]


@pytest.mark.parametrize("name", PADDABLE)
def test_padding_changes_no_gradient_and_no_statistic(name):
    case, rng = CASES[name], np.random.default_rng(2)
    shapes = [shape if shape[1:] == (1, 1) else opened(case, shape) for shape in case.shapes]
    net, x = pooled_graph(case, shapes), Rig(case, np.float64).x
    if name == "stack":  # which would pad the shorter input itself, and without a mask
        x[1] = x[1][:, :4]
    net.compute_gradient_and_score(x, np.zeros(net.output(x).shape))
    expected, starts, padded, hiding = net.gradients_view().copy(), rng.integers(4, size=(N, 3)), [], []
    for array, shape in zip(x, shapes, strict=True):
        sizes = [n + 5 * (length is None) for n, length in zip(array.shape[1:], shape, strict=True)]
        padded.append(np.full((N, *sizes), np.nan))
        for row, example, corner in zip(padded[-1], array, starts, strict=True):
            offsets = iter(corner)
            begins = [next(offsets) if length is None else 0 for length in shape]
            row[*[slice(begin, begin + n) for begin, n in zip(begins, example.shape, strict=True)]] = example
        present = ~np.isnan(padded[-1])
        hiding.append(
            None if None not in shape else present if case.indices else masks.condensed(present, present.shape)
        )
    net.compute_gradient_and_score(padded, np.zeros(net.output(padded, mask=hiding).shape), mask=hiding)
    assert np.abs(expected).max() > 1e-3
    assert_close(net.gradients_view(), expected, np.float64, ulps=1024)  # two layers of sums, in another order


def random_window_layer(rng, rank):
    taps, stride, dilation = (rng.integers(1, most + 1, rank).tolist() for most in (4, 3, 2))
    spans = [(k - 1) * d + 1 for k, d in zip(taps, dilation, strict=True)]
    explicit = [rng.integers(span, size=2).tolist() for span in spans]
    padding = [explicit, "same", "valid", "causal" if rank == 1 else "same"][rng.integers(4)]
    geometry = {"stride": stride, "padding": padding, "dilation": dilation}
    kind = rng.choice(["convolution", "convolution", "max", "avg", "avg", "pnorm", "transposed"][: 6 + (rank > 1)])
    if kind == "transposed":
        return L.Deconvolution2DLayer(2, taps, bias_init=0.5, **geometry)
    if kind == "convolution":
        geometry |= {"padding": [[3, 4]] * rank} if rng.random() < 0.1 else {}  # may be wider than the window
        return (L.Convolution1DLayer, L.ConvolutionLayer)[rank - 1](2, taps, bias_init=0.5, **geometry)
    flags = {"ceil_mode": bool(rng.integers(2)), "count_include_pad": bool(rng.integers(2))}
    return (L.Subsampling1DLayer, L.SubsamplingLayer)[rank - 1](str(kind), taps, **geometry, **flags)


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("seed", range(4))
def test_any_window_gives_each_padded_example_what_it_gives_alone(rank, seed):
    rng = np.random.default_rng([rank, seed])
    for _ in range(30):
        layer = random_window_layer(rng, rank)
        net = network(layer, shape=(None, 2) if rank == 1 else (2, None, None))
        images, pixels = np.full((5, 2, *[16] * rank), np.nan), np.zeros((5, 1, *[16] * rank), bool)
        boxes = [[slice(rng.integers(4), rng.integers(11, 17)) for _ in range(rank)] for _ in images]
        for row, box in enumerate(boxes):
            images[row, :, *box], pixels[row, :, *box] = rng.normal(size=images[row, :, *box].shape), True
        as_batch = channels_second
        y, present = outputs_and_mask(net, as_batch(images), pixels[:, 0], 0)
        present = shown(present, y)
        dy = np.where(present, rng.normal(size=y.shape), 0)
        layer.forward(as_batch(images), True, pixels[:, 0] if rank == 1 else pixels)
        dx, summed = as_batch(layer.backward(dy)), layer.gradients_view().copy()
        for row, box in enumerate(boxes):
            alone = layer.forward(as_batch(images[row : row + 1, :, *box]), True)
            assert_close(y[row][present[row]], alone.ravel(), np.float64)
            gradient = layer.backward(dy[row][present[row]].reshape(alone.shape))
            assert_close(dx[row, :, *box], as_batch(gradient)[0], np.float64)
            summed -= layer.gradients_view()
        assert not dx[~shown(pixels, dx)].any()
        assert_close(summed, 0 * summed, np.float64, scale=100)  # what is left of sums of that size


def test_same_padding_keeps_the_mask_and_a_short_sequence_keeps_one_output():
    x, mask = np.ones((3, 6, 1)), np.array([[1, 1, 0, 1, 0, 0], [1, 1, 0, 0, 0, 0], [0, 0, 0, 0, 0, 1]], bool)
    for padding in "same", "causal":
        net = network(L.Convolution1DLayer(1, 3, padding=padding), shape=(None, 1))
        assert np.array_equal(outputs_and_mask(net, x, mask, 0)[1], mask)
    net = network(L.Convolution1DLayer(1, 3, weight_init=1), shape=(None, 1))
    assert net.output(x, mask=mask)[..., 0].tolist() == [[2, 2, 0, 0], [2, 0, 0, 0], [0, 0, 0, 1]]


def test_pooling_leaves_holes_out():
    x, mask = -np.arange(1.0, 7).reshape(1, 6, 1), np.array([[1, 0, 0, 0, 1, 1]])
    expected = {"max": [-1, 0, -5], "avg": [-1, 0, -5.5]}
    for pooling, values in expected.items():
        assert network(L.Subsampling1DLayer(pooling), shape=(6, 1)).output(x, mask=mask).ravel().tolist() == values


@pytest.mark.parametrize("activation", ["identity", "relu", "softmax"])
@pytest.mark.parametrize("shape", [(3,), (6, 3), (3, 4, 5)], ids=str)
def test_batch_norm_is_pytorchs_on_the_values_that_are_present(shape, activation, dtype):
    rng, norm = np.random.default_rng(3), L.BatchNormalization(gamma=1.5, beta=0.2, activation=activation)
    net = network(Offset(), norm, Dot(), shape=shape, dtype=dtype)
    x, dy = rng.standard_normal((2, N, *shape)).astype(dtype)
    mask = draw_mask(rng, "examples" if len(shape) == 1 else "pixels", shape, len(shape) == 2)
    present = mask[:, 0] if len(shape) == 3 else mask

    def rows(array):
        return (np.moveaxis(array, 1, -1) if array.ndim == 4 else array)[present]

    values, gamma, beta = leaves(rows(x), *(norm.param_table()[key] for key in ("gamma", "beta")))
    y = F.batch_norm(values, None, None, gamma, beta, training=True)
    y = {"identity": y, "relu": y.relu(), "softmax": y.softmax(1)}[activation]
    y.backward(torch.tensor(rows(dy)).double())
    found = net.score_and_output(np.where(shown(mask, x), x, np.nan), dy, mask=mask, backprop=True).predictions
    gradients = net.gradient_table()
    assert_close(rows(found), y, dtype)
    assert_close(rows(gradients["0_x"]), values.grad, dtype, ulps=64)
    assert_close(gradients["1_gamma"], gamma.grad, dtype, ulps=64)
    assert_close(gradients["1_beta"], beta.grad, dtype, ulps=64)
    training.apply_gradients(net, optim.SGD(net.parameters(), lr=0), N)
    assert_close(norm.param_table()["mean"], 0.1 * values.mean(0), dtype)
    assert_close(norm.param_table()["var"], 0.9 + 0.1 * values.var(0, correction=0), dtype)


def test_batch_norm_measures_each_channel_by_its_own_mask_and_loses_no_digits_to_a_large_mean():
    rng, norm = np.random.default_rng(4), L.BatchNormalization(decay=0)
    net = network(norm, Dot(), shape=(3, 20, 20), dtype="float32")
    x, mask = (1e4 + rng.standard_normal((8, 3, 20, 20))).astype("f"), rng.random((8, 3, 20, 20)) < 0.05
    mask[:, 2] = False
    training.train_on_batch(net, optim.SGD(net.parameters(), lr=0), x, np.ones(x.shape), mask=mask)
    values = [x[:, channel][mask[:, channel]].astype(float) for channel in range(2)]
    assert_close(norm.param_table()["mean"], [*map(np.mean, values), 0], np.float32, ulps=2)
    assert_close(norm.param_table()["var"], [*map(np.var, values), 1], np.float32)


def test_examples_that_are_hidden_whole_stay_hidden_after_pooling_and_last_steps():
    x, kept = np.random.default_rng(5).standard_normal((6, 4, 2)), np.arange(6) % 3 > 0
    wrappers = L.MaskZeroLayer(L.GlobalPoolingLayer("avg")), L.BidirectionalLayer(L.LastTimeStepLayer(L.GRU(1)))
    for unit in L.GlobalPoolingLayer(), L.LastTimeStepVertex(), *wrappers:
        vertices = {"a": (unit, "x"), "norm": (L.BatchNormalization(), "a"), "out": (Dot(), "norm")}
        net = L.ComputationGraph(vertices, inputs={"x": (4, 2)}, outputs="out", dtype="float64")
        net.compute_gradient_and_score(x[kept], x[kept, 0])
        expected = net.gradients_view().copy()
        net.compute_gradient_and_score(x, x[:, 0], mask=kept)
        assert_close(net.gradients_view(), expected, np.float64)


def test_a_gate_that_is_broadcast_does_not_end_the_mask():
    vertices = {
        "mean": (L.GlobalPoolingLayer("avg", keepdims=True), "x"),
        "gated": (L.ElementWiseVertex("product"), "x", "mean"),
        "out": (L.GlobalPoolingLayer("avg"), "gated"),
    }
    net = L.ComputationGraph(vertices, inputs={"x": (None, 1)}, outputs="out")
    assert net.output(np.array([[[1.0], [3], [np.nan]]]), mask=np.array([[1, 1, 0]])).item() == 4


def test_a_layer_written_by_hand_gets_zeros_and_its_gradient_is_masked():
    class Smearing(L.Layer):
        def forward(self, x, training=False):
            return x + x.sum(1, keepdims=True)

        def backward(self, dy, needs_dx=True):
            return dy + dy.sum(1, keepdims=True)

    class Adding(L.GraphVertex):
        def output_shape(self, *shapes):
            return shapes[0]

        def forward(self, inputs, training=False, masks=None):
            return Smearing().forward(inputs[0])

        def backward(self, dy, needs=None):
            return [Smearing().backward(dy)]

    x, mask = np.tile([[1.0], [2], [np.nan]], (N, 1, 1)), np.tile([1, 1, 0], (N, 1))
    for unit in Smearing(), Adding():
        vertices = {"d": (Offset(), "x"), "it": (unit, "d"), "out": (Dot(), "it")}
        net = L.ComputationGraph(vertices, inputs={"x": (3, 1)}, outputs="out")
        assert net.compute_gradient_and_score(x, mask[..., None], mask=mask) == 9
        assert net.gradient_table()["d_x"][0].ravel().tolist() == [3, 3, 0]


def test_a_layer_written_by_hand_may_overwrite_its_arguments():
    class Doubling(L.Layer):
        def forward(self, x, training=False):
            x *= 2
            return x

        def backward(self, dy, needs_dx=True):
            dy *= 2
            return dy

    vertices = {
        "first": (L.DenseLayer(1, weight_init=1, has_bias=False), "x"),
        "doubled": (Doubling(), "first"),
        "sum": (L.ElementWiseVertex(), "first", "doubled"),
        "out": (L.LossLayer(loss="l2"), "sum"),
    }
    net = L.ComputationGraph(vertices, inputs={"x": (1,)}, outputs="out")
    assert net.compute_gradient_and_score(np.ones((1, 1)), np.zeros((1, 1))) == 9
    assert net.gradients_view().tolist() == [18]


@pytest.mark.parametrize("options", [{}, {"mask": np.array([0, 1, 0])}], ids=["one row", "one row present"])
def test_a_single_value_moves_batch_norms_mean_but_not_its_variance(options):
    net, x = network(norm := L.BatchNormalization(), Dot(), shape=(1,)), np.full((3 if options else 1, 1), 5.0)
    training.train_on_batch(net, optim.SGD(net.parameters(), lr=0), x, x, **options)
    assert [norm.param_table()[key].item() for key in ("mean", "var")] == pytest.approx([0.5, 1])


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.masked and not case.labels])
def test_a_mask_that_hides_nothing_changes_nothing_and_a_batch_may_be_empty(name):
    rig = Rig(case := CASES[name], np.float64)
    inputs = dict(zip(rig.names, case.shapes, strict=True))
    read = rig.names[: 1 if isinstance(rig.unit, L.DuplicateToTimeSeriesVertex) else None]
    net = L.ComputationGraph({"it": (rig.unit.clone(), read)}, inputs=inputs, outputs="it", dtype="float64")
    full = [np.ones_like(mask) for mask in rig.mask]
    y, present = outputs_and_mask(net, rig.x, full, "it")
    assert_close(y, net.output(rig.x), np.float64)
    assert present is None or present.all() or name == "stack"  # which pads the shorter input
    none = [x[:0] for x in rig.x]
    assert net.output(none, mask=[mask[:0] for mask in full]).shape == net.output(none).shape
