"""Attention, in square tiles of scores that never leave registers and shared memory.

A block owns some rows of a result, and up to `_WIDTH` of its features. It walks the tiles that add to them in a fixed
order, so no sum needs an atomic. In return, each of the backward pass's kernels computes the scores again: one for dq,
one for dk and dv, and one for the mask's gradient.

A block's threads form a square, and each holds every `_LANES`th row and column of a tile. So the threads that share a
row are half a warp, and reduce it by shuffles.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hotloop.kernels.core import layout
from hotloop.kernels.core.devices import Array, DType
from hotloop.kernels.core.integers import ceil_div
from hotloop.kernels.core.problems import Attention, Score
from hotloop.kernels.formulas.attention import COARSE_LOGSUMEXP

from .copying import uploaded
from .elementwise import uniform
from .jit import formulas, indexing
from .jit.indexing import Divisor, divisor, dot
from .jit.intrinsics import (
    I64,
    Value,
    at_least,
    at_most,
    barrier,
    cast,
    exchanged,
    fma,
    i32,
    library,
    loop,
    shared,
    unrolled,
    when,
    where,
)
from .jit.toolkit import cuda
from .runtime.launcher import Bytes, Kernel, Launch, Ptr, variants
from .tuning import ATTENTION_FEATURES as _WIDTH
from .tuning import ATTENTION_TILE as _SIDE

Tile: TypeAlias = tuple[tuple[Value, ...], ...]  # a thread's part of a matrix, by rows

_LANES = 16
_THREADS = _LANES * _LANES
_PITCH = _WIDTH + 1  # of both buffers in shared memory, so that a column lies in all banks


class Arrays(NamedTuple):
    """Something for each of the kernels' arrays, which all have four axes. An array that is absent is None."""

    q: Any
    k: Any
    v: Any
    mask: Any  # an additive one; a boolean one is an argument of its own, and has these steps too
    y: Any
    logsumexp: Any
    dy: Any = None
    deltas: Any = None  # for each query, the sum of dy * y
    factors: Any = None  # for each query, what makes `exp(score - logsumexp)` sum to 1
    dq: Any = None
    dk: Any = None
    dv: Any = None
    dmask: Any = None


class Plan(NamedTuple):
    grid: tuple[Divisor, ...]  # the digits of a block's number, of which the example's is the rest
    batch: Any
    heads: Any
    sharing: Divisor  # how many heads of q use one of k and v
    queries: Any
    keys: Any
    features: Any
    value_features: Any
    causal: Any
    steps: Arrays


class _Place(NamedTuple):
    """Where a tile of scores lies."""

    example: Value
    head: Value
    query: Value  # the first one
    key: Value


def _each(function: Callable[..., Any], *tiles: Any) -> Tile:
    return tuple(tuple(map(function, *rows)) for rows in zip(*tiles, strict=True))


def _by_row(function: Callable[..., Any], tile: Tile, *vectors: Sequence[Value]) -> Tile:
    """`function(element, *values)`, with a value from each of the vectors for each row."""
    return tuple(tuple(function(x, *values) for x in row) for row, *values in zip(tile, *vectors, strict=True))


def _across(combine: Callable[[Any, Any], Value], row: Sequence[Value]) -> Value:
    """The reduction of a row, in all the threads that hold a part of it."""
    total = functools.reduce(combine, row)
    for distance in 8, 4, 2, 1:
        total = combine(total, exchanged(total, distance))
    return total


def _finite(largest: Value) -> Value:
    """What to subtract from a row's scores. For a row that sees no key, 0 leaves its weights zero and not NaN."""
    return where(largest == -math.inf, 0, largest)


class _Block:
    """The steps that the kernels are made of. All of a block's threads must take each one together."""

    def __init__(
        self, score: Score | None, plan: Plan, thread: Value, arrays: Any, allowed: Value, numbers: Any, random: Any
    ) -> None:
        self.score, self.plan, self.thread, self.arrays, self.allowed = score, plan, thread, Arrays(*arrays), allowed
        self.scale, self.rate, self.keep_scale = numbers
        self.random_key, self.random_start = random
        self.zero = self.arrays.q.zero
        self.left = shared(self.arrays.q)
        self.right = self.left + _SIDE * _PITCH
        self.rows = [thread // _LANES + first for first in range(0, _SIDE, _LANES)]
        self.columns = [thread % _LANES + first for first in range(0, _WIDTH, _LANES)]

    def zeros(self, width: int) -> Tile:
        return ((self.zero,) * (width // _LANES),) * len(self.rows)

    def at(self, name: str, *indices: Any) -> Value:
        """The address of an array's element. Indices that are left out are 0."""
        return getattr(self.arrays, name) + dot(indices, getattr(self.plan.steps, name)[: len(indices)])

    def group(self, place: _Place) -> Value:
        return indexing.divided(place.head, self.plan.sharing)[0]

    def key_stop(self, query: Value) -> Value:
        """The end of the keys that a tile of queries can see."""
        return where(self.plan.causal != 0, at_most(query + _SIDE, self.plan.keys), self.plan.keys)

    def per_query(self, name: str, place: _Place) -> list[Value]:
        last = self.plan.queries - 1
        return [self.at(name, place.example, place.head, at_most(place.query + row, last))[0] for row in self.rows]

    # Products.

    def _stage(self, buffer: Value, name: str, place: _Place, feature: Value) -> None:
        """Copy the tile's rows of an array to shared memory, from a feature on. Beyond its edges come zeros."""
        plan, of_keys = self.plan, name in ("k", "v")
        head, first, length = (
            (self.group(place), place.key, plan.keys) if of_keys else (place.head, place.query, plan.queries)
        )
        source, step = self.at(name, place.example, head, first) + feature, getattr(plan.steps, name)[2]
        features = (plan.features if name in ("q", "k") else plan.value_features) - feature
        column = self.thread % _WIDTH

        def copy(row: Value, _: None) -> None:
            exists = (first + row < length) & (column < features)
            buffer[row * _PITCH + column] = when(exists, lambda: source[row * step + column], self.zero)

        loop(self.thread // _WIDTH, _SIDE, _THREADS // _WIDTH, copy)

    def _multiply(self, sums: Tile, terms: Any, right: Callable[[Value, Value], Value]) -> Tile:
        """Add the product of the left buffer and the right one, in which `right(term, column)` is an offset."""

        def add(term: Value, sums: Tile) -> Tile:
            factors = [self.right[right(term, column)] for column in self.columns[: len(sums[0])]]
            lefts = [self.left[row * _PITCH + term] for row in self.rows]
            return tuple(
                tuple(map(functools.partial(fma, left), factors, row)) for left, row in zip(lefts, sums, strict=True)
            )

        barrier()
        return loop(i32(0), i32(terms), 1, add, sums)

    def _dot_products(self, of_queries: str, of_keys: str, features: Value, place: _Place) -> Tile:
        def add(feature: Value, sums: Tile) -> Tile:
            barrier()
            self._stage(self.left, of_queries, place, feature)
            self._stage(self.right, of_keys, place, feature)
            terms = at_most(features - feature, _WIDTH)
            return self._multiply(sums, terms, lambda term, column: column * _PITCH + term)

        return loop(features.zero, features, _WIDTH, add, self.zeros(_SIDE))

    def share(self, tile: Tile, transposed: bool) -> None:
        """Write a tile of scores' size to the left buffer."""
        barrier()
        for row, values in zip(self.rows, tile, strict=True):
            for column, value in zip(self.columns, values, strict=False):
                self.left[column * _PITCH + row if transposed else row * _PITCH + column] = value

    def add_weighted(self, sums: Tile, weights: Tile, name: str, place: _Place, feature: Value) -> Tile:
        """Add `weights @ array` for an array with a row for each key, and otherwise `weights.T @ array`."""
        self.share(weights, name not in ("k", "v"))
        self._stage(self.right, name, place, feature)
        return self._multiply(sums, _SIDE, lambda term, column: term * _PITCH + column)

    def store(self, name: str, tile: Tile, outer: tuple[Value, Value], start: Any, shape: Any) -> None:
        """Write a tile to a matrix of an array, from the row and column `start` on, and within that matrix's shape."""
        for row, values in zip(self.rows, tile, strict=True):
            pointer = self.at(name, *outer, start[0] + row) + start[1]
            for column, value in zip(self.columns, values, strict=False):
                exists = (start[0] + row < shape[0]) & (start[1] + column < shape[1])
                when(exists, functools.partial(pointer.__setitem__, column, value))

    def store_per_query(self, name: str, values: Sequence[Value], place: _Place) -> None:
        outer, shape = (place.example, place.head), (self.plan.queries, 1)
        self.store(name, tuple((value,) for value in values), outer, (place.query, 0), shape)

    # Scores and their gradients.

    def _positions(self, place: _Place) -> tuple[Tile, Tile]:
        keys = tuple(place.key + column for column in self.columns[: len(self.rows)])
        return tuple((place.query + row,) * len(keys) for row in self.rows), (keys,) * len(self.rows)

    def scores(self, place: _Place) -> tuple[Tile, Tile]:
        """The scores, which are -inf where masked out or beyond the edges, and their derivatives by the products."""
        plan, (queries, keys) = self.plan, self._positions(place)
        scores = _each(self.scale.__mul__, self._dot_products("q", "k", plan.features, place))
        slopes = _each(lambda _: self.scale, scores)
        if self.score is not None:
            formula = formulas.compiled(self.score.with_slope)
            pairs: Any = _each(
                lambda s, i, j: formula((s, *(cast(n, s.type) for n in (i, j, place.head)))), scores, queries, keys
            )
            scores, slopes = _each(operator.itemgetter(0), pairs), _each(lambda pair: pair[1] * self.scale, pairs)

        def mask_offset(i: Value, j: Value) -> Value:
            indices = place.example, place.head, at_most(i, plan.queries - 1), at_most(j, plan.keys - 1)
            return dot(indices, plan.steps.mask)

        def added(s: Value, i: Value, j: Value) -> Value:
            return s + self.arrays.mask[mask_offset(i, j)]

        def selected(s: Value, i: Value, j: Value) -> Value:
            return where(self.allowed[mask_offset(i, j)] != 0, s, -math.inf)

        def visible(s: Value, i: Value, j: Value) -> Value:
            return where((i < plan.queries) & (j < plan.keys) & ((j <= i) | (plan.causal == 0)), s, -math.inf)

        for pointer, apply in (self.arrays.mask, added), (self.allowed, selected):
            scores = when(pointer.present, functools.partial(_each, apply, scores, queries, keys), scores)
        return _each(visible, scores, queries, keys), slopes

    def dropout_factors(self, place: _Place) -> Tile:
        """0 for each weight that is dropped, and `1 / (1 - rate)` for the others."""
        plan, (queries, keys) = self.plan, self._positions(place)
        first_row = (place.example * plan.heads + place.head) * plan.queries

        def factor(i: Value, j: Value) -> Value:
            position = self.random_start + (first_row + i) * plan.keys + j
            return where(uniform(self.random_key, position, self.zero) < self.rate, 0, self.keep_scale)

        undropped = _each(lambda _: self.keep_scale, keys)
        return when(self.rate != 0, lambda: _each(factor, queries, keys), undropped)

    def gradients(self, place: _Place) -> tuple[Tile, Tile, Tile]:
        """The weights after dropout, the gradient of the scores, and that of the products of q and k."""
        scores, slopes = self.scores(place)
        shifts, factors = map(_finite, self.per_query("logsumexp", place)), self.per_query("factors", place)
        weights = _by_row(lambda s, shift, factor: library("exp", s - shift) * factor, scores, [*shifts], factors)
        dweights = self._dot_products("dy", "v", self.plan.value_features, place)
        kept = self.dropout_factors(place)
        centred = _by_row(operator.sub, _each(operator.mul, dweights, kept), self.per_query("deltas", place))
        dscores = _each(lambda weight, x: where(weight == 0, 0, weight * x), weights, centred)
        dproducts = _each(lambda dscore, slope: where(dscore == 0, 0, dscore * slope), dscores, slopes)
        return _each(operator.mul, weights, kept), dscores, dproducts


# What a block of each kernel does, given the digits of its number.


def _attend(block: _Block, part: Value, tile: Value, head: Value, example: Value) -> None:
    """The forward pass, with a running maximum and a running sum for each query."""
    plan, feature = block.plan, part * _WIDTH
    start = _Place(example, head, tile * _SIDE, tile.zero)

    def add(key: Value, state: Any) -> Any:
        (before, totals, sums), place = state, start._replace(key=key)
        scores, _ = block.scores(place)
        largest = tuple(_across(at_least, (old, *row)) for old, row in zip(before, scores, strict=True))
        shifts = [*map(_finite, largest)]
        decays = [library("exp", old - shift) for old, shift in zip(before, shifts, strict=True)]
        weights = _by_row(lambda s, shift: library("exp", s - shift), scores, shifts)
        totals = tuple(map(fma, totals, decays, (_across(operator.add, row) for row in weights)))
        weights = _each(operator.mul, weights, block.dropout_factors(place))
        return largest, totals, block.add_weighted(_by_row(operator.mul, sums, decays), weights, "v", place, feature)

    count = len(block.rows)
    state = (cast(-math.inf, block.zero.type),) * count, (block.zero,) * count, block.zeros(_WIDTH)
    largest, totals, sums = loop(start.key, block.key_stop(start.query), _SIDE, add, state)
    y = _by_row(lambda x, total: where(total == 0, 0, x / total), sums, totals)
    block.store("y", y, (example, head), (start.query, feature), (plan.queries, plan.value_features))
    logsumexp = [shift + library("log", total) for shift, total in zip(largest, totals, strict=True)]
    when(part == 0, lambda: block.store_per_query("logsumexp", logsumexp, start))


def _summarise_queries(block: _Block, _: Value, tile: Value, head: Value, example: Value) -> None:
    """The `deltas` and the `factors`, which the other kernels of the backward pass read."""
    plan, start, zeros = block.plan, _Place(example, head, tile * _SIDE, tile.zero), (block.zero,) * len(block.rows)
    queries = [at_most(start.query + row, plan.queries - 1) for row in block.rows]

    def add_products(feature: Value, sums: Any) -> Any:
        dy, y = ([block.at(name, example, head, query)[feature] for query in queries] for name in ("dy", "y"))
        return tuple(map(fma, dy, y, sums))

    parts = loop(cast(block.columns[0], I64), plan.value_features, _LANES, add_products, zeros)
    block.store_per_query("deltas", [_across(operator.add, [part]) for part in parts], start)

    def count_coarse(query: Value, count: Value) -> Value:
        return count + (abs(_finite(block.at("logsumexp", example, head, query)[0])) > COARSE_LOGSUMEXP)

    def add_weights(key: Value, sums: Any) -> Any:
        scores, _ = block.scores(start._replace(key=key))
        weights = _by_row(lambda s, shift: library("exp", s - shift), scores, shifts)
        return tuple(total + _across(operator.add, row) for total, row in zip(sums, weights, strict=True))

    shifts = [*map(_finite, block.per_query("logsumexp", start))]
    coarse = loop(start.query, at_most(start.query + _SIDE, plan.queries), 1, count_coarse, i32(0))
    totals = loop(start.key, where(coarse != 0, block.key_stop(start.query), 0), _SIDE, add_weights, zeros)
    block.store_per_query("factors", [where(total == 0, 1, 1 / total) for total in totals], start)


def _query_gradient(block: _Block, part: Value, tile: Value, head: Value, example: Value) -> None:
    plan, feature = block.plan, part * _WIDTH
    start = _Place(example, head, tile * _SIDE, tile.zero)

    def add(key: Value, dq: Tile) -> Tile:
        place = start._replace(key=key)
        return block.add_weighted(dq, block.gradients(place)[2], "k", place, feature)

    dq = loop(start.key, block.key_stop(start.query), _SIDE, add, block.zeros(_WIDTH))
    block.store("dq", dq, (example, head), (start.query, feature), (plan.queries, plan.features))


def _key_and_value_gradients(block: _Block, part: Value, tile: Value, group: Value, example: Value) -> None:
    plan, feature, key, sharing = block.plan, part * _WIDTH, tile * _SIDE, block.plan.sharing.value

    def add(head: Value, query: Value, sums: Any) -> Any:
        place = _Place(example, head, query, key)
        weights, _, dproducts = block.gradients(place)
        dk = block.add_weighted(sums[0], dproducts, "q", place, feature)
        return dk, block.add_weighted(sums[1], weights, "dy", place, feature)

    def add_head(head: Value, sums: Any) -> Any:
        return loop(where(plan.causal != 0, key, 0), plan.queries, _SIDE, functools.partial(add, head), sums)

    sums = loop(group * sharing, (group + 1) * sharing, 1, add_head, (block.zeros(_WIDTH),) * 2)
    for name, gradient, features in zip(("dk", "dv"), sums, (plan.features, plan.value_features), strict=True):
        store = functools.partial(block.store, name, gradient, (example, group), (key, feature), (plan.keys, features))
        when(getattr(block.arrays, name).present, store)


def _mask_gradient(block: _Block, key_tile: Value, tile: Value, head: Value, example: Value) -> None:
    """A block owns a tile of dmask, and sums along the axes on which that has a step of 0."""
    plan, key, steps = block.plan, key_tile * _SIDE, block.plan.steps.dmask
    axes = (example, plan.batch, 1), (head, plan.heads, 1), (tile * _SIDE, plan.queries, _SIDE)

    def add(indices: tuple[Value, ...], sums: Tile) -> Tile:
        if len(indices) == len(axes):
            return _each(operator.add, sums, block.gradients(_Place(indices[0], indices[1], indices[2], key))[1])
        first, length, step = axes[len(indices)]
        stop = where(steps[len(indices)] == 0, length, first + 1)
        return loop(first, stop, step, lambda index, sums: add((*indices, index), sums), sums)

    def summed_over_queries() -> Tile:
        block.share(sums, False)
        barrier()

        def add_row(row: Value, totals: Any) -> Any:
            return tuple(
                x + block.left[row * _PITCH + column] for x, column in zip(totals, block.columns, strict=False)
            )

        return (loop(i32(0), _SIDE, 1, add_row, block.zeros(_SIDE)[0]),) * len(sums)

    sums = add((), block.zeros(_SIDE))
    dmask, shape = when(steps[2] == 0, summed_over_queries, sums), (where(steps[2] == 0, 1, plan.queries), plan.keys)
    block.store("dmask", dmask, (example, head), (tile * _SIDE, key), shape)


_BODIES: dict[str, Callable[..., None]] = {
    "y": _attend,
    "deltas": _summarise_queries,
    "dq": _query_gradient,
    "dk": _key_and_value_gradients,
    "dmask": _mask_gradient,
}


@variants
def _kernel(dtype: DType, result: str, score: Score | None) -> Kernel:
    @unrolled
    def body(plan: Plan, number: Value, *rest: Any) -> None:
        _BODIES[result](_Block(score, plan, *rest), *indexing.digits(cast(number, I64), plan.grid))

    @cuda.jit
    def tiles(
        plan: Plan, arrays: tuple[Ptr, ...], allowed: Bytes, numbers: tuple[float, ...], random: tuple[int, ...]
    ) -> None:
        body(plan, cuda.blockIdx.x, cuda.threadIdx.x, arrays, allowed, numbers, random)

    return Kernel(tiles, _THREADS)


def _add_step(problem: Attention, arrays: Arrays, result: str, grid: Sequence[int]) -> None:
    """Launch the kernel for a result, with a block for each index within `grid`, whose first axis is the fastest."""
    plan = Plan(
        grid=tuple(map(divisor, grid[:-1])),
        batch=problem.batch,
        heads=problem.heads,
        sharing=divisor(problem.heads // problem.groups),
        queries=problem.queries,
        keys=problem.keys,
        features=problem.features,
        value_features=problem.value_features,
        causal=problem.causal,
        steps=Arrays(*((0,) * 4 if array is None else indexing.steps(array) for array in arrays)),
    )
    allowed, dtype = None, arrays.q.dtype
    if arrays.mask is not None and arrays.mask.dtype == np.bool_:
        allowed, arrays = arrays.mask, arrays._replace(mask=None)
    launch = Launch(_kernel(dtype, result, problem.score), plan, math.prod(grid), 2 * _SIDE * _PITCH * dtype.itemsize)
    numbers = problem.scale, problem.dropout, 1 / (1 - problem.dropout)
    launch.add_step(tuple(arrays), allowed, numbers, (problem.random_key, problem.random_start))


def _reachable(mask: Array | None) -> Array | None:
    """The mask on the GPU, with a length of 1 along each axis on which it is broadcast."""
    return None if mask is None else uploaded(mask[tuple(slice(None if stride else 1) for stride in mask.strides)])


def _by_queries(problem: Attention, features: int) -> tuple[int, ...]:
    return ceil_div(features, _WIDTH), ceil_div(problem.queries, _SIDE), problem.heads, problem.batch


def forward(problem: Attention, q: Array, k: Array, v: Array, mask: Array | None, y: Array, logsumexp: Array) -> None:
    """Overwrite y and `logsumexp`. No size is 0, and the last axes of q, k, v and y are contiguous."""
    arrays = Arrays(q, k, v, _reachable(mask), y, logsumexp[..., None])
    _add_step(problem, arrays, "y", _by_queries(problem, problem.value_features))


def backward(
    problem: Attention, dy: Array, q: Array, k: Array, v: Array, mask: Array | None, y: Array, logsumexp: Array,
    dq: Array | None, dk: Array | None, dv: Array | None, dmask: Array | None,
) -> None:  # fmt: skip
    """Overwrite the gradients that are given. `dmask` is row-major, and is summed along its axes of length 1."""
    logsumexp = logsumexp[..., None]
    deltas, factors = layout.empty(logsumexp.shape, q), layout.empty(logsumexp.shape, q)
    arrays = Arrays(q, k, v, _reachable(mask), y, logsumexp, dy, deltas, factors, dq, dk, dv, dmask)
    key_tiles = ceil_div(problem.keys, _SIDE)
    _add_step(problem, arrays, "deltas", _by_queries(problem, 1))
    if dq is not None:
        _add_step(problem, arrays, "dq", _by_queries(problem, problem.features))
    if widths := [gradient.shape[3] for gradient in (dk, dv) if gradient is not None]:
        _add_step(problem, arrays, "dk", (ceil_div(max(widths), _WIDTH), key_tiles, problem.groups, problem.batch))
    if dmask is not None:
        batch, heads, queries, _ = dmask.shape
        _add_step(problem, arrays, "dmask", (key_tiles, ceil_div(queries, _SIDE), heads, batch))
