"""The CUDA back end: `@cuda.jit` kernels, and the planners that add their launches to a plan. See `backend`."""
