"""Planning a GEMM: its tile, and whether its sum is split over several blocks (split-K)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hotloop.kernels.core import devices, layout
from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.integers import ceil_div, clip, round_up
from hotloop.kernels.core.strides import Shape
from hotloop.kernels.cuda import elementwise, sums
from hotloop.kernels.cuda.epilogue import IDENTITY
from hotloop.kernels.cuda.jit import indexing
from hotloop.kernels.cuda.runtime.launcher import Launch
from hotloop.kernels.cuda.tuning import BLOCKS, SPLIT_ELEMENTS, SPLIT_TERMS, TileShape, tiles_for
from hotloop.kernels.formulas import tracing
from hotloop.kernels.formulas.epilogue import Epilogue

from . import fma, mma
from .addressing import Image, Operand, Plan, Reading, Side
from .factors import Precision

LARGEST = 2**31 - 1024  # of m, n and k, which the kernel keeps in 32 bits


def side(lengths: Shape, steps: Shape, moves: Shape = (0, 0, 0), origin: int = 0, multiple: int = 1) -> Side:
    """A side whose index has up to four digits. The first length is rounded up to a `multiple`."""
    padded = [round_up(lengths[0], multiple), *lengths[1:], 1, 1, 1][:3]
    return Side(tuple(map(indexing.divisor, padded)), (*steps, 0, 0, 0)[:4], lengths[0], moves, origin)


def plain_operand(outer: int, inner: int, batch_steps: Sequence[int]) -> Operand:
    """A matrix that is not gathered, from its steps along m or n, along k, and along the two axes of the batch."""
    return Operand(side((1,), (outer,)), side((1,), (inner,)), 0, (batch_steps[0], batch_steps[1]))


class Problem(NamedTuple):
    """A GEMM without its result C, which is an array (outer batch, inner batch, up to four axes of rows, columns)."""

    a: Operand
    b: Operand
    k: int
    precision: Precision
    a_along_k: bool
    b_along_k: bool
    image: Image = Image()
    position_bits: int = 0  # if A is gathered. With its taps as rows, those of C are rounded up to vectors too


def _tile(tiles: Sequence[TileShape], m: int, n: int, batch: int, k: int) -> TileShape:
    """The widest tile that wastes little and gives enough blocks."""
    for tile in tiles:
        blocks = batch * ceil_div(m, tile.rows) * ceil_div(n, tile.columns)
        fits = 4 * n >= 3 * round_up(n, tile.columns) and 2 * m > round_up(m, tile.rows)
        if fits and blocks * max(k // SPLIT_TERMS[0], 1) >= BLOCKS // 4:
            break
    return tile


def _launch(problem: Problem, result: Array, bias_step: int, epilogue: Epilogue, add: bool) -> Launch:
    a, b, k, precision, a_along_k, b_along_k, image, position_bits = problem
    shape, dtype, steps = result.shape, precision.dtype, indexing.steps(result)
    rows = side(shape[-2:1:-1], steps[-2:1:-1], multiple=precision.vector if position_bits and not a_along_k else 1)
    m, n, batch = rows.lengths[0].value * math.prod(shape[2:-2]), shape[-1], shape[0] * shape[1]
    if max(m, n, k) > LARGEST:
        raise ValueError(f"a product on the GPU must have at most {LARGEST} rows, columns and terms; got {m, n, k}")
    tile = _tile(tiles_for(devices.facts(devices.number(result)).capability)[precision.name], m, n, batch, k)
    grid = ceil_div(n, tile.columns), ceil_div(m, tile.rows)
    to_fill = BLOCKS * 256 // tile.threads // (batch * math.prod(grid))
    wanted = max(to_fill, min(k // SPLIT_TERMS[1], SPLIT_ELEMENTS // (batch * m * n)))
    span = round_up(ceil_div(max(k, 1), clip(k // SPLIT_TERMS[0], 1, max(wanted, 1))), tile.depth)
    splits = max(ceil_div(k, span), 1)
    c = Operand(rows, side((n,), steps[-1:]), 0, (steps[1], steps[0]))
    divisors = tuple(map(indexing.divisor, (*grid, splits, shape[1])))
    operands = tuple((s[-1], *(*s[-2:1:-1], 0, 0, 0)[:4], s[1], s[0]) for s in map(indexing.steps, epilogue.operands))
    plan = Plan(m, n, k, divisors, span, math.prod(shape), image, a, b, c, bias_step, int(add), operands)
    facts = tile, Reading(a_along_k, position_bits), Reading(b_along_k), epilogue.source, len(operands)
    if precision.on_tensor_cores:
        kernel, shared_bytes = mma.kernel(dtype, dtype.itemsize, *facts), mma.shared_bytes(dtype, tile)
    else:
        kernel, shared_bytes = fma.kernel(dtype, *facts), fma.shared_bytes(dtype, tile)
    return Launch(kernel, plan, batch * math.prod(grid) * splits, shared_bytes)


def _after_split(epilogue: Epilogue, has_bias: bool, add: bool) -> str:
    """The source of the formula that finishes a split sum. It takes the sum, the operands, the bias and the old c."""
    count = 1 + len(epilogue.operands)
    values = tracing.arguments(count + has_bias + add)
    z = values[0] + values[count] if has_bias else values[0]
    y = tracing.operation(f"epilogue(({'{}, ' * count}))[0]", [z, *values[1:count]])
    return epilogue.source.replace("def formula", "def epilogue") + tracing.source([y + values[-1] if add else y], {})


def run(
    problem: Problem, a: Array, b: Array, c: Array, bias: Array | None = None, epilogue: Epilogue | None = None,
    add: bool = False,
) -> None:  # fmt: skip
    """Set, or add to, `c` from `epilogue(a @ b + bias)`. The contiguous bias is (columns,) or (groups, columns)."""
    fused = epilogue or IDENTITY
    launch = _launch(problem, c, c.shape[-1] * (bias is not None and bias.ndim == 2), fused, add)
    if (splits := launch.plan.grid[2].value) == 1:
        return launch.add_step(a, b, c, bias, fused.operands)
    shift = [] if bias is None else [bias.reshape(-1, *[1] * (c.ndim - 3), c.shape[-1])]
    is_final, wide = epilogue is None and not shift and not add, layout.widened(c)
    parts, total = layout.empty((splits, *c.shape), wide), c if is_final else layout.empty(c.shape, wide)
    _launch(problem, parts[0], 0, IDENTITY, False).add_step(a, b, parts, None, ())
    sums.add([parts], [total])
    if not is_final:
        elementwise.run(_after_split(fused, bool(shift), add), [total, *fused.operands, *shift, *[c] * add], [c])
