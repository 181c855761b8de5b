"""The loop over batches, and what it does with each in the three modes."""

import abc
import itertools
import warnings
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core import devices
from hotloop.kernels.core.checks import Array
from hotloop.layers.core.batches import Batch, one_or_all
from hotloop.layers.networks.network import Network

from .callbacks.base import Hooks, Logs
from .communicator import Team
from .data.sources import Share, Source, Table
from .interrupts import Guard
from .running_sums import Tally


class Run(NamedTuple):
    """What all passes of one call share."""

    net: Network
    team: Team
    guard: Guard
    hooks: Hooks

    def stops(self) -> bool:
        return self.team.stops(self.net, self.guard)


class Pass(abc.ABC):
    """Over `steps` batches of a source, or over all. `argument` is the name under which the steps were given."""

    mode: str

    def __init__(self, run: Run, source: Source, steps: int | None, argument: str) -> None:
        self.run, self.source, self.steps, self._argument = run, source, steps, argument

    @abc.abstractmethod
    def _step(self, share: Share) -> Any:
        """Gives what `_logs` needs."""

    @abc.abstractmethod
    def _logs(self, result: Any, rows: int) -> Logs: ...

    def _next(self) -> Share | None:
        return self.source.next()

    def batches(self, first: int = 0) -> bool:
        """Returns False if the data have run out early."""
        run = self.run
        begin, end = (run.hooks[f"{self.mode}_batch_{edge}"] for edge in ("begin", "end"))
        for index in itertools.count(first) if self.steps is None else range(first, self.steps):
            if (share := self._next()) is None:
                early = self.steps is not None or (index == 0 and not isinstance(self.source, Table))
                if early and run.team.rank == 0:
                    asked = "" if self.steps is None else f"{self._argument} is {self.steps}, but "
                    warnings.warn(f"{asked}the data ran out after {index} batches", stacklevel=6)
                return not early
            logs = {"batch": index, "size": share.rows}
            for hook in begin:
                hook(index, logs)
            result = self._step(share)
            if end:
                logs = logs | self._logs(result, share.rows)
                for hook in end:
                    hook(index, logs)
            if run.stops():
                break
        return True

    def _whole(self) -> None:
        self.run.hooks.fire(f"{self.mode}_begin", {})
        self.source.start()
        self.batches()
        self.run.hooks.fire(f"{self.mode}_end", {})


class Scoring(Pass):
    mode = "test"

    def __init__(self, run: Run, source: Source, steps: int | None, argument: str, tally: Tally) -> None:
        super().__init__(run, source, steps, argument)
        self.tally = tally

    def _step(self, share: Share) -> list[float]:
        batch, tally = share.batch, self.tally
        with self.run.team.sharing(0 if batch is None else batch.rows):
            own = tally.nothing if batch is None else tally.measured(self.run.net._evaluate(batch, False), batch.rows)
        tally.add(sums := self.run.team.summed(own), share.rows)
        return sums

    def _logs(self, result: list[float], rows: int) -> Logs:
        return self.tally.logs(result, rows)

    def result(self) -> dict[str, float]:
        self.tally.reset()
        self._whole()
        return self.tally.logs()


class Predicting(Pass):
    mode = "predict"
    _room: int | None  # the rows, where they are known: the results are then allocated once
    _kept: list[list[Array]]  # those results, or each batch's

    def _outputs(self, batch: Batch) -> list[Array]:
        return [*map(devices.to_host, self.run.net._outputs(batch))]

    def _step(self, share: Share) -> list[Array]:
        with self.run.team.sharing(0 if share.batch is None else share.batch.rows):
            own = None if share.batch is None else self._outputs(share.batch)
        shares = [parts for parts in self.run.team.gathered(own) if parts is not None]
        parts = shares[0] if len(shares) == 1 else [np.concatenate(each) for each in zip(*shares, strict=True)]
        if odd := [len(part) for part in parts if len(part) != share.rows]:
            raise ValueError(f"net must give a row for each of a batch's {share.rows} examples, got {odd[0]}")
        self._keep(parts, share.rows)
        return parts

    def _keep(self, parts: list[Array], rows: int) -> None:
        if self._room is None:
            self._kept.append(parts)
        else:
            self._kept = self._kept or [[np.empty((self._room, *part.shape[1:]), part.dtype) for part in parts]]
            for whole, part in zip(self._kept[0], parts, strict=True):
                whole[self._rows : self._rows + rows] = part
        self._rows += rows

    def _logs(self, result: list[Array], rows: int) -> Logs:
        return {"outputs": one_or_all(result)}

    def result(self) -> Any:
        source, self._rows, self._kept, self._room = self.source, 0, [], self.source.samples
        if isinstance(source, Table) and self.steps is not None:
            self._room = min(source.samples or 0, self.steps * source.batch_size)
        self._whole()
        if not self._kept and isinstance(source, Table):
            return one_or_all(self._outputs(source.take(slice(0, 0))))
        if not self._kept:
            raise ValueError("x must have at least one batch, got none")
        if self._room is not None:
            return one_or_all([whole[: self._rows] for whole in self._kept[0]])
        for parts in zip(*self._kept, strict=True):
            if len(shapes := {part.shape[1:] for part in parts}) > 1:
                raise ValueError(
                    f"x's batches must give outputs of one shape to be joined, got {sorted(shapes)}: pad them, or call "
                    "net.output on each"
                )
        return one_or_all([np.concatenate(parts) for parts in zip(*self._kept, strict=True)])
