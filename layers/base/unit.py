"""What layers and vertices have in common: settings, parts, and getting their parameters from a network."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from hotloop.kernels.core import checks, devices, layout
from hotloop.kernels.core.checks import Array
from hotloop.layers import initializers
from hotloop.layers.core import context, options
from hotloop.layers.core.config import built_in_options, is_built_in
from hotloop.layers.core.shapes import Dims, check_size
from hotloop.layers.core.trainable import ROLES, ParamSpec, Slot, Trainable

from . import settings
from .changes import changed_attributes

SETTINGS = "dropout", *settings.NAMES
_BOUND = (
    "_slots",
    "_params",
    "_gradients",
    "_table",
    "_saved",
    "_noisy",
    "_dropout",
    "_frozen",
    "_rng",
    "_node",
    "_known",
    "_input_shapes",
    "_mirrors",
)


class Result(NamedTuple):
    """Of a forward pass, or with `logits` of a loss. `pull(dy, needs)` gives the gradients of the inputs."""

    value: Array
    mask: Array | None
    pull: Callable[[Any, Any], Any] | None  # None if no gradient gets through, and there is none to be made
    logits: Array | None = None


def _checked_spec(key: Any, spec: Any) -> ParamSpec:
    if not isinstance(key, str) or not isinstance(spec, ParamSpec):
        raise TypeError(f"declare must give a ParamSpec for each name, got {key!r}: {spec!r}")
    checks.choice(f"the role of {key}", spec.role, ROLES)
    if spec.init is not None:
        initializers.checked(f"the init of {key}", spec.init)
    if not isinstance(spec.shape, tuple | list) or None in spec.shape:
        raise ValueError(f"the shape of {key} must be a tuple of fixed sizes, got {spec.shape!r}")
    check_size(key, shape := tuple(checks.integer(f"the shape of {key}", n, 1) for n in spec.shape))
    order = None if spec.order is None else checks.axes(f"the order of {key}", spec.order, len(shape))
    if order is not None and len(order) != len(shape):
        raise ValueError(f"the order of {key} must list all {len(shape)} axes, got {spec.order!r}")
    if spec.fans is not None and not (isinstance(spec.fans, tuple | list) and len(spec.fans) == 2):
        raise TypeError(f"the fans of {key} must be two numbers, got {spec.fans!r}")
    for fan in spec.fans or ():
        checks.positive(f"the fans of {key}", fan)
    return spec._replace(shape=shape, order=order)


@dataclasses.dataclass(eq=False, kw_only=True)
class Unit(Trainable):
    """docs/settings.md describes the fields. Being no part of the `repr`, they stay out of `config` while None."""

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

    _freezes: ClassVar[bool] = False  # its parts
    _blocks: ClassVar[bool] = False  # the gradient, from reaching its inputs
    _stops: ClassVar[bool] = False  # whether its backward pass may give None for a gradient that is needed
    _changes_rows: ClassVar[bool] = False
    _applies_mask: ClassVar[bool] = False  # whether `forward` keeps hidden values out; if not, it is given zeros there
    _initial_options: ClassVar[tuple[str, ...]] = ()  # that only an initialiser of its own reads
    _edits: ClassVar[int] = 0  # of the options of any of our own units, since it was built

    # Until a network sets them. They have no annotations, which would make them fields.
    _frozen, _trusted, _node = False, False, ""
    _saved = _rng = _initial = None  # type: Any
    _input_shapes = ()  # type: Sequence[Dims]
    _noisy = ()  # type: Sequence[tuple[str, Any]]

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
        if name[0] == "_":
            return
        if self.built and is_built_in(self):
            Unit._edits += 1
        if name in self.__dataclass_fields__ and not context.is_in_pass():  # in a pass, a field holds a layer's state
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
        return self._frozen

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in settings.NAMES}

    def __getstate__(self) -> dict[str, Any]:
        """A copy is new, with the same options. A copied network gives its layers their parameters again."""
        return {name: value for name, value in vars(self).items() if name not in _BOUND}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_constructed": True})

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

    # Building.

    def _parts(self) -> Sequence[tuple[str, "Unit"]]:
        """What it holds, each with the pattern for its keys. A unit with parts has no parameters of its own."""
        return ()

    def _shapes_of(self, part: "Unit", shapes: Sequence[Dims]) -> Sequence[Dims]:
        """The inputs of a part."""
        return shapes

    def _tree(self) -> Iterator["Unit"]:
        yield self
        for _, part in self._parts():
            yield from part._tree()

    def _declared(self, shapes: Sequence[Dims]) -> dict[str, ParamSpec]:
        specs = self.declare(*shapes)  # type: ignore[attr-defined]
        return {key: _checked_spec(key, spec) for key, spec in specs.items()}

    def _param_shapes(self, shapes: Sequence[Dims]) -> list[Dims]:
        """For such inputs. Nothing is changed."""
        of_parts = [shape for _, part in self._parts() for shape in part._param_shapes(self._shapes_of(part, shapes))]
        return of_parts or [spec.shape for spec in self._declared(shapes).values()]

    def _collect(self, shapes: Sequence[Dims], frozen: bool) -> dict[str, Slot]:
        """Make its slots, which have no memory yet."""
        self._trusted = is_built_in(self) and not self._stops
        self._frozen, self._input_shapes, initial = frozen, shapes, self._initial or {}
        self._slots = {key: Slot(key, spec, frozen, initial.get(key)) for key, spec in self._declared(shapes).items()}
        for key, slot in self._slots.items():
            if slot.initial is not None and slot.initial.shape != slot.spec.shape:
                raise ValueError(f"a clone's {key} must keep its shape {slot.initial.shape}, got {slot.spec.shape}")
        for pattern, part in self._parts():
            inner = part._collect(self._shapes_of(part, shapes), frozen or self._freezes)
            self._slots |= {pattern.format(key): slot for key, slot in inner.items()}
        settings.distribute(self._settings(), self._slots)
        return self._slots

    def _attach(self, node: str, params: Array, gradients: Array, rng: np.random.Generator) -> int:
        """Bind it to the start of the two vectors. Returns how much of them it takes."""
        size, start = sum(slot.spec.size for slot in self._slots.values()), 0
        self._bind(params[:size], gradients[:size])
        self._node, self._rng, self._initial = node, rng, None
        self._known: dict[Any, dict[str, Any]] = {}  # what `_wanted` has given
        for _, part in self._parts():
            start += part._attach(node, params[start:], gradients[start:], rng)
        own = {} if self._parts() else self._slots
        self._noisy = [(key, s.settings["weight_noise"]) for key, s in own.items() if "weight_noise" in s.settings]
        return size

    # Running.

    def _twin(self, **changes: Any) -> Self:
        """The same, with the same parameters and gradients, but for the attributes in `changes`."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), **changes)
        return twin

    def _random(self, training: bool) -> np.random.Generator | None:
        """The source of randomness, unless it is to run as at inference."""
        return None if self._frozen or not training else self._rng or np.random.default_rng()

    def _with_weight_noise(self, training: bool, run: Callable[[Self], Result]) -> Result:
        if not self._noisy or (rng := self._random(training)) is None:
            return run(self)
        noisy = {key: noise.apply(self._table[key], rng) for key, noise in self._noisy}
        result = run(self._twin(_table=self._table | {key: value for key, (value, _) in noisy.items()}))

        def pull(dy: Any, needs: Any) -> Any:
            gradients = result.pull and result.pull(dy, needs)
            for key, (_, through) in noisy.items():
                layout.deliver(through(self._slots[key].grad), self._slots[key].grad)
            return gradients

        return result._replace(pull=pull)

    def _keep(self, training: bool, *values: Any) -> None:
        if training:
            vars(self)["_saved"] = values

    def _kept(self) -> Any:
        if self._saved is None:
            raise RuntimeError(f"{type(self).__name__}.backward needs a call of forward(x, training=True) first")
        return vars(self).pop("_saved")

    def _lent(self, array: Array) -> Array:
        """An argument for a pass that a user has written by hand. It is a copy, since other layers read it too."""
        return array if self._trusted or self._stops else array.copy(order="K")

    def _checked(self, what: str, value: Any, shape: Dims | None = None) -> Array:
        """A result of a method that a user may have written: kernels must get no wrong dtype or shape from it."""
        if self._trusted:
            return value
        return checks.real(f"the result of {type(self).__name__}.{what}", value, getattr(self, "_params", None), shape)

    def _checked_gradients(self, found: Any, shapes: Sequence[Dims], needs: Sequence[bool]) -> list[Array | None]:
        if not isinstance(found, tuple | list) or len(found) != len(shapes):
            raise TypeError(
                f"{type(self).__name__}.backward must give a list of {len(shapes)} gradients, got {found!r}"
            )
        return [
            self._checked("backward", gradient, shape) if needed and (gradient is not None or not self._stops) else None
            for gradient, shape, needed in zip(found, shapes, needs, strict=True)
        ]

    def _pull(self, training: bool, inputs: Array | Sequence[Array]) -> Callable[[Any, Any], Any] | None:
        """`backward` for the forward pass that has just been made. What that kept lives as long as this function."""
        if not training:
            return None
        saved = vars(self).pop("_saved", None)
        shapes = [x.shape for x in inputs] if isinstance(inputs, list | tuple) else inputs.shape  # type: ignore[union-attr]

        def pull(dy: Any, needs: Any) -> Any:
            vars(self)["_saved"] = saved
            found = self.backward(self._lent(dy), needs)  # type: ignore[attr-defined]
            if self._trusted:
                return found
            if isinstance(shapes, list):
                return self._checked_gradients(found, shapes, needs)
            return self._checked_gradients([found], [shapes], [needs])[0]

        return pull

    def _outputs(self) -> dict[str, Array]:
        """Where the gradients go that are wanted."""
        return {} if self._frozen else {key: slot.grad for key, slot in self._slots.items()}

    def _wanted(self, needs_dx: bool, *keys: str) -> dict[str, Any]:
        """The `needs` and `out` of a kernel whose gradients are those of x and these keys."""
        if (known := self._known.get((needs_dx, keys))) is None:
            outs = list(map(self._outputs().get, keys))
            known = {"needs": (bool(needs_dx), *[out is not None for out in outs]), "out": (None, *outs)}
        return self._known.setdefault((needs_dx, keys), known)

    def _end_epoch(self, gathered: Callable[[Any], list[Any]]) -> None:
        """What it does between two epochs. `gathered` gives a value of each process that trains the network."""

    def _replays(self) -> bool:
        """Whether a training pass without masks consists of launches alone; see `kernels.replay`."""
        return False

    # Statistics, where several processes each have a share of the batch.

    def _statistics(self) -> list[Slot]:
        return [] if self._parts() else [s for s in self._slots.values() if s.spec.statistic and not s.frozen]

    def _tally(self, rows: int) -> Array:
        """After a backward pass: float64 numbers, from whose sums over the shares `_from_tally` makes the gradients."""
        return np.concatenate([s.flat_grad * np.float64(1 if s.spec.summed else rows) for s in self._statistics()])

    def _from_tally(self, tally: Array, rows: int) -> None:
        for slot in self._statistics():
            own, tally = np.split(tally, [slot.spec.size])
            slot.flat_grad[...] = own / (1 if slot.spec.summed else rows)

    # Fusion.

    def _core(self) -> "Unit":
        """The layer inside, if this one adds nothing to its forward pass."""
        return self

    def _with_core(self, core: "Unit") -> "Unit":
        return core
