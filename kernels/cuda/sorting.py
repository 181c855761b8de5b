"""Sorting indices together with their positions, as keys `index << bits | position`, which are all different.

A block sorts a run in shared memory with a bitonic network. Then each key finds its rank among up to 16 runs by
bisection, until one is left.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core import devices
from hotloop.kernels.core.checks import Array, DType
from hotloop.kernels.cpu.jit.integers import ceil_div

from .jit.intrinsics import Value, shared, unrolled
from .jit.toolkit import cuda
from .runtime.launcher import Ints, Kernel, Launch, variants

_RUN, _WAYS, _THREADS = 1024, 16, 256
_BEYOND = 2**63 - 1
_ANY = np.dtype(np.float32)


class Plan(NamedTuple):
    count: Any
    run: Any  # a power of two
    bits: Any


@variants
def _sorter(dtype: DType) -> Kernel:
    @unrolled
    def room(like: Value) -> Value:
        return shared(like)

    @cuda.jit
    def sort(plan: Plan, indices: Ints, keys: Ints) -> None:
        own, thread, first = room(keys), cuda.threadIdx.x, cuda.blockIdx.x * plan.run
        for i in range(thread, plan.run, cuda.blockDim.x):
            own[i] = indices[first + i] << plan.bits | first + i if first + i < plan.count else _BEYOND
        size = 2
        while size <= plan.run:
            apart = size >> 1
            while apart:
                cuda.syncthreads()
                i = 2 * thread - (thread & apart - 1)
                if i < plan.run and (own[i] > own[i + apart]) == (i & size == 0):
                    own[i], own[i + apart] = own[i + apart], own[i]
                apart >>= 1
            size <<= 1
        cuda.syncthreads()
        for i in range(thread, min(plan.run, plan.count - first), cuda.blockDim.x):
            keys[first + i] = own[i]

    return Kernel(sort, _RUN // 2)


@variants
def _merger(dtype: DType) -> Kernel:
    @cuda.jit
    def merge(plan: Plan, keys: Ints, merged: Ints) -> None:
        i = cuda.blockIdx.x * _THREADS + cuda.threadIdx.x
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

    return Kernel(merge, _THREADS)


@functools.lru_cache(maxsize=1024)
def _launches(count: int) -> list[Launch]:
    bits = (count - 1).bit_length()
    run = min(max(1 << bits, 64), _RUN)
    found = [Launch(_sorter(_ANY), Plan(count, run, bits), ceil_div(count, run), 8 * run, run // 2)]
    while run < count:
        found.append(Launch(_merger(_ANY), Plan(count, run, bits), ceil_div(count, _THREADS)))
        run *= _WAYS
    return found


def sorted_keys(indices: Array) -> tuple[Array, int]:
    """The keys of contiguous int64 indices, and the bits of a position."""
    keys, launches = indices, _launches(indices.size)
    for launch in launches:
        launch(keys, keys := devices.empty(indices.shape, indices.dtype, None, indices))
    return keys, launches[0].plan.bits
