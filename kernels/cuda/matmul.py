"""Matrix products, on the GEMM kernel."""

import contextlib
import math
import operator

import numpy as np

from hotloop.kernels.core import layout
from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.strides import merged
from hotloop.kernels.core.views import Scalar
from hotloop.kernels.formulas.epilogue import Epilogue

from . import sums as reductions
from .gemm import factors, tiled
from .jit import indexing


def _factor(matrices: Array, precision: factors.Precision, prefers_k: bool) -> tuple[Array, bool]:
    """Matrices whose columns are the terms, as the kernel reads them; and whether its vectors lie along those."""
    outer_step, k_step = indexing.steps(matrices)[-2:]
    along_k = prefers_k if (k_step == 1) == (outer_step == 1) else k_step == 1
    if not precision.on_tensor_cores or not matrices.size:
        return matrices, along_k
    return factors.with_vectors(matrices, precision) if along_k else factors.with_vectors(
        matrices.mT, precision
    ).mT, along_k


def matmul(
    a: Array, b: Array, c: Array, bias: Array | None = None, epilogue: Epilogue | None = None, add: bool = False,
    snapshot: Scalar | None = None,
) -> None:  # fmt: skip
    """Set, or add to, `c` from `epilogue(a @ b + bias)`. The batch axes of a and b broadcast to those of `c`.

    The kernels read b by rows or by columns, so a `snapshot` has nothing to keep.
    """
    if not c.size:
        return
    if c.ndim > 2 and b.ndim == 2:
        with contextlib.suppress(ValueError):  # where the rows have one step, the batch is one tall matrix
            a, c = (v.reshape(math.prod(v.shape[:-1]), v.shape[-1], copy=False) for v in (a, c))
            epilogue = epilogue and epilogue.viewed(lambda v: v.reshape(c.shape))
    precision = factors.precision_of(a, b)
    (a, a_along_k), (columns, b_along_k) = _factor(a, precision, True), _factor(b.mT, precision, False)
    b = columns.mT
    a_steps, b_steps, c_steps = (indexing.steps(v, c.ndim) for v in (a, b, c))
    operand_steps = map(indexing.steps, epilogue.operands if epilogue else ())
    batch = merged([*zip(c.shape, a_steps, b_steps, c_steps, *operand_steps, strict=True)][-3::-1])
    if len(batch) > 2:  # the kernel walks two axes of a batch
        a, b = (np.broadcast_to(v, c.shape[:-2] + v.shape[-2:]) for v in (a, b))
        for i in range(len(c)):
            matmul(a[i], b[i], c[i], bias, epilogue and epilogue.viewed(operator.itemgetter(i)), add)
        return
    lengths, a_batch, b_batch = zip(*[axis[:3] for axis in batch], *[(1, 0, 0)] * (2 - len(batch)), strict=True)
    left = tiled.plain_operand(a_steps[-2], a_steps[-1], a_batch)
    right = tiled.plain_operand(b_steps[-1], b_steps[-2], b_batch)
    problem = tiled.Problem(left, right, a.shape[-1], precision, a_along_k, b_along_k)

    def stacked(v: Array) -> Array:
        return v.reshape(*lengths[::-1], *v.shape[-2:], copy=False)

    tiled.run(problem, a, b, stacked(c), bias, epilogue and epilogue.viewed(stacked), add)


def column_sums(x: Array, sums: Array, add: bool) -> None:
    """Set, or add to, a vector from the sums of x over all axes but its last."""
    totals = layout.empty(sums.shape, layout.widened(x)) if add else sums
    if x.size:
        reductions.add([x], [totals])
    else:
        totals.fill(0)
    layout.write_back(totals, sums, add)
