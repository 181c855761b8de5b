"""The selective scan of Gu and Dao, "Mamba: linear-time sequence modeling with selective state spaces", 2023."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core import checks, layout
from hotloop.kernels.core.checks import Array, Shape, Tensor
from hotloop.kernels.core.views import backend_of

from .dispatch import planned
from .sums import reduce_to

CHUNK = 32  # the steps from one checkpoint to the next
_OPTIONAL = "d", "h0"


class ScanResult(NamedTuple):
    y: Array
    h: Array
    saved: Array | None


class ScanGradients(NamedTuple):
    dx: Array | None
    ddelta: Array | None
    da: Array | None
    db: Array | None
    dc: Array | None
    dd: Array | None
    dh0: Array | None


def _operand_shapes(x: Shape, a: Shape) -> dict[str, Shape]:
    """The shape of each operand, which follows from those of x and a. Sizes may be symbolic."""
    if len(x) != 3:
        raise ValueError(f"x must be (N, T, C), got shape {x}")
    batch, steps, channels = x
    if len(a) != 2 or a[0] != channels or a[1] == 0:
        raise ValueError(f"a must be (C, S), with the {channels} channels of x and at least one state; got shape {a}")
    by_step = batch, steps, a[1]
    return {"x": x, "delta": x, "a": a, "b": by_step, "c": by_step, "d": (channels,), "h0": (batch, *a)}


def check_shapes(operands: Mapping[str, Any]) -> None:
    """Check the seven operands, by name, which may be any framework's arrays."""
    for name, array in operands.items():
        if array is None and name not in _OPTIONAL:
            raise TypeError(f"{name} must be an array, got None")
    for name, shape in _operand_shapes(tuple(operands["x"].shape), tuple(operands["a"].shape)).items():
        if operands[name] is not None and tuple(operands[name].shape) != shape:
            raise ValueError(f"{name} must have shape {shape}, got {tuple(operands[name].shape)}")


def result_shapes(x: Any, a: Any, training: bool = True, **_: Any) -> list[Shape]:
    """The shapes of y, h and `saved`. The arrays may be any framework's."""
    batch, steps, _channels = x.shape
    checkpoints = (steps - 1) // CHUNK if training and steps > 0 else 0
    return [tuple(x.shape), (batch, *a.shape), (batch, checkpoints, *a.shape)]


def _checked_operands(**given: Tensor | None) -> dict[str, Any]:
    x = checks.real("x", given.pop("x"), halves=True)
    operands = {"x": x} | {name: None if v is None else checks.real(name, v, x) for name, v in given.items()}
    check_shapes(operands)
    return operands


def _row_major(array: Array | None) -> Array | None:
    return None if array is None else layout.dense(array, layout.row_major(array.ndim))


@planned()
def selective_scan(
    x: Tensor,
    delta: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None = None,
    *,
    h0: Tensor | None = None,
    training: bool = True,
    out: Tensor | None = None,
    saved_out: Tensor | None = None,
) -> ScanResult:
    """At each step, `h = exp(delta * a) * h + delta * b * x`, and `y = sum(c * h) + d * x` over the S states.

    x, delta and y are (N, T, C); a is (C, S); b and c are (N, T, S); d is (C,); h0 and the last state h are (N, C, S).
    With `training`, `saved` (N, (T - 1) // 32, C, S) holds the state after every 32nd step, for the backward pass.
    It is float32 for operands of 16 bits. `out` takes y, and `saved_out` takes `saved`.
    """
    operands = _checked_operands(x=x, delta=delta, a=a, b=b, c=c, d=d, h0=h0)
    x, delta, a, b, c, d, h0 = operands.values()
    _, h_shape, saved_shape = result_shapes(x, a, checks.flag("training", training))
    out, wide = checks.output(out, x, x.shape, **operands), layout.widened(x)
    if saved_out is not None:
        saved_out = checks.writable("saved_out", saved_out, wide, saved_shape, out=out, **operands)
    y = layout.empty(x.shape, x, layout.order_of(x)) if out is None else out
    h, saved = layout.empty(h_shape, x), layout.output_buffer(saved_out, saved_shape, wide, layout.row_major(4))
    if x.size:
        a, d, h0 = map(_row_major, (a, d, h0))
        backend_of(x).scan.forward(CHUNK, x, delta, a, b, c, d, h0, y, h, saved if saved.size else None)
    else:
        h[...] = 0 if h0 is None else h0
    return ScanResult(y, h, layout.write_back(saved, saved_out) if training else None)


@planned()
def selective_scan_backward(
    dy: Tensor | None,
    x: Tensor,
    delta: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None = None,
    *,
    h0: Tensor | None = None,
    dh: Tensor | None = None,
    saved: Tensor | None = None,
    needs: Sequence[bool] = (True,) * 7,
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> ScanGradients:
    """The gradients of `selective_scan`, from those of y and of the last state h. Either may be None, for zeros.

    It computes the states again, one time chunk at a time, from the checkpoints in `saved`. Without those, it first
    repeats the forward pass.
    """
    operands = _checked_operands(x=x, delta=delta, a=a, b=b, c=c, d=d, h0=h0)
    x, delta, a, b, c, d, h0 = operands.values()
    given = zip(("dy", "dh", "saved"), (dy, dh, saved), (x, x, layout.widened(x)), result_shapes(x, a), strict=True)
    dy, dh, saved = (None if v is None else checks.real(name, v, like, shape) for name, v, like, shape in given)
    shapes = {"d" + name: shape for name, shape in _operand_shapes(x.shape, a.shape).items()}
    outs = checks.gradient_outputs(needs, out, accumulate, x, shapes, dy=dy, dh=dh, saved=saved, **operands)
    if not any(needs):
        return ScanGradients(*[None] * len(shapes))
    if not x.size:
        gradients = [layout.zeros(shape, x) for shape in shapes.values()]
        gradients[-1][...] = 0 if dh is None else dh
        return ScanGradients(*layout.write_back_gradients(needs, gradients, outs, accumulate))

    def sequence_buffer(index: int, like: Array) -> Array | None:
        if outs[index] is not None and not accumulate:
            return outs[index]
        order = layout.order_of(like)
        return layout.output_buffer(outs[index], x.shape, x, order, accumulate) if needs[index] else None

    if x.shape[1] <= CHUNK:
        saved = None
    elif saved is None:
        saved = selective_scan(x, delta, a, b, c, h0=h0).saved
    if dy is None:
        dy = np.broadcast_to(layout.zeros((), x), x.shape)
    a, d, h0, dh, saved = map(_row_major, (a, d, h0, dh, saved))
    dx, ddelta = sequence_buffer(0, x), sequence_buffer(1, delta)
    dh0 = layout.output_buffer(outs[6], shapes["dh0"], x, layout.row_major(3), accumulate)
    # The back end gives da, db, dc and dd as partial sums, along a further first axis.
    parts = backend_of(x).scan.backward(CHUNK, dy, x, delta, a, b, c, d, h0, dh, saved, dx, ddelta, dh0)
    sums = [reduce_to(part, part.shape[1:]) if needed else None for part, needed in zip(parts, needs[2:6], strict=True)]
    gradients = layout.write_back_gradients(needs, [dx, ddelta, *sums, dh0], outs, accumulate)
    return ScanGradients(*(None if gradient is None else layout.converted(gradient, x) for gradient in gradients))
