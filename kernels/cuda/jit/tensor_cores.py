"""The instructions of the tensor cores, and those that feed them. With g, t = divmod(lane, 4) throughout.

A *chunk* is 16 bytes that are aligned: four float32, or eight reals of 16 bits. A *word* is a register of one or two.
"""

from collections.abc import Sequence

from llvmlite import ir

from .intrinsics import (
    F32,
    I32,
    PTX_HALVES,
    Quad,
    Value,
    assembly,
    bits_of,
    fma,
    i32,
    reinterpreted,
    shared_address,
)

CHUNK_BYTES = 16
_EXPONENT_AND_SIGN = -(1 << 23)


def copy_async(dest: Value, source: Value, exists: Value) -> None:
    """Start to copy a chunk from global to shared memory. Unless it `exists`, nothing is read and zeros are written."""
    text = "{.reg .pred p; setp.eq.u32 p,$2,0; cp.async.cg.shared.global [$0],[$1],16,p;}"
    source = reinterpreted(source, I32.as_pointer())
    assembly(text, "r,l,r,~{memory}", ir.VoidType(), shared_address(dest), source, i32(exists))


def commit_copies() -> None:
    """Make one group of the copies that this thread has started since the last group."""
    assembly("cp.async.commit_group;", "~{memory}", ir.VoidType())


def wait_for_copies(pending: int) -> None:
    """Wait for all but this thread's latest `pending` groups. Other threads see them only after a barrier."""
    assembly(f"cp.async.wait_group {pending};", "~{memory}", ir.VoidType())


def load_matrices(chunk: Value, transposed: bool) -> Quad:
    """A word of each of four matrices in shared memory. Lane `8 i + r` points to the chunk that is row r of matrix i.

    A lane gets word t of row g; or, `transposed`, the 16-bit element g of rows 2t and 2t + 1.
    """
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {{$0,$1,$2,$3}},[$4];"
    return assembly(text, "=r,=r,=r,=r,r,~{memory}", ir.LiteralStructType([I32] * 4), shared_address(chunk)).fields()


def to_tf32(word: Value) -> Value:
    """A float32's word plus half a unit in TF32's last place. The tensor cores drop the bits below, and so round it.

    This takes two instructions, where `cvt.rna` takes three or more. Unlike an integer sum, it keeps every NaN.
    """
    power = reinterpreted(word & _EXPONENT_AND_SIGN, F32)
    return bits_of(fma(power, 2.0**-11, reinterpreted(word, F32)))


def mma(element: ir.Type, a: Sequence[Value], b: Sequence[Value], c: Sequence[Value]) -> Quad:
    """A warp's `a @ b + c` for 16 rows, 8 columns and 8 words of terms, whose elements have 16 bits or are TF32.

    A lane has these (row, word) of a: (g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4); these (word, column) of b:
    (t, g), (t + 4, g); and these (row, column) of the float32 c: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1).
    """
    terms, name = (8, "tf32") if element == F32 else (16, PTX_HALVES[element])
    operands = "{$0,$1,$2,$3},{$4,$5,$6,$7},{$8,$9},{$10,$11,$12,$13};"
    text = f"mma.sync.aligned.m16n8k{terms}.row.col.f32.{name}.{name}.f32 {operands}"
    return assembly(text, "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f", ir.LiteralStructType([F32] * 4), *a, *b, *c).fields()


def warp_product(
    element: ir.Type, a: Sequence[Quad], b: Sequence[Quad], sums: Sequence[Sequence[Quad]]
) -> tuple[tuple[Quad, ...], ...]:
    """`mma` on each 16 x 8 of a warp's tile of sums. A quad of a has the words of 16 rows, and one of b 16 columns'."""
    halves = [half for quad in b for half in (quad[:2], quad[2:])]
    return tuple(
        tuple(mma(element, left, right, c) for right, c in zip(halves, row, strict=True))
        for left, row in zip(a, sums, strict=True)
    )
