"""Softmax."""

from collections.abc import Sequence

from hotloop.kernels import cuda
from hotloop.kernels.core import checks, devices, layout, shortcuts
from hotloop.kernels.core.checks import Array, Tensor
from hotloop.kernels.cpu import softmax as cpu

from .activation import InputGradient


def axis_last(name: str, x: Array, axis: int) -> layout.Order:
    """The order in which `x` is a matrix with a row for each distribution."""
    if x.ndim == 0 or checks.integer("axis", axis, -x.ndim) >= x.ndim:
        raise ValueError(f"{name} must have an axis {axis}, got shape {x.shape}")
    if x.shape[axis] == 0:
        raise ValueError(f"{name} must have at least one class on axis {axis}, got shape {x.shape}")
    axis %= x.ndim
    return (*range(axis), *range(axis + 1, x.ndim), axis)


def row_plan(x: Array, order: layout.Order, scratch_bytes: int = 0) -> cpu.Plan:
    classes = x.shape[order[-1]]
    return cpu.plan(x.itemsize, x.size // classes, classes, scratch_bytes)


@shortcuts.quick
def softmax(x: Tensor, *, axis: int = -1, out: Tensor | None = None) -> Array:
    """`exp(x) / sum(exp(x))` along `axis`, without overflow."""
    x = checks.real("x", x)
    order = axis_last("x", x, axis)
    out = checks.output(out, x, x.shape, x=x)
    y, plan = layout.workplace(out, x.shape, x, order), row_plan(x, order)
    if devices.on_gpu(x):
        cuda.normalization.softmax(layout.dense(x, order), y, order)
    else:
        cpu.softmax.launch(x.dtype, plan.schedule, plan, layout.dense(x, order), y)
    return layout.deliver(y, out, order=layout.order_of(x))


@shortcuts.quick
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
    y = checks.real("y", y)
    order = axis_last("y", y, axis)
    dy = checks.real("dy", dy, y, y.shape)
    (given,) = checks.gradient_outputs(needs, out, accumulate, y, {"dx": y.shape}, dy=dy, y=y)
    if not needs[0]:
        return InputGradient(None)
    dx, plan = layout.workplace(given, y.shape, y, order, accumulate), row_plan(y, order)
    arrays = layout.dense(dy, order), layout.dense(y, order), dx
    if devices.on_gpu(y):
        cuda.normalization.softmax_backward(*arrays, order)
    else:
        cpu.softmax_backward.launch(y.dtype, plan.schedule, plan, *arrays)
    return InputGradient(layout.deliver(dx, given, accumulate, layout.order_of(y)))
