"""All that touches numba-cuda: intrinsics, index arithmetic and traced formulas."""
