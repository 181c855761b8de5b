"""Local response normalisation, as formulas for `elementwise` around sums over windows of channels."""

from typing import Any

from hotloop.kernels.core import layout
from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.problems import SUM, ResponseWindow, Slide
from hotloop.kernels.formulas.tracing import Real
from hotloop.kernels.math import exp, fma, log

from . import elementwise
from .jit import formulas
from .pool import pool


def _window_sums(terms: Array, before: int, after: int) -> Array:
    """Of each element and its neighbours in a row of a matrix: a pooling in which the rows act as channels."""
    total, length = layout.empty(terms.shape, terms), terms.shape[1]
    pool(SUM, (Slide(length, before + after + 1, 1, 1, before, after, length),), terms[None], total[None])
    return total


def _square(x: Real) -> Real:
    return x * x


def _damped(x: Real, squares: Real, k: Real, alpha: Real, beta: Real) -> Real:
    return x * exp(log(fma(squares, alpha, k)) * -beta)


def _direct_gradient(dy: Real, x: Real, squares: Real, k: Real, alpha: Real, beta: Real) -> Any:
    """The part of dx that does not pass through the sums of squares, and the terms of the part that does."""
    direct = _damped(dy, squares, k, alpha, beta)
    return direct, direct * x / fma(squares, alpha, k)


def _whole_gradient(direct: Real, x: Real, terms: Real, factor: Real) -> Real:
    return fma(terms * x, factor, direct)


def response_norm(window: ResponseWindow, dy: Array | None, x: Array, result: Array) -> None:
    """From x to y, or from dy and x to dx. All are dense and channels-last."""

    def by_pixel(image: Array) -> Array:
        return image.transpose(layout.channels_last(image.ndim)).reshape(-1, image.shape[1], copy=False)

    (before, after, *factors), x, result = window, by_pixel(x), by_pixel(result)
    squares = _window_sums(elementwise.apply(_square, [x], result), before, after)
    if dy is None:
        elementwise.apply(_damped, [x, squares], result, *factors)
        return
    elementwise.run(formulas.traced(_direct_gradient, 6), [by_pixel(dy), x, squares], [result, squares], factors)
    inputs = [result, x, _window_sums(squares, after, before)]
    elementwise.apply(_whole_gradient, inputs, result, -2 * window.alpha * window.beta)
