"""A step that has been checked and is still to be taken.

With many small tensors, a step's time goes to Python. So a group's checked arrays are used again while nothing in it
has been rebound.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hotloop.kernels.core import checks, streams
from hotloop.kernels.core.checks import Array
from hotloop.kernels.formulas.updates import Rule
from hotloop.kernels.ops import update
from hotloop.kernels.ops.sparse import update_rows

from .binding import Binding, Kind, State
from .parameter import Parameter

# What a parameter's factors depend on: the steps that it has taken, alone or followed by other numbers of its state.
Past = int | tuple[Any, ...]
Factors = Callable[..., Mapping[str, Any]]  # of the step's number from 1, and those other numbers

_step_of = operator.itemgetter("step")


class CheckedGroup:
    """The checked arrays of a group's parameters that have gradients."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.sparse: list[tuple[Binding, Array, Array]] = []  # each with its values and indices
        self.dense: dict[Kind, tuple[list[update.Operands], list[State]]] = {}
        self.started: set[int] = set()  # the ids of the states that had arrays made for their first step
        self._seen: list[tuple[Parameter, Array, object, Any]] | None = None

    def finish(self, params: list[Parameter], dense: list[Binding], states: dict[Parameter, State]) -> None:
        for binding in dense:
            operands, group_states = self.dense.get(binding.kind) or self.dense.setdefault(binding.kind, ([], []))
            operands.append(binding.operands)
            group_states.append(binding.state)
        self.tensors = {kind: update.Tensors(operands) for kind, (operands, _) in self.dense.items()}
        # Indices and other libraries' tensors can change in place, so they are checked at every step.
        if not self.sparse and all(b.grad is not None and b.lasts for b in dense):
            self._params = list(params)
            self._seen = [(param, param.data, param.grad, states.get(param)) for param in params]
            self._arrays = [(b.state, key, b.state[key]) for b in dense for key in self.rule.states]

    def holds(self, rule: Rule, params: list[Parameter], states: dict[Parameter, State]) -> bool:
        """Whether nothing has been rebound, and the data can still be written."""
        if self._seen is None or rule is not self.rule or params != self._params:
            return False
        for param, data, grad, state in self._seen:
            if param.grad is not grad:
                return False
            if grad is not None and not (param.data is data and states.get(param) is state):
                return False
            if type(data) is np.ndarray and not data.flags.writeable:
                return False
        for state, key, array in self._arrays:  # noqa: SIM110 (`all` takes twice as long)
            if state.get(key) is not array:
                return False
        return True


class _FactorNumbers(dict[Past, int]):
    """By a parameter's past, the number of its packed factors in `numbers`. They are computed once for each past."""

    def __init__(self, rule: Rule, factors: Factors, numbers: dict[bytes, int]) -> None:
        self._rule, self._factors, self._numbers = rule, factors, numbers

    def __missing__(self, past: Past) -> int:
        if isinstance(past, tuple):
            packed = self._rule.pack(self._factors(checks.integer("the state's step", past[0], 0) + 1, *past[1:]))
        else:
            packed = self._rule.pack(self._factors(checks.integer("the state's step", past, 0) + 1))
        return self.setdefault(past, self._numbers.setdefault(packed, len(self._numbers)))


class Step:
    """The checked groups of one step, with their factors."""

    def __init__(self) -> None:
        self.groups: list[CheckedGroup] = []
        self.numbers: list[tuple[list[State], str, float]] = []  # entries that states get when the step is taken
        self._dense: dict[Kind, tuple[list[update.Tensors], list[int]]] = {}
        self._factors: dict[bytes, int] = {}
        self._sparse: list[tuple[Rule, int, list[Array], Array, Array]] = []
        self._states: list[State] = []

    def add(self, checked: CheckedGroup, factors: Factors, past_of: Callable[[State], Past] = _step_of) -> None:
        self.groups.append(checked)
        numbers = _FactorNumbers(checked.rule, factors, self._factors)
        for kind, (_, states) in checked.dense.items():
            all_tensors, all_choices = self._dense.setdefault(kind, ([], []))
            all_tensors.append(checked.tensors[kind])
            all_choices += map(numbers.__getitem__, map(past_of, states))
            self._states += states
        for binding, values, indices in checked.sparse:
            self._sparse.append((checked.rule, numbers[past_of(binding.state)], binding.arrays, values, indices))
            self._states.append(binding.state)

    def refuse_capture(self) -> None:
        """Raise an error if the user is capturing a CUDA graph on any GPU that this step would run on."""
        sparse = [binding.kind for group in self.groups for binding, _, _ in group.sparse] if self._sparse else []
        for _, device in *self._dense, *sparse:
            if device is not None:
                streams.refuse_capture("this step's number and rate", device)

    def take(self) -> None:
        factors = [*self._factors]
        for kind, (tensors, choices) in self._dense.items():
            update.run(kind, tensors, factors, choices)
        for rule, choice, tables, values, indices in self._sparse:
            update_rows(rule, np.frombuffer(factors[choice]), tables, values, indices, merge=True)
        for state in self._states:
            state["step"] += 1
        for states, key, value in self.numbers:
            for state in states:
                state[key] = value
