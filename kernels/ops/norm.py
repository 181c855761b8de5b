"""Normalisation within an example: layer norm, RMS norm, group norm and local response normalisation."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hotloop.kernels.core import checks, dtypes, layout, pixels
from hotloop.kernels.core.checks import ActivationLike, Array, Tensor
from hotloop.kernels.core.problems import ResponseWindow
from hotloop.kernels.core.views import backend_of
from hotloop.kernels.formulas import norms, rows
from hotloop.kernels.formulas.activations import checked_activation

from .activation import InputGradient
from .batch_norm import BatchNormGradients, parameters_like, with_channels, write_back_norm_gradients
from .dispatch import planned


class RmsNormGradients(NamedTuple):
    dx: Array | None
    dweight: Array | None


_STANDARD = norms.standard_norm, norms.standard_norm_backward
_MASKED = norms.masked_norm, norms.masked_norm_backward
_RMS = norms.rms_norm, norms.rms_norm_backward


class _Norm:
    """The checked arguments of a norm, and its two passes. Without `groups`, its rows lie along the last axis.

    `vectors` are the weight and, unless the `formulas` are those of RMS norm, the bias.
    """

    def __init__(
        self, formulas: Sequence[Callable[..., rows.Results]], x: Tensor, groups: int | None, eps: float | None,
        activation: ActivationLike, *masks: Array, **vectors: Tensor | None,
    ) -> None:  # fmt: skip
        self._four_axes: Callable[[Array], Array]
        if groups is None:
            x = checks.real("x", x, halves=True)
            if x.ndim == 0 or x.shape[-1] == 0:
                raise ValueError(f"x must have at least one value on its last axis, got shape {x.shape}")
            self._order = layout.last_axis_fastest(x)
            self._width, self._four_axes = x.shape[-1], functools.partial(rows.matrix, order=self._order)
        else:
            x = with_channels(x)
            if x.shape[1] % groups:
                raise ValueError(f"groups must divide the {x.shape[1]} channels of x, got {groups}")
            self._order = layout.image_order(x)
            self._width, self._four_axes = x.shape[1], functools.partial(rows.grouped, groups=groups)
        self._formulas, self._x, self._groups, self._masks = formulas, x, groups or 1, masks
        if eps is None and formulas is _RMS:
            eps = float(np.finfo(dtypes.widened(x.dtype)).eps)
        self._eps = checks.number("eps", eps, 0)
        self._like = like = x if formulas is _RMS else parameters_like(x, **vectors)
        self._vectors = {name: checks.vector(name, vector, like, self._width) for name, vector in vectors.items()}
        self._activation = checked_activation(activation)

    def _run(self, formula: Callable[..., rows.Results], arrays: list[Array], result: Array | None) -> Array:
        inputs = [self._four_axes(pixels.dense_or_slice(array, self._order)) for array in (*arrays, *self._masks)]
        if self._formulas is _STANDARD:
            inputs.append(inputs[0][:, :, :1, :1])
        inputs += [
            rows.per_column(layout.wide_copy(v), default, self._groups)
            for v, default in zip(self._vectors.values(), (1.0, 0.0), strict=False)
        ]
        results = [None if result is None else self._four_axes(result)]
        return backend_of(self._x).rows.run(rows.traced(formula, self._activation), [*inputs, self._eps], results)

    def forward(self, out: Tensor | None) -> Array:
        x = self._x
        out = checks.output(out, x, x.shape, x=x, **self._vectors)
        y = pixels.dense_or_slice_buffer(out, x.shape, x, self._order)
        self._run(self._formulas[0], [x], y)
        return layout.write_back(y, out)

    def backward(
        self, dy: Tensor, needs: Sequence[bool], out: Sequence[Tensor | None] | None, accumulate: bool
    ) -> list[Array | None]:
        x, dy = self._x, checks.real("dy", dy, self._x, self._x.shape)
        shapes = {"dx": x.shape} | {f"d{name}": (self._width,) for name in self._vectors}
        likes = [x] + [self._like] * len(self._vectors)
        outs = checks.gradient_outputs(needs, out, accumulate, likes, shapes, dy=dy, x=x, **self._vectors)
        dx = pixels.dense_or_slice_buffer(outs[0], x.shape, x, self._order, accumulate) if needs[0] else None
        sums = self._run(self._formulas[1], [x, dy], dx)
        return write_back_norm_gradients(needs, dx, [*sums], outs, self._like, accumulate)


@planned()
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    activation: ActivationLike = None,
    out: Tensor | None = None,
) -> Array:
    """`activation((x - mean) / sqrt(var + eps) * weight + bias)` along the last axis.

    The variance is the biased one, and 0 / 0 is 0.
    """
    return _Norm(_STANDARD, x, None, eps, activation, weight=weight, bias=bias).forward(out)


@planned()
def layer_norm_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    activation: ActivationLike = None,
    needs: Sequence[bool] = (True, True, True),
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> BatchNormGradients:
    """The gradients of `layer_norm` for x, the weight and the bias. `bias` matters only with an activation."""
    norm = _Norm(_STANDARD, x, None, eps, activation, weight=weight, bias=bias)
    return BatchNormGradients(*norm.backward(dy, needs, out, accumulate))


@planned()
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float | None = None,
    activation: ActivationLike = None,
    out: Tensor | None = None,
) -> Array:
    """`activation(x / sqrt(mean(x**2) + eps) * weight)` along the last axis (Zhang and Sennrich, arXiv:1910.07467).

    Unless it is given, `eps` is the machine epsilon of the dtype, or of float32 for 16 bits. 0 / 0 is 0.
    """
    return _Norm(_RMS, x, None, eps, activation, weight=weight).forward(out)


@planned()
def rms_norm_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float | None = None,
    activation: ActivationLike = None,
    needs: Sequence[bool] = (True, True),
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> RmsNormGradients:
    """The gradients of `rms_norm` for x and the weight."""
    return RmsNormGradients(*_Norm(_RMS, x, None, eps, activation, weight=weight).backward(dy, needs, out, accumulate))


@planned()
def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    activation: ActivationLike = None,
    out: Tensor | None = None,
) -> Array:
    """`activation((x - mean) / sqrt(var + eps) * weight + bias)` for x (N, C, ...) (Wu and He, arXiv:1803.08494).

    Each example has a mean and a biased variance for each of `groups` equal runs of channels, so `groups == C` is
    instance norm. The weight and the bias have a value for each channel. 0 / 0 is 0.
    """
    norm = _Norm(_STANDARD, x, checks.integer("groups", groups, 1), eps, activation, weight=weight, bias=bias)
    return norm.forward(out)


@planned()
def group_norm_backward(
    dy: Tensor,
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    activation: ActivationLike = None,
    needs: Sequence[bool] = (True, True, True),
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> BatchNormGradients:
    """The gradients of `group_norm` for x, the weight and the bias. `bias` matters only with an activation."""
    norm = _Norm(_STANDARD, x, checks.integer("groups", groups, 1), eps, activation, weight=weight, bias=bias)
    return BatchNormGradients(*norm.backward(dy, needs, out, accumulate))


@planned()
def masked_group_norm(
    x: Tensor, present: Tensor, groups: int, weight: Tensor, bias: Tensor, *, eps: float, activation: ActivationLike
) -> Array:
    """`group_norm` of the elements where `present`, which is like x, is 1. It is 0 elsewhere, and so is the result."""
    return _Norm(_MASKED, x, groups, eps, activation, present, weight=weight, bias=bias).forward(None)


@planned()
def masked_group_norm_backward(
    dy: Tensor, x: Tensor, present: Tensor, groups: int, weight: Tensor, bias: Tensor, *, eps: float,
    activation: ActivationLike, needs: Sequence[bool], out: Sequence[Tensor | None],
) -> BatchNormGradients:  # fmt: skip
    norm = _Norm(_MASKED, x, groups, eps, activation, present, weight=weight, bias=bias)
    return BatchNormGradients(*norm.backward(dy, needs, out, False))


def _window(x: Array, size: int, alpha: float, beta: float, k: float) -> ResponseWindow:
    size, others = checks.integer("size", size, 1), x.shape[1] - 1
    factors = checks.positive("k", k), checks.number("alpha", alpha, 0) / size, checks.number("beta", beta, 0)
    return ResponseWindow(min(size // 2, others), min((size - 1) // 2, others), *factors)


@planned()
def local_response_norm(
    x: Tensor, size: int, *, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0, out: Tensor | None = None
) -> Array:
    """`x / (k + alpha / size * s)**beta` for x (N, C, ...), where s sums the squares of `size` nearby channels."""
    x = with_channels(x)
    window, order = _window(x, size, alpha, beta, k), layout.channels_last(x.ndim)
    out = checks.output(out, x, x.shape, x=x)
    y = layout.output_buffer(out, x.shape, x, order)
    backend_of(x).response_norm.response_norm(window, None, layout.dense(x, order), y)
    return layout.write_back(y, out, order=layout.image_order(x))


@planned()
def local_response_norm_backward(
    dy: Tensor,
    x: Tensor,
    size: int,
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    needs: Sequence[bool] = (True,),
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> InputGradient:
    """The gradient of `local_response_norm`."""
    x = with_channels(x)
    window, order = _window(x, size, alpha, beta, k), layout.channels_last(x.ndim)
    dy = checks.real("dy", dy, x, x.shape)
    (given,) = checks.gradient_outputs(needs, out, accumulate, x, {"dx": x.shape}, dy=dy, x=x)
    if not needs[0]:
        return InputGradient(None)
    dx, inputs = layout.output_buffer(given, x.shape, x, order, accumulate), (layout.dense(v, order) for v in (dy, x))
    backend_of(x).response_norm.response_norm(window, *inputs, dx)
    return InputGradient(layout.write_back(dx, given, accumulate, layout.image_order(x)))
