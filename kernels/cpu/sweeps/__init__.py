"""The loops of a row program, as a routine that takes one box of the four axes through some of the sweeps.

The loops are written with LLVM's builder, since the numbers of operands, sums and sweeps differ between programs. Each
formula is called on whole vectors, and LLVM moves what does not vary with the element out of the loop.
"""
