"""Element-wise formulas, recorded by running them once, so that they can be differentiated and compiled.

A formula is a Python function of values, written with arithmetic, comparisons and the functions of `kernels.math`.
`trace` calls it with `Value` objects, which note what is done to them, and returns straight-line source code. That
text holds every constant that was used, so it identifies the formula. It names no back end.
"""

import itertools
import numbers
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

Real: TypeAlias = Any  # a Value, or a plain number
Slope: TypeAlias = Callable[["Value", "Value"], Real]  # (an operand's change, the result) -> the result's change

# Each back end has these functions.
ELEMENTARY = "cos", "exp", "expm1", "gaussian", "log", "log1p", "normal_cdf", "sigmoid", "sin", "tanh"

_serial = itertools.count()
_MOST_POWER = 2**31
_SELECT = "where({0}, {1}, {2})"


class Value:
    """A node of a trace: the expression `code`, with its operands put in place of {0}, {1}, ...

    `slopes` has each operand's derivative rule, or None. A comparison is a mask, which counts as 0 or 1 in arithmetic.
    """

    __array_ufunc__ = None  # so that a NumPy scalar on the left leaves the operation to us

    def __init__(
        self, code: str, operands: Sequence["Value"] = (), slopes: Sequence[Slope | None] = (), mask: bool = False
    ) -> None:
        self.code, self.operands, self.slopes, self.is_mask = code, operands, slopes, mask
        self.serial = next(_serial)

    def __add__(self, other: Real) -> "Value":
        return operation("{0} + {1}", (self, other), lambda d, _: d, lambda d, _: d)

    def __sub__(self, other: Real) -> "Value":
        return operation("{0} - {1}", (self, other), lambda d, _: d, lambda d, _: -d)

    def __mul__(self, other: Real) -> "Value":
        return operation("{0} * {1}", (self, other), lambda d, _: d * other, lambda d, _: d * self)

    def __truediv__(self, other: Real) -> "Value":
        return operation("{0} / {1}", (self, other), lambda d, _: d / other, lambda d, y: -d * y / other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: Real) -> "Value":
        return real(other) - self

    def __rtruediv__(self, other: Real) -> "Value":
        return real(other) / self

    def __neg__(self) -> "Value":
        return operation("-{0}", (self,), lambda d, _: -d)

    def __pos__(self) -> "Value":
        return real(self)

    def __abs__(self) -> "Value":
        return operation("abs({0})", (self,), lambda d, _: d * self.sign())

    def __pow__(self, power: Real) -> "Value":
        """An integer power is computed by repeated squaring, and any other as `exp(power * log(self))`."""
        if isinstance(power, Value) or not (abs(power) <= _MOST_POWER and power == int(power)):
            if not isinstance(power, Value) and power == 0.5:
                return self.sqrt()
            value = (real(power) * self.log()).exp()
            return redefined(
                value,
                (self, lambda d, _: unless_zero(d, d * power * self ** (power - 1))),
                (power, lambda d, y: unless_zero(y, d * y * self.log())),
            )
        if power < 0:
            return 1 / self**-power
        if power < 2:
            return real(self if power else 1)
        half = self ** (power // 2)
        return half * half * self if power % 2 else half * half

    def __rpow__(self, base: Real) -> "Value":
        return (self * real(base).log()).exp()

    def sqrt(self) -> "Value":
        return operation("sqrt({0})", (self,), lambda d, y: unless_zero(d, d * 0.5 / y))

    def exp(self) -> "Value":
        return operation("exp({0})", (self,), lambda d, y: d * y)

    def log(self) -> "Value":
        return operation("log({0})", (self,), lambda d, _: unless_zero(d, d / self))

    def sign(self) -> "Value":
        return operation("where(abs({0}) > 0.0, copysign(1.0, {0}), {0})", (self,))

    def _compare(self, symbol: str, other: Real) -> "Value":
        return Value(f"{{0}} {symbol} {{1}}", (real(self), real(other)), mask=True)

    def __lt__(self, other: Real) -> "Value":
        return self._compare("<", other)

    def __le__(self, other: Real) -> "Value":
        return self._compare("<=", other)

    def __gt__(self, other: Real) -> "Value":
        return self._compare(">", other)

    def __ge__(self, other: Real) -> "Value":
        return self._compare(">=", other)

    def __eq__(self, other: Real) -> "Value":  # type: ignore[override]
        return self._compare("==", other)

    def __ne__(self, other: Real) -> "Value":  # type: ignore[override]
        return self._compare("!=", other)

    def __and__(self, other: Real) -> "Value":
        return Value("{0} & {1}", (mask(self), mask(other)), mask=True)

    def __or__(self, other: Real) -> "Value":
        return Value("{0} | {1}", (mask(self), mask(other)), mask=True)

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> "Value":
        return self == 0

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a formula cannot branch on its values with if, and, or, min or max: "
            "use where, &, |, minimum or maximum, from hotloop.kernels.math"
        )

    def __float__(self) -> NoReturn:
        raise TypeError("a formula's values are not plain numbers: use the functions of hotloop.kernels.math on them")


def is_real(x: Any) -> bool:
    return isinstance(x, Value | numbers.Real | np.bool_)


def real(x: Real) -> Value:
    """A number or a mask as a real `Value`."""
    if isinstance(x, Value):
        return Value("where({0}, splat(v[0], 1.0), 0.0)", (x,)) if x.is_mask else x
    if not is_real(x):
        raise TypeError(f"a formula works on its arguments and on plain numbers, got {type(x).__name__}")
    return Value(f"splat(v[0], {float(x)!r})")


def mask(x: Real) -> Value:
    return x if isinstance(x, Value) and x.is_mask else real(x) != 0


def operation(code: str, operands: Iterable[Real], *slopes: Slope | None) -> Value:
    return Value(code, [real(operand) for operand in operands], slopes)


def select(condition: Real, a: Real, b: Real) -> Value:
    """`a` where the condition holds and `b` elsewhere. The other's value and derivative are ignored, even if NaN."""
    slopes = None, lambda d, _: select(condition, d, 0), lambda d, _: select(condition, 0, d)
    return Value(_SELECT, (mask(condition), real(a), real(b)), slopes)


def unless_zero(factor: Real, product: Real) -> Value:
    """`product`, or 0 where `factor` is 0, so that a zero gradient times an infinite slope gives no NaN."""
    return select(factor == 0, 0, product)


def redefined(value: Real, *dependences: tuple[Real, Slope]) -> Value:
    """`value` with a custom derivative, given as (operand, slope) pairs."""
    return operation("{0}", [value, *(x for x, _ in dependences)], None, *(slope for _, slope in dependences))


def ancestors(results: Iterable[Value], given: Container[int] = ()) -> list[Value]:
    """The results and all that they depend on, in topological order. The search stops at the `given` serials."""
    found: dict[int, Value] = {}
    pending = list(results)
    while pending:
        value = pending.pop()
        if value.serial not in found:
            found[value.serial] = value
            if value.serial not in given:
                pending += value.operands
    return [found[serial] for serial in sorted(found)]


def substituted(result: Value, replacements: Mapping[int, Value]) -> Value:
    """A copy of a traced value, without derivatives, in which the values with these serials are replaced."""
    copies = dict(replacements)
    for value in ancestors([result], replacements):
        if value.serial not in copies:
            copies[value.serial] = Value(value.code, [copies[o.serial] for o in value.operands], mask=value.is_mask)
    return copies[result.serial]


def derivative(result: Real, x: Value) -> Value:
    """The derivative of `result` with respect to `x`, by forward-mode differentiation."""
    result, changes = real(result), {x.serial: real(1)}
    for value in ancestors([result]):
        pairs = zip(value.operands, value.slopes, strict=False)
        terms = [real(slope(changes[o.serial], value)) for o, slope in pairs if slope and o.serial in changes]
        if terms:
            changes[value.serial] = sum(terms[1:], terms[0])
    return changes.get(result.serial, real(0))


def vjp(results: Sequence[Value], cotangents: Sequence[Value], inputs: Sequence[Value]) -> list[Value]:
    """The vector-Jacobian product: each input's gradient, from each result's, by reverse-mode differentiation.

    A branch that is not taken gets a gradient of zero, and behind it a zero wins over a NaN or infinite slope.
    """
    totals: dict[int, Value] = {}
    behind_a_choice: set[int] = set()

    def add(value: Value, term: Value) -> None:
        totals[value.serial] = totals[value.serial] + term if value.serial in totals else term

    for result, cotangent in zip(results, cotangents, strict=True):
        add(result, cotangent)
    for value in reversed(ancestors(results)):
        if (total := totals.get(value.serial)) is not None:
            for operand, slope in zip(value.operands, value.slopes, strict=False):
                if slope:
                    term = real(slope(total, value))
                    if value.serial in behind_a_choice and term is not total:
                        term = unless_zero(total, term)
                    if value.serial in behind_a_choice or term.code == _SELECT:
                        behind_a_choice.add(operand.serial)
                    add(operand, term)
    zero = real(0)  # shared, so that equal gradients can be recognised by identity
    return [totals.get(x.serial, zero) for x in inputs]


def arguments(count: int) -> list[Value]:
    return [Value(f"v[{i}]") for i in range(count)]


def name_values(results: Iterable[Value], given: Mapping[int, str]) -> tuple[dict[int, str], dict[str, str]]:
    """The variable name of each value, by serial, and of each expression. Common subexpressions share a name."""
    names: dict[int, str] = {}
    lines: dict[str, str] = {}
    for value in ancestors(results, given):
        expression = given.get(value.serial) or value.code.format(*[names[o.serial] for o in value.operands])
        names[value.serial] = lines.setdefault(expression, f"t{len(lines)}")
    return names, lines


def source(results: Sequence[Value], given: Mapping[int, str]) -> str:
    """The source of `def formula(v)`, from a tuple of values to a tuple of results.

    `given` has, by serial, expressions for values that are not to be computed.
    """
    names, lines = name_values(results, given)
    body = "".join([f"    {name} = {expression}\n" for expression, name in lines.items()])
    return f"def formula(v):\n{body}    return ({''.join([names[result.serial] + ', ' for result in results])})\n"


def trace(formula: Callable[..., Sequence[Real]], inputs: int) -> str:
    """Run a formula on `inputs` symbolic values, and return its source."""
    return source([real(result) for result in formula(*arguments(inputs))], {})


def is_dear(formula_source: str) -> bool:
    """Whether a formula calls an elementary function, which takes tens of instructions."""
    return any(f"{name}(" in formula_source for name in ELEMENTARY)
