"""An optimiser without parameters: what a layer names as its own updater."""

import types
from collections.abc import Mapping
from typing import Any

from hotloop.kernels.core import checks

from .optimizer import KINDS, Optimizer, prototype


class Updater:
    """One of this package's optimisers, by class or by name, with its options: `Updater(SGD, lr=0.1)`.

    It cannot be changed, because a network reads it only once. The options in use are in the optimiser's groups.
    """

    kind: str

    def __init__(self, kind: str | type[Optimizer], **options: Any) -> None:
        name = kind.__name__ if isinstance(kind, type) and kind in KINDS.values() else kind
        model = prototype(name := checks.choice("kind", name, sorted(KINDS)))
        if unknown := [option for option in options if option not in model.defaults]:
            raise TypeError(f"{name} takes the options {', '.join(model.defaults)}; got {', '.join(unknown)}")
        model._check_new(model._options(model.defaults | options))
        self.__setstate__({"kind": name, "options": options})

    def __setstate__(self, state: dict[str, Any]) -> None:
        options = {name: tuple(value) if isinstance(value, list) else value for name, value in state["options"].items()}
        vars(self).update(state, options=options)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"an Updater's {name} cannot be changed: change the optimiser's param_groups")

    @property
    def options(self) -> Mapping[str, Any]:
        return types.MappingProxyType(vars(self)["options"])

    def __repr__(self) -> str:
        return f"Updater({', '.join([repr(self.kind), *(f'{k}={v!r}' for k, v in self.options.items())])})"
