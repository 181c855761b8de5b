"""A call's launches, written down to be made again for other arrays of the same shapes and strides, with no checks.

This suits a function whose launches follow from those and from its options, never from what its arrays hold.
"""

import ctypes
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hotloop.kernels.cpu.jit.memory import data_address
from hotloop.kernels.cpu.runtime.launcher import Kernel, Schedule, listening

from . import layout
from .checks import REALS, Array, DType

MOST_BYTES = 16 << 20  # for each table of scripts
_STEP_BYTES = 2 << 10  # for the Python objects of one launch


def _maker(array: Array) -> Callable[[], Array]:
    if array.nbytes > layout.SMALL_BYTES:
        return functools.partial(layout.empty, array.shape, array.dtype, layout.order_of(array))
    if array.strides == np.empty_like(array, order="C").strides:
        return functools.partial(np.empty, array.shape, array.dtype)
    new: Any = np.ndarray
    return functools.partial(new, array.shape, array.dtype, None, 0, array.strides)


def is_plain(array: Array) -> bool:
    return bool(array.size) and array.dtype in REALS and layout.is_dense(array, layout.order_of(array))


class Script:
    """`run(inputs)` takes a list, of arrays or ctypes objects, and appends the arrays that the call has made.

    `fixed` are arrays that never change.
    """

    def __init__(self, inputs: Sequence[Array], fixed: Sequence[Array] = ()) -> None:
        self._fixed = fixed
        self._seen, self._count = list(inputs), len(inputs)  # kept alive, so that each has an address of its own
        self._makers: list[Callable[[], Array]] = []
        self._constants: list[Any] = []
        self._steps: list[tuple[Callable[..., None], Callable[[list[Any]], Any]]] = []
        self._usable = all(map(is_plain, inputs)) and len({*map(data_address, inputs)}) == len(inputs)

    def _is_constant(self, value: Any) -> bool:
        """Tables of integers are, and arrays on the memory of `bytes`."""
        if type(value) is not np.ndarray or value.dtype == np.int64 or isinstance(value.base, bytes) or not value.size:
            return True
        return any(np.may_share_memory(value, own) for own in self._fixed)

    def _place_of(self, array: Any) -> int:
        """In the list that `run` leaves."""
        if self._is_constant(array):
            self._constants.insert(0, array)
            return -len(self._constants)
        for place, known in enumerate(self._seen):
            if data_address(known) == data_address(array):
                self._usable &= known.nbytes == array.nbytes
                return place
        self._usable &= is_plain(array) and not any(np.may_share_memory(array, known) for known in self._seen)
        self._seen.append(array)
        self._makers.append(_maker(array))
        return len(self._seen) - 1

    def launched(self, kernel: Kernel, dtype: DType, schedule: Schedule, args: tuple[Any, ...]) -> None:
        self.add(kernel.prepared(dtype, schedule), args)

    def add(self, function: Callable[..., None], args: tuple[Any, ...]) -> None:
        self._steps.append((function, operator.itemgetter(*map(self._place_of, args))))

    def keep(self, *_: Any) -> None:
        """A launch is given an address as a number, which would be another in the next call."""
        self._usable = False

    def record(self, call: Callable[[], Any]) -> Any:
        outer, listening.listener = listening.listener, self
        try:
            return call()
        finally:
            listening.listener = outer

    def shaped_like(self, result: Any) -> int:
        """The place of a result. A kernel may have seen it in another shape."""
        if (place := self._place_of(result)) >= self._count:
            self._makers[place - self._count] = _maker(result)
        elif place >= 0:
            self._usable &= result is self._seen[place]
        return place

    def proved(self, written: Sequence[Array]) -> bool:
        """Ends the recording. Tells whether the launches alone give these results, in memory that starts as NaN."""
        seen, self._seen = self._seen, []
        places = {data_address(array): place for place, array in enumerate(seen)}
        self._usable &= self.nbytes <= MOST_BYTES // 8  # or a few scripts would push each other out, again and again
        if not self._usable or not all(data_address(array) in places for array in written):
            return False
        values = seen[: self._count] + [make() for make in self._makers]
        for place in (places[data_address(array)] for array in written):
            values[place] = _maker(seen[place])() if place < self._count else values[place]
        for old, new in zip(seen, values, strict=True):
            if old is not new:
                new.fill(np.nan)
        for launch, pick in self._steps:
            launch(*pick(values + self._constants))
        return all(np.array_equal(values[places[data_address(array)]], array) for array in written)

    @property
    def nbytes(self) -> int:
        """The memory that it keeps alive, besides the `fixed` arrays."""
        constants = {id(constant): constant for constant in self._constants}.values()
        plans = sum(ctypes.sizeof(plan) for plan in constants if isinstance(plan, ctypes.Structure))
        tables = sum(table.nbytes for table in constants if type(table) is np.ndarray and table.dtype == np.int64)
        return len(self._steps) * _STEP_BYTES + plans + tables

    def run(self, values: list[Any]) -> list[Any]:
        for make in self._makers:
            values.append(make())
        values += self._constants
        for launch, pick in self._steps:
            launch(*pick(values))
        return values


def perform(function: Callable[..., None], *args: Any) -> None:
    """Call a function that moves a few values between arrays, such that a script does so too."""
    if isinstance(listening.listener, Script):
        listening.listener.add(function, args)
    function(*args)
