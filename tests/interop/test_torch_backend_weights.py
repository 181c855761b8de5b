"""The back end sees changes to a model and its weights, also if they are frozen."""

# ruff: noqa: F811

import copy
import gc
import weakref

import pytest
import torch
from compiled_graphs import assert_agrees, assert_same, kept_bytes, lowered, results_of, stages  # noqa: F401
from small_cnn import Net, assert_close, compiled, images
from torch import nn
from torch_twins import needs_torchscript

from hotloop.interop import torch as ht
from hotloop.interop.torch.backend import model_guards
from hotloop.kernels.graph.compile import Program
from hotloop.kernels.graph.freezing import PackedForms

FREEZING = {"freezing": True}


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
