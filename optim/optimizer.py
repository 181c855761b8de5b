"""What all optimisers share: groups of parameters, their options and their state."""

import abc
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from .parameter import Parameter

Group = dict[str, Any]
T = TypeVar("T")


def _listed(params: Any, what: str) -> list[Any]:
    if isinstance(params, Parameter | dict | set | frozenset | str) or hasattr(params, "shape"):
        raise TypeError(f"params must be an ordered collection of {what}, got a {type(params).__name__}")
    return list(params)


class Optimizer(abc.ABC):
    """`param_groups` is a list of dicts, each with "params" and its options. Options are read anew at each step."""

    def __init__(self, params: Iterable[Parameter] | Iterable[Group], defaults: Group) -> None:
        self._check_options(defaults)
        self.defaults = defaults
        self.param_groups: list[Group] = []
        self.state: dict[Parameter, dict[str, Any]] = {}
        entries = _listed(params, "Parameter objects or of dicts")
        if not entries:
            raise ValueError("params must hold at least one parameter, got none")
        for group in entries if isinstance(entries[0], dict) else [{"params": entries}]:
            self.add_param_group(group)

    def add_param_group(self, group: Group) -> None:
        """Add `group["params"]`, with the group's options and the defaults for the rest."""
        if not isinstance(group, dict) or "params" not in group:
            raise TypeError(f"a group must be a dict with the key 'params', got {group!r}")
        given = group["params"]
        params = [given] if isinstance(given, Parameter) else _listed(given, "Parameter objects")
        seen = set(self.parameters())
        for index, param in enumerate(params):
            if not isinstance(param, Parameter):
                raise TypeError(f"params[{index}] must be an optim.Parameter, got {type(param).__name__}")
            if param in seen:
                raise ValueError(f"params[{index}] must be new to the optimiser, got one that it has already")
            seen.add(param)
        full = {**self.defaults, **group, "params": params}
        self._check_options(full)
        self.param_groups.append(full)

    def parameters(self) -> list[Parameter]:
        """The parameters of all groups."""
        return [param for group in self.param_groups for param in group["params"]]

    def check_options(self) -> None:
        """Raise if a group's options have been changed to values that `step` would refuse."""
        for group in self.param_groups:
            self._check_options(group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients, so that their parameters are skipped; or fill them with zeros."""
        for param in self.parameters():
            if set_to_none:
                param.grad = None
            elif param.grad is not None:
                param.grad[...] = 0

    def step(self, closure: Callable[[], T] | None = None) -> T | None:
        """Update each parameter that has a gradient. `closure` is called first, and its result returned."""
        result = None if closure is None else closure()
        self._step()
        return result

    @abc.abstractmethod
    def _check_options(self, group: Group) -> Any:
        """Raise if an option is out of range."""

    @abc.abstractmethod
    def _step(self) -> None:
        """Check everything, and then update."""
