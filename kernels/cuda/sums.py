"""Sums of a formula over any axes of its operands.

A block's threads are spread over outputs and over terms, with neighbours along whichever is faster in memory, and add
their parts in a tree. A long sum is cut into slices, which a second launch adds. There are no atomics.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from hotloop.kernels import math as formula_math
from hotloop.kernels.core import dtypes, layout
from hotloop.kernels.core.devices import Array, DType
from hotloop.kernels.core.integers import ceil_div, clip
from hotloop.kernels.core.strides import Shape, merged

from . import elementwise
from .jit import formulas, indexing
from .jit.indexing import Divisor, Walk
from .jit.intrinsics import Quad, Value, choose, load_aligned, shared, store_aligned, store_quad, unrolled, where
from .jit.toolkit import cuda
from .runtime.launcher import Kernel, Launch, Ptr, variants
from .tuning import BLOCKS, SUM_TERMS, THREADS

_MOST_AXES = 3  # that the kernel keeps, and that it sums


class Plan(NamedTuple):
    """The walks over the axes that are kept and over those that are summed, and how threads share a sum."""

    kept: Walk  # the inputs and the results
    summed: Walk
    length: Any  # of the axis that is cut in quads
    steps: tuple[Any, ...]  # along it
    along: Any  # whether that axis is summed
    depth: Any  # the threads that share a sum: a power of two
    slices: Divisor
    span: Any  # the terms of a slice
    slice_step: Any  # in the results


Sums = tuple[Quad, ...]


def _plus(a: Sums, b: Sums) -> Sums:
    return tuple(tuple(x + y for x, y in zip(*pair, strict=True)) for pair in zip(a, b, strict=True))


@variants
def _kernel(dtype: DType, source: str, inputs: int, numbers: int, results: int) -> Kernel:
    formula = formulas.compiled(source)

    @unrolled
    def begin(plan: Plan, block: Value, thread: Value, like: Value) -> Any:
        """The thread's output and slice, its rank among those that share them, and the distance between ranks."""
        block, part = indexing.divided(block, plan.slices)
        width, along = THREADS // plan.depth, plan.along != 0
        n = block * width + where(along, thread // plan.depth, thread & width - 1)
        rank, apart = where(along, thread & plan.depth - 1, thread // width), where(along, 1, width)
        return n < plan.kept.size, indexing.places(n, plan.kept), part, rank, apart, ((like.zero,) * 4,) * results

    @unrolled
    def add(sums: Sums, plan: Plan, start: Any, k: Value, arrays: Any, given: Any) -> Sums:
        at = [a + b for a, b in zip(start, indexing.places(k, plan.summed), strict=True)]
        count = plan.length - at[-1]
        quads = tuple(elementwise.load_operand(arrays[i] + at[i], plan.steps[i], count) for i in range(inputs))
        terms = formulas.on_quads(formula, quads, given)
        return _plus(sums, tuple(tuple(where(count > i, x, 0) for i, x in enumerate(quad)) for quad in terms))

    @unrolled
    def offer(sums: Sums, thread: Value, like: Value) -> None:
        for i, quad in enumerate(sums):
            store_aligned(shared(like) + (i * THREADS + thread) * 4, quad)

    @unrolled
    def take(sums: Sums, thread: Value, like: Value) -> Sums:
        return _plus(sums, tuple(load_aligned(shared(like) + (i * THREADS + thread) * 4) for i in range(results)))

    @unrolled
    def finish(sums: Sums, plan: Plan, start: Any, part: Value, arrays: Any, divisor: Value) -> None:
        for i, (a, b, c, d) in enumerate(sums, inputs):
            place, count = arrays[i] + (start[i] + part * plan.slice_step), plan.length - start[-1]
            one = functools.partial(place.__setitem__, 0, ((a + b) + (c + d)) / divisor)
            four = functools.partial(store_quad, place, plan.steps[i], count, tuple(x / divisor for x in (a, b, c, d)))
            choose(plan.along != 0, one, four)

    @cuda.jit
    def total(plan: Plan, arrays: tuple[Ptr, ...], given: tuple[float, ...], divisor: float) -> None:
        thread, like = cuda.threadIdx.x, arrays[0]
        live, start, part, rank, apart, sums = begin(plan, cuda.blockIdx.x, thread, like)
        k, stop = part * plan.span + rank, min((part + 1) * plan.span, plan.summed.size) if live else 0
        while k < stop:  # a range would divide
            sums = add(sums, plan, start, k, arrays, given)
            k += plan.depth
        half = plan.depth >> 1
        while half:
            if half <= rank < 2 * half:
                offer(sums, thread, like)
            cuda.syncthreads()
            if rank < half:
                sums = take(sums, thread + half * apart, like)
            half >>= 1
        if live and rank == 0:
            finish(sums, plan, start, part, arrays, divisor)

    return Kernel(total, THREADS)


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _launch(source: str, inputs: Sequence[Array], results: Sequence[Array], numbers: int) -> Launch | None:
    """The launch for `run`, or None if there are more axes than the kernel walks."""
    shape, dtype, count = inputs[0].shape, dtypes.widened(inputs[0].dtype), len(inputs) + len(results)
    steps = [indexing.steps(array, len(shape)) for array in (*inputs, *results)]
    axes = merged(sorted(zip(shape, *steps, strict=True), key=lambda axis: abs(axis[1]) or math.inf))
    kept, summed = (merged([axis for axis in axes if bool(axis[-1]) == flag]) for flag in (True, False))
    if max(len(kept), len(summed)) > _MOST_AXES:
        return None
    along = not (axes and axes[0][-1])
    length, *inner = (summed if along else kept)[0] if axes else (1,) * (1 + count)
    outputs, terms = indexing.walk(kept, count, _MOST_AXES, not along), indexing.walk(summed, count, _MOST_AXES, along)
    depth = min(_power_of_two(ceil_div(terms.size, SUM_TERMS[0])), THREADS)
    if not along:
        depth = min(depth, THREADS // min(_power_of_two(outputs.size), 32))
    blocks = ceil_div(outputs.size, THREADS // depth)
    turns = clip(ceil_div(terms.size * blocks, depth * 4 * BLOCKS), *SUM_TERMS)
    span = depth * (turns if terms.size > 4 * SUM_TERMS[0] * depth else 4 * SUM_TERMS[0])
    slices, step = ceil_div(terms.size, span), results[0].size
    plan = Plan(outputs, terms, length, tuple(inner), int(along), depth, indexing.divisor(slices), span, step)
    kernel = _kernel(dtype, source, len(inputs), numbers, len(results))
    return Launch(kernel, plan, blocks * slices, THREADS * 4 * len(results) * dtype.itemsize)


def _same(*values: Any) -> Any:
    return values


def run(
    source: str, inputs: Sequence[Array], results: Sequence[Array], numbers: Sequence[float] = (), divisor: float = 1.0
) -> None:
    """Set each result to its sum of `formula(*inputs, *numbers)` over the axes along which it is broadcast, divided.

    All broadcast to the first input, which is not empty. The results have one shape.
    """
    lead, wide = inputs[0], layout.widened(inputs[0])
    if (launch := _launch(source, inputs, results, len(numbers))) is None:  # store the terms so that their axes merge
        shape = (1,) * (lead.ndim - results[0].ndim) + results[0].shape
        order = tuple(sorted(range(lead.ndim), key=lambda axis: shape[axis] == 1))
        terms, dense = ([layout.empty(lengths, wide, order) for _ in results] for lengths in (lead.shape, shape))
        elementwise.run(source, inputs, terms, numbers)
        add(terms, dense, divisor)
        for made, result in zip(dense, results, strict=True):
            layout.copy(made.reshape(result.shape), result)
    elif (slices := launch.plan.slices.value) == 1:
        launch.add_step((*inputs, *results), tuple(numbers), divisor)
    else:
        order = 0, *[axis + 1 for axis in layout.order_of(results[0])]
        parts = [layout.empty((slices, *result.shape), wide, order) for result in results]
        firsts = [part[0] for part in parts]
        into_parts = _launch(source, inputs, firsts, len(numbers))
        assert into_parts is not None
        into_parts.add_step((*inputs, *firsts), tuple(numbers), 1.0)
        add(parts, results, divisor)


def add(inputs: Sequence[Array], results: Sequence[Array], divisor: float = 1.0) -> None:
    """`run` without a formula: each result is the sum of one input."""
    run(formulas.traced(_same, len(inputs)), inputs, results, (), divisor)


def sum_to(x: Array, shape: Shape, order: layout.Order) -> Array:
    """Sum a non-empty `x` over the axes that are 1 in `shape`. The result is dense in `order`, and not narrow."""
    add([x], [result := layout.empty(shape, layout.widened(x), order)])
    return result


_TERMS = {
    "values": lambda x: x,
    "nonzeros": lambda x: x != 0,
    "magnitudes": abs,
    "squares": lambda x: x * x,
}


def total(x: Array, of: str) -> Array:
    """A vector of one, in the dtype of x: the sum of its "values", "nonzeros", "magnitudes" or "squares"."""
    result = layout.empty((1,) * max(x.ndim, 1), x)
    if x.size:
        run(formulas.traced(_TERMS[of], 1), [x.reshape(x.shape or 1)], [result])
    else:
        result.fill(0)
    return result.reshape(1)


def _split(x: Any, magnitude: Any) -> tuple[Any, Any]:
    """x as a part so coarse that its sums up to `magnitude` are exact in any order, and the rest."""
    grid = 4 * magnitude
    high = formula_math.where(grid < math.inf, (x + grid) - grid, 0)
    return high, x - high


def _rest(x: Any, first: Any) -> Any:
    return abs(_split(x, first)[1])


def _three_parts(x: Any, first: Any, second: Any) -> Any:
    high, rest = _split(x, first)
    return high, *_split(rest, second)


def _joined(high: Any, middle: Any, low: Any) -> Any:
    return (high + middle) + low


def careful_total(x: Array) -> Array:
    """The sum of an array that is not empty, in three passes. As on the CPU, terms that cancel give 0."""
    x = x.reshape(x.shape or 1)
    first = total(x, "magnitudes").reshape(())
    second, *parts = (layout.empty((), x) for _ in range(4))
    run(formulas.traced(_rest, 2), [x, first], [second])
    run(formulas.traced(_three_parts, 3), [x, first, second], parts)
    return elementwise.apply(_joined, parts, parts[0])


def _two_squares(x: Any, shrunk: Any) -> Any:
    return x * x, (x * shrunk) ** 2


def _root(squares: Any, smaller: Any, shrunk: Any) -> Any:
    return formula_math.where(squares < math.inf, squares.sqrt(), smaller.sqrt() / shrunk)


def norm(vectors: Sequence[Array], shrunk: float) -> Array:
    """The L2 norm of all vectors together. In case their squares overflow, it also sums those of `x * shrunk`."""
    parts, totals = layout.zeros((len(vectors), 2), vectors[0]), layout.empty((2,), vectors[0])
    for vector, part in zip(vectors, parts, strict=True):
        if vector.size:
            run(formulas.traced(_two_squares, 2), [vector], list(part), [shrunk])
    add([parts], [totals])
    return elementwise.apply(_root, list(totals), layout.empty((), totals), shrunk)
