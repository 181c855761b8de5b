"""Adam and its kin, which keep running averages of the gradient and of its size."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from hotloop.kernels.core import checks
from hotloop.kernels.formulas import updates
from hotloop.kernels.formulas.updates import Rule

from .binding import State
from .optimizer import Group, Optimizer, Params, Rate
from .step import CheckedGroup, Step


class _Averaging(Optimizer):
    def _factors(self, options: Group, step: int) -> Mapping[str, Any]:
        return updates.adam_factors(options, step)


class Adam(_Averaging):
    """Adam (Kingma and Ba, arXiv:1412.6980), AdamW and AMSGrad, with the formulas and options of `torch.optim.Adam`."""

    def __init__(
        self, params: Params, lr: Rate = 1e-3, betas: Sequence[float] = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0.0, amsgrad: bool = False, *, maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:  # fmt: skip
        flags = {"amsgrad": amsgrad, "maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **flags)

    def _rule(self, options: Group) -> Rule:
        return updates.amsgrad if options["amsgrad"] else updates.adam


class AdaMax(_Averaging):
    """Adam with a running maximum in place of the second moment, as `torch.optim.Adamax`."""

    def __init__(
        self, params: Params, lr: Rate = 2e-3, betas: Sequence[float] = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0.0, *, maximize: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize)

    def _rule(self, options: Group) -> Rule:
        return updates.adamax


class Nadam(_Averaging):
    """Adam with Nesterov's momentum (Dozat, 2016), as `torch.optim.NAdam`."""

    def __init__(
        self, params: Params, lr: Rate = 2e-3, betas: Sequence[float] = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0.0, momentum_decay: float = 4e-3, decoupled_weight_decay: bool = False, *,
        maximize: bool = False,
    ) -> None:  # fmt: skip
        more = {
            "momentum_decay": momentum_decay,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **more)

    def _rule(self, options: Group) -> Rule:
        return updates.nadam

    def _momentum(self, options: Group, step: int) -> float:
        return options["betas"][0] * (1 - 0.5 * 0.96 ** (step * options["momentum_decay"]))

    def _product(self, options: Group, step: int, saved: Any) -> float:
        """The product of the momenta of all steps up to this one, which is `saved` unless a state lacks it."""
        if saved is not None:
            return checks.share("the state's mu_product", saved)
        product = 1.0
        for earlier in range(1, step + 1):
            product *= self._momentum(options, earlier)
            if product < 1e-17:  # it is only ever taken from 1
                return 0.0
        return product

    def _numbers(self, options: Group, state: Mapping[str, Any]) -> dict[str, float]:
        return {"mu_product": self._product(options, state["step"], state.get("mu_product"))}

    def _add_to(self, step: Step, checked: CheckedGroup, options: Group) -> None:
        alike: dict[tuple[int, Any], list[State]] = collections.defaultdict(list)  # the states, by their past
        for _, states in checked.dense.values():
            for state in states:
                alike[state["step"], state.get("mu_product")].append(state)

        def factors(count: int, saved: Any) -> Mapping[str, Any]:
            now, ahead, lr = self._momentum(options, count), self._momentum(options, count + 1), options["lr"]
            product = self._product(options, count - 1, saved) * now
            step.numbers.append((alike[count - 1, saved], "mu_product", product))
            rates = {"rate_now": lr * (1 - now) / (1 - product), "rate_ahead": lr * ahead / (1 - product * ahead)}
            return {**self._factors(options, count), **rates}

        step.add(checked, factors, lambda state: (state["step"], state.get("mu_product")))


class AdaBelief(_Averaging):
    """Adam with the gradient's variance in place of its second moment (Zhuang et al., arXiv:2010.07468)."""

    def __init__(
        self, params: Params, lr: Rate = 1e-3, betas: Sequence[float] = (0.9, 0.999), eps: float = 1e-16,
        weight_decay: float = 0.0, *, maximize: bool = False, decoupled_weight_decay: bool = False,
    ) -> None:  # fmt: skip
        flags = {"maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **flags)

    def _rule(self, options: Group) -> Rule:
        return updates.adabelief
