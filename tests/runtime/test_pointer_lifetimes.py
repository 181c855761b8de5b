"""A pointer in plain `@njit` code keeps its array alive, or is refused with its line."""

import inspect

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError

from hotloop.kernels import primitives as p

X = np.arange(1.0, 33).reshape(4, 8)


@p.inline
def moved(pointer):
    return pointer + 1


def carried(x):
    total, before = 0.0, p.pointer(x)
    for i in range(len(x)):
        now = p.pointer(x[i] * 2)  # refused
        total += before[4] + now[4]
        before = moved(now)
    return total


def kept_for_after_the_loop(x):
    best, i = (p.pointer(x), 0), 0
    while i < len(x):
        candidate = p.pointer(array=x[np.array([i])])  # refused
        if candidate[0] < 10:
            best = candidate, i
        i += 1
    return best[0][4]


def carried_rows(x):
    tile = p.zero_tile(x, 2, 1)
    before = p.spaced_rows(tile, x, 8)
    for _ in range(3):
        now = p.spaced_rows(tile, x.T.ravel(), 8)  # refused
        tile, before = p.rank1(tile, before, 0, x), now
    return tile[0, 0][0]


@numba.njit
def two_arrays(x):
    return x + 1, x + 2


def carried_from_arrays_in_turn(x):
    total, before = 0.0, p.pointer(x)
    for array in two_arrays(x):
        now = p.pointer(array)  # refused
        total, before = total + before[4], now
    return total


def carried_within_prange(x):
    for i in numba.prange(len(x)):
        before = p.pointer(x[i])
        for _ in range(3):
            now = p.pointer(x[i].copy())  # refused
            x[i, 0], before = before[4], now


def listed(x):
    pointers = [p.pointer(x[i] * 2) for i in range(len(x))]  # refused
    return pointers[0][4]


def listed_within_prange(x):
    copy, pointers = x.copy(), [p.pointer(x)] * len(x)
    for i in numba.prange(len(x)):
        pointers[i] = p.pointer(copy[i])  # refused
    return pointers[1][4]


def kept_for_after_prange(x):
    last = p.pointer(x)
    for i in numba.prange(len(x)):
        last = p.pointer(x[i] * 2)  # refused
    return last[4]


@numba.njit
def append_copy(pointers, x):
    pointers.append(p.pointer(x.copy()))  # refused


def listed_by_a_helper(x):
    pointers = [p.pointer(x)]
    append_copy(pointers, x)
    return pointers[1][4]


@numba.njit
def copy_or_none(x):
    return p.pointer(x.copy()) if x.size else None  # refused


def returned_as_optional(x):
    return copy_or_none(x) is None


@pytest.mark.filterwarnings("ignore::numba.core.errors.NumbaParallelSafetyWarning")
@pytest.mark.parametrize(
    ("function", "culprit", "message"),
    [
        (carried, carried, "is still used at line .* keep the array itself"),
        (kept_for_after_the_loop, kept_for_after_the_loop, "is still used at line"),
        (carried_rows, carried_rows, "is still used at line"),
        (carried_from_arrays_in_turn, carried_from_arrays_in_turn, "is still used at line"),
        (carried_within_prange, carried_within_prange, "is still used at line"),
        (listed, listed, "may be kept in a container"),
        (listed_within_prange, listed_within_prange, "keep the arrays themselves"),
        (kept_for_after_prange, kept_for_after_prange, "keep the arrays themselves"),
        (listed_by_a_helper, append_copy, "keep the arrays themselves"),
        (returned_as_optional, copy_or_none, "must not return a pointer"),
    ],
)
def test_a_pointer_that_could_outlive_its_array_is_refused_at_its_line(function, culprit, message):
    lines, first = inspect.getsourcelines(culprit)
    (line,) = (number for number, text in enumerate(lines, first) if text.endswith("# refused\n"))
    with pytest.raises(TypingError, match=message) as refusal:
        numba.njit(function, parallel="prange" in function.__name__)(X.copy())
    refusal.match(rf'test_pointer_lifetimes\.py(", line {line}:| \({line}\))')


def with_the_array_carried(x):
    total, earlier = 0.0, np.zeros(8)
    for i in range(len(x)):
        array = np.full(8, x[i, 4])
        before, now, earlier = p.pointer(earlier), p.pointer(array), array
        other = np.full(8, 1e3)  # it would take the memory of an array that had been freed
        total += before[4] * now[4] + other[i]
    return total


def with_rows_of_an_argument(x):
    total, before = 0.0, p.pointer(np.zeros(8))
    for i in range(len(x)):
        now = p.pointer(x[i])
        total, before = total + before[4] * now[4] + np.full(8, 1e3)[i], now
    return total


def with_rows_of_each_iterations_array(x):
    total = 0.0
    for _ in range(2):
        copy, before = x.copy(), p.pointer(np.zeros(8))
        for i in range(len(x)):
            now = p.pointer(copy.reshape(-1)[8 * i :])
            total, before = total + (before[4] * now[4] + np.full(32, 1e3)[i]) / 2, now
    return total


def with_swapped_pointers(x):
    total = 0.0
    for _ in range(2):
        before, now = p.pointer(np.zeros(8)), p.pointer(np.zeros(8))
        for i in range(len(x)):
            now[4] = x[i, 4]
            total += (before[4] * now[4] + np.full(8, 1e3)[i]) / 2
            before, now = now, before
    return total


def with_a_list_of_rows(x):
    copy, total = x.copy(), 1e3
    rows = [p.pointer(copy[i]) for i in range(len(x))]
    for i in range(1, len(x)):
        total += rows[i - 1][4] * rows[i][4] + np.full(32, 1e3)[i]
    return total


@pytest.mark.parametrize(
    "function",
    [
        with_the_array_carried,
        with_rows_of_an_argument,
        with_rows_of_each_iterations_array,
        with_swapped_pointers,
        with_a_list_of_rows,
    ],
)
def test_pointers_in_loops_read_their_own_arrays(function):
    assert numba.njit(function)(X) == X[1:, 4] @ X[:-1, 4] + 4e3
