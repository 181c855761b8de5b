"""The loops of a row program, as a routine that takes one box of the four axes through some of the sweeps.

The loops are written with LLVM's builder, since the numbers of operands, sums and sweeps differ between programs. Each
formula is called on whole vectors, and LLVM moves what does not vary with the element out of the loop.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from hotloop.kernels.formulas.rows import COLUMNS, EXAMPLES, GROUPS, POSITIONS, STARTS, Kind, Program, Sweep

from .activation import FORMULA_NAMES
from .jit.compiler import Routine
from .jit.lowering import lower
from .jit.memory import I32, I64, Doubles, Ints, Ptr, emit_prefetch, primitive
from .jit.target import VECTOR_BYTES
from .simd.formulas import compiled, specialised
from .simd.vector import VectorType, emit_first_lanes, emit_load, emit_reduction, emit_splat, emit_store
from .tuning import LINE_BYTES, SUM_TERMS

_F64 = ir.DoubleType()
_UNROLL, _CHEAP_LINES = 4, 24  # a sweep with so short a source has several partial sums, to hide an addition's latency
Mask = ir.Value | None  # of the lanes that hold elements, unless all do


def _filled(kind: ir.Type, number: float) -> ir.Constant:
    return ir.Constant(kind, [number] * kind.count if isinstance(kind, ir.VectorType) else number)


def _combine(kind: str, builder: ir.IRBuilder, total: ir.Value, term: ir.Value) -> ir.Value:
    if kind == "max":
        return builder.select(builder.fcmp_ordered(">", term, total), term, total)
    return builder.fadd(total, term)


class _Loops:
    """What the ways of walking a box have in common. `routine` describes the arguments."""

    def __init__(self, program: Program, vector_axis: int, context: Any, builder: ir.IRBuilder, sig: Any, args: Any):
        self.program, self.vector_axis, self.context, self.builder = program, vector_axis, context, builder
        self.scratch, box, steps, self.stages, self.known, self.found, self.number, self.scale, *sizes = args
        self.ahead, self.tile, self.repeats = sizes
        self.vector = VectorType(sig.args[0].dtype)
        self.lanes, self.real = self.vector.lanes, self.vector.llvm.element
        self.first_result = len(program.inputs)
        self.first_row_result = self.first_result + program.element_results
        self.first_sum = self.first_row_result + program.row_results
        count = self.first_sum + program.column_results
        self.lengths = self._words(box, range(4))
        self.starts = [builder.inttoptr(word, self.scratch.type) for word in self._words(box, range(4, 4 + count))]
        self.steps = [self._words(steps, range(axis * count, (axis + 1) * count)) for axis in range(4)]
        self.streams = [i for i, kind in enumerate(program.inputs) if kind is Kind.PER_ELEMENT] + [self.first_result]

    def _words(self, table: ir.Value, indices: range) -> list[ir.Value]:
        return [self.builder.load(self.at(table, I64(i))) for i in indices]

    def at(self, pointer: ir.Value, index: ir.Value, step: ir.Value | None = None) -> ir.Value:
        return self.builder.gep(pointer, [index if step is None else self.builder.mul(index, step)])

    def moved(self, pointers: Sequence[ir.Value], axis: int, index: ir.Value) -> list[ir.Value]:
        """Each operand's pointer, moved by `index` along an axis."""
        return [self.at(pointer, index, step) for pointer, step in zip(pointers, self.steps[axis], strict=True)]

    def cast(self, value: ir.Value, kind: ir.Type) -> ir.Value:
        """A real, or a vector of reals, in the other precision. The builder leaves out a cast to the same type."""
        widens = getattr(kind, "element", kind) == _F64
        return (self.builder.fpext if widens else self.builder.fptrunc)(value, kind)

    def splat(self, value: ir.Value) -> ir.Value:
        return emit_splat(self.builder, self.cast(value, self.real), self.lanes)

    def variable(self, kind: str, of: ir.Type) -> ir.Value:
        """A pointer to a new total, for a reduction of this kind."""
        return cgutils.alloca_once_value(self.builder, _filled(of, STARTS[kind]))

    def add(self, kind: str, total: ir.Value, term: ir.Value) -> None:
        """Reduce a term into the total at a pointer, in that total's precision."""
        old = self.builder.load(total, align=4)
        self.builder.store(_combine(kind, self.builder, old, self.cast(term, old.type)), total, align=4)

    @contextlib.contextmanager
    def loop(self, start: ir.Value, stop: ir.Value, step: ir.Value | None = None) -> Iterator[ir.Value]:
        with cgutils.for_range_slice(self.builder, start, stop, step or I64(1)) as (index, _):
            yield index

    @contextlib.contextmanager
    def each(self, axis: int, pointers: Sequence[ir.Value]) -> Iterator[tuple[ir.Value, list[ir.Value]]]:
        """A loop along one axis of the box, with the index and the operands' pointers."""
        with self.loop(I64(0), self.lengths[axis]) as index:
            yield index, self.moved(pointers, axis, index)

    @contextlib.contextmanager
    def pieces(self, count: ir.Value, size: ir.Value) -> Iterator[tuple[ir.Value, ir.Value]]:
        """A loop over the start and the stop of each piece of a range."""
        with self.loop(I64(0), count, size) as start:
            stop = self.builder.add(start, size)
            yield start, self.builder.select(self.builder.icmp_signed("<", stop, count), stop, count)

    def vectors(
        self, start: ir.Value, stop: ir.Value, body: Callable[[ir.Value, Mask, int], None], unroll: int = 1
    ) -> None:
        """Emits `body(index, mask, copy)` for the vectors of a range. `copy` counts the bodies of an unrolled loop."""
        builder = self.builder
        for copies in sorted({unroll, 1}, reverse=True):
            whole = builder.add(start, builder.and_(builder.sub(stop, start), I64(-copies * self.lanes)))
            with self.loop(start, whole, I64(copies * self.lanes)) as index:
                for copy in range(copies):
                    body(builder.add(index, I64(copy * self.lanes)), None, copy)
            start = whole
        with builder.if_then(builder.icmp_signed("<", start, stop)):
            body(start, emit_first_lanes(builder, self.vector, builder.sub(stop, start)), 0)

    def stage(self, number: int) -> Any:
        """A block that runs only if the caller has asked for this stage."""
        return self.builder.if_then(cgutils.is_true(self.builder, self.builder.and_(self.stages, I64(1 << number))))

    def if_wanted(self, result: int) -> Any:
        return self.builder.if_then(cgutils.is_not_null(self.builder, self.starts[result]))

    def reduction_at(self, table: ir.Value, example: ir.Value, group: ir.Value, reduction: int) -> ir.Value:
        row = self.builder.add(self.builder.mul(example, self.lengths[GROUPS]), group)
        return self.at(self.at(table, row, I64(len(self.program.reductions))), I64(reduction))

    def publish(self, example: ir.Value, group: ir.Value, reduction: int, total: ir.Value) -> None:
        value = self.builder.load(total)
        value = self.builder.fmul(value, self.scale) if self.program.reductions[reduction] == "mean" else value
        self.builder.store(value, self.reduction_at(self.found, example, group, reduction))

    def arguments(self, source: str, *kinds: Kind) -> list[int]:
        """Those of a source's arguments that it reads and that are of these kinds. A reduction is per row."""
        every = *self.program.inputs, *[Kind.PER_ROW] * len(self.program.reductions), Kind.PER_ELEMENT
        return [i for i, kind in enumerate(every) if kind in kinds and f"= v[{i}]" in source]

    def row_values(self, source: str, example: ir.Value, group: ir.Value, pointers: Any) -> dict[int, ir.Value]:
        """The arguments that are the same all over a row, by their numbers."""
        values = dict.fromkeys(self.arguments(source, Kind.NUMBER), self.splat(self.number))
        for i in self.arguments(source, Kind.PER_ROW):
            reduction = i - len(self.program.inputs)
            pointer = pointers[i] if reduction < 0 else self.reduction_at(self.known, example, group, reduction)
            values[i] = self.splat(self.builder.load(pointer))
        return values

    def evaluate(self, source: str, values: dict[int, ir.Value]) -> list[ir.Value]:
        count = len(self.program.inputs) + len(self.program.reductions) + 1
        formula = lower(_formula(source, self.program.custom_source), (types.UniTuple(self.vector, count),))
        self.context.add_linking_libs([formula.library])
        given = cgutils.pack_array(self.builder, [values.get(i, self.vector.llvm(None)) for i in range(count)])
        made = self.context.call_internal(self.builder, formula.fndesc, formula.signature, [given])
        return cgutils.unpack_tuple(self.builder, made)

    def terms(self, sweep: Sweep, values: dict[int, ir.Value], pointers: Any, j: ir.Value, mask: Mask) -> Any:
        """Takes the vector of elements at `j` through a sweep. Stores its results, and returns its terms."""
        builder, source = self.builder, sweep.reusing_source
        for i in self.arguments(source, Kind.PER_ELEMENT):  # the kept value lies in the first result
            values = values | {
                i: emit_load(builder, self.vector, self.at(pointers[min(i, self.first_result)], j), mask)
            }
        made = self.evaluate(source, values)
        if sweep.keeps:
            emit_store(builder, self.vector, self.at(pointers[self.first_result], j), made.pop(), mask)
        for i in () if sweep.reductions else range(self.first_result, self.first_row_result):
            with self.if_wanted(i):
                emit_store(builder, self.vector, self.at(pointers[i], j), made.pop(0), mask)
        return made

    def prefetch(self, operands: Sequence[int], pointers: Any, j: ir.Value) -> None:
        for i in operands:
            emit_prefetch(self.builder, self.at(self.at(pointers[i], self.ahead), j))

    def kinds(self, sweep: Sweep) -> list[str]:
        """How each of a sweep's terms is reduced."""
        return [self.program.reductions[i] for i in sweep.reductions] or ["sum"] * self.program.column_results


class _WithinRows(_Loops):
    """The lanes of a vector lie in one row: along its columns, or along the positions of one column.

    A row goes through all sweeps while it is in cache. Each of them asks for an operand of the next row.
    """

    def emit(self) -> None:
        with self.each(EXAMPLES, self.starts) as (example, pointers), self.each(GROUPS, pointers) as (group, row):
            for number, sweep in enumerate(self.program.sweeps):
                with self.stage(number):
                    values = self.row_values(sweep.reusing_source, example, group, row)
                    totals = [self.variable(self.program.reductions[i], _F64) for i in sweep.reductions]
                    if self.vector_axis == COLUMNS:
                        self._run(number, values, row, totals)
                    else:
                        self._columns(number, values, row, totals)
                    for reduction, total in zip(sweep.reductions, totals, strict=True):
                        self.publish(example, group, reduction, total)
            if self.program.row_results:
                with self.stage(len(self.program.sweeps)):
                    source = self.program.row_source
                    made = self.evaluate(source, self.row_values(source, example, group, row))
                    for i, value in enumerate(made, self.first_row_result):
                        with self.if_wanted(i):
                            self.builder.store(self.builder.extract_element(value, I32(0)), row[i])

    def _columns(self, number: int, values: dict[int, ir.Value], row: Any, totals: list[ir.Value]) -> None:
        """A sweep over each column's positions in turn."""
        sweep = self.program.sweeps[number]
        with self.each(COLUMNS, row) as (_, column):
            per_column = self.arguments(sweep.reusing_source, Kind.PER_COLUMN)
            values = values | {i: self.splat(self.builder.load(column[i])) for i in per_column}
            sums = [] if totals else [self.variable(kind, _F64) for kind in self.kinds(sweep)]
            self._run(number, values, column, totals or sums)
            for pointer, total in zip(column[self.first_sum :], sums, strict=False):
                self.add("sum", pointer, self.builder.load(total))

    def _run(self, number: int, values: dict[int, ir.Value], pointers: Any, totals: list[ir.Value]) -> None:
        """A sweep over contiguous elements. The lanes add up `SUM_TERMS` terms each, and `totals` add up those sums."""
        builder, sweep, sweeps = self.builder, self.program.sweeps[number], len(self.program.sweeps)
        source, kinds = sweep.reusing_source, self.kinds(sweep)
        cheap = sweep.reductions and not sweep.keeps and source.count("\n") < _CHEAP_LINES and "exp(" not in source
        unroll = _UNROLL if cheap else 1
        varying = self.arguments(source, Kind.PER_COLUMN) if self.vector_axis == COLUMNS else []

        def body(parts: list[list[ir.Value]], j: ir.Value, mask: Mask, copy: int) -> None:
            if mask is None and copy * VECTOR_BYTES % LINE_BYTES == 0:
                self.prefetch(self.streams[number::sweeps], pointers, j)
            addresses = {i: self.at(pointers[i], j, self.steps[COLUMNS][i]) for i in varying}
            loaded = {i: emit_load(builder, self.vector, address, mask) for i, address in addresses.items()}
            for i, term in enumerate(self.terms(sweep, values | loaded, pointers, j, mask)):
                if totals:
                    term = term if mask is None else builder.select(mask, term, _filled(term.type, STARTS[kinds[i]]))
                    self.add(kinds[i], parts[i][copy], term)
                else:  # each lane has a column's sum to itself
                    sums = self.at(pointers[self.first_sum + i], j)
                    total = builder.fadd(emit_load(builder, self.vector, sums, mask), term)
                    emit_store(builder, self.vector, sums, total, mask)

        if not totals:
            self.vectors(I64(0), self.lengths[self.vector_axis], functools.partial(body, []))
            return
        with self.pieces(self.lengths[self.vector_axis], I64(SUM_TERMS * unroll * self.lanes)) as (start, stop):
            parts = [[self.variable(kind, self.vector.llvm) for _ in range(unroll)] for kind in kinds]
            self.vectors(start, stop, functools.partial(body, parts), unroll)
            for kind, total, copies in zip(kinds, totals, parts, strict=True):
                combine = functools.partial(_combine, kind)
                joined = functools.reduce(functools.partial(combine, builder), map(builder.load, copies))
                self.add(kind, total, emit_reduction(builder, combine, joined))


class _AcrossRows(_Loops):
    """The lanes of a vector lie across the columns of all the box's groups, as the channels of a channels-last image do.

    A *line* holds those columns at `repeats` positions. Before a sweep, the values of rows and columns are spread out
    into tables as long as a line. The sweep leaves a float64 total for each place in the line, and the totals of each
    group or column are then folded together.
    """

    def emit(self) -> None:
        builder = self.builder
        self.width = builder.mul(self.lengths[GROUPS], self.lengths[COLUMNS])
        self.line = builder.mul(self.width, self.repeats)
        pitch = builder.and_(builder.add(self.line, I64(2 * self.lanes)), I64(-self.lanes))
        with self.each(EXAMPLES, self.starts) as (example, pointers):
            for number, sweep in enumerate(self.program.sweeps):
                spread = self.arguments(sweep.reusing_source, Kind.PER_ROW, Kind.PER_COLUMN, Kind.NUMBER)
                with self.stage(number):
                    tables = {i: self.at(self.scratch, I64(place), pitch) for place, i in enumerate(spread)}
                    rest = builder.bitcast(self.at(self.scratch, I64(len(spread)), pitch), self.known.type)
                    totals = [self.at(rest, I64(place), pitch) for place in range(len(self.kinds(sweep)))]
                    self._spread(sweep, example, pointers, tables)
                    self._sweep(sweep, pointers, tables, totals)
                    self._fold(sweep, example, pointers, totals)

    def _spread(self, sweep: Sweep, example: ir.Value, pointers: Any, tables: dict[int, ir.Value]) -> None:
        """Whole vectors are written, so that each group overwrites what the one before it has spilt."""
        builder, source, columns = self.builder, sweep.reusing_source, self.lengths[COLUMNS]
        with self.loop(I64(0), self.line, self.width) as start, self.each(GROUPS, pointers) as (group, row):
            values = self.row_values(source, example, group, row)
            with self.loop(I64(0), columns, I64(self.lanes)) as j:
                mask, column = (
                    emit_first_lanes(builder, self.vector, builder.sub(columns, j)),
                    self.moved(row, COLUMNS, j),
                )
                values |= {
                    i: emit_load(builder, self.vector, column[i], mask) for i in self.arguments(source, Kind.PER_COLUMN)
                }
                for i, table in tables.items():
                    emit_store(
                        builder, self.vector, self.at(self.at(table, group, columns), builder.add(start, j)), values[i]
                    )

    def _sweep(self, sweep: Sweep, pointers: Any, tables: dict[int, ir.Value], totals: list[ir.Value]) -> None:
        """A vector goes down a tile of lines, with its values and sums in registers, and asks for the next tile."""
        builder, kinds, doubles = self.builder, self.kinds(sweep), ir.VectorType(_F64, self.lanes)
        streams = {min(i, self.first_result) for i in self.arguments(sweep.reusing_source, Kind.PER_ELEMENT)}
        streams |= {self.first_result} if sweep.keeps or not sweep.reductions else set()

        def totals_at(j: ir.Value) -> list[ir.Value]:
            return [builder.bitcast(self.at(total, j), doubles.as_pointer()) for total in totals]

        def body(start: ir.Value, stop: ir.Value, j: ir.Value, mask: Mask, _: int) -> None:
            values = {i: emit_load(builder, self.vector, self.at(table, j)) for i, table in tables.items()}
            parts = [self.variable(kind, self.vector.llvm) for kind in kinds]
            with self.loop(start, stop) as position:
                line = self.moved(pointers, POSITIONS, position)
                self.prefetch(sorted(streams), line, j)
                for kind, part, term in zip(kinds, parts, self.terms(sweep, values, line, j, mask), strict=True):
                    self.add(kind, part, term)
            for kind, total, part in zip(kinds, totals_at(j), parts, strict=True):
                self.add(kind, total, builder.load(part))

        with self.loop(I64(0), self.line, I64(self.lanes)) as j:
            for kind, total in zip(kinds, totals_at(j), strict=True):
                builder.store(_filled(doubles, STARTS[kind]), total, align=4)
        with self.pieces(self.lengths[POSITIONS], self.tile) as tile:
            self.vectors(I64(0), self.line, functools.partial(body, *tile))

    def _fold(self, sweep: Sweep, example: ir.Value, pointers: Any, totals: list[ir.Value]) -> None:
        builder, kinds = self.builder, self.kinds(sweep)
        with self.each(GROUPS, pointers) as (group, row):
            of_row = [self.variable(self.program.reductions[i], _F64) for i in sweep.reductions]
            with self.each(COLUMNS, row) as (index, column):
                first = builder.add(builder.mul(group, self.lengths[COLUMNS]), index)
                with self.loop(first, self.line, self.width) as place:
                    for kind, folded, total in zip(kinds, of_row or column[self.first_sum :], totals, strict=True):
                        self.add(kind, folded, builder.load(self.at(total, place)))
            for reduction, total in zip(sweep.reductions, of_row, strict=True):
                self.publish(example, group, reduction, total)


@functools.cache
def _formula(source: str, custom_source: str) -> Callable[..., Any]:
    return compiled(source, FORMULA_NAMES | ({"custom": compiled(custom_source)} if custom_source else {}))


def table_bytes(program: Program, line: int, itemsize: int) -> int:
    """The scratch memory that a routine needs if its lanes lie across `GROUPS`, in lines of this many elements."""
    values, totals = len(program.inputs) + len(program.reductions), max(len(program.reductions), program.column_results)
    return (line + 2 * VECTOR_BYTES // itemsize) * (values * itemsize + totals * 8)


@functools.cache
def routine(program: Program, vector_axis: int) -> Routine:
    """The routine whose vectors lie along `COLUMNS` or `POSITIONS`, or across `GROUPS` and their columns."""

    @primitive
    def loops(_: Any, *given: Any) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
            kind = _AcrossRows if vector_axis == GROUPS else _WithinRows
            kind(
                program, vector_axis, context, builder, types.void(*given), cgutils.unpack_tuple(builder, args[0])
            ).emit()

        return types.void(types.StarArgTuple.from_types(given)), emit

    def run(
        scratch: Ptr, box: Ints, steps: Ints, stages: int, known: Doubles, found: Doubles, number: float, scale: float,
        ahead: int, tile: int, repeats: int,
    ) -> None:  # fmt: skip
        """`box` has its four lengths, and then the address of each input and result, of which a result's may be 0.

        `steps` has theirs, in elements, for each axis in turn. `stages` has a bit for each sweep that is to be made, and
        a last one for the rows' results. A sweep reads the earlier reductions of each row from `known` and writes its
        own to `found`, a mean as its sum times `scale`. Memory is asked for `ahead` elements before it is needed.
        """
        loops(scratch, box, steps, stages, known, found, number, scale, ahead, tile, repeats)

    return specialised(Routine, run, program.name, program, vector_axis)
