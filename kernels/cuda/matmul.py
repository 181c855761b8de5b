"""Planning a product: its tile and the slices of its sum. And `matmul` itself."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core import devices, layout, settings
from hotloop.kernels.core.checks import Array, DType, Shape
from hotloop.kernels.cpu.activation import Activation
from hotloop.kernels.cpu.jit.integers import ceil_div, clip, round_up

from . import elementwise, sums
from .gemm import microkernel
from .gemm.microkernel import Operand, Plan, Side, Tile
from .jit import indexing
from .jit.indexing import BLOCKS
from .runtime.launcher import Launch

LARGEST = 2**31 - 1024  # of m, n and k, and of a coordinate, which the kernel keeps in 32 bits
_SPANS = 256, 16384  # the terms in a slice of the sum: at least, and if memory allows at most
_MOST_PARTS = 1 << 24  # elements of all slices
_UNBOUNDED = -math.inf, math.inf


def side(
    lengths: Shape, steps: Shape, moves: Shape = (0, 0, 0), origins: Shape = (0, 0, 0), quads: bool = False
) -> Side:
    """From up to four digits."""
    padded = [round_up(lengths[0], 4) if quads else lengths[0], *lengths[1:], 1, 1, 1][:3]
    return Side(tuple(map(indexing.divisor, padded)), (*steps, 0, 0, 0)[:4], lengths[0], moves, origins)


class Problem(NamedTuple):
    """All but C, which is an array (outer batch, inner batch, up to four axes of rows, columns)."""

    a: Operand
    b: Operand
    k: int
    a_along_k: bool
    image: Shape = ()  # if A is gathered. With its taps as rows, those of C are rounded up to quads too


def _tile(size: int, m: int, n: int, batch: int, k: int) -> Tile:
    """The widest that wastes little and gives enough blocks."""
    for tile in microkernel.TILES[size]:
        blocks = batch * ceil_div(m, tile.rows) * ceil_div(n, tile.columns)
        fits = 4 * n >= 3 * round_up(n, tile.columns) and 2 * m > round_up(m, tile.rows)
        if fits and blocks * max(k // _SPANS[0], 1) >= BLOCKS // 4:
            break
    return tile


@functools.lru_cache(maxsize=1024)
def _launch(
    problem: Problem, dtype: DType, shape: Shape, strides: Shape, bias_step: int, add: bool, tensor_cores: bool
) -> Launch:
    a, b, k, a_along_k, image = problem
    steps, quads = indexing.steps_of(shape, strides, dtype.itemsize, len(shape)), bool(image) and not a_along_k
    rows = side(shape[-2:1:-1], steps[-2:1:-1], quads=quads)
    m, n, batch = rows.lengths[0].value * math.prod(shape[2:-2]), shape[-1], shape[0] * shape[1]
    if max(m, n, k) > LARGEST:
        raise ValueError(f"a product on the GPU must have at most {LARGEST} rows, columns and terms; got {m, n, k}")
    tile = _tile(dtype.itemsize, m, n, batch, k)
    grid = ceil_div(n, tile.columns), ceil_div(m, tile.rows)
    wanted = max(
        BLOCKS * 256 // tile.threads // (batch * math.prod(grid)), min(k // _SPANS[1], _MOST_PARTS // (batch * m * n))
    )
    span = round_up(ceil_div(max(k, 1), clip(k // _SPANS[0], 1, max(wanted, 1))), tile.depth)
    slices = max(ceil_div(k, span), 1)
    c = Operand(rows, side((n,), steps[-1:]), 0, (steps[1], steps[0]))
    divisors = tuple(map(indexing.divisor, (*grid, slices, shape[1])))
    plan = Plan(m, n, k, divisors, span, math.prod(shape), image or (0, 0, 0), a, b, c, bias_step, int(add))
    b_along_k = b.inner.steps[0] == 1 and b.outer.steps[0] != 1 and not image
    kernel = microkernel.kernel(dtype, tile, a_along_k, b_along_k, bool(image), tensor_cores)
    return Launch(kernel, plan, batch * math.prod(grid) * slices, tile.shared * dtype.itemsize)


def _sum(*terms: Any) -> Any:
    return sum(terms[1:], terms[0])


def run(
    problem: Problem, a: Array, b: Array, c: Array, bias: Array | None = None, activation: Activation | None = None,
    add: bool = False,
) -> None:  # fmt: skip
    """The contiguous bias is (columns,), or (inner batch, columns). A clamp is fused, and any other activation not."""
    tensor_cores = c.itemsize == 4 and settings.get_allow_tf32()
    bias_step = c.shape[-1] * (bias is not None and bias.ndim == 2)
    launch = _launch(problem, c.dtype, c.shape, c.strides, bias_step, bool(add), tensor_cores)
    if (slices := launch.plan.grid[2].value) == 1:
        bounds = activation and activation.bounds
        launch(a, b, c, bias, *bounds or _UNBOUNDED)
        elementwise.activate(None if bounds else activation, c, c)
        return
    parts = layout.empty((slices, *c.shape), c)
    _launch(problem, c.dtype, c.shape, parts.strides[1:], 0, False, tensor_cores)(a, b, parts, None, *_UNBOUNDED)
    total = layout.empty(c.shape, c) if add else c
    sums.add([parts], [total])
    terms = [total, *[c] * add, *([] if bias is None else [bias.reshape(-1, *[1] * (c.ndim - 3), c.shape[-1])])]
    if len(terms) > 1:
        elementwise.apply(_sum, terms, c)
    elementwise.activate(activation, c, c)


def operand(outer: int, inner: int, batch_steps: Sequence[int]) -> Operand:
    """A plain matrix with these steps."""
    return Operand(side((1,), (outer,)), side((1,), (inner,)), 0, (batch_steps[0], batch_steps[1]))


@functools.lru_cache(maxsize=1024)
def _plain(size: int, shape: Shape, *layouts: elementwise.Layout) -> tuple[Problem, Shape, Shape] | None:
    """With C's shape and strides as `run` takes it. None if the batch needs more than two axes."""
    a, b, c = (indexing.steps_of(*own, size, len(shape)) for own in layouts)
    batch = indexing.merged([*zip(shape, a, b, c, strict=True)][-3::-1])
    if len(batch) > 2:
        return None
    lengths, *steps = zip(*batch, *[(1, 0, 0, 0)] * (2 - len(batch)), strict=True)
    left, right = operand(a[-2], a[-1], steps[0]), operand(b[-1], b[-2], steps[1])
    problem = Problem(left, right, layouts[0][0][-1], a[-1] == 1 or a[-2] != 1)
    return problem, (*lengths[::-1], *shape[-2:]), tuple(step * size for step in (*steps[2][::-1], *c[-2:]))


def matmul(
    a: Array, b: Array, c: Array, bias: Array | None = None, activation: Activation | None = None, add: bool = False
) -> None:
    """Set, or add to, `c` from `a @ b`, whose batch axes broadcast to its own."""
    if not c.size:
        return
    if c.ndim > 2 and b.ndim == 2:
        with contextlib.suppress(ValueError):  # where the rows have one step, the batch is one tall matrix
            a, c = (v.reshape(math.prod(v.shape[:-1]), v.shape[-1], copy=False) for v in (a, c))
    found = _plain(c.itemsize, c.shape, (a.shape, a.strides), (b.shape, b.strides), (c.shape, c.strides))
    if found is not None:
        return run(found[0], a, b, devices.strided(c, *found[1:]), bias, activation, add)
    for left, right, result in zip(*(np.broadcast_to(v, c.shape[:-2] + v.shape[-2:]) for v in (a, b, c)), strict=True):
        matmul(left, right, result, bias, activation, add)
