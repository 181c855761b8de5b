"""Normalisation layers."""

import dataclasses

from hotloop import kernels
from hotloop.kernels import checks, layout
from hotloop.kernels.checks import Array, Shape

from .base import FusedActivationLayer
from .trainable import ParamSpec


@dataclasses.dataclass(eq=False, kw_only=True)
class BatchNormalization(FusedActivationLayer):
    """`activation(gamma * (x - mean) / sqrt(var + eps) + beta)` for each channel.

    Training uses the batch's statistics, and inference the stored `mean` and `var`. Those move in the update step, to
    `decay * stored + (1 - decay) * batch`, with the biased variance.
    """

    decay: float = 0.9
    eps: float = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("eps", self.eps, 0)
        if checks.number("decay", self.decay, 0) > 1:
            raise ValueError(f"decay must be in [0, 1], got {self.decay}")

    def declare(self, input_shape: Shape) -> dict[str, ParamSpec]:
        shape = input_shape[:1]
        statistics = {"mean": ParamSpec(shape, 0.0, statistic=True), "var": ParamSpec(shape, 1.0, statistic=True)}
        return {"gamma": ParamSpec(shape, 1.0), "beta": ParamSpec(shape, 0.0), **statistics}

    def forward(self, x: Array, training: bool = False) -> Array:
        p = self.param_table()
        mean, var = (None, None) if training else (p["mean"], p["var"])
        y, mean, var = kernels.batch_norm(
            x, p["gamma"], p["beta"], mean=mean, var=var, eps=self.eps, activation=self.activation
        )
        self._keep(training, x, mean, var)
        return y

    def backward(self, dy: Array, needs_dx: bool = True) -> Array | None:
        (x, mean, var), p, g = self._kept(), self.param_table(), self.gradient_table()
        for key, measured in ("mean", mean), ("var", var):
            layout.combine(p[key], 1 - self.decay, measured, self.decay - 1, out=g[key])
        return kernels.batch_norm_backward(
            dy, x, p["gamma"], p["beta"], mean=mean, var=var, eps=self.eps, activation=self.activation,
            needs=(needs_dx, True, True), out=(None, g["gamma"], g["beta"]),
        ).dx  # fmt: skip
