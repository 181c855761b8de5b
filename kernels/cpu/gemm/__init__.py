"""The matrix product (GEMM): the micro-kernel, the loops round it, and the call of an epilogue."""
