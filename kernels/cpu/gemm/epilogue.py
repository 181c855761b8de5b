"""How a kernel calls its epilogue. It knows only an address, so one compiled kernel serves every formula.

An epilogue is a table of words that `cpu/epilogue.py` makes. Any formula can be applied to a finished block, by the
routine whose address is the first word. The commonest are also described by the next words, as *tile steps* that the
micro-kernel takes while its tile is in registers:

    y = min(max(where(gate <= 0, 0, z + skip), low), high)

Each of the four steps may be left out. `skip` and `gate` are laid out like the result, and none of the three is narrow.
"""

from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.memory import Ints, Ptr, address_of, call, null

# The first words of the table. STEPS has a bit for each tile step, or is 0 if the formula is not of that form. RESULT,
# SKIP and GATE are addresses, and LOW and HIGH hold a number of the sums' dtype.
APPLY, STEPS, RESULT, SKIP, GATE, LOW, HIGH, COMMON_WORDS = range(8)
ADDS_SKIP, HAS_GATE, HAS_LOW, HAS_HIGH = 1, 2, 4, 8


@inline
def in_tile(epilogue: Ints) -> Ints:
    """The epilogue, if the micro-kernel can apply it to sums that it stores in the result itself; and else null."""
    return epilogue if address_of(epilogue) and epilogue[STEPS] else null(epilogue)


@inline
def apply_epilogue(
    epilogue: Ints, sums: Ptr, pitch: int, rows: int, columns: int, place: Ptr, row_step: int, column_step: int,
    first_row: int, first_column: int,
) -> None:  # fmt: skip
    """Replace a block of finished sums by the epilogue's values. A null epilogue does nothing.

    The block's rows are contiguous and `pitch` apart. `place` and the two steps say where the block belongs in the
    result, whether or not it lies there yet. `first_row` and `first_column` are its indices in the GEMM's result. A
    convolution's columns are its channels, and its rows need no index.
    """
    if address_of(epilogue):
        call(
            epilogue[APPLY], epilogue, sums, pitch, rows, columns, address_of(place), row_step, column_step, first_row,
            first_column,
        )  # fmt: skip
