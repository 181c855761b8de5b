"""What an output layer is scored against in one pass."""

from typing import TYPE_CHECKING, Any

from hotloop.kernels import devices
from hotloop.kernels.checks import Array, DType, Shape

if TYPE_CHECKING:
    from .output import BaseOutputLayer


class Target:
    """`mask` is the label mask, and `weights` its product with the examples' own `factors`. Any may be None.

    With `late`, only the pass can tell the rows or the mask, so the labels are checked there.
    """

    def __init__(
        self,
        scorer: "BaseOutputLayer",
        labels: Any,
        mask: Array | None,
        factors: Array | None,
        dtype: DType,
        late: bool,
    ) -> None:
        self.scorer, self._labels, self._factors, self._dtype, self._late = scorer, labels, factors, dtype, late
        self.set_mask(mask)

    def set_mask(self, mask: Array | None) -> None:
        factors, self.mask = self._factors, mask
        self.weights = factors if mask is None else mask if factors is None else mask * factors

    def labels(self, shape: Shape) -> Any:
        """As the loss takes them, for logits of this shape."""
        labels, weights = self._labels, self.weights
        if self._late:
            if weights is not None and len(weights) != shape[0]:
                raise ValueError(f"label_mask must have {shape[0]} rows like the outputs, got {len(weights)}")
            labels = None if labels is None else self.scorer.check_labels("y", labels, shape, weights)
        if labels is not None and (labels.dtype.kind == "f" or labels.shape == shape):  # not class numbers
            labels = labels.astype(self._dtype, copy=False)
        self._labels, self._late = labels, False
        return labels

    def beside(self, logits: Array) -> tuple[Any, Array | None]:
        """The labels and the weights on the logits' device. Class numbers stay on the host, where they are checked."""
        labels, weights = self.labels(logits.shape), self.weights
        if labels is not None and labels.dtype.kind == "f":
            labels = devices.moved(labels, logits)
        return labels, None if weights is None else devices.moved(weights, logits)
