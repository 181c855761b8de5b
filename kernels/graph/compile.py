"""From a graph to a program: a plan for each stage, with the framework's own calls between them."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

from hotloop.kernels.core import layout
from hotloop.kernels.core.checks import Array, DType, Shape
from hotloop.kernels.core.packing import PackedView
from hotloop.kernels.core.plan import Plan, Planner
from hotloop.kernels.core.views import Scalar, Slot, View
from hotloop.kernels.ops.dispatch import new_planner

from . import profiling
from .freezing import Constant, PackedForms, Packer, Snapshot, extract_constants
from .fuse import fuse
from .ir import Graph, Node, Value, needed_nodes
from .layouts import StageMemory
from .narrowing import expose_weights, narrowed
from .nodes import Foreign
from .stages import Stage, split

_NODE_BYTES = 1 << 10  # for the Python objects of a node that a program keeps


class Framework(Protocol):
    """How the caller's arrays, which lie on the host, are made and read. Strides and offsets are in bytes."""

    def allocator(self, shape: Shape, strides: Shape, dtype: Any) -> Callable[[], Any]: ...

    def viewer(self, shape: Shape, strides: Shape, offset: int, dtype: Any) -> Callable[[Any], Any]:
        """A function that gives such a view of an array that `allocator` made."""

    def conformer(self, value: Value) -> Callable[[Any], Any]:
        """A function that checks what a foreign call returned, and gives it the strides that it was to have."""

    def address(self, array: Any) -> Any:
        """What a plan's slot holds for an array."""

    def addresses(self, arrays: list[Any]) -> list[Any]: ...

    def as_numpy(self, array: Any) -> Array: ...


class _Step(NamedTuple):
    call: Callable[..., Sequence[Any]]
    inputs: list[int]  # places in the list of a run's values
    outputs: list[int]
    last_uses: list[int]


def _given(planner: Planner, value: Value, strides: Any) -> Any:
    view = View(slot := planner.given(), value.shape, strides, value.dtype)
    slot.layout = view.layout if value.is_packed else ()
    return PackedView(view, Scalar(planner.given())) if value.is_packed else view


def _exported(planner: Planner, views: Sequence[View], framework: Framework) -> list[Scalar]:
    """Have the framework allocate the memory behind the views, in each run, and give an array for each."""
    owners: dict[Slot, tuple[Scalar, View]] = {}
    arrays = []
    for view in views:
        if view.slot not in owners:
            size = (view.slot.nbytes or 0) // view.itemsize
            is_whole = view.size == size and layout.is_dense(view, layout.order_of(view))  # type: ignore[arg-type]
            whole = view if is_whole else View(view.slot, (size,), (view.itemsize,), view.dtype)
            owner = Scalar(planner.prepare(framework.allocator(whole.shape, whole.strides, view.dtype)))
            planner.supply(view.slot, framework.address, owner)
            owners[view.slot] = owner, whole
        owner, whole = owners[view.slot]
        if view is not whole:
            owner = Scalar(planner.prepare(framework.viewer(view.shape, view.strides, view.offset, view.dtype), owner))
        arrays.append(owner)
    return arrays


def _plan(
    planner: Planner, stage: Stage, strides: dict[Value, Any], returned: Collection[Value], framework: Framework
) -> Plan:
    """Plan a stage, and add the strides of its outputs to `strides`."""
    views: dict[Any, Any] = {value: _given(planner, value, strides.get(value, value.strides)) for value in stage.inputs}
    stopwatch = profiling.stopwatch(planner)
    StageMemory(planner, stage, returned).plan_nodes(views, stopwatch)
    strides |= {value: views[value].strides for value in stage.outputs}
    plan = planner.finish(tuple(_exported(planner, [views[value] for value in stage.outputs], framework)))
    return plan if stopwatch is None else stopwatch.logging(plan)


@dataclasses.dataclass(frozen=True, slots=True)
class _StageCall:
    """Runs a stage's plan on the framework's arrays."""

    plan: Plan
    framework: Framework
    conformers: list[tuple[int, Callable[[Any], Any]]]  # for the inputs that come from foreign calls
    constants: int  # how many of the last inputs are a snapshot's
    unused: frozenset[int]  # the plan's slots that it does not read

    def __call__(self, *given: Any) -> Sequence[Any]:
        arrays = [*given]
        for index, conformed in self.conformers:
            arrays[index] = conformed(arrays[index])
        return self.plan.run(self.framework.addresses(arrays))

    def settled(self, varying: int, constants: Sequence[Any]) -> "_StageCall":
        slots: list[Any] = []
        for constant in constants:
            if isinstance(constant, Packer):
                slots += None if varying + len(slots) in self.unused else constant.unpacked(), constant
            else:
                slots.append(self.framework.address(constant))
        return dataclasses.replace(self, plan=self.plan.settled(varying, slots), constants=0)


class _Steps:
    """The steps of a graph as it is."""

    def __init__(self, graph: Graph, framework: Framework, freeable_bytes: int, keeps_arena: bool) -> None:
        places = {value: place for place, value in enumerate(graph.inputs)}
        returned, strides = {value.base for value in graph.outputs}, dict[Value, Any]()
        self._steps, self.nbytes, self.stages = list[_Step](), 0, 0
        for step in split(graph, freeable_bytes):
            if isinstance(step, Node):
                call, self.nbytes = profiling.foreign_call(step), self.nbytes + _NODE_BYTES
            else:
                step.inputs.sort(key=lambda value: value.is_frozen and value.node is None)
                step.outputs.sort(key=lambda value: value.strides is None)  # those with set strides own their memory
                (planner := new_planner(None)).keeps_workspace = keeps_arena
                plan = _plan(planner, step, strides, returned, framework)
                foreign = [(i, framework.conformer(v)) for i, v in enumerate(step.inputs) if isinstance(v.op, Foreign)]
                constants = sum(value.is_frozen and value.node is None for value in step.inputs)
                call = _StageCall(plan, framework, foreign, constants, planner.unused_given())
                self.nbytes, self.stages = self.nbytes + plan.nbytes, self.stages + 1
            places |= {value: place for place, value in enumerate(step.outputs, len(places))}
            self._steps.append(_Step(call, [places[v] for v in step.inputs], [places[v] for v in step.outputs], []))
        self._outputs, self._rest = [places[v] for v in graph.outputs], [None] * (len(places) - len(graph.inputs))
        last_steps = {place: step for step in self._steps for place in (*step.outputs, *step.inputs)}
        for place in last_steps.keys() - self._outputs if len(self._steps) > 1 else ():
            last_steps[place].last_uses.append(place)

    def settled(self, varying: int, constants: list[Any]) -> "_Steps":
        """The steps for runs that are given only the first `varying` inputs, since the rest are these constants."""
        result = copy.copy(self)
        result._rest, result._steps = [*constants, *self._rest], [*self._steps]
        for number, (call, inputs, *others) in enumerate(self._steps):
            if isinstance(call, _StageCall) and call.constants:
                given, fixed = inputs[: -call.constants], [constants[i - varying] for i in inputs[-call.constants :]]
                result._steps[number] = _Step(call.settled(len(given), fixed), given, *others)
        return result

    def run(self, values: list[Any]) -> list[Any]:
        values += self._rest
        for call, inputs, outputs, last_uses in self._steps:
            for place, result in zip(outputs, call(*[values[i] for i in inputs]), strict=True):
                values[place] = result
            result = None
            for place in last_uses:
                values[place] = None
        return [values[i] for i in self._outputs]


class Program:
    """A compiled graph, for one set of input layouts. It holds no array of the caller's, and any thread may run it.

    The graph is used up. Each of its outputs must be an input, come from a foreign call, or be computed by a node
    that is not frozen. Its inputs hold `freeable_bytes` that nothing else refers to, and that a run frees early.
    Training should not keep the arena, because it would add to the peak that the saved activations make.
    With a `narrow_dtype`, a snapshot keeps the frozen matrices of float32 products in that.
    """

    def __init__(
        self, graph: Graph, framework: Framework, freeable_bytes: int = 0, keeps_arena: bool = True,
        narrow_dtype: DType | None = None,
    ) -> None:  # fmt: skip
        if narrow_dtype is not None:
            graph.prune()
            graph.rewrite(expose_weights)
        fuse(graph)
        self._framework, self._folded, self._constants = framework, Graph(), list[Constant]()
        if any(value.is_frozen for value in graph.inputs):
            self._folded, self._constants = extract_constants(graph, narrow_dtype)
        self._steps = _Steps(graph, framework, freeable_bytes, keeps_arena)
        self.stages, self.nbytes = self._steps.stages, self._steps.nbytes + len(self._folded.nodes) * _NODE_BYTES
        self._foldings: dict[tuple[int, ...], _Steps] = {}

    def _derived(self, numbers: tuple[int, ...], inputs: list[Any]) -> list[Any]:
        """The constants with these numbers, computed from the weights as they are now."""
        if numbers not in self._foldings:
            part = copy.copy(self._folded)
            part.outputs = [part.outputs[number] for number in numbers]
            part.nodes = needed_nodes(part.nodes, part.outputs)
            self._foldings[numbers] = _Steps(part, self._framework, 0, False)
        return self._foldings[numbers].run([*inputs])

    def _with_constants(self, inputs: list[Any], snapshot: Snapshot) -> tuple[_Steps, bool]:
        """The steps with the snapshot's constants built in, and whether all that were derived again are unchanged.

        The packed constants are derived one at a time, so that each copy can go once its forms are made.
        """
        constants, latest = [*map(snapshot.by_key.get, self._constants)], list[Array]()
        plain = tuple(number for number, constant in enumerate(self._constants) if not constant.is_packed)
        if any(constants[number] is None for number in plain):
            for number, array in zip(plain, self._derived(plain, inputs), strict=True):
                constants[number] = snapshot.by_key.setdefault(self._constants[number], array)

        def derive(number: int) -> list[Array]:
            latest.clear()
            (array,) = map(self._framework.as_numpy, self._derived((number,), inputs))
            dtype = self._constants[number].narrow_dtype
            latest.extend([array] if dtype is None else narrowed(array, dtype))
            return latest

        packers = list[Packer]()
        for number, constant in enumerate(self._constants):
            if constant.is_packed:
                kept = constants[number] or snapshot.by_key.setdefault(constant, PackedForms())
                packers.append(Packer(kept, functools.partial(derive, number)))
                constants[number] = packers[-1]
        steps = self._steps.settled(len(inputs), constants)
        for packer in packers:
            packer.derive = None  # which would keep the weights alive
        return steps, not any(packer.has_changed for packer in packers)

    def settle(self, inputs: list[Any], snapshot: Snapshot) -> _Steps:
        """Add to a snapshot what this program needs. If that shows that the weights have changed, take all anew."""
        steps, is_unchanged = self._with_constants(inputs, snapshot)
        if not is_unchanged:
            snapshot.clear()
            steps, _ = self._with_constants(inputs, snapshot)
        snapshot.by_program[self] = steps
        return steps

    def run(self, inputs: list[Any], snapshot: Snapshot | None = None) -> list[Any]:
        """The outputs for these inputs. The list is used up, so that an input can be freed after its last use."""
        if snapshot is None:
            return self._steps.run(inputs)
        return (snapshot.by_program.get(self) or self.settle(inputs, snapshot)).run(inputs)
