"""Loading ahead the kernels that a graph needs at other sizes, so that a new batch or image size compiles none."""

from collections.abc import Hashable, Iterator

from hotloop.kernels.core.problems import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, Convolution
from hotloop.kernels.ops.dispatch import backend_for

from .ir import Graph, Node
from .nodes import Conv, ConvChain, ConvWeightGradient

_loaded: set[Hashable] = set()


def _passes(node: Node) -> Iterator[tuple[int, Convolution]]:
    for op in node.op.convs if isinstance(node.op, ConvChain) else [node.op]:
        if isinstance(op, Conv):
            yield BACKWARD_DATA if op.transposed else FORWARD, op.problem
        elif isinstance(op, ConvWeightGradient):
            yield BACKWARD_WEIGHTS, op.problem


def load_kernels(graph: Graph) -> None:
    """Only a convolution chooses among kernels by its sizes."""
    for node in graph.nodes:
        for kind, problem in _passes(node):
            dtype, windows = node.outputs[0].dtype, [axis._replace(size=0, out=0) for axis in problem.axes]
            if (key := (kind, dtype, problem._replace(batch=0, axes=tuple(windows)))) not in _loaded:
                backend_for(None).conv.load_kernels(kind, problem, dtype)
                _loaded.add(key)
