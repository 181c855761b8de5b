"""Element-wise functions of several arrays: any formula, and PReLU."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hotloop.kernels.core import checks, layout
from hotloop.kernels.core.checks import Array, Shape, Tensor
from hotloop.kernels.formulas import tracing
from hotloop.kernels.formulas.captures import remembered
from hotloop.kernels.formulas.tracing import Real
from hotloop.kernels.math import where

from . import mapping
from .dispatch import planned
from .mapping import Formula


class PreluGradients(NamedTuple):
    dx: Array | None
    dweight: Array | None


@remembered
def check_formula(formula: Formula, count: int) -> bool:
    try:
        tracing.real(formula(*tracing.arguments(count)))
    except (AttributeError, TypeError) as error:
        raise TypeError(
            f"formula must be a function of {count} values that returns one, written with arithmetic, comparisons and "
            f"hotloop.kernels.math, but {getattr(formula, '__name__', formula)} failed: {error}"
        ) from error
    return True


def common_shape(shapes: Sequence[Shape]) -> Shape:
    """The shape to which these broadcast. Unlike NumPy's function, it takes symbolic sizes."""
    common = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, length in enumerate(shape, len(common) - len(shape)):
            if common[axis] == 1:
                common[axis] = length
            elif length != 1 and length != common[axis]:
                listed = ", ".join([str(tuple(shape)) for shape in shapes])
                raise ValueError(f"the operands must broadcast together, got shapes {listed}")
    return tuple(common)


def checked_operands(given: Sequence[Tensor | float]) -> tuple[dict[str, Any], Shape, Array]:
    """Check the operands. Returns them by name, the result's shape, and one array for its dtype and device."""
    named, like = {f"operands[{i}]": operand for i, operand in enumerate(given)}, None
    for name, operand in named.items():
        if not issubclass(checks.kind_of(operand), int | float):
            named[name] = like = checks.real(name, operand, like, halves=True)
    if like is None:
        raise TypeError(f"operands must include an array, got {tuple(given)!r}")
    return named, common_shape([getattr(operand, "shape", ()) for operand in named.values()]), like


@planned("operands")
def elementwise(formula: Formula, *operands: Tensor | float, out: Tensor | None = None) -> Array:
    """`formula(*operands)` for each element, in one pass. The operands are arrays or numbers, and broadcast.

    The formula is written with arithmetic, comparisons and `kernels.math`. A number among the operands may change from
    call to call at no cost, whereas each new constant inside the formula is compiled.
    """
    arrays, shape, like = checked_operands(operands)
    check_formula(formula, len(arrays))
    out = checks.output(out, like, shape, **arrays)
    return mapping.evaluate(formula, *arrays.values(), out=out)


def _gradients(
    formula: Formula, dy: Array, arrays: dict[str, Array], operands: Sequence[Array],
    needs: Sequence[bool], out: Sequence[Tensor | None] | None, accumulate: bool,
) -> list[Array | None]:  # fmt: skip
    """Check the outputs and compute the gradients of `arrays`. `operands` are the same, reshaped to broadcast."""
    shapes = {f"d{name}": getattr(a, "shape", ()) for name, a in arrays.items()}
    outs = checks.gradient_outputs(needs, out, accumulate, dy, shapes, dy=dy, **arrays)
    adds = [accumulate and given is not None for given in outs]
    found = zip(mapping.gradients(formula, dy, operands, needs, adds), shapes.values(), strict=True)
    return layout.write_back_gradients(needs, [d if d is None else d.reshape(n) for d, n in found], outs, accumulate)


@planned("operands")
def elementwise_backward(
    dy: Tensor,
    formula: Formula,
    *operands: Tensor | float,
    needs: Sequence[bool] | None = None,
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> tuple[Array | None, ...]:
    """The gradient of `elementwise` for each operand, summed over the axes along which that was broadcast."""
    arrays, shape, like = checked_operands(operands)
    check_formula(formula, len(arrays))
    needs = [True] * len(arrays) if needs is None else needs
    return tuple(
        _gradients(formula, checks.real("dy", dy, like, shape), arrays, list(arrays.values()), needs, out, accumulate)
    )


def leaky(x: Real, slope: Real) -> Real:
    return where(x > 0, x, slope * x)


def _prelu_operands(x: Tensor, weight: Tensor) -> tuple[Array, Array, Array]:
    """Check x and the weight. Returns both, and the weight reshaped to broadcast against x."""
    x = checks.real("x", x, halves=True)
    weight = checks.real("weight", weight, x)
    slopes = weight.reshape(-1, *[1] * (x.ndim - 2)) if weight.ndim == 1 else weight
    if slopes.ndim != x.ndim - 1 or any(n not in (1, size) for n, size in zip(slopes.shape, x.shape[1:], strict=True)):
        raise ValueError(
            f"weight must have shape (C,), or that of one example with any axes set to 1, for x (N, C, ...) of shape "
            f"{x.shape}; got {weight.shape}"
        )
    return x, weight, slopes


@planned()
def prelu(x: Tensor, weight: Tensor, *, out: Tensor | None = None) -> Array:
    """`x` where it is positive, and `weight * x` elsewhere (He et al., arXiv:1502.01852), for x (N, C, ...).

    `weight` is (C,) or (1,), or is shaped like one example with any axes set to 1.
    """
    x, weight, slopes = _prelu_operands(x, weight)
    return mapping.evaluate(leaky, x, slopes, out=checks.output(out, x, x.shape, x=x, weight=weight))


@planned()
def prelu_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    *,
    needs: Sequence[bool] = (True, True),
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> PreluGradients:
    """The gradients of `prelu`."""
    x, weight, slopes = _prelu_operands(x, weight)
    arrays = {"x": x, "weight": weight}
    return PreluGradients(
        *_gradients(leaky, checks.real("dy", dy, x, x.shape), arrays, (x, slopes), needs, out, accumulate)
    )
