"""The loop over epochs."""

import contextlib
import dataclasses
import functools
from collections.abc import Container, Iterator
from typing import Any

from hotloop.layers import OCNNOutputLayer
from hotloop.layers.networks.network import Network
from hotloop.optim import Optimizer

from . import interrupts
from .callbacks.progress import warn
from .data.sources import Shard, Table
from .data.streams import Stream
from .passes import ScoringPass
from .resume_state import ResumeState, first_epoch
from .update import passes, update


def order_key(net: Network, opt: Optimizer, seed: int | None) -> list[int]:
    """The seed of a pass's order. By default it has the increment of the network's generator, which is saved."""
    return [net._rng.bit_generator.state["state"]["inc"] if seed is None else seed, opt.iteration]


def continues(net: Network, opt: Optimizer, initial_epoch: int | str | None) -> bool:
    """Whether a run goes on with earlier training, with whatever optimiser and on whatever data."""
    return bool(net._clock[0] or opt.iteration) or initial_epoch not in (None, 0, "auto")


@contextlib.contextmanager
def undone_if_refused(net: Network, opt: Optimizer) -> Iterator[None]:
    """A context for `fit`: a run that fails before its first update leaves the network and the rates as they were."""
    attributes = {name: getattr(net, name) for name in ("history", "stop_training", "_resume_state", "_clock")}
    random_state, clock = net._rng.bit_generator.state, (opt.iteration, opt.epoch)
    rates = [(group, group["lr"]) for group in opt.param_groups]
    try:
        yield
    except BaseException:
        if (opt.iteration, opt.epoch) == clock:
            vars(net).update(attributes)
            net._rng.bit_generator.state = random_state
            for group, rate in rates:
                group["lr"] = rate
        raise


@dataclasses.dataclass
class TrainingPass(ScoringPass):
    """The epochs of one call of `fit`. It keeps the network's resume state up to date after every step."""

    opt: Optimizer
    epochs: int
    initial_epoch: int | str | None
    shuffle: bool | str
    seed: int | None
    validation: ScoringPass | None
    due: Container[int]  # the epochs, from 1, that end with validation
    mode = "train"

    def _start_pass(self) -> None:
        """Start reading the data again, in a new order."""
        self._state.key, self._state.done = order_key(self.run.net, self.opt, self.seed), 0
        self._state.fingerprint = None
        self.source.start(self.shuffle, self._state.key)

    def _next(self) -> Shard | None:
        shard = self.source.next()
        if shard is None and self.steps is not None and isinstance(self.source, Table):
            self._start_pass()
            return self.source.next()
        return shard

    def _chunks(self, shard: Shard) -> Any:
        """The passes that a shard needs. A rank with fewer gets None for the rest, as all take part in each update."""
        net, communicator = self.run.net, self.run.communicator
        chunks: list[Any] = [] if shard.batch is None else [*passes(net, shard.batch)]
        if net.tbptt_length is None or communicator.size == 1:
            return chunks or [None]
        return chunks + [None] * (max(communicator.allgather_count(len(chunks))) - len(chunks))

    def _step(self, shard: Shard) -> list[float]:
        net, communicator, guard, _ = self.run
        opt, running_sums, state = self.opt, self.running_sums, self._state
        guard.stage, sums = interrupts.IN_PASS, None
        for chunk in self._chunks(shard):
            net._clock, scores = (opt.iteration, opt.epoch), None
            rows = 0 if chunk is None else chunk[0].rows
            with communicator.sharing_batch(rows):
                if chunk is not None:
                    scores = net._evaluate(chunk[0], True, first_row=shard.first_row, **chunk[1])
                measure = functools.partial(running_sums.of_batch, scores, rows)
                # A GPU is waited for only once it has the whole step.
                on_gpu = net.device == "cuda"
                chunk_sums = None if on_gpu else communicator.sum_gradients(net, rows, shard.rows, measure())
            guard.stage = interrupts.IN_UPDATE
            update(net, opt, shard.rows)
            chunk_sums = chunk_sums or measure()
            sums = chunk_sums if sums is None else running_sums.of_both_chunks(sums, chunk_sums)
        assert sums is not None
        self.source.reader.remember_columns()
        running_sums.add(sums, shard.rows)
        state.batch, state.iteration, state.done = state.batch + 1, opt.iteration, self.source.done
        state.fingerprint = self.source.fingerprint if isinstance(self.source, Stream) else None
        state.rows, state.sums, guard.stage = running_sums.rows, running_sums.sums, interrupts.IN_PASS
        return sums

    def _resume(self) -> ResumeState | None:
        """Give the network a new resume state. Returns its earlier one, if this run carries on from that."""
        net, source = self.run.net, self.source
        self._unfinished_iterator = getattr(net._resume_state, "iterator", None)
        earlier = ResumeState.revived(self.run.communicator.broadcast(net._resume_state))
        first = first_epoch(earlier, iteration := self.opt.iteration, self.initial_epoch)
        plan = [source.samples, getattr(source, "batch_size", None), self.shuffle, self.steps]
        self._state = net._resume_state = ResumeState(first, iteration=iteration, plan=plan)
        if earlier is None or self.initial_epoch is None or earlier.epoch != first:
            return None
        if earlier.iteration > iteration:  # an optimiser that has taken fewer steps is another; it may have taken more
            return None
        if earlier.plan == plan:
            vars(self._state).update(
                batch=earlier.batch, key=earlier.key, done=earlier.done, fingerprint=earlier.fingerprint
            )
            if len(earlier.sums) == len(self.running_sums.zeros):
                self._state.rows, self._state.sums = earlier.rows, earlier.sums
        elif earlier.batch and self.run.communicator.rank == 0:
            warn(
                f"epoch {earlier.epoch + 1} starts again: its rows, batch_size, shuffle and steps_per_epoch were "
                f"{earlier.plan}, and are now {plan}"
            )
        return earlier

    def _seek(self) -> None:
        """Go to the resume state's place in the data. Where an iterable cannot get there, its epoch starts again."""
        state, source = self._state, self.source
        if not isinstance(source, Stream):
            source.start(self.shuffle, state.key, state.done)
            return
        midway, expected = state.batch not in (0, self.steps or source.steps), state.fingerprint
        if midway and expected is None:  # version 0.1 kept none; two readings show whether the order repeats
            expected = source.seek(state.key, state.done)
        fingerprint = source.seek(state.key, state.done)
        if source.is_iterator:  # the remaining steps would take a new iterator's first batches, and miss its last
            new = not source.is_in_place(self._unfinished_iterator)
            lost = self.steps is not None and any(self.run.communicator.allgather_count(int(new)))
        else:
            lost = fingerprint != expected
        if midway and lost:
            vars(state).update(done=state.done - state.batch, batch=0, rows=0, sums=[])
            source.seek(state.key, state.done)
        state.fingerprint = source.fingerprint

    def _epoch(self) -> None:
        net, communicator, guard, hooks = self.run
        state, running_sums = self._state, self.running_sums
        epoch = state.epoch
        running_sums.rows, running_sums.sums = state.rows, state.sums or running_sums.zeros
        hooks.fire("epoch_begin", epoch, {})
        if not state.key:
            self._start_pass()
        if not self.batches(state.batch):
            net.stop_training = True
            if not running_sums.rows:
                return
        communicator.check_synchronised(net)
        logs = running_sums.logs()
        for unit in net._units():
            if isinstance(unit, OCNNOutputLayer):
                unit._end_epoch(communicator.allgather)
        if self.validation is not None and epoch + 1 in self.due and not net.stop_training:
            logs |= {f"val_{key}": value for key, value in self.validation.result().items()}
        guard.stage = interrupts.IN_PASS  # so that all callbacks see the epoch end, or none
        self.opt.epoch += 1
        vars(state).update(epoch=epoch + 1, batch=0, rows=0, sums=[])
        if self.steps is None:
            state.key, state.done, state.fingerprint = [], 0, None
        hooks.fire("epoch_end", epoch, logs)

    def train(self) -> None:
        hooks, resumed = self.run.hooks, self._resume()
        state = self._state
        try:
            hooks.fire("train_begin", {})
            if resumed is not None:
                resumed.restore(hooks.callbacks)
            state.callbacks = hooks.callbacks
            if state.key:
                self._seek()
            while not self.run.should_stop() and state.epoch < self.epochs:
                self._epoch()
            hooks.fire("train_end", {})
        finally:
            state.close()
            if state.batch and isinstance(self.source, Stream):
                state.iterator = self.source.iterator
