"""Running compiled kernels: work items, threads and scratch memory."""
