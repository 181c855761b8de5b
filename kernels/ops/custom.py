"""A user's kernel: the checks of its launches, each of which is an operation with a plan. See docs/primitives.md."""

import functools
import inspect
import numbers
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hotloop.kernels.core import checks, devices, dtypes, settings
from hotloop.kernels.core.checks import Array, DType
from hotloop.kernels.core.plan import Planner, plans
from hotloop.kernels.core.views import Scalar, View, converted, planner_of
from hotloop.kernels.cpu.custom.compiling import CustomKernel
from hotloop.kernels.cpu.jit import pointers
from hotloop.kernels.cpu.jit.compiler import ANY_DTYPE
from hotloop.kernels.cpu.jit.memory import Ptr
from hotloop.kernels.cpu.jit.pointers import Parameter
from hotloop.kernels.cpu.runtime import launcher, threads
from hotloop.kernels.cpu.runtime.launcher import Item
from hotloop.kernels.cpu.runtime.runner import CountedSchedule
from hotloop.kernels.cpu.tuning import THREAD_WORK

from .dispatch import plan_for, planned

_MOST = 1 << 40  # items in a phase, or bytes
_PHASES = 4
_DENSE, _WRITEABLE = 0x101, 0x400  # among NumPy's flags: row-major and aligned; writeable
_MOST_PARAMETERS = launcher.MOST_JOB_WORDS - launcher.JOB_HEAD - 1
_COPIED_AS = {1: dtypes.INT8, 4: dtypes.FLOAT32, 8: dtypes.FLOAT64}  # by item size: the copy kernel keeps the bits


def _parameters(function: Callable[..., None]) -> tuple[Parameter, ...]:
    """Check a kernel's signature, and return its parameters after the item."""
    if not inspect.isfunction(function):
        raise TypeError(f"function must be a Python function, got {type(function).__name__}")
    place = f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"
    signature = inspect.signature(function, eval_str=True)
    given = list(signature.parameters.values())
    if not given or given[0].annotation is not Item:
        raise TypeError(f"{place}: function must take an Item first, got {signature}")
    if len(given) - 1 > _MOST_PARAMETERS:
        raise TypeError(
            f"{place}: function must have at most {_MOST_PARAMETERS} parameters after the item, got {len(given) - 1}"
        )
    found = []
    for entry in given[1:]:
        parameter = pointers.parameter(entry.name, entry.annotation)
        if parameter is None or entry.kind not in (entry.POSITIONAL_ONLY, entry.POSITIONAL_OR_KEYWORD):
            raise TypeError(
                f"{place}: function must take an Item, and then by position each of int, float, Ptr, Ints, Int32s, "
                f"Int8s, Bytes or Bools, where a pointer may be `Read[...]` and `... | None`; got `{entry}`"
            )
        found.append(parameter)
    return tuple(found)


def _count(name: str, value: Any, size: int = 1) -> int:
    if checks.integer(name, value, 0) > _MOST // size:
        raise ValueError(f"{name} must be at most {_MOST // size}, got {value}")
    return int(value) * size


def _counts(items: Any) -> tuple[Any, ...]:
    """Check the numbers of items, and return one for each phase. A `Scalar` that turns out negative counts as 0."""
    phases = items if isinstance(items, tuple | list) else [items]
    if not 1 <= len(phases) <= _PHASES:
        raise ValueError(f"items must be a number, or one for each of 1 to {_PHASES} phases; got {items!r}")
    return tuple(
        _number("items", int, count) if isinstance(count, Scalar) else _count("items", count) for count in phases
    )


def _number(name: str, kind: type, value: Any) -> Any:
    """Check an `int` or a `float` argument, which may be a `Scalar`."""
    given = np.ndarray if isinstance(value, View) else checks.kind_of(value)
    is_computed = isinstance(value, Scalar) and given is object
    if not is_computed and not issubclass(given, numbers.Integral if kind is int else numbers.Real):
        raise TypeError(f"{name} must be {kind.__name__}, got {given.__name__}")
    if isinstance(value, Scalar):
        return value
    if isinstance(value, int | np.integer) and not -(1 << 63) <= int(value) < 1 << 63:
        raise ValueError(f"{name} must fit in 64 bits, got {value}")
    return kind(value)


def as_copied(array: Any) -> Any:
    """A view of the same memory in a dtype that the copy kernel takes: integers and booleans keep their bits in it."""
    dtype = array.dtype if dtypes.is_real(array.dtype) else _COPIED_AS[array.itemsize]
    return View(array.slot, array.shape, array.strides, dtype, array.offset)


def row_major(array: Array) -> Array:
    """The view itself, or else an aligned, row-major copy."""
    if not array.flags.aligned:
        return converted(np.ndarray.copy, array, array.dtype)
    if array.flags.c_contiguous:
        return array
    if dtypes.is_real(array.dtype):
        return array.copy()
    given: Any = array
    copy = as_copied(given)
    dense = given.slot.planner.empty(copy.shape, copy.dtype)
    given.slot.planner.backend.copying.copy(copy, dense, False)
    return View(dense.slot, dense.shape, dense.strides, given.dtype)  # type: ignore[return-value]


def _array(parameter: Parameter, value: Any) -> Array | None:
    """Check the argument for a pointer, and return the view that the kernel gets."""
    name = parameter.name
    if value is None:
        if not parameter.is_optional:
            raise TypeError(f"{name} must be an array, since its annotation has no `| None`; got None")
        return None
    array = checks.view(name, value)
    if devices.on_gpu(array):
        raise ValueError(f"{name} must be on the CPU, got an array on {devices.described(array)}")
    if parameter.kind is Ptr:
        checks.dtype_and_size(name, array, halves=True)
    elif array.dtype != (needed := pointers.DTYPES[parameter.kind]):
        raise TypeError(f"{name} must be {needed}, got {dtypes.described(array.dtype)}")
    if parameter.is_read:
        return row_major(array)
    remedy = f"If the kernel only reads it, annotate it `Read[{parameter.kind.__name__}]`"
    if not (array.flags.c_contiguous and array.flags.aligned):
        got = f"shape {array.shape} with strides {array.strides}" if array.flags.aligned else "an unaligned one"
        raise TypeError(f"{name} must be a row-major, aligned array, since it may be written; got {got}. {remedy}")
    if not array.flags.writeable:
        raise ValueError(f"{name} must be writeable, got a read-only array, as all of JAX's are. {remedy}")
    return array


def _computing_dtype(reals: dict[str, DType]) -> DType:
    """The dtype in which a kernel computes on arrays of these dtypes: float64 if all have it, and else float32."""
    first = next(iter(reals), None)
    if first is None:
        return ANY_DTYPE
    dtype = dtypes.widened(reals[first])
    for name, given in reals.items():
        if dtypes.widened(given) != dtype:
            needed = "float64" if dtype == dtypes.FLOAT64 else "float32, bfloat16 or float16"
            raise TypeError(f"{name} must be {needed} like the other arrays, got {dtypes.described(given)}")
    return dtype


def _kernel_class(debug: bool) -> type[CustomKernel]:
    setting = os.environ.get("HOTLOOP_DEBUG") or "0"
    if setting not in ("0", "1"):
        raise ValueError(f"HOTLOOP_DEBUG must be 0 or 1, got {setting!r}")
    if not isinstance(debug, bool | np.bool_):
        raise TypeError(f"debug must be True or False, got {debug!r}")
    if not debug and setting == "0":
        return CustomKernel
    from hotloop.kernels.cpu.debugging.compiling import DebugKernel

    return DebugKernel


class kernel:
    """Decorates `function(item: Item, ...)`, whose other parameters are annotated as pointers, `int` or `float`.

    With `@kernel(debug=True)`, or if `HOTLOOP_DEBUG` is 1, each access is checked against its array's bounds, and the
    function may `print`.
    """

    def __new__(cls, function: Callable[..., None] | None = None, *, debug: bool = False) -> Any:
        return functools.partial(cls, debug=debug) if function is None else super().__new__(cls)

    def __init__(self, function: Callable[..., None] | None = None, *, debug: bool = False) -> None:
        assert function is not None
        self._parameters = _parameters(function)
        self._kernel = _kernel_class(debug)(function, self._parameters)
        self.__doc__, self.__module__ = function.__doc__, function.__module__
        # A kernel that is defined again, as in a notebook, must replace the old one in the plans of its callers.
        if isinstance(function.__globals__.get(function.__qualname__), kernel):
            plans.clear()
            settings.changes.value += 1

    def __reduce__(self) -> str:
        """As for a function, a copy is the kernel itself, and a pickle has only its name."""
        return self._kernel.function.__qualname__

    @functools.cached_property
    def _operation(self) -> Callable[..., None]:
        """A `planned` function with one parameter for each of the kernel's, since those are the quickest to key.

        Its attribute `written` names those that the kernel may write to, for a graph's `Recorder`.
        """

        def launch(counts: Any, is_threaded: bool, scratch: int, shared: int, *args: Any) -> None:
            self._add_step(counts if isinstance(counts, tuple) else (counts,), is_threaded, scratch, shared, args)

        names = [f"argument_{number}" for number in range(len(self._parameters))]
        numeric = [name for name, parameter in zip(names, self._parameters, strict=True) if not parameter.is_pointer]
        launch.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [
                inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=Any)
                for name in ("counts", "is_threaded", "scratch", "shared", *names)
            ]
        )
        pairs = zip(names, self._parameters, strict=True)
        launch.written = [name for name, p in pairs if p.is_pointer and not p.is_read]  # type: ignore[attr-defined]
        return self._kernel.watched(planned("counts", *numeric)(launch))

    def _checked(self, args: Sequence[Any]) -> tuple[DType, list[Any]]:
        """The dtype in which a launch computes, and its arguments as the kernel gets them."""
        pairs = zip(self._parameters, args, strict=True)
        checked = {p.name: _array(p, value) if p.is_pointer else _number(p.name, p.kind, value) for p, value in pairs}
        reals = {name: array.dtype for name in self._kernel.pointers if (array := checked[name]) is not None}
        return _computing_dtype(reals), list(checked.values())

    def _add_step(
        self, counts: tuple[Any, ...], is_threaded: bool, scratch: int, shared: int, args: Sequence[Any]
    ) -> None:
        """Check a launch on views, and add it to their plan."""
        dtype, arguments = self._checked(args)
        schedule = CountedSchedule()
        schedule.scratch_bytes = _count("scratch", scratch, dtype.itemsize)
        schedule.shared_bytes = _count("shared", shared, dtype.itemsize)
        most = threads.MOST_THREADS if planner_of(counts) else min(max(counts), threads.MOST_THREADS)
        schedule.work = most * THREAD_WORK * is_threaded
        self._kernel.add_step(dtype, schedule, *arguments, (*counts, *[0] * (_PHASES + 1 - len(counts))))

    def _ran_without_shapes(self, items: Any, is_threaded: bool, scratch: int, shared: int, args: Any) -> bool:
        """Run a launch on NumPy's row-major arrays, with one plan for all shapes. Returns False for any other launch.

        Only an array's address reaches a kernel, except in the debug mode, where its size does too.
        """
        counts = (items,) if type(items) is int else items
        key = [self, is_threaded, scratch, shared, len(counts)]
        for value in (*counts, *args):
            if (kind := type(value)) is np.ndarray and (flags := value.flags.num) & _DENSE == _DENSE:
                key += value.dtype, flags & _WRITEABLE
            elif kind is int or value is None or isinstance(value, float | np.number):
                key.append(kind)
            else:
                return False
        if type(self._kernel) is not CustomKernel or type(scratch) is not int or type(shared) is not int:
            return False

        def describe(planner: Planner) -> None:
            slots = [(planner.given(), value) for value in (*counts, *args)]
            given = [
                planner.like(slot, v) if type(v) is np.ndarray else None if v is None else Scalar(slot, type(v))
                for slot, v in slots
            ]
            self._add_step(tuple(given[: len(counts)]), is_threaded, scratch, shared, given[len(counts) :])

        plan_for(tuple(key), None, describe).run([*counts, *args])
        return True

    def launch(self, items: int | Sequence[int], *args: Any, scratch: int = 0, shared: int = 0) -> None:
        """Run the function once for each `item.number` below `items`, on all threads, in the arrays' dtype.

        Up to four numbers give phases, with a barrier between them. `item.scratch` has room for `scratch` reals that
        are private to the thread, and `item.shared` for `shared` reals that last from phase to phase.
        """
        if len(args) != len(self._parameters):
            names = ", ".join(parameter.name for parameter in self._parameters)
            raise TypeError(f"the arguments after items must be ({names}), got {len(args)}")
        if type(items) is int and 0 <= items <= _MOST:
            is_threaded = items > 1
        else:
            items = _counts(items)
            is_threaded = any(isinstance(count, Scalar) or count > 1 for count in items)
        try:
            if not self._ran_without_shapes(items, is_threaded, scratch, shared, args):
                self._operation(items, is_threaded, scratch, shared, *args)
        except OverflowError:  # which the runner raises before any item has run
            for parameter, value in zip(self._parameters, args, strict=True):
                if not parameter.is_pointer:
                    _number(parameter.name, parameter.kind, value)
            raise

    def assembly(self, dtype: Any = "float32") -> str:
        """The kernel's assembly code, for arrays of this dtype."""
        dtype = dtypes.named(dtype) if isinstance(dtype, str) else dtypes.canonical(np.dtype(dtype))
        checks.dtype_and_size("dtype", np.empty(0, dtype), halves=True)
        return self._kernel.assembly(dtype, **dict.fromkeys(self._kernel.pointers, dtype))
