"""Whether the contenders of a race give the same results."""

import ctypes
import functools
import platform
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

Contender = Callable[[], Any]  # gives an array, a number or None; or sequences and dicts of those

# For each dtype, the difference that is allowed, as a share of a result's largest magnitude. 16-bit peers round after
# each step, so they need several ulp.
_TOLERANCES = {"float64": 1e-10, "float32": 2e-4, "float16": 4e-3, "bfloat16": 3e-2}
# Rounding noise is below this share of the largest value in any array, or of 1. A larger result that depends on the
# direction of rounding comes from a step, such as `floor`.
_MOST_NOISE = 1e-2
_SLACK = 4  # noise may be this many times the spread that rounding shows
# C's FE_TONEAREST, and FE_UPWARD and FE_DOWNWARD in either order.
_DIRECTIONS = (0, 1 << 22, 2 << 22) if platform.machine() in ("aarch64", "arm64") else (0, 1 << 10, 2 << 10)


class _Part(NamedTuple):
    """One array among a contender's results."""

    keys: tuple[Any, ...]  # of the dicts that hold it
    values: np.ndarray[Any, Any]
    dtype: str


def _parts(results: Any, keys: tuple[Any, ...] = ()) -> Iterator[_Part]:
    if isinstance(results, Mapping):
        for key in sorted(results, key=str):
            yield from _parts(results[key], (*keys, key))
    elif isinstance(results, tuple | list):
        for entry in results:
            yield from _parts(entry, keys)
    elif hasattr(results, "detach"):  # a tensor, whose bfloat16 NumPy cannot read
        yield _Part(keys, results.detach().cpu().double().numpy().copy(), str(results.dtype).removeprefix("torch."))
    elif results is not None:
        yield _Part(keys, np.array(array := np.asarray(results), np.float64), array.dtype.name)


def _largest(values: np.ndarray[Any, Any]) -> float:
    return np.abs(values).max(initial=0, where=np.isfinite(values))


def _error(a: np.ndarray[Any, Any], b: np.ndarray[Any, Any]) -> float:
    """The largest difference. An infinity or a NaN agrees with the same in the same place."""
    differ = (a != b) & ~(np.isnan(a) & np.isnan(b))
    return np.abs(a[differ] - b[differ]).max(initial=0)


def _rounded(run: Contender, direction: int) -> list[_Part]:
    """A contender's results when the CPU rounds in this direction, or none if it does not run so.

    The direction belongs to a thread, and passes to those that it starts. So this takes a new one, whose OpenMP team
    ends with it.
    """

    def results() -> list[_Part]:
        ctypes.CDLL(None).fesetround(direction)
        return list(_parts(run()))

    with ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(results)
    return [] if outcome.exception() else outcome.result()


class _Results:
    """What a contender returns, and how much of that is due to rounding."""

    def __init__(self, run: Contender) -> None:
        self._run, self.parts = run, list(_parts(run()))

    @functools.cached_property
    def spreads(self) -> list[float]:
        """How far each part moves with the direction of rounding; 0 for one that changes in any case."""
        runs = [_rounded(self._run, direction) for direction in _DIRECTIONS]
        if any([part.values.shape for part in run] != [part.values.shape for part in self.parts] for run in runs):
            return [0.0] * len(self.parts)
        with np.errstate(invalid="ignore"):  # between infinities
            return [
                _largest(np.ptp([again.values, up.values, down.values], axis=0))
                if _error(part.values, again.values) == 0
                else 0.0
                for part, again, up, down in zip(self.parts, *runs, strict=True)
            ]


def _are_noise(sides: tuple[_Results, _Results], number: int, zero: float | None) -> bool:
    """Whether a part is, on both sides, what rounding leaves of a zero.

    Its values cannot tell that, but the direction of rounding can: a small result keeps its leading digits, and noise
    moves by as much as its size. A side that does not move at all, as JAX's never does, is held to the other's spread.
    """
    sizes = [np.abs(side.parts[number].values).max() for side in sides]
    if zero is not None:
        return all(size <= zero for size in sizes)
    # A single number, such as a summed loss, says nothing about the size of the arrays beside it.
    overall = max([1.0, *(_largest(part.values) for part in sides[1].parts if part.values.size > 1)])
    if not all(size <= _MOST_NOISE * overall for size in sizes):
        return False
    spreads = [side.spreads[number] for side in sides]
    return all(size <= _SLACK * (spread or max(spreads)) for size, spread in zip(sizes, spreads, strict=True))


def compare(contenders: Mapping[str, Contender], tolerance: float | None = None, zero: float | None = None) -> None:
    """Check that the first contender's results equal the others'. See `race` for the limits.

    Each is run once, and three more times if small results differ and `zero` is None.
    """
    (name, ours), *others = ((name, _Results(run)) for name, run in contenders.items())
    for peer, theirs in others:
        message = f"{name} and {peer} must give the same results"
        for what, describe in ("shapes", lambda part: part.values.shape), ("keys", lambda part: part.keys):
            if (got := [*map(describe, ours.parts)]) != (expected := [*map(describe, theirs.parts)]):
                raise ValueError(f"{message}, got {what} {got} and {expected}")
        for number, (a, b) in enumerate(zip(ours.parts, theirs.parts, strict=True)):
            share = max(_TOLERANCES.get(part.dtype, 0.0) for part in (a, b)) if tolerance is None else tolerance
            limit, error = share * _largest(b.values), _error(a.values, b.values)
            if not (error <= limit or _are_noise((ours, theirs), number, zero)):
                label = "".join(f"[{key!r}]" for key in a.keys) or number
                message += f", but result {label} is off by {error:.3g}, where {limit:.3g} is allowed"
                if zero is None and _largest(b.values) / 2 < error <= _MOST_NOISE:
                    message += ". If its true value is 0, give the size of its rounding noise as `zero`"
                raise ValueError(message)
