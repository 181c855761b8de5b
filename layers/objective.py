"""A layer's loss: Deeplearning4j's names, joined to an activation and mapped onto `kernels.loss`."""

from typing import Any

import numpy as np

from hotloop import kernels
from hotloop.kernels import checks, losses, row_losses
from hotloop.kernels.checks import ActivationLike, Array, Tensor
from hotloop.kernels.weighting import Elementwise

from .base import check_activation_or_softmax

_ALIASES = {
    "l1": "mae",
    "l2": "mse",
    "squared_loss": "mse",
    "negativeloglikelihood": "mcxent",
    "sparse_mcxent": "mcxent",
    "reconstruction_crossentropy": "kl_divergence",
}
_COLUMN_MEANS = "huber", "mae", "mape", "mse", "msle", "squared_loss", "wasserstein"  # the others sum over columns
_OF_LOGITS = {"mcxent": "softmax", "kl_divergence": "softmax", "xent": "sigmoid", "poisson": "exp"}


class Objective:
    """The sum over a batch of the losses of `activation(logits)`, for logits (N, columns)."""

    def __init__(self, loss: str, activation: ActivationLike, options: dict[str, Any] | None, columns: int) -> None:
        self._name = name = _ALIASES.get(checks.choice("loss", loss, (*kernels.LOSSES, *_ALIASES)), loss)
        usual = ("sigmoid" if columns == 1 else "softmax") if name == "fmeasure" else _OF_LOGITS.get(name, "identity")
        self.activation = activation or usual
        check_activation_or_softmax(self.activation, "exp")
        self._function = kernels.math.exp if self.activation == "exp" else self.activation
        if not isinstance(options, dict | None) or "from_logits" in (options or ()):
            raise TypeError(
                f"loss_options must be a dict without from_logits, which the activation decides; got {options!r}"
            )
        self._options, self._columns = dict(options or {}), columns
        self._scale = 1 / columns if loss in _COLUMN_MEANS else 1.0
        self._from_logits = self.activation == _OF_LOGITS.get(name)
        weights = self._options.pop("weights", None)
        choice = losses.choose(name, self._options)
        if weights is not None and name != "mcxent" and not isinstance(choice.kind, Elementwise):
            raise ValueError(f"the loss {loss!r} takes no weights for its columns, got {weights!r}")
        weights = self._options.pop("class_weights", weights)
        self._weights = None if weights is None else np.array(weights)
        if self._weights is not None and (self._weights.dtype.kind not in "iuf" or self._weights.shape != (columns,)):
            raise ValueError(f"loss_options' weights must be {columns} numbers, one for each column; got {weights!r}")
        if name == "fmeasure" and columns > 2:
            raise ValueError(f"n_out must be 1 or 2 for the loss 'fmeasure', got {columns}")
        if self._from_logits:
            self._options["from_logits"] = True

    def check_labels(self, name: str, y: Tensor, rows: int) -> Array:
        """One row for each example, or class numbers for "mcxent". A single column may be given as a vector."""
        labels, shape = checks.view(name, y), (rows, self._columns)
        if self._name == "mcxent" and (labels.shape != shape or labels.dtype.kind not in "biuf"):
            row_losses.check_class_numbers(name, labels, shape)
            return labels
        if labels.dtype.kind not in "biuf":
            raise TypeError(f"{name} must hold real numbers, got {labels.dtype}")
        matrix = labels[:, None] if labels.ndim == 1 else labels
        if self._name == "mixture_density":
            row_losses.mixture_parts(name, shape, matrix.shape)
        elif matrix.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, got {labels.shape}")
        return matrix

    @property
    def threshold(self) -> float | None:
        """Above which an output or a label says yes; or None where the columns are classes, of which one is right."""
        if self._columns == 1 and self._name in ("hinge", "squared_hinge"):
            return 0.0
        return 0.5 if self._columns == 1 or (self._name == "xent" and self.activation != "softmax") else None

    def predictions(self, logits: Array) -> Array:
        return kernels.softmax(logits) if self.activation == "softmax" else kernels.activate(logits, self._function)

    def _arguments(self, logits: Array, labels: Array) -> tuple[Array, dict[str, Any]]:
        """What the loss takes as its predictions, and its other arguments."""
        a = logits if self._from_logits or self.activation == "identity" else self.predictions(logits)
        if labels.ndim == 1 and not self._from_logits:
            labels = labels[:, None] == np.arange(self._columns)
        given = {"labels": labels.astype(a.dtype, copy=False) if labels.ndim == 2 else labels, "reduction": "sum"}
        if self._weights is not None:
            weights = self._weights.astype(a.dtype)
            given |= {"class_weights": weights} if self._name == "mcxent" else {"weights": weights[None]}
        return a, given | self._options

    def _factor(self, rows: int) -> float:
        return rows if self._name == "fmeasure" else self._scale  # each example counts the whole batch's F-measure

    def total(self, logits: Array, labels: Array) -> float:
        a, given = self._arguments(logits, labels)
        return float(kernels.loss(self._name, a, **given)) * self._factor(len(a))

    def gradient(self, logits: Array, labels: Array) -> Array | None:
        """Of `total`, at the logits."""
        a, given = self._arguments(logits, labels)
        da = kernels.loss_backward(self._name, a, **given, dloss=self._factor(len(a)), needs=(True, False, False))[0]
        if a is logits:
            return da
        if self.activation == "softmax":
            return kernels.softmax_backward(da, a).dx
        return kernels.activate_backward(da, logits, self._function, y=a).dx
