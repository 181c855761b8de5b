"""Formulas in a form that a framework can hold, which is a name, and can differentiate, which is its own operations."""

import functools
import hashlib
import math
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hotloop.kernels.core import checks
from hotloop.kernels.formulas import activations, epilogue, tracing
from hotloop.kernels.formulas.captures import remembered
from hotloop.kernels.formulas.tracing import Value, substituted
from hotloop.kernels.ops.elementwise import check_formula

_AS_IN_NUMPY = "cos", "exp", "expm1", "log", "log1p", "sin", "sqrt", "tanh", "where"
_registered: dict[str, Any] = {}


@remembered
def _register(argument: str, formula: Callable[..., Any], operands: int) -> str:
    if operands:
        epilogue.formula_source(formula, operands)
    else:
        activations.checked_activation(formula, argument)
    return _frozen(formula, 1 + operands)


@remembered
def name_of_elementwise(formula: Callable[..., Any], operands: int) -> str:
    """The name of a formula that `kernels.elementwise` takes with so many operands."""
    check_formula(formula, operands)
    return _frozen(formula, operands)


def _frozen(formula: Callable[..., Any], count: int) -> str:
    """Keep a copy of the formula as it is now, so that a later change to a variable that it reads spoils no name."""
    *inputs, dy = tracing.arguments(count + 1)
    y = tracing.real(formula(*inputs))
    gradients = tracing.vjp([y], [dy], inputs)

    def frozen(*values: Value) -> Value:
        given = {traced.serial: value for traced, value in zip(inputs, values, strict=True)}

        def slope(gradient: Value) -> tracing.Slope:
            return lambda change, result: substituted(gradient, {y.serial: result, **given, dy.serial: change})

        return tracing.redefined(substituted(y, given), *zip(values, map(slope, gradients), strict=True))

    return registered(tracing.source([y, *gradients], {}), frozen)


def registered(identity: str, formula: Any) -> str:
    """Keep a formula that cannot change, under a name that is made from a text which identifies it."""
    name = f"formula {hashlib.sha256(identity.encode()).hexdigest()[:24]}"
    _registered.setdefault(name, formula)
    return name


def name_of(activation: Any, operands: int = 0, argument: str = "activation") -> str:
    """The name of an activation, or of a formula with so many operands. It is the same in every process."""
    if operands > epilogue.MOST_OPERANDS:
        raise ValueError(f"operands must have at most {epilogue.MOST_OPERANDS} entries, got {operands}")
    if callable(activation):
        return _register(argument, activation, operands)
    if operands:
        raise TypeError(f"{argument} must be a function of the sum and of the operands, got {activation!r}")
    return "identity" if activation is None else checks.choice(argument, activation, activations.NAMES)


def named(name: str) -> Any:
    """The `activation` or the `formula` that an operation takes for a name that was given here."""
    return _registered.get(name, name)


class Evaluator:
    """Runs traced formulas on a framework's arrays, so that the framework can differentiate them to any order.

    At a kink, such as that of `relu` at 0, the derivative is then the one from the left. That keeps it right for the
    smooth functions that are put together from pieces, such as `softplus`.
    """

    def __init__(self, library: Any, **functions: Callable[..., Any]) -> None:
        """`library` has NumPy's element-wise functions. `functions` are `sigmoid`, `normal_cdf` and `splat`."""
        self.library, where = library, library.where
        self._names = {
            **{name: getattr(library, name) for name in _AS_IN_NUMPY},
            "abs": lambda x: where(x <= 0, 0.0 - x, x),
            "at_least": lambda x, bound: where(x <= bound, bound, x),
            "at_most": lambda x, bound: where(x > bound, bound, x),
            "copysign": lambda size, sign: library.copysign(functions["splat"](sign, size), sign),
            "fma": lambda a, b, c: a * b + c,
            "gaussian": lambda x: library.exp(-0.5 * x * x),
            "inf": math.inf,
            "nan": math.nan,
            **functions,
        }
        self.compiled = functools.lru_cache(maxsize=256)(self._compile)

    def _compile(self, source: str) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
        """The function from a tuple of arrays to a tuple of arrays that a traced formula's source stands for."""
        names = dict(self._names)
        exec(source, names)
        return names["formula"]

    def with_names(self, source: str, names: Mapping[str, Any]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
        """`compiled(source)`, for a source that also calls these functions."""
        function = self.compiled(source)
        return types.FunctionType(function.__code__, {**function.__globals__, **names})

    def activated(self, name: str, z: Any, *operands: Any) -> Any:
        """The activation or the formula with this name, applied to z and the operands."""
        if name == "identity":
            return z
        (y,) = self.compiled(_source(name, len(operands)))((z, *operands))
        return y if y.shape == z.shape else self.library.broadcast_to(y, z.shape)


@functools.lru_cache(maxsize=256)
def _source(name: str, operands: int) -> str:
    formula = _registered.get(name) or activations.NAMED[name].value
    return tracing.trace(lambda *values: [formula(*values)], 1 + operands)
