"""Spoils the arguments of every operation, one at a time and in pairs. It is run under a memory cap."""

import faulthandler
import inspect
import re

import numpy as np
from support import place

from hotloop import kernels
from hotloop.kernels import math as m
from hotloop.kernels import reference

HUGE = 2**40
SCALARS = (
    -1,
    0,
    3,
    1.5,
    HUGE,
    2**63,
    -(2**70),
    np.nan,
    np.inf,
    True,
    None,
    "x",
    (),
    (1, 1, 1, 1, 1),
    [[]],
    np.ones(2),
    object,
)
WRITTEN = "out", "var", "param", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"


@kernels.cell(gates=1, states=1, params=1)
def cell(x, r, h, state, p):
    return m.tanh(x[0] + r[0] + state[0]), (p[0] * h,)


def gated(z, gate, scale):
    return scale * z * m.sigmoid(gate)


def centred(row, x, weight):
    return (x - row.mean(x)) * weight


def forward_calls(rng):
    def a(*shape):
        return rng.uniform(0.1, 0.9, shape)

    def sequence(gates):
        return {"x": a(2, 3, 4), "w_ih": a(5 * gates, 4), "w_hh": a(5 * gates, 5), "h0": a(2, 5), "mask": a(2, 3) > 0.3}

    def fused(*shape):
        return {"activation": gated, "operand 0": a(*shape), "operand 1": 0.5}

    image, losses = {"x": a(2, 4, 5, 6)}, {"predictions": a(3, 4), "labels": a(3, 4), "weights": a(3, 1)}
    rates, rows = {"var": a(3, 4), "alpha": 0.1, "l1": 0.1, "l2": 0.1}, np.array([2, 0, 2])
    return {
        "activate": image | {"activation": "tanh"},
        "adam_step": {name: a(3, 4) for name in ("param", "grad", "exp_avg", "exp_avg_sq")} | {"step": 2},
        "apply_proximal_gradient_descent": rates | {"grad": a(3, 4)},
        "attention": {"q": a(2, 4, 3, 5), "k": a(2, 2, 6, 5), "v": a(2, 2, 6, 7), "mask": a(3, 6)},
        "avg_pool": image | {"kernel_size": 2},
        "batch_norm": image | {name: a(4) for name in ("weight", "bias", "mean", "var")},
        "cell": {},
        "conv": image | {"w": a(6, 2, 3, 2), "bias": a(6), "groups": 2} | fused(2, 6, 3, 5),
        "conv_transpose": image | {"w": a(4, 3, 3, 2), "bias": a(3)} | fused(3, 1, 1),
        "dropout": image | {"rate": 0.5, "seed": 1},
        "elementwise": {"formula": m.maximum, "operand 0": a(3, 4), "operand 1": a(4)},
        "embedding": {"table": a(3, 4), "indices": rows},
        "group_norm": image | {"groups": 2, "weight": a(4), "bias": a(4)},
        "gru": sequence(3) | {"b_ih": a(15), "b_hh": a(15)},
        "huber_loss": losses,
        "layer_norm": image | {"weight": a(6), "bias": a(6)},
        "local_response_norm": image | {"size": 3},
        "loss": {"name": "mcxent"} | losses | {"weights": a(3)},
        "lp_pool": image | {"p": 3, "kernel_size": 2},
        "lstm": sequence(4) | {"bias": a(20), "c0": a(2, 5), "peephole": a(3, 5)},
        "matmul": {"a": a(3, 4), "b": a(4, 5), "bias": a(5)} | fused(3, 5),
        "max_pool": image | {"kernel_size": 2},
        "pack": {"w": a(3, 4)},
        "prelu": image | {"weight": a(4)},
        "recurrent": {"cell": cell} | sequence(1) | {"state0": a(1, 2, 5), "params": a(1, 5)},
        "rms_norm": image | {"weight": a(6)},
        "rnn": sequence(1) | {"bias": a(5)},
        "rowwise": {"formula": centred, "operand 0": a(3, 4), "operand 1": a(4)},
        "RowSparse": {"indices": rows, "values": a(3, 4), "shape": (3, 4)},
        "selective_scan": {"x": a(2, 33, 4), "delta": a(2, 33, 4), "a": -a(4, 3), "b": a(2, 33, 3), "c": a(2, 33, 3)}
        | {"d": a(4), "h0": a(2, 4, 3)},
        "softmax": image,
        "softmax_cross_entropy": {"logits": a(3, 4), "labels": rows, "weights": a(3), "class_weights": a(4)},
        "sparse_apply_proximal_gradient_descent": rates | {"grad": a(3, 4), "indices": rows},
        "upsample": image | {"scale_factor": 2},
    }


def call(function, given):
    """Arguments go by name; but up to the last operand of a formula, by position. An epilogue's are a tuple."""
    if "formula" not in given and (operands := [name for name in given if name.startswith("operand ")]):
        rest = {name: value for name, value in given.items() if name not in operands}
        return function(**{"operands": [given[name] for name in operands]} | rest)
    count = sum(name.startswith("operand") for name in given) + 1 + ("dy" in given) if "formula" in given else 0
    return function(*list(given.values())[:count], **dict(list(given.items())[count:]))


def calls(rng):
    found = forward_calls(rng)
    for name, given in list(found.items()):
        if backward := getattr(kernels, f"{name}_backward", None):
            result, known = call(getattr(kernels, name), given), inspect.signature(backward).parameters
            y = result[0] if isinstance(result, tuple) else result
            more = {"dy": np.cos(y), **given, "y": y, "saved": getattr(result, "saved", None)}
            more["logsumexp"] = getattr(result, "logsumexp", None)
            found[f"{name}_backward"] = {k: v for k, v in more.items() if k in known or k.startswith("operand")}
            found[name] = given | {"out": np.empty_like(y)}
    assert set(found) == {name for name in kernels.__all__ if callable(getattr(kernels, name))}
    return found


def _unaligned(array):
    (copy := np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), 1))[...] = array
    return copy


def spoiled(value, others, rng):
    if not isinstance(value, np.ndarray):
        yield from SCALARS
        return
    (locked := value.copy()).flags.writeable = False
    yield from (place(value, rng, "scrambled"), locked, _unaligned(value), value[None], value.ravel(), value.T.copy())
    yield from (value.astype(kind) for kind in ("f4", "f2", ">f8", "i8", "u1", "c16", object))
    yield from (None, "x", 2.0, value.tolist(), *(other for other in others if isinstance(other, np.ndarray)))
    for axis, length in enumerate(value.shape):
        yield from (value.take(np.arange(count) % length, axis) for count in (0, 1, length + 1))
        yield np.broadcast_to(value.take([0], axis), (*value.shape[:axis], HUGE, *value.shape[axis + 1 :]))
    for special in (np.nan, np.inf, -np.inf, 1e308) if value.dtype.kind == "f" else (-1, HUGE):
        yield np.where(rng.random(value.shape) < 0.5, special, value)


def variants(function, given, rng):
    parameters = inspect.signature(function).parameters
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    changes = [(name, bad) for name, value in (defaults | given).items() for bad in spoiled(value, given.values(), rng)]
    yield from ({name: bad} for name, bad in changes)
    yield from (dict(changes[i] for i in rng.choice(len(changes), 2)) for _ in range(60))
    arrays = {name: a for name, a in given.items() if isinstance(a, np.ndarray) and a.ndim and name != "out"}
    for length in {size for a in arrays.values() for size in a.shape}:  # the same axis of all arrays at once
        for count in 0, HUGE:
            corners = {name: a[tuple(slice(1 if n == length else n) for n in a.shape)] for name, a in arrays.items()}
            shapes = {name: [count if n == length else n for n in a.shape] for name, a in arrays.items()}
            if all(shape.count(HUGE) < 2 for shape in shapes.values()):
                rest = {"out": None} if "out" in given else {}
                yield rest | {name: np.broadcast_to(corners[name], shapes[name]) for name in arrays}


def _leaves(result):
    return [a.copy() for a in (result if isinstance(result, tuple) else [result]) if isinstance(a, np.ndarray)]


def _expected(name, plain):
    """By the reference where that has such a function, and otherwise from plain copies."""
    options = {key: value for key, value in plain.items() if key != "out"}
    oracle, reals = getattr(reference, name, None), [v for v in options.values() if isinstance(v, np.ndarray | float)]
    tame = all(0 < np.size(a) < 10**6 and np.abs(a).max() < 100 for a in reals)
    values = [value for value in options.values() if value is not gated]
    tame = tame and all(type(v) in (int, float, np.ndarray) and np.max(v) < 100 for v in values)
    names = {"operands" if key.startswith("operand ") else key for key in options}
    if oracle and tame and names <= set(inspect.signature(oracle).parameters) and not name.endswith("backward"):
        return _leaves(call(oracle, options))[:1]
    return _leaves(call(getattr(kernels, name), options))


def fault(name, given):
    """What is wrong with how a call ends, or None."""
    small = {key: a for key, a in given.items() if isinstance(a, np.ndarray) and a.size < 10**6}
    before = {key: a.copy() for key, a in small.items()}
    try:
        results, written = _leaves(call(getattr(kernels, name), given)), [given.get(key) for key in WRITTEN]
    except (MemoryError, TypeError, ValueError) as error:
        words = {word.split()[0] for word in (*given, *inspect.signature(getattr(kernels, name)).parameters)}
        named = re.search(rf"\b({'|'.join(words)})s?\b.* must ", str(error))
        if not (named or isinstance(error, MemoryError)):
            return f"an unclear {error!r}"
        results, written = None, []
    for key, array in small.items():
        if array.tobytes() != before[key].tobytes() and not any(array is other for other in written):
            return f"{key} was changed"
    for ours, expected in zip(results or (), _expected(name, given | before) if results else (), strict=False):
        if ours.shape != expected.shape or not np.allclose(ours, expected, 1e-4, 1e-5, equal_nan=True):
            return "a wrong result"
    return None


def faults(names):
    rng = np.random.default_rng(0)
    for name, given in calls(rng).items():
        for change in variants(getattr(kernels, name), given, rng) if name in names else ():
            fresh = {key: arg.copy() if key in WRITTEN else arg for key, arg in given.items()}
            what = {key: (arg.dtype, arg.shape) if isinstance(arg, np.ndarray) else arg for key, arg in change.items()}
            print(name, what, flush=True)
            faulthandler.dump_traceback_later(60, exit=True)
            with np.errstate(all="ignore"):
                if found := fault(name, fresh | change):
                    yield f"{name} with {what}: {found}"
    faulthandler.cancel_dump_traceback_later()
