"""Snapshots of weights: as they are, rounded to 16 bits, or quantised to int8."""

import copyreg
from typing import Any

import numpy as np

from hotloop.kernels.core import checks, devices, dtype_names, dtypes, layout
from hotloop.kernels.core.checks import Array, Tensor
from hotloop.kernels.core.packing import Packed
from hotloop.kernels.core.views import backend_of
from hotloop.kernels.formulas import rows
from hotloop.kernels.formulas.tracing import Real
from hotloop.kernels.math import where

from . import mapping
from .copying import duplicate
from .dispatch import planned

NARROW_NAMES = tuple(dtype.name for dtype in dtypes.NARROW)
_LARGEST = 127  # the range is kept symmetric


def _scale(row: rows.Row, w: rows.PerElement) -> rows.Results:
    """The scale that takes a row's largest magnitude to the end of the range. It is NaN unless all are finite."""
    return rows.Results([], [row.max(abs(w)) / _LARGEST + row.sum(w * 0)])


def _in_steps(w: Real, scale: Real) -> Real:
    return where(scale > 0, w / scale, 0)


def _checked(w: Tensor) -> Any:
    w = checks.real("w", w, halves=True)
    if w.dtype == dtypes.FLOAT64 or devices.on_gpu(w):
        got = f"{w.dtype} on {devices.described(w)}"
        raise TypeError(f"w must be float32 or have 16 bits, and be on the CPU, to be kept in fewer bits; got {got}")
    return w


@planned()
def rounded(w: Tensor, dtype: str) -> Array:
    """A dense copy of some weights in a 16-bit dtype."""
    w = _checked(w)
    return layout.copy(w, w.slot.planner.empty(w.shape, dtypes.named(dtype), layout.order_of(w)))


@planned()
def quantised(w: Tensor, output_axis: int) -> tuple[Array, Array]:
    """A matrix in int8, with a row for each output channel; and the float32 scale of each row."""
    w = _checked(w)
    if w.ndim != 2 or not w.size:
        raise ValueError(f"w must be a matrix that is not empty, to be kept in int8; got shape {w.shape}")
    order = layout.row_major(2)
    w = layout.converted(layout.dense(w.T if output_axis else w, order), layout.widened(w))
    integers, scales = w.slot.planner.empty(w.shape, dtypes.INT8), layout.empty((len(w), 1), w)
    backend_of(w).rows.run(rows.traced(_scale), [rows.matrix(w, order)], [rows.matrix(scales, order)])
    return mapping.evaluate(_in_steps, w, scales, out=integers), scales[:, 0]


def pack(w: Tensor, dtype: Any = None) -> Packed:
    """A snapshot of `w`, which `conv` takes as its w, `matmul` as its b, and the recurrent kernels as w_ih or w_hh.

    Kernels rearrange their weights in every call. A snapshot keeps that work from its first use, which pays where the
    batch is small. Later changes to `w` do not reach it.

    With a `dtype` of "bfloat16", "float16" or "int8", the snapshot keeps the weights in fewer bits, which `matmul` and
    the recurrent kernels take beside float32 activations. int8, for matrices, has a scale for each output channel.
    """
    if dtype is None:
        return w if isinstance(w, Packed) else Packed(duplicate(w, None, "w"))
    name = dtype_names.chosen("dtype", dtype, NARROW_NAMES)
    if isinstance(w, Packed):
        if w.dtype.name == name:
            return w
        w = w._weights
    if name == "int8":
        return Packed._of_int8({axis: quantised(w, axis) for axis in (0, 1)})
    return Packed(rounded(w, name))


def _pickled(snapshot: Packed) -> tuple[Any, ...]:
    """A pickle has no packed forms, which suit only this process's vector width, and has bfloat16 as its bits."""
    if parts := snapshot._by_output_axis.items():
        state: Any = {axis: (part._weights.T if axis else part._weights, part._scales) for axis, part in parts}
    elif dtypes.canonical(snapshot.dtype) == dtypes.BFLOAT16:
        state = snapshot._weights.view(np.uint16)
    else:
        return pack, (snapshot._weights,)
    return Packed, (np.empty(0),), state


copyreg.pickle(Packed, _pickled)
