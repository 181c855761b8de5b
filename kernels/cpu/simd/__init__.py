"""Vector registers and register tiles as Numba values, and arithmetic on them."""
