"""An array to be optimised, with its gradient."""

from hotloop.kernels import RowSparse, checks
from hotloop.kernels.checks import Array, Tensor


class Parameter:
    """`data` is updated in place, never copied. `grad` is None, an array like it or a `RowSparse`. Both may be rebound.

    The exception is the data of a network's parameter, which is a view of its vector: assign to `data[...]`.
    """

    __slots__ = "data", "grad"

    def __init__(self, data: Tensor, grad: Tensor | RowSparse | None = None) -> None:
        self.data: Array = checks.writable("data", data, None, None)
        if isinstance(grad, RowSparse):
            grad.checked(self.data.dtype, self.data.shape)
        elif grad is not None:
            grad = checks.real("grad", grad, self.data.dtype, self.data.shape)
        self.grad: Array | RowSparse | None = grad

    def __repr__(self) -> str:
        return f"Parameter(shape={self.data.shape}, dtype={self.data.dtype})"
