"""Options that change in mid-run are seen or refused, and the optimisers then still follow PyTorch."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
import torch

from hotloop import optim

PEERS = {
    "Adam": torch.optim.Adam,
    "AdaMax": torch.optim.Adamax,
    "Nadam": torch.optim.NAdam,
    "SGD": torch.optim.SGD,
    "AdaGrad": torch.optim.Adagrad,
    "RMSProp": torch.optim.RMSprop,
    "AdaDelta": torch.optim.Adadelta,
}
BETAS = [{"betas": (0.5, 0.9)}, {"lr": 0.2, "weight_decay": 0.1}, {"betas": (0.95, 0.7), "eps": 0.01, "maximize": True}]
# Each run has a class, its first options, and the changes that are made before every second step.
RUNS = [
    ("Nadam", {}, BETAS),
    ("Nadam", {}, [{"momentum_decay": 0.5}, {"betas": (0.0, 0.9)}, {"betas": (0.9, 0.9)}]),
    ("SGD", {"dampening": 0.5}, [{"momentum": 0.9}, {"momentum": 0.0}, {"momentum": 0.5}]),
    ("SGD", {}, [{"lr": 0.2}, {"momentum": 0.9, "dampening": 0.3}, {"dampening": 0.0, "nesterov": True}]),
    ("SGD", {"momentum": 0.9, "nesterov": True}, [{"momentum": 0.0}, {"momentum": 0.5, "dampening": 0.2}]),
    ("Adam", {"amsgrad": True}, [*BETAS, {"amsgrad": False, "decoupled_weight_decay": True}]),
    ("AdaMax", {}, BETAS),
    ("AdaGrad", {}, [{"lr_decay": 0.3}, {"eps": 0.1, "weight_decay": 0.1}]),
    ("RMSProp", {"momentum": 0.5, "centered": True}, [{"alpha": 0.5}, {"momentum": 0.0}, {"momentum": 0.9}]),
    ("AdaDelta", {}, [{"rho": 0.5}, {"eps": 0.1, "lr": 2.0}]),
]


@pytest.fixture
def torch_in_float64():
    """PyTorch keeps Nadam's product of momenta in its default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def by_file(opt, peer, folder):
    opt.save(folder / "state")
    fresh = type(opt)(opt.parameters())
    fresh.load(folder / "state")
    return fresh


def from_pytorch(opt, peer, folder):
    fresh = type(opt)(opt.parameters())
    fresh.load_state_dict(peer.state_dict())
    return fresh


def to_pytorch(opt, peer, folder):
    if opt.iteration > 3:  # PyTorch's Adagrad needs a state for every parameter
        peer.load_state_dict(opt.state_dict(torch.from_numpy))
    return opt


HANDOVERS = {
    "unbroken": lambda opt, *_: opt,
    "pickle": lambda opt, *_: pickle.loads(pickle.dumps(opt)),
    "file": by_file,
    "from PyTorch": from_pytorch,
    "to PyTorch": to_pytorch,
}


@pytest.mark.usefixtures("torch_in_float64")
@pytest.mark.parametrize("handover", HANDOVERS.values(), ids=HANDOVERS)
@pytest.mark.parametrize(("kind", "options", "changes"), RUNS)
def test_optimisers_follow_pytorch_when_their_options_change(kind, options, changes, handover, tmp_path):
    rng = np.random.default_rng(0)
    tensors = [torch.from_numpy(rng.standard_normal(5)) for _ in range(3)]
    opt = getattr(optim, kind)([optim.Parameter(tensor.numpy().copy()) for tensor in tensors], lr=0.1, **options)
    peer = PEERS[kind](tensors, lr=0.1, **options)
    skipped = {1: (2, 4), 2: (0, 1, 5)}  # so parameters with equal step counts have met different options
    for step in range(2 * len(changes) + 4):
        if step % 2 == 0 and 0 < step // 2 <= len(changes):
            for each in opt, peer:
                each.param_groups[0].update(changes[step // 2 - 1])
        opt = handover(opt, peer, tmp_path)
        for number, (param, tensor) in enumerate(zip(opt.parameters(), tensors, strict=True)):
            param.grad = None if step in skipped.get(number, ()) else rng.standard_normal(5)
            tensor.grad = None if param.grad is None else torch.tensor(param.grad)
        opt.step()
        peer.step()
        for param, tensor in zip(opt.parameters(), tensors, strict=True):
            np.testing.assert_allclose(param.data, tensor.numpy(), rtol=1e-12, atol=1e-13)


def test_only_the_first_step_with_momentum_is_undamped_also_after_a_refused_one():
    param, other = optim.Parameter(np.zeros(1), np.ones(1)), optim.Parameter(np.zeros(1))
    opt = optim.SGD([param, other], lr=1.0, dampening=0.75)
    opt.step()
    opt.param_groups[0]["momentum"], other.grad = 0.5, np.ones(2)
    with pytest.raises(ValueError, match="grad must have shape"):
        opt.step()
    other.grad = None
    opt.step()
    opt.step()
    assert param.data == -(1 + 1 + (0.5 + 0.25))


def test_a_list_of_betas_and_a_schedules_milestones_are_read_at_each_step():
    @dataclasses.dataclass(frozen=True)
    class Halving(optim.schedules.Schedule):
        milestones: list

        def at(self, i):
            return 0.1 / 2 ** sum(i >= milestone for milestone in self.milestones)

    betas, milestones = [0.9, 0.999], []
    edited = optim.Nadam([optim.Parameter(np.zeros(1), np.ones(1))], lr=Halving(milestones), betas=betas)
    assigned = optim.Nadam([optim.Parameter(np.zeros(1), np.ones(1))], lr=0.1)
    for step in range(6):
        if step == 3:
            betas[0] = 0.5
            milestones.append(3)
            assigned.param_groups[0].update(betas=(0.5, 0.999), lr=0.05)
        edited.step()
        assigned.step()
    assert edited.parameters()[0].data == assigned.parameters()[0].data


def test_changes_that_would_go_unseen_are_refused():
    betas = [0.8, 0.9]
    made = optim.Updater("Adam", betas=betas)
    betas[0] = 0.1
    for updater in made, copy.deepcopy(made), pickle.loads(pickle.dumps(made)):
        assert updater.options == {"betas": (0.8, 0.9)}
        with pytest.raises(TypeError):
            updater.options["lr"] = 0.5
        with pytest.raises(AttributeError, match="kind cannot be changed"):
            updater.kind = "SGD"
    with pytest.raises(AttributeError, match=r"set param_groups\[i\]\['lr'\]"):
        optim.Adam([optim.Parameter(np.zeros(1))]).lr = 0.5
