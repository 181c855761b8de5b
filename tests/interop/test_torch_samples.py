"""PyTorch's own samples, from `OpInfo` and `ModuleInfo`, give the same with and without us.

The recurrent modules' samples are in test_torch_recurrent.py.
"""

import contextlib
import functools
import re

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves
from torch_twins import at_any_size, strides, twins  # noqa: F401

from hotloop.interop import torch as ht
from hotloop.interop.torch import precision

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("at_any_size"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]

FUNCTIONS = r"nn\.functional\.(conv(_transpose)?\dd|(batch|group|instance)_norm|(avg|max)_pool\dd|huber_loss)"
MODULES = r"nn\.(Conv(Transpose)?\dd|(Batch|Instance)Norm\dd|GroupNorm|(Avg|Max|LP)Pool\dd|HuberLoss)"
PRODUCTS = r"(add|b|badd)?mm|matmul|einsum|tensordot|inner|linalg\.multi_dot|nn\.functional\.(bi)?linear"
OPS = [op for op in op_db if re.fullmatch(FUNCTIONS, op.name) and not op.variant_test_name]


def results_and_gradients(call, inputs):
    results = [result for result in tree_leaves(call()) if result.is_floating_point()]
    leaves = [tensor for tensor in tree_leaves(inputs) if torch.is_tensor(tensor) and tensor.requires_grad]
    loss = sum(result.sin().sum() for result in results)
    return results, torch.autograd.grad(loss, leaves, allow_unused=True) if loss.requires_grad else ()


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-9, equal_nan=True)
    assert [strides(y) for y in ours[0] if y.numel()] == [strides(y) for y in theirs[0] if y.numel()]


def is_made_by_us(node):
    return node is not None and ("Hotloop" in node.name() or any(is_made_by_us(n) for n, _ in node.next_functions))


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_the_samples_of_a_function(op):
    moved = 0
    for sample in op.sample_inputs("cpu", torch.float64, requires_grad=True):
        inputs = sample.input, sample.args, sample.kwargs

        def call(sample=sample):
            return op(sample.input, *sample.args, **sample.kwargs)

        with ht.enabled():
            ours = results_and_gradients(call, inputs)
        assert_same(ours, results_and_gradients(call, inputs))
        moved += is_made_by_us(ours[0][0].grad_fn)
    assert moved


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_samples_of_attention(dtype):
    (op,) = [op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention"]
    for sample in op.sample_inputs("cpu", dtype, requires_grad=True):
        inputs = sample.input, sample.args, sample.kwargs

        def call(sample=sample):
            return op(sample.input, *sample.args, **sample.kwargs)

        with ht.enabled():
            ours = results_and_gradients(call, inputs)
        theirs = results_and_gradients(call, inputs)
        assert is_made_by_us(ours[0][0].grad_fn)
        assert strides(ours[0][0]) == strides(theirs[0][0])
        if not sample.kwargs["dropout_p"]:
            tolerance = 1e-9 if dtype is torch.float64 else 1e-3  # scores reach 200, where a float32 resolves 1e-5
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
        elif dtype is torch.float64:  # the noise is not PyTorch's, and `op` draws it alike in each call
            with ht.enabled():
                function = functools.partial(op, **sample.kwargs)
                assert torch.autograd.gradcheck(function, (sample.input, *sample.args), fast_mode=True)


@pytest.mark.parametrize("op", [op for op in op_db if re.fullmatch(PRODUCTS, op.full_name)], ids=lambda op: op.name)
def test_the_samples_of_a_product_in_bfloat16(op, monkeypatch):
    monkeypatch.setattr(precision, "capabilities", {})
    for sample in op.sample_inputs("cpu", torch.bfloat16, requires_grad=True):
        leaves = [leaf for leaf in tree_leaves((sample.input, sample.args)) if torch.is_tensor(leaf)]
        found = []
        for scope in ht.enabled, contextlib.nullcontext:
            with scope():
                y = op(sample.input, *sample.args, **sample.kwargs)
            found.append([y, *torch.autograd.grad(y.sum(), leaves, materialize_grads=True)])
        for ours, theirs in zip(*found, strict=True):  # PyTorch may round a product before it adds to that
            largest = theirs.abs().max().item() if theirs.numel() else 0
            torch.testing.assert_close(ours, theirs, rtol=0, atol=2**-6 * largest)
            assert strides(ours) == strides(theirs)


@pytest.mark.parametrize("op", [op for op in OPS if op.error_inputs_func], ids=lambda op: op.name)
def test_mistakes_get_pytorchs_errors(op):
    for case in op.error_inputs("cpu"):
        with ht.enabled(), pytest.raises(case.error_type, match=case.error_regex or None):
            op(case.sample_input.input, *case.sample_input.args, **case.sample_input.kwargs)


@pytest.mark.parametrize("info", [m for m in module_db if re.fullmatch(MODULES, m.name)], ids=lambda info: info.name)
def test_the_samples_of_a_module(info):
    moved = 0
    for sample in info.module_inputs_func(info, "cpu", torch.float64, requires_grad=True, training=True):
        made, given, results = sample.constructor_input, sample.forward_input, []
        pair = twins(info.module_cls(*made.args, **made.kwargs).double())
        for module in pair:
            inputs = given.args, [*module.parameters()]
            results.append(results_and_gradients(lambda: module(*given.args, **given.kwargs), inputs))  # noqa: B023
        assert_same(*results)
        torch.testing.assert_close(*(module.state_dict() for module in pair), equal_nan=True)
        moved += ht.report(pair[0])[0].moved
    assert moved
