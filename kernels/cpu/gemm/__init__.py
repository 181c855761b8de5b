"""The matrix product (GEMM): the micro-kernel, and the loops round it."""
