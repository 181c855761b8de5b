"""What a user of `torch.compile(model, backend="hotloop")` can rely on, whatever the model does."""

# ruff: noqa: F811

import copy
import gc
import logging
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from compiled_graphs import assert_agrees, assert_same, kept_bytes, lowered, results_of, stages  # noqa: F401
from small_cnn import Net, assert_close, compiled, images
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from hotloop.interop import torch as ht
from hotloop.interop.torch.backend import calling
from hotloop.kernels.core.plan import plans


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


# Memory and threads.


def test_results_alias_what_they_do_in_eager_pytorch_and_nothing_else(lowered):
    def function(x, z):
        y = x.relu()
        z[0] = y[1]
        both = torch.cat([y, z])
        return y, y.clone(), y.t(), y[1:], both, both.contiguous(), x, x.clone(), x[0], z.view(-1), y.expand(2, 3, 4)

    fast = assert_agrees(function, x := torch.randn(3, 4), z := torch.randn(3, 4))
    assert not lowered.left_to_pytorch()
    first = fast(x, z)[:6]
    kept = copy.deepcopy(first)
    fast(torch.randn(3, 4), torch.randn(3, 4))
    assert_close(first, kept)


def test_inputs_that_overlap_may_be_changed(lowered):
    def function(a, b):
        a.relu_()
        return a + b

    x, y = torch.randn(9).repeat(2, 1).unbind()
    x, y = x.clone(), y.clone()
    assert_close((compiled(function)(x[1:], x[:-1]), x), (function(y[1:], y[:-1]), y))


def test_gradients_that_are_equal_share_no_memory(lowered):
    a, b = leaf(3, 4), leaf(3, 4)
    compiled(lambda a, b: (a + b).relu())(a, b).sum().backward()
    assert_close(a.grad, b.grad)
    assert a.grad.data_ptr() != b.grad.data_ptr()


@pytest.mark.parametrize("mode", ["inference", "freezing", "training"])
def test_many_threads_share_a_model(mode, lowered):
    fast = compiled(model := Net().eval(), options={"freezing": mode == "freezing"})

    def run(x, model=fast):
        with torch.set_grad_enabled(mode == "training"):
            y = model(x)
            return (y, *torch.autograd.grad(y.sum(), model.conv.weight)) if y.requires_grad else y

    batches = [images() for _ in range(64)]
    run(batches[0])
    plans.clear()  # so that the threads also plan at the same time
    with ThreadPoolExecutor(8) as pool:
        assert_close([*pool.map(run, batches)], [run(x, model) for x in batches])


# Sizes.


@pytest.mark.parametrize(("dynamic", "training"), [(None, False), (False, False), (True, False), (True, True)])
def test_a_new_size_compiles_no_kernel(dynamic, training, lowered, caplog):
    plain = Net().train(training)
    fast = compiled(copy.deepcopy(plain), dynamic=dynamic)
    for number, x in enumerate([images(), images(5, 9, 7), images(4, 12, 20)]):
        with torch.set_grad_enabled(training), caplog.at_level(logging.INFO if number else 100, "hotloop.compile"):
            assert_same(*(results_of(model, [x], [*model.parameters()]) for model in (fast, plain)))
    assert not [record for record in caplog.records if record.name == "hotloop.compile"]
    assert not lowered.left_to_pytorch()


def test_sizes_and_settings_that_are_symbolic_stay_on_our_kernels(lowered):
    class Resizing(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.activation = nn.Upsample(scale_factor=2.0, mode="bilinear"), nn.LeakyReLU(0.1)

        def forward(self, x):
            y = self.activation(F.interpolate(self.up(x), size=x.shape[2:])[..., 1:])
            return F.pad(y, (0, x.shape[2] % 4)).flatten(2).clamp(max=x.shape[0]), x.shape[3] // 2

    fast = compiled(model := Resizing(), dynamic=True, fullgraph=True)
    for x in leaf(2, 3, 5, 7), leaf(4, 3, 6, 9):
        assert_same(results_of(fast, [x]), results_of(model, [x]))
        assert fast(x)[1] == x.shape[3] // 2
    assert not lowered.left_to_pytorch()


@torch.no_grad()
def test_plans_stay_within_their_limit(lowered, monkeypatch):
    monkeypatch.setattr(plans, "most_bytes", 200_000)
    fast, programs, program = compiled(model := Net().eval(), dynamic=True), weakref.WeakSet(), calling.Program
    monkeypatch.setattr(calling, "Program", lambda *args: programs.add(made := program(*args)) or made)
    for width in range(8, 48):
        assert_close(fast(x := images(width=width)), model(x))
    gc.collect()
    assert len(lowered) == 40
    assert 0 < len(programs) < 20


# Autograd's tools.


def test_a_graph_can_be_retained_after_one_was_not(lowered):
    fast, x = compiled(model := Net()), images()
    (expected,) = torch.autograd.grad(fast(x).sum(), model.head.weight)
    loss = fast(x).sum()
    for _ in range(2):
        assert_close(torch.autograd.grad(loss, model.head.weight, retain_graph=True)[0], expected)


def test_hooks_may_change_the_layout_of_saved_tensors(lowered):
    def reversed_in_memory(tensor):
        return torch.empty_permuted(tensor.shape, [*range(tensor.ndim)][::-1], dtype=tensor.dtype).copy_(tensor)

    model, x = nn.Sequential(Net(), nn.LogSigmoid()), images()
    fast, expected = compiled(model), results_of(model, [x], [*model.parameters()])
    with torch.autograd.graph.saved_tensors_hooks(reversed_in_memory, lambda tensor: tensor):
        assert_same(results_of(fast, [x], [*model.parameters()]), expected)


def test_a_checkpointed_block_with_dropout(lowered):
    def block(x, w):
        return F.dropout2d(F.interpolate(F.group_norm(F.conv2d(x, w), 2).relu(), scale_factor=2))

    assert_agrees(lambda x, w: checkpoint(block, x, w, use_reentrant=False), leaf(2, 3, 6, 6), leaf(4, 3, 3, 3))
    assert not lowered.left_to_pytorch() & {"convolution", "upsample", "_unsafe_index", "convolution_backward"}


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_random_numbers_other_than_dropouts_are_those_of_eager_pytorch(memory_format, lowered):
    def function(x):
        y = x.relu()
        kept = y.new_empty(2, 1, 1, 1).bernoulli_(0.5)
        return y, torch.randn_like(y), F.dropout2d(y), kept, torch.rand(2)

    assert_agrees(function, torch.randn(2, 3, 4, 5).contiguous(memory_format=memory_format).requires_grad_())
    assert stages() == [1, 1]


# What we have no kernel for.


@torch.library.custom_op("backend_test::turned", mutates_args=())
def turned(x: torch.Tensor) -> torch.Tensor:
    """x with its axes reversed in memory, which its fake kernel does not say."""
    return x.t().contiguous().t().clone()


turned.register_fake(torch.empty_like)
turned.register_autograd(lambda _, dy: dy)


@torch.library.custom_op("backend_test::doubled", mutates_args=["x"])
def doubled(x: torch.Tensor) -> None:
    x.mul_(2)


def changed_by_an_operator(x):
    y = x.detach().relu()
    before = y + y
    doubled(y)
    return before, y + before


def with_tensors_of_its_own(x):
    constant = torch.tensor([1.0, 2.0, 3.0, 4.0])
    return x + constant, constant, x + torch.arange(4), torch.zeros(2, 3), torch.empty(3, device="meta").shape


UNUSUAL = {
    "a custom operator with other strides": lambda x: turned(x.relu()).relu().flatten(),
    "a custom operator that writes": changed_by_an_operator,
    "tensors made on the way": with_tensors_of_its_own,
    "a size that depends on the data": lambda x: x.relu()[x > 0].relu().sum() + x,
    "a number that depends on the data": lambda x: x.relu() + x.sum().item(),
    "an operator with effects": lambda x: torch.linalg.inv(x[:, :3].relu() + torch.eye(3)).relu(),
    "a branch": lambda x: torch.cond(x.sum() > 0, torch.relu, torch.sin, [x + x]).relu(),
    "complex numbers": lambda x: torch.fft.irfft(torch.fft.rfft(x.relu()).conj()).relu(),
    "a lazy negation": lambda x: torch.complex(x, x).conj().imag.relu(),
    "strides": lambda x: (x.relu().t().as_strided((2, 2), (1, 3), 1).relu(), x.relu().unfold(1, 2, 1).sum(2)),
    "another dtype's view": lambda x: x.relu().view(torch.int32),
    "a dtype of 8 bits": lambda x: (x.relu().to(torch.float8_e5m2).float() + 1).relu(),
    "nothing left": lambda x: (x.relu()[:0].relu(), torch.cat([x[:0], x.relu()]), x[:0].sum() + x),
    "numbers alone": lambda x: x + torch.add(1.0, 2.0),
    "a function transform": lambda x: torch.func.vmap(torch.func.grad(lambda row: row.relu().sum()))(x),
}


@pytest.mark.parametrize("case", UNUSUAL)
def test_pytorch_runs_the_rest_within_one_graph(case, lowered):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        assert_agrees(UNUSUAL[case], leaf(3, 4))
    assert "relu" not in lowered.left_to_pytorch() or case in ("nothing left", "a size that depends on the data")


class Tagged(torch.Tensor):
    pass


INPUTS = {
    "on the meta device": lambda x: x.to("meta"),
    "sparse": lambda x: x.to_sparse(),
    "negated lazily": torch._neg_view,
    "of a subclass": lambda x: x.as_subclass(Tagged),
    "misaligned": lambda x: torch.frombuffer(bytearray(49), dtype=x.dtype, offset=1).view(3, 4).copy_(x),
    "broadcast": lambda x: x[0].expand(3, 4),
    "overlapping": lambda x: x.view(-1)[:6].unfold(0, 4, 1),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_an_unusual_input(kind, lowered):
    def function(x, w):
        return (x @ w).relu(), x + x

    x = INPUTS[kind](torch.randn(3, 4))
    w = torch.randn(4, 4, device=x.device)
    found, expected = compiled(function)(x, w), function(x, w)
    assert [*map(type, found)] == [*map(type, expected)]
    assert_close(found, expected)


def test_fake_tensors_reach_no_kernel(lowered):
    with FakeTensorMode():
        x = leaf(3, 4)
        (y := compiled(lambda x: (x + x).relu())(x)).sum().backward()
    assert y.shape == x.grad.shape == (3, 4)
    assert {"relu", "threshold_backward"} <= lowered.left_to_pytorch()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_an_accelerated_recurrent_layer_runs_between_graphs(kind, lowered):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.cell, self.head = nn.Conv1d(3, 8, 3), kind(8, 16, batch_first=True), nn.Linear(16, 4)

        def forward(self, x):
            features = self.conv(x).relu().transpose(1, 2)
            states, _ = self.cell(features)
            return self.head(states)

    plain, x = Tagger(), torch.randn(4, 3, 12)
    fast = compiled(ht.accelerate(copy.deepcopy(plain)))
    assert_same(*(results_of(model, [x], [*model.parameters()]) for model in (fast, plain)))
    assert {"convolution", kind.__name__} <= {entry.kind for entry in ht.report(fast) if entry.moved}


def test_pytorchs_own_error_reaches_the_user(lowered):
    with pytest.raises(IndexError, match="out of bounds"):
        compiled(lambda x, index: x.relu()[index].relu())(torch.randn(3), torch.tensor([3]))


def test_if_our_compiler_fails_pytorch_runs_the_graph_and_the_report_says_why(monkeypatch):
    def failing(graph, *args, program=calling.Program):
        if any(type(node.op).__name__ != "Foreign" for node in graph.nodes):
            raise ZeroDivisionError("on purpose")
        return program(graph, *args)

    torch.compiler.reset()
    monkeypatch.setattr(calling, "Program", failing)
    norms = nn.GroupNorm(1, 3), nn.ReLU(), nn.LayerNorm(8), nn.BatchNorm2d(3).eval(), nn.AdaptiveMaxPool2d(4)
    x = images().contiguous(memory_format=torch.channels_last).requires_grad_()
    fast = assert_agrees(nn.Sequential(*norms, Net()), x)
    assert all("on purpose" in entry.reason for entry in ht.report(fast))
    assert len(ht.report(fast)) > 20


# The report.


@torch.no_grad()
def test_the_report_tells_what_stayed_on_pytorch_and_why(lowered):
    fast = compiled(nn.Sequential(nn.Conv2d(3, 4, 1), nn.AvgPool2d(2, divisor_override=3), nn.LogSigmoid()))
    other = compiled(Net().eval())
    for model in fast, other:
        model(images())
    assert [entry[1:] for entry in ht.report(fast)] == [
        ("convolution", True, None),
        ("avg_pool2d", False, "it has a divisor_override"),
        ("log_sigmoid_forward", False, "hotloop has no kernel for it"),
    ]
    assert repr(ht.report(fast)).endswith("1 of 3 operators ran on hotloop's kernels")
    assert all(entry.moved for entry in ht.report(other))
    assert {entry[1:] for entry in (*ht.report(fast), *ht.report(other))} <= {entry[1:] for entry in ht.report()}
