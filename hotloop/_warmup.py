"""`hotloop warmup`: all that can be compiled ahead of its use, on all cores."""

import concurrent.futures
import functools
import itertools
import multiprocessing
from collections.abc import Sequence

import numpy as np
from tqdm.auto import tqdm

from hotloop.kernels.core import disk_cache
from hotloop.kernels.cpu.conv.winograd import matrices
from hotloop.kernels.cpu.jit import compiler
from hotloop.kernels.cpu.jit.memory import Ptr
from hotloop.kernels.cpu.loss import reduction
from hotloop.kernels.cpu.recurrent import passes as recurrent_passes
from hotloop.kernels.cpu.runtime import builtin, threads
from hotloop.kernels.cpu.runtime.launcher import Kernel
from hotloop.kernels.formulas import standard_cells, updates
from hotloop.kernels.ops import loss

from . import _info

_MOST_PROCESSES = 8


@functools.cache
def _routines() -> dict[str, compiler.Routine]:
    """Those that are made on demand enter `ROUTINES` as they are asked for here."""
    made: list[object] = [(own.values, own.gradients) for own in (reduction.AS_GIVEN, *loss.element_losses())]
    made += [(own.dense, own.sparse) for own in vars(updates).values() if isinstance(own, updates.Rule)]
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
    return {name: own for name, own in compiler.ROUTINES.items() if own.is_stored}


def _compile(name: str, dtype: str) -> None:
    _routines()[name].object_file(np.dtype(dtype))


def _jobs(dtypes: Sequence[str]) -> dict[tuple[str, str], bool]:
    """Each routine and dtype, and whether the cache has it."""
    return {
        (name, dtype): disk_cache.read(own.cache_entry(np.dtype(dtype)) or "") is not None
        for name, own in _routines().items()
        for dtype in (dtypes if isinstance(own, Kernel) or Ptr in own.parameters else [builtin.ANY_DTYPE.name])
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
    print(
        f"compiled {len(missing)} of {len(jobs)} routines, for {' and '.join(dtypes)}, into {disk_cache.get_cache_dir()}"
    )
