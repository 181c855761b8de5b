"""Layers that end a network with a loss."""

import dataclasses
from dataclasses import KW_ONLY
from typing import Any

from hotloop.kernels import checks
from hotloop.kernels.checks import ActivationLike, Array, Tensor

from .feedforward import DenseLayer
from .objective import Objective


@dataclasses.dataclass(eq=False)
class OutputLayer(DenseLayer):
    """A dense layer, an activation and a loss. Without an `activation`, the loss chooses its usual one.

    Where it can be, the loss is computed from the logits. So `backward` takes the gradient at the logits, which
    `loss_gradient` gives.
    """

    _: KW_ONLY
    activation: ActivationLike = None
    loss: str = "mcxent"
    loss_options: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        checks.integer("n_out", self.n_out, 1)
        self.objective = Objective(self.loss, self.activation, self.loss_options, self.n_out)
        self.activation = self.objective.activation

    def check_labels(self, y: Tensor, rows: int, name: str = "y") -> Array:
        """`y` as an array, unconverted, if it holds the labels of `rows` examples."""
        return self.objective.check_labels(name, y, rows)

    def logits(self, x: Array, training: bool = False) -> Array:
        return self._affine(x, training, None)

    def predictions(self, logits: Array) -> Array:
        return self.objective.predictions(logits)

    def forward(self, x: Array, training: bool = False) -> Array:
        return self.predictions(self.logits(x, training))

    def mean_loss(self, logits: Array, labels: Array) -> float:
        return self.objective.total(logits, labels) / len(logits)

    def loss_gradient(self, logits: Array, labels: Array) -> Array | None:
        """The gradient of the loss, summed over the batch."""
        return self.objective.gradient(logits, labels)
