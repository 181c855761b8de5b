"""Layers that end a network with a loss."""

import dataclasses
from dataclasses import KW_ONLY

from hotloop import kernels
from hotloop.kernels import checks
from hotloop.kernels.checks import Array, Tensor
from hotloop.kernels.losses import check_class_numbers

from .feedforward import DenseLayer


@dataclasses.dataclass(eq=False)
class OutputLayer(DenseLayer):
    """A dense layer, a softmax and its cross-entropy. Labels are class numbers (N,) or probabilities (N, n_out).

    The loss is computed from the logits, so `backward` takes the gradient at the logits, which `loss_gradient` gives.
    """

    _: KW_ONLY
    activation: str | None = "softmax"
    loss: str = "mcxent"

    def __post_init__(self) -> None:
        checks.integer("n_out", self.n_out, 1)
        checks.choice("activation", self.activation, ("softmax",))
        checks.choice("loss", self.loss, ("mcxent", "negativeloglikelihood"))

    def check_labels(self, y: Tensor, rows: int, name: str = "y") -> Array:
        """`y` as an array, unconverted, if it holds the labels of `rows` examples."""
        y = checks.view(name, y)
        if y.shape != (rows, self.n_out) or y.dtype.kind not in "biuf":
            check_class_numbers(name, y, (rows, self.n_out))
        return y

    def logits(self, x: Array, training: bool = False) -> Array:
        return self._affine(x, training, None)

    def predictions(self, logits: Array) -> Array:
        return kernels.softmax(logits)

    def forward(self, x: Array, training: bool = False) -> Array:
        return self.predictions(self.logits(x, training))

    def mean_loss(self, logits: Array, labels: Array) -> float:
        return float(kernels.softmax_cross_entropy(logits, labels))

    def loss_gradient(self, logits: Array, labels: Array) -> Array | None:
        """The gradient of the loss, summed over the batch."""
        return kernels.softmax_cross_entropy_backward(logits, labels, reduction="sum").dlogits
