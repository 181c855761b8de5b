"""The walk over a box whose rows are contiguous, or are made of contiguous runs."""

import functools
from typing import Any

from llvmlite import ir

from hotloop.kernels.cpu.jit.memory import I64
from hotloop.kernels.cpu.simd.vector import emit_reduction
from hotloop.kernels.cpu.tuning import SUM_TERMS
from hotloop.kernels.formulas.rows import COLUMNS, EXAMPLES, POSITIONS, STARTS, Kind, Sweep

from .box import BoxLoops, Values
from .vector_loops import Count, combine, filled


class WithinRows(BoxLoops):
    """The lanes of a vector lie in one row: along its columns, or along the positions of one column.

    A tile of rows goes through all sweeps while it is in cache. The sweeps share the prefetching of the next tile,
    unless some are dear and so have time for all of it.
    """

    def emit(self) -> None:
        with self.pieces(self.lengths[EXAMPLES], self.setting["tile"]) as tile:
            for number, sweep in enumerate(self.program.sweeps):
                columns, length = self._runs(sweep)
                extent = self.extent(sweep, length, self.lanes)
                share = self.share(length, extent)
                with self.stage(number), self.rows(tile) as (row, example, group):
                    values = self.row_values(sweep.reusing_source, row, example, group)
                    if self.vector_axis == POSITIONS:
                        totals = self._each_column(sweep, values, row, columns, extent)
                    else:
                        totals = self._run(sweep, values, row, extent)
                    self.publish(sweep, example, group, self._across_lanes(sweep, totals), share)

    def _runs(self, sweep: Sweep) -> tuple[ir.Value, ir.Value]:
        """The number and the length of a row's contiguous runs. Columns are joined if nothing tells them apart."""
        builder, columns, positions = self.builder, self.lengths[COLUMNS], self.lengths[POSITIONS]
        if self.vector_axis == COLUMNS:
            return positions, columns
        if self.arguments(sweep.reusing_source, Kind.PER_COLUMN) or (self.kinds(sweep) and not sweep.reductions):
            return columns, positions
        length = builder.select(self.gapless, builder.mul(columns, positions), positions)
        return builder.select(self.gapless, I64(1), columns), length

    def _across_lanes(self, sweep: Sweep, totals: list[ir.Value]) -> list[ir.Value]:
        pairs = zip(self.kinds(sweep), totals, strict=False)
        return [emit_reduction(self.builder, functools.partial(combine, kind), total) for kind, total in pairs]

    def _each_column(self, sweep: Sweep, values: Values, row: Any, columns: ir.Value, length: ir.Value) -> Any:
        """A sweep over so many positions of each of a row's columns."""
        kinds, per_column = self.kinds(sweep), self.arguments(sweep.reusing_source, Kind.PER_COLUMN)
        totals = self.variables(kinds, self.vector.llvm)
        with self.pieces(columns, I64(SUM_TERMS)) as piece:
            parts = self.variables(kinds, self.vector.llvm)
            with self.loop(*piece) as column:
                pointers = self.moved(row, COLUMNS, column)
                loaded = {i: self.load_splat(pointers[i]) for i in per_column}
                terms = self._run(sweep, values | loaded, pointers, length)
                if sweep.reductions:
                    self.add(kinds, parts, terms)
                else:
                    self.add(kinds, pointers[self.first_sum :], self._across_lanes(sweep, terms))
            self.add(kinds, totals, map(self.builder.load, parts))
        return [*map(self.builder.load, totals)]

    def _run(self, sweep: Sweep, values: Values, pointers: Any, length: ir.Value) -> list[ir.Value]:
        """A sweep over contiguous elements. Returns each lane's totals, which are sums of sums of `SUM_TERMS` terms."""
        builder, kinds, source = self.builder, self.kinds(sweep), sweep.reusing_source
        varying = self.arguments(source, Kind.PER_COLUMN) if self.vector_axis == COLUMNS else []
        steps = {i: self.step(COLUMNS, i) for i in varying}
        in_full = [other for other in self.program.sweeps if "estimate" not in self.kinds(other)]
        in_full = [other for other in in_full if other.is_dear] or in_full
        streams = [i for i, kind in enumerate(self.program.inputs) if kind is Kind.PER_ELEMENT] + [self.first_result]
        streams = streams[in_full.index(sweep) :: len(in_full)] if sweep in in_full else []

        def body(totals: list[ir.Value], j: ir.Value, count: Count) -> None:
            self.prefetch(streams if count is None else [], pointers, lambda _: builder.add(j, self.setting["ahead"]))
            given = values | {i: self.load(self.at(pointers[i], j, step), count) for i, step in steps.items()}
            given |= self.elements(source, pointers, lambda _: j, count)
            for i in self.arguments(source, Kind.ONE_HOT):
                given[i] = builder.uitofp(builder.icmp_signed("==", given[i], self.words(j)), self.vector.llvm)
            terms = self.terms(sweep, self.evaluate(source, given)[0], pointers, lambda _: j, count)
            if not totals:  # each lane has a column's sum to itself
                for sums, term in zip(pointers[self.first_sum :], terms, strict=True):
                    self.store(self.at(sums, j), builder.fadd(self.load(self.at(sums, j), count), term), count)
                return
            if count is not None:
                pairs = zip(kinds, terms, strict=True)
                terms = [
                    builder.select(self.mask(count), term, filled(term.type, STARTS[kind])) for kind, term in pairs
                ]
            self.add(kinds, totals, terms)

        if not kinds or (not sweep.reductions and self.vector_axis == COLUMNS):
            self.vectors(length, functools.partial(body, []))
            return []
        totals = self.variables(kinds, self.vector.llvm)
        with self.pieces(self.whole(length), I64(SUM_TERMS * self.lanes)) as piece:
            parts = self.variables(kinds, self.vector.llvm)
            with self.loop(*piece, I64(self.lanes)) as j:
                body(parts, j, None)
            self.add(kinds, totals, map(builder.load, parts))
        self.remainder(length, functools.partial(body, totals))
        return [*map(builder.load, totals)]
