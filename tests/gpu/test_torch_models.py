"""Whole models on a GPU, where `accelerate`, `enabled` and our back end leave PyTorch's operators to PyTorch.

Without a GPU, the same tests run on meta tensors, which take the same paths but have no values to compare.
"""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_twins import at_any_size, everywhere, network, run  # noqa: F401

from hotloop.interop import torch as ht
from hotloop.interop.torch.backend import compile_graph  # its name is known only where hotloop is installed

pytestmark = pytest.mark.usefixtures("at_any_size")


@pytest.fixture
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    yield "cuda" if request.config.getoption("gpu") == "real" else "meta"
    torch.compiler.reset()


class Mixed(nn.Module):
    """It calls each kind of operator that would move on the CPU."""

    def __init__(self, is_recurrent=True):
        super().__init__()
        self.images, self.recurrent = network(), nn.LSTM(3, 4) if is_recurrent else None

    def forward(self, x):
        y = self.images(x)[None]
        y = y if self.recurrent is None else self.recurrent(y)[0]
        y = F.scaled_dot_product_attention(y, y, y)
        return y, F.huber_loss(y, torch.ones_like(y))


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)  # cuDNN and Inductor may add in another order


@pytest.mark.parametrize("way", ["accelerate", "enabled", "enable"])
def test_operators_stay_with_pytorch(way, device):
    model, x = Mixed().to(device), torch.randn(4, 3, 8, 8, device=device, requires_grad=True)
    expected = run(copy.deepcopy(model), x)
    with {"accelerate": contextlib.nullcontext, "enabled": ht.enabled, "enable": everywhere}[way]():
        assert_close(run(ht.accelerate(model) if way == "accelerate" else model, x), expected)
    if way == "accelerate":
        reasons = {entry.reason for entry in ht.report(model) if entry.kind in ("Mixed", "Conv2d", "LSTM")}
        assert reasons == {f"it is on {device}, not the CPU"}


@pytest.mark.parametrize("mode", ["training", "freezing"])
def test_our_back_end_leaves_the_graph_to_pytorch(mode, device):
    model, x = Mixed(is_recurrent=False).to(device).train(mode == "training"), torch.randn(4, 3, 8, 8, device=device)
    twin, options = copy.deepcopy(model), {"freezing": mode == "freezing"}
    compiled = torch.compile(twin, backend=compile_graph, fullgraph=True, options=options)
    with torch.set_grad_enabled(mode == "training"):
        for given in x, x + 1:
            assert_close(*(run(module, given) if mode == "training" else module(given) for module in (compiled, model)))
    assert_close(twin.state_dict(), model.state_dict())
    assert {entry.reason for entry in ht.report(compiled) if entry.kind == "convolution"} == {
        "its result is no ordinary tensor on the CPU"
    }


@pytest.mark.parametrize("backend", ["ours", "inductor", "inductor with CUDA graphs"])
def test_our_functions_run_within_a_compiled_graph(backend, device):
    if device != "cuda":
        if backend != "ours":
            pytest.skip("needs PyTorch on a GPU")
        device = "cpu"  # since our operators need values

    def results(linear, huber_loss, x, w):
        loss = huber_loss(y := linear(x.cos(), w).sin(), torch.ones_like(y))
        return loss, y

    settings = {"ours": {"backend": compile_graph}, "inductor": {}}.get(backend, {"mode": "reduce-overhead"})
    compiled = torch.compile(results, fullgraph=True, **settings)
    for _ in range(4):  # a CUDA graph is warmed up, recorded, and then replayed
        torch.compiler.cudagraph_mark_step_begin()
        inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in ((3, 5), (4, 5))]
        found, expected = compiled(ht.linear, ht.huber_loss, *inputs), results(F.linear, F.huber_loss, *inputs)
        assert_close(*((*made, *torch.autograd.grad(made[0], inputs)) for made in (found, expected)))
