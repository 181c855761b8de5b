"""The direct convolution: an implicit GEMM that reads its input through tables of offsets."""
