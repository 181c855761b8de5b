"""Which of a network's outputs the feature masks leave, found where possible without running the network.

Labels may hold anything where their output is hidden, so their check needs to know this before the first step.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from hotloop.kernels.core import devices
from hotloop.kernels.core.checks import Array
from hotloop.layers.autodiff.variable import constant
from hotloop.layers.base.layer import Layer
from hotloop.layers.base.unit import tree
from hotloop.layers.base.vertex import GraphVertex, LayerVertex, Masks
from hotloop.layers.core import context
from hotloop.layers.core import masks as masking
from hotloop.layers.core.batches import Batch
from hotloop.layers.core.config import is_built_in, is_ours
from hotloop.layers.core.shapes import Dims
from hotloop.layers.frozen import FrozenVertex

from .topology import Topology

_MOST_ELEMENTS = 1 << 22  # of a layer's outputs, for the examples whose masks are followed at once


def is_predictable(topology: Topology) -> bool:
    """Whether the masks follow from the shapes alone. A user's own `output_mask` may read the values."""
    units = (unit for node in topology.nodes for unit in tree(node.vertex) if not is_built_in(unit))
    methods = (type(unit).output_mask for unit in units if isinstance(unit, Layer | GraphVertex))
    return not topology.changes_rows and all(map(is_ours, methods))


def _handed_on(vertex: GraphVertex, inputs: Sequence[Array], masks: Masks) -> Array | None:
    if isinstance(vertex, FrozenVertex):
        return _handed_on(vertex.vertex, inputs, masks)
    if not isinstance(vertex, LayerVertex):
        return vertex.output_mask(inputs, masks)
    x, mask = inputs[0], masks[0]
    if vertex.preprocessor is not None and mask is not None:
        prepared = constant(0, (len(x), *vertex.preprocessor.output_shape(x.shape[1:])), x)
        x, mask = prepared, masking.fitted(vertex.preprocessor.output_mask(x, mask), prepared)
    return None if mask is None else vertex.layer.output_mask(x, mask)


def predicted_mask(topology: Topology, shapes: Sequence[Dims], batch: Batch, index: int, like: Array) -> Array | None:
    """The mask of a node's outputs, in a network whose masks are predictable.

    `shapes` are those of all nodes for this batch, and `like` has the network's dtype and device.
    """
    zero, found = constant(0, (), like), dict(enumerate(batch.masks))
    blanks = [np.broadcast_to(zero, (batch.rows, *shape)) for shape in shapes]
    with context.within(context.Pass(like.dtype, batch.rows)):
        for step in topology.ancestors([index]):
            node = topology.nodes[step]
            inputs, given = [blanks[source] for source in node.inputs], [found[source] for source in node.inputs]
            masked = any(mask is not None for mask in given)
            found[step] = masking.fitted(_handed_on(node.vertex, inputs, given), blanks[step]) if masked else None
    return found[index]


def in_parts(mask_of: Callable[[Batch], Array | None], batch: Batch, shapes: Sequence[Dims]) -> Array | None:
    """`mask_of(batch)` on the host, for a batch that may be a whole table. `shapes` are those of all nodes."""
    step = max(_MOST_ELEMENTS // max(math.prod(n or 1 for n in shape) for shape in shapes), 1)
    parts = [batch.take(slice(start, start + step)) for start in range(0, batch.rows, step)]
    found = [devices.to_host(mask_of(part)) for part in parts]
    forms = [mask.shape[1:] for mask in found if mask is not None]
    if len(parts) == 1 or not forms:
        return found[0]
    form, pairs = np.broadcast_shapes(*forms), zip(found, parts, strict=True)
    return np.concatenate([np.ones((part.rows, *form), bool) & (mask is None or mask) for mask, part in pairs])
