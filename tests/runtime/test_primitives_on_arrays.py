"""The vector, tile and GEMM primitives at their edges, on arrays in plain `@njit` code."""

import subprocess
import sys

import numba
import numpy as np
import pytest
from narrow import BFLOAT16
from numba.core.errors import TypingError

from hotloop.kernels import primitives as p
from hotloop.kernels.primitives import Int32s, Item, Ptr

LANES = p.VECTOR_BYTES // 4


@numba.njit
def partial_accesses(x, indices, flags, signed, reals, written, n):
    p.store(reals[0], p.gather(x, indices, n))
    p.store(reals[1], p.load_as(x, indices, n))
    p.store(reals[2], p.load_as(x, signed, n))
    p.store(reals[3], p.load_as(x, flags, n))
    p.store(reals[4], p.where(p.load_mask(x, flags, n), 2, 0))
    p.store_mask(written, ~p.load_mask(x, flags, n), n)


def test_partial_accesses_take_only_their_lanes(dtype):
    lanes, x = p.VECTOR_BYTES // np.dtype(dtype).itemsize, np.arange(1, 101, dtype=dtype)
    for n in range(-1, lanes + 2):
        taken = np.arange(lanes) < n
        indices = np.where(taken, np.arange(lanes) * 5 + 1, 1 << 30).astype(np.int32)  # the others would crash
        flags, signed = np.arange(lanes) % 3 == 0, -np.arange(lanes, dtype=np.int8)
        reals, written = np.full((5, lanes), np.nan, dtype), np.full(lanes + 1, 7, np.uint8)
        partial_accesses(x, indices, flags, signed, reals, written, n)
        np.testing.assert_array_equal(reals, np.array([indices + 1, indices, signed, flags, 2 * flags]) * taken)
        np.testing.assert_array_equal(written, [*np.where(taken, ~flags, 7), 7])


def test_a_gather_widens_16_bits():
    @p.kernel
    def pick(item: Item, x: Ptr, indices: Int32s, y: Ptr) -> None:
        p.store(y, p.gather(x + 50, indices))

    indices, y = np.arange(LANES, dtype=np.int32) * -3, np.empty(LANES, np.float32)
    pick.launch(1, np.arange(100).astype(BFLOAT16), indices, y)
    np.testing.assert_array_equal(y, 50 + indices)


def test_lanes_and_registers():
    @numba.njit
    def run(x, i):
        v = p.with_lane(p.lane_numbers(x), i, -5)
        mask = v < 0
        mask |= v > 2
        tile = p.with_register(p.zero_tile(x, p.TILE_ROWS, 3) + 1, i, 2, v) ** 2
        lanes = v[i], v[-1], p.lane_min(v), p.lane_max(v), (2**v)[3], (v**2)[1], (v**0.5)[0]
        return lanes, (mask[0], mask[1], (mask ^ mask)[1], p.any_lane(v > 99)), (tile[1, 2][1], tile[i, i][0])

    assert run(np.empty(0, np.float32), 1) == ((-5, LANES - 1, -5, LANES - 1, 8, 25, 0), (0, 1, 0, 0), (25, 1))


@pytest.mark.parametrize("parallel", [False, True])
def test_a_pointer_keeps_its_array_and_its_stores(parallel):
    @numba.njit(parallel=parallel)
    def run(y, owned):
        local = np.empty(y.size, y.dtype)
        x, unused = p.pointer(local), p.pointer(owned)  # noqa: F841
        local[:] = 1
        local[0] = 5
        other = np.full(y.size, 9, y.dtype)  # it would take the memory of `local`, had that been freed
        for i in numba.prange(y.size):
            place = p.pointer(y) + i
            place[0] = x[i] + other[i]
        return unchanged(other)

    y, owned = np.zeros(6, np.float32), numba.njit(lambda: np.zeros(3))()
    nines = run(y, owned)
    assert y.tolist() == [14, 10, 10, 10, 10, 10]
    assert (nines.tolist(), nines.base.refcount, owned.base.refcount) == ([9] * 6, 1, 1)


@p.inline
def unchanged(x):
    return x


def test_a_store_through_a_pointer_is_seen_by_its_array_and_by_the_next_parallel_loop():
    @numba.njit(parallel=True)
    def run(y, z, n):
        first, second = p.pointer(y), p.pointer(z)
        for i in numba.prange(n):
            p.store_first(first + i, p.splat(first, i), 1)
        for i in numba.prange(n):
            second[i] = first[n - 1 - i]
        for i in numba.prange(n):
            y[i] = 10
            first[i] += 1
            z[i] += y[i]

    run(*(arrays := np.full((2, 6), -1.0)), 6)
    assert arrays[1].tolist() == [16, 15, 14, 13, 12, 11]


@p.inline
def second_half(x):
    return p.pointer(x) + x.size // 2


@p.inline
def leaky(v, slope):
    return p.where(v > 0, v, v * slope)


def test_tiles_under_prange():
    @numba.njit(parallel=True)
    def run(a, b, c, scales):
        half, width = p.splat(a, 0.5), b.shape[1]
        for block in numba.prange(len(a) // 3):
            tile = p.zero_tile(a, 3, 2)
            rows = p.spaced_rows(tile, a[3 * block], a.shape[1])
            for k in range(len(b)):
                tile = p.rank1(tile, rows, k, b[k])
            tile *= p.per_row(tile, scales[3 * block :]) * p.per_column(tile, scales, width - 3)
            tile = p.map_tile(tile, leaky, 0.25) * half
            p.store_rows(tile - p.row_min(tile), p.spaced_rows(tile, c[3 * block], width), width)

    rng, shapes = np.random.default_rng(0), [(12, 5), (5, 2 * LANES), (12, 2 * LANES), 50]
    a, b, c, scales = (rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes)
    run(a, b, c, scales)
    z = a @ b * scales[:12, None] * [*scales[: 2 * LANES - 3], 0, 0, 0]
    z = np.maximum(z, z / 4) / 2
    np.testing.assert_array_equal(c, z - z.min(1, keepdims=True))


@numba.njit
def product(a, b, c, add, listed):
    (rows, depth), columns = a.shape, b.shape[0]
    packed = np.full(p.packed_size(depth, columns), np.nan, a.dtype)
    p.pack_panels(b, 1, depth, depth, columns, packed)
    if listed:
        order = np.arange(rows)[::-1]
        p.multiply_listed(a, order * depth, rows, np.arange(depth), packed, depth, c, order * c.shape[1], columns, add)
    else:
        p.multiply(a, depth, rows, packed, depth, c, c.shape[1], columns, add=add)


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (0, 3, 3), (3, 0, 3), (3, 3, 0), (7, 9, 17), (150, 1100, 70), (80, 40, 131)]
)
def test_the_micro_kernel_takes_any_shape(shape):
    rng, (rows, depth, columns) = np.random.default_rng(0), shape
    a, b, old = (
        rng.integers(-3, 4, size).astype("f4") for size in ((rows, depth), (columns, depth), (rows, columns + 1))
    )
    for add, listed in np.ndindex(2, 2):
        product(a, b, c := old.copy(), add, listed)
        np.testing.assert_array_equal(c, np.hstack([a @ b.T + add * old[:, :-1], old[:, -1:]]))


def test_numbas_cache_finds_the_micro_kernel_in_another_process(tmp_path):
    (script := tmp_path / "cached.py").write_text("""
import numba, numpy as np
from hotloop.kernels import primitives as p

@numba.njit(cache=True)
def square(x):
    packed = np.empty(p.packed_size(1, 1), x.dtype)
    p.pack_panels(x, 1, 1, 1, 1, packed)
    p.multiply(x, 1, 1, packed, 1, x[1:], 1, 1)
    return x[1]

print(square(np.float32([3, 0])), len(square.stats.cache_hits))
""")
    runs = [subprocess.run([sys.executable, script], capture_output=True, text=True, check=True) for _ in range(2)]
    assert [run.stdout for run in runs] == ["9.0 0\n", "9.0 1\n"]


def first_values(x):
    yield p.pointer(x.copy())[0]


def assign_lane(x):
    p.load(x)[0] = 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: p.load(x[::2])[0], "must be a C-contiguous, aligned array.*np.ascontiguousarray"),
        (lambda x: p.load(x[0])[0], r"x\[i:\] with an array"),
        (lambda x: p.load(np.arange(99))[0], "load_as and load_mask"),
        (lambda x: p.store(x, p.load(x)), "must be writeable"),
        (lambda x: p.store(np.empty(99), p.load(x)), "must be a pointer to float32"),
        (lambda x: p.store(x.copy(), 1.0), "splat makes one"),
        (lambda x: p.exp(x), "load it first"),
        (lambda x: p.maximum(p.load(x), p.load(np.empty(99)))[0], "must have one dtype"),
        (lambda x: p.zero_tile(x, x.size, 1)[0, 0][0], "rows must be a constant above 0"),
        (lambda x: (p.zero_tile(x, 2, 1) + p.zero_tile(x, 3, 1))[0, 0][0], "equal numbers of rows"),
        (assign_lane, "with_lane"),
        (first_values, "a generator cannot keep an array alive"),
        (lambda x: second_half(x.copy())[0], "must not return a pointer.*in the caller"),
    ],
)
def test_a_refusal_says_what_is_needed(function, message):
    with pytest.raises(TypingError, match=message):
        numba.njit(function)(np.frombuffer(bytes(400), np.float32))
