"""A layer's loss: Deeplearning4j's names, joined to an activation and mapped onto `kernels.loss`."""

from typing import Any

import numpy as np

from hotloop import kernels
from hotloop.kernels.core import checks, devices
from hotloop.kernels.core.checks import Array, DType, Shape
from hotloop.kernels.formulas.losses import ElementLoss
from hotloop.kernels.ops import loss as ops_loss
from hotloop.kernels.ops import mapping, row_losses, sums

from . import activations
from .activations import Activation
from .autodiff.variable import Variable
from .core import context, screening
from .core.batches import numbers
from .core.screening import Domain
from .core.shapes import channels_second, feature_axis

_ALIASES = {
    "l1": "mae",
    "l2": "mse",
    "squared_loss": "mse",
    "negativeloglikelihood": "mcxent",
    "sparse_mcxent": "mcxent",
    "reconstruction_crossentropy": "kl_divergence",
}
LOSSES = *kernels.LOSSES, *_ALIASES
_COLUMN_MEANS = "huber", "mae", "mape", "mse", "msle", "squared_loss", "wasserstein"  # the others sum over columns
_OF_LOGITS = {"mcxent": "softmax", "kl_divergence": "softmax", "xent": "sigmoid", "poisson": "exp"}
_ROUNDING = 1e-3  # by which a probability may lie outside [0, 1]
_YES_OR_NO = Domain(
    0, 1, "hold binary labels in [0, 1]",
    advice="the loss takes 0 for no and 1 for yes. For quantities, choose one such as loss='mse'",
)  # fmt: skip
_SHARES = screening.PROBABILITIES._replace(
    advice="the loss compares classes. For quantities, choose one such as loss='mse'"
)
_SIGNS = Domain(-1, 1, "hold -1 for no and 1 for yes", nonzero=True, advice="a hinge loss learns nothing from a 0")
_DOMAINS = {
    **dict.fromkeys(("xent", "fmeasure", "multilabel"), _YES_OR_NO),
    **dict.fromkeys(("hinge", "squared_hinge"), _SIGNS),
    **dict.fromkeys(("mcxent", "kl_divergence"), _SHARES),
}


def default_loss(columns: int | None) -> str:
    """The loss of a layer that was given none: one column is a yes or a no, and several are classes."""
    return "xent" if columns == 1 else "mcxent"


def check_real(name: str, labels: Array, shape: Shape) -> Array:
    if numbers(name, labels).shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {labels.shape}")
    return labels


class Criterion:
    """What an output layer's loss asks of its data. These are the answers for a loss that nothing is known about."""

    weighs_columns = False  # whether each column may have a weight of its own
    keeps_order = False  # whether the largest logit of an example gives the largest prediction, and so on

    def threshold(self, columns: int) -> float | None:
        """The value above which an output or a label says yes; or None where the columns are classes."""
        return 0.5 if columns == 1 else None

    def check_weights(self, name: str, shape: Shape, weights: Array | None) -> None:
        """Raise if the loss cannot take these weights for outputs of this shape."""

    def check_learns(self, name: str) -> None:
        """Raise if training could not fit the labels `name`."""

    def label_domain(self, labels: Array, shape: Shape, dtype: DType) -> Domain:
        """The values that labels of this form may have, for logits of this shape."""
        return screening.finite(dtype)

    def check_labels(self, name: str, labels: Array, shape: Shape, weights: Array | None) -> Array:
        return check_real(name, labels, shape)

    def predictions(self, logits: Array) -> Array:
        return logits


class Objective(Criterion):
    """The losses of `activation(logits)`, whose columns are their features or channels.

    Weights have as many axes as the logits, any of which may be 1.
    """

    def __init__(self, loss: str, activation: Activation, options: dict[str, Any] | None, columns: int | None) -> None:
        """Without `columns`, the objective is only checked as far as it can be."""
        self._name = name = _ALIASES.get(checks.choice("loss", loss, LOSSES), loss)
        usual = ("sigmoid" if columns == 1 else "softmax") if name == "fmeasure" else _OF_LOGITS.get(name, "identity")
        activations.check("activation", activation)
        self.activation = activation or usual
        if self.activation != "softmax":
            activations.check_formula("activation", self.activation)
        if not isinstance(options, dict | None) or "from_logits" in (options or ()):
            raise TypeError(
                f"loss_options must be a dict without from_logits, which the activation decides; got {options!r}"
            )
        self._options, self._columns = dict(options or {}), columns or 1
        self._scale = 1 / self._columns if loss in _COLUMN_MEANS else 1.0
        self._from_logits = self.activation == _OF_LOGITS.get(name)
        self.keeps_order = self.activation in ("softmax", "identity")
        weights = self._options.pop("weights", None)
        self.weighs_columns = isinstance(ops_loss.choose(name, self._options).kind, ElementLoss)
        if weights is not None and name != "mcxent" and not self.weighs_columns:
            raise ValueError(f"the loss {loss!r} takes no weights for its columns, got {weights!r}")
        weights = self._options.pop("class_weights", weights)
        self._weights = None if weights is None or columns is None else checks.plain("weights", weights).copy()
        if self._weights is not None and (self._weights.dtype.kind not in "iuf" or self._weights.shape != (columns,)):
            raise ValueError(f"loss_options' weights must be {columns} numbers, one for each column; got {weights!r}")
        if self._weights is not None and not np.isfinite(self._weights).all():
            raise ValueError(f"loss_options' weights must be finite, got {weights!r}")
        if name == "fmeasure" and self._columns > 2:
            raise ValueError(f"n_out must be 1 or 2 for the loss 'fmeasure', got {columns}")
        if self._from_logits:
            self._options["from_logits"] = True

    def check_weights(self, name: str, shape: Shape, weights: Array | None) -> None:
        if self._name == "fmeasure" and (weights is not None or len(shape) > 2):
            raise ValueError(f"the loss 'fmeasure' is one of a whole batch of vectors: it takes no {name}")
        if weights is not None and weights.shape[feature_axis(len(shape))] > 1 and not self.weighs_columns:
            raise ValueError(f"the {name} must have one value for all columns of this loss, got {weights.shape}")

    def check_learns(self, name: str) -> None:
        """Refuse to train a single column as if it were one of several classes."""
        if self._columns == 1 and (self._name == "mcxent" or self.activation == "softmax"):
            raise ValueError(
                f"{name} cannot be learnt by one column with the activation {self.activation!r} and the loss "
                f"{self._name!r}, which compare classes: for a yes or a no, use activation='sigmoid' and loss='xent'"
            )

    def check_logits(self, logits: Array) -> None:
        """Refuse values that are taken for probabilities but are none. The loss would clip them, and learn little."""
        if self.activation == "identity" and _OF_LOGITS.get(self._name) in ("softmax", "sigmoid") and logits.size:
            values = devices.to_host(logits)
            if (least := values.min()) < -_ROUNDING or values.max() > 1 + _ROUNDING:
                raise ValueError(
                    f"the loss {self._name!r} without an activation needs probabilities in [0, 1], got "
                    f"{least if least < -_ROUNDING else values.max():.3g}: for logits, give the output layer "
                    f"activation={_OF_LOGITS[self._name]!r}"
                )

    def _are_class_numbers(self, labels: Array, shape: Shape) -> bool:
        return self._name == "mcxent" and labels.shape != shape

    def label_domain(self, labels: Array, shape: Shape, dtype: DType) -> Domain:
        if self._are_class_numbers(labels, shape):
            return screening.classes(self._columns)
        return self.value_domain(dtype)

    def value_domain(self, dtype: DType) -> Domain:
        """The values that labels may have which are shaped like the outputs."""
        if self._name == "msle":
            least = float(np.nextafter(dtype.type(-1), dtype.type(0)))
            return screening.finite(dtype)._replace(least=least, need="hold finite numbers above -1 for 'msle'")
        if self._name == "poisson":
            return screening.not_negative(dtype)
        return _DOMAINS.get(self._name) or screening.finite(dtype)

    def check_labels(self, name: str, labels: Array, shape: Shape, weights: Array | None) -> Array:
        """Labels are shaped like the logits, or lack the columns' axis: class numbers, or a single column."""
        axis = feature_axis(len(shape))
        rows, single = shape[:axis] + shape[axis + 1 :], (*shape[:axis], 1, *shape[axis + 1 :])
        self.check_weights("label mask", shape, weights)
        if self._are_class_numbers(labels, shape):
            labels = labels.reshape(rows) if labels.shape == single else labels
            if labels.shape == rows and labels.dtype.kind in "bf" and screening.classes(self._columns).holds(labels):
                labels = labels.astype(np.int64)
            row_losses.check_class_numbers(name, labels, (shape[0], self._columns, *rows[1:]), shape)
            return labels
        if labels.shape == rows and (self._columns == 1 or self._name == "mixture_density"):
            labels = labels.reshape(single)
        if self._name != "mixture_density":
            return check_real(name, labels, shape)
        like = channels_second(np.broadcast_to(0, shape)).shape
        row_losses.mixture_parts(name, like, channels_second(check_real(name, labels, labels.shape)).shape)
        return labels

    def threshold(self, columns: int) -> float | None:
        if columns == 1 and self._name in ("hinge", "squared_hinge"):
            return 0.0
        return 0.5 if columns == 1 or (self._name == "xent" and self.activation != "softmax") else None

    def predictions(self, logits: Array) -> Array:
        return activations.apply(self.activation, logits)[0]

    def _arguments(self, logits: Array, labels: Array, weights: Array | None) -> tuple[dict[str, Any], Any]:
        """The loss kernel's arguments, with the columns on axis 1; and the vjp of the activation before it."""
        a, activation_vjp = activations.apply(None if self._from_logits else self.activation, logits)
        a, options = channels_second(a), dict(self._options)
        if labels.ndim == a.ndim:
            labels = channels_second(devices.converted(labels, a))
        elif not self._from_logits:
            labels = devices.converted(labels[:, None] == np.arange(self._columns).reshape(-1, *[1] * (a.ndim - 2)), a)
        factors: Any = self._scale
        if self._weights is not None and self._name == "mcxent":
            options["class_weights"] = devices.converted(self._weights, a)
        elif self._weights is not None:
            factors = devices.converted(factors * self._weights.astype(a.dtype), a).reshape(1, -1, *[1] * (a.ndim - 2))
        if weights is not None:
            label_weights = devices.converted(channels_second(weights), a)
            plain = isinstance(factors, float) and factors == 1
            factors = label_weights if plain else mapping.evaluate(lambda a, b: a * b, label_weights, factors)
        if not isinstance(factors, float):
            options["weights"] = factors if self.weighs_columns else factors[:, 0]
        elif factors != 1:
            options["weights"] = factors
        return options | {"name": self._name, "predictions": a, "labels": labels}, activation_vjp

    def losses(self, logits: Array, labels: Array, weights: Array | None = None) -> Array:
        """An array whose entries for each example add up to its loss."""
        if self._name == "fmeasure":
            return self._f_measures(logits, labels, weights)
        return kernels.loss(**self._arguments(logits, labels, weights)[0], reduction="none")

    def gradient(self, logits: Array, labels: Array, weights: Array | None = None, upstream: Any = None) -> Array:
        """The gradient at the logits of the sum of the losses, each times its entry of `upstream`."""
        if self._name == "fmeasure":
            return self._f_measure_gradient(logits, labels, weights, upstream)
        given, activation_vjp = self._arguments(logits, labels, weights)
        given |= {"reduction": "sum"} if upstream is None else {"reduction": "none", "dloss": upstream}
        da: Any = kernels.loss_backward(**given, needs=(True, False, False))[0]
        return activation_vjp(channels_second(da))

    # The F-measure is one number for the whole batch, which is the loss of each example that is `present`.

    def _whole_batch(self, logits: Array, labels: Array, present: Array | None) -> tuple[dict[str, Any], Any, slice]:
        """`_arguments` for the rows of all processes, with zeros for absent rows; and the rows of this process."""
        given, activation_vjp = self._arguments(logits, labels, None)
        pair, first = [given["predictions"], given["labels"]], 0
        if present is not None:
            pair = [mapping.evaluate(mapping.masked, present, array) for array in pair]
        if (peers := context.peers()) is not None:
            shares = peers.gathered(pair)
            first = sum(len(predictions) for predictions, _ in shares[: peers.place])
            pair = [np.concatenate(parts) for parts in zip(*shares, strict=True)]
        return given | {"predictions": pair[0], "labels": pair[1]}, activation_vjp, slice(first, first + len(logits))

    def _f_measures(self, logits: Array, labels: Array, present: Array | None) -> Array:
        value = kernels.loss(**self._whole_batch(logits, labels, present)[0], reduction="none")
        values = np.broadcast_to(value, len(logits))
        return values.copy() if present is None else mapping.evaluate(mapping.masked, present[:, 0], values)

    def _f_measure_gradient(self, logits: Array, labels: Array, present: Array | None, upstream: Any) -> Array:
        given, activation_vjp, rows = self._whole_batch(logits, labels, present)
        count = upstream if present is None else present
        dloss: Any = float(len(logits)) if count is None else sums.reduce_to(count, ())
        if (peers := context.peers()) is not None:
            dloss = sum(peers.gathered(float(dloss)))
        da: Any = kernels.loss_backward(**given, reduction="sum", dloss=dloss, needs=(True, False, False))[0]
        return activation_vjp(da[rows] if present is None else mapping.evaluate(mapping.masked, present, da[rows]))

    # On the tape.

    def recorded_losses(self, logits: Variable, labels: Array, weights: Array | None = None) -> Variable:
        """`losses` as an operation of the tape."""
        z = logits.value
        return Variable(self.losses(z, labels, weights), [logits], lambda d, _: [self.gradient(z, labels, weights, d)])

    def recorded(self, logits: Variable, labels: Array, weights: Array | None = None) -> Variable:
        """Each example's loss, as an operation of the tape."""
        values = self.recorded_losses(logits, labels, weights)
        return values.sum(tuple(range(1, values.ndim)))
