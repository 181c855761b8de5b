"""The base class of a graph's vertices, and the vertices that stand for an input or hold a layer."""

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from hotloop.kernels.core.checks import Array
from hotloop.layers.core import masks as masking
from hotloop.layers.core.shapes import Dims
from hotloop.layers.core.trainable import ParamSpec

from .layer import Layer, before, check_inner
from .unit import Result, Unit

if TYPE_CHECKING:
    from hotloop.layers.output import BaseOutputLayer

Masks: TypeAlias = Sequence[Array | None]


def expect_inputs(shapes: Sequence[Dims], count: int) -> None:
    if len(shapes) != count:
        raise ValueError(f"it must have {count} input{'s' * (count > 1)}, got {len(shapes)}")


@dataclasses.dataclass(eq=False)
class GraphVertex(Unit):
    """Like a `Layer`, but with any number of inputs."""

    @abstractmethod
    def output_shape(self, *shapes: Dims) -> Dims:
        """Check that the vertex can take such inputs, and give the shape of its outputs."""

    def declare(self, *shapes: Dims) -> dict[str, ParamSpec]:
        """The parameters that the vertex needs for such inputs."""
        return {}

    @abstractmethod
    def forward(self, inputs: Sequence[Array], training: bool = False, masks: Masks | None = None) -> Array:
        """The outputs for a batch. With `training`, it keeps what `backward` needs."""

    @abstractmethod
    def backward(self, dy: Array, needs: Sequence[bool] | None = None) -> Sequence[Array | None]:
        """Overwrite its gradients with sums over the batch. Returns the gradient of each input that `needs` one."""

    def output_mask(self, inputs: Sequence[Array], masks: Masks) -> Array | None:
        """The mask of the outputs, where any input has one. By default, what is present in any input."""
        return masking.union(masks)

    def _references(self) -> Sequence[str]:
        """Inputs of the network whose lengths or masks it reads. They are added to its own inputs."""
        return ()

    def _value_masks(self, masks: Masks) -> Masks:
        """The masks of the inputs whose values it reads, and None for its `_references`."""
        references = len(self._references())
        return [*masks[: len(masks) - references], *[None] * references]

    def _layer(self) -> Layer | None:
        """The layer that it holds."""
        return None

    def _scorer(self) -> "BaseOutputLayer | None":
        layer = self._layer()
        return None if layer is None else layer._scorer()

    def _run(self, inputs: Sequence[Array], training: bool, masks: Masks, target: Any = None) -> Result:
        """A forward pass as a network makes it; or, with a `Target`, the losses."""

        def run(vertex: GraphVertex) -> Result:
            if all(mask is None for mask in masks):
                y = vertex._checked("forward", vertex.forward([*map(vertex._lent, inputs)], training))
                return Result(y, None, vertex._pull(training, inputs))
            hiding = [None] * len(masks) if vertex._applies_mask else vertex._value_masks(masks)
            shown = [*map(vertex._lent, map(masking.applied, inputs, hiding))]
            y, pull = vertex._checked("forward", vertex.forward(shown, training, masks)), vertex._pull(training, shown)

            def through(gradients: Sequence[Array | None]) -> list[Array | None]:
                return [dx if dx is None else masking.applied(dx, m) for dx, m in zip(gradients, hiding, strict=True)]

            return before(Result(y, masking.fitted(vertex.output_mask(shown, masks), y), pull), through)

        return self._with_weight_noise(training, run)


class ChainingVertex(GraphVertex):
    """A vertex that is defined by `_run`."""

    def forward(self, inputs: Sequence[Array], training: bool = False, masks: Masks | None = None) -> Array:
        result = self._run(inputs, training, masks or [None] * len(inputs))
        self._keep(training, result.pull, len(inputs))
        return result.value

    def backward(self, dy: Array, needs: Sequence[bool] | None = None) -> Sequence[Array | None]:
        pull, count = self._kept()
        return [None] * count if pull is None else pull(dy, needs or [True] * count)

    def output_mask(self, inputs: Sequence[Array], masks: Masks) -> Array | None:
        return self._run(inputs, False, masks).mask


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

    def _replays(self) -> bool:
        return True


@dataclasses.dataclass(eq=False)
class LayerVertex(ChainingVertex):
    """A layer, after an optional preprocessor: any layer without parameters. A graph wraps a bare layer in one."""

    layer: Layer
    preprocessor: Layer | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_inner("layer", self.layer, outputs=True)
        if self.preprocessor is not None:
            check_inner("preprocessor", self.preprocessor)

    def _parts(self) -> Sequence[tuple[str, Unit]]:
        return [("{}", part) for part in (self.preprocessor, self.layer) if part is not None]

    def _shapes_of(self, part: Unit, shapes: Sequence[Dims]) -> Sequence[Dims]:
        return shapes if self.preprocessor in (None, part) else [self.preprocessor.output_shape(*shapes)]

    def output_shape(self, *shapes: Dims) -> Dims:
        if len(shapes) != 1:
            raise ValueError(f"a layer must have one input, got {len(shapes)}: join them with a MergeVertex")
        if self.preprocessor is not None and self.preprocessor._param_shapes(shapes):
            raise ValueError(f"a preprocessor must have no parameters, got a {type(self.preprocessor).__name__}")
        return self.layer.output_shape(*self._shapes_of(self.layer, shapes))

    def _layer(self) -> Layer:
        return self.layer

    def _replays(self) -> bool:
        return True

    def _core(self) -> Unit:
        return self.layer._core()

    def _with_core(self, core: Unit) -> Unit:
        return self._twin(layer=self.layer._with_core(core))

    def _run(self, inputs: Sequence[Array], training: bool, masks: Masks, target: Any = None) -> Result:
        x, mask, first = inputs[0], masks[0], None
        if self.preprocessor is not None:
            x, mask, first, _ = self.preprocessor._run(x, training, mask)
        layer = self.layer
        result = layer._run(x, training, mask) if target is None else layer._run_scored(x, training, mask, target)
        if self.preprocessor is not None:
            result = before(result, lambda dx: first and first(dx, True))
        if (pull := result.pull) is None:
            return result
        return Result(result.value, result.mask, lambda dy, needs: [pull(dy, needs[0])], result.logits)
