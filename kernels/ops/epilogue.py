"""The `activation` and `operands` of `matmul` and of the convolutions: their checks, and their gradients."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from hotloop.kernels.core import checks, dtypes, layout
from hotloop.kernels.core.checks import Array, Shape, Tensor
from hotloop.kernels.core.views import as_array, backend_of
from hotloop.kernels.formulas import epilogue as formulas
from hotloop.kernels.formulas.activations import checked_activation
from hotloop.kernels.formulas.epilogue import MOST_OPERANDS, Epilogue

from .activation import activation_vjp
from .sums import reduce_to

EpilogueLike: TypeAlias = str | Callable[..., Any] | None
Operands: TypeAlias = Sequence[Tensor | float]
G = TypeVar("G", bound=tuple[Any, ...])


class MixedOperands(tuple[Array, ...]):
    """A graph's `operands`. Unlike a user's, each may be float32 or have 16 bits, whichever of these the result has."""


class Fusion(NamedTuple):
    """A checked `activation` with its `operands`, which are arrays in the shapes in which they were given."""

    activation: Any  # a formula if there are operands, and otherwise an `Activation`, or None for the identity
    operands: tuple[Array, ...]

    @property
    def named(self) -> dict[str, Array]:
        """The operands under the names that errors give them."""
        return {f"operands[{index}]": operand for index, operand in enumerate(self.operands)}

    @property
    def gradient_shapes(self) -> dict[str, Shape]:
        return {f"doperand{index}": operand.shape for index, operand in enumerate(self.operands)}

    def epilogue(self, shape: Shape) -> Epilogue | None:
        """What a back end is given, for a result of this shape."""
        if not self.operands:
            return None if self.activation is None else Epilogue(self.activation.source)
        source = formulas.formula_source(self.activation, len(self.operands))
        return Epilogue(source, tuple(np.broadcast_to(operand, shape) for operand in self.operands))

    def completed(self, needs: Sequence[bool]) -> Sequence[bool]:
        """A backward function's `needs`. If it has only the three usual flags, all operands' gradients are needed."""
        is_short = self.operands and isinstance(needs, tuple | list) and len(needs) == 3
        return (*needs, *[True] * len(self.operands)) if is_short else needs

    def gradient_arrays(self, needs: Sequence[bool], given: Sequence[Array | None]) -> list[Array | None]:
        """For each operand whose gradient is needed, the array that was given for it, or a new one like the operand."""
        return [
            layout.empty(operand.shape, operand, layout.order_of(operand)) if needed and array is None else array
            for operand, needed, array in zip(self.operands, needs, given, strict=True)
        ]

    def backward(
        self, dy: Array, y: Array | None, get_z: Callable[[], Array], order: layout.Order,
        gradients: Sequence[Array | None], adds: Sequence[bool],
    ) -> Array:  # fmt: skip
        """Set, or add to, the operands' `gradients` that are not None. Returns the gradient of the sums z.

        `get_z` computes the sums again, and is called only if the result `y` will not do. Temporaries get this `order`.
        For 16-bit arrays, `get_z` gives float32, and so is the result unless 16 bits hold it exactly.
        """
        if not self.operands:
            return dy if self.activation is None else activation_vjp(self.activation, dy, y, get_z)
        wanted = {1 + index: gradient for index, gradient in enumerate(gradients) if gradient is not None}
        is_narrow = dy.dtype in dtypes.HALVES
        vjp = formulas.vjp(self.activation, len(self.operands), (0, *wanted), y is not None and not is_narrow)
        dz_place, *places = vjp.places
        results = [layout.empty(dy.shape, layout.widened(dy), order) for _ in range(vjp.results)]
        for (number, gradient), place in zip(wanted.items(), places, strict=True):
            if place is not None and gradient.shape == dy.shape and not is_narrow:  # it is computed in its place
                results[place] = layout.output_buffer(gradient, dy.shape, dy, order, adds[number - 1])
        if results and dy.size:
            saved = [get_z()] if vjp.reads == "z" else [y] if vjp.reads == "y" else []
            backend_of(dy).elementwise.evaluate(vjp.source, [dy, *saved, *self.operands], [], results, order)
        for (number, gradient), place in zip(wanted.items(), places, strict=True):
            total = reduce_to(dy if place is None else results[place], gradient.shape)
            layout.write_back(total, gradient, adds[number - 1])
        return dy if dz_place is None else results[dz_place]


def _checked_operand(name: str, operand: Tensor | float, like: Array, shape: Shape, may_differ: bool) -> Array:
    is_real_scalar = isinstance(operand, np.generic) and dtypes.is_real(operand.dtype)  # bfloat16 is no `np.floating`
    if is_real_scalar or issubclass(checks.kind_of(operand), int | float | np.integer | np.floating):
        return as_array(operand, like)
    array = checks.view(name, operand)
    array = checks.real(name, array, array if may_differ and dtypes.are_convertible(array.dtype, like.dtype) else like)
    lengths = zip(array.shape[::-1], shape[::-1], strict=False)
    if array.ndim > len(shape) or any(length not in (1, needed) for length, needed in lengths):
        raise ValueError(f"{name} must broadcast to the result's shape {shape}, got shape {array.shape}")
    return array


def checked_fusion(activation: EpilogueLike, operands: Operands, like: Array, shape: Shape) -> Fusion:
    """The fusion for a result of this shape, with the dtype and the device of `like`."""
    if not isinstance(operands, tuple | list):
        raise TypeError("operands must be a tuple of arrays and numbers, such as (skip,); got a single value")
    if not operands:
        return Fusion(checked_activation(activation), ())
    if len(operands) > MOST_OPERANDS:
        raise ValueError(f"operands must have at most {MOST_OPERANDS} entries, got {len(operands)}")
    if not callable(activation):
        raise TypeError(f"activation must be a function of the sum and of the operands, got {activation!r}")
    formulas.formula_source(activation, len(operands))
    is_mixed = isinstance(operands, MixedOperands)
    arrays = (_checked_operand(f"operands[{i}]", operand, like, shape, is_mixed) for i, operand in enumerate(operands))
    return Fusion(activation, tuple(arrays))


@functools.cache
def with_operands(gradients: type[G], count: int) -> Callable[..., G]:
    """A backward function's named tuple, with the fields `doperand0`, `doperand1`, ... for so many operands."""
    fields = [*gradients._fields, *(f"doperand{index}" for index in range(count))]  # type: ignore[attr-defined]
    if not count:
        return gradients
    new_class: Any = collections.namedtuple
    extended = new_class(gradients.__name__, fields)
    extended.__reduce__ = lambda self: (tuple, (tuple(self),))  # no module has this class, so a pickle cannot name it
    return extended
