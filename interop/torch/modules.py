"""Recurrent modules that PyTorch lacks. Their options, inputs and results are those of `nn.LSTM`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from hotloop.kernels.core import checks
from hotloop.kernels.formulas.cells import Cell

from . import stacks
from .sequences import described
from .stacks import Rows, biases


class _Stacked(nn.Module):
    """The options and the parameters of a stack of recurrent layers, under `nn.LSTM`'s names."""

    def __init__(
        self, gates: int, extra: dict[str, int], input_size: int, hidden_size: int, num_layers: int = 1,
        bias: bool = True, batch_first: bool = False, dropout: float = 0.0, bidirectional: bool = False,
        device: Any = None, dtype: Any = None,
    ) -> None:  # fmt: skip
        """`extra` has the name and the number of rows of each parameter of the cell besides weights and biases."""
        super().__init__()
        self.input_size = checks.integer("input_size", input_size, 1)
        self.hidden_size = hidden = checks.integer("hidden_size", hidden_size, 1)
        self.num_layers, self.dropout = checks.integer("num_layers", num_layers, 1), checks.share("dropout", dropout)
        self.bias, self.batch_first = checks.flag("bias", bias), checks.flag("batch_first", batch_first)
        self.bidirectional = checks.flag("bidirectional", bidirectional)
        for suffix in stacks.suffixes(self):
            inputs = input_size if suffix.startswith("_l0") else hidden * (1 + bidirectional)
            shapes: dict[str, Any] = {"weight_ih": (gates * hidden, inputs), "weight_hh": (gates * hidden, hidden)}
            shapes |= dict.fromkeys(("bias_ih", "bias_hh") * bias, gates * hidden)
            for name, shape in (shapes | {name: (rows, hidden) for name, rows in extra.items() if rows}).items():
                self.register_parameter(name + suffix, nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -(self.hidden_size**-0.5), self.hidden_size**-0.5)

    def extra_repr(self) -> str:
        options = "num_layers", "bias", "batch_first", "dropout", "bidirectional"
        return ", ".join([f"{self.input_size}, {self.hidden_size}", *(f"{n}={getattr(self, n)}" for n in options)])


class PeepholeLSTM(_Stacked):
    """An LSTM whose gates i, f and o also see c, through `peephole_l0` (3, H). Its other keys are PyTorch's."""

    def __init__(self, input_size: int, hidden_size: int, *args: Any, **options: Any) -> None:
        super().__init__(4, {"peephole": 3}, input_size, hidden_size, *args, **options)

    def _table(self, suffix: str) -> Rows:
        return [*biases(self, suffix, 4, summed=True), (getattr(self, "peephole" + suffix), 3)]

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        return stacks.run(self, "peephole lstm", 1, self._table, input, hx)


class Recurrent(_Stacked):
    """Layers of a `kernels.cell`, whose params are `params_l0` (params, H) and so on.

    `hx` and the second result are h; or for a cell with states, the tuple (h, *states).
    """

    def __init__(self, cell: Cell, input_size: int, hidden_size: int, *args: Any, **options: Any) -> None:
        _, gates, _, params = described(cell)
        super().__init__(gates, {"params": params}, input_size, hidden_size, *args, **options)
        self.cell = cell

    def extra_repr(self) -> str:
        return f"{self.cell}, {super().extra_repr()}"

    def _table(self, suffix: str) -> Rows:
        _, gates, _, params = described(self.cell)
        return [*biases(self, suffix, gates, summed=False), (getattr(self, "params" + suffix, None), params)]

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        name, _, states, _ = described(self.cell)
        return stacks.run(self, name, states, self._table, input, hx)
