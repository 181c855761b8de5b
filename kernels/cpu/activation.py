"""Element-wise activations.

Each is a small routine of its own. Kernels get its address, so that one compiled kernel serves every activation.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace

from hotloop.kernels.core import layout
from hotloop.kernels.core.devices import Array, DType
from hotloop.kernels.formulas.activations import Activation, Definition, defined

from .copying import stream_schedule, stream_span
from .jit.compiler import Routine, inline
from .jit.memory import Ptr, call
from .runtime.launcher import Item, Kernel
from .simd.formulas import NAMES, compiled, specialised
from .simd.vector import Vec, lanes, load, load_first, store, store_first


class Routines:
    """The routines of an activation's `Definition`.

    - `forward(x, y, count)` computes values,
    - `backward(x, dy, dx, count)` the gradient from the input,
    - `backward_from_output(y, dy, dx, count)`, if not None, the gradient from the output.

    All work on contiguous arrays, and the result may replace any operand. A user's has the `source` of its formula.
    """

    def __init__(self, name: str, definition: Definition, source: str = "") -> None:
        value, gradient, from_output = inline(definition.value), inline(definition.gradient), definition.from_output

        def named(function: Callable[..., None], suffix: str) -> Routine:
            label = f"{name}_{suffix}"
            return specialised(Routine, function, label, source) if source else Routine(function, label)

        def forward(x: Ptr, y: Ptr, count: int) -> None:
            whole = count - count % lanes(x)
            for i in range(0, whole, lanes(x)):
                store(y + i, value(load(x + i)))
            if whole < count:
                store_first(y + whole, value(load_first(x + whole, count - whole)), count - whole)

        def backward_of(formula: Callable[[Vec, Vec], Vec], suffix: str) -> Routine:
            def backward(v: Ptr, dy: Ptr, dx: Ptr, count: int) -> None:
                whole, n = count - count % lanes(v), count % lanes(v)
                for i in range(0, whole, lanes(v)):
                    store(dx + i, formula(load(v + i), load(dy + i)))
                if n:
                    store_first(dx + whole, formula(load_first(v + whole, n), load_first(dy + whole, n)), n)

            return named(backward, suffix)

        self.value, self.gradient = value, gradient
        self.forward = named(forward, "forward")
        self.backward = backward_of(
            inline(lambda x, dy: gradient(value(x), dy)) if from_output else gradient, "backward"
        )
        self.backward_from_output = backward_of(gradient, "backward_from_output") if from_output else None


_NAMED = {
    name: Routines(name, definition) for name, definition in defined(SimpleNamespace(**NAMES, inline=inline)).items()
}
_COST = 8  # instructions for a vector, between the cheapest activation and the dearest

# What a traced formula calls the named activations.
FORMULA_NAMES = {f"{name}_{part}": getattr(_NAMED[name], part) for name in _NAMED for part in ("value", "gradient")}


@functools.cache
def routines(activation: Activation) -> Routines:
    if not activation.source:
        return _NAMED[activation.name]
    both = compiled(activation.source)
    definition = Definition(lambda x: both((x,))[0], lambda x, dy: both((x,))[1] * dy, False)
    return Routines(activation.name, definition, activation.source)


def forward_address(activation: Activation | None, dtype: DType) -> int:
    """What a kernel takes as its fused activation."""
    return 0 if activation is None else routines(activation).forward.address(dtype)


@Kernel
def apply(item: Item, forward: int, x: Ptr, y: Ptr, count: int) -> None:
    first, length = stream_span(item, count)
    call(forward, x + first, y + first, length)


@Kernel
def apply_backward(item: Item, backward: int, v: Ptr, dy: Ptr, dx: Ptr, count: int) -> None:
    first, length = stream_span(item, count)
    call(backward, v + first, dy + first, dx + first, length)


def activate(activation: Activation, x: Array, y: Array) -> None:
    """Plan `y = activation(x)`. y is dense in the memory order of x, or is x."""
    x, forward = layout.dense(x, layout.order_of(x)), forward_address(activation, x.dtype)
    apply.add_step(x.dtype, stream_schedule(x.nbytes, _COST), forward, x, y, x.size)


def activate_backward(activation: Activation, from_output: bool, v: Array, dy: Array, dx: Array) -> None:
    """Plan an activation's vjp from `v`, its output or its input. `dx` is dense in the memory order of `v`."""
    both, order = routines(activation), layout.order_of(v)
    backward = (from_output and both.backward_from_output) or both.backward
    arrays = layout.dense(v, order), layout.dense(dy, order), dx
    apply_backward.add_step(v.dtype, stream_schedule(v.nbytes, _COST), backward.address(v.dtype), *arrays, v.size)
