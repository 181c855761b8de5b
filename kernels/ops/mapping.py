"""Element-wise formulas and their gradients over checked operands, for other operations and for the layers.

An operand is an array or a number, which broadcast as in NumPy, or a `Noise`, which comes after all others. The first
floating-point array sets the dtype, or the first on a GPU if there is one. A number is passed at run time, so unlike a
constant in the formula it can change without a compile.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from hotloop.kernels.core import devices, dtypes, layout
from hotloop.kernels.core.checks import Array, Shape
from hotloop.kernels.core.problems import Noise
from hotloop.kernels.core.strides import broadcast_steps
from hotloop.kernels.core.views import View, backend_of
from hotloop.kernels.formulas import random, tracing
from hotloop.kernels.math import where

from . import sums
from .dispatch import planned

Formula: TypeAlias = Callable[..., Any]
Operand: TypeAlias = Any
_planned = planned("operands", "seed", "first_row")


def _result_order(arrays: Sequence[Array], shape: tuple[int, ...]) -> layout.Order:
    """The memory order of the largest array. Axes along which that is broadcast keep their places."""
    steps = (broadcast_steps(array.shape, array.strides, len(shape)) for array in arrays)
    lead = max(steps, key=lambda entry: math.prod(n for n, step in zip(shape, entry, strict=True) if step))
    known = [axis for axis in range(len(shape)) if lead[axis]]
    ranked = iter(sorted(known, key=lambda axis: -abs(lead[axis])))
    return tuple(next(ranked) if axis in known else axis for axis in range(len(shape)))


def run(source: str, operands: Sequence[Operand], out: Array | None) -> Array:
    """Plans a traced formula whose operands broadcast to the first. The result is `out` if that is given."""
    like, order = operands[0], layout.order_of(operands[0])
    result = layout.empty(like.shape, like, order) if out is None else out
    if result.size:
        backend_of(like).elementwise.evaluate(source, operands, [], [result], order)
    return result


def _like(operands: Sequence[Operand]) -> Any:
    arrays: list[Any] = [operand for operand in operands if isinstance(operand, View)]
    return max((array for array in arrays if dtypes.is_real(array.dtype)), key=devices.on_gpu)


def _run(
    results: Callable[..., Sequence[tracing.Real]], operands: Sequence[Operand], new: Callable[..., list[Array]]
) -> list[Array]:
    """Plans `results(*operands)`, into the arrays that `new(shape, order)` gives."""
    shape = np.broadcast_shapes(*(getattr(operand, "shape", ()) for operand in operands))
    arrays: list[Any] = [operand for operand in operands if isinstance(operand, View)]
    values, order = results(*tracing.arguments(len(operands))), _result_order(arrays, shape)
    if (made := new(shape, order))[0].size:
        noises = [random.keyed(operand) for operand in operands if isinstance(operand, Noise)]
        source = tracing.source([*map(tracing.real, values)], {})
        backend_of(made[0]).elementwise.evaluate(source, operands[: len(operands) - len(noises)], noises, made, order)
    return made


@_planned
def evaluate(formula: Formula, *operands: Operand, out: Array | None = None) -> Array:
    """`formula(*operands)` for each element. `out` may be one of the operands, but must not overlap them otherwise."""

    def new(shape: Shape, order: layout.Order) -> list[Array]:
        return [layout.empty(shape, _like(operands), order) if out is None else out]

    return _run(lambda *values: [formula(*values)], operands, new)[0]


@_planned
def gradients(
    formula: Formula, dy: Operand, operands: Sequence[Operand], needs: Sequence[bool], unrounded: Sequence[bool] = ()
) -> list[Array | None]:
    """The vjp of a formula: for each flag in `needs`, a new gradient shaped like that operand, or None.

    The gradients that `unrounded` flags are to be added to others, and so are float32 where they would have 16 bits.
    """
    wanted, results = [i for i, needed in enumerate(needs) if needed], list[Array | None]([None] * len(needs))
    like, shapes = _like((dy, *operands)), [getattr(operand, "shape", ()) for operand in operands]
    likes = [layout.widened(like) if unrounded and unrounded[i] else like for i in range(len(needs))]

    def backward(upstream: tracing.Value, *values: tracing.Value) -> Sequence[tracing.Real]:
        return tracing.vjp([tracing.real(formula(*values))], [upstream], [values[i] for i in wanted])

    def new(shape: Shape, order: layout.Order) -> list[Array]:
        return [layout.empty(shape, likes[i] if shapes[i] == shape else layout.widened(like), order) for i in wanted]

    for i, full in zip(wanted, _run(backward, (dy, *operands), new) if wanted else (), strict=True):
        results[i] = layout.converted(sums.reduce_to(full, shapes[i]), likes[i])
    return results


def masked(mask: Any, x: Any) -> Any:
    """A formula: `x`, or 0 where the mask is 0."""
    return where(mask, x, 0)
