"""Normalisation layers."""

import dataclasses

import numpy as np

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

    def folded_into(self, before: dict[str, Array]) -> dict[str, Array]:
        """The `W` and `b` of a layer that gives what this one makes, in inference, of a layer with those `before`."""
        p, w = self.param_table(), before["W"]
        zeros = np.zeros_like(p["mean"])
        filters_last = (*range(2, w.ndim), 1, 0)  # as they lie in memory
        rows = w.transpose(filters_last)
        rows = kernels.batch_norm(
            rows.reshape(-1, len(w)), p["gamma"], mean=zeros, var=p["var"], eps=self.eps
        ).y.reshape(rows.shape)
        w = rows.transpose(np.argsort(filters_last))
        b = kernels.batch_norm(
            before.get("b", zeros)[None], p["gamma"], p["beta"], mean=p["mean"], var=p["var"], eps=self.eps
        ).y[0]
        return {"W": w, "b": b}

    def backward(self, dy: Array, needs_dx: bool = True) -> Array | None:
        (x, mean, var), p, g = self._kept(), self.param_table(), self.gradient_table()
        for key, measured in ("mean", mean), ("var", var):
            layout.combine(p[key], 1 - self.decay, measured, self.decay - 1, out=g[key])
        return kernels.batch_norm_backward(
            dy, x, p["gamma"], p["beta"], mean=mean, var=var, eps=self.eps, activation=self.activation,
            needs=(needs_dx, True, True), out=(None, g["gamma"], g["beta"]),
        ).dx  # fmt: skip
