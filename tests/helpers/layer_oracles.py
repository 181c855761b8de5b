"""What the layers compute, in PyTorch, and labels to try it with. `layer_cases` explains the arguments."""

import numpy as np
import torch
import torch.nn.functional as F
from own_layers import N
from recurrences import odd_step


def zeroed(y, m):
    return y if m is None else y * m.reshape(*m.shape, *[1] * (y.ndim - m.ndim))


def along_time(function):
    return lambda x: function(x.mT).mT


def dense(p, x, prefix=""):
    return F.linear(x if x.ndim == 3 else x.flatten(1), p[prefix + "W"], p.get(prefix + "b"))


def self_attention(p, x, m, heads, causal=False):
    q, k, v = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in dense(p, x).chunk(3, 2))
    y = F.scaled_dot_product_attention(q, k, v, None if m is None else m[:, None, None] > 0, is_causal=causal)
    return zeroed(dense(p, y.transpose(1, 2).flatten(2), "o"), m)


def unit_norm(z):
    return F.layer_norm(z, z.shape[-1:], eps=0)


def batch_norm(p, x, training, gamma=None, beta=None):
    var = p["var"] if "var" in p else 10 ** (2 * p["log10stdev"])
    stored = (None, None) if training else (p["mean"].detach(), var.detach())
    y = F.batch_norm(x.mT if x.ndim == 3 else x, *stored, p.get("gamma"), p.get("beta"), training)
    return (y.mT if x.ndim == 3 else y) * (gamma or 1) + (beta or 0)


def scan(step, x, m, hidden, states=1, reset=False):
    """`step(x, *states)` gives the new ones, the output first."""
    state, ys = [x.new_zeros(len(x), hidden)] * states, []
    for t in range(x.shape[1]):
        new, here = step(x[:, t], *state), x.new_ones(len(x), 1) if m is None else m[:, t, None]
        state = [here * a + (1 - here) * (not reset) * b for a, b in zip(new, state, strict=True)]
        ys.append(here * new[0])
    return torch.stack(ys, 1)


def lstm(p, x, m, pattern="{}", reset=False):
    w, rw, b = (p[pattern.format(key)] for key in ("W", "RW", "b"))
    hidden = rw.shape[1]

    def step(x, h, c):
        if len(rw) == 4 * hidden:
            return torch.lstm_cell(x, (h, c), w, rw, b, torch.zeros_like(b))
        (i, f, g, o), peep = (F.linear(x, w, b) + h @ rw[: 4 * hidden].T).chunk(4, 1), rw[4 * hidden :]
        c = (f + peep[1] * c).sigmoid() * c + (i + peep[0] * c).sigmoid() * g.tanh()
        return (o + peep[2] * c).sigmoid() * c.tanh(), c

    return scan(step, x, m, hidden, 2, reset)


def simple(p, x, m, prefix=""):
    w, rw, b = (p[prefix + key] for key in ("W", "RW", "b"))
    return scan(lambda x, h: [torch.rnn_tanh_cell(x, h, w, rw, b, torch.zeros_like(b))], x, m, len(b))


def normed_rnn(p, x, m):
    def step(x, h):
        a, b = (F.layer_norm(v, (4,), eps=0.1) for v in (x @ p["W"].T, h @ p["RW"].T))
        return [(p["g"][:4] * a + p["g"][4:] * b + p["b"]).tanh()]

    return scan(step, x, m, 4)


def own_cell(p, x, m):
    def step(x, h, *state):
        products = F.linear(x, p["W"], p["b"]).chunk(3, 1), F.linear(h, p["RW"], p["Rb"]).chunk(3, 1)
        h, state = odd_step(*products, h, state, p["P"], torch)
        return h, *state

    return scan(step, x, m, 4, 3)


def selective_scan(p, x, m):
    channels, states = p["logA"].shape

    def step(x, h):
        u = dense(p, x)
        low_rank, b, c = (u @ p["SW"].T).split([p["DW"].shape[1], states, states], 1)
        delta = F.softplus(low_rank @ p["DW"].T + p["Db"])[..., None]
        h = (-delta * p["logA"].exp()).exp() * h + delta * u[..., None] * b[:, None]
        return (h * c[:, None]).sum(2) + p["D"] * u, h

    h, ys = x.new_zeros(len(x), channels, states), []
    for t in range(x.shape[1]):
        y, new = step(x[:, t], h)
        h = torch.where(m[:, t, None, None] > 0, new, h)
        ys.append(y)
    return zeroed(torch.stack(ys, 1), m)


def backwards(run, x, m):
    return run(x.flip(1), None if m is None else m.flip(1)).flip(1)


def both(p, x, m):
    return simple(p, x, m, "f"), backwards(lambda x, m: simple(p, x, m, "b"), x, m)


def last(y, m):
    return torch.stack([row[-1 if m is None else m[n].nonzero().max()] for n, row in enumerate(y)])


def reversed_steps(x, m):
    y = torch.zeros_like(x)
    for n, present in enumerate(m.bool()):
        y[n, present] = x[n, present].flip(0)
    return y


def shrunk(m, kernel, stride, pad=(0, 0)):
    return F.max_pool1d(F.pad(m[:, None], pad), kernel, stride)[:, 0]


def depthwise(p, x, bias):
    return F.conv2d(x, p["W"], bias, padding=1, groups=x.shape[1])


def space_to_depth(x):
    return torch.cat([x[:, :, i::2, j::2] for i in range(2) for j in range(2)], 1)


def space_to_batch(x):
    return torch.cat([F.pad(x, (1, 0, 0, 0))[:, :, i::2, j::3] for i in range(2) for j in range(3)])


def classes(rng, shape):
    axis = 2 if len(shape) == 3 else 1
    return rng.integers(shape[axis], size=shape[:axis] + shape[axis + 1 :])


def reals(rng, shape):
    return rng.standard_normal(shape)


def softmax_loss(z, y, w):
    losses = F.cross_entropy(z.mT if z.ndim == 3 else z, y, reduction="none")
    return z.softmax(2 if z.ndim == 3 else 1), (losses if w is None else losses * w.reshape(losses.shape)).sum()


def mean_squares(a, y, w):
    return a, zeroed((a - y) ** 2, w).sum() / a.shape[2 if a.ndim == 3 else 1]


def centre_loss(p, x, m, y, w):
    a, loss = softmax_loss(dense(p, x), y, w)
    return a, loss + 0.3 / 2 * zeroed((x - p["cL"][y]) ** 2, w).sum()


def one_class(p, x, m, y, w):
    s = (x @ p["v"].T).tanh() @ p["w"]
    return s, N * ((p["w"] ** 2).sum() / 2 + (p["v"] ** 2).sum() / 2 + (p["r"] - s).relu().mean() / 0.3 - p["r"][0])


PRIORS = [[1.0, 1.5], [2.0, 0.7]]


def boxes(rng, shape):
    labels = np.zeros((N, 7, *shape[2:]))
    for n, row, column in np.argwhere(rng.random((N, *shape[2:])) < 0.4):
        centre, half = rng.random(2) + np.array([column, row]), rng.uniform(0.3, 1.2, 2)
        labels[n, :, row, column] = *(centre - half), *(centre + half), *np.eye(3)[rng.integers(3)]
    return labels


def yolo(p, x, m, y, w):
    z = x.unflatten(1, (2, 8))
    size = z[:, :, 2:4].exp() * torch.tensor(PRIORS, dtype=z.dtype)[..., None, None]
    out, total = torch.cat([z[:, :, :2].sigmoid(), size, z[:, :, 4:5].sigmoid(), z[:, :, 5:].softmax(2)], 2), 0
    for n, row, column in np.ndindex(N, *x.shape[2:]):
        box, label, chosen = out[n, :, :, row, column], y[n, :, row, column], None
        if label[4:].any():
            centre, half = box[:, :2] + torch.tensor([column, row]), box[:, 2:4] / 2
            shared = (torch.minimum(centre + half, label[2:4]) - torch.maximum(centre - half, label[:2])).relu().prod(1)
            iou = shared / (box[:, 2:4].prod(1) + (label[2:4] - label[:2]).prod() - shared)
            best = box[chosen := int(iou.argmax())]
            placed = (best[:2] - (label[:2] + label[2:4]) / 2 % 1) ** 2
            placed = placed + (best[2:4].sqrt() - (label[2:4] - label[:2]).sqrt()) ** 2
            total += 5 * placed.sum() + (best[4] - iou[chosen]) ** 2 + ((best[5:] - label[4:]) ** 2).sum()
        total += sum(0.5 * box[b, 4] ** 2 for b in range(2) if b != chosen)
    return out.flatten(1, 2), total


def robust(p, x, m, y, w):
    z = x @ p["W"].T
    return z, zeroed(F.huber_loss(z, y, delta=0.7, reduction="none") * p["trust"] ** 2, w).sum()


def highway(p, x, m):
    gate = dense(p, x).sigmoid()
    return gate * x.tanh() * 2 + (1 - gate) * x


def rational(x):
    y = 2 * x / 3
    return 1.7159 * y.sign() * (1 - 1 / (1 + y.abs() + y**2 + 1.41645 * y**4))


def _along_features(function, x, m):
    axis = 2 if x.ndim == 3 else 1
    return zeroed(function(x.movedim(axis, -1)).movedim(-1, axis), m)


def layer_norm(p, x, m):
    return _along_features(lambda x: F.layer_norm(x, x.shape[-1:], p["gamma"], p["beta"]).tanh(), x, m)


def rms_norm(p, x, m):
    return _along_features(lambda x: F.rms_norm(x, x.shape[-1:], p["gamma"], 0.1), x, m)


def group_norm(p, x, m):
    """Two groups, whose statistics are those of what is present, and then swish."""
    axis = 2 if x.ndim == 3 else 1
    values, present = (array.movedim(axis, 1).reshape(len(x), 2, -1) for array in (x, zeroed(torch.ones_like(x), m)))
    count = present.sum(2, keepdim=True).clamp(min=1)
    centred = (values - values.sum(2, keepdim=True) / count) * present
    unit = (centred / ((centred**2).sum(2, keepdim=True) / count + 1e-5).sqrt()).reshape(x.movedim(axis, 1).shape)
    return zeroed(F.silu(unit.movedim(1, -1) * p["gamma"] + p["beta"]).movedim(-1, axis), m)
