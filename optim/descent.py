"""Plain gradient descent, and the optimisers that scale it by past gradients. All follow `torch.optim`."""

import functools
from collections.abc import Mapping
from typing import Any

from hotloop.kernels.formulas import updates
from hotloop.kernels.formulas.updates import Rule

from .optimizer import Group, Optimizer, Params, Rate
from .step import CheckedGroup, Step


class SGD(Optimizer):
    """Stochastic gradient descent. Without momentum and weight decay, it takes row-sparse gradients."""

    _starts_from_gradient = True

    def __init__(
        self, params: Params, lr: Rate = 1e-3, momentum: float = 0.0, dampening: float = 0.0, weight_decay: float = 0.0,
        nesterov: bool = False, *, maximize: bool = False,
    ) -> None:  # fmt: skip
        more = {"weight_decay": weight_decay, "nesterov": nesterov, "maximize": maximize}
        super().__init__(params, lr=lr, momentum=momentum, dampening=dampening, **more)

    def _check_new(self, options: Group) -> None:
        momentum, dampening = options["momentum"], options["dampening"]
        if options["nesterov"] and (dampening or not momentum):
            raise ValueError(f"nesterov needs a momentum and no dampening, got {momentum} and {dampening}")

    def _rule(self, options: Group) -> Rule:
        return updates.momentum if options["momentum"] else updates.sgd

    def _add_to(self, step: Step, checked: CheckedGroup, options: Group) -> None:
        """A new momentum buffer takes the gradient undamped, also if the momentum is switched on in mid-run."""
        factors = functools.partial(self._factors, options)
        if started := checked.started:
            checked.started = set()
            step.add(checked, factors, lambda state: 0 if id(state) in started else state["step"])
        else:
            step.add(checked, factors)

    def _factors(self, options: Group, step: int) -> Mapping[str, Any]:
        return {**super()._factors(options, step), "share": 1 - options["dampening"] if step > 1 else 1}

    def _takes_sparse(self, options: Group) -> bool:
        return not (options["momentum"] or options["weight_decay"])


class AdaGrad(Optimizer):
    """AdaGrad (Duchi et al., 2011). Without weight decay, it takes row-sparse gradients."""

    def __init__(
        self, params: Params, lr: Rate = 1e-2, lr_decay: float = 0.0, weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0, eps: float = 1e-10, *, maximize: bool = False,
    ) -> None:  # fmt: skip
        more = {"initial_accumulator_value": initial_accumulator_value, "eps": eps, "maximize": maximize}
        super().__init__(params, lr=lr, lr_decay=lr_decay, weight_decay=weight_decay, **more)

    def _rule(self, options: Group) -> Rule:
        return updates.adagrad

    def _factors(self, options: Group, step: int) -> Mapping[str, Any]:
        return {**super()._factors(options, step), "rate": options["lr"] / (1 + (step - 1) * options["lr_decay"])}

    def _takes_sparse(self, options: Group) -> bool:
        return not options["weight_decay"]


class RMSProp(Optimizer):
    """RMSProp (Tieleman and Hinton, 2012). `centered` divides by the gradient's deviation, not its root mean square."""

    def __init__(
        self, params: Params, lr: Rate = 1e-2, alpha: float = 0.99, eps: float = 1e-8, weight_decay: float = 0.0,
        momentum: float = 0.0, centered: bool = False, *, maximize: bool = False,
    ) -> None:  # fmt: skip
        more = {"momentum": momentum, "centered": centered, "maximize": maximize}
        super().__init__(params, lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, **more)

    def _rule(self, options: Group) -> Rule:
        return updates.rmsprop(options["centered"], options["momentum"] > 0)

    def _factors(self, options: Group, step: int) -> Mapping[str, Any]:
        return {**super()._factors(options, step), "rest": 1 - options["alpha"]}


class AdaDelta(Optimizer):
    """AdaDelta (Zeiler, arXiv:1212.5701), which scales each step by the ratio of past steps to past gradients."""

    def __init__(
        self, params: Params, lr: Rate = 1.0, rho: float = 0.9, eps: float = 1e-6, weight_decay: float = 0.0, *,
        maximize: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(params, lr=lr, rho=rho, eps=eps, weight_decay=weight_decay, maximize=maximize)

    def _rule(self, options: Group) -> Rule:
        return updates.adadelta

    def _factors(self, options: Group, step: int) -> Mapping[str, Any]:
        return {**super()._factors(options, step), "rest": 1 - options["rho"]}
