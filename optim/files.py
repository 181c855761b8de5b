"""Safetensors files with a JSON header, written whole or not at all."""

import contextlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from hotloop.kernels.checks import Array


def _json_value(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(
        f"a group's entries and a callback's state must be plain data to be saved, got a {type(value).__name__}"
    )


def as_json(header: Any) -> str:
    return json.dumps(header, default=_json_value)


def write(path: str | os.PathLike[str], tensors: dict[str, Array], metadata: dict[str, str]) -> None:
    """The new file is on the disk before it takes the old one's name. It keeps that one's permissions."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        partial.touch()
        mode = (target if target.exists() else partial).stat().st_mode
        safetensors.numpy.save_file(tensors, partial, metadata)
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)
        partial.replace(target)
    except (OSError, safetensors.SafetensorError) as error:
        kind = type(error) if isinstance(error, OSError) else OSError
        raise kind(
            f"path must be a file that can be written, got {os.fspath(path)}: {getattr(error, 'strerror', error)}"
        ) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
