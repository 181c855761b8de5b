"""What `torch.nn`'s recurrent modules do round a cell: layers, directions, dropout, and their forms of input."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import autocast
from .precision import is_autocasting
from .sequences import check_sequence, scan

Rows = list[tuple[Tensor | None, int]]
Table = Callable[[str], Rows]  # from the suffix of a layer's parameters to the `rows` of `sequences.scan`


def biases(module: Any, suffix: str, gates: int, summed: bool) -> Rows:
    """A layer's two biases, or their sum, as rows of the table of params."""
    first, second = (getattr(module, name + suffix, None) for name in ("bias_ih", "bias_hh"))
    return [(None if first is None else first + second, gates)] if summed else [(first, gates), (second, gates)]


def suffixes(module: Any) -> list[str]:
    """The ending of the parameters' names, such as "_l0_reverse", for each layer and direction."""
    return [f"_l{i}{end}" for i in range(module.num_layers) for end in ("", "_reverse")[: 1 + module.bidirectional]]


def _layers(
    module: Any, cell: str, table: Table, x: Tensor, mask: Tensor | None, first: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """From x (T, N, F), and the first states (1 + states, layers * directions, N, H), to y and the last ones."""
    directions, outputs, last = 1 + module.bidirectional, [], []
    x, first = autocast.converted_on_gpu((x, first))
    if is_autocasting():
        x, first = autocast.converted((x, first), module.weight_ih_l0.dtype)
    for i, suffix in enumerate(suffixes(module)):
        h0, state0 = (None, None) if first is None else (first[0, i], first[1:, i] if len(first) > 1 else None)
        weights = getattr(module, "weight_ih" + suffix), getattr(module, "weight_hh" + suffix)
        reverse = suffix.endswith("reverse")
        given, rows = x.transpose(0, 1), table(suffix)
        check_sequence(rows[0][1], given, *weights, hx=(h0, "NH"))
        y, h, state = scan(cell, given, *weights, rows, h0, state0, mask, reverse, time_major=True)
        outputs.append(y.transpose(0, 1))
        last.append([h, *state.unbind()])
        if len(outputs) == directions:
            x, outputs = torch.cat(outputs, 2) if directions > 1 else outputs[0], []
            if module.dropout and module.training and i + 1 < module.num_layers * directions:
                x = F.dropout(x, module.dropout)
    return x, [torch.stack(each) for each in zip(*last, strict=True)]


def _initial_states(module: Any, given: Sequence[Tensor] | None, count: int, batch: Sequence[int]) -> Tensor | None:
    if given is None:
        return None
    shape = module.num_layers * (1 + module.bidirectional), *batch, module.hidden_size
    if len(given) != count or any(state.shape != shape for state in given):
        raise ValueError(f"hx must be {count} of shape {shape}, got {[tuple(state.shape) for state in given]}")
    return torch.stack(list(given))


def padded(data: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A packed sequence's data as (T, N, F), with its mask (T, N), and the places of its rows among those T * N."""
    mask = torch.arange(int(sizes[0]), device=sizes.device) < sizes[:, None]
    rows = mask.flatten().nonzero()[:, 0].to(data.device)
    return (
        data.new_zeros((mask.numel(), *data.shape[1:])).index_copy_(0, rows, data).unflatten(0, mask.shape),
        mask,
        rows,
    )


def _packed(
    module: Any, cell: str, table: Table, x: PackedSequence, given: Any, count: int
) -> tuple[PackedSequence, list[Tensor]]:
    data, sizes, order, back = x
    (inputs, mask, rows), first = padded(data, sizes), _initial_states(module, given, count, [int(sizes[0])])
    first = first if first is None or order is None else first[:, :, order]
    y, last = _layers(module, cell, table, inputs, mask.T, first)
    return x._replace(data=y.flatten(0, 1).index_select(0, rows)), [s if back is None else s[:, back] for s in last]


def run(module: Any, cell: str, states: int, table: Table, x: Tensor | PackedSequence, hx: Any) -> tuple[Any, Any]:
    """`nn.LSTM.forward` for any cell. `hx` is h if the cell has no states, and otherwise a tuple of h and those."""
    given = [hx] if isinstance(hx, Tensor) else hx
    y: Any
    if isinstance(x, PackedSequence):
        y, last = _packed(module, cell, table, x, given, 1 + states)
    elif x.ndim == 2:
        first = _initial_states(module, given, 1 + states, [])
        y, last = _layers(module, cell, table, x[:, None], None, None if first is None else first[:, :, None])
        y, last = y[:, 0], [state[:, 0] for state in last]
    elif x.ndim == 3:
        if module.batch_first:  # PyTorch saves a copy too, so `x += module(x)[0]` is allowed
            x = x.transpose(0, 1).contiguous() if torch.is_grad_enabled() else x.transpose(0, 1)
        y, last = _layers(module, cell, table, x, None, _initial_states(module, given, 1 + states, x.shape[1:2]))
        y = y.transpose(0, 1) if module.batch_first else y
    else:
        raise ValueError(f"input must have 2 or 3 axes, got shape {tuple(x.shape)}")
    return y, tuple(last) if states else last[0]
