"""A step that reads the clock, so that a plan can time its other steps without returning to Python."""

import ctypes
import time
from typing import Any

import numpy as np

from hotloop.kernels.core.checks import Array
from hotloop.kernels.core.plan import Planner

from .jit.memory import Ints, call
from .runtime.launcher import Item, Kernel, Schedule


@Kernel
def _read_clock(item: Item, clock_gettime: int, clock: int, reading: Ints) -> None:
    call(clock_gettime, clock, reading)


@ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))  # type: ignore[untyped-decorator]
def _read_in_python(clock: int, reading: Any) -> None:
    """Stands in for `clock_gettime`, which Windows lacks."""
    reading[0], reading[1] = divmod(time.perf_counter_ns(), 10**9)


def add_reading(planner: Planner) -> Array:
    """Add a step that reads the clock. Returns the array to which each run writes the seconds and the nanoseconds."""
    clock = getattr(time, "CLOCK_MONOTONIC", None)
    read = _read_in_python if clock is None else ctypes.CDLL(None).clock_gettime
    reading, address = np.zeros(2, np.int64), ctypes.cast(read, ctypes.c_void_p).value
    view = planner.like(planner.constant(reading), reading)
    _read_clock.add_step(np.dtype(np.float32), Schedule(1), address, clock or 0, view)
    return reading
