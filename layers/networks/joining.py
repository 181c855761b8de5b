"""A network's pass as one plan, which the graph compiler makes: fused, and without Python between its kernels.

The graph is recorded by running the ordinary pass once on views, which stand for the batch, the parameters and their
gradients. A pass that needs the values in an array, or that runs a user's own code, is not joined.
"""

import copy
import dataclasses
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias

import numpy as np

from hotloop.kernels.core import checks, devices, layout
from hotloop.kernels.core.checks import Array
from hotloop.kernels.core.plan import Plan, plans
from hotloop.kernels.core.views import NeedsValues, Scalar
from hotloop.kernels.cpu.runtime.scratch import KEPT_BYTES
from hotloop.kernels.cpu.runtime.threads import get_num_threads
from hotloop.kernels.graph.recording import Recorder
from hotloop.kernels.ops import copying
from hotloop.layers.base import settings
from hotloop.layers.base.binding import Revision
from hotloop.layers.base.unit import tree, twin
from hotloop.layers.base.vertex import Unit
from hotloop.layers.core import batches, context
from hotloop.layers.core.batches import Batch
from hotloop.layers.core.config import Described, is_built_in
from hotloop.layers.core.trainable import span_of
from hotloop.layers.targets import Target

from .execution import Execution
from .topology import Topology

Kind: TypeAlias = Literal["outputs", "scores", "gradients"]  # what a pass is for

_MOST_BYTES = 512 << 20  # of all outputs of a CPU's training pass. Beyond it, the pool might not keep the workspace
# To plan a pass takes as long as joining saves in some tens of passes. So a network whose batches keep changing their
# shape joins only its first few shapes at once, and any other when that has come often enough to pay for its plan.
_JOINED_AT_ONCE = 4
_REPEATS_TO_JOIN = {"gradients": 32, "scores": 512, "outputs": 512}  # the shapes in training come again in each epoch


class JoinedPass(NamedTuple):
    """The plan's slots are the network's generator, its two vectors, and a batch's inputs, labels and weights."""

    plan: Plan | None  # None for a pass that cannot be joined
    allocates_much: bool = False  # whether its results, converted inputs or workspace are worth a pool's memory

    @property
    def nbytes(self) -> int:
        return 0 if self.plan is None else self.plan.nbytes


def _is_users(option: Any) -> bool:
    """Whether an option is or holds a user's function or class, which may act differently from one call to the next."""
    if isinstance(option, Mapping | tuple | list):
        return any(map(_is_users, option.values() if isinstance(option, Mapping) else option))
    if isinstance(option, Unit):
        # Of the settings, only the noises act within a pass.
        options = [value for name, value in option._arguments().items() if name not in settings.NAMES]
        return not is_built_in(option) or _is_users([*options, option._binding.dropout, option._binding.weight_noise])
    if isinstance(option, Described):
        return not is_built_in(option) or _is_users(option._arguments())
    return not isinstance(option, int | float | str | np.generic | np.ndarray | None)


def _on_views(part: Any, params: Any, gradients: Any, rng: Any) -> Any:
    """A twin of a unit, or of a tuple of units, that works on these views of its network's two vectors."""
    if type(part) is tuple:
        return tuple([_on_views(entry, params, gradients, rng) for entry in part])
    if not isinstance(part, Unit):
        return part
    inner = {name: _on_views(value, params, gradients, rng) for name, value in vars(part).items() if value is not None}
    slots, inner["_gradients"] = part._slots, gradients[span_of(part)]
    inner["_table"] = {key: slot.spec.view(params[slot.span]) for key, slot in slots.items()}
    outs = {key: slots[key].spec.view(gradients[slots[key].span]) for key in part._binding.gradients}
    inner["_binding"] = dataclasses.replace(part._binding, rng=rng, gradients=outs)
    return twin(part, **inner)


def _refuse_exchange(_: Any) -> NoReturn:
    raise NeedsValues("other processes need the values")


def may_join(topology: Topology) -> bool:
    """Whether a pass runs no code of a user's, and its labels can be checked before it."""
    revision = topology.revision
    if revision.key is None:
        revision.may_join = not (topology.changes_rows or _is_users([[*tree(n.vertex)] for n in topology.nodes]))
        revision.key = object()
    return revision.may_join


def _is_due(revision: Revision, kind: Kind, key: Hashable) -> bool:
    """Count a pass that has no plan, and tell whether to make one. One whose plan is dropped has to earn it again."""
    if revision.joined_at_once[kind] < _JOINED_AT_ONCE:
        revision.joined_at_once[kind] += 1
        return True
    repeats = ((plans.get(("repeats", key)) or 0) + 1) % _REPEATS_TO_JOIN[kind]
    plans.store(("repeats", key), repeats)
    return repeats == 0


def _prepared(view: Any, converted: Any, convert: Callable[..., Array], *args: Any) -> Any:
    """The view of `convert(view, *args)`, which each run calls first, and which is laid out like `converted`."""
    planner = view.slot.planner
    return planner.like(planner.prepare(convert, view, *args), converted)


def _output(view: Any) -> Any:
    """An output that is the caller's own: a copy, if the view is broadcast or is one of an input or a parameter."""
    is_own = view.slot.nbytes is not None and not checks.overlaps_itself(view)
    return view if is_own else copying.duplicate(view)


def _plan(net: Any, kind: Kind, batch: Batch, targets: Sequence[Target], first_row: int) -> JoinedPass:
    topology, shapes, peers = net._topology, net._shapes_for(batch.inputs), context.peers()
    sizes = [batch.rows * math.prod(shape) * net.dtype.itemsize for shape in shapes]
    trains_on_the_host = kind == "gradients" and net.device == "cpu"
    if trains_on_the_host and sum(sizes) > _MOST_BYTES:
        return JoinedPass(None)
    recorder = Recorder(devices.number(net._params))

    def given(arrays: Iterable[Array | None]) -> list[Any]:
        slots = [(recorder.given(), array) for array in arrays]
        return [None if array is None else recorder.like(slot, array) for slot, array in slots]

    def record() -> Any:
        for i, x in enumerate(batch.inputs):
            if topology.indices[i]:
                raise NeedsValues("indices are checked and looked up on the host")
            if x.dtype == net.dtype:
                inputs[i] = batches.converted(inputs[i], params)
            else:
                inputs[i] = _prepared(inputs[i], batches.converted(x, net._params), batches.converted, params)
        copied = copy.copy(topology)
        copied.nodes = [node._replace(vertex=_on_views(node.vertex, params, gradients, rng)) for node in topology.nodes]
        run = Execution(copied, inputs, batch.masks)
        if kind == "outputs":
            net._forward(run, batch, topology.outputs)
            return [_output(run.values[index]) for index in topology.outputs]
        for i, index in enumerate(topology.scored):
            if (converted := targets[i].labels((batch.rows, *shapes[index]))) is not batch.labels[i]:
                labels[i] = _prepared(labels[i], converted, operator.methodcaller("astype", net.dtype))
        views = Batch(tuple(inputs), batch.masks, tuple(labels), tuple(weights), (None,) * len(targets))
        return net._pass(run, views, net._targets(views), kind == "gradients")

    rng = Scalar(recorder.given())
    params, gradients = given([net._params, net._gradients])
    inputs, labels = given(batch.inputs), given(batch.labels if targets else ())
    weights, run = given(target.weights for target in targets), context.Pass(net.dtype, batch.rows, first_row=first_row)
    try:
        with context.within(run), context.among(peers and peers._replace(gathered=_refuse_exchange)):
            plan = recorder.finish(record())
    except NeedsValues:
        return JoinedPass(None)
    largest = max(sizes[i] for i in (*range(len(inputs)), *topology.scored))
    return JoinedPass(plan, trains_on_the_host and (largest > layout.SMALL_BYTES or sum(sizes) > KEPT_BYTES // 4))


def joined_pass(net: Any, kind: Kind, batch: Batch, targets: Sequence[Target] = (), first_row: int = 0) -> Any:
    """The result of a network's pass from one plan, or None if the pass is not joined.

    The pass starts from no recurrent states. It has `targets` unless it is one for the "outputs".
    """
    if not may_join(net._topology) or any(mask is not None for mask in batch.masks):
        return None
    arrays = [*batch.inputs, *batch.labels, *[target.weights for target in targets]] if targets else batch.inputs
    layouts = [
        x
        if x is None
        else (x.shape, x.strides, x.dtype, x.flags.aligned if type(x) is np.ndarray else devices.described(x))
        for x in arrays
    ]
    key = net._topology.revision.key, kind, get_num_threads(), first_row, context.peers() is None, *layouts
    if (joined := plans.get(key)) is None:
        if not _is_due(net._topology.revision, kind, key):
            return None
        joined = plans.made(key, lambda: _plan(net, kind, batch, targets, first_row))
    plan, allocates_much = joined
    if plan is None:
        return None
    net._check_bound()
    slots = [net._rng, net._params, net._gradients, *arrays]
    if not allocates_much:
        return plan.run(slots)
    with net._memory.active():
        return plan.run(slots)
