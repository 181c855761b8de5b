"""A saved normaliser, as a preprocessor of the network's input."""

from typing import Any

import numpy as np

from hotloop.kernels.core.checks import Array
from hotloop.layers.preprocessors import Rescale

from .archive import Archive
from .arrays import Stream

_LEAST_SPREAD = 1e-5
_ADVICE = "normalise the data yourself, and load with normalizer='skip'"


def _features_only(stream: Stream, kind: str) -> None:
    if stream.number("?"):
        raise ValueError(f"hotloop cannot apply a normaliser {kind} of the labels too: {_ADVICE}")


def _statistics(stream: Stream, most_values: int) -> list[Array]:
    first, second = stream.array(), stream.array()
    if not first.size == second.size <= most_values:
        raise ValueError(f"the two arrays must have one size, up to {most_values}; got {first.size} and {second.size}")
    return [array.ravel().astype(float) for array in (first, second)]


@np.errstate(all="ignore")
def _coefficients(stream: Stream, kind: str, most_values: int) -> tuple[Any, Any, Any]:
    """The scale, the shift and the centre of the `Rescale` that does what the normaliser does."""
    if kind == "STANDARDIZE":
        _features_only(stream, kind)
        mean, deviation = _statistics(stream, most_values)
        return 1 / np.maximum(deviation, _LEAST_SPREAD), 0.0, mean
    if kind == "MIN_MAX":
        _features_only(stream, kind)
        low, high = stream.number(">d"), stream.number(">d")
        least, most = _statistics(stream, most_values)
        scale = max(high - low, _LEAST_SPREAD) / np.maximum(most - least, _LEAST_SPREAD)
        return scale, low, least
    if kind == "IMAGE_MIN_MAX":
        low, high, brightest = (stream.number(">d") for _ in range(3))
        return np.divide(high - low, brightest), low, 0.0
    raise ValueError(f"hotloop cannot apply the normaliser {kind[:40]}: {_ADVICE}")


def read(archive: Archive, inputs: int, features: int | None) -> Rescale | None:
    """The file's normaliser, if any. `features` is None unless they are on axis 1, where DL4J normalises."""
    content = archive.read("normalizer.bin") if "normalizer.bin" in archive else None
    if "preprocessor.bin" in archive or (content is not None and content.startswith(b"\xac\xed")):
        raise ValueError(f"hotloop cannot apply a normaliser that is a serialised Java object: {_ADVICE}")
    if content is None:
        return None
    stream = Stream(content)
    try:
        if (stream.text(), stream.number(">i")) != ("NORMALIZER", 1):
            raise ValueError(f"hotloop cannot read the header: {_ADVICE}")
        scale, shift, centre = _coefficients(stream, kind := stream.text(), archive.most_values)
        if not all(np.isfinite(value).all() for value in (scale, shift, centre)):
            raise ValueError(f"the scale and the offsets must be finite: {_ADVICE}")
    except ValueError as error:
        raise ValueError(f"in normalizer.bin, {error}") from None
    if inputs > 1 or (np.ndim(scale) and features is None):
        raise ValueError(f"hotloop cannot apply the normaliser {kind} to several inputs, or channels-last: {_ADVICE}")
    if np.shape(scale) not in ((), (features,)):
        raise ValueError(f"normalizer.bin must have the input's {features} features, got {np.size(scale)}")
    return Rescale(*(np.asarray(value).tolist() for value in (scale, shift, centre)))
