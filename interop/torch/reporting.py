"""Telling which of a model's modules, or of the operators in its compiled graphs, ran on our kernels."""

from typing import NamedTuple

import torch
from torch import nn

from .acceleration import named_modules
from .backend.calling import graphs
from .precision import DTYPES, HALVES, why_pytorch_multiplies
from .scope import IMMOVABLE_CLASSES, MARK, MOVABLE_CLASSES

_NO_KERNEL, _UNMARKED = "hotloop has no kernel for it", "it has not been accelerated"
_MULTIPLYING_CLASSES = nn.Linear, nn.modules.conv._ConvNd, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention


class Entry(NamedTuple):
    name: str
    kind: str
    moved: bool  # whether any operator that the module called itself ran on our kernels
    reason: str | None  # why one did not


class Report(tuple[Entry, ...]):
    """An entry for each module that has no children, or that itself calls what can move; or for each operator of a
    compiled model. It prints as a table."""

    counted = "modules"
    is_forecast = False  # whether the model has not been called yet

    def __repr__(self) -> str:
        rows = [(entry.name or "(model)", entry.kind, _place(entry)) for entry in self]
        first, second = (max((len(row[i]) for row in rows), default=0) for i in (0, 1))
        count = f"{sum(entry.moved for entry in self)} of {len(self)} {self.counted}"
        total = f"{count} ran on hotloop's kernels"
        if self.is_forecast:
            total = f"{count} can run on hotloop's kernels. Call the model to see which do."
        return "\n".join([*(f"{name:{first}}  {kind:{second}}  {where}" for name, kind, where in rows), total])


def _place(entry: Entry) -> str:
    if entry.reason == _UNMARKED:
        return f"PyTorch, unless it ran under `enabled` or `enable`: {_UNMARKED}"
    if not entry.moved:
        return f"PyTorch: {entry.reason}"
    return f"hotloop, and in part PyTorch: {entry.reason}" if entry.reason else "hotloop"


def _why_not_parameters(module: nn.Module) -> str | None:
    for tensor in module.parameters():
        if tensor.dtype not in DTYPES:
            return f"{tensor.dtype} is not supported"
        if not tensor.is_cpu:
            return f"it is on {tensor.device.type}, not the CPU"
        if isinstance(module, _MULTIPLYING_CLASSES) and (reason := why_pytorch_multiplies(tensor.dtype)):
            return reason
    return None


def _outcome(module: nn.Module, is_forecast: bool) -> tuple[bool, str | None]:
    mark = vars(module).get(MARK)
    if mark and (mark.moved or mark.reason):
        return bool(mark.moved), mark.reason
    if type(module).__module__ == __package__ and (is_forecast or not mark or mark.called):
        return True, None
    if type(module) in IMMOVABLE_CLASSES:
        return False, _NO_KERNEL
    if type(module) in (nn.Linear, nn.Bilinear) and not any(tensor.dtype in HALVES for tensor in module.parameters()):
        return False, "PyTorch's kernel is as fast"
    if not mark:
        return False, _UNMARKED if mark is None else "it is excluded"
    if mark.called:
        return False, "it called no operator that hotloop has a kernel for"
    if is_forecast and isinstance(module, MOVABLE_CLASSES):
        return not (reason := _why_not_parameters(module)), reason
    return False, "it has not been called, or only within a compiled or scripted graph"


def _operators(module: nn.Module | None) -> list[Entry]:
    """The entries for our back end's graphs that have run with a module's weights, or for all of them."""
    found = [graph for graph in graphs.values() if graph.placements is not None]
    if module is not None:
        tensors = [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.layout is torch.strided]
        found = [graph for graph in found if any(tensor.untyped_storage() in graph.owners for tensor in tensors)]
    return [
        Entry(f"{graph.interface.kind} {number}: {name}", operator, reason is None, reason)
        for number, graph in enumerate(found, 1)
        for name, operator, reason in graph.placements or ()
    ]


def _of_operators(entries: list[Entry]) -> Report:
    made = Report(entries)
    made.counted = "operators"
    return made


def report(module: nn.Module | None = None) -> Report:
    """Which modules ran on our kernels in their last call, which did not, and why. Before any call, which can.

    For a model that was compiled with our back end, it tells that of each operator; and with no module, of the
    operators in all compiled graphs.
    """
    if module is None:
        return _of_operators(_operators(None))
    parts = [(name, part, vars(part).get(MARK)) for name, part in named_modules(module)]
    is_compiled = any(hasattr(part, "_orig_mod") or vars(part).get("_compiled_call_impl") for _, part, _ in parts)
    if is_compiled and (operators := _operators(module)):
        beside = [(name, part) for name, part, mark in parts if mark and mark.moved]  # between the graphs
        return _of_operators(operators + [Entry(name, type(p).__name__, *_outcome(p, False)) for name, p in beside])
    is_forecast = not any(mark and mark.called for _, _, mark in parts)
    made = Report(
        Entry(name, type(part).__name__, *_outcome(part, is_forecast))
        for name, part, mark in parts
        if isinstance(part, MOVABLE_CLASSES) or not part._modules or (mark and (mark.moved or mark.reason))
    )
    made.is_forecast = is_forecast
    return made
