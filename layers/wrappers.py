"""Layers that run another layer over sequences in some way."""

import copy
import dataclasses
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar

import numpy as np

from hotloop._options import Number, one_of
from hotloop._pickling import PrivateAttributes
from hotloop.kernels.core import devices
from hotloop.kernels.core.checks import Array
from hotloop.kernels.ops import mapping, sums

from . import tape
from .activations import Activation
from .autodiff.variable import Variable
from .base.layer import Inner, Layer, call, run_layer
from .base.passes import Params, Result, masked
from .base.unit import tree
from .core import context, masks, shapes
from .core.shapes import Dims
from .recurrent import GravesLSTM


@dataclasses.dataclass(eq=False)
class _Wrapper(Layer):
    """Holds one layer, to which it hands the mask."""

    layer: Inner

    _defines_masking = True

    def _parts(self) -> Sequence[tuple[str, Layer]]:
        return [("{}", self.layer)]


class TwoWays(Layer):
    """Runs one layer forwards and another backwards, and joins their outputs. Neither carries a state on."""

    _directions: tuple[Layer, Layer]
    mode: str
    _private_attributes: ClassVar[PrivateAttributes] = {"_directions": "directions"}

    _defines_masking = True

    def output_shape(self, input_shape: Dims) -> Dims:
        shapes.spatial(input_shape, 1)
        shape = self._directions[0].output_shape(input_shape)
        return shapes.with_features(shape, 2 * shapes.features(shape)) if self.mode == "concat" else shape

    def output_mask(self, x: Array, mask: Array) -> Array | None:
        return self._directions[0].output_mask(x, mask)

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        with context.within(context.current()._replace(states=None, back=None)):
            a, _ = call(self._directions[0], x, mask)
            b, _ = call(self._directions[1], _flipped(x), None if mask is None else mask[:, ::-1])
        b = _flipped(b) if b.ndim == 3 else b
        if self.mode == "concat":
            return tape.concatenate([a, b], -1)
        return a * b if self.mode == "mul" else a + b if self.mode == "add" else (a + b) * 0.5


def _flipped(x: Variable) -> Variable:
    return Variable(x.value[:, ::-1], [x], lambda dy, _: [dy[:, ::-1]])


@dataclasses.dataclass(eq=False)
class BidirectionalLayer(TwoWays):
    """A layer, and a copy of it that goes backwards in time. `mode` is "concat", "add", "mul" or "average".

    Their keys start with "f" and "b". An option that is set on the layer is set on the copy too.
    """

    layer: Inner
    mode: Annotated[str, one_of("concat", "add", "mul", "average")] = "concat"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._directions = self.layer, copy.deepcopy(self.layer)
        self._link_directions()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for forwards in tree(self.layer):  # the stored backward layer has replaced the one that was just made
            forwards._mirrors = forwards._mirrors[:-1]
        self._link_directions()

    def _link_directions(self) -> None:
        for forwards, backwards in zip(*map(tree, self._directions), strict=True):
            forwards._mirrors = (*getattr(forwards, "_mirrors", ()), backwards)

    def _parts(self) -> Sequence[tuple[str, Layer]]:
        return list(zip(("f{}", "b{}"), self._directions, strict=True))


@dataclasses.dataclass(eq=False)
class GravesBidirectionalLSTM(TwoWays):
    """Two `GravesLSTM`s in opposite directions, whose outputs are added. Their keys end with "F" and "B"."""

    n_out: int
    _: KW_ONLY
    masked: str = "carry"
    activation: Activation = "tanh"
    gate_activation: Activation = "sigmoid"
    forget_gate_bias_init: float = 1.0

    mode = "add"

    def __post_init__(self) -> None:
        super().__post_init__()
        names = "n_out", "masked", "activation", "gate_activation", "forget_gate_bias_init"
        layer = GravesLSTM(**{name: getattr(self, name) for name in names})
        self._directions = layer, copy.deepcopy(layer)

    def _parts(self) -> Sequence[tuple[str, Layer]]:
        return list(zip(("{}F", "{}B"), self._directions, strict=True))


def at_steps(x: Variable, steps: Array) -> Variable:
    """`x[n, steps[n]]` for each sequence n, where `steps[n]` is one step or a row of them."""
    count, length, width = x.shape
    starts = np.arange(count).reshape(count, *[1] * (steps.ndim - 1)) * length
    return tape.embedding(x.reshape(count * length, width), starts + steps)


class LastTimeStepLayer(_Wrapper):
    """A layer's outputs at the last step that is not masked: from (N, T, F) to (N, F).

    A sequence without one gives zeros, and stays masked.
    """

    def output_shape(self, input_shape: Dims) -> Dims:
        shape = self.layer.output_shape(input_shape)
        if len(shape) != 2:
            raise ValueError(f"the wrapped layer must give sequences, got shape {shape}")
        return shape[1:]

    def output_mask(self, x: Array, mask: Array) -> Array | None:
        return masks.examples_left(self.layer.output_mask(x, mask))

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        if isinstance(self.layer, MaskZeroLayer):  # which would keep its mask to itself
            y, mask = call(self.layer, x, mask)[0], self.layer._mask(x.value, mask)
            mask = self.layer.layer.output_mask(x.value, mask)
        else:
            y, mask = call(self.layer, x, mask)
        if mask is None:
            return y[:, -1]
        if devices.on_gpu(mask):  # a MaskZeroLayer's: to index by it would be to wait for the GPU
            return tape.where(masks.only_last(mask)[..., None], y, 0.0).sum(1)
        return masked(at_steps(y, masks.last_steps(mask).clip(0)), masks.examples_left(mask))


@dataclasses.dataclass(eq=False)
class MaskZeroLayer(_Wrapper):
    """Masks, for the wrapped layer alone, the steps at which all features are `masking_value`.

    A mask that it is given holds too, and is handed on.
    """

    masking_value: Number = 0.0

    _delegates = True

    def _indices(self) -> int:
        return self.layer._indices()

    def output_shape(self, input_shape: Dims) -> Dims:
        if self._indices() != 2:
            shapes.spatial(input_shape, 1)
        return self.layer.output_shape(input_shape)

    def output_mask(self, x: Array, mask: Array) -> Array | None:
        return self.layer.output_mask(x, mask)

    def _mask(self, x: Array, mask: Array | None) -> Array:
        if self._indices():
            present = x.reshape(x.shape[:2]) != self.masking_value
        else:
            others = mapping.evaluate(lambda x, value: x != value, x, self.masking_value)
            present = sums.reduce_to(others, (*x.shape[:2], 1))[..., 0].astype(bool)
        return present if mask is None else present & devices.moved(mask, present)

    def _forward(self, x: Array, training: bool, mask: Array | None) -> Result:
        result = run_layer(self.layer, x, training, self._mask(x, mask))
        return result._replace(mask=None if mask is None else masks.fitted(self.output_mask(x, mask), result.value))


class TimeDistributedLayer(_Wrapper):
    """Applies a layer to each step, by folding time into the batch."""

    def _shapes_of(self, part: Layer, inputs: Sequence[Dims]) -> Sequence[Dims]:
        return [inputs[0][1:]]

    def output_shape(self, input_shape: Dims) -> Dims:
        shape = (*shapes.spatial(input_shape, 1), *self.layer.output_shape(input_shape[1:]))
        if len(shape) != 2:
            raise ValueError(f"the wrapped layer must give vectors, got shape {shape[1:]}")
        return shape

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        count, steps, width = x.shape
        y, _ = call(self.layer, x.reshape(count * steps, width), None if mask is None else mask.reshape(-1, 1))
        return y.reshape(count, steps, y.shape[1])
