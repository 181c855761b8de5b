"""Telling Numba of the operations. This compiles nothing, and the rest of the package is loaded at the first call."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from numba import prange, types
from numba.core import analysis, ir
from numba.core.dispatcher import Dispatcher
from numba.core.errors import ConstantInferenceError
from numba.core.rewrites import Rewrite, register_rewrite
from numba.core.typing.templates import AttributeTemplate, infer_getattr, infer_global
from numba.core.typing.typeof import Purpose
from numba.extending import lower_builtin, lower_getattr, models, register_model, typeof_impl

from hotloop.kernels.core.packing import Packed
from hotloop.kernels.ops.custom import kernel

from . import errors
from .constants import Constant, ConstantType

_OPERATIONS: set[Any] = set()


class OperationType(types.Callable, types.Dummy):  # type: ignore[misc]
    """The type of an operation, or of one kernel's `launch`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        super().__init__(f"{function.__qualname__}({id(getattr(function, '__self__', function)):#x})")

    def get_call_type(self, context: Any, args: Any, keywords: Any) -> Any:
        from . import lowering

        return lowering.signature_of(self.function, args, dict(keywords))

    def get_call_signatures(self) -> tuple[list[Any], bool]:
        return [], True

    def get_impl_key(self, signature: Any) -> Any:
        return OperationType


register_model(OperationType)(models.OpaqueModel)


@lower_builtin(OperationType, types.VarArg(types.Any))  # type: ignore[untyped-decorator]
def _lower_call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    from . import lowering

    return lowering.emit_call(context, builder, signature, values)


def _is_operation(callee: Any) -> bool:
    if inspect.ismethod(callee):
        return isinstance(callee.__self__, kernel)
    return inspect.isfunction(callee) and callee in _OPERATIONS


def _may_call_operation(callee: Any) -> bool:
    """Whether this is an operation, or an `@njit` function that names one, directly or through others."""
    if isinstance(callee, Dispatcher) and callee.targetoptions.get("inline", "never") != "never":
        return False  # its statements will replace the call, and must not run on after an exception
    found, seen = [callee], set()
    for value in found:
        if _is_operation(value) or isinstance(value, kernel):
            return True
        if isinstance(value, Dispatcher) and value not in seen:
            seen.add(value)
            function, names = value.py_func, value.py_func.__code__.co_names
            named = [function.__globals__.get(name) for name in names]
            with contextlib.suppress(ValueError):  # a variable that is not assigned yet
                named += [cell.cell_contents for cell in function.__closure__ or ()]
            for part in named:
                if inspect.ismodule(part):
                    named += [
                        vars(part).get(name) for name in names if all(vars(part).get(name) is not v for v in named)
                    ]
            found += named
    return False


def _typeof_constant(value: Any, context: Any) -> ConstantType | None:
    """As an argument from Python, each such object would be compiled for, and then kept for good."""
    return ConstantType(value) if context.purpose is Purpose.constant else None


typeof_impl.register(Packed, _typeof_constant)
typeof_impl.register(kernel, _typeof_constant)


@infer_getattr
class _KernelAttributes(AttributeTemplate):  # type: ignore[misc]
    key = ConstantType

    def resolve_launch(self, constant: ConstantType) -> OperationType | None:
        return OperationType(constant.value.launch) if isinstance(constant.value, kernel) else None


lower_getattr(ConstantType, "launch")(lambda context, *_: context.get_dummy_value())


@register_rewrite("before-inference")
class _PrepareCalls(Rewrite):  # type: ignore[misc]
    """Changes, in place, a function that calls an operation. It leaves all others as they are.

    A formula among the arguments becomes a `Constant`, since Numba has no type for a plain function. And `prange`
    loops get what `errors` needs to raise their calls' exceptions.
    """

    def __init__(self, state: Any) -> None:
        self._is_parallel = getattr(getattr(getattr(state, "flags", None), "auto_parallel", None), "enabled", False)
        self._assignments: dict[str, list[Any]] | None = None

    def match(self, function: Any, *_: Any) -> bool:
        if self._assignments is None:
            self._function, self._assignments = function, {}
            for block in function.blocks.values():
                for assignment in block.find_insts(ir.Assign):
                    self._assignments.setdefault(assignment.target.name, []).append(assignment)
            for call in [*self._calls(function.blocks, _is_operation)]:
                for argument in (*call.args, *dict(call.kws).values()):
                    self._keep_formula(argument)
            if self._is_parallel and not function.func_id.is_generator:
                self._prepare_loops()
        return False

    def _origin(self, variable: Any) -> Any:
        """The only assignment that gives a variable its value, or None."""
        seen = set()
        while len(found := (self._assignments or {}).get(variable.name, [])) == 1 and variable.name not in seen:
            seen.add(variable.name)
            if not isinstance(variable := found[0].value, ir.Var):
                return found[0]
        return None

    def _global(self, variable: Any) -> Any:
        """The global or the attribute of a module that a variable holds, or None."""
        value = getattr(self._origin(variable), "value", None)
        if isinstance(value, ir.Global | ir.FreeVar):
            return value.value
        if isinstance(value, ir.Expr) and value.op == "getattr" and self._origin(value.value) is not None:
            owner = self._global(value.value)
            return getattr(owner, value.attr, None) if inspect.ismodule(owner) or isinstance(owner, kernel) else None
        return None

    def _calls(self, labels: Iterable[int], is_wanted: Callable[[Any], bool]) -> Iterator[Any]:
        for label in labels:
            yield from (c for c in self._function.blocks[label].find_exprs("call") if is_wanted(self._global(c.func)))

    def _keep_formula(self, argument: Any) -> None:
        if callable(value := self._global(argument)) and not isinstance(value, Dispatcher):
            origin = self._origin(argument)
            origin.value = ir.Global("formula", Constant(value), origin.loc)
            self._function._definitions[origin.target.name] = [origin.value]

    def _insert(self, block: Any, position: int, value: Any) -> Any:
        """A new variable, which gets this value at this position."""
        block.body.insert(position, ir.Assign(value, variable := block.scope.make_temp(block.loc), block.loc))
        self._function._definitions[variable.name] = [value]
        return variable

    def _insert_call(self, block: Any, position: int, callee: Any, *args: Any) -> Any:
        function = self._insert(block, position, ir.Global(callee.__name__, callee, block.loc))
        return self._insert(block, position + 1, ir.Expr.call(function, [*args], (), block.loc))

    def _keep_needs(self, call: Any) -> None:
        """Numba moves a constant tuple out of a `prange` loop, and then forgets its values."""
        keywords, block = dict(call.kws), self._function.blocks[min(self._function.blocks)]
        if "needs" in keywords:
            with contextlib.suppress(ConstantInferenceError):
                needs = ir.Global("needs", Constant(self._function.infer_constant(keywords["needs"])), block.loc)
                call.kws = [*(keywords | {"needs": self._insert(block, len(self._function.arg_names), needs)}).items()]

    def _prepare_loops(self) -> None:
        blocks, cell = self._function.blocks, None
        loops = analysis.compute_cfg_from_blocks(blocks).loops().values()
        parallel = [loop for loop in loops if any(self._calls(loop.entries, lambda callee: callee is prange))]
        for loop in parallel:
            calls = [(label, call) for label in loop.body for call in self._calls([label], _may_call_operation)]
            if not calls or any(other is not loop and loop.header in other.body for other in parallel):
                continue
            if cell is None:
                cell = self._insert_call(blocks[min(blocks)], len(self._function.arg_names), errors.new_cell)
            for label, call in calls:
                if _is_operation(self._global(call.func)):
                    self._keep_needs(call)
                position = next(i for i, line in enumerate(blocks[label].body) if getattr(line, "value", None) is call)
                self._insert_call(blocks[label], position + 1, errors.defer_caught, cell)
                self._insert_call(blocks[label], position, errors.start_catching)
            for label in loop.exits:
                self._insert_call(blocks[label], 0, errors.raise_from_cell, cell)


def register(namespace: Mapping[str, Any]) -> None:
    """Make a package's operations known to Numba. Those that it cannot call say so when they are typed."""
    for function in filter(inspect.isfunction, map(namespace.get, namespace["__all__"])):
        _OPERATIONS.add(function)
        infer_global(function, OperationType(function))
