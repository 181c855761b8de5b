"""An array to be optimised, with its gradient."""

from hotloop.kernels import checks
from hotloop.kernels.checks import Array, Tensor


class Parameter:
    """`data` is updated in place, never copied. `grad` is None or an array like it. Either may be rebound.

    The exception is the data of a network's parameter, which is a view of its vector: assign to `data[...]`.
    """

    __slots__ = "data", "grad"

    def __init__(self, data: Tensor, grad: Tensor | None = None) -> None:
        self.data: Array = checks.writable("data", data, None, None)
        self.grad: Array | None = None if grad is None else checks.real("grad", grad, self.data.dtype, self.data.shape)

    def __repr__(self) -> str:
        return f"Parameter(shape={self.data.shape}, dtype={self.data.dtype})"
