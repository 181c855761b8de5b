"""Layers that end a network with a loss."""

import dataclasses
from dataclasses import KW_ONLY

from hotloop import kernels
from hotloop.kernels import checks
from hotloop.kernels.checks import Array
from hotloop.kernels.losses import check_labels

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

    def labels(self, y: Array, rows: int) -> Array:
        """The labels of `rows` examples, checked and as the loss takes them."""
        dtype = self.params().dtype
        if y.ndim == 2 and y.dtype.kind in "biuf":
            y = y.astype(dtype, copy=False)
        return check_labels(y, (rows, self.n_out), dtype)

    def logits(self, x: Array, training: bool = False) -> Array:
        return self._affine(x, training, None)

    def predictions(self, logits: Array) -> Array:
        return kernels.softmax(logits)

    def forward(self, x: Array, training: bool = False) -> Array:
        return self.predictions(self.logits(x, training))

    def mean_loss(self, logits: Array, labels: Array) -> float:
        return float(kernels.softmax_cross_entropy(logits, labels))

    def loss_gradient(self, logits: Array, labels: Array) -> Array:
        """The gradient of the loss, summed over the batch."""
        return kernels.softmax_cross_entropy_backward(logits, labels, reduction="sum").dlogits
