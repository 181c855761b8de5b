"""Recurrent layers, on sequences (T, F). docs/recurrent.md has their formulas and gate orders."""

import dataclasses
from abc import abstractmethod
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar, TypeAlias

import numpy as np

from hotloop import kernels
from hotloop._options import Count, Flag, NotNegative, Number, one_of
from hotloop.kernels.core.checks import Array, Shape
from hotloop.kernels.formulas import cells
from hotloop.kernels.ops import recurrent as ops_recurrent

from . import activations, tape
from .activations import Formula
from .autodiff.variable import Variable
from .base.layer import Layer
from .base.passes import Result
from .core import context, shapes
from .core.shapes import Dims
from .core.trainable import ParamSpec, bias

State: TypeAlias = tuple[Array, ...]
Table: TypeAlias = dict[str, Array]
_ARGUMENTS = {"W": "w_ih", "RW": "w_hh", "b": "b_ih", "Rb": "b_hh", "P": "params"}  # of a kernel with two biases


@dataclasses.dataclass(eq=False)
class RecurrentLayer(Layer):
    """A layer with a state, which it carries through truncated BPTT and `rnn_time_step`.

    For one of your own, write `declare`, `scan` and `scan_backward`. If only the cell is new, use `CellLayer`.
    """

    n_out: Count

    _applies_mask = False  # a user's `scan` gets zeros for the hidden steps

    def output_shape(self, input_shape: Dims) -> Dims:
        return *shapes.spatial(input_shape, 1), int(self.n_out)

    @abstractmethod
    def scan(self, x: Array, state: State | None, training: bool, mask: Array | None) -> tuple[Array, State, Any]:
        """The outputs, the last state, and in training what `scan_backward` needs. The initial state is None."""

    @abstractmethod
    def scan_backward(self, dy: Array, saved: Any, needs_dx: bool) -> Array | None:
        """Overwrite the layer's gradients, and return the input's if it is needed. No gradient goes to the state."""

    def _forward(self, x: Array, training: bool, mask: Array | None) -> Result:
        run = context.current()
        state = None if run.states is None else run.states.get(self._binding.node)
        cut = max(x.shape[1] - run.back, 0) if training and run.back else 0
        if cut:
            early, state, _ = self.scan(x[:, :cut], state, False, None if mask is None else mask[:, :cut])
        y, state, saved = self.scan(x[:, cut:], state, training, None if mask is None else mask[:, cut:])
        if run.states is not None:
            run.states[self._binding.node] = state

        def vjp(dy: Array, needs_dx: bool) -> Array | None:
            dx = self.scan_backward(dy[:, cut:], saved, needs_dx)
            return tape.pad(Variable(dx), [(0, 0), (cut, 0), (0, 0)]).value if cut and dx is not None else dx

        return Result(tape.concatenate([Variable(early), y], 1).value if cut else y, vjp)


@dataclasses.dataclass(eq=False)
class _OnKernel(RecurrentLayer):
    """A layer on one of the recurrent kernels. A masked step keeps the state, or with `masked="reset"` clears it."""

    _: KW_ONLY
    masked: Annotated[str, one_of("carry", "reset")] = "carry"

    _applies_mask = True
    _kernel: ClassVar[str]
    _kernel_options: ClassVar[tuple[str, ...]]  # those that the kernel takes under the same names
    _fields: ClassVar[tuple[str, ...]]  # of its gradients
    _states: ClassVar[tuple[str, ...]] = ("h0",)

    def _weights(self, input_shape: Dims, gates: int, more_rows: int = 0) -> dict[str, ParamSpec]:
        inputs, hidden = shapes.features(input_shape), self.n_out
        fans = (inputs, hidden) if gates == 1 else (hidden, inputs + hidden)
        recurrent = ParamSpec((gates * hidden + more_rows, hidden), fans=(hidden, fans[1]))
        return {"W": ParamSpec((gates * hidden, inputs), fans=fans), "RW": recurrent, "b": bias(gates * hidden)}

    def _operands(self, table: Table) -> Table:
        """The kernel's arguments among the parameters, or the places of their gradients."""
        return {_ARGUMENTS[key]: value for key, value in table.items() if key in _ARGUMENTS}

    def _options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in self._kernel_options}
        return {
            name: activations.for_kernels(value) if "activation" in name else value for name, value in options.items()
        }

    def scan(self, x: Array, state: State | None, training: bool, mask: Array | None) -> tuple[Array, State, Any]:
        if state is not None and len(state) != len(self._states):
            raise ValueError(f"the state must have {len(self._states)} arrays, got {len(state)}")
        given = self._operands(self.param_table()) | dict(zip(self._states, state or (), strict=False))
        forward = getattr(kernels, self._kernel)
        y, *last, saved = forward(x=x, **given, **self._options(), mask=mask, masked=self.masked, training=training)
        return y, tuple(last), saved

    def scan_backward(self, dy: Array, saved: Any, needs_dx: bool) -> Array | None:
        places = self._operands(table) if (table := self._binding.gradients) else {}
        out = [places.get(field[1:]) for field in self._fields]
        needs = [bool(needs_dx), *(place is not None for place in out[1:])]
        return getattr(kernels, f"{self._kernel}_backward")(dy, saved, needs=needs, out=out).dx


@dataclasses.dataclass(eq=False, kw_only=True)
class LSTM(_OnKernel):
    """`kernels.lstm`, with W (4H, F), RW (4H, H) and b (4H,)."""

    activation: Formula = "tanh"
    gate_activation: Formula = "sigmoid"
    forget_gate_bias_init: Number = 1.0

    _kernel, _fields, _states = "lstm", ops_recurrent.LstmGradients._fields, ("h0", "c0")
    _kernel_options = "activation", "gate_activation"
    _initial_options = ("forget_gate_bias_init",)
    _peepholes: ClassVar[int] = 0

    def _initial_bias(self, rng: np.random.Generator, shape: Shape) -> Array:
        return np.repeat([0, self.forget_gate_bias_init, 0, 0], self.n_out)

    def declare(self, input_shape: Dims) -> dict[str, ParamSpec]:
        specs = self._weights(input_shape, 4, self._peepholes)
        return specs | {"b": specs["b"]._replace(init=self._initial_bias)}

    def _operands(self, table: Table) -> Table:
        rows, recurrent = 4 * self.n_out, table["RW"]
        peepholes = {"peephole": recurrent[rows:]} if self._peepholes else {}
        return {"w_ih": table["W"], "w_hh": recurrent[:rows], "bias": table["b"], **peepholes}


class GravesLSTM(LSTM):
    """An LSTM with peepholes: RW has three more rows, for the input, forget and output gates."""

    _peepholes = 3


@dataclasses.dataclass(eq=False, kw_only=True)
class GRU(_OnKernel):
    """`kernels.gru`, with W (3H, F), RW (3H, H), and their biases b and Rb."""

    activation: Formula = "tanh"
    gate_activation: Formula = "sigmoid"
    reset_after: Flag = True

    _kernel, _fields = "gru", ops_recurrent.GruGradients._fields
    _kernel_options = "activation", "gate_activation", "reset_after"

    def declare(self, input_shape: Dims) -> dict[str, ParamSpec]:
        return self._weights(input_shape, 3) | {"Rb": bias(3 * self.n_out)}


@dataclasses.dataclass(eq=False, kw_only=True)
class SimpleRnn(_OnKernel):
    """`kernels.rnn`, with W (H, F), RW (H, H) and b. `has_layer_norm` adds g (2H,), the gains of the two products."""

    activation: Formula = "tanh"
    has_layer_norm: Flag = False
    eps: NotNegative = 0.0

    _kernel, _fields = "rnn", ops_recurrent.RnnGradients._fields
    _kernel_options = "activation", "eps"

    def declare(self, input_shape: Dims) -> dict[str, ParamSpec]:
        return self._weights(input_shape, 1) | ({"g": ParamSpec((2 * self.n_out,), 1.0)} if self.has_layer_norm else {})

    def _operands(self, table: Table) -> Table:
        gains = {"gain": table["g"].reshape(2, -1)} if self.has_layer_norm else {}
        return {"w_ih": table["W"], "w_hh": table["RW"], "bias": table["b"], **gains}


@dataclasses.dataclass(eq=False)
class CellLayer(_OnKernel):
    """`kernels.recurrent` for a `kernels.cell` of G gates, with W (GH, F), RW (GH, H), and their biases b and Rb.

    If the cell has params, they are P (params, H), which start at 0.
    """

    cell: Annotated[cells.Cell, lambda _, cell: cells.program(cell)]

    _kernel, _fields, _states = "recurrent", ops_recurrent.RecurrentGradients._fields, ("h0", "state0")
    _kernel_options = ("cell",)

    def declare(self, input_shape: Dims) -> dict[str, ParamSpec]:
        of_cell = {"P": ParamSpec((self.cell.params, self.n_out), 0.0, "other")} if self.cell.params else {}
        return self._weights(input_shape, self.cell.gates) | {"Rb": bias(self.cell.gates * self.n_out), **of_cell}
