"""From the forms in which people keep data to arrays of real numbers, in which NaN stands for each missing value.

A network's methods and the training loop both convert here. No library is imported for this: the kind of a value is
told from its attributes.
"""

import decimal
import itertools
import math
import numbers
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from hotloop.kernels.core import checks, devices
from hotloop.kernels.core.checks import Array

_PLAIN_TYPES = int, float, np.integer, np.floating, np.bool_
_NUMBER_KINDS = "biuf"


def is_frame(value: Any) -> bool:
    """Whether it is a data frame: a table whose columns have names."""
    return hasattr(type(value), "columns") and hasattr(type(value), "to_numpy")


def is_pandas(value: Any) -> bool:
    """Whether it is a frame, a series, an index or one of pandas' own arrays."""
    return hasattr(type(value), "isna") and hasattr(type(value), "to_numpy")


def _is_missing(entry: Any) -> bool:
    pandas = sys.modules.get("pandas")
    if entry is None or entry is np.ma.masked or (pandas is not None and (entry is pandas.NA or entry is pandas.NaT)):
        return True
    return isinstance(entry, np.datetime64 | np.timedelta64) and bool(np.isnat(entry))


def _holds_plain_numbers(entries: Sequence[Any]) -> bool:
    """Whether NumPy can convert these nested lists without help, and without losing a mask."""
    types = set(map(type, entries))
    if types and types <= {list, tuple}:
        return _holds_plain_numbers(list(itertools.chain.from_iterable(entries)))
    if types == {np.ndarray}:
        return all(entry.dtype.kind in _NUMBER_KINDS for entry in entries)
    return all(issubclass(kind, _PLAIN_TYPES) for kind in types) and np.timedelta64 not in types


def _entry(name: str, entry: Any, where: str) -> Any:
    """One entry of a list or of an array of objects, as a number or an array."""
    if _is_missing(entry):
        return math.nan
    if isinstance(entry, numbers.Real | decimal.Decimal):
        return entry if isinstance(entry, _PLAIN_TYPES) else float(entry)
    if isinstance(entry, list | tuple | range) or hasattr(entry, "shape"):
        return devices.to_host(as_array(name, entry, where))
    advice = ": encode text as numbers, as pd.factorize and pd.get_dummies do" if isinstance(entry, str) else ""
    raise TypeError(f"{name} must hold real numbers, got {entry!r:.40}{where}{advice}")


def _from_list(name: str, entries: Sequence[Any], where: str) -> Array:
    if not _holds_plain_numbers(entries):
        entries = [_entry(name, entry, where) for entry in entries]
    try:
        array = np.array(entries)
        return array.astype(float) if array.dtype == object else array  # integers of more than 64 bits
    except OverflowError as error:
        raise ValueError(f"{name} must hold numbers that a float can hold{where}, but: {error}") from None
    except ValueError:
        shapes = list(dict.fromkeys(np.shape(_entry(name, entry, where)) for entry in entries))
        raise ValueError(
            f"{name} must have rows of one shape{where}, got {shapes[0]} and {shapes[-1]}: pad sequences to one "
            "length, and give a mask"
        ) from None


def _from_masked(name: str, value: Any, where: str) -> Array:
    missing = np.ma.getmaskarray(value)
    if value.dtype == object:
        return as_array(name, np.where(missing, np.nan, value.data), where)
    values = as_array(name, np.asarray(value), where)
    return np.where(missing, np.nan, values) if missing.any() else values


def _from_frame(name: str, frame: Any) -> Array:
    """A frame, whose columns may differ in dtype, as an array. A categorical column gives its values, not codes."""
    dtypes = list(frame.dtypes) if is_pandas(frame) else [None]
    if all(isinstance(dtype, np.dtype) and dtype.kind in _NUMBER_KINDS for dtype in dtypes):
        return frame.to_numpy(np.result_type(*set(dtypes), bool))
    labelled = frame.items() if is_pandas(frame) else [(label, frame[label]) for label in frame.columns]
    columns = []
    for label, column in labelled:
        columns.append(as_array(name, np.asarray(column), f" in the column {label!r}"))
        if columns[-1].ndim > 1:
            raise TypeError(f"{name} must hold real numbers, got lists in the column {label!r}: give that column alone")
    return np.stack(columns, axis=1)


def as_array(name: str, value: Any, where: str = "") -> Array:
    """`value` as a NumPy or CuPy array of booleans, integers or floats. It is copied only if it has to be.

    `name` is the argument's name for messages, and `where` the part of that argument which `value` is.
    """
    if isinstance(value, np.ma.MaskedArray):
        array = _from_masked(name, value, where)
    elif isinstance(value, np.ndarray | np.generic):
        array = checks.view(name, value)
    elif isinstance(value, list | tuple | range):
        array = _from_list(name, value, where)
    elif is_frame(value):
        array = _from_frame(name, value)
    elif hasattr(value, "toarray"):  # a sparse matrix
        array = value.toarray()
    elif hasattr(value, "__dlpack__") or devices.is_on_a_gpu(value):
        array = checks.view(name, value.detach() if hasattr(value, "detach") else value)
    elif hasattr(value, "__array__"):
        return as_array(name, np.asanyarray(value), where)
    elif getattr(value, "shape", None) and hasattr(value, "__getitem__"):
        return as_array(name, np.asanyarray(value[0 : value.shape[0]]), where)
    else:
        raise TypeError(f"{name} must be an array, a table or a list of rows{where}, got {type(value).__name__}")
    if array.dtype == object:
        flat = _from_list(name, array.ravel().tolist(), where)
        return flat.reshape(array.shape + flat.shape[1:])
    if array.dtype.kind not in _NUMBER_KINDS:
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}{where}")
    return array
