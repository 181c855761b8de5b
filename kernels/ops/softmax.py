"""Softmax."""

from collections.abc import Sequence

from hotloop.kernels.core import checks, layout
from hotloop.kernels.core.checks import Array, Tensor
from hotloop.kernels.core.views import backend_of
from hotloop.kernels.formulas import norms
from hotloop.kernels.formulas.rows import matrix, traced

from .activation import InputGradient
from .dispatch import planned


def axis_last(name: str, x: Array, axis: int) -> layout.Order:
    """The order in which `x` is a matrix with a row for each distribution."""
    if x.ndim == 0 or checks.integer("axis", axis, -x.ndim) >= x.ndim:
        raise ValueError(f"{name} must have an axis {axis}, got shape {x.shape}")
    if x.shape[axis] == 0:
        raise ValueError(f"{name} must have at least one class on axis {axis}, got shape {x.shape}")
    axis %= x.ndim
    return (*range(axis), *range(axis + 1, x.ndim), axis)


@planned()
def softmax(x: Tensor, *, axis: int = -1, out: Tensor | None = None) -> Array:
    """`exp(x) / sum(exp(x))` along `axis`, without overflow."""
    x = checks.real("x", x, halves=True)
    order = axis_last("x", x, axis)
    out = checks.output(out, x, x.shape, x=x)
    y = layout.output_buffer(out, x.shape, x, order)
    backend_of(x).rows.run(traced(norms.softmax), [matrix(layout.dense(x, order), order)], [matrix(y, order)])
    return layout.write_back(y, out, order=layout.order_of(x))


@planned()
def softmax_backward(
    dy: Tensor,
    y: Tensor,
    *,
    axis: int = -1,
    needs: Sequence[bool] = (True,),
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> InputGradient:
    """The gradient of `softmax`, from its result `y`."""
    y = checks.real("y", y, halves=True)
    order = axis_last("y", y, axis)
    dy = checks.real("dy", dy, y, y.shape)
    (given,) = checks.gradient_outputs(needs, out, accumulate, y, {"dx": y.shape}, dy=dy, y=y)
    if not needs[0]:
        return InputGradient(None)
    dx = layout.output_buffer(given, y.shape, y, order, accumulate)
    inputs = [matrix(layout.dense(array, order), order) for array in (y, dy)]
    backend_of(y).rows.run(traced(norms.softmax_backward), inputs, [matrix(dx, order)])
    return InputGradient(layout.write_back(dx, given, accumulate, layout.order_of(y)))
