"""What all walks over a box share: where its operands lie, and how a sweep's formula is called on them."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils

from hotloop.kernels.cpu.jit.conversions import emit_rounded
from hotloop.kernels.cpu.jit.lowering import lower
from hotloop.kernels.cpu.jit.memory import I32, I64, emit_prefetch
from hotloop.kernels.cpu.simd.formulas import compiled
from hotloop.kernels.cpu.simd.vector import VectorType, emit_join, emit_shuffle, emit_store_stored
from hotloop.kernels.formulas.rows import COLUMNS, EXAMPLES, GROUPS, SAMPLE, Kind, Program, Sweep

from .vector_loops import F64, REGISTERS, Count, VectorLoops

MEANS = "mean", "estimate"
_formula = functools.cache(compiled)
Values = dict[int, ir.Value]  # a source's arguments, by their numbers
Places: TypeAlias = Callable[[int], ir.Value]  # how far a vector lies from each operand's pointer


class Settings(NamedTuple):
    """What the routine is told about a launch."""

    row_length: int
    table_pitch: int  # between two reductions in a box's table, which has each of them for all its rows
    tile: int  # examples that go through the sweeps together; or lines that a vector goes down
    ahead: int  # by how many elements, or lines, a prefetch leads
    gapless: int  # whether a box's lines, or a row's columns, follow one another in memory
    repeats: int  # positions in a line
    uncached: int  # whether the results bypass the cache


class BoxLoops(VectorLoops):
    """What the ways of walking a box have in common. `sweep_routine` describes the arguments."""

    def __init__(
        self, program: Program, vector_axis: int, sliced: bool, context: Any, builder: Any, dtype: Any, args: Any
    ) -> None:
        super().__init__(builder, dtype)
        self.program, self.vector_axis, self.sliced = program, vector_axis, sliced
        self.context = context
        self.scratch, self.box, self.first_column, self.settings, self.stages, self.known, self.found = args[:-2]
        self.number, self.pointer_types = args[-2], [null.type for null in cgutils.unpack_tuple(builder, args[-1])]
        self.kept_at = len(program.inputs) + len(program.reductions)
        self.first_result = len(program.inputs)
        self.first_row_result = self.first_result + program.element_results
        self.operands = len(self.pointer_types)
        self.first_sum = self.operands - program.column_results
        # The kept value waits in the first result, unless it has an operand of its own after the results.
        has_operand = self.first_sum > self.first_row_result + program.row_results
        self.kept_operand = self.first_sum - 1 if has_operand else self.first_result
        self.lengths = [self.word(self.box, axis) for axis in range(4)]
        self.setting = {name: self.word(self.settings, i) for i, name in enumerate(Settings._fields)}
        self.uncached, self.gapless = (cgutils.is_true(builder, self.setting[name]) for name in ("uncached", "gapless"))

    # Addresses.

    def step(self, axis: int, operand: int) -> ir.Value:
        return self.word(self.settings, len(self.setting) + axis * self.operands + operand)

    def moved(self, pointers: list[ir.Value], axis: int, index: ir.Value) -> list[ir.Value]:
        """Where each operand is, so far along an axis from these pointers.

        The steps are read each time, which is quicker than the many running pointers that LLVM would else spill.
        """
        return [self.at(pointer, index, self.step(axis, i)) for i, pointer in enumerate(pointers)]

    def starts(self) -> list[ir.Value]:
        return [self.builder.inttoptr(self.word(self.box, 4 + i), kind) for i, kind in enumerate(self.pointer_types)]

    def reduction_at(self, table: ir.Value, example: ir.Value, group: ir.Value, reduction: int) -> ir.Value:
        row = self.builder.add(self.builder.mul(example, self.lengths[GROUPS]), group)
        return self.at(self.at(table, I64(reduction), self.setting["table_pitch"]), row)

    # Control flow.

    def each(self, axis: int) -> Any:
        return self.loop(I64(0), self.lengths[axis])

    def stage(self, number: int) -> Any:
        """A block that runs only if the caller has asked for this stage."""
        return self.builder.if_then(cgutils.is_true(self.builder, self.builder.and_(self.stages, I64(1 << number))))

    # Values.

    def hot_places(self, column: ir.Value) -> ir.Value:
        """For each lane, where in the box a vector must start for that lane to hold a row's `column`."""
        builder, column = self.builder, self.builder.sub(column, self.first_column)
        places = self.words(builder.select(builder.icmp_unsigned("<", column, self.lengths[COLUMNS]), column, I64(-1)))
        return builder.sub(places, ir.Constant(places.type, [*range(self.lanes)]))

    def store_result(self, start: ir.Value, j: ir.Value, value: ir.Value, count: Count) -> None:
        builder, pointer = self.builder, self.at(start, j)
        with builder.if_then(cgutils.is_not_null(builder, start), likely=True):
            if count is not None:
                self.store(pointer, value, count)
                return
            stored = emit_rounded(builder, value, pointer)
            size = self.context.get_abi_sizeof(stored.type)
            aligned = cgutils.is_null(builder, builder.and_(builder.ptrtoint(start, I64), I64(size - 1)))
            with builder.if_else(builder.and_(self.uncached, aligned)) as (past_the_cache, through_the_cache):
                with past_the_cache:
                    made = builder.store(stored, builder.bitcast(pointer, stored.type.as_pointer()), align=size)
                    made.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
                with through_the_cache:
                    emit_store_stored(builder, pointer, stored)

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
            values[i] = self.load_splat(pointer)
        for i in self.arguments(source, Kind.ONE_HOT):  # `_run` turns these into ones and zeros
            values[i] = self.hot_places(self.builder.load(self.builder.bitcast(row[i], self.box.type)))
        return values

    def evaluate(self, source: str, *vectors: Values) -> list[list[ir.Value]]:
        """The results for each vector of arguments. The vectors are joined, which interleaves their instructions."""
        builder, count = self.builder, max(vectors[0], default=0) + 1
        kind = VectorType(self.vector.dtype, REGISTERS * len(vectors))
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

    def element_operands(self, source: str) -> dict[int, int]:
        """For each of a source's arguments that vary with the element, the operand that holds it."""
        return {i: self.kept_operand if i == self.kept_at else i for i in self.arguments(source, Kind.PER_ELEMENT)}

    def elements(self, source: str, pointers: Any, places: Places, count: Count) -> Values:
        """The arguments that vary with the element."""
        return {i: self.load(self.at(pointers[k], places(k)), count) for i, k in self.element_operands(source).items()}

    def terms(self, sweep: Sweep, made: list[ir.Value], pointers: Any, places: Places, count: Count) -> list[ir.Value]:
        """Stores the results among what a sweep has made of a vector, and returns the rest, which are its terms."""
        if sweep.keeps:
            self.store(self.at(pointers[self.kept_operand], places(self.kept_operand)), made.pop(), count)
        for i in () if sweep.reductions else range(self.first_result, self.first_row_result):
            self.store_result(pointers[i], places(i), made.pop(0), count)
        return made

    def prefetch(self, operands: Iterable[int], pointers: Any, places: Places) -> None:
        level = 1 if self.vector_axis == COLUMNS else 2  # an image's rows and tiles would crowd one another out of L1
        for i in operands:
            pointer = pointers[i]
            if i == self.first_result:  # a result that bypasses the cache must not be fetched
                pointer = self.builder.select(self.uncached, self.builder.bitcast(pointers[0], pointer.type), pointer)
            emit_prefetch(self.builder, self.at(pointer, places(i)), level)

    def share(self, length: ir.Value, covered: ir.Value) -> ir.Value:
        """What a term counts for in its row's mean, if a sweep has `covered` so much of a length."""
        builder = self.builder
        length, covered, row = (builder.sitofp(n, F64) for n in (length, covered, self.setting["row_length"]))
        return builder.fdiv(builder.fdiv(length, covered), row)

    def publish(self, sweep: Sweep, example: ir.Value, group: ir.Value, totals: Any, share: ir.Value) -> None:
        for i, kind, total in zip(sweep.reductions, self.kinds(sweep), totals, strict=False):
            value = self.cast(total, F64)
            value = self.builder.fmul(value, share) if kind in MEANS else value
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
