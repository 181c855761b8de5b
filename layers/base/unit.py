"""What layers and vertices have in common: their settings, the guard on their options, and their parts."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from hotloop import _pickling
from hotloop.kernels.core import checks, devices
from hotloop.kernels.core.checks import Array
from hotloop.layers.core import context, options
from hotloop.layers.core.config import built_in_options
from hotloop.layers.core.shapes import Dims
from hotloop.layers.core.trainable import Slot, Trainable

from . import settings
from .binding import Binding
from .changes import changed_attributes, derive_again

SETTINGS = "dropout", *settings.NAMES


@dataclasses.dataclass(eq=False, kw_only=True)
class Unit(Trainable):
    """A layer or a vertex. docs/settings.md describes the fields, which stay out of `config` while they are None."""

    name: str | None = dataclasses.field(default=None, repr=False)
    weight_init: Any = dataclasses.field(default=None, repr=False)
    bias_init: Any = dataclasses.field(default=None, repr=False)
    l1: Any = dataclasses.field(default=None, repr=False)
    l2: Any = dataclasses.field(default=None, repr=False)
    weight_decay: Any = dataclasses.field(default=None, repr=False)
    weight_decay_by_lr: Any = dataclasses.field(default=None, repr=False)
    gradient_normalization: Any = dataclasses.field(default=None, repr=False)
    gradient_threshold: Any = dataclasses.field(default=None, repr=False)
    updater: Any = dataclasses.field(default=None, repr=False)
    lr: Any = dataclasses.field(default=None, repr=False)
    constraints: Any = dataclasses.field(default=None, repr=False)
    weight_noise: Any = dataclasses.field(default=None, repr=False)

    _private_attributes: ClassVar[_pickling.PrivateAttributes] = {"_initial": "initial_values"} | dict.fromkeys(
        ["_slots", "_params", "_gradients", "_table", "_binding", "_saved", "_mirrors", "_constructed"]
    )
    _freezes: ClassVar[bool] = False  # whether its parts are frozen
    _blocks: ClassVar[bool] = False  # whether no gradient reaches its inputs
    _on_tape: ClassVar[bool] = False  # whether it is written on the tape: it overwrites nothing, and dx may be None
    _changes_rows: ClassVar[bool] = False  # whether its outputs may have another batch size than its inputs
    _applies_mask: ClassVar[bool] = False  # whether `forward` keeps hidden values out; if not, it is given zeros there
    _delegates: ClassVar[bool] = False  # whether it only runs its parts, so that its `_forward` gives the mask too
    _initial_options: ClassVar[tuple[str, ...]] = ()  # the options that only its initialisers read

    # These have no annotations, which would make them fields.
    _binding = Binding()  # until it is given to a network
    _initial = None  # type: Any  # the values from which a clone's parameters start
    _constructed = _on_trial = False  # whether its options have been checked; whether it is a copy to try one on
    _mirrors = ()  # type: Sequence[Unit]  # a wrapper's copies of it, which follow its options

    def __post_init__(self) -> None:
        self._constructed = True
        if not isinstance(self.name, str | None):
            raise TypeError(f"name must be a string, got {self.name!r}")
        settings.checked(self._settings())

    def __setattr__(self, name: str, value: Any) -> None:
        if name in built_in_options(type(self)):
            vars(self).update(self._with_option(name, options.frozen(name, value)))
        else:
            super().__setattr__(name, value)
        if name in self.__dataclass_fields__ and not context.is_in_pass():  # in a pass, a field holds a layer's state
            self._binding.revision.key = None
            for mirror in self._mirrors:
                setattr(mirror, name, value)

    def _with_option(self, name: str, value: Any) -> dict[str, Any]:
        """The attributes that change when an option is set."""
        if name in SETTINGS and self.built:
            raise AttributeError(f"{name} is read when the network is built: give a new one clone({name}=...)")
        if name in self._initial_options and self.built:
            raise AttributeError(f"{name} is read when the network is built: write to param_table() instead")
        constructed = (self._constructed or self.built) and not self._on_trial
        if constructed and name not in ("name", *SETTINGS) and value is not vars(self).get(name, self):
            return changed_attributes(self, name, value)
        return {name: value}

    @property
    def frozen(self) -> bool:
        """Whether it is inside a frozen layer or vertex, and so is to run as at inference even in a training pass."""
        return self._binding.frozen

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in settings.NAMES}

    def __getstate__(self) -> dict[str, Any]:
        """A copy is new, with the same options. A copied network gives its layers their parameters again."""
        return _pickling.public_state(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored = _pickling.restore_public(self, state)
        self._freeze_options()
        derive_again(self)
        vars(self).update(stored)

    def clone(self, **changes: Any) -> Self:
        """A copy for another network, which starts from the present values of its parameters.

        `changes` replace settings, such as `lr` or `l2`.
        """
        twin = copy.deepcopy(self._bound())
        for old, new in zip(self._tree(), twin._tree(), strict=True):
            new._initial = {} if old._parts() else {key: np.array(devices.to_host(v)) for key, v in old._table.items()}
        for name, value in changes.items():
            setattr(twin, checks.choice("a changed setting", name, ("name", *SETTINGS)), value)
        return twin

    def _parts(self) -> Sequence[tuple[str, "Unit"]]:
        """The units inside, each with the pattern for its keys. A unit with parts has no parameters of its own."""
        return ()

    def _shapes_of(self, part: "Unit", shapes: Sequence[Dims]) -> Sequence[Dims]:
        """The shapes of a part's inputs, where the unit's own have these shapes."""
        return shapes

    def _tree(self) -> Iterator["Unit"]:
        """The unit and all that it holds."""
        yield self
        for _, part in self._parts():
            yield from part._tree()

    def _twin(self, **changes: Any) -> Self:
        """A stand-in for one pass, which shares all attributes, such as the gradients, but for those in `changes`."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), **changes)
        return twin

    def _end_epoch(self, gathered: Callable[[Any], list[Any]]) -> None:
        """Called between two epochs. `gathered` gives a value of each process that trains the network."""

    # Statistics, where several processes each have a share of the batch.

    def _statistics(self) -> list[Slot]:
        return [] if self._parts() else [s for s in self._slots.values() if s.spec.statistic and not s.frozen]

    def _statistic_sums(self, rows: int) -> Array:
        """After a backward pass: float64 numbers, which the ranks add up for `_from_statistic_sums`."""
        return np.concatenate([s.flat_grad * np.float64(1 if s.spec.summed else rows) for s in self._statistics()])

    def _from_statistic_sums(self, sums: Array, rows: int) -> None:
        for slot in self._statistics():
            share, sums = np.split(sums, [slot.spec.size])
            slot.flat_grad[...] = share / (1 if slot.spec.summed else rows)

    # Fusion.

    def _core(self) -> "Unit":
        """The layer inside, if this one adds nothing to its forward pass."""
        return self

    def _with_core(self, core: "Unit") -> "Unit":
        return core
