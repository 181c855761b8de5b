"""Checking Dynamo's guards on a frozen model only after the model has changed.

Before each call, Dynamo checks every attribute and weight that it read while tracing. For a small model that is a
fifth of the call, since the kernels have pushed those objects out of the cache. Most of these guards keep their verdict
until one of the modules' dictionaries, a module's class or a weight's layout changes, which is quicker to see.
"""

import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards, dict_version
from torch._guards import Guard, GuardsSet
from torch.utils._ordered_set import OrderedSet

from .. import scope

_TABLES = "_modules", "_parameters", "_buffers"
_MOST_MISSES = 4  # in a row; a model that sets an attribute in every call is then left to its guards
# Guards whose verdict depends only on which object has a name, and those that look at a dictionary's keys or a value.
_ON_IDENTITY = {"TYPE_MATCH", "ID_MATCH", "DUPLICATE_INPUT"}
_ON_CONTENTS = {
    *("CONSTANT_MATCH", "EQUALS_MATCH", "SEQUENCE_LENGTH", "TENSOR_MATCH"),
    *("NOT_PRESENT_IN_GENERIC_DICT", "DICT_KEYS_MATCH", "DICT_CONTAINS"),
}


def _is_immutable(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_immutable, value))
    return type(value) in (bool, int, float, str, type(None))


def _is_plain_tensor(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided and not value.is_nested


def _is_watchable(module: Any) -> bool:
    """Whether this is a module that keeps its parts in dictionaries, which one of TorchScript's does not."""
    return isinstance(module, nn.Module) and all(isinstance(vars(module).get(table), dict) for table in _TABLES)


def _watched_modules(model: nn.Module) -> list[nn.Module]:
    """A model and its watchable submodules. It calls none of their methods, since an attribute may hide `modules`."""
    modules, seen = [model], {id(model)}
    for module in modules:
        for part in vars(module)["_modules"].values():
            if id(part) not in seen and _is_watchable(part):
                seen.add(id(part))
                modules.append(part)
    return modules


def _watched_names(name: str, module: nn.Module, above: tuple[int, ...] = ()) -> Iterator[tuple[str, bool]]:
    """Dynamo's name for each object that an `_Appearance` watches, and whether that covers the object's contents."""
    yield name, True
    for key, value in vars(module).items():
        if not hasattr(type(module), key):  # which a property would hide
            yield f"{name}.{key}", bool(value) if key in _TABLES else _is_immutable(value)
    for table in _TABLES:
        for key, value in vars(module)[table].items():
            if not isinstance(value, nn.Module):
                yield f"{name}.{table}[{key!r}]", value is None or _is_plain_tensor(value)
            elif id(value) not in above and _is_watchable(value):
                yield from _watched_names(f"{name}.{table}[{key!r}]", value, (*above, id(module)))


class _Appearance:
    """A model as it was at one moment, without the values of its weights. It refers to the model itself weakly."""

    def __init__(self, model: nn.Module, on_death: Callable[[Any], Any]) -> None:
        self._model, self._submodules = weakref.ref(model, on_death), _watched_modules(model)[1:]
        attributes = [vars(model), *map(vars, self._submodules)]
        tables = [entries[table] for entries in attributes for table in _TABLES]
        self._dictionaries = [*attributes, *filter(None, tables)]  # no guard that we skip looks into an empty table
        self._marks = self._current_marks()
        # `double`, `resize_` and `requires_grad_` change a weight in place. `TensorGuards` takes each tensor once.
        self._weights = [*{id(w): w for table in tables for w in table.values() if _is_plain_tensor(w)}.values()]
        self._layouts = TensorGuards(*self._weights, dynamic_dims_sizes=None, dynamic_dims_strides=None)

    def _current_marks(self) -> list[Any]:
        """A dictionary's version changes whenever an entry is set or deleted."""
        return [*map(dict_version, self._dictionaries), type(self._model()), *map(type, self._submodules)]

    def is_current(self) -> bool:
        return self._current_marks() == self._marks and self._layouts.check(*self._weights)


_appearances: dict[tuple[object, int], _Appearance] = {}  # by a check and a model's id


@scope.hidden_from_dynamo
def _forget_appearances(phase: str, facts: dict[str, int]) -> None:
    """An appearance would keep a model alive whose parts refer back to it, so none outlasts a full collection."""
    if phase == "start" and facts["generation"] == 2:
        _appearances.clear()


class _ModelCheck:
    """Whether a model passes some guards. They are skipped while it looks as it did when it last passed."""

    def __init__(self, passes: Callable[[nn.Module], bool]) -> None:
        self._passes, self._misses = passes, 0
        if _forget_appearances not in gc.callbacks:  # only once it is needed, since a callback can swallow a Ctrl-C
            gc.callbacks.append(_forget_appearances)

    def __call__(self, model: nn.Module) -> bool:
        key = self, id(model)
        if (appearance := _appearances.get(key)) and appearance.is_current():
            self._misses = 0
            return True
        if appearance:
            _appearances.pop(key, None)
            self._misses += 1
        if not self._passes(model):
            return False
        if self._misses < _MOST_MISSES:
            appearance = _Appearance(model, lambda _: _appearances.pop(key, None))
            if self._passes(model):  # another thread may have changed it since the first check
                _appearances[key] = appearance
        return True


def _add_check(builder: Any, guard: Guard, local: str, deferred: list[Guard]) -> None:
    """Build the deferred guards apart, and add one for them all. Dynamo calls this as it builds a frame's guards."""
    frame = builder.check_fn_manager
    with torch._dynamo.config.patch(use_lamba_guard_for_object_aliasing=False):  # or a later step would add those
        _, apart = frame.build_guards(deferred, OrderedSet(), builder.f_code, frame.output_graph, False)
    check = _ModelCheck(lambda model: apart.check({local: model}))
    reason = f"{guard.name} has the attributes, submodules and weights that were traced"
    builder.get_guard_manager(guard).add_lambda_guard(check, [reason], None)


def _is_watched(guard: Guard, names: dict[str, bool]) -> bool:
    kind, other = guard.create_fn_name(), getattr(guard.create_fn, "keywords", {}).get("source_b")
    if kind in _ON_IDENTITY:
        return guard.name in names and (other is None or other.name in names)
    return kind in _ON_CONTENTS and names.get(guard.name, False)


def defer_model_guards() -> None:
    """In the frame that Dynamo is compiling, put one `_ModelCheck` in place of a model's guards that it stands for."""
    from torch._dynamo.symbolic_convert import InstructionTranslator  # which takes seconds to import

    frame, context = InstructionTranslator.current_tx().output, torch._guards.TracingContext.get().guards_context
    for local, model in frame.local_scope.items():
        if not _is_watchable(model):
            continue
        names = dict(_watched_names(f"L[{local!r}]", model))
        deferred = sorted(guard for guard in context.dynamo_guards if _is_watched(guard, names))
        source = next((guard.originating_source for guard in deferred if guard.name == f"L[{local!r}]"), None)
        # A frame between two graph breaks may read so little of a model that its own guards are quicker.
        if source is not None and len(deferred) > 2 * len(_watched_modules(model)):
            context.dynamo_guards -= GuardsSet(OrderedSet(deferred))
            context.dynamo_guards.add(source.make_guard(functools.partial(_add_check, local=local, deferred=deferred)))
