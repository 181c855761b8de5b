"""The types of a call's results, which Numba must know before any shape is known.

They follow from the operation's record. Bad arguments get some type too, so that the call raises Python's own error.
"""

import contextlib
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from numba import types
from numba.core.errors import TypingError

from hotloop.kernels.core.packing import Packed
from hotloop.kernels.formulas import rowwise
from hotloop.kernels.ops import records, sparse, update
from hotloop.kernels.ops.custom import kernel
from hotloop.kernels.ops.epilogue import with_operands
from hotloop.kernels.ops.records import Record

from .arguments import Arguments, Array, Variable

# The ranks of these operations' results are those of x, and their records' shapes would need real sizes.
_WINDOWS = records.avg_pool, records.conv, records.conv_transpose, records.lp_pool, records.max_pool, records.upsample
_ROW_MAJOR, _CHOOSE_THEIR_ORDER = (records.matmul, records.embedding), (records.conv, records.conv_transpose)
# An operation that saves an opaque object or a buffer for its backward pass is left out.
_RECORDS = [record for record in vars(records).values() if type(record) is Record and "saved" not in record.by_products]
_FORWARD, _BACKWARD = {r.forward: r for r in _RECORDS}, {r.backward: r for r in _RECORDS}
_UPDATED: dict[Any, str] = {
    update.adam_step: "param",
    update.apply_proximal_gradient_descent: "var",
    sparse.sparse_apply_proximal_gradient_descent: "var",
}


class Results(NamedTuple):
    parts: list[Any]  # each is None, the `Array` among the arguments that is returned, or the type of a new array
    tuple_class: Any = None  # or None, if the one part is the result

    @property
    def type(self) -> Any:
        kinds = [types.none if part is None else part.type if isinstance(part, Array) else part for part in self.parts]
        return kinds[0] if self.tuple_class is None else types.BaseTuple.from_types(kinds, self.tuple_class)

    @property
    def new(self) -> list[Any]:
        return [part for part in self.parts if isinstance(part, types.Array)]

    def paired_with_new(self, result: Any) -> list[tuple[Any, Any]]:
        """The type of each new array, with the array or the view that an operation has returned for it."""
        pairs = [*zip(self.parts, [result] if self.tuple_class is None else result, strict=True)]
        for part, array in pairs:
            if isinstance(part, types.Array):
                fits = array is not None and (array.ndim, array.dtype.name) == (part.ndim, part.dtype.name)
            else:
                fits = (part is None) == (array is None)
            if not fits:
                raise TypeError(f"@njit code has been compiled for a result of type {self.type}, got {result!r}")
        return [(part, array) for part, array in pairs if isinstance(part, types.Array)]


def _rank(argument: Any, absent: int = 0) -> int:
    if isinstance(argument, Array):
        return argument.type.ndim
    return len(argument.shape) if isinstance(argument, Packed) else absent if argument is None else 0


def _is_row_major(*arguments: Any) -> bool:
    return not any(isinstance(a, Packed) or (isinstance(a, Array) and a.type.layout != "C") for a in arguments)


def _is_real(argument: Any) -> bool:
    return isinstance(argument, Array) and isinstance(argument.type.dtype, types.Float)


def _new(arguments: Arguments, rank: int, is_row_major: bool) -> Any:
    dtype = next((variable.type.dtype for variable in arguments.variables if _is_real(variable)), types.float32)
    return types.Array(dtype, rank, "C" if is_row_major or rank < 2 else "A")


def _constant(arguments: Arguments, name: str) -> Any:
    value = arguments.by_name.get(name)
    if any(isinstance(part, Variable) for part in (value if type(value) is tuple else [value])):
        raise TypingError(
            f"in @njit code, {name} of {arguments.function.__name__} must be written out or be a global, since the "
            "result's type depends on it; got a variable"
        )
    return value


def _with_sizes(argument: Any) -> Any:
    """A stand-in from which a record can work out ranks."""
    if type(argument) is tuple:
        return tuple(map(_with_sizes, argument))
    if isinstance(argument, Array | Packed):
        return SimpleNamespace(shape=(2,) * _rank(argument), ndim=_rank(argument))
    return 0 if isinstance(argument, Variable) else argument


def _tuple_class(function: Callable[..., Any]) -> Any:
    annotation = inspect.signature(function).return_annotation
    return annotation if hasattr(annotation, "_fields") else tuple


def _forward(record: Record, arguments: Arguments) -> Results:
    named = arguments.by_name
    if _constant(arguments, "reduction") == "none":
        _constant(arguments, "name")
    operands = record.operands_in(named)
    ranks = [_rank(operands[0] if operands else None)] * len(record.all_results)
    if record not in _WINDOWS:
        with contextlib.suppress(AttributeError, IndexError, KeyError, TypeError, ValueError):
            ranks = [*map(len, record.result_shapes({name: _with_sizes(value) for name, value in named.items()}))]
    leading = operands if record.operands[0].startswith("*") else operands[:1]
    is_row_major = record in _ROW_MAJOR or (record not in _CHOOSE_THEIR_ORDER and _is_row_major(*leading))
    parts = [_new(arguments, rank, is_row_major) for rank in ranks]
    out = named["out"] if type(named["out"]) is tuple else (named["out"],)
    for i, given in enumerate(out[: len(parts)]):
        if isinstance(given, Array):
            parts[i] = given
    if record is records.rowwise:
        with contextlib.suppress(TypeError, ValueError):
            return Results(parts, tuple if rowwise.traced(named["formula"], len(operands)).gives_tuple else None)
    return Results(parts, _tuple_class(record.forward) if len(parts) > 1 else None)


def _backward(record: Record, arguments: Arguments) -> Results:
    named, tuple_class = arguments.by_name, _tuple_class(record.backward)
    operands = record.operands_in({"x": named.get("dy")} | named)  # a gradient that does not depend on x is like dy
    names = [*record.operands, *record.operands[-1:] * len(operands)][: len(operands)]
    needs = _constant(arguments, "needs")
    needs = [*(needs if type(needs) is tuple else ()), *[True] * len(operands)]
    out = [*(named["out"] if type(named["out"]) is tuple else ()), *[None] * len(operands)]
    parts: list[Any] = []
    for name, operand, needed, given in zip(names, operands, needs, out, strict=False):
        if not needed or (name == "labels" and not _is_real(operand)):
            parts.append(None)
        elif isinstance(given, Array):
            parts.append(given)
        elif record is records.embedding:
            raise TypingError("in @njit code, embedding_backward must be given `out`, since a RowSparse has no type")
        else:
            parts.append(_new(arguments, _rank(operand, absent=int(name != "weights")), _is_row_major(operand)))
    if tuple_class is not tuple:
        tuple_class = with_operands(tuple_class, len(parts) - len(tuple_class._fields))
    return Results(parts, tuple_class)


def check_callable(function: Callable[..., Any]) -> None:
    is_launch = isinstance(getattr(function, "__self__", None), kernel)
    if not (is_launch or function in _FORWARD or function in _BACKWARD or function in _UPDATED):
        raise TypingError(
            f"kernels.{function.__name__} cannot be called from @njit code: call it from Python. "
            "docs/numba.md lists the operations that can"
        )


def results_of(arguments: Arguments) -> Results:
    function = arguments.function
    if function in _FORWARD:
        return _forward(_FORWARD[function], arguments)
    if function in _BACKWARD:
        return _backward(_BACKWARD[function], arguments)
    updated = arguments.by_name.get(_UPDATED.get(function, ""))
    return Results([updated if isinstance(updated, Array) else None])
