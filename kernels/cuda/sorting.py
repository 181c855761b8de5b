"""Sorting indices together with their positions, as keys `index << bits | position`, which are all different.

A block sorts a run in shared memory with a bitonic network. Then each key finds its rank among up to 16 runs by
bisection, until one is left.
"""

from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core.devices import Array, DType
from hotloop.kernels.core.integers import ceil_div
from hotloop.kernels.core.views import planner_of

from .jit.intrinsics import Value, shared, unrolled
from .jit.toolkit import cuda
from .runtime.launcher import Ints, Kernel, Launch, variants
from .tuning import THREADS

_RUN, _WAYS = 1024, 16  # the keys that a block sorts, and the runs that one launch merges
_BEYOND = 2**63 - 1  # a key that sorts behind all others
_ANY_DTYPE = np.dtype(np.float32)  # these kernels have no reals


class Plan(NamedTuple):
    count: Any
    run: Any  # a power of two
    bits: Any  # of a position


@variants
def _sorter(dtype: DType) -> Kernel:
    @unrolled
    def room(like: Value) -> Value:
        return shared(like)

    @cuda.jit
    def sort(plan: Plan, indices: Ints, keys: Ints) -> None:
        run, thread, first = room(keys), cuda.threadIdx.x, cuda.blockIdx.x * plan.run
        for i in range(thread, plan.run, cuda.blockDim.x):
            run[i] = indices[first + i] << plan.bits | first + i if first + i < plan.count else _BEYOND
        size = 2
        while size <= plan.run:
            apart = size >> 1
            while apart:
                cuda.syncthreads()
                i = 2 * thread - (thread & apart - 1)
                if i < plan.run and (run[i] > run[i + apart]) == (i & size == 0):
                    run[i], run[i + apart] = run[i + apart], run[i]
                apart >>= 1
            size <<= 1
        cuda.syncthreads()
        for i in range(thread, min(plan.run, plan.count - first), cuda.blockDim.x):
            keys[first + i] = run[i]

    return Kernel(sort, _RUN // 2)


@variants
def _merger(dtype: DType) -> Kernel:
    @cuda.jit
    def merge(plan: Plan, keys: Ints, merged: Ints) -> None:
        i = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        if i < plan.count:
            key, first = keys[i], i & -(_WAYS * plan.run)
            place = first
            for start in range(first, min(first + _WAYS * plan.run, plan.count), plan.run):
                low, high = start, min(start + plan.run, plan.count)
                while low < high:
                    middle = (low + high) >> 1
                    low, high = (middle + 1, high) if keys[middle] < key else (low, middle)
                place += low - start
            merged[place] = key

    return Kernel(merge, THREADS)


def sorted_keys(indices: Array) -> tuple[Array, int]:
    """The sorted keys of contiguous int64 indices, and the bits that a position takes in them."""
    count, bits = indices.size, (indices.size - 1).bit_length()
    run = min(max(1 << bits, 64), _RUN)
    launches = [Launch(_sorter(_ANY_DTYPE), Plan(count, run, bits), ceil_div(count, run), 8 * run, run // 2)]
    while run < count:
        launches.append(Launch(_merger(_ANY_DTYPE), Plan(count, run, bits), ceil_div(count, THREADS)))
        run *= _WAYS
    keys = indices
    for launch in launches:
        launch.add_step(keys, keys := planner_of(indices).empty(indices.shape, indices.dtype))
    return keys, bits
