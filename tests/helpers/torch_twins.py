"""Comparing a PyTorch module with its accelerated twin."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from hotloop.interop import torch as ht
from hotloop.interop.torch import accelerate, payoff, report, restore

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")


@pytest.fixture
def at_any_size(monkeypatch):
    """Moves operators even where PyTorch's kernel is faster, so that tests can be small."""
    rules = (
        "product",
        "convolution",
        "group_norm",
        "pool",
        "huber_loss",
        "recurrent_cell",
        "recurrent_layer",
        "attention",
    )
    for rule in rules:
        monkeypatch.setattr(payoff, rule, lambda *_: True)
    monkeypatch.setattr(payoff, "batch_norm", lambda _, is_training: is_training)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def run(module, *inputs, **options):
    """Its results and all gradients."""
    torch.manual_seed(1)
    results = [t for t in tree_leaves(module(*inputs, **options)) if t is not None and t.is_floating_point()]
    leaves = [t for t in (*tree_leaves(inputs), *module.parameters()) if t is not None and t.requires_grad]
    return results, torch.autograd.grad(sum(t.sin().sum() for t in results), leaves)


def strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def assert_same(module, *inputs, moved=True, **options):
    fast = accelerate(copy.deepcopy(module))
    ours, theirs = run(fast, *inputs, **options), run(module, *inputs, **options)
    assert report(fast)[0].moved == moved, report(fast)
    tolerance = 1e-11 if ours[0][0].dtype == torch.float64 else 2e-4
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(fast.state_dict(), module.state_dict())
    assert [*map(strides, ours[0])] == [*map(strides, theirs[0])]


def assert_same_loss_curves(make, x, labels):
    """A model learns the same with and without us, by an optimiser that was made before `accelerate`."""
    curves = []
    for change in accelerate, restore:
        torch.manual_seed(2)
        model, curve = make().double(), []
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        change(model)
        for _ in range(40):
            optimizer.zero_grad()
            (loss := nn.functional.huber_loss(model(x), labels)).backward()
            optimizer.step()
            curve.append(loss.item())
        curves.append(curve)
        assert any(row.moved for row in report(model)) == (change is accelerate)
    assert curves[0][-1] < curves[0][0] / 2
    assert curves[0] == pytest.approx(curves[1], rel=1e-6)


def is_ours(tensor):
    """Whether the last operator that made a tensor was one of ours."""
    return "Hotloop" in tensor.grad_fn.name()


def network():
    """For inputs of the shape (N, 3, 8, 8)."""
    images = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    return nn.Sequential(
        *images, nn.Flatten(2), nn.Conv1d(16, 4, 3), nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(56, 3)
    )


def twins(model):
    """An accelerated copy of a model, and the model."""
    return accelerate(copy.deepcopy(model)), model


@contextlib.contextmanager
def everywhere():
    """Within a `with`, our kernels are enabled for all threads."""
    ht.enable()
    try:
        yield
    finally:
        ht.disable()
