"""The updaters of Deeplearning4j that differ from PyTorch's in more than their defaults."""

from collections.abc import Mapping, Sequence
from typing import Any

from hotloop.kernels.formulas import updates
from hotloop.kernels.formulas.updates import Rule

from .adam import AdaBelief, Adam
from .optimizer import Group, Optimizer, Params, Rate

_PLAIN = {"weight_decay": 0.0, "maximize": False}


def _corrected_rate(factors: Mapping[str, Any]) -> Mapping[str, Any]:
    return {**factors, "rate": factors["rate"] / factors["boost"], "boost": 1.0}


class DL4JAdam(Adam):
    """Adam and AMSGrad with eps added before the bias correction, as in Keras too."""

    def _factors(self, options: Group, step: int) -> Mapping[str, Any]:
        return _corrected_rate(super()._factors(options, step))


class DL4JAdaBelief(AdaBelief):
    """AdaBelief with eps added before the bias correction."""

    def _factors(self, options: Group, step: int) -> Mapping[str, Any]:
        return _corrected_rate(super()._factors(options, step))


class DL4JNadam(Optimizer):
    """Nadam with a constant momentum, and no bias correction of the second moment."""

    def __init__(
        self, params: Params, lr: Rate = 1e-3, betas: Sequence[float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps)

    def _rule(self, options: Group) -> Rule:
        return updates.nadam

    def _factors(self, options: Group, step: int) -> Mapping[str, Any]:
        f = updates.adam_factors(options | _PLAIN, step)
        return f | {"rate_now": f["rate"] * f["rest1"], "rate_ahead": f["rate"] * f["beta1"], "boost": 1.0}


class DL4JNesterovs(Optimizer):
    """Nesterov's momentum with the rate inside the velocity. At a constant rate it is `SGD(nesterov=True)`."""

    def __init__(self, params: Params, lr: Rate = 0.1, momentum: float = 0.9) -> None:
        super().__init__(params, lr=lr, momentum=momentum)

    def _rule(self, options: Group) -> Rule:
        return updates.velocity

    def _factors(self, options: Group, step: int) -> Mapping[str, Any]:
        return options
