"""Comparing `torch.compile(backend="hotloop")` with eager PyTorch, and looking into the graphs that it makes."""

import collections
import copy
import gc
import itertools
import weakref

import pytest
import torch
from support import guard_memory, guarded_bytes
from torch.utils._pytree import tree_leaves, tree_map_only

from hotloop.interop.torch import reporting
from hotloop.interop.torch.backend import calling, tensors
from hotloop.kernels.core.plan import plans
from hotloop.kernels.graph.freezing import PackedForms, Snapshot

_sides = itertools.cycle([True, True, False])


def guarded_empty(shape, strides, dtype):
    """A tensor that is full of NaN, and starts or ends at a guard page."""
    count = 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    memory = torch.from_numpy(guarded_bytes(count * dtype.itemsize, next(_sides))).untyped_storage()
    return torch.empty(0, dtype=dtype).set_(memory, 0, shape, strides)


def guarded_copy(tensor):
    """A new leaf with a tensor's values and strides, next to a guard page."""
    if tensor.layout is not torch.strided or not tensor.is_cpu or not tensor.numel():
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    made = guarded_empty(tensor.shape, tensor.stride(), tensor.dtype)
    distinct = tuple(slice(None if step else 1) for step in tensor.stride())
    made[distinct] = tensor.detach()[distinct]
    return made.requires_grad_(tensor.requires_grad)


def guarded_model(model):
    made = copy.deepcopy(model)
    for tensor in *made.parameters(), *made.buffers():
        tensor.data = guarded_copy(tensor.data)
    return made


def _is_large(array):
    """Whether an array has several rows and columns, which a vector of weights or statistics does not."""
    return sum(n > 1 for n in array.shape) > 1


class Lowered(list):
    """Each `Lowering` that was made. By now its graph has been fused."""

    def left_to_pytorch(self):
        """The operators that PyTorch ran, apart from arithmetic on integers such as a batch norm's count."""
        left = [placement for lowering in self for placement in lowering.placements if placement.reason]
        return {placement.operator for placement in left if placement.reason != "torch.int64 is not supported"}

    def passes(self, index=-1):
        """How many nodes of each kind compute a large array. An `Assemble` computes nothing, though it may copy."""
        nodes = [node for node in self[index].graph.nodes if not node.op.is_view and _is_large(node.outputs[0])]
        return collections.Counter(name for node in nodes if (name := type(node.op).__name__) != "Assemble")


def stages():
    """The number of stages in each graph that has run since the test began."""
    return [graph.stages for graph in calling.graphs.values() if graph.placements is not None]


def kept_bytes():
    """The memory that all snapshots hold."""
    gc.collect()
    kept = [part for thing in gc.get_objects() if type(thing) is Snapshot for part in thing.by_key.values()]
    arrays = [[*part.arrays.values(), *part.scales] if type(part) is PackedForms else [part] for part in kept]
    return sum(array.nbytes for group in arrays for array in group)


@pytest.fixture
def lowered(monkeypatch):
    """Starts Dynamo afresh, notes each lowering, and lets an error in our compiler fail the test."""
    made, lower = Lowered(), calling.Lowering

    def noted(module, interface, inputs, refusal=None, *others):
        if refusal is not None:
            pytest.fail(refusal)
        made.append(lower(module, interface, inputs, refusal, *others))
        return made[-1]

    monkeypatch.setattr(calling, "Lowering", noted)
    monkeypatch.setattr(calling, "graphs", graphs := weakref.WeakValueDictionary())
    monkeypatch.setattr(reporting, "graphs", graphs)
    torch.compiler.reset()
    yield made
    plans.clear()


def guard_graphs(monkeypatch):
    """Put guard pages round the kernels' memory, and round each tensor that a graph allocates."""
    guard_memory(monkeypatch)
    monkeypatch.setattr(tensors, "empty_on_cpu", guarded_empty)


def results_of(function, inputs, weights=()):
    """A call's results, its inputs afterwards, and the gradients of all that need them. Random draws are seeded."""
    inputs = tree_map_only(torch.Tensor, guarded_copy, inputs)
    given = [leaf for leaf in tree_leaves(inputs) if torch.is_tensor(leaf)]
    torch.manual_seed(1)
    results = [leaf for leaf in tree_leaves(function(*inputs)) if torch.is_tensor(leaf)]
    roots, leaves = ([tensor for tensor in group if tensor.requires_grad] for group in (results, [*given, *weights]))
    if not (roots and leaves):
        return results, given, ()
    cotangents = [guarded_copy(torch.randn(root.shape, dtype=root.dtype)) for root in roots]
    return results, given, torch.autograd.grad(roots, leaves, cotangents, allow_unused=True, materialize_grads=True)


def _strides(results):
    return [[step for n, step in zip(y.shape, y.stride(), strict=True) if n > 1 and y.numel()] for y in results]


def _owners(results, given):
    """For each tensor, the number of the first that shares its memory."""
    starts = [tensor.untyped_storage().data_ptr() if tensor.numel() else None for tensor in (*given, *results)]
    return [starts.index(start) for start in starts]


def assert_same(ours, theirs, tolerance=None, strides=True):
    """Compares two of `results_of`. An error is measured against the largest finite value of its tensor, or 1."""
    for number, (found, expected) in enumerate(zip(tree_leaves(ours), tree_leaves(theirs), strict=True)):
        share = tolerance or (1e-9 if expected.dtype is torch.float64 else 1e-4)
        finite = expected.detach()[expected.isfinite()].abs() if expected.is_floating_point() else torch.ones(1)
        atol = share * max(float(finite.max()) if finite.numel() else 0, 1)
        options = {"rtol": 0, "atol": atol, "equal_nan": True, "msg": lambda text, n=number: f"tensor {n}: {text}"}
        torch.testing.assert_close(found, expected, **options)
    assert _owners(*ours[:2]) == _owners(*theirs[:2]), "the results share other memory"
    assert not strides or _strides(ours[0]) == _strides(theirs[0]), (_strides(ours[0]), _strides(theirs[0]))


def assert_agrees(function, *inputs, tolerance=None, strides=True, **options):
    """A function or a model gives the same when compiled. It runs once over the arena, and once under guard pages."""
    is_model = isinstance(function, torch.nn.Module)
    plain, twin = (copy.deepcopy(function), guarded_model(function)) if is_model else (function, function)
    compiled = torch.compile(twin, backend="hotloop", **{"fullgraph": True, "dynamic": False} | options)
    weights = [[*model.parameters()] if is_model else [] for model in (twin, plain)]
    for is_guarded in False, True:
        with pytest.MonkeyPatch.context() as monkeypatch:
            if is_guarded:
                guard_graphs(monkeypatch)
            ours = results_of(compiled, inputs, weights[0])
        assert_same(ours, results_of(plain, inputs, weights[1]), tolerance, strides)
    plans.clear()
    if is_model:
        assert_same(([], [*twin.buffers()]), ([], [*plain.buffers()]), tolerance)
    return compiled
