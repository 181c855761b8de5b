"""Each optimiser's arithmetic, over many steps."""

import itertools

import numpy as np
import pytest
import torch
from support import assert_close, normal, on_any_threads, place

from hotloop import optim
from hotloop.kernels import RowSparse, reference

ADAM_FLAGS = "amsgrad", "maximize", "decoupled_weight_decay"
LIKE_PYTORCH = [
    *(
        ("Adam", {"weight_decay": decay, **dict(zip(ADAM_FLAGS, flags, strict=True))})
        for decay, *flags in itertools.product([0, 0.1], *[[False, True]] * 3)
    ),
    ("Adam", {"betas": (0.5, 0.9), "eps": 0.1}),
    ("SGD", {"weight_decay": 0.1, "maximize": True}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("AdaMax", {}),
    ("AdaMax", {"weight_decay": 0.1, "maximize": True, "eps": 0.1}),
    ("Nadam", {}),
    ("Nadam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "momentum_decay": 0.1}),
    ("AdaGrad", {}),
    ("AdaGrad", {"lr_decay": 0.01, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
    *(("RMSProp", {"centered": c, "momentum": m, "weight_decay": m / 5}) for c in (False, True) for m in (0, 0.5)),
    ("AdaDelta", {}),
    ("AdaDelta", {"rho": 0.5, "weight_decay": 0.1, "eps": 0.01}),
]
TORCH = {name.lower(): kind for name, kind in vars(torch.optim).items()}


@pytest.mark.parametrize(("name", "options"), LIKE_PYTORCH, ids=str)
def test_200_steps_track_pytorch_and_state_crosses_both_ways(name, options, dtype):
    rng = np.random.default_rng(0)
    ours = [optim.Parameter(normal(rng, dtype, *shape)) for shape in ((3,), (5, 7), (0,), (), (41,))]
    theirs = [torch.tensor(np.array(param.data)) for param in ours]

    def made(kind, params, **options):
        return kind([{"params": params[:3]}, {"params": params[3:], "lr": 0.03}], lr=0.01, **options)

    mine, peer = made(getattr(optim, name), ours, **options), made(TORCH[name.lower()], theirs, **options)
    for step in range(200):
        if step == 10:  # each goes on from the other's state, in an optimiser that was made with no options
            states = mine.state_dict(torch.from_numpy), peer.state_dict()
            mine, peer = made(getattr(optim, name), ours), made(TORCH[name.lower()], theirs)
            mine.load_state_dict(states[1])
            peer.load_state_dict(states[0])
        for param, other in zip(ours, theirs, strict=True):
            grad = np.asarray(rng.standard_normal(param.data.shape), dtype)
            param.grad, other.grad = (grad, torch.tensor(grad)) if rng.random() < 0.8 else (None, None)
        mine.step()
        peer.step()
    for param, other in zip(ours, theirs, strict=True):
        # Roundings of 200 steps add up. PyTorch keeps Nadam's product of momenta in float32.
        assert_close(param.data, other, dtype, ulps=1e8 if (name, dtype) == ("Nadam", np.float64) else 60)


def adabelief(p, g, state, t, lr, l1, l2):
    m, s = state.get("m", 0), state.get("s", 0)
    m = state["m"] = 0.9 * m + 0.1 * g
    s = state["s"] = 0.999 * s + 0.001 * (g - m) ** 2 + 1e-16
    return p - lr * m / (1 - 0.9**t) / (np.sqrt(s / (1 - 0.999**t)) + 1e-16)


def proximal(p, g, state, t, lr, l1, l2):
    return reference.apply_proximal_gradient_descent(p, lr, l1, l2, g)


def proximal_adagrad(p, g, state, t, lr, l1, l2):
    state["a"] = state.get("a", 0.1) + g * g
    return proximal(p, g, state, t, lr / np.sqrt(state["a"]), l1, l2)


def ftrl(p, g, state, t, lr, l1, l2, lr_power=-0.5, l2_shrinkage=0):
    old = state.get("a", 0.1)
    new = state["a"] = old + g * g
    z = state["z"] = state.get("z", 0) + g + 2 * l2_shrinkage * p - (new**-lr_power - old**-lr_power) / lr * p
    return np.where(abs(z) > l1, (l1 * np.sign(z) - z) / (new**-lr_power / lr + 2 * l2), 0)


PENALTIES = {"l1": 1.0, "l2": 0.2}
BY_DEFINITION = [
    (optim.AdaBelief, {}, adabelief),
    (optim.ProximalGradientDescent, PENALTIES, proximal),
    (optim.ProximalAdaGrad, PENALTIES, proximal_adagrad),
    (optim.FTRL, PENALTIES, ftrl),
    (optim.FTRL, {**PENALTIES, "lr_power": -0.3, "l2_shrinkage": 0.1}, ftrl),
    (optim.FTRL, {**PENALTIES, "lr_power": 0}, ftrl),
]


@pytest.mark.parametrize(("kind", "options", "definition"), BY_DEFINITION)
def test_steps_follow_the_definition(kind, options, definition, dtype):
    rng = np.random.default_rng(0)
    param, state = optim.Parameter(normal(rng, dtype, 9, 13)), {}
    opt, expected = kind([param], lr=0.1, **options), param.data.astype(np.float64)
    for t in range(1, 31):
        param.grad = normal(rng, dtype, 9, 13)
        opt.step()
        expected = definition(expected, param.grad.astype(np.float64), state, t, 0.1, **{**PENALTIES, **options})
    assert_close(param.data, expected, dtype)
    assert np.array_equal(param.data == 0, expected == 0)
    assert (expected == 0).any() == bool(options)


@pytest.mark.parametrize("shape", [(30,), (30, 5), (30, 2, 17)])
@pytest.mark.parametrize(
    ("kind", "options"), [(optim.SGD, {}), (optim.AdaGrad, {}), *(row[:2] for row in BY_DEFINITION[1:4])]
)
def test_a_row_sparse_step_is_the_dense_step_of_its_rows(kind, options, shape, dtype):
    rng = np.random.default_rng(shape)
    start, rows = normal(rng, dtype, *shape), rng.permutation(30)[:12]
    gradients = [
        RowSparse(np.r_[rows, rows[:5], rows[:2]], normal(rng, dtype, 19, *shape[1:]), shape) for _ in range(3)
    ]

    def stepped(data, gradients):
        opt = kind([param := optim.Parameter(data)], lr=0.1, **options)
        for param.grad in gradients:
            opt.step()
        return data

    (actual,) = on_any_threads(lambda: [stepped(place(start, rng), gradients)])
    expected = start.copy()
    expected[rows] = stepped(start[rows], [gradient.to_dense()[rows] for gradient in gradients])
    assert np.array_equal(actual, expected)


def test_many_tensors_of_any_size_and_dtype_step_together():
    rng = np.random.default_rng(0)
    arrays = [normal(rng, rng.choice(["f4", "f8"]), 2, size) for size in rng.choice([0, 1, 7, 300, 20_001], 40)]

    def step():
        params = [optim.Parameter(place(array, rng), place(array[::-1], rng)) for array in arrays]
        optim.Adam(params, lr=0.1).step()
        return [param.data for param in params]

    for actual, start in zip(on_any_threads(step), arrays, strict=True):
        assert_close(actual, reference.adam_step(start, start[::-1], 0, 0, 1, lr=0.1)[0], start.dtype, ulps=4)
