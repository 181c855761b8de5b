"""Traced formulas as functions of `intrinsics.Value`s."""

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from hotloop.kernels.formulas import activations, tracing
from hotloop.kernels.formulas.activations import Activation
from hotloop.kernels.formulas.tracing import Real

from .intrinsics import Quad, Value, at_least, at_most, cast, fma, library, where

_FUNCTIONS: dict[str, Any] = {
    **{name: functools.partial(library, name) for name in ("copysign", "exp", "expm1", "log", "log1p", "sqrt", "tanh")},
    "at_least": at_least,
    "at_most": at_most,
    "fma": fma,
    "normal_cdf": functools.partial(library, "normcdf"),
    "sigmoid": lambda x: 1.0 / (1.0 + library("exp", -x)),
    "splat": lambda like, number: cast(number, like.type),
    "where": where,
}
_NAMES = {**_FUNCTIONS, "inf": math.inf, "nan": math.nan} | {
    f"{name}_{part}": getattr(definition, part)
    for name, definition in activations.defined(SimpleNamespace(**_FUNCTIONS, inline=lambda f: f)).items()
    for part in ("value", "gradient")
}
Formula = Callable[[tuple[Value, ...]], tuple[Value, ...]]


def compiled(source: str) -> Formula:
    namespace = dict(_NAMES)
    exec(source, namespace)
    return namespace["formula"]


def on_quads(formula: Formula, quads: tuple[Quad, ...], numbers: tuple[Value, ...] = ()) -> tuple[Quad, ...]:
    """The formula applied to each of the four lanes, with the numbers as its last arguments: a quad for each result."""
    return tuple(zip(*(formula((*lane, *numbers)) for lane in zip(*quads, strict=True)), strict=True))


@functools.cache
def traced(formula: Callable[..., Any], count: int) -> str:
    """The source of one of the back end's formulas, which takes `count` values and returns one or a tuple."""

    def listed(*values: Real) -> list[Real]:
        result = formula(*values)
        return list(result) if isinstance(result, tuple) else [result]

    return tracing.trace(listed, count)


@functools.cache
def with_activation(formula: Callable[..., Any], count: int, activation: Activation | None) -> str:
    """The source of `formula(value, gradient, ...)`, which is given an activation and its `gradient(x, dy)`."""
    prelude, value, gradient = "", "{0}", "{1}"
    if activation is not None and activation.source:
        prelude = activation.source.replace("def formula", "def custom")
        value, gradient = "custom(({0},))[0]", "custom(({0},))[1] * {1}"
    elif activation is not None:
        value = f"{activation.name}_value({{0}})"
        gradient = f"{activation.name}_gradient({value if activation.from_output else '{0}'}, {{1}})"
    functions = (lambda *args, code=code: tracing.operation(code, args) for code in (value, gradient))
    return prelude + traced(functools.partial(formula, *functions), count)
