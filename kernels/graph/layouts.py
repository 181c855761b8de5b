"""Where each value of a stage lies in memory.

An operation asks for the order that suits it, which for images is channels-last, and gets a temporary of the plan. But
if the value is bound for a region of a concatenation, of a padded array or of a result with set strides, it gets that
region, and is never copied there.
"""

import collections
from collections.abc import Collection
from typing import Any

from hotloop.kernels.core import layout
from hotloop.kernels.core.checks import Array
from hotloop.kernels.core.layout import Order
from hotloop.kernels.core.plan import Planner
from hotloop.kernels.core.strides import dense_strides, reshaped_strides

from .ir import Node, Value
from .nodes import significant
from .profiling import PlanNode, Stopwatch
from .repetition import NodePlanner
from .stages import Stage
from .views import Assemble, Reshape, Transpose


class StageMemory:
    """`returned` are the values whose memory the graph returns, which must share it with no other result."""

    def __init__(self, planner: Planner, stage: Stage, returned: Collection[Value]) -> None:
        self._planner, self._nodes, self._outputs = planner, stage.nodes, set(stage.outputs)
        self._readers = collections.defaultdict[Value, list[tuple[Node, int]]](list)
        self._bound_for: dict[Value, tuple[Node, int]] = {}  # an `Assemble`, or a view that leads to one
        self._assembled: dict[Value, Any] = {}
        for node in reversed(stage.nodes):
            leads_on = isinstance(node.op, Transpose | Reshape) and node.outputs[0] in self._bound_for
            for index, value in enumerate(node.inputs):
                self._readers[value].append((node, index))
                if (leads_on or isinstance(node.op, Assemble)) and value not in returned:
                    self._bound_for.setdefault(value, (node, index))

    def plan_nodes(self, views: dict[Any, Any], stopwatch: Stopwatch | None = None) -> None:
        """Add the steps of the stage's nodes. `views` has those of its inputs, and gains those of all other values."""
        plan: PlanNode = NodePlanner(self._planner, self).plan
        if stopwatch is not None:
            plan = stopwatch.timing(plan)
        for node in self._nodes:
            views.update(zip(node.outputs, plan(node, [*map(views.get, node.inputs)]), strict=True))

    def is_needed(self, value: Value) -> bool:
        return bool(self._readers[value]) or any(output.base is value for output in self._outputs)

    def constant(self, array: Array) -> Any:
        if self._planner.device is None:
            return self._planner.like(self._planner.constant(array), array)
        (number := self._planner.empty((), array.dtype)).fill(array.item())  # a GPU's plan keeps no array
        return number

    def empty(self, value: Value, order: Order, adapts: bool = False) -> Any:
        if not isinstance(value.op, Assemble):
            return self._placed(value, order, adapts)
        if value not in self._assembled:  # whoever asks first, the node or a producer of its parts, sets the order
            if value.op.strides is None:
                self._assembled[value] = self._placed(value, order, False)
            else:
                self._assembled[value] = self._planner.empty(value.shape, value.dtype).strided(
                    value.shape, value.op.strides
                )
        return self._assembled[value]

    def _placed(self, value: Value, order: Order, adapts: bool) -> Any:
        if (region := self._region(value, order)) is not None:
            others = [reader for reader in self._readers[value] if reader != self._bound_for[value]]
            found = layout.order_of(region)
            is_alone = not others and value not in self._outputs
            suits = (adapts and is_alone) or significant(found, value.shape) == significant(order, value.shape)
            if suits and (layout.is_dense(region, found) or all(node.op.reads_gaps(index) for node, index in others)):
                return region
        return self._planner.empty(value.shape, value.dtype, order)

    def _region(self, value: Value, order: Order) -> Any:
        """The memory that a value is bound for, if any. If that has no order yet, it gets the one that fits this."""
        if value not in self._bound_for:
            return None
        node, index = self._bound_for[value]
        op, (later,) = node.op, node.outputs
        if isinstance(op, Assemble):
            return op.region(self.empty(later, order), index, value.shape)
        if isinstance(op, Transpose):
            region = self._region(later, tuple(map(op.axes.index, order)))
            return None if region is None else region.transpose(op.inverse)
        steps = reshaped_strides(value.shape, dense_strides(value.shape, order, 1), 1, later.shape)
        steps = steps or dense_strides(later.shape, None, 1)
        region = self._region(later, tuple(sorted(range(later.ndim), key=lambda axis: -steps[axis])))
        if region is None or reshaped_strides(region.shape, region.strides, region.itemsize, value.shape) is None:
            return None
        return region.reshape(value.shape)
