"""Noticing that other processes need our cores, and choosing how many threads to use meanwhile.

A launch ends when all its threads have. If one of them must wait for a core, the others spin for a whole time slice of
the scheduler, which is longer than most kernels run. So two processes that each use all cores do far less together than
one alone, and both gain by using fewer threads. Results do not depend on the number.

The evidence is Linux's own accounting, and never the speed of a kernel. The count falls only if other processes have
used our cores *and* our threads have waited for them. So it does not fall for time that a hypervisor takes away, for
this process's other thread pools, or for a background job of low priority; nor where the accounting is missing.
"""

import contextlib
import math
import os
import time
from typing import NamedTuple

from .openmp import SpinLimiter

# The time between two readings. Linux counts in hundredths of a second, and a reading costs more with more cores.
_WINDOW_SECONDS = 0.05 * max((os.cpu_count() or 1) / 16, 1)
_CALM_PREEMPTIONS = 10  # in a second. A process that is preempted less often than this has its cores to itself
_HARMFUL_CORES = 0.4  # a busy thread that shares a core with one of ours takes 0.5
_NEGLIGIBLE_CORES = 0.3
_CROWDED_WINDOWS = 2  # in a row before the count falls, so that a short burst changes nothing
_RETRY_WINDOWS = 200  # after which more threads are tried, in case the others would give way to them


class Load(NamedTuple):
    """The load on our cores, averaged over one window of time."""

    cores: int  # how many this process may run on
    others: float  # how many of them other processes have kept busy
    waiting: float  # how many of this process's threads were ready to run, but had no core


class Reading(NamedTuple):
    """The operating system's counters at one moment, in seconds."""

    clock: float
    cores: frozenset[int]
    others: float  # the time that other processes have spent on these cores
    waited: dict[str, float]  # the time that each of our threads has waited for a core, by its id

    def load_since(self, earlier: "Reading") -> Load:
        seconds = self.clock - earlier.clock
        others = self.others - earlier.others if self.cores == earlier.cores else 0
        waited = sum(total - earlier.waited.get(thread, 0) for thread, total in self.waited.items())
        return Load(len(self.cores), max(others, 0) / seconds, waited / seconds)


def read_counters(cores: frozenset[int], proc: str = "/proc") -> Reading:
    """Read Linux's counters for these cores. Those that cannot be read count as zero."""
    names, ticks, waited = {b"cpu%d" % core for core in cores}, 0, {}
    clock, our_time = time.monotonic(), time.process_time()
    with contextlib.suppress(OSError, ValueError):
        with open(f"{proc}/stat", "rb") as file:
            for line in file:
                if not line.startswith(b"cpu"):
                    break
                name, user, nice, system, _ = line.split(None, 4)
                if name in names:
                    ticks += int(user) + int(nice) + int(system)
        for thread in os.listdir(f"{proc}/self/task"):
            with contextlib.suppress(OSError), open(f"{proc}/self/task/{thread}/schedstat", "rb", 0) as counters:
                _, nanoseconds, _ = counters.read().split()
                waited[thread] = int(nanoseconds) / 1e9
    return Reading(clock, cores, ticks / os.sysconf("SC_CLK_TCK") - our_time, waited)


class Policy:
    """Derives a `limit` on the threads from each window's load. The limit is None while there is no contention."""

    def __init__(self) -> None:
        self.limit: int | None = None
        self._crowded_windows = self._limited_windows = 0

    def update(self, wanted: int, load: Load) -> None:
        """Take in one window's load. `wanted` is the number of threads that the process would use if it were alone."""
        count, free = min(wanted, self.limit or wanted), load.cores - load.others
        crowded = count - free > _HARMFUL_CORES and load.waiting > _HARMFUL_CORES
        self._crowded_windows = self._crowded_windows + 1 if crowded else 0
        self._limited_windows = 0 if self.limit is None else self._limited_windows + 1
        if self._crowded_windows >= _CROWDED_WINDOWS:
            count, self._limited_windows = max(math.floor(free + _NEGLIGIBLE_CORES), 1), 0
        elif self._limited_windows >= _RETRY_WINDOWS:
            count, self._limited_windows = 2 * count, 0
            self._crowded_windows = _CROWDED_WINDOWS - 1  # one crowded window ends the trial
        else:
            # Idle cores are divided in proportion, or several processes would each take them all at once.
            share = min(load.cores * count / (count + load.others), free)
            count = max(count, math.floor(share + _NEGLIGIBLE_CORES))
        # More threads than cores can only have been asked for on purpose.
        self.limit = count if count < wanted <= load.cores else None


class Monitor:
    """Applies the `Policy` to this process. Launches make it look at the load, at most once in a window."""

    def __init__(self) -> None:
        self._policy, self._spin_limiter = Policy(), SpinLimiter()
        self._reading: Reading | None = None
        self._preemptions, self._looked_at = 0, time.monotonic()
        self._next_look = self._looked_at if hasattr(os, "sched_getaffinity") else math.inf

    def allowed(self, wanted: int) -> int:
        """How many of `wanted` threads a launch should use at this moment."""
        if (now := time.monotonic()) > self._next_look:
            self._next_look = now + _WINDOW_SECONDS  # first, so that other Python threads do not look as well
            self._look(wanted, now)
        limit = self._policy.limit
        return wanted if limit is None else min(wanted, limit)

    def _look(self, wanted: int, now: float) -> None:
        import resource  # which Windows lacks

        preemptions = resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw
        calm = preemptions - self._preemptions <= _CALM_PREEMPTIONS * (now - self._looked_at)
        self._preemptions, self._looked_at = preemptions, now
        if calm and self._policy.limit is None:
            self._policy, self._reading = Policy(), None
            return
        earlier, reading = self._reading, read_counters(frozenset(os.sched_getaffinity(0)))
        self._reading, self._next_look = reading, reading.clock + _WINDOW_SECONDS
        if earlier is not None and reading.clock > earlier.clock:
            self._policy.update(wanted, reading.load_since(earlier))
            # With no further launch, nothing would lift the limit on spinning. So it also runs out by itself.
            self._spin_limiter.limit_until(0 if self._policy.limit is None else now + 40 * _WINDOW_SECONDS)
