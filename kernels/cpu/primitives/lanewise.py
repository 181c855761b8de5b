"""Applying a function of vectors to any mix of numbers, vectors and tiles.

A number goes to every lane. A vector, and a tile that is one register high or wide, are broadcast as in NumPy. The
result is a tile if any argument is one, or else a vector, or else a number.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from hotloop.kernels.cpu.jit.memory import I32
from hotloop.kernels.cpu.simd.tile import TileType
from hotloop.kernels.cpu.simd.vector import VectorType, emit_splat

from .arguments import Definition, callee, refusal

NUMBERS = types.Float, types.Integer, types.Boolean


def real_type(kinds: Any) -> types.Float:
    """The dtype of the vectors and tiles; without any, that of the widest real, or else float64."""
    for kind in kinds:
        if not isinstance(kind, (*NUMBERS, VectorType, TileType)):
            is_memory = isinstance(kind, types.Array | types.CPointer)
            raise refusal("each operand", "a number, a vector or a tile", kind, "load it first" * is_memory)
    dtypes = {kind.dtype for kind in kinds if not isinstance(kind, NUMBERS)}
    if len(dtypes) > 1:
        raise TypingError("the vectors and tiles of one operation must have one dtype, got float32 and float64")
    return max(dtypes or [kind for kind in kinds if isinstance(kind, types.Float)], default=types.float64)


def _tile_shape(kinds: Any) -> tuple[int, int] | None:
    shapes = [(kind.rows, kind.vectors) for kind in kinds if isinstance(kind, TileType)]
    if not shapes:
        return None
    rows, vectors = map(max, zip(*shapes, strict=True))
    if any(height not in (1, rows) or width not in (1, vectors) for height, width in shapes):
        raise TypingError(f"tiles must have equal numbers of rows and of vectors, or else one; got the shapes {shapes}")
    return rows, vectors


def emit_vector(context: Any, builder: ir.IRBuilder, vector: VectorType, kind: Any, value: ir.Value) -> ir.Value:
    """A number in every lane, or a vector as it is."""
    if not isinstance(kind, NUMBERS):
        return value
    return emit_splat(builder, context.cast(builder, value, kind, vector.dtype), vector.lanes)


def lanewise(function: Any, *given: Any) -> Definition:
    """The definition of a primitive that applies `function`, which takes vectors and returns one."""
    kinds = tuple(map(types.unliteral, given))
    vector, shape = VectorType(real_type(kinds)), _tile_shape(kinds)
    signature, emit_call = callee(function, *[vector] * len(kinds))
    if signature.return_type != vector:
        raise refusal("the function's result", "a vector like its arguments", signature.return_type)
    has_vector = any(isinstance(kind, VectorType) for kind in kinds)
    result = TileType(vector.dtype, *shape) if shape else vector if has_vector else vector.dtype

    def emit(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
        def register(row: int, column: int) -> ir.Value:
            operands = [
                builder.extract_value(value, row % kind.rows * kind.vectors + column % kind.vectors)
                if isinstance(kind, TileType)
                else emit_vector(context, builder, vector, kind, value)
                for kind, value in zip(kinds, values, strict=True)
            ]
            return emit_call(context, builder, operands)

        if shape:
            return cgutils.pack_array(builder, [register(r, v) for r in range(shape[0]) for v in range(shape[1])])
        return register(0, 0) if has_vector else builder.extract_element(register(0, 0), I32(0))

    return result(*kinds), emit


def define_operator(op: Callable[..., Any], patterns: Any, definition: Callable[..., Definition]) -> None:
    """Give an operator a `definition(*types)` for operands whose types are instances of one of the `patterns`."""

    class Template(AbstractTemplate):  # type: ignore[misc]
        prefer_literal = True

        def generic(self, args: Any, options: Any) -> Any:
            fits = any(len(args) == len(pattern) and all(map(isinstance, args, pattern)) for pattern in patterns)
            return definition(*args)[0] if fits and not options else None

    def lower(context: Any, builder: ir.IRBuilder, sig: Any, values: Any) -> Any:
        pairs = zip(sig.args, values, strict=True)  # for a constant operand, Numba gives the Python number
        values = [value if isinstance(value, ir.Value) else context.get_constant(kind, value) for kind, value in pairs]
        return definition(*sig.args)[1](context, builder, sig, values)

    infer_global(op)(Template)
    for pattern in patterns:
        lower_builtin(op, *pattern)(lower)
