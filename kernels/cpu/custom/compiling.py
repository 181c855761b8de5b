"""A user's kernel as the launcher runs it: compiled from a snapshot, inspected, and kept in the disk cache."""

import functools
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from numba import types
from numba.core.compiler_lock import global_compiler_lock

from hotloop.kernels.core import disk_cache
from hotloop.kernels.cpu.jit.compiler import TOOLCHAIN, Variant
from hotloop.kernels.cpu.jit.memory import Ints, Ptr
from hotloop.kernels.cpu.jit.pointers import DTYPES, Parameter, fixed_pointer_type
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel

from . import inspection
from .lowering import Lowerer
from .refusals import Place
from .snapshot import Snapshot

_PUBLIC_MODULE = "hotloop.kernels.primitives"  # its imports reach all that a kernel uses without naming it
_LOADED: dict[str, int] = {}  # addresses by symbol, since a kernel that is defined again may be the same as before


class CustomKernel(Kernel):
    """A kernel whose steps have one more argument than its function: the table of a `runner.CountedSchedule`."""

    def __init__(self, function: Callable[..., None], declared: Sequence[Parameter]) -> None:
        self._stem = "custom_" + re.sub(r"\W", "_", function.__name__, flags=re.ASCII)[:64]
        super().__init__(function, self._stem)
        self._marks_lines = False
        self.declared = declared
        self.parameters = [Item, *(parameter.kind for parameter in declared), Ints]
        self.pointers = [parameter.name for parameter in declared if parameter.kind is Ptr]

    def parameter_types(self, annotations: list[Any], variant: Variant) -> list[types.Type]:
        kinds = annotations[:-1]
        others = iter(super().parameter_types([kind for kind in kinds if kind not in DTYPES], variant))
        return [fixed_pointer_type(kind) if kind in DTYPES else next(others) for kind in kinds]

    @functools.cached_property
    def _snapshot(self) -> Snapshot:
        return Snapshot(self.function)

    @functools.cached_property
    def _lowerer(self) -> Lowerer:
        return Lowerer(self._snapshot)

    def cache_entry(self, variant: Variant, for_library: bool = False) -> str | None:
        """The kernel's entry in the disk cache, or None if it reads something that has no fingerprint."""
        if (fingerprint := self._snapshot.fingerprint) is None:
            return None
        kinds = [(parameter.kind.__name__, parameter.is_read) for parameter in self.declared]
        facts = fingerprint, kinds, variant, for_library, sys.version, np.__version__, *TOOLCHAIN
        return disk_cache.entry(f"hotloop_{self._stem}", _PUBLIC_MODULE, *facts)

    def symbol(self, variant: Variant) -> str:
        """A stored kernel's symbol is the name of its entry, and so is the same in every process."""
        return (self.cache_entry(variant) or super().symbol(variant)).replace("-", "_")

    def watched(self, operation: Callable[..., None]) -> Callable[..., None]:
        """What `launch` calls for the operation that runs this kernel. The debug mode wraps it."""
        return operation

    def _load(self, variant: Variant) -> int:
        if (symbol := self.symbol(variant)) not in _LOADED:
            _LOADED[symbol] = super()._load(variant)
        return _LOADED[symbol]

    def _callees(self, module: llvm.ModuleRef) -> list[str]:
        """The routines that the kernel calls. `inspection` has passed all its other calls."""
        return sorted(f.name for f in module.functions if f.is_declaration and f.name.startswith("hotloop_"))

    def lowered(self, signature: Any) -> Any:
        return self._lowerer.kernel(signature, self._marks_lines)

    @global_compiler_lock  # type: ignore[untyped-decorator]
    def _optimised(self, variant: Variant) -> llvm.ModuleRef:
        try:
            return self._inspected(variant)
        except TypeError:  # the user may mend a helper or a global, and launch again
            for name in "_snapshot", "_lowerer":
                vars(self).pop(name, None)
            raise

    def _read_parameters(self) -> dict[int, str]:
        """The names of the parameters that `inspection` must find no store through, by their numbers."""
        return {number: parameter.name for number, parameter in enumerate(self.declared) if parameter.is_read}

    def _inspected(self, variant: Variant) -> llvm.ModuleRef:
        """The optimised module, unless it has a fault. Only then is it compiled again, to find the line."""
        read, module = self._read_parameters(), super()._optimised(variant)
        if (fault := inspection.first_fault(module, self.symbol(variant), read)) is None:
            return module
        self._marks_lines = True
        try:
            reason, place = inspection.first_fault(super()._optimised(variant), self.symbol(variant), read) or fault
        finally:
            self._marks_lines = False
        code = self.function.__code__
        raise (place or Place(code.co_filename, code.co_firstlineno)).refusal(reason)
