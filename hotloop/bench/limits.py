"""The machine's peak arithmetic rate and memory bandwidth, measured with loops that do nothing else."""

import functools
import timeit

import numpy as np

from hotloop.kernels.core import checks, dtypes
from hotloop.kernels.core.checks import Array
from hotloop.kernels.cpu.jit.memory import Ptr
from hotloop.kernels.cpu.jit.target import VECTOR_BYTES
from hotloop.kernels.cpu.runtime import threads
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel, Schedule
from hotloop.kernels.cpu.simd.formulas import for_each, splat_each
from hotloop.kernels.cpu.simd.vector import fma, store
from hotloop.kernels.ops import copying
from hotloop.kernels.ops.dispatch import planned

DTYPES = *checks.REAL_NAMES, *(dtype.name for dtype in dtypes.HALVES)
CHAINS, ROUNDS, ITEMS = 12, 100_000, 128  # twelve independent sums hide the latency of two FMA units
_advance = for_each(lambda total, factor: fma(factor, factor, total))


@Kernel
def _multiply_add(item: Item, starts: Ptr) -> None:
    sums = splat_each(starts, starts, CHAINS)
    factor = sums[1]
    for _ in range(ROUNDS):
        sums = _advance(sums, factor)
    for total in sums:
        factor += total
    store(item.scratch, factor)


@planned()
def _multiply_adds(starts: Array) -> None:
    _multiply_add.add_step(starts.dtype, Schedule(ITEMS, scratch_bytes=VECTOR_BYTES, work=10**9), starts)


def peak_flops(dtype: str = "float32") -> float:
    """The peak FLOP/s of multiply-adds in registers, on all threads. It is measured once.

    The 16-bit dtypes have that of float32, in which they are computed.
    """
    return _flops(dtypes.widened(dtypes.named(checks.choice("dtype", dtype, DTYPES))).name, threads.get_num_threads())


def peak_bandwidth() -> float:
    """The peak bytes read and written per second, by `x += y` on arrays of 256 MiB. It is measured once."""
    return _bandwidth(threads.get_num_threads())


@functools.cache
def _flops(dtype: str, _threads: int) -> float:
    starts = np.arange(CHAINS, dtype=dtype)
    seconds = min(timeit.repeat(lambda: _multiply_adds(starts), number=1, repeat=30))
    return 2 * CHAINS * ROUNDS * ITEMS * VECTOR_BYTES / starts.itemsize / seconds


@functools.cache
def _bandwidth(_threads: int) -> float:
    x, y = np.ones((2, 64 << 20), np.float32)
    return 3 * x.nbytes / min(timeit.repeat(lambda: copying.combine(x, 1, y, 1, x), number=1, repeat=15))
