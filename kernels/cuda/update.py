"""An update rule over many tensors in one launch. Memory bandwidth bounds it.

The tensors' addresses and the rule's factors are the kernel's arguments, so a step uploads nothing.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from hotloop.kernels.core.devices import Array, DType
from hotloop.kernels.core.integers import ceil_div
from hotloop.kernels.formulas.updates import Rule

from .jit import formulas
from .jit.intrinsics import Value, at_most, choose, load_quad, loop, store_quad, unrolled
from .jit.toolkit import cuda
from .runtime.launcher import Kernel, Launch, Ptr, variants
from .tuning import THREADS, UPDATE_ELEMENTS, UPDATE_TENSORS


class Plan(NamedTuple):
    """It has an entry for each of `UPDATE_TENSORS` tensors. Those that are not used are empty."""

    first_blocks: tuple[Any, ...]
    sizes: tuple[Any, ...]


def _tensor_of(block: Value, entries: Sequence[Any]) -> Any:
    """The last entry that starts at this block or before. Indexing the arguments would copy them to local memory."""
    if not (half := len(entries) // 2):
        return entries[0]
    return choose(
        block < entries[half][0], lambda: _tensor_of(block, entries[:half]), lambda: _tensor_of(block, entries[half:])
    )


@variants
def _kernel(dtype: DType, source: str, array_count: int) -> Kernel:
    """Each tensor has `array_count` arrays: its gradient, its parameter and its states."""
    formula = formulas.compiled(source)

    @unrolled
    def update_block(plan: Plan, block: Value, thread: Value, tensors: Any, factors: Any) -> None:
        first_block, size, arrays = _tensor_of(block, [*zip(*plan, tensors, strict=True)])
        first = (block - first_block) * UPDATE_ELEMENTS

        def update_quad(at: Value, _: None) -> None:
            quads = tuple(load_quad(array + at, 1, size - at) for array in arrays)
            for array, result in zip(arrays[1:], formulas.on_quads(formula, quads, factors), strict=True):
                store_quad(array + at, 1, size - at, result)

        loop(first + 4 * thread, at_most(first + UPDATE_ELEMENTS, size), 4 * THREADS, update_quad)

    @cuda.jit
    def step(plan: Plan, tensors: tuple[tuple[Ptr, ...], ...], factors: tuple[float, ...]) -> None:
        update_block(plan, cuda.blockIdx.x, cuda.threadIdx.x, tensors, factors)

    return Kernel(step, THREADS)


def factors_of(rule: Rule, packed: Array) -> tuple[Array, ...]:
    """A rule's packed factors on the host, as a kernel's numbers."""
    return tuple(packed[: len(rule.names)])


def update(groups: Sequence[tuple[Rule, Array, Sequence[Sequence[Array]]]]) -> None:
    """Each group has a rule, its packed factors on the host, and tensors: a gradient, a parameter and its states.

    The arrays of a tensor are dense in one order, and all have one dtype.
    """
    for rule, factors, given in groups:
        tensors = [tuple(arrays) for arrays in given if arrays[0].size]
        for start in range(0, len(tensors), UPDATE_TENSORS):
            chunk = tensors[start : start + UPDATE_TENSORS]
            unused, array_count = UPDATE_TENSORS - len(chunk), len(chunk[0])
            sizes = *(arrays[0].size for arrays in chunk), *[0] * unused
            *first_blocks, blocks = itertools.accumulate((ceil_div(size, UPDATE_ELEMENTS) for size in sizes), initial=0)
            launch = Launch(
                _kernel(chunk[0][0].dtype, rule.source, array_count), Plan(tuple(first_blocks), sizes), blocks
            )
            launch.add_step((*chunk, *[(None,) * array_count] * unused), factors_of(rule, factors))
