"""Numba's part of a compile: type inference and lowering to LLVM IR, with only the passes that kernels need."""

import contextlib
import functools
import gc
import operator
from collections.abc import Callable, Iterator
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, compiler, lowering, typed_passes
from numba.core import untyped_passes as untyped
from numba.core.compiler_machinery import PassManager, register_pass
from numba.core.registry import cpu_target
from numba.extending import intrinsic


class Lower(lowering.Lower):  # type: ignore[misc]
    def lower_binop(self, result: types.Type, expr: Any, op: Any) -> ir.Value:
        """Lower an operator directly. Numba would first search three times for a constant-operand form, which only
        powers have.
        """
        if op in (operator.pow, operator.ipow):
            return super().lower_binop(result, expr, op)
        context, signature = self.context, self.fndesc.calltypes[expr]
        pairs = zip((expr.lhs.name, expr.rhs.name), signature.args, strict=True)
        args = [context.cast(self.builder, self.loadvar(name), self.typeof(name), kind) for name, kind in pairs]
        function = context.typing_context.resolve_value_type(op)
        value = context.get_function(function, _signature_of(function, signature.args))(self.builder, args)
        return context.cast(self.builder, value, signature.return_type, result)

    def alloca_lltype(self, name: str, lltype: ir.Type, datamodel: Any = None) -> ir.Value:
        """A variable's memory, without the debugging information for which Numba would ask LLVM for its size."""
        return cgutils.alloca_once(self.builder, lltype, name=name)


@functools.cache
def _signature_of(function: types.Function, args: tuple[types.Type, ...]) -> Any:
    return function.get_call_type(cpu_target.typing_context, args, {})


def _extreme(builtin: Callable[..., Any], sign: str) -> Any:
    """`min` or `max`, emitted directly for integers. Numba would compile a function for each set of argument types."""

    def definition(typing: Any, *given: types.Type) -> Any:
        given, function = tuple(map(types.unliteral, given)), typing.resolve_value_type(builtin)
        signature = None if len(given) > 1 and set(given) == {types.int64} else _signature_of(function, given)

        def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
            values = cgutils.unpack_tuple(builder, args[0])
            if signature is None:
                return functools.reduce(lambda a, b: builder.select(builder.icmp_signed(sign, b, a), b, a), values)
            is_starred = isinstance(signature.args[0], types.StarArgTuple | types.StarArgUniTuple)
            return context.get_function(function, signature)(builder, args if is_starred else values)

        return (types.int64 if signature is None else signature.return_type)(types.StarArgTuple.from_types(given)), emit

    return intrinsic(definition)


_MIN, _MAX = _extreme(min, "<"), _extreme(max, ">")


class Typing:
    """Numba's typing context, memoised: unaided, it tries dozens of templates each time it meets `int + int`."""

    def __init__(self) -> None:
        self._known: dict[Any, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(cpu_target.typing_context, name)

    def resolve_value_type(self, value: Any) -> types.Type:
        return cpu_target.typing_context.resolve_value_type(_MIN if value is min else _MAX if value is max else value)

    def resolve_function_type(self, function: Any, args: Any, options: Any) -> Any:
        if options or (key := (function, tuple(args))) not in self._known:
            signature = cpu_target.typing_context.resolve_function_type(function, args, options)
            if options or signature is None:
                return signature
            self._known[key] = signature
        return self._known[key]


@register_pass(mutates_CFG=False, analysis_only=False)
class _Lowering(typed_passes.NativeLowering):  # type: ignore[misc]
    _name, lowering_class = "hotloop_lowering", Lower


class Lean(compiler.CompilerBase):  # type: ignore[misc]
    """Numba's pipeline without the passes for closures, literals, SSA and lifetimes: nothing is reference-counted."""

    lowering_pass: Any = _Lowering

    def define_pipelines(self) -> list[Any]:
        manager, reading = PassManager("lean"), (untyped.TranslateByteCode, untyped.FixupArgs)
        typed = typed_passes.NopythonTypeInference, self.lowering_pass, typed_passes.NoPythonBackend
        for compiler_pass in *reading, *typed:
            manager.add_pass(compiler_pass)
        manager.finalize()
        return [manager]


TYPING = Typing()
_MOST_LOWERED = 256  # functions, of about 200 KB each


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would scan a compile's millions of objects again and again."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()


class TextLibrary(codegen.CodeLibrary):  # type: ignore[misc]
    """Collects the LLVM modules that Numba lowers a function to, and does not optimise them.

    Plain `@njit` code can link one too. Numba's `_reload_init` holds what must run before such code is loaded.
    """

    def __init__(self, name: str) -> None:
        super().__init__(cpu_target.target_context.codegen(), name)
        self.modules: list[ir.Module] = []
        self.callees: list[codegen.CodeLibrary] = []

    def add_ir_module(self, module: ir.Module) -> None:
        self.modules.append(module)

    def add_linking_library(self, library: codegen.CodeLibrary) -> None:
        self.callees.append(library)
        self._reload_init.update(library._reload_init)

    def texts(self, seen: set[codegen.CodeLibrary]) -> Iterator[str]:
        """The IR of this library and of all that it calls, except the libraries in `seen`."""
        yield from map(str, self.modules)
        for library in self.callees:
            if library not in seen:
                seen.add(library)
                yield from library.texts(seen) if isinstance(library, TextLibrary) else [library.get_llvm_str()]

    def link_into(self, module: llvm.ModuleRef) -> None:
        """Add this library, and all that it calls, to a module."""
        for text in self.texts(set()):
            part = llvm.parse_assembly(text)
            for function in part.functions:
                if not function.is_declaration:
                    function.linkage = "weak_odr"  # several of Numba's libraries may define one helper
            module.link_in(part)

    def _get_module_for_linking(self) -> llvm.ModuleRef:
        for prepare in self._reload_init:
            prepare()
        module = llvm.parse_assembly(str(self.create_ir_module(self.name)))
        self.link_into(module)
        for function in module.functions:
            if not function.is_declaration:
                function.linkage = "linkonce_odr"
        return module

    def finalize(self) -> None:
        """There is nothing to finish."""

    get_function = get_llvm_str = get_asm_str = None  # Numba asks for these only to run or show a function


def trim() -> None:
    """Drop the lowered functions if there are many. Call it between compiles, which need each several times."""
    if lower.cache_info().currsize > _MOST_LOWERED:
        lower.cache_clear()


@functools.cache
def lower(function: Callable[..., Any], args: tuple[types.Type, ...], result: types.Type | None = None) -> Any:
    return lower_with(TYPING, Lean, function, args, result)


def lower_with(
    typing: Typing, pipeline: type[Lean], function: Callable[..., Any], args: tuple[types.Type, ...], result: Any
) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
    flags.forceinline = True
    flags.nrt = False  # so that an allocation is a compile error
    flags.error_model = "numpy"  # division by zero raises nothing. No fast-math flag is set: NaN and infinity are kept
    contexts, library = (typing, cpu_target.target_context), TextLibrary(function.__qualname__)
    return compiler.compile_extra(*contexts, function, args, result, flags, {}, library, pipeline)
