"""Element-wise formulas and their gradients over checked operands, for other front functions and for the layers.

An operand is an array or a number, which broadcast as in NumPy, or a `Noise`; noises come last. The first array of
reals sets the dtype, or the first on a GPU. A number is passed at run time, so unlike a constant in the formula it
costs no compile.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hotloop.kernels import cuda
from hotloop.kernels.core import checks, devices, layout, replay
from hotloop.kernels.core.checks import Array, DType, Shape
from hotloop.kernels.cpu import elementwise as cpu
from hotloop.kernels.cpu.jit.integers import ceil_div, even_size
from hotloop.kernels.cpu.jit.memory import data_address
from hotloop.kernels.cpu.jit.target import VECTOR_BYTES
from hotloop.kernels.cpu.runtime.launcher import Schedule
from hotloop.kernels.cpu.tuning import LINE_BYTES, STREAM_BYTES
from hotloop.kernels.formulas import tracing
from hotloop.kernels.formulas.captures import remembered
from hotloop.kernels.math import where

from . import sums

Formula: TypeAlias = Callable[..., Any]
_Layout: TypeAlias = tuple[Shape, Shape | None]  # a shape, and an array's strides


class Noise(NamedTuple):
    """Uniform numbers in (0, 1), which follow from the seed and their place in `shape`; they repeat after 2**32."""

    seed: int
    shape: Shape
    stream: int = 0  # for several operands from one seed
    first_row: int = 0  # of a larger array, whose numbers these are from there on

    @property
    def start(self) -> int:
        return self.first_row * math.prod(self.shape[1:]) % 2**32 if self.first_row else 0


Operand: TypeAlias = Array | float | Noise


class _Traced(NamedTuple):
    source: str
    arrays: int  # numbers included
    noises: int
    results: int


@remembered
def _forward(formula: Formula, arrays: int, noises: int) -> _Traced:
    return _Traced(tracing.trace(lambda *values: [formula(*values)], arrays + noises), arrays, noises, 1)


@remembered
def _backward(formula: Formula, arrays: int, noises: int, *wanted: int) -> _Traced:
    """`(dy, *operands)` -> the wanted gradients."""
    dy, *values = tracing.arguments(1 + arrays + noises)
    gradients = tracing.pull_back([tracing.real(formula(*values))], [dy], [values[i] for i in wanted])
    return _Traced(tracing.source(gradients, {}), 1 + arrays, noises, len(wanted))


def _steps(given: _Layout, rank: int) -> list[int]:
    """Along each axis of the result: bytes for an array, and positions for a noise."""
    shape, strides = given
    strides = strides or tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return [0] * (rank - len(shape)) + [stride * (n > 1) for n, stride in zip(shape, strides, strict=True)]


@functools.lru_cache(maxsize=4096)
def _arrange(itemsize: int, *layouts: _Layout) -> tuple[Shape, layout.Order, list[int]]:
    """The result's shape, the memory order of the largest array, and the arrays that must be copied to suit that."""
    shape = np.broadcast_shapes(*(own for own, _ in layouts))
    steps = {i: _steps(given, len(shape)) for i, given in enumerate(layouts) if given[1] is not None}
    lead = max(steps.values(), key=lambda own: math.prod(n for n, step in zip(shape, own, strict=True) if step))
    known = [axis for axis in range(len(shape)) if lead[axis]]
    ranked = iter(sorted(known, key=lambda axis: -abs(lead[axis])))
    order = tuple(next(ranked) if axis in known else axis for axis in range(len(shape)))
    inner = [axis for axis in order if shape[axis] > 1][-1:]
    return shape, order, [i for i, own in steps.items() for axis in inner if own[axis] not in (0, itemsize)]


@functools.lru_cache(maxsize=4096)
def _plan(formula: _Traced, dtype: DType, shape: Shape, order: layout.Order, *layouts: _Layout) -> Callable[..., None]:
    steps, count, size = [_steps(given, len(shape)) for given in layouts], len(layouts), dtype.itemsize
    axes: list[list[int]] = []
    for axis in order:
        n, own = shape[axis], [entry[axis] for entry in steps]
        if axes and axes[-1][1:] == [n * step for step in own]:  # it continues the axis before it, in all operands
            axes[-1] = [axes[-1][0] * n, *own]
        elif n > 1:
            axes.append([n, *own])
    axes = [[1] + [0] * count] * (2 - len(axes)) + axes
    height, width = axes[-2][0], axes[-1][0]
    columns = even_size(width, STREAM_BYTES // size, LINE_BYTES // size)
    rows = even_size(height, STREAM_BYTES // size // columns, 1)
    items = math.prod(axis[0] for axis in axes[:-2]) * ceil_div(height, rows) * ceil_div(width, columns)
    work = math.prod(shape) // width * ceil_div(width * size, VECTOR_BYTES) * 4 * count
    table = np.array(axes, np.int64)
    schedule = Schedule(items, scratch_bytes=8 * cpu.ENTRY_WORDS * count, work=work)
    routine = cpu.map_routine(*formula).address(dtype)
    return cpu.walk.prepared(dtype, schedule, routine, table, len(axes), count, rows, columns)


def _run_on_gpu(
    formula: _Traced, given: Sequence[Any], noises: list[Noise], like: Array, out: Array | None
) -> list[Array]:
    """What is on the host is brought over: a single number as an argument of the launch."""
    numbers = tuple([not devices.on_gpu(operand) and not np.ndim(operand) for operand in given])
    arrays = [devices.converted(operand, like) for operand, number in zip(given, numbers, strict=True) if not number]
    layouts = [(array.shape, array.strides) for array in arrays], [(noise.shape, None) for noise in noises]
    shape, order, _ = _arrange(like.itemsize, *layouts[0], *layouts[1])
    made = [layout.empty(shape, like, order) if out is None else out for _ in range(formula.results)]
    random = [cuda.mapping.random(n.start, replay.key(n.seed, n.stream), n.shape, like) for n in noises]
    values = [float(operand) for operand in itertools.compress(given, numbers)]
    cuda.mapping.run(cuda.mapping.numbers_last(formula.source, numbers), arrays, made, values, random)
    return made


def _run(formula: _Traced, operands: Sequence[Operand], out: Array | None = None) -> list[Array]:
    given: Any = operands[: formula.arrays]
    noises: Any = operands[formula.arrays :]
    reals = [operand for operand in given if getattr(operand, "ndim", None) is not None and operand.dtype.kind == "f"]
    for like in reals:
        if devices.on_gpu(like):
            return _run_on_gpu(formula, given, noises, like, out)
    dtype = next(operand.dtype for operand in reals if isinstance(operand, np.ndarray))
    arrays = [checks.plain("x", operand, dtype) for operand in given]
    random: list[_Layout] = [(noise.shape, None) for noise in noises]
    shape, order, awkward = _arrange(dtype.itemsize, *[(array.shape, array.strides) for array in arrays], *random)
    for i in awkward:
        arrays[i] = layout.dense(arrays[i][(None,) * (len(shape) - arrays[i].ndim)], order)
    made = [layout.workplace(out, shape, dtype, order) for _ in range(formula.results)]
    if made[0].size:
        layouts = [(array.shape, array.strides) for array in arrays], random, [(shape, y.strides) for y in made]
        starts = [*map(data_address, arrays), *[noise.start for noise in noises], *map(data_address, made)]
        words = np.array(starts * 2, np.int64)
        for place, noise in enumerate(noises, len(starts) + len(arrays)):
            replay.set_key(words, place, noise.seed, noise.stream)
        replay.keep(*arrays, *made)
        _plan(formula, dtype, shape, order, *layouts[0], *layouts[1], *layouts[2])(words)
    return made


def _counts(operands: Sequence[Operand]) -> tuple[int, int]:
    noises = sum([isinstance(operand, Noise) for operand in operands])
    return len(operands) - noises, noises


def evaluate(formula: Formula, *operands: Operand, out: Array | None = None) -> Array:
    """`out` has the result's shape, and may be one of the operands, but must not overlap them otherwise."""
    return layout.deliver(_run(_forward(formula, *_counts(operands)), operands, out)[0], out)


def gradients(formula: Formula, dy: Array, operands: Sequence[Operand], needs: Sequence[bool]) -> list[Array | None]:
    """For each of the `needs`, a fresh array like that operand, or None."""
    wanted, results = [i for i, needed in enumerate(needs) if needed], list[Array | None]([None] * len(needs))
    if wanted:
        made = _run(_backward(formula, *_counts(operands), *wanted), (dy, *operands))
        for i, full in zip(wanted, made, strict=True):
            results[i] = sums.reduce_to(full, getattr(operands[i], "shape", ()))
    return results


def masked(mask: Any, x: Any) -> Any:
    """A formula: `x`, or 0 where the mask is."""
    return where(mask, x, 0)
