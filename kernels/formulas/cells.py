"""Recurrent cells: from the element-wise step of one hidden unit to the formulas of both passes, for any back end."""

import dataclasses
import functools
import operator
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from hotloop import _pickling
from hotloop.kernels.core import checks
from hotloop.kernels.core.checks import DType, Shape

from . import tracing
from .captures import fingerprint, remembered
from .tracing import Real, Value

Reals: TypeAlias = Sequence[Real]
Step: TypeAlias = Callable[[Reals, Reals, Real, Reals, Reals], Any]  # (x, r, h, state, p) -> (h, state)

MOST = 32  # gates, states or params of a cell


class Stage(NamedTuple):
    """One recurrent GEMM, and the element-wise step that follows it."""

    gates: int
    forward: str  # (*x, *r, h, *state, *p) -> (h, *state, *kept)
    backward: str  # (dh, *dstate, h, *p, *kept) -> (dh, *dstate, *dp, *dx, *(dr of the gates that are apart))
    kept: int  # how many values the forward formula saves for the backward one
    apart: int  # a bit for each gate whose x and r have different gradients; where the cell adds them, one serves both


class Program(NamedTuple):
    """The formulas of one time step. A second stage multiplies the first one's h by the remaining gates' weights."""

    stages: tuple[Stage, ...]
    gates: int
    states: int  # the number of states that the caller sees
    registers: int  # those states, and then any that only carry values from stage to stage
    params: int  # biases included

    @property
    def slots(self) -> int:
        """The most values that any stage saves for the backward pass."""
        return max(stage.kept for stage in self.stages)


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """A recurrent problem: a cell, with the sizes and the options of the sequences that it runs over."""

    program: Program
    dtype: DType
    batch: int
    steps: int
    features: int
    hidden: int
    normalise: bool
    reset: bool
    reverse: bool
    projection: int = 0  # the width of h, if a matrix projects the output of a cell that has one stage and ignores h

    @property
    def outputs(self) -> int:
        """The width of h and of y."""
        return self.projection or self.hidden

    @property
    def state_shapes(self) -> tuple[Shape, Shape]:
        """The shapes of h and of the other states."""
        return (self.batch, self.outputs), (self.program.states, self.batch, self.hidden)


class _Recording(NamedTuple):
    inputs: list[Value]
    results: list[Value]
    gates: int


_CHEAP = {"abs", "at_least", "at_most", "copysign", "fma", "splat", "where"}


def _is_cheap(value: Value) -> bool:
    return "/" not in value.code and _CHEAP.issuperset(re.findall(r"(\w+)\(", value.code))


def _to_keep(forward: _Recording, gradients: list[Value], at_hand: list[Value]) -> dict[int, Value]:
    """The forward values to save for `gradients`, by serial. Common subexpressions map to one saved value.

    A value is recomputed instead if that is cheap from those that are saved or `at_hand` anyway.
    """
    values = tracing.ancestors([*forward.inputs, *forward.results])
    names, _ = tracing.name_values(values, {})
    needed = {value.serial for value in tracing.ancestors(gradients, names)}
    for value in reversed(values):
        if value.is_mask and value.serial in needed:  # a mask cannot be stored
            needed.update(operand.serial for operand in value.operands)
    wanted = {names[serial] for serial in needed if serial in names}
    known, kept = {names[value.serial] for value in at_hand}, {}
    inputs = {value.serial for value in forward.inputs}
    for value in values:
        if (name := names[value.serial]) not in known:
            if value.serial not in inputs and _is_cheap(value) and known >= {names[o.serial] for o in value.operands}:
                known.add(name)
            elif name in wanted:
                known.add(name)
                kept[name] = value
    return {value.serial: kept[names[value.serial]] for value in values if names[value.serial] in kept}


def _differentiate(forward: _Recording) -> Stage:
    inputs, results, gates = forward
    h, params = inputs[2 * gates], inputs[2 * gates + len(results) :]
    cotangents = tracing.arguments(len(results))
    gradients = tracing.vjp(results, cotangents, inputs)
    dx, dr = gradients[:gates], gradients[gates : 2 * gates]
    apart = [gate for gate in range(gates) if dx[gate] is not dr[gate]]
    gradients = [*gradients[2 * gates :], *dx, *(dr[gate] for gate in apart)]
    stored = _to_keep(forward, gradients, [h, *params])
    kept = list({value.serial: value for value in stored.values()}.values())
    given = {value.serial: f"v[{i}]" for i, value in enumerate([h, *params, *kept], len(results))}
    given |= {serial: given[value.serial] for serial, value in stored.items()}
    sources = tracing.source(results + kept, {}), tracing.source(gradients, given)
    return Stage(gates, *sources, len(kept), sum(1 << gate for gate in apart))


_STAGES: dict[tuple[str, int, int], Stage] = {}


def stage(step: Step, gates: int, registers: int, params: int) -> Stage:
    """Trace `step` into a `Stage`. The backward formula is derived only if the trace is new."""
    v = tracing.arguments(2 * gates + 1 + registers + params)
    x, r, state, p = v[:gates], v[gates : 2 * gates], v[2 * gates + 1 :][:registers], v[2 * gates + 1 + registers :]
    h, state = step(x, r, v[2 * gates], state, p)
    results = [tracing.real(value) for value in (h, *state)]
    key = tracing.source(results, {}), gates, params
    return _STAGES.get(key) or _STAGES.setdefault(key, _differentiate(_Recording(v, results, gates)))


def _whereabouts(error: Exception) -> str:
    """The innermost line of the user's own code in a traceback."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename).parent != Path(__file__).parent]
    return f" in line {frames[-1].lineno}" + (f", `{frames[-1].line}`" if frames[-1].line else "") if frames else ""


class Cell:
    """A recurrent cell, as `cell` returns it. It can still be called, with numbers or NumPy arrays."""

    def __init__(self, step: Step, gates: int, states: int, params: int) -> None:
        if not callable(step):
            raise TypeError(f"a cell must be a function of (x, r, h, state, p), got {type(step).__name__}")
        self._step, self._sizes, self._name = step, (gates, states, params), getattr(step, "__name__", repr(step))
        functools.update_wrapper(self, step, updated=())

    gates = property(lambda self: self._sizes[0])
    states = property(lambda self: self._sizes[1])
    params = property(lambda self: self._sizes[2])

    def __call__(self, x: Reals, r: Reals, h: Real, state: Reals, p: Reals) -> Any:
        return self._step(x, r, h, state, p)

    def plan_key(self) -> Any:
        return fingerprint(self._step, *self._sizes)

    def __repr__(self) -> str:
        return f"Cell({self._name}, gates={self.gates}, states={self.states}, params={self.params})"

    def __deepcopy__(self, memo: Any = None) -> "Cell":
        return self  # like a function

    __copy__ = __deepcopy__

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickle a decorated cell by its name, which now refers to the cell and no longer to the function."""
        name = getattr(self._step, "__qualname__", "")
        named = getattr(sys.modules.get(getattr(self._step, "__module__", "")), name, None) is self
        return name if named else (operator.call, (_pickling.Call(cell, *self._sizes), self._step))

    def _with_biases(self, x: Reals, r: Reals, h: Real, state: Reals, p: Reals) -> tuple[Real, Reals]:
        gates, states, _ = self._sizes
        x, r = tuple(map(Value.__add__, x, p)), tuple(map(Value.__add__, r, p[gates:]))
        try:
            result = self._step(x, r, h, tuple(state), tuple(p[2 * gates :]))
        except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
            raise TypeError(
                f"{self} cannot be compiled{_whereabouts(error)}: {error}. A cell takes (x, r, h, state, p), of which "
                "x and r have a value for each gate, and uses arithmetic, comparisons and hotloop.kernels.math"
            ) from error
        if not states and not isinstance(result, tuple | list):
            result = result, ()
        paired = isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], tuple | list)
        if not (paired and len(result[1]) == states and all(map(tracing.is_real, (result[0], *result[1])))):
            raise TypeError(
                f"{self} must return {_outline((h, state))}, the output and the states; got {_outline(result)}"
            )
        return result[0], result[1]


def _outline(result: Any) -> str:
    if isinstance(result, tuple | list):
        return f"({', '.join(map(_outline, result))}{',' * (len(result) == 1)})"
    return "value" if tracing.is_real(result) else type(result).__name__


@remembered
def _program(step: Step, gates: int, states: int, params: int) -> Program:
    biased, params = Cell(step, gates, states, params)._with_biases, params + 2 * gates
    return Program((stage(biased, gates, states, params),), gates, states, states, params)


def program(definition: Cell) -> Program:
    """The program of a user's cell, whose params follow `b_ih` and `b_hh`. A changed constant is traced anew."""
    if not isinstance(definition, Cell):
        raise TypeError(f"cell must be a function decorated with @kernels.cell(...), got {type(definition).__name__}")
    return _program(definition._step, *definition._sizes)


def cell(gates: int = 1, states: int = 0, params: int = 0) -> Callable[[Step], Cell]:
    """Decorates the step of one hidden unit, `step(x, r, h, state, p) -> (h, state)`, for `recurrent`.

    `x` and `r` hold the unit's input projection and recurrent projection for each of its `gates`, biases included. `h`
    is its last output, `state` holds its other `states` and `p` its `params`. The step is written with arithmetic,
    comparisons and `kernels.math`; the backward pass is derived from it.
    """
    if callable(gates):
        raise TypeError(f"gates must be an integer, got {gates!r}: write @kernels.cell(...), with parentheses")
    sizes = checks.integer("gates", gates, 1), checks.integer("states", states, 0), checks.integer("params", params, 0)
    for name, size in zip(("gates", "states", "params"), sizes, strict=True):
        if size > MOST:
            raise ValueError(f"{name} must be at most {MOST}, got {size}")
    return lambda step: Cell(step, *sizes)
