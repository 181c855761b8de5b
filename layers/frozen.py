"""Wrappers that stop a layer from learning. It then always runs as at inference, and no setting reaches it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from hotloop._options import check_type
from hotloop.kernels.core.checks import Array

from .base.layer import InnerOrOutput, Layer, run_layer
from .base.passes import Result
from .base.vertex import GraphVertex, LayerVertex, Masks, Unit, run_vertex
from .core.shapes import Dims


@dataclasses.dataclass(eq=False)
class _Frozen(Layer):
    layer: InnerOrOutput

    _freezes = _delegates = True
    _only_wraps = True  # so that fusion looks through it, to its `layer`

    def _parts(self) -> Sequence[tuple[str, Layer]]:
        return [("{}", self.layer)]

    def output_shape(self, input_shape: Dims) -> Dims:
        return self.layer.output_shape(input_shape)

    def output_mask(self, x: Array, mask: Array) -> Array | None:
        return self.layer.output_mask(x, mask)

    def _indices(self) -> int:
        return self.layer._indices()

    def _scorer(self) -> Any:
        return self.layer._scorer()

    def _forward(self, x: Array, training: bool, mask: Array | None) -> Result:
        return self._score(x, training, mask, None)

    def _score(self, x: Array, training: bool, mask: Array | None, target: Any) -> Result:
        result = run_layer(self.layer, x, training and not self._blocks, mask, target)
        if self._blocks or (inner_vjp := result.vjp) is None:
            return result._replace(vjp=None)

        def vjp(dy: Any, needs_dx: bool) -> Any:
            dx = inner_vjp(dy, needs_dx)
            self._gradients.fill(0)  # a user's layer writes them all the same
            return dx

        return result._replace(vjp=vjp)


class FrozenLayer(_Frozen):
    """No gradient gets through it, so the layers before it stop learning too."""

    _blocks = True


class FrozenLayerWithBackprop(_Frozen):
    """The gradient goes through it to the layers before."""


@dataclasses.dataclass(eq=False)
class FrozenVertex(GraphVertex):
    """A vertex that does not learn, and that no gradient gets through."""

    vertex: GraphVertex

    _freezes = _blocks = _delegates = True

    def __post_init__(self) -> None:
        super().__post_init__()
        given = check_type("vertex", self.vertex, Unit, "a GraphVertex or a Layer")
        vars(self)["vertex"] = LayerVertex(given) if isinstance(given, Layer) else given

    def _parts(self) -> Sequence[tuple[str, Unit]]:
        return [("{}", self.vertex)]

    def output_shape(self, *shapes: Dims) -> Dims:
        return self.vertex.output_shape(*shapes)

    def _references(self) -> Sequence[str]:
        return self.vertex._references()

    def _layer(self) -> Layer | None:
        return self.vertex._layer()

    def _forward(self, inputs: Sequence[Array], training: bool, masks: Masks, target: Any = None) -> Result:
        return run_vertex(self.vertex, inputs, False, masks, target)._replace(vjp=None)
