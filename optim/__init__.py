"""Optimisers over `Parameter` objects. See docs/optimisers.md."""

from . import schedules
from .adam import AdaBelief, Adam, AdaMax, Nadam
from .descent import SGD, AdaDelta, AdaGrad, RMSProp
from .optimizer import Optimizer
from .parameter import Parameter
from .proximal import FTRL, ProximalAdaGrad, ProximalGradientDescent

__all__ = [
    "FTRL", "SGD", "AdaBelief", "AdaDelta", "AdaGrad", "AdaMax", "Adam", "Nadam", "Optimizer", "Parameter",
    "ProximalAdaGrad", "ProximalGradientDescent", "RMSProp", "schedules",
]  # fmt: skip
