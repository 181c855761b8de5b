"""Rules for element-wise operators.

A number in arithmetic becomes an operand, so that a new one, such as the size of a new batch, compiles nothing. The
settings of an activation become constants of its formula.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from hotloop.kernels import math as formulas
from hotloop.kernels.formulas.activations import NAMED
from hotloop.kernels.graph import build
from hotloop.kernels.graph.ir import Formula, Value
from hotloop.kernels.math import at_least, at_most, exp, expm1, fma, log, maximum, minimum, sigmoid, sqrt, where

from .table import Site, lowers, operators


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _elu(x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    return where(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale))


def _elu_backward(dy: Any, alpha: float, scale: float, input_scale: float, is_result: bool, saved: Any) -> Any:
    below = saved + alpha * scale if is_result else exp(saved * input_scale) * (alpha * scale)
    return dy * where(saved > 0, scale, below * input_scale)


def _gelu(approximate: str) -> Any:
    return NAMED["gelu" if approximate == "none" else "gelu_tanh"]


def _hard_gate(x: Any) -> Any:
    return at_most(at_least(fma(x, 1 / 6, 0.5), 0), 1)


def _softplus(x: Any, beta: float = 1, threshold: float = 20) -> Any:
    return where(x * beta > threshold, x, formulas.softplus(x * beta) / beta)


def _power(x: Any, exponent: float) -> Any:
    if exponent == -0.5:
        return 1 / sqrt(x)
    if not abs(exponent) <= 64:  # the rounding error grows with it
        raise ValueError(f"its exponent is {exponent}")
    return x**exponent


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda a, b: getattr(a, f"__{symbol}__")(b)


# Operators whose numbers are settings.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "cos": formulas.cos,
    "elu": _elu,
    "elu_backward": _elu_backward,
    "erf": formulas.erf,
    "exp": exp,
    "expm1": expm1,
    "gelu": lambda x, approximate="none": _gelu(approximate).value(x),
    "gelu_backward": lambda dy, x, approximate="none": _gelu(approximate).gradient(x, dy),
    "hardsigmoid": _hard_gate,
    "hardsigmoid_backward": lambda dy, x: where((x > -3) & (x < 3), dy * (1 / 6), 0),
    "hardswish": lambda x: x * _hard_gate(x),
    "hardswish_backward": lambda dy, x: where(x <= -3, 0, where(x >= 3, dy, dy * fma(x, 1 / 3, 0.5))),
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "hardtanh_backward": lambda dy, x, low, high: where((x > low) & (x < high), dy, 0),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda dy, x, slope, _: where(x > 0, dy, dy * slope),
    "log": log,
    "log10": lambda x: log(x) * (1 / math.log(10)),
    "log1p": formulas.log1p,
    "log2": lambda x: log(x) * (1 / math.log(2)),
    "mish": NAMED["mish"].value,
    "mish_backward": lambda dy, x: NAMED["mish"].gradient(x, dy),
    "neg": lambda x: -x,
    "pow.Tensor_Scalar": _power,
    "_prelu_kernel": lambda x, slope: where(x > 0, x, x * slope),
    "reciprocal": lambda x: 1 / x,
    "relu": NAMED["relu"].value,
    "rsqrt": lambda x: 1 / sqrt(x),
    "sigmoid": sigmoid,
    "sigmoid_backward": lambda dy, y: NAMED["sigmoid"].gradient(y, dy),
    "sign sgn": lambda x: (x > 0) - (x < 0),
    "silu": NAMED["swish"].value,
    "silu_backward": lambda dy, x: NAMED["swish"].gradient(x, dy),
    "sin": formulas.sin,
    "softplus": _softplus,
    "softplus_backward": lambda dy, x, beta, threshold: where(x * beta > threshold, dy, dy * sigmoid(x * beta)),
    "sqrt": sqrt,
    "tanh": formulas.tanh,
    "tanh_backward": lambda dy, y: NAMED["tanh"].gradient(y, dy),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "threshold_backward": lambda dy, x, threshold: where(x <= threshold, 0, dy),
}
# Operators whose numbers are operands.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add.Tensor add.Scalar": lambda a, b, alpha=None: a + b if alpha is None else fma(b, alpha, a),
    "addcdiv": lambda a, b, c, value=1: a + value * b / c,
    "addcmul": lambda a, b, c, value=1: a + value * b * c,
    "clamp clamp.Tensor": _clamp,
    "clamp_max clamp_max.Tensor minimum": minimum,
    "clamp_min clamp_min.Tensor maximum": maximum,
    "div.Tensor div.Scalar true_divide.Tensor": lambda a, b: a / b,
    "lerp.Scalar lerp.Tensor": lambda a, b, t: where(abs(t) < 0.5, fma(t, b - a, a), fma(t - 1, b - a, b)),
    "masked_fill.Scalar masked_fill.Tensor": lambda x, mask, value: where(mask, value, x),
    "mul.Tensor mul.Scalar": lambda a, b: a * b,
    "rsub.Tensor rsub.Scalar": lambda a, b, alpha=None: b - a if alpha is None else fma(-a, alpha, b),
    "sub.Tensor sub.Scalar": lambda a, b, alpha=None: a - b if alpha is None else fma(-b, alpha, a),
    "where.self": where,
}
_COMPARISONS = {f"{name}.Tensor {name}.Scalar": _comparison(name) for name in ("eq", "ge", "gt", "le", "lt", "ne")}
_LOGIC: dict[str, Callable[..., Any]] = {
    "isnan": lambda x: x != x,
    "logical_and bitwise_and.Tensor": lambda a, b: a & b,
    "logical_not bitwise_not": lambda a: ~a,
    "logical_or bitwise_or.Tensor": lambda a, b: a | b,
}
FUNCTION_OF = {op: function for names, function in _FUNCTIONS.items() for op in operators(*names.split())}
ELEMENTWISE = frozenset(operators(*" ".join([*_FUNCTIONS, *_ARITHMETIC]).split()))
_OPERAND = object()


@functools.lru_cache(maxsize=1024)
def _formula(function: Callable[..., Any], args: tuple[Any, ...], options: tuple[tuple[str, Any], ...]) -> Formula:
    """The function with these arguments, of which those that are `_OPERAND` are the formula's."""

    def with_settings(*operands: Any) -> Any:
        pending = iter(operands)
        filled = [next(pending) if arg is _OPERAND else arg for arg in args]
        return function(*filled, **{name: next(pending) if arg is _OPERAND else arg for name, arg in options})

    return Formula(with_settings, sum(arg is _OPERAND for arg in (*args, *dict(options).values())))


def _rule(function: Callable[..., Any], kinds: Any, site: Site, *args: Any, **options: Any) -> Value:
    """Arguments of these `kinds` become operands."""
    given = [*args, *options.values()]
    marked = [_OPERAND if isinstance(arg, kinds) else arg for arg in given]
    formula = _formula(function, tuple(marked[: len(args)]), tuple(zip(options, marked[len(args) :], strict=True)))
    operands = [arg for arg in given if isinstance(arg, kinds)]
    if not any(isinstance(operand, Value) for operand in operands):
        raise TypeError("it takes no tensor")
    return build.elementwise(site.graph, formula, *operands, shape=site.shape, dtype=site.dtype)


def _compare(function: Callable[..., Any], site: Site, a: Value, b: Value | float) -> Value:
    """Unlike arithmetic, a comparison rounds a number to the tensor's dtype."""
    return _rule(function, Value, site, a, b if isinstance(b, Value) else build.number(site.graph, b, a.dtype))


for _table, _kinds, _settings in (
    (_FUNCTIONS, Value, {"promotes": True}),
    (_ARITHMETIC, Value | int | float, {"promotes": True}),
    (_LOGIC, Value, {"is_repeated": True}),
):
    for _names, _function in _table.items():
        lowers(*_names.split(), **_settings)(functools.partial(_rule, _function, _kinds))
for _names, _function in _COMPARISONS.items():
    lowers(*_names.split(), is_repeated=True)(functools.partial(_compare, _function))


@lowers("_prelu_kernel_backward")
def _prelu_backward(site: Site, dy: Value, x: Value, slope: Value) -> tuple[Value, Value]:
    dx = build.elementwise(site.graph, lambda dy, x, slope: where(x > 0, dy, dy * slope), dy, x, slope)
    return dx, build.elementwise(site.graph, lambda dy, x: where(x > 0, 0, dy * x), dy, x)


def _halves(site: Site, x: Value, dim: int) -> list[Value]:
    half = x.shape[dim] // 2
    return [build.along(site.graph, x, dim, part) for part in (slice(half), slice(half, None))]


@lowers("glu")
def _glu(site: Site, x: Value, dim: int = -1) -> Value:
    return build.elementwise(site.graph, lambda a, gate: a * sigmoid(gate), *_halves(site, x, dim))


@lowers("glu_backward")
def _glu_backward(site: Site, dy: Value, x: Value, dim: int) -> Value:
    a, gate = _halves(site, x, dim)
    elementwise = functools.partial(build.elementwise, site.graph, dtype=site.dtype)
    da = elementwise(lambda dy, gate: dy * sigmoid(gate), dy, gate)
    dgate = elementwise(lambda dy, a, gate: dy * a * sigmoid(gate) * sigmoid(-gate), dy, a, gate)
    return build.concatenate(site.graph, [da, dgate], dim)
