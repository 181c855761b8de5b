"""Checking and timing kernels beside their peers. See docs/performance.md and docs/tutorial.md."""

from .limits import peak_bandwidth, peak_flops
from .timing import Result, race

__all__ = ["Result", "peak_bandwidth", "peak_flops", "race"]
