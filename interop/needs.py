"""What the bridges to frameworks share."""

import importlib
from collections.abc import Iterable, Sequence
from typing import Any


def require(framework: str) -> None:
    try:
        importlib.import_module(framework)
    except ImportError as error:
        extra = f"pip install 'hotloop[{framework}]'"
        raise ImportError(
            f"hotloop.interop.{framework} needs {framework}, which `{extra}` brings; but: {error}"
        ) from error


def spread(values: Iterable[Any], present: Sequence[bool]) -> list[Any]:
    """With None in the other places."""
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in present]


def wanted(out: list[Any]) -> dict[str, Any]:
    """The arguments of a backward function that is to write those which are not None."""
    return {"needs": [own is not None for own in out], "out": out}
