"""The attention kernels: what a block of each does, given the digits of its number.

A block owns some rows of a result, and up to a tile's `depth` of its features. It walks the tiles that add to them in a
fixed order, so no sum needs an atomic. In return, each of the backward pass's kernels computes the scores again: one
for dq, one for dk and dv, and one for the mask's gradient.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from hotloop.kernels.core.devices import DType
from hotloop.kernels.cuda.jit import indexing
from hotloop.kernels.cuda.jit.intrinsics import (
    I64,
    Value,
    at_most,
    barrier,
    cast,
    fma,
    i32,
    library,
    load_quad,
    loop,
    shared,
    store_aligned,
    unrolled,
    when,
    where,
)
from hotloop.kernels.cuda.jit.toolkit import cuda
from hotloop.kernels.cuda.runtime.launcher import Bytes, Kernel, Ptr, variants
from hotloop.kernels.cuda.tuning import TileShape
from hotloop.kernels.formulas.attention import COARSE_LOGSUMEXP

from .fma import FmaProducts
from .mma import MmaProducts
from .products import Matrix, Stop, Tile, by_row, each
from .scores import Block, Place, Plan, Variant


def _finite(largest: Value) -> Value:
    """What to subtract from a row's scores. For a row that sees no key, 0 leaves its weights zero and not NaN."""
    return where(largest == -math.inf, 0, largest)


def _attend(block: Block, part: Value, tile: Value, head: Value, example: Value) -> None:
    """The forward pass, with a running maximum for each query, and a running sum in each of its threads."""
    products, feature = block.products, part * block.tile.depth
    start, larger = Place(example, head, tile * block.tile.rows, tile.zero), functools.partial(library, "fmax")

    def add(place: Place, stop: Stop, state: Any) -> Any:
        before, totals, sums = state
        scores, _ = block.scores(place, stop)
        largest = tuple(products.across(larger, (old, *row)) for old, row in zip(before, scores, strict=True))
        shifts = [*map(_finite, largest)]
        decays = [products.exp(old - shift) for old, shift in zip(before, shifts, strict=True)]
        weights = by_row(lambda s, shift: products.exp(s - shift), scores, shifts)
        totals = tuple(map(fma, totals, decays, (functools.reduce(operator.add, row) for row in weights)))
        (kept,) = block.dropped(place, weights)
        return largest, totals, products.add_weighted(by_row(operator.mul, sums, decays), kept, stop, 1, feature)

    count = len(products.rows)
    state = (cast(-math.inf, block.zero.type),) * count, (block.zero,) * count, products.zeros(block.tile.depth)
    largest, parts, sums = block.walk(start, block.key_end(start.query), ["q"], ["k", "v"], add, state)
    totals = [products.across(operator.add, [part]) for part in parts]
    y = by_row(lambda x, total, inverse: where(total == 0, 0, x * inverse), sums, totals, [1 / t for t in totals])
    products.store(block.matrix("y", start).from_row(start.query).from_column(feature), y)
    for row, shift, total in zip(products.rows, largest, totals, strict=True):
        place, writes = block.at("logsumexp", example, head, start.query + row), products.thread % products.lanes == 0
        write = functools.partial(place.__setitem__, 0, shift + library("log", total))
        when(writes & (part == 0) & (start.query + row < block.plan.queries), write)


def _summarise_queries(block: Block, _: Value, tile: Value, head: Value, example: Value) -> None:
    """The `summaries`, which the other kernels of the backward pass read. Those beyond the last query repeat its."""
    plan, products, start = block.plan, block.products, Place(example, head, tile * block.tile.rows, tile.zero)
    queries = [at_most(start.query + row, plan.queries - 1) for row in products.rows]
    zeros, lane = (block.zero,) * len(queries), products.thread % products.lanes

    def add_products(feature: Value, sums: Any) -> Any:
        count = i32(at_most(plan.value_features - feature, 4))
        dy, y = ([load_quad(block.at(n, example, head, i) + feature, 1, count) for i in queries] for n in ("dy", "y"))
        for i in range(4):
            sums = tuple(fma(a[i], b[i], total) for a, b, total in zip(dy, y, sums, strict=True))
        return sums

    def count_coarse(query: Value, count: Value) -> Value:
        return count + (abs(_finite(block.at("logsumexp", example, head, query)[0])) > COARSE_LOGSUMEXP)

    def add_weights(place: Place, stop: Stop, sums: Any) -> Any:
        weights = by_row(lambda s, shift: products.exp(s - shift), block.scores(place, stop)[0], shifts)
        return tuple(functools.reduce(operator.add, row, total) for total, row in zip(sums, weights, strict=True))

    deltas = loop(cast(4 * lane, I64), plan.value_features, 4 * products.lanes, add_products, zeros)
    shifts = [_finite(block.at("logsumexp", example, head, query)[0]) for query in queries]
    coarse = loop(start.query, at_most(start.query + block.tile.rows, plan.queries), 1, count_coarse, i32(0))
    walk = functools.partial(block.walk, start, block.key_end(start.query), ["q"], ["k"], add_weights, zeros)
    for row, shift, *parts in zip(products.rows, shifts, when(coarse != 0, walk, zeros), deltas, strict=True):
        total, delta = (products.across(operator.add, [part]) for part in parts)
        summary = shift, where(total == 0, 1, 1 / total), delta, block.zero
        when(
            lane == 0,
            functools.partial(store_aligned, block.at("summaries", example, head, start.query + row), summary),
        )


def _query_gradient(block: Block, part: Value, tile: Value, head: Value, example: Value) -> None:
    products, feature = block.products, part * block.tile.depth
    start = Place(example, head, tile * block.tile.rows, tile.zero)
    summaries = block.summaries(start)

    def add(place: Place, stop: Stop, dq: Tile) -> Tile:
        return products.add_weighted(dq, block.gradients(place, stop, summaries)[2], stop, 0, feature)

    dq = block.walk(start, block.key_end(start.query), ["q", "dy"], ["k", "v"], add, products.zeros(block.tile.depth))
    products.store(block.matrix("dq", start).from_row(start.query).from_column(feature), each(block.scale.__mul__, dq))


def _key_gradients(names: Sequence[str], block: Block, part: Value, tile: Value, group: Value, example: Value) -> None:
    """Those of dk and dv that are named."""
    plan, products, feature, key = block.plan, block.products, part * block.tile.depth, tile * block.tile.rows
    first_query = where(plan.causal != 0, at_most(key, plan.queries), 0)
    start = Place(example, group * plan.sharing.value, first_query, key, is_transposed=True)

    def add(place: Place, stop: Stop, sums: Any) -> Any:
        summaries = block.summaries(place)
        if "dk" in names:
            weights, _, dscores = block.gradients(place, stop, summaries)
        else:
            (weights,) = block.dropped(place, block.weights(place, stop, summaries)[0])
        factors = [(dscores, stop, 0) if name == "dk" else (weights, stop, 1) for name in names]
        return tuple(products.add_weighted(total, *given, feature) for total, given in zip(sums, factors, strict=True))

    def add_head(head: Value, sums: Any) -> Any:
        owned = ["k", "v"] if "dk" in names else ["k"]
        return block.walk(start._replace(head=head), plan.queries, owned, ["q", "dy"], add, sums)

    zeros = (products.zeros(block.tile.depth),) * len(names)
    for name, sums in zip(names, loop(start.head, start.head + plan.sharing.value, 1, add_head, zeros), strict=True):
        dest = block.matrix(name, start).from_row(key).from_column(feature)
        gradient = each(block.scale.__mul__, sums) if name == "dk" else sums
        when(getattr(block.arrays, name).present, functools.partial(products.store, dest, gradient))


def _summed_over_rows(block: Block, tile: Tile) -> Tile:
    """A tile of scores' size in which each row is the sum of the given one's rows."""
    products, memory, pitch = block.products, shared(block.arrays.q), block.tile.columns + 1
    columns = products.columns(block.tile.columns)
    barrier()
    for row, values in zip(products.rows, tile, strict=True):
        for column, value in zip(columns, values, strict=True):
            memory[row * pitch + column] = value
    barrier()

    def add_row(row: Value, totals: Any) -> Any:
        return tuple(total + memory[row * pitch + column] for total, column in zip(totals, columns, strict=True))

    return (loop(i32(0), block.tile.rows, 1, add_row, (block.zero,) * len(columns)),) * len(tile)


def _mask_gradient(block: Block, key_tile: Value, tile: Value, head: Value, example: Value) -> None:
    """A block owns a tile of dmask, and sums along the axes on which that has a step of 0."""
    plan, steps, query, key = block.plan, block.plan.steps.dmask, tile * block.tile.rows, key_tile * block.tile.columns
    axes = (example, plan.batch, 1), (head, plan.heads, 1), (query, plan.queries, block.tile.rows)

    def add_tile(place: Place, stop: Stop, sums: Tile) -> Tile:
        return each(operator.add, sums, block.gradients(place, stop, block.summaries(place))[1])

    def add(indices: tuple[Value, ...], sums: Tile) -> Tile:
        if len(indices) == len(axes):
            start = Place(indices[0], indices[1], indices[2], key)
            return block.walk(start, key + block.tile.columns, ["q", "dy"], ["k", "v"], add_tile, sums)
        first, length, step = axes[len(indices)]
        end = where(steps[len(indices)] == 0, length, first + 1)
        return loop(first, end, step, lambda index, sums: add((*indices, index), sums), sums)

    sums, is_one_row = add((), block.products.zeros(block.tile.columns)), steps[2] == 0
    dmask = Matrix(block.at("dmask", example, head), steps[2], where(is_one_row, 1, plan.queries), plan.keys)
    block.products.store(
        dmask.from_row(query).from_column(key), when(is_one_row, lambda: _summed_over_rows(block, sums), sums)
    )


_BODIES: dict[str, Callable[..., None]] = {
    "y": _attend,
    "summaries": _summarise_queries,
    "dq": _query_gradient,
    "dk": functools.partial(_key_gradients, ["dk"]),
    "dv": functools.partial(_key_gradients, ["dv"]),
    "dk and dv": functools.partial(_key_gradients, ["dk", "dv"]),
    "dmask": _mask_gradient,
}


@variants
def kernel(dtype: DType, result: str, on_tensor_cores: bool, tile: TileShape, variant: Variant) -> Kernel:
    """The kernel that writes the arrays that `result` names."""

    @unrolled
    def body(plan: Plan, number: Value, thread: Value, arrays: Any, *rest: Any) -> None:
        products = (MmaProducts if on_tensor_cores else FmaProducts)(tile, thread, arrays[0])
        _BODIES[result](Block(variant, products, plan, arrays, *rest), *indexing.digits(cast(number, I64), plan.grid))

    @cuda.jit
    def tiles(
        plan: Plan, arrays: tuple[Ptr, ...], allowed: Bytes, numbers: tuple[float, ...], random: tuple[int, ...]
    ) -> None:
        body(plan, cuda.blockIdx.x, cuda.threadIdx.x, arrays, allowed, numbers, random)

    return Kernel(tiles, tile.threads, tile.resident)
