"""XLA's general convolution as one of the kernels' three passes.

JAX writes a convolution and both of its gradients as `conv_general_dilated`. The data gradient, like a transposed
convolution, has a dilated left operand. The weight gradient exchanges the batch and the channels, and slides one
whole image over another. Each would be slow as a forward pass, so each is recognised and given its own.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hotloop import kernels
from hotloop.kernels.core import geometry
from hotloop.kernels.core.checks import Shape

from . import ffi

FORWARD, TRANSPOSED, WEIGHT_GRADIENT = "forward", "transposed", "weight gradient"


class Operand(NamedTuple):
    """An array or its shape, and where it has the batch or the filters, the channels, and each spatial axis."""

    array: Any
    axes: Shape

    @property
    def shape(self) -> Shape:
        return tuple(self.array.shape[axis] for axis in self.axes)

    @property
    def sizes(self) -> Shape:
        return self.shape[2:]

    def exchanged(self) -> "Operand":
        """The same array, with the roles of the first two axes exchanged."""
        return Operand(self.array, (self.axes[1], self.axes[0], *self.axes[2:]))

    def resized(self, shape: Shape) -> "Operand":
        """A stand-in for an array of this shape, with the same order of axes."""
        lengths = [length for _, length in sorted(zip(self.axes, shape, strict=True))]
        return Operand(jax.ShapeDtypeStruct(lengths, self.array.dtype), self.axes)

    def regrouped(self, groups: int) -> "Operand":
        """From (groups * A, B, ...) to (A, groups * B, ...)."""
        if groups == 1:
            return self
        (first, second, *sizes), (source, dest) = self.shape, self.axes[:2]
        split = self.array.reshape(*self.array.shape[:source], groups, -1, *self.array.shape[source + 1 :])
        shape = self.resized((first // groups, second * groups, *sizes)).array.shape
        return Operand(jnp.moveaxis(split, source, dest).reshape(shape), self.axes)

    def flipped(self) -> "Operand":
        return Operand(lax.rev(self.array, self.axes[2:]), self.axes)

    def padded(self, widths: Sequence[tuple[int, int, int]]) -> "Operand":
        """With zeros before, after and between the elements of each spatial axis. A negative width crops."""
        if not any(map(any, widths)):
            return self
        by_axis = dict(zip(self.axes[2:], widths, strict=True))
        config = [by_axis.get(axis, (0, 0, 0)) for axis in range(len(self.axes))]
        return Operand(lax.pad(self.array, np.zeros((), self.array.dtype), config), self.axes)


def _add_steps(operands: Sequence[Any], results: Sequence[Any], kind: str, axes: Any, **options: Any) -> None:
    x, other, out = (view.transpose(order) for view, order in zip([*operands, *results], axes, strict=True))
    if kind == WEIGHT_GRADIENT:
        w = x.strided(out.shape, (0,) * x.ndim)  # of which only the shape is read
        kernels.conv_backward(other, x, w, needs=(False, True, False), out=(None, out, None), **options)
    else:
        (kernels.conv if kind == FORWARD else kernels.conv_transpose)(x, other, out=out, **options)


def _call(kind: str, x: Operand, other: Operand, out: Operand, algorithm: str, **options: Any) -> Operand:
    if algorithm == "winograd":  # a derivative may have a window that this algorithm cannot take
        taps = (out if kind == WEIGHT_GRADIENT else other).sizes
        axes = geometry.slides(taps, taps, options["stride"], "same", options["dilation"])
        algorithm = algorithm if math.prod(taps[:-1]) > 1 and geometry.winograd_is_possible(axes) else "auto"
    options |= {"kind": kind, "axes": [x.axes, other.axes, out.axes], "algorithm": algorithm}
    return Operand(ffi.call(_add_steps, [x.array, other.array], [out.array], options)[0], out.axes)


def _slide(
    kind: str, x: Operand, other: Operand, out: Operand, stride: Shape, dilation: Shape, befores: Sequence[int],
    **options: Any,
) -> Operand:  # fmt: skip
    """A forward pass or a weight gradient. Where the kernels cannot skip a part of x, it is cropped first."""
    w, y = (other, out) if kind == FORWARD else (out, other)
    crops, padding = [], []
    for size, taps, outputs, step, gap, before in zip(
        x.sizes, w.sizes, y.sizes, stride, dilation, befores, strict=True
    ):
        after = (outputs - 1) * step + (taps - 1) * gap + 1 - size - before
        fits = before >= 0 and after > -step
        crops.append((0, 0, 0) if fits else (before, after, 0))
        padding.append((before, max(after, 0)) if fits else (0, 0))
    return _call(kind, x.padded(crops), other, out, stride=stride, dilation=dilation, padding=padding, **options)


class General(NamedTuple):
    """A `conv_general_dilated`, with its options under the kernels' names."""

    lhs: Operand
    rhs: Operand
    out: Operand
    stride: Shape
    befores: Shape  # the padding before each axis; that after it follows from the result's size
    lhs_dilation: Shape
    dilation: Shape
    groups: int
    batch_groups: int

    @classmethod
    def of(cls, lhs: Any, rhs: Any, out: Any, parameters: dict[str, Any]) -> "General":
        """From the primitive's operands, the shape of its result, and its parameters."""
        operands = map(Operand, (lhs, rhs, out), (tuple(map(int, axes)) for axes in parameters["dimension_numbers"]))
        stride, lhs_dilation, dilation = (
            tuple(map(int, parameters[name])) for name in ("window_strides", "lhs_dilation", "rhs_dilation")
        )
        befores = tuple(int(before) for before, _ in parameters["padding"])
        groups = int(parameters["feature_group_count"]), int(parameters["batch_group_count"])
        return cls(*operands, stride, befores, lhs_dilation, dilation, *groups)  # type: ignore[arg-type, call-arg]

    @property
    def kind(self) -> str:
        """The pass that suits it. Any pass that can express it would give the same result."""
        taps, outputs = math.prod(self.rhs.sizes), math.prod(self.out.sizes)
        # Hardly any layout has the channels before the batch, unless JAX has exchanged them for a weight gradient.
        if self.batch_groups > 1 or (self.lhs.axes[1] < self.lhs.axes[0] and 16 * taps >= outputs):
            return WEIGHT_GRADIENT
        return TRANSPOSED if math.prod(self.lhs_dilation) > 1 and math.prod(self.stride) == 1 else FORWARD

    def result(self, algorithm: str) -> Any:
        """The result, from one call of a kernel."""
        if self.kind == TRANSPOSED:
            return self._transposed(algorithm).array
        if self.kind == WEIGHT_GRADIENT and max(self.lhs_dilation) > 1 and max(self.dilation) == 1:
            return self._transposed_weight_gradient(algorithm).array
        lhs = self.lhs.padded([(0, 0, gap - 1) for gap in self.lhs_dilation])
        options: Any = {"befores": self.befores, "groups": self.groups * self.batch_groups, "algorithm": algorithm}
        if self.kind == FORWARD:
            return _slide(FORWARD, lhs, self.rhs, self.out, self.stride, self.dilation, **options).array
        x, dy, dw = lhs.exchanged().regrouped(self.groups), self.rhs.exchanged(), self.out.exchanged()
        return _slide(WEIGHT_GRADIENT, x, dy, dw, self.dilation, self.stride, **options).array

    def _transposed(self, algorithm: str) -> Operand:
        """The result as a transposed convolution, with zeros round it where the padding is wider than the window."""
        padding, extras, margins, sizes = [], [], [], []
        for size, taps, outputs, step, gap, lead in zip(
            self.lhs.sizes, self.rhs.sizes, self.out.sizes, self.lhs_dilation, self.dilation, self.befores, strict=True
        ):
            before = (taps - 1) * gap - lead
            after = (size - 1) * step + lead + 1 - outputs
            extras.append(min(max(-after, 0), step - 1))
            padding.append((max(before, 0), max(after, 0)))
            margins.append((max(-before, 0), max(-after, 0) - extras[-1], 0))
            sizes.append(outputs - sum(margins[-1]))
        if min(sizes) < 1:  # the windows read only padding
            return Operand(jnp.zeros(self.out.array.shape, self.out.array.dtype), self.out.axes)
        w, y = self.rhs.flipped().regrouped(self.groups).exchanged(), self.out.resized((*self.out.shape[:2], *sizes))
        options = {"stride": self.lhs_dilation, "dilation": self.dilation, "groups": self.groups}
        return _call(TRANSPOSED, self.lhs, w, y, algorithm, padding=padding, output_padding=extras, **options).padded(
            margins
        )

    def _transposed_weight_gradient(self, algorithm: str) -> Operand:
        """The weight gradient of a transposed convolution: that of its transpose, whose x and dy are its dy and x."""
        groups, (channels, filters, *taps) = self.groups * self.batch_groups, self.out.shape
        befores = [(count - 1) * gap - lead for count, gap, lead in zip(taps, self.stride, self.befores, strict=True)]
        x, dy = self.rhs.exchanged(), self.lhs.exchanged().regrouped(self.groups)
        dw = self.out.resized((groups * channels, filters // groups, *taps))
        options: Any = {"groups": groups, "algorithm": algorithm}
        dw = _slide(WEIGHT_GRADIENT, x, dy, dw, self.lhs_dilation, self.stride, befores, **options)
        return dw.regrouped(groups).flipped()
