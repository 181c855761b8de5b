"""Optimisers over `Parameter` objects. See docs/training.md."""

from .adam import Adam
from .optimizer import Optimizer
from .parameter import Parameter

__all__ = ["Adam", "Optimizer", "Parameter"]
