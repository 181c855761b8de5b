"""What all optimisers share: groups of parameters, their options and their state, and the step."""

import abc
import functools
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, TypeAlias, TypeVar

import numpy as np

from hotloop import _pickling
from hotloop._options import Check, checked_path, non_negative
from hotloop.kernels import RowSparse
from hotloop.kernels.core import checks, devices, streams
from hotloop.kernels.core.checks import Array
from hotloop.kernels.formulas.updates import Rule, decay_factors
from hotloop.kernels.ops.update import betas_of

from . import storage
from .binding import Binding, State, check_apart, filled_like
from .parameter import Parameter
from .schedules import Schedule
from .step import CheckedGroup, Step

Group: TypeAlias = dict[str, Any]
Params: TypeAlias = Iterable[Parameter] | Iterable[Group]
Rate: TypeAlias = float | Schedule
T = TypeVar("T")

KINDS: dict[str, type["Optimizer"]] = {}  # this package's, by name
# Any other option is a number that is not negative.
CHECKS: dict[str, Check] = {
    **dict.fromkeys(("amsgrad", "centered", "decoupled_weight_decay", "maximize", "nesterov"), checks.flag),
    **dict.fromkeys(("alpha", "dampening", "rho"), checks.share),
    "betas": betas_of,
}


@functools.cache
def prototype(kind: str) -> "Optimizer":
    """An instance of a class that supplies the defaults and formulas for a group with that class as its "updater"."""
    return KINDS[kind]([Parameter(np.zeros(1))])


def _listed(params: Any, what: str) -> list[Any]:
    if (
        isinstance(params, Parameter | dict | set | frozenset | str)
        or hasattr(params, "shape")
        or not isinstance(params, Iterable)
    ):
        raise TypeError(f"params must be an ordered collection of {what}, got a {type(params).__name__}")
    return list(params)


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, float | int | Schedule)


class Optimizer(abc.ABC):
    """The base class of the optimisers.

    `param_groups` is a list of dicts, each with "params" and its options, which are read anew at each step. A group may
    name another class of this package as its "updater", and then has the options of that.

    `state` has a dict for each parameter that has been stepped: its "step" count and its arrays. `iteration` counts the
    calls of `step`, and `epoch` the epochs of `training.fit`; a schedule reads them.
    """

    _checks: ClassVar[dict[str, Check]] = CHECKS
    _private_attributes: ClassVar[_pickling.PrivateAttributes] = dict.fromkeys(["_bindings", "_plans", "_checked"])
    _starts_from_gradient: ClassVar[bool] = False  # whether a missing state array differs from one that is all zeros

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith(f"{__package__}.") and not cls.__name__.startswith("_"):
            KINDS[cls.__name__] = cls

    def __init__(self, params: Params, **defaults: Any) -> None:
        self.defaults: Group = defaults
        self.param_groups: list[Group] = []
        self.state: dict[Parameter, State] = {}
        self.iteration = self.epoch = 0
        self._clear_caches()
        self._check_new(self._options(defaults))
        entries = _listed(params, "Parameter objects or of dicts")
        if not entries:
            raise ValueError("params must hold at least one parameter, got none")
        for group in entries if isinstance(entries[0], dict) else [{"params": entries}]:
            self.add_param_group(group)

    def _clear_caches(self) -> None:
        """Forget what earlier steps have worked out. It holds addresses, and so is not pickled."""
        self._bindings: dict[Parameter, Binding] = {}
        self._plans: list[CheckedGroup] = []
        self._checked: dict[int, tuple[list[Any], Group]] = {}  # by a group's id: its values, and their checked forms

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("defaults", ()) and type(self) in KINDS.values():
            raise AttributeError(f"{name} is an option of each group: set param_groups[i][{name!r}]")
        super().__setattr__(name, value)

    # What an optimiser defines.

    @abc.abstractmethod
    def _rule(self, options: Group) -> Rule:
        """The formula for these checked options."""

    def _factors(self, options: Group, step: int) -> Mapping[str, Any]:
        """The numbers that the rule reads at a parameter's `step`-th step."""
        return options | decay_factors(options)

    def _initial(self, options: Group, key: str) -> float:
        """The value with which the state array `key` is filled at first."""
        return options["initial_accumulator_value"] if key in ("sum", "accumulator") else 0.0

    def _takes_sparse(self, options: Group) -> bool:
        return False

    def _add_to(self, step: Step, checked: CheckedGroup, options: Group) -> None:
        """Give a checked group to the step, with its factors. Override it if they read more of the state."""
        step.add(checked, functools.partial(self._factors, options))

    def _numbers(self, options: Group, state: Mapping[str, Any]) -> dict[str, float]:
        """The checked entries of a parameter's state that are plain numbers, apart from its "step"."""
        return {}

    def _check_new(self, options: Group) -> None:  # noqa: B027 (most optimisers have no such options)
        """Refuse options that a group may not start with, though it may be changed to them later, as in PyTorch."""

    # Groups.

    def _method(self, group: Mapping[str, Any]) -> "Optimizer":
        """The optimiser whose defaults and formulas apply to a group: this one, unless it names an "updater"."""
        kind = group.get("updater")
        return self if kind is None else prototype(checks.choice("a group's updater", kind, sorted(KINDS)))

    def _options(self, group: Group) -> Group:
        """A group's options, checked, with the rate as it is now. The result is not to be changed."""
        method = self._method(group)
        given = [method, *map(group.get, method.defaults)]
        seen, options = self._checked.get(id(group), ((), {}))
        if not (seen and all(map(operator.is_, given, seen))):
            options = self._checked_options(group, method)
            if all(map(_is_constant, given[1:])) and any(group is listed for listed in self.param_groups):
                if len(self._checked) > len(self.param_groups):  # some are of groups that have been replaced
                    self._checked.clear()
                self._checked[id(group)] = given, options
        elif isinstance(group.get("lr"), Schedule):
            options = options | {"lr": self._scheduled(group["lr"])}
        return options

    def _scheduled(self, lr: Schedule) -> float:
        return non_negative("the scheduled lr", lr(self.iteration, self.epoch))

    def _checked_options(self, group: Group, method: "Optimizer") -> Group:
        options = {} if method is self else {"updater": group["updater"]}
        for name in method.defaults:
            if name not in group:
                raise ValueError(f"a group must have the option {name}, got only {', '.join(group)}")
            if name == "lr" and isinstance(group[name], Schedule):
                options[name] = self._scheduled(group[name])
            else:
                options[name] = method._checks.get(name, non_negative)(name, group[name])
        return options

    def _new_parameters(self, given: Any) -> list[Parameter]:
        params = [given] if isinstance(given, Parameter) else _listed(given, "Parameter objects")
        seen = set(self.parameters())
        for index, param in enumerate(params):
            if not isinstance(param, Parameter):
                raise TypeError(f"params[{index}] must be an optim.Parameter, got {type(param).__name__}")
            if param in seen:
                raise ValueError(f"params[{index}] must be new to the optimiser, got one that it has already")
            seen.add(param)
        return params

    def add_param_group(self, group: Group) -> None:
        """Add `group["params"]`, with the group's options and the defaults for the rest."""
        if not isinstance(group, dict) or "params" not in group:
            raise TypeError(f"a group must be a dict with the key 'params', got {group!r}")
        self.param_groups += self._split(group, self._new_parameters(group["params"]))

    def _split(self, group: Group, params: list[Parameter]) -> list[Group]:
        """A checked group for each set of options that the parameters have of their own."""
        parts: list[tuple[Group, list[Parameter]]] = [] if params else [({}, [])]
        for param in params:
            members = next((members for overrides, members in parts if overrides == param.options), None)
            if members is None:
                parts.append((param.options, members := []))
            members.append(param)
        groups = []
        for overrides, members in sorted(parts, key=lambda part: bool(part[0])):
            given = overrides if "updater" in overrides else group | overrides
            groups.append({**self._method(given).defaults, **given, "params": members})
            self._method(given)._check_new(self._options(groups[-1]))
        return groups

    def add_parameters(self, params: Iterable[Parameter]) -> None:
        """Add parameters to the first group, as libtorch does; but for those with options of their own."""
        new = self._new_parameters(params)
        if special := [param for param in new if param.options]:
            self.param_groups += self._split({}, special)
        self.param_groups[0]["params"] += [param for param in new if not param.options]

    def parameters(self) -> list[Parameter]:
        """The parameters of all groups."""
        return [param for group in self.param_groups for param in group["params"]]

    def size(self) -> int:
        """The number of parameters in all groups: of arrays, not of their elements."""
        return len(self.parameters())

    def check_options(self) -> None:
        """Raise if a group's options have been changed to values that `step` would refuse."""
        for group in self.param_groups:
            self._options(group)

    # Stepping.

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients, so that their parameters are skipped; or make them zero: a row-sparse one, empty."""
        if checks.flag("set_to_none", set_to_none):
            self._plans = []
        for param in self.parameters():
            grad = param.grad
            if set_to_none:
                param.grad = None
                if param in self._bindings:
                    self._bindings[param].forget_gradient()
            elif isinstance(grad, RowSparse):
                param.grad = RowSparse(grad.indices[:0], grad.values[:0], grad.shape)
            elif grad is not None and devices.is_writeable(array := checks.view("grad", grad), grad):
                with streams.entered(grad):
                    array.fill(0)
            elif grad is not None:
                param.grad = filled_like(array, 0)

    def step(self, closure: Callable[[], T] | None = None) -> T | None:
        """Update each parameter that has a gradient, after checking them all. `closure` is called first, and its result
        returned."""
        if closure is not None and not callable(closure):
            raise TypeError(f"closure must be a function or None, got {type(closure).__name__}")
        result = None if closure is None else closure()
        params = self.parameters()
        if len(set(params)) < len(params):
            raise ValueError("param_groups must list each parameter once, but one has been put there twice")
        first = params[0].data if params else None
        with streams.entered(first, ((param.data, param.grad) for param in params)):
            self._step(params)
        return result

    def _step(self, params: list[Parameter]) -> None:
        attributes = vars(self)  # written directly, to spare each step the calls of `__setattr__`
        earlier, attributes["_plans"] = self._plans, []
        step, rebound = Step(), dict[Parameter, Binding]()
        for number, group in enumerate(self.param_groups):
            options, method = self._options(group), self._method(group)
            checked = earlier[number] if number < len(earlier) else None
            if checked is None or not checked.holds(method._rule(options), group["params"], self.state):
                checked = self._check_group(number, group["params"], options, rebound)
            method._add_to(step, checked, options)
        step.refuse_capture()
        if rebound:
            known = {param: self._bindings[param] for param in params if param in self._bindings}
            known = {param: binding for param, binding in known.items() if binding.data is param.data} | rebound
            check_apart(known.values())
            self._bindings = known
            self.state.update({param: binding.state for param, binding in rebound.items()})
        step.take()
        attributes["_plans"], attributes["iteration"] = step.groups, self.iteration + 1

    def _check_group(
        self, number: int, params: list[Parameter], options: Group, rebound: dict[Parameter, Binding]
    ) -> CheckedGroup:
        """Check what has changed in a group's parameters. New bindings go to `rebound`."""
        method = self._method(options)
        rule, bindings = method._rule(options), []
        checked = CheckedGroup(rule)
        for index, param in enumerate(params):
            if (grad := param.grad) is None:
                continue
            try:
                binding, state = self._bindings.get(param), self.state.get(param)
                if binding is None or not binding.holds(rule, param.data, state):
                    binding = rebound[param] = Binding(
                        rule, param.data, state, functools.partial(method._initial, options)
                    )
                    if state is None or not state.keys() >= set(rule.states):
                        checked.started.add(id(binding.state))
                if isinstance(grad, RowSparse):
                    checked.sparse.append((binding, *method._checked_rows(options, grad, binding.arrays[0])))
                    continue
                if grad is not binding.grad:
                    binding.set_gradient(grad)
                bindings.append(binding)
            except (TypeError, ValueError) as error:
                raise type(error)(f"param_groups[{number}]['params'][{index}]: {error}") from None
        checked.finish(params, bindings, self.state)
        return checked

    def _checked_rows(self, options: Group, grad: RowSparse, data: Array) -> tuple[Array, Array]:
        if not self._takes_sparse(options):
            raise TypeError(
                f"grad must be dense for {type(self).__name__} with these options, got a RowSparse: see its to_dense()"
            )
        values, indices = grad.checked(data, data.shape)
        return values.copy() if devices.overlap(values, data) else values, indices

    # Saving.

    def __getstate__(self) -> dict[str, Any]:
        return _pickling.public_state(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _pickling.restore_public(self, state)
        self._clear_caches()

    def state_dict(self, convert: Callable[[Array], Any] | None = None) -> dict[str, Any]:
        """A copy of the state and the options, laid out as PyTorch's. `convert` is applied to each array: with
        `torch.from_numpy`, PyTorch's optimiser of the same kind can load the result."""
        if convert is not None and not callable(convert):
            raise TypeError(f"convert must be a function or None, got {type(convert).__name__}")
        return storage.export(self, lambda array: (convert or (lambda x: x))(array.copy(order="K")))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy in the state and the options from our `state_dict`, or from PyTorch's. Parameters match by position."""
        storage.restore(self, state_dict)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state and the options, but not the parameters' values, as a safetensors file.

        An existing file is not replaced if the parameters are not finite.
        """
        storage.write(self, checked_path("path", path))

    def load(self, path: str | os.PathLike[str]) -> None:
        """`load_state_dict` from a file that `save` wrote."""
        storage.read(self, checked_path("path", path))
