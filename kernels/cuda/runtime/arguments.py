"""The arguments of a plan's kernels, as the driver takes them: for each launch, an array of pointers to 64-bit words.

Each word is a constant plus one of a run's *values*: an address, or the bits of a number. So two runs that have equal
values give their kernels equal arguments.
"""

import array
import collections
import ctypes
import itertools
import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core.devices import Array, data_address
from hotloop.kernels.core.views import Scalar, View
from hotloop.kernels.cuda.jit.toolkit import types

FIRST_ARRAY = 2  # among the values
_ADDRESS = "address"
_REAL_CODES = {types.float32: ("f", "I"), types.float64: ("d", "q")}  # `array`'s codes for a real, and for its bits
_ZERO, _WORKSPACE = (None, 0), (None, 1)  # a value is named by its kind, and by where it comes from


class Call(NamedTuple):
    """One launch."""

    head: tuple[int, ...]  # the driver's leading arguments: the function, the grid, the block and the shared bytes
    first: int  # where its pointers start among those of all launches, in bytes


def _leaves(kind: Any, argument: Any) -> Iterator[tuple[Any, Any]]:
    """The driver's arguments, each with its Numba type. It takes a tuple's entries one by one."""
    if isinstance(argument, tuple):
        for pair in zip(kind, argument, strict=True):
            yield from _leaves(*pair)
    else:
        yield kind, argument


def _bits(reals: Sequence[Any], code: str, bits_code: str) -> Sequence[int]:
    """What is too large for float32 becomes infinite."""
    return array.array(bits_code, array.array(code, reals).tobytes())


def _word(kind: Any, argument: Any, device: int) -> tuple[tuple[Any, Any], int]:
    """The name of the value in an argument's word, and the constant that is added to it."""
    if kind == types.int64:
        return ((kind, argument.slot.index), 0) if isinstance(argument, Scalar) else (_ZERO, int(argument))
    if kind in _REAL_CODES:
        if isinstance(argument, View):
            assert argument.slot.device is None, "a number is read on the host"
            return (kind, (argument.slot.index, argument.offset)), 0
        if isinstance(argument, Scalar):
            return (kind, (argument.slot.index, None)), 0
        return _ZERO, _bits([argument], *_REAL_CODES[kind])[0]
    if argument is None:
        return _ZERO, 0
    assert argument.slot.device == device, "a kernel can reach only its own GPU's memory"
    if argument.slot.index is None:
        return _WORKSPACE, argument.slot.offset + argument.offset
    return (_ADDRESS, argument.slot.index), argument.offset


def _reader(index: int, offsets: Sequence[Any]) -> Callable[[list[Any]], Sequence[Any]]:
    """A function that reads one slot: the float64s at rising offsets in an array on the host, or else its number."""
    if offsets[0] is None:
        return operator.itemgetter(slice(index, index + 1))
    first, gaps = offsets[0], (later - earlier - 8 for earlier, later in itertools.pairwise(offsets))
    fields = struct.Struct("=d" + "".join(f"{gap}xd" for gap in gaps))
    memory_at = (ctypes.c_char * fields.size).from_address
    return lambda slots: fields.unpack(memory_at(data_address(slots[index]) + first))


def _readers(sources: list[tuple[int, Any]]) -> list[Callable[[list[Any]], Sequence[Any]]]:
    """A `_reader` for each slot among sorted pairs of a slot's index and an offset."""
    groups = itertools.groupby(sources, operator.itemgetter(0))
    return [_reader(index, [offset for _, offset in group]) for index, group in groups]


class Arguments:
    """The layout of the arguments of some launches, each of which is given as its head, its signature and arguments.

    A run's values start with 0, the address of the workspace, and those in the slots `arrays`, in that order.
    """

    def __init__(self, launches: Sequence[tuple[tuple[int, ...], Any, Any]], arrays: Sequence[int], device: int):
        words: dict[tuple[Any, int], int] = {}  # equal arguments share a word
        places: list[int] = []
        users = collections.defaultdict[Any, int](int)
        self.calls: list[Call] = []
        for number, (head, signature, arguments) in enumerate(launches):
            self.calls.append(Call(head, 8 * len(places)))
            for leaf in _leaves(signature, arguments):
                places.append(8 * words.setdefault(word := _word(*leaf, device), len(words)))
                users[word[0]] |= 1 << number
        kinds = _ADDRESS, types.int64, *_REAL_CODES
        sources = {kind: sorted(source for of, source in users if of == kind) for kind in kinds}
        sources[_ADDRESS] = [*dict.fromkeys([*arrays, *sources[_ADDRESS]])]
        names = [_ZERO, _WORKSPACE, *[(kind, source) for kind in sources for source in sources[kind]]]
        self.users = [users[name] for name in names]  # for each value, a bit for each launch that takes it
        self._arrays, self._integers = sources[_ADDRESS], sources[types.int64]
        self._reals = [(_readers(sources[kind]), *codes) for kind, codes in _REAL_CODES.items() if sources[kind]]
        numbers = {name: number for number, name in enumerate(names)}
        self._sources, self._constants = np.array([(numbers[name], add) for name, add in words], np.int64).T.copy()
        self._places = np.array(places, np.int64)

    def values(self, slots: list[Any], workspace: int) -> list[int]:
        values = [0, workspace]
        for index in self._arrays:
            values.append(slots[index].data.ptr)
        for index in self._integers:
            values.append(int(slots[index]))
        for readers, code, bits_code in self._reals:
            reals: list[Any] = []
            for read in readers:
                reals += read(slots)
            values += _bits(reals, code, bits_code)
        return values

    def packed(self, values: list[int]) -> tuple[int, tuple[Array, Array]]:
        """The address of the pointers to all arguments, and the memory that must be kept while that is in use."""
        words = np.array(values, np.int64)[self._sources]
        words += self._constants
        pointers = self._places + data_address(words)
        return data_address(pointers), (words, pointers)
