"""A plan runs as one CUDA graph, which never holds an address or a number of an earlier run."""

import collections
import concurrent.futures
import gc

import cupy
import numpy as np
import pytest
import torch
from cuda.bindings import driver
from support import ROOT, assert_close, run_python

from hotloop import kernels, optim, training
from hotloop import layers as L
from hotloop.interop import torch as ht
from hotloop.kernels.core.plan import plans
from hotloop.kernels.cuda.runtime import graph

from .test_networks import on_gpu

pytestmark = pytest.mark.every_case
RNG = np.random.default_rng(0)
BATCHES, LABELS = RNG.standard_normal((8, 12, 5)), RNG.integers(3, size=(8, 12))


@pytest.fixture
def calls(request, monkeypatch):
    """Counts the calls of the driver. The emulator hands memory out again, as CuPy's pool does."""
    counts = collections.Counter()

    def count(module, function, name):
        original = getattr(module, function)
        monkeypatch.setattr(module, function, lambda *args: counts.update([name]) or original(*args))

    count(cupy.cuda.driver, "launchKernel", "kernels")
    count(driver, "cuGraphLaunch", "graphs")
    count(driver, "cuGraphAddKernelNode", "nodes")
    count(driver, "cuGraphExecKernelNodeSetParams", "changes")
    if request.config.getoption("gpu") == "emulated":
        request.getfixturevalue("emulated").pool = {}
    plans.clear()
    return counts


def dense(**defaults):
    layers = [*(L.DenseLayer(6, activation="tanh") for _ in range(7)), L.OutputLayer(3)]
    return L.MultiLayerNetwork(layers, input_shape=(5,), seed=0, dtype="float64", defaults=defaults)


def warmed_up(calls, call):
    """Repeat a call until the pool's addresses have settled, and count from then on."""
    for _ in range(5):
        call()
    calls.clear()


@pytest.mark.usefixtures("emulated")  # CuPy's pool may cut a result out of the free workspace, which then moves
@pytest.mark.parametrize("place", [np.asarray, lambda array: cupy.asarray(array)], ids=["host data", "GPU data"])
def test_outputs_are_one_launch_for_any_batch_and_weights(place, calls):
    twin, outputs = on_gpu(net := dense()), []
    batches = [twin._inputs(x, None) for x in place(BATCHES)]  # their checks are launches of their own
    warmed_up(calls, lambda: twin._outputs(batches[0]))
    for x, batch in zip(BATCHES, batches, strict=True):
        net.params()[0] = twin.params()[0] = x[0, 0]
        outputs.append((*twin._outputs(batch), net.output(x)))  # each is kept, so the next has a new address
    for found, expected in outputs:
        assert_close(found.get(), expected, np.float64)
    assert (calls["graphs"], calls["kernels"], calls["nodes"]) == (len(BATCHES), 0, 0)
    assert 0 < calls["changes"] <= 2 * len(BATCHES)  # the first kernel and the last


def test_a_prediction_is_one_launch_for_each_batch(calls):
    twin, x = on_gpu(net := dense()), BATCHES.reshape(-1, 5)
    warmed_up(calls, lambda: twin.output(BATCHES[0]))
    assert_close(training.predict(twin, x, batch_size=12), net.output(x), np.float64)
    assert (calls["graphs"], calls["kernels"]) == (len(BATCHES), 0)


def test_a_training_pass_is_one_launch_with_new_seeds_labels_and_weights(calls):
    twin = on_gpu(net := dense(dropout=0.25))
    warmed_up(
        calls,
        lambda: [n.compute_gradient_and_score(BATCHES[0], LABELS[0], label_mask=np.ones(12)) for n in (net, twin)],
    )
    for x, y in zip(BATCHES, LABELS, strict=True):
        scores = [each.compute_gradient_and_score(x, y, label_mask=abs(x[:, 0])) for each in (twin, net)]
        assert_close(*map(np.array, scores), np.float64)
        assert_close(twin.gradients_view().get(), net.gradients_view(), np.float64, 256)
    assert (calls["graphs"], calls["kernels"]) == (len(BATCHES), 0)


def test_a_fused_network_with_a_residual_sum_and_a_concatenation(calls):
    vertices = {
        "conv": (L.ConvolutionLayer(4, 3, padding=1, has_bias=False), "x"),
        "norm": (L.BatchNormalization(), "conv"),
        "sum": (L.ElementWiseVertex(), "norm", "x"),
        "relu": (L.ActivationLayer("relu"), "sum"),
        "both": (L.MergeVertex(), "relu", "x"),
        "pool": (L.GlobalPoolingLayer("avg"), "both"),
        "out": (L.OutputLayer(3), "pool"),
    }
    net = L.ComputationGraph(vertices, inputs={"x": (4, 5, 5)}, outputs="out", seed=0, dtype="float64")
    twin = on_gpu(net)
    for x, y in zip(np.random.default_rng(1).standard_normal((5, 12, 4, 5, 5)), LABELS, strict=False):
        calls.clear()
        scores = [each.compute_gradient_and_score(x, y) for each in (twin, net)]
        assert_close(*map(np.array, scores), np.float64)
        assert_close(twin.gradients_view().get(), net.gradients_view(), np.float64, 256)
        assert_close(twin.output(x).get(), net.output(x), np.float64, 256)
    assert (calls["graphs"], calls["kernels"]) == (2, 0)


def test_the_results_have_the_bits_of_single_launches(calls):
    twin = on_gpu(dense())
    first = twin.output(BATCHES[0]).get()
    assert calls.keys() == {"kernels"}
    warmed_up(calls, lambda: twin.output(BATCHES[0]))
    np.testing.assert_array_equal(twin.output(BATCHES[0]).get(), first)
    assert calls == {"graphs": 1}


def test_the_check_fails_if_a_node_is_not_changed(calls, emulated, monkeypatch):
    twin, kept = on_gpu(net := dense()), []
    warmed_up(calls, lambda: twin.output(BATCHES[0]))
    monkeypatch.setattr(graph.Graph, "_update", lambda *_: None)
    kept += twin.output(BATCHES[0]), twin.output(BATCHES[1])
    assert not np.allclose(kept[1].get(), net.output(BATCHES[1]))


def test_a_rate_that_changes_in_a_few_of_the_launches(calls):
    def trained(place):
        params = [optim.Parameter(place(np.ones(3)), place(np.ones(3))) for _ in range(3)]
        opt = optim.SGD([{"params": [param], "lr": 0.5**i} for i, param in enumerate(params)], lr=1)
        for rate in 1.0, 1.0, 0.75, 0.0, 3.0:
            opt.param_groups[0]["lr"] = rate
            opt.step()
        return [param.data.item(0) if place is np.asarray else param.data.get()[0] for param in params]

    assert trained(cupy.asarray) == trained(np.asarray)
    assert (calls["graphs"], calls["changes"]) == (4, 3)


def several_launches(x):
    return kernels.matmul_backward(x, x, x)


@pytest.mark.usefixtures("emulated")
def test_a_plan_whose_addresses_keep_changing_makes_no_graph(calls):
    kept = [(x := cupy.asarray(np.ones((4, 4))), several_launches(x)) for _ in range(6)]
    assert calls.keys() == {"kernels"}
    warmed_up(calls, lambda: several_launches(kept[0][0]))
    several_launches(kept[0][0])
    assert calls["graphs"] == 1


def test_threads_and_streams_share_a_plan(calls):
    twin = on_gpu(net := dense())
    cupy.cuda.get_current_stream().synchronize()

    def work(x):
        with cupy.cuda.Stream(non_blocking=True):
            return [twin.output(x).get() for _ in range(4)]

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for x, found in zip(BATCHES, pool.map(work, BATCHES), strict=True):
            assert_close(np.array(found), np.array([net.output(x)] * 4), np.float64)


def test_a_users_capture_gets_the_single_launches(calls):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, out = cupy.asarray(np.zeros((4, 4))), [cupy.asarray(np.zeros(shape)) for shape in ((4, 4), (4, 4), 4)]
        warmed_up(calls, lambda: kernels.matmul_backward(x, x, x, out=out))
        stream.begin_capture()
        kernels.matmul_backward(x, x, x, out=out)
        plans.clear()  # which drops the plan's own graph
        gc.collect()
        captured = stream.end_capture()
        assert calls.keys() == {"kernels"}
        x.fill(2)
        captured.launch()
        assert [set(array.get().flat) for array in out] == [{16}, {16}, {8}]


def test_a_users_graph_has_a_workspace_of_its_own(calls):
    """If it had the pool's, its launch would overwrite the arrays that are allocated after the capture."""
    with cupy.cuda.Stream(non_blocking=True) as stream:
        a, out = cupy.asarray(np.ones((4, 4096))), cupy.asarray(np.zeros((4, 4)))
        kernels.matmul(a, a.T, out=out)
        assert calls["kernels"] == 2, "the parts of a long sum are to go through the workspace"
        stream.begin_capture()
        kernels.matmul(a, a.T, out=out)
        captured = stream.end_capture()
        later = [cupy.asarray(np.zeros(size)) for size in range(32, 2048 + 1, 32)]
        a.fill(2)
        captured.launch()
        assert set(out.get().flat) == {4 * 4096}
        assert not any(array.get().any() for array in later)


def test_a_refused_call_leaves_no_allocation_in_a_capture(emulated):
    from .emulator import graphs

    with cupy.cuda.Stream() as stream:
        a = cupy.asarray(np.ones((4, 4096)))
        stream.begin_capture()
        with pytest.raises(ValueError, match="out must not share memory with a"):
            kernels.matmul(a, a.T, out=a[:, :4])
        stream.end_capture()
    assert not graphs.unfreed


def test_a_call_that_converts_a_mask_is_not_captured():
    """The graph would go on writing to the temporary, after the pool has handed it out again."""
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, w, mask = map(cupy.asarray, (np.ones((2, 2, 4)), np.ones((12, 4)), np.eye(2, dtype=bool)))
        result = kernels.gru(x, w, w, mask=mask)
        kernels.gru_backward(x, result.saved)
        stream.begin_capture()
        with pytest.raises(RuntimeError, match=r"cannot be captured in a CUDA graph.*a copy of a mask"):
            kernels.gru_backward(x, result.saved)
        stream.end_capture()


def test_a_networks_pass_is_not_captured():
    """Integers need no check, which would otherwise refuse the capture by reading them back."""
    net = on_gpu(dense())
    with cupy.cuda.Stream(non_blocking=True) as stream:
        net.output(x := cupy.asarray(np.ones((2, 5), np.uint8)))
        stream.begin_capture()
        with pytest.raises(RuntimeError, match=r"cannot be captured in a CUDA graph.*a network's pass"):
            net.output(x)
        stream.end_capture()


def put_tensors_on(stream, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda _: 0)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: stream.ptr, raising=False)


def test_pytorchs_functions_are_not_captured_on_another_stream(emulated, monkeypatch):
    q = torch.ones(1, 1, 2, 4)
    put_tensors_on(cupy.cuda.Stream(), monkeypatch)
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        with pytest.raises(RuntimeError, match="must be captured on PyTorch's stream"):
            ht.scaled_dot_product_attention(q, q, q)
        stream.end_capture()


def test_a_seed_that_pytorch_has_drawn_is_not_captured(emulated, monkeypatch):
    q, stream = torch.ones(1, 1, 2, 4), cupy.cuda.Stream()
    put_tensors_on(stream, monkeypatch)
    stream.begin_capture()
    with pytest.raises(RuntimeError, match=r"cannot be captured in a CUDA graph.*dropout's seed"):
        ht.scaled_dot_product_attention(q, q, q, dropout_p=0.5)


def test_the_graphs_of_dropped_plans_are_destroyed(calls, emulated):
    from .emulator import graphs

    x = cupy.asarray(np.ones((4, 4)))
    for _ in range(3):
        plans.clear()
        gc.collect()
        warmed_up(calls, lambda: several_launches(x))
        assert (len(graphs.graphs), len(graphs.executables)) == (1, 1)


def test_a_refusal_by_the_driver_is_raised_and_leaves_nothing_stale(calls, monkeypatch):
    twin, kept = on_gpu(net := dense()), []
    warmed_up(calls, lambda: twin.output(BATCHES[0]))
    kept.append(twin.output(BATCHES[0]))
    with monkeypatch.context() as patch:
        patch.setattr(driver, "cuGraphExecKernelNodeSetParams", lambda *_: (driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY,))
        with pytest.raises(RuntimeError, match="CUDA_ERROR_OUT_OF_MEMORY"):
            twin.output(BATCHES[1])
    assert_close(twin.output(BATCHES[1]).get(), net.output(BATCHES[1]), np.float64)


def test_the_benchmark_of_the_hosts_time_reaches_the_driver(emulated):
    rows = run_python(
        "import gpu_calls; gpu_calls.main(rounds=1)", cwd=ROOT, env={"PYTHONPATH": f"{ROOT}:{ROOT / 'bench'}"}
    )
    launches = dict(line.split(" | ")[:2] for line in rows.stdout.splitlines() if line.startswith("| `"))
    assert all(launches.values())
    assert launches["| `output` of 20 dense layers"] == launches["| `compute_gradient_and_score` of those"] == "1 graph"
