"""For each operator of ATen's that our kernels can run, the rule that adds it to a graph."""

from . import convolution, elementwise, norm, pool, reduction, sequence, structure  # noqa: F401
from .table import RULES, Rule, Site

__all__ = ["RULES", "Rule", "Site"]
