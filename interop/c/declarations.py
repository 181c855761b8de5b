"""`kernels.h`: the kernels' structs, constants and routines, as the C files of this folder name them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hotloop.kernels.core import geometry, problems
from hotloop.kernels.core.checks import DType
from hotloop.kernels.cpu import sparse as cpu_sparse
from hotloop.kernels.cpu import tuning, update
from hotloop.kernels.cpu.conv import select
from hotloop.kernels.cpu.conv.depthwise import data as depthwise_data
from hotloop.kernels.cpu.conv.depthwise import weights as depthwise_weights
from hotloop.kernels.cpu.conv.direct import data as direct_data
from hotloop.kernels.cpu.conv.direct import weights as direct_weights
from hotloop.kernels.cpu.conv.winograd import data as winograd_data
from hotloop.kernels.cpu.conv.winograd import matrices, screening, sequence_plan, sequences
from hotloop.kernels.cpu.conv.winograd import weights as winograd_weights
from hotloop.kernels.cpu.conv.winograd.choice import most_outputs, possible_tilings
from hotloop.kernels.cpu.gemm import blocked, microkernel, thin
from hotloop.kernels.cpu.jit import target
from hotloop.kernels.cpu.jit.compiler import ANY_DTYPE, Routine, c_name
from hotloop.kernels.cpu.jit.memory import Struct
from hotloop.kernels.cpu.loss import elements
from hotloop.kernels.cpu.recurrent import backward as recurrent_backward
from hotloop.kernels.cpu.recurrent import forward as recurrent_forward
from hotloop.kernels.cpu.recurrent import parts as recurrent_parts
from hotloop.kernels.cpu.recurrent import passes as recurrent_passes
from hotloop.kernels.cpu.recurrent import plan as recurrent_plan
from hotloop.kernels.cpu.recurrent import unpacked
from hotloop.kernels.cpu.runtime import launcher, threads
from hotloop.kernels.formulas import updates
from hotloop.kernels.ops import loss

from .. import recurrence

_CELLS = "lstm", "gru"
_STRUCTS = (
    select.Choice,
    recurrent_plan.Forward,
    recurrent_plan.Backward,
    recurrent_parts.Code,
)
_CONSTANTS = {
    **{name: getattr(tuning, name) for name in ("ITEMS", "ITEM_WORK", "LINE_BYTES", "STREAM_BYTES", "THREAD_WORK")},
    **{name: getattr(problems, name) for name in ("FORWARD", "BACKWARD_DATA", "BACKWARD_WEIGHTS", "LARGEST_SIZE")},
    **{name: getattr(select, name) for name in ("AUTO", "NEVER_WINOGRAD")},
    **{name: getattr(select, name) for name in ("REFUSED", "DIRECT", "DEPTHWISE", "WINOGRAD", "GEMM")},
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
    "CHOOSE_CONV": select.choose,
    "PLAN_BACKWARD": recurrent_plan.plan_backward,
    "PLAN_FORWARD": recurrent_plan.plan_forward,
    "RUN_JOB": launcher.RUN,
    "SCATTER_BYTES": Routine(cpu_sparse.shared_bytes),
    "WORKER": launcher.POOL_WORKER,
}


def _transforms(kind: int, dtype: DType) -> list[Any]:
    """Winograd's three routines by [m - 1][taps - 1][stride - 1][shift], with None for those that no plan uses."""
    strides = geometry.WINOGRAD_STRIDE
    most_taps = max(taps for _, taps in sequence_plan.SEQUENCE_TILINGS)
    table = np.full((most_outputs(8), most_taps, strides, strides, 3), None)
    in_1d = [(m, taps, 1, 0) for m, taps in sequence_plan.SEQUENCE_TILINGS if kind == problems.FORWARD]
    for m, taps, stride, shift in possible_tilings(kind, dtype.itemsize) + in_1d:
        table[m - 1, taps - 1, stride - 1, shift] = matrices.pass_routines(kind, m, taps, stride, shift)
    return table.tolist()


def _table(dtype: DType) -> dict[str, Any]:
    """The fields of the struct `Routines`: routines, and lists of them."""
    huber: Any = loss.choose("huber", {}).kind
    return {
        "direct": [direct_data.convolve, direct_weights.weight_gradient],
        "depthwise": [depthwise_data.convolve, depthwise_weights.weight_gradient],
        "winograd": [winograd_data.convolve, winograd_weights.weight_gradient],
        "winograd_1d": sequences.convolve,
        "gemm": blocked.matmul,
        "screening": screening.screen,
        "transforms": [_transforms(kind, dtype) for kind in range(3)],
        "tile_microkernel": microkernel.tile_microkernel,
        "row_microkernel": microkernel.row_microkernel,
        "thin_microkernel": thin.thin_microkernel,
        "time_loop": [recurrent_forward.forward, recurrent_backward.backward],
        "unpacked_gemm": [unpacked.multiply_transposed, unpacked.multiply],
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
    """The C type of a field. A struct's definition is added to `defined`, after those of its parts."""
    if kind is int:
        return "int64_t"
    if not (isinstance(kind, type) and issubclass(kind, Struct)):
        return "void *"
    name = c_name(kind)
    fields = " ".join(f"{_c_type(part, defined)} {field};" for field, part in kind.__annotations__.items())
    defined.setdefault(name, f"typedef struct {{ {fields} }} {name};")
    return name


def _cell(name: str) -> str:
    problem = recurrent_passes.cell_problem(recurrence.program(name))
    fields = (field for field, kind in type(problem).__annotations__.items() if kind is int)
    return "{" + ", ".join(f".{field} = {getattr(problem, field)}" for field in fields) + "}"


def _lengths(entry: Any) -> str:
    return f"[{len(entry)}]{_lengths(entry[0])}" if isinstance(entry, list) else ""


def header(dtypes: Sequence[DType]) -> tuple[str, list[tuple[Routine, DType]]]:
    """The text of `kernels.h`, and the routines that it names."""
    structs: dict[str, str] = {}
    used: dict[tuple[Routine, DType], None] = {}
    lines = [f"#define {name} {value}" for name, value in _CONSTANTS.items()] + ["typedef void (*Code)(void);"]

    def value(entry: Any, dtype: DType) -> str:
        if isinstance(entry, list):
            return "{" + ", ".join(value(part, dtype) for part in entry) + "}"
        if entry is None:
            return "0"
        used[entry, dtype] = None
        return entry.symbol(dtype)

    for kind in _STRUCTS:
        _c_type(kind, structs)
    lines += structs.values()
    for name in "adam", "proximal":
        lines.append(f"typedef struct {{ double {', '.join(getattr(updates, name).names)}; }} {name}_Factors;")
    tables = {dtype: _table(dtype) for dtype in dtypes}
    values = [", ".join(value(entry, dtype) for entry in table.values()) for dtype, table in tables.items()]
    lines += [f"void {routine.symbol(dtype)}(void);" for routine, dtype in used]
    for name, routine in _CALLED.items():
        parameters = ", ".join("int64_t" if kind is int else "void *" for kind in routine.parameters)
        symbol = value(routine, ANY_DTYPE)
        lines += (
            f"{'void' if routine.result is None else 'int64_t'} {symbol}({parameters});",
            f"#define {name} {symbol}",
        )
    fields = " ".join(f"Code {name}{_lengths(entry)};" for name, entry in tables[dtypes[0]].items())
    each = (f"&(const Routines){{{dtype.itemsize}, {entries}}}" for dtype, entries in zip(dtypes, values, strict=True))
    lines.append(f"typedef struct {{ int64_t itemsize; {fields} }} Routines;")
    lines.append(f"static const Routines *const ROUTINES[] = {{{', '.join(each)}}};")
    lines.append(f"static const recurrent_plan_Problem CELLS[] = {{{', '.join(map(_cell, _CELLS))}}};")
    return "\n".join(lines) + "\n", list(used)
