"""Making a graph by running ordinary code on views, as our own networks do.

A call that `translation` knows is checked and laid out as ever, and then becomes nodes. Any other adds its steps as
ever, and those become one opaque node. The code must not assign to an array once a call has read it.
"""

import dataclasses
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

from hotloop.kernels.core import layout
from hotloop.kernels.core.checks import Array
from hotloop.kernels.core.plan import Plan, Step
from hotloop.kernels.core.problems import Convolution
from hotloop.kernels.core.views import symbols
from hotloop.kernels.formulas.rows import Program
from hotloop.kernels.ops.dispatch import Interceptor, backend_for

from .contents import Contents, PinningMemory
from .fuse import fuse
from .ir import Memory, Op, Value
from .stages import Stage
from .translation import RecordedCall, Translator


@dataclasses.dataclass(frozen=True, eq=False)
class Opaque(Op):
    """Steps that have been planned already, for the list `dest`. Its inputs are the values that they need pinned."""

    has_effects = True
    steps: Sequence[Step]
    dest: list[Step]

    def plan(self, inputs: Sequence[Any], outputs: Sequence[Value], memory: Memory) -> Sequence[Any]:
        self.dest.extend(self.steps)
        return [None]


def _nothing(*_: Any) -> None:
    pass


def _column_sums(program: Program, inputs: Sequence[Any], _: Any) -> Array:
    _, groups, columns, _ = inputs[0].shape
    return layout.empty((program.column_results, groups * columns), inputs[0])


class _CheckingBackend:
    """A back end without the planners that take long or compile. It notes the last convolution."""

    copying = types.SimpleNamespace(copy=_nothing, fill_with=_nothing)
    elementwise = types.SimpleNamespace(evaluate=_nothing)
    matmul = types.SimpleNamespace(matmul=_nothing)
    rows = types.SimpleNamespace(run=_column_sums)

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self.convolution: Convolution | None = None
        self.conv = types.SimpleNamespace(convolve=self._convolve, weight_gradient=_nothing, images_at_a_time=len)

    def _convolve(self, kind: int, convolution: Convolution, *_: Any) -> None:
        self.convolution = convolution

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)


class Recorder(Interceptor):
    """A planner whose plan is that of the fused graph of all calls that were made with its views."""

    def __init__(self, device: int | None = None) -> None:
        super().__init__(backend_for(device), device)
        self._contents = Contents()
        self._translator = Translator(self._contents)
        self._is_recording = True  # false for the calls that operations and nodes make

    def intercept(self, operation: Any, function: Callable[..., Any], bound: inspect.BoundArguments) -> Any:
        if not self._is_recording:
            return function(*bound.args, **bound.kwargs)
        self._end_opaque_node()  # of the assignments to views since the last call
        arguments, checking = dict(bound.arguments), _CheckingBackend(backend := self.backend)
        is_known = self._translator.takes(operation, arguments)
        self._is_recording, self.backend = False, checking if is_known else backend
        try:
            result = function(*bound.args, **bound.kwargs)
        finally:
            self._is_recording, self.backend = True, backend
        if is_known:
            self._steps.clear()
            results = result if isinstance(result, tuple) else [result]
            self._translator.add(RecordedCall(operation, arguments, results, checking.convolution))
        else:
            written: list[Any] = symbols([*map(arguments.get, getattr(operation, "written", ("out", "dest")))])
            self._contents.overwrite(written)
            self._end_opaque_node()
        return result

    def _end_opaque_node(self, result: Any = ()) -> None:
        if used := symbols([result, *(step.arguments for step in self._steps)]):
            self._contents.add_fixed(Opaque([*self._steps], self._steps), [], [symbol.slot for symbol in used])
        self._steps.clear()

    def finish(self, result: Any) -> Plan:
        self._end_opaque_node(result)
        self._is_recording, graph = False, self._contents.graph
        fuse(graph)
        PinningMemory(self, Stage(graph.nodes, [], []), ()).plan_nodes({})
        return super().finish(result)
