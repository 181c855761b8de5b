"""The built-in cells against PyTorch's and ONNX Runtime's own operators."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from recurrences import Problem
from support import assert_close, assert_gradient, leaves
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from hotloop import kernels
from hotloop.kernels import reference


@pytest.mark.parametrize("lengths", [None, [9, 3, 1, 9, 6]], ids=["padded", "packed"])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("kind", ["lstm", "gru", "rnn"])
def test_values_and_gradients_match_pytorchs_modules(kind, dtype, reverse, lengths):
    mask = None if lengths is None else np.arange(9) < np.array(lengths)[:, None]
    problem = Problem(kind, np.random.default_rng(0), dtype, 5, 9, 12, 20, mask=mask, reverse=reverse)
    a = dict(zip(problem.arrays, leaves(*problem.arrays.values()), strict=True))
    module = getattr(torch.nn, kind.upper())(12, 20, batch_first=True, bidirectional=True, dtype=torch.float64)
    torch_params = {"weight_ih": a["w_ih"], "weight_hh": a["w_hh"], "bias_ih": a.get("bias", a.get("b_ih"))}
    torch_params["bias_hh"] = a.get("b_hh", torch.zeros_like(torch_params["bias_ih"]))
    torch_params = {f"{name}_l0{'_reverse' * reverse}": value for name, value in torch_params.items()}
    first = tuple(a[name].expand(2, -1, -1) for name in ("h0", "c0") if name in a)
    x = a["x"] if lengths is None else pack_padded_sequence(a["x"], lengths, batch_first=True, enforce_sorted=False)
    y, last = torch.func.functional_call(module, torch_params, (x, first if kind == "lstm" else first[0]))
    y = y if lengths is None else pad_packed_sequence(y, batch_first=True)[0]
    results = [y.chunk(2, 2)[reverse], *(state[int(reverse)] for state in (last if kind == "lstm" else [last]))]
    gradients = torch.autograd.grad(results, list(a.values()), leaves(*problem.upstream.values()))
    for ours, theirs in zip(problem.run(), (*results, *gradients), strict=True):
        assert_close(ours, theirs, dtype, ulps=64)


def onnx_results(op, inputs, outputs, **attributes):
    def info(name, dtype=np.float32):
        return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None)

    node = onnx.helper.make_node(op, list(inputs), outputs, **attributes)
    graph = onnx.helper.make_graph([node], op, [info(k, v.dtype) for k, v in inputs.items()], list(map(info, outputs)))
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 14)], ir_version=8)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(None, {name: np.ascontiguousarray(value) for name, value in inputs.items()})


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("kind", ["peephole", "reset-before", "gru"])
def test_values_match_onnx_runtime(kind, reverse):
    lengths = np.array([7, 2, 5, 7], np.int32)
    mask = np.arange(7) < lengths[:, None]
    problem = Problem(kind, np.random.default_rng(1), np.float32, 4, 7, 6, 18, mask=mask, reverse=reverse)
    a, order = problem.arrays, [0, 3, 1, 2] if kind == "peephole" else [1, 0, 2]  # ONNX has i, o, f, c and z, r, h

    def reordered(v):
        return v.reshape(len(order), 18, *v.shape[1:])[order].reshape(1, *v.shape)

    biases = (a["bias"], 0 * a["bias"]) if kind == "peephole" else (a["b_ih"], a["b_hh"])
    inputs = {"X": a["x"].swapaxes(0, 1), "W": reordered(a["w_ih"]), "R": reordered(a["w_hh"])}
    inputs |= {"B": np.hstack([reordered(b) for b in biases]), "lengths": lengths, "h0": a["h0"][None]}
    options = {"hidden_size": 18, "direction": "reverse" if reverse else "forward"}
    if kind == "peephole":
        inputs |= {"c0": a["c0"][None], "P": a["peephole"][[0, 2, 1]].reshape(1, -1)}
        y, *last = onnx_results("LSTM", inputs, ["Y", "h", "c"], **options)
    else:
        y, *last = onnx_results("GRU", inputs, ["Y", "h"], linear_before_reset=int(kind == "gru"), **options)
    for ours, theirs in zip(problem.forward(), [y[:, 0].swapaxes(0, 1), *(v[0] for v in last)], strict=False):
        assert_close(ours, theirs, np.float32, ulps=64)


@pytest.mark.parametrize("index", range(len(kernels.ACTIVATIONS)), ids=kernels.ACTIVATIONS)
def test_every_activation_serves_for_gates_and_candidate(index):
    rng = np.random.default_rng(index)
    options = {"activation": kernels.ACTIVATIONS[index], "gate_activation": kernels.ACTIVATIONS[index - 7]}
    problem = Problem(("lstm", "gru")[index % 2], rng, np.float64, 2, 2, 3, 5, **options)
    result = problem.forward()
    for ours, theirs in zip(result, problem.forward(reference), strict=False):
        assert_close(ours, theirs, np.float64, ulps=256)  # unbounded gates magnify roundings
    for array, gradient in zip(problem.arrays.values(), problem.backward(result.saved), strict=False):
        assert_gradient(problem.loss, array, gradient, rng, probes=2)
