"""Rewriting a graph so that it makes fewer passes over memory. Each rule is offered every node in turn."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

from hotloop.kernels.core.checks import Shape
from hotloop.kernels.core.dtypes import HALVES
from hotloop.kernels.core.problems import Convolution
from hotloop.kernels.core.strides import broadcast_steps, dense_strides, reshaped_strides
from hotloop.kernels.formulas.epilogue import MOST_OPERANDS
from hotloop.kernels.ops.batch_norm import is_worth_folding

from . import build
from .ir import Formula, Graph, Node, Value
from .nodes import Conv, ConvChain, ConvWeightGradient, Host, Map, Matmul
from .views import Assemble, Number, Reshape, Slice, Transpose

_LONGEST_FORMULA = 120  # lines; a longer one takes long to compile, and its values no longer fit the registers
# The formulas that can be folded into a product before them, and which of their other operands is the scale.
_SCALE_PLACES = {build.SUM: None, build.PRODUCT: 0, build.AFFINE: 0, build.NORMALISED: 1}


def _is_private(value: Value, kind: Any) -> bool:
    """Whether a value is the first result of such an operation, and has one reader."""
    return value.uses == 1 and isinstance(value.op, kind) and value.node is not None and value is value.node.outputs[0]


def _is_free_host(value: Value, kind: Any = Host) -> bool:
    return _is_private(value, kind) and value.op.epilogue is None


# Padding.


def _with_padding(problem: Convolution, corner: Sequence[int], inner: Value) -> Convolution | None:
    """The convolution of the part of its input that is `inner` and starts at `corner`, if the rest is zeros."""
    if inner.shape[:2] != problem.x_shape[:2]:
        return None
    axes = tuple(
        axis._replace(size=size, before=axis.before + start, after=axis.after + axis.size - start - size)
        for axis, start, size in zip(problem.axes, corner[2:], inner.shape[2:], strict=True)
    )
    return problem._replace(axes=axes)


def fold_padding(graph: Graph, node: Node) -> Sequence[Value] | None:
    """A convolution takes on the zero padding of its input, and a transposed one the cropping of its result."""
    if isinstance(node.op, Conv | ConvWeightGradient) and not node.op.transposed:
        x, *others = node.inputs
        if isinstance(x.op, Assemble) and x.op.fill == 0:
            problem = _with_padding(node.op.problem, x.op.starts[0], x.sources[0])
            return problem and _remade(graph, node, [x.sources[0], *others], problem=problem)
    elif isinstance(node.op, Slice) and _is_free_host(y := node.inputs[0], Conv) and y.op.transposed:
        problem = _with_padding(y.op.problem, [part.start for part in node.op.ranges], node.outputs[0])
        if problem and all(part.step == 1 for part in node.op.ranges):
            return [graph.apply(Conv(problem, True), y.sources, problem.x_shape)]
    return None


def _remade(graph: Graph, node: Node, inputs: Sequence[Any], **changes: Any) -> Sequence[Value]:
    outputs = [Value(value.shape, value.dtype) for value in node.outputs]
    return graph.add(dataclasses.replace(node.op, **changes), inputs, outputs)


# Formulas.


def _before_view(graph: Graph, operand: Value, view: Value) -> Value | None:
    """An operand that broadcasts to `view`, as one that broadcasts to what that is a view of; if there is one."""
    if operand.size == 1:
        return build.reshape(graph, operand, ())
    lengths = (1,) * (view.ndim - operand.ndim) + operand.shape
    if isinstance(view.op, Transpose):
        return build.transpose(graph, build.reshape(graph, operand, lengths), view.op.inverse)
    shape, steps = view.sources[0].shape, broadcast_steps(lengths, dense_strides(lengths, None, 1), view.ndim)
    if (steps_before := reshaped_strides(view.shape, steps, 1, shape)) is None:
        return None
    return build.reshape(graph, operand, [n if step else 1 for n, step in zip(shape, steps_before, strict=True)])


def _views_from_producer(value: Value) -> list[Value]:
    """The private views that lead back from a value to a node that could take on a formula; or else none."""
    views = []
    while _is_private(value, Transpose | Reshape):
        views.append(value)
        value = value.sources[0]
    return views if _is_private(value, Map) or _is_free_host(value) else []


def hoist_over_views(graph: Graph, node: Node) -> Sequence[Value] | None:
    """A formula moves up past transposes and reshapes, to stand right behind the node that makes its input."""
    if not isinstance(node.op, Map):
        return None
    (result,) = node.outputs
    candidates = [value for value in node.inputs if value.shape == result.shape and value.is_frozen == result.is_frozen]
    if any(_is_private(value, Map) or _is_free_host(value) for value in candidates):
        return None
    if not (views := next(filter(None, map(_views_from_producer, candidates)), None)):
        return None
    inputs: list[Any] = [*node.inputs]
    for view in views:
        inputs = [view.sources[0] if value is view else _before_view(graph, value, view) for value in inputs]
        if None in inputs:
            return None
    moved = graph.apply(node.op, inputs, views[-1].sources[0].shape, result.dtype)
    for view in reversed(views):
        is_transpose = isinstance(view.op, Transpose)
        moved = build.transpose(graph, moved, view.op.axes) if is_transpose else build.reshape(graph, moved, view.shape)
    return [moved]


def merge_views(graph: Graph, node: Node) -> Sequence[Value] | None:
    """Two views of one kind become one, now that the formula between them has moved."""
    if isinstance(node.op, Transpose) and isinstance(node.inputs[0].op, Transpose):
        return [build.transpose(graph, node.inputs[0], node.op.axes)]
    if isinstance(node.op, Reshape) and isinstance(node.inputs[0].op, Reshape):
        return [build.reshape(graph, node.inputs[0], node.outputs[0].shape)]
    return None


def _scaled_weights(graph: Graph, op: Any, w: Value, scale: Value) -> Value:
    """The weights of a product whose result is that of `op` times a scale for each channel."""
    if isinstance(op, Matmul):
        return build.elementwise(graph, build.PRODUCT, w, scale)
    if not op.transposed:
        return build.elementwise(graph, build.PRODUCT, w, build.per_channel(graph, scale, w.ndim + 1))
    groups, (inputs, outputs) = op.problem.groups, w.shape[:2]
    grouped = build.reshape(graph, w, (groups, inputs // groups, outputs, w.size // inputs // outputs))
    scaled = build.elementwise(graph, build.PRODUCT, grouped, build.reshape(graph, scale, (groups, 1, outputs, 1)))
    return build.reshape(graph, scaled, w.shape)


def fold_into_weights(graph: Graph, node: Node) -> Sequence[Value] | None:
    """A frozen scale and shift for each channel go into the frozen weights and bias before.

    Batch norm also goes into a convolution's weights that are not frozen, in each run, if those are few. Nothing goes
    into 16-bit weights, which that would round a second time.
    """
    if not isinstance(node.op, Map) or (formula := node.op.formula) not in _SCALE_PLACES:
        return None
    if any(value.dtype in HALVES for value in (*node.inputs, *node.outputs)):
        return None
    y, *operands = node.inputs[::-1] if len(node.inputs) == 2 and node.inputs[0].is_frozen else node.inputs
    if not _is_free_host(y, Conv | Matmul) or y.shape != node.outputs[0].shape:
        return None
    (x, w, bias), axis, is_norm = y.sources, 1 if isinstance(y.op, Conv) else y.ndim - 1, formula == build.NORMALISED
    vectors = operands[:-1] if is_norm and isinstance(operands[-1].op, Number) else operands
    if isinstance(y.op, Matmul) and w.ndim > 2:
        return None
    is_cheap = is_norm and isinstance(y.op, Conv) and not y.op.transposed and is_worth_folding(w.size, y.size)
    if not (is_cheap or all(value.is_frozen for value in (w, bias or w, *vectors))):
        return None
    if any(not v.size == y.shape[axis] == ((1,) * (y.ndim - v.ndim) + v.shape)[axis] for v in vectors):
        return None
    operands[: len(vectors)] = [build.reshape(graph, vector, (vector.size,)) for vector in vectors]
    if (place := _SCALE_PLACES[formula]) is not None:
        w = _scaled_weights(graph, y.op, w, operands[place])
    if bias is not None or is_norm:
        bias = build.elementwise(graph, formula, bias or 0.0, *operands, shape=operands[0].shape)
    elif formula != build.PRODUCT:
        bias = operands[-1]
    return [graph.apply(y.op, [x, w, bias], y.shape)]


def _over(inputs: Sequence[Value], formula: Formula, given: Sequence[Value], inner: Value | None = None) -> Formula:
    """A formula of the values `given` as one of the distinct `inputs`. It also computes `inner`, which is a `Map`'s."""
    places = [*inputs, inner].index
    within = inner and (inner.op.formula, tuple(map(places, inner.sources)))
    return _composed(len(inputs), formula, tuple(map(places, given)), within)


@functools.lru_cache(maxsize=1024)
def _composed(count: int, formula: Formula, places: Shape, inner: tuple[Formula, Shape] | None) -> Formula:
    """A formula of `count` arguments. The others take theirs from these places; place `count` has the inner result."""

    def composed(*arguments: Any) -> Any:
        known = [*arguments, inner and inner[0](*[arguments[place] for place in inner[1]])]
        return formula(*[known[place] for place in places])

    return Formula(composed, count)


def _can_host(z: Value, result: Value, kind: Any = Host) -> bool:
    """Whether the node that makes z could write a formula's result in its place."""
    return _is_free_host(z, kind) and z.shape == result.shape and z.dtype == result.dtype


def _has_host(inputs: Sequence[Value], result: Value) -> bool:
    return any(_can_host(value, result, Conv | Matmul) for value in inputs)


def join_formulas(graph: Graph, node: Node) -> Sequence[Value] | None:
    """A formula takes in the formulas that only it reads."""
    if not isinstance(node.op, Map):
        return None
    (result,), formula, inputs = node.outputs, node.op.formula, [*node.inputs]
    readings = [*inputs]  # by this node and by those that it has taken in
    pending = [*dict.fromkeys(inputs)]
    while pending:
        inner = pending.pop()
        is_formula = isinstance(inner.op, Map) and not inner.op.must_round
        is_alike = inner.shape == result.shape and inner.is_frozen == result.is_frozen
        if not (inner in inputs and is_formula and is_alike and readings.count(inner) == inner.uses):
            continue
        joined = [*dict.fromkeys(part for value in inputs for part in (inner.sources if value is inner else [value]))]
        if _has_host(inner.sources, result) and _has_host(inputs, result):  # each can be an epilogue, but not both
            continue
        if len(joined) <= MOST_OPERANDS + 1 and len(formula) + len(inner.op.formula) <= _LONGEST_FORMULA:
            formula, inputs = _over(joined, formula, inputs, inner), joined
            readings += inner.sources
            pending += inner.sources
    if len(distinct := [*dict.fromkeys(inputs)]) < len(inputs):
        formula, inputs = _over(distinct, formula, inputs), distinct
    return None if formula is node.op.formula else _remade(graph, node, inputs, formula=formula)


def attach_epilogues(graph: Graph) -> None:
    """A formula becomes the epilogue of the last node that makes one of its inputs and can take on the others.

    The host moves to the formula's place, where the operands are ready, and so do the readers of its other results.
    """
    places = {node: place for place, node in enumerate(graph.nodes)}
    for node in [node for node in graph.nodes if isinstance(node.op, Map)]:
        (result,) = node.outputs
        hosts = [v for v in node.inputs if _can_host(v, result) and not v.is_frozen]
        for z in sorted(hosts, key=lambda value: -places[value.node]):
            host, operands = z.node, [value for value in node.inputs if value is not z]
            if z.op.takes(operands, z) and not _depends(operands, host, places):
                host.op = dataclasses.replace(z.op, epilogue=_over([z, *operands], node.op.formula, node.inputs))
                host.inputs, host.outputs = (*host.inputs, *operands), (result, *host.outputs[1:])
                result.node, places[host] = host, places.pop(node)
                break
    graph.nodes = _in_order(sorted(places, key=places.__getitem__))


def _depends(values: Sequence[Value], host: Node, places: dict[Node, int]) -> bool:
    """Whether any of the values comes from the host's other results, such as a norm's statistics."""
    pending, seen = [*values] if len(host.outputs) > 1 else [], set()
    while pending:
        if (node := pending.pop().node) is host:
            return True
        if node is not None and node not in seen and places[node] > places[host]:
            seen.add(node)
            pending += node.reads
    return False


def _in_order(nodes: list[Node]) -> list[Node]:
    """The nodes in their order, except that each waits for those that make its inputs, and for earlier effects."""
    done: dict[Node | None, None] = {None: None}
    waiting: list[Node] = []
    for latest in nodes:
        pending, waiting = [latest, *waiting] if not latest.op.has_effects else [*waiting, latest], []
        while pending:
            ready = len(done)
            for node in pending:
                is_held = node.op.has_effects and any(other.op.has_effects for other in waiting)
                if is_held or not all(value.node in done for value in node.reads):
                    waiting.append(node)
                else:
                    done[node] = None
            pending, waiting = (waiting, []) if len(done) > ready else ([], waiting)
    return [node for node in done if node is not None]


# Convolutions that go through the cache together.


def _is_depthwise(op: Any) -> bool:
    return isinstance(op, Conv) and not op.transposed and op.problem.groups == op.problem.channels > 1


def _is_pointwise(op: Any) -> bool:
    is_plain = isinstance(op, Conv) and not op.transposed and op.problem.groups == 1
    return is_plain and all(axis.taps == axis.stride == 1 and axis.size == axis.out for axis in op.problem.axes)


def chain_convolutions(graph: Graph, node: Node) -> Sequence[Value] | None:
    """A depthwise convolution joins the 1 x 1 convolutions before and after it."""
    if not isinstance(node.op, Conv) or not _is_private(y := node.inputs[0], Conv | ConvChain):
        return None
    earlier = y.op if isinstance(y.op, ConvChain) else ConvChain((y.op,), (len(y.sources) - 1,))
    if _is_depthwise(node.op):
        fits = len(earlier.convs) == 1 and _is_pointwise(y.op)
    else:
        fits = _is_pointwise(node.op) and _is_depthwise(earlier.convs[-1])
    if not fits:
        return None
    chain = ConvChain((*earlier.convs, node.op), (*earlier.counts, len(node.inputs) - 1))
    return [graph.apply(chain, [*y.sources, *node.inputs[1:]], node.outputs[0].shape)]


# Equal work.


def share_numbers(graph: Graph) -> None:
    """Equal fractions become one operand. Whole numbers may be sizes, which must not change a formula by chance."""
    known: dict[tuple[float, Any], Value] = {}

    def earlier(_: Graph, node: Node) -> Sequence[Value] | None:
        if not isinstance(node.op, Number) or not node.op.number % 1 > 0:
            return None
        first = known.setdefault((node.op.number, node.outputs[0].dtype), node.outputs[0])
        return None if first.node is node else [first]

    graph.rewrite(earlier)


def _needs_only_weights(node: Node) -> bool:
    return isinstance(node.op, Number) or any(value.is_frozen for value in node.outputs)


def merge_products(graph: Graph) -> None:
    """Products of one matrix with several frozen ones, such as attention's Q, K and V, become one."""
    # A result that the framework gets is written in place, and as a part of a larger one it would need a copy.
    copied = {node.inputs[0].base for node in graph.nodes if isinstance(node.op, Assemble) and node.op.strides}
    groups: dict[Hashable, list[Node]] = {}
    for node in graph.nodes:
        if node.op == Matmul() and node.inputs[1].ndim == 2 and node.outputs[0] not in copied:
            a, *weights = node.inputs
            if not a.is_frozen and all(value is None or value.is_frozen for value in weights):
                key = a.sources[0] if isinstance(a.op, Reshape) else a, a.shape, weights[1] is None
                groups.setdefault(key, []).append(node)
    merged = {node: group for group in groups.values() if len(group) > 1 for node in group}
    results: dict[Node, Value] = {}  # by the first node of a group

    def part(_: Graph, node: Node) -> Sequence[Value] | None:
        if (group := merged.get(node)) is None:
            return None
        rows, matrices, biases = zip(*[member.inputs for member in group], strict=True)
        if node is group[0]:
            bias = biases[0] and build.concatenate(graph, biases, 0)
            results[node] = build.matmul(graph, rows[0], build.concatenate(graph, matrices, 1), bias)
        start = sum(matrix.shape[1] for matrix in matrices[: group.index(node)])
        return [build.along(graph, results[group[0]], 1, slice(start, start + node.outputs[0].shape[1]))]

    if merged:
        graph.nodes.sort(key=lambda node: not _needs_only_weights(node))
        graph.rewrite(part)


def fuse(graph: Graph) -> None:
    graph.prune()
    share_numbers(graph)
    for rule in fold_padding, hoist_over_views, merge_views, fold_into_weights, join_formulas:
        graph.rewrite(rule)
    attach_epilogues(graph)
    graph.prune()
    graph.rewrite(chain_convolutions)
    merge_products(graph)
