"""What operations and both back ends stand on: arrays, checks, layouts and plans. Nothing here imports Numba."""
