"""A dtype as a user may give it: by name, or as NumPy's, JAX's or PyTorch's object."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from . import checks


def chosen(argument: str, given: Any, names: Sequence[str]) -> str:
    """The name of the dtype that was given for an argument, which must be one of `names`."""
    name = np.dtype(given).name if isinstance(given, type) else str(given).removeprefix("torch.")
    return checks.choice(argument, name, names)
