"""The JIT compiler, from Python functions to cached machine code: all that touches Numba's internals."""
