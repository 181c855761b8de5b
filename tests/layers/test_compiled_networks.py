"""What the graph compiler makes of whole networks. A twin that runs each layer by itself gives what is expected."""

import concurrent.futures
import copy

import numpy as np
import pytest
from graphs import Builder
from support import assert_close, assert_gradient, peak_bytes

from hotloop import kernels, optim, training
from hotloop import layers as L
from hotloop.kernels.core import plan
from hotloop.kernels.core.views import NeedsValues
from hotloop.kernels.cpu import backend as cpu
from hotloop.kernels.cpu.conv import passes
from hotloop.kernels.cpu.runtime import scratch
from hotloop.kernels.graph import nodes, recording, translation
from hotloop.kernels.ops import copying
from hotloop.layers.networks import joining


def resnet(dtype="float32", shape=(3, 8, 8), **kind):
    b = Builder()
    x = b.relu(b.normed("x", 8, **kind))
    for channels, stride in (8, 1), (16, 2):
        y = b.normed(b.relu(b.normed(x, channels, stride=stride, **kind)), channels, **kind)
        x = b.relu(b.add(L.ElementWiseVertex(), y, x if stride == 1 else b.normed(x, channels, 1, stride=2, **kind)))
    return b.network(x, shape, dtype)


def sequence_resnet(dtype="float32"):
    return resnet(dtype, (10, 3), kind=L.Convolution1DLayer)


def unet(dtype="float32"):
    b = Builder()
    skip = b.relu(b.conv("x", 8))
    low = b.relu(b.normed(b.add(L.SubsamplingLayer(), skip), 16))
    parts = b.add(L.Deconvolution2DLayer(8, 2, stride=2), low), b.add(L.Upsampling2D(), low), skip
    return b.network(b.conv(b.add(L.MergeVertex(), *parts), 8, activation="relu"), (3, 8, 8), dtype)


def random_network(seed):
    """Layers and vertices that each read any of the earlier values, all of which are images of 8 channels."""
    rng, b = np.random.default_rng(seed), Builder()
    kinds = [
        lambda x, _: b.conv(x, 8, 1),
        lambda x, _: b.conv(x, 8, activation="relu"),
        lambda x, _: b.conv(x, 8, groups=8),
        lambda x, _: b.normed(x, 8),
        lambda x, _: b.relu(b.normed(x, 8)),
        lambda x, _: b.relu(x),
        lambda x, _: b.relu(b.add(L.GroupNormalization(2), x)),
        lambda x, _: b.relu(b.add(L.FrozenLayerWithBackprop(L.BatchNormalization()), x)),
        lambda x, _: b.add(L.DropoutLayer(0.25), x),
        lambda x, _: b.add(L.Upsampling2D(), b.add(L.SubsamplingLayer(), x)),
        lambda x, _: b.add(L.ZeroPaddingLayer(1), b.add(L.Cropping2DLayer(1), x)),
        lambda x, y: b.add(L.ElementWiseVertex(), x, y),
        lambda x, y: b.relu(b.add(L.ElementWiseVertex(), x, y)),
        lambda x, y: b.conv(b.add(L.MergeVertex(), x, y), 8, 1),
        lambda x, y: b.add(L.SubsetVertex(4, 11), b.add(L.MergeVertex(), x, y)),
    ]
    values = ["x"]
    for kind in rng.choice(kinds, 9):
        sources = values[-1 - rng.integers(min(len(values), 2))], values[rng.integers(len(values))]
        values.append(kind(*sources))
    unread = sorted(set(values) - {source for _, *sources in b.values() for source in sources})
    return b.network(b.add(L.MergeVertex(), *unread), (8, 6, 6), "float32")


def batch_for(net, rows=4):
    x = np.random.default_rng(rows).standard_normal((rows, *net.input_shapes["x"]))
    return x.astype(net.dtype), np.arange(rows) % 3


def results(net, x, y):
    return net.output(x), net.score(x, y), net.compute_gradient_and_score(x, y), net.gradients_view().copy()


@pytest.fixture
def graphs(monkeypatch):
    """The fused graph of each pass that is planned."""
    seen, fuse = [], recording.fuse
    monkeypatch.setattr(recording, "fuse", lambda graph: seen.append(graph) or fuse(graph))
    return seen


def assert_agrees_with_single_layers(net, graphs, monkeypatch):
    unjoined, unfused, (x, y) = copy.deepcopy(net), copy.deepcopy(net), batch_for(net)
    unfused._pairs, found = (), results(net, x, y)
    assert len(graphs) == 3
    monkeypatch.setattr(joining, "joined_pass", lambda *_: None)
    for actual, same, close in zip(found, results(unjoined, x, y), results(unfused, x, y), strict=True):
        assert np.array_equal(actual, same)
        assert_close(np.asarray(actual, net.dtype), close, net.dtype)


@pytest.mark.parametrize("separate", [False, True], ids=["one workspace", "separate buffers"])
@pytest.mark.parametrize("make", [resnet, sequence_resnet, unet])
def test_a_graph_gives_what_single_layers_give(make, separate, graphs, monkeypatch):
    monkeypatch.setattr(plan, "SEPARATE_BUFFERS", separate)
    assert_agrees_with_single_layers(make(), graphs, monkeypatch)


@pytest.mark.parametrize("seed", range(8))
def test_random_networks(seed, graphs, monkeypatch):
    assert_agrees_with_single_layers(random_network(seed), graphs, monkeypatch)


def test_a_large_batch_goes_backward_through_an_activation_in_parts(graphs, monkeypatch):
    monkeypatch.setattr(passes, "CONV_TEMPORARY_BYTES", 4096)
    plan.plans.clear()
    try:
        assert_agrees_with_single_layers(unet(), graphs, monkeypatch)
    finally:
        plan.plans.clear()
    backward = [node.op for node in graphs[-1].nodes if isinstance(node.op, translation.Backward)]
    assert [op.options.get("activation") for op in backward if op.operation is kernels.conv_backward].count("relu") == 2


@pytest.mark.parametrize("make", [resnet, unet])
def test_gradients_by_finite_differences(make):
    net, rng = make("float64"), np.random.default_rng(0)
    x, y = batch_for(net)
    net.compute_gradient_and_score(x, y)
    gradient = net.gradient_table()["v0_W"] / len(x)
    assert_gradient(lambda: net.compute_gradient_and_score(x, y), net.param_table()["v0_W"], gradient, rng)


def passes_over_images(graph, kind):
    weights = {node.inputs[1] for node in graph.nodes if isinstance(node.op, nodes.Conv)}
    large = [node for node in graph.nodes if isinstance(node.op, kind) and node.outputs[-1].size >= 4 * 16 * 4]
    return [node for node in large if node.outputs[-1] not in weights]


@pytest.mark.parametrize("make", [resnet, sequence_resnet])
def test_norms_activations_and_residual_sums_take_no_passes_of_their_own(make, graphs):
    results(net := make(), *batch_for(net))
    outputs, _, gradients = graphs
    assert not passes_over_images(outputs, nodes.Map | nodes.Norm)
    assert len(passes_over_images(gradients, nodes.Map)) == 1  # the gradient of the last activation, behind the pooling


def test_a_concatenation_is_written_in_place(graphs, monkeypatch):
    copied, copy_steps = [], cpu.copying.copy
    monkeypatch.setattr(cpu.copying, "copy", lambda x, *rest: copied.append(x.shape) or copy_steps(x, *rest))
    b = Builder()
    first = b.relu(b.normed("x", 8))
    net = b.network(b.conv(b.add(L.MergeVertex(), first, b.conv(first, 24)), 16), (3, 8, 8), "float32")
    net.output(batch_for(net)[0])
    assert len(graphs) == 1
    assert {shape for shape in copied if len(shape) == 4} == {(4, 3, 8, 8)}  # only the input changes its order


def test_weights_are_read_in_each_call_and_outputs_are_the_callers_own():
    vertices = {
        "same": (L.ActivationLayer(), "x"),
        "repeated": (L.RepeatVector(2), "dense"),
        "dense": (L.DenseLayer(3), "x"),
    }
    net, x = L.ComputationGraph(vertices, inputs={"x": (2,)}, outputs=["same", "repeated"]), np.ones((4, 2), "f")
    outputs = []
    for value in range(3):
        net.params()[:] = value
        outputs.append(net.output(x))
    for value, (same, repeated) in enumerate(outputs):
        same += 1
        repeated[:, 0] += 1
        assert (same.tolist(), repeated[0].tolist()) == ([[2, 2]] * 4, [[3 * value + 1] * 3, [3 * value] * 3])
    assert net.output(x[:0])[1].shape == (0, 2, 3)


def test_threads_share_a_plan():
    net = resnet()
    batches = [batch_for(net)[0] * scale for scale in range(16)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert np.array_equal([*pool.map(net.output, batches)], [*map(net.output, batches)])


def test_outputs_are_joined_for_the_first_shapes_and_for_those_that_come_very_often(graphs):
    net = L.MultiLayerNetwork([L.DenseLayer(3)], input_shape=(2,))
    for rows in [*range(1, 7), *[6] * 510]:
        net.output(np.ones((rows, 2), "f"))
    assert len(graphs) == 4
    net.output(np.ones((6, 2), "f"))
    assert len(graphs) == 5


def test_a_workspace_that_is_too_large_for_its_thread_is_kept_by_the_network(monkeypatch):
    for module in scratch, joining:
        monkeypatch.setattr(module, "KEPT_BYTES", 1 << 16)
    monkeypatch.setattr(scratch, "arena", type(scratch.arena)())
    net = resnet()
    opt, (x, y) = optim.SGD(net.parameters(), lr=0.01), batch_for(net, 64)
    assert peak_bytes(lambda: training.train_on_batch(net, opt, x, y)) < x.nbytes * 8 // 3  # one layer's outputs


def test_an_array_that_a_node_has_read_must_not_be_overwritten():
    recorder = recording.Recorder()
    x = copying.duplicate(recorder.like(recorder.given(), np.ones(4, "f")))
    y = kernels.activate(x, "relu")
    with pytest.raises(NeedsValues, match="overwritten"):
        kernels.activate(y, "tanh", out=x)
