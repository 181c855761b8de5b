"""The compiled routine of a row program."""

import functools
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils

from hotloop.kernels.core import dtypes
from hotloop.kernels.cpu.jit.compiler import Routine
from hotloop.kernels.cpu.jit.memory import Doubles, Ints, Ptr, pointers_to, primitive
from hotloop.kernels.cpu.simd.formulas import specialised
from hotloop.kernels.formulas.rows import GROUPS, Program

from .across_rows import AcrossGroups, AcrossRows, ignores_columns
from .within_rows import WithinRows

Halves: TypeAlias = tuple[tuple[int, str], ...]  # the number and the dtype of each operand that is stored in 16 bits


def has_kept_operand(program: Program, halves: Halves) -> bool:
    """Whether the program keeps a value that its first result would round. That then has an operand of its own."""
    return any(sweep.keeps for sweep in program.sweeps) and len(program.inputs) in dict(halves)


@functools.cache
def sweep_routine(program: Program, vector_axis: int, sliced: bool = False, halves: Halves = ()) -> Routine:
    """The routine whose vectors lie along `COLUMNS` or `POSITIONS`, or across `GROUPS` and their columns.

    For `GROUPS`, the elements' operands share one step between lines, which saves registers, unless some are `sliced`.
    """
    operands = len(program.inputs) + program.element_results + program.row_results
    operands += has_kept_operand(program, halves) + program.column_results
    typed_pointers = pointers_to([dtypes.named(dict(halves).get(i, "float32")) for i in range(operands)])

    @primitive
    def emitted(_: Any, *given: Any) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
            values = cgutils.unpack_tuple(builder, args[0])
            arguments = program, vector_axis, sliced, context, builder, given[0].dtype, values
            across = AcrossGroups if ignores_columns(program) else AcrossRows
            (loops := (across if vector_axis == GROUPS else WithinRows)(*arguments)).emit()
            if program.row_results:
                loops.store_row_results()
            with builder.if_then(loops.uncached):
                builder.fence("seq_cst")

        return types.void(types.StarArgTuple.from_types(given)), emit

    def run(
        scratch: Ptr, box: Ints, first_column: int, settings: Ints, stages: int, known: Doubles, found: Doubles,
        number: float,
    ) -> None:  # fmt: skip
        """`box` has its four lengths, and then the operands' addresses: the inputs, the results, any kept values, and
        the column sums. A result's may be 0.

        After the `Settings` come the operands' steps, in elements, for each axis in turn. `stages` has a bit for each
        sweep that is to be made, and a last one for the rows' results. A sweep reads the earlier reductions of each row
        from `known`, and writes to `found` what the box contributes to its own.
        """
        emitted(scratch, box, first_column, settings, stages, known, found, number, typed_pointers(scratch))

    return specialised(Routine, run, program.name, program, vector_axis, sliced, halves)
