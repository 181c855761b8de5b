"""Epilogues on the GPU: the formula is inlined into the kernel, and each operand is read at its strides."""

from collections.abc import Callable, Iterable

from hotloop.kernels.formulas.epilogue import Epilogue

from .jit import formulas
from .jit.intrinsics import Quad, Value, choose, load_quad

IDENTITY = Epilogue("def formula(v):\n    return (v[0], )\n")


def _load(pointer: Value, step: Value, count: Value) -> Quad:
    return choose((step == 0) & (count > 0), lambda: (pointer[0],) * 4, lambda: load_quad(pointer, step, count))


def inlined(source: str) -> Callable[[Quad, Iterable[tuple[Value, Value]], Value], Quad]:
    """The function `(sums, places, count)` that a kernel applies to a quad, of which `count` elements exist.

    `places` has, for each operand, a pointer to its first element and its step along the quad.
    """
    formula = formulas.compiled(source)
    return lambda sums, places, count: formulas.on_quads(formula, (sums, *[_load(*at, count) for at in places]))[0]
