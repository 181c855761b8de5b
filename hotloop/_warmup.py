"""`hotloop warmup`: compiling, on several cores, all that can be compiled before its first use."""

import concurrent.futures
import functools
import itertools
import multiprocessing
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from hotloop.kernels.core import disk_cache
from hotloop.kernels.core.problems import FORWARD
from hotloop.kernels.cpu import elementwise, epilogue, update
from hotloop.kernels.cpu.conv.winograd import matrices, sequence_plan
from hotloop.kernels.cpu.jit import compiler
from hotloop.kernels.cpu.jit.memory import Ptr
from hotloop.kernels.cpu.loss import elements
from hotloop.kernels.cpu.recurrent import passes as recurrent_passes
from hotloop.kernels.cpu.runtime import threads
from hotloop.kernels.cpu.runtime.launcher import Kernel
from hotloop.kernels.cpu.sweeps.routines import sweep_routine
from hotloop.kernels.formulas import activations, losses, norms, rows, standard_cells, updates
from hotloop.kernels.formulas.epilogue import formula_source
from hotloop.kernels.ops.batch_norm import channel_scale, normalised

from . import _info

_MOST_PROCESSES = 8


@functools.cache
def _routines() -> dict[str, compiler.Routine]:
    """All routines, by name. Those that are made on demand enter `ROUTINES` as they are requested here."""
    formulas = losses.AS_GIVEN, *losses.FORMULAS.values()
    each_element = [loss for loss in formulas if isinstance(loss, losses.ElementLoss)]
    rules = [rule for rule in vars(updates).values() if isinstance(rule, updates.Rule)]
    made: list[object] = [(elements.value_routine(loss), elements.gradient_routine(loss)) for loss in each_element]
    made += [(update.dense_routine(rule), update.sparse_routine(rule)) for rule in rules]
    for named in activations.NAMED.values():
        made += epilogue.formula_routine(named.source, 0), elementwise.map_routine(named.source, 1, 0, 1)
        made += [elementwise.map_routine(source, 2, 0, 1) for source in named.gradient_sources]
    relu = activations.NAMED["relu"].value
    formula: Any
    for formula in normalised, lambda *values: relu(normalised(*values)):  # a network's batch norm at inference
        made.append(epilogue.formula_routine(formula_source(formula, 3), 3))
    for formula, count in (channel_scale, 3), (operator.mul, 2), (normalised, 4):
        made.append(elementwise.map_routine(formula_source(formula, count - 1), count, 0, 1))
    standard = [rows.traced(formula, None) for formula in (norms.standard_norm, norms.standard_norm_backward)]
    programs = [*standard, rows.traced(norms.rms_norm, None), rows.traced(norms.rms_norm_backward, None)]
    programs += map(rows.traced, (norms.softmax, norms.softmax_backward))
    programs += itertools.starmap(
        rows.traced, itertools.product((losses.cross_entropy, losses.class_cross_entropy), (False, True))
    )
    made += [sweep_routine(program, rows.COLUMNS) for program in programs]
    for fused in None, activations.NAMED["relu"]:
        standard += [rows.traced(norms.batch_norm, fused, measure) for measure in (False, True)]
        standard.append(rows.traced(norms.batch_norm_backward, fused, True, True))
    made += itertools.starmap(sweep_routine, itertools.product(standard, (rows.POSITIONS, rows.GROUPS)))
    cells = [
        cell(flag, "tanh", "sigmoid") for cell in (standard_cells.lstm, standard_cells.gru) for flag in (False, True)
    ]
    cells += [standard_cells.rnn(False, name) for name in ("tanh", "relu")]
    made += itertools.starmap(recurrent_passes.stage_routines, itertools.product(cells, (False, True)))
    for kind, m in itertools.product(range(3), range(2, 7)):
        made += [
            matrices.pass_routines(kind, m, 3, stride, shift)
            for stride, shift in ((1, 0), (2, 0), (2, 1))
            if m * stride < 10
        ]
    made += [matrices.pass_routines(FORWARD, m, taps, 1, 0) for m, taps in sequence_plan.SEQUENCE_TILINGS]
    return {name: routine for name, routine in compiler.ROUTINES.items() if routine.is_stored}


def _compile(name: str, dtype: str) -> None:
    _routines()[name].object_file(np.dtype(dtype))


def _jobs(dtypes: Sequence[str]) -> dict[tuple[str, str], bool]:
    """Each routine and dtype, and whether the cache has it."""
    return {
        (name, dtype): disk_cache.read(routine.cache_entry(np.dtype(dtype)) or "") is not None
        for name, routine in _routines().items()
        for dtype in (dtypes if isinstance(routine, Kernel) or Ptr in routine.parameters else [compiler.ANY_DTYPE.name])
    }


def run(dtypes: Sequence[str]) -> None:
    if not _info.cache_is_writable():
        raise OSError(
            f"the cache folder {disk_cache.get_cache_dir()} cannot be written: set HOTLOOP_CACHE_DIR to another"
        )
    count, context = min(threads.get_num_threads(), _MOST_PROCESSES), multiprocessing.get_context("spawn")
    pool = concurrent.futures.ProcessPoolExecutor(
        count, context, disk_cache.set_cache_dir, (disk_cache.get_cache_dir(),)
    )
    try:
        jobs = pool.submit(_jobs, dtypes).result()  # this process may have routines that the new ones lack
        missing = [job for job, stored in jobs.items() if not stored]
        running = concurrent.futures.as_completed([pool.submit(_compile, *job) for job in missing])
        for done in tqdm(running, "compiling", len(missing), unit="routine", mininterval=1, disable=not missing):
            done.result()
    finally:
        pool.shutdown(cancel_futures=True)
    folder = disk_cache.get_cache_dir()
    print(f"compiled {len(missing)} of {len(jobs)} routines, for {' and '.join(dtypes)}, into {folder}")
