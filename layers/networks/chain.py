"""A chain of layers."""

from collections.abc import Mapping, Sequence
from typing import Any

from hotloop._options import check_type
from hotloop.kernels.core import checks
from hotloop.layers.base.layer import Layer, check_inner
from hotloop.layers.base.vertex import InputVertex, LayerVertex

from .network import Network
from .structure import checked_shape
from .topology import Node, Topology


class MultiLayerNetwork(Network):
    """Layers applied in turn, with all their parameters in one vector. Keys are prefixed by the layer's index: "0_W".

    `input_shape` leaves out the batch axis, and the sizes of all layers follow from it; None is a length that may vary.
    `preprocessors` go before the layers whose indices they have, without changing those. docs/training.md has the other
    options: `seed`, `dtype`, `device`, `defaults`, `tbptt_length`, `tbptt_back_length`, `data_format`, `mini_batch`
    and `params`.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        *,
        input_shape: Sequence[int | None],
        preprocessors: Mapping[int, Layer] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(layers, list | tuple) or not layers:
            raise TypeError(f"layers must be a list of at least one layer, got {layers!r}")
        check_type("preprocessors", preprocessors, Mapping | None, "a dict by the index of a layer")
        self.layers, self.preprocessors = tuple(layers), dict(preprocessors or {})
        self.input_shape = checked_shape("input_shape", input_shape)
        for index, preprocessor in self.preprocessors.items():
            check_inner(f"preprocessors[{index!r}]", preprocessor)
            if checks.integer("each key of preprocessors", index, 0) >= len(layers):
                raise ValueError(f"each key of preprocessors must be less than {len(layers)}, got {index}")
        nodes = [Node("input", InputVertex(self.input_shape), (), "the input")]
        for index, layer in enumerate(layers):
            check_inner(place := f"layers[{index}]", layer, outputs=True)
            if layer._scorer() is not None and index < len(layers) - 1:
                raise ValueError(f"an OutputLayer must come last, got one at {place}")
            nodes.append(Node(str(index), LayerVertex(layer, self.preprocessors.get(index)), (index,), place))
        super().__init__(Topology(nodes, [len(layers)]), **options)
        self.output_shape = self._formats.outward_shape(self._shapes[-1])

    def _arguments(self) -> dict[str, Any]:
        structure = {"layers": self.layers, "input_shape": self.input_shape, "preprocessors": self.preprocessors}
        return structure | super()._arguments()

    def __repr__(self) -> str:
        layers = "".join(f"    {layer!r},\n" for layer in self.layers)
        return f"MultiLayerNetwork([\n{layers}], input_shape={self.input_shape}, dtype={self.dtype.name!r})"
