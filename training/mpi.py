"""Data parallelism: each rank takes a shard of every batch, and all make the same update from the summed gradients."""

import contextlib
import functools
import itertools
import math
import numbers
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from typing import Any

import numpy as np

from hotloop import kernels
from hotloop.kernels.core.checks import Array
from hotloop.kernels.cpu.runtime import threads
from hotloop.kernels.ops import sums
from hotloop.layers.core import context
from hotloop.layers.core.trainable import Slot
from hotloop.layers.embedding import Embedding
from hotloop.layers.networks.network import Network
from hotloop.optim import Optimizer
from hotloop.optim.binding import filled_like

from .communicator import Communicator
from .interrupts import IN_PASS, InterruptGuard
from .update import contiguous_spans

_MOST_ELEMENTS = 1 << 28  # in one message: MPI counts in 32 bits


def _messages(vector: Array) -> Iterator[Array]:
    return (vector[start : start + _MOST_ELEMENTS] for start in range(0, vector.size, _MOST_ELEMENTS))


def _abort(comm: Any = None) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(0.5)  # mpiexec drops the output that it has not yet forwarded
    if comm is None:
        signal.raise_signal(signal.SIGTERM)  # of a process that has not joined, MPICH notices a signal but no status
    else:
        comm.Abort(1)


def abort_after_failure() -> None:
    """End the job if this process is exiting with an exception, as the other ranks would wait for it for ever."""
    if not hasattr(sys, "last_value") or hasattr(sys, "ps1"):
        return
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized():
        if os.environ.get("PMI_SIZE", "1") != "1":
            _abort()
    elif not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1:
        _abort(mpi.COMM_WORLD)


def communicator_for(comm: Any) -> Communicator:
    """The communicator for the argument `comm`, which is None, "world", or a communicator of mpi4py's."""
    if comm is None:
        return Communicator()
    if not (hasattr(comm, "Allreduce") or (isinstance(comm, str) and comm == "world")):
        raise TypeError(f"comm must be 'world' or an mpi4py communicator, got {comm!r}")
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            f"comm needs mpi4py and an MPI library: pip install 'hotloop[mpi]' mpich. Importing it failed: {error}"
        ) from error
    comm = MPI.COMM_WORLD if isinstance(comm, str) else comm
    return Communicator() if comm.size == 1 else MpiCommunicator(MPI, comm)


class MpiCommunicator(Communicator):
    """The communicator of several ranks. Its base class describes the methods."""

    def __init__(self, mpi: Any, comm: Any) -> None:
        self._mpi, self._comm, self.rank, self.size = mpi, comm, comm.rank, comm.size
        self._raised_on_all = False  # whether all ranks have raised the exception that is on its way
        self._working, self._workers = [True] * self.size, comm  # which ranks have rows, and their communicator

    def _sum_in_place(self, array: Array) -> Array:
        for part in _messages(array.reshape(-1, copy=False)):
            self._comm.Allreduce(self._mpi.IN_PLACE, part)
        return array

    def _broadcast_in_place(self, array: Array) -> None:
        for part in _messages(array.ravel("K")):
            self._comm.Bcast(part)

    def broadcast(self, value: Any) -> Any:
        return self._comm.bcast(value)

    def allgather(self, value: Any) -> list[Any]:
        return self._comm.allgather(value)

    def allgather_count(self, count: int) -> list[int]:
        counts = np.zeros(self.size, np.int64)
        counts[self.rank] = count
        return self._sum_in_place(counts).tolist()

    def allreduce(self, values: list[float]) -> list[float]:
        return self._sum_in_place(np.array(values, float)).tolist()

    # Starting and ending.

    @contextlib.contextmanager
    def checking_arguments(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.allgather(f"{type(error).__name__}: {error}")
            raise
        for rank, message in enumerate(self.allgather(None)):
            if message is not None:
                raise RuntimeError(f"rank {rank} has refused its arguments with {message}")

    def check_same(self, **options: Any) -> None:
        first, *others = self.allgather(options)
        for rank, theirs in enumerate(others, 1):
            if odd := [name for name in first if theirs.get(name) != first[name]]:
                raise ValueError(
                    f"{odd[0]} must be the same on all ranks, got {first[odd[0]]} on rank 0 and {theirs.get(odd[0])} "
                    f"on rank {rank}"
                )

    def _threads(self) -> int:
        """This rank's number of threads. It shares its cores with the ranks of its host that may run on any of them."""
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
        host = self._comm.Split_type(self._mpi.COMM_TYPE_SHARED)
        others, place = host.allgather(cores), host.rank
        host.Free()
        sharing = [rank for rank, theirs in enumerate(others) if theirs & cores]
        each, more = divmod(min(len(cores), threads.quota() * len(sharing) // len(others)), len(sharing))
        return max(each + (sharing.index(place) < more), 1)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        before = threads.get_num_threads()
        try:
            threads.set_num_threads(min(before, self._threads()))
            yield
        except BaseException:
            if not self._raised_on_all:
                print(f"rank {self.rank} has failed:\n{traceback.format_exc()}", file=sys.stderr)
                _abort(self._comm)
            raise
        finally:
            threads.set_num_threads(before)
        self._regroup([True] * self.size)

    def synchronise(self, net: Network, opt: Optimizer | None) -> None:
        self._broadcast_in_place(net.params())
        net._rng.bit_generator.state, net._clock = self.broadcast((net._rng.bit_generator.state, net._clock))
        if opt is None:
            return
        params = opt.parameters()
        states = [
            {k: v if isinstance(v, numbers.Real) else None for k, v in opt.state.get(p, {}).items()} for p in params
        ]
        rates = [group["lr"] if isinstance(group["lr"], float | int) else None for group in opt.param_groups]
        opt.iteration, opt.epoch, states, rates = self.broadcast((opt.iteration, opt.epoch, states, rates))
        for group, rate in zip(opt.param_groups, rates, strict=True):
            group["lr"] = group["lr"] if rate is None else rate
        for param, state in zip(params, states, strict=True):
            for key in [key for key, number in state.items() if number is None]:  # the arrays
                state[key] = filled_like(param.data, 0)
                if self.rank == 0:
                    state[key][...] = opt.state[param][key]
                self._broadcast_in_place(state[key])
            if self.rank:
                opt.state.pop(param, None)
                opt.state.update({param: state} if state else {})

    def check_synchronised(self, net: Network) -> None:
        first, *others = self.allgather(sums.total(net.params(), "squares"))
        for rank, squares in enumerate(others, 1):  # hosts of two kinds may differ by rounding
            if math.isfinite(first) and not math.isclose(squares, first, rel_tol=1e-5):
                self._raised_on_all = True
                raise RuntimeError(
                    f"the parameters of rank {rank} have drifted from those of rank 0: a callback that changes the "
                    "network or the optimiser must do the same on all ranks"
                )

    def should_stop(self, net: Network, guard: InterruptGuard) -> bool:
        stop, interrupted = self.allreduce([net.stop_training, guard.pending])
        guard.stage = IN_PASS  # at all times, so that all ranks are interrupted after the same step
        if interrupted:
            self._raised_on_all, guard.pending = True, False
            raise KeyboardInterrupt
        net.stop_training = bool(stop)
        return net.stop_training

    # A step.

    def _regroup(self, working: list[bool]) -> None:
        """Make a communicator of the ranks that have rows, so that the others need not follow their pass."""
        if working == self._working:
            return
        if self._workers is not self._comm:
            self._workers.Free()
        self._workers = self._comm if all(working) else self._comm.Split(int(working[self.rank]), self.rank)
        self._working = working

    def sharing_batch(self, rows: int) -> contextlib.AbstractContextManager[None]:
        self._regroup([count > 0 for count in self.allgather_count(rows)])
        workers = self._workers
        return context.among(context.Peers(workers.rank, workers.allgather) if rows and workers.size > 1 else None)

    def _sum_rows(self, slot: Slot) -> None:
        """Add up the ranks' gradients of an embedding table. Only the rows that some rank has touched are sent."""
        assert slot.rows is not None
        slot.rows = functools.reduce(np.union1d, self.allgather(np.unique(slot.rows)))
        slot.grad[slot.rows] = self._sum_in_place(kernels.embedding(slot.grad, slot.rows))

    def sum_gradients(self, net: Network, rows: int, total: int, values: list[float]) -> list[float]:
        tables = [unit._slots["W"] for unit in net._units() if isinstance(unit, Embedding) and not unit.frozen]
        learned = [slot for slot in net._slots.values() if slot.parameter is not None]
        if not rows:
            for slot in net._slots.values():
                if slot in tables and not slot.exposed:
                    slot.grad[[] if slot.rows is None else slot.rows] = 0
                elif not slot.frozen:
                    slot.flat_grad.fill(0)
        for slot in tables:
            slot.rows = slot.rows if rows and slot.rows is not None else np.zeros(0, np.int64)
        statistics = [s for s in net._slots.values() if s.spec.statistic and not s.frozen]
        parts: list[Any] = [values, [not rows], [bool(rows) and param.grad is not None for param in net.parameters()]]
        parts += [slot.flat_grad * np.float64(1 if slot.spec.summed else rows) for slot in statistics]
        joined = self._sum_in_place(np.concatenate(parts, dtype=float))
        totals, (idle,), reached, *statistic_sums = np.split(joined, np.cumsum([len(part) for part in parts[:-1]]))
        for slot, summed in zip(statistics, statistic_sums, strict=True):
            slot.flat_grad[...] = summed / (1 if slot.spec.summed else total)
        for slot, param, anywhere in zip(learned, net.parameters(), reached, strict=True):
            param.grad = slot.grad if anywhere else None
        for span in contiguous_spans([slot for slot in itertools.compress(learned, reached) if slot not in tables]):
            self._sum_in_place(net._gradients[span])
        for slot in tables:
            self._sum_rows(slot)
        if idle:  # those ranks have drawn no noise
            rng = net._rng.bit_generator
            rng.state = self._comm.bcast(rng.state, next(r for r, n in enumerate(self.allgather_count(rows)) if n))
        return totals.tolist()
