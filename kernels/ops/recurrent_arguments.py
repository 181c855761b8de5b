"""The arguments and results that all recurrent operations share: checking them, and planning the time loop."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core import checks, devices, dtypes, layout, packing
from hotloop.kernels.core.checks import Array, DType, Shape, Tensor
from hotloop.kernels.core.packing import Packed
from hotloop.kernels.core.views import backend_of, constant, converted
from hotloop.kernels.formulas.cells import Program, Task

from .sums import write_back_sums

_TRUE = np.ones(1, bool).tobytes()
_SAVED = "x", "mask", "w_ih", "w_hh", "params", "saved", "w_hr"  # the last only with a projection


class Family(NamedTuple):
    """The names that one recurrent operation gives to its arguments."""

    name: str
    biases: tuple[str, ...]  # each (gates * H,)
    extra: str  # the further parameter of shape (rows, H), such as "peephole", or empty
    state: str  # "c" for one state of shape (N, H), "state" for several, or empty


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    family: Family
    task: Task
    state_shape: Shape
    extra_at: int  # where the extra parameter starts in the table of params, after the biases
    operands: dict[str, tuple[Shape, DType]]
    gradients: dict[str, Shape]


class Saved(tuple[Array, ...]):
    """The arrays that a backward function needs. x and the weights are among them, and are not copies."""

    _call: _Call

    def __repr__(self) -> str:
        return f"<what {self._call.family.name} saved for x of shape {self[0].shape}>"


def check_shapes(gates: int, x: Shape, w_ih: Shape, w_hh: Shape, w_hr: Shape | None = None) -> None:
    if len(x) != 3 or not x[2]:
        raise ValueError(f"x must have shape (N, T, F), with at least one feature; got {x}")
    if w_hr is not None:
        if len(w_hr) != 2 or not w_hr[0] or not w_hr[1]:
            raise ValueError(f"w_hr must have shape (P, H), with P >= 1 outputs and H >= 1 units; got {w_hr}")
        if w_hh != (gates * w_hr[1], w_hr[0]):
            raise ValueError(f"w_hh must have shape {gates * w_hr[1], w_hr[0]}, to suit w_hr; got {w_hh}")
    elif len(w_hh) != 2 or not w_hh[1] or w_hh[0] != gates * w_hh[1]:
        raise ValueError(f"w_hh must have shape ({gates} * H, H), for {gates} gates and H >= 1 units; got {w_hh}")
    if w_ih != (w_hh[0], x[2]):
        raise ValueError(f"w_ih must have shape {w_hh[0], x[2]}, to suit w_hh and x; got {w_ih}")


def _describe(
    family: Family, program: Program, x: Array, w_ih: Array, w_hh: Array, w_hr: Array | None, *flags: bool
) -> _Call:
    """`flags` are a `Task`'s."""
    weights = {"w_ih": w_ih, "w_hh": w_hh} | ({} if w_hr is None else {"w_hr": w_hr})
    check_shapes(gates := program.gates, x.shape, *(w.shape for w in weights.values()))
    hidden, extra_at, (normalise, reset, reverse) = len(w_hh) // gates, len(family.biases) * gates, flags
    (batch, steps, features), projection = x.shape, 0 if w_hr is None else len(w_hr)
    task = Task(program, dtypes.widened(x.dtype), batch, steps, features, hidden, normalise, reset, reverse, projection)
    h, states = task.state_shapes
    state = states[1:] if family.state == "c" else states
    operands = {name: (array.shape, array.dtype) for name, array in ({"x": x} | weights).items()}
    operands |= {"params": ((program.params, hidden), task.dtype), "mask": (x.shape[:2], np.dtype(bool))}
    gradients = {"dx": x.shape, "dw_ih": w_ih.shape, "dw_hh": w_hh.shape}
    gradients |= {f"d{name}": w_hh.shape[:1] for name in family.biases} | {"dh0": h}
    if family.state:
        gradients[f"d{family.state}0"] = state
    if family.extra:
        gradients[f"d{family.extra}"] = program.params - extra_at, hidden
    if w_hr is not None:
        gradients["dw_hr"] = w_hr.shape
    return _Call(family, task, state, extra_at, operands, gradients)


def _booleans(mask: Array) -> Array:
    mask = devices.to_host(mask)
    ones = np.equal(mask, 1, order="C")
    if np.count_nonzero(mask) != np.count_nonzero(ones):
        raise ValueError(f"mask must hold only 0 and 1, got {mask[~ones & (mask != 0)][0]}")
    return ones


def _mask(value: Tensor | None, x: Array, copy: bool) -> Array:
    """The checked mask, as bool. Both its strides are 0 only if none was given, so that a back end can tell."""
    if value is None:
        return constant(np.broadcast_to(True, x.shape[:2]), x)
    mask, shape = checks.within_reach("mask", value, x), x.shape[:2]
    if mask.dtype.kind not in "biuf":
        raise TypeError(f"mask must hold booleans, or numbers that are 0 or 1; got {mask.dtype}")
    if mask.shape != shape:
        raise ValueError(f"mask must have shape {shape}, the (N, T) of x; got {mask.shape}")
    if mask.dtype != bool:
        return converted(_booleans, mask, bool)
    if copy or not any(mask.strides):
        return converted(operator.methodcaller("copy"), mask, bool, device=devices.number(mask))
    return mask


def _check_saved(saved: Array, task: Task) -> None:
    shape = (backend_of(saved).recurrent.saved_size(task),)
    if saved.shape != shape or saved.dtype != task.dtype or not saved.flags.c_contiguous:
        raise ValueError(f"saved must be as the forward call returned it, with {shape} values; got {saved.shape}")


def _contiguous(name: str, value: Tensor, like: Array, shape: Shape) -> Array:
    """Check an input and make it row-major. A user's cell may get its states and params as a list, which is stacked."""
    if name in ("state0", "dstate", "params") and isinstance(value, list | tuple):
        if len(value) != shape[0]:
            raise ValueError(f"{name} must have {shape[0]} entries of shape {shape[1:]}, got {len(value)}")
        entries = [checks.real(f"{name}[{i}]", entry, like, shape[1:]) for i, entry in enumerate(value)]
        array = layout.empty(shape, like)
        for i, entry in enumerate(entries):
            array[i] = entry
        return array
    array = checks.real(name, value, like, shape)
    return array if array.flags.c_contiguous else layout.dense(array, layout.row_major(array.ndim))


def _param_table(call: _Call, values: Sequence[Tensor | None], x: Array) -> Array:
    """A new matrix of the cell's params: the rows of each bias (zeros for None), then those of the extra parameter.

    It is float32 beside a 16-bit x. A family without biases is given the whole table, which may be float32 too.
    """
    family, gates, (shape, _) = call.family, call.task.program.gates, call.operands["params"]
    table = layout.empty(shape, layout.widened(x))
    for i, (name, bias) in enumerate(zip(family.biases, values, strict=False)):
        rows = table[i * gates : (i + 1) * gates].reshape(-1)
        rows[...] = 0 if bias is None else checks.real(name, bias, x, rows.shape)
    if family.extra and values[-1] is not None:
        like = table if not family.biases and values[-1].dtype == table.dtype else x
        table[call.extra_at :] = _contiguous(family.extra, values[-1], like, call.gradients[f"d{family.extra}"])
    elif shape[0] > call.extra_at:
        raise TypeError(f"params must be given for this cell, with shape {call.gradients['dparams']}; got None")
    return table


def forward(
    family: Family,
    program: Program,
    x: Tensor,
    w_ih: Tensor | Packed,
    w_hh: Tensor | Packed,
    params: Sequence[Tensor | None],
    h0: Tensor | None,
    state0: Tensor | None,
    options: tuple[Tensor | None, bool, str, bool, Tensor | None],
    eps: float | None = None,
    room: Array | None = None,
    w_hr: Tensor | Packed | None = None,
) -> tuple[Array, Array, Array, Saved | None]:
    """Plan a forward pass. Returns y, the last h and state, and what is saved for the backward pass.

    `params` are the family's biases and extra parameter, and `options` are (mask, reverse, masked, training, out).
    `eps` turns on layer normalisation of the projections. `room` is a buffer of `saved_size` for the saved values;
    a caller that gives it keeps the mask too, which is then not copied.
    """
    x, (mask, reverse, masked, training, out) = checks.real("x", x, halves=True), options
    (w_ih, ih), (w_hh, hh) = packing.unwrap("w_ih", w_ih, x, 0), packing.unwrap("w_hh", w_hh, x, 0)
    w_hr, hr = (None, None) if w_hr is None else packing.unwrap("w_hr", w_hr, x, 0)
    reset, training = checks.choice("masked", masked, ("carry", "reset")) == "reset", checks.flag("training", training)
    flags = eps is not None, reset, checks.flag("reverse", reverse)
    call = _describe(family, program, x, w_ih, w_hh, w_hr, *flags)
    y_shape = *x.shape[:2], call.task.outputs
    operands = x, _mask(mask, x, training and room is None), w_ih, w_hh, _param_table(call, params, x)
    h0 = None if h0 is None else _contiguous("h0", h0, x, call.gradients["dh0"])
    state0 = None if state0 is None else _contiguous(family.state + "0", state0, x, call.state_shape)
    if out is not None:
        inputs = dict(zip(_SAVED, operands, strict=False), w_hr=w_hr, h0=h0, **{family.state + "0": state0})
        out = checks.output(out, x, y_shape, **inputs)
    y = layout.empty(y_shape, x, layout.sequence_order(x)) if out is None else out
    time_loop, values = backend_of(x).recurrent, None
    if training:
        values = layout.empty((time_loop.saved_size(call.task),), layout.widened(x)) if room is None else room
        _check_saved(values, call.task)
    h, state = time_loop.forward(call.task, operands, w_hr, (ih, hh, hr), h0, state0, eps or 0.0, y, values)
    if values is None:
        return y, h, state, None
    return y, h, state, _saved(call, *operands, values, w_hr)


def _saved(call: _Call, *arrays: Array | None) -> Saved:
    saved = Saved(array for array in arrays if array is not None)
    saved._call = call
    return saved


def reopened(
    family: Family, program: Program, x: Tensor, w_ih: Tensor, w_hh: Tensor, params: Sequence[Tensor | None],
    options: tuple[Tensor | None, bool, str], eps: float | None, room: Tensor, w_hr: Tensor | None,
) -> Saved:  # fmt: skip
    """Rebuild the `Saved` of a `forward` call with these arguments. `options` are (mask, reverse, masked)."""
    x, (mask, reverse, masked) = checks.real("x", x, halves=True), options
    w_ih, w_hh = checks.real("w_ih", w_ih, x), checks.real("w_hh", w_hh, x)
    room = checks.real("saved", room, layout.widened(x))
    w_hr = None if w_hr is None else checks.real("w_hr", w_hr, x)
    call = _describe(family, program, x, w_ih, w_hh, w_hr, eps is not None, masked == "reset", reverse)
    return _saved(call, x, _mask(mask, x, False), w_ih, w_hh, _param_table(call, params, x), room, w_hr)


def _opened(family: Family, saved: Any) -> _Call:
    call = getattr(saved, "_call", None) if isinstance(saved, Saved) else None
    if call is None or call.family != family:
        got = "None, as from training=False" if saved is None else saved if call else type(saved).__name__
        raise TypeError(f"saved must be the .saved of a call of {family.name} with training=True, got {got}")
    for name, (shape, dtype) in call.operands.items():
        array = saved[_SAVED.index(name)]
        if array.shape != shape or array.dtype != dtype:
            raise ValueError(f"saved needs {name} to stay {dtype} of shape {shape}, got {array.dtype}, {array.shape}")
        if name.startswith("w_") and dtype != saved[0].dtype:
            needed, got = dtypes.described(saved[0].dtype), dtypes.described(dtype)
            raise TypeError(f"{name} must be {needed} for a backward pass, as x is; got a snapshot in {got}")
    return call


def is_projected(saved: Any) -> bool:
    return isinstance(saved, Saved) and len(saved) == len(_SAVED)


def backward(
    family: Family,
    dy: Tensor | None,
    saved: Any,
    dh: Tensor | None,
    dstate: Tensor | None,
    needs: Sequence[bool],
    out: Sequence[Tensor | None] | None,
    accumulate: bool,
) -> list[Array | None]:
    """Plan the gradients of x, both weights, the biases, h0 and, if there are any, state0, the extra and w_hr."""
    call = _opened(family, saved)
    task, state_shape, extra_at, shapes = call.task, call.state_shape, call.extra_at, call.gradients
    x, _, w_ih, w_hh, params, values = saved[:6]
    w_hr = saved[6] if task.projection else None
    _check_saved(values, task)
    dy = None if dy is None else checks.real("dy", dy, x, (task.batch, task.steps, task.outputs))
    dh = None if dh is None else _contiguous("dh", dh, x, shapes["dh0"])
    dstate = None if dstate is None else _contiguous("d" + family.state, dstate, x, state_shape)
    inputs = {} if out is None else dict(zip(_SAVED, saved, strict=False), dy=dy, dh=dh, **{"d" + family.state: dstate})
    outs = checks.gradient_outputs(needs, out, accumulate, x, shapes, **inputs)
    wanted = dict(zip(shapes, zip(needs, outs, strict=True), strict=True))
    has_extra = len(params) > extra_at
    if family.extra and not has_extra and wanted[name := f"d{family.extra}"][1] is not None:
        place = list(shapes).index(name)
        raise ValueError(f"out[{place}] must be None, since the forward call had no {family.extra}; got an array")

    like = layout.widened(x) if accumulate else x  # so that a sum with `out` is rounded only once

    def weight_gradient(name: str, w: Array | None) -> Array | None:
        needed, given = wanted.get(name, (False, None))
        if w is None or not needed:
            return None
        return layout.empty(w.shape, like, layout.order_of(w)) if given is None or accumulate else given

    dx = None if accumulate else outs[0]
    if needs[0] and (dx is None or (dx.shape[2] > 1 and dx.strides[2] != dx.itemsize)):
        dx = layout.empty(x.shape, like, layout.sequence_order(x))
    dweights = dw_ih, dw_hh, dw_hr = tuple(map(weight_gradient, ("dw_ih", "dw_hh", "dw_hr"), (w_ih, w_hh, w_hr)))
    time_loop = backend_of(x).recurrent
    dparams, dh0, dstate0 = time_loop.backward(task, saved[:5], w_hr, values, dy, dh, dstate, dx, dweights)
    gates = task.program.gates
    results = [dx, dw_ih, dw_hh, *[dparams[at : at + gates].ravel() for at in range(0, extra_at, gates)], dh0]
    if family.state:
        results.append(dstate0.reshape(state_shape))
    if family.extra:
        results.append(dparams[extra_at:] if has_extra else None)
    if task.projection:
        results.append(dw_hr)
    return [
        write_back_sums(result, given, x, accumulate) if needed and result is not None else None
        for needed, result, given in zip(needs, results, outs, strict=True)
    ]
