"""Optimisers over `Parameter` objects. See docs/optimisers.md."""

from hotloop._pickling import publish

from . import schedules
from .adam import AdaBelief, Adam, AdaMax, Nadam
from .descent import SGD, AdaDelta, AdaGrad, RMSProp
from .dl4j import DL4JAdaBelief, DL4JAdam, DL4JNadam, DL4JNesterovs
from .optimizer import Optimizer
from .parameter import Parameter
from .proximal import FTRL, ProximalAdaGrad, ProximalGradientDescent
from .updater import Updater

__all__ = [
    "FTRL", "SGD", "AdaBelief", "AdaDelta", "AdaGrad", "AdaMax", "Adam", "DL4JAdaBelief", "DL4JAdam", "DL4JNadam",
    "DL4JNesterovs", "Nadam", "Optimizer", "Parameter", "ProximalAdaGrad", "ProximalGradientDescent", "RMSProp",
    "Updater", "schedules",
]  # fmt: skip

publish(globals())
