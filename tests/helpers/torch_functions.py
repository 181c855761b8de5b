"""The functions of `hotloop.interop.torch`, each beside the same in PyTorch's own operations."""

from functools import partial

import torch
import torch.nn.functional as F

from hotloop import kernels
from hotloop.interop import torch as ht
from hotloop.kernels import math as m


@kernels.cell(gates=2, states=1, params=1)
def leaky(x, r, h, state, p):
    c = m.sigmoid(x[0] + r[0]) * state[0] + m.tanh(x[1] + r[1])
    return m.tanh(p[0] * c), (c,)


def leaky_loop(x, w_ih, w_hh, p):
    h = c = x.new_zeros(len(x), w_hh.shape[1])
    ys = []
    for step in x.unbind(1):
        keep, new = (step @ w_ih.T + h @ w_hh.T).chunk(2, 1)
        c = keep.sigmoid() * c + new.tanh()
        ys.append(h := (p[0] * c).tanh())
    return torch.stack(ys, 1), h, c[None]


def peephole_loop(x, w_ih, w_hh, bias, peephole):
    h = c = x.new_zeros(len(x), w_hh.shape[1])
    ys = []
    for step in x.unbind(1):
        i, f, g, o = (step @ w_ih.T + h @ w_hh.T + bias).chunk(4, 1)
        c = (f + peephole[1] * c).sigmoid() * c + (i + peephole[0] * c).sigmoid() * g.tanh()
        ys.append(h := (o + peephole[2] * c).sigmoid() * c.tanh())
    return torch.stack(ys, 1), h, c


def stock(kind, x, states, *weights):
    """PyTorch's one layer, in the form of our functions."""
    hx = [state[None] for state in states]
    y, *last = getattr(torch, kind)(x, hx if kind == "lstm" else hx[0], weights, True, 1, 0.0, False, False, True)
    return y, *(state[0] for state in last)


def sequence(gates, *more):
    return (2, 3, 4), (gates * 5, 4), (gates * 5, 5), *more


def gated(z, gate, scale):
    return m.relu(z) * m.sigmoid(gate) * scale


WINDOW = {"stride": (2, 1), "padding": 1, "dilation": (1, 2), "groups": 2}
CASES = {  # ours, PyTorch's, and the shapes of the tensors
    "conv1d": (partial(ht.conv, padding="same"), partial(F.conv1d, padding="same"), [(2, 3, 7), (4, 3, 3), (4,)]),
    "conv2d": (partial(ht.conv, **WINDOW), partial(F.conv2d, **WINDOW), [(2, 4, 5, 6), (6, 2, 3, 2), (6,)]),
    "conv3d": (ht.conv, F.conv3d, [(1, 2, 3, 4, 3), (3, 2, 2, 1, 2)]),
    "transposed": (
        *(partial(f, **WINDOW, output_padding=(1, 0)) for f in (ht.conv_transpose, F.conv_transpose2d)),
        [(2, 4, 3, 4), (4, 3, 3, 2), (6,)],
    ),
    "causal conv with an activation": (
        partial(ht.conv, padding="causal", activation="softplus"),
        lambda x, w, b: F.softplus(F.conv1d(F.pad(x, (2, 0)), w, b), threshold=100),
        [(2, 3, 7), (4, 3, 3), (4,)],
    ),
    "cropped transposed with operands": (
        lambda x, w, b, gate: ht.conv_transpose(
            x, w, b, stride=2, padding=[(1, 0)], output_padding=1, activation=gated, operands=(gate, 0.5)
        ),
        lambda x, w, b, gate: F.conv_transpose1d(x, w, b, 2, 0, 1)[..., 1:].relu() * gate.sigmoid() * 0.5,
        [(2, 3, 4), (3, 4, 3), (4,), (4, 1)],
    ),
    "linear with operands": (
        lambda x, w, b, gate: ht.linear(x, w, b, activation=gated, operands=(gate, 0.5)),
        lambda x, w, b, gate: F.linear(x, w, b).relu() * gate.sigmoid() * 0.5,
        [(2, 3, 5), (4, 5), (4,), (2, 3, 4)],
    ),
    "group norm": (
        lambda x, w, b: ht.group_norm(x, 2, w, b, activation="swish"),
        lambda x, w, b: F.silu(F.group_norm(x, 2, w, b)),
        [(3, 4, 2, 3), (4,), (4,)],
    ),
    "linear": (ht.linear, F.linear, [(2, 3, 5), (4, 5), (4,)]),
    "batch norm": (
        lambda *args: ht.batch_norm(*args)[0],
        lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
        [(3, 4, 2, 3), (4,), (4,)],
    ),
    "max pool": (
        *(partial(f, kernel_size=3, stride=2, ceil_mode=True) for f in (ht.max_pool, F.max_pool2d)),
        [(2, 3, 6, 7)],
    ),
    "avg pool": (*(partial(f, kernel_size=2, padding=1) for f in (ht.avg_pool, F.avg_pool1d)), [(2, 3, 7)]),
    "huber": (*(partial(f, delta=0.4) for f in (ht.huber_loss, F.huber_loss)), [(4, 5), (4, 5)]),
    "weighted huber": (
        partial(ht.huber_loss, reduction="none"),
        lambda a, y, w: F.huber_loss(a, y, reduction="none") * w,
        [(4, 5), (4, 5), (4, 1)],
    ),
    "lstm": (
        lambda x, wi, wh, b, h, c: ht.lstm(x, wi, wh, b, h0=h, c0=c),
        lambda x, wi, wh, b, h, c: stock("lstm", x, (h, c), wi, wh, b, 0 * b),
        sequence(4, (20,), (2, 5), (2, 5)),
    ),
    "peephole": (lambda *args: ht.lstm(*args[:4], peephole=args[4]), peephole_loop, sequence(4, (20,), (3, 5))),
    "gru": (
        lambda *args: ht.gru(*args[:5], h0=args[5]),
        lambda *args: stock("gru", args[0], args[5:], *args[1:5]),
        sequence(3, (15,), (15,), (2, 5)),
    ),
    "rnn": (
        lambda *args: ht.rnn(*args[:4], h0=args[4]),
        lambda x, wi, wh, b, h: stock("rnn_tanh", x, [h], wi, wh, b, 0 * b),
        sequence(1, (5,), (2, 5)),
    ),
    "own cell": (lambda *args: ht.recurrent(leaky, *args[:3], params=args[3]), leaky_loop, sequence(2, (1, 5))),
}
