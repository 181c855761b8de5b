"""Writing a GEMM's result. The bias and the epilogue are applied in registers."""

import functools
from collections.abc import Sequence

from hotloop.kernels.cuda.epilogue import inlined
from hotloop.kernels.cuda.jit import indexing
from hotloop.kernels.cuda.jit.intrinsics import Quad, Value, i32, load_quad, store_quad, when, where

from .addressing import Block, Plan, locate


class RowWriter:
    """Finishes a thread's quads of sums, which start at the same `columns` of the tile in each of its rows."""

    def __init__(
        self, plan: Plan, block: Block, columns: Sequence[Value], source: str, operands: Sequence[Value]
    ) -> None:
        self._plan, self._block, self._epilogue, self._operands = plan, block, inlined(source), operands
        self._columns = [block.column + column for column in columns]
        self._biases = [
            load_quad(block.bias + column, 1, where(block.bias.present, i32(plan.n) - column, 0))
            for column in self._columns
        ]

    def write(self, row: Value, quads: Sequence[Quad]) -> None:
        plan, block = self._plan, self._block
        index, step = block.row + row, plan.c.inner.steps[0]
        line = locate(plan.c.outer, index, plan.m, 64, has_pixels=True)
        indices = *(indexing.digits(index, plan.c.outer.lengths) if self._operands else ()), *block.batch
        starts = [
            (pointer + indexing.dot(indices, steps[1:]), steps[0])
            for pointer, steps in zip(self._operands, plan.operand_steps, strict=True)
        ]

        def plus(place: Value, count: Value, quad: Quad) -> Quad:
            return tuple(map(Value.__add__, quad, load_quad(place, step, count)))

        for column, sums, bias in zip(self._columns, quads, self._biases, strict=True):
            place, count = block.c + (line.offset + column * step), where(line.room > 0, i32(plan.n) - column, 0)
            places = [(start + column * along, along) for start, along in starts]
            quad = self._epilogue(tuple(map(Value.__add__, sums, bias)), places, count)
            store_quad(place, step, count, when(plan.add != 0, functools.partial(plus, place, count, quad), quad))
