"""Compiling the kernels that users write: their disk cache, and the refusals that name their lines."""
