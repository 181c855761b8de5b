"""An update rule over many tensors in one launch. A block finds its tensor in a table. Memory bandwidth bounds it."""

import functools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core import devices
from hotloop.kernels.core.checks import Array, DType
from hotloop.kernels.cpu.jit.integers import ceil_div
from hotloop.kernels.formulas.updates import Rule

from .jit import formulas
from .jit.intrinsics import Value, at_most, load_quad, loop, pointer_at, store_quad, unrolled
from .jit.toolkit import cuda
from .runtime.launcher import Ints, Kernel, Launch, Ptr, real, variants

_THREADS, _BLOCK = 256, 4096  # a block's elements


class Plan(NamedTuple):
    tensors: Any


@variants
def _kernel(dtype: DType, source: str, arrays: int) -> Kernel:
    """A tensor's row of the table has its first block, its gradient's address, and what `row` gives."""
    formula, words = formulas.compiled(source), 3 + arrays

    @unrolled
    def part(table: Value, number: Value, block: Value, thread: Value, like: Value, factors: Any) -> None:
        own = table + number * words
        first, size, starts = (
            (block - own[0]) * _BLOCK,
            own[2],
            [pointer_at(own[i], like) for i in (1, *range(3, words))],
        )

        def quad(at: Value, _: None) -> None:
            quads = tuple(load_quad(start + at, 1, size - at) for start in starts)
            for start, result in zip(starts[1:], formulas.on_quads(formula, quads, factors), strict=True):
                store_quad(start + at, 1, size - at, result)

        loop(first + 4 * thread, at_most(first + _BLOCK, size), 4 * _THREADS, quad)

    @cuda.jit
    def step(plan: Plan, table: Ints, like: Ptr, factors: tuple[float, ...]) -> None:
        block, low, high = cuda.blockIdx.x, 0, plan.tensors - 1
        while low < high:  # the last tensor that starts at this block or before it
            middle = (low + high + 1) >> 1
            low, high = (middle, high) if table[middle * words] <= block else (low, middle - 1)
        part(table, low, block, cuda.threadIdx.x, like, factors)

    return Kernel(step, _THREADS)


def row(size: int, starts: Sequence[int]) -> bytes:
    """From the addresses of a tensor and of its states."""
    return struct.pack(f"{1 + len(starts)}q", size, *starts)


def unpacked(rule: Rule, factors: bytes, dtype: DType) -> tuple[float, ...]:
    return tuple([real(value, dtype) for value in struct.unpack_from(f"{len(rule.names)}d", factors)])


@functools.lru_cache(maxsize=64)
def _prepared(rule: Rule, dtype: DType, words: bytes, device: int, stream: int) -> tuple[Launch, Array]:
    """The table holds only addresses, so it serves as long as the arrays stay where they are."""
    rows = np.frombuffer(words, np.int64).reshape(-1, 3 + len(rule.states))
    rows = rows[rows[:, 1] > 0]
    blocks = np.array([ceil_div(size, _BLOCK) for size in rows[:, 1].tolist()], np.int64)
    table = devices.cupy().asarray(np.column_stack([blocks.cumsum() - blocks, rows]))
    return Launch(_kernel(dtype, rule.source, 1 + len(rule.states)), Plan(len(rows)), int(blocks.sum())), table


def run(like: Array, steps: Sequence[Any], factors: Sequence[bytes]) -> None:
    """For `updates.Operands`: a launch for each rule and each set of factors."""
    groups: dict[tuple[Rule, bytes], list[bytes]] = {}
    for operands, own in zip(steps, factors, strict=True):
        groups.setdefault((operands.rule, own), []).append(operands.words)
    with devices.entered(like):
        place = devices.number(like), devices.cupy().cuda.get_current_stream().ptr
        for (rule, own), words in groups.items():
            launch, table = _prepared(rule, like.dtype, b"".join(words), *place)
            launch(table, None, unpacked(rule, own, like.dtype))
