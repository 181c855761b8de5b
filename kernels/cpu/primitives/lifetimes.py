"""Keeping an array alive for the pointers that plain `@njit` code makes of it.

Numba would free an array after the last use of its name. So each *site*, a call that makes pointers of an array, holds
that array until the function returns or the site is given another one. A pointer that could be used later than that is
refused at compile time. Hence pointers need no reference counts, and a loop holds one array for each of its sites.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.ir import Arg, Assign, Expr, FreeVar, Global, Var
from numba.core.rewrites import Rewrite, register_rewrite

from hotloop.kernels.cpu.jit.memory import NarrowPointerType, PointerType

_CONTAINERS = types.List, types.Set, types.ListType, types.DictType, types.ClassInstanceType, types.StructRef
_UNPACKING = "cast", "getiter", "iternext", "pair_first", "exhaust_iter"  # expressions that pass on what they are given


def _types_within(kind: Any) -> Iterator[Any]:
    """A Numba type, and the types of all that a value of it holds."""
    yield kind
    parts: Any = ()
    match kind:
        case types.BaseTuple():
            parts = kind.types
        case types.Optional():
            parts = [kind.type]
        case types.Pair():
            parts = [kind.first_type]
        case types.IteratorType():
            parts = [kind.yield_type]
        case types.List() | types.Set() | types.ListType():
            parts = [kind.dtype]
        case types.DictType():
            parts = [kind.value_type]
        case types.ClassInstanceType():
            parts = kind.struct.values()
        case types.StructRef():
            parts = kind.field_dict.values()
    for part in parts:
        yield from _types_within(part)


def _holds(kind: Any, wanted: Any) -> bool:
    return any(isinstance(part, wanted) for part in _types_within(kind))


def holds_pointer(kind: Any) -> bool:
    return _holds(kind, (PointerType, NarrowPointerType))


def _stores_pointers(kind: Any) -> bool:
    """Whether a value has a mutable container of pointers, through which one may get anywhere."""
    return any(isinstance(part, _CONTAINERS) and holds_pointer(part) for part in _types_within(kind))


def _check_that_none_leaves(function: Any) -> None:
    """Refuse a function with a site, if a pointer can outlast a call of it. A parallel loop is such a function too."""
    if isinstance(function.restype, types.Generator):
        raise TypingError("a generator cannot keep an array alive for a pointer: pass the array itself to each access")
    if holds_pointer(function.restype):
        raise TypingError(
            f"{function.qualname} must not return a pointer if it makes one from an array, which may be freed "
            "once it has returned: call `pointer` in the caller, and pass the pointer in"
        )
    for kind in function.argtypes:
        # A parallel loop gets an array for each variable that it assigns for the code after it.
        if _stores_pointers(kind) or (isinstance(kind, types.Array) and holds_pointer(kind.dtype)):
            raise TypingError(
                "a function or a prange loop that makes a pointer from an array must have no container or variable "
                "of pointers that outlasts it, since the array may then be freed: keep the arrays themselves there"
            )


def emit_lasting_pointer(context: Any, builder: ir.IRBuilder, given: Any, pointer: Any, value: ir.Value) -> ir.Value:
    """Cast to a pointer. With an array this is a site, whose primitive must name that parameter `array` or `base`."""
    if isinstance(given, types.Array):
        _check_that_none_leaves(context.fndesc)
    if isinstance(given, types.Array) and context.enable_nrt:
        owner, kind = context.make_array(given)(context, builder, value).meminfo, types.MemInfoPointer(given.dtype)
        slot = cgutils.alloca_once(builder, owner.type)  # it is null when the function starts
        with builder.if_then(builder.icmp_unsigned("!=", builder.load(slot), owner), likely=False):
            context.nrt.incref(builder, kind, owner)
            context.nrt.decref(builder, kind, builder.load(slot))
            builder.store(owner, slot)
        for block in builder.function.blocks:
            if isinstance(block.terminator, ir.Ret):
                with builder.goto_block(block):
                    context.nrt.decref(builder, kind, builder.load(slot))
        emit_return = builder.ret

        def release_and_return(status: ir.Value) -> ir.Value:
            context.nrt.decref(builder, kind, builder.load(slot))
            return emit_return(status)

        builder.ret = release_and_return  # for the returns that Numba has yet to emit
    return context.cast(builder, value, given, pointer)


class _Flow:
    """Where the arrays and the pointers of a function come from and go, in Numba's typed form of it."""

    def __init__(self, state: Any) -> None:
        self._blocks, self._types, self._calls = state.func_ir.blocks, state.typemap, state.calltypes
        self._is_stored = any(map(_stores_pointers, self._types.values()))
        self._assignments: dict[str, list[Any]] = defaultdict(list)
        self._labels = {}  # of each assignment's block, by its id
        for label, block in self._blocks.items():
            for assignment in block.find_insts(Assign):
                self._assignments[assignment.target.name].append(assignment)
                self._labels[id(assignment)] = label

    def sites(self) -> Iterator[tuple[Any, Any]]:
        """Each site's assignment, and the variable of its array."""
        for block in self._blocks.values():
            for site in block.find_insts(Assign):
                call = site.value
                is_call = isinstance(call, Expr) and call.op == "call"
                if is_call and type(self._types[call.func.name]) is types.Function:
                    signature = self._calls.get(call)
                    if signature and signature.pysig and holds_pointer(signature.return_type):
                        named = dict(zip(signature.pysig.parameters, call.args, strict=False)) | dict(call.kws)
                        array = named.get("array") or named.get("base") or call.vararg
                        if array and _holds(self._types[array.name], types.Array):
                            yield site, array

    def _viewed(self, assignment: Any) -> list[Any]:
        """The variables whose arrays an assignment passes on or views. There are none if it may give other memory."""
        value, sources = assignment.value, []
        operation = value.op if isinstance(value, Expr) else None
        if isinstance(value, Var):
            sources = [value]
        elif operation in _UNPACKING or (operation == "getattr" and value.attr in ("T", "reshape")):
            sources = [value.value]
        elif operation == "getattr" and value.attr == "ravel":
            sources = [value.value] if getattr(self._types[value.value.name], "layout", None) == "C" else []
        elif operation in ("getitem", "static_getitem"):
            index = value.index if operation == "getitem" else value.index_var
            is_copy = index is not None and _holds(self._types[index.name], (types.Array, types.List))
            sources = [] if is_copy else [value.value]
        elif operation == "inplace_binop" and isinstance(self._types[value.lhs.name], types.Array):
            sources = [value.lhs]
        elif operation == "build_tuple":
            sources = value.items
        elif operation == "call" and isinstance(self._types[value.func.name], types.BoundFunction):
            methods = self._assignments[value.func.name]
            sources = [value.func] if all(map(self._viewed, methods)) else []
        if any(_holds(self._types[source.name], _CONTAINERS) for source in sources):
            return []
        return [source for source in sources if _holds(self._types[source.name], (types.Array, types.BoundFunction))]

    def _origins(self, array: Any) -> list[Any]:
        """The assignments that give the memory of which a variable may be a view."""
        origins, pending, seen = [], [array.name], set()
        while pending:
            if (name := pending.pop()) not in seen:
                seen.add(name)
                for assignment in self._assignments[name]:
                    if sources := self._viewed(assignment):
                        pending += [source.name for source in sources]
                    else:
                        origins.append(assignment)
        return origins

    def _late_use(self, origin: Any) -> Any:
        """A statement that may use an assignment's value, or a view or pointer from it, after it has run again."""
        # At each block's start: the variables that may hold such a value, each with whether it is from an earlier run.
        entering: dict[int, set[tuple[str, bool]]] = {self._labels[id(origin)]: set()}
        pending, runs = [*entering], 0
        while pending:
            block = self._blocks[label := pending.pop()]
            held = set(entering[label])
            for statement in block.body:
                is_assignment = isinstance(statement, Assign)
                value = statement.value if is_assignment else statement
                read = [value] if isinstance(value, Var) else value.list_vars() if hasattr(value, "list_vars") else []
                ages = {is_old for is_old in (False, True) for variable in read if (variable.name, is_old) in held}
                runs += statement is origin
                if (True in ages and not isinstance(value, Var)) or (self._is_stored and runs > 1):
                    return statement
                if is_assignment:
                    target = statement.target.name
                    if statement is origin:
                        held, ages = {(name, True) for name, _ in held}, {False}
                    elif ages and not (holds_pointer(self._types[target]) or self._viewed(statement)):
                        ages = set()
                    held -= {(target, False), (target, True)}
                    held |= {(target, is_old) for is_old in ages}
            for successor in block.terminator.get_targets():
                if successor not in entering or not held <= entering[successor]:
                    entering.setdefault(successor, set()).update(held)
                    pending.append(successor)
        return None

    def use_after_free(self, site: Any, array: Any) -> Any:
        """A statement that may use a site's pointer after the site has let go of its array, or None."""
        origins = self._origins(array)
        if all(isinstance(origin.value, Arg | Global | FreeVar) for origin in origins):  # which outlast the call
            return None
        is_one_array = len(origins) == 1 and isinstance(self._types[origins[0].target.name], types.Array)
        if is_one_array and self._late_use(origins[0]) is None:  # the site sees views of it while its pointers last
            return None
        return self._late_use(site)


@register_rewrite("after-inference")
class _RefuseDanglingPointers(Rewrite):  # type: ignore[misc]
    """Refuses a loop that carries a pointer past the iteration in which its site is given another array."""

    def __init__(self, state: Any) -> None:
        kinds = set(state.typemap.values())
        if not (any(map(holds_pointer, kinds)) and any(_holds(kind, types.Array) for kind in kinds)):
            return
        flow = _Flow(state)
        for site, array in flow.sites():
            if (use := flow.use_after_free(site, array)) is not None:
                how = "may be kept in a container" if use is site else f"is still used at line {use.loc.line}"
                raise TypingError(
                    f"the pointer that is made at line {site.loc.line} {how} when a later iteration may have let go of "
                    "its array: keep the array itself, and make the pointer where you use it",
                    loc=site.loc,
                )
