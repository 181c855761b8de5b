"""What optimisers share: groups, changing gradients and refusals. tests/kernels/test_update.py has the arithmetic."""

import copy
import pickle
import weakref

import numpy as np
import pytest
import torch
from support import planned_steps

from hotloop import optim
from hotloop.kernels import RowSparse
from hotloop.optim import Adam, Parameter


def ones(*shape):
    return Parameter(np.ones(shape), np.ones(shape))


@pytest.mark.parametrize(
    ("options", "second", "expected"),
    [
        ({}, 0, 0.815267457001),
        ({}, None, 0.873366297371),
        ({"amsgrad": True}, 0, 0.815300968292),
        ({"weight_decay": 0.1}, 0, 0.797087902954),
        ({"weight_decay": 0.1, "maximize": True}, 0, 1.158309376079),
        ({"weight_decay": 0.1, "decoupled_weight_decay": True}, 0, 0.788226515225),
        ({"eps": 0.1}, 0, 0.835040618026),
    ],
)
def test_known_values(options, second, expected):
    opt = Adam([param := ones()], lr=0.1, **options)
    for grad in 1, second, -0.5:
        param.grad = None if grad is None else np.array(float(grad))
        opt.step()
    assert param.data == pytest.approx(expected, abs=1e-12)
    assert opt.state[param]["step"] == 2 + (second is not None)


def test_groups():
    a, b, c, d = (ones(2) for _ in range(4))
    opt = Adam([{"params": [a], "name": "first"}, {"params": []}], lr=0.1)
    opt.add_param_group({"params": b, "lr": 0.5})
    opt.add_parameters([c, d])
    d.grad = None
    assert (opt.parameters(), opt.size(), opt.defaults["lr"]) == ([a, c, d, b], 4, 0.1)
    assert [group["lr"] for group in opt.param_groups] == [0.1, 0.1, 0.5]
    assert opt.step() is None
    np.testing.assert_allclose([p.data[0] for p in (a, b, c, d)], [0.9, 0.5, 0.9, 1])
    assert d not in opt.state


def test_the_closure_runs_once_before_the_update():
    opt, seen = Adam([param := Parameter(np.ones(1))], lr=0.5), []

    def closure():
        seen.append(param.data.item())
        param.grad = np.ones(1)
        return "loss"

    assert (opt.step(closure), seen, param.data.round(6)) == ("loss", [1], 0.5)


CHANGES = {
    "nothing": lambda opt, p: None,
    "data": lambda opt, p: setattr(p, "data", p.data * 2),
    "data's order": lambda opt, p: setattr(p, "data", p.data.T.copy().T),
    "data to a tensor": lambda opt, p: setattr(p, "data", torch.tensor(p.data)),
    "grad": lambda opt, p: setattr(p, "grad", -p.grad[::-1]),
    "grad's values": lambda opt, p: p.grad.fill(-3),
    "grad to data": lambda opt, p: setattr(p, "grad", p.data[::-1]),
    "grad to None": lambda opt, p: setattr(p, "grad", None),
    "a moment": lambda opt, p: opt.state[p].update(exp_avg=np.full((2, 3), 7.0)),
    "the step": lambda opt, p: opt.state[p].update(step=50),
    "the state": lambda opt, p: opt.state.clear(),
    "the rate": lambda opt, p: opt.param_groups[0].update(lr=0.7),
    "amsgrad": lambda opt, p: opt.param_groups[0].update(amsgrad=True),
    "the list": lambda opt, p: opt.param_groups[0]["params"].pop(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_change_between_steps_is_noticed_as_by_a_copy_that_remembers_nothing(change, duplicate):
    param = Parameter(*np.random.default_rng(0).standard_normal((2, 2, 3)))
    opt = Adam([ones(1), param], lr=0.1)
    for _ in range(3):
        opt.step()
    CHANGES[change](opt, param)
    twin, other = duplicate((opt, param))
    for optimizer in opt, twin:
        optimizer.step()
    assert np.array_equal(param.data, other.data)
    assert opt.state.get(param, {}).get("step") == twin.state.get(other, {}).get("step")


def test_zero_grad():
    dense, sparse = ones(2), Parameter(np.ones(2), RowSparse([1], np.ones(1), (2,)))
    opt = optim.SGD([dense, sparse])
    opt.step()
    opt.zero_grad(set_to_none=False)
    assert dense.grad.tolist() == sparse.grad.to_dense().tolist() == [0, 0]
    old = weakref.ref(dense.grad)
    opt.zero_grad()
    assert dense.grad is sparse.grad is old() is None


def test_many_tensors_and_groups_take_one_launch():
    opt = Adam([{"params": [ones(5) for _ in range(20)], "amsgrad": flag} for flag in (False, True)])
    assert [kernel.name for kernel, _, _ in planned_steps(opt.step)] == ["update_update_all"]
    assert all((param.data < 1).all() for param in opt.parameters())


def test_late_moments_are_zero_rather_than_subnormal():
    opt = Adam([param := Parameter(np.ones(20, np.float32), np.ones(20, np.float32))])
    for _ in range(1000):
        opt.step()
        param.grad.fill(0)
    assert not opt.state[param]["exp_avg"].any()
    assert np.float32(1e-30) * np.float32(1e-10) > 0


def spoilt_indices():
    grad = RowSparse([1], np.ones(1), (2,))
    grad.indices[0] = 2
    return grad


@pytest.mark.parametrize(
    ("error", "message", "spoil"),
    [
        (
            ValueError,
            r"\[0\]\['params'\]\[1\]: grad must have shape \(2,\), got \(3,\)",
            lambda o, p: setattr(p, "grad", np.ones(3)),
        ),
        (TypeError, "grad must be float64", lambda o, p: setattr(p, "grad", np.ones(2, np.float32))),
        (ValueError, r"indices must be in \[0, 2\)", lambda o, p: setattr(p, "grad", spoilt_indices())),
        (ValueError, "grad must have shape", lambda o, p: setattr(p, "grad", RowSparse([2], np.ones(1), (3,)))),
        (ValueError, "data must be writeable", lambda o, p: p.data.setflags(write=False)),
        (
            ValueError,
            "the state's sum must have shape",
            lambda o, p: vars(o).update(state={**o.state, p: {"sum": np.ones(3)}}),
        ),
        (ValueError, "parameters must not share memory", lambda o, p: setattr(p, "data", o.parameters()[0].data[::-1])),
        (ValueError, "each parameter once", lambda o, p: o.param_groups[0]["params"].append(p)),
        (ValueError, "lr must be in", lambda o, p: o.param_groups[0].update(lr=-1)),
    ],
)
@pytest.mark.parametrize("steps", [0, 2])
def test_a_bad_step_changes_nothing(error, message, spoil, steps):
    opt = optim.AdaGrad([good := ones(2), bad := ones(2)])
    for _ in range(steps):
        opt.step()
    before = good.data.copy()
    spoil(opt, bad)
    with pytest.raises(error, match=message):
        opt.step()
    assert (good.data == before).all()
    assert opt.state.get(good, {"step": 0})["step"] == opt.iteration == steps


P = Parameter(np.ones(2), RowSparse([0], np.ones(1), (2,)))


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "at least one parameter", lambda: Adam([])),
        (TypeError, "params must be an ordered collection", lambda: Adam(P)),
        (TypeError, "params must be an ordered collection", lambda: Adam([{"params": {P}}])),
        (TypeError, r"params\[0\] must be an optim.Parameter", lambda: Adam([np.ones(2)])),
        (ValueError, "must be new", lambda: Adam([{"params": [P]}, {"params": P}])),
        (ValueError, "must be new", lambda: Adam([P]).add_parameters([P])),
        (ValueError, "lr must be in", lambda: Adam([{"params": [P], "lr": -1}])),
        (ValueError, "eps must be in", lambda: Adam([P], eps=float("nan"))),
        (ValueError, r"betas\[0\] must be in", lambda: Adam([P]).add_param_group({"params": [], "betas": (1, 0)})),
        (TypeError, "amsgrad must be True or False", lambda: Adam([P], amsgrad="no")),
        (TypeError, "closure must be a function", lambda: Adam([P]).step(3)),
        (TypeError, "grad must be dense for Adam", lambda: Adam([P]).step()),
        (TypeError, "grad must be dense for SGD", lambda: optim.SGD([P], momentum=0.9).step()),
        (ValueError, "nesterov needs a momentum", lambda: optim.SGD([P], nesterov=True)),
        (ValueError, "lr must be positive", lambda: optim.FTRL([P], lr=0)),
        (ValueError, "lr_power must be 0 or negative", lambda: optim.FTRL([P], lr_power=0.5)),
        (ValueError, "l1 must be in", lambda: optim.ProximalGradientDescent([P], l1=-1)),
        (ValueError, r"rho must be in \[0, 1\]", lambda: optim.AdaDelta([P], rho=2)),
        (TypeError, "data must be float32 or float64", lambda: Parameter(np.arange(3))),
    ],
)
def test_is_refused(error, message, call):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("role", ["data", "exp_avg"])
def test_a_tensor_that_moves_its_memory_is_followed(role):
    tensor = torch.zeros(1000, dtype=torch.float64)
    opt = Adam([param := Parameter(tensor if role == "data" else np.zeros(1000), np.ones(1000))], lr=0.1)
    opt.state[param] = {} if role == "data" else {"exp_avg": tensor}
    for _ in range(2):
        opt.step()
    tensor.share_memory_()
    opt.step()
    np.testing.assert_allclose(tensor, -0.3 if role == "data" else 1 - 0.9**3)


def test_an_array_in_use_cannot_be_resized():
    opt = Adam([param := ones(4)])
    opt.step()
    for array in param.data, param.grad:
        with pytest.raises(ValueError, match="cannot resize"):
            array.resize(1000, refcheck=False)


def test_gradients_that_cannot_be_written_are_replaced_by_zeros():
    scalar, spread = Parameter(np.ones(()), 2 * np.ones(())), Parameter(np.ones(3), np.broadcast_to(1.0, 3))
    Adam([scalar, spread]).zero_grad(set_to_none=False)
    assert (scalar.grad.tolist(), spread.grad.tolist()) == (0, [0, 0, 0])


def test_16_bit_gradients_are_zeroed_in_their_dtype_and_refused_for_other_parameters():
    opt = Adam([good := Parameter(np.ones(2, np.float32), grad := np.ones(2, np.float16)), bad := ones(2)])
    bad.grad = grad
    with pytest.raises(TypeError, match=r"\[1\]: grad must be float64 like the other arrays, got float16"):
        opt.step()
    assert (good.data.tolist(), opt.state) == ([1, 1], {})
    with pytest.raises(TypeError, match="data must be float32 or float64, got float16"):
        Parameter(grad)
    opt.zero_grad(set_to_none=False)
    assert good.grad is grad
    assert not grad.any()
