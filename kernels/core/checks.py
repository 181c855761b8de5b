"""Argument checks for the operations, on arrays or on views.

Kernels check nothing, so all that could corrupt memory is refused here.
"""

import math
import numbers
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from . import devices, dlpack, dtypes
from .views import Scalar, View, converted

Array: TypeAlias = devices.Array
DType: TypeAlias = devices.DType
Like: TypeAlias = devices.Like
Tensor: TypeAlias = Any  # a NumPy array, or anything with DLPack or CUDA's array interface
Halves: TypeAlias = bool | Literal["on any device"]  # whether an operation takes 16 bits; True is for the CPU only
Shape: TypeAlias = tuple[int, ...]
ActivationLike: TypeAlias = str | Callable[[Any], Any] | None

REALS = _SINGLE, _ = dtypes.FLOAT32, dtypes.FLOAT64
REAL_NAMES = tuple(dtype.name for dtype in REALS)
MOST_ELEMENTS = 2**40 - 1  # a broadcast array can have more, and would take hours to process
_NUMBERS = frozenset([bool, int, float])
WORD = np.dtype(np.int64)


def kind_of(value: Any) -> type:
    """The type of a value, or of the numbers that a `Scalar` stands for."""
    return value.kind if isinstance(value, Scalar) else type(value)


def view(name: str, value: Tensor) -> Array:
    """`value` as a plain NumPy or CuPy array on the same memory."""
    if type(value) in (np.ndarray, View):
        return value
    if isinstance(value, np.ndarray):
        return plain(name, value)
    if isinstance(value, np.generic):  # what arithmetic on an array with no axes gives
        return np.broadcast_to(value, ())
    if issubclass(kind := kind_of(value), np.generic):  # the `Scalar` of such a value
        planner = value.slot.planner
        return planner.held_by(planner.prepare(np.asarray, value), (), (), dtypes.canonical(np.dtype(kind)), None)
    if devices.on_gpu(value) or devices.is_on_a_gpu(value):
        return devices.adopted(name, value)
    if not hasattr(value, "__dlpack__"):
        raise TypeError(f"{name} must be a NumPy array or support DLPack, got {kind.__name__}")
    try:
        return dlpack.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"{name} must be readable on the CPU through DLPack, but: {error}") from error


def _holds_masked_array(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return not _NUMBERS.issuperset(map(type, value)) and any(map(_holds_masked_array, value))
    return isinstance(value, np.ndarray) and hasattr(value, "mask")


def plain(name: str, value: Any, dtype: DType | None = None) -> Array:
    """`np.asarray` of an array, a number or nested lists. It refuses a masked array, whose mask would be dropped."""
    if type(value) is not np.ndarray and _holds_masked_array(value):
        raise TypeError(f"{name} must be a plain array, got a masked array, whose mask would be ignored")
    return np.asarray(value, dtype)


def beside(name: str, array: Array, like: Like) -> Array:
    if not type(array) is type(like) is np.ndarray and devices.number(array) != devices.number(like):
        here, there = devices.described(like), devices.described(array)
        raise ValueError(f"{name} must be on {here} like the other arrays, got an array on {there}")
    return array


def within_reach(name: str, value: Tensor, like: Like) -> Array:
    """Check indices, class numbers or a mask, which may be on the host even if `like` is on a GPU."""
    _check_size(name, array := view(name, value))
    return beside(name, array, like) if devices.on_gpu(array) else array


def _check_size(name: str, array: Array) -> None:
    if array.size > MOST_ELEMENTS:
        raise ValueError(f"{name} must have fewer than 2**40 elements, got shape {array.shape}")


def _check_real(name: str, array: Array, halves: Halves) -> None:
    if array.dtype not in REALS:
        got = dtypes.described(array.dtype)
        if not halves or (halves != "on any device" and devices.on_gpu(array)):
            raise TypeError(f"{name} must be float32 or float64{' on a GPU' if halves else ''}, got {got}")
        if dtypes.canonical(array.dtype) not in dtypes.HALVES:
            raise TypeError(f"{name} must be bfloat16, float16, float32 or float64, got {got}")


def dtype_and_size(
    name: str, array: Array, like: Like | None = None, shape: Shape | None = None, *, halves: Halves = False
) -> None:
    """Refuse an array that is too large, is not of floats, or differs from `shape` or `like`'s dtype and device.

    Without a `like`, `halves` admits bfloat16 and float16: on the CPU, or "on any device".
    """
    _check_size(name, array)
    if like is None:
        _check_real(name, array, halves)
    elif beside(name, array, like).dtype != (dtype := devices.dtype_of(like)):
        needed, got = dtypes.described(dtype), dtypes.described(array.dtype)
        if needed != got:  # bfloat16 has two dtypes
            raise TypeError(f"{name} must be {needed} like the other arrays, got {got}")
    if shape is not None and array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")


def real(
    name: str, value: Tensor, like: Like | None = None, shape: Shape | None = None, *, halves: Halves = False
) -> Array:
    """Check a floating-point input as `dtype_and_size` does. An unaligned array is copied to an aligned one."""
    if type(array := value) is not np.ndarray:
        dtype_and_size(name, array := view(name, value), like, shape, halves=halves)
    elif array.dtype is not (_SINGLE if like is None else type(like) is np.ndarray and like.dtype) or (
        array.size > MOST_ELEMENTS or (shape is not None and array.shape != shape)
    ):
        dtype_and_size(name, array, like, shape, halves=halves)
    return array if getattr(array.flags, "aligned", True) else converted(np.ndarray.copy, array, array.dtype)


def vector(name: str, value: Tensor | None, like: Like, length: int) -> Array | None:
    """Check an optional input that has one value per channel, and make it contiguous."""
    if value is None:
        return None
    array = real(name, value, like, (length,))
    return array if array.flags.c_contiguous else array.copy()


def overlaps_itself(array: Array) -> bool:
    """False only if no two elements can share memory."""
    if array.flags.c_contiguous or array.size == 0:
        return False
    reach = array.itemsize
    for stride, length in sorted((abs(s), n) for s, n in zip(array.strides, array.shape, strict=True) if n > 1):
        if stride < reach:
            return True
        reach += stride * (length - 1)
    return False


def apart(name: str, array: Array, others: dict[str, Array | None], may_coincide: bool = False) -> None:
    """Refuses an array that shares memory with any of the others. A plan repeats this check in each run."""
    for other_name, other in others.items():
        message = f"{name} must not share memory with {other_name}, but it does"
        if isinstance(array, View) and isinstance(other, View):
            array.slot.planner.keep_apart(array, other, message, may_coincide)
        elif isinstance(other, np.ndarray | type(array)) and devices.overlap(array, other):
            raise ValueError(message)


def writable(name: str, value: Tensor, like: Like | None, shape: Shape | None, **others: Array | None) -> Array:
    """Check an array that will be written to: it must share no memory with the `others`."""
    array = view(name, value)
    dtype_and_size(name, array, like, shape)
    if not devices.is_writeable(array, value):
        raise ValueError(f"{name} must be writeable, got a read-only array")
    if not getattr(array.flags, "aligned", True):
        raise ValueError(f"{name} must be aligned to its dtype, got an unaligned array")
    if overlaps_itself(array):
        raise ValueError(f"{name} must not overlap itself, got shape {array.shape} with strides {array.strides}")
    apart(name, array, others)
    return array


def output(out: Tensor | None, like: Like, shape: Shape, **inputs: Array | None) -> Array | None:
    """Check the `out=` of a forward function."""
    return None if out is None else writable("out", out, like, shape, **inputs)


def gradient_outputs(
    needs: Sequence[bool],
    out: Sequence[Tensor | None] | None,
    accumulate: bool,
    like: Like | list[Like],
    shapes: dict[str, Shape],
    **inputs: Array | None,
) -> list[Array | None]:
    """Check a backward function's `out=` against its gradients' `shapes`. Returns an array or None for each.

    `like` gives the dtype and the device of all gradients, or is a list with an entry for each.
    """
    if not isinstance(needs, (tuple, list)) or len(needs) != len(shapes):
        raise ValueError(f"needs must be a tuple with a flag for each of ({', '.join(shapes)}), got {needs!r}")
    for name, value in ("accumulate", accumulate), *(("each of needs", needed) for needed in needs):
        flag(name, value)
    if out is None:
        if accumulate:
            raise ValueError("out must be the arrays to add to with accumulate=True, got None")
        return [None] * len(shapes)
    if not isinstance(out, tuple | list) or len(out) != len(shapes):
        kind = np.ndarray if isinstance(out, View) else type(out)
        got = f"{len(out)} entries" if isinstance(out, tuple | list) else kind.__name__
        raise ValueError(f"out must be a tuple with an array or None for each of ({', '.join(shapes)}), got {got}")
    arrays: list[Array | None] = []
    for index, (needed, given, (name, shape)) in enumerate(zip(needs, out, shapes.items(), strict=True)):
        label = f"out[{index}] ({name})"
        if given is not None and not needed:
            raise ValueError(f"{label} must be None, since needs leaves it out; got an array")
        model = like[index] if isinstance(like, list) else like
        arrays.append(None if given is None else writable(label, given, model, shape, **inputs))
        inputs[label] = arrays[-1]
    return arrays


def integer(name: str, value: Any, least: int) -> int:
    if type(value) is int and value >= least:
        return value
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return operator.index(value)


def number(name: str, value: Any, least: float = -math.inf, below: float = math.inf) -> float:
    """Check that `least <= value < below`. NaN and infinities are refused."""
    if type(value) is float and least <= value < below and value > -math.inf:
        return value
    if isinstance(value, bool) or not isinstance(value, float | int | numbers.Real):
        raise TypeError(f"{name} must be a real number, got {value!r}")
    huge = isinstance(value, int) and abs(value) > sys.float_info.max
    if huge or not least <= float(value) < below or value == -math.inf:
        raise ValueError(f"{name} must be in [{least}, {below}), got {value}")
    return float(value)


def positive(name: str, value: Any) -> float:
    if number(name, value, 0) == 0:
        raise ValueError(f"{name} must be positive, got {value}")
    return float(value)


def share(name: str, value: Any) -> float:
    if number(name, value, 0) > 1:
        raise ValueError(f"{name} must be in [0, 1], got {value}")
    return float(value)


def scalar(name: str, value: Any) -> float:
    """Check a number, or an array with no axes, and return it as a float. NaN is allowed."""
    if isinstance(value, float | np.floating):
        return float(value)
    if isinstance(value, np.ndarray | np.generic) or hasattr(value, "__dlpack__"):
        array = view(name, value)
        if array.shape != ():
            raise ValueError(f"{name} must have shape (), got {array.shape}")
        if dtypes.canonical(array.dtype) == dtypes.BFLOAT16:  # which is the upper half of a float32
            array = np.array(int(array.view(np.uint16)) << 16, np.uint32).view(np.float32)
        value = devices.to_host(array)[()]
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a real number, got {value!r}")
    return float(value)


def axes(name: str, value: Any, rank: int) -> Shape:
    """Check one axis or several distinct ones, which may be negative. Returns them counted from 0."""
    given = [integer(name, axis, -rank) for axis in (value if isinstance(value, tuple | list) else [value])]
    if any(axis >= rank for axis in given) or len({axis % rank for axis in given}) < len(given):
        raise ValueError(f"{name} must be different axes of an array that has {rank}, got {value!r}")
    return tuple(axis % rank for axis in given)


def flag(name: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
    return value
