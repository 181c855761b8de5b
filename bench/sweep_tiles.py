"""Times other tiles in place of each row of this GPU's tuning table, and prints the best ones as a table to paste.

A row is raced against its neighbours, which differ from it in one or two sizes, on the cases that it is meant for.
First each is compared with PyTorch, on all cores, which also compiles its kernels. Those that agree are then timed,
one at a time. Run it again after a change of the table, to look further. float64's rows are left as they are.
"""

import argparse
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import on_gpu
from on_gpu import Case
from worker import Failure, Worker

from hotloop.kernels.core import devices
from hotloop.kernels.core.integers import clip
from hotloop.kernels.core.plan import plans
from hotloop.kernels.cuda import tuning
from hotloop.kernels.cuda.attention import mma as attention
from hotloop.kernels.cuda.gemm import fma, mma
from hotloop.kernels.cuda.tuning import TileShape

_PRODUCTS = (  # the cases for the wide tile, for the tall one, and for the small one
    [(on_gpu.matmul, (4096,) * 3), (on_gpu.conv, ((64, 256, 14, 14), 256, 3, 1, 1))],
    [(on_gpu.conv, ((32, 64, 56, 56), 64, 3, 1, 1))],
    [(on_gpu.matmul, (64, 4096, 4096)), (on_gpu.conv, ((32, 32, 56, 56), 32, 3, 1, 1))],
)
_HEADS = [[(on_gpu.attention, (4, 12, 2048, n, causal)) for causal in (False, True)] for n in (64, 128)]
# For each name in a table: the precision of its cases, and those of each row.
CASES: dict[str, tuple[str, Sequence[Any]]] = {
    "tf32": ("tf32", _PRODUCTS),
    "16 bits": ("bfloat16", _PRODUCTS),
    "float32": ("float32", _PRODUCTS),
    "attention": ("bfloat16", _HEADS),
    "attention backward": ("bfloat16", _HEADS),
}
_REGISTERS = 65536  # in an SM


class Trial(NamedTuple):
    """A tile in place of all that a table has under a name."""

    name: str
    tile: TileShape
    cases: tuple[Case, ...]

    def on_each_case(self, function: Callable[[Case], Any]) -> list[Any]:
        plans.clear()
        with mock.patch.dict(tuning.tiles_for(devices.facts(0).capability), {self.name: (self.tile,)}):
            results = [function(case) for case in self.cases]
        plans.clear()
        return results

    def check(self, device: str = "cuda") -> None:
        self.on_each_case(lambda case: on_gpu.check(case, device))

    def seconds(self) -> float:
        """The geometric mean over the cases."""
        return statistics.geometric_mean(self.on_each_case(lambda case: on_gpu.seconds(case.pair()[0])))


def shared_bytes(name: str, tile: TileShape) -> int:
    if name.startswith("attention"):
        return attention.shared_bytes(tile, 1 if name == "attention" else 2)
    return (fma if name == "float32" else mma).shared_bytes(np.dtype("f2" if name == "16 bits" else "f4"), tile)


def is_supported(name: str, tile: TileShape) -> bool:
    """Whether the kernel can divide a tile, whose sizes are powers of two, among its threads."""
    rows, columns, depth, warp_rows, warp_columns, stages, _ = tile
    if not (warp_rows <= rows and warp_columns <= columns and tile.threads <= 256):
        return False
    if name.startswith("attention"):
        has_warps = warp_columns == columns and warp_rows in (16, 32)
        return has_warps and stages >= 2 and max(16, tile.threads * 8 // depth) <= columns <= rows
    shortest = min(rows, columns)
    if name == "float32":  # each thread loads a whole number of quads
        has_warps = warp_rows in (32, 64) and warp_columns == 32
        return has_warps and stages == 2 and shortest * depth >= 4 * tile.threads >= max(rows, columns)
    terms = depth // 2 if name == "16 bits" else depth  # in words, of which a chunk has four
    has_warps = {warp_rows, warp_columns} <= {32, 64}
    return has_warps and stages >= 3 and terms >= 16 and min(shortest * terms // 4, 8 * depth) >= tile.threads


def _changes(name: str, tile: TileShape) -> Iterator[dict[str, int]]:
    sides = ("columns", "warp_columns"), ("rows", "warp_rows"), ("rows",), ("warp_rows",)
    others = () if name.startswith("attention") else (("columns",), ("warp_columns",), ("depth",))
    for fields in *sides, *others:
        yield {field: getattr(tile, field) * 2 for field in fields}
        yield {field: getattr(tile, field) // 2 for field in fields}
    yield from ({"stages": tile.stages + step} for step in (-1, 1))


def neighbours(name: str, tile: TileShape, most_bytes: int) -> list[TileShape]:
    """The tile and those near it, each with as many resident blocks as shared memory and enough registers allow."""
    found = [tile]
    for change in _changes(name, tile):
        if is_supported(name, other := tile._replace(**change)) and (size := shared_bytes(name, other)) <= most_bytes:
            registers = 128 if other.warp_rows * other.warp_columns <= 32 * 32 and name in ("tf32", "16 bits") else 256
            found.append(other._replace(resident=clip(most_bytes // size, 1, _REGISTERS // registers // other.threads)))
    return found


def _outcome(worker: Worker, method: Callable[[Trial], Any], trial: Trial) -> Any:
    try:
        return worker.call(method, trial)
    except Failure as failure:
        print(f"{trial.name}: {tuple(trial.tile)} FAILED: {str(failure).splitlines()[0]}", flush=True)
        return failure


def _agreeing(trials: Sequence[Trial]) -> list[Trial]:
    with Worker(2 * on_gpu.SECONDS_FOR_A_CASE) as worker:
        return [trial for trial in trials if _outcome(worker, Trial.check, trial) is None]


def best_tiles(name: str, facts: Any) -> tuple[TileShape, ...]:
    """For each row under a name, the fastest of its neighbours. Each time is printed as soon as it is known."""
    precision, sizes = CASES[name]
    rows = []
    for tile, given in zip(tuning.tiles_for(facts.capability)[name], sizes, strict=True):
        cases = tuple(Case(*case, precision, None) for case in given)
        rows.append([Trial(name, other, cases) for other in neighbours(name, tile, facts.shared_bytes)])
    trials, cores = [trial for row in rows for trial in row], min(len(os.sched_getaffinity(0)), 16)
    with ThreadPoolExecutor(cores) as pool:
        good = {trial for share in pool.map(_agreeing, [trials[i::cores] for i in range(cores)]) for trial in share}
    times: dict[Trial, float] = {}
    with Worker(on_gpu.SECONDS_FOR_A_CASE) as worker:
        for number, row in enumerate(rows):
            for trial in filter(good.__contains__, row):
                if not isinstance(seconds := _outcome(worker, Trial.seconds, trial), Failure):
                    print(f"{name}, row {number}: {tuple(trial.tile)} takes {seconds * 1e3:.4g} ms", flush=True)
                    times[trial] = seconds
    return tuple(min(row, key=lambda trial: times.get(trial, np.inf)).tile for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", action="append", choices=CASES, help="only these rows; it may be given again")
    names, facts = parser.parse_args().only or CASES, devices.facts(0)
    print(f"{on_gpu.machine()}: the best rows for TILES[{facts.capability}] are the lines that start with a quote\n")
    for name in names:
        tiles = ", ".join(f"TileShape{tuple(tile)}" for tile in best_tiles(name, facts))
        print(f'"{name}": ({tiles}),\n', flush=True)


if __name__ == "__main__":
    main()
