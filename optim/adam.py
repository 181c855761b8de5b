"""Adam, AdamW and AMSGrad."""

from collections.abc import Iterable, Sequence
from typing import Any

from hotloop.kernels import checks, layout, updates
from hotloop.kernels.checks import Array

from .optimizer import Group, Optimizer
from .parameter import Parameter


def _moment(state: dict[str, Any], key: str, data: Array) -> Array:
    if key in state:
        return checks.writable(f"the state's {key}", state[key], data.dtype, data.shape)
    moment = layout.empty(data.shape, data.dtype, layout.order_of(data))
    moment.fill(0)
    return moment


class Adam(Optimizer):
    """Adam (Kingma and Ba, arXiv:1412.6980), with the formulas and options of `torch.optim.Adam`."""

    def __init__(
        self,
        params: Iterable[Parameter] | Iterable[Group],
        lr: float = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        flags = {"amsgrad": amsgrad, "maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, **flags})

    def _check_options(self, group: Group) -> updates.AdamOptions:
        names = "lr", "betas", "eps", "weight_decay", "decoupled_weight_decay", "maximize"
        return updates.adam_options(*(group[name] for name in names))

    def _step(self) -> None:
        tensors, states = [], {}
        for group in self.param_groups:
            options = self._check_options(group)
            keys = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(group["amsgrad"])]
            for param in group["params"]:
                if param.grad is None:
                    continue
                data = checks.writable("data", param.data, None, None)
                grad = checks.real("grad", param.grad, data.dtype, data.shape)
                old = self.state.get(param, {})
                new = states[param] = {**old, **{key: _moment(old, key, data) for key in keys}}
                new["step"] = old.get("step", 0) + 1
                peak = new["max_exp_avg_sq"] if group["amsgrad"] else None
                tensors.append(
                    updates.AdamTensor(data, grad, new["exp_avg"], new["exp_avg_sq"], peak, new["step"], options)
                )
        updates.adam_steps(tensors)
        self.state.update(states)
