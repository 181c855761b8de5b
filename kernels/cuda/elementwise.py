"""Any element-wise formula over operands at any strides. A thread does one quad, and memory bandwidth bounds it."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from hotloop.kernels.core.checks import Array, DType, Shape
from hotloop.kernels.cpu.elementwise import MIXING, RANDOM_BITS
from hotloop.kernels.cpu.jit.integers import ceil_div

from .jit import formulas, indexing
from .jit.indexing import Walk
from .jit.intrinsics import Quad, Value, cast, choose, i32, load_quad, store_quad, unrolled
from .jit.toolkit import cuda
from .runtime.launcher import Kernel, Launch, Ptr, real, variants

THREADS, _MOST_AXES = 256, 5
Layout = tuple[Shape, Shape]  # a shape, and strides in bytes


class Plan(NamedTuple):
    over: Walk  # the inputs, the noises and the results
    length: Any  # of the axis that is cut in quads
    steps: tuple[Any, ...]  # along it


def load_operand(pointer: Value, step: Value, count: Value) -> Quad:
    """Of an operand that may be broadcast. `count` is positive."""
    return choose(step == 0, lambda: (pointer[0],) * 4, lambda: load_quad(pointer, step, count))


def _uniform(key: Value, position: Value, like: Value) -> Value:
    """The CPU's numbers."""
    x = i32(position)
    for half in i32(key), i32(key >> 32):
        x ^= half
        for shift, factor in MIXING:
            x = (x ^ x >> shift) * factor
    return (cast(x >> 32 - RANDOM_BITS, like.zero.type) + 0.5) * 2.0**-RANDOM_BITS


@variants
def _kernel(dtype: DType, source: str, inputs: int, numbers: int, noises: int) -> Kernel:
    formula = formulas.compiled(source)

    @unrolled
    def quad(n: Value, plan: Plan, arrays: Any, given: Any, random: Any) -> None:
        *at, position = indexing.places(n, plan.over)
        count, steps = plan.length - position, plan.steps
        quads = [load_operand(arrays[i] + at[i], steps[i], count) for i in range(inputs)]
        quads += [(number,) * 4 for number in given]
        for i, start, key in zip(range(inputs, inputs + noises), random[::2], random[1::2], strict=True):
            quads.append(tuple(_uniform(key, start + at[i] + lane * steps[i], arrays[-1]) for lane in range(4)))
        for i, result in enumerate(formulas.on_quads(formula, tuple(quads)), inputs + noises):
            store_quad(arrays[i - noises] + at[i], steps[i], count, result)

    @cuda.jit
    def each(plan: Plan, arrays: tuple[Ptr, ...], given: tuple[float, ...], random: tuple[int, ...]) -> None:
        n = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        if n < plan.over.size:
            quad(n, plan, arrays, given, random)

    return Kernel(each, THREADS)


@functools.lru_cache(maxsize=4096)
def _launch(source: str, dtype: DType, counts: tuple[int, int, int], *layouts: Layout) -> Launch | int:
    """The last layout is a result's. Where there are too many axes, it gives the shortest, to be looped over."""
    shape = layouts[-1][0]
    steps = [indexing.steps_of(*layout, dtype.itemsize, len(shape)) for layout in layouts]
    axes = indexing.merged(sorted(zip(shape, *steps, strict=True), key=lambda axis: abs(axis[-1])))
    if len(axes) > _MOST_AXES:
        return min((axis for axis, n in enumerate(shape) if n > 1), key=shape.__getitem__)
    over = indexing.walk(axes, len(layouts), _MOST_AXES, True)
    length, *along = axes[0] if axes else (1,) * (1 + len(layouts))
    return Launch(_kernel(dtype, source, *counts), Plan(over, length, tuple(along)), ceil_div(over.size, THREADS))


class Random(NamedTuple):
    """A noise: the place of its first number, its key, and its layout as if it were an array."""

    start: int
    key: int
    layout: Layout


def random(start: int, key: int, shape: Shape, like: Array) -> Random:
    return Random(start, key, (shape, tuple([like.itemsize * math.prod(shape[i + 1 :]) for i in range(len(shape))])))


@functools.cache
def numbers_last(source: str, numbers: tuple[bool, ...]) -> str:
    """For a formula that has numbers among its first arguments, where these flags say."""
    order = sorted(range(len(numbers)), key=numbers.__getitem__)
    given = "".join(f"v[{order.index(i)}], " for i in range(len(order)))
    return (
        source if order == sorted(order) else source.replace("(v):\n", f"(v):\n    v = {given}*v[{len(order)}:]\n", 1)
    )


def _cut(array: Array, axis: int, rank: int, index: int) -> Array:
    own = axis - rank + array.ndim
    return array if own < 0 or array.shape[own] == 1 else array[(*[slice(None)] * own, slice(index, index + 1))]


def run(
    source: str, inputs: Sequence[Array], results: Sequence[Array], numbers: Sequence[float] = (),
    noises: Sequence[Random] = (),
) -> None:  # fmt: skip
    """`results = formula(*inputs, *numbers, *noises)`. The inputs broadcast to the results, and may be among them."""
    last = results[-1]
    if not last.size:
        return
    layouts = (
        [(a.shape, a.strides) for a in inputs],
        [n.layout for n in noises],
        [(a.shape, a.strides) for a in results],
    )
    launch = _launch(
        source, last.dtype, (len(inputs), len(numbers), len(noises)), *layouts[0], *layouts[1], *layouts[2]
    )
    if isinstance(launch, Launch):
        words = tuple([word for noise in noises for word in noise[:2]])
        return launch((*inputs, *results), tuple([real(number, last.dtype) for number in numbers]), words)
    moves = [indexing.steps_of(*noise.layout, last.itemsize, last.ndim)[launch] for noise in noises]
    for index in range(last.shape[launch]):
        parts = ([_cut(array, launch, last.ndim, index) for array in arrays] for arrays in (inputs, results))
        moved = [noise._replace(start=noise.start + index * move) for noise, move in zip(noises, moves, strict=True)]
        run(source, next(parts), next(parts), numbers, moved)


def apply(formula: Any, inputs: Sequence[Array], result: Array, *numbers: float) -> Array:
    """For one of the back end's own formulas."""
    run(formulas.traced(formula, len(inputs) + len(numbers)), inputs, [result], numbers)
    return result


def _value(value: Any, _: Any, x: Any) -> Any:
    return value(x)


def _gradient(_: Any, gradient: Any, x: Any, dy: Any) -> Any:
    return gradient(x, dy)


def activate(activation: Any, x: Array, y: Array) -> Array:
    if activation is not None:
        run(formulas.with_activation(_value, 1, activation), [x], [y])
    return y


def activate_backward(activation: Any, from_output: bool, v: Array, dy: Array, dx: Array) -> None:
    """`v` is the activation's output or its input."""
    direct = f"def formula(v):\n    return ({activation.name}_gradient(*v),)\n"
    run(direct if from_output else formulas.with_activation(_gradient, 2, activation), [v, dy], [dx])
