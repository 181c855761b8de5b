"""A network's inputs, labels and masks: from what a user gives to checked arrays in the layers' own order of axes."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels import checks, devices, layout
from hotloop.kernels.checks import Array, DType, Shape

from . import shapes
from .formats import Formats
from .shapes import Dims

Arrays = tuple[Any, ...]  # each an array or None


class Batch(NamedTuple):
    """Checked, but not yet converted. The last three are in the order of the output layers."""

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


def by_name(argument: str, given: Any, names: Sequence[str], required: bool) -> list[tuple[str, Any]]:
    """For each name, how to call its entry, and the entry. `given` is a dict, a list, or a single array."""
    entries: Sequence[Any]
    if isinstance(given, Mapping):
        if not set(given) <= set(names) or (required and len(given) < len(names)):
            raise ValueError(f"{argument} must have {'' if required else 'some of '}the keys {names}, got {[*given]}")
        entries = [given.get(name) for name in names]
    elif given is None:
        entries = [None] * len(names)
    elif isinstance(given, list | tuple) and all(entry is None or hasattr(entry, "shape") for entry in given):
        entries = given
    else:
        entries = [given]
    if len(entries) != len(names):
        raise ValueError(f"{argument} must have an array for each of {names}, got {len(entries)}")
    labels = [f"{argument}[{name!r}]" if len(names) > 1 else argument for name in names]
    return list(zip(labels, entries, strict=True))


def one_or_all(outputs: list[Array]) -> Any:
    """As a user gets them: an array alone, or a list of several."""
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
        if (array := np.array(value)).dtype.kind in "iuf":
            return array
    raise ValueError(f"{name} must be numbers in rows of one length, got {value!r}")


def checked_input(name: str, value: Any, shape: Dims, formats: Formats, indices: int, stepping: bool) -> Array:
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


def _shaped(name: str, value: Any, shape: Shape, formats: Formats) -> Array:
    """A mask with as many axes as `shape`, and all its rows. Masks are kept on the host."""
    given = mask = devices.to_host(numbers(name, value))
    if mask.ndim == len(shape):
        mask = formats.inward(mask)
    elif mask.shape[1:] in ((), (1,)):
        mask = mask.reshape(mask.shape[:1] + (1,) * (len(shape) - 1))
    elif mask.ndim == len(shape) - 1:
        mask = np.expand_dims(mask, shapes.feature_axis(len(shape)))
    if (
        mask.ndim != len(shape)
        or len(mask) != shape[0]
        or any(n not in (1, m) for n, m in zip(mask.shape, shape, strict=True))
    ):
        steps = f"{shape[:2]}, " if len(shape) == 3 else ""
        raise ValueError(
            f"{name} must have shape {steps}({shape[0]},), or one that broadcasts to {shape}; got {given.shape}"
        )
    return mask


def checked_mask(name: str, value: Any, x: Array, formats: Formats, indices: int) -> Array | None:
    """In the form that `masks` describes."""
    if value is None:
        return None
    shape = (*x.shape[:2], 1) if x.ndim == 3 or indices == 2 else (len(x), 1) if x.ndim == 2 else x.shape
    mask = _shaped(name, value, shape, formats)
    if mask.dtype != bool and (other := (mask != 0) & (mask != 1)).any():
        raise ValueError(f"{name} must hold only 0 and 1, got {mask[other][0]}")
    return np.broadcast_to(mask != 0, shape)[..., 0] if len(shape) == 3 else mask != 0


def checked_weights(name: str, value: Any, shape: Shape, formats: Formats, dtype: DType) -> Array | None:
    """A label mask for outputs of this shape."""
    if value is None:
        return None
    weights = _shaped(name, value, shape, formats).astype(dtype)
    if not np.isfinite(weights).all():
        raise ValueError(f"{name} must hold finite numbers, got {weights[~np.isfinite(weights)][0]}")
    return np.broadcast_to(weights, (*shape[:2], weights.shape[2])) if len(shape) == 3 else weights


def checked_factors(name: str, value: Any, shape: Shape, formats: Formats, dtype: DType) -> Array | None:
    """The examples' own weights."""
    factors = checked_weights(name, value, shape, formats, dtype)
    if factors is not None and (least := factors.min(initial=0)) < 0:
        raise ValueError(f"{name} must not be negative, got {least}")
    return factors


def best_order(ndim: int) -> layout.Order:
    """The one that the kernels are fastest on."""
    return layout.channels_last(ndim) if ndim > 3 else layout.row_major(ndim)


def converted(x: Array, like: Array) -> Array:
    """With its dtype and device, and the memory order that the kernels are fastest on, where that matters."""
    if devices.on_gpu(like):
        x = devices.converted(x, like)
    matters = x.shape[1] > 1 if x.ndim > 3 else x.ndim == 3 and x.strides[2] != x.itemsize
    order = best_order(x.ndim) if matters else None
    if x.dtype != like.dtype:
        given, x = x, layout.empty(x.shape, like, order)
        x[...] = given
    return checks.real("x", x) if order is None else layout.dense(checks.real("x", x), order)
