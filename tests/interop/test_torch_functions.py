"""The kernels as PyTorch's functions and modules."""

import copy
import ctypes
import pickle
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch_functions import CASES, gated, leaky, leaky_loop

from hotloop import kernels
from hotloop.interop import torch as ht
from hotloop.interop.torch import execution
from hotloop.interop.torch.registration import Operator
from hotloop.kernels.core import plan
from hotloop.kernels.cpu.runtime import threads
from hotloop.kernels.ops import records

each_case = pytest.mark.parametrize("case", CASES)


def tensors(case, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in CASES[case][2]]


def with_gradients(function, inputs):
    results = [y] if torch.is_tensor(y := function(*inputs)) else y
    return *results, *torch.autograd.grad(sum(result.sin().sum() for result in results), inputs)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen += [(op, args)] * (op.namespace == "hotloop")
        return op(*args, **kwargs or {})


@each_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_values_and_gradients_are_pytorchs(case, dtype):
    ours, theirs = (with_gradients(function, tensors(case, dtype)) for function in CASES[case][:2])
    torch.testing.assert_close(ours, theirs, rtol=0, atol=500 * torch.finfo(dtype).eps)


@each_case
def test_calls_that_repeat_follow_their_new_values(case):
    for turn in range(6):
        inputs = [(tensor.detach() + turn).cos().requires_grad_() for tensor in tensors(case)]
        torch.testing.assert_close(*(with_gradients(function, inputs) for function in CASES[case][:2]))


@each_case
def test_gradcheck(case):
    assert torch.autograd.gradcheck(CASES[case][0], tensors(case), fast_mode=True)


@each_case
def test_opcheck_of_both_passes(case):
    with Calls() as calls:
        with_gradients(CASES[case][0], tensors(case, torch.float32))
    (forward, args), (backward, backward_args) = calls.seen
    torch.library.opcheck(forward, [a.detach().requires_grad_() if torch.is_tensor(a) else a for a in args])
    torch.library.opcheck(backward, [a.detach() if torch.is_tensor(a) else a for a in backward_args])


@each_case
def test_it_compiles_to_one_graph(case):
    torch.compiler.reset()
    function = CASES[case][0]
    compiled = torch.compile(lambda *args: function(*args), fullgraph=True, backend="aot_eager", dynamic=case == "gru")
    torch.testing.assert_close(with_gradients(compiled, tensors(case)), with_gradients(function, tensors(case)))


def test_inductor_finds_the_strides_that_were_promised():
    def function(x, w, w_ih, w_hh):
        return ht.gru(ht.max_pool(ht.conv(x, w, padding=1), 2).flatten(2), w_ih, w_hh)[0]

    x, *rest = (torch.randn(shape) / 3 for shape in [(2, 3, 4, 4), (5, 3, 3, 3), (18, 4), (18, 6)])
    inputs = [tensor.requires_grad_() for tensor in (x.contiguous(memory_format=torch.channels_last), *rest)]
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True)
    torch.testing.assert_close(with_gradients(compiled, inputs), with_gradients(function, inputs))


@each_case
def test_second_derivatives_are_pytorchs_and_agree_with_finite_differences(case):
    def penalised(function):
        inputs = tensors(case)
        results = tree_leaves(function(*inputs))
        gradients = torch.autograd.grad(sum(result.sin().sum() for result in results), inputs, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), inputs)

    torch.testing.assert_close(*map(penalised, CASES[case][:2]))
    batched = case != "group norm"  # whose batched second derivative fails in PyTorch itself
    assert torch.autograd.gradgradcheck(CASES[case][0], tensors(case), fast_mode=True, check_batched_grad=batched)


def test_a_convolution_has_third_derivatives_on_our_kernels():
    def third(function):
        inputs = tensors("conv2d")
        total = function(*inputs).sin().sum()
        for _ in range(3):
            gradients = torch.autograd.grad(total, inputs, create_graph=True)
            total = sum(gradient.sin().sum() for gradient in gradients)
        return gradients

    with torch.profiler.profile() as profile:
        ours = third(CASES["conv2d"][0])
    assert not [event.name for event in profile.events() if "convolution" in event.name]
    torch.testing.assert_close(ours, third(CASES["conv2d"][1]))


@each_case
def test_transforms_and_batched_gradients(case):
    def jacobians(function):
        inputs = tuple(tensors(case))

        def first(*args):
            return tree_leaves(function(*args))[0]

        batched = torch.autograd.functional.jacobian(first, inputs, vectorize=True)
        return batched, torch.func.jacrev(first)(*inputs), torch.func.jacfwd(first)(*inputs)

    torch.testing.assert_close(*map(jacobians, CASES[case][:2]))


def test_a_gradient_that_is_not_asked_for_is_not_computed(monkeypatch):
    seen, run = [], Operator.run_backward
    monkeypatch.setattr(
        Operator, "run_backward", lambda self, needs, *args: seen.append(needs) or run(self, needs, *args)
    )
    x, w, bias = tensors("conv2d")
    torch.autograd.grad(CASES["conv2d"][0](x, w, bias).sum(), x)
    CASES["conv2d"][0](x, w, bias).sum().backward(inputs=[bias])
    assert seen == [[True, False, False], [False, False, True]]


def test_the_algorithm_is_heeded_and_bad_epilogues_are_refused():
    x, w = torch.randn(2, 16, 12, 12), torch.randn(16, 16, 3, 3)
    for algorithm in "direct", "winograd":
        np.testing.assert_array_equal(ht.conv(x, w, algorithm=algorithm), kernels.conv(x, w, algorithm=algorithm))
    for options, message in [
        ({"algorithm": "fft"}, "algorithm must be"),
        ({"activation": "rel"}, "activation must be"),
        ({"activation": "relu", "operands": (x,)}, "activation must be a function"),
        ({"activation": gated, "operands": x}, "operands must be a tuple"),
        ({"activation": gated, "operands": (x.double(), 1)}, r"operands\[0\] must be torch.float32"),
        ({"activation": gated, "operands": (x, 1)}, r"operands\[0\] must broadcast"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            ht.conv(x, w, **options)


@each_case
def test_a_backward_pass_after_a_change_in_place_is_refused(case):
    inputs = tensors(case)
    y = CASES[case][0](*inputs)
    with torch.no_grad():
        inputs[min(1, len(inputs) - 1)].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        (y if torch.is_tensor(y) else y[0]).sum().backward()


@each_case
def test_bad_tensors_are_refused_by_name(case):
    function, (first, *rest) = CASES[case][0], tensors(case)
    with pytest.raises(TypeError, match=r"(x|predictions) must be .*float32 or float64, got torch\.int32"):
        function(first.int(), *rest)
    with pytest.raises(TypeError, match="must be a tensor, got ndarray"):
        function(first.detach().numpy(), *rest)
    with pytest.raises(ValueError, match="must"):
        function(first.flatten(), *rest)


def test_a_missing_tensor_is_refused_by_name():
    x = torch.ones(2, 3, 4)
    for function, name in (ht.conv, "w"), (ht.huber_loss, "labels"), (lambda *args: ht.gru(*args, x[0]), "w_ih"):
        with pytest.raises(TypeError, match=f"{name} must be a tensor, got NoneType"):
            function(x, None)


def test_the_kernel_works_in_the_tensors_own_memory_on_pytorchs_threads(monkeypatch):
    seen, run, before = [], plan.Plan.run, torch.get_num_threads()

    def spy(self, slots):
        results = run(self, slots)
        addresses = [ctypes.addressof(slot) for slot in slots if isinstance(slot, execution.Address)]
        seen.append([*addresses, threads.get_num_threads()])
        return results

    monkeypatch.setattr(plan.Plan, "run", spy)
    x, w = torch.ones(2, 3, 9)[:, :, ::2], torch.ones(4, 3, 2)
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            y = ht.conv(x, w)
            assert seen.pop() == [x.data_ptr(), w.data_ptr(), y.data_ptr(), count]
    finally:
        torch.set_num_threads(before)


@each_case
def test_calls_that_repeat_make_no_new_plan(case, monkeypatch):
    with_gradients(CASES[case][0], tensors(case))
    monkeypatch.setattr(plan.Planner, "finish", lambda *_: pytest.fail("a plan was made"))
    with_gradients(CASES[case][0], tensors(case))


def test_a_new_delta_needs_no_new_plan_and_is_checked(monkeypatch):
    a, y = tensors("huber")
    with_gradients(ht.huber_loss, [a, y])
    monkeypatch.setattr(plan.Planner, "finish", lambda *_: pytest.fail("a plan was made"))
    torch.testing.assert_close(*(with_gradients(partial(f, delta=0.3), [a, y]) for f in (ht.huber_loss, F.huber_loss)))
    with pytest.raises(ValueError, match="delta must be positive"):
        ht.huber_loss(a, y, delta=-1.0)


def test_tensors_that_an_address_does_not_describe():
    x, w = torch.randn(3, 5), torch.randn(4, 5)
    unaligned = torch.frombuffer(bytearray(1) + x.numpy().tobytes(), dtype=x.dtype, offset=1).view(3, 5)
    for given, values in (x, x), (unaligned, x), (x._neg_view(), -x), (torch._efficientzerotensor(3, 5), 0 * x):
        torch.testing.assert_close(ht.linear(given, w), F.linear(values, w))
    assert ht.linear(x[:0], w).shape == (0, 4)


def test_a_record_is_all_that_a_new_operator_needs():
    """The backward function of softmax reads the result."""
    softmax = Operator(records.softmax, "softmax_of_a_test", "Tensor x, int axis", torch.softmax)
    inputs = tensors("huber")[:1]
    ours, theirs = (with_gradients(lambda x, f=f: f(x, 1), inputs) for f in (softmax, torch.softmax))
    torch.testing.assert_close(ours, theirs)
    torch.library.opcheck(softmax.op, [*inputs, 1])


def test_fake_kernels_leave_sizes_symbolic():
    def function(x, w):
        y = ht.conv_transpose(ht.conv(x, w, stride=2, padding="same"), w, stride=2)
        return ht.huber_loss(y := ht.avg_pool(ht.batch_norm(y)[0], 2), 0 * y, reduction="none")

    torch.compiler.reset()
    compiled, w = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True), torch.randn(4, 3, 5)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in (2, 3, 20), (6, 3, 34):
            x = torch.randn(shape)
            torch.testing.assert_close(compiled(x, w), function(x, w))


def test_masks_and_directions_are_the_kernels():
    x, w_ih, w_hh = (tensor.detach() for tensor in tensors("gru")[:3])
    options = {"mask": torch.tensor([[1, 0, 1], [0, 0, 0]]), "reverse": True, "reset_after": False}
    expected = kernels.gru(x, w_ih, w_hh, **options)
    for ours, theirs in zip(ht.gru(x, w_ih, w_hh, **options), (expected.y, expected.h), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_a_peephole_lstm_is_an_lstm_with_peepholes():
    options = {"num_layers": 2, "bidirectional": True, "batch_first": True, "dtype": torch.float64}
    ours, theirs, x = ht.PeepholeLSTM(4, 5, **options), nn.LSTM(4, 5, **options), tensors("lstm")[0]
    missing = ours.load_state_dict(theirs.state_dict(), strict=False).missing_keys
    assert missing == ["peephole_l0", "peephole_l0_reverse", "peephole_l1", "peephole_l1_reverse"]
    assert not torch.allclose(ours(x)[0], theirs(x)[0])
    for name in missing:
        nn.init.zeros_(getattr(ours, name))
    torch.testing.assert_close(ours(x), theirs(x))


def test_a_module_of_ones_own_cell_can_be_copied_and_pickled():
    module, x = ht.Recurrent(leaky, 4, 5, bias=False, batch_first=True).double(), tensors("own cell")[0]
    y, h, c = leaky_loop(x, module.weight_ih_l0, module.weight_hh_l0, module.params_l0)
    for twin in module, copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        torch.testing.assert_close(twin(x), (y, (h[None], c)))
