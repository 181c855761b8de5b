"""Finding the values that a network must not get, such as NaN, and saying where in the user's data they are."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core import checks, devices, layout
from hotloop.kernels.core.checks import Array, DType, Shape
from hotloop.kernels.ops import copying, sums

from .arrays import as_array
from .shapes import feature_axis

_FEW = 4096  # values


@dataclasses.dataclass(frozen=True)
class Origin:
    """How the user knows the rows and the columns of an array."""

    columns: Sequence[Hashable] | None = None  # the names along its last axis
    index: Any = None  # pandas' labels of the rows of the whole table
    rows: range | Array | None = None  # its rows' numbers in the whole table, if it is a part of one
    batch: str = ""  # which batch its rows are counted in
    screened: bool = False  # whether its values are known to be fine

    def described(self, place: Shape) -> str:
        """An element, from its position in the layers' order of axes."""
        row = place[0] if self.rows is None else int(self.rows[place[0]])
        label = row if self.index is None else self.index[row : row + 1].tolist()[0]
        parts = [f"row {row}{self.batch}" + ("" if repr(label) == repr(row) else f" (index {label!r})")]
        if len(place) == 3:
            parts.append(f"step {place[1]}")
        if len(place) > 3:
            parts.append(f"channel {place[1]}, position {place[2:]}")
        elif len(place) > 1 or self.columns:
            column = place[-1] if len(place) > 1 else 0
            parts.append(f"column {dict(enumerate(self.columns or ())).get(column, column)!r}")
        return ", ".join(parts)


UNKNOWN = Origin()


@dataclasses.dataclass(frozen=True)
class Excerpt:
    """An array that was taken from a frame, a larger table or an iterable, with where it came from."""

    values: Any
    origin: Origin

    @property
    def shape(self) -> Shape:
        return self.values.shape

    def __getitem__(self, rows: slice | Array) -> "Excerpt":
        return excerpt(self, rows)


def with_origin(value: Any, **fields: Any) -> Excerpt:
    """An array or an excerpt, with these fields of its `Origin` set."""
    values, origin = (value.values, value.origin) if isinstance(value, Excerpt) else (value, UNKNOWN)
    return Excerpt(values, dataclasses.replace(origin, **fields))


def excerpt(table: Any, rows: slice | Array, screened: bool = False) -> Excerpt:
    """Some rows of a whole table, which keep their numbers."""
    values, origin = (table.values, table.origin) if isinstance(table, Excerpt) else (table, UNKNOWN)
    numbers = range(table.shape[0])[rows] if isinstance(rows, slice) else rows
    return Excerpt(values[rows], Origin(origin.columns, origin.index, numbers, origin.batch, screened))


def unwrapped(name: str, value: Any) -> tuple[Array, Origin]:
    """An argument in any form as an array, and where its values came from."""
    if isinstance(value, Excerpt):
        return as_array(name, value.values), value.origin
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value, UNKNOWN
    return as_array(name, value), UNKNOWN


def _extremes(values: Array) -> tuple[float, float]:
    """The least and the largest value, both NaN if any is."""
    if values.size <= _FEW:  # a reduction is slow to start
        return float(values.item(values.argmin())), float(values.item(values.argmax()))
    return float(values.min()), float(values.max())


class Domain(NamedTuple):
    """The values that are allowed: from `least` to `most`, and perhaps only whole ones or none that is zero."""

    least: float
    most: float
    need: str  # what a message says after "must"
    whole: bool = False
    nonzero: bool = False
    advice: str = ""

    def holds(self, values: Array) -> bool:
        """Whether all values are allowed. For most domains, this takes two quick passes and no memory."""
        floats, unbounded = values.dtype.kind == "f", self.most > 2**64 and self.least < -(2**64)
        if not values.size or (unbounded and not floats):
            return True
        on_gpu = devices.on_gpu(values) and unbounded and values.dtype in checks.REALS  # then only a sum is read back
        if on_gpu and sums.total(copying.dense(values, layout.order_of(values)), "magnitudes") <= self.most:
            return True
        values = devices.to_host(values)
        least, most = _extremes(values)
        if not self.least <= least <= most <= self.most:
            return False
        return not (self.nonzero or (self.whole and floats)) or not self.outside(values).any()

    def outside(self, values: Array) -> Array:
        """For each of the host's values, whether it is not allowed."""
        allowed = (values >= np.float64(self.least)) & (values <= np.float64(self.most))
        if self.whole and values.dtype.kind == "f":
            allowed &= values == np.floor(values)
        return ~(allowed & (values != 0) if self.nonzero else allowed)

    def refuse(self, name: str, values: Array, wrong: Array, origin: Origin, hiding: str = "") -> None:
        """Raise for the first of the values that `wrong` marks, if there is one.

        `hiding` is the argument that could hide a missing value.
        """
        if not wrong.any():
            return
        place = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
        value, where = values[place], origin.described(place)
        if hiding and math.isnan(value):
            raise ValueError(
                f"{name} must have no NaN or missing value, got one in {where}: fill it in, drop the row, or hide it "
                f"with {hiding}"
            )
        advice = "only whole numbers are allowed" if self.whole and value > np.floor(value) else self.advice
        raise ValueError(f"{name} must {self.need}, got {value} in {where}{advice and ': '}{advice}")

    def check(self, name: str, values: Array, origin: Origin) -> None:
        """Raise unless all values are allowed."""
        if not self.holds(values):
            self.refuse(name, values := devices.to_host(values), self.outside(values), origin)


PROBABILITIES = Domain(0, 1, "hold probabilities in [0, 1]")


@functools.cache
def finite(dtype: DType) -> Domain:
    """The numbers that stay finite in this dtype."""
    most = float(np.finfo(dtype).max)
    return Domain(-most, most, f"hold finite numbers of {dtype}")


def not_negative(dtype: DType) -> Domain:
    """Those of them that are at least zero."""
    return finite(dtype)._replace(least=0, need="hold finite numbers that are not negative")


@functools.lru_cache(maxsize=256)
def classes(count: int) -> Domain:
    """The numbers of so many classes, or of the rows of an embedding."""
    return Domain(0, count - 1, f"be in [0, {count})", whole=True)


def aligned(flags: Any, shape: Shape) -> Array:
    """Booleans for an output layer's logits, brought to a shape that broadcasts to that of its labels or its losses.

    Those may lack the axis of the columns, or have other axes altogether. Axes that do not match are merged: the result
    is true where any of their flags is.
    """
    if flags.ndim == len(shape) + 1 > 1:
        flags = flags.any(axis=feature_axis(flags.ndim))
    if flags.ndim != len(shape):
        return flags.any(axis=tuple(range(1, flags.ndim))).reshape(-1, *[1] * (len(shape) - 1))
    return flags.any(axis=tuple(i for i, n in enumerate(flags.shape) if n != shape[i]), keepdims=True)
