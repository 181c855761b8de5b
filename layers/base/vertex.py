"""The base class of a graph's vertices, and the vertices that stand for an input or hold a layer."""

# The checkers do not see that `passes.required` makes a method abstract.
# mypy: disable-error-code="empty-body"
# ruff: noqa: B027

import abc
import dataclasses
from collections.abc import Sequence
from dataclasses import field
from typing import Annotated, Any, ClassVar, NoReturn, TypeAlias

from hotloop import _pickling
from hotloop._options import optional
from hotloop.kernels.core.checks import Array
from hotloop.layers.core import masks as masking
from hotloop.layers.core import trainable
from hotloop.layers.core.config import config_of, field_values, is_ours, register
from hotloop.layers.core.shapes import Dims
from hotloop.layers.core.trainable import ParamSpec, Trainable

from . import changes, passes, unit
from .binding import Binding
from .layer import InnerOrOutput, Layer, check_inner, run_layer
from .passes import Result

Masks: TypeAlias = Sequence[Array | None]


def expect_inputs(shapes: Sequence[Dims], count: int) -> None:
    if len(shapes) != count:
        raise ValueError(f"it must have {count} input{'s' * (count > 1)}, got {len(shapes)}")


@Trainable.register
@dataclasses.dataclass(eq=False, kw_only=True)
class GraphVertex(metaclass=abc.ABCMeta):
    """Like a `Layer`, but with any number of inputs."""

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

    _freezes = _blocks = _changes_rows = _delegates = _on_tape = False  # as in `Layer`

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
        self._slots: dict[str, trainable.Slot]  # from its network
        unit.check_options(self)

    def __setattr__(self, name: str, value: Any) -> None:
        changes.assign(self, name, value, super().__setattr__)

    def __init_subclass__(cls: Any) -> None:
        """A built-in vertex has a `_forward` or a `define`, which heeds the masks. Its public passes are derived."""
        register(cls)
        if is_ours(cls) and "define" in vars(cls):
            cls._on_tape = True
        if is_ours(cls) and cls.forward is GraphVertex.forward:
            cls.forward, cls.backward = _derived_forward, _derived_backward

    @abc.abstractmethod
    def output_shape(self, *shapes: Dims) -> Dims:
        """Check that the vertex can take such inputs, and give the shape of its outputs."""

    def declare(self, *shapes: Dims) -> dict[str, ParamSpec]:
        """The parameters that the vertex needs for such inputs."""
        return {}

    @passes.required
    def forward(self, inputs: Sequence[Array], training: bool = False, masks: Masks | None = None) -> Array:
        """The outputs for a batch. With `training`, it keeps what `backward` needs."""

    @passes.required
    def backward(self, dy: Array, needs: Sequence[bool] | None = None) -> Sequence[Array | None]:
        """Overwrite its gradients with sums over the batch. Returns the gradient of each input that `needs` one."""

    def output_mask(self, inputs: Sequence[Array], masks: Masks) -> Array | None:
        """The mask of the outputs, where any input has one. By default, what is present in any input."""
        return self._forward(inputs, False, masks).mask if self._delegates else masking.union(masks)

    def _forward(self: Any, inputs: Sequence[Array], training: bool, masks: Masks, target: Any = None) -> Result:
        """The outputs and their vjp, as in `Layer._forward`; or the losses against an output layer's `Target`."""
        recording = passes.Recording(self, inputs, training)
        shown = [*map(passes.masked, recording.inputs, self._value_masks(masks))]
        y = passes.checked_result("define", self.define(shown, recording.params, masks))
        return Result(passes.checked(self, "forward", y.value), lambda dy, needs: recording.backward(y, dy, needs))

    def _parts(self) -> Sequence[tuple[str, "Unit"]]:
        return ()

    def _shapes_of(self, part: Any, shapes: Sequence[Dims]) -> Sequence[Dims]:
        return shapes

    def _references(self) -> Sequence[str]:
        """Inputs of the network whose lengths or masks it reads. They are added to its own inputs."""
        return ()

    def _value_masks(self, masks: Masks) -> Masks:
        """The masks of the inputs whose values it reads, and None for its `_references`."""
        references = len(self._references())
        return [*masks[: len(masks) - references], *[None] * references]

    def _layer(self) -> Layer | None:
        """The layer that the vertex holds, if any."""
        return None

    def _scorer(self) -> Any:
        """The `BaseOutputLayer` that the vertex holds, or None."""
        layer = self._layer()
        return None if layer is None else layer._scorer()


Unit: TypeAlias = Layer | GraphVertex


def _derived_forward(
    self: GraphVertex, inputs: Sequence[Array], training: bool = False, masks: Masks | None = None
) -> Array:
    """The outputs for a batch. With `training`, it keeps what `backward` needs."""
    result = self._forward(inputs, training, masks or [None] * len(inputs))
    passes.save(self, training, result.vjp, len(inputs))
    return result.value


def _derived_backward(self: GraphVertex, dy: Array, needs: Sequence[bool] | None = None) -> Sequence[Array | None]:
    """Overwrite its gradients with sums over the batch. Returns the gradient of each input that `needs` one."""
    vjp, count = passes.take_saved(self)
    return [None] * count if vjp is None else vjp(dy, needs or [True] * count)


def _through_public_methods(vertex: GraphVertex, inputs: Sequence[Array], training: bool, masks: Masks) -> Result:
    """The pass of a user's vertex, which may derive from a built-in one and override `forward` and `backward`."""
    copies = [passes.lent(vertex, x) for x in inputs]
    unmasked = all(mask is None for mask in masks)
    y = vertex.forward(copies, training) if unmasked else vertex.forward(copies, training, masks)
    return Result(passes.checked(vertex, "forward", y), passes.backward_as_vjp(vertex, training, copies))


def _run_without_noise(vertex: GraphVertex, inputs: Sequence[Array], training: bool, masks: Masks) -> Result:
    forward = type(vertex)._forward if vertex._binding.trusted else _through_public_methods
    if all(mask is None for mask in masks):
        return forward(vertex, inputs, training, masks)
    hiding = [None] * len(masks) if vertex._on_tape else vertex._value_masks(masks)
    shown = [*map(masking.applied, inputs, hiding)]
    y, vjp, _, _ = forward(vertex, shown, training, masks)

    def hiding_vjp(gradients: Sequence[Array | None]) -> list[Array | None]:
        return [dx if dx is None else masking.applied(dx, mask) for dx, mask in zip(gradients, hiding, strict=True)]

    return Result(y, vjp, masking.fitted(vertex.output_mask(shown, masks), y)).after(hiding_vjp)


def run_vertex(
    vertex: GraphVertex, inputs: Sequence[Array], training: bool, masks: Masks, target: Any = None
) -> Result:
    """A vertex's forward pass as a network makes it, with the mask of its outputs; or with a `Target`, its losses."""
    if vertex._delegates:
        return vertex._forward(inputs, training, masks, target)
    return passes.with_weight_noise(vertex, training, lambda noisy: _run_without_noise(noisy, inputs, training, masks))


def as_vertex_result(result: Result) -> Result:
    """A layer's result, with the vjp of a vertex that has one input."""
    y, vjp, mask, logits = result
    return result if vjp is None else Result(y, lambda dy, needs: [vjp(dy, needs[0])], mask, logits)


@dataclasses.dataclass(eq=False)
class InputVertex(GraphVertex):
    """Stands for an input of a graph, with the shape of one example. It cannot be run."""

    shape: Sequence[int | None]

    def output_shape(self, *shapes: Dims) -> Dims:
        if shapes:
            raise ValueError("an InputVertex must be among the graph's inputs, got one among its vertices")
        return tuple(self.shape)

    def forward(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError("an InputVertex only stands for an input, and cannot be run")

    backward = forward


@dataclasses.dataclass(eq=False)
class LayerVertex(GraphVertex):
    """A layer, after an optional preprocessor: any layer without parameters. A graph wraps a bare layer in one."""

    layer: InnerOrOutput
    preprocessor: Annotated[Layer | None, optional(check_inner)] = None

    _delegates = True
    _only_wraps = True  # so that fusion looks through it, to its `layer`

    def _parts(self) -> Sequence[tuple[str, Unit]]:
        return [("{}", part) for part in (self.preprocessor, self.layer) if part is not None]

    def _shapes_of(self, part: Unit, shapes: Sequence[Dims]) -> Sequence[Dims]:
        return shapes if self.preprocessor in (None, part) else [self.preprocessor.output_shape(*shapes)]

    def output_shape(self, *shapes: Dims) -> Dims:
        if len(shapes) != 1:
            raise ValueError(f"a layer must have one input, got {len(shapes)}: join them with a MergeVertex")
        if self.preprocessor is not None and unit.parameter_shapes(self.preprocessor, shapes):
            raise ValueError(f"a preprocessor must have no parameters, got a {type(self.preprocessor).__name__}")
        return self.layer.output_shape(*self._shapes_of(self.layer, shapes))

    def _layer(self) -> Layer:
        return self.layer

    def _forward(self, inputs: Sequence[Array], training: bool, masks: Masks, target: Any = None) -> Result:
        if self.preprocessor is None:
            return as_vertex_result(run_layer(self.layer, inputs[0], training, masks[0], target))
        x, preprocessor_vjp, mask, _ = run_layer(self.preprocessor, inputs[0], training, masks[0])
        result = run_layer(self.layer, x, training, mask, target)
        return as_vertex_result(result.after(lambda dx: preprocessor_vjp and preprocessor_vjp(dx, True)))
