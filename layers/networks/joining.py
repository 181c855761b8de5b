"""A network's training pass as one plan, since Python would take most of a small network's step.

The plan is made by running the ordinary pass once on views, which stand for the batch, the parameters and their
gradients. Each kernel then adds its steps to the plan in place of running. A pass that needs the values in an array, or
that runs a user's own code, is not joined.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from hotloop.kernels.core.checks import Array
from hotloop.kernels.core.plan import Plan, plans
from hotloop.kernels.core.views import NeedsValues, Scalar
from hotloop.kernels.cpu.runtime.threads import get_num_threads
from hotloop.kernels.ops.dispatch import new_planner
from hotloop.layers.base import settings
from hotloop.layers.base.unit import Unit
from hotloop.layers.core import context
from hotloop.layers.core.config import Described, is_built_in

from .topology import Topology

MakePass: TypeAlias = Callable[[Topology, list[Any]], Any]  # runs the nodes on the arrays of a batch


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
    twin = part._twin(**{name: _on_views(value, params, gradients, rng) for name, value in vars(part).items()})
    slots, spans = part._slots, [slot.span for slot in part._slots.values()] or [slice(0, 0)]
    twin._table = {key: slot.spec.view(params[slot.span]) for key, slot in slots.items()}
    twin._gradients = gradients[spans[0].start : spans[-1].stop]
    outs = {key: slots[key].spec.view(gradients[slots[key].span]) for key in part._binding.gradients}
    twin._binding = dataclasses.replace(part._binding, rng=rng, gradients=outs)
    return twin


def _refuse_exchange(_: Any) -> NoReturn:
    raise NeedsValues("other processes need the values")


def _plan(topology: Topology, arrays: Sequence[Array | None], make_pass: MakePass) -> Plan:
    """The plan's slots are the random generator and then these arrays, of which the first two are the vectors."""
    planner, peers = new_planner(None), context.peers()
    rng, slots = Scalar(planner.given()), [planner.given() for _ in arrays]
    views = [None if array is None else planner.like(slot, array) for slot, array in zip(slots, arrays, strict=True)]
    twin = copy.copy(topology)
    twin.nodes = [node._replace(vertex=_on_views(node.vertex, views[0], views[1], rng)) for node in topology.nodes]
    with context.among(peers and peers._replace(gathered=_refuse_exchange)):
        return planner.finish(make_pass(twin, views[2:]))


def may_join(topology: Topology) -> bool:
    """Whether a pass runs no code of a user's, and its labels can be checked before it."""
    revision = topology.revision
    if revision.key is None:
        revision.may_join = not (topology.changes_rows or _is_users([[*n.vertex._tree()] for n in topology.nodes]))
        revision.key = object()
    return revision.may_join


def joined_pass(
    topology: Topology, rng: np.random.Generator, arrays: list[Any], first_row: int, make_pass: MakePass
) -> Any:
    """The result of `make_pass` from its plan, or None if it needs values. The network is one that `may_join`.

    `arrays` are the parameters, the gradients, and then the arrays of the batch, any of which may be None.
    """
    layouts = [x if x is None else (x.shape, x.strides, x.dtype, x.flags.aligned) for x in arrays[2:]]
    key = topology.revision.key, get_num_threads(), first_row, context.peers() is None, *layouts
    plan: Any = plans.get(key)
    if plan is None:
        try:
            plan = _plan(topology, arrays, make_pass)
        except NeedsValues:
            plan = False
        plans.store(key, plan, plan and plan.nbytes)
    return plan.run([rng, *arrays]) if plan else None
