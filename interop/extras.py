"""The optional dependencies of the bridges to frameworks."""

import importlib


def require(framework: str) -> None:
    """Import a framework, or say which extra of this package installs it."""
    try:
        importlib.import_module(framework)
    except ImportError as error:
        need = f"{framework}, which `pip install 'hotloop[{framework}]'` brings"
        raise ImportError(f"hotloop.interop.{framework} needs {need}; but: {error}") from error
