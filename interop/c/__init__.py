"""The kernels as a library for C. See docs/c.md."""

from .building import ExportError, export

__all__ = ["ExportError", "export"]
