"""Compiling Python functions to machine code with a C signature. Every LLVM option is set here.

Numba does the typing and `lowering`, in nopython mode. Left to itself, it would also optimise and assemble each helper
once alone and again in each caller; here a function and its helpers go through LLVM once, together.

`@inline` marks a helper that is compiled into its callers. `@routine` marks a function that is compiled once per dtype,
cached on its own and called by the others, or from Python. Plain `@njit` helpers work too.

In float32, each pointer to reals may be narrow. Each such mix of dtypes is a *variant*, which is compiled on first use.
"""

import ctypes
import functools
import inspect
import itertools
import logging
import os
import time
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import llvmlite
import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba import config, from_dtype, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.imputils import impl_ret_borrowed
from numba.extending import lower_builtin, type_callable

from hotloop.kernels.core import disk_cache, dtypes

from . import target
from .conversions import ELEMENTS
from .lowering import collector_paused, lower, trim
from .memory import NarrowPointerType, Ptr, Struct, call_llvm, numba_type, pointer_type

F = TypeVar("F", bound=Callable[..., Any])
DType = np.dtype[Any]
Variant: TypeAlias = DType | tuple[DType, ...]  # the dtype of all `Ptr` parameters; or, if one is narrow, of each

ANY_DTYPE = np.dtype(np.float32)  # for routines that handle no reals, so that one copy serves all
_LOG = logging.getLogger("hotloop.compile")
LIBC = {"memcpy", "memmove", "memset"}  # the only outside functions that compiled code may need
TOOLCHAIN = numba.__version__, llvmlite.__version__, target.TRIPLE, target.NAME, target.FEATURES, target.VECTOR_BITS
ROUTINES: dict[str, "Routine"] = {}
INLINED: set[Callable[..., Any]] = set()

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
    INLINED.add(function)
    return register_inline(function, lower)


def register_inline(function: F, lower: Callable[..., Any]) -> F:
    """Make `function` callable from nopython code, as `lower(function, types)` lowers it."""

    def typer(*args: types.Type) -> Any:
        return lower(function, tuple(map(types.unliteral, args))).signature

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        lowered = lower(function, tuple(sig.args))
        context.add_linking_libs([lowered.library])
        result = context.call_internal(builder, lowered.fndesc, sig, args)
        return impl_ret_borrowed(context, builder, sig.return_type, result)  # a helper counts no references

    _register(function, typer, emit)
    return function


def c_name(definition: Any) -> str:
    """The C name of a function or a struct. It includes the module's path below `cpu`, so that no two collide."""
    return f"{definition.__module__.rpartition('.cpu.')[2]}.{definition.__name__.strip('_')}".replace(".", "_")


def real_type(variant: Variant) -> types.Float:
    """The type in which a variant computes."""
    return types.float32 if isinstance(variant, tuple) else from_dtype(variant)


def _tag(variant: Variant) -> str:
    return "x".join(dtype.name for dtype in variant) if isinstance(variant, tuple) else variant.name


def variant_of_tag(tag: str) -> Variant:
    found = tuple(map(dtypes.named, tag.split("x")))
    return found if any(dtype in ELEMENTS for dtype in found) else found[0]


class Routine:
    """A function that is compiled, per variant, to a C function whose signature its annotations give."""

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        self.function = function
        self.name = name or c_name(function)
        annotated = inspect.signature(function, eval_str=True)
        self.parameters = [p.annotation for p in annotated.parameters.values()]
        self.result = annotated.return_annotation
        self.is_stored = disk_cache.covers(function.__module__)
        if not self.is_stored:
            self.name += f"_{len(ROUTINES)}"  # it may be defined again, as in a notebook
        self.pointers = [name for name, p in annotated.parameters.items() if p.annotation is Ptr]
        self._addresses: dict[Variant, int] = {}
        self._callables: dict[DType, Callable[..., Any]] = {}
        if ROUTINES.setdefault(self.name, self) is not self:
            raise ValueError(f"there is a routine named {self.name} already")

    def variant(self, dtype: DType, **stored: DType) -> Variant:
        """The variant that computes as on `dtype`, and whose `Ptr` parameters of these names are `stored` so."""
        assert stored.keys() <= set(self.pointers), f"{self.name} has only the pointers {self.pointers}"
        real = dtypes.widened(dtype)
        narrow = {name: given for name, given in stored.items() if given in ELEMENTS}
        assert not narrow or real == dtypes.FLOAT32
        return tuple([narrow.get(name, real) for name in self.pointers]) if narrow else real

    def symbol(self, variant: Variant) -> str:
        return f"hotloop_{self.name}_{_tag(variant)}"

    def cache_entry(self, variant: Variant, for_library: bool = False) -> str | None:
        """The routine's entry in the disk cache, or None for a user's routine, which is not stored."""
        name = self.symbol(variant) + "_pic" * for_library
        return disk_cache.entry(name, self.function.__module__, *TOOLCHAIN) if self.is_stored else None

    def parameter_types(self, annotations: list[Any], variant: Variant) -> list[types.Type]:
        stored = iter(variant) if isinstance(variant, tuple) else itertools.repeat(variant)
        return [pointer_type(next(stored)) if p is Ptr else numba_type(p, real_type(variant)) for p in annotations]

    def signature(self, variant: Variant) -> Any:
        return numba_type(self.result, real_type(variant))(*self.parameter_types(self.parameters, variant))

    def address(self, dtype: DType, **stored: DType) -> int:
        """The address of a `variant`'s machine code. The first use loads it from the disk cache or compiles it."""
        return self.address_for(self.variant(dtype, **stored))

    def address_for(self, variant: Variant) -> int:
        if variant not in self._addresses:
            with global_compiler_lock:
                if variant not in self._addresses:
                    self._addresses[variant] = self._load(variant)
        return self._addresses[variant]

    def __call__(self, dtype: DType, *args: int | Struct) -> Any:
        """Call from Python, without the GIL. Only for routines of integers and structs; a pointer is its address."""
        if dtype not in self._callables:
            kinds = [ctypes.POINTER(p) if issubclass(p, Struct) else ctypes.c_int64 for p in self.parameters]
            result = ctypes.c_int64 if self.result is int else None
            self._callables[dtype] = ctypes.CFUNCTYPE(result, *kinds)(self.address(dtype))
        return self._callables[dtype](*args)

    def assembly(self, dtype: DType, **stored: DType) -> str:
        """The assembly code of a `variant`."""
        return target.machine().emit_assembly(self._optimised(self.variant(dtype, **stored)))

    def _load(self, variant: Variant) -> int:
        callees, code = self.object_file(variant)
        for callee, callee_variant in callees:
            callee.address_for(callee_variant)
        return _load_object(code, self.symbol(variant))

    def object_file(self, variant: Variant, for_library: bool = False) -> tuple[list[tuple["Routine", Variant]], bytes]:
        """The routines that this one calls, and its object code: for this process, or for a shared library."""
        key = self.cache_entry(variant, for_library)
        entry = None if key is None else disk_cache.read(key)  # a line of the symbols that it calls; an object file
        if entry is None:
            if config.DISABLE_JIT:
                raise RuntimeError("kernels cannot be interpreted: unset NUMBA_DISABLE_JIT to compile them")
            _LOG.info("compiling %s for %s", self.name, _tag(variant).replace("x", ", "))
            module = self._optimised(variant)
            entry = " ".join(self._callees(module)).encode() + b"\n" + target.machine(for_library).emit_object(module)
            if key is not None:
                disk_cache.write(key, entry)
        callees, _, code = entry.partition(b"\n")
        pairs = (callee.removeprefix("hotloop_").rpartition("_") for callee in callees.decode().split())
        return [(ROUTINES[name], variant_of_tag(tag)) for name, _, tag in pairs], code

    def _callees(self, module: llvm.ModuleRef) -> list[str]:
        needed = {f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")} - LIBC
        if outside := sorted(name for name in needed if not name.startswith("hotloop_")):
            raise TypeError(f"{self.name} must neither allocate nor call a library, but it needs {outside}")
        return sorted(needed)

    def lowered(self, signature: Any) -> Any:
        """Numba's result of typing and lowering the function."""
        return lower(self.function, signature.args, signature.return_type)

    @global_compiler_lock  # type: ignore[untyped-decorator]
    @collector_paused()
    def _optimised(self, variant: Variant) -> llvm.ModuleRef:
        trim()
        signature = self.signature(variant)
        lowered = self.lowered(signature)
        context = lowered.target_context
        entry = context.create_module(self.name)
        body = context.declare_function(entry, lowered.fndesc)

        def call_body(builder: ir.IRBuilder, args: list[ir.Value]) -> ir.Value:
            return context.call_conv.call_function(builder, body, signature.return_type, signature.args, args)[1]

        self.emit_entry(context, entry, variant, call_body)
        module = llvm.parse_assembly(str(entry))
        lowered.library.link_into(module)
        for value in (*module.functions, *module.global_variables):
            if not value.is_declaration and value.name != self.symbol(variant):
                value.linkage = "internal"
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        # Kernels are vectorised and unrolled by hand; more of either only costs compile time.
        options.loop_vectorization = options.slp_vectorization = False
        options.loop_unrolling = options.loop_interleaving = False
        passes = llvm.create_pass_builder(target.machine(), options)
        passes.getModulePassManager().run(module, passes)
        return module

    def emit_entry(self, context: Any, module: ir.Module, variant: Variant, call_body: Callable[..., Any]) -> None:
        """Write the C function, which calls the Python function's body through `call_body(builder, args)`."""
        signature = self.signature(variant)
        result = ir.VoidType() if self.result is None else context.get_value_type(signature.return_type)
        kind = ir.FunctionType(result, [context.get_value_type(arg) for arg in signature.args])
        function = ir.Function(module, kind, self.symbol(variant))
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


def _offer_to_numba(name: str, tag: str) -> None:
    """Load a routine, and let plain `@njit` code find it by its symbol."""
    llvm.add_symbol(ROUTINES[name].symbol(variant_of_tag(tag)), ROUTINES[name].address_for(variant_of_tag(tag)))


def linked(compiled: Routine) -> Callable[..., Any]:
    """The function by which compiled code calls a routine: by the symbol of the variant that its pointers make."""

    def variant_of(args: tuple[types.Type, ...]) -> Variant:
        reals = [arg for arg, p in zip(args, compiled.parameters, strict=True) if p is Ptr]
        pairs = zip(compiled.pointers, reals, strict=True)
        stored = {name: arg.stored for name, arg in pairs if isinstance(arg, NarrowPointerType)}
        return compiled.variant(np.dtype(reals[0].dtype.name), **stored)

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        variant = variant_of(sig.args)
        context.active_code_library._reload_init.add(functools.partial(_offer_to_numba, compiled.name, _tag(variant)))
        call_llvm(builder, compiled.symbol(variant), ir.VoidType(), *args)
        return context.get_dummy_value()

    _register(compiled.function, lambda *args: compiled.signature(variant_of(args)), emit)
    return compiled.function


def routine(function: F) -> F:
    """Compile `function` on its own, and let compiled code call it."""
    linked(Routine(function))
    return function
