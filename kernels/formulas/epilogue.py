"""Epilogues: the formula `y = f(z, *operands)` that a GEMM or a convolution applies to its sums `z`, bias included.

It is applied exactly once to each element, after the last term, and before the result is added to anything.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hotloop.kernels.core import layout
from hotloop.kernels.core.checks import Array

from . import tracing
from .captures import remembered

MOST_OPERANDS = 8


def varies_only_along(operand: Array, axes: Sequence[int]) -> bool:
    """Whether an operand is broadcast along all other axes, as a number and a per-channel vector are."""
    others = set(range(operand.ndim)) - {axis % operand.ndim for axis in axes}
    return all(operand.shape[axis] == 1 or operand.strides[axis] == 0 for axis in others)


def is_laid_out_like(operand: Array, result: Array) -> bool:
    """Whether two arrays of one shape have the same strides, counted in elements."""
    strides = zip(result.shape, layout.element_strides(operand), layout.element_strides(result), strict=True)
    return all(length == 1 or first == second for length, first, second in strides)


def _is_addressable(operand: Array, result: Array, axes: Sequence[int]) -> bool:
    """Whether a kernel can find an operand's elements: by their indices along `axes`, or by the result's offsets."""
    return varies_only_along(operand, axes) or is_laid_out_like(operand, result)


class Epilogue(NamedTuple):
    """A traced formula `(z, *operands) -> (y,)` and its operands, which are views with the result's shape."""

    source: str
    operands: tuple[Array, ...] = ()

    def viewed(self, view: Callable[[Array], Array]) -> "Epilogue":
        """The epilogue of `view(result)`."""
        return self._replace(operands=tuple(map(view, self.operands)))

    def needs_buffer(self, result: Array, add: bool, axes: Sequence[int]) -> bool:
        """Whether a kernel must work in a dense buffer, which is then copied or added to `result`.

        Kernels keep partial sums in their result, so they cannot also add to it after the epilogue. And a copy of an
        operand can have the result's layout only if that has no gaps.
        """
        addressable = all(_is_addressable(operand, result, axes) for operand in self.operands)
        return add or not (addressable or layout.is_dense(result, layout.order_of(result)))

    def staged_for(self, result: Array, axes: Sequence[int]) -> "Epilogue":
        """The same epilogue, in which each operand varies only along `axes`, or else is laid out like the result."""
        order = layout.order_of(result)
        return self.viewed(lambda v: v if _is_addressable(v, result, axes) else layout.dense(v, order))


@remembered
def formula_source(formula: Callable[..., Any], operands: int) -> str:
    """The source of a user's `formula(z, *operands)`."""
    try:
        return tracing.trace(lambda *values: [formula(*values)], 1 + operands)
    except (AttributeError, TypeError) as error:
        raise TypeError(
            f"activation must be a function of the sum and of {operands} operands, written with arithmetic, "
            f"comparisons and hotloop.kernels.math, but {getattr(formula, '__name__', formula)} failed: {error}"
        ) from error


class Vjp(NamedTuple):
    """The backward formula of an epilogue. Its inputs are dy, then y or z if it reads one, and then the operands."""

    source: str
    reads: str  # "y", "z" or ""
    results: int
    places: tuple[int | None, ...]  # for each gradient, the result that holds it; or None if it is dy itself


@remembered
def vjp(formula: Callable[..., Any], operands: int, wanted: tuple[int, ...], has_y: bool) -> Vjp:
    """The gradients for the `wanted` arguments of the formula, of which z is number 0. Equal ones share a result.

    They are computed without z if they can be, since z takes the whole product again.
    """
    dy, z, *others = tracing.arguments(2 + operands)
    y = tracing.real(formula(z, *others))
    gradients = tracing.vjp([y], [dy], [(z, *others)[index] for index in wanted])
    results = {gradient.serial: gradient for gradient in gradients if gradient is not dy}

    def needs_z(*known: int) -> bool:
        return any(value is z for value in tracing.ancestors(results.values(), known))

    reads = "" if not needs_z() else "y" if has_y and not needs_z(y.serial) else "z"
    inputs = [dy, *{"": [], "y": [y], "z": [z]}[reads], *others]
    source = tracing.source([*results.values()], {value.serial: f"v[{i}]" for i, value in enumerate(inputs)})
    places = [None if gradient is dy else [*results].index(gradient.serial) for gradient in gradients]
    return Vjp(source, reads, len(results), tuple(places))
