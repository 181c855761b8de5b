"""Compiling kernels to PTX, and running a plan's launches."""
