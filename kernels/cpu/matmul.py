"""Planning a matrix product, or a batch of them, as launches of the blocked GEMM."""

import contextlib
import math

import numpy as np

from hotloop.kernels.core import dtypes, layout, packing
from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.strides import broadcast_steps
from hotloop.kernels.core.views import Scalar, as_array
from hotloop.kernels.formulas.epilogue import Epilogue

from .epilogue import epilogue_table
from .gemm import blocked, blocking, prepacked
from .gemm.microkernel import tile_microkernel
from .jit.conversions import PAIR
from .simd import pairs


def matmul(
    a: Array, b: Array, c: Array, bias: Array | None = None, epilogue: Epilogue | None = None, add: bool = False,
    snapshot: Scalar | None = None,
) -> None:  # fmt: skip
    """Set, or add to, `c` from `epilogue(a @ b + bias)`, at any strides.

    The batch axes of a and b broadcast to those of `c`. `snapshot`, if given, is where b comes from. Arrays of float32
    and of 16 bits may be mixed, and the b of a snapshot may be of int8.
    """
    if c.size == 0:
        return
    scattered_rows = c.shape[-1] > 1 and c.strides[-1] != c.itemsize  # the kernel stores rows, and streams a lone one
    is_transposed = (scattered_rows or c.shape[-1] == 1) and c.shape[-2] > 1 and c.strides[-2] == c.itemsize
    if is_transposed and bias is None and b.dtype != dtypes.INT8:
        return matmul(b.mT, a.mT, c.mT, None, epilogue and epilogue.viewed(lambda v: v.mT), add)
    if scattered_rows or (epilogue is not None and epilogue.needs_buffer(c, add, axes=(-2, -1))):
        staged = layout.empty(c.shape, layout.widened(c) if add else c)
        matmul(a, b, staged, bias, epilogue, snapshot=snapshot)
        layout.copy(staged, c, add=add)
        return
    if c.ndim > 2 and b.ndim == 2:
        with contextlib.suppress(ValueError):  # where the rows have one step, the batch is one tall matrix
            a, c = (v.reshape(math.prod(v.shape[:-1]), v.shape[-1], copy=False) for v in (a, c))
            epilogue = epilogue and epilogue.viewed(lambda v: v.reshape(c.shape))
    size, batch, starts = dtypes.widened(c.dtype).itemsize, c.shape[:-2], None
    if math.prod(batch) > 1:
        steps = [broadcast_steps(v.shape, v.strides, c.ndim, v.itemsize)[:-2] for v in (a, b, c)]
        starts = np.ascontiguousarray(np.indices(batch).T @ np.array(steps, np.int64).T)
    strides = *layout.element_strides(a)[-2:], *layout.element_strides(b)[-2:], c.strides[-2] // c.itemsize
    keep_b = snapshot is not None and b.ndim == 2
    plan = blocking.Plan(size, math.prod(batch), *c.shape[-2:], a.shape[-1], *strides, keep_b)
    plan.narrow_a, plan.narrow_b, plan.narrow_c = (v.itemsize * (v.itemsize < size) for v in (a, b, c))
    plan.by_pairs = pairs.ARE_USED and a.dtype == b.dtype == dtypes.BFLOAT16
    blocking.plan_gemm(plan)
    panel_dtype = PAIR if plan.by_pairs else b.dtype if plan.reads_narrow else dtypes.widened(c.dtype)
    microkernel = 0 if plan.streams_b else tile_microkernel.address(c.dtype, b=panel_dtype)
    table = epilogue_table(epilogue, c, row_axis=-2, column_axis=-1)
    scales = packing.scales_of(snapshot, b, 1) if b.dtype == dtypes.INT8 else None
    args = plan, microkernel, a, b, layout.wide_copy(bias), c, starts, bool(add), table, scales
    panel_bytes = plan.splits_at * size
    if snapshot is not None:  # which holds the panels, so that the splits come first in the shared memory
        plan.splits_at = 0
    prepacked.add_step(snapshot, b, "matmul", panel_bytes, blocked.matmul, plan.schedule, *args, keeps_dtype=True)


def column_sums(x: Array, sums: Array, add: bool) -> None:
    """Set, or add to, a vector from the sums of x over all axes but its last. That is a product with a row of ones."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    matmul(np.broadcast_to(as_array(1.0, x), (1, len(rows))), rows, sums[None], add=add)
