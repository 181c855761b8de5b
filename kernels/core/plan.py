"""A plan: all that a call does, worked out from the layouts of its arguments and kept as a value.

An operation runs once on `views`, and so tells a `Planner` what it needs. That gives a `Plan`, which holds no array
of the caller's. A run starts with a list of *slots*, the call's arrays and run-time numbers, and has three parts:

1. The *preparations* are Python calls that each append a slot: they check values, and allocate the results.
2. The back end checks that the operands' addresses keep apart what must be apart.
3. It runs the *steps*: kernel launches, whose arguments are constants or (slot, offset) references.

Temporaries share one workspace, according to their lifetimes.
"""

import copy
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import devices, dtypes, layout, streams
from .bounded import BoundedCache
from .integers import round_up
from .strides import Order, Shape, byte_span, dense_strides
from .views import NeedsValues, Scalar, Slot, View, symbols

# For the tests: each temporary and each step then gets memory of its own, so that guard pages can surround it.
SEPARATE_BUFFERS = False

_ALIGNMENT = 256  # of a temporary, which suits cache lines and a GPU's transactions
_PART_BYTES = 1 << 10  # for the Python objects of a step or a preparation
_HUGE_BYTES = 1 << 32
_VARYING = object()


class Step(NamedTuple):
    launch: Any  # the back end's description of a kernel and of its work items
    arguments: tuple[Any, ...]  # constants, views, scalars, and tuples of these


class Apart(NamedTuple):
    """Two operands that must share no memory. With `may_coincide`, they may be exactly the same elements."""

    written: View
    other: View
    message: str
    may_coincide: bool

    def check(self, written_address: int, other_address: int) -> None:
        """The addresses are those in the two slots."""
        starts = written_address + self.written.offset, other_address + self.other.offset
        if not (self.may_coincide and starts[0] == starts[1]):
            outlines = map(devices.outline_at, starts, (self.written, self.other))
            if devices.overlap(*outlines):
                raise ValueError(self.message)

    def conflicts(self) -> tuple[int, int, int]:
        """When the two may overlap, in terms of the written slot's address minus the other's.

        Returns the open range of differences at which their spans meet, and one difference that is allowed even so.
        """
        (start, stop), (other_start, other_stop) = (
            byte_span(view.shape, view.strides, view.itemsize) for view in (self.written, self.other)
        )
        shift = self.other.offset - self.written.offset
        least = shift + other_start - stop
        return least, shift + other_stop - start, shift if self.may_coincide else least


def check_apart(pairs: Iterable[Apart], slots: Sequence[Any]) -> None:
    for pair in pairs:
        pair.check(*(devices.address(slots[view.slot.index or 0]) for view in (pair.written, pair.other)))


class Excerpt(NamedTuple):
    """What one call has added to a plan, and what it has returned."""

    results: Sequence[Any]
    preparations: list[tuple[Slot, tuple[Callable[..., Any], list[Slot]]]]
    steps: list[Step]


class Program(NamedTuple):
    """What a back end's `link` turns into a function of the slots. Each view's slot has an index or an offset now."""

    steps: Sequence[Step]
    apart: Sequence[Apart]
    slot_count: int
    live_bytes: Sequence[int]  # for each step, where the temporaries that are in use end
    device: int | None
    keeps_workspace: bool  # whether that is worth keeping for the next run

    @property
    def workspace_bytes(self) -> int:
        return max(self.live_bytes, default=0)


@dataclasses.dataclass(frozen=True, slots=True)
class Plan:
    constants: list[Any]  # slots that are the same in every run
    # Each preparation is a function, and what picks its arguments from the slots.
    preparations: list[tuple[Callable[..., Any], Callable[[list[Any]], Any]]]
    launch: Callable[[list[Any]], None]
    result: Callable[[list[Any]], Any]  # picks the result from the slots; or, if there is a `result_class`, its fields
    result_class: Any  # the result's class, if that is a named tuple
    nbytes: int  # the memory that the plan keeps alive

    def run(self, slots: list[Any]) -> Any:
        slots += self.constants
        for function, pick in self.preparations:
            slots.append(function(*pick(slots)))
        self.launch(slots)
        return self.result(slots) if self.result_class is None else tuple.__new__(self.result_class, self.result(slots))

    def settled(self, varying: int, values: list[Any]) -> "Plan":
        """The plan for runs that give only the first `varying` slots, since the rest always hold these `values`.

        The preparations that need nothing else are made now and not again.
        """
        slots, left = [*[_VARYING] * varying, *values, *self.constants], list[Any]()
        for function, pick in self.preparations:
            if not (args := pick(slots)) or any(arg is _VARYING for arg in args):
                slots.append(_VARYING)
                left.append((function, pick))
            else:
                slots.append(function(*args))
                if left:  # its slot comes after one that each run appends
                    left.append((functools.partial(_itself, slots[-1]), picker([])))
        return dataclasses.replace(self, constants=slots[varying : len(slots) - len(left)], preparations=left)


def _itself(value: Any) -> Any:
    return value


# The one cache of plans. A plan does not depend on the values in any array, nor on their addresses.
plans = BoundedCache[Any](32 << 20)


def picker(indices: list[Any]) -> Callable[[list[Any]], Any]:
    """A function that takes these entries of a list, however few they are."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def _as_tuple(kind: Any, attributes: dict[str, Any], *parts: Any) -> Any:
    made = kind(parts)
    if attributes:
        vars(made).update(attributes)
    return made


def tuple_maker(example: Any) -> Callable[..., Any]:
    """A function that makes a list or a tuple of the example's class, and with its attributes, from its parts."""
    kind = type(example)
    return kind if hasattr(kind, "_fields") else functools.partial(_as_tuple, kind, getattr(example, "__dict__", {}))


def _place_temporaries(steps: Sequence[Step]) -> list[int]:
    """Give each temporary the lowest offset that is free throughout its lifetime. Returns each step's `live_bytes`."""
    lifetimes: dict[Slot, list[int]] = {}
    for number, step in enumerate(steps):
        for symbol in symbols(step.arguments):
            if symbol.slot.index is None:
                lifetimes.setdefault(symbol.slot, [number, number])[1] = number
    live: list[tuple[int, int, int]] = []  # the start, the stop and the last step of each placed temporary
    ends = [0] * len(steps)
    for slot, (first, last) in lifetimes.items():
        live, size = sorted(entry for entry in live if entry[2] >= first), round_up(slot.nbytes or 0, _ALIGNMENT)
        for start, stop, _ in live:
            if slot.offset + size <= start:
                break
            slot.offset = max(slot.offset, stop)
        live.append((slot.offset, slot.offset + size, last))
        ends[first : last + 1] = [max(end, slot.offset + size) for end in ends[first : last + 1]]
    return ends


class Planner:
    """Collects the parts of one plan, for a back end and, if that is the GPU's, a device."""

    def __init__(self, backend: Any, device: int | None = None) -> None:
        self.backend, self.device = backend, device
        self.keeps_workspace = True
        self._given: list[Slot] = []
        self._constants: dict[Slot, Any] = {}
        self._preparations: dict[Slot, tuple[Callable[..., Any], list[Slot]]] = {}
        self._steps: list[Step] = []
        self._in_steps: set[Slot] = set()
        self._apart: dict[Any, Apart] = {}
        self._kept_bytes = 0

    # Slots.

    def given(self) -> Slot:
        """The next of the slots that a run starts with."""
        self._given.append(slot := Slot(self))
        return slot

    def constant(self, value: Any) -> Slot:
        self._constants[slot := Slot(self)] = value
        self._kept_bytes += getattr(value, "nbytes", 0)
        return slot

    def prepare(self, function: Callable[..., Any], *args: Any) -> Slot:
        """The slot of `function(*args)`, which is called before any step, and so cannot read what a step writes."""
        for symbol in symbols(args):
            if symbol.slot.nbytes is not None or (isinstance(symbol, View) and symbol.slot in self._in_steps):
                raise NeedsValues(f"{symbol!r} may get its values from an earlier step")
        return self._prepared(function, [*map(self._holder, args)])

    def prepare_copy(self, function: Callable[..., Any], *args: Any) -> Slot:
        """`prepare` for a copy in the memory of the plan's device. A user's CUDA graph would outlive one on a GPU."""
        if self.device is not None:
            self.prepare(streams.refuse_capture, "a copy of a mask or an operand into memory that is then freed")
        return self.prepare(function, *args)

    def _prepared(self, function: Callable[..., Any], arguments: list[Slot]) -> Slot:
        self._preparations[slot := Slot(self)] = function, arguments
        return slot

    def supply(self, slot: Slot, function: Callable[..., Any], *args: Any) -> None:
        """Take a temporary out of the workspace: in each run, its memory is at the address `function(*args)` holds."""
        slot.layout, self._preparations[slot] = (), (function, [*map(self._holder, args)])

    def held_by(self, slot: Slot, shape: Shape, strides: Shape, dtype: np.dtype[Any], device: int | None) -> Any:
        """The view of the array that a slot holds."""
        view = View(slot, shape, strides, dtype)
        slot.layout, slot.device = view.layout, device
        return view

    def like(self, slot: Slot, array: Any) -> Any:
        """The view of a slot that will hold arrays with the layout and the device of `array`."""
        slot.aligned, slot.writeable = getattr(array.flags, "aligned", True), devices.is_writeable(array)
        return self.held_by(slot, array.shape, array.strides, dtypes.canonical(array.dtype), devices.number(array))

    def empty(self, shape: Shape, dtype: np.dtype[Any], order: Order | None = None) -> Any:
        """New memory. It is a result if the operation returns a view of it, and otherwise a temporary."""
        slot = Slot(self, self.device, math.prod(shape) * dtype.itemsize)
        if self.device is None and (slot.nbytes or 0) > _HUGE_BYTES:
            np.empty(shape, dtype)  # raises now if it can never be had, before steps are made for all its parts
        return View(slot, shape, dense_strides(shape, order, dtype.itemsize), dtype)

    def converter(self, dtype: np.dtype[Any]) -> Callable[[Any], Any]:
        """A function that makes a row-major array of this dtype, on the plan's device, from any array or number."""
        return devices.converter(dtype, self.device)

    def _holder(self, value: Any) -> Slot:
        """The slot that holds the real counterpart of a value."""
        if isinstance(value, Scalar):
            return value.slot
        if isinstance(value, View):
            return self._array(value)
        if not symbols(value):
            return self.constant(value)
        return self._prepared(tuple_maker(value), [*map(self._holder, value)])

    def _array(self, view: View) -> Slot:
        slot = view.slot
        if slot.layout is None:  # memory that the plan provides, which now becomes a result
            whole = view.nbytes == slot.nbytes and not view.offset and layout.is_dense(view, layout.order_of(view))  # type: ignore[arg-type]
            self._allocate(
                view if whole else View(slot, ((slot.nbytes or 0) // view.itemsize,), (view.itemsize,), view.dtype)
            )
        if view.layout == slot.layout:
            return slot
        return self._prepared(functools.partial(devices.strided, *view.layout), [slot])

    def _allocate(self, view: View) -> None:
        view.slot.layout = view.layout
        self._preparations[view.slot] = layout.allocator(view.shape, view.strides, view.dtype, self.device), []

    # Steps.

    def add_step(self, launch: Any, arguments: tuple[Any, ...], nbytes: int = 0) -> None:
        """Append a kernel launch. `nbytes` is the size of the tables that it or its constant arguments hold."""
        self._steps.append(Step(launch, arguments))
        self._in_steps.update(symbol.slot for symbol in symbols(arguments))
        self._kept_bytes += nbytes

    def unused_given(self) -> frozenset[int]:
        """The numbers of the given slots that no step and no preparation refers to."""
        used = self._in_steps.union(*(arguments for _, arguments in self._preparations.values()))
        return frozenset(number for number, slot in enumerate(self._given) if slot not in used)

    def steps_of(self, function: Callable[[], Any]) -> list[Step]:
        """Call a function, and take the steps that it adds out of the plan, for a step that will run them."""
        first = len(self._steps)
        function()
        steps, self._steps[first:] = self._steps[first:], []
        return steps

    def excerpt(self, function: Callable[[], Sequence[Any]]) -> Excerpt:
        """Call a function whose steps write only to memory that the plan provides, and note them for `repeat`."""
        steps, preparations, results = len(self._steps), len(self._preparations), function()
        return Excerpt(
            results, [*itertools.islice(self._preparations.items(), preparations, None)], self._steps[steps:]
        )

    def repeat(self, excerpt: Excerpt, slots: dict[Slot, Slot]) -> Sequence[Any]:
        """Add an excerpt again, with other slots for those that it was given. It shares the first one's constants."""

        def moved_slot(slot: Slot) -> Slot:
            if slot not in slots:
                slots[slot] = slot if slot in self._constants else copy.copy(slot)
            return slots[slot]

        def moved(part: Any) -> Any:
            if type(part) is View:
                return View(moved_slot(part.slot), part.shape, part.strides, part.dtype, part.offset)
            if type(part) is Scalar:
                return Scalar(moved_slot(part.slot), part.kind)
            return tuple(map(moved, part)) if isinstance(part, tuple) else part

        for slot, (function, arguments) in excerpt.preparations:
            self._preparations[moved_slot(slot)] = function, [*map(moved_slot, arguments)]
        for step in excerpt.steps:
            self.add_step(step.launch, moved(step.arguments))
        return [*map(moved, excerpt.results)]

    def keep_apart(self, written: View, other: View, message: str, may_coincide: bool = False) -> None:
        """Raises `ValueError(message)` if the two share memory: now if that is known, or else in the run."""
        pair = Apart(written, other, message, may_coincide and written.layout[:3] == other.layout[:3])
        if written.slot is other.slot:
            pair.check(1 << 48, 1 << 48)
        elif written.size and other.size and written.slot.nbytes is None and other.slot.nbytes is None:
            self._apart.setdefault((written.slot, written.layout, other.slot, other.layout), pair)

    def finish(self, result: Any) -> Plan:
        """The plan whose runs return the real counterpart of `result`: views, constants, and tuples of them."""
        result_class = type(result) if hasattr(result, "_fields") else None
        holders = [*map(self._holder, [result] if result_class is None else result)]
        steps, apart = self._steps, [*self._apart.values()]
        for symbol in symbols([step.arguments for step in steps]) if SEPARATE_BUFFERS else ():
            if symbol.slot.nbytes is not None and symbol.slot.layout is None:
                self._allocate(View(symbol.slot, (symbol.slot.nbytes,), (1,), np.dtype(np.uint8)))
        slots = [*self._given, *self._constants, *self._preparations]
        for index, slot in enumerate(slots):
            slot.index, slot.planner = index, None  # the plan keeps some views, but not this planner
        program = Program(steps, apart, len(slots), _place_temporaries(steps), self.device, self.keeps_workspace)
        if steps and not SEPARATE_BUFFERS:
            launch = self.backend.link(program)
        else:
            parts = [self.backend.link(program._replace(steps=[step], apart=(), live_bytes=[0])) for step in steps]
            launch = functools.partial(_in_turn, [functools.partial(check_apart, apart), *parts])
        preparations = [(f, picker([slot.index for slot in picked])) for f, picked in self._preparations.values()]
        nbytes = self._kept_bytes + (len(steps) + len(preparations) + len(apart)) * _PART_BYTES
        indices: list[Any] = [slot.index for slot in holders]
        pick = operator.itemgetter(*indices) if result_class is None else picker(indices)
        return Plan([*self._constants.values()], preparations, launch, pick, result_class, nbytes)


def _in_turn(functions: list[Callable[[list[Any]], None]], slots: list[Any]) -> None:
    for function in functions:
        function(slots)
