"""The matrix product (GEMM) under matmul, convolution and the recurrent kernels."""
