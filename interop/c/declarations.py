"""`kernels.h`: the kernels' structs, constants and routines, as the C files of this folder name them."""

from collections.abc import Sequence
from typing import Any

from hotloop.kernels.core import problems
from hotloop.kernels.core.checks import DType
from hotloop.kernels.cpu import sparse as cpu_sparse
from hotloop.kernels.cpu import tuning, update
from hotloop.kernels.cpu.conv.depthwise import data as depthwise_data
from hotloop.kernels.cpu.conv.depthwise import plan as depthwise_plan
from hotloop.kernels.cpu.conv.depthwise import weights as depthwise_weights
from hotloop.kernels.cpu.conv.direct import data as direct_data
from hotloop.kernels.cpu.conv.direct import plan as direct_plan
from hotloop.kernels.cpu.conv.direct import weights as direct_weights
from hotloop.kernels.cpu.conv.winograd import data as winograd_data
from hotloop.kernels.cpu.conv.winograd import matrices, screening
from hotloop.kernels.cpu.conv.winograd import plan as winograd_plan
from hotloop.kernels.cpu.conv.winograd import weights as winograd_weights
from hotloop.kernels.cpu.gemm import microkernel, thin
from hotloop.kernels.cpu.jit import target
from hotloop.kernels.cpu.jit.compiler import ANY_DTYPE, Routine, c_name
from hotloop.kernels.cpu.jit.memory import Struct
from hotloop.kernels.cpu.loss import elements
from hotloop.kernels.cpu.recurrent import backward as recurrent_backward
from hotloop.kernels.cpu.recurrent import forward as recurrent_forward
from hotloop.kernels.cpu.recurrent import parts as recurrent_parts
from hotloop.kernels.cpu.recurrent import passes as recurrent_passes
from hotloop.kernels.cpu.recurrent import plan as recurrent_plan
from hotloop.kernels.cpu.runtime import launcher, threads
from hotloop.kernels.formulas import updates
from hotloop.kernels.ops import loss

from .. import recurrence

_CELLS = "lstm", "gru"
_WIDEST_TILE = 6
_STRUCTS = (
    depthwise_plan.Plan,
    winograd_plan.Plan,
    recurrent_plan.Forward,
    recurrent_plan.Backward,
    recurrent_parts.Code,
)
_CONSTANTS = {
    **{name: getattr(tuning, name) for name in ("ITEMS", "ITEM_WORK", "LINE_BYTES", "STREAM_BYTES", "THREAD_WORK")},
    **{name: getattr(problems, name) for name in ("FORWARD", "BACKWARD_DATA", "BACKWARD_WEIGHTS", "LARGEST_SIZE")},
    "CHOSEN": winograd_plan.CHOSEN,
    "CPU_NAME": f'"{target.NAME}"',
    "JOB_HEAD": launcher.JOB_HEAD,
    "LOSS_SCRATCH_BYTES": elements.SCRATCH_BYTES,
    "MISS_WORK": tuning.MISS_WORK,
    "MOST_ARGUMENTS": launcher.MOST_JOB_WORDS,
    "MOST_ARRAYS": update.MOST_ARRAYS,
    "MOST_THREADS": threads.MOST_THREADS,
    "PAGE_BYTES": launcher.PAGE_BYTES,
    "VECTOR_BYTES": target.VECTOR_BYTES,
}
_CALLED = {  # from C, and for any dtype
    "PLAN_BACKWARD": recurrent_plan.plan_backward,
    "PLAN_CONV": direct_plan.plan,
    "PLAN_FORWARD": recurrent_plan.plan_forward,
    "PLAN_LANEWISE": depthwise_plan.plan,
    "PLAN_WINOGRAD": winograd_plan.plan,
    "RUN_JOB": launcher.RUN,
    "SCATTER_BYTES": Routine(cpu_sparse.shared_bytes),
    "WORKER": launcher.POOL_WORKER,
}


def _table() -> dict[str, Any]:
    """The fields of the struct `Routines`: routines, and lists of them."""
    huber: Any = loss.choose("huber", {}).kind
    tiles = range(1, _WIDEST_TILE + 1)
    return {
        "direct": [direct_data.convolve, direct_weights.weight_gradient],
        "lanewise": [depthwise_data.convolve, depthwise_weights.weight_gradient],
        "winograd": [winograd_data.convolve, winograd_weights.weight_gradient],
        "screening": screening.screen,
        "transforms": [[matrices.pass_routines(kind, m, 3 if m > 1 else 1, 1, 0) for m in tiles] for kind in range(3)],
        "tile_product": microkernel.tile_product,
        "row_product": microkernel.row_product,
        "thin_product": thin.thin_product,
        "time_loop": [recurrent_forward.forward, recurrent_backward.backward],
        "cells": [
            [recurrent_passes.stage_routines(recurrence.program(c), back)[0] for back in (False, True)] for c in _CELLS
        ],
        "sweep": elements.sweep,
        "huber": [elements.value_routine(huber), elements.gradient_routine(huber)],
        "update": update.update_all,
        "scatter": cpu_sparse.scatter_rows,
        "adam": update.dense_routine(updates.adam),
        "proximal": [update.dense_routine(updates.proximal), update.sparse_routine(updates.proximal)],
    }


def _c_type(kind: Any, defined: dict[str, str]) -> str:
    """A struct's definition is added to `defined`, after those of its parts."""
    if kind is int:
        return "int64_t"
    if not (isinstance(kind, type) and issubclass(kind, Struct)):
        return "void *"
    name = c_name(kind)
    fields = " ".join(f"{_c_type(own, defined)} {field};" for field, own in kind.__annotations__.items())
    defined.setdefault(name, f"typedef struct {{ {fields} }} {name};")
    return name


def _cell(name: str) -> str:
    problem = recurrent_passes.cell_problem(recurrence.program(name))
    fields = (field for field, kind in type(problem).__annotations__.items() if kind is int)
    return "{" + ", ".join(f".{field} = {getattr(problem, field)}" for field in fields) + "}"


def _lengths(entry: Any) -> str:
    return f"[{len(entry)}]{_lengths(entry[0])}" if isinstance(entry, list) else ""


def header(dtypes: Sequence[DType]) -> tuple[str, list[tuple[Routine, DType]]]:
    """Its text, and the routines that it names."""
    structs: dict[str, str] = {}
    used: dict[tuple[Routine, DType], None] = {}
    lines = [f"#define {name} {value}" for name, value in _CONSTANTS.items()] + ["typedef void (*Code)(void);"]

    def value(entry: Any, dtype: DType) -> str:
        if isinstance(entry, list):
            return "{" + ", ".join(value(own, dtype) for own in entry) + "}"
        used[entry, dtype] = None
        return entry.symbol(dtype)

    for kind in _STRUCTS:
        _c_type(kind, structs)
    lines += structs.values()
    for name in "adam", "proximal":
        lines.append(f"typedef struct {{ double {', '.join(getattr(updates, name).names)}; }} {name}_Factors;")
    table = _table()
    values = [", ".join(value(entry, dtype) for entry in table.values()) for dtype in dtypes]
    lines += [f"void {routine.symbol(dtype)}(void);" for routine, dtype in used]
    for name, routine in _CALLED.items():
        parameters = ", ".join("int64_t" if own is int else "void *" for own in routine.parameters)
        symbol = value(routine, ANY_DTYPE)
        lines += (
            f"{'void' if routine.result is None else 'int64_t'} {symbol}({parameters});",
            f"#define {name} {symbol}",
        )
    fields = " ".join(f"Code {name}{_lengths(entry)};" for name, entry in table.items())
    each = (f"&(const Routines){{{dtype.itemsize}, {own}}}" for dtype, own in zip(dtypes, values, strict=True))
    lines.append(f"typedef struct {{ int64_t itemsize; {fields} }} Routines;")
    lines.append(f"static const Routines *const ROUTINES[] = {{{', '.join(each)}}};")
    lines.append(f"static const recurrent_plan_Problem CELLS[] = {{{', '.join(map(_cell, _CELLS))}}};")
    return "\n".join(lines) + "\n", list(used)
