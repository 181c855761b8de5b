"""Python objects that `@njit` code only passes on to an operation: formulas, snapshots and a user's kernels."""

from typing import Any

from numba import types
from numba.extending import models, register_model


class ConstantType(types.Dummy):  # type: ignore[misc]
    """The type of one object, which has no representation at run time."""

    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(f"{type(value).__name__}({id(value):#x})")


register_model(ConstantType)(models.OpaqueModel)


class Constant:
    """What stands in Numba's IR for a function that Numba is not to compile."""

    def __init__(self, value: Any) -> None:
        self._numba_type_ = ConstantType(value)
