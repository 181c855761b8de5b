"""Reverse-mode differentiation of a traced row formula. The gradients are values of the same language.

Where an element uses a value that is the same all along its row, that value's gradient is a sum over the row. Two
things keep the number of sweeps near that of a pass derived by hand: factors that do not vary are taken out of those
sums, so that the sums need not wait for them; and a maximum that cancels, as softmax's does, gets no gradient at all.
"""

import functools
import hashlib
import math
import operator
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from . import tracing
from .rowwise import ADD, DIVIDE, MAX, MIN, MULTIPLY, NEGATE, REDUCTIONS, SUBTRACT, SUM, Trace, Variation
from .tracing import Value

_SELECT, _EXP, _LOG = "where({0}, {1}, {2})", "exp({0})", "log({0})"
_ZERO, _INFINITIES = tracing.real(0).code, (tracing.real(math.inf).code, tracing.real(-math.inf).code)
_MOST_DEPTH = 6  # to which a sum's term is taken apart. Shared values would else be visited exponentially often


class _Response(NamedTuple):
    """What happens to a value if some number t is added to another: it gains `shift * t`, or a factor `exp(scale * t)`.

    Both rates are the same all along the row, and at most one is not zero.
    """

    shift: Fraction = Fraction(0)
    scale: Fraction = Fraction(0)


_UNMOVED = _Response()


def _stand_in(name: str) -> Fraction:
    """A number for an unknown factor of a rate, so arbitrary that rates cancel only if they would for any value."""
    return Fraction(int.from_bytes(hashlib.sha256(name.encode()).digest()[:16], "little"))


def _response(value: Value, given: Sequence[_Response], factors: Sequence[Fraction | None]) -> _Response | None:
    """A value's response, from those of its operands, or None if it has no such simple one.

    `factors` has a stand-in for each operand that is unmoved and does not vary along the row.
    """
    code, first, last = value.code, given[0], given[-1]
    shifts, scales = any(each.shift for each in given), any(each.scale for each in given)
    sign = -1 if code in (SUBTRACT, DIVIDE) else 1
    if code in (ADD, SUBTRACT):
        return (first if first == last else None) if scales else _Response(first.shift + sign * last.shift)
    if code in (MULTIPLY, DIVIDE):
        if not shifts:
            return _Response(scale=first.scale + sign * last.scale)
        if factors[1]:
            return _Response(first.shift * factors[1] ** sign)
        return _Response(last.shift * factors[0]) if factors[0] and code == MULTIPLY else None
    if code == NEGATE:
        return _Response(-first.shift, first.scale)
    if (code == _EXP and shifts) or (code == _LOG and scales):
        return _Response(first.scale, first.shift)
    if code in REDUCTIONS:
        return None if code == SUM and shifts else first
    if code == _SELECT and first == _UNMOVED:
        absorbing = _INFINITIES if shifts else (_ZERO,)  # constants that have any such response
        branches = {each for each, x in zip(given[1:], value.operands[1:], strict=True) if x.code not in absorbing}
        return branches.pop() if len(branches) == 1 else None
    return None


def _cancelling(results: Sequence[Value], varies: Variation) -> set[int]:
    """The serials of the maxima and minima, and of values made from them, on which no result depends in exact terms."""
    values, (names, _) = tracing.ancestors(results), tracing.name_values(results, {})

    def cancels(moved: Value) -> bool:
        responses: dict[int, _Response | None] = {moved.serial: _Response(Fraction(1))}
        for value in values:
            given = [responses.get(operand.serial, _UNMOVED) for operand in value.operands]
            if any(each != _UNMOVED for each in given):
                factors = [
                    _stand_in(names[operand.serial]) if each == _UNMOVED and not varies(operand) else None
                    for operand, each in zip(value.operands, given, strict=True)
                ]
                known = [each for each in given if each is not None]
                responses[value.serial] = _response(value, known, factors) if known == given else None
        return all(responses.get(result.serial, _UNMOVED) == _UNMOVED for result in results)

    candidates: dict[int, Value] = {}
    for value in values:
        follows = value.code not in REDUCTIONS and any(operand.serial in candidates for operand in value.operands)
        if value.code in (MAX, MIN) or (follows and not varies(value) and not value.is_mask):
            candidates[value.serial] = value
    return {serial for serial, value in candidates.items() if cancels(value)}


class _Sums:
    """Writes sums over the row with as little as possible inside them."""

    def __init__(self, trace: Trace, varies: Variation) -> None:
        self._trace, self._varies = trace, varies
        self._forward = {value.serial for value in tracing.ancestors(trace.results)}

    def _varying_factors(self, term: Value) -> list[Value]:
        """The operands that vary, if the term is their product times something that does not; otherwise none."""
        varying = [operand for operand in term.operands if self._varies(operand)]
        if term.code == _SELECT:
            is_product = not self._varies(term.operands[0]) and any(x.code == _ZERO for x in term.operands[1:])
        else:
            is_product = term.code in (MULTIPLY, NEGATE) or (term.code == DIVIDE and not self._varies(term.operands[1]))
        return varying if is_product else []

    def _factored(self, term: Value, depth: int) -> tuple[Value, list[Value]]:
        """The part of a product that varies, and the steps from that to it, each of which has one varying operand."""
        if depth == _MOST_DEPTH or not (factors := self._varying_factors(term)):
            return term, []
        cores, steps = zip(*(self._factored(factor, depth + 1) for factor in factors), strict=True)
        if len(factors) == 1:
            return cores[0], [*steps[0], term]
        return (cores[0] * cores[1], steps[0] + steps[1]) if any(steps) else (term, [])

    def total(self, term: Value, depth: int = 0) -> Value:
        if not self._varies(term):
            return term * self._trace.length
        core, steps = self._factored(term, 0)
        # The formula's own sums and differences stay whole: `x - mean`, summed in two parts, would lose its digits.
        if core.code == ADD and core.serial not in self._forward and depth < _MOST_DEPTH:
            total = functools.reduce(operator.add, [self.total(part, depth + 1) for part in core.operands])
        else:
            total = Value(SUM, [core])
        for step in steps:
            total = Value(step.code, [total if self._varies(operand) else operand for operand in step.operands])
        return total


def gradients(trace: Trace, upstream: Sequence[Value | None], varies: Variation) -> list[Value]:
    """Each operand's gradient, from the `upstream` ones of the results, of which None stands for zero.

    An operand that varies along the row gets one for each element, and any other gets one for the row. As in
    `tracing.vjp`, behind a branch that is not taken a zero wins over a NaN or infinite slope.
    """
    pairs = [(result, dy) for result, dy in zip(trace.results, upstream, strict=True) if dy is not None]
    results, sums = [result for result, _ in pairs], _Sums(trace, varies)
    cancelling, totals, behind_a_choice = _cancelling(results, varies), dict[int, Value](), set[int]()

    def add(value: Value, term: Value) -> None:
        totals[value.serial] = totals[value.serial] + term if value.serial in totals else term

    for result, dy in pairs:
        add(result, dy)
    for value in reversed(tracing.ancestors(results)):
        if (total := totals.get(value.serial)) is None or value.serial in cancelling:
            continue
        is_for_each_element = value.code in REDUCTIONS or varies(value)
        for operand, slope in zip(value.operands, value.slopes, strict=False):
            if slope:
                term = tracing.real(slope(total, value))
                if value.serial in behind_a_choice and term is not total and value.code not in (SUBTRACT, NEGATE):
                    term = tracing.unless_zero(total, term)
                if value.serial in behind_a_choice or term.code == _SELECT:
                    behind_a_choice.add(operand.serial)
                add(operand, sums.total(term) if is_for_each_element and not varies(operand) else term)
    return [totals.get(operand.serial, tracing.real(0)) for operand in trace.operands]
