"""How a kernel calls its epilogue. It knows only an address, so one compiled kernel serves every formula.

An epilogue is a table of words that `cpu/epilogue.py` makes. The first word is the address of the routine to call.
"""

from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.memory import Ints, Ptr, address_of, call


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
        call(epilogue[0], epilogue, sums, pitch, rows, columns, place, row_step, column_step, first_row, first_column)
