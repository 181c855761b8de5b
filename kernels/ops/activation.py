"""Element-wise activations."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hotloop.kernels.core import checks, dtypes, layout
from hotloop.kernels.core.checks import ActivationLike, Array, Tensor
from hotloop.kernels.formulas.activations import NAMED, NAMES, Activation, checked_activation

from . import mapping
from .dispatch import planned

ACTIVATIONS = NAMES


class InputGradient(NamedTuple):
    dx: Array | None


@planned()
def activate(x: Tensor, activation: ActivationLike, *, out: Tensor | None = None) -> Array:
    """Apply one of `ACTIVATIONS`, or a function written with `kernels.math`, to each element of `x`.

    `out` may be `x` itself.
    """
    x, function = checks.real("x", x, halves=True), checked_activation(activation)
    if (out := checks.output(out, x, x.shape)) is not None:
        checks.apart("out", out, {"x": x}, may_coincide=True)
    if function is None:
        return layout.copy(x, layout.empty(x.shape, x, layout.order_of(x)) if out is None else out)
    return mapping.run(function.source, [x], out)


def activation_vjp(
    function: Activation, dy: Array, y: Array | None, get_input: Callable[[], Array], out: Array | None = None
) -> Array:
    """The gradient at an activation's input, computed from its output `y` if possible, or else from `get_input()`.

    Unless `out` is given, it has the dtype of the one that is used. A `y` that was rounded to 16 bits serves only relu.
    """
    from_output = y is not None and function.from_output and (y.dtype not in dtypes.HALVES or function is NAMED["relu"])
    return mapping.run(function.gradient_sources[from_output], [y if from_output else get_input(), dy], out)


@planned()
def activate_backward(
    dy: Tensor,
    x: Tensor,
    activation: ActivationLike,
    *,
    y: Tensor | None = None,
    needs: Sequence[bool] = (True,),
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> InputGradient:
    """The gradient of `activate`. Giving its result `y` saves computing it again."""
    x, function = checks.real("x", x, halves=True), checked_activation(activation)
    dy = checks.real("dy", dy, x, x.shape)
    y = None if y is None else checks.real("y", y, x, x.shape)
    (dx,) = checks.gradient_outputs(needs, out, accumulate, x, {"dx": x.shape}, dy=dy, x=x, y=y)
    if not needs[0]:
        return InputGradient(None)
    buffer = layout.output_buffer(dx, x.shape, x, layout.order_of(x), accumulate)
    if function is None:
        result = layout.copy(dy, buffer)
    else:
        result = activation_vjp(function, dy, y, lambda: x, buffer if accumulate else dx)
    return InputGradient(layout.write_back(result, dx, accumulate))
