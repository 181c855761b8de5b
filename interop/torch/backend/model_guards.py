"""Checking Dynamo's guards on a frozen model only after the model has changed.

Before each call, Dynamo checks every attribute and weight that it read while tracing. For a small model that is a
fifth of the call, since the kernels have pushed those objects out of the cache. Most of these guards keep their verdict
until one of the modules' dictionaries, a module's class or a weight's dtype changes, which is quicker to see. Only a
new shape for a weight's `.data` escapes that, and a snapshot ignores `.data` anyway.
"""

import functools
import gc
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import dict_version
from torch._guards import Guard, GuardsSet
from torch.utils._ordered_set import OrderedSet

from .. import scope

_TABLES = "_modules", "_parameters", "_buffers"
_MOST_MISSES = 4  # in a row; a model that sets an attribute in every call is then left to its guards
_dtype = operator.attrgetter("dtype")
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


def _watched_names(name: str, module: nn.Module, above: tuple[int, ...] = ()) -> Iterator[tuple[str, bool]]:
    """Dynamo's name for each object that an `_Appearance` watches, and whether that covers the object's contents."""
    yield name, True
    for key, value in vars(module).items():
        if not hasattr(type(module), key):  # which a property would hide
            yield f"{name}.{key}", bool(value) if key in _TABLES else _is_immutable(value)
    for table in _TABLES:
        for key, value in vars(module)[table].items():
            if not isinstance(value, nn.Module):
                yield f"{name}.{table}[{key!r}]", value is None or type(value) in (Tensor, nn.Parameter)
            elif id(value) not in above:
                yield from _watched_names(f"{name}.{table}[{key!r}]", value, (*above, id(module)))


class _Appearance:
    """A model as it was at one moment, without the values of its weights. It refers to the model itself weakly."""

    def __init__(self, model: nn.Module, on_death: Callable[[Any], Any]) -> None:
        self._model, self._submodules = weakref.ref(model, on_death), [*model.modules()][1:]
        self._weights = [*model.parameters()]  # `model.double()` replaces buffers, but changes these in place
        attributes = [*map(vars, model.modules())]
        tables = [entries[table] for entries in attributes for table in _TABLES]
        self._dictionaries = [*attributes, *filter(None, tables)]  # no guard that we skip looks into an empty table
        self._marks = self._current_marks()

    def _current_marks(self) -> list[Any]:
        """A dictionary's version changes whenever an entry is set or deleted."""
        classes = type(self._model()), *map(type, self._submodules)
        return [*map(dict_version, self._dictionaries), *classes, *map(_dtype, self._weights)]

    def is_current(self) -> bool:
        return self._current_marks() == self._marks


_appearances: dict[tuple[object, int], _Appearance] = {}  # by a check and a model's id


@scope.hidden_from_dynamo
def _forget_appearances(phase: str, facts: dict[str, int]) -> None:
    """An appearance would keep a model alive whose parts refer back to it, so none outlasts a full collection."""
    if phase == "start" and facts["generation"] == 2:
        _appearances.clear()


gc.callbacks.append(_forget_appearances)


class _ModelCheck:
    """Whether a model passes some guards. They are skipped while it looks as it did when it last passed."""

    def __init__(self, passes: Callable[[nn.Module], bool]) -> None:
        self._passes, self._misses = passes, 0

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
            _appearances[key] = _Appearance(model, lambda _: _appearances.pop(key, None))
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
        if not isinstance(model, nn.Module):
            continue
        names = dict(_watched_names(f"L[{local!r}]", model))
        deferred = sorted(guard for guard in context.dynamo_guards if _is_watched(guard, names))
        source = next((guard.originating_source for guard in deferred if guard.name == f"L[{local!r}]"), None)
        # A frame between two graph breaks may read so little of a model that its own guards are quicker.
        if source is not None and len(deferred) > 2 * sum(1 for _ in model.modules()):
            context.dynamo_guards -= GuardsSet(OrderedSet(deferred))
            context.dynamo_guards.add(source.make_guard(functools.partial(_add_check, local=local, deferred=deferred)))
