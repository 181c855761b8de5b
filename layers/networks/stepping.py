"""Which networks can take a sequence a few steps at a time, and give what they would for the whole of it."""

from collections.abc import Sequence

from hotloop.kernels.core import geometry
from hotloop.layers.attention import PositionEmbeddingLayer, SelfAttentionLayer
from hotloop.layers.base.unit import tree
from hotloop.layers.base.vertex import Unit
from hotloop.layers.convolution import Convolution1DLayer
from hotloop.layers.core.shapes import Dims
from hotloop.layers.pooling import GlobalPoolingLayer, Subsampling1DLayer
from hotloop.layers.resizing import Cropping1DLayer, ZeroPadding1DLayer
from hotloop.layers.time_vertices import ReverseTimeSeriesVertex
from hotloop.layers.wrappers import TwoWays

from .topology import Topology


def _needs_other_steps(unit: Unit, takes_sequences: bool) -> bool:
    """Whether its outputs depend on earlier or later steps, or on their number, for which it keeps no state."""
    if isinstance(unit, Convolution1DLayer | Subsampling1DLayer):
        taps = geometry.per_axis("kernel_size", unit.kernel_size, 1)
        if taps != (1,):
            return True
        (axis,) = geometry.slides((1,), taps, unit.stride or 1, unit.padding, unit.dilation)
        return (axis.stride, axis.before, axis.after) != (1, 0, 0)
    if isinstance(unit, GlobalPoolingLayer):
        return takes_sequences
    return isinstance(unit, ZeroPadding1DLayer | Cropping1DLayer | SelfAttentionLayer | PositionEmbeddingLayer)


def check_steppable(topology: Topology, shapes: Sequence[Dims]) -> None:
    """Raise unless `rnn_time_step` can run these nodes, whose outputs have these shapes."""
    for node in topology.nodes[topology.input_count :]:
        for unit in tree(node.vertex):
            if isinstance(unit, TwoWays | ReverseTimeSeriesVertex):
                raise ValueError(f"rnn_time_step needs layers that go forwards only, got a {type(unit).__name__}")
            if _needs_other_steps(unit, len(shapes[node.inputs[0]]) == 2):
                raise ValueError(
                    f"rnn_time_step needs layers that take one step at a time or keep a state, got a "
                    f"{type(unit).__name__} in {node.place}, which would miss the other calls' steps: use output"
                )
