"""From a call to its plan: the one place that chooses a back end, and that looks plans up."""

import functools
import importlib
import inspect
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from hotloop.kernels.core import devices, streams
from hotloop.kernels.core.plan import Plan, Planner, plans
from hotloop.kernels.core.views import NeedsValues
from hotloop.kernels.cpu import backend as cpu
from hotloop.kernels.cpu.runtime.threads import limit

from . import arguments
from .arguments import InPlan, OnTheGpu

P = ParamSpec("P")
R = TypeVar("R")

# For each `planned` function, the names of its run-time numbers.
RUN_TIME: weakref.WeakKeyDictionary[Any, tuple[str, ...]] = weakref.WeakKeyDictionary()


def backend_for(device: int | None) -> Any:
    """The planners for the host, or for the GPU with this number. Nothing needs CUDA until a GPU's array is seen."""
    return cpu if device is None else importlib.import_module("hotloop.kernels.cuda.backend")


def new_planner(device: int | None) -> Planner:
    return Planner(backend_for(device), device)


def plan_for(key: Hashable, device: int | None, describe: Callable[[Planner], Any]) -> Plan:
    """The plan that is kept under `key`. If there is none, `describe(planner)` adds its steps and gives its result."""
    key = key, device, limit.count
    return plans.get(key) or plans.made(key, functools.partial(_plan, device, describe))


def _plan(device: int | None, describe: Callable[[Planner], Any]) -> Plan:
    planner = new_planner(device)
    return planner.finish(describe(planner))


class Interceptor(Planner):
    """A planner that is handed each call of an operation with its views, before that adds any step."""

    def intercept(self, operation: Any, function: Callable[..., Any], bound: inspect.BoundArguments) -> Any:
        """The result of a call of the public `operation`, whose undecorated body is `function`."""
        raise NotImplementedError


class _Operation:
    """A `planned` function, and what its calls do when the cache has no plan for them."""

    def __init__(self, function: Callable[..., Any], run_time: tuple[str, ...]) -> None:
        self._function, self._run_time = function, run_time
        # Until its first call, the public function has the code of `_first_call`, which keeps the import quick.
        self.public: Any = types.FunctionType(_first_call.__code__, {"start": self._start})
        functools.update_wrapper(self.public, function)
        RUN_TIME[self.public] = run_time

    def _start(self) -> Any:
        self._parameters = parameters = arguments.Parameters(self._function, self._run_time)
        names = self.public.__globals__
        names |= {f"default_{name}": default for name, default in parameters.defaults.items()}
        names |= {"ndarray": np.ndarray, "PLAIN": arguments.PLAIN, "InPlan": InPlan, "OnTheGpu": OnTheGpu}
        names |= {"operation": self._function, "limit": limit, "get_plan": plans.get}
        names |= {"describe": parameters.describe, "diverted": self._diverted, "unplanned": self._unplanned}
        exec(compile(parameters.source(), f"<the call of {self._function.__name__}>", "exec"), names)
        self.public.__defaults__ = self._function.__defaults__
        self.public.__kwdefaults__ = self._function.__kwdefaults__
        self.public.__code__ = names["call"].__code__
        return self.public

    def _apply(self, function: Callable[..., Any], values: tuple[Any, ...]) -> Any:
        bound = self._parameters.bound(values)
        return function(*bound.args, **bound.kwargs)

    def _unplanned(self, key: tuple[Any, ...], slots: list[Any], values: tuple[Any, ...]) -> Any:
        def make() -> Plan | bool:
            """Gives False if the call needs values."""
            device = next((gpu for gpu in map(devices.number, slots) if gpu is not None), None)
            try:
                return _plan(
                    device, lambda planner: self._apply(self._function, self._parameters.stand_ins(values, planner))
                )
            except NeedsValues:
                return False

        plan: Any = plans.get(key := self._parameters.with_traces(key, values))
        if plan is None:
            plan = make() if any(type(part) is arguments.Unique for part in key) else plans.made(key, make)
        return plan.run(slots) if plan else self._apply(self._function, values)

    def _diverted(self, reason: Exception, values: tuple[Any, ...]) -> Any:
        if isinstance(reason, InPlan):
            values = arguments.within_plan(values, planner := reason.args[0])
            if isinstance(planner, Interceptor):
                return planner.intercept(self.public, self._function, self._parameters.bound(values))
            return self._apply(self._function, values)
        with streams.entered(reason.args[0], values):
            arguments.entered.gpu = True
            try:
                return self._apply(self.public, values)
            finally:
                arguments.entered.gpu = False


def _first_call(*args: Any, **options: Any) -> Any:
    return start()(*args, **options)  # type: ignore[name-defined]  # noqa: F821


def planned(*run_time: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorates an operation: a function that checks its arguments, lays out its results and adds steps.

    The function runs once for each set of layouts and options, on views in place of the arrays, and its plan then
    serves every such call. `run_time` names parameters, or fields of named tuples, whose numbers become `Scalar`s, so
    that they can change at no cost. An object that has a method `plan_key` enters the key as that method's result.

    If it is called with views, it adds its steps to their plan. If it raises `NeedsValues`, it is run on the arrays
    themselves from then on, so that each operation which it calls has a plan of its own.
    """
    return lambda function: _Operation(function, run_time).public
