"""Other libraries' arrays on the host, through DLPack. NumPy reads all its dtypes that way, but not bfloat16."""

import ctypes
from typing import Any

import numpy as np

from . import dtypes

_UNSIGNED, _BFLOAT = 1, 4  # DLPack's type codes
_TYPE_AT = {b"dltensor": 20, b"dltensor_versioned": 52}  # by a capsule's name, where its type code and its bits lie
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_address_in = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Relabelled:
    """Exports an array, and labels it as unsigned integers if it is of bfloat16."""

    def __init__(self, array: Any) -> None:
        self._array, self.is_bfloat16 = array, False

    def __dlpack__(self, **options: Any) -> Any:
        name = _name_of(capsule := self._array.__dlpack__(**options))
        code_and_bits = (ctypes.c_uint8 * 2).from_address(_address_in(capsule, name) + _TYPE_AT[name])
        if code_and_bits[:] == [_BFLOAT, 16]:
            code_and_bits[0], self.is_bfloat16 = _UNSIGNED, True
        return capsule


def from_dlpack(value: Any) -> np.ndarray[Any, Any]:
    """A NumPy array on the same memory."""
    if "bfloat16" not in str(getattr(value, "dtype", "")):
        return np.from_dlpack(value)
    exporter: Any = _Relabelled(value)
    array = np.from_dlpack(exporter)
    return array.view(dtypes.in_numpy(dtypes.BFLOAT16)) if exporter.is_bfloat16 else array
