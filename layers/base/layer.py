"""The base class of layers, and how a network runs one: with its noise and its mask."""

# The checkers do not see that `passes.required` makes a method abstract.
# mypy: disable-error-code="empty-body"
# ruff: noqa: B024, B027

import abc
import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import field
from typing import Annotated, Any, ClassVar, TypeAlias

from hotloop import _pickling
from hotloop._options import check_type
from hotloop.kernels.core import checks, devices
from hotloop.kernels.core.checks import Array
from hotloop.layers import noise
from hotloop.layers.autodiff.variable import Variable
from hotloop.layers.core import masks, trainable
from hotloop.layers.core.config import config_of, field_values, is_ours, register
from hotloop.layers.core.shapes import Dims
from hotloop.layers.core.trainable import ParamSpec, Trainable

from . import changes, passes, unit
from .binding import Binding
from .passes import Result


@Trainable.register
@dataclasses.dataclass(eq=False, kw_only=True)
class Layer(metaclass=abc.ABCMeta):
    """A dataclass of options with a forward and a backward pass. Shapes leave out the batch axis.

    docs/settings.md describes these fields, which stay out of `config` while they are None.
    """

    name: str | None = field(default=None, repr=False)
    weight_init: Any = field(default=None, repr=False)
    bias_init: Any = field(default=None, repr=False)
    l1: Any = field(default=None, repr=False)
    l2: Any = field(default=None, repr=False)
    weight_decay: Any = field(default=None, repr=False)
    weight_decay_by_lr: Any = field(default=None, repr=False)
    gradient_normalization: Any = field(default=None, repr=False)
    gradient_threshold: Any = field(default=None, repr=False)
    updater: Any = field(default=None, repr=False)
    lr: Any = field(default=None, repr=False)
    constraints: Any = field(default=None, repr=False)
    weight_noise: Any = field(default=None, repr=False)
    dropout: Annotated[Any, noise.input_noise] = field(default=None, repr=False)

    _freezes: ClassVar[bool] = False  # whether its parts are frozen
    _blocks: ClassVar[bool] = False  # whether no gradient reaches its inputs
    _changes_rows: ClassVar[bool] = False  # whether its outputs may have another batch size than its inputs
    _delegates: ClassVar[bool] = False  # whether it only runs its parts, so that its `_forward` gives the mask too
    _on_tape: ClassVar[bool] = False  # whether it has a `define`: it overwrites nothing, and dx may be None
    _applies_mask: ClassVar[bool] = False  # whether `forward` keeps hidden values out; if not, it is given zeros there
    _defines_masking: ClassVar[bool] = False  # the same for `define`

    # The contract of `Trainable`, and the life of a unit.
    built, config = property(trainable.is_built), property(config_of)
    params, param_table, param_specs = trainable.params, trainable.param_table, trainable.param_specs
    gradients_view, gradient_table = trainable.gradients_view, trainable.gradient_table
    num_params, parameters = trainable.num_params, trainable.parameters
    updater_divide_by_minibatch = trainable.updater_divide_by_minibatch
    frozen, clone, _arguments = property(unit.is_frozen), unit.clone, field_values
    __getstate__, __setstate__ = _pickling.public_state, unit.restore
    _private_attributes: ClassVar[_pickling.PrivateAttributes] = unit.PRIVATE_ATTRIBUTES
    _binding = Binding()  # until it is given to a network

    def __post_init__(self) -> None:
        self._slots: dict[str, trainable.Slot]  # these three come from its network
        self._table: dict[str, Array]
        self._gradients: Array
        unit.check_options(self)

    def __setattr__(self, name: str, value: Any) -> None:
        changes.assign(self, name, value, super().__setattr__)

    def __init_subclass__(cls: Any) -> None:
        """A built-in layer has a `_forward` or a `define`, which heeds the mask. Its public passes are derived."""
        register(cls)
        if is_ours(cls) and "define" in vars(cls):
            cls._on_tape = True
        if is_ours(cls) and cls.forward is Layer.forward:
            cls.forward, cls.backward = _derived_forward, _derived_backward
            cls._applies_mask = vars(cls).get("_applies_mask", True)

    def output_shape(self, input_shape: Dims) -> Dims:
        """Check that the layer can take such inputs, and give the shape of its outputs."""
        return input_shape

    def declare(self, input_shape: Dims) -> dict[str, ParamSpec]:
        """The parameters that the layer needs for such inputs."""
        return {}

    @passes.required
    def forward(self, x: Array, training: bool = False, mask: Array | None = None) -> Array:
        """The outputs for a batch. With `training`, it keeps what `backward` needs."""

    @passes.required
    def backward(self, dy: Array, needs_dx: bool = True) -> Array | None:
        """Overwrite the layer's gradients with sums over the batch. Returns the input's gradient, if it is needed."""

    def output_mask(self, x: Array, mask: Array) -> Array | None:
        """The mask of the outputs, for inputs that have one."""
        return mask

    def _forward(self, x: Array, training: bool, mask: Array | None) -> Result:
        """The outputs of a built-in layer and their vjp. By default they come from a recording of its `define`."""
        recording, y = passes.record(self, x, training, mask, None if self._defines_masking else mask)
        value = passes.checked(self, "forward", y.value)
        return Result(value, lambda dy, needs_dx: recording.backward(y, dy, [needs_dx])[0])

    def _score(self, x: Array, training: bool, mask: Array | None, target: Any) -> Result:
        """The losses against a `Target` and their vjp, for a layer that has a `_scorer`."""
        raise NotImplementedError

    def _scorer(self) -> Any:
        """The `BaseOutputLayer` that this layer is or wraps, or None."""
        return None

    def _indices(self) -> int:
        """0 if the layer takes reals, 1 if it takes an index for each example, and 2 if a sequence of indices."""
        return 0

    def _parts(self) -> Sequence[tuple[str, "Layer"]]:
        """The layers inside, each with the pattern for its keys. A layer with parts has no parameters of its own."""
        return ()

    def _shapes_of(self, part: Any, shapes: Sequence[Dims]) -> Sequence[Dims]:
        """The shapes of a part's inputs, where the layer's own have these shapes."""
        return shapes


def _derived_forward(self: Layer, x: Array, training: bool = False, mask: Array | None = None) -> Array:
    """The outputs for a batch. With `training`, it keeps what `backward` needs."""
    result = self._forward(x, training, mask)
    if training:
        passes.save(self, True, result.vjp, devices.like(result.value), result.value.shape)
    return result.value


def _derived_backward(self: Layer, dy: Array, needs_dx: bool = True) -> Array | None:
    """Overwrite the layer's gradients with sums over the batch. Returns the input's gradient, if it is needed."""
    vjp, like, shape = passes.take_saved(self)
    return None if vjp is None else vjp(checks.real("dy", dy, like, shape), needs_dx)


@functools.lru_cache(maxsize=1024)
def _takes_mask(method: Callable[..., Any]) -> bool:
    return "mask" in inspect.signature(method).parameters


def call_with_mask(method: Any, x: Array, training: bool, mask: Array | None) -> Any:
    """Call `forward` or `logits`, from whose parameters a user may have left the mask out."""
    return method(x, training) if mask is None or not _takes_mask(method.__func__) else method(x, training, mask=mask)


def with_noise(layer: Layer, x: Array, training: bool, run: Callable[[Any, Array], Result]) -> Result:
    """`run(layer, x)`, in training with the layer's dropout on x and its noise on the weights."""
    dropout = layer._binding.dropout
    if dropout is None or (rng := layer._binding.random(training)) is None:
        return passes.with_weight_noise(layer, training, lambda noisy: run(noisy, x))
    dropped, dropout_vjp = dropout.apply(x, rng)
    return passes.with_weight_noise(layer, training, lambda noisy: run(noisy, dropped)).after(dropout_vjp)


def _through_public_methods(layer: Layer, x: Array, training: bool, mask: Array | None) -> Result:
    """The pass of a user's layer, which may derive from a built-in one and override `forward` and `backward`."""
    y = passes.checked(layer, "forward", call_with_mask(layer.forward, passes.lent(layer, x), training, mask))
    return Result(y, passes.backward_as_vjp(layer, training, x))


def _run_without_noise(layer: Layer, x: Array, training: bool, mask: Array | None, target: Any) -> Result:
    zeroes_input = mask is not None and not layer._applies_mask
    if zeroes_input:
        x = masks.applied(x, mask)
    if target is not None:
        result = layer._score(x, training, mask, target)
    elif layer._delegates:
        result = layer._forward(x, training, mask)
    else:
        forward = type(layer)._forward if layer._binding.trusted else _through_public_methods
        result = forward(layer, x, training, mask)
        if mask is not None:
            result = Result(result.value, result.vjp, masks.fitted(layer.output_mask(x, mask), result.value))
    return result.after(lambda dx: masks.applied(dx, mask)) if zeroes_input else result


def run_layer(layer: Layer, x: Array, training: bool, mask: Array | None, target: Any = None) -> Result:
    """A layer's forward pass as a network makes it, with the mask of its outputs; or with a `Target`, its losses."""
    if training and (layer._binding.dropout is not None or layer._binding.weight_noise):
        return with_noise(layer, x, training, lambda noisy, x: _run_without_noise(noisy, x, training, mask, target))
    return _run_without_noise(layer, x, training, mask, target)


def call(layer: Layer, x: Variable, mask: Array | None) -> tuple[Variable, Array | None]:
    """Another layer's pass as an operation of the tape, and the mask of its outputs."""
    y, vjp, mask, _ = run_layer(layer, x.value, x.tracked, mask)
    return Variable(y, [x], lambda dy, needs: [vjp and vjp(dy, needs[0])], effect=x.tracked and vjp is not None), mask


def check_inner(name: str, layer: Any, outputs: bool = False) -> None:
    """Check a layer that is given to a wrapper or a network. `outputs` allows an output layer."""
    check_type(name, layer, Layer, "a Layer")
    if layer.built:
        raise ValueError(f"{name} must be a new layer, got a {type(layer).__name__} that is in use: pass its clone()")
    if layer._scorer() is not None and not outputs:
        raise TypeError(f"{name} must not be an output layer, got a {type(layer).__name__}")


Inner: TypeAlias = Annotated[Layer, check_inner]  # an option of a wrapper
InnerOrOutput: TypeAlias = Annotated[Layer, functools.partial(check_inner, outputs=True)]
