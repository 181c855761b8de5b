"""Typing and lowering a user's functions, with short errors that name the line.

While types are still being inferred, a failed call may yet succeed, so an error must be one that Numba catches. Numba
keeps only its text, and nests that in pages of its own. So a reason travels in that text, between marks.
"""

import ast
import contextlib
import functools
import operator
import re
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import errors, typed_passes
from numba.core.compiler_machinery import register_pass
from numba.core.registry import cpu_target

from hotloop.kernels.cpu.jit import lowering
from hotloop.kernels.cpu.jit.compiler import register_inline
from hotloop.kernels.cpu.jit.memory import call_llvm
from hotloop.kernels.cpu.primitives import arguments
from hotloop.kernels.cpu.primitives.functions import power
from hotloop.kernels.cpu.primitives.lanewise import NUMBERS

from . import refusals
from .inspection import marker
from .refusals import Place
from .snapshot import Snapshot, primitive_name

_CARRIED = re.compile(r"<<(\(.*?\))>>")
_RAISED = re.compile(r"specific error:\s+\w+: (?!Failed in|No implementation)(.*)")  # in Numba's list of candidates
_COLOURS = re.compile(r"\x1b\[[\d;]*m")


def _carrier(reason: str, place: Place | None = None) -> errors.TypingError:
    return errors.TypingError(f"<<{(reason, place and tuple(place))!r}>>")


def _carried(error: Exception, place: Place) -> tuple[str, Place]:
    """The reason in an error, and its place. That is `place`, unless the error comes from a helper."""
    text = _COLOURS.sub("", str(error))
    found = _CARRIED.search(text)
    reason, inner = ast.literal_eval(found[1]) if found else (refusals.other_error(text), None)
    return reason, Place(*inner) if inner else place


def _refused_call(function: Any, args: Any, options: Any, error: Exception | None) -> Exception:
    text = _COLOURS.sub("", str(error or ""))
    if error and _CARRIED.search(text):
        return error
    if refusals.other_error(text) is refusals.ALLOCATION:
        return _carrier(refusals.ALLOCATION)
    if isinstance(function, types.Dispatcher) and (loc := getattr(error, "loc", None)):  # inside an `@njit` helper
        is_there = loc.filename == function.dispatcher.py_func.__code__.co_filename
        return _carrier(refusals.other_error(text), Place(loc.filename, loc.line) if is_there else None)
    callee = getattr(function, "typing_key", None) or getattr(function, "dispatcher", function)
    callee = next((f for f in (min, max) if lowering.TYPING.resolve_value_type(f) == function), callee)
    name = primitive_name(callee) or getattr(callee, "__name__", str(callee))
    if isinstance(error, errors.NumbaError):
        said = _RAISED.findall(text)
        failure = said[-1] if said and not str(getattr(callee, "__module__", "")).startswith("_operator") else ""
    else:
        failure = text.partition("\n")[0] if isinstance(error, TypeError) or "literal_value" in text else ""
    return _carrier(refusals.wrong_call(name, args, list(options), failure[:300]))


class _Typing(lowering.Typing):
    def resolve_function_type(self, function: Any, args: Any, options: Any) -> Any:
        try:
            signature = lowering.TYPING.resolve_function_type(function, args, options)
        except errors.ForceLiteralArg:
            raise
        except Exception as error:  # a primitive's definition may fail in any way on types that it is not meant for
            raise _refused_call(function, args, options, error) from None
        if signature is None:
            raise _refused_call(function, args, options, None)
        return signature

    def resolve_setitem(self, *args: types.Type) -> Any:
        """Numba's pointer would accept any value here, and fail when it is lowered."""
        with contextlib.suppress(errors.TypingError):
            signature = cpu_target.typing_context.resolve_setitem(*args)
            if signature and isinstance(args[-1], types.Number | types.Boolean | types.Optional):
                return signature
        raise _carrier(refusals.wrong_call("setitem", args, [], ""))

    def resolve_getattr(self, kind: types.Type, name: str) -> Any:
        """A module's integer is a constant, as a global one is, so that it can be the size of a tile."""
        if isinstance(kind, types.Module) and type(value := getattr(kind.pymod, name, None)) is int:
            return types.literal(value)
        return cpu_target.typing_context.resolve_getattr(kind, name)


class RefusingLower(lowering.Lower):
    def lower_binop(self, result: types.Type, expr: Any, op: Any) -> ir.Value:
        """A power of numbers is the primitive's, since Numba's calls libm unless the exponent is a whole constant."""
        base, exponent = kinds = self.fndesc.calltypes[expr].args
        is_power = op in (operator.pow, operator.ipow) and all(isinstance(kind, NUMBERS) for kind in kinds)
        if not is_power or isinstance(self.typeof(expr.rhs.name), types.IntegerLiteral):
            return super().lower_binop(result, expr, op)
        signature, emit = arguments.callee(power, base, exponent)
        value = emit(self.context, self.builder, [self._cast_var(expr.lhs, base), self._cast_var(expr.rhs, exponent)])
        return self.context.cast(self.builder, value, signature.return_type, result)

    def lower_inst(self, inst: Any) -> None:
        try:
            super().lower_inst(inst)
        except Exception as error:
            reason, place = _carried(error, Place(inst.loc.filename, inst.loc.line))
            raise _carrier(reason, place) from None


class MarkingLower(RefusingLower):
    def lower_inst(self, inst: Any) -> None:
        call_llvm(self.builder, marker(Place(inst.loc.filename, inst.loc.line)), ir.VoidType())
        super().lower_inst(inst)


def pipeline(lower: type[RefusingLower]) -> type[lowering.Lean]:
    @register_pass(mutates_CFG=False, analysis_only=False)
    class Lowering(typed_passes.NativeLowering):  # type: ignore[misc]
        _name, lowering_class = f"hotloop_custom{lower.__name__}", lower

    class Pipeline(lowering.Lean):
        lowering_pass = Lowering

    return Pipeline


_TYPING = _Typing()


class Lowerer:
    """Lowers the functions of one snapshot."""

    pipelines = pipeline(RefusingLower), pipeline(MarkingLower)  # without and with the markers of lines

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._pipeline = snapshot, self.pipelines[0]
        self._lower = functools.cache(self._lowered)
        for helper in snapshot.helpers:
            register_inline(helper, self._lower)

    def _lowered(self, function: Callable[..., Any], args: tuple[types.Type, ...], result: Any = None) -> Any:
        try:
            return lowering.lower_with(_TYPING, self._pipeline, function, args, result)
        except (errors.NumbaError, errors.UnsupportedBytecodeError) as error:
            code, loc = function.__code__, getattr(error, "loc", None)
            line = loc.line if loc and loc.filename == code.co_filename else code.co_firstlineno
            raise _carrier(*_carried(error, Place(code.co_filename, line))) from None

    def kernel(self, signature: Any, marks_lines: bool) -> Any:
        """Lower the kernel, or refuse it. With `marks_lines`, a call of a `marker` precedes each of its steps."""
        self._pipeline, function = self.pipelines[marks_lines], self._snapshot.function
        cpu_target.target_context.refresh()
        for name, value, place in self._snapshot.named:
            try:
                _TYPING.resolve_value_type(value)
            except (ValueError, errors.NumbaError):
                raise place.refusal(refusals.unusable(name, value)) from None
        try:
            for dispatcher, declared in self._snapshot.signatures:
                if not dispatcher.overloads:
                    for each in declared:
                        dispatcher.compile(each)
                    dispatcher.disable_compile()
            return self._lower(function, signature.args, signature.return_type)
        except errors.NumbaError as error:
            reason, place = _carried(error, Place(function.__code__.co_filename, function.__code__.co_firstlineno))
            raise place.refusal(reason) from None
        finally:
            self._lower.cache_clear()
