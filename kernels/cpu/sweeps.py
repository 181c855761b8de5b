"""The loops of a row program, as a routine that takes one box of the four axes through some of the sweeps.

The loops are written with LLVM's builder, since the numbers of operands, sums and sweeps differ between programs. Each
formula is called on whole vectors, and LLVM moves what does not vary with the element out of the loop.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils

from hotloop.kernels.formulas.rows import COLUMNS, EXAMPLES, GROUPS, POSITIONS, SAMPLE, STARTS, Kind, Program, Sweep
from hotloop.kernels.formulas.tracing import is_dear

from .jit.compiler import Routine
from .jit.lowering import lower
from .jit.memory import I32, I64, Doubles, Ints, Ptr, emit_prefetch, primitive
from .jit.target import VECTOR_BYTES
from .simd.formulas import compiled, specialised
from .simd.vector import (
    VectorType,
    emit_first_lanes,
    emit_join,
    emit_load,
    emit_reduction,
    emit_shuffle,
    emit_splat,
    emit_store,
)
from .tuning import LINE_BYTES, SUM_TERMS

# The formulas work on two registers at once, unless one is a whole cache line. That hides the latency of their steps.
_REGISTERS = min(LINE_BYTES // VECTOR_BYTES, 2)
WIDE_BYTES = _REGISTERS * VECTOR_BYTES
# An elementary function is a longer chain of steps than the CPU looks ahead, so several lines go through it together.
_LINES_TOGETHER = 4 // _REGISTERS
_F64 = ir.DoubleType()
_MEANS = "mean", "estimate"
_formula = functools.cache(compiled)
Values = dict[int, ir.Value]  # a source's arguments, by their numbers
Places: TypeAlias = Callable[[int], ir.Value]  # how far a vector lies from each operand's pointer
Count: TypeAlias = ir.Value | None  # of the lanes that hold elements, unless all do


class Settings(NamedTuple):
    """What the routine is told about a launch."""

    row_length: int
    table_pitch: int  # between two reductions in a box's table, which has each of them for all its rows
    tile: int  # examples that go through the sweeps together; or lines that a vector goes down
    ahead: int  # by how many elements, or lines, a prefetch leads
    gapless: int  # whether a box's lines, or a row's columns, follow one another in memory
    repeats: int  # positions in a line
    uncached: int  # whether the results bypass the cache


def _filled(kind: ir.Type, number: float) -> ir.Constant:
    return ir.Constant(kind, [number] * kind.count if isinstance(kind, ir.VectorType) else number)


def _combine(kind: str, builder: ir.IRBuilder, total: ir.Value, term: ir.Value) -> ir.Value:
    if kind == "max":
        return builder.select(builder.fcmp_ordered(">", term, total), term, total)
    return builder.fadd(total, term)


class _Loops:
    """What the ways of walking a box have in common. `routine` describes the arguments."""

    def __init__(
        self, program: Program, vector_axis: int, sliced: bool, context: Any, builder: Any, dtype: Any, args: Any
    ) -> None:
        self.program, self.vector_axis, self.sliced = program, vector_axis, sliced
        self.context, self.builder = context, builder
        self.scratch, self.box, self.first_column, self.settings, self.stages, self.known, self.found = args[:-1]
        self.number = args[-1]
        self.vector = VectorType(dtype, _REGISTERS)
        self.lanes, self.kept_at = self.vector.lanes, len(program.inputs) + len(program.reductions)
        self.first_result = len(program.inputs)
        self.first_row_result = self.first_result + program.element_results
        self.first_sum = self.first_row_result + program.row_results
        self.operands = self.first_sum + program.column_results
        self.lengths = [self.word(self.box, axis) for axis in range(4)]
        self.setting = {name: self.word(self.settings, i) for i, name in enumerate(Settings._fields)}
        self.uncached, self.gapless = (cgutils.is_true(builder, self.setting[name]) for name in ("uncached", "gapless"))

    # Addresses.

    def at(self, pointer: ir.Value, index: ir.Value, step: ir.Value | None = None) -> ir.Value:
        return self.builder.gep(pointer, [index if step is None else self.builder.mul(index, step)])

    def word(self, table: ir.Value, index: int) -> ir.Value:
        return self.builder.load(self.at(table, I64(index)))

    def step(self, axis: int, operand: int) -> ir.Value:
        return self.word(self.settings, len(self.setting) + axis * self.operands + operand)

    def moved(self, pointers: list[ir.Value], axis: int, index: ir.Value) -> list[ir.Value]:
        """Where each operand is, so far along an axis from these pointers.

        The steps are read each time, which is quicker than the many running pointers that LLVM would else spill.
        """
        return [self.at(pointer, index, self.step(axis, i)) for i, pointer in enumerate(pointers)]

    def starts(self) -> list[ir.Value]:
        return [self.builder.inttoptr(self.word(self.box, 4 + i), self.scratch.type) for i in range(self.operands)]

    def reduction_at(self, table: ir.Value, example: ir.Value, group: ir.Value, reduction: int) -> ir.Value:
        row = self.builder.add(self.builder.mul(example, self.lengths[GROUPS]), group)
        return self.at(self.at(table, I64(reduction), self.setting["table_pitch"]), row)

    # Control flow.

    def least(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.select(self.builder.icmp_signed("<", a, b), a, b)

    @contextlib.contextmanager
    def loop(self, start: ir.Value, stop: ir.Value, step: ir.Value | None = None) -> Iterator[ir.Value]:
        with cgutils.for_range_slice(self.builder, start, stop, step or I64(1)) as (index, _):
            yield index

    def each(self, axis: int) -> Any:
        return self.loop(I64(0), self.lengths[axis])

    @contextlib.contextmanager
    def pieces(self, count: ir.Value, size: ir.Value) -> Iterator[tuple[ir.Value, ir.Value]]:
        """A loop over the start and the stop of each piece of a range."""
        with self.loop(I64(0), count, size) as start:
            yield start, self.least(self.builder.add(start, size), count)

    def whole(self, count: ir.Value) -> ir.Value:
        """How many of so many elements lie in whole vectors."""
        return self.builder.and_(count, I64(-self.lanes))

    def remainder(self, count: ir.Value, body: Callable[[ir.Value, Count], None]) -> None:
        """Emits the body for a last vector that is not whole, if there is one."""
        rest = self.builder.and_(count, I64(self.lanes - 1))
        with self.builder.if_then(cgutils.is_true(self.builder, rest)):
            body(self.whole(count), rest)

    def vectors(self, count: ir.Value, body: Callable[[ir.Value, Count], None]) -> None:
        with self.loop(I64(0), self.whole(count), I64(self.lanes)) as j:
            body(j, None)
        self.remainder(count, body)

    def stage(self, number: int) -> Any:
        """A block that runs only if the caller has asked for this stage."""
        return self.builder.if_then(cgutils.is_true(self.builder, self.builder.and_(self.stages, I64(1 << number))))

    # Values.

    def cast(self, value: ir.Value, kind: ir.Type) -> ir.Value:
        """Reals in another precision. The builder leaves out a cast to the same type."""
        return (self.builder.fpext if getattr(kind, "element", kind) == _F64 else self.builder.fptrunc)(value, kind)

    def splat(self, value: ir.Value) -> ir.Value:
        return emit_splat(self.builder, self.cast(value, self.vector.llvm.element), self.lanes)

    def mask(self, count: Count) -> ir.Value | None:
        return None if count is None else emit_first_lanes(self.builder, self.vector, count)

    def words(self, value: ir.Value) -> ir.Value:
        return emit_splat(self.builder, self.builder.trunc(value, ir.IntType(self.vector.dtype.bitwidth)), self.lanes)

    def hot_places(self, column: ir.Value) -> ir.Value:
        """For each lane, where in the box a vector must start for that lane to hold a row's `column`."""
        builder, column = self.builder, self.builder.sub(column, self.first_column)
        places = self.words(builder.select(builder.icmp_unsigned("<", column, self.lengths[COLUMNS]), column, I64(-1)))
        return builder.sub(places, ir.Constant(places.type, [*range(self.lanes)]))

    def load(self, pointer: ir.Value, count: Count = None) -> ir.Value:
        return emit_load(self.builder, self.vector, pointer, self.mask(count))

    def store(self, pointer: ir.Value, value: ir.Value, count: Count = None) -> None:
        """A part of a vector is stored as a half, a quarter and so on, since masked stores are slow on some CPUs."""
        builder, size = self.builder, self.lanes
        if count is None:
            emit_store(builder, self.vector, pointer, value)
        while count is not None and (size := size // 2):
            low, high = (emit_shuffle(builder, value, value, [*range(first, first + size)]) for first in (0, size))
            stored = builder.and_(count, I64(size))
            with builder.if_then(is_due := cgutils.is_true(builder, stored)):
                builder.store(low, builder.bitcast(pointer, low.type.as_pointer()), align=4)
            value, pointer = builder.select(is_due, high, low), self.at(pointer, stored)

    def store_result(self, start: ir.Value, j: ir.Value, value: ir.Value, count: Count) -> None:
        builder, pointer = self.builder, self.at(start, j)
        with builder.if_then(cgutils.is_not_null(builder, start), likely=True):
            if count is not None:
                self.store(pointer, value, count)
                return
            aligned = cgutils.is_null(builder, builder.and_(builder.ptrtoint(start, I64), I64(WIDE_BYTES - 1)))
            with builder.if_else(builder.and_(self.uncached, aligned)) as (past_the_cache, through_the_cache):
                with past_the_cache:
                    made = builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=WIDE_BYTES)
                    made.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
                with through_the_cache:
                    self.store(pointer, value)

    def variables(self, kinds: Iterable[str], of: ir.Type) -> list[ir.Value]:
        """A pointer to a new total for each of these kinds of reduction."""
        return [cgutils.alloca_once_value(self.builder, _filled(of, STARTS[kind])) for kind in kinds]

    def add(self, kinds: list[str], totals: Iterable[ir.Value], terms: Iterable[ir.Value]) -> None:
        """Reduce each term into the total at a pointer, in that total's precision."""
        for kind, total, term in zip(kinds, totals, terms, strict=True):
            old = self.builder.load(total, align=4)
            self.builder.store(_combine(kind, self.builder, old, self.cast(term, old.type)), total, align=4)

    # Sweeps.

    def kinds(self, sweep: Sweep) -> list[str]:
        """How each of a sweep's terms is reduced."""
        return [self.program.reductions[i] for i in sweep.reductions] or ["sum"] * self.program.column_results

    def extent(self, sweep: Sweep, length: ir.Value, multiple: int) -> ir.Value:
        """How much of a length the sweep covers. An estimate takes a sample, which is rounded up to a multiple."""
        if "estimate" not in self.kinds(sweep):
            return length
        pieces = self.builder.udiv(self.builder.add(length, I64(SAMPLE * multiple - 1)), I64(SAMPLE * multiple))
        return self.least(length, self.builder.mul(pieces, I64(multiple)))

    def arguments(self, source: str, *kinds: Kind) -> list[int]:
        """Those of a source's arguments that it reads and that are of these kinds. A reduction is per row."""
        every = *self.program.inputs, *[Kind.PER_ROW] * len(self.program.reductions), Kind.PER_ELEMENT
        return [i for i, kind in enumerate(every) if kind in kinds and f"= v[{i}]" in source]

    def row_values(self, source: str, row: list[ir.Value], example: ir.Value, group: ir.Value) -> Values:
        """The arguments that are the same all over the row at these pointers and indices."""
        values = dict.fromkeys(self.arguments(source, Kind.NUMBER), self.splat(self.number))
        for i in self.arguments(source, Kind.PER_ROW):
            reduction = i - len(self.program.inputs)
            pointer = row[i] if reduction < 0 else self.reduction_at(self.known, example, group, reduction)
            values[i] = self.splat(self.builder.load(pointer))
        for i in self.arguments(source, Kind.ONE_HOT):  # `_run` turns these into ones and zeros
            values[i] = self.hot_places(self.builder.load(self.builder.bitcast(row[i], self.box.type)))
        return values

    def evaluate(self, source: str, *vectors: Values) -> list[list[ir.Value]]:
        """The results for each vector of arguments. The vectors are joined, which interleaves their instructions."""
        builder, count = self.builder, max(vectors[0], default=0) + 1
        kind = VectorType(self.vector.dtype, _REGISTERS * len(vectors))
        formula = lower(_formula(source), (types.UniTuple(kind, count),))
        self.context.add_linking_libs([formula.library])
        given = [
            emit_join(builder, [values.get(i, self.vector.llvm(None)) for values in vectors]) for i in range(count)
        ]
        made = self.context.call_internal(
            builder, formula.fndesc, formula.signature, [cgutils.pack_array(builder, given)]
        )
        results = cgutils.unpack_tuple(builder, made)
        if len(vectors) == 1:
            return [results]
        parts = ([*range(first, first + self.lanes)] for first in range(0, kind.lanes, self.lanes))
        return [[emit_shuffle(builder, result, result, part) for result in results] for part in parts]

    def elements(self, source: str, pointers: Any, places: Places, count: Count) -> Values:
        """The arguments that vary with the element. The kept value lies in the first result."""
        operands = {i: min(i, self.first_result) for i in self.arguments(source, Kind.PER_ELEMENT)}
        return {i: self.load(self.at(pointers[k], places(k)), count) for i, k in operands.items()}

    def terms(self, sweep: Sweep, made: list[ir.Value], pointers: Any, places: Places, count: Count) -> list[ir.Value]:
        """Stores the results among what a sweep has made of a vector, and returns the rest, which are its terms."""
        if sweep.keeps:
            self.store(self.at(pointers[self.first_result], places(self.first_result)), made.pop(), count)
        for i in () if sweep.reductions else range(self.first_result, self.first_row_result):
            self.store_result(pointers[i], places(i), made.pop(0), count)
        return made

    def prefetch(self, operands: Iterable[int], pointers: Any, places: Places) -> None:
        level = 1 if self.vector_axis == COLUMNS else 2  # an image's rows and tiles would crowd one another out of L1
        for i in operands:  # a result that bypasses the cache must not be fetched
            pointer = (
                self.builder.select(self.uncached, pointers[0], pointers[i]) if i == self.first_result else pointers[i]
            )
            emit_prefetch(self.builder, self.at(pointer, places(i)), level)

    def share(self, length: ir.Value, covered: ir.Value) -> ir.Value:
        """What a term counts for in its row's mean, if a sweep has `covered` so much of a length."""
        builder = self.builder
        length, covered, row = (builder.sitofp(n, _F64) for n in (length, covered, self.setting["row_length"]))
        return builder.fdiv(builder.fdiv(length, covered), row)

    def publish(self, sweep: Sweep, example: ir.Value, group: ir.Value, totals: Any, share: ir.Value) -> None:
        for i, kind, total in zip(sweep.reductions, self.kinds(sweep), totals, strict=False):
            value = self.cast(total, _F64)
            value = self.builder.fmul(value, share) if kind in _MEANS else value
            self.builder.store(value, self.reduction_at(self.found, example, group, i))

    @contextlib.contextmanager
    def rows(self, examples: tuple[ir.Value, ir.Value]) -> Iterator[tuple[list[ir.Value], ir.Value, ir.Value]]:
        """A loop over the pointers, the example and the group of each row in a range of examples."""
        with self.each(GROUPS) as group:
            first = self.moved(self.starts(), GROUPS, group)
            with self.loop(*examples) as example:
                yield self.moved(first, EXAMPLES, example), example, group

    def store_row_results(self) -> None:
        source, examples = self.program.row_source, (I64(0), self.lengths[EXAMPLES])
        with self.stage(len(self.program.sweeps)), self.rows(examples) as (row, example, group):
            (made,) = self.evaluate(source, self.row_values(source, row, example, group))
            for pointer, value in zip(row[self.first_row_result :], made, strict=False):
                with self.builder.if_then(cgutils.is_not_null(self.builder, pointer)):
                    self.builder.store(self.builder.extract_element(value, I32(0)), pointer)


class _WithinRows(_Loops):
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
        return [emit_reduction(self.builder, functools.partial(_combine, kind), total) for kind, total in pairs]

    def _each_column(self, sweep: Sweep, values: Values, row: Any, columns: ir.Value, length: ir.Value) -> Any:
        """A sweep over so many positions of each of a row's columns."""
        kinds, per_column = self.kinds(sweep), self.arguments(sweep.reusing_source, Kind.PER_COLUMN)
        totals = self.variables(kinds, self.vector.llvm)
        with self.pieces(columns, I64(SUM_TERMS)) as piece:
            parts = self.variables(kinds, self.vector.llvm)
            with self.loop(*piece) as column:
                pointers = self.moved(row, COLUMNS, column)
                loaded = {i: self.splat(self.builder.load(pointers[i])) for i in per_column}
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
                    builder.select(self.mask(count), term, _filled(term.type, STARTS[kind])) for kind, term in pairs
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


class _AcrossRows(_Loops):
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
        streams = {min(i, self.first_result) for i in self.arguments(source, Kind.PER_ELEMENT)}
        streams |= {self.first_result} if sweep.keeps or not sweep.reductions else set()
        height, steps = self.setting["tile"], [self.step(POSITIONS, i) for i in range(self.first_row_result)]
        steps = steps if self.sliced else steps[:1] * len(steps)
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
                builder.store(_filled(self.vector.llvm, STARTS[kind]), total, align=4)
        with self.pieces(lines, height) as tile:
            self.vectors(self.line, functools.partial(body, tile))

    def _fold(self, sweep: Sweep, starts: Any, example: ir.Value, totals: list[ir.Value], share: ir.Value) -> None:
        builder, kinds = self.builder, self.kinds(sweep)
        with self.each(GROUPS) as group:
            of_row, sums = self.variables(kinds, _F64), self.moved(starts, GROUPS, group)[self.first_sum :]
            with (
                self.loop(builder.mul(group, self.lengths[COLUMNS]), self.line, self.width) as start,
                self.each(COLUMNS) as j,
            ):
                terms = [builder.load(self.at(total, builder.add(start, j))) for total in totals]
                self.add(kinds, of_row if sweep.reductions else [self.at(pointer, j) for pointer in sums], terms)
            self.publish(sweep, example, group, map(builder.load, of_row), share)


class _AcrossGroups(_AcrossRows):
    """`_AcrossRows` for groups of one column, as in batch norm. Here the values of rows come in vectors too."""

    def _in_table(self, table: ir.Value, example: ir.Value, j: ir.Value, reduction: int) -> ir.Value:
        """A pointer to one reduction of a vector of groups. The table has room for lanes beyond the last group."""
        doubles = ir.VectorType(_F64, self.lanes)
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
                values[i] = builder.select(
                    cgutils.is_true(builder, step), loaded, self.splat(builder.load(pointers[i]))
                )
        return self.evaluate(source, values)[0]

    def _spread(self, sweep: Sweep, starts: Any, example: ir.Value, tables: list[ir.Value]) -> None:
        with self.loop(I64(0), self.line, self.width) as start, self.loop(I64(0), self.width, I64(self.lanes)) as j:
            for table, value in zip(
                tables, self._evaluate_groups(sweep.invariant_source, starts, example, j), strict=True
            ):
                self.store(self.at(table, self.builder.add(start, j)), value)

    def _fold(self, sweep: Sweep, starts: Any, example: ir.Value, totals: list[ir.Value], share: ir.Value) -> None:
        builder, kinds, doubles = self.builder, self.kinds(sweep), ir.VectorType(_F64, self.lanes)
        with self.loop(I64(0), self.width, I64(self.lanes)) as j:
            of_rows = self.variables(kinds, doubles)
            with self.loop(j, self.line, self.width) as start:
                self.add(kinds, of_rows, [self.load(self.at(total, start)) for total in totals])
            for i, kind, total in zip(sweep.reductions, kinds, map(builder.load, of_rows), strict=True):
                value = builder.fmul(total, emit_splat(builder, share, self.lanes)) if kind in _MEANS else total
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


@functools.cache
def routine(program: Program, vector_axis: int, sliced: bool = False) -> Routine:
    """The routine whose vectors lie along `COLUMNS` or `POSITIONS`, or across `GROUPS` and their columns.

    For `GROUPS`, the elements' operands share one step between lines, which saves registers, unless some are `sliced`.
    """

    @primitive
    def emitted(_: Any, *given: Any) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
            values = cgutils.unpack_tuple(builder, args[0])
            arguments = program, vector_axis, sliced, context, builder, given[0].dtype, values
            across = _AcrossGroups if ignores_columns(program) else _AcrossRows
            (loops := (across if vector_axis == GROUPS else _WithinRows)(*arguments)).emit()
            if program.row_results:
                loops.store_row_results()
            with builder.if_then(loops.uncached):
                builder.fence("seq_cst")

        return types.void(types.StarArgTuple.from_types(given)), emit

    def run(
        scratch: Ptr, box: Ints, first_column: int, settings: Ints, stages: int, known: Doubles, found: Doubles,
        number: float,
    ) -> None:  # fmt: skip
        """`box` has its four lengths, and then the address of each input and result, of which a result's may be 0.

        After the `Settings` come the operands' steps, in elements, for each axis in turn. `stages` has a bit for each
        sweep that is to be made, and a last one for the rows' results. A sweep reads the earlier reductions of each row
        from `known`, and writes to `found` what the box contributes to its own.
        """
        emitted(scratch, box, first_column, settings, stages, known, found, number)

    return specialised(Routine, run, program.name, program, vector_axis, sliced)
