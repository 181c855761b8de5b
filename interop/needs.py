"""Between a framework's operators, which have only the gradients that are needed, and the kernels' lists of them."""

from collections.abc import Iterable, Sequence
from typing import Any


def spread(values: Iterable[Any], present: Sequence[bool]) -> list[Any]:
    """With None in the other places."""
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in present]


def wanted(out: list[Any]) -> dict[str, Any]:
    """The arguments of a backward function that is to write those which are not None."""
    return {"needs": [own is not None for own in out], "out": out}
