"""An array on the tape, with the operators and methods of NumPy's. All arithmetic is done by kernels."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from hotloop import kernels
from hotloop.kernels.core import checks, devices, layout
from hotloop.kernels.core.checks import Array, DType, Shape
from hotloop.kernels.ops import copying, mapping, records, sums
from hotloop.kernels.ops import elementwise as ops_elementwise
from hotloop.layers.core import context

from .recording import Node

Axes: TypeAlias = int | Sequence[int] | None


def values_of(*operands: Any) -> list[Any]:
    """Variables as their arrays. Other arrays are constants, which get the dtype and the device of the variables."""
    like: Any = next((v.value for v in operands if isinstance(v, Variable)), None)
    like = next(filter(devices.on_gpu, operands), context.current().dtype) if like is None else like

    def value(v: Any) -> Any:
        if isinstance(v, Variable):
            return v.value
        if v is None or type(v) is float:
            return v
        return devices.converted(v if devices.on_gpu(v) else checks.plain("a constant", v), like)

    return [value(v) for v in operands]


def constant(value: float, shape: Shape, like: Array) -> Array:
    """An array of this shape that holds one number, broadcast, with the dtype and device of `like`."""
    (array := layout.empty((), like)).fill(value)
    return np.broadcast_to(array, shape)


def like(x: Array, shape: Shape) -> Array:
    """A fresh array in the memory order of x."""
    return layout.image_like(x, shape) if x.ndim > 3 else layout.empty(shape, x)


def elementwise(formula: Callable[..., Any], *operands: Any) -> "Variable":
    """`kernels.elementwise` on the tape: a whole formula in one pass each way."""
    values = values_of(*operands)
    y = kernels.elementwise(formula, *values)
    return Variable(y, operands, lambda dy, needs: mapping.gradients(formula, dy, values, needs))


def _binary(formula: Callable[[Any, Any], Any], swapped: bool = False) -> Callable[["Variable", Any], "Variable"]:
    return lambda a, b: elementwise(formula, b, a) if swapped else elementwise(formula, a, b)


def _comparison(formula: Callable[[Any, Any], Any]) -> Any:
    return lambda a, b: Variable(kernels.elementwise(formula, *values_of(a, b)))


def recorded(record: records.Record, /, *args: Any, **options: Any) -> Any:
    """A call of the record's operation on the tape. It gives a variable for each result that has a gradient."""
    arguments = record.bind(args, options)
    parents = record.operands_in(arguments)
    arguments = record.with_operands(arguments, values_of(*parents))
    if record.takes("training"):
        arguments["training"] = any(isinstance(parent, Variable) and parent.tracked for parent in parents)
    results, names = record.run(arguments), record.results
    if len(names) == 1:
        y = results[names[0]]  # a tuple, if it comes from a row formula that returns one
        make = _several if isinstance(y, tuple) else Variable
        return make(y, parents, lambda dy, needs: record.gradients(arguments, results, [dy], needs=needs))
    values = [results[name] for name in names]
    return _several(values, parents, lambda dys, needs: record.gradients(arguments, results, dys, needs=needs))


def _several(values: Sequence[Array], parents: Sequence[Any], vjp: Callable[..., Any]) -> tuple["Variable", ...]:
    """The variables for the results of one operation. Its vjp takes a gradient, or None, for each."""
    whole, places = Node(None, parents, vjp), range(len(values))

    def part(place: int) -> Variable:
        return Variable(values[place], [whole], lambda dy, _: [tuple(dy if i == place else None for i in places)])

    return tuple(map(part, places))


def matmul(a: Any, b: Any, bias: Any = None, *, activation: Any = None) -> "Variable":
    return recorded(records.matmul, a, b, bias, activation=activation)


class Variable(Node):
    """What a `SameDiffLayer` computes with. NumPy arrays and numbers beside it are constants; `value` is its array."""

    __slots__ = ()
    __array_ufunc__ = None  # so that an array on the left leaves the operation to us
    value: Array

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def ndim(self) -> int:
        return self.value.ndim

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    def __len__(self) -> int:
        return len(self.value)

    def __repr__(self) -> str:
        return f"Variable(shape={self.shape}, dtype={self.dtype})"

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError("NumPy would lose a Variable's gradient: use hotloop.layers.tape, or its .value for a constant")

    def __bool__(self) -> NoReturn:
        raise TypeError("a Variable cannot decide an if, and, or, min or max: use tape.where, maximum or minimum")

    def __add__(self, other: Any) -> "Variable":
        values = values_of(self, other)
        shapes = [getattr(value, "shape", ()) for value in values]
        ops_elementwise.common_shape(shapes)

        def vjp(dy: Array, needs: list[bool]) -> list[Array | None]:
            return [sums.reduce_to(dy, shape) if need else None for shape, need in zip(shapes, needs, strict=True)]

        return Variable(kernels.elementwise(lambda a, b: a + b, *values), (self, other), vjp)

    __radd__ = __add__
    __sub__, __rsub__ = _binary(lambda a, b: a - b), _binary(lambda a, b: a - b, swapped=True)
    __mul__ = __rmul__ = _binary(lambda a, b: a * b)
    __truediv__, __rtruediv__ = _binary(lambda a, b: a / b), _binary(lambda a, b: a / b, swapped=True)
    __rpow__ = _binary(lambda a, b: a**b, swapped=True)
    __lt__, __le__ = _comparison(lambda a, b: a < b), _comparison(lambda a, b: a <= b)
    __gt__, __ge__ = _comparison(lambda a, b: a > b), _comparison(lambda a, b: a >= b)
    __eq__, __ne__ = _comparison(lambda a, b: a == b), _comparison(lambda a, b: a != b)

    def __pow__(self, power: Any) -> "Variable":
        if isinstance(power, int | float):  # compiled in, so that a whole power is a product
            return elementwise(lambda a: a**power, self)
        return elementwise(lambda a, b: a**b, self, power)

    def __neg__(self) -> "Variable":
        return self * -1.0

    def __abs__(self) -> "Variable":
        return elementwise(abs, self)

    def __matmul__(self, other: Any) -> "Variable":
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> "Variable":
        return matmul(other, self)

    def _derived(self, value: Array, vjp: Callable[[Array], Array]) -> "Variable":
        """A variable that was made from this one alone."""
        return Variable(value, [self], lambda dy, _: [vjp(dy)])

    def __getitem__(self, index: Any) -> "Variable":
        x, entries = self.value, index if isinstance(index, tuple) else (index,)
        if not all(
            entry is ... or type(entry) is int or isinstance(entry, np.integer | slice | None) for entry in entries
        ):
            raise TypeError(f"a Variable's index must be integers and slices, got {index!r}: see tape.embedding")
        place = entries if any(entry is ... for entry in entries) else (*entries, ...)

        def vjp(dy: Array) -> Array:
            dx = like(x, x.shape)
            if dy.size < dx.size:
                dx.fill(0)
            copying.copy(dy, dx[place])
            return dx

        return self._derived(x[place], vjp)

    def reshape(self, *shape: Any) -> "Variable":
        old, new = self.shape, tuple(shape[0]) if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        return self._derived(copying.reshape(self.value, new), lambda dy: copying.reshape(dy, old))

    def transpose(self, *axes: Any) -> "Variable":
        given = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple | list) else axes
        order = checks.axes("axes", given, self.ndim) or tuple(reversed(range(self.ndim)))
        return self._derived(self.value.transpose(order), lambda dy: dy.transpose([*map(order.index, sorted(order))]))

    @property
    def T(self) -> "Variable":
        return self.transpose()

    def broadcast_to(self, shape: Shape) -> "Variable":
        old = self.shape
        return self._derived(np.broadcast_to(self.value, shape), lambda dy: sums.reduce_to(dy, old))

    def _reduction(self, axis: Axes, keepdims: bool) -> tuple[Shape, Shape, Shape]:
        """The axes, the shape with those set to 1, and the result's shape."""
        axes = tuple(range(self.ndim)) if axis is None else checks.axes("axis", axis, self.ndim)
        kept = tuple(1 if i in axes else n for i, n in enumerate(self.shape))
        return axes, kept, kept if keepdims else tuple(n for i, n in enumerate(self.shape) if i not in axes)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> "Variable":
        old, (_, kept, shape) = self.shape, self._reduction(axis, keepdims)
        total = sums.reduce_to(self.value, kept).reshape(shape)
        return self._derived(total, lambda dy: np.broadcast_to(dy.reshape(kept), old))

    def mean(self, axis: Axes = None, keepdims: bool = False) -> "Variable":
        return self.sum(axis, keepdims) / float(math.prod(self.shape[i] for i in self._reduction(axis, False)[0]))

    def max(self, axis: Axes = None, keepdims: bool = False) -> "Variable":
        """The maximum along the axes. Of equal maxima, the first gets the gradient."""
        axes, kept, shape = self._reduction(axis, keepdims)
        order, length = [*(i for i in range(self.ndim) if i not in axes), *axes], math.prod(self.shape[i] for i in axes)
        rows = self.transpose(order).reshape(math.prod(kept), 1, length)
        x = rows.value.swapaxes(0, 1) if len(rows) else rows.value  # many channels make long vectors

        def vjp(dy: Array) -> Any:
            dx: Any = kernels.max_pool_backward(copying.reshape(dy, (*x.shape[:2], 1)), x, length).dx
            return dx.reshape(rows.shape)

        return rows._derived(kernels.max_pool(x, length).reshape(shape), vjp)

    def min(self, axis: Axes = None, keepdims: bool = False) -> "Variable":
        return -(-self).max(axis, keepdims)
