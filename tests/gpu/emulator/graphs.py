"""CUDA graphs of kernel nodes, behind the names that `cuda.bindings` has for them.

As in the driver, a node copies its arguments when it is added or changed, and an executable graph copies the nodes.
Nodes that wait for no other run last first. None of these functions may be called during a capture.

Only a capture has nodes that allocate and free. Their memory is full of NaN before and after its use in each launch.
"""

import ctypes
import itertools
from types import SimpleNamespace

import cupy
from cuda.bindings import driver
from support import guarded_bytes

from .driver import Node, gpu, refuse_during_capture, replace

_SUCCESS = driver.CUresult.CUDA_SUCCESS
_handles = itertools.count(1)
graphs = {}  # by its handle: for each node's handle, the node and those that it waits for
executables = {}  # by its handle: the graph that it was made from, and its own copy of the nodes
unfreed = {}  # by its address, the node of each allocation that a capture has yet to free


class _Parameters(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2, as in cuda.h."""

    _fields_ = (
        ("func", ctypes.c_size_t),
        ("sizes", ctypes.c_uint * 7),  # the grid, the block, and the bytes of shared memory
        ("kernelParams", ctypes.c_size_t),
        ("extra_kern_ctx", ctypes.c_size_t * 3),
    )


def _node(parameters):
    given = _Parameters.from_address(parameters.getPtr())
    assert not any(given.extra_kern_ctx)
    return Node(given.func, *given.sizes, given.kernelParams)


def _create(flags):
    assert flags == 0
    graphs[handle := next(_handles)] = {}
    return _SUCCESS, driver.CUgraph(handle)


def _add(graph, dependencies, count, parameters):
    before = {int(node) for node in dependencies[:count]}
    assert len(before) == count
    assert before <= graphs[int(graph)].keys()
    graphs[int(graph)][handle := next(_handles)] = _node(parameters), before
    return _SUCCESS, driver.CUgraphNode(handle)


def _instantiate(graph, flags):
    assert flags == 0
    executables[handle := next(_handles)] = int(graph), dict(graphs[int(graph)])
    return _SUCCESS, driver.CUgraphExec(handle)


def _set(executable, node, parameters):
    graph, nodes = executables[int(executable)]
    assert int(node) in graphs[graph]
    nodes[int(node)] = _node(parameters), nodes[int(node)][1]
    return (_SUCCESS,)


def _launch(executable, stream):
    assert stream, "what 0 means depends on the environment"
    left = dict(executables[int(executable)][1])
    while left:
        ready = max(handle for handle, (_, before) in left.items() if before.isdisjoint(left))
        left.pop(ready)[0].run(0 if stream == driver.CU_STREAM_LEGACY else stream)
    return (_SUCCESS,)


def _destroyer(handles):
    return lambda handle: (handles.pop(int(handle)), _SUCCESS)[1:]


def _outside_captures(function):
    def call(*args):
        refuse_during_capture("a call on a graph")
        return function(*args)

    return call


def _allocate(size, stream):
    memory = guarded_bytes(-(-size // 16) * 16)
    unfreed[memory.ctypes.data] = node = SimpleNamespace(run=lambda _: memory.fill(0xFF))
    gpu.captures[stream].append(node)
    return memory.ctypes.data


def _free(address, stream):
    gpu.captures[stream].append(unfreed.pop(address))


def install():
    replace(cupy.cuda.runtime, mallocAsync=_allocate, freeAsync=_free)
    functions = {
        "cuGraphCreate": _create,
        "cuGraphAddKernelNode": _add,
        "cuGraphInstantiate": _instantiate,
        "cuGraphExecKernelNodeSetParams": _set,
        "cuGraphLaunch": _launch,
        "cuGraphDestroy": _destroyer(graphs),
        "cuGraphExecDestroy": _destroyer(executables),
    }
    replace(driver, **{name: _outside_captures(function) for name, function in functions.items()})
