"""The primitives of our CPU kernels, for writing your own. See docs/tutorial.md.

Only `kernel` is called from Python. The rest is for the code inside one, where no bounds are checked.
"""

import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .core import checks
from .cpu.jit.compiler import ANY_DTYPE, inline
from .cpu.jit.integers import ceil_div
from .cpu.jit.memory import Ints, Ptr, prefetch
from .cpu.jit.target import VECTOR_BYTES
from .cpu.runtime import launcher, threads
from .cpu.runtime.launcher import Item
from .cpu.simd.tile import add_rows, listed_rows, rank1, spaced_rows, store_rows
from .cpu.simd.tile import zeros as zero_tile
from .cpu.simd.vector import fma, lane_max, lane_sum, lanes, load, load_first, splat, sqrt, store, store_first, where
from .cpu.simd.vmath import exp, log, sigmoid, tanh
from .cpu.tuning import THREAD_WORK, TILE_ROWS, TILE_VECTORS
from .ops import custom

__all__ = [
    "TILE_ROWS", "TILE_VECTORS", "VECTOR_BYTES", "Ints", "Item", "Ptr", "add_rows", "ceil_div", "exp", "fma", "inline",
    "kernel", "lane_max", "lane_sum", "lanes", "listed_rows", "load", "load_first", "log", "prefetch", "rank1",
    "sigmoid", "spaced_rows", "splat", "sqrt", "store", "store_first", "store_rows", "tanh", "where", "zero_tile",
]  # fmt: skip

_MOST = 1 << 40  # items in a phase, or bytes


def _count(name: str, value: Any, size: int = 1) -> int:
    if checks.integer(name, value, 0) > _MOST // size:
        raise ValueError(f"{name} must be at most {_MOST // size}, got {value}")
    return int(value) * size


class kernel:
    """Decorates `function(item: Item, ...)`, whose other parameters are annotated `Ptr`, `Ints`, `int` or `float`."""

    def __init__(self, function: Callable[..., None]) -> None:
        if not inspect.isfunction(function):
            raise TypeError(f"function must be a Python function, got {type(function).__name__}")
        signature = inspect.signature(function, eval_str=True)
        first, *kinds = [parameter.annotation for parameter in signature.parameters.values()] or [None]
        if first is not Item or not all(kind in (Ptr, Ints, int, float) for kind in kinds):
            raise TypeError(f"function must take an Item, and then each of Ptr, Ints, int or float; got {signature}")
        if len(kinds) > (most := launcher.MOST_JOB_WORDS - launcher.JOB_HEAD - 1):
            raise TypeError(f"function must have at most {most} parameters after the item, got {len(kinds)}")
        self._kernel = launcher.Kernel(function)
        self._kinds = dict(zip(list(signature.parameters)[1:], kinds, strict=True))
        self.__doc__ = function.__doc__

    def _dtype(self, args: Sequence[Any]) -> checks.DType:
        """Check all arguments of a launch, and return the dtype of its arrays."""
        if len(args) != len(self._kinds):
            raise TypeError(f"the arguments after items must be ({', '.join(self._kinds)}), got {len(args)}")
        like = None
        for (name, kind), value in zip(self._kinds.items(), args, strict=True):
            if kind in (int, float):
                if not isinstance(value, numbers.Integral if kind is int else numbers.Real):
                    raise TypeError(f"{name} must be {kind.__name__}, got {type(value).__name__}")
                if isinstance(value, int | np.integer) and abs(int(value)) >= 1 << 63:
                    raise ValueError(f"{name} must fit in 64 bits, got {value}")
                continue
            if type(value) is not np.ndarray or not (value.flags.c_contiguous and value.flags.aligned):
                raise TypeError(f"{name} must be a row-major, aligned NumPy array, got another {type(value).__name__}")
            if not value.flags.writeable:
                raise ValueError(f"{name} must be writeable, since a kernel may write to it; got a read-only array")
            if kind is Ptr:
                like = checks.real(name, value, like)
            elif value.dtype != np.int64:
                raise TypeError(f"{name} must be int64, got {value.dtype}")
        return ANY_DTYPE if like is None else like.dtype

    def launch(self, items: int | Sequence[int], *args: Any, scratch: int = 0, shared: int = 0) -> None:
        """Run the function once for each `item.number` below `items`, on all threads, in the arrays' dtype.

        Up to four numbers give phases, with a barrier between them. `item.scratch` has room for `scratch` reals that
        are private to the thread, and `item.shared` for `shared` reals that last from phase to phase.
        """
        dtype, phases = self._dtype(args), items if isinstance(items, tuple | list) else [items]
        counts = [_count("items", count) for count in phases]
        if not 1 <= len(counts) <= 4:
            raise ValueError(f"items must be a number, or one for each of 1 to 4 phases; got {items!r}")
        schedule = launcher.Schedule(*counts)
        schedule.scratch_bytes = _count("scratch", scratch, dtype.itemsize)
        schedule.shared_bytes = _count("shared", shared, dtype.itemsize)
        schedule.work = min(max(counts), threads.MOST_THREADS) * THREAD_WORK
        custom.launch(self._kernel, dtype, schedule, *args)

    def assembly(self, dtype: Any = "float32") -> str:
        """The kernel's assembly code for this dtype."""
        return self._kernel.assembly(checks.real("dtype", np.empty(0, dtype)).dtype)
