"""Output layers whose loss is written on the tape."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import numpy as np

from hotloop._pickling import PrivateAttributes
from hotloop.kernels.core import checks, devices
from hotloop.kernels.core.checks import Array, Shape
from hotloop.kernels.math import relu, weighted

from . import activations, tape
from .activations import Activation
from .autodiff.variable import Variable, constant
from .base import passes
from .base.passes import Result
from .core import context, masks
from .core.shapes import Dims, feature_axis, size
from .core.trainable import ParamSpec
from .feedforward import dense_weight
from .objective import check_real
from .output import BaseOutputLayer
from .samediff import Params, Recording, checked_result, probed_shape, record
from .targets import Target


def _weighted(losses: Variable, weights: Array) -> Variable:
    """The losses may lack the axis of the columns, or any last axes along which the weights do not vary."""
    extra, columns = weights.ndim - losses.ndim, feature_axis(weights.ndim)
    if extra > 0 and losses.ndim and set(weights.shape[-extra:]) == {1}:
        weights = weights.reshape(weights.shape[:-extra])
    elif extra == 1 and losses.ndim and weights.shape[columns] == 1:
        weights = weights.squeeze(columns)
    if weights.ndim != losses.ndim or any(n not in (1, m) for n, m in zip(weights.shape, losses.shape, strict=True)):
        raise ValueError(
            f"the mask and the label mask must broadcast to the losses' shape {losses.shape}, got {weights.shape}: "
            "define_loss must give a loss for each example, step or pixel that they are to leave out"
        )
    return tape.elementwise(weighted, weights, losses)


def _cut_off(logits: Variable, present: Array | None) -> Variable:
    """The logits, through which no gradient goes back where they are hidden: not even a NaN."""
    return logits if present is None else Variable(logits.value, [logits], lambda dy, _: [masks.applied(dy, present)])


class TapeOutputLayer(BaseOutputLayer):
    """An output layer whose gradients come from a recording of `define` and `define_loss`."""

    _on_tape = _applies_mask = _labels_on_host = True

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        """The logits, from a batch and the parameters that `declare` asked for."""
        return x

    @abstractmethod
    def define_loss(self, logits: Variable, labels: Any, params: Params) -> Variable:
        """Values whose sum is the batch's loss. With a mask, they need the batch axis and any others that it has."""

    def define_predictions(self, logits: Variable) -> Variable:
        """The layer's outputs."""
        return logits

    def logits(self, x: Array, training: bool = False, mask: Array | None = None) -> Array:
        recording, logits = record(self, x, training, mask, mask)
        passes.save(self, training, recording, logits)
        return logits.value

    def backward(self, dy: Array, needs_dx: bool = True) -> Array | None:
        recording, logits = passes.take_saved(self)
        return recording.backward(logits, dy, [needs_dx])[0]

    def predictions(self, logits: Array) -> Array:
        return checked_result("define_predictions", self.define_predictions(Variable(logits))).value

    def _losses(self, logits: Variable, labels: Any, weights: Array | None, params: Params) -> Variable:
        losses = checked_result("define_loss", self.define_loss(logits, labels, params))
        return losses if weights is None else _weighted(losses, weights)

    def losses(self, logits: Array, labels: Array, weights: Array | None) -> Array:
        return self._losses(Variable(logits), labels, weights, Recording(self, [], False).params).value

    def loss_gradient(self, logits: Array, labels: Array, weights: Array | None) -> Array:
        recording = Recording(self, [logits], True, learns=False)
        total = self._losses(recording.inputs[0], labels, weights, recording.params).sum()
        (gradient,) = recording.backward(total, constant(1, (), logits), [True])
        return constant(0, logits.shape, logits).copy() if gradient is None else gradient

    def _score(self, x: Array, training: bool, mask: Array | None, target: Target) -> Result:
        """The logits and the loss are in one recording, since the loss may read the parameters too."""
        recording, z = record(self, x, training, mask, mask)
        self._heed_mask(x, mask, z.value, target)
        losses = self._losses(_cut_off(z, target.present), target.labels(z.shape), target.weights, recording.params)
        passes.checked(self, "define_loss", losses.value)

        def vjp(_: Any, needs_dx: bool) -> Array | None:
            return recording.backward(losses, constant(1, losses.shape, x), [needs_dx])[0]

        return Result(losses.value, vjp, None, z.value)


class SameDiffOutputLayer(TapeOutputLayer):
    """A base for output layers of your own, whose loss is written on the tape.

    Derive a dataclass, and write `define_loss`, and perhaps `define`, `define_predictions` and `declare`. Labels come
    as a NumPy array, or without `takes_labels` as None.
    """

    def output_shape(self, input_shape: Dims) -> Dims:
        return probed_shape(self, [input_shape], lambda x, p: self.define_predictions(self.define(x[0], p, None)))

    def check_labels(self, name: str, labels: Array, shape: Shape, weights: Array | None) -> Array:
        return check_real(name, labels, (shape[0], *labels.shape[1:]))


@dataclasses.dataclass(eq=False)
class OCNNOutputLayer(TapeOutputLayer):
    """A one-class network (arXiv:1802.06360), which takes no labels. It gives `s = activation(x @ v.T) @ w`, (N,).

    `s < r` marks an anomaly. An example's loss is `(|w|**2 + |v|**2) / 2 + relu(r - s) / nu - r`, and its score from
    `score_examples` is `r - s`. After each epoch, r is set to the `nu`-quantile of the last `window_size` outputs.
    """

    hidden_size: int
    _: KW_ONLY
    activation: Activation = "identity"
    nu: float = 0.04
    initial_r: float = 0.1
    window_size: int = 10_000

    takes_labels = False
    _private_attributes: ClassVar[PrivateAttributes] = {"_window": "recent_outputs"}

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer("hidden_size", self.hidden_size, 1)
        checks.integer("window_size", self.window_size, 1)
        checks.share("nu", checks.positive("nu", self.nu))
        checks.number("initial_r", self.initial_r)
        activations.check(self.activation)
        self._window: list[Array] = []

    def output_shape(self, input_shape: Dims) -> Dims:
        return ()

    def declare(self, input_shape: Dims) -> dict[str, ParamSpec]:
        v = dense_weight(self.hidden_size, size(input_shape))._replace(role="other", init="xavier")
        w = ParamSpec((self.hidden_size,), "xavier", "other", fans=(self.hidden_size, 1))
        return {"w": w, "v": v, "r": ParamSpec((1,), self.initial_r, "other")}

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        hidden = x.reshape(len(x), params["v"].shape[1]) @ params["v"].T
        return tape.activate(hidden, self.activation, self._binding.random(x.tracked)) @ params["w"]

    def _score(self, x: Array, training: bool, mask: Array | None, target: Target) -> Result:
        """The outputs of the examples that no mask hides are kept, to set r by. The result has the mask of those."""
        context.needs_values(x)
        result: Any = super()._score(x, training, mask, target)
        shown = None if target.mask is None else target.mask != 0
        if training and not self.frozen and (shown is None or shown.any()):
            outputs = result.logits if shown is None else result.logits[np.flatnonzero(shown)]
            self._window[:] = [tape.concatenate([*self._window, Variable(outputs)]).value[-self.window_size :]]
        return result._replace(mask=shown)

    def define_loss(self, logits: Variable, labels: Any, params: Params) -> Variable:
        squares = (params["w"] ** 2).sum() + (params["v"] ** 2).sum()
        operands = logits, params["r"], squares, float(self.nu)
        return tape.elementwise(lambda s, r, squares, nu: squares / 2 + relu(r - s) / nu - r, *operands)

    def _example_scores(self, result: Result) -> Array:
        return masks.applied((Variable(self._table["r"]) - result.logits).value, result.mask)

    def _end_epoch(self, gathered: Callable[[Any], list[Any]]) -> None:
        if windows := [devices.to_host(window) for share in gathered(self._window) for window in share]:
            self._table["r"].fill(np.quantile(np.concatenate(windows), self.nu))
        self._window.clear()
