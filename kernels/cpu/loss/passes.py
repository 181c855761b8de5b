"""The planners of the losses.

Those for a value in each row set the row-major `losses`, and the gradients times `upstream`. Any may be None.
"""

from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.problems import Rows
from hotloop.kernels.cpu import softmax

from . import mixture
from .reduction import Reduction

__all__ = ["Reduction", "cross_entropy", "mixture_density"]


def cross_entropy(rows: Rows, losses: Array | None, upstream: Array | None, *gradients: Array | None) -> None:
    a, y, class_weights, _, order = rows
    plan = softmax.row_plan(a, order, 0 if class_weights is None else class_weights.nbytes)
    labels = (None, y) if y.dtype.kind == "f" else (y, None)
    softmax.cross_entropy.add_step(
        a.dtype, plan.schedule, plan, a, *labels, class_weights, losses, upstream, *gradients
    )


def mixture_density(rows: Rows, losses: Array | None, upstream: Array | None, *gradients: Array | None) -> None:
    a, y, _, _, order = rows
    plan = softmax.row_plan(a, order, mixture.SCRATCH_ROWS * (a.shape[1] // (y.shape[1] + 2)) * a.itemsize)
    mixture.mixture_density.add_step(a.dtype, plan.schedule, plan, a, y, y.shape[1], losses, upstream, *gradients)
