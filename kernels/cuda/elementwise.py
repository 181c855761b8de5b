"""Any element-wise formula over operands at any strides. A thread does one quad, and memory bandwidth bounds it."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from hotloop.kernels.core.devices import Array, DType
from hotloop.kernels.core.integers import ceil_div
from hotloop.kernels.core.problems import RandomOperand
from hotloop.kernels.core.strides import Order, broadcast_steps, merged
from hotloop.kernels.core.views import View, as_array, computed
from hotloop.kernels.formulas.random import MIXING, RANDOM_BITS

from .jit import formulas, indexing
from .jit.indexing import Walk
from .jit.intrinsics import Quad, Value, cast, choose, i32, load_quad, store_quad, unrolled
from .jit.toolkit import cuda
from .runtime.launcher import Kernel, Launch, Ptr, variants
from .tuning import THREADS

_MOST_AXES = 5  # that the kernel walks, after merging


class Plan(NamedTuple):
    over: Walk  # the inputs, the noises and the results
    length: Any  # of the axis that is cut in quads
    steps: tuple[Any, ...]  # along it


def load_operand(pointer: Value, step: Value, count: Value) -> Quad:
    """`load_quad` for an operand that may be broadcast along the quad. `count` is positive."""
    return choose(step == 0, lambda: (pointer[0],) * 4, lambda: load_quad(pointer, step, count))


def uniform(key: Value, position: Value, like: Value) -> Value:
    """The uniform number for a key and a position, the same as on the CPU."""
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
            quads.append(tuple(uniform(key, start + at[i] + lane * steps[i], arrays[-1]) for lane in range(4)))
        for i, result in enumerate(formulas.on_quads(formula, tuple(quads)), inputs + noises):
            store_quad(arrays[i - noises] + at[i], steps[i], count, result)

    @cuda.jit
    def each(plan: Plan, arrays: tuple[Ptr, ...], given: tuple[float, ...], random: tuple[int, ...]) -> None:
        n = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        if n < plan.over.size:
            quad(n, plan, arrays, given, random)

    return Kernel(each, THREADS)


def _slice(array: Array, axis: int, rank: int, index: int) -> Array:
    """One index along an axis of the `rank` axes to which the array is broadcast."""
    axis -= rank - array.ndim
    return array if axis < 0 or array.shape[axis] == 1 else array[(*[slice(None)] * axis, slice(index, index + 1))]


def run(
    source: str, inputs: Sequence[Array], results: Sequence[Array], numbers: Sequence[float] = (),
    noises: Sequence[RandomOperand] = (),
) -> None:  # fmt: skip
    """`results = formula(*inputs, *numbers, *noises)`. The inputs broadcast to the results, and may be among them."""
    like = results[-1]
    if not like.size:
        return
    noise_steps = [broadcast_steps(noise.shape, noise.steps, like.ndim) for noise in noises]
    steps = [*(indexing.steps(x, like.ndim) for x in inputs), *noise_steps, *map(indexing.steps, results)]
    axes = merged(sorted(zip(like.shape, *steps, strict=True), key=lambda axis: abs(axis[-1])))
    if len(axes) <= _MOST_AXES:
        over = indexing.walk(axes, len(steps), _MOST_AXES, True)
        length, *along = axes[0] if axes else (1,) * (1 + len(steps))
        kernel = _kernel(like.dtype, source, len(inputs), len(numbers), len(noises))
        random = tuple(word for noise in noises for word in (noise.start, noise.key))
        launch = Launch(kernel, Plan(over, length, tuple(along)), ceil_div(over.size, THREADS))
        return launch.add_step((*inputs, *results), tuple(numbers), random)
    shortest = min((axis for axis, length in enumerate(like.shape) if length > 1), key=like.shape.__getitem__)
    for index in range(like.shape[shortest]):
        parts = [[_slice(array, shortest, like.ndim, index) for array in arrays] for arrays in (inputs, results)]
        moved = [
            noise._replace(start=computed(operator.add, noise.start, index * step[shortest]))
            for noise, step in zip(noises, noise_steps, strict=True)
        ]
        run(source, parts[0], parts[1], numbers, moved)


def apply(formula: Any, inputs: Sequence[Array], result: Array, *numbers: float) -> Array:
    """`run` for one of the back end's formulas, with one result. Returns that."""
    run(formulas.traced(formula, len(inputs) + len(numbers)), inputs, [result], numbers)
    return result


def _with_numbers_last(source: str, is_number: Sequence[bool]) -> str:
    """The source of a formula that takes the flagged ones among its first arguments after the others."""
    order = sorted(range(len(is_number)), key=is_number.__getitem__)
    if order == sorted(order):
        return source
    restored = "".join(f"v[{order.index(i)}], " for i in range(len(order)))
    return source.replace("(v):\n", f"(v):\n    v = {restored}*v[{len(order)}:]\n", 1)


def evaluate(
    source: str, operands: Sequence[Any], noises: Sequence[RandomOperand], results: Sequence[Array], order: Order
) -> None:
    """`results = formula(*operands, *noises)`.

    An operand is a number, or an array of any dtype on either side. It broadcasts to the results, and may be one.
    """
    arrays = [as_array(operand, results[0]) for operand in operands if isinstance(operand, View)]
    numbers = [operand for operand in operands if not isinstance(operand, View)]
    source = _with_numbers_last(source, [not isinstance(operand, View) for operand in operands])
    run(source, arrays, results, numbers, noises)
