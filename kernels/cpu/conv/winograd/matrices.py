"""Winograd's minimal filtering along one axis: its matrices, and the routines that multiply by them.

m outputs of an r-tap filter are `A @ ((G @ taps) * (B @ inputs))`, with m + r - 1 products in place of m * r (Lavin and
Gray, arXiv:1509.09308). A strided convolution, or its data gradient, is several such filters side by side.
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from hotloop.kernels.core.checks import Array, DType
from hotloop.kernels.core.problems import BACKWARD_DATA, BACKWARD_WEIGHTS
from hotloop.kernels.cpu.jit.compiler import Routine
from hotloop.kernels.formulas import tracing
from hotloop.kernels.formulas.tracing import Real
from hotloop.kernels.math import fma

from .plan import weight_points
from .transforms import pass_routine

# Where the polynomials are evaluated, besides at infinity, by the number of products. Opposite points share work. 5/8
# and 3/2 keep A and B exact, and give under half the error of the usual 1 and 2.
_POINTS = {
    2: "0",
    3: "0 1",
    4: "0 1 -1",
    5: "0 1 -1 1/2",
    6: "0 5/8 -5/8 3/2 -3/2",
    7: "1/4 -1/4 7/8 -7/8 15/8 -15/8",
    8: "0 1 -1 1/2 -1/2 2 -2",
    10: "0 3/8 -3/8 7/8 -7/8 5/4 -5/4 2 -2",
    11: "1/4 -1/4 5/8 -5/8 7/8 -7/8 5/4 -5/4 3 -3",
}


class _Product(NamedTuple):
    """One of the products of a filter: its row of B and of G, and its column of A."""

    inputs: Sequence[Fraction | int]
    taps: Sequence[Fraction | int]
    outputs: Sequence[Fraction | int]


def _with_roots(roots: list[Fraction]) -> list[Fraction]:
    """A monic polynomial's coefficients, from the constant on."""
    terms = [Fraction(1)]
    for root in roots:
        terms = [low - root * high for low, high in zip([Fraction(0), *terms], [*terms, Fraction(0)], strict=True)]
    return terms


def _products(m: int, r: int) -> list[_Product]:
    def unit(size: int, place: int) -> list[int]:
        return [int(i == place) for i in range(size)]

    if r == 1:
        return [_Product(unit(m, i), [1], unit(m, i)) for i in range(m)]
    points = [Fraction(text) for text in _POINTS[m + r - 1].split()]
    products = []
    for point in points:
        others = [other for other in points if other != point]
        norm = math.prod(point - other for other in others)
        products.append(
            _Product([*_with_roots(others), 0], [point**k / norm for k in range(r)], [point**i for i in range(m)])
        )
    return [*products, _Product(_with_roots(points), unit(r, r - 1), unit(m, m - 1))]


def matrices(m: int, taps: int, stride: int, shift: int | None) -> tuple[Array, Array, Array]:
    """B, G and A for m outputs; or, given `shift`, the padding modulo the stride, for `m * stride` of dx.

    The products come filter by filter, the longer filter first.
    """
    filters = []  # for each: the numbers of its inputs, taps and outputs
    for phase in range(stride):
        if shift is None:
            phase_taps = range(phase, taps, stride)
            filters.append((range(phase, (m - 1) * stride + taps, stride), phase_taps, range(m)))
        else:
            ahead, first_tap = divmod(phase + shift, stride)
            phase_taps = range(first_tap, taps, stride)[::-1]
            start = ahead - len(phase_taps) + 1 + (taps - 1 - shift) // stride
            filters.append(
                (range(start, start + m + len(phase_taps) - 1), phase_taps, range(phase, m * stride, stride))
            )
    filters.sort(key=lambda places: -len(places[1]))
    rows = [(places, product) for places in filters for product in _products(m, len(places[1]))]
    b, g, a = (np.zeros((len(rows), max(max(places[i]) for places in filters) + 1)) for i in range(3))
    for row, (places, product) in enumerate(rows):
        for matrix, columns, values in zip((b, g, a), places, product, strict=True):
            matrix[row, columns] = values
    return b, g, a.T


def _dot(row: Array, values: Sequence[Real]) -> Real:
    (first, total), *rest = sorted(
        ((float(c), v) for c, v in zip(row, values, strict=True) if c), key=lambda t: t[0] != 1
    )
    total = total if first == 1 else total * first
    for coefficient, value in rest:
        if abs(coefficient) == 1:
            total = total + value if coefficient == 1 else total - value
        else:
            total = fma(value, coefficient, total)
    return total


def _opposite(first: Array, second: Array) -> bool:
    """Whether two rows, or columns, are an even part plus and minus an odd part."""
    return bool((abs(first) == abs(second)).all() and (first + second).any() and (first - second).any())


def _times(matrix: Array, *given: Real) -> list[Real]:
    """`matrix @ given`, with the work that opposite points share done once."""
    matrix, values = matrix.copy(), list(given)
    for j in range(matrix.shape[1] - 1):
        left, right = matrix[:, j], matrix[:, j + 1]
        if _opposite(left, right):
            left[:], right[:] = (left + right) / 2, (left - right) / 2
            values[j : j + 2] = values[j] + values[j + 1], values[j] - values[j + 1]
    results = [_dot(row, values) for row in matrix]
    for i in range(len(matrix) - 1):
        if _opposite(matrix[i], matrix[i + 1]):
            even, odd = (matrix[i] + matrix[i + 1]) / 2, (matrix[i] - matrix[i + 1]) / 2
            scale = float(odd[odd != 0][-1])
            results[i : i + 2] = (fma(_dot(odd / scale, values), sign * scale, _dot(even, values)) for sign in (1, -1))
    return results


def _routine(matrix: Array, takes_bias: bool = False) -> Routine:
    writes, reads = matrix.shape
    return pass_routine(tracing.trace(functools.partial(_times, matrix), reads), reads, writes, takes_bias)


def pass_routines(kind: int, m: int, taps: int, stride: int, shift: int) -> list[Routine]:
    """One axis's routines for the source, the weights and the dest. The weight gradient transposes the last two."""
    b, g, a = matrices(m, taps, stride, shift if kind == BACKWARD_DATA else None)
    g = g[: weight_points(m, taps, stride)]
    if kind == BACKWARD_WEIGHTS:
        return [_routine(b), _routine(g.T), _routine(a.T)]
    return [_routine(b), _routine(g), _routine(a, takes_bias=True)]


@functools.cache
def pass_addresses(kind: int, m: int, taps: int, stride: int, shift: int, dtype: DType) -> tuple[int, ...]:
    return tuple(routine.address(dtype) for routine in pass_routines(kind, m, taps, stride, shift))
