"""Splitting a call's arguments into a *key*, which is all that its plan may depend on, and the *slots* of one run."""

import dataclasses
import inspect
import itertools
import re
import threading
import typing
from collections.abc import Callable
from typing import Any

import numpy as np

from hotloop.kernels.core import checks, devices, dtypes, streams
from hotloop.kernels.core.packing import Packed, PackedView
from hotloop.kernels.core.plan import Planner, tuple_maker
from hotloop.kernels.core.views import Scalar, View
from hotloop.kernels.formulas import cells, tracing
from hotloop.kernels.formulas.attention import traced_score
from hotloop.kernels.formulas.captures import fingerprint
from hotloop.kernels.formulas.rowwise import RowFormula, Trace

_MOST_ENTRIES = 4096  # of a list or a tuple among the arguments; a longer one is bad input, for the checks to refuse
_NUMBERS, _SEQUENCES = (int, float, np.number), (tuple, list)
PLAIN = frozenset([bool, float, int, str, type(None)])


class Unique:
    """In a key, the mark of an argument that cannot be compared with the next call's. Such a plan is not cached."""


@dataclasses.dataclass(eq=False)
class Untraced:
    """In a key, a formula that reads mutable state, so that only its trace tells what it computes now."""

    name: str
    formula: Callable[..., Any]

    def traced(self, operands: Any, takes_row: bool) -> str | Unique:
        """The source of its value and its gradients. An activation takes one value besides the `operands`."""
        try:
            if takes_row:
                return Trace(self.formula, len(operands)).plan_key()
            if self.name == "score":
                return traced_score(self.formula).with_slope
            dy, *values = tracing.arguments(1 + len(operands) + (self.name != "formula"))
            y = tracing.real(self.formula(*values))
            return tracing.source([y, *tracing.vjp([y], [dy], values)], {})
        except Exception:  # the operation's own checks say what is wrong
            return Unique()


class InPlan(Exception):
    """Raised with the planner, if an argument is a view or a scalar of a plan that is being made."""


class OnTheGpu(Exception):
    """Raised with the argument, if it belongs to a GPU or a stream that the call has not made current yet."""


class _Entered(threading.local):
    gpu = False


entered = _Entered()

# For a small array, describing the call takes longer than the kernel. So, as `dataclasses` does for its methods, each
# operation gets a function that is written out for its parameters, which handles the usual values without a loop.
_DESCRIBE = """
        if {name} is not default_{name}:
            if (class_ := type({name})) is ndarray:
                key += {label}{name}.shape, {name}.strides, {name}.dtype, {name}.flags.num
                slots.append({name})
            elif {run_time} and (class_ is float or class_ is int):
                key += {name!r}, class_
                slots.append({name})
            elif not {run_time} and class_ in PLAIN:
                key += {name!r}, class_, {name}
            elif {integers} and class_ is tuple:
                key += {name!r}, class_, repr({name})
            else:
                key.append({name!r})
                describe({name!r}, {name}, key, slots, None)"""
_CALL = """
def call{signature}:
    key, slots = [operation, limit.count], []
    try:{descriptions}
    except (InPlan, OnTheGpu) as signal:
        reason = signal.with_traceback(None)
    else:
        plan = get_plan(key := tuple(key))
        return plan.run(slots) if plan else unplanned(key, slots, {arguments})
    return diverted(reason, {arguments})
"""


_RESERVED = frozenset(["class_", "describe", "key", "limit", "operation", "plan", "reason", "signal", "slots"])


def _label(parameter: inspect.Parameter) -> str:
    """What precedes an array's layout in the key. One that every call has needs no name there."""
    return "" if parameter.default is parameter.empty else f"{parameter.name!r}, "


def _holds_integers(parameter: inspect.Parameter) -> bool:
    """Whether a tuple for this parameter is to hold only integers or flags, as `stride` and `needs` do."""
    annotation = repr(parameter.annotation)
    return "Any" not in annotation and re.search(r"(Sequence|tuple)\[(bool|int)\b", annotation) is not None


class Parameters:
    """The parameters of one operation. Numbers that are given for those in `run_time` become slots."""

    def __init__(self, operation: Callable[..., Any], run_time: tuple[str, ...]) -> None:
        self.signature, self._run_time = inspect.signature(operation), run_time
        parameters = self.signature.parameters.values()
        assert _RESERVED.isdisjoint(self.signature.parameters)
        self.defaults = {p.name: () if p.kind is p.VAR_POSITIONAL else p.default for p in parameters}
        self._takes_row_formula = any(p.annotation is RowFormula for p in parameters)
        self._tensors = {p.name for p in parameters if Any in (p.annotation, *typing.get_args(p.annotation)[:1])}

    def source(self) -> str:
        """The source of the function that looks up and runs a call's plan. `dispatch` supplies its global names."""
        bare = [p.replace(annotation=p.empty, default=p.empty) for p in self.signature.parameters.values()]
        lines = (
            _DESCRIBE.format(
                name=name, label=_label(parameter), run_time=name in self._run_time, integers=_holds_integers(parameter)
            )
            for name, parameter in self.signature.parameters.items()
        )
        return _CALL.format(
            signature=inspect.Signature(bare), descriptions="".join(lines), arguments=f"({', '.join(self.defaults)},)"
        )

    def bound(self, values: tuple[Any, ...]) -> inspect.BoundArguments:
        return inspect.BoundArguments(self.signature, dict(zip(self.defaults, values, strict=True)))

    def with_traces(self, key: tuple[Any, ...], values: tuple[Any, ...]) -> tuple[Any, ...]:
        """The key, with the trace of each formula that has no fingerprint."""
        operands = dict(zip(self.defaults, values, strict=True)).get("operands", ())
        takes_row = self._takes_row_formula
        return tuple([part.traced(operands, takes_row) if type(part) is Untraced else part for part in key])

    def stand_ins(self, values: tuple[Any, ...], planner: Planner) -> tuple[Any, ...]:
        """The arguments that the operation gets while it is planned: `values`, with views in place of arrays."""
        pairs = zip(self.defaults.items(), values, strict=True)
        return tuple(v if v is default else self.describe(name, v, [], [], planner) for (name, default), v in pairs)

    def describe(self, name: str, value: Any, key: list[Any], slots: list[Any], planner: Planner | None) -> Any:
        """Adds one argument to the key and the slots. With a planner, it returns the argument's stand-in."""
        kind = type(value)
        if kind is np.ndarray:
            key += value.shape, value.strides, value.dtype, value.flags.num
            slots.append(value)
            return planner and planner.like(planner.given(), value)
        if kind in streams.shortcuts and (array := streams.shortcuts[kind](value)) is not None:
            return _describe_on_gpu(array, True, key, slots, planner)
        if name in self._run_time and isinstance(value, _NUMBERS):
            key.append(kind)
            slots.append(value)
            return planner and Scalar(planner.given(), kind)
        if kind in PLAIN:
            key += kind, value
        elif kind is dict:  # keyword arguments
            key += kind, len(value), *value
            return value and {field: self.describe(field, part, key, slots, planner) for field, part in value.items()}
        elif kind is Packed:
            key.append(value._layout)
            slots += value._weights, value
            return planner and PackedView(planner.like(planner.given(), value._weights), Scalar(planner.given(), kind))
        elif isinstance(value, _SEQUENCES) and len(value) <= _MOST_ENTRIES:
            key += kind, len(value), *getattr(value, "__dict__", {}).values()
            fields = zip(getattr(kind, "_fields", None) or itertools.repeat(name), value, strict=False)
            parts = [self.describe(field, part, key, slots, planner) for field, part in fields]
            return planner and tuple_maker(value)(*parts)
        elif kind is View or kind is Scalar:
            raise InPlan(value.slot.planner)
        elif hasattr(value, "plan_key"):
            key.append(value.plan_key() or cells.program(value))  # only a cell can lack one, and is then traced
        elif callable(value):
            key.append(fingerprint(value) or Untraced(name, value))
        elif isinstance(value, np.generic) and not (name in self._tensors and dtypes.is_real(value.dtype)):
            key += kind, value
        else:
            return self._foreign(name, value, key, slots, planner)
        return value

    def _foreign(self, name: str, value: Any, key: list[Any], slots: list[Any], planner: Planner | None) -> Any:
        """Describe another library's array. Any other object makes the key `Unique`, and is passed on as it is."""
        try:
            if streams.is_on_a_gpu(value):
                taken = streams.taken(name, value, entered.gpu)
            else:
                taken = checks.view(name, value), True
        except (TypeError, ValueError):
            key.append(Unique())
            return value
        if taken is None:
            raise OnTheGpu(value)
        array, writeable = taken
        if type(array) is np.ndarray:
            return self.describe(name, array, key, slots, planner)
        return _describe_on_gpu(array, writeable, key, slots, planner)


def _describe_on_gpu(array: Any, writeable: bool, key: list[Any], slots: list[Any], planner: Planner | None) -> Any:
    key += array.shape, array.strides, array.dtype, array.data.device_id, writeable
    slots.append(array)
    if planner is None:
        return None
    view = planner.like(planner.given(), array)
    view.slot.writeable = writeable
    return view


def within_plan(value: Any, planner: Planner) -> Any:
    """Convert an argument of a call that is part of a larger plan: its real arrays become that plan's constants."""
    if isinstance(value, Packed):
        return PackedView(within_plan(value._weights, planner), Scalar(planner.constant(value), Packed))
    if isinstance(value, _SEQUENCES) and len(value) <= _MOST_ENTRIES:
        return tuple_maker(value)(*(within_plan(part, planner) for part in value))
    if type(value) is dict:
        return {name: within_plan(part, planner) for name, part in value.items()}
    if type(value) is np.ndarray or (type(value) is not View and devices.on_gpu(value)):
        return planner.like(planner.constant(value), value)
    return value
