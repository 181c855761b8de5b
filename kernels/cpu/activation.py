"""Element-wise activations.

Each is a small routine of its own. Kernels get its address, and call it on blocks that they still have in cache, so
that one compiled convolution serves every activation.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace

from hotloop.kernels.formulas.activations import Definition, defined

from .copy import stream_span
from .jit.compiler import Routine, inline
from .jit.memory import Ptr, call
from .runtime.launcher import Item, Kernel
from .simd.formulas import NAMES, compiled, specialised
from .simd.vector import Vec, lanes, load, load_first, store, store_first


class Activation:
    """A `Definition`, with its routines.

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

        self.name, self.value, self.gradient, self.from_output = name, value, gradient, from_output
        self.source, self.bounds = source, definition.bounds
        self.forward = named(forward, "forward")
        self.backward = backward_of(
            inline(lambda x, dy: gradient(value(x), dy)) if from_output else gradient, "backward"
        )
        self.backward_from_output = backward_of(gradient, "backward_from_output") if from_output else None

    def __repr__(self) -> str:
        return f"Activation({self.source or self.name!r})"


@functools.cache
def traced(source: str) -> Activation:
    """From the formula `(x,) -> (value, derivative)`."""
    both = compiled(source)
    return Activation("custom", Definition(lambda x: both((x,))[0], lambda x, dy: both((x,))[1] * dy, False), source)


ACTIVATIONS = {name: Activation(name, own) for name, own in defined(SimpleNamespace(**NAMES, inline=inline)).items()}

# What a traced formula calls them.
FORMULA_NAMES = {f"{a.name}_{part}": getattr(a, part) for a in ACTIVATIONS.values() for part in ("value", "gradient")}


@inline
def activate_rows(forward: int, block: Ptr, rows: int, pitch: int, width: int) -> None:
    """Apply the routine at the address `forward`, unless that is 0, to a matrix in place."""
    if forward:
        if pitch == width:
            rows, width = 1, rows * width
        for i in range(rows):
            call(forward, block + i * pitch, block + i * pitch, width)


@Kernel
def apply(item: Item, forward: int, x: Ptr, y: Ptr, count: int) -> None:
    first, length = stream_span(item, count)
    call(forward, x + first, y + first, length)


@Kernel
def apply_backward(item: Item, backward: int, v: Ptr, dy: Ptr, dx: Ptr, count: int) -> None:
    first, length = stream_span(item, count)
    call(backward, v + first, dy + first, dx + first, length)
