"""Timing a race: the contenders' results are compared, and then they take turns."""

import math
import time
from collections.abc import Mapping
from typing import NamedTuple

from hotloop.kernels.core import checks

from . import limits
from .comparing import Contender, compare

_SPINNING = frozenset(["numpy", "onnxruntime", "openvino"])  # their threads keep the cores busy long after a call
_TURN, _LEAST_TURNS = 0.03, 3  # the seconds of a turn, and the fewest turns


class Result(NamedTuple):
    """The outcome of a race. It prints as one line."""

    seconds: dict[str, float]  # each contender's best time; the other fields describe the first contender
    rate: float | None  # operations or bytes, in a second
    unit: str | None  # "FLOP/s" or "B/s"
    share: float | None  # the rate over this machine's limit

    @property
    def peer(self) -> str | None:
        """The name of the fastest contender after the first."""
        return min(list(self.seconds)[1:], key=self.seconds.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time divided by the first contender's."""
        return None if self.peer is None else self.seconds[self.peer] / next(iter(self.seconds.values()))

    def __str__(self) -> str:
        name, seconds = next(iter(self.seconds.items()))
        parts = [f"{name}: {seconds * 1e3:.3g} ms"]
        if self.rate is not None:
            parts.append(f"{self.rate / 1e9:.3g} G{self.unit}, {self.share:.0%} of the limit")
        return ", ".join(parts + [f"{self.ratio or 0:.2f}x the speed of {self.peer}"] * (self.peer is not None))


def best_times(contenders: Mapping[str, Contender], seconds: float) -> dict[str, float]:
    best, turns, end = dict.fromkeys(contenders, math.inf), 0, time.perf_counter() + seconds
    while turns < _LEAST_TURNS or time.perf_counter() < end:
        for name, run in contenders.items():
            time.sleep(0.02 if _SPINNING.isdisjoint(contenders) else 0.15)  # until the last one's threads are asleep
            calls, until = 0, time.perf_counter() + _TURN
            while (start := time.perf_counter()) < until or calls < 2:
                run()
                best[name], calls = min(best[name], time.perf_counter() - start), calls + 1
        turns += 1
    return best


def rated(seconds: dict[str, float], flops: float, moved: float, dtype: str) -> Result:
    """The result for these times, rated against whichever of the machine's two limits it comes nearer to."""
    best, found = next(iter(seconds.values())), []
    if flops:
        found.append(Result(seconds, flops / best, "FLOP/s", flops / best / limits.peak_flops(dtype)))
    if moved:
        found.append(Result(seconds, moved / best, "B/s", moved / best / limits.peak_bandwidth()))
    return max(found, key=lambda result: result.share or 0, default=Result(seconds, None, None, None))


def race(
    contenders: Mapping[str, Contender],
    *,
    flops: float = 0,
    moved: float = 0,
    dtype: str = "float32",
    seconds: float = 1.0,
    tolerance: float | None = None,
    zero: float | None = None,
) -> Result:
    """Check that some functions give the same arrays, and time them. The first is yours, and the others are its peers.

    For a rate, give a call's operations as `flops`, or the bytes that it must read and write as `moved`.

    A function may return arrays, tensors and numbers, also within sequences and dicts. None is left out. Two results
    may differ by `tolerance` times the peer's largest magnitude, which is 2e-4 for float32 unless it is given.

    Small results that differ pass only if both are what rounding leaves of a zero, which shows when the functions are
    run again, on another thread, with the CPU rounding up and down. With `zero`, they pass if both are at most that.
    """
    if not isinstance(contenders, Mapping) or not contenders or not all(map(callable, contenders.values())):
        raise TypeError(f"contenders must be a dict of functions without arguments, by name; got {contenders!r}")
    flops, moved = checks.number("flops", flops, 0), checks.number("moved", moved, 0)
    seconds, dtype = checks.number("seconds", seconds, 0), checks.choice("dtype", dtype, limits.DTYPES)
    given = {"tolerance": tolerance, "zero": zero}
    compare(contenders, **{name: checks.number(name, value, 0) for name, value in given.items() if value is not None})
    return rated(best_times(contenders, seconds), flops, moved, dtype)
