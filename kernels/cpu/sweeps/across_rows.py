"""The walks over a box whose rows are interleaved in memory, as those of a channels-last image are."""

import functools
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from hotloop.kernels.cpu.jit.memory import I64
from hotloop.kernels.cpu.simd.vector import emit_splat
from hotloop.kernels.formulas.rows import COLUMNS, EXAMPLES, GROUPS, POSITIONS, STARTS, Kind, Program, Sweep
from hotloop.kernels.formulas.tracing import is_dear

from .box import MEANS, BoxLoops
from .vector_loops import F64, REGISTERS, WIDE_BYTES, Count, filled

# An elementary function is a longer chain of steps than the CPU looks ahead, so several lines go through it together.
_LINES_TOGETHER = 4 // REGISTERS


class AcrossRows(BoxLoops):
    """The lanes of a vector lie across the columns of all the box's groups, like the channels of a channels-last image.

    A *line* holds those columns at `repeats` positions. Before a sweep, its invariant values are spread out into tables
    as long as a line. The sweep leaves a total for each place in the line, and the totals of each group or column are
    then folded together.
    """

    def emit(self) -> None:
        builder = self.builder
        self.width = builder.mul(self.lengths[GROUPS], self.lengths[COLUMNS])
        self.line = builder.mul(self.width, self.setting["repeats"])
        self.pitch = self.whole(builder.add(self.line, I64(2 * self.lanes)))
        for number, sweep in enumerate(self.program.sweeps):
            lines = self.extent(sweep, self.lengths[POSITIONS], 1)
            places = [self.at(self.scratch, I64(place), self.pitch) for place in range(_tables(self.program, sweep))]
            totals, tables = places[: len(self.kinds(sweep))], places[len(self.kinds(sweep)) :]
            with self.stage(number), self.each(EXAMPLES) as example:
                starts = self.moved(self.starts(), EXAMPLES, example)
                self._spread(sweep, starts, example, tables)
                self._sweep(sweep, starts, lines, tables, totals)
                self._fold(sweep, starts, example, totals, self.share(self.lengths[POSITIONS], lines))

    def _spread(self, sweep: Sweep, starts: Any, example: ir.Value, tables: list[ir.Value]) -> None:
        """Fills the tables. A group overwrites what the one before has spilt."""
        builder, source, columns = self.builder, sweep.invariant_source, self.lengths[COLUMNS]
        with self.loop(I64(0), self.line, self.width) as start, self.each(GROUPS) as group:
            values = self.row_values(source, row := self.moved(starts, GROUPS, group), example, group)
            with self.loop(I64(0), columns, I64(self.lanes)) as j:
                pointers, count = self.moved(row, COLUMNS, j), builder.sub(columns, j)
                values |= {i: self.load(pointers[i], count) for i in self.arguments(source, Kind.PER_COLUMN)}
                for table, value in zip(tables, self.evaluate(source, values)[0], strict=True):
                    self.store(self.at(self.at(table, group, columns), builder.add(start, j)), value)

    def _sweep(self, sweep: Sweep, starts: Any, lines: ir.Value, tables: Any, totals: list[ir.Value]) -> None:
        """A vector goes down a tile of lines, with its values and sums in registers, and prefetches a later tile."""
        builder, kinds, source = self.builder, self.kinds(sweep), sweep.varying_source
        streams = set(self.element_operands(source).values())
        streams |= {self.kept_operand} if sweep.keeps else set() if sweep.reductions else {self.first_result}
        height, steps = self.setting["tile"], [self.step(POSITIONS, i) for i in range(self.first_sum)]
        if not self.sliced:
            steps[: self.first_row_result] = steps[:1] * self.first_row_result
        together = _LINES_TOGETHER if is_dear(source) else 1
        # Without gaps, the prefetches go in the order of the addresses, which the CPU's own prefetcher then follows.
        along = builder.select(self.gapless, height, I64(1))

        def totals_at(j: ir.Value) -> list[ir.Value]:
            return [builder.bitcast(self.at(total, j), self.vector.llvm.as_pointer()) for total in totals]

        def body(tile: tuple[ir.Value, ir.Value], j: ir.Value, count: Count) -> None:
            values = {i: self.load(self.at(table, j)) for i, table in enumerate(tables, self.kept_at + 1)}
            parts, later = self.variables(kinds, self.vector.llvm), builder.add(tile[0], self.setting["ahead"])

            def place(line: ir.Value, operand: int) -> ir.Value:
                return builder.add(builder.mul(line, steps[operand]), j)

            def place_ahead(line: ir.Value, operand: int) -> ir.Value:
                first = builder.add(builder.mul(later, steps[operand]), builder.mul(j, along))
                step = builder.select(self.gapless, I64(self.lanes), steps[operand])
                return builder.add(first, builder.mul(builder.sub(line, tile[0]), step))

            def take(*some_lines: ir.Value) -> None:
                places = [functools.partial(place, line) for line in some_lines]
                for line in some_lines:
                    self.prefetch(sorted(streams), starts, functools.partial(place_ahead, line))
                made = self.evaluate(source, *(values | self.elements(source, starts, at, count) for at in places))
                for results, at in zip(made, places, strict=True):
                    self.add(kinds, parts, self.terms(sweep, results, starts, at, count))

            singly = tile[0]
            if together > 1 and count is None:
                singly = builder.add(tile[0], builder.and_(builder.sub(tile[1], tile[0]), I64(-together)))
                with self.loop(tile[0], singly, I64(together)) as line:
                    take(*(builder.add(line, I64(i)) for i in range(together)))
            with self.loop(singly, tile[1]) as line:
                take(line)
            self.add(kinds, totals_at(j), map(builder.load, parts))

        with self.loop(I64(0), self.line, I64(self.lanes)) as j:
            for kind, total in zip(kinds, totals_at(j), strict=True):
                builder.store(filled(self.vector.llvm, STARTS[kind]), total, align=4)
        with self.pieces(lines, height) as tile:
            self.vectors(self.line, functools.partial(body, tile))

    def _fold(self, sweep: Sweep, starts: Any, example: ir.Value, totals: list[ir.Value], share: ir.Value) -> None:
        builder, kinds = self.builder, self.kinds(sweep)
        with self.each(GROUPS) as group:
            of_row, sums = self.variables(kinds, F64), self.moved(starts, GROUPS, group)[self.first_sum :]
            with (
                self.loop(builder.mul(group, self.lengths[COLUMNS]), self.line, self.width) as start,
                self.each(COLUMNS) as j,
            ):
                terms = [builder.load(self.at(total, builder.add(start, j))) for total in totals]
                self.add(kinds, of_row if sweep.reductions else [self.at(pointer, j) for pointer in sums], terms)
            self.publish(sweep, example, group, map(builder.load, of_row), share)


class AcrossGroups(AcrossRows):
    """`AcrossRows` for groups of one column, as in batch norm. Here the values of rows come in vectors too."""

    def _in_table(self, table: ir.Value, example: ir.Value, j: ir.Value, reduction: int) -> ir.Value:
        """A pointer to one reduction of a vector of groups. The table has room for lanes beyond the last group."""
        doubles = ir.VectorType(F64, self.lanes)
        return self.builder.bitcast(self.reduction_at(table, example, j, reduction), doubles.as_pointer())

    def _evaluate_groups(self, source: str, starts: Any, example: ir.Value, j: ir.Value) -> list[ir.Value]:
        builder, pointers = self.builder, self.moved(starts, GROUPS, j)
        values = dict.fromkeys(self.arguments(source, Kind.NUMBER), self.splat(self.number))
        for i in self.arguments(source, Kind.PER_ROW):
            if (reduction := i - len(self.program.inputs)) >= 0:
                loaded = builder.load(self._in_table(self.known, example, j, reduction), align=8)
                values[i] = self.cast(loaded, self.vector.llvm)
            else:
                step = self.step(GROUPS, i)  # 0 or 1
                loaded = self.load(pointers[i], builder.mul(builder.sub(self.width, j), step))
                values[i] = builder.select(cgutils.is_true(builder, step), loaded, self.load_splat(pointers[i]))
        return self.evaluate(source, values)[0]

    def _spread(self, sweep: Sweep, starts: Any, example: ir.Value, tables: list[ir.Value]) -> None:
        with self.loop(I64(0), self.line, self.width) as start, self.loop(I64(0), self.width, I64(self.lanes)) as j:
            for table, value in zip(
                tables, self._evaluate_groups(sweep.invariant_source, starts, example, j), strict=True
            ):
                self.store(self.at(table, self.builder.add(start, j)), value)

    def _fold(self, sweep: Sweep, starts: Any, example: ir.Value, totals: list[ir.Value], share: ir.Value) -> None:
        builder, kinds, doubles = self.builder, self.kinds(sweep), ir.VectorType(F64, self.lanes)
        with self.loop(I64(0), self.width, I64(self.lanes)) as j:
            of_rows = self.variables(kinds, doubles)
            with self.loop(j, self.line, self.width) as start:
                self.add(kinds, of_rows, [self.load(self.at(total, start)) for total in totals])
            for i, kind, total in zip(sweep.reductions, kinds, map(builder.load, of_rows), strict=True):
                value = builder.fmul(total, emit_splat(builder, share, self.lanes)) if kind in MEANS else total
                builder.store(value, self._in_table(self.found, example, j, i), align=8)

    def store_row_results(self) -> None:
        builder = self.builder
        with self.stage(len(self.program.sweeps)), self.each(EXAMPLES) as example:
            starts = self.moved(self.starts(), EXAMPLES, example)

            def body(j: ir.Value, count: Count) -> None:
                made = self._evaluate_groups(self.program.row_source, starts, example, j)
                for start, value in zip(starts[self.first_row_result :], made, strict=False):
                    with builder.if_then(cgutils.is_not_null(builder, start)):
                        self.store(self.at(start, j), value, count)

            self.vectors(self.width, body)


def ignores_columns(program: Program) -> bool:
    """Whether nothing tells a program's columns apart. For `GROUPS`, each group must then have one column."""
    return not (program.column_results or {Kind.PER_COLUMN, Kind.ONE_HOT}.intersection(program.inputs))


def _tables(program: Program, sweep: Sweep) -> int:
    return (len(sweep.reductions) or program.column_results) + sweep.invariants


def table_bytes(program: Program, line: int, itemsize: int) -> int:
    """The scratch memory that a routine needs if its lanes lie across `GROUPS`, in lines of this many elements."""
    return (line * itemsize + 2 * WIDE_BYTES) * max(_tables(program, sweep) for sweep in program.sweeps)
