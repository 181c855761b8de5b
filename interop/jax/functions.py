"""The kernels as differentiable functions of JAX's arrays. Arguments are as in `hotloop.kernels`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from hotloop import kernels
from hotloop.kernels.core import checks, geometry
from hotloop.kernels.core.checks import Shape
from hotloop.kernels.core.geometry import Padding, PerAxis
from hotloop.kernels.ops import conv as ops_conv
from hotloop.kernels.ops import loss

from .. import recurrence
from ..needs import wanted
from . import ffi


class _Kernel(NamedTuple):
    """`forward(results, *arrays, *options)`, and `backward(gradients, *upstream, *kept, *arrays, *options)`."""

    shapes: Callable[[bool], list[Shape]]  # of the results; in training, what is kept comes after them
    forward: ffi.Run
    backward: ffi.Run
    options: tuple[Any, ...]


def _results(kernel: _Kernel, arrays: tuple[Any, ...], training: bool) -> list[Any]:
    shapes = [jax.ShapeDtypeStruct(shape, arrays[0].dtype) for shape in kernel.shapes(training)]
    return ffi.call(kernel.forward, shapes, arrays, *kernel.options)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply(kernel: _Kernel, *arrays: Any) -> list[Any]:
    return _results(kernel, arrays, False)


def _forward(kernel: _Kernel, *primals: Any) -> tuple[list[Any], Any]:
    arrays, count = tuple(None if own is None else own.value for own in primals), len(kernel.shapes(False))
    made = _results(kernel, arrays, True)
    needs = [() if own is not None and own.perturbed else None for own in primals]  # as structure, which stays static
    return made[:count], (made[count:], arrays, needs)


def _backward(kernel: _Kernel, residuals: Any, upstream: list[Any]) -> tuple[Any, ...]:
    kept, arrays, needs = residuals
    given = [jnp.zeros(own.shape, own.dtype) if isinstance(own, SymbolicZero) else own for own in upstream]
    like = [None if needed is None else own for own, needed in zip(arrays, needs, strict=True)]
    return tuple(ffi.call(kernel.backward, like, [*given, *kept, *arrays], *kernel.options))


_apply.defvjp(_forward, _backward, symbolic_zeros=True)


def _reals(**given: Any) -> list[Any]:
    """As JAX's arrays, of one dtype."""
    arrays = [None if own is None else jnp.asarray(own) for own in given.values()]
    like = None
    for name, array in zip(given, arrays, strict=True):
        if array is not None:
            like = checks.real(name, np.empty(0, array.dtype), like)
    return arrays


def _outline(array: Any) -> Any:
    """Something of its shape and dtype, for the kernels' own checks."""
    return None if array is None else np.broadcast_to(np.zeros((), array.dtype), array.shape)


# Convolution.


def _logical(channels_last: bool, images: list[Any], weights: list[Any]) -> list[Any]:
    """Views with the kernels' order of axes."""
    if channels_last:
        images = [own if own is None else own.transpose(0, -1, *range(1, own.ndim - 1)) for own in images]
        weights = [own if own is None else own.transpose(-1, -2, *range(own.ndim - 2)) for own in weights]
    return [*images, *weights]


def _conv(out: list[Any], x: Any, w: Any, bias: Any, channels_last: bool, options: dict[str, Any]) -> None:
    y, x, w = _logical(channels_last, [out[0], x], [w])
    kernels.conv(x, w, bias, **options, out=y)


def _conv_backward(out: list[Any], dy: Any, x: Any, w: Any, _: Any, channels_last: bool, options: Any) -> None:
    dy, x, dx, w, dw = _logical(channels_last, [dy, x, out[0]], [w, out[1]])
    kernels.conv_backward(dy, x, w, **options, **wanted([dx, dw, out[2]]))


def conv(
    x: Any, w: Any, bias: Any = None, *, stride: PerAxis = 1, padding: Padding = 0, dilation: PerAxis = 1,
    groups: int = 1, channels_last: bool = False,
) -> jax.Array:  # fmt: skip
    """For x (N, C, *spatial) and w (K, C/groups, *kernel). Or, faster, with `channels_last` as in Flax: for
    x (N, *spatial, C) and w (*kernel, C/groups, K)."""
    x, w, bias = _reals(x=x, w=w, bias=bias)
    last = checks.flag("channels_last", channels_last) and min(x.ndim, w.ndim) > 2
    image, weights = _logical(last, [_outline(x)], [_outline(w)])
    g = ops_conv.geometry_of(geometry.images(image), weights, stride, padding, dilation, groups, "auto")
    checks.vector("bias", _outline(bias), image, g.filters)
    _, _, strides, dilations, before, after, sizes = zip(*g.axes, strict=True)
    options = {
        "stride": strides,
        "padding": [*zip(before, after, strict=True)],
        "dilation": dilations,
        "groups": g.groups,
    }
    shape = (g.batch, *sizes, g.filters) if last else g.y_shape
    return _apply(_Kernel(lambda _: [shape], _conv, _conv_backward, (last, options)), x, w, bias)[0]


# Huber's loss.


def _huber(out: list[Any], a: Any, y: Any, weights: Any, options: dict[str, Any]) -> None:
    kernels.huber_loss(a, y, weights, **options, out=out[0])


def _huber_backward(out: list[Any], dloss: Any, a: Any, y: Any, weights: Any, options: dict[str, Any]) -> None:
    kernels.huber_loss_backward(a, y, weights, dloss=dloss, **options, **wanted(out))


def huber_loss(
    predictions: Any, labels: Any, weights: Any = None, *, delta: float = 1.0,
    reduction: str = "mean_by_nonzero_weight_count",
) -> jax.Array:  # fmt: skip
    if isinstance(weights, int | float):
        weights = jnp.asarray(weights, jnp.result_type(predictions))
    arrays, choice = (
        _reals(predictions=predictions, labels=labels, weights=weights),
        loss.choose("huber", {"delta": delta}),
    )
    a, y, w = map(_outline, arrays)
    loss.checked_operands(choice, a, y, w, reduction)
    options, shape = {"delta": choice.option, "reduction": reduction}, a.shape if reduction == "none" else ()
    return _apply(_Kernel(lambda _: [shape], _huber, _huber_backward, (options,)), *arrays)[0]


# Recurrent layers.


def _recurrent(out: list[Any], *args: Any) -> None:
    given: Any = [*out, None][:4], *args, len(out) > 3
    recurrence.forward(*given)


def _recurrent_backward(out: list[Any], *args: Any) -> None:
    *upstream, saved, x, w_ih, w_hh, params, _, _, mask, cell, reverse = args
    recurrence.backward(out[:6], upstream, saved, x, w_ih, w_hh, params, mask, cell, reverse)


def _scan(
    cell: str, x: Any, w_ih: Any, w_hh: Any, rows: list[tuple[Any, int]], h0: Any, state0: Any, mask: Any, reverse: bool
) -> list[Any]:
    hidden = w_hh.shape[1]
    parts = [
        jnp.zeros((height, hidden), x.dtype) if own is None else own.reshape(height, hidden) for own, height in rows
    ]

    def shapes(training: bool) -> list[Shape]:
        return recurrence.result_shapes(cell, x.shape, hidden, x.dtype.itemsize, False, training)[: 3 + training]

    kernel = _Kernel(shapes, _recurrent, _recurrent_backward, (cell, checks.flag("reverse", reverse)))
    return _apply(kernel, x, w_ih, w_hh, jnp.concatenate(parts), h0, state0, mask)


def _mask(mask: Any) -> Any:
    return None if mask is None else jnp.asarray(mask) != 0


def lstm(
    x: Any, w_ih: Any, w_hh: Any, bias: Any = None, *, h0: Any = None, c0: Any = None, peephole: Any = None,
    mask: Any = None, reverse: bool = False,
) -> tuple[jax.Array, jax.Array, jax.Array]:  # fmt: skip
    """y, and the last h and c, for x (N, T, F)."""
    x, w_ih, w_hh, bias, h0, c0, peephole = _reals(
        x=x, w_ih=w_ih, w_hh=w_hh, bias=bias, h0=h0, c0=c0, peephole=peephole
    )
    shapes = {"bias": (bias, "G"), "h0": (h0, "NH"), "c0": (c0, "NH"), "peephole": (peephole, (3, "H"))}
    recurrence.check_shapes(4, x, w_ih, w_hh, **shapes, mask=(mask := _mask(mask), "NT"))
    cell, rows = ("lstm", [(bias, 4)]) if peephole is None else ("peephole lstm", [(bias, 4), (peephole, 3)])
    y, h, state = _scan(cell, x, w_ih, w_hh, rows, h0, None if c0 is None else c0[None], mask, reverse)
    return y, h, state[0]


def gru(
    x: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None, *, h0: Any = None, mask: Any = None,
    reverse: bool = False, reset_after: bool = True,
) -> tuple[jax.Array, jax.Array]:  # fmt: skip
    """y, and the last h, for x (N, T, F)."""
    x, w_ih, w_hh, b_ih, b_hh, h0 = _reals(x=x, w_ih=w_ih, w_hh=w_hh, b_ih=b_ih, b_hh=b_hh, h0=h0)
    shapes = {"b_ih": (b_ih, "G"), "b_hh": (b_hh, "G"), "h0": (h0, "NH")}
    recurrence.check_shapes(3, x, w_ih, w_hh, **shapes, mask=(mask := _mask(mask), "NT"))
    cell = "gru" if checks.flag("reset_after", reset_after) else "gru that resets first"
    y, h, _ = _scan(cell, x, w_ih, w_hh, [(b_ih, 3), (b_hh, 3)], h0, None, mask, reverse)
    return y, h
