"""A network's training pass as one plan, since Python would take most of a small network's step.

The plan is made by running the ordinary pass once on views, which stand for the batch, the parameters and their
gradients. Each kernel then adds its steps to the plan in place of running. A pass that needs the values in an array, or
that runs a user's own code, is not joined.
"""

import copy
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

from hotloop.kernels.core import layout
from hotloop.kernels.core.checks import Array
from hotloop.kernels.core.plan import Plan, plans
from hotloop.kernels.core.views import NeedsValues, Scalar
from hotloop.kernels.cpu.runtime.threads import get_num_threads
from hotloop.kernels.ops.dispatch import new_planner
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

_MOST_BYTES = 128 << 20  # of all outputs of a pass. Beyond it Python's share is small, and the workspace is not kept
# To plan a pass takes as long as joining saves in ten to twenty steps. So a network whose batches keep changing their
# shape joins only its first few shapes at once, and any other when that has come often enough to pay for its plan.
_JOINED_AT_ONCE, _REPEATS_TO_JOIN = 4, 32


class JoinedPass(NamedTuple):
    """The plan's slots are the network's generator, its two vectors, and a batch's inputs, labels and weights."""

    plan: Plan | None  # None for a pass that cannot be joined
    allocates_much: bool = False  # whether its results or its converted inputs are worth a pool's memory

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
    inner = {name: _on_views(value, params, gradients, rng) for name, value in vars(part).items()}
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


def _is_due(revision: Revision, key: Hashable) -> bool:
    """Count a pass that has no plan, and tell whether to make one. One whose plan is dropped has to earn it again."""
    if revision.joined_at_once < _JOINED_AT_ONCE:
        revision.joined_at_once += 1
        return True
    repeats = ((plans.get(("repeats", key)) or 0) + 1) % _REPEATS_TO_JOIN
    plans.store(("repeats", key), repeats)
    return repeats == 0


def _prepared(view: Any, given: Any, converted: Any, convert: Callable[..., Array], *args: Any) -> Any:
    """The view of `convert(view, *args)`, which each run calls first, and which made `converted` of `given`."""
    if converted is given:
        return view
    planner = view.slot.planner
    return planner.like(planner.prepare(convert, view, *args), converted)


def _plan(net: Any, batch: Batch, targets: list[Target], first_row: int) -> JoinedPass:
    topology, shapes, peers = net._topology, net._shapes_for(batch.inputs), context.peers()
    sizes = [batch.rows * math.prod(shape) * net.dtype.itemsize for shape in shapes]
    if sum(sizes) > _MOST_BYTES:
        return JoinedPass(None)
    planner = new_planner(None)

    def given(arrays: Iterable[Array | None]) -> list[Any]:
        slots = [(planner.given(), array) for array in arrays]
        return [None if array is None else planner.like(slot, array) for slot, array in slots]

    rng = Scalar(planner.given())
    params, gradients = given([net._params, net._gradients])
    inputs, labels, weights = given(batch.inputs), given(batch.labels), given(target.weights for target in targets)
    for i, converted in enumerate(net._converted_inputs(batch)):
        inputs[i] = _prepared(inputs[i], batch.inputs[i], converted, batches.converted, params)
    for i, index in enumerate(topology.scored):
        converted = targets[i].labels((batch.rows, *shapes[index]))
        labels[i] = _prepared(labels[i], batch.labels[i], converted, np.ndarray.astype, net.dtype)
    views = Batch(tuple(inputs), batch.masks, tuple(labels), tuple(weights), (None,) * len(targets))
    copied = copy.copy(topology)
    copied.nodes = [node._replace(vertex=_on_views(node.vertex, params, gradients, rng)) for node in topology.nodes]
    run = context.Pass(net.dtype, batch.rows, first_row=first_row)
    try:
        with context.within(run), context.among(peers and peers._replace(gathered=_refuse_exchange)):
            plan = planner.finish(net._pass(Execution(copied, inputs, batch.masks), views, net._targets(views), True))
    except NeedsValues:
        return JoinedPass(None)
    return JoinedPass(plan, max(sizes[i] for i in (*range(len(inputs)), *topology.scored)) > layout.SMALL_BYTES)


def joined_pass(net: Any, batch: Batch, targets: list[Target], first_row: int = 0) -> Any:
    """The result of a network's training pass from one plan, or None if the pass is not joined.

    The batch has no feature masks, and the network is on the CPU and starts from no recurrent states.
    """
    if not may_join(net._topology):
        return None
    arrays = [*batch.inputs, *batch.labels, *[target.weights for target in targets]]
    layouts = [x if x is None else (x.shape, x.strides, x.dtype, x.flags.aligned) for x in arrays]
    key = net._topology.revision.key, get_num_threads(), first_row, context.peers() is None, *layouts
    if (joined := plans.get(key)) is None:
        if not _is_due(net._topology.revision, key):
            return None
        joined = plans.made(key, lambda: _plan(net, batch, targets, first_row))
    plan, allocates_much = joined
    if plan is None:
        return None
    slots = [net._rng, net._params, net._gradients, *arrays]
    if not allocates_much:
        return plan.run(slots)
    with net._memory.active():
        return plan.run(slots)
