"""The replacements for ATen's recurrent layers and cells."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import autocast, payoff
from .precision import is_autocasting, why_pytorch_multiplies
from .replacements import why_not
from .scope import SLOWER
from .stacks import padded
from .stock_layers import BATCH_FIRST, MASKED, STEP, TIME_MAJOR, stack_of
from .takeover import replaces

_MOST_PADDING = 16  # steps of a padded batch for each real one; beyond that, its memory would be out of proportion


def _with_dropout(
    layer: Callable[..., Sequence[Tensor]], x: Tensor, states: Sequence[Tensor], parameters: Sequence[Tensor],
    layers: int, rate: float,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Run `layer(x, *states, *parameters)` for each layer, with PyTorch's own dropout between them."""
    (count, rest), last = divmod(len(parameters), layers), []
    if rest or any(state.ndim != 3 or len(state) % layers for state in states):
        raise ValueError("its parameters or its states do not suit its number of layers")
    for i, first in enumerate(zip(*(state.chunk(layers) for state in states), strict=True)):
        x, *ends = layer(torch.dropout(x, rate, True) if i else x, *first, *parameters[i * count : (i + 1) * count])
        last.append(ends)
    return x, *map(torch.cat, zip(*last, strict=True))


def _replace(name: str, gates: int) -> None:
    """Replace the three operators of one kind of cell."""
    cell, count = stack_of(name, STEP, True, 1, 1), 1 + (name == "lstm")

    @replaces(f"{name}_cell")
    def step(
        x: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
    ) -> Any:
        if is_autocasting():
            parameters = w_ih, w_hh, b_ih, b_hh
            return autocast.recurrent(name, False, lambda x, hx: step(x, hx, *parameters), x, hx, parameters)
        if reason := why_not(x) or why_pytorch_multiplies(x.dtype):
            return reason
        if not payoff.recurrent_cell(gates, x.shape[0] if x.ndim else 0, w_ih.numel() + w_hh.numel(), x.itemsize):
            return SLOWER
        if count == 1:
            return cell(x, hx, w_ih, w_hh, b_ih, b_hh)[0]
        h, c = hx
        return cell(x, h, c, w_ih, w_hh, b_ih, b_hh)

    @replaces(f"{name}.input")
    def sequences(
        x: Tensor, hx: Any, parameters: Sequence[Tensor], has_biases: bool, layers: int, rate: float, training: bool,
        bidirectional: bool, batch_first: bool,
    ) -> Any:  # fmt: skip
        if is_autocasting():
            rest = parameters, has_biases, layers, rate, training, bidirectional, batch_first
            return autocast.recurrent(name, True, lambda x, hx: sequences(x, hx, *rest), x, hx, parameters)
        states = [hx] if count == 1 else hx
        if reason := why_not(x) or why_pytorch_multiplies(x.dtype):
            return reason
        if x.ndim != 3 or layers < 1 or len(parameters) < 2 or len(states) != count:
            return "its arguments do not suit each other"
        shape, weights = x.shape, parameters[0].numel() + parameters[1].numel()
        if not payoff.recurrent_layer(gates, shape[not batch_first], shape[batch_first], weights, x.itemsize, False):
            return SLOWER
        form, directions = BATCH_FIRST if batch_first else TIME_MAJOR, 1 + bidirectional
        if not (rate and training and layers > 1):
            return stack_of(name, form, has_biases, layers, directions)(x, *states, *parameters)
        return _with_dropout(stack_of(name, form, has_biases, 1, directions), x, states, parameters, layers, rate)

    @replaces(f"{name}.data")
    def packed(
        data: Tensor, sizes: Tensor, hx: Any, parameters: Sequence[Tensor], has_biases: bool, layers: int, rate: float,
        training: bool, bidirectional: bool,
    ) -> Any:  # fmt: skip
        if is_autocasting():
            rest = parameters, has_biases, layers, rate, training, bidirectional
            is_dense = len(sizes.unique()) == 1
            return autocast.recurrent(name, is_dense, lambda x, hx: packed(x, sizes, hx, *rest), data, hx, parameters)
        states = [hx] if count == 1 else hx
        if reason := why_not(data) or why_pytorch_multiplies(data.dtype):
            return reason
        if data.ndim != 2 or sizes.ndim != 1 or layers < 1 or len(parameters) < 2 or len(states) != count:
            return "its arguments do not suit each other"
        counts = sizes.tolist()
        if sizes.dtype != torch.int64 or sum(counts) != len(data) or counts != sorted(counts)[::-1] or counts[-1] < 1:
            return "its batch sizes are not those of a packed sequence"
        steps, batch, weights = len(counts), counts[0], parameters[0].numel() + parameters[1].numel()
        if counts[-1] == batch:
            x = data.unflatten(0, (steps, batch))
            results = sequences(x, hx, parameters, has_biases, layers, rate, training, bidirectional, False)
            return results if type(results) is str else (results[0].flatten(0, 1).clone(), *results[1:])  # no view
        if not payoff.recurrent_layer(gates, batch, steps, weights, data.itemsize, True):
            return SLOWER
        if steps * batch > _MOST_PADDING * len(data):
            return "its sequences differ too much in length"
        drops = rate and training and layers > 1
        stack = stack_of(name, MASKED, has_biases, 1 if drops else layers, 1 + bidirectional)

        def run(data: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
            x, mask, rows = padded(data, sizes)
            y, *last = stack(x, *tensors, mask)
            return y.flatten(0, 1).index_select(0, rows), *last

        return _with_dropout(run, data, states, parameters, layers, rate) if drops else run(data, *states, *parameters)


_replace("lstm", 4)
_replace("gru", 3)
_replace("rnn_tanh", 1)
_replace("rnn_relu", 1)
