"""Calls of the operations from inside `@numba.njit` functions. See docs/numba.md.

`registration` is all that an import loads. When Numba compiles a call, `arguments` sorts its arguments, `results` types
its results, and `lowering` writes the code. When that meets new shapes, its `sites.Site` has `planning` make the plan.
"""
