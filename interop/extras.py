"""The optional dependencies of the bridges to frameworks."""

import importlib


def require(framework: str) -> None:
    """Import a framework, or say which extra of this package installs it."""
    try:
        importlib.import_module(framework)
    except ImportError as error:
        extra = f"pip install 'hotloop[{framework}]'"
        raise ImportError(
            f"hotloop.interop.{framework} needs {framework}, which `{extra}` brings; but: {error}"
        ) from error
