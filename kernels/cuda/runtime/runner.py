"""The one runner of plans on a GPU.

`link` loads the kernels and lays out their `arguments`. A run fills in the slots' addresses and numbers, and
launches on the current stream: all kernels as one `graph`, or each straight through the driver. Numba's own dispatch
types every argument anew, which takes longer than most of these kernels run.

A linked plan owns no array. Each run takes its workspace from CuPy's pool, which hands that memory out again only to
later work on the same stream, so one plan may run on several streams and threads at once.

While the user captures the stream, the kernels go into that graph one by one. The pool would hand their workspace out
again while that graph still uses it, so the graph gets nodes that allocate and free one of its own.
"""

from collections.abc import Callable
from typing import Any

from hotloop.kernels.core import devices, streams
from hotloop.kernels.core.plan import Program
from hotloop.kernels.cuda import tuning

from .arguments import FIRST_ARRAY, Arguments
from .graph import Graph


class _Linked:
    def __init__(self, program: Program, device: int) -> None:
        self._cuda, self._device, self._workspace_bytes = devices.cupy().cuda, device, program.workspace_bytes
        launches = []
        with self._cuda.Device(device):
            self._cuda.runtime.setDevice(device)  # as in `run`
            for launch, arguments in program.steps:
                kernel, arguments = launch.kernel, (launch.plan, *arguments)
                grid = launch.blocks, 1, 1, launch.threads or kernel.threads, 1, 1
                head = kernel.loaded(device, arguments), *grid, launch.shared_bytes
                launches.append((head, kernel.signature, arguments))
        places: dict[Any, int] = {}  # by a slot's index, its address's place among a run's values
        self._apart = []
        for pair in program.apart:
            if pair.written.slot.device == pair.other.slot.device == device:
                written, other = (places.setdefault(v.slot.index, FIRST_ARRAY + len(places)) for v in pair[:2])
                self._apart.append((pair, written, other, *pair.conflicts()))
        self._arguments = Arguments(launches, [*places], device)
        self._graph = Graph(self._arguments) if len(launches) >= tuning.GRAPH_LAUNCHES else None

    def run(self, slots: list[Any]) -> None:
        cuda, size = self._cuda, self._workspace_bytes
        previous = cuda.runtime.getDevice()
        cuda.runtime.setDevice(self._device)  # even if it is current: a new thread gets its context only this way
        try:
            if not streams.is_captured(stream := cuda.get_current_stream()):
                workspace = cuda.alloc(size) if size else None
                self._launch(slots, 0 if workspace is None else workspace.ptr, stream.ptr, self._graph)
            elif not size:
                self._launch(slots, 0, stream.ptr, None)
            else:
                address = cuda.runtime.mallocAsync(size, stream.ptr)
                try:
                    self._launch(slots, address, stream.ptr, None)
                finally:
                    cuda.runtime.freeAsync(address, stream.ptr)
        finally:
            if previous != self._device:
                cuda.runtime.setDevice(previous)

    def _launch(self, slots: list[Any], workspace: int, stream: int, graph: Graph | None) -> None:
        values = self._arguments.values(slots, workspace)
        for pair, written, other, least, most, harmless in self._apart:
            if least < (distance := values[written] - values[other]) < most and distance != harmless:
                pair.check(values[written], values[other])  # the spans meet, but their elements may interleave
        if graph is None or not graph.launch(values, stream):
            (start, _memory), launch = self._arguments.packed(values), self._cuda.driver.launchKernel
            for head, first in self._arguments.calls:
                launch(*head, stream, start + first, 0)


def link(program: Program) -> Callable[[list[Any]], None]:
    """The function that runs a plan's steps on the slots of one run."""
    assert program.device is not None
    return _Linked(program, program.device).run
