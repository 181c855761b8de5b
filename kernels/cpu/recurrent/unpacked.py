"""The time loop's GEMMs on weights that are not packed, for calls of so few steps that packing them would not pay.

The forward pass takes dot products with the weights' rows. The backward pass copies a small block of the weights to L1
just before it uses that. Either way, each weight comes from memory once.
"""

from hotloop.kernels.cpu.copying import copy_block
from hotloop.kernels.cpu.gemm.dots import dot_width, multiply_columns
from hotloop.kernels.cpu.jit.compiler import Routine, inline
from hotloop.kernels.cpu.jit.integers import round_up
from hotloop.kernels.cpu.jit.memory import Ints, Ptr, call, itemsize, local_ints, null, prefetch
from hotloop.kernels.cpu.simd.vector import lanes, load, store
from hotloop.kernels.cpu.tuning import LINE_BYTES

from .plan import UNPACKED_DEPTH, Matrix


def _multiply_transposed(a: Ptr, rows: Ints, count: int, m: Matrix, w: Ptr, low: int, high: int, c: Ptr) -> None:
    """The listed rows of `a` times the weights of the units from `low` up to `high`. The rows of `c` are blended."""
    step = lanes(w)
    for gate in range(m.gates):
        for unit in range(low, min(high, m.units), dot_width(w)):
            b, lane = w + (m.first_row + gate * m.units + unit) * m.row, unit & step - 1
            column = (unit - lane - low) * m.gates + gate * step + lane
            multiply_columns(a, rows, count, m.terms, b, m.row, m.units - unit, c + column)


@inline
def _copy_panel(source: Ptr, row: int, column: int, depth: int, width: int, dest: Ptr, ahead: int) -> None:
    """Pack one panel, and prefetch the weights that are `ahead` of it."""
    pitch, line = round_up(width, lanes(dest)), LINE_BYTES // itemsize(source)
    if column != 1 or pitch != width:
        copy_block(source, row, column, dest, pitch, 1, depth, width, 0)
        return
    for k in range(depth):
        for j in range(0, width, line):
            prefetch(source + (k * row + j + ahead))
        for j in range(0, width, lanes(dest)):
            store(dest + (k * width + j), load(source + (k * row + j)))


def _multiply(
    a: Ptr, rows: Ints, count: int, columns: Ints, terms: int, w: Ptr, row: int, column: int, panel: int, c: Ptr,
    width: int, add: int, product: int, spacing: int, room: Ptr,
) -> None:  # fmt: skip
    """The listed rows of `a` times the (terms, width) weights. The other arguments are those of `multiply_panels`."""
    ranges, depth = local_ints(2), UNPACKED_DEPTH
    ranges[0], ranges[1] = terms, 0
    for k in range(0, terms, depth):
        stop = min(k + depth, terms)
        for j in range(0, width, panel):
            part, ahead = min(panel, width - j), panel if j + panel < width else depth * row - j
            _copy_panel(w + (k * row + j * column), row, column, stop - k, part, room, ahead)
            b = room + -k * round_up(part, lanes(w))
            call(product, a, rows, count, columns, k, stop, ranges, b, c + j, part, null(c), add or k, spacing)


multiply_transposed, multiply = Routine(_multiply_transposed), Routine(_multiply)
