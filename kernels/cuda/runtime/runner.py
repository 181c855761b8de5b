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
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hotloop.kernels.core import devices
from hotloop.kernels.core.plan import Program
from hotloop.kernels.core.views import Scalar, View
from hotloop.kernels.cuda.jit.toolkit import types

# A run lists what it adds to words: 0, the workspace's address, the slots' addresses, and from the end, the numbers.
_NOTHING, _WORKSPACE, _ADDRESSES = range(3)
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # the least magnitude that rounds to infinity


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


@functools.cache
def _host_reader(encode: Callable[[Any], int], offset: int) -> Callable[[Any], int]:
    """A function that encodes the float64 at this offset in an array on the host."""
    return lambda array: encode(ctypes.c_double.from_address(devices.data_address(array) + offset).value)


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
        self._arrays: dict[Any, int] = {}  # by a slot's index, its address's place in a run's list
        self._numbers: dict[tuple[Callable[[Any], int], Any], int] = {}  # the same, by an encoder and a slot's index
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

    def _word(self, kind: Any, value: Any) -> tuple[int, int]:
        """The place in a run's list of what is added to an argument's word, and that word until then."""
        if (encode := _ENCODERS.get(kind)) is not None:
            if isinstance(value, View):
                assert value.slot.device is None, "a number is read on the host"
                encode = _host_reader(encode, value.offset)
            elif not isinstance(value, Scalar):
                return _NOTHING, encode(value)
            return self._numbers.setdefault((encode, value.slot.index), -1 - len(self._numbers)), 0
        if value is None:
            return _NOTHING, 0
        assert value.slot.device == self._device, "a kernel can reach only its own GPU's memory"
        if value.slot.index is None:
            return _WORKSPACE, value.slot.offset + value.offset
        return self._arrays.setdefault(value.slot.index, _ADDRESSES + len(self._arrays)), value.offset

    def run(self, slots: list[Any]) -> None:
        for pair, least, most, harmless in self._apart:
            written, other = (devices.address(slots[view.slot.index or 0]) for view in (pair.written, pair.other))
            if least < written - other < most and written - other != harmless:
                pair.check(written, other)  # the spans meet, but the elements in them may still interleave
        with _current(self._device) as cuda:
            workspace = cuda.alloc(self._workspace_bytes) if self._workspace_bytes else None
            values = [0, 0 if workspace is None else workspace.ptr]
            values += [slots[index].data.ptr for index in self._arrays]
            values += [encode(slots[index]) for encode, index in reversed(self._numbers)]
            words = np.fromiter(values, np.int64, len(values)).take(self._sources) + self._addends
            pointers = self._places + devices.data_address(words)  # the driver takes a pointer to each argument
            start, stream = devices.data_address(pointers), cuda.get_current_stream().ptr
            for head, first in self._launches:
                cuda.driver.launchKernel(*head, stream, start + first, 0)


def link(program: Program) -> Callable[[list[Any]], None]:
    """The function that runs a plan's steps on the slots of one run."""
    assert program.device is not None
    return _Linked(program, program.device).run
