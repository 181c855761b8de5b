"""Runs the programs of `formulas.rows`: cuts their four axes into boxes, and has the program's routine sweep each.

A work item is one box. If that holds whole rows, it takes them through all sweeps while they are in cache. Long rows
are cut into *parts* instead, so that a few of them fill all cores. A batch of such rows, which fits the last-level
cache, then has an iteration for each sweep, and between two sweeps one that folds the parts' reductions together.

Each box has column sums of its own, which a second step adds up. The boxes follow from the shape alone.

Elements may be stored in 16 bits. All sizes are then still those of float32, so a result is the float32 one, rounded.
A program's kept value must not be rounded, so it then waits in float32 memory of the box's own, and not in the result.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hotloop.kernels.core import dtypes, layout
from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.strides import Shape, broadcast_steps, dense_strides
from hotloop.kernels.core.views import View
from hotloop.kernels.formulas.rows import COLUMNS, EXAMPLES, GROUPS, POSITIONS, Kind, Program

from .copying import fill
from .jit.compiler import inline
from .jit.integers import ceil_div, clip, even_size, round_up
from .jit.memory import Doubles, Ints, Struct, address_of, as_doubles, as_ints, call, pointer_at, struct
from .jit.target import VECTOR_BYTES
from .runtime.launcher import Item, Kernel, Schedule
from .runtime.threads import get_num_threads
from .simd.vector import at_least, lanes, load, store
from .sums import sum_to
from .sweeps.across_rows import ignores_columns, table_bytes
from .sweeps.box import Settings
from .sweeps.routines import Halves, has_kept_operand, sweep_routine
from .sweeps.vector_loops import WIDE_BYTES
from .tuning import ITEMS, LINE_BYTES, STREAM_BYTES, STRIP_BYTES, SUM_TERMS, UNCACHED_BYTES

_WHOLE_BYTES = 4 * STREAM_BYTES  # a row up to this size is never cut
_MOST_WHOLE_BYTES = 16 * STREAM_BYTES  # and one beyond this size always is
_PART_BYTES, _BATCH_BYTES = (2 * STREAM_BYTES, 4 * STREAM_BYTES), 4 << 20  # of each operand
_LEAST_LINES = 128  # in a part, for it to be worth the spreading and folding that go with each sweep
_LEAST_RAGGED = 512  # positions in a row, for full vectors to be worth one more part, with the positions left over
_LEAST_TERMS = 8  # in a box's column sums, which would otherwise take as much memory as its elements
# The bytes of each operand in a tile of lines, and the bounds on their number. Stores that bypass the cache are only
# fast if they are nearly in the order of their addresses.
_TILE_BYTES, _TILE_LINES = 4 << 10, (4, 32)
_BOX_BYTES, _MOST_ROWS = 2 * STREAM_BYTES, 4 * SUM_TERMS  # the most in a box of short rows
# A prefetch leads by a tile of rows that fit L1; by a row that fits L2, if that hides a wait for memory or fills a dear
# sweep; and otherwise by a fixed distance.
_L1_ROW_BYTES, _L2_ROW_BYTES, _LEAD_BYTES = 2 * STRIP_BYTES, 3 * STREAM_BYTES, 2 << 10
_ACROSS_ORDER = EXAMPLES, POSITIONS, GROUPS, COLUMNS  # in memory, where vectors lie across the groups


@struct
class Plan(Struct):
    boxes: int
    parts: int  # boxes that share their rows
    batch: int  # boxes in an iteration
    iterations: int  # for each batch
    stages: int
    operands: int
    column_results: int
    reductions: int
    maxima: int  # a bit for each reduction that is one
    table_pitch: int  # a box's table has each reduction for all its rows, in whole vectors
    threads: int
    box_at: int  # in scratch, in words: the box's lengths and addresses, and then its table
    repeats: int  # positions in a line
    ragged_at: int  # where the settings start for a box of left-over positions, each of which is then a line
    kept_operand: int  # the operand that holds a box's kept values, or 0 if there is none
    kept_at: int  # in elements: where those start in scratch, or in the shared memory if rows have parts
    kept_size: int


@inline
def _fold_parts(p: Plan, table: Doubles, part: int) -> None:
    """Reduce the tables of all parts into the one before them. Each part takes a share of the rows."""
    entries, vectors = p.reductions * p.table_pitch, p.table_pitch // lanes(table)
    for reduction in range(p.reductions):
        is_maximum = p.maxima >> reduction & 1
        for vector in range(part * vectors // p.parts, (part + 1) * vectors // p.parts):
            place = table + (reduction * p.table_pitch + vector * lanes(table))
            total = load(place + entries)
            for k in range(2, p.parts + 1):
                term = load(place + k * entries)
                total = at_least(total, term) if is_maximum else total + term
            store(place, total)


@inline
def _mirrored(number: int, items: int, threads: int) -> int:
    """The item that is as far from the end of a thread's share as this one is from its start."""
    owner = ((number + 1) * threads - 1) // items
    return items * owner // threads + items * (owner + 1) // threads - 1 - number


@Kernel
def walk(item: Item, p: Plan, routine: int, axes: Ints, settings: Ints, addresses: Ints, number: float) -> None:
    """For each axis from the last on, `axes` has its length, a box's, and each operand's bytes from box to box."""
    iteration, in_batch = item.lap % p.iterations, item.number
    if (p.iterations - iteration) & 2:  # the sweeps go back and forth, so that each starts with what is still in cache
        in_batch = _mirrored(in_batch, p.batch, p.threads)
    rest = item.lap // p.iterations * p.batch + in_batch
    if rest >= p.boxes:
        return
    box, stages = as_ints(item.scratch) + p.box_at, p.stages
    known = found = as_doubles(box + (4 + p.operands))
    last = p.iterations == 1
    if not last:
        part, entries = in_batch % p.parts, p.reductions * p.table_pitch
        known = as_doubles(item.shared) + in_batch // p.parts * (p.parts + 1) * entries
        found, last = known + (part + 1) * entries, iteration == p.iterations - 1
        if iteration & 1:
            _fold_parts(p, known, part)
            return
        stages &= (3 if last and part == 0 else 1) << (iteration >> 1)
    first_column = 0
    for i in range(p.operands):
        box[4 + i] = addresses[i]
    for axis in range(4):
        entry = axes + axis * (2 + p.operands)
        count = ceil_div(entry[0], entry[1])
        index, rest = rest % count, rest // count
        first_column = index * entry[1] if 3 - axis == COLUMNS else first_column
        box[3 - axis] = min(entry[1], entry[0] - index * entry[1])
        for i in range(p.operands):
            box[4 + i] += index * entry[2 + i]
    if p.kept_operand:
        memory = item.scratch if p.iterations == 1 else item.shared + in_batch * p.kept_size
        box[4 + p.kept_operand] = address_of(memory + p.kept_at)
    if box[POSITIONS] % p.repeats:
        settings += p.ragged_at
    else:
        box[POSITIONS] //= p.repeats
    for i in range(p.column_results if last else 0):
        fill(pointer_at(box[3 + p.operands - i], item.scratch), box[GROUPS] * box[COLUMNS], 0.0)
    call(routine, item.scratch, box, first_column, settings, stages, known, found, number)


def _parts(nbytes: int, are_few: bool, all_bytes: int) -> int:
    """Into how many parts a piece of memory is cut. If there `are_few` pieces, smaller ones are cut too.

    Each part has a fixed cost, so large work has large parts. Their number suits the usual numbers of threads.
    """
    if nbytes <= (_WHOLE_BYTES if are_few else _MOST_WHOLE_BYTES):
        return 1
    wanted = round_up(ceil_div(nbytes, clip(all_bytes // ITEMS, *_PART_BYTES)), 4)
    return clip(wanted, ceil_div(nbytes, _MOST_WHOLE_BYTES), ITEMS)


def _box_bytes(shape: Shape, itemsize: int) -> int:
    """The size of a box of short rows: large enough to hide its fixed cost, as long as that leaves enough boxes."""
    return clip(math.prod(shape) * itemsize // ITEMS, STREAM_BYTES // 4, _BOX_BYTES)


def _box_within_rows(shape: Shape, itemsize: int, least_examples: int) -> Shape:
    examples, groups, columns, positions = shape
    row_bytes, line = columns * positions * itemsize, LINE_BYTES // itemsize
    rows = clip(_box_bytes(shape, itemsize) // row_bytes, 1, _MOST_ROWS)
    box = clip(rows // groups, least_examples, examples), even_size(groups, rows, 1)
    parts = _parts(row_bytes, ceil_div(examples, box[0]) * groups < ITEMS // 2, examples * groups * row_bytes)
    if positions == 1:
        return *box, round_up(ceil_div(columns, parts), line), 1
    return *box, ceil_div(columns, parts), round_up(ceil_div(positions, max(parts // columns, 1)), line)


def _box_across_rows(shape: Shape, itemsize: int, repeats: int) -> Shape:
    """A box holds whole lines. Where they do not fill a row, the last box gets only the few positions left over."""
    examples, groups, columns, positions = shape
    lines, left_over = divmod(positions, repeats)
    box_groups = even_size(groups, STRIP_BYTES // (columns * itemsize), 1)
    nbytes = box_groups * columns * repeats * lines * itemsize
    pieces = examples * ceil_div(groups, box_groups)
    parts = _parts(nbytes, pieces < ITEMS // 6, pieces * nbytes)  # a part costs more here than within rows
    parts = max(parts, 2) if left_over else parts  # the row is cut anyway, so threads may as well share it
    box_lines = even_size(lines, max(ceil_div(lines, parts), _LEAST_LINES), 1)
    if left_over:
        box_lines = lines // ceil_div(lines, box_lines)
    return clip(STREAM_BYTES // nbytes, 1, SUM_TERMS), box_groups, columns, box_lines * repeats


def _repeats(width: int, positions: int, itemsize: int) -> int:
    """How many positions make a line. Few columns leave lanes empty, unless a line has several positions."""
    vector = WIDE_BYTES // itemsize
    if width >= 8 * vector:
        return 1
    if positions % (filling := vector // math.gcd(vector, width)) == 0:
        return filling
    divisor = max(count for count in range(1, 8 * vector // width + 1) if positions % count == 0)
    return filling if divisor * width < vector and positions >= _LEAST_RAGGED else divisor


def _elements(program: Program, inputs: Sequence[Any], results: Sequence[Array | None]) -> list[Array]:
    """The inputs and the results that vary with the element."""
    arrays = [value for kind, value in zip(program.inputs, inputs, strict=True) if kind is Kind.PER_ELEMENT]
    return arrays + [y for y in results[: program.element_results] if y is not None]


def _has_gaps(array: Array | View) -> bool:
    """Whether an array whose groups and columns are its fastest axes is a slice of a wider one."""
    return array.shape[POSITIONS] > 1 and array.strides[POSITIONS] > math.prod(array.shape[1:3]) * array.itemsize


def _across_rows(
    program: Program, inputs: Sequence[Any], results: Sequence[Array | None], repeats: int
) -> tuple[list[Any], list[Array | None]]:
    """The operands, with dense arrays in place of those that the routine for `GROUPS` cannot read or write."""

    def will_do(kind: Kind, value: Any) -> bool:
        if not isinstance(value, View):
            return True
        if kind is Kind.PER_ROW and ignores_columns(program):
            return value.shape[GROUPS] == 1 or value.strides[GROUPS] == value.itemsize
        return kind is not Kind.PER_ELEMENT or repeats == 1 or not _has_gaps(value)

    order = _ACROSS_ORDER
    kinds = [Kind.PER_ELEMENT] * program.element_results + [Kind.PER_ROW] * program.row_results
    read = [v if will_do(kind, v) else layout.dense(v, order) for kind, v in zip(program.inputs, inputs, strict=True)]
    pairs = zip(kinds, results, strict=False)
    return read, [y if y is None or will_do(kind, y) else layout.empty(y.shape, y, order) for kind, y in pairs]


def _settings(
    program: Program, arrays: Sequence[Array], vector_axis: int, repeats: int, box: Shape, p: Plan
) -> Settings:
    x = arrays[0]
    _, groups, columns, positions = x.shape
    size, row_length = dtypes.widened(x.dtype).itemsize, columns * positions
    large = x.nbytes * (program.inputs.count(Kind.PER_ELEMENT) + 1) >= 2 * UNCACHED_BYTES
    if vector_axis == GROUPS:
        run = groups * columns * repeats
        tile = clip(_TILE_BYTES // (run * size), *_TILE_LINES) & -_TILE_LINES[0]
        ahead, gapless = 2 * tile, box[GROUPS] == groups and not any(map(_has_gaps, arrays))
        large = large and all(array.strides[POSITIONS] * repeats % LINE_BYTES == 0 for array in arrays)
        large = large and x.itemsize == size  # a vector of 16-bit results is only half of a line
    else:
        run, tile = x.shape[vector_axis], max(STRIP_BYTES // (groups * row_length * size), 1)
        most = _L2_ROW_BYTES if large or any(sweep.is_dear for sweep in program.sweeps) else _L1_ROW_BYTES
        gapless = columns == 1 or positions == 1 or x.strides[COLUMNS] == positions * x.itemsize
        piece, following = (row_length, tile * box[GROUPS] * row_length) if gapless else (run, groups * run)
        ahead = following if piece * size <= most else _LEAD_BYTES // size
    is_read_back = any(sweep.keeps for sweep in program.sweeps) and not p.kept_operand
    uncached = large and run * x.itemsize % LINE_BYTES == 0 and not is_read_back
    return Settings(row_length, p.table_pitch, tile, ahead, gapless, repeats, uncached)


def _plan(program: Program, boxes: Shape, box: Shape, box_bytes: int, results: Sequence[Array | None]) -> Plan:
    """`boxes` has their number along each axis."""
    parts = boxes[COLUMNS] * boxes[POSITIONS] if program.reductions else 1
    p = Plan(math.prod(boxes), parts, column_results=program.column_results)
    together = max(_BATCH_BYTES // (p.parts * box_bytes), ceil_div(get_num_threads(), p.parts))
    p.batch = p.boxes if p.parts == 1 else min(together * p.parts, p.boxes)
    p.iterations = 1 if p.parts == 1 else 2 * len(program.sweeps) - 1
    wanted = [result is not None for result in results]
    last_stages = any(wanted[: program.element_results]) or p.column_results > 0, any(wanted[program.element_results :])
    p.stages = sum(needed << i for i, needed in enumerate([True] * (len(program.sweeps) - 1) + [*last_stages]))
    p.operands, p.reductions = len(program.inputs) + len(results) + p.column_results, len(program.reductions)
    p.maxima = sum(1 << i for i, kind in enumerate(program.reductions) if kind == "max")
    p.table_pitch = round_up(box[EXAMPLES] * box[GROUPS], WIDE_BYTES // 4)
    p.threads = min(get_num_threads(), p.batch)
    return p


def _operand(kind: Kind, value: Any, like: Array) -> Any:
    """An input as the kernel takes it. A plain number becomes one vector, which is read with steps of 0."""
    if kind is Kind.NUMBER:
        return None
    return value if isinstance(value, View) else np.full(WIDE_BYTES // like.itemsize, value, like.dtype)


def _steps(operand: Any, itemsize: int) -> Shape:
    """An operand's steps along the four axes, in units of `itemsize` bytes."""
    return broadcast_steps(operand.shape, operand.strides, 4, itemsize) if isinstance(operand, View) else (0, 0, 0, 0)


def _vector_axis(program: Program, inputs: Sequence[Any]) -> int:
    x = inputs[0]
    examples, groups, columns, positions = x.shape
    if positions > 1:
        return POSITIONS if x.strides[POSITIONS] == x.itemsize else GROUPS
    side_by_side = all(array.strides[GROUPS] == array.itemsize for array in _elements(program, inputs, ()))
    return GROUPS if columns == examples == 1 < groups and side_by_side else COLUMNS


def _halves(program: Program, operands: Sequence[Any]) -> Halves:
    """Which operands have 16 bits. An absent result counts as one like x, since that routine is compiled anyway."""
    results = range(len(program.inputs), len(program.inputs) + program.element_results)
    arrays = (operands[0] if value is None and i in results else value for i, value in enumerate(operands))
    return tuple((i, a.dtype.name) for i, a in enumerate(arrays) if isinstance(a, View) and a.dtype in dtypes.HALVES)


def _place_kept_values(p: Plan, schedule: Schedule, box: Shape, itemsize: int) -> None:
    """Adds room for each box's kept values behind the rest of the launch's memory."""
    p.kept_size = round_up(math.prod(box), LINE_BYTES // itemsize)
    if p.iterations == 1:
        p.kept_at = round_up(schedule.scratch_bytes, LINE_BYTES) // itemsize
        schedule.scratch_bytes = (p.kept_at + p.kept_size) * itemsize
    else:
        p.kept_at = round_up(schedule.shared_bytes, LINE_BYTES) // itemsize
        schedule.shared_bytes = (p.kept_at + p.batch * p.kept_size) * itemsize


def _schedule(program: Program, p: Plan, shape: Shape, itemsize: int) -> Schedule:
    examples, groups, columns, positions = shape
    entries = p.reductions * p.table_pitch
    schedule = Schedule(0, p.batch, iterations=ceil_div(p.boxes, p.batch) * p.iterations)
    schedule.work = examples * groups * (columns * positions * itemsize // VECTOR_BYTES + 4) * 8 * len(program.sweeps)
    schedule.scratch_bytes = 8 * (p.box_at + 4 + p.operands + entries)
    schedule.shared_bytes = 0 if p.parts == 1 else 8 * p.batch // p.parts * (p.parts + 1) * entries
    return schedule


def run(program: Program, inputs: Sequence[Any], results: Sequence[Array | None]) -> Array:
    """Adds the steps of a program, and returns its column sums as the rows of a matrix.

    The `PerElement` inputs, of which the first input is one, and the elements' results have all four axes. They are
    dense in one order, or are slices of the channels of channels-last arrays, or have contiguous columns and one
    position. The rest broadcast to them or are plain numbers. The results for elements come before those for rows. Any
    may be None.

    If the first input has 16 bits, any other input and the elements' results may be like it or be float32. The rows'
    results and the column sums are then float32.
    """
    x, wide = inputs[0], layout.widened(inputs[0])
    _, groups, columns, positions = x.shape
    size, width, count = wide.itemsize, groups * columns, program.column_results
    if not x.size:
        return layout.zeros((count, width), wide)
    vector_axis = _vector_axis(program, inputs)
    repeats = _repeats(width, positions, size) if vector_axis == GROUPS else 1
    given_results, sliced = results, vector_axis == GROUPS and any(map(_has_gaps, _elements(program, inputs, results)))
    if vector_axis == GROUPS:
        assert columns == 1 or not ignores_columns(program)
        inputs, results = _across_rows(program, inputs, results, repeats)
        box = _box_across_rows(x.shape, size, repeats)
    else:
        box = _box_within_rows(x.shape, size, _LEAST_TERMS if count and vector_axis == COLUMNS else 1)
    box = tuple(map(min, box, x.shape))
    boxes = tuple(map(ceil_div, x.shape, box))
    p = _plan(program, boxes, box, math.prod(box) * size, results)

    operands = [_operand(kind, value, wide) for kind, value in zip(program.inputs, inputs, strict=True)] + [*results]
    halves = _halves(program, operands)
    keeps_apart = has_kept_operand(program, halves)
    if any(sweep.keeps for sweep in program.sweeps) and not keeps_apart and results[0] is None:
        operands[len(inputs)] = layout.empty(x.shape, x, layout.order_of(x))
    sizes = [x.itemsize if i in dict(halves) else size for i in range(len(operands) + keeps_apart + count)]
    given = [*map(_steps, operands, sizes)]
    if keeps_apart:
        p.kept_operand, p.operands = len(operands), p.operands + 1
        given.append(dense_strides(box, _ACROSS_ORDER if vector_axis == GROUPS else None, 1))
        operands.append(None)
    steps = np.array(given + [(0, columns, 1, 0)] * count, np.int64)
    box_steps = steps * box * np.array(sizes)[:, None]
    sums = layout.empty((boxes[EXAMPLES], boxes[POSITIONS], count, width), wide)
    box_steps[len(operands) :, [EXAMPLES, POSITIONS]] = sums.strides[:2]
    operands += [sums[:, :, i] for i in range(count)]
    axes = np.array([x.shape, box, *box_steps], np.int64).T[::-1].copy()
    arrays = _elements(program, inputs, results)
    settings = np.array([
        np.append(_settings(program, arrays, vector_axis, n, box, p), (steps * (1, 1, 1, n)).T)
        for n in (repeats, 1)
    ])  # fmt: skip
    p.repeats, p.ragged_at = repeats, settings.shape[1]

    if vector_axis == GROUPS:
        p.box_at = ceil_div(table_bytes(program, box[GROUPS] * columns * repeats, size), 8)
    schedule = _schedule(program, p, x.shape, size)
    if keeps_apart:
        _place_kept_values(p, schedule, box, size)
    routine = sweep_routine(program, vector_axis, sliced, halves).address(wide.dtype)
    number = dict(zip(program.inputs, inputs, strict=True)).get(Kind.NUMBER, 0.0)
    walk.add_step(wide.dtype, schedule, p, routine, axes, settings, tuple(operands), number)
    for result, wanted in zip(results, given_results, strict=True):
        if result is not None:
            layout.write_back(result, wanted)
    return sum_to(sums, (1, 1, count, width), layout.row_major(4))[0, 0] if count else sums[0, 0]
