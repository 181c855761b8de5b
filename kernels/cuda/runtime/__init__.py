"""Compiling kernels to PTX and launching them."""
