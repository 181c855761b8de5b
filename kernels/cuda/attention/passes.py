"""Planning attention's passes: on the tensor cores if the arrays have 16 bits and a tile holds a head's features."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hotloop.kernels.core import devices, dtypes, layout
from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.integers import ceil_div, round_up
from hotloop.kernels.core.problems import Attention
from hotloop.kernels.cuda.copying import uploaded
from hotloop.kernels.cuda.gemm import factors
from hotloop.kernels.cuda.jit import indexing
from hotloop.kernels.cuda.runtime.launcher import Launch
from hotloop.kernels.cuda.tuning import ATTENTION_BY_FMA, TileShape, tiles_for

from . import fma, kernels, mma
from .scores import Arrays, Plan, Variant

_MOST_JOINT_SUMS = 1024  # of dk in a warp, up to which its registers hold those of dv too


class _Pass(NamedTuple):
    """The launches of one pass, which all have one tile."""

    problem: Attention
    arrays: Arrays
    tile: TileShape
    on_tensor_cores: bool

    def add_step(self, result: str, grid: Sequence[int]) -> None:
        """Launch the kernel for a result, with a block for each index in `grid`, whose first axis is the fastest."""
        problem, arrays, tile, on_tensor_cores = self
        plan = Plan(
            grid=tuple(map(indexing.divisor, grid[:-1])),
            batch=problem.batch,
            heads=problem.heads,
            sharing=indexing.divisor(problem.heads // problem.groups),
            queries=problem.queries,
            keys=problem.keys,
            features=problem.features,
            value_features=problem.value_features,
            causal=problem.causal,
            steps=Arrays(*((0,) * 4 if array is None else indexing.steps(array) for array in arrays)),
        )
        # Beside slower products, looking for a mask costs too little to be worth another compilation.
        variant = Variant(problem.score, is_plain=on_tensor_cores and arrays.mask is None and not problem.dropout)
        allowed, dtype = None, dtypes.widened(arrays.q.dtype)
        if arrays.mask is not None and arrays.mask.dtype == np.bool_:
            allowed, arrays = arrays.mask, arrays._replace(mask=None)
        size = mma.shared_bytes(tile, 1 if result == "y" else 2) if on_tensor_cores else fma.shared_bytes(tile, dtype)
        launch = Launch(kernels.kernel(dtype, result, on_tensor_cores, tile, variant), plan, math.prod(grid), size)
        numbers = problem.scale, problem.dropout, 1 / (1 - problem.dropout)
        launch.add_step(tuple(arrays), allowed, numbers, (problem.random_key, problem.random_start))

    def by_queries(self, features: int) -> tuple[int, ...]:
        problem, tile = self.problem, self.tile
        return ceil_div(features, tile.depth), ceil_div(problem.queries, tile.rows), problem.heads, problem.batch


def _planned(name: str, problem: Attention, arrays: Arrays) -> _Pass:
    """The pass whose tiles have this name in the tuning table, with the arrays as its kernels read them."""
    if (mask := arrays.mask) is not None:  # with a length of 1 along each axis on which it is broadcast
        arrays = arrays._replace(mask=uploaded(mask[tuple(slice(None if stride else 1) for stride in mask.strides)]))
    tiles = tiles_for(devices.facts(devices.number(arrays.q)).capability)[name]
    tile = next((tile for tile in tiles if tile.depth >= max(problem.features, problem.value_features)), None)
    if arrays.q.dtype not in dtypes.HALVES or tile is None:
        return _Pass(problem, arrays, ATTENTION_BY_FMA, False)
    if mask is not None or problem.dropout or problem.score:  # these need registers for each score
        columns = max(tile.columns // 2, 16, tile.threads * 8 // tile.depth)  # a thread copies a chunk or more
        tile = tile._replace(columns=columns, warp_columns=columns)
    precision, given = factors.precision_of(arrays.q, arrays.k), arrays._asdict()
    readable = {n: factors.with_vectors(given[n], precision) for n in ("q", "k", "v", "dy") if given[n] is not None}
    return _Pass(problem, arrays._replace(**readable), tile, True)


def forward(problem: Attention, q: Array, k: Array, v: Array, mask: Array | None, y: Array, logsumexp: Array) -> None:
    """Overwrite y and `logsumexp`. No size is 0, and the last axes of q, k, v and y are contiguous."""
    launches = _planned("attention", problem, Arrays(q, k, v, mask, y, logsumexp[..., None]))
    launches.add_step("y", launches.by_queries(problem.value_features))


def backward(
    problem: Attention, dy: Array, q: Array, k: Array, v: Array, mask: Array | None, y: Array, logsumexp: Array,
    dq: Array | None, dk: Array | None, dv: Array | None, dmask: Array | None,
) -> None:  # fmt: skip
    """Overwrite the gradients that are given. `dmask` is row-major, and is summed along its axes of length 1."""
    arrays = Arrays(q, k, v, mask, y, logsumexp[..., None], dy, None, dq, dk, dv, dmask)
    launches = _planned("attention backward", problem, arrays)
    tile = launches.tile
    summaries = layout.empty((problem.batch, problem.heads, round_up(problem.queries, tile.rows), 4), logsumexp)
    launches = launches._replace(arrays=launches.arrays._replace(summaries=summaries))
    launches.add_step("summaries", launches.by_queries(1))
    if dq is not None:
        launches.add_step("dq", launches.by_queries(problem.features))
    widths = {name: gradient.shape[3] for name, gradient in (("dk", dk), ("dv", dv)) if gradient is not None}
    if widths and tile.warp_rows * tile.depth <= _MOST_JOINT_SUMS:
        widths = {"dk and dv": max(widths.values())}
    for result, width in widths.items():
        key_tiles = ceil_div(problem.keys, tile.rows)
        launches.add_step(result, (ceil_div(width, tile.depth), key_tiles, problem.groups, problem.batch))
    if dmask is not None:
        batch, heads, queries, keys = dmask.shape
        launches.add_step("dmask", (ceil_div(keys, tile.columns), ceil_div(queries, tile.rows), heads, batch))
