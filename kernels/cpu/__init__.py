"""The CPU back end: kernels in Numba's nopython mode, and what they stand on. See docs/architecture.md.

Nothing here checks its arguments, and nothing here is public: go through `hotloop.kernels`, or for
kernels of your own `hotloop.kernels.primitives`.
"""

__all__: list[str] = []
