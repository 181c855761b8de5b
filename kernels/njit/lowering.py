"""The typing of a call, and its code: that writes the key and the values, calls the gateway, and reads the results."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.typing.templates import signature
from numba.np.arrayobj import populate_array

from hotloop.kernels.cpu.runtime import detached

from . import errors, sites
from .arguments import MISALIGNED, SITE, TEXT_BYTES, Arguments, Array, RunTimeNumber, Text, Variable
from .planning import MADE_WORDS
from .results import Results, check_callable, results_of

_WORD = ir.IntType(64)
_WORDS = _WORD.as_pointer()


class _Parameters(inspect.Signature):
    """The parameters by which Numba puts one call's keyword arguments in order. They also carry what typing found."""

    arguments: Arguments
    results: Results


def signature_of(function: Callable[..., Any], positional: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """The Numba signature of a call with arguments of these types."""
    check_callable(function)
    if not detached.IS_SUPPORTED:
        raise TypingError("hotloop's operations can be called from @njit code only on Linux and macOS")
    kinds, names = [*positional, *keywords.values()], [*(f"positional_{i}" for i in range(len(positional))), *keywords]
    arguments = Arguments(function, kinds, [*keywords])
    parameters = _Parameters([inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names])
    parameters.arguments, parameters.results = arguments, results_of(arguments)
    return signature(parameters.results.type, *kinds).replace(pysig=parameters)


class _Call:
    """Writes the code of one call."""

    def __init__(self, context: Any, builder: ir.IRBuilder, arguments: Arguments, given: Sequence[ir.Value]) -> None:
        self._context, self._builder, self._given = context, builder, given
        self.key = cgutils.alloca_once(builder, _WORD, arguments.key_words)
        self.values = cgutils.alloca_once(builder, _WORD, arguments.value_words + MADE_WORDS)
        misaligned = _WORD(0)
        for variable in arguments.variables:
            if isinstance(variable, Array):
                misaligned = builder.or_(misaligned, self._write_array(variable))
            elif isinstance(variable, Text):
                self._write_text(variable)
            else:
                self._write_number(variable)
        self.store(self.key, MISALIGNED, misaligned)

    def store(self, words: ir.Value, start: int, *values: ir.Value) -> None:
        for i, value in enumerate(values, start):
            self._builder.store(value, self._builder.gep(words, [_WORD(i)]))

    def _value(self, variable: Variable) -> ir.Value:
        first, *rest = variable.path
        return self._builder.extract_value(self._given[first], rest) if rest else self._given[first]

    def _write_array(self, variable: Array) -> ir.Value:
        """Returns the bits of the address that alignment forbids."""
        builder, kind = self._builder, variable.type
        array = self._context.make_array(kind)(self._context, builder, self._value(variable))
        sizes = [size for field in (array.shape, array.strides) for size in cgutils.unpack_tuple(builder, field)]
        self.store(self.key, variable.key_at, *sizes)
        self.store(self.values, variable.value_at, address := builder.ptrtoint(array.data, _WORD))
        return builder.and_(address, builder.sub(array.itemsize, _WORD(1)))

    def _write_number(self, variable: Variable) -> None:
        context, builder, kind, value = self._context, self._builder, variable.type, self._value(variable)
        real = builder.bitcast(context.cast(builder, value, kind, types.float64), _WORD)
        word = real if isinstance(kind, types.Float) else context.cast(builder, value, kind, types.int64)
        if isinstance(variable, RunTimeNumber):
            self.store(self.values, variable.value_at, word, real)
        else:
            self.store(self.key, variable.key_at, word)

    def _write_text(self, variable: Text) -> None:
        builder = self._builder
        text = cgutils.create_struct_proxy(variable.type)(self._context, builder, self._value(variable))
        size = builder.sext(text.kind, _WORD)
        self.store(self.key, variable.key_at, text.length, size, *[_WORD(0)] * (TEXT_BYTES // 8))
        nbytes = builder.mul(text.length, size)
        nbytes = builder.select(builder.icmp_signed("<", nbytes, _WORD(TEXT_BYTES)), nbytes, _WORD(TEXT_BYTES))
        cgutils.raw_memcpy(builder, builder.gep(self.key, [_WORD(variable.key_at + 2)]), text.data, nbytes, 1)

    def _new_array(self, kind: Any, words: list[ir.Value]) -> ir.Value:
        context, builder = self._context, self._builder
        array = context.make_array(kind)(context, builder)
        populate_array(
            array,
            data=builder.inttoptr(words[1], array.data.type),
            shape=words[2 : 2 + kind.ndim],
            strides=words[2 + kind.ndim :],
            itemsize=kind.dtype.bitwidth // 8,
            meminfo=builder.inttoptr(words[0], array.meminfo.type),
        )
        return array._getvalue()

    def result(self, results: Results, words: ir.Value) -> ir.Value:
        context, builder, parts, at = self._context, self._builder, [], 0
        for part in results.parts:
            if part is None:
                parts.append(context.get_dummy_value())
            elif isinstance(part, Array):
                parts.append(self._value(part))
                context.nrt.incref(builder, part.type, parts[-1])
            else:
                places = range(at, at := at + _result_words(part))
                parts.append(self._new_array(part, [builder.load(builder.gep(words, [_WORD(i)])) for i in places]))
        return parts[0] if results.tuple_class is None else context.make_tuple(builder, results.type, parts)


def _result_words(kind: Any) -> int:
    return 2 + 2 * kind.ndim


def emit_call(context: Any, builder: ir.IRBuilder, typed: Any, given: Sequence[ir.Value]) -> ir.Value:
    arguments, results, gateway = typed.pysig.arguments, typed.pysig.results, sites.gateway()
    site = sites.Site(arguments, results, errors.is_in_prange(builder))
    call = _Call(context, builder, arguments, given)
    call.store(call.key, SITE, _WORD(sites.number_of(site)))
    count = sum(map(_result_words, results.new))
    words = cgutils.alloca_once(builder, _WORD, max(count, 1))
    # Numba knows of an address that is added so, and then keeps the function out of its disk cache.
    enter, state = (context.add_dynamic_addr(builder, at, "hotloop") for at in (gateway.address, gateway.state))
    kind = ir.FunctionType(_WORD, [state.type, _WORDS, _WORD, _WORDS, _WORDS])
    passed = state, call.key, _WORD(arguments.key_words), call.values, words
    error = builder.call(builder.bitcast(enter, kind.as_pointer()), passed)
    with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, error)):
        call.store(words, 0, *[_WORD(0)] * count)  # within a `try`, the results are null arrays
        errors.emit_raise(context, builder, error)
    return call.result(results, words)
