"""PyTorch's own recurrent layers and cells on our kernels: all layers and directions of a call in one plan.

The plan reads PyTorch's parameters and states as they lie, and writes results with PyTorch's strides, so that no
operation of PyTorch's surrounds it.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from hotloop.kernels.core import checks, layout
from hotloop.kernels.core.checks import Array
from hotloop.kernels.cpu.recurrent.passes import add_directions, saved_size
from hotloop.kernels.ops import recurrent_arguments

from .. import recurrence
from ..buffers import spread
from . import scope
from .execution import execute
from .precision import widened
from .registration import (
    bare_apply,
    gradients_through,
    is_transformed,
    needed_gradients,
    needs_dispatcher,
    needs_gradient,
)

_CELLS = {"lstm": "lstm", "gru": "gru", "rnn_tanh": "rnn tanh", "rnn_relu": "rnn relu"}  # by ATen's names
# The forms of x: (T, N, F); (N, T, F); the first, followed by a mask (T, N); and (N, F), for a cell.
TIME_MAJOR, BATCH_FIRST, MASKED, STEP = range(4)


class _Parameters(NamedTuple):
    """Those of one direction of one layer: as tensors, as views, or the views of their gradients."""

    w_ih: Any
    w_hh: Any
    b_ih: Any
    b_hh: Any
    w_hr: Any


class _Operands(NamedTuple):
    """A call's tensors or their gradients, in the kernels' order of axes. Any may be None."""

    x: Any  # (N, T, F)
    states: list[Any]  # h and any c, each (layers * directions, N, ...)
    parameters: list[_Parameters]
    mask: Any  # (N, T)


@dataclasses.dataclass(frozen=True, eq=False)
class Stack:
    """The options of a call. Its tensors are x, the initial states, PyTorch's list of parameters, and any mask.

    Its results are y, unless the form is `STEP`, and the last states.
    """

    name: str
    form: int
    has_biases: bool
    layers: int
    directions: int

    def __call__(self, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        if not needs_gradient(tensors):
            return execute(self._allocate, self._write, tensors[0], tensors, (), ())
        return _apply(*self._savable(*tensors), self)

    @functools.cached_property
    def _states(self) -> int:
        return 1 + (self.name == "lstm")

    @functools.cached_property
    def results(self) -> int:
        return self._states + (self.form != STEP)

    def _sequence(self, array: Any) -> Any:
        if array is None or self.form == BATCH_FIRST:
            return array
        return array[:, None] if self.form == STEP else array.swapaxes(0, 1)

    def _stacked(self, states: Sequence[Any]) -> list[Any]:
        return [state[None] if self.form == STEP and state is not None else state for state in states]

    def _parameters(self, tensors: Sequence[Any]) -> list[_Parameters]:
        flat = tensors[1 + self._states : len(tensors) - (self.form == MASKED)]
        count, rest = divmod(len(flat), self.layers * self.directions)
        projections = count - (4 if self.has_biases else 2)
        if rest or projections not in ((0, 1) if self.name == "lstm" else (0,)):
            raise ValueError(f"it has {len(flat)} parameters, which do not suit its options")
        present = True, True, self.has_biases, self.has_biases, projections
        return [_Parameters(*spread(flat[at : at + count], present)) for at in range(0, len(flat), count)]

    def _operands(self, tensors: Sequence[Any]) -> _Operands:
        states = self._stacked(tensors[1 : 1 + self._states])
        mask = self._sequence(tensors[-1]) if self.form == MASKED else None
        return _Operands(self._sequence(tensors[0]), states, self._parameters(tensors), mask)

    def _split(self, results: Sequence[Any]) -> tuple[Any, list[Any]]:
        """The results or their gradients as y, which a cell lacks, and the states."""
        y = None if self.form == STEP else self._sequence(results[0])
        return y, self._stacked(results[self.results - self._states : self.results])

    # The forward pass. In training, more results follow: see `_kept`.

    def _allocate(self, *tensors: Any) -> tuple[Tensor, ...]:
        """Checks what the kernels would not, and gives the results PyTorch's strides."""
        rank, states = 2 if self.form == STEP else 3, tensors[1 : 1 + self._states]
        if any(tensor.ndim != rank for tensor in (tensors[0], *states)):
            raise ValueError(f"its input and its states must have {rank} axes")
        x, stacked, parameters, _ = self._operands(tensors)
        if any(state.shape[:2] != (len(parameters), len(x)) for state in stacked):
            raise ValueError("its states do not suit its input")
        if (parameters[0].w_hr is None) != (states[0].shape == states[-1].shape):
            raise ValueError("its states do not suit its projection")
        if self.form == STEP and any(0 < h.stride(0) < h.stride(1) and min(h.shape) > 1 for h in states):
            raise ValueError("its state is column-major")  # as PyTorch's result might then be
        last = [state.new_empty(state.shape) for state in states]
        if self.form == STEP:
            return tuple(last)
        return self._empty_sequence(x, self.directions * states[0].shape[2]), *last

    def _empty_sequence(self, x: Tensor, width: int) -> Tensor:
        """A tensor in the call's form, with the N and T of x (N, T, F). It is time-major in memory, as PyTorch's is."""
        sequence = x.new_empty(x.shape[1], len(x), width)
        return sequence.transpose(0, 1) if self.form == BATCH_FIRST else sequence

    def _kept(self, *tensors: Any) -> list[Tensor]:
        """Memory for the outputs of all layers but the last, and then for each direction's saved values and biases."""
        x, (h, *_), parameters, _ = self._operands(tensors)
        cell, (_, w_hh, _, _, w_hr) = _CELLS[self.name], parameters[0]
        task = recurrence.task_of(cell, x, w_hh, w_hr, None)
        outputs = [x.new_empty(task.steps, task.batch, self.directions * h.shape[2]) for _ in range(self.layers - 1)]
        size = saved_size(task) + task.program.params * task.hidden
        return outputs + [x.new_empty(size, dtype=widened(x.dtype)) for _ in parameters]

    def _allocate_for_training(self, *tensors: Any) -> tuple[Tensor, ...]:
        results, (x, _, parameters, _) = self._allocate(*tensors), self._operands(tensors)
        w_ih, w_hh, _, _, w_hr = parameters[0]
        recurrence.check_shapes(recurrence.program(_CELLS[self.name]).gates, x, w_ih, w_hh, w_hr)
        return *results, *self._kept(*tensors)

    def _room(self, kept: Array | None, w_hh: Array) -> tuple[Array | None, Array]:
        """A direction's memory for its saved values, if it keeps any, and for its biases as the cell's params."""
        program = recurrence.program(_CELLS[self.name])
        shape = program.params, len(w_hh) // program.gates
        if kept is None:
            return None, layout.empty(shape, layout.widened(w_hh))
        size = len(kept) - shape[0] * shape[1]
        return kept[:size], kept[size:].reshape(shape)

    def _bias_rows(self, params: Array) -> Sequence[Array]:
        """Where b_ih and b_hh are among a cell's params. Only a GRU does not add them up."""
        return list(params.reshape(2, -1)) if self.name == "gru" else [params.reshape(-1)] * 2

    def _write(self, outs: Sequence[Array], *views: Any) -> None:
        self._add_layers(outs, [], views)

    def _write_for_training(self, outs: Sequence[Array], *views: Any) -> None:
        self._add_layers(outs, outs[self.results :], views)

    def _add_layers(self, outs: Sequence[Array], kept: Sequence[Array], views: Sequence[Any]) -> None:
        x, first, parameters, mask = self._operands(views)
        y, last = self._split(outs)
        outputs, rooms = kept[: self.layers - 1], kept[self.layers - 1 :]
        program, width = recurrence.program(_CELLS[self.name]), first[0].shape[2]
        y = last[0].swapaxes(0, 1) if y is None else y

        def add_direction(x: Array, output: Array, layer: int, direction: int) -> None:
            w_ih, w_hh, *biases, w_hr = parameters[i := layer * self.directions + direction]
            recurrence.check_shapes(program.gates, x, w_ih, w_hh, w_hr)
            room, params = self._room(rooms[i] if kept else None, checks.real("w_hh", w_hh, x))
            for place, (rows, bias) in enumerate(zip(self._bias_rows(params), biases, strict=True)):
                adds = place == 1 and self.name != "gru"
                if bias is not None:
                    layout.copy(checks.real("bias", bias, x, rows.shape), rows, add=adds)
                elif not adds:
                    rows.fill(0)
            operands = x, w_ih, w_hh, [params], first[0][i], first[1][i : i + 1] if program.states else None
            options = mask, bool(direction), "carry", bool(kept), output[..., direction * width :][..., :width]
            _, h, c, _ = recurrent_arguments.forward(recurrence.FAMILY, program, *operands, options, None, room, w_hr)
            if self.form != STEP:
                last[0][i] = h
            if program.states:
                last[1][i] = c[0]

        for layer in range(self.layers):
            if layer == self.layers - 1:
                output = y
            else:
                output = outputs[layer].swapaxes(0, 1) if kept else layout.empty(y.shape, x, (1, 0, 2))
            directions = [functools.partial(add_direction, x, output, layer, d) for d in range(self.directions)]
            add_directions(directions, x)
            x = output

    # The backward pass. Its arguments are the results' gradients, what was kept, the forward pass's, and `needs`.

    @functools.cached_property
    def _given(self) -> int:
        return self.results + self.layers - 1 + self.layers * self.directions

    def _allocate_gradients(self, *args: Any) -> list[Tensor]:
        x, needs = args[self._given], args[-1]
        gradients = [torch.empty_like(tensor) for tensor in itertools.compress(args[self._given :], needs)]
        if needs[0] and self.form != STEP:
            gradients[0] = self._empty_sequence(self._sequence(x), x.shape[2])
        return gradients

    def _write_gradients(self, outs: Sequence[Array], *args: Any) -> None:
        (dy, dlast), kept = self._split(args), args[self.results : self._given]
        x, _, parameters, mask = self._operands(args[self._given : -1])
        final_dx, dfirst, dparameters, _ = self._operands(spread(outs, args[-1]))
        inputs, rooms = [x, *(output.swapaxes(0, 1) for output in kept[: self.layers - 1])], kept[self.layers - 1 :]
        program, width = recurrence.program(_CELLS[self.name]), parameters[0].w_hh.shape[1]
        for layer in reversed(range(self.layers)):
            x, below = inputs[layer], itertools.chain([final_dx], dfirst, *dparameters[: layer * self.directions])
            needs_dx = any(gradient is not None for gradient in below) if layer else final_dx is not None
            dx = layout.empty(x.shape, x, (1, 0, 2)) if layer and needs_dx else final_dx
            for direction in range(self.directions):
                w_ih, w_hh, _, _, w_hr = parameters[i := layer * self.directions + direction]
                (room, params), options = self._room(rooms[i], w_hh), (mask, bool(direction), "carry")
                saved = recurrent_arguments.reopened(
                    recurrence.FAMILY, program, x, w_ih, w_hh, [params], options, None, room, w_hr
                )
                dw_ih, dw_hh, *dbiases, dw_hr = dparameters[i]
                (dh, dc), (dh0, dc0) = (_states_of(states, i) for states in (dlast, dfirst))
                term = layout.empty(x.shape, x, layout.sequence_order(x)) if direction and needs_dx else dx
                dparams = layout.empty(params.shape, x)
                out = [term, dw_ih, dw_hh, dh0, dc0, dparams, *[dw_hr] * (w_hr is not None)]
                upstream = None if dy is None else dy[..., direction * width :][..., :width]
                needs = [gradient is not None for gradient in out]
                recurrent_arguments.backward(recurrence.FAMILY, upstream, saved, dh, dc, needs, out, False)
                for rows, dbias in zip(self._bias_rows(dparams), dbiases, strict=True):
                    if dbias is not None:
                        dbias[...] = rows
                if needs_dx:
                    layout.write_back(term, dx, add=True)
            if not needs_dx:
                return
            dy = dx

    def composite(self, x: Tensor, *tensors: Any) -> Any:
        """The results by PyTorch's own operator."""
        hx, parameters = tensors[:2] if self._states == 2 else tensors[0], tensors[self._states :]
        if self.form == STEP:
            return getattr(torch, f"{self.name}_cell")(x, hx, *parameters)
        operator, options = getattr(torch, self.name), (self.has_biases, self.layers, 0.0, True, self.directions == 2)
        if self.form != MASKED:
            return operator(x, hx, parameters, *options, self.form == BATCH_FIRST)
        parameters, mask = parameters[:-1], parameters[-1]
        data, *last = operator(x[mask], mask.sum(1), hx, parameters, *options)
        return data.new_zeros(*mask.shape, data.shape[1]).index_put((mask,), data), *last

    # Autograd. Where PyTorch does not save a tensor, a program may change it in place before the backward pass.

    def _savable(self, x: Any, *tensors: Any) -> tuple[Any, ...]:
        """The tensors, with copies of an input and of states that PyTorch would copy or leave unsaved."""
        states, parameters = tensors[: self._states], tensors[self._states :]
        is_dense = (x.transpose(0, 1) if self.form == BATCH_FIRST else x).is_contiguous()
        if not (self.form == MASKED or (is_dense and parameters[0].requires_grad)):
            x = x.clone()
        is_saved = parameters[1].requires_grad
        return x, *[state if is_saved and state.is_contiguous() else state.clone() for state in states], *parameters

    @functools.cache  # noqa: B019
    def _unread(self, count: int, reads_ih: bool, reads_hh: bool) -> list[int]:
        """The places of the parameters that no first derivative depends on. `reads_ih` is for the first layer."""
        places = self._parameters(range(count))
        unread = [place for each in places for place in (each.b_ih, each.b_hh) if place is not None]
        unread += [] if reads_ih else [each.w_ih for each in places[: self.directions]]
        return unread + ([] if reads_hh else [each.w_hh for each in places])

    def run_and_save(self, ctx: Any, tensors: list[Any]) -> tuple[Tensor, ...]:
        x, count = tensors[0], self.results
        made = execute(self._allocate_for_training, self._write_for_training, x, tensors, (), ())
        has_steps = self.form != STEP and x.shape[self.form == BATCH_FIRST] > 1
        ctx.stack, ctx.unread = self, {}
        for place in self._unread(len(tensors), x.requires_grad, has_steps or tensors[1].requires_grad):
            if (tensor := tensors[place]) is not None:
                ctx.unread[place], tensors[place] = (tensor, _version(tensor)), None
        ctx.save_for_backward(*made[count:], *tensors)
        ctx.set_materialize_grads(False)
        return made[:count]

    def vjp(self, ctx: Any, upstream: Sequence[Tensor | None]) -> list[Tensor | None]:
        saved, count = ctx.saved_tensors, self._given - self.results
        tensors = list(saved[count:])
        for place, (tensor, _) in ctx.unread.items():
            tensors[place] = tensor
        needs = needed_gradients(ctx, tensors, 1 + self._states)
        present = [gradient for gradient in upstream if gradient is not None]
        if not (present and any(needs)):
            return [None] * len(tensors)
        if not (torch.is_grad_enabled() or is_transformed() or needs_dispatcher(present)):
            given = *upstream, *saved[:count], *tensors
            made = execute(self._allocate_gradients, self._write_gradients, tensors[0], given, (), (needs,))
            return spread(made, needs)
        if any(_version(tensor) != version for tensor, version in ctx.unread.values()):
            raise RuntimeError("a recurrent layer's parameter changed in place before a second or batched derivative")
        return spread(gradients_through(self.composite, needs, upstream, tensors), needs)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _states_of(states: Sequence[Array | None], index: int) -> tuple[Array | None, Array | None]:
    """One direction's h and c, as the kernels take them."""
    h, c = (*states, None)[:2]
    return None if h is None else h[index], None if c is None else c[index : index + 1]


class HotloopRecurrentLayers(Function):
    """Its arguments are a call's tensors, and then its `Stack`."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        return args[-1].run_and_save(ctx, list(args[:-1]))

    @staticmethod
    @scope.hidden_from_dynamo
    def backward(ctx: Any, *upstream: Any) -> Any:
        return *ctx.stack.vjp(ctx, upstream), None


_apply = bare_apply(HotloopRecurrentLayers)
stack_of = functools.cache(Stack)  # a plan is found by its stack's identity
