"""Runs the programs of `formulas.rows`: cuts their four axes into boxes, and has the program's routine sweep each.

A work item is one box. If that holds whole rows, it takes them through all sweeps while they are in cache. Long rows
are cut into *parts* instead, so that a few of them fill all cores. A batch of such rows, which fits the last-level
cache, then has an iteration for each sweep, and between two sweeps one that folds the parts' reductions together.

Each box has column sums of its own, which a second step adds up. The boxes follow from the shape alone.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hotloop.kernels.core import layout
from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.strides import Shape, broadcast_steps
from hotloop.kernels.core.views import View
from hotloop.kernels.formulas.rows import COLUMNS, EXAMPLES, GROUPS, POSITIONS, SAMPLE, Kind, Program

from . import sweeps
from .copying import fill
from .jit.integers import ceil_div, clip, even_size, round_up
from .jit.memory import Ints, Struct, as_doubles, as_ints, call, pointer_at, struct
from .jit.target import VECTOR_BYTES
from .runtime.launcher import Item, Kernel, Schedule
from .sums import sum_to
from .tuning import ITEMS, LINE_BYTES, STREAM_BYTES, STRIP_BYTES, SUM_TERMS, UNCACHED_BYTES

_WHOLE_BYTES = 4 * STREAM_BYTES  # a row up to this size is never cut
_MOST_WHOLE_BYTES = 16 * STREAM_BYTES  # and one beyond this size always is
_PART_BYTES, _BATCH_BYTES = 2 * STREAM_BYTES, 4 << 20  # of each operand
_LEAST_LINES = 128  # in a part, for it to be worth the spreading and folding that go with each sweep
_LEAST_TERMS = 8  # in a box's column sums, which would otherwise take as much memory as its elements
_TILE_BYTES, _TILE_LINES = 8 << 10, (4, 32)  # of each operand in a tile of lines, and the bounds on their number
_BOX_BYTES, _MOST_ROWS = 2 * STREAM_BYTES, 4 * SUM_TERMS  # the most in a box of short rows
_SHORT_BYTES, _LEAD_BYTES = 32 << 10, 1 << 10  # a prefetch leads by a tile of short rows, and by this within long ones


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
    entries: int  # in a box's table, which has the reductions of each of its rows
    box_at: int  # in scratch, in words: the box's lengths and addresses, and then its table


@Kernel
def walk(item: Item, p: Plan, routine: int, axes: Ints, settings: Ints, addresses: Ints, number: float) -> None:
    """For each axis from the last on, `axes` has its length, a box's, and each operand's bytes from box to box."""
    rest = item.lap // p.iterations * p.batch + item.number
    if rest >= p.boxes:
        return
    box, stages = as_ints(item.scratch) + p.box_at, p.stages
    known = found = as_doubles(box + (4 + p.operands))
    last = p.iterations == 1
    if not last:
        iteration, part = item.lap % p.iterations, item.number % p.parts
        known = as_doubles(item.shared) + item.number // p.parts * (p.parts + 1) * p.entries
        found, last = known + (part + 1) * p.entries, iteration == p.iterations - 1
        if iteration & 1:
            for i in range(part * p.entries // p.parts, (part + 1) * p.entries // p.parts):
                total, is_maximum = known[p.entries + i], p.maxima >> i % p.reductions & 1
                for k in range(2, p.parts + 1):
                    term = known[k * p.entries + i]
                    total = (term if term > total else total) if is_maximum else total + term
                known[i] = total
            return
        stages &= (3 if last and part == 0 else 1) << (iteration >> 1)
    for i in range(p.operands):
        box[4 + i] = addresses[i]
    for axis in range(4):
        entry = axes + axis * (2 + p.operands)
        count = ceil_div(entry[0], entry[1])
        index, rest = rest % count, rest // count
        box[3 - axis] = min(entry[1], entry[0] - index * entry[1])
        for i in range(p.operands):
            box[4 + i] += index * entry[2 + i]
    for i in range(p.column_results if last else 0):
        fill(pointer_at(box[3 + p.operands - i], item.scratch), box[GROUPS] * box[COLUMNS], 0.0)
    call(routine, item.scratch, box, settings, stages, known, found, number)


def _parts(nbytes: int, count: int) -> int:
    """Into how many parts each of `count` pieces of memory is cut."""
    whole = nbytes <= (_WHOLE_BYTES if count < ITEMS // 2 else _MOST_WHOLE_BYTES)
    return 1 if whole else clip(ceil_div(nbytes, _PART_BYTES), ceil_div(nbytes, _MOST_WHOLE_BYTES), ITEMS)


def _box_bytes(shape: Shape, itemsize: int) -> int:
    """The size of a box of short rows: large enough to hide its fixed cost, as long as that leaves enough boxes."""
    return clip(math.prod(shape) * itemsize // ITEMS, STREAM_BYTES // 4, _BOX_BYTES)


def _box_within_rows(shape: Shape, itemsize: int, least_examples: int) -> Shape:
    examples, groups, columns, positions = shape
    row_bytes, line = columns * positions * itemsize, LINE_BYTES // itemsize
    rows = clip(_box_bytes(shape, itemsize) // row_bytes, 1, _MOST_ROWS)
    box = clip(rows // groups, least_examples, examples), even_size(groups, rows, 1)
    parts = _parts(row_bytes, ceil_div(examples, box[0]) * groups)
    if positions == 1:
        return *box, round_up(ceil_div(columns, parts), line), 1
    return *box, ceil_div(columns, parts), round_up(ceil_div(positions, max(parts // columns, 1)), line)


def _box_across_rows(shape: Shape, itemsize: int, repeats: int) -> Shape:
    """The positions of `shape` count lines."""
    examples, groups, columns, lines = shape
    box_groups = even_size(groups, STRIP_BYTES // (columns * itemsize), 1)
    nbytes = box_groups * columns * repeats * lines * itemsize
    parts = _parts(nbytes, examples * ceil_div(groups, box_groups))
    return (
        clip(STREAM_BYTES // nbytes, 1, SUM_TERMS),
        box_groups,
        columns,
        even_size(lines, max(ceil_div(lines, parts), _LEAST_LINES), 1),
    )


def _repeats(width: int, positions: int, itemsize: int) -> int:
    """How many positions make a line. Few columns leave lanes empty, unless a line has several positions."""
    lanes = sweeps.WIDE_BYTES // itemsize
    return math.gcd(lanes // math.gcd(lanes, width), positions) if width < 8 * lanes else 1


def _settings(program: Program, x: Array, vector_axis: int, repeats: int, box: Shape) -> sweeps.Settings:
    _, groups, columns, positions = x.shape
    size, row_length = x.itemsize, columns * positions
    if vector_axis == GROUPS:
        run = groups * columns * repeats
        tile = clip(_TILE_BYTES // (run * size), *_TILE_LINES)
        ahead, sampled, length, multiple = tile * run, POSITIONS, positions // repeats, 1
    else:
        tile = max(STRIP_BYTES // (groups * row_length * size), 1)
        ahead = tile * box[GROUPS] * row_length if row_length * size <= _SHORT_BYTES else _LEAD_BYTES // size
        sampled, multiple = vector_axis, sweeps.WIDE_BYTES // size
        run = length = x.shape[vector_axis]
    sample = min(round_up(ceil_div(box[sampled], SAMPLE), multiple), box[sampled])
    sample_length = (length // box[sampled] * sample + min(length % box[sampled], sample)) * row_length // length
    large = x.nbytes * (program.inputs.count(Kind.PER_ELEMENT) + 1) >= 2 * UNCACHED_BYTES
    uncached = large and run * size % LINE_BYTES == 0 and not any(sweep.keeps for sweep in program.sweeps)
    return sweeps.Settings(row_length, sample, sample_length, tile, ahead, box[GROUPS] == groups, repeats, uncached)


def _plan(program: Program, boxes: Shape, box: Shape, box_bytes: int, results: Sequence[Array | None]) -> Plan:
    """`boxes` has their number along each axis."""
    p = Plan(math.prod(boxes), boxes[COLUMNS] * boxes[POSITIONS], column_results=program.column_results)
    p.batch = p.boxes if p.parts == 1 else min(max(_BATCH_BYTES // (p.parts * box_bytes), 1) * p.parts, p.boxes)
    p.iterations = 1 if p.parts == 1 else 2 * len(program.sweeps) - 1
    wanted = [result is not None for result in results]
    last_stages = any(wanted[: program.element_results]) or p.column_results > 0, any(wanted[program.element_results :])
    p.stages = sum(needed << i for i, needed in enumerate([True] * (len(program.sweeps) - 1) + [*last_stages]))
    p.operands, p.reductions = len(program.inputs) + len(results) + p.column_results, len(program.reductions)
    p.maxima = sum(1 << i for i, kind in enumerate(program.reductions) if kind == "max")
    p.entries = box[EXAMPLES] * box[GROUPS] * p.reductions
    return p


def _operand(kind: Kind, value: Any, like: Array) -> Any:
    """An input as the kernel takes it. A plain number becomes one vector, which is read with steps of 0."""
    if kind is Kind.NUMBER:
        return None
    return value if isinstance(value, View) else np.full(sweeps.WIDE_BYTES // like.itemsize, value, like.dtype)


def run(program: Program, inputs: Sequence[Any], results: Sequence[Array | None]) -> Array:
    """Adds the steps of a program, and returns its column sums as the rows of a matrix.

    The first input has all four axes and is dense, with its positions or its columns last. Other `PerElement` inputs
    and the elements' results are laid out like it, and the rest broadcast to it or are plain numbers. The results for
    elements come before those for rows. Any may be None.
    """
    x, size = inputs[0], inputs[0].itemsize
    examples, groups, columns, positions = x.shape
    width, count = groups * columns, program.column_results
    if not x.size:
        return layout.zeros((count, width), x)
    vector_axis = COLUMNS if positions == 1 else POSITIONS if x.strides[POSITIONS] == size else GROUPS
    repeats = _repeats(width, positions, size) if vector_axis == GROUPS else 1
    shape = examples, groups, columns, positions // repeats
    if vector_axis == GROUPS:
        box = _box_across_rows(shape, size, repeats)
    else:
        box = _box_within_rows(shape, size, _LEAST_TERMS if count and vector_axis == COLUMNS else 1)
    box = tuple(map(min, box, shape))
    boxes = tuple(map(ceil_div, shape, box))
    p = _plan(program, boxes, box, math.prod(box) * repeats * size, results)

    operands = [_operand(kind, value, x) for kind, value in zip(program.inputs, inputs, strict=True)] + [*results]
    if results[0] is None and any(sweep.keeps for sweep in program.sweeps):
        operands[len(inputs)] = layout.empty(x.shape, x, (0, 3, 1, 2) if vector_axis == GROUPS else None)
    given = [broadcast_steps(a.shape, a.strides, 4, size) if isinstance(a, View) else (0, 0, 0, 0) for a in operands]
    steps = np.array(given + [(0, columns, 1, 0)] * count, np.int64) * (1, 1, 1, repeats)
    box_steps, sums = steps * box * size, layout.empty((boxes[EXAMPLES], boxes[POSITIONS], count, width), x)
    box_steps[len(operands) :, [EXAMPLES, POSITIONS]] = sums.strides[:2]
    operands += [sums[:, :, i] for i in range(count)]
    axes = np.array([shape, box, *box_steps], np.int64).T[::-1].copy()
    settings = np.append(_settings(program, x, vector_axis, repeats, box), steps.T)

    if vector_axis == GROUPS:
        p.box_at = ceil_div(sweeps.table_bytes(program, box[GROUPS] * columns * repeats, size), 8)
    schedule = Schedule(0, p.batch, iterations=ceil_div(p.boxes, p.batch) * p.iterations)
    schedule.work = examples * groups * (columns * positions * size // VECTOR_BYTES + 4) * 8 * len(program.sweeps)
    schedule.scratch_bytes = 8 * (p.box_at + 4 + p.operands + p.entries)
    schedule.shared_bytes = 0 if p.parts == 1 else 8 * p.batch // p.parts * (p.parts + 1) * p.entries
    routine = sweeps.routine(program, vector_axis).address(x.dtype)
    number = dict(zip(program.inputs, inputs, strict=True)).get(Kind.NUMBER, 0.0)
    walk.add_step(x.dtype, schedule, p, routine, axes, settings, tuple(operands), number)
    return sum_to(sums, (1, 1, count, width), layout.row_major(4))[0, 0] if count else sums[0, 0]
