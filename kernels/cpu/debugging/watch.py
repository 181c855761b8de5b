"""What the debug mode does while a kernel runs: it knows each array's bounds, the running item and the running lines.

A *region* is the array of one parameter, the scratch or the shared memory. The kernel gets each pointer with its
region's *tag* added to the upper bits, which addresses leave unused. The tag survives all arithmetic and all calls, so
an access is checked against the array that its pointer came from, whatever else lies at that address.

The first access that is out of bounds *stops* the launch. It and all later ones go to spare memory, and each of the
user's functions returns at its next step. The state is one block of words, so one launch runs at a time.
"""

import contextlib
import linecache
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from hotloop.kernels.core.devices import data_address
from hotloop.kernels.cpu.custom import refusals
from hotloop.kernels.cpu.custom.refusals import Place
from hotloop.kernels.cpu.jit.compiler import Routine, inline
from hotloop.kernels.cpu.jit.memory import Ints, address_of, as_bytes, pointer_at
from hotloop.kernels.cpu.runtime.launcher import MOST_JOB_WORDS

ADDRESS_BITS = 48
_TAG_SHIFT = 56
_MOST_OFFSET = 1 << 52  # in bytes. From further away, a pointer may have left its tag behind
_MOST_DEPTH = 64  # of the calls whose lines are noted
_SPARE_BYTES = 4096

SCRATCH, SHARED, FIRST_PARAMETER = range(3)  # the regions
_START, _LENGTH, _ITEMSIZE, _IS_READ, _REGION_WORDS = range(5)  # a region's words
ABSENT = -1  # the length of an argument that is None
# The words of the state. `_REGION` and the two after it describe the access that has stopped the launch.
STOPPED, DEPTH, _HAS_BEGUN, _PHASE, _ITEM, _COUNT, _REGION, _INDEX, _IS_WRITE, _LINES = range(10)
_REGIONS = _LINES + _MOST_DEPTH
_SPARE = _REGIONS + _REGION_WORDS * (FIRST_PARAMETER + MOST_JOB_WORDS)

_state = np.zeros(_SPARE + 2 * _SPARE_BYTES // 8, np.int64)
STATE = data_address(_state)
_lock = threading.Lock()
_errors: list[BaseException] = []  # of Python code that the running kernel has called
_places: dict[Place, int] = {}


@inline
def tag(region: int) -> int:
    """What is added to a region's addresses. An index can move a pointer equally far both ways within it."""
    return (2 * region + 3) << _TAG_SHIFT - 1


@inline
def _fill_with_nan(region: Ints) -> None:
    memory = as_bytes(pointer_at(region[_START], region))
    for i in range(region[_LENGTH] * region[_ITEMSIZE]):
        memory[i] = 0xFF


def _begin_item(state: Ints, words: Ints, bounds: Ints, phase: int, item: int, scratch: int, shared: int) -> None:
    """Note an item. `words` are the kernel's arguments, and `bounds` has each region's words but its start."""
    if state[STOPPED]:
        return
    regions = state + _REGIONS
    if not state[_HAS_BEGUN]:
        for number in range(state[_COUNT]):
            region = regions + number * _REGION_WORDS
            region[_START] = words[number - FIRST_PARAMETER] if number >= FIRST_PARAMETER else shared
            for word in range(1, _REGION_WORDS):
                region[word] = bounds[number * (_REGION_WORDS - 1) + word - 1]
        _fill_with_nan(regions + SHARED * _REGION_WORDS)
    regions[SCRATCH * _REGION_WORDS + _START] = scratch
    _fill_with_nan(regions + SCRATCH * _REGION_WORDS)
    state[_HAS_BEGUN], state[DEPTH], state[_PHASE], state[_ITEM] = 1, 0, phase, item


def _begin_step(state: Ints, depth: int, place: int) -> int:
    """Note the line of a function that has `depth` callers. Returns whether the launch has stopped."""
    if not state[STOPPED]:
        state[DEPTH], state[_LINES + min(depth, _MOST_DEPTH - 1)] = depth + 1, place
    return state[STOPPED]


def _end_function(state: Ints, depth: int) -> None:
    if not state[STOPPED]:
        state[DEPTH] = depth


def _access(state: Ints, address: int, size: int, is_write: int) -> int:
    """Check an access of `size` bytes, and return the address at which it is to be made."""
    spare = address_of(state + _SPARE) + _SPARE_BYTES - 1 & -_SPARE_BYTES
    if address >> ADDRESS_BITS == 0:  # the stack, or a constant
        return address
    if state[STOPPED] or size == 0:
        return spare
    number, index = (address >> _TAG_SHIFT) - 1, 0
    if 0 <= number < state[_COUNT]:
        region = state + (_REGIONS + number * _REGION_WORDS)
        offset, length = address - tag(number) - region[_START], max(region[_LENGTH], 0)
        is_inside = offset >= 0 and 0 < size <= length * region[_ITEMSIZE] - offset
        if is_inside and not (is_write and region[_IS_READ]):
            return address - tag(number)
        index = offset // region[_ITEMSIZE]
        if not is_inside and index >= 0:
            index = max(index, length)
        if not -_MOST_OFFSET < offset < _MOST_OFFSET:
            number = -1
    state[STOPPED], state[_REGION], state[_INDEX], state[_IS_WRITE] = 1, number, index, is_write
    return spare


BEGIN_ITEM, BEGIN_STEP = Routine(_begin_item), Routine(_begin_step)
END_FUNCTION, ACCESS = Routine(_end_function), Routine(_access)


def number_of(place: Place) -> int:
    """The number by which compiled code names a line."""
    return _places.setdefault(place, len(_places))


def stop(error: BaseException) -> None:
    """Stop the running launch, which then raises this error."""
    _errors.append(error)
    _state[STOPPED] = 1


def _quoted(place: Place, text: str) -> str:
    source = linecache.getline(*place).strip()
    return f"{place.file}:{place.line}: {text}" + f"\n    {source}" * bool(source)


def _fault(names: Sequence[str]) -> Exception:
    """The error for the access that has stopped the launch."""
    state, places = _state.tolist(), list(_places)
    place, *callers = (places[number] for number in reversed(state[_LINES : _LINES + min(state[DEPTH], _MOST_DEPTH)]))
    number, index, access = state[_REGION], state[_INDEX], "writes" if state[_IS_WRITE] else "reads"
    if 0 <= number < len(names):
        name, length = names[number], state[_REGIONS + number * _REGION_WORDS + _LENGTH]
        if 0 <= index < length:
            return place.refusal(refusals.store_through(name))
        what = f"{name}[{index}], but {name} " + ("is None" if length == ABSENT else f"has length {length}")
        if number < FIRST_PARAMETER:
            what += f", which `{name.removeprefix('item.')}=` of `launch` sets"
    else:
        what = "far outside all arrays. An index may have overflowed, or come from uninitialised memory"
    first = _quoted(place, f"item {state[_ITEM]} of phase {state[_PHASE]} {access} {what}")
    return IndexError("\n".join([first, *(_quoted(caller, "called from here") for caller in callers)]))


@contextlib.contextmanager
def watching(parameters: Sequence[str]) -> Iterator[None]:
    """Surround one launch of a kernel with these parameters, and raise what has stopped it."""
    names = ["item.scratch", "item.shared", *parameters]
    with _lock:
        _errors.clear()
        _state[:_LINES] = 0
        _state[_COUNT] = len(names)
        yield
        if _state[STOPPED]:
            raise _errors[0] if _errors else _fault(names)
