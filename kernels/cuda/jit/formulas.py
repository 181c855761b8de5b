"""Traced formulas as functions of `intrinsics.Value`s."""

import functools
import math
from collections.abc import Callable
from typing import Any

from hotloop.kernels.formulas import tracing
from hotloop.kernels.formulas.tracing import Real

from .intrinsics import Quad, Value, at_least, at_most, cast, fma, library, where
from .trigonometry import cos, sin

_NAMES: dict[str, Any] = {
    **{name: functools.partial(library, name) for name in ("copysign", "exp", "expm1", "log", "log1p", "sqrt", "tanh")},
    "at_least": at_least,
    "at_most": at_most,
    "cos": cos,
    "fma": fma,
    "gaussian": lambda x: library("exp", x * x * -0.5),
    "normal_cdf": functools.partial(library, "normcdf"),
    "sigmoid": lambda x: 1.0 / (1.0 + library("exp", -x)),
    "sin": sin,
    "splat": lambda like, number: cast(number, like.type),
    "where": where,
    "inf": math.inf,
    "nan": math.nan,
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
