"""The loop over epochs."""

import contextlib
import functools
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from hotloop.layers.networks.network import Network
from hotloop.optim import Optimizer

from . import interrupts
from .callbacks.progress import warn
from .data.sources import Share, Source, Table
from .data.streams import Stream
from .passes import Run, Scoring
from .resume_state import Bookmark, first_epoch
from .running_sums import Tally
from .step import passes
from .update import update


class Plan(NamedTuple):
    """The checked options of training."""

    epochs: int
    initial_epoch: int | str | None
    shuffle: bool | str
    seed: int | None
    validation: Scoring | None
    due: Container[int]  # the epochs, from 1, that end with validation


def order_key(net: Network, opt: Optimizer, seed: int | None) -> list[int]:
    """What a pass's order follows from. The increment of the network's generator stands for its seed, and is saved."""
    return [net._rng.bit_generator.state["state"]["inc"] if seed is None else seed, opt.iteration]


def continues(net: Network, opt: Optimizer, initial_epoch: int | str | None) -> bool:
    """Whether a run goes on with earlier training, with whatever optimiser and on whatever data."""
    return bool(net._clock[0] or opt.iteration) or initial_epoch not in (None, 0, "auto")


@contextlib.contextmanager
def undone_if_refused(net: Network, opt: Optimizer) -> Iterator[None]:
    """Round a run of `fit`. One that fails before its first update leaves the network and the rates as they were."""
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


class Training(Scoring):
    mode = "train"

    def __init__(self, run: Run, source: Source, steps: int | None, tally: Tally, opt: Optimizer, plan: Plan) -> None:
        super().__init__(run, source, steps, "steps_per_epoch", tally)
        self._opt, self._plan = opt, plan
        self._left_unfinished = getattr(run.net._resume_state, "iterator", None)

    def _start(self) -> None:
        """A new pass over the data."""
        self._mark.key, self._mark.done = order_key(self.run.net, self._opt, self._plan.seed), 0
        self._mark.fingerprint = None
        self.source.start(self._plan.shuffle, self._mark.key)

    def _next(self) -> Share | None:
        share = self.source.next()
        if share is None and self.steps is not None and isinstance(self.source, Table):
            self._start()
            return self.source.next()
        return share

    def _chunks(self, share: Share) -> Any:
        """A rank without rows takes part in as many updates as the others."""
        net, team = self.run.net, self.run.team
        own: list[Any] = [] if share.batch is None else [*passes(net, share.batch)]
        if net.tbptt_length is None or team.size == 1:
            return own or [None]
        return own + [None] * (max(team.gathered_counts(len(own))) - len(own))

    def _step(self, share: Share) -> list[float]:
        (net, team, guard, _), opt, tally, mark = self.run, self._opt, self.tally, self._mark
        guard.stage, sums = interrupts.PASSING, None
        for chunk in self._chunks(share):
            net._clock, scores = (opt.iteration, opt.epoch), None
            rows = 0 if chunk is None else chunk[0].rows
            with team.sharing(rows):
                if chunk is not None:
                    scores = net._evaluate(chunk[0], True, first_row=share.first_row, **chunk[1])
                measured = functools.partial(tally.measured, scores, rows)
                # A GPU is waited for only once it has the whole step.
                found = None if net.device == "cuda" else team.sum_gradients(net, rows, share.rows, measured())
            guard.stage = interrupts.UPDATING
            update(net, opt, share.rows)
            found = found or measured()
            sums = found if sums is None else tally.chained(sums, found)
        assert sums is not None
        self.source.reader.teach_columns()
        tally.add(sums, share.rows)
        mark.batch, mark.iteration, mark.done = mark.batch + 1, opt.iteration, self.source.done
        mark.fingerprint = self.source.fingerprint if isinstance(self.source, Stream) else None
        mark.rows, mark.sums, guard.stage = tally.rows, tally.sums, interrupts.PASSING
        return sums

    def _resume(self) -> Bookmark | None:
        """Set the bookmark. Returns the network's own, if this run carries on from that."""
        net, source = self.run.net, self.source
        found, iteration = Bookmark.revived(self.run.team.from_first(net._resume_state)), self._opt.iteration
        first = first_epoch(found, iteration, self._plan.initial_epoch)
        plan = [source.samples, getattr(source, "batch_size", None), self._plan.shuffle, self.steps]
        self._mark = net._resume_state = Bookmark(first, iteration=iteration, plan=plan)
        # The optimiser may have taken further steps since. One that has taken fewer is another.
        if found is None or self._plan.initial_epoch is None or found.epoch != first or found.iteration > iteration:
            return None
        if found.plan == plan:
            vars(self._mark).update(batch=found.batch, key=found.key, done=found.done, fingerprint=found.fingerprint)
            if len(found.sums) == len(self.tally.nothing):
                self._mark.rows, self._mark.sums = found.rows, found.sums
        elif found.batch and self.run.team.rank == 0:
            warn(
                f"epoch {found.epoch + 1} starts again: its rows, batch_size, shuffle and steps_per_epoch were "
                f"{found.plan}, and are now {plan}"
            )
        return found

    def _seek(self) -> None:
        """Go to the bookmark's place in the data. Where an iterable cannot get there, its epoch starts again."""
        mark, source = self._mark, self.source
        if not isinstance(source, Stream):
            source.start(self._plan.shuffle, mark.key, mark.done)
            return
        midway, expected = mark.batch not in (0, self.steps or source.steps), mark.fingerprint
        if midway and expected is None:  # version 0.1 kept none; two readings show whether the order repeats
            expected = source.seek(mark.key, mark.done)
        found = source.seek(mark.key, mark.done)
        if source.once:  # the remaining steps would take a new iterator's first batches, and miss its last
            new = not source.is_in_place(self._left_unfinished)
            lost = self.steps is not None and any(self.run.team.gathered_counts(int(new)))
        else:
            lost = found != expected
        if midway and lost:
            vars(mark).update(done=mark.done - mark.batch, batch=0, rows=0, sums=[])
            source.seek(mark.key, mark.done)
        mark.fingerprint = source.fingerprint

    def _epoch(self) -> None:
        (net, team, guard, hooks), mark, plan, tally = self.run, self._mark, self._plan, self.tally
        epoch, tally.rows, tally.sums = mark.epoch, mark.rows, mark.sums or tally.nothing
        hooks.fire("epoch_begin", epoch, {})
        if not mark.key:
            self._start()
        if not self.batches(mark.batch):
            net.stop_training = True
            if not tally.rows:
                return
        team.check_aligned(net)
        logs = tally.logs()
        for unit in net._units():
            unit._end_epoch(team.gathered)
        if plan.validation is not None and epoch + 1 in plan.due and not net.stop_training:
            logs |= {f"val_{key}": value for key, value in plan.validation.result().items()}
        guard.stage = interrupts.PASSING  # so that all callbacks see the epoch end, or none
        self._opt.epoch += 1
        vars(mark).update(epoch=epoch + 1, batch=0, rows=0, sums=[])
        if self.steps is None:
            mark.key, mark.done, mark.fingerprint = [], 0, None
        hooks.fire("epoch_end", epoch, logs)

    def train(self) -> None:
        hooks, resumed = self.run.hooks, self._resume()
        mark = self._mark
        try:
            hooks.fire("train_begin", {})
            if resumed is not None:
                resumed.restore(hooks.callbacks)
            mark.callbacks = hooks.callbacks
            if mark.key:
                self._seek()
            while not self.run.stops() and mark.epoch < self._plan.epochs:
                self._epoch()
            hooks.fire("train_end", {})
        finally:
            mark.close()
            if mark.batch and isinstance(self.source, Stream):
                mark.iterator = self.source.iterator
