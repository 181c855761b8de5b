"""Naming a user's formula in code that `torch.compile` traces.

Dynamo cannot follow the tracing of a formula, and so takes its name for a constant. By itself it then checks only the
formula's code, and not its closure or its globals. So a guard of ours names the formula again before each call.
"""

import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch

R = TypeVar("R")
_ADVICE = "A formula that is defined in compiled code may read only constants. Pass the others as operands"


@torch.compiler.assume_constant_result
def _constant(name_of: Callable[..., R], *args: Any) -> R:
    return name_of(*args)


def _guard(name_of: Callable[..., Any], args: list[Any], place: int, source: Any) -> None:
    """Have Dynamo check that `args[place]` keeps its name. One that the compiled code defines has no `source`."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    try:
        name = name_of(*args)
    except (TypeError, ValueError):  # which the call itself is about to raise
        return

    def is_unchanged(formula: Any) -> bool:
        try:
            return name_of(*args[:place], formula if source else args[place], *args[place + 1 :]) == name
        except Exception:
            return False

    def formula_match(builder: Any, guard: Any) -> None:
        manager = builder.get_guard_manager(guard) if source else builder.guard_manager.root
        manager.add_lambda_guard(is_unchanged, [f"{guard.name} is still {name}"], guard.user_stack)

    install_guard((source or GlobalStateSource()).make_guard(formula_match))


def _guard_formulas(context: Any) -> None:
    """Run by Dynamo as it traces `named`."""
    name_of, given = (
        context.get_local(local)._i_will_not_complain_if_bc_breaks_VariableTracker() for local in ("name_of", "args")
    )
    try:
        args = [variable.as_python_constant() for variable in given.items]
    except NotImplementedError:
        if any(hasattr(variable, "closure") for variable in given.items):
            context.graph_break(_ADVICE)
        return  # Dynamo itself checks the identity of any other object
    for place, (value, variable) in enumerate(zip(args, given.items, strict=True)):
        if isinstance(value, types.FunctionType | functools.partial):
            _guard(name_of.as_python_constant(), args, place, variable.source)


def named(name_of: Callable[..., R], *args: Any) -> R:
    """`name_of(*args)`, for formulas and constants. Compiled code is traced again if that changes."""
    if not torch.compiler.is_dynamo_compiling():
        return name_of(*args)
    from torch._dynamo.comptime import comptime

    comptime(_guard_formulas)
    return _constant(name_of, *args)
