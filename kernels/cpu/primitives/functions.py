"""Element-wise mathematics on numbers, vectors and tiles. No function calls a library."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.errors import TypingError

from hotloop.kernels import math as formulas
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.memory import primitive
from hotloop.kernels.cpu.simd import trigonometry, vector, vmath
from hotloop.kernels.cpu.simd.formulas import compiled
from hotloop.kernels.cpu.simd.tile import TileType
from hotloop.kernels.cpu.simd.vector import MaskType, VectorType
from hotloop.kernels.formulas import activations, tracing

from . import elementary
from .arguments import Definition, forwarded, public, refusal, starred
from .lanewise import NUMBERS, define_operator, emit_vector, lanewise, real_type
from .vectors import vector_for

_WHOLE = types.Integer, types.Boolean


def _of_vectors(source: str) -> Callable[..., Any]:
    """A traced formula as a function that takes vectors and returns one."""
    of_tuple = compiled(source, log=elementary.log)

    def definition(_: Any, *vectors: Any) -> Definition:
        signature, emit_call = forwarded(of_tuple, types.BaseTuple.from_types(vectors))

        def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
            return builder.extract_value(emit_call(context, builder, signature, args), 0)

        return vectors[0](types.StarArgTuple.from_types(vectors)), emit

    return primitive(definition)


def _source(function: Callable[..., Any], count: int) -> str:
    return tracing.trace(lambda *values: [function(*values)], count)


def formula(function: Callable[..., Any] | str) -> Callable[..., Any]:
    """Make a formula, written with `kernels.math`, or the name of an activation, into a function for compiled code.

    That takes numbers, vectors and tiles for the formula's parameters that have no default.
    """
    if isinstance(function, str) and function in activations.NAMED:
        function = activations.NAMED[function].value
    if not callable(function):
        raise TypeError(f"function must be a formula or one of {', '.join(activations.NAMED)}; got {function!r}")
    parameters = inspect.signature(function).parameters.values()
    count = sum(p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters)
    if count == 0:
        raise TypeError(f"function must have a positional parameter, got {inspect.signature(function)}")
    source = _source(function, count)
    of_vectors = _of_vectors(source)

    def traced(_: Any, *operands: Any) -> Definition:
        if len(operands) != count:
            raise TypingError(f"the formula must be given {count} operands, got {len(operands)}")
        return starred(lanewise(of_vectors, *operands))

    made = public(traced)
    made.source = source  # type: ignore[attr-defined]
    return made


def _unary(name: str, function: Callable[..., Any], doc: str) -> Callable[..., Any]:
    def definition(_: Any, x: Any) -> Definition:
        return lanewise(function, x)

    definition.__name__, definition.__qualname__, definition.__doc__ = name, name, doc
    return public(definition)


exp = _unary("exp", vmath.exp, "The exponential.")
expm1 = _unary("expm1", _of_vectors(_source(formulas.expm1, 1)), "`exp(x) - 1`, which is accurate near 0.")
log = _unary("log", elementary.log, "The natural logarithm.")
log1p = _unary("log1p", _of_vectors(_source(formulas.log1p, 1)), "`log(1 + x)`, which is accurate near 0.")
sin = _unary("sin", trigonometry.sin, "The sine, of any finite angle.")
cos = _unary("cos", trigonometry.cos, "The cosine, of any finite angle.")
tanh = _unary("tanh", vmath.tanh, "The hyperbolic tangent.")
sigmoid = _unary("sigmoid", vmath.sigmoid, "`1 / (1 + exp(-x))`.")
softplus = _unary("softplus", _of_vectors(_source(formulas.softplus, 1)), "`log(1 + exp(x))`, without overflow.")
erf = _unary("erf", elementary.erf, "The error function.")
_maximum, _minimum = (_of_vectors(_source(function, 2)) for function in (formulas.maximum, formulas.minimum))


def _exactly(count: int, name: str, args: Any) -> Any:
    if len(args) != count:
        raise TypingError(f"{name} must be given {count} operands, got {len(args)}")
    return args


@primitive
def sqrt(_: Any, *args: Any) -> Definition:
    """`sqrt(x)`: the square root."""
    return starred(lanewise(vector.sqrt, *_exactly(1, "sqrt", args)))


@primitive
def fma(_: Any, *args: Any) -> Definition:
    """`fma(a, b, c)`: `a * b + c`, in one instruction and one rounding where the CPU has it."""
    return starred(lanewise(vector.fma, *_exactly(3, "fma", args)))


def _are_whole(*kinds: Any) -> bool:
    return all(isinstance(kind, _WHOLE) for kind in kinds)


_larger_integer, _smaller_integer = inline(lambda a, b: max(a, b)), inline(lambda a, b: min(a, b))


@public
def maximum(_: Any, a: Any, b: Any) -> Definition:
    """The larger of a and b, or NaN if either is NaN."""
    return forwarded(_larger_integer, types.int64, types.int64) if _are_whole(a, b) else lanewise(_maximum, a, b)


@public
def minimum(_: Any, a: Any, b: Any) -> Definition:
    """The smaller of a and b, or NaN if either is NaN."""
    return forwarded(_smaller_integer, types.int64, types.int64) if _are_whole(a, b) else lanewise(_minimum, a, b)


def _power(x: Any, y: Any) -> Definition:
    if _are_whole(x, y):
        return forwarded(elementary.integer_power, types.int64, types.int64)
    if isinstance(y, types.IntegerLiteral) and abs(y.literal_value) <= elementary.MOST_MULTIPLIED:
        signature, emit = lanewise(elementary.small_power, x, y)  # which compiles much sooner
        return signature.return_type(signature.args[0], y), emit
    return lanewise(elementary.uniform_power if isinstance(y, NUMBERS) else elementary.power, x, y)


@public
def power(_: Any, x: Any, y: Any) -> Definition:
    """`x ** y`. A negative x needs a whole y."""
    return _power(x, y)


@primitive
def where(_: Any, mask: Any, a: Any, b: Any) -> Definition:
    """`a` in the lanes of `mask` and `b` elsewhere. A boolean in place of the mask chooses for all lanes."""
    if not isinstance(mask, MaskType | types.Boolean):
        raise refusal("mask", "a comparison's result", mask)
    a, b, dtype = types.unliteral(a), types.unliteral(b), real_type((a, b))
    if isinstance(a, TileType) or isinstance(b, TileType):
        raise TypingError("where takes numbers and vectors, got a tile: call it in a function for map_tile")
    if isinstance(mask, types.Boolean) and isinstance(a, NUMBERS) and isinstance(b, NUMBERS):
        number = types.int64 if _are_whole(a, b) else dtype
        return number(types.boolean, number, number), lambda c, builder, s, args: builder.select(*args)
    kind = vector_for(mask) if isinstance(mask, MaskType) else VectorType(dtype)
    if any(isinstance(choice, VectorType) and choice != kind for choice in (a, b)):
        raise TypingError(f"a and b must be of {kind.dtype}, as the vectors that the mask is for; got {dtype}")

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        choices = [emit_vector(context, builder, kind, *choice) for choice in zip((a, b), args[1:], strict=True)]
        return builder.select(args[0], *choices)

    return kind(types.unliteral(mask), a, b), emit


def _on_registers(op: Callable[..., Any]) -> Callable[..., Definition]:
    return lambda *kinds: lanewise(op, *kinds)


_WITH_A_VECTOR = (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)
_WITH_A_TILE: list[Any] = [(TileType, other) for other in (TileType, VectorType, types.Number)]
_WITH_A_TILE += [(VectorType, TileType), (types.Number, TileType)]
for _name in "add", "sub", "mul", "truediv":
    for _op in _name, "i" + _name:
        define_operator(getattr(operator, _op), _WITH_A_TILE, _on_registers(getattr(operator, _name)))
define_operator(operator.neg, [(TileType,)], _on_registers(operator.neg))
define_operator(abs, [(TileType,)], _on_registers(abs))
define_operator(operator.pow, [*_WITH_A_VECTOR, *_WITH_A_TILE], _power)
define_operator(operator.ipow, [*_WITH_A_VECTOR, *_WITH_A_TILE], _power)
