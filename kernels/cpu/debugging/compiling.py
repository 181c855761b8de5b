"""Compiling a user's kernel in the debug mode: with its lines noted, its accesses checked, and its pointers tagged."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import cgutils, codegen, compiler, typed_passes
from numba.core import ir as numba_ir
from numba.core.compiler_machinery import register_pass
from numba.core.lowering import Lower
from numba.core.registry import CPUDispatcher

from hotloop.kernels.core.views import NeedsValues, symbols
from hotloop.kernels.cpu.custom import inspection
from hotloop.kernels.cpu.custom.compiling import CustomKernel
from hotloop.kernels.cpu.custom.lowering import Lowerer, MarkingLower, RefusingLower, pipeline
from hotloop.kernels.cpu.custom.refusals import Place
from hotloop.kernels.cpu.custom.snapshot import Snapshot
from hotloop.kernels.cpu.jit.compiler import (
    ANY_DTYPE,
    ROUTINES,
    DType,
    Routine,
    Variant,
    load_llvm_text,
    variant_of_tag,
)
from hotloop.kernels.cpu.jit.lowering import TextLibrary
from hotloop.kernels.cpu.jit.memory import I64
from hotloop.kernels.cpu.runtime.launcher import Schedule

from . import printing, watch
from .instrumenting import instrumented

_SCHEDULE_WORDS = 5  # at the start of the table that is a step's last argument; the bounds follow them
_ROUTINE_CALL = re.compile(r"(\bcall void) @(hotloop_\w+)\(")
_STEPS = numba_ir.SetItem, numba_ir.StaticSetItem, numba_ir.Jump, numba_ir.Branch


def _emit_call(builder: ir.IRBuilder, routine: Routine, *args: ir.Value) -> ir.Value:
    """Call one of `watch`'s routines."""
    signature = ir.FunctionType(I64 if routine.result else ir.VoidType(), [I64, *(arg.type for arg in args)])
    function = builder.inttoptr(I64(routine.address(ANY_DTYPE)), signature.as_pointer())
    return builder.call(function, [I64(watch.STATE), *args])


class _NotingLower(Lower):  # type: ignore[misc]
    """Notes the line of each step that may access memory or loop, and returns there if the launch has stopped."""

    def pre_lower(self) -> None:
        super().pre_lower()
        self._depth = self.builder.load(I64(watch.STATE + 8 * watch.DEPTH).inttoptr(I64.as_pointer()))

    def lower_inst(self, inst: Any) -> None:
        builder = self.builder
        if isinstance(inst, numba_ir.Return):
            _emit_call(builder, watch.END_FUNCTION, self._depth)
        elif isinstance(inst, _STEPS) or isinstance(getattr(inst, "value", None), numba_ir.Expr):
            place = I64(watch.number_of(Place(inst.loc.filename, inst.loc.line)))
            stopped = _emit_call(builder, watch.BEGIN_STEP, self._depth, place)
            with builder.if_then(cgutils.is_not_null(builder, stopped)):
                self.call_conv.return_exc(builder)
        super().lower_inst(inst)


class _DebugLower(_NotingLower, RefusingLower):
    pass


class _MarkingDebugLower(_NotingLower, MarkingLower):
    pass


class _DebugLowerer(Lowerer):
    pipelines = pipeline(_DebugLower), pipeline(_MarkingDebugLower)


class _HelperLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    """The library of an `@njit` helper, which gives a kernel its text as it was before Numba optimised it."""

    def __init__(self, generator: Any, name: str) -> None:
        super().__init__(generator, name)
        self._unoptimised = TextLibrary(name)

    def add_ir_module(self, module: ir.Module) -> None:
        self._unoptimised.add_ir_module(module)
        super().add_ir_module(module)

    def add_linking_library(self, library: codegen.CodeLibrary) -> None:
        self._unoptimised.add_linking_library(library)
        super().add_linking_library(library)

    def get_llvm_str(self) -> str:
        return str(self._unoptimised._get_module_for_linking())


@register_pass(mutates_CFG=True, analysis_only=False)
class _HelperLowering(typed_passes.NativeLowering):  # type: ignore[misc]
    _name, lowering_class = "hotloop_debug_helper", _NotingLower


class _HelperCompiler(compiler.Compiler):  # type: ignore[misc]
    """Numba's own pipeline, for an `@njit` helper."""

    def define_pipelines(self) -> list[Any]:
        self.state.library = _HelperLibrary(self.state.targetctx.codegen(), self.state.func_id.func_qualname)
        [manager] = super().define_pipelines()
        manager.passes = [
            (_HelperLowering if p is typed_passes.NativeLowering else p, text) for p, text in manager.passes
        ]
        manager.finalize()
        return [manager]


class _DebugSnapshot(Snapshot):
    allows_print = True

    def _value(self, value: Any) -> Any:
        return printing.print if value is print else super()._value(value)

    def _helper(self, helper: Any) -> Any:
        if isinstance(copy := super()._helper(helper), CPUDispatcher):
            copy._compiler.pipeline_class = _HelperCompiler
            copy.targetoptions["_nrt"] = False  # only Numba's optimiser would remove the counting of references
        return copy


def _checked_text(module: llvm.ModuleRef) -> str:
    """A module's text with its accesses checked, and with calls of routines whose accesses are checked too."""

    def checked_call(call: re.Match[str]) -> str:
        if inspection.MARKER.search(call[0]):
            return call[0]
        return f"{call[1]} inttoptr (i64 {_checked_routine(call[2])} to ptr)("

    return _ROUTINE_CALL.sub(checked_call, instrumented(str(module)))


@functools.cache
def _checked_routine(symbol: str) -> int:
    """The address of a copy of one of our routines, such as the micro-kernel, that checks its accesses."""
    name, _, tag = symbol.removeprefix("hotloop_").rpartition("_")
    text = _checked_text(ROUTINES[name]._optimised(variant_of_tag(tag)))
    return load_llvm_text(text.replace(f"@{symbol}(", f"@checked_{symbol}("), f"checked_{symbol}")


class _CheckedLibrary(NamedTuple):
    """Stands for a kernel's library where that is linked, which is just before it is optimised."""

    library: TextLibrary

    def link_into(self, module: llvm.ModuleRef) -> None:
        plain = llvm.parse_assembly(str(self.library.create_ir_module("checked")))
        self.library.link_into(plain)
        module.link_in(llvm.parse_assembly(_checked_text(plain)))


class DebugKernel(CustomKernel):
    """A user's kernel in the debug mode. Its code holds addresses of this process, so it is not kept on disk."""

    @functools.cached_property
    def _snapshot(self) -> Snapshot:
        return _DebugSnapshot(self.function)

    @functools.cached_property
    def _lowerer(self) -> Lowerer:
        return _DebugLowerer(self._snapshot)

    def _read_parameters(self) -> dict[int, str]:
        """A store through a `Read` pointer is found when it is made, since the checks hide it from `inspection`."""
        return {}

    def cache_entry(self, variant: Variant, for_library: bool = False) -> None:
        return None

    def lowered(self, signature: Any) -> Any:
        lowered = super().lowered(signature)
        return lowered._replace(library=_CheckedLibrary(lowered.library))

    def emit_entry(self, context: Any, module: ir.Module, variant: Variant, call_body: Callable[..., Any]) -> None:
        def call_with_tags(builder: ir.IRBuilder, args: list[ir.Value]) -> Any:
            def tagged(value: ir.Value, region: int) -> ir.Value:
                if not isinstance(value.type, ir.PointerType):
                    return value
                return builder.inttoptr(builder.add(builder.ptrtoint(value, I64), I64(watch.tag(region))), value.type)

            words, (item, *given) = builder.function.args[0], args
            phase, lap, number, scratch, shared = cgutils.unpack_tuple(builder, item, 5)
            bounds = builder.add(builder.load(builder.gep(words, [I64(len(given))])), I64(8 * _SCHEDULE_WORDS))
            _emit_call(builder, watch.BEGIN_ITEM, words, bounds, phase, number, scratch, shared)
            fields = [phase, lap, number, tagged(scratch, watch.SCRATCH), tagged(shared, watch.SHARED)]
            given = [tagged(value, region) for region, value in enumerate(given, watch.FIRST_PARAMETER)]
            return call_body(builder, [cgutils.make_anonymous_struct(builder, fields), *given])

        super().emit_entry(context, module, variant, call_with_tags)

    def add_step(self, dtype: DType, schedule: Schedule, *args: Any) -> None:
        """Add a launch on one thread, which takes the items in order, with each region's bounds in its table."""
        *given, counts = args
        size, bounds = dtype.itemsize, list[int]()
        for room in schedule.scratch_bytes, schedule.shared_bytes:
            bounds += room // size, size, 0
        for parameter, value in zip(self.declared, given, strict=True):
            is_array = parameter.is_pointer and value is not None
            bounds += (value.size, value.itemsize, parameter.is_read) if is_array else (watch.ABSENT, 1, 0)
        assert len(counts) == _SCHEDULE_WORDS
        schedule.work = 0
        super().add_step(dtype, schedule, *given, (*counts, *bounds))

    def watched(self, operation: Callable[..., None]) -> Callable[..., None]:
        """The operation that launches this kernel, made to raise the kernel's faults."""

        def launch(*args: Any) -> None:
            if symbols(args):
                raise NeedsValues(f"{self.function.__name__} is in the debug mode, so only Python can launch it")
            with watch.watching([parameter.name for parameter in self.declared]):
                operation(*args)

        return launch
