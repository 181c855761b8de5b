"""The functions, modules and optimisers of `hotloop.interop.torch` on CUDA tensors.

What is expected is computed first, on the CPU. On the emulator, tensors are disguised as CUDA's.
"""

import contextlib
import copy
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves
from torch_functions import CASES as OTHER_CASES

from hotloop.interop import torch as ht
from hotloop.kernels import math as m


def scan_loop(x, delta, a, b, c, d):
    h, ys = 0, []
    for t in range(x.shape[1]):
        h = (delta[:, t, :, None] * a).exp() * h + (delta * x)[:, t, :, None] * b[:, t, None]
        ys.append((h * c[:, t, None]).sum(2))
    return torch.stack(ys, 1) + d * x, h


def with_decay(scan):
    return lambda x, delta, a, *others: scan(x, delta.sigmoid(), -a.exp(), *others)


ATTENTION = ht.scaled_dot_product_attention, F.scaled_dot_product_attention
CASES = OTHER_CASES | {  # ours, PyTorch's, and the shapes of the tensors
    "attention with a mask": (*ATTENTION, [(2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 4), (3, 5)]),
    "causal attention in groups": (
        *(partial(f, is_causal=True, enable_gqa=True) for f in ATTENTION),
        [(2, 4, 5, 4), (2, 2, 5, 4), (2, 2, 5, 4)],
    ),
    "scan": (*map(with_decay, (ht.selective_scan, scan_loop)), [*[(2, 5, 3)] * 2, (3, 4), *[(2, 5, 4)] * 2, (3,)]),
    "elementwise": (
        lambda a, b: ht.elementwise(lambda a, b, scale: m.sigmoid(a) * b * scale, a, b, 0.5),
        lambda a, b: a.sigmoid() * b * 0.5,
        [(3, 5), (5,)],
    ),
    "rowwise": (
        partial(ht.rowwise, lambda row, x: x - row.mean(x * x)),
        lambda x: x - (x * x).mean(-1, keepdim=True),
        [(3, 5)],
    ),
}
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch on a GPU")


@pytest.fixture
def gpu(request):
    """Gives a context, whose value is the device to put tensors on."""

    @contextlib.contextmanager
    def emulating():
        from .disguise import on_the_emulator

        with on_the_emulator():
            yield "cpu"

    return emulating if request.config.getoption("gpu") == "emulated" else lambda: contextlib.nullcontext("cuda")


def drawn(case):
    return [torch.randn(shape, dtype=torch.float64) for shape in CASES[case][2]]


def with_gradients(function, inputs, device="cpu", dtype=torch.float32):
    leaves = [tensor.to(device, dtype, copy=True).requires_grad_() for tensor in inputs]
    results = tree_leaves(function(*leaves))
    return [*results, *torch.autograd.grad(sum(result.sin().sum() for result in results), leaves)]


def assert_close(found, expected):
    """For float32's rounding in sums of some tens of terms, which reach about 30."""
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_device=False, check_dtype=False)


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_are_pytorchs(case, gpu):
    ours, theirs, _ = CASES[case]
    for inputs in drawn(case), drawn(case):  # the second call runs the plan of the first
        expected = with_gradients(theirs, inputs, dtype=torch.float64)
        with gpu() as device:
            found = with_gradients(ours, inputs, device)
            assert all(tensor.is_cuda and tensor.dtype is torch.float32 for tensor in found)
        assert_close(found, expected)


VIEWS = {
    "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "at an odd address": lambda x: x.new_zeros(x.numel() + 1)[1:].view(x.shape).copy_(x),
    "with gaps": lambda x: x[:, :, 1:, ::2],
    "broadcast": lambda x: x[:1, :, :1].expand(x.shape),
    "negated lazily": torch._neg_view,
    "empty": lambda x: x[:0],
}


@pytest.mark.every_case
@pytest.mark.parametrize("view", VIEWS)
def test_an_input_may_be_any_view(view, gpu):
    def on_the_view(conv):
        return lambda x, w: conv(VIEWS[view](x), w, padding=1)

    inputs = torch.randn(2, 4, 5, 6), torch.randn(8, 4, 3, 3)
    expected = with_gradients(on_the_view(F.conv2d), inputs, dtype=torch.float64)
    with gpu() as device:
        found = with_gradients(on_the_view(ht.conv), inputs, device)
    assert_close(found, expected)


@pytest.mark.parametrize("where", ["host", "gpu"])
def test_a_mask_of_steps_may_be_on_either_side(where, gpu):
    inputs, present = drawn("lstm")[:4], [[True, False, True], [True, True, False]]
    expected = with_gradients(partial(ht.lstm, mask=torch.tensor(present)), inputs, dtype=torch.float64)
    with gpu() as device:
        mask = torch.tensor(present, device="cpu") if where == "host" else torch.tensor(present).to(device)
        found = with_gradients(partial(ht.lstm, mask=mask), inputs, device)
    assert_close(found, expected)


def test_attentions_dropout_draws_the_cpus_noise(gpu):
    def attend(*tensors):
        torch.default_generator.manual_seed(seed)
        return ht.scaled_dot_product_attention(*tensors, dropout_p=0.4)

    inputs = drawn("attention with a mask")
    for seed in 1, 2:  # noqa: B007
        expected = with_gradients(attend, inputs)
        with gpu() as device:
            found = with_gradients(attend, inputs, device)
        assert_close(found, expected)


def test_a_module_takes_packed_sequences(gpu):
    theirs, ours = nn.LSTM(4, 5, num_layers=2, bidirectional=True), ht.PeepholeLSTM(4, 5, 2, bidirectional=True)
    peepholes = {name: 0 * tensor for name, tensor in ours.state_dict().items() if "peephole" in name}
    ours.load_state_dict(theirs.state_dict() | peepholes)

    def through(module, x):
        y, states = module(nn.utils.rnn.pack_padded_sequence(x, [2, 4, 3], enforce_sorted=False))
        return y.data, states

    expected = with_gradients(partial(through, theirs), inputs := [torch.randn(4, 3, 4)])
    with gpu() as device:
        found = with_gradients(partial(through, ours.to(device)), inputs, device)
    assert_close(found, expected)


@pytest.mark.parametrize("case", ["conv2d", "gru"])
def test_second_derivatives(case, gpu):
    """Those of a convolution run on our kernels, and the others on PyTorch's."""

    def gradients_of(function):
        return lambda *args: torch.autograd.grad(tree_leaves(function(*args))[0].sin().mean(), args, create_graph=True)

    (ours, theirs, _), inputs = CASES[case], drawn(case)
    expected = with_gradients(gradients_of(theirs), inputs, dtype=torch.float64)
    with gpu() as device:
        found = with_gradients(gradients_of(ours), inputs, device)
    assert_close(found, expected)


@contextlib.contextmanager
def cuda_autocast(dtype=torch.float16):
    """`torch.autocast("cuda", dtype)`, which without a GPU would switch itself off."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)
        torch.clear_autocast_cache()


PRODUCTS = [case for case in CASES if re.search("conv|transposed|linear|attention", case)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
@pytest.mark.parametrize("case", PRODUCTS)
def test_under_autocast_a_product_runs_on_the_narrow_kernels(case, dtype, gpu):
    """Results are within two units in the last place of their largest element, as attention's kernels promise."""
    (ours, theirs, _), inputs = CASES[case], [x.to(dtype).double().requires_grad_() for x in drawn(case)]
    dy = torch.randn_like(y := theirs(*inputs)).to(dtype)
    expected = y, *torch.autograd.grad(y, inputs, dy.double())
    with gpu() as device:
        leaves = [x.detach().to(device, torch.float32).requires_grad_() for x in inputs]
        with cuda_autocast(dtype):
            y = ours(*leaves)
        found = y, *torch.autograd.grad(y, leaves, dy.to(device))
    assert y.dtype is dtype
    for tensor, exact in zip(found, expected, strict=True):
        error = 2 * torch.finfo(dtype).eps * exact.abs().max().item()
        torch.testing.assert_close(tensor.cpu().double(), exact, rtol=0, atol=error)


def test_a_product_takes_bfloat16_and_a_number(gpu):
    x, w = (torch.randint(-2, 3, shape).bfloat16() for shape in ((3, 8), (8, 8)))
    expected = F.linear(x, w) * 0.5  # which is exact
    with gpu() as device:
        found = ht.linear(x.to(device), w.to(device), activation=lambda z, scale: z * scale, operands=(0.5,))
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("case", [case for case in CASES if case not in PRODUCTS])
def test_under_autocast_another_function_widens_16_bits(case, gpu):
    """As they come from a product, beside the function's float32 weights."""
    (ours, theirs, _), inputs = CASES[case], drawn(case)
    expected = tree_leaves(theirs(inputs[0].half().double(), *inputs[1:]))
    with gpu() as device, cuda_autocast():
        found = tree_leaves(ours(inputs[0].half().to(device), *[x.to(device, torch.float32) for x in inputs[1:]]))
    assert {tensor.dtype for tensor in found} == {torch.float32}
    assert_close(found, expected)


def test_under_autocast_a_module_takes_16_bits(gpu):
    module, x = ht.PeepholeLSTM(4, 5), torch.randn(3, 2, 4).half()
    expected = module(x.float())
    with gpu() as device, cuda_autocast():
        found = module.to(device)(x.to(device))
    assert_close(found, expected)


def test_bad_tensors_are_refused_by_name(gpu):
    with gpu() as device:
        there, here = torch.ones(3, 3).to(device), torch.ones(3, 3, device="cpu")
        with pytest.raises(ValueError, match=r"labels must be on GPU 0.*the CPU"):
            ht.huber_loss(there, here)
        with pytest.raises(ValueError, match=r"labels must be on the CPU.*GPU 0"):
            ht.huber_loss(here, there)
        with pytest.raises(TypeError, match="predictions must be float32 or float64 on a GPU"):
            ht.huber_loss(there.half(), there.half())
        for function in partial(ht.elementwise, m.relu), partial(ht.group_norm, groups=1), CASES["avg pool"][0]:
            with pytest.raises(TypeError, match="must be float32 or float64 on a GPU, got bfloat16"):
                function(there.bfloat16()[None])


def stepped(optimizer, tensors, gradients):
    for step in gradients:
        for tensor, gradient in zip(tensors, step, strict=True):
            tensor.grad = gradient.to(tensor.device)
        optimizer.step()


@pytest.mark.parametrize("kind", ["Adam", "AdamW"])
def test_adam_is_pytorchs_and_each_goes_on_from_the_others_state(kind, gpu):
    start, options = [torch.randn(3, 5), torch.randn(7), torch.randn(())], {"lr": 0.1, "weight_decay": 0.1}
    gradients, expected = [[*map(torch.randn_like, start)] for _ in range(6)], copy.deepcopy(start)
    stepped(getattr(torch.optim, kind)(expected, **options), expected, gradients)
    with gpu() as device:
        found, state = [tensor.to(device) for tensor in start], None
        for turn, library in enumerate((ht, torch.optim, ht)):
            optimizer = getattr(library, kind)(found, **options)
            if state:
                optimizer.load_state_dict(state)
            stepped(optimizer, found, gradients[2 * turn : 2 * turn + 2])
            state = optimizer.state_dict()
            assert all(entry["exp_avg"].is_cuda and entry["step"].is_cpu for entry in state["state"].values())
    assert_close(found, expected)


def test_one_optimiser_may_have_parameters_on_both_sides(gpu):
    with gpu() as device:
        here, there = torch.ones(5, device="cpu"), torch.ones(5).to(device)
        here.grad, there.grad = torch.ones(5, device="cpu"), torch.ones(5).to(device)
        ht.ProximalGradientDescent([here, there], lr=0.25).step()
    assert_close([here, there], [torch.full((5,), 0.75)] * 2)


def test_the_proximal_step_of_an_embedding(gpu):
    words, chosen, dy = nn.Embedding(9, 4, sparse=True), torch.tensor([7, 2, 4]), torch.randn(3, 4)
    expected = words.weight.detach().clone()
    expected[chosen] = F.softshrink(expected[chosen] - 0.5 * dy, 0.5 * 0.1) / (1 + 0.5 * 0.2)
    with gpu() as device:
        words.to(device)(chosen.to(device)).backward(dy.to(device))
        ht.ProximalGradientDescent(words.parameters(), lr=0.5, l1=0.1, l2=0.2).step()
    assert_close(words.weight, expected)


def training_step(x, w):
    ht.linear(x, w).sum().backward()
    ht.ProximalGradientDescent([w], lr=1).step()


def test_all_launches_go_to_pytorchs_stream(gpu, emulated):
    from .disguise import STREAM

    emulated.events = []
    with gpu():
        training_step(torch.ones(3, 5), torch.ones(4, 5, requires_grad=True))
    assert {handle for _, handle in emulated.events} == {STREAM, f"waits for {STREAM}", "waits for 0"}


@needs_a_gpu
def test_pytorchs_graph_replays_both_passes():
    x, w = (torch.randn(shape, device="cuda", requires_grad=True) for shape in ((2, 4, 5, 6), (8, 4, 3, 3)))

    def passes():
        y = ht.conv(x, w)
        return [y.detach(), *torch.autograd.grad(y.sin().sum(), (x, w))]

    passes()  # which compiles
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = passes()
    x.detach().normal_()
    graph.replay()
    assert_close(found, with_gradients(F.conv2d, (x.detach(), w.detach()), dtype=torch.float64))


@needs_a_gpu
def test_a_step_on_a_side_stream_waits_for_its_inputs():
    with torch.cuda.stream(torch.cuda.Stream()):
        x, w = torch.zeros(3, 5, device="cuda"), torch.ones(4, 5, device="cuda", requires_grad=True)
        training_step(x, w)  # which compiles, and so would outlast the sleep
        torch.cuda._sleep(10**8)  # a launch on any other stream would overtake the next line
        training_step(x.add_(2), w)
        assert w.eq(-5).all()
