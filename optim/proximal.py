"""Optimisers whose L1 penalty leaves exact zeros. They follow TensorFlow's, and take row-sparse gradients.

The gradients of a row that is listed twice are summed first. Rows that are not listed are neither read nor shrunk.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from hotloop._options import Check
from hotloop.kernels.core.checks import number, positive
from hotloop.kernels.formulas import updates
from hotloop.kernels.formulas.updates import Rule

from .optimizer import CHECKS, Group, Optimizer, Params, Rate


class _Proximal(Optimizer):
    def _factors(self, options: Group, step: int) -> Mapping[str, Any]:
        return options

    def _takes_sparse(self, options: Group) -> bool:
        return True


class ProximalGradientDescent(_Proximal):
    """Proximal gradient descent (Duchi and Singer, 2009), by `kernels.apply_proximal_gradient_descent`."""

    def __init__(self, params: Params, lr: Rate = 1e-2, l1: float = 0.0, l2: float = 0.0) -> None:
        super().__init__(params, lr=lr, l1=l1, l2=l2)

    def _rule(self, options: Group) -> Rule:
        return updates.proximal


class ProximalAdaGrad(_Proximal):
    """Proximal gradient descent with AdaGrad's rate for each element. It has no eps: the accumulator starts above 0."""

    _checks: ClassVar[dict[str, Check]] = CHECKS | {"lr": positive, "initial_accumulator_value": positive}

    def __init__(
        self, params: Params, lr: Rate = 1e-2, l1: float = 0.0, l2: float = 0.0, initial_accumulator_value: float = 0.1
    ) -> None:
        super().__init__(params, lr=lr, l1=l1, l2=l2, initial_accumulator_value=initial_accumulator_value)

    def _rule(self, options: Group) -> Rule:
        return updates.proximal_adagrad


def _non_positive(name: str, value: Any) -> float:
    if number(name, value) > 0:
        raise ValueError(f"{name} must be 0 or negative, got {value}")
    return float(value)


class FTRL(_Proximal):
    """Follow the regularised leader (McMahan et al., 2013). As in TensorFlow, `l2` counts twice."""

    _checks: ClassVar[dict[str, Check]] = CHECKS | {"lr": positive, "lr_power": _non_positive}

    def __init__(
        self, params: Params, lr: Rate = 1e-2, l1: float = 0.0, l2: float = 0.0, initial_accumulator_value: float = 0.1,
        lr_power: float = -0.5, l2_shrinkage: float = 0.0,
    ) -> None:  # fmt: skip
        more = {"initial_accumulator_value": initial_accumulator_value, "lr_power": lr_power}
        super().__init__(params, lr=lr, l1=l1, l2=l2, **more, l2_shrinkage=l2_shrinkage)

    def _rule(self, options: Group) -> Rule:
        return updates.ftrl(options["lr_power"] == -0.5)

    def _factors(self, options: Group, step: int) -> Mapping[str, Any]:
        positive("FTRL's scheduled lr", options["lr"])
        return options
