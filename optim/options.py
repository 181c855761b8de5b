"""The checks of the optimisers' options and arguments."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hotloop.kernels.core import checks
from hotloop.kernels.ops.update import betas_of

Check = Callable[[str, Any], Any]  # (name, value) -> the value as plain data


def non_negative(name: str, value: Any) -> float:
    return checks.number(name, value, 0)


def checked_path(name: str, path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a path, got {path!r}")
    return os.fspath(path)


def check_writable(name: str, path: Path) -> None:
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ValueError(f"{name} must name a file that can be written, got {path}")


def _non_positive(name: str, value: Any) -> float:
    if not -math.inf < checks.number(name, value) <= 0:
        raise ValueError(f"{name} must be 0 or negative, got {value}")
    return float(value)


_FLAGS = "amsgrad", "centered", "decoupled_weight_decay", "maximize", "nesterov"

# Any other option is a number that is not negative.
CHECKS: dict[str, Check] = {
    **dict.fromkeys(_FLAGS, checks.flag),
    **dict.fromkeys(("alpha", "dampening", "rho"), checks.share),
    "betas": betas_of,
    "lr_power": _non_positive,
}
