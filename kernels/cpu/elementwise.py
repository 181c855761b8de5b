"""The kernel of any element-wise formula, whose operands broadcast and may be random. It is bandwidth-bound.

One kernel walks the axes, and a small routine for each formula does a block of rows. The routine finds each operand
through an entry: where it starts, its steps from row to row and from column to column, and a key. An array's are in
bytes, and its column step is 0 or one element. A random operand is a hash of its key and its position, so it needs no
memory and does not depend on who computes it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hotloop.kernels.core import layout
from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.dtypes import NARROW, DType, widened
from hotloop.kernels.core.problems import RandomOperand
from hotloop.kernels.core.strides import broadcast_steps, merged
from hotloop.kernels.core.views import as_operand

from .jit.compiler import ANY_DTYPE, Routine, inline
from .jit.integers import ceil_div, even_size
from .jit.memory import Ints, Ptr, as_ints, call, pointer_at, pointers_to
from .jit.target import VECTOR_BYTES
from .runtime.launcher import Item, Kernel, Schedule
from .simd.formulas import compiled, for_each, load_each, spaced, specialised, store_each
from .simd.random import uniform
from .simd.vector import Vec, lanes, load_first, splat, store_first
from .tuning import LINE_BYTES, STREAM_BYTES

ENTRY_WORDS = 4
_START, _ROW, _COLUMN, _KEY = range(ENTRY_WORDS)


def _draw(entry: Ints, like: Ptr, row: int, i: int) -> Vec:
    return uniform(like, entry[_KEY], entry[_START] + row * entry[_ROW] + i * entry[_COLUMN], entry[_COLUMN], 0)


_rows = for_each(lambda entry, like, row: pointer_at(entry[_START] + row * entry[_ROW], like))
_steps = for_each(lambda entry: entry[_COLUMN])
_loads = for_each(lambda x, step, i, n: load_first(x + i, n) if step else splat(x, x[0]))
_wide_loads = for_each(lambda x, i: load_each(x, (i, i + lanes(x)), 1, 0, 1)[0])
_wide_stores = for_each(lambda y, value, i: store_each(y, (i, i + lanes(y)), 1, 0, (value,), 0, 1))
_stores = for_each(lambda y, value, i, n: store_first(y + i, value, n))
_draws = for_each(_draw)


@functools.cache
def map_routine(source: str, arrays: int, noises: int, results: int, *stored: DType) -> Routine:
    """The routine that applies the formula `(*arrays, *noises) -> results` to rows. Its entries are in that order.

    If an array or a result is narrow, `stored` has the dtypes of them all.
    """
    kinds = stored or (ANY_DTYPE,) * (arrays + results)
    input_types, output_types = pointers_to(kinds[:arrays]), pointers_to(kinds[arrays:])
    formula, noises_at, results_at = compiled(source), arrays * ENTRY_WORDS, (arrays + noises) * ENTRY_WORDS
    drawn: Callable[..., Any]
    wide: Callable[..., Any]  # for contiguous arrays: two vectors at once, which hides a long formula's latency
    if noises:
        drawn = inline(lambda entries, like, row, i: _draws(spaced(entries, ENTRY_WORDS, noises), like, row, i))
        wide = inline(lambda x, y, i: None)
    else:
        drawn = inline(lambda entries, like, row, i: ())
        wide = inline(lambda x, y, i: _wide_stores(y, formula(_wide_loads(x, i)), i))

    def run(like: Ptr, entries: Ints, rows: int, count: int) -> None:
        inputs, outputs = spaced(entries, ENTRY_WORDS, arrays), spaced(entries + results_at, ENTRY_WORDS, results)
        steps, random, whole = _steps(inputs), entries + noises_at, count - count % lanes(like)
        paired = 0 if noises else count - count % (2 * lanes(like))
        for step in steps:
            paired = paired if step else 0
        for row in range(rows):
            x, y = _rows(inputs, input_types(like), row), _rows(outputs, output_types(like), row)
            for i in range(0, paired, 2 * lanes(like)):
                wide(x, y, i)
            for i in range(paired, whole, lanes(like)):
                _stores(y, formula(_loads(x, steps, i, lanes(like)) + drawn(random, like, row, i)), i, lanes(like))
            if whole < count:
                values = _loads(x, steps, whole, count - whole) + drawn(random, like, row, whole)
                _stores(y, formula(values), whole, count - whole)

    return specialised(Routine, run, "map", source, arrays, noises, results, *(dtype.name for dtype in stored))


@Kernel
def walk(item: Item, routine: int, axes: Ints, rank: int, count: int, rows: int, columns: int, starts: Ints) -> None:
    """Call a routine on a block of the last two of `rank` >= 2 axes. Each has a length and `count` operands' steps.

    `starts` has each array's address or each noise's first position, and then a key for each, which only noises use.
    """
    row, column = axes + (count + 1) * (rank - 2), axes + (count + 1) * (rank - 1)
    outer, j = divmod(item.number, ceil_div(column[0], columns))
    outer, i = divmod(outer, ceil_div(row[0], rows))
    entries, keys = as_ints(item.scratch), starts + count
    for k in range(count):
        start, rest = starts[k] + i * rows * row[k + 1] + j * columns * column[k + 1], outer
        for axis in range(rank - 3, -1, -1):
            rest, index = divmod(rest, axes[(count + 1) * axis])
            start += index * axes[(count + 1) * axis + k + 1]
        entry = entries + k * ENTRY_WORDS
        entry[_START], entry[_ROW], entry[_COLUMN], entry[_KEY] = start, row[k + 1], column[k + 1], keys[k]
    call(routine, item.scratch, entries, min(rows, row[0] - i * rows), min(columns, column[0] - j * columns))


def _takes_rows(result: Array, order: layout.Order, inner: int) -> bool:
    """Whether the kernel should write to an array itself. Short rows that each end in a masked store are copied."""
    vectors, rest = divmod(result.shape[inner] * widened(result.dtype).itemsize, VECTOR_BYTES)
    return layout.is_dense(result, order) or (result.strides[inner] == result.itemsize and (vectors >= 4 or not rest))


def evaluate(
    source: str, operands: Sequence[Any], noises: Sequence[RandomOperand], results: Sequence[Array], order: layout.Order
) -> None:
    """`results = formula(*operands, *noises)`. The axes are walked in `order`. The results are not empty.

    An operand is a number or an array of any dtype. It broadcasts to the results, and may be one of them.
    Operands and results of float32 and of 16 bits may be mixed.
    """
    given_results = results
    like, shape, size = layout.widened(results[0]), results[0].shape, widened(results[0].dtype).itemsize
    arrays = [as_operand(operand, like) for operand in operands]
    for inner in [axis for axis in order if shape[axis] > 1][-1:]:  # along it, the kernel takes steps of 0 or 1
        for i, array in enumerate(arrays):
            if broadcast_steps(array.shape, array.strides, len(shape), array.itemsize)[inner] not in (0, 1):
                arrays[i] = layout.dense(array[(None,) * (len(shape) - array.ndim)], order)
        results = [y if _takes_rows(y, order, inner) else layout.empty(shape, y, order) for y in results]
    layouts = [(a.shape, a.strides) for a in arrays] + [(noise.shape, noise.steps) for noise in noises]
    steps = [broadcast_steps(*given, len(shape)) for given in (*layouts, *((shape, y.strides) for y in results))]
    axes, count = merged((shape[axis], *(entry[axis] for entry in steps)) for axis in reversed(order))[::-1], len(steps)
    axes = [(1,) + (0,) * count] * (2 - len(axes)) + axes
    height, width = axes[-2][0], axes[-1][0]
    columns = even_size(width, STREAM_BYTES // size, LINE_BYTES // size)
    rows = even_size(height, STREAM_BYTES // size // columns, 1)
    items = math.prod(axis[0] for axis in axes[:-2]) * ceil_div(height, rows) * ceil_div(width, columns)
    work = math.prod(shape) // width * ceil_div(width * size, VECTOR_BYTES) * 4 * max(count - 1, 2)
    schedule = Schedule(items, scratch_bytes=8 * ENTRY_WORDS * count, work=work)
    stored = [array.dtype for array in (*arrays, *results)]
    stored = stored if any(dtype in NARROW for dtype in stored) else []
    routine = map_routine(source, len(arrays), len(noises), len(results), *stored).address(like.dtype)
    starts = *arrays, *(noise.start for noise in noises), *results
    keys = *[0] * len(arrays), *(noise.key for noise in noises), *[0] * len(results)
    walk.add_step(
        like.dtype, schedule, routine, np.array(axes, np.int64), len(axes), count, rows, columns, starts + keys
    )
    for result, given in zip(results, given_results, strict=True):
        layout.write_back(result, given)
