"""What both kinds of network can do: outputs, scores and gradients, stepping through time, and pretraining."""

import contextlib
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotloop import kernels
from hotloop.kernels.core import checks, devices, layout
from hotloop.kernels.core.checks import Array
from hotloop.kernels.ops import copying, sums
from hotloop.layers.autoencoders import Pretrainable
from hotloop.layers.base import settings
from hotloop.layers.base.layer import run_layer
from hotloop.layers.base.passes import Result
from hotloop.layers.base.unit import tree
from hotloop.layers.base.vertex import LayerVertex
from hotloop.layers.core import batches, context, screening
from hotloop.layers.core.batches import Batch, Given, one_or_all
from hotloop.layers.core.screening import Origin
from hotloop.layers.feedforward import flat_shape
from hotloop.layers.recurrent import RecurrentLayer
from hotloop.layers.targets import Target

from . import fusion, joining, stepping
from .execution import Execution
from .frames import KnownColumns
from .intake import Intake


class Evaluation(NamedTuple):
    score: float
    predictions: Any


class Scores(NamedTuple):
    """The scores of one pass, whose arrays the next may overwrite. To read a number from them is to wait for a GPU."""

    results: list[Result]  # of the output layers
    targets: list[Target]
    sums: list[Array]  # of each one's losses
    divisor: int
    penalties: settings.Penalties

    @property
    def totals(self) -> list[float]:
        return [total.item() for total in self.sums]

    @property
    def loss(self) -> float:
        """The mean over the examples."""
        return sum(self.totals) / self.divisor

    @property
    def penalty(self) -> float:
        return sum([factor * total.item() for factor, total in self.penalties], 0.0)

    @property
    def score(self) -> float:
        return self.loss + self.penalty


class _Passed(NamedTuple):
    results: list[Result]
    totals: list[Array]
    reached: Container[int]  # the nodes that have made their gradients


def _total(values: Array) -> Array:
    return sums.total_array(copying.dense(values, layout.order_of(values)))


class Network(Intake):
    """`x` is an array, or for several inputs a list or a dict by name; so are `y`, by output layer, and the masks.

    `mask` marks with 0 the steps, pixels or examples that are absent, and are not scored. `label_mask` multiplies the
    losses. docs/data.md has the other forms that data may take, such as frames and lists of rows.
    """

    def _check_bound(self) -> None:
        for key, slot in self._slots.items():
            if slot.parameter is not None and slot.parameter.data is not slot.data:
                raise ValueError(f"the data of {key} must stay a view of params(), but was rebound: set data[...]")

    @contextlib.contextmanager
    def _running(self, batch: Batch, pooled: bool, **carried: Any) -> Iterator[Execution]:
        self._check_bound()
        memory = self._memory.active() if pooled else contextlib.nullcontext()
        with memory, context.within(context.Pass(self.dtype, batch.rows, **carried)):
            yield Execution(self._topology, self._converted_inputs(batch), batch.masks, self._pairs)

    def _converted_inputs(self, batch: Batch) -> list[Array]:
        pairs = zip(batch.inputs, self._topology.indices, strict=True)
        return [x if indices else batches.converted(x, self._params) for x, indices in pairs]

    def _forward(
        self, run: Execution, batch: Batch, kept: Sequence[int], training: bool = False,
        targets: Mapping[int, Any] | None = None,
    ) -> None:  # fmt: skip
        """Run the forward pass as far as the `kept` nodes."""
        topology, expected = run.topology, self._shapes_for(batch.inputs)
        whole = kept == topology.outputs
        plain = whole and all(mask is None for mask in batch.masks)
        vertices = fusion.fused(topology, run.pairs if plain else (), expected, batch.rows, training)
        steps = topology.steps if whole else topology.ancestors(kept)
        run.forward(steps, vertices, expected, training, targets or {}, kept)

    def _mask_in_a_pass(self, batch: Batch, index: int) -> Array | None:
        with self._running(batch, False) as run:
            self._forward(run, batch, [index])
        return run.masks[index]

    def _delivered(self, value: Array, batch: Batch) -> Array:
        """An output as the user gets it: in the user's order of axes, and sharing no memory."""
        outline, *others = map(devices.outline, (value, *batch.inputs, self._params))
        borrowed = any(np.may_share_memory(outline, other) for other in others)
        shared = checks.overlaps_itself(value) if devices.on_gpu(value) else not value.flags.writeable
        return self._formats.outward(value.copy(order="K") if borrowed or shared else value)

    def _outputs(self, batch: Batch, **carried: Any) -> list[Array]:
        if not carried and (outputs := joining.joined_pass(self, "outputs", batch)) is not None:
            return [*map(self._formats.outward, outputs)]
        with self._running(batch, False, **carried) as run:
            self._forward(run, batch, self._topology.outputs)
        return [self._delivered(run.values[index], batch) for index in self._topology.outputs]

    def output(self, x: Any, *, mask: Any = None) -> Any:
        """The outputs for a batch, in inference mode: an array, or a list for a graph with several."""
        return one_or_all(self._outputs(self._inputs(x, mask)))

    def feed_forward(self, x: Any, *, mask: Any = None) -> dict[str, Array]:
        """The outputs of every layer or vertex by its name, in inference mode."""
        batch, steps = self._inputs(x, mask), self._topology.steps
        with self._running(batch, False) as run:
            self._forward(run, batch, steps)
        return {self._topology.nodes[index].name: self._delivered(run.values[index], batch) for index in steps}

    # Scores and gradients.

    def _targets(self, batch: Batch) -> list[Target]:
        late = self._topology.changes_rows
        return [
            Target(scorer, labels, mask, factors, self.dtype, late)
            for scorer, labels, mask, factors in zip(self._scorers(), *batch[2:], strict=True)
        ]

    def _pass(self, run: Execution, batch: Batch, targets: list[Target], backprop: bool) -> _Passed:
        topology = self._topology
        self._forward(run, batch, topology.outputs, backprop, dict(zip(topology.scored, targets, strict=True)))
        results = [run.scores[index] for index in topology.scored]
        totals = [_total(result.value) for result in results]
        return _Passed(results, totals, run.backward() if backprop else ())

    def _evaluate(self, batch: Batch, backprop: bool, **carried: Any) -> Scores:
        """Score a batch, and with `backprop` make its gradients. `carried` are fields of a `context.Pass`."""
        targets, passed = self._targets(batch), None
        if "states" not in carried:
            passed = joining.joined_pass(self, "gradients" if backprop else "scores", batch, targets, **carried)
        if passed is None:
            with self._running(batch, backprop, **carried) as run:
                passed = self._pass(run, batch, targets, backprop)
        if backprop:
            self._finish(passed.reached, pretraining=False)
        regularised = [slot for slot in self._regularised if not slot.spec.pretrain_only]
        penalties = settings.penalties(regularised, self._clock)
        return Scores(passed.results, targets, passed.totals, batch.rows if self.mini_batch else 1, penalties)

    def _finish(self, reached: Container[int], pretraining: bool) -> None:
        """Bind each gradient that a backward pass has made to its parameter. Any other is zero, and bound to none."""
        for index in self._topology.steps:
            for slot in self._topology.nodes[index].vertex._slots.values():
                made = index in reached and not slot.frozen and slot.spec.pretrain_only <= pretraining
                if slot.parameter is not None:
                    slot.parameter.grad = slot.grad if made else None
                if not made and (slot.exposed or not slot.frozen):
                    slot.flat_grad.fill(0)

    def _scores_of(self, given: Given, backprop: bool) -> Scores:
        """One pass over a user's batch. One that makes gradients counts as training, and so teaches its columns."""
        learnt: KnownColumns = {}
        scores = self._evaluate(self._batch(given, learnt if backprop else None), backprop)
        self._remember_columns(learnt)
        return scores

    def score(self, x: Any, y: Any = None, *, mask: Any = None, label_mask: Any = None) -> float:
        """The mean loss of a batch plus the penalties of regularisation, in inference mode."""
        return self._scores_of(Given(x, y, mask, label_mask), False).score

    def compute_gradient_and_score(self, x: Any, y: Any = None, *, mask: Any = None, label_mask: Any = None) -> float:
        """The score in training mode. Leaves the losses' gradients, summed over the batch, in `gradients_view()`."""
        return self._scores_of(Given(x, y, mask, label_mask), True).score

    def score_and_output(
        self, x: Any, y: Any = None, *, mask: Any = None, label_mask: Any = None, backprop: bool = False
    ) -> Evaluation:
        """`score`, or with `backprop` `compute_gradient_and_score`, and the output layers' results in that pass."""
        scores = self._scores_of(Given(x, y, mask, label_mask), checks.flag("backprop", backprop))
        pairs: Any = zip(self._scorers(), scores.results, strict=True)
        outputs = [self._formats.outward(scorer.predictions(result.logits).copy(order="K")) for scorer, result in pairs]
        return Evaluation(scores.score, one_or_all(outputs))

    def score_examples(
        self, x: Any, y: Any = None, *, mask: Any = None, label_mask: Any = None, add_regularization: bool = False
    ) -> Array:
        """Each example's loss in inference mode, perhaps with all of the penalties."""
        checks.flag("add_regularization", add_regularization)
        scores = self._scores_of(Given(x, y, mask, label_mask), False)
        each = [s._example_scores(result) for s, result in zip(self._scorers(), scores.results, strict=True)]
        penalty = scores.penalty * bool(add_regularization)
        return kernels.elementwise(lambda first, *rest: sum(rest, first), *each, penalty)

    # Stepping.

    def rnn_time_step(self, x: Any, *, mask: Any = None) -> Any:
        """Like `output`, but recurrent layers start from the states that the last call left.

        A single step may be given without its time axis, (N, F), and then the outputs have none either.
        """
        stepping.check_steppable(self._topology, self._shapes)
        columns = self._columns_of(Given(x, mask=mask), labelled=False, stepping=True)
        columns[0] = [(name, screening.Excerpt(*screening.unwrapped(name, value))) for name, value in columns[0]]
        batch, states = self._checked_inputs(columns, stepping=True), dict(self._states)
        if states and self._state_rows not in (None, batch.rows):
            raise ValueError(
                f"x must have {self._state_rows} examples like the state that the last call left, got {batch.rows}: "
                "call rnn_clear_previous_state() to start anew"
            )
        outputs, self._states, self._state_rows = self._outputs(batch, states=states), states, batch.rows
        given = zip(columns[0], self._shapes, self._timed_inputs(), strict=False)
        if all(len(value.shape) == len(shape) for (_, value), shape, timed in given if timed):
            outputs = [self._formats.inward(y)[:, 0] if y.ndim == 3 else y for y in outputs]
        return one_or_all(outputs)

    def rnn_clear_previous_state(self) -> None:
        self._states = {}

    def _recurrent(self, layer: Any) -> str:
        node = self._topology.nodes[self._index(layer)]
        if not any(isinstance(unit, RecurrentLayer) for unit in tree(node.vertex)):
            raise ValueError(f"layer must be recurrent, got {node.label}")
        return node.name

    def rnn_get_previous_state(self, layer: Any) -> tuple[Array, ...] | None:
        """A copy of what `rnn_time_step` has left in a layer: (h,), or for an LSTM (h, c). None at the start."""
        state = self._states.get(self._recurrent(layer))
        return None if state is None else tuple(array.copy() for array in state)

    def rnn_set_previous_state(self, layer: Any, state: Sequence[Any]) -> None:
        """Set the state from which `rnn_time_step` goes on in a layer. Its shapes are checked when it is used."""
        name = self._recurrent(layer)
        if not isinstance(state, tuple | list) or not state:
            raise TypeError(f"state must be a tuple of arrays, such as (h, c); got {type(state).__name__}")
        arrays = [batches.numbers(f"state[{i}]", array) for i, array in enumerate(state)]
        for i, array in enumerate(arrays):
            screening.finite(self.dtype).check(f"state[{i}]", array if array.ndim else array[None], screening.UNKNOWN)
        self._state_rows = None
        self._states[name] = tuple(devices.converted(array, self._params).copy() for array in arrays)

    # Pretraining.

    def _pretrainable(self) -> list[int]:
        nodes = self._topology.nodes
        return [index for index in self._topology.steps if isinstance(nodes[index].unit, Pretrainable)]

    def _autoencoder(self, index: int) -> Pretrainable:
        node = self._topology.nodes[index]
        if not isinstance(node.vertex, LayerVertex) or not isinstance(node.vertex.layer, Pretrainable):
            raise ValueError(f"layer must be an AutoEncoder or a VariationalAutoencoder, got {node.label}")
        return node.vertex.layer

    def _layer_input(self, run: Execution, batch: Batch, index: int) -> Array:
        """What a layer gets, from running those before it as at inference."""
        node: Any = self._topology.nodes[index]
        self._forward(run, batch, node.inputs)
        x, preprocessor = run.values[node.inputs[0]], node.vertex.preprocessor
        return x if preprocessor is None else run_layer(preprocessor, x, False, None).value

    def _check_reconstructible(self, parts: Iterable[Batch], index: int, learnt: KnownColumns) -> None:
        """Refuse inputs that an autoencoder's loss is not defined for. `parts` have the data's rows in order."""
        layer, node = self._autoencoder(index), self._topology.nodes[index]
        known = (learnt | self._known_columns).get(("x", self._topology.nodes[node.inputs[0]].name), ())
        domains, first_row = layer._input_domains(), 0
        for batch in parts if domains else ():
            with self._running(batch, False) as run:
                x = devices.to_host(self._layer_input(run, batch, index))
            x, rows = x.reshape(len(x), *flat_shape(x.shape)[1:]), range(first_row, first_row + len(x))
            names = known if len(known) == x.shape[-1] else range(x.shape[-1])
            for columns, domain in domains:
                domain.check(f"the inputs of {node.label}", x[..., columns], Origin(names[columns], rows=rows))
            first_row = rows.stop

    def _pretrain(self, batch: Batch, index: int) -> Scores:
        with self._running(batch, True) as run:
            result: Any = self._autoencoder(index)._pretrain(self._layer_input(run, batch, index))
            result.vjp(None, False)
        self._finish([index], pretraining=True)
        regularised = [slot for slot in self._regularised if slot.node == self._topology.nodes[index].name]
        penalties = settings.penalties(regularised, self._clock)
        return Scores([], [], [_total(result.value)], batch.rows if self.mini_batch else 1, penalties)

    def compute_pretrain_gradient_and_score(self, x: Any, layer: Any) -> float:
        """The score and gradients of one autoencoder's own objective. The layers before it run as at inference.

        `layer` is the autoencoder, or its index or name.
        """
        learnt: KnownColumns = {}
        batch = self._checked_examples(self._columns_of(Given(x), labelled=False, learnt=learnt))
        self._check_reconstructible([batch], index := self._index(layer), learnt)
        score = self._pretrain(batch, index).score
        self._remember_columns(learnt)
        return score


def check_network(net: Any) -> Network:
    if not isinstance(net, Network):
        raise TypeError(f"net must be a MultiLayerNetwork or a ComputationGraph, got {type(net).__name__}")
    return net
