"""From a call to its plan: the one place that chooses a back end, and that looks plans up."""

import functools
import importlib
import inspect
import itertools
import typing
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from hotloop.kernels.core import checks, devices
from hotloop.kernels.core.packing import Packed, PackedView
from hotloop.kernels.core.plan import Plan, Planner, plans, tuple_maker
from hotloop.kernels.core.views import NeedsValues, Scalar, View, planner_of
from hotloop.kernels.cpu import backend as cpu
from hotloop.kernels.cpu.runtime.threads import get_num_threads
from hotloop.kernels.formulas.captures import fingerprint

P = ParamSpec("P")
R = TypeVar("R")

_MOST_ENTRIES = 4096  # of a list or a tuple among the arguments; a longer one is bad input, for the checks to refuse
_UNPLANNABLE: Any = object()  # in the cache, for a call that needs values
_ndarray = np.ndarray


def backend_for(device: int | None) -> Any:
    """The planners for the host, or for the GPU with this number. Nothing needs CUDA until a GPU's array is seen."""
    return cpu if device is None else importlib.import_module("hotloop.kernels.cuda.backend")


def new_planner(device: int | None) -> Planner:
    return Planner(backend_for(device), device)


def plan_for(key: Hashable, device: int | None, describe: Callable[[Planner], Any]) -> Plan:
    """The plan that is kept under `key`. If there is none, `describe(planner)` adds its steps and gives its result."""
    if (plan := plans.get(key := (key, device, get_num_threads()))) is None:
        planner = new_planner(device)
        plan = planner.finish(describe(planner))
        plans.store(key, plan, plan.nbytes)
    return plan


class _Arguments:
    """Splits a call's arguments into the `key`, which is all that its plan may depend on, and the `slots`."""

    def __init__(self, run_time: tuple[str, ...], tensors: set[str]) -> None:
        self._run_time, self._tensors = run_time, tensors

    def describe(self, name: str, value: Any, key: list[Any], slots: list[Any], planner: Planner | None) -> Any:
        """Adds one argument. With a planner, it returns what the operation is given in the argument's place."""
        kind = type(value)
        if kind is _ndarray:
            key += value.shape, value.strides, value.dtype, value.flags.num
            slots.append(value)
            return planner and planner.like(planner.given(), value)
        if name in self._run_time and isinstance(value, int | float | np.number):
            key.append(kind)
            slots.append(value)
            return planner and Scalar(planner.given(), kind)
        if value is None or kind in (bool, int, float, str):
            key += kind, value
        elif kind is Packed:
            key.append(value._layout)
            slots += value._weights, value
            return planner and PackedView(planner.like(planner.given(), value._weights), Scalar(planner.given()))
        elif isinstance(value, tuple | list) and len(value) <= _MOST_ENTRIES:
            key += kind, len(value), *getattr(value, "__dict__", {}).values()
            names = getattr(kind, "_fields", None) or itertools.repeat(name)
            parts = [self.describe(field, part, key, slots, planner) for field, part in zip(names, value, strict=False)]
            return planner and tuple_maker(value)(*parts)
        elif kind is View or kind is Scalar:
            raise _InPlan
        elif hasattr(value, "plan_key"):
            key.append(value.plan_key() or _Unique())
        elif isinstance(value, np.generic | np.dtype) and not (
            name in self._tensors and isinstance(value, np.floating)
        ):
            key += kind, value
        elif callable(value):
            key.append(fingerprint(value) or _Unique())
        else:
            return self._foreign(name, value, key, slots, planner)
        return value

    def _foreign(self, name: str, value: Any, key: list[Any], slots: list[Any], planner: Planner | None) -> Any:
        """Another library's array; or something that the operation will refuse, or can only take as it is now."""
        try:
            array = checks.view(name, value)
        except (TypeError, ValueError):
            key.append(_Unique())
            return value
        if type(array) is _ndarray:
            return self.describe(name, array, key, slots, planner)
        writeable = devices.is_writeable(array, value)
        key += array.shape, array.strides, array.dtype, devices.number(array), writeable
        slots.append(array)
        if planner is None:
            return None
        view = planner.like(planner.given(), array)
        view.slot.writeable = writeable
        return view


class _Unique:
    """In a key, it stands for an argument that may be different the next time. Such a plan is not kept."""


class _InPlan(Exception):
    """An argument belongs to a plan that is being made."""


def _joined(value: Any, planner: Planner) -> Any:
    """An argument of a call within a plan. Real arrays among them become the plan's constants."""
    if isinstance(value, Packed):
        return PackedView(_joined(value._weights, planner), Scalar(planner.constant(value)))
    if isinstance(value, tuple | list) and len(value) <= _MOST_ENTRIES:
        return tuple_maker(value)(*(_joined(part, planner) for part in value))
    if type(value) is _ndarray or (type(value) is not View and devices.on_gpu(value)):
        return planner.like(planner.constant(value), value)
    return value


def planned(*run_time: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorates an operation: a function that checks its arguments, lays out its results and adds steps.

    It runs once for each set of layouts and options, on views in place of the arrays, and its plan then serves every
    such call. Numbers that are given for the parameters, or named tuples' fields, in `run_time` become `Scalar`s, so
    that they can change at no cost. An object with a method `plan_key` is told apart by that.

    If it is called with views, it adds its steps to their plan. If it raises `NeedsValues`, it is run on the arrays
    themselves from then on, so that each operation which it calls has a plan of its own.
    """

    def decorate(operation: Callable[P, R]) -> Callable[P, R]:
        parameters = inspect.signature(operation).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "")
        tensors = {p.name for p in parameters if Any in (p.annotation, *typing.get_args(p.annotation)[:1])}
        describe, names = _Arguments(run_time, tensors).describe, names + [rest] * (_MOST_ENTRIES if rest else 64)
        lead = next((i for i, name in enumerate(names) if name in tensors), 0)
        keyed = frozenset([str, type(None)] if run_time else [str, type(None), int])

        def make_plan(key: tuple[Any, ...], args: Any, options: dict[str, Any], slots: list[Any]) -> Plan:
            planner = new_planner(next((number for number in map(devices.number, slots) if number is not None), None))
            views = [describe(name, value, [], [], planner) for name, value in zip(names, args, strict=False)]
            named = {name: describe(name, value, [], [], planner) for name, value in options.items()}
            try:
                plan = planner.finish(operation(*views, **named))
            except NeedsValues:
                plan = _UNPLANNABLE
            if not any(type(part) is _Unique for part in key):
                plans.store(key, plan, getattr(plan, "nbytes", 0))
            return plan

        def run(args: Any, options: dict[str, Any]) -> Any:
            parts, slots = [operation, get_num_threads(), len(args), *options], list[Any]()
            for name, value in (
                (*zip(names, args, strict=False), *options.items()) if options else zip(names, args, strict=False)
            ):
                if (kind := type(value)) is _ndarray:  # the usual arguments, without the cost of a call
                    parts += value.shape, value.strides, value.dtype, value.flags.num
                    slots.append(value)
                elif kind in keyed:
                    parts.append(value)
                else:
                    describe(name, value, parts, slots, None)
            plan = plans.get(key := tuple(parts)) or make_plan(key, args, options, slots)
            return operation(*args, **options) if plan is _UNPLANNABLE else plan.run(slots)

        @functools.wraps(operation)
        def call(*args: P.args, **options: P.kwargs) -> R:
            try:
                if len(args) > lead and type(args[lead]) is _ndarray:
                    return run(args, options)
                with devices.entered(next(filter(devices.is_on_a_gpu, (*args, *options.values())), None)):
                    return run(args, options)
            except _InPlan:
                planner = planner_of(args, [*options.values()])
            return operation(
                *_joined(args, planner), **{name: _joined(value, planner) for name, value in options.items()}
            )

        return call

    return decorate
