"""A plan's launches as one CUDA graph: a chain of kernel nodes, which the driver starts in one call.

A node holds copies of its kernel's arguments. So each run compares its values with those that the graph holds, and
gives new arguments to the nodes that take one which differs: for a network, those that touch the batch, a result or a
seed. The driver applies that to later launches only.

The graph is built node by node, through `cuda.bindings`. CuPy can only capture one, and cannot change it afterwards.
"""

import functools
import itertools
import operator
import threading
import weakref
from typing import Any

from cuda.bindings import driver

from .arguments import Arguments

_FIELDS = "func", "gridDimX", "gridDimY", "gridDimZ", "blockDimX", "blockDimY", "blockDimZ", "sharedMemBytes"

# The handles of dropped plans, each with the function that destroys it. That is left to the making of the next graph,
# since a plan may be dropped on a thread that has no context, or while the user is capturing a graph.
_dropped: list[tuple[Any, Any]] = []


def _checked(status: Any, result: Any = None) -> Any:
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the driver refused a call on a CUDA graph, with {status.name}")
    return result


def _destroy_dropped() -> None:
    while True:
        try:
            destroy, handle = _dropped.pop()
        except IndexError:
            return
        _checked(*destroy(handle))


class Graph:
    """The graph of one plan, which is made when a run first asks for it. Any thread may use it."""

    def __init__(self, arguments: Arguments) -> None:
        self._arguments, self._count = arguments, len(arguments.calls)
        self._turn = threading.Lock()
        self._executable: Any = None
        self._nodes: list[tuple[Any, Any]] = []  # each with its parameters
        # A stream and a run's values: those that the nodes hold, and those of the latest run.
        self._held: tuple[int, list[int]] | None = None
        self._latest: tuple[int, list[int]] | None = None

    def _differing(self, run: tuple[int, list[int]], other: tuple[int, list[int]] | None) -> int:
        """A bit for each launch that differs between two runs. On different streams, all do."""
        if other is None or run[0] != other[0]:
            return (1 << self._count) - 1
        users = itertools.compress(self._arguments.users, map(operator.ne, run[1], other[1]))
        return functools.reduce(operator.or_, users, 0)

    def _is_most(self, launches: int) -> bool:
        return 2 * launches.bit_count() > self._count

    def launch(self, values: list[int], stream: int) -> bool:
        """Launch the graph with these values. Returns False, and does nothing, if single launches serve better.

        They do while most launches change from run to run, as a node takes about as long to change as to launch. They
        also let streams overlap, which launches of one graph never do. The stream must not be in a capture.
        """
        if not self._turn.acquire(blocking=False):
            return False
        try:
            run = stream, values
            latest, self._latest = self._latest, run
            stale = 0 if run == self._held else self._differing(run, self._held)
            if self._is_most(stale) and self._is_most(self._differing(run, latest)):
                return False
            if stale:
                self._held = None  # in case this is interrupted
                start, _memory = self._arguments.packed(values)
                if self._executable is None:
                    self._build(start)
                else:
                    self._update(start, stale)
            self._held = run
            # For CuPy, 0 is the legacy default stream. For `cuda.bindings`, that depends on the environment.
            _checked(*driver.cuGraphLaunch(self._executable, stream or driver.CU_STREAM_LEGACY))
            return True
        finally:
            self._turn.release()

    def _owned(self, handle: Any, destroy: Any) -> Any:
        weakref.finalize(self, _dropped.append, (destroy, handle))
        return handle

    def _build(self, start: int) -> None:
        _destroy_dropped()
        graph, self._nodes = self._owned(_checked(*driver.cuGraphCreate(0)), driver.cuGraphDestroy), []
        for head, first in self._arguments.calls:
            parameters, before = driver.CUDA_KERNEL_NODE_PARAMS(), [node for node, _ in self._nodes[-1:]]
            for field, value in zip((*_FIELDS, "kernelParams"), (*head, start + first), strict=True):
                setattr(parameters, field, value)
            node = _checked(*driver.cuGraphAddKernelNode(graph, before, len(before), parameters))
            self._nodes.append((node, parameters))
        self._executable = self._owned(_checked(*driver.cuGraphInstantiate(graph, 0)), driver.cuGraphExecDestroy)

    def _update(self, start: int, stale: int) -> None:
        while stale:
            number = stale.bit_length() - 1
            node, parameters = self._nodes[number]
            parameters.kernelParams = start + self._arguments.calls[number].first
            _checked(*driver.cuGraphExecKernelNodeSetParams(self._executable, node, parameters))
            stale ^= 1 << number
