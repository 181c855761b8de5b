"""An array to be optimised, with its gradient."""

from typing import Any

import numpy as np

from hotloop.kernels import RowSparse
from hotloop.kernels.core import checks
from hotloop.kernels.core.checks import Array, Tensor
from hotloop.kernels.ops.update import checked_gradient


class Parameter:
    """`data` is updated in place, never copied. `grad` is None, an array like it or a `RowSparse`. Both may be rebound.

    The exception is the data of a network's parameter, which is a view of its vector: assign to `data[...]`.
    On the CPU, the gradient of float32 data may be bfloat16 or float16.
    `options` are those that it has in any optimiser, which makes a group for them: a layer's own rate or updater.
    """

    __slots__ = "data", "grad", "options"

    def __init__(self, data: Tensor, grad: Tensor | RowSparse | None = None) -> None:
        array = checks.writable("data", data, None, None)
        if isinstance(grad, RowSparse):
            grad.checked(array, array.shape)
        elif grad is not None:
            checked_gradient("grad", grad, array, array.shape)
        # Another library's tensor is kept as it is, and looked at in each step: it can move its memory.
        self.data: Array = array if isinstance(data, np.ndarray) else data
        self.grad: Array | RowSparse | None = grad
        self.options: dict[str, Any] = {}

    def __repr__(self) -> str:
        return f"Parameter(shape={tuple(self.data.shape)}, dtype={self.data.dtype})"
