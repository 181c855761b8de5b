"""The selective scan. A block takes a few channels of one sequence through all steps, a few states at a time.

A thread carries one state of one channel through a time chunk, and leaves its values in a table in shared memory. After
a barrier, the block's threads add up that table over the states or over the channels, each sum in one thread.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from hotloop.kernels.core import layout
from hotloop.kernels.core.devices import Array, DType
from hotloop.kernels.core.integers import ceil_div

from .jit import indexing
from .jit.indexing import dot
from .jit.intrinsics import I64, Value, at_most, barrier, cast, choose, fma, library, loop, shared, unrolled, when
from .jit.toolkit import cuda
from .runtime.launcher import Kernel, Launch, Ptr, variants

_CHANNELS, _STATES = 16, 8  # that a block has in hand
_THREADS = _CHANNELS * _STATES
_PITCH = _STATES + 1  # of a channel in a table, which spreads the channels over the banks of shared memory


class Plan(NamedTuple):
    batch: Any
    steps: Any
    channels: Any
    states: Any
    chunk: Any  # the steps from one checkpoint to the next
    checkpoints: Any
    blocks: indexing.Divisor  # of a sequence's channels
    strides: tuple[tuple[Any, ...], ...]  # of each of the kernel's `sequences`


class _Sequence(NamedTuple):
    """One sequence of an array (N, T, C) or (N, T, S), indexed by the step and the column."""

    start: Value
    strides: tuple[Value, ...]

    def at(self, t: Value, column: Value) -> Value:
        return self.start + dot((t, column), self.strides)


class _Block:
    """Where a block's work lies, and the thread's place in it. `s` and `start` are a first state and a first step."""

    def __init__(self, plan: Plan, number: Value, thread: Value, sequences: tuple[Value, ...]) -> None:
        self.plan, self.thread = plan, cast(thread, I64)
        self.n, self.part = indexing.divided(cast(number, I64), plan.blocks)
        self.first = self.part * _CHANNELS
        self.count = at_most(plan.channels - self.first, _CHANNELS)
        self.row, self.lane = self.thread // _STATES, self.thread % _STATES  # its channel and state among those in hand
        self.channel = self.first + self.row
        pairs = zip(sequences, plan.strides, strict=True)
        self.sequences = [_Sequence(array + self.n * strides[0], strides[1:]) for array, strides in pairs]
        self.memory = shared(sequences[0])

    def entry(self, table: int, t: Value, row: Value, lane: Value) -> Value:
        return self.memory + (((table * self.plan.chunk + t) * _CHANNELS + row) * _PITCH + lane)

    def has_state(self, s: Value) -> Value:
        return (self.row < self.count) & (s + self.lane < self.plan.states)

    def in_states(self, index: Value, s: Value) -> Value:
        """The offset of the thread's state in entry `index` of a row-major array (..., C, S)."""
        return (index * self.plan.channels + self.channel) * self.plan.states + s + self.lane

    def given_state(self, states: Value, s: Value) -> Value:
        """The thread's element of an array (N, C, S), or 0 if that is null."""
        return when(self.has_state(s) & states.present, lambda: states[self.in_states(self.n, s)], states.zero)

    def length(self, start: Value) -> Value:
        return at_most(self.plan.steps - start, self.plan.chunk)

    def total(self, count: Value, factors: Callable[[Value], tuple[Value, Value]]) -> Value:
        """The sum of `count` products."""
        return loop(count.zero, count, 1, lambda i, total: fma(*factors(i), total), self.memory.zero)

    def sum_over_states(self, table: int, s: Value, t: Value, row: Value, weight: Callable[[Value], Value]) -> Value:
        count = at_most(self.plan.states - s, _STATES)
        return self.total(count, lambda lane: (self.entry(table, t, row, lane)[0], weight(s + lane)))

    def for_each(self, start: Value, width: int, count: Value, body: Callable[[Value, Value], None]) -> None:
        """Deal out among the threads each pair of a step of the chunk and a number below `count`, at most `width`."""

        def visit(i: Value, _: None) -> None:
            when(i % width < count, lambda: body(i // width, i % width))

        loop(self.thread, self.length(start) * width, _THREADS, visit)

    def advance(self, a: Value, s: Value, start: Value, h: Value) -> Value:
        """Take the thread's state through a chunk, and write its value after each step to table 0."""
        x, delta, b = self.sequences[:3]
        rate = a[self.in_states(s.zero, s)]

        def step(t: Value, h: Value) -> Value:
            size = delta.at(start + t, self.channel)[0]
            term = size * x.at(start + t, self.channel)[0] * b.at(start + t, s + self.lane)[0]
            self.entry(0, t, self.row, self.lane)[0] = h = fma(library("exp", size * rate), h, term)
            return h

        return loop(start.zero, self.length(start), 1, step, h)


def _earlier_sum(dest: Value, s: Value, first: Callable[[], Value]) -> Value:
    """What the same thread has summed at `dest` for the states before s, or for the first ones `first()`."""
    return choose(s > 0, lambda: dest[0], first)


def _skipped(d: Value, channel: Value, value: Value) -> Value:
    return when(d.present, lambda: d[channel] * value[0], d.zero)


@unrolled
def _forward_block(plan: Plan, number: Value, thread: Value, sequences: Any, dense: Any) -> None:
    block, (a, d, h0, last, saved) = _Block(plan, number, thread, sequences), dense
    x, _, _, c, y = block.sequences

    def run_states(s: Value, _: None) -> None:
        def run_chunk(k: Value, h: Value) -> Value:
            start = k * plan.chunk

            def output(t: Value, row: Value) -> None:
                channel = block.first + row
                dest = y.at(start + t, channel)
                total = block.sum_over_states(0, s, t, row, lambda state: c.at(start + t, state)[0])
                dest[0] = _earlier_sum(dest, s, lambda: _skipped(d, channel, x.at(start + t, channel))) + total

            after = when(block.has_state(s), lambda: block.advance(a, s, start, h), h)
            keeps = block.has_state(s) & saved.present & (k < plan.checkpoints)
            when(keeps, lambda: saved.__setitem__(block.in_states(block.n * plan.checkpoints + k, s), after))
            barrier()
            block.for_each(start, _CHANNELS, block.count, output)
            barrier()
            return after

        h = loop(s.zero, plan.checkpoints + 1, 1, run_chunk, block.given_state(h0, s))
        when(block.has_state(s), lambda: last.__setitem__(block.in_states(block.n, s), h))

    loop(plan.states.zero, plan.states, _STATES, run_states)


def _sweep_back(block: _Block, a: Value, s: Value, start: Value, checkpoint: Value, sums: Any) -> Any:
    """Take the thread's dh back through a chunk, and add the chunk's share to its da and dd.

    It writes dh to table 1, and replaces the states in table 0 by the gradients of `delta * a`.
    """
    x, delta, _, c, dy = block.sequences[:5]
    rate, length = a[block.in_states(s.zero, s)], block.length(start)

    def step(back: Value, carried: Any) -> Any:
        (dh, da, dd), t = carried, length - 1 - back
        size, upstream = delta.at(start + t, block.channel)[0], dy.at(start + t, block.channel)[0]
        block.entry(1, t, block.row, block.lane)[0] = dh = fma(upstream, c.at(start + t, s + block.lane)[0], dh)
        dh *= library("exp", size * rate)
        before = when(t > 0, lambda: block.entry(0, t - 1, block.row, block.lane)[0], checkpoint)
        block.entry(0, t, block.row, block.lane)[0] = dexponent = dh * before
        return dh, fma(dexponent, size, da), fma(upstream, x.at(start + t, block.channel)[0], dd)

    dh, da, dd = loop(length.zero, length, 1, step, (sums[0], rate.zero, rate.zero))
    return dh, sums[1] + da, sums[2] + dd


def _sum_over_channels(
    block: _Block, table: int, s: Value, start: Value, weight: Callable[[Value, Value], Value], parts: Value
) -> None:
    """Write the block's part of db or dc: the sums of a table times `weight(step, channel)`."""
    plan = block.plan

    def write(t: Value, lane: Value) -> None:
        parts[((block.part * plan.batch + block.n) * plan.steps + start + t) * plan.states + s + lane] = block.total(
            block.count, lambda row: (block.entry(table, t, row, lane)[0], weight(start + t, block.first + row))
        )

    block.for_each(start, _STATES, plan.states - s, write)


def _input_gradients(block: _Block, a: Value, d: Value, s: Value, start: Value, wanted: tuple[Value, ...]) -> None:
    """Add the share of the states in hand to dx and ddelta, each if it is `wanted`."""
    x, delta, b, _, dy, dx, ddelta = block.sequences

    def write(t: Value, row: Value) -> None:
        place = step, channel = start + t, block.first + row
        dinput = block.sum_over_states(1, s, t, row, lambda state: b.at(step, state)[0])

        def write_dx() -> None:
            earlier = _earlier_sum(dx.at(*place), s, lambda: _skipped(d, channel, dy.at(*place)))
            dx.at(*place)[0] = fma(dinput, delta.at(*place)[0], earlier)

        def write_ddelta() -> None:
            total = block.sum_over_states(0, s, t, row, lambda state: a[channel * block.plan.states + state])
            earlier = _earlier_sum(ddelta.at(*place), s, lambda: total.zero)
            ddelta.at(*place)[0] = fma(dinput, x.at(*place)[0], total) + earlier

        when(wanted[0], write_dx)
        when(wanted[1], write_ddelta)

    block.for_each(start, _CHANNELS, block.count, write)


@unrolled
def _backward_block(plan: Plan, number: Value, thread: Value, sequences: Any, dense: Any) -> None:
    block, (a, d, h0, dh, saved, dh0, da, db, dc, dd) = _Block(plan, number, thread, sequences), dense
    x, delta, _, _, dy = block.sequences[:5]

    def run_states(s: Value, _: None) -> None:
        has_state = block.has_state(s)

        def run_chunk(back: Value, sums: Any) -> Any:
            k = plan.checkpoints - back
            start, in_saved = k * plan.chunk, block.in_states(block.n * plan.checkpoints + k - 1, s)
            checkpoint = choose(has_state & (k > 0), lambda: saved[in_saved], lambda: block.given_state(h0, s))
            when(has_state, lambda: block.advance(a, s, start, checkpoint), checkpoint)
            barrier()
            _sum_over_channels(block, 0, s, start, lambda *place: dy.at(*place)[0], dc)
            barrier()
            added = when(has_state, lambda: _sweep_back(block, a, s, start, checkpoint, sums), sums)
            barrier()
            _sum_over_channels(block, 1, s, start, lambda *place: delta.at(*place)[0] * x.at(*place)[0], db)
            _input_gradients(block, a, d, s, start, tuple(array.present for array in sequences[5:]))
            barrier()
            return added

        def write() -> None:
            dh0[block.in_states(block.n, s)], da[block.in_states(block.n, s)] = sums[:2]
            when(s + block.lane == 0, lambda: dd.__setitem__(block.n * plan.channels + block.channel, sums[2]))

        sums = loop(s.zero, plan.checkpoints + 1, 1, run_chunk, (block.given_state(dh, s), a.zero, a.zero))
        when(has_state, write)

    loop(plan.states.zero, plan.states, _STATES, run_states)


@variants
def _kernel(dtype: DType, is_backward: bool) -> Kernel:
    run = _backward_block if is_backward else _forward_block

    @cuda.jit
    def scan(plan: Plan, sequences: tuple[Ptr, ...], dense: tuple[Ptr, ...]) -> None:
        run(plan, cuda.blockIdx.x, cuda.threadIdx.x, sequences, dense)

    return Kernel(scan, _THREADS)


def _launch(is_backward: bool, chunk: int, sequences: tuple[Any, ...], dense: tuple[Any, ...]) -> None:
    """`sequences` are the arrays with a time axis, from x on; `dense` are the others, from a on."""
    x, states = sequences[0], dense[0].shape[1]
    (batch, steps, channels), blocks = x.shape, ceil_div(x.shape[2], _CHANNELS)
    strides = tuple((0, 0, 0) if array is None else indexing.steps(array) for array in sequences)
    plan = Plan(batch, steps, channels, states, chunk, (steps - 1) // chunk, indexing.divisor(blocks), strides)
    shared_bytes = (1 + is_backward) * chunk * _CHANNELS * _PITCH * x.itemsize
    Launch(_kernel(x.dtype, is_backward), plan, batch * blocks, shared_bytes).add_step(sequences, dense)


def forward(
    chunk: int, x: Array, delta: Array, a: Array, b: Array, c: Array, d: Array | None, h0: Array | None, y: Array,
    h: Array, saved: Array | None,
) -> None:  # fmt: skip
    """Plan y, h and the checkpoints. No size is 0. Arrays with a time axis have any strides; the rest are row-major."""
    _launch(False, chunk, (x, delta, b, c, y), (a, d, h0, h, saved))


def backward(
    chunk: int, dy: Array, x: Array, delta: Array, a: Array, b: Array, c: Array, d: Array | None, h0: Array | None,
    dh: Array | None, saved: Array | None, dx: Array | None, ddelta: Array | None, dh0: Array,
) -> list[Array]:  # fmt: skip
    """Plan dx, ddelta and dh0. Returns the partial sums of da, db, dc and dd, each along a further first axis."""
    batch, _, channels = x.shape
    by_block = ceil_div(channels, _CHANNELS), *b.shape
    parts = [layout.empty(shape, x) for shape in (dh0.shape, by_block, by_block, (batch, channels))]
    _launch(True, chunk, (x, delta, b, c, dy, dx, ddelta), (a, d, h0, dh, saved, dh0, *parts))
    return parts
