"""Whether the contenders of a race give the same results."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

Contender = Callable[[], Any]  # gives an array, a number or None; or sequences and dicts of those

# For each dtype: the difference that is allowed, as a share of a result's largest magnitude; and what counts as zero,
# as a share of the largest magnitude in any array. 16-bit peers round after each step, so they need several ulp.
_ROUNDING = {"float64": (1e-10, 1e-13), "float32": (2e-4, 3e-5), "float16": (4e-3, 1e-3), "bfloat16": (3e-2, 1e-2)}
_LEAST_PATTERN = 8  # so many numbers can show that two results are multiples of each other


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


def _are_noise(a: np.ndarray[Any, Any], b: np.ndarray[Any, Any], zero: float) -> bool:
    """Whether two results can be what rounding leaves of a zero: both are that small, and they share no pattern."""
    if not (np.abs(a).max() <= zero and np.abs(b).max() <= zero):
        return False
    return a.size < _LEAST_PATTERN or not (np.ptp(a) and np.ptp(b) and abs(np.corrcoef(a.flat, b.flat)[0, 1]) > 0.99)


def compare(contenders: Mapping[str, Contender], tolerance: float | None = None, zero: float | None = None) -> None:
    """Run each contender once, and check that the first one's results equal the others'. See `race` for the limits."""
    (name, ours), *others = ((name, list(_parts(run()))) for name, run in contenders.items())
    for peer, theirs in others:
        message = f"{name} and {peer} must give the same results"
        for what, describe in ("shapes", lambda part: part.values.shape), ("keys", lambda part: part.keys):
            if (got := [*map(describe, ours)]) != (expected := [*map(describe, theirs)]):
                raise ValueError(f"{message}, got {what} {got} and {expected}")
        # A single number, such as a summed loss, says nothing about the size of the arrays beside it.
        overall = max([1.0, *(_largest(part.values) for part in theirs if part.values.size > 1)])
        for number, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            share, noise = max(_ROUNDING.get(part.dtype, (0.0, 0.0)) for part in (a, b))
            limit, error = (share if tolerance is None else tolerance) * _largest(b.values), _error(a.values, b.values)
            if not (error <= limit or _are_noise(a.values, b.values, noise * overall if zero is None else zero)):
                label = "".join(f"[{key!r}]" for key in a.keys) or number
                raise ValueError(f"{message}, but result {label} is off by {error:.3g}, where {limit:.3g} is allowed")
