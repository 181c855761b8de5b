"""Random problems for every recurrent kernel, and PyTorch's autograd through a plain loop as their oracle."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from support import assert_close, leaves, normal

from hotloop import kernels
from hotloop.kernels import math as m


def odd_step(x, r, h, state, p, f):
    """Two states, two params, a choice, and gates whose x and r are summed, multiplied or unused."""
    a = f.sigmoid(x[0] * r[0] + p[0])
    slow = a * state[0] + f.where(x[1] + r[1] > 0, f.tanh(x[1] + r[1]), 0.25 * (x[1] + r[1]))
    return f.tanh(slow + p[1] * state[1] + r[2]) * a + 0.5 * h, (slow, f.tanh(state[0]))


odd_cell = kernels.cell(gates=3, states=2, params=2)(functools.partial(odd_step, f=m))


class Kind(NamedTuple):
    function: str
    gates: int
    arrays: tuple[str, ...]  # after x and the weights, in the order of their gradients
    options: dict


KINDS = {
    "lstm": Kind("lstm", 4, ("bias", "h0", "c0"), {}),
    "peephole": Kind("lstm", 4, ("bias", "h0", "c0", "peephole"), {}),
    "projected": Kind("lstm", 4, ("bias", "h0", "c0", "peephole", "w_hr"), {}),
    "gru": Kind("gru", 3, ("b_ih", "b_hh", "h0"), {}),
    "reset-before": Kind("gru", 3, ("b_ih", "b_hh", "h0"), {"reset_after": False}),
    "rnn": Kind("rnn", 1, ("bias", "h0"), {}),
    "layer-norm": Kind("rnn", 1, ("bias", "h0", "gain"), {"eps": 0.1}),
    "custom": Kind("recurrent", 3, ("b_ih", "b_hh", "h0", "state0", "params"), {"cell": odd_cell}),
}


def _torch_step(kind, a, x, h, state):
    from_x, from_h = x @ a["w_ih"].T, h @ a["w_hh"].T
    if kind in ("lstm", "peephole", "projected"):
        (c,), p = state, a.get("peephole", [0, 0, 0])
        i, f, g, o = (from_x + from_h + a["bias"]).chunk(4, 1)
        c = (f + p[1] * c).sigmoid() * c + (i + p[0] * c).sigmoid() * g.tanh()
        h = (o + p[2] * c).sigmoid() * c.tanh()
        return h @ a["w_hr"].T if kind == "projected" else h, [c]
    if kind == "rnn":
        return (from_x + from_h + a["bias"]).tanh(), []
    if kind == "layer-norm":
        from_x, from_h = (torch.layer_norm(v, h.shape[1:], eps=0.1) for v in (from_x, from_h))
        return (a["gain"][0] * from_x + a["gain"][1] * from_h + a["bias"]).tanh(), []
    x, r = (from_x + a["b_ih"]).chunk(3, 1), (from_h + a["b_hh"]).chunk(3, 1)
    if kind == "custom":
        return odd_step(x, r, h, state, a["params"], torch)
    reset, update = (x[0] + r[0]).sigmoid(), (x[1] + r[1]).sigmoid()
    recalled = reset * r[2] if kind == "gru" else ((reset * h) @ a["w_hh"].T + a["b_hh"]).chunk(3, 1)[2]
    return (1 - update) * (x[2] + recalled).tanh() + update * h, []


class Problem:
    def __init__(self, kind, rng, dtype, batch, steps, features, hidden, layout=None, outputs=None, **options):
        self.kind, self.dtype, (self.function, gates, names, defaults) = kind, dtype, KINDS[kind]
        self.options = defaults | options
        rows, state = gates * hidden, (batch, hidden)
        self.outputs = outputs = outputs or (2 * hidden // 3 + 1 if "w_hr" in names else hidden)
        shapes = {"x": (batch, steps, features), "w_ih": (rows, features), "w_hh": (rows, outputs)}
        shapes |= {"h0": (batch, outputs), "w_hr": (outputs, hidden)}
        shapes |= {"c0": state, "state0": (2, *state), "peephole": (3, hidden), "gain": (2, hidden)}
        shapes |= {"params": (2, hidden), "bias": (rows,), "b_ih": (rows,), "b_hh": (rows,)}
        scales = {"x": 1, "w_ih": features**-0.5, "w_hh": 0.7 * outputs**-0.5, "w_hr": hidden**-0.5}
        self.arrays = {
            name: normal(rng, dtype, *shapes[name], layout=layout, scale=scales.get(name, 0.4))
            for name in ("x", "w_ih", "w_hh", *names)
        }
        finals = {"dy": (batch, steps, outputs), "dh": (batch, outputs)}
        finals |= {f"d{name[:-1]}": shapes[name] for name in names if name in ("c0", "state0")}
        self.upstream = {name: normal(rng, dtype, *shape, layout=layout) for name, shape in finals.items()}

    def forward(self, module=kernels, **changes):
        return getattr(module, self.function)(**self.arrays | self.options | changes)

    def backward(self, saved, **changes):
        return getattr(kernels, f"{self.function}_backward")(saved=saved, **self.upstream | changes)

    def run(self, **changes):
        """The results, and then the gradients."""
        *results, saved = self.forward(**changes)
        return *results, *self.backward(saved)[: len(self.arrays)]

    def loss(self):
        results = self.forward(training=False)
        return sum(np.sum(a * b) for a, b in zip(results, self.upstream.values(), strict=False))

    def expected(self):
        a = dict(zip(self.arrays, leaves(*self.arrays.values()), strict=True))
        (batch, steps, _), mask = a["x"].shape, self.options.get("mask")
        mask = torch.ones(batch, steps, 1, dtype=bool) if mask is None else torch.tensor(np.array(mask != 0))[..., None]
        states, ys = [a["h0"], *([a["c0"]] if "c0" in a else a.get("state0", []))], [None] * steps
        for t in range(steps)[:: -1 if self.options.get("reverse") else 1]:
            h, rest = _torch_step(self.kind, a, torch.where(mask[:, t], a["x"][:, t], 0), states[0], states[1:])
            ys[t], reset = torch.where(mask[:, t], h, 0), self.options.get("masked") == "reset"
            states = [
                torch.where(mask[:, t], new, 0 * old if reset else old)
                for new, old in zip((h, *rest), states, strict=True)
            ]
        results = [torch.stack(ys, 1), *([states[0], torch.stack(states[1:])] if "state0" in a else states)]
        upstream = [v.detach() for v in leaves(*self.upstream.values())]
        return *results, *torch.autograd.grad(results, list(a.values()), upstream)

    def check(self, actual):
        for ours, theirs in zip(actual, self.expected(), strict=True):
            assert_close(ours, theirs, self.dtype, ulps=64)  # a step's roundings go through all the later steps


def random_mask(rng, batch, steps):
    """Holes, trailing padding, and with enough sequences an empty one."""
    mask = (rng.random((batch, steps)) < 0.8) & (np.arange(steps) < rng.integers(1, steps + 2, (batch, 1)))
    mask[2:3] = False
    return mask
