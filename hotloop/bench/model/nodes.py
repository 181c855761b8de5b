"""Where our back end's time goes: to each node of its graphs, to PyTorch's operators between them, and elsewhere."""

import collections
import math
import time
from collections.abc import Iterable
from typing import Any

from hotloop.kernels.core.checks import Shape
from hotloop.kernels.core.problems import Convolution
from hotloop.kernels.graph import profiling
from hotloop.kernels.graph.ir import Node
from hotloop.kernels.graph.nodes import Call, Conv, ConvChain, ConvWeightGradient, Foreign, Map, Matmul
from hotloop.kernels.graph.sequence_nodes import Attention, AttentionGradient, Embedding
from hotloop.kernels.graph.views import Assemble

from .. import timing
from .runners import Inference, Training

_LEAST_STEPS = 3


def _convolutions(op: Any) -> list[Convolution]:
    if isinstance(op, ConvChain):
        return [conv.problem for conv in op.convs]
    return [op.problem] if isinstance(op, Conv | ConvWeightGradient) else []


def _flops(node: Node) -> float:
    """The operations of a node's products, by the direct algorithm."""
    op, result = node.op, node.outputs[0]
    if isinstance(op, Matmul):
        return 2 * result.size * node.inputs[0].shape[-1]
    if isinstance(op, Attention):
        (*heads, queries, features), (*_, keys, value_features) = node.inputs[0].shape, node.inputs[2].shape
        pairs = sum(min(query + 1, keys) for query in range(queries)) if op.causal else queries * keys
        # The backward pass computes the scores again, and then two products for each of the forward pass's.
        terms = 3 * features + 2 * value_features if isinstance(op, AttentionGradient) else features + value_features
        return 2 * math.prod(heads) * pairs * terms
    if isinstance(op, ConvWeightGradient) and not result.uses:  # only the bias is trained
        return 0
    return sum(
        2 * math.prod(g.y_shape) * (g.channels // g.groups) * math.prod(axis.taps for axis in g.axes)
        for g in _convolutions(op)
    )


def _moved(node: Node) -> float:
    """The bytes that a node must read and write."""
    op, reads = node.op, node.reads
    written = sum(value.nbytes for value in node.outputs if value.uses)
    if isinstance(op, Assemble) and op.strides is None:  # any of its parts may have been written in place
        return 0
    if isinstance(op, Embedding):
        return 2 * written
    if isinstance(op, ConvWeightGradient):
        reads = reads[:2]
    return written + sum(min(value.nbytes, value.base.nbytes) for value in set(reads))  # a broadcast is read once


def _sizes(sizes: Iterable[int]) -> str:
    return "x".join(map(str, sizes)) or "scalar"


def _window(g: Convolution) -> str:
    stride, dilation = max(axis.stride for axis in g.axes), max(axis.dilation for axis in g.axes)
    words = (
        _sizes(axis.taps for axis in g.axes) + f"/{stride}" * (stride > 1) + f" dilation {dilation}" * (dilation > 1)
    )
    return words + (" depthwise" if g.groups == g.channels else f" in {g.groups} groups") * (g.groups > 1)


def _kind(op: Any) -> str:
    if isinstance(op, Call):
        name = op.function.__name__.strip("_").replace("_", " ")
    elif isinstance(op, Assemble):
        name = "padding" if op.fill is not None else "concatenation" if len(op.starts) > 1 else "copy"
    elif isinstance(op, Map):
        name = "element-wise"
    elif op.is_view:
        name = "copy"
    else:  # the words of its class's name
        name = "".join(f" {letter.lower()}" if letter.isupper() else letter for letter in type(op).__name__).strip()
    if getattr(op, "transposed", False):
        name = f"transposed {name}"
    name = f"{name} {', '.join(map(_window, _convolutions(op)))}".strip()
    return name if getattr(op, "epilogue", None) is None else f"{name} + epilogue"


def _shapes(node: Node) -> str:
    """The shapes of a product's factors; or else of a node's main input and, if that differs, of its first result."""
    if isinstance(node.op, Matmul):
        return " @ ".join(_sizes(value.shape) for value in node.inputs[:2])
    shapes: list[Shape] = [value.shape for value in node.reads] or [()]
    first = max(shapes, key=math.prod) if isinstance(node.op, Map) else shapes[0]
    result = node.outputs[0].shape
    return _sizes(result) if first == result else f"{_sizes(first)} > {_sizes(result)}"


def _our_rows(log: profiling.Log, dtype: str) -> list[dict[str, Any]]:
    groups = collections.defaultdict[tuple[str, str], profiling.Log](list)
    for node, seconds in log:
        groups[_kind(node.op), _shapes(node)].append((node, seconds))
    rows = []
    for (kind, shapes), group in groups.items():
        seconds = max(sum(seconds for _, seconds in group), 1e-9)  # a clock may be too coarse for a small node
        flops, moved = (sum(count(node) for node, _ in group) for count in (_flops, _moved))
        result = timing.rated({kind: seconds}, flops, moved, dtype)
        work = {"flops": flops, "bytes": moved, "rate": result.rate, "unit": result.unit, "share": result.share}
        rows.append({"node": kind, "shapes": shapes, "calls": len(group), "seconds": seconds} | work)
    return rows


def _pytorchs_rows(log: profiling.Log) -> list[dict[str, Any]]:
    groups = collections.defaultdict[tuple[str, str], list[float]](list)
    for node, seconds in log:
        reason = node.op.reason or "it hands a tensor to or from our kernels"
        groups[node.op.name or "conversion", reason].append(seconds)
    return [
        {"operator": name, "calls": len(times), "seconds": sum(times), "reason": reason}
        for (name, reason), times in groups.items()
    ]


def _fastest_step(runner: Inference, seconds: float) -> tuple[float, profiling.Log, float]:
    """The time of the fastest of some steps, its nodes, and the time of its optimiser."""
    best: tuple[float, profiling.Log, float] = math.inf, [], 0
    marks = [0.0, 0.0]
    if isinstance(runner, Training):
        runner.optimizer.register_step_pre_hook(lambda *_: marks.append(time.perf_counter()))
        runner.optimizer.register_step_post_hook(lambda *_: marks.append(time.perf_counter()))
    with profiling.profiled() as log:
        runner.step()  # which plans the graphs anew
        steps, end = 0, time.perf_counter() + seconds
        while steps < _LEAST_STEPS or time.perf_counter() < end:
            log.clear()
            start = time.perf_counter()
            runner.step()
            if (taken := time.perf_counter() - start) < best[0]:
                best = taken, [*log], marks[-1] - marks[-2]
            steps += 1
    return best


def profile(runner: Inference, dtype: str, seconds: float) -> dict[str, Any]:
    """One step's time by node, with equal nodes in one row, and the slowest first. The parts add up to the whole."""
    total, log, optimiser = _fastest_step(runner, seconds)
    ours = _our_rows([entry for entry in log if not isinstance(entry[0].op, Foreign)], dtype)
    theirs = _pytorchs_rows([entry for entry in log if isinstance(entry[0].op, Foreign)])
    if isinstance(runner, Training):
        theirs.append({"operator": "Adam", "calls": 1, "seconds": optimiser, "reason": "it is outside the model"})
    for rows in ours, theirs:
        rows.sort(key=lambda row: -row["seconds"])
    elsewhere = total - sum(row["seconds"] for row in ours + theirs)
    return {"seconds": total, "nodes": ours, "pytorch": theirs, "elsewhere_seconds": elsewhere}
