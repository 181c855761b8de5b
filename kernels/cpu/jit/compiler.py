"""Compiling Python functions to machine code with a C signature. Every LLVM option is set here.

Numba does the typing and `lowering`, in nopython mode. Left to itself, it would also optimise and assemble each helper
once alone and again in each caller; here a function and its helpers go through LLVM once, together.

`@inline` marks a helper that is compiled into its callers. `@routine` marks a function that is compiled once per dtype,
cached on its own and called by the others, or from Python. Plain `@njit` helpers work too.
"""

import ctypes
import functools
import inspect
import logging
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

import llvmlite
import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba import config, from_dtype, types
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import lower_builtin, type_callable

from hotloop.kernels.core import disk_cache

from . import target
from .lowering import collector_paused, lower, trim
from .memory import PointerType, Struct, call_llvm, numba_type

F = TypeVar("F", bound=Callable[..., Any])
DType = np.dtype[Any]

ANY_DTYPE = np.dtype(np.float32)  # for routines that handle no reals, so that one copy serves all
_LOG = logging.getLogger("hotloop.compile")
_LIBC = {"memcpy", "memmove", "memset"}  # the only outside functions that compiled code may need
_TOOLCHAIN = numba.__version__, llvmlite.__version__, target.TRIPLE, target.NAME, target.FEATURES, target.VECTOR_BITS
ROUTINES: dict[str, "Routine"] = {}

if hasattr(os, "register_at_fork"):  # a fork waits for a compile in another thread, which would never end in the child
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def _register(function: Callable[..., Any], typer: Callable[..., Any], emit: Callable[..., Any]) -> None:
    """Make `function` callable from nopython code."""
    typer.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    type_callable(function)(lambda context: typer)
    lower_builtin(function, types.VarArg(types.Any))(emit)


def inline(function: F) -> F:
    """Compile `function` into each of its callers, for the types that they pass. Arguments go by position."""

    def typer(*args: types.Type) -> Any:
        return lower(function, tuple(map(types.unliteral, args))).signature

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        lowered = lower(function, tuple(sig.args))
        context.add_linking_libs([lowered.library])
        return context.call_internal(builder, lowered.fndesc, sig, args)

    _register(function, typer, emit)
    return function


def c_name(definition: Any) -> str:
    """The C name of a function or a struct. It includes the module's path below `cpu`, so that no two collide."""
    return f"{definition.__module__.rpartition('.cpu.')[2]}.{definition.__name__.strip('_')}".replace(".", "_")


class Routine:
    """A function that is compiled, per dtype, to a C function whose signature its annotations give."""

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        self.function = function
        self.name = name or c_name(function)
        annotated = inspect.signature(function, eval_str=True)
        self.parameters = [p.annotation for p in annotated.parameters.values()]
        self.result = annotated.return_annotation
        self.is_stored = disk_cache.covers(function.__module__)
        if not self.is_stored:
            self.name += f"_{len(ROUTINES)}"  # it may be defined again, as in a notebook
        self._addresses: dict[DType, int] = {}
        self._callables: dict[DType, Callable[..., Any]] = {}
        if ROUTINES.setdefault(self.name, self) is not self:
            raise ValueError(f"there is a routine named {self.name} already")

    def symbol(self, real: types.Float | DType) -> str:
        return f"hotloop_{self.name}_{real}"

    def cache_entry(self, dtype: DType, for_library: bool = False) -> str | None:
        """The routine's entry in the disk cache, or None for a user's routine, which is not stored."""
        name = self.symbol(dtype) + "_pic" * for_library
        return disk_cache.entry(name, self.function.__module__, *_TOOLCHAIN) if self.is_stored else None

    def signature(self, real: types.Float) -> Any:
        return numba_type(self.result, real)(*(numba_type(p, real) for p in self.parameters))

    def address(self, dtype: DType) -> int:
        """The address of the machine code. The first use loads it from the disk cache or compiles it."""
        if dtype not in self._addresses:
            with global_compiler_lock:
                if dtype not in self._addresses:
                    self._addresses[dtype] = self._load(dtype)
        return self._addresses[dtype]

    def __call__(self, dtype: DType, *args: int | Struct) -> Any:
        """Call from Python, without the GIL. Only for routines of integers and structs; a pointer is its address."""
        if dtype not in self._callables:
            kinds = [ctypes.POINTER(p) if issubclass(p, Struct) else ctypes.c_int64 for p in self.parameters]
            result = ctypes.c_int64 if self.result is int else None
            self._callables[dtype] = ctypes.CFUNCTYPE(result, *kinds)(self.address(dtype))
        return self._callables[dtype](*args)

    def assembly(self, dtype: DType) -> str:
        """The routine's assembly code for this dtype."""
        return target.machine().emit_assembly(self._optimised(from_dtype(dtype)))

    def _load(self, dtype: DType) -> int:
        real = from_dtype(dtype)
        callees, code = self.object_file(dtype)
        for callee, callee_dtype in callees:
            callee.address(callee_dtype)
        return _load_object(code, self.symbol(real))

    def object_file(self, dtype: DType, for_library: bool = False) -> tuple[list[tuple["Routine", DType]], bytes]:
        """The routines that this one calls, and its object code: for this process, or for a shared library."""
        real = from_dtype(dtype)
        key = self.cache_entry(dtype, for_library)
        entry = None if key is None else disk_cache.read(key)  # a line of the symbols that it calls; an object file
        if entry is None:
            if config.DISABLE_JIT:
                raise RuntimeError("kernels cannot be interpreted: unset NUMBA_DISABLE_JIT to compile them")
            _LOG.info("compiling %s for %s", self.name, dtype)
            module = self._optimised(real)
            entry = " ".join(self._callees(module)).encode() + b"\n" + target.machine(for_library).emit_object(module)
            if key is not None:
                disk_cache.write(key, entry)
        callees, _, code = entry.partition(b"\n")
        pairs = (callee.removeprefix("hotloop_").rpartition("_") for callee in callees.decode().split())
        return [(ROUTINES[name], np.dtype(real_name)) for name, _, real_name in pairs], code

    def _callees(self, module: llvm.ModuleRef) -> list[str]:
        needed = {f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")} - _LIBC
        if outside := sorted(name for name in needed if not name.startswith("hotloop_")):
            raise TypeError(f"{self.name} must neither allocate nor call a library, but it needs {outside}")
        return sorted(needed)

    @global_compiler_lock  # type: ignore[untyped-decorator]
    @collector_paused()
    def _optimised(self, real: types.Float) -> llvm.ModuleRef:
        trim()
        signature = self.signature(real)
        lowered = lower(self.function, signature.args, signature.return_type)
        context = lowered.target_context
        entry = context.create_module(self.name)
        body = context.declare_function(entry, lowered.fndesc)

        def call_body(builder: ir.IRBuilder, args: list[ir.Value]) -> ir.Value:
            return context.call_conv.call_function(builder, body, signature.return_type, signature.args, args)[1]

        self.emit_entry(context, entry, real, call_body)
        module = llvm.parse_assembly(str(entry))
        for text in lowered.library.texts(set()):
            part = llvm.parse_assembly(text)
            for function in part.functions:
                if not function.is_declaration:
                    function.linkage = "weak_odr"  # several of Numba's libraries may define one helper
            module.link_in(part)
        for value in (*module.functions, *module.global_variables):
            if not value.is_declaration and value.name != self.symbol(real):
                value.linkage = "internal"
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        # Kernels are vectorised and unrolled by hand; more of either only costs compile time.
        options.loop_vectorization = options.slp_vectorization = False
        options.loop_unrolling = options.loop_interleaving = False
        passes = llvm.create_pass_builder(target.machine(), options)
        passes.getModulePassManager().run(module, passes)
        return module

    def emit_entry(self, context: Any, module: ir.Module, real: types.Float, call_body: Callable[..., Any]) -> None:
        """Write the C function, which calls the Python function's body through `call_body(builder, args)`."""
        signature = self.signature(real)
        result = ir.VoidType() if self.result is None else context.get_value_type(signature.return_type)
        kind = ir.FunctionType(result, [context.get_value_type(arg) for arg in signature.args])
        function = ir.Function(module, kind, self.symbol(real))
        builder = ir.IRBuilder(function.append_basic_block())
        value = call_body(builder, list(function.args))
        if self.result is None:
            builder.ret_void()
        else:
            builder.ret(value)


class SizingRoutine(Routine):
    """A routine that derives block sizes in one struct of integers.

    Compiling it takes as long as a thousand calls in Python, so it runs in Python until it is in the disk cache, or has
    been called so often that a compile pays.
    """

    _patience = 1.0  # the seconds left to spend in Python

    @functools.cached_property
    def _is_on_disk(self) -> bool:
        return (entry := self.cache_entry(ANY_DTYPE)) is not None and disk_cache.has(entry)

    def __call__(self, dtype: DType, *args: int | Struct) -> Any:
        if self._patience <= 0 or dtype in self._addresses or self._is_on_disk:
            return super().__call__(dtype, *args)
        start = time.perf_counter()
        result = self.function(*args)
        self._patience -= time.perf_counter() - start
        return result


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())


def _load_object(code: bytes, symbol: str) -> int:
    engine = _engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(symbol)


def load_llvm_text(text: str, symbol: str) -> int:
    """Compile a small module of LLVM IR, and return the address of its function `symbol`."""
    with global_compiler_lock:
        return _load_object(target.machine().emit_object(llvm.parse_assembly(text)), symbol)


def routine(function: F) -> F:
    """Compile `function` on its own, for the dtype of its first pointer to reals, and let compiled code call it."""
    compiled = Routine(function)

    def real_of(args: tuple[types.Type, ...]) -> types.Float:
        return next(a.dtype for a in args if isinstance(a, PointerType) and isinstance(a.dtype, types.Float))

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        call_llvm(builder, compiled.symbol(real_of(sig.args)), ir.VoidType(), *args)
        return context.get_dummy_value()

    _register(function, lambda *args: compiled.signature(real_of(args)), emit)
    return function
