"""An optimiser's state as PyTorch's `state_dict`, and as a file. docs/optimisers.md gives both layouts."""

import copy
import os
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, ClassVar, Protocol

import numpy as np

from hotloop.kernels.core import checks, devices, layout
from hotloop.kernels.core.checks import Array

from . import files, schedules
from .binding import State, filled_like
from .parameter import Parameter

_FORMAT, _VERSION = "hotloop.optim", 1
_TORCH_ONLY = "foreach", "fused", "capturable", "differentiable"  # they choose among PyTorch's implementations
_NEWER = "maximize", "decoupled_weight_decay"  # which an older PyTorch did not have
_SCHEDULE, _CLOCK = "lr_schedule", "lr_clock"
_Group = dict[str, Any]


class Storable(Protocol):
    """What this module needs of an `Optimizer`, which describes each member."""

    defaults: _Group
    param_groups: list[_Group]
    state: dict[Parameter, State]
    iteration: int
    epoch: int
    _starts_from_gradient: ClassVar[bool]

    def parameters(self) -> list[Parameter]: ...
    def _method(self, group: Mapping[str, Any]) -> "Storable": ...
    def _options(self, group: _Group) -> _Group: ...
    def _rule(self, options: _Group) -> Any: ...
    def _initial(self, options: _Group, key: str) -> float: ...
    def _numbers(self, options: _Group, state: Mapping[str, Any]) -> dict[str, float]: ...
    def _clear_caches(self) -> None: ...


def export(opt: Storable, convert: Callable[[Array], Any]) -> dict[str, Any]:
    """The optimiser's `state_dict`, with `convert` applied to each array."""
    states, groups, start = {}, [], 0
    for group in opt.param_groups:
        options, numbers = opt._options(group), list(range(start, start + len(group["params"])))
        method = opt._method(group)
        saved = {**copy.deepcopy({k: v for k, v in group.items() if k not in ("params", *options)}), **options}
        if isinstance(group["lr"], schedules.Schedule):
            saved |= {_SCHEDULE: group["lr"].config, _CLOCK: [opt.iteration, opt.epoch]}
        groups.append({**saved, "params": numbers})
        start += len(numbers)
        for number, param in zip(numbers, group["params"], strict=True):
            if state := opt.state.get(param):
                arrays = {key: value for key, value in state.items() if not isinstance(value, Real)}
                for key in () if method._starts_from_gradient else method._rule(options).states:
                    if key not in arrays:  # its option has been switched on since the last step
                        arrays[key] = filled_like(checks.view("data", param.data), method._initial(options, key))
                arrays = {key: convert(checks.view(key, value)) for key, value in arrays.items() if key != "step"}
                states[number] = {"step": state["step"], **method._numbers(options, state), **arrays}
    return {"state": states, "param_groups": groups}


def _plain(value: Any) -> Any:
    """A value with numbers in place of the tensors of one element in which PyTorch keeps some."""
    if isinstance(value, list | tuple):
        return type(value)(map(_plain, value))
    return value.item() if getattr(value, "shape", None) in ((), (1,)) else value


def _count(name: str, value: Any) -> int:
    value = _plain(value)
    return checks.integer(name, int(value) if isinstance(value, float) and value.is_integer() else value, 0)


def _restored_group(opt: Storable, current: _Group, saved: Mapping[str, Any], custom: Any) -> _Group:
    opt = opt._method(saved)
    if missing := [key for key in opt.defaults if key not in (*saved, *_NEWER)]:
        raise ValueError(
            f"state_dict must have {type(opt).__name__}'s options, got a group without {', '.join(missing)}"
        )
    group: _Group = {key: False for key in opt.defaults if key in _NEWER}
    group |= {key: copy.deepcopy(_plain(value)) for key, value in saved.items() if key not in (*_TORCH_ONLY, _CLOCK)}
    if _SCHEDULE in group:
        group["lr"] = schedules.from_config(group.pop(_SCHEDULE), custom)
    if isinstance(group.get("betas"), list):
        group["betas"] = tuple(group["betas"])
    return group | {"params": current["params"]}


def _restored_state(opt: Storable, options: _Group, data: Array, saved: Any, name: str) -> State:
    if not isinstance(saved, Mapping):
        raise TypeError(f"{name} must be a dict, got {type(saved).__name__}")
    # PyTorch's SGD counts no steps, and has a buffer from the first on.
    step = _count(f"{name}['step']", saved.get("step", 1 if set(saved) == {"momentum_buffer"} else None))
    numbers = opt._numbers(options, {key: _plain(value) for key, value in saved.items()} | {"step": step})
    arrays = {key: value for key, value in saved.items() if key not in ("step", *numbers) and value is not None}
    for key in opt._rule(options).states:
        if key not in saved and (arrays or not opt._starts_from_gradient):
            raise ValueError(f"{name} must have {key} for {type(opt).__name__}, got {', '.join(map(str, saved))}")
    state: State = {"step": step if arrays or "step" in saved else 0, **numbers}
    for key, value in arrays.items():
        array = checks.view(f"{name}[{key!r}]", value)
        if array.dtype.kind != "f" or array.shape != data.shape:
            raise ValueError(
                f"{name}[{key!r}] must be reals of the parameter's shape {data.shape}, "
                f"got {array.dtype} of shape {array.shape}"
            )
        state[key] = layout.empty(data.shape, data, layout.order_of(data))
        state[key][...] = devices.moved(array, data)
    return state


def restore(opt: Storable, saved: Any, custom: Mapping[str, Any] | None = None) -> None:
    """Load a `state_dict`, after checking all of it. `custom` has the user's schedules by name."""
    if not (
        isinstance(saved, Mapping)
        and isinstance(saved.get("state"), Mapping)
        and isinstance(saved.get("param_groups"), list | tuple)
    ):
        got = f"the keys {list(saved)}" if isinstance(saved, Mapping) else type(saved).__name__
        raise TypeError(f"state_dict must have the dict 'state' and the list 'param_groups', got {got}")
    if not all(isinstance(g, Mapping) and isinstance(g.get("params"), list | tuple) for g in saved["param_groups"]):
        raise TypeError("each of state_dict's param_groups must be a dict with the list 'params', got something else")
    ours, theirs = ([len(group["params"]) for group in groups] for groups in (opt.param_groups, saved["param_groups"]))
    if ours != theirs:
        raise ValueError(f"state_dict must have groups of {ours} parameters like the optimiser, got {theirs}")
    groups, states, left = [], {}, dict(saved["state"])
    clock = None
    for current, given in zip(opt.param_groups, saved["param_groups"], strict=True):
        groups.append(group := _restored_group(opt, current, given, custom))
        options, clock = opt._options(group), given.get(_CLOCK, clock)
        for param, number in zip(group["params"], given["params"], strict=True):
            if state := left.pop(checks.integer("a number in state_dict's params", number, 0), None):
                data = checks.view("data", param.data)
                states[param] = _restored_state(
                    opt._method(group), options, data, state, f"state_dict['state'][{number}]"
                )
    if left:
        raise ValueError(f"state_dict's state must belong to the parameters of its groups, got also {list(left)}")
    clock = saved.get("clock", clock) or [max((state["step"] for state in states.values()), default=0), 0]
    if not isinstance(clock, list | tuple) or len(clock) != 2:
        raise ValueError(f"{_CLOCK} must be the iteration and the epoch, got {clock!r}")
    opt.iteration, opt.epoch = _count("the iteration", clock[0]), _count("the epoch", clock[1])
    for current, group in zip(opt.param_groups, groups, strict=True):  # in place: a scheduler may hold these dicts
        current.clear()
        current.update(group)
    opt.state = states
    opt._clear_caches()


def separated(opt: Storable) -> tuple[dict[str, Any], dict[str, Array]]:
    """The `state_dict` without its arrays, but with the class and the clock; and those arrays by name."""
    saved, tensors = export(opt, lambda array: np.asarray(devices.to_host(array), order="C")), dict[str, Array]()
    for number, state in saved["state"].items():
        tensors |= {f"{number}.{key}": state.pop(key) for key in list(state) if isinstance(state[key], np.ndarray)}
    return {"class": type(opt).__name__, "clock": [opt.iteration, opt.epoch], **saved}, tensors


def joined(header: dict[str, Any], tensors: Mapping[str, Array]) -> dict[str, Any]:
    """The reverse of `separated`, for a header that has been through JSON."""
    states = {int(number): dict(state) for number, state in header["state"].items()}
    for name, array in tensors.items():
        number, _, key = name.partition(".")
        states[int(number)][key] = array
    return header | {"state": states}


def write(opt: Storable, path: str | os.PathLike[str]) -> None:
    header, tensors = separated(opt)
    files.check_replaceable(path, (checks.view("data", param.data) for param in opt.parameters()), tensors.values())
    files.write(path, tensors, {_FORMAT: files.as_json({"version": _VERSION, **header})})


def read(opt: Storable, path: str | os.PathLike[str]) -> None:
    header, tensors, _ = files.read(path, _FORMAT, _VERSION, "optimiser's state")
    with files.blamed(path):
        if header["class"] not in (base.__name__ for base in type(opt).__mro__):
            raise ValueError(f"it must hold the state of {type(opt).__name__}, got that of {header['class']}")
        restore(opt, joined(header, tensors))
