import numpy as np
import pytest
import torch
from support import assert_close

from hotloop.optim import Adam, Parameter


@pytest.mark.parametrize(
    "options", [{}, {"weight_decay": 0.1, "amsgrad": True}, {"maximize": True, "betas": (0.5, 0.9)}]
)
def test_adam_tracks_pytorch_over_groups_of_many_tensors(options, dtype):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape).astype(dtype) for shape in (3, (5, 7), 0, 40_000, (), (4, 6))]
    ours, theirs = [Parameter(np.array(a.T, order="C").T) for a in arrays], [torch.tensor(a) for a in arrays]
    optimizers = [
        kind([{"params": params[:3]}, {"params": params[3:], "lr": 0.03}], lr=0.01, **options)
        for kind, params in ((Adam, ours), (torch.optim.Adam, theirs))
    ]
    for _ in range(20):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = np.asarray(rng.standard_normal(mine.data.shape), dtype) if rng.random() < 0.8 else None
            other.grad = None if mine.grad is None else torch.tensor(mine.grad)
        for optimizer in optimizers:
            optimizer.step()
    for mine, other in zip(ours, theirs, strict=True):
        assert_close(mine.data, other, dtype, ulps=20)  # one rounding of the parameter at each step


def test_rebound_data_and_changed_options_are_noticed():
    param = Parameter(np.ones(2), np.ones(2))
    opt = Adam([param], lr=0.1)
    opt.step()
    old, param.data = param.data, np.zeros(2)
    opt.param_groups[0]["lr"] = 0.5
    assert opt.step(lambda: "loss") == "loss"
    np.testing.assert_allclose([old, param.data], [[0.9, 0.9], [-0.5, -0.5]])
    opt.zero_grad(set_to_none=False)
    assert param.grad.tolist() == [0, 0]
    opt.zero_grad()
    assert param.grad is None


def test_a_bad_gradient_changes_nothing():
    good, bad = Parameter(np.ones(2), np.ones(2)), Parameter(np.ones(2))
    opt = Adam([good, bad])
    bad.grad = np.ones(3)
    with pytest.raises(ValueError, match=r"grad must have shape \(2,\), got \(3,\)"):
        opt.step()
    assert (good.data.tolist(), opt.state) == ([1, 1], {})


P = Parameter(np.ones(2))


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "at least one parameter", lambda: Adam([])),
        (TypeError, "params must be an ordered collection", lambda: Adam(P)),
        (TypeError, r"params\[0\] must be an optim.Parameter", lambda: Adam([np.ones(2)])),
        (ValueError, "must be new", lambda: Adam([{"params": [P]}, {"params": P}])),
        (ValueError, "lr must be in", lambda: Adam([{"params": [P], "lr": -1}])),
        (ValueError, "eps must be in", lambda: Adam([P], eps=float("nan"))),
        (TypeError, "data must be float32 or float64", lambda: Parameter(np.arange(3))),
    ],
)
def test_is_refused(error, message, call):
    with pytest.raises(error, match=message):
        call()
