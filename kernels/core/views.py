"""What a planner is given in place of arrays and numbers: their layouts, without their values.

A `View` has NumPy's attributes and makes views as NumPy does. Whatever would write to it adds a step to the plan that
is being made. Whatever would read it raises `NeedsValues`.
"""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np

from . import dtypes
from .strides import Shape, broadcast_steps, dense_strides, reshaped_strides

_SEQUENCES = tuple, list


class NeedsValues(Exception):
    """Some code depends on what an array holds, and so cannot be part of a plan."""


class Slot:
    """One of the things that a plan is given or makes in each run: an array's memory, or a number.

    A slot that has `nbytes` is memory that the plan itself provides: a result, or a place in the workspace.
    """

    __slots__ = "aligned", "device", "index", "layout", "nbytes", "offset", "planner", "writeable"

    def __init__(self, planner: Any, device: int | None = None, nbytes: int | None = None) -> None:
        self.planner, self.device, self.nbytes = planner, device, nbytes
        self.aligned = self.writeable = True
        self.layout: tuple[Any, ...] | None = None  # the layout of the array that the slot holds in a run
        self.index: int | None = None  # in a run's list of slots; memory in the workspace has none, but an offset
        self.offset = 0


class _Symbol:
    __slots__ = ("slot",)
    slot: Slot

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise NeedsValues(f"the values of {self!r} are not known while a plan is being made")

    __array__ = __array_ufunc__ = __bool__ = __float__ = __index__ = get = item = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __neg__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __and__ = __or__ = __invert__ = _refuse
    __hash__ = object.__hash__


class Scalar(_Symbol):
    """A number, or any other object, that may differ from run to run. `kind` is its type, where that is known."""

    __slots__ = ("kind",)

    def __init__(self, slot: Slot, kind: type = object) -> None:
        self.slot, self.kind = slot, kind

    def __repr__(self) -> str:
        return "a number" if self.kind is object else self.kind.__name__


class Flags(NamedTuple):
    c_contiguous: bool
    aligned: bool
    writeable: bool


class View(_Symbol):
    """An array at `offset` bytes from the address in a slot."""

    __slots__ = "dtype", "itemsize", "nbytes", "ndim", "offset", "shape", "size", "strides"

    def __init__(self, slot: Slot, shape: Shape, strides: Shape, dtype: np.dtype[Any], offset: int = 0) -> None:
        self.slot, self.offset, self.shape, self.strides, self.dtype = slot, offset, shape, strides, dtype
        self.itemsize, self.ndim, self.size = dtype.itemsize, len(shape), math.prod(shape)
        self.nbytes = self.size * self.itemsize

    def __repr__(self) -> str:
        return f"an array of {dtypes.described(self.dtype)} with shape {self.shape}"

    @property
    def layout(self) -> tuple[Any, ...]:
        return self.shape, self.strides, self.dtype, self.offset

    @property
    def flags(self) -> Flags:
        dense = dense_strides(self.shape, None, self.itemsize)
        contiguous = self.strides == dense or not self.size
        contiguous = contiguous or all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense, strict=True)
        )
        return Flags(contiguous, self.slot.aligned, self.slot.writeable)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["View"]:
        return (self[i] for i in range(len(self)))

    # Other views of the same memory.

    def strided(self, shape: Shape, strides: Shape, moved: int = 0) -> "View":
        return View(self.slot, tuple(shape), tuple(strides), self.dtype, self.offset + moved)

    def __getitem__(self, index: Any) -> "View":
        entries = index if isinstance(index, tuple) else (index,)
        if not all(entry is None or entry is ... or isinstance(entry, int | slice) for entry in entries):
            self._refuse()
        rest = self.ndim - sum(entry is not None and entry is not ... for entry in entries)
        axes, kept, moved = zip(self.shape, self.strides, strict=True), [], 0
        for entry in entries if ... in entries else (*entries, ...):
            if entry is None:
                kept.append((1, 0))
            elif entry is ...:
                kept += [next(axes) for _ in range(rest)]
            else:
                length, stride = next(axes)
                chosen = range(length)[entry]
                if isinstance(chosen, range):
                    kept.append((len(chosen), stride * chosen.step))
                    chosen = chosen[0] if chosen else 0
                moved += stride * chosen
        return self.strided(tuple(length for length, _ in kept), tuple(stride for _, stride in kept), moved)

    def transpose(self, *axes: Any) -> "View":
        order = axes[0] if len(axes) == 1 and not isinstance(axes[0], int) else axes or range(self.ndim)[::-1]
        return self.strided(tuple(self.shape[axis] for axis in order), tuple(self.strides[axis] for axis in order))

    def swapaxes(self, first: int, second: int) -> "View":
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self.transpose(order)

    T = property(transpose)
    mT = property(lambda self: self.swapaxes(-1, -2))

    def reshape(self, *lengths: Any, copy: bool | None = None) -> "View":
        shape = tuple(map(operator.index, lengths[0] if isinstance(lengths[0], tuple | list) else lengths))
        known: int = -math.prod(shape)
        if -1 in shape and known:
            shape = tuple(self.size // known if length == -1 else length for length in shape)
        if math.prod(shape) != self.size or -1 in shape:
            raise ValueError(f"{self!r} cannot take the shape {shape}")
        strides = (
            self.strides if shape == self.shape else reshaped_strides(self.shape, self.strides, self.itemsize, shape)
        )
        if strides is not None:
            return self.strided(shape, strides)
        if copy is False:
            raise ValueError(f"{self!r} and strides {self.strides} cannot take the shape {shape} without a copy")
        return self.copy().reshape(shape)

    def ravel(self) -> "View":
        return (self if self.flags.c_contiguous else self.copy()).reshape(-1)

    def __array_function__(self, function: Any, _: Any, args: Any, options: Any) -> Any:
        """Support the NumPy functions that only make views. Any other raises `NeedsValues`."""
        if function is np.ndim:
            return self.ndim
        if function is np.moveaxis:
            axis_numbers = np.broadcast_to(0, range(self.ndim))  # each axis is as long as its number
            return self.transpose(function(axis_numbers, *args[1:], **options).shape)
        if function not in (np.broadcast_to, np.expand_dims, np.squeeze):
            self._refuse()
        shape = function(np.broadcast_to(0, self.shape), *args[1:], **options).shape
        if function is np.broadcast_to:
            return self.strided(shape, broadcast_steps(self.shape, self.strides, len(shape)))
        return self.reshape(shape)

    # Writing.

    def __setitem__(self, index: Any, value: Any) -> None:
        dest, planner = self[index], self.slot.planner
        if not self.slot.writeable:
            raise ValueError(f"{self!r} is read-only, so it cannot be filled or assigned to")
        if not dtypes.is_real(self.dtype) or self.slot.device != planner.device:
            self._refuse()
        if type(value) is View and value.dtype != self.dtype and not _kernels_convert(value, self):
            self._refuse()
        if _is_number(value):
            planner.backend.copying.fill_with(dest, value)
        else:
            planner.backend.copying.copy(np.broadcast_to(as_operand(value, self), dest.shape), dest, False)

    def fill(self, value: Any) -> None:
        self[...] = value

    def copy(self) -> "View":
        duplicate = self.slot.planner.empty(self.shape, self.dtype)
        duplicate[...] = self
        return duplicate

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        self._refuse()


def _is_number(value: Any) -> bool:
    return isinstance(value, Scalar | int | float | np.number)


def _kernels_convert(view: View, like: View) -> bool:
    return view.slot.device is like.slot.device is None and dtypes.are_convertible(view.dtype, like.dtype)


def symbols(tree: Any) -> list[View | Scalar]:
    """The views and scalars in nested tuples and lists."""
    found: list[Any] = []
    for part in tree if isinstance(tree, _SEQUENCES) else (tree,):
        if isinstance(part, _Symbol):
            found.append(part)
        elif isinstance(part, _SEQUENCES):
            found += symbols(part)
    return found


def planner_of(*values: Any) -> Any:
    """The `plan.Planner` that these values belong to, or None if they are all real."""
    return next((symbol.slot.planner for symbol in symbols(values)), None)


def backend_of(array: Any) -> Any:
    """The back end for which the plan that a view belongs to is being made."""
    return array.slot.planner.backend


def computed(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`: now if the arguments are known, and otherwise at the start of each run, as a `Scalar`.

    This is how a plan checks values, and derives one number from another.
    """
    planner = planner_of(*args)
    return function(*args) if planner is None else Scalar(planner.prepare(function, *args))


def converted(function: Callable[..., Any], array: Any, dtype: Any, *args: Any, device: int | None = None) -> Any:
    """`computed` for a `function(array, *args)` that returns a row-major array of the same shape, on `device`."""
    if not isinstance(array, View):
        return function(array, *args)
    planner, dtype = array.slot.planner, np.dtype(dtype)
    slot = (planner.prepare if device is None else planner.prepare_copy)(function, array, *args)
    return planner.held_by(slot, array.shape, dense_strides(array.shape, None, dtype.itemsize), dtype, device)


def as_array(value: Any, like: Any) -> Any:
    """A number, a `Scalar` or a host array as a view with the plan, the dtype and the device of the view `like`.

    What has to be converted is not rounded to a narrow dtype, but becomes float32.
    """
    planner, dtype = like.slot.planner, dtypes.widened(like.dtype)
    if isinstance(value, View) and value.dtype in (like.dtype, dtype) and value.slot.device == like.slot.device:
        return value
    if planner.device is not None and _is_number(value):
        (array := planner.empty((), dtype)).fill(value)
        return array
    shape = value.shape if isinstance(value, View) else () if isinstance(value, Scalar) else np.shape(value)
    if isinstance(value, View | Scalar) or planner.device is not None:  # a GPU's memory would be tied to one stream
        slot = planner.prepare_copy(planner.converter(dtype), value)
    else:
        slot = planner.constant(planner.converter(dtype)(value))
    return planner.held_by(slot, shape, dense_strides(shape, None, dtype.itemsize), dtype, planner.device)


def as_operand(value: Any, like: Any) -> Any:
    """`as_array` for a kernel that widens and rounds by itself: a view that it can convert is left as it is."""
    return value if isinstance(value, View) and _kernels_convert(value, like) else as_array(value, like)


def constant(array: Any, like: Any) -> Any:
    """A real array as a view in the plan of the view `like`, which keeps it."""
    planner = like.slot.planner
    return planner.like(planner.constant(array), array)
