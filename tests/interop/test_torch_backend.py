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
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint
from torch_twins import needs_torchscript

from hotloop.interop import torch as ht
from hotloop.interop.torch.backend import calling, model_guards
from hotloop.kernels.core.plan import plans
from hotloop.kernels.graph.compile import Program
from hotloop.kernels.graph.freezing import PackedForms

FREEZING = {"freezing": True}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Linear(8, 4)
        self.norm.running_mean.normal_()

    def forward(self, x):
        return self.head(F.max_pool2d(self.norm(self.conv(x)).relu(), 2).mean((2, 3)))


def images(batch=2, height=6, width=8):
    return torch.randn(batch, 3, height, width)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def compiled(model, **options):
    return torch.compile(model, backend="hotloop", **options)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


# Weights.


def test_training_follows_eager_pytorch(lowered):
    plain = Net()
    twin, batches = copy.deepcopy(plain), [images() for _ in range(3)]
    for model in plain, compiled(twin, options=FREEZING):  # which applies only to inference
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for x in batches:
            optimiser.zero_grad()
            model(x).sum().backward()
            optimiser.step()
    assert_close(twin.state_dict(), plain.state_dict())
    assert len(lowered) == 2
    assert not lowered.left_to_pytorch()


@torch.no_grad()
def test_by_default_a_write_through_data_is_seen(lowered):
    fast, x = compiled(model := Net().eval()), images()
    for tensor in model.conv.weight, model.norm.running_mean, model.head.weight:
        before = fast(x)
        tensor.data.mul_(-2)
        assert_close(fast(x), model(x))
        assert not torch.allclose(fast(x), before)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_freezing_keeps_models_apart_and_sees_new_weights(mode, lowered):
    models, x = [Net().eval() for _ in range(2)], images()
    fast = [compiled(model, options=FREEZING) for model in models]
    for change in range(3):
        with mode():
            for model, frozen in zip(models, fast, strict=True):
                assert_close(frozen(x), model(x))
        models[0].load_state_dict(Net().state_dict(), assign=change == 1)
    assert len(lowered) == 1


@torch.no_grad()
def test_freezing_takes_one_snapshot_for_all_sizes_and_drops_it_with_the_model(lowered):
    def packed():
        gc.collect()
        return sum(type(thing) is PackedForms for thing in gc.get_objects())

    before, fast = packed(), compiled(model := Net().eval(), options=FREEZING, dynamic=True)
    for x in images(2), images(4, 10):
        expected = model(x)
        assert_close(fast(x), expected)
    assert packed() == before + 2
    model.conv.weight.data.zero_()
    assert_close(fast(x), expected)
    memory = weakref.ref(model.conv.weight.untyped_storage())
    del model, fast
    assert packed() == before
    assert memory() is None


@torch.no_grad()
def test_a_snapshot_keeps_only_packed_forms_and_never_mixes_old_weights_with_new(lowered):
    model, before = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.Conv2d(64, 64, 1)), kept_bytes()
    tiny, other, large = (torch.randn(batch, 64, n, n) for batch, n in [(4, 2), (5, 2), (4, 24)])
    fast, expected = compiled(model, options=FREEZING, dynamic=True), model(other)
    assert_close(fast(tiny), model(tiny))
    assert kept_bytes() - before < 1.01 * sum(weight.nbytes for weight in model.parameters())
    for weight in model.parameters():
        weight.data.mul_(2)
    assert_close(fast(other), expected)
    for x in large, tiny:  # large images need Winograd's form, for which the weights are read again
        assert_close(fast(x), model(x))


@torch.no_grad()
def test_a_graph_runs_on_pytorch_if_its_snapshot_cannot_be_planned(monkeypatch):
    def fail(*_):
        raise NotImplementedError("no such kernel")

    torch.compiler.reset()
    monkeypatch.setattr(Program, "_derived", fail)
    fast, x = compiled(model := Net().eval(), options=FREEZING), images()
    assert_close(fast(x), model(x))
    assert "no such kernel" in str(ht.report(fast))


def test_a_snapshot_is_taken_again_after_a_fused_optimisers_step(lowered):
    fast, x = compiled(model := Net(), options=FREEZING), images()
    optimiser = torch.optim.Adam(model.parameters(), 0.1, fused=True)
    for _ in range(2):
        model.train()(x).sum().backward()
        optimiser.step()
        with torch.no_grad():
            assert_close(fast.eval()(x), model(x))


class Tagger(nn.Module):
    """Its input does not tell which dtype its weights have."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.LeakyReLU(0.1), nn.Dropout(1.0))
        self.scale, self.shifts = 2.0, [1.0]
        self.register_buffer("seen", torch.zeros(1))

    def forward(self, tokens):
        return self.layers(tokens) * self.scale + self.shifts[0] + len(self.seen)


CHANGES = {
    "attribute": lambda model: setattr(model.layers[2], "negative_slope", 0.5),
    "list": lambda model: model.shifts.insert(0, 5.0),
    "mode": lambda model: model.train(),
    "submodule": lambda model: model.layers.append(nn.Tanh()),
    "method": lambda model: setattr(model.layers[2], "forward", torch.tanh),
    "class": lambda model: setattr(model.layers[2], "__class__", nn.Tanh),
    "weight": lambda model: setattr(model.layers[1], "bias", None),
    "dtype": lambda model: model.double(),
    "shape": lambda model: model.seen.resize_(2),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_frozen_model_skips_its_guards_only_until_it_changes(change, lowered, monkeypatch):
    monkeypatch.setattr(model_guards, "_appearances", appearances := {})
    fast, tokens = compiled(model := Tagger().eval(), options=FREEZING), torch.arange(9)
    before = [fast(tokens) for _ in range(2)]
    assert [appearance.is_current() for appearance in appearances.values()] == [True]
    CHANGES[change](model)
    assert_close(fast(tokens), model(tokens))
    assert not torch.equal(model(tokens), before[1])


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@torch.no_grad()
def test_a_frozen_model_may_have_scripted_parts_and_attributes_that_hide_its_methods(lowered):
    model, tokens = Tagger().eval(), torch.arange(9)
    model.scripted, model.traced = torch.jit.script(nn.Linear(4, 4)), torch.jit.trace(nn.Linear(4, 4), torch.ones(4))
    model.modules, model.parameters = [*model.layers], {"rate": 0.1}
    fast = compiled(model, options=FREEZING)
    for _ in range(2):
        assert_close(fast(tokens), model(tokens))


@torch.no_grad()
def test_a_frozen_model_that_refers_to_itself_is_freed(lowered):
    model = Tagger().eval()
    model.layers[1].owners = [model]
    for _ in range(2):
        compiled(model, options=FREEZING)(torch.arange(9))
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("freezing", [False, True])
@torch.no_grad()
def test_weights_may_get_another_layout(freezing, lowered):
    fast = compiled(model := Net().eval(), options={"freezing": freezing}, dynamic=True)
    for batch, memory_format in enumerate([torch.contiguous_format, torch.channels_last] * 2, 4):
        model.to(memory_format=memory_format)
        for x in images(4), images(batch):
            assert_close(fast(x), model(x))
    assert not lowered.left_to_pytorch()


@torch.no_grad()
def test_a_frozen_weight_with_gaps_may_get_another_layout(lowered):
    model, x = nn.Conv2d(3, 8, 3), images()
    model.weight = nn.Parameter(torch.randn(8, 3, 3, 6)[..., ::2])
    fast = compiled(model, options=FREEZING)
    fast(x)
    model.to(memory_format=torch.channels_last)
    assert_close(fast(x), model(x))


@pytest.mark.parametrize("change", [{"dtype": torch.float16}, {"device": "meta"}], ids=["dtype", "device"])
@torch.no_grad()
def test_weights_that_no_longer_suit_the_input_are_not_read(change, lowered):
    fast, x = compiled(model := Net().eval()), images()
    fast(x)
    model.to(**change)
    with pytest.raises(RuntimeError):
        fast(x)


@torch.inference_mode()
def test_a_model_that_was_made_in_inference_mode_can_be_frozen(lowered):
    model, x = Net().eval(), images()
    assert_close(compiled(model, options=FREEZING)(x), model(x))


class OfWeights(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        return self.function(x, self.weight)


@torch.no_grad()
def test_a_user_who_changes_a_result_does_not_change_the_snapshot(lowered):
    model, x = OfWeights(lambda x, w: (x @ w, w.relu(), w.relu().t(), w.sin()[1], w.clone())), torch.randn(2, 4)
    fast = assert_agrees(model, x, options=FREEZING)
    for result in fast(x):
        result.zero_()
    assert_close(fast(x), model(x))


@torch.no_grad()
def test_a_long_computation_on_weights_alone_is_frozen(lowered):
    def function(x, w):
        y = w
        for _ in range(40):
            y = torch.cat([y[2:], y[:2]])
        return x @ y

    assert_agrees(OfWeights(function), torch.randn(2, 4), options=FREEZING)
    assert lowered.passes() == {"Matmul": 1}


@pytest.mark.parametrize("options", [{"freeze": True}, {"freezing": "yes"}])
def test_a_wrong_option_is_named(options, lowered):
    with pytest.raises(Exception, match="options must be"):
        compiled(torch.relu, options=options)(images())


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
