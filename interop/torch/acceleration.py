"""Moving a model onto our kernels, and back. Each module gets a mark, which `scope` heeds, and changes no further."""

import copyreg
from collections.abc import Iterable
from typing import Any, TypeAlias, TypeVar

from torch import nn

from hotloop._pickling import Call

from .scope import MARK, Mark, watch_modules

M = TypeVar("M", bound=nn.Module)
Exclusion: TypeAlias = nn.Module | str | type[nn.Module]


def named_modules(model: nn.Module, remove_duplicate: bool = True) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not vars(model):  # it is blank while a pickle of version 0.1 is opened
        return [("", model)]
    return list(model.named_modules(remove_duplicate=remove_duplicate))


def _excluded(model: nn.Module, exclude: Any) -> set[int]:
    """The ids of the modules that `exclude` stands for, and of all modules below them."""
    named = dict(named_modules(model, remove_duplicate=False))
    is_single = isinstance(exclude, str | nn.Module | type) or not isinstance(exclude, Iterable)
    chosen: list[nn.Module] = []
    for entry in [exclude] if is_single else exclude:
        if isinstance(entry, type) and issubclass(entry, nn.Module):
            chosen += [part for part in named.values() if isinstance(part, entry)]
        elif not isinstance(entry, str | nn.Module):
            raise TypeError(f"exclude must hold modules, their names or their classes; got {entry!r}")
        elif found := [part for name, part in named.items() if part is entry or name == entry]:
            chosen += found
        else:
            what = repr(entry) if isinstance(entry, str) else f"a {type(entry).__name__} that is no part of it"
            raise ValueError(f"exclude must name modules of the model, as `named_modules` does; got {what}")
    return {id(part) for module in chosen for part in module.modules()}


def accelerate(module: M, *, exclude: Exclusion | Iterable[Exclusion] = ()) -> M:
    """Let a model use our kernels wherever they are faster, in place. `report` tells what ran, and `restore` undoes it.

    `exclude` has modules, their dotted names or their classes. These stay on PyTorch's kernels, with all their parts.
    """
    excluded = _excluded(module, exclude)
    for _, part in named_modules(module):
        vars(part)[MARK] = id(part) not in excluded and (vars(part).get(MARK) or Mark())
    watch_modules()
    return module


def restore(module: M) -> M:
    """Undo `accelerate`, in place."""
    for _, part in named_modules(module):
        vars(part).pop(MARK, None)
    Mark.changes += 1
    return module


# A pickle names nothing private: it takes a new mark from an empty module that it has accelerated.
copyreg.pickle(Mark, lambda _: (getattr, (Call(accelerate, Call(nn.Module)), MARK)))
