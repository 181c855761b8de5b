"""A network's inputs, labels and masks: from what a user gives to checked arrays in the layers' own order of axes."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core import checks, devices, layout
from hotloop.kernels.core.checks import Array, DType, Shape
from hotloop.kernels.ops import copying

from . import screening, shapes
from .formats import Formats
from .screening import Domain
from .shapes import Dims

Arrays = tuple[Any, ...]  # each an array or None
_ZERO_OR_ONE = Domain(0, 1, "hold only 0 and 1", whole=True)


class Batch(NamedTuple):
    """Data that are checked, but not yet converted. The last three fields are in the order of the output layers."""

    inputs: Arrays
    masks: Arrays
    labels: Arrays = ()
    weights: Arrays = ()  # the label masks
    factors: Arrays = ()  # the examples' own weights

    @property
    def rows(self) -> int:
        return len(self.inputs[0])

    def take(self, rows: slice | Array) -> "Batch":
        return Batch._make([tuple([None if a is None else a[rows] for a in arrays]) for arrays in self])


class Given(NamedTuple):
    """The arguments that have a row for each example."""

    x: Any
    y: Any = None
    mask: Any = None
    label_mask: Any = None
    sample_weight: Any = None


Entries = list[tuple[str, Any]]  # for each input or output layer, what messages call its data, and those data
Columns = list[Entries]  # for each of `Given`'s fields


def by_name(
    argument: str, given: Any, names: Sequence[str], required: bool, are_rows: Callable[[Any], bool] | None = None
) -> Entries:
    """For each name, how to call its entry, and the entry. `given` is a dict, a list, or a single array.

    Where there is one name, a list may instead have the rows. For a list of arrays, `are_rows` tells whether it does.
    """
    entries: Sequence[Any] = [given]
    if given is None:
        entries = [None] * len(names)
    elif isinstance(given, list | tuple):
        of_arrays = bool(given and getattr(given[0], "shape", None))
        absent = len(given) == 1 and given[0] is None
        if len(names) > 1 or absent or (of_arrays and not (are_rows and are_rows(given))):
            entries = given
    elif not hasattr(given, "shape") and isinstance(given, Mapping):  # one of SciPy's sparse formats is a dict too
        if not set(given) <= set(names) or (required and len(given) < len(names)):
            raise ValueError(f"{argument} must have {'' if required else 'some of '}the keys {names}, got {[*given]}")
        entries = [given.get(name) for name in names]
    if len(entries) != len(names):
        raise ValueError(f"{argument} must have an array for each of {names}, got {len(entries)}")
    if len(names) == 1:
        return [(argument, entries[0])]
    return [(f"{argument}[{name!r}]", entry) for name, entry in zip(names, entries, strict=True)]


def one_or_all(outputs: list[Array]) -> Any:
    """The outputs as a user gets them: an array alone, or a list of several."""
    return outputs[0] if len(outputs) == 1 else outputs


def numbers(name: str, value: Any) -> Array:
    array = checks.view(name, value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}")
    if array.size > checks.MOST_ELEMENTS:  # a broadcast view
        shapes.check_size(name, array.shape)
    return array


def option_array(name: str, value: Any) -> Array:
    """An option that is a number, or lists of them."""
    with contextlib.suppress(ValueError):  # ragged
        if (array := checks.plain(name, value)).dtype.kind in "iuf":
            return array
    raise ValueError(f"{name} must be numbers in rows of one length, got {value!r}")


def checked_input(name: str, value: Array, shape: Dims, formats: Formats, indices: int, stepping: bool) -> Array:
    """`shape` is the declared one, in the layers' order. A sequence may have any length."""
    given = numbers(name, value)
    timed = len(shape) == 2 or indices == 2
    x = given[:, None] if stepping and timed and given.ndim == len(shape) else formats.inward(given)
    if x.ndim == 1 and shape == (1,):
        x = x[:, None]
    if indices and x.ndim and x.shape[indices:] in ((), (1,)):  # with or without an axis of length 1 at the end
        x = x.reshape(x.shape[:indices] + (1,) * (len(shape) + 1 - min(indices, x.ndim)))
    if not x.ndim or not shapes.fits(x.shape[1:], (None, *shape[1:]) if timed else shape) or 0 in x.shape[1:]:
        raise ValueError(f"{name} must have shape {shapes.text(formats.outward_shape(shape))}, got {given.shape}")
    return x


def _shaped(name: str, value: Any, shape: Shape, formats: Formats, domain: Domain) -> Array:
    """A mask or weights with as many axes as `shape`, and all its rows. They are kept on the host."""
    given, origin = screening.unwrapped(name, value)
    given = mask = devices.to_host(numbers(name, given))
    if mask.ndim == len(shape):
        mask = formats.inward(mask)
    elif mask.shape[1:] in ((), (1,)):
        mask = mask.reshape(mask.shape[:1] + (1,) * (len(shape) - 1))
    elif mask.ndim == len(shape) - 1:
        mask = np.expand_dims(mask, shapes.feature_axis(len(shape)))
    same_rows = mask.ndim == len(shape) and len(mask) == shape[0]
    if not same_rows or any(n not in (1, m) for n, m in zip(mask.shape, shape, strict=True)):
        steps = f"{shape[:2]}, " if len(shape) == 3 else ""
        raise ValueError(
            f"{name} must have shape {steps}({shape[0]},), or one that broadcasts to {shape}; got {given.shape}"
        )
    if mask.dtype != bool:
        domain.check(name, mask if given.ndim in (0, len(shape)) else given, origin)
    return mask


def checked_mask(name: str, value: Any, x: Array, formats: Formats, indices: int) -> Array | None:
    """The feature mask of x, in the form that the module `masks` describes."""
    if value is None:
        return None
    shape = (*x.shape[:2], 1) if x.ndim == 3 or indices == 2 else (len(x), 1) if x.ndim == 2 else x.shape
    mask = _shaped(name, value, shape, formats, _ZERO_OR_ONE)
    return np.broadcast_to(mask != 0, shape)[..., 0] if len(shape) == 3 else mask != 0


def checked_weights(name: str, value: Any, shape: Shape, formats: Formats, dtype: DType) -> Array | None:
    """A label mask for outputs of this shape."""
    if value is None:
        return None
    weights = _shaped(name, value, shape, formats, screening.finite(dtype)).astype(dtype)
    return np.broadcast_to(weights, (*shape[:2], weights.shape[2])) if len(shape) == 3 else weights


def checked_factors(name: str, value: Any, shape: Shape, formats: Formats, dtype: DType) -> Array | None:
    """The examples' own weights."""
    factors = checked_weights(name, value, shape, formats, dtype)
    if factors is not None and (least := factors.min(initial=0)) < 0:
        raise ValueError(f"{name} must not be negative, got {least}")
    return factors


def converted(x: Array, like: Array) -> Array:
    """x with the dtype and device of `like`, and where it matters, in the order that the kernels are fastest on."""
    if devices.on_gpu(like):
        x = devices.converted(x, like)
    matters = x.shape[1] > 1 if x.ndim > 3 else x.ndim == 3 and x.strides[2] != x.itemsize
    order = (layout.channels_last if x.ndim > 3 else layout.row_major)(x.ndim) if matters else None
    if x.dtype != like.dtype:
        given, x = x, layout.empty(x.shape, like, order)
        with np.errstate(over="ignore"):  # what is too large has been refused, unless a mask hides it
            x[...] = given
    return checks.real("x", x) if order is None else copying.dense(checks.real("x", x), order)
