"""Bridges to other frameworks. Each is imported when it is first used."""

import importlib
from types import ModuleType

__all__ = ["c", "dl4j", "jax", "torch"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
