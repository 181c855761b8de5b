"""Safetensors files with a JSON header, written whole or not at all; and the limits and errors of any file's reader."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from hotloop.kernels.core import checks, devices
from hotloop.kernels.core.checks import Array

from .replacing import replacing

MOST_VALUES = 4_000_000  # of a JSON text
DAMAGED = "is damaged or something else"
_MOST_DEPTH, _MOST_DIGITS = 64, 100
_MOST_RATIO, _ALWAYS_UNPACKED = 100, 16 << 20
_LONGEST_REASON = 600
# What plain data of the wrong structure raises where it is used. The caller's own mistakes are checked before.
_MALFORMED = ArithmeticError, AttributeError, LookupError, RecursionError


def most_unpacked(size: int) -> int:
    """The bytes that a compressed file of this size may grow to."""
    return max(_MOST_RATIO * size, _ALWAYS_UNPACKED)


@contextlib.contextmanager
def blamed(path: str | os.PathLike[str], verdict: str = "cannot be loaded") -> Iterator[None]:
    """A context in which an error from a file's content becomes a short ValueError that names the file."""
    try:
        yield
    except (TypeError, ValueError, MemoryError, safetensors.SafetensorError, *_MALFORMED) as error:
        if isinstance(error, MemoryError):
            why = f"it needs more memory than there is. {error}"
        elif isinstance(error, KeyError):
            why = f"it is malformed: {error} is missing or unknown"
        else:
            why = f"it is malformed: {error}" if isinstance(error, _MALFORMED) else str(error)
        if len(why) > _LONGEST_REASON:  # it quotes the file
            why = f"{why[: _LONGEST_REASON // 2]} ... {why[-_LONGEST_REASON // 2 :]}"
        raise ValueError(f"{os.fspath(path)} {verdict}: {why.encode(errors='backslashreplace').decode()}") from error


def _integer(digits: str) -> int:
    if len(digits) > _MOST_DIGITS:
        raise ValueError(f"an integer may have {_MOST_DIGITS} digits, got {len(digits)}")
    return int(digits)


def from_json(text: str, most_values: int = MOST_VALUES) -> Any:
    """Parse JSON within limits. Values are counted before they take memory: by all commas and brackets."""
    if (count := sum(map(text.count, ",[{"))) > most_values:
        raise ValueError(f"its JSON may have {most_values} values, got {count}")
    with contextlib.suppress(RecursionError):
        level = [value := json.loads(text, parse_int=_integer)]
        for _ in range(_MOST_DEPTH + 1):
            parts = [
                part.values() if isinstance(part, dict) else part for part in level if isinstance(part, dict | list)
            ]
            if not parts:
                return value
            level = [inner for part in parts for inner in part]
    raise ValueError(f"its JSON may be nested {_MOST_DEPTH} deep, but is deeper")


def _json_value(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(
        f"a group's entries and a callback's state must be plain data to be saved, got a {type(value).__name__}"
    )


def as_json(header: Any) -> str:
    """A header as JSON. This raises for a header that `from_json` would refuse."""
    from_json(text := json.dumps(header, default=_json_value))
    return text


def read(
    path: str | os.PathLike[str], key: str, version: int, content: str, with_tensors: bool = True
) -> tuple[dict[str, Any], dict[str, Array], dict[str, str]]:
    """The header under `key`, the tensors, and all the metadata. `content` is what the file should hold."""
    Path(path).open("rb").close()  # for the usual errors, which name the file
    with blamed(path, DAMAGED), safetensors.safe_open(path, "np") as file:
        if key not in (metadata := file.metadata() or {}):
            raise ValueError(f"it has no {content}")
        header = from_json(metadata[key])
        if checks.integer("its version", header["version"], 1) == version:
            names = file.keys() if with_tensors else ()
            return header, {name: _tensor(file, name) for name in names}, metadata
    raise ValueError(
        f"{os.fspath(path)} must have format version {version}, got {header['version']}: it needs a newer hotloop"
    )


def _tensor(file: Any, name: str) -> Array:
    if (dtype := file.get_slice(name).get_dtype()).startswith(("BF", "F4", "F6_", "F8_")):
        raise ValueError(f"the tensor {name!r} must have one of NumPy's dtypes, got {dtype}")
    return file.get_tensor(name)


def _extremes(arrays: Iterable[Array]) -> list[float]:
    """The least and the largest value of each array. Both are NaN if any value is."""
    on_host = (devices.to_host(array) for array in arrays if array.size)
    return [float(extreme) for array in on_host for extreme in (array.min(), array.max())]


def divergence(params: Iterable[Array], states: Iterable[Array] = ()) -> str | None:
    """A sentence that says how training has diverged, or None if it has not.

    An optimiser's state may be infinite: a second moment that has overflowed only holds its element still.
    """
    if not np.isfinite(_extremes(params)).all():
        return "the parameters hold NaN or infinity"
    return "the optimiser's state holds NaN" if np.isnan(_extremes(states)).any() else None


def check_replaceable(path: str | os.PathLike[str], params: Iterable[Array], states: Iterable[Array]) -> None:
    """Refuse to put a model that has diverged, or its optimiser, in the place of an existing file."""
    if Path(path).is_file() and Path(path).stat().st_size and (reason := divergence(params, states)):
        raise ValueError(
            f"only a finite model may replace {os.fspath(path)}, but {reason}: save it under a new name to examine it"
        )


def write(path: str | os.PathLike[str], tensors: dict[str, Array], metadata: dict[str, str]) -> None:
    """Write a safetensors file, whole or not at all."""
    try:
        with replacing(path) as partial:
            safetensors.numpy.save_file(tensors, partial, metadata)
    except (OSError, safetensors.SafetensorError) as error:
        kind = type(error) if isinstance(error, OSError) else OSError
        raise kind(
            f"path must be a file that can be written, got {os.fspath(path)}: {getattr(error, 'strerror', error)}"
        ) from None
