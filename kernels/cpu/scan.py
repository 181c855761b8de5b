"""The selective scan. An item takes one block of channels of one sequence through all steps; lanes are channels.

It copies a time chunk to scratch, at whatever strides, and then goes over the chunk once for each state, which stays in
registers. So the loops' data fit L1 however many states there are. The decay factors `exp(delta * a)` are most of the
work, and have a loop of their own, in which no step waits for another.

The backward pass takes the chunks from the last to the first. For each state, it computes the chunk's decay factors and
states again from the checkpoint, and then sweeps back over them.
"""

import math
from typing import Any

from llvmlite import ir

from hotloop.kernels.core import layout
from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.dtypes import widened

from .copying import copy_block, fill
from .jit.compiler import inline
from .jit.integers import ceil_div
from .jit.memory import Ptr, Struct, address_of, null, primitive, struct
from .jit.target import VECTOR_BYTES
from .runtime.launcher import Item, Kernel, Schedule
from .simd import tile
from .simd.decay import all_in_range, bounded_decay, decay
from .simd.vector import Vec, VectorType, at_least, emit_fma, emit_shuffle, fma, lanes, splat, store
from .simd.wide import lanes_of, load_like, store_lanes, wide_zeros
from .tuning import CELL_VECTORS, LINE_BYTES

_BLOCK_BYTES = CELL_VECTORS * VECTOR_BYTES  # a block of channels: one wide vector
_BLOCK_LINES = ceil_div(_BLOCK_BYTES, LINE_BYTES) + 1  # that it touches, unless it is aligned
_SUMS_AT_ONCE = 4  # vectors whose lanes are added up together
_LN_2 = math.log(2)

# In scratch, each step of the chunk has a row of wide vectors. These are their places in the row.
_DELTA = 0
_INPUT = 1  # delta * x
_DECAY = 2  # of the state in hand
_Y = _DY = 3
_FORWARD_ROW = 4
_BEFORE = 4  # the state in hand, before the step
_DINPUT = 5
_DDELTA = 6  # the part that passes through the decay factors, times log2(e)
_BACKWARD_ROW = 7
_X = _DECAY  # once the decay factors have served


@struct
class Strides(Struct):
    """Of an array (N, T, C) or (N, T, S), in elements."""

    sequence: int
    step: int
    column: int


@struct
class Plan(Struct):
    batch: int
    steps: int
    channels: int
    states: int
    chunk: int  # the steps from one checkpoint to the next
    x: Strides
    delta: Strides
    b: Strides
    c: Strides
    y: Strides  # in the backward pass, of dy
    dx: Strides
    ddelta: Strides


@primitive
def _folded_product(_: Any, a: Any, b: Any) -> Any:
    """The lane-wise product of two wide vectors, summed over their registers."""
    kind = VectorType(a.dtype)

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        total = None
        for first in range(0, a.lanes, kind.lanes):
            left, right = (emit_shuffle(builder, arg, arg, list(range(first, first + kind.lanes))) for arg in args)
            total = builder.fmul(left, right) if total is None else emit_fma(builder, kind, left, right, total)
        return total

    return kind(a, a), emit


@inline
def _width(like: Ptr) -> int:
    """The channels in a block: a constant."""
    return CELL_VECTORS * lanes(like)


@inline
def _get(row: Ptr, place: int) -> Vec:
    return load_like(wide_zeros(row, CELL_VECTORS), row + place * _width(row), _width(row))


@inline
def _put(row: Ptr, place: int, value: Vec) -> None:
    store_lanes(row + place * lanes_of(value), value, lanes_of(value))


@inline
def _at(array: Ptr, strides: Strides, n: int, step: int, column: int) -> Ptr:
    return array + (n * strides.sequence + step * strides.step + column * strides.column)


# Copies between the arrays and scratch. A block has `count` channels, and its lanes beyond those are zeros.


@inline
def _read_chunk(source: Ptr, strides: Strides, length: int, count: int, rows: Ptr, place: int, pitch: int) -> None:
    if strides.column == 1 and count == _width(rows):
        for t in range(length):
            _put(rows + t * pitch, place, _get(source + t * strides.step, 0))
        return
    if count < _width(rows):
        for t in range(length):
            _put(rows + t * pitch, place, wide_zeros(rows, CELL_VECTORS))
    copy_block(source, strides.step, strides.column, rows + place * _width(rows), pitch, 1, length, count, 0)


@inline
def _write_chunk(dest: Ptr, strides: Strides, length: int, count: int, rows: Ptr, place: int, pitch: int) -> None:
    if strides.column == 1 and count == _width(rows):
        for t in range(length):
            _put(dest + t * strides.step, 0, _get(rows + t * pitch, place))
    else:
        copy_block(rows + place * _width(rows), pitch, 1, dest, strides.step, strides.column, length, count, 0)


@inline
def _read_table(source: Ptr, offset: int, count: int, states: int, table: Ptr) -> None:
    """Transpose a dense (count, states) matrix to a wide vector for each state. A null source stands for zeros."""
    if count < _width(table) or not address_of(source):
        fill(table, states * _width(table), 0.0)
    if address_of(source):
        copy_block(source + offset, states, 1, table, 1, _width(table), count, states, 0)


@inline
def _write_table(dest: Ptr, offset: int, count: int, states: int, table: Ptr) -> None:
    copy_block(table, 1, _width(table), dest + offset, states, 1, count, states, 0)


@inline
def _read_rates(a: Ptr, first: int, count: int, states: int, rates: Ptr) -> None:
    """The table of `a * log2(e)`."""
    _read_table(a, first * states, count, states, rates)
    for s in range(states):
        _put(rates, s, _get(rates, s) * (1 / _LN_2))


@inline
def _prefetch(block: Ptr, strides: Strides, first: int, stop: int) -> None:
    """Prefetch some rows of a chunk: steps, or channels if those are further apart. No hardware follows such rows."""
    apart = strides.step if strides.column == 1 else strides.column
    for row in range(first, stop):
        tile.prefetch_lines(address_of(block + row * apart), _BLOCK_LINES)


# The loops over a chunk.


@inline
def _largest_delta(rows: Ptr, length: int, pitch: int) -> Vec:
    """The largest magnitude of each channel's delta, or NaN if one is not finite."""
    largest = nans = wide_zeros(rows, CELL_VECTORS)
    for t in range(length):
        delta = _get(rows + t * pitch, _DELTA)
        largest, nans = at_least(abs(delta), largest), fma(delta, 0.0, nans)
    return largest + nans


@inline
def _decay_factors(rows: Ptr, length: int, pitch: int, largest_delta: Vec, rate: Vec) -> None:
    if all_in_range(largest_delta, rate):
        for t in range(length):
            _put(rows + t * pitch, _DECAY, bounded_decay(_get(rows + t * pitch, _DELTA), rate))
    else:
        for t in range(length):
            _put(rows + t * pitch, _DECAY, decay(_get(rows + t * pitch, _DELTA), rate))


@inline
def _advanced(h: Vec, row: Ptr, b: float) -> Vec:
    return fma(_get(row, _DECAY), h, _get(row, _INPUT) * b)


@inline
def _sum_lanes(terms: Ptr, length: int, sums: Ptr) -> None:
    """Set `sums[t]` to the sum of the lanes of vector t. Both have room for whole groups."""
    group, width = tile.zeros(terms, 1, _SUMS_AT_ONCE), _SUMS_AT_ONCE * lanes(terms)
    for t in range(0, length, _SUMS_AT_ONCE):
        vectors = tile.add_rows(group, tile.spaced_rows(group, terms + t * lanes(terms), 0), width)
        tile.store_lane_sums(vectors, tile.spaced_rows(group, sums + t, 0), null(sums), 0)


@Kernel
def scan_forward(
    item: Item, p: Plan, x: Ptr, delta: Ptr, a: Ptr, b: Ptr, c: Ptr, d: Ptr, h0: Ptr, y: Ptr, h: Ptr, saved: Ptr
) -> None:
    """d, h0 and `saved` may be null."""
    width, states, chunk, b_step, c_step = _width(x), p.states, p.chunk, p.b.step, p.c.step
    n, block = divmod(item.number, ceil_div(p.channels, width))
    first, pitch, chunks = block * width, _FORWARD_ROW * width, ceil_div(p.steps, chunk)
    count, rows = min(width, p.channels - first), item.scratch
    rates = rows + chunk * pitch
    state = rates + states * width
    skip = state + states * width
    _read_rates(a, first, count, states, rates)
    _read_table(h0, (n * p.channels + first) * states, count, states, state)
    _read_table(d, first, count, 1, skip)
    for k in range(chunks):
        start = k * chunk
        length, ahead = min(chunk, p.steps - start), ceil_div(chunk, states) if k + 1 < chunks else 0
        _read_chunk(_at(x, p.x, n, start, first), p.x, length, count, rows, _INPUT, pitch)
        _read_chunk(_at(delta, p.delta, n, start, first), p.delta, length, count, rows, _DELTA, pitch)
        for t in range(length):
            row = rows + t * pitch
            value = _get(row, _INPUT)
            _put(row, _Y, value * _get(skip, 0) if address_of(d) else splat(value, 0.0))
            _put(row, _INPUT, value * _get(row, _DELTA))
        largest_delta = _largest_delta(rows, length, pitch)
        for s in range(states):
            low, high = s * ahead, min((s + 1) * ahead, chunk)
            _prefetch(_at(x, p.x, n, start + chunk, first), p.x, low, high)
            _prefetch(_at(delta, p.delta, n, start + chunk, first), p.delta, low, high)
            _prefetch(_at(y, p.y, n, start, first), p.y, low, high)
            _decay_factors(rows, length, pitch, largest_delta, _get(rates, s))
            now, b_at, c_at = _get(state, s), _at(b, p.b, n, start, s), _at(c, p.c, n, start, s)
            for t in range(length):
                row = rows + t * pitch
                now = _advanced(now, row, b_at[t * b_step])
                _put(row, _Y, fma(now, c_at[t * c_step], _get(row, _Y)))
            _put(state, s, now)
        _write_chunk(_at(y, p.y, n, start, first), p.y, length, count, rows, _Y, pitch)
        if address_of(saved) and k + 1 < chunks:
            _write_table(saved, ((n * (chunks - 1) + k) * p.channels + first) * states, count, states, state)
    _write_table(h, (n * p.channels + first) * states, count, states, state)


@inline
def _recompute(rows: Ptr, length: int, h: Vec, b: Ptr, b_step: int, dc_terms: Ptr) -> None:
    """Fill in one state's values from the one before the chunk, and write a vector of dc's terms for each step."""
    for t in range(length):
        row = rows + t * _BACKWARD_ROW * _width(rows)
        _put(row, _BEFORE, h)
        h = _advanced(h, row, b[t * b_step])
        store(dc_terms + t * lanes(rows), _folded_product(h, _get(row, _DY)))


@inline
def _sweep_back(
    rows: Ptr, length: int, dh: Vec, rate: Vec, b: Ptr, b_step: int, c: Ptr, c_step: int, db_terms: Ptr
) -> tuple[Vec, Vec]:
    """Take one state's gradient from the chunk's end to its start. Returns it, with the chunk's share of da."""
    da = splat(dh, 0.0)
    for t in range(length - 1, -1, -1):
        row = rows + t * _BACKWARD_ROW * _width(rows)
        dh = fma(_get(row, _DY), c[t * c_step], dh)
        store(db_terms + t * lanes(rows), _folded_product(dh, _get(row, _INPUT)))
        _put(row, _DINPUT, fma(dh, b[t * b_step], _get(row, _DINPUT)))
        dh *= _get(row, _DECAY)
        dexponent = dh * _get(row, _BEFORE)
        _put(row, _DDELTA, fma(dexponent, rate, _get(row, _DDELTA)))
        da = fma(dexponent, _get(row, _DELTA), da)
    return dh, da


@inline
def _finish_chunk(rows: Ptr, length: int, skip: Ptr, has_skip: bool) -> Vec:
    """Turn `_DINPUT` into dx and complete `_DDELTA`. Returns the chunk's share of dd."""
    dd = wide_zeros(rows, CELL_VECTORS)
    for t in range(length):
        row = rows + t * _BACKWARD_ROW * _width(rows)
        dinput = _get(row, _DINPUT)
        dx = dinput * _get(row, _DELTA)
        _put(row, _DINPUT, fma(_get(row, _DY), _get(skip, 0), dx) if has_skip else dx)
        _put(row, _DDELTA, fma(dinput, _get(row, _X), _get(row, _DDELTA) * _LN_2))
        dd = fma(_get(row, _DY), _get(row, _X), dd)
    return dd


@Kernel
def scan_backward(
    item: Item, p: Plan, dy: Ptr, x: Ptr, delta: Ptr, a: Ptr, b: Ptr, c: Ptr, d: Ptr, h0: Ptr, dh: Ptr, saved: Ptr,
    dx: Ptr, ddelta: Ptr, dh0: Ptr, da: Ptr, db: Ptr, dc: Ptr, dd: Ptr,
) -> None:  # fmt: skip
    """d, h0, dh, dx and ddelta may be null. da and dd have a part for each sequence; db and dc, for each block."""
    width, states, chunk = _width(x), p.states, p.chunk
    n, block = divmod(item.number, ceil_div(p.channels, width))
    first, pitch, chunks = block * width, _BACKWARD_ROW * width, ceil_div(p.steps, chunk)
    count, rows, in_state = min(width, p.channels - first), item.scratch, (n * p.channels + first) * states
    rates = rows + chunk * pitch
    checkpoint = rates + states * width
    dstate = checkpoint + states * width
    da_sums = dstate + states * width
    skip = da_sums + states * width
    dd_sums = skip + width
    terms = dd_sums + width
    db_sums = terms + chunk * lanes(x)
    dc_sums = db_sums + states * chunk
    _read_rates(a, first, count, states, rates)
    _read_table(dh, in_state, count, states, dstate)
    _read_table(d, first, count, 1, skip)
    fill(da_sums, states * width, 0.0)
    fill(dd_sums, width, 0.0)
    for k in range(chunks - 1, -1, -1):
        start = k * chunk
        length, ahead = min(chunk, p.steps - start), ceil_div(chunk, states) if k else 0
        in_saved = ((n * (chunks - 1) + k - 1) * p.channels + first) * states
        if k:
            _read_table(saved, in_saved, count, states, checkpoint)
        else:
            _read_table(h0, in_state, count, states, checkpoint)
        _read_chunk(_at(x, p.x, n, start, first), p.x, length, count, rows, _INPUT, pitch)
        _read_chunk(_at(delta, p.delta, n, start, first), p.delta, length, count, rows, _DELTA, pitch)
        _read_chunk(_at(dy, p.y, n, start, first), p.y, length, count, rows, _DY, pitch)
        for t in range(length):
            row, zeros = rows + t * pitch, wide_zeros(rows, CELL_VECTORS)
            _put(row, _INPUT, _get(row, _INPUT) * _get(row, _DELTA))
            _put(row, _DINPUT, zeros)
            _put(row, _DDELTA, zeros)
        largest_delta = _largest_delta(rows, length, pitch)
        for s in range(states):
            low, high = s * ahead, min((s + 1) * ahead, chunk)
            _prefetch(_at(x, p.x, n, start - chunk, first), p.x, low, high)
            _prefetch(_at(delta, p.delta, n, start - chunk, first), p.delta, low, high)
            _prefetch(_at(dy, p.y, n, start - chunk, first), p.y, low, high)
            _prefetch(_at(dx, p.dx, n, start, first), p.dx, low, high)
            _prefetch(_at(ddelta, p.ddelta, n, start, first), p.ddelta, low, high)
            b_at, c_at = _at(b, p.b, n, start, s), _at(c, p.c, n, start, s)
            _decay_factors(rows, length, pitch, largest_delta, _get(rates, s))
            _recompute(rows, length, _get(checkpoint, s), b_at, p.b.step, terms)
            _sum_lanes(terms, length, dc_sums + s * chunk)
            before, share = _sweep_back(
                rows, length, _get(dstate, s), _get(rates, s), b_at, p.b.step, c_at, p.c.step, terms
            )
            _sum_lanes(terms, length, db_sums + s * chunk)
            _put(dstate, s, before)
            _put(da_sums, s, _get(da_sums, s) + share)
        _read_chunk(_at(x, p.x, n, start, first), p.x, length, count, rows, _X, pitch)
        _put(dd_sums, 0, _get(dd_sums, 0) + _finish_chunk(rows, length, skip, address_of(d) != 0))
        if address_of(dx):
            _write_chunk(_at(dx, p.dx, n, start, first), p.dx, length, count, rows, _DINPUT, pitch)
        if address_of(ddelta):
            _write_chunk(_at(ddelta, p.ddelta, n, start, first), p.ddelta, length, count, rows, _DDELTA, pitch)
        in_part = ((block * p.batch + n) * p.steps + start) * states
        copy_block(db_sums, 1, chunk, db + in_part, states, 1, length, states, 0)
        copy_block(dc_sums, 1, chunk, dc + in_part, states, 1, length, states, 0)
    _write_table(dh0, in_state, count, states, dstate)
    _write_table(da, in_state, count, states, da_sums)
    _write_table(dd, n * p.channels + first, count, 1, dd_sums)


def _plan(chunk: int, a: Array, *sequences: Array | None) -> Plan:
    """`sequences` are the arrays whose strides the plan holds, from x on."""
    strides = [Strides() if array is None else Strides(*layout.element_strides(array)) for array in sequences]
    x: Any = sequences[0]
    return Plan(*x.shape, a.shape[1], chunk, *strides)


def _blocks(x: Array) -> int:
    return ceil_div(x.shape[2] * widened(x.dtype).itemsize, _BLOCK_BYTES)


def _or_null(x: Array, *arrays: Array | None) -> list[Any]:
    """The arrays, with null pointers of x's dtype for those that are None, so that one compiled variant serves."""
    return [x.dtype if array is None else array for array in arrays]


def _schedule(x: Array, states: int, scratch_bytes: int, instructions: int) -> Schedule:
    """`instructions` are those for one vector of one state in one step."""
    items = len(x) * _blocks(x)
    work = items * (x.shape[1] + 2) * states * CELL_VECTORS * instructions  # the tables cost as much as two steps
    return Schedule(items, scratch_bytes=scratch_bytes, work=work)


def forward(
    chunk: int, x: Array, delta: Array, a: Array, b: Array, c: Array, d: Array | None, h0: Array | None, y: Array,
    h: Array, saved: Array | None,
) -> None:  # fmt: skip
    """Plan y, h and the checkpoints. No size is 0. Arrays with a time axis have any strides; the rest are row-major."""
    states = a.shape[1]
    schedule = _schedule(x, states, (chunk * _FORWARD_ROW + 2 * states + 1) * _BLOCK_BYTES, 12)
    plan = _plan(chunk, a, x, delta, b, c, y)
    scan_forward.add_step(x.dtype, schedule, plan, x, delta, a, b, c, *_or_null(x, d, h0), y, h, saved)


def backward(
    chunk: int, dy: Array, x: Array, delta: Array, a: Array, b: Array, c: Array, d: Array | None, h0: Array | None,
    dh: Array | None, saved: Array | None, dx: Array | None, ddelta: Array | None, dh0: Array,
) -> list[Array]:  # fmt: skip
    """Plan dx, ddelta and dh0. Returns the partial sums of da, db, dc and dd, each along a further first axis."""
    assert chunk % _SUMS_AT_ONCE == 0
    (batch, _, channels), states = x.shape, a.shape[1]
    by_block = _blocks(x), *b.shape
    parts = [layout.empty(shape, layout.widened(x)) for shape in (dh0.shape, by_block, by_block, (batch, channels))]
    tables = (chunk * _BACKWARD_ROW + 4 * states + 2) * _BLOCK_BYTES
    schedule = _schedule(x, states, tables + chunk * (VECTOR_BYTES + 2 * states * parts[0].itemsize), 24)
    plan = _plan(chunk, a, x, delta, b, c, dy, dx, ddelta)
    optional = *_or_null(x, d, h0, dh), saved, *_or_null(x, dx, ddelta)
    scan_backward.add_step(x.dtype, schedule, plan, dy, x, delta, a, b, c, *optional, dh0, *parts)
    return parts
