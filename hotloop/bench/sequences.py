"""Recurrent layers, attention and the selective scan, forward and all gradients, beside PyTorch and JAX."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from hotloop import kernels
from hotloop.kernels import reference
from hotloop.kernels.core import checks
from hotloop.kernels.core.checks import Array

from .comparing import Contender
from .races import Cases, F, Race, jax, jitted, jnp, nn, normal, numpy_dtype, tensor, torch, with_gradients


# The cells, written once for the functions `f` of any contender.
def _lstm(f: Any, x: Any, r: Any, h: Any, state: Any, p: Any) -> Any:
    c = f.sigmoid(x[1] + r[1]) * state[0] + f.sigmoid(x[0] + r[0]) * f.tanh(x[2] + r[2])
    return f.sigmoid(x[3] + r[3]) * f.tanh(c), (c,)


def _gru(f: Any, x: Any, r: Any, h: Any, state: Any, p: Any) -> Any:
    new = f.tanh(x[2] + f.sigmoid(x[0] + r[0]) * r[2])
    return new + f.sigmoid(x[1] + r[1]) * (h - new), ()


def _coupled(f: Any, x: Any, r: Any, h: Any, state: Any, p: Any) -> Any:
    """The cell of examples/own_cell.py."""
    keep = f.sigmoid(x[0] + r[0])
    c = keep * state[0] + (1 - keep) * f.tanh(x[1] + r[1])
    return f.sigmoid(x[2] + r[2] + p[0] * c) * f.tanh(c), (c,)


# The step, and its gates, states and params.
CELLS: dict[str, Any] = {"lstm": (_lstm, 4, 1, 0), "gru": (_gru, 3, 0, 0), "own": (_coupled, 3, 1, 1)}


def operands(
    cell: str, dtype: str, steps: int, batch: int, hidden: int, inputs: int | None = None
) -> tuple[Array, Array, Array, Array, Array]:
    """Random operands of a layer: dy and x, which are time-major, both weights, and the params."""
    rng, (_, gates, _, params) = np.random.default_rng(hidden), CELLS[checks.choice("cell", cell, list(CELLS))]
    widths = inputs or hidden, checks.integer("hidden", hidden, 1)
    weights = [rng.uniform(-1, 1, (gates * hidden, width)) / width**0.5 for width in widths]
    arrays = *(rng.standard_normal((steps, batch, width)) for width in widths), rng.standard_normal((params, hidden))
    x, dy, table, w_ih, w_hh = (array.astype(numpy_dtype(dtype)) for array in (*arrays, *weights))
    return dy, x, w_ih, w_hh, table


def _ours(cell: str, dy: Any, x: Any, w_ih: Any, w_hh: Any, params: Any, **options: Any) -> Contender:
    name, (step, *sizes) = "recurrent" if cell == "own" else cell, CELLS[cell]
    forward, backward = getattr(kernels, name), getattr(kernels, f"{name}_backward")
    if cell == "own":
        forward = partial(forward, kernels.cell(*sizes)(partial(step, kernels.math)), params=params)

    def run() -> Any:
        out = forward(x.swapaxes(0, 1), w_ih, w_hh, **options)
        dx, dw_ih, dw_hh, *_ = backward(dy.swapaxes(0, 1), out.saved)
        return out.y.swapaxes(0, 1), dx.swapaxes(0, 1), dw_ih, dw_hh

    return run


def with_torch(
    cell: str, dy: Any, x: Any, w_ih: Any, w_hh: Any, params: Any, lengths: Any = None, change: Any = lambda m: m
) -> Contender:
    """PyTorch's contender: its module where it has one for the cell, and otherwise a Python loop."""
    dy, params, (step, gates, states, _) = tensor(dy), tensor(params), CELLS[cell]
    x, w_ih, w_hh = (nn.Parameter(tensor(a)) for a in (x, w_ih, w_hh))

    def loop(x: Any) -> Any:
        h, state, ys = torch.zeros_like(dy[0]), [torch.zeros_like(dy[0])] * states, []
        for z in x @ w_ih.T:
            h, state = step(torch, z.chunk(gates, 1), (h @ w_hh.T).chunk(gates, 1), h, state, params)
            ys.append(h)
        return torch.stack(ys), h

    layer: Any = loop
    if cell != "own":
        layer = change(getattr(nn, cell.upper())(x.shape[2], dy.shape[2], bias=False, dtype=x.dtype))
        layer.weight_ih_l0, layer.weight_hh_l0 = w_ih, w_hh

    def run() -> Any:
        y = layer(x if lengths is None else nn.utils.rnn.pack_padded_sequence(x, lengths))[0]
        y = y if lengths is None else nn.utils.rnn.pad_packed_sequence(y)[0]
        return y, *torch.autograd.grad(y, (x, w_ih, w_hh), dy)

    return run


def with_jax(cell: str, dy: Any, x: Any, w_ih: Any, w_hh: Any, params: Any) -> Contender:
    (step, gates, states, _), f = CELLS[cell], SimpleNamespace(sigmoid=jax.nn.sigmoid, tanh=jnp.tanh)

    def forward(x: Any, w_ih: Any, w_hh: Any) -> Any:
        def advance(carried: Any, z: Any) -> Any:
            carried = step(f, *(jnp.split(v, gates, 1) for v in (z, carried[0] @ w_hh)), *carried, params)
            return carried, carried[0]

        zeros = jnp.zeros(dy.shape[1:], x.dtype)
        return jax.lax.scan(advance, (zeros, (zeros,) * states), x @ w_ih)[1]

    both = jitted(forward, dy, x, w_ih.T.copy(), w_hh.T.copy())

    def run() -> Any:
        y, dx, *weights = both()
        return y, dx, *(np.asarray(w).T for w in weights)

    return run


def flops(cell: str, rows: int, hidden: int, inputs: int | None = None) -> int:
    return 6 * CELLS[cell][1] * rows * hidden * (hidden + (inputs or hidden))


def layer(
    cell: str, steps: int = 50, batch: int = 24, hidden: int = 200, dtype: str = "float32", inputs: int | None = None
) -> Race:
    """A recurrent layer and all gradients. By default it has as many inputs as hidden units."""
    _, x, w_ih, w_hh, _ = arrays = operands(cell, dtype, steps, batch, hidden, inputs)
    peers: Any = {"torch": partial(with_torch, cell, *arrays), "jax": partial(with_jax, cell, *arrays)}
    oracle = None if cell == "own" else lambda: getattr(reference, cell)(x.swapaxes(0, 1), w_ih, w_hh)[0].swapaxes(0, 1)
    return Race(_ours(cell, *arrays), peers, flops(cell, steps * batch, hidden, inputs), dtype=dtype, oracle=oracle)


def falling_lengths(steps: int, batch: int, shortest: float) -> list[int]:
    return np.linspace(steps, max(steps * checks.share("shortest", shortest), 1), batch).astype(int).tolist()


def packed(
    cell: str = "lstm", steps: int = 50, batch: int = 32, hidden: int = 256, shortest: float = 0.5,
    inputs: int | None = None,
) -> Race:  # fmt: skip
    """A layer with a mask, beside packed sequences. The lengths go from all of the steps down to a share of them."""
    arrays = operands(checks.choice("cell", cell, ("lstm", "gru")), "float32", steps, batch, hidden, inputs)
    lengths = falling_lengths(steps, batch, shortest)
    ours = _ours(cell, *arrays, mask=np.arange(steps) < np.c_[lengths])
    peers: Any = {"torch": lambda: with_torch(cell, *arrays, lengths=lengths)}
    return Race(ours, peers, flops(cell, sum(lengths), hidden, inputs))


def saturated(value: float = 0.1) -> Race:
    """An LSTM whose equal weights drive the gates to 0 or 1, through numbers that would be subnormal."""
    _, x, w_ih, w_hh, _ = arrays = operands("lstm", "float32", 100, 8, 512)
    x[...], w_ih[...], w_hh[...] = value, -0.1, -0.1
    peers: Any = {"torch": partial(with_torch, "lstm", *arrays)}
    return Race(_ours("lstm", *arrays), peers, flops("lstm", 800, 512), steps_to_check=0)


def attention(
    steps: int = 512, batch: int = 4, heads: int = 4, features: int = 64, causal: bool = False, keys: int | None = None,
    groups: int | None = None, dropout: float = 0.0, padded: float = 0.0, dtype: str = "float32",
    forward: bool = False,
) -> Race:  # fmt: skip
    """Attention on heads that are views of (N, T, H * D), with all gradients or only forward.

    By default there are as many keys as steps, and as many groups of keys as heads. A mask hides the share of the keys
    that is padded. With dropout the draws differ, so the results are not compared.
    """
    keys, groups = keys or steps, groups or heads
    dy, q, k, v = (
        array.reshape(batch, length, count, features).swapaxes(1, 2)
        for length, count in ((steps, heads), (keys, groups))
        for array in normal(2, batch * length * count * features, dtype=dtype)
    )
    mask = np.arange(keys)[None] < max(keys * (1 - checks.share("padded", padded)), 1) if padded else None
    options: Any = {"causal": causal} | ({"dropout": dropout, "seed": 1} if dropout else {})

    def ours() -> Any:
        y, logsumexp = kernels.attention(q, k, v, mask, **options)
        return (
            [y] if forward else [y, *kernels.attention_backward(dy, q, k, v, mask, y=y, logsumexp=logsumexp, **options)]
        )

    def theirs() -> Contender:
        seen = None if mask is None else tensor(mask & np.tri(steps, keys, dtype=bool) if causal else mask)
        given = {"is_causal": causal and seen is None, "dropout_p": dropout, "enable_gqa": groups != heads}
        attend = partial(F.scaled_dot_product_attention, attn_mask=seen, **given)
        return (
            partial(attend, *map(tensor, (q, k, v))) if forward else with_gradients(attend, *map(tensor, (dy, q, k, v)))
        )

    products = 2 if forward else 7  # five are for the gradients
    work = 2 * products * batch * heads * steps * keys * features * (1 - padded) / (2 if causal else 1)
    oracle = partial(reference.attention, q, k, v, mask, causal=causal)
    return Race(
        ours,
        {"torch": theirs},
        work,
        dtype=dtype,
        steps_to_check=not dropout,
        oracle=None if dropout else lambda: oracle()[0],
    )


def _selective_scan_in_jax(x: Any, delta: Any, a: Any, b: Any, c: Any) -> Any:
    def advance(h: Any, step: Any) -> Any:
        x_t, delta_t, b_t, c_t = step
        h = jnp.exp(delta_t[..., None] * a) * h + (delta_t * x_t)[..., None] * b_t[:, None]
        return h, (h * c_t[:, None]).sum(2)

    first = jnp.zeros((len(x), *a.shape), x.dtype)
    return jax.lax.scan(advance, first, [array.swapaxes(0, 1) for array in (x, delta, b, c)])[1].swapaxes(0, 1)


def selective_scan(steps: int = 1024, batch: int = 1, channels: int = 768, states: int = 16) -> Race:
    """Mamba's recurrence, with all gradients."""
    dy, x, delta = normal(3, batch * steps * channels).reshape(3, batch, steps, channels)
    b, c = normal(2, batch * steps * states).reshape(2, batch, steps, states)
    arrays = x, abs(delta) / 10, -abs(normal(channels, states)), b, c

    def ours() -> Any:
        y, _, saved = kernels.selective_scan(*arrays)
        return y, *kernels.selective_scan_backward(dy, *arrays, saved=saved)[:5]

    peers: Any = {"jax": lambda: jitted(_selective_scan_in_jax, dy, *arrays)}
    return Race(ours, peers, oracle=lambda: reference.selective_scan(*arrays)[0])


_SHAPES = (100, 1, 96), (100, 16, 64), (50, 24, 200), (25, 64, 512)  # steps, batch, hidden


def _cases(cell: str, shapes: Any = _SHAPES, dtype: str = "float32") -> Cases:
    return {f"{cell} {t} x {n} x {h}, {dtype}": partial(layer, cell, t, n, h, dtype) for t, n, h in shapes}


GROUPS: dict[str, Cases] = {
    "LSTM": _cases("lstm"),
    "GRU": _cases("gru"),
    "A cell of one's own": _cases("own"),
    "LSTM and GRU in float64": _cases("lstm", _SHAPES[1:3], "float64") | _cases("gru", _SHAPES[1:3], "float64"),
    "LSTM and GRU with lengths": {
        f"{cell}, {name}": partial(packed, cell, shortest=share)
        for cell in ("lstm", "gru")
        for name, share in (("full", 1), ("three quarters full", 0.5))
    },
    "LSTM with saturated gates": {f"inputs {value}": partial(saturated, value) for value in (0.1, -0.1)},
    "Attention": {
        f"{n} x {h} x {t} x {d}" + ", causal" * causal: partial(attention, t, n, h, d, causal)
        for n, h, t, d, causal in ((8, 12, 128, 32, False), (1, 6, 1500, 64, False), (4, 4, 512, 64, True))
    },
    "Selective scan": {
        f"{t} x {n} x {c}": partial(selective_scan, t, n, c) for t, n, c in ((1024, 1, 768), (256, 8, 256))
    },
}
