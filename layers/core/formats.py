"""Other orders of axes, for the arrays that go into a network and come out of it."""

from collections.abc import Sequence
from typing import Any

from hotloop.kernels.core import checks

from .shapes import Dims

_INWARD = {"NFT": (0, 2, 1), "NHWC": (0, 3, 1, 2), "NDHWC": (0, 4, 1, 2, 3)}


class Formats:
    """From a `data_format`: None, or one or several of "NFT", "NHWC" and "NDHWC". Each is for arrays of its rank."""

    def __init__(self, data_format: str | Sequence[str] | None) -> None:
        names = data_format if isinstance(data_format, tuple | list) else [] if data_format is None else [data_format]
        orders = [_INWARD[checks.choice("data_format", name, list(_INWARD))] for name in names]
        self.names = [str(name) for name in names]
        self._inward = {len(order): order for order in orders}
        self._outward = {len(order): tuple(map(order.index, range(len(order)))) for order in orders}

    def inward(self, x: Any) -> Any:
        """A view of an array or a variable, with the layers' own order."""
        return x.transpose(self._inward[x.ndim]) if x.ndim in self._inward else x

    def outward(self, x: Any) -> Any:
        return x.transpose(self._outward[x.ndim]) if x.ndim in self._outward else x

    def inward_axis(self, axis: int, ndim: int) -> int:
        return self._inward[ndim].index(axis % ndim) if ndim in self._inward else axis

    def inward_shape(self, shape: Dims) -> Dims:
        """The shape of one example in the layers' order of axes."""
        return _permuted(shape, self._inward.get(len(shape) + 1))

    def outward_shape(self, shape: Dims) -> Dims:
        return _permuted(shape, self._outward.get(len(shape) + 1))


def _permuted(shape: Dims, order: tuple[int, ...] | None) -> Dims:
    return shape if order is None else tuple(shape[axis - 1] for axis in order[1:])
