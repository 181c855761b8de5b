"""Our optimisers as PyTorch's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from hotloop.interop import torch as ht


def train(model, optimizer, steps):
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.linspace(-1, 1, 54, dtype=torch.float64).view(2, 3, 3, 3)).sin().sum().backward()
        optimizer.step()
        schedule.step()


def pair(**options):
    torch.manual_seed(0)
    model = nn.Conv2d(3, 4, 2).double().to(memory_format=torch.channels_last)
    models = model, copy.deepcopy(model)
    groups = ([{"params": [model.weight]}, {"params": [model.bias], "lr": 0.3}] for model in models)
    return models, [
        kind(group, 0.1, **options) for kind, group in zip((ht.Adam, torch.optim.Adam), groups, strict=True)
    ]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay": 0.1, "amsgrad": True},
        {"weight_decay": 0.1, "decoupled_weight_decay": True, "maximize": True},
    ],
)
def test_adam_is_pytorchs_and_each_goes_on_from_the_others_state(options):
    models, optimizers = pair(**options)
    for _ in range(2):
        for model, optimizer in zip(models, optimizers, strict=True):
            train(model, optimizer, 4)
        torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=1e-12)
        states = [copy.deepcopy(optimizer.state_dict()) for optimizer in optimizers]
        for optimizer, state in zip(optimizers, reversed(states), strict=True):
            optimizer.load_state_dict(state)


def test_a_copy_goes_on_alone_and_a_moved_parameter_is_followed():
    (model, _), (optimizer, _) = pair()
    train(model, optimizer, 2)
    other, other_optimizer = copy.deepcopy((model, optimizer))
    model.weight.data = model.weight.data.clone()
    train(model, optimizer, 2)
    train(other, other_optimizer, 2)
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", [ht.Adam, ht.ProximalGradientDescent])
def test_a_step_bumps_the_versions(kind):
    weight = nn.Parameter(torch.ones(3))
    (loss := (weight * weight).sum()).backward(retain_graph=True)
    assert kind([weight]).step(lambda: 7) == 7
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("sparse", [True, False])
def test_the_proximal_step_of_an_embedding(sparse):
    table = nn.Embedding(6, 4, sparse=sparse)
    expected, rows = table.weight.detach().clone(), [1, 4] if sparse else slice(None)
    table(torch.tensor([[4, 1], [4, 4]])).sin().sum().backward()
    expected[rows] = F.softshrink((expected - 0.1 * table.weight.grad.to_dense())[rows], 0.1 * 2) / (1 + 0.1 * 3)
    ht.ProximalGradientDescent(table.parameters(), 0.1, l1=2, l2=3).step()
    torch.testing.assert_close(table.weight.detach(), expected)


@pytest.mark.parametrize(("kind", "sparse"), [(ht.Adam, False), (ht.ProximalGradientDescent, True)])
def test_a_16_bit_gradient_gives_the_step_of_the_widened_one(kind, sparse):
    narrow, wide = (nn.Parameter(torch.linspace(-1, 1, 60).view(6, 10)) for _ in range(2))
    narrow.grad_dtype = torch.bfloat16
    optimizer = kind([narrow, wide], 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        F.embedding(torch.tensor([4, 1, 4, 4]), narrow, sparse=sparse).sin().sum().backward()
        assert narrow.grad.dtype == torch.bfloat16
        wide.grad = narrow.grad.float()
        optimizer.step()
    assert torch.equal(narrow, wide)
    assert all(value.dtype == torch.float32 for value in optimizer.state[narrow].values())


def test_mistakes_are_refused_before_any_write():
    good, bad = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2, dtype=torch.float16))
    with pytest.raises(ValueError, match="lr must be"):
        ht.Adam([good], lr=-1)
    (good.sum() + bad.sum()).backward()
    with pytest.raises(TypeError, match=r"must be float32 or float64, got torch\.float16"):
        ht.Adam([good, bad]).step()
    assert good.tolist() == [1, 1]


def test_adamw_is_pytorchs():
    models, _ = pair()
    for model, kind in zip(models, (ht.AdamW, torch.optim.AdamW), strict=True):
        train(model, optimizer := kind(model.parameters(), 0.1), 4)
        assert optimizer.defaults == torch.optim.AdamW(model.parameters(), 0.1).defaults
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=1e-12)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kinds", [(ht.Adam, torch.optim.Adam), (torch.optim.AdamW, ht.AdamW)], ids=["from", "to"])
def test_a_distributed_checkpoint_passes_between_ours_and_pytorchs(kinds, tmp_path):
    models, _ = pair()
    runs = [(model, kind(model.parameters(), 0.1)) for model, kind in zip(models, kinds, strict=True)]
    train(*runs[0], 3)
    saved, blank = (dict(zip(["model", "optimiser"], get_state_dict(*run), strict=True)) for run in runs)
    checkpoint.save(saved, checkpoint_id=tmp_path)
    checkpoint.load(blank, checkpoint_id=tmp_path)
    set_state_dict(*runs[1], model_state_dict=blank["model"], optim_state_dict=blank["optimiser"])
    for run in runs:
        train(*run, 3)
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=1e-12)
