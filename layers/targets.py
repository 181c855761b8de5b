"""What an output layer is scored against: the check of its labels, and their weights in one pass."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hotloop.kernels.core import devices
from hotloop.kernels.core.checks import Array, DType, Shape

from .core.screening import Origin, aligned
from .core.shapes import feature_axis

_IN_A_PASS = Origin(batch=" of its batch")


def _product(first: Array | None, second: Array | None) -> Array | None:
    return second if first is None else first if second is None else first * second


class Target:
    """The labels of the output layer `scorer`, and what their losses are multiplied by. Any of these may be None.

    `present` has what the feature masks leave of the outputs. `mask` is the label mask times that, and `weights` is
    `mask` times the examples' own `factors`. With `late`, only the pass can tell the rows, so the labels are
    checked there.
    """

    def __init__(
        self,
        scorer: Any,
        labels: Any,
        label_mask: Array | None,
        factors: Array | None,
        dtype: DType,
        late: bool,
    ) -> None:
        self.scorer, self._labels, self._factors, self._dtype, self._late = scorer, labels, factors, dtype, late
        self.present: Array | None = None
        self._set_label_mask(label_mask)

    def _set_label_mask(self, label_mask: Array | None) -> None:
        self.label_mask = label_mask
        self.mask = _product(label_mask, None if self.present is None else self.present.astype(self._dtype))
        self.weights = _product(self.mask, self._factors)

    def _check_rows(self, rows: int) -> None:
        for name, weights in ("label_mask", self.label_mask), ("sample_weight", self._factors):
            if weights is not None and len(weights) != rows:
                raise ValueError(f"{name} must have {rows} rows like the outputs, got {len(weights)}")

    def keep_only(self, present: Array | None) -> None:
        """Leave out the outputs that the feature masks hide. `present` has as many axes as the logits."""
        if present is not None:
            self._check_rows(len(present))
            self.present = present
            self._set_label_mask(self.label_mask)

    def checked_labels(self, name: str, shape: Shape, origin: Origin, present: Callable[[], Array | None]) -> Array:
        """The labels as the layer takes them, for outputs of this shape. Hidden ones are replaced by harmless values.

        `present()` gives what the feature masks leave, and is called only if that matters.
        """
        scorer, labels = self.scorer, self._labels
        domain = scorer._criterion_for(shape).label_domain(labels, shape, self._dtype)
        allowed = domain.holds(labels)
        if not (allowed and scorer._ignores_hidden_labels) and labels.shape[:1] == shape[:1]:
            shown = _product(present(), None if self.label_mask is None else self.label_mask != 0)
            if not allowed or shown is not None:
                labels = devices.to_host(labels)
                if scorer._ignores_hidden_labels:  # a wrong shape is the first thing to say
                    scorer.check_labels(name, np.broadcast_to(0, labels.shape), shape, self.label_mask)
                kept = np.broadcast_to(True if shown is None else aligned(shown, labels.shape), labels.shape)
                if not allowed:
                    wrong = domain.outside(labels) & kept
                    excused = self._excused(wrong, len(shape))
                    domain.refuse(name, labels, wrong & ~excused, origin, "label_mask")
                    kept = kept & ~wrong
                # A label that is in use is one that the loss can take, whatever the loss is.
                harmless = labels[np.unravel_index(kept.argmax(), kept.shape)] if kept.any() else labels.dtype.type(0)
                labels = np.where(kept, labels, harmless)
        return scorer.check_labels(name, labels, shape, self.label_mask)

    def _excused(self, wrong: Array, ndim: int) -> Array:
        """The wrong labels whose examples have a weight of zero. The label mask hides them from the metrics too."""
        if self._factors is None:
            return np.zeros((), bool)
        excused = wrong & ~aligned(self._factors != 0, wrong.shape)
        if excused.any():
            spoilt = np.expand_dims(excused, feature_axis(ndim)) if excused.ndim == ndim - 1 else excused
            usable = ~aligned(spoilt, self._factors.shape) | (self._factors != 0)
            self._set_label_mask(_product(self.label_mask, usable.astype(self._dtype)))
        return excused

    def labels(self, shape: Shape) -> Any:
        """As the loss takes them, for logits of this shape."""
        labels = self._labels
        if self._late:
            self._check_rows(shape[0])
            labels = None if labels is None else self.checked_labels("y", shape, _IN_A_PASS, lambda: self.present)
        are_class_numbers = labels is not None and labels.dtype.kind != "f" and labels.shape != shape
        if labels is not None and labels.dtype != self._dtype and not are_class_numbers:
            labels = labels.astype(self._dtype)
        self._labels, self._late = labels, False
        return labels

    def beside(self, logits: Array) -> tuple[Any, Array | None]:
        """The labels and the weights on the logits' device. Class numbers stay on the host, where they are checked."""
        labels, weights = self.labels(logits.shape), self.weights
        if labels is not None and labels.dtype.kind == "f":
            labels = devices.moved(labels, logits)
        return labels, None if weights is None else devices.moved(weights, logits)
