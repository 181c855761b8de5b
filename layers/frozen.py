"""Wrappers that stop a layer from learning. It then always runs as at inference, and no setting reaches it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from hotloop.kernels.core.checks import Array

from .base.layer import Chaining, Layer, check_inner
from .base.unit import Result, Unit
from .base.vertex import ChainingVertex, GraphVertex, LayerVertex, Masks
from .core.shapes import Dims

if TYPE_CHECKING:
    from .output import BaseOutputLayer
    from .targets import Target


@dataclasses.dataclass(eq=False)
class _Frozen(Chaining):
    layer: Layer

    _freezes = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_inner("layer", self.layer, outputs=True)

    def _parts(self) -> Sequence[tuple[str, Unit]]:
        return [("{}", self.layer)]

    def output_shape(self, input_shape: Dims) -> Dims:
        return self.layer.output_shape(input_shape)

    def output_mask(self, x: Array, mask: Array) -> Array | None:
        return self.layer.output_mask(x, mask)

    def _indices(self) -> int:
        return self.layer._indices()

    def _scorer(self) -> "BaseOutputLayer | None":
        return self.layer._scorer()

    def _core(self) -> Unit:
        return self.layer._core()

    def _with_core(self, core: Unit) -> Unit:
        return self._twin(layer=self.layer._with_core(core))

    def _guarded(self, run: Callable[[bool], Result], training: bool) -> Result:
        result = run(training and not self._blocks)
        if (inner := result.pull) is None:
            return result

        def pull(dy: Any, needs_dx: bool) -> Any:
            dx = inner(dy, needs_dx)
            self._gradients.fill(0)  # a user's layer writes them all the same
            return dx

        return result._replace(pull=pull)

    def _pass(self, x: Array, training: bool, mask: Array | None) -> Result:
        return self._guarded(lambda keep: self.layer._run(x, keep, mask), training)

    def _score(self, x: Array, training: bool, mask: Array | None, target: "Target") -> Result:
        return self._guarded(lambda keep: self.layer._run_scored(x, keep, mask, target), training)


class FrozenLayer(_Frozen):
    """No gradient gets through it, so the layers before it stop learning too."""

    _blocks = True


class FrozenLayerWithBackprop(_Frozen):
    """The gradient goes through it to the layers before."""


@dataclasses.dataclass(eq=False)
class FrozenVertex(ChainingVertex):
    """A vertex that does not learn, and that no gradient gets through."""

    vertex: GraphVertex

    _freezes = _blocks = True

    def __post_init__(self) -> None:
        super().__post_init__()
        given: Any = self.vertex
        vars(self)["vertex"] = LayerVertex(given) if isinstance(given, Layer) else given
        if not isinstance(self.vertex, GraphVertex):
            raise TypeError(f"vertex must be a GraphVertex or a Layer, got {given!r}")

    def _parts(self) -> Sequence[tuple[str, Unit]]:
        return [("{}", self.vertex)]

    def output_shape(self, *shapes: Dims) -> Dims:
        return self.vertex.output_shape(*shapes)

    def _references(self) -> Sequence[str]:
        return self.vertex._references()

    def _layer(self) -> Layer | None:
        return self.vertex._layer()

    def _run(self, inputs: Sequence[Array], training: bool, masks: Masks, target: Any = None) -> Result:
        return self.vertex._run(inputs, False, masks, target)
