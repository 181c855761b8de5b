"""The dtypes of real numbers.

Kernels compute in float32 or float64. The *narrow* dtypes only store numbers: kernels widen those to float32 as they
load them, and round a result once, as they store it.

NumPy has no bfloat16, and `ml_dtypes`, which adds one, is optional and slow to import. So views and plans have a
stand-in, and only real arrays have that package's dtype.
"""

import functools
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]


class bfloat(np.void):  # type: ignore[misc]
    """The class of the stand-in's scalars. NumPy names a dtype after that, with the bits appended."""


FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype((bfloat, [("bfloat16", np.uint16)]), align=True)
INT8: DType = np.dtype(np.int8)  # for weights, which then have a scale for each output channel

HALVES = BFLOAT16, FLOAT16
NARROW = *HALVES, INT8


def canonical(dtype: DType) -> DType:
    """The dtype that a view has for an array of this dtype."""
    return BFLOAT16 if dtype.kind == "V" and dtype.name == "bfloat16" else dtype


@functools.cache
def _numpy_bfloat16() -> DType:
    try:
        import ml_dtypes
    except ImportError:
        return BFLOAT16
    return np.dtype(ml_dtypes.bfloat16)


def in_numpy(dtype: DType) -> DType:
    """The dtype that a new array has for a view of this dtype."""
    return _numpy_bfloat16() if dtype.kind == "V" and dtype == BFLOAT16 else dtype


def named(name: str) -> DType:
    return BFLOAT16 if name == "bfloat16" else np.dtype(name)


def described(dtype: DType) -> str:
    """The dtype as a message names it."""
    return "bfloat16" if canonical(dtype) is BFLOAT16 else str(dtype)


def is_real(dtype: DType) -> bool:
    return dtype.kind == "f" or canonical(dtype) is BFLOAT16


def widened(dtype: DType) -> DType:
    """The dtype in which kernels compute on numbers of this one."""
    return FLOAT32 if canonical(dtype) in NARROW else dtype


def are_convertible(first: DType, second: DType) -> bool:
    """Whether the CPU's kernels can take the one dtype in place of the other, since they compute on both alike."""
    return first == second or (is_real(first) and is_real(second) and widened(first) == widened(second))
