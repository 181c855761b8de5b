"""`hotloop warmup`: all that can be compiled ahead of its use, on all cores."""

import concurrent.futures
import functools
import itertools
import multiprocessing
from collections.abc import Sequence

import numpy as np
from tqdm.auto import tqdm

from hotloop.kernels import cell_formulas, losses, time_loop, update_rules, weighting, winograd
from hotloop.kernels.cpu import builtin, cache, compiler, threads
from hotloop.kernels.cpu.launcher import Kernel
from hotloop.kernels.cpu.memory import Ptr

from . import _info

_MOST_PROCESSES = 8


@functools.cache
def _routines() -> dict[str, compiler.Routine]:
    """Those that are made on demand enter `ROUTINES` as they are asked for here."""
    made: list[object] = [(own.values, own.gradients) for own in (weighting.AS_GIVEN, *losses.element_losses())]
    made += [(own.dense, own.sparse) for own in vars(update_rules).values() if isinstance(own, update_rules.Rule)]
    cells = [
        cell(flag, "tanh", "sigmoid") for cell in (cell_formulas.lstm, cell_formulas.gru) for flag in (False, True)
    ]
    cells += [cell_formulas.rnn(False, name) for name in ("tanh", "relu")]
    made += itertools.starmap(time_loop.stage_routines, itertools.product(cells, (False, True)))
    for kind, m in itertools.product(range(3), range(2, 7)):
        made += [
            winograd.pass_routines(kind, m, 3, stride, shift)
            for stride, shift in ((1, 0), (2, 0), (2, 1))
            if m * stride < 10
        ]
    return {name: own for name, own in compiler.ROUTINES.items() if own.is_stored}


def _compile(name: str, dtype: str) -> None:
    _routines()[name].object_file(np.dtype(dtype))


def _jobs(dtypes: Sequence[str]) -> dict[tuple[str, str], bool]:
    """Each routine and dtype, and whether the cache has it."""
    return {
        (name, dtype): cache.read(own.symbol(np.dtype(dtype))) is not None
        for name, own in _routines().items()
        for dtype in (dtypes if isinstance(own, Kernel) or Ptr in own.parameters else [builtin.ANY_DTYPE.name])
    }


def run(dtypes: Sequence[str]) -> None:
    if not _info.cache_is_writable():
        raise OSError(f"the cache folder {cache.get_cache_dir()} cannot be written: set HOTLOOP_CACHE_DIR to another")
    count, context = min(threads.get_num_threads(), _MOST_PROCESSES), multiprocessing.get_context("spawn")
    pool = concurrent.futures.ProcessPoolExecutor(count, context, cache.set_cache_dir, (cache.get_cache_dir(),))
    try:
        jobs = pool.submit(_jobs, dtypes).result()  # this process may have routines that the new ones lack
        missing = [job for job, stored in jobs.items() if not stored]
        running = concurrent.futures.as_completed([pool.submit(_compile, *job) for job in missing])
        for done in tqdm(running, "compiling", len(missing), unit="routine", mininterval=1, disable=not missing):
            done.result()
    finally:
        pool.shutdown(cancel_futures=True)
    print(f"compiled {len(missing)} of {len(jobs)} routines, for {' and '.join(dtypes)}, into {cache.get_cache_dir()}")
