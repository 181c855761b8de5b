"""The one runner of plans on a GPU.

`link` loads the kernels and packs all their arguments as 64-bit words. A word that refers to a slot holds only an
offset. A run adds the slots' addresses and numbers to those, and launches each kernel straight through the driver, on
the current stream: Numba's own dispatch types every argument anew, which takes longer than most of these kernels run.

A linked plan owns no memory on the GPU. Each run takes its workspace from CuPy's pool, which hands that memory out
again only to later work on the same stream, so one plan may run on several streams and threads at once.
"""

import contextlib
import ctypes
import functools
import math
import operator
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hotloop.kernels.core import devices
from hotloop.kernels.core.plan import Program
from hotloop.kernels.core.views import Scalar, View
from hotloop.kernels.cuda.jit.toolkit import types

_NOTHING, _WORKSPACE, _SLOTS = range(3)  # what a run adds to a word: 0, the workspace's address, or what a slot gives
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # the least magnitude that rounds to infinity
_address_of = operator.attrgetter("data.ptr")


def _double_bits(value: Any) -> int:
    return struct.unpack("q", struct.pack("d", value))[0]


def _single_bits(value: Any) -> int:
    value = float(value)
    return struct.unpack("I", struct.pack("f", value * math.inf if abs(value) >= _FLOAT32_OVERFLOW else value))[0]


_ENCODERS: dict[Any, Callable[[Any], int]] = {
    types.int64: int,
    types.float32: _single_bits,
    types.float64: _double_bits,
}


def _read_from_host(encode: Callable[[Any], int], offset: int, array: Any) -> int:
    return encode(ctypes.c_double.from_address(devices.data_address(array) + offset).value)


def _leaves(kind: Any, argument: Any) -> Iterator[tuple[Any, Any]]:
    """The driver's arguments, each with its Numba type. It takes a tuple's entries one by one."""
    if isinstance(argument, tuple):
        for pair in zip(kind, argument, strict=True):
            yield from _leaves(*pair)
    else:
        yield kind, argument


@contextlib.contextmanager
def _current(device: int) -> Iterator[Any]:
    """Makes a GPU the current one, and gives `cupy.cuda`."""
    cuda = devices.cupy().cuda
    previous = cuda.runtime.getDevice()
    cuda.runtime.setDevice(device)  # even if it is current: a new thread gets the driver's context only this way
    try:
        yield cuda
    finally:
        if previous != device:
            cuda.runtime.setDevice(previous)


class _Linked:
    def __init__(self, program: Program, device: int) -> None:
        self._device, self._workspace_bytes = device, program.workspace_bytes
        self._apart = [(pair, *pair.conflicts()) for pair in program.apart]
        self._readers: dict[tuple[Callable[[Any], int], Any], int] = {}  # (function, slot) -> what a run adds
        self._launches: list[tuple[tuple[int, ...], int]] = []  # the driver's leading arguments, and the first word
        words: list[tuple[int, int]] = []
        with _current(device):
            for launch, arguments in program.steps:
                kernel, arguments = launch.kernel, (launch.plan, *arguments)
                grid = launch.blocks, 1, 1, launch.threads or kernel.threads, 1, 1
                self._launches.append(((kernel.loaded(device, arguments), *grid, launch.shared_bytes), 8 * len(words)))
                words += [self._word(*leaf) for leaf in _leaves(kernel.signature, arguments)]
        self._sources, self._addends = np.array(words, np.int64).T.copy()
        self._places = 8 * np.arange(len(words), dtype=np.int64)

    def _source(self, read: Callable[[Any], int], symbol: View | Scalar) -> int:
        return self._readers.setdefault((read, symbol.slot.index), _SLOTS + len(self._readers))

    def _word(self, kind: Any, value: Any) -> tuple[int, int]:
        """What a run adds to an argument's word, and the word until then."""
        if (encode := _ENCODERS.get(kind)) is not None:
            if isinstance(value, View):
                assert value.slot.device is None, "a number is read on the host"
                return self._source(functools.partial(_read_from_host, encode, value.offset), value), 0
            return (self._source(encode, value), 0) if isinstance(value, Scalar) else (_NOTHING, encode(value))
        if value is None:
            return _NOTHING, 0
        assert value.slot.device == self._device, "a kernel can reach only its own GPU's memory"
        if value.slot.index is None:
            return _WORKSPACE, value.slot.offset + value.offset
        return self._source(_address_of, value), value.offset

    def run(self, slots: list[Any]) -> None:
        for pair, least, most, harmless in self._apart:
            written, other = (devices.address(slots[view.slot.index or 0]) for view in (pair.written, pair.other))
            if least < written - other < most and written - other != harmless:
                pair.check(written, other)  # the spans meet, but the elements in them may still interleave
        with _current(self._device) as cuda:
            workspace = cuda.alloc(self._workspace_bytes) if self._workspace_bytes else None
            values = [0, 0 if workspace is None else workspace.ptr, *[read(slots[i]) for read, i in self._readers]]
            words = np.array(values, np.int64)[self._sources] + self._addends
            pointers = self._places + devices.data_address(words)  # the driver takes a pointer to each argument
            start, stream = devices.data_address(pointers), cuda.get_current_stream().ptr
            for head, first in self._launches:
                cuda.driver.launchKernel(*head, stream, start + first, 0)


def link(program: Program) -> Callable[[list[Any]], None]:
    """The function that runs a plan's steps on the slots of one run."""
    assert program.device is not None
    return _Linked(program, program.device).run
