"""All that touches Numba's internals: from Python functions to cached machine code."""
