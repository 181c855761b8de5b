"""The public primitives: they check their arguments, and work in plain `@njit` code too. Our kernels import none."""
