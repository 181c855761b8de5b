"""Epilogues on the CPU: the table that a GEMM or a convolution is given, and the routines behind it.

A kernel calls `_apply` on each finished block, while that is in cache. `_apply` finds the operands' parts of the block,
and calls the formula's routine, which is all that a new formula compiles.
"""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.dtypes import NARROW, widened
from hotloop.kernels.core.strides import broadcast_steps
from hotloop.kernels.formulas.epilogue import MOST_OPERANDS, Epilogue, is_laid_out_like, varies_only_along

from .copying import copy_block
from .gemm.epilogue import ADDS_SKIP, COMMON_WORDS, HAS_GATE, HAS_HIGH, HAS_LOW, RESULT
from .jit.compiler import ROUTINES, Routine, c_name, inline
from .jit.memory import Ints, Ptr, address_of, call, itemsize, local_ints, pointer_at
from .simd.formulas import compiled, for_each, load_each, spaced, specialised, store_each
from .simd.vector import Vec, lanes, load_first, prefetch_vectors, splat, store_first

# After the words that kernels read, the table has these, and then an entry for each operand.
_FORMULA, _COUNT, _RESULT_SIZE, _HEADER = range(COMMON_WORDS, COMMON_WORDS + 4)
# An entry. An operand that is laid out like the result needs no steps: it is as far from its address as the block is.
# _SIZE is that of its elements, and _COPY the address of the variant of `copy_block` that reads them.
_ADDRESS, _ROW_STEP, _COLUMN_STEP, _LIKE_RESULT, _SIZE, _COPY, _ENTRY_WORDS = range(7)

# An operand that is narrow or has scattered rows is copied, so many columns at a time, to a buffer on the stack.
_BUFFER_WORDS, _BUFFER_COLUMNS = 2048, 32
_LOCATED_WORDS = MOST_OPERANDS * _ENTRY_WORDS

_rows_at = for_each(lambda entry, like, row: pointer_at(entry[_ADDRESS], like) + row * entry[_ROW_STEP])
_column_steps = for_each(lambda entry: entry[_COLUMN_STEP])

_AHEAD = 512  # elements: the least distance at which an operand is prefetched
_distances = for_each(lambda entry: max(entry[_ROW_STEP], _AHEAD))

_GROUP = 4  # vectors that go through a formula side by side, which hides the latency of a long one


@inline
def _places(j: int, step: int) -> tuple[int, int, int, int]:
    return j, j + step, j + 2 * step, j + 3 * step


def _load_group(row: Ptr, step: int, distance: int, like: Vec, j: int) -> Vec:
    """Four vectors of an operand. The next row is prefetched, since the hardware does not follow rows far apart."""
    if not step:
        return splat(like, row[0])
    prefetch_vectors(row + (j + distance), _GROUP)
    return load_each(row, _places(j, lanes(row)), 1, 0, 1)[0]


_groups = for_each(_load_group)
_singles = for_each(lambda row, step, j, count: load_first(row + j, count) if step else splat(row, row[0]))


@functools.cache
def formula_routine(source: str, operands: int) -> Routine:
    """The routine that applies `(z, *operands) -> (y,)` to a block in place. Each entry's column step is 0 or 1."""
    formula = compiled(source)
    locate: Callable[..., Any]
    groups: Callable[..., Any]
    singles: Callable[..., Any]
    if operands:

        def locate(entries: Ints, like: Ptr, row: int) -> Any:
            each = spaced(entries, _ENTRY_WORDS, operands)
            return _rows_at(each, like, row), _column_steps(each), _distances(each)

        locate, groups = inline(locate), inline(lambda at, like, j: _groups(at[0], at[1], at[2], like, j))
        singles = inline(lambda at, j, count: _singles(at[0], at[1], j, count))
    else:
        locate, groups, singles = inline(lambda entries, like, row: 0), *[inline(lambda at, first, second: ())] * 2

    def apply_formula(entries: Ints, sums: Ptr, results: Ptr, pitch: int, rows: int, columns: int) -> None:
        """`results` is `sums`. If LLVM knew that, it would turn a relu into a masked store, which can be slow."""
        step, ahead = lanes(sums), max(pitch, _AHEAD)
        grouped = columns - columns % (_GROUP * step)
        for i in range(rows):
            row, dest, located = sums + i * pitch, results + i * pitch, locate(entries, sums, i)
            for j in range(0, grouped, _GROUP * step):
                prefetch_vectors(row + (j + ahead), _GROUP)
                z = load_each(row, _places(j, step), 1, 0, 1)
                store_each(dest, _places(j, step), 1, 0, formula(z + groups(located, z[0], j)), 0, 1)
            for j in range(grouped, columns, step):
                values = (load_first(row + j, columns - j),) + singles(located, j, columns - j)  # noqa: RUF005
                store_first(dest + j, formula(values)[0], columns - j)

    return specialised(Routine, apply_formula, "epilogue", source, operands)


@inline
def _needs_copy(entry: Ints, sums: Ptr) -> bool:
    return entry[_SIZE] != itemsize(sums) or not 0 <= entry[_COLUMN_STEP] <= 1


@inline
def _apply_through_buffer(
    table: Ints, located: Ints, scattered: int, sums: Ptr, pitch: int, rows: int, columns: int
) -> None:
    """Apply the formula piece by piece, to contiguous copies of the `scattered` operands among the `located` ones."""
    entries, buffer = local_ints(_LOCATED_WORDS), pointer_at(address_of(local_ints(_BUFFER_WORDS)), sums)
    most_rows = _BUFFER_WORDS * 8 // itemsize(sums) // (scattered * _BUFFER_COLUMNS)
    for j in range(0, columns, _BUFFER_COLUMNS):
        for i in range(0, rows, most_rows):
            height, width, free = min(most_rows, rows - i), min(_BUFFER_COLUMNS, columns - j), buffer
            for k in range(0, table[_COUNT] * _ENTRY_WORDS, _ENTRY_WORDS):
                row_step, column_step, entry = located[k + _ROW_STEP], located[k + _COLUMN_STEP], entries + k
                start = located[k + _ADDRESS] + (i * row_step + j * column_step) * located[k + _SIZE]
                if _needs_copy(located + k, sums):
                    call(located[k + _COPY], start, row_step, column_step, free, _BUFFER_COLUMNS, 1, height, width, 0)
                    start, row_step, column_step = address_of(free), _BUFFER_COLUMNS, 1
                    free += most_rows * _BUFFER_COLUMNS
                entry[_ADDRESS], entry[_ROW_STEP], entry[_COLUMN_STEP] = start, row_step, column_step
            piece = sums + (i * pitch + j)
            call(table[_FORMULA], entries, piece, piece, pitch, height, width)


def _apply(
    table: Ints, sums: Ptr, pitch: int, rows: int, columns: int, place: int, place_row_step: int,
    place_column_step: int, first_row: int, first_column: int,
) -> None:  # fmt: skip
    """The routine that `gemm.epilogue.apply_epilogue` calls."""
    located, is_one_row, scattered = local_ints(_LOCATED_WORDS), pitch == columns, 0
    for k in range(0, table[_COUNT] * _ENTRY_WORDS, _ENTRY_WORDS):
        given, entry = table + (_HEADER + k), located + k
        row_step, column_step = given[_ROW_STEP], given[_COLUMN_STEP]
        moved = first_row * row_step + first_column * column_step
        if given[_LIKE_RESULT]:
            moved = (place - table[RESULT]) // table[_RESULT_SIZE]
            row_step, column_step = place_row_step, place_column_step
        if columns == 1:  # any step will do, so take the one that lets the rows be joined
            column_step = 1 if row_step else 0
        entry[_ADDRESS], entry[_SIZE], entry[_COPY] = given[_ADDRESS] + moved * given[_SIZE], given[_SIZE], given[_COPY]
        entry[_ROW_STEP], entry[_COLUMN_STEP] = row_step, column_step
        is_one_row = is_one_row and row_step == columns * column_step
        scattered += 1 if _needs_copy(entry, sums) else 0
    if scattered:
        _apply_through_buffer(table, located, scattered, sums, pitch, rows, columns)
    elif is_one_row:
        call(table[_FORMULA], located, sums, sums, pitch, 1, rows * columns)
    else:
        call(table[_FORMULA], located, sums, sums, pitch, rows, columns)


_APPLY_ROUTINE = Routine(_apply)


class _TileSteps(NamedTuple):
    """A formula as the micro-kernel's steps: the numbers of two operands, and two bounds. None leaves a step out."""

    skip: int | None
    gate: int | None
    low: float | None
    high: float | None


@functools.cache
def _tile_steps(source: str) -> _TileSteps | None:
    """Read the steps from a traced formula, last to first. Returns None if it does anything else."""
    lines = dict(re.findall(r"(t\d+) = (.*)", source))

    def parts(name: str, pattern: str) -> tuple[str, ...]:
        """What the groups of `pattern` match in a variable's expression; or nothing."""
        while lines[name] in lines:
            name = lines[name]
        return match.groups() if (match := re.fullmatch(pattern, lines[name])) else ()

    def constant(name: str) -> float | None:
        return next(map(float, parts(name, r"splat\(v\[0\], (.*)\)")), None)

    def argument(name: str) -> int | None:
        return next(map(int, parts(name, r"v\[(\d+)\]")), None)

    value, bounds, skip, gate = re.findall(r"return \((t\d+)", source)[0], {}, None, None
    for function in "at_most", "at_least":
        if (found := parts(value, function + r"\((t\d+), (t\d+)\)")) and constant(found[1]) is not None:
            value, bounds[function] = found[0], constant(found[1])
    if (found := parts(value, r"where\((t\d+), (t\d+), (t\d+)\)")) and repr(constant(found[1])) == "0.0":
        compared = parts(found[0], r"(t\d+) <= (t\d+)")
        if compared and constant(compared[1]) == 0 and (number := argument(compared[0])):
            value, gate = found[2], number - 1
    if found := parts(value, r"(t\d+) \+ (t\d+)"):
        first, second = found if argument(found[0]) == 0 else found[::-1]
        if number := argument(second):
            value, skip = first, number - 1
    return _TileSteps(skip, gate, bounds.get("at_least"), bounds.get("at_most")) if argument(value) == 0 else None


def _tile_words(epilogue: Epilogue, result: Array) -> list[Any]:
    """The table's words from STEPS to HIGH."""

    real = widened(result.dtype)

    def is_like_result(number: int) -> bool:
        operand = epilogue.operands[number]
        return operand.dtype == result.dtype not in NARROW and is_laid_out_like(operand, result)

    def word(bound: float | None) -> int:
        with np.errstate(over="ignore"):
            return int(np.full(8 // real.itemsize, 0 if bound is None else bound, real).view(np.int64)[0])

    steps = _tile_steps(epilogue.source)
    if steps is None or not all(number is None or is_like_result(number) for number in (steps.skip, steps.gate)):
        steps = _TileSteps(None, None, None, None)
    bits = sum(
        bit for bit, step in zip((ADDS_SKIP, HAS_GATE, HAS_LOW, HAS_HIGH), steps, strict=True) if step is not None
    )
    arrays = [0 if number is None else epilogue.operands[number] for number in (steps.skip, steps.gate)]
    return [bits, result, *arrays, word(steps.low), word(steps.high)]


def epilogue_table(
    epilogue: Epilogue | None, result: Array, *, row_axis: int | None = None, column_axis: int | None = None
) -> tuple[Any, ...] | None:
    """A kernel's argument for an epilogue. The result's axes that are named are those of the kernel's indices."""
    if epilogue is None:
        return None
    axes = [axis for axis in (row_axis, column_axis) if axis is not None]
    formula = formula_routine(epilogue.source, len(epilogue.operands))
    epilogue = epilogue.staged_for(result, axes)
    table = [_APPLY_ROUTINE.address(result.dtype), *_tile_words(epilogue, result)]
    table += formula.address(result.dtype), len(epilogue.operands), result.itemsize
    for operand in epilogue.operands:
        steps = broadcast_steps(operand.shape, operand.strides, operand.ndim, operand.itemsize)
        row_step, column_step = (0 if axis is None else steps[axis] for axis in (row_axis, column_axis))
        table += operand, row_step, column_step, not varies_only_along(operand, axes), operand.itemsize
        table.append(ROUTINES[c_name(copy_block)].address(result.dtype, source=operand.dtype))
    return tuple(table)
