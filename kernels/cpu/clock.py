"""A step that reads the clock, so that a plan can time its other steps without returning to Python."""

import ctypes
import time

import numpy as np

from hotloop.kernels.core.checks import Array
from hotloop.kernels.core.plan import Planner

from .jit.memory import Ints, call
from .runtime.launcher import Item, Kernel, Schedule


@Kernel
def _read_clock(item: Item, clock_gettime: int, clock: int, reading: Ints) -> None:
    call(clock_gettime, clock, reading)


def add_reading(planner: Planner) -> Array:
    """Add a step that reads the clock. Returns the array to which each run writes the seconds and the nanoseconds."""
    reading, address = np.zeros(2, np.int64), ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value
    view = planner.like(planner.constant(reading), reading)
    _read_clock.add_step(np.dtype(np.float32), Schedule(1), address, time.CLOCK_MONOTONIC, view)
    return reading
