"""The loop over batches, and what it does with each in the three modes."""

import abc
import dataclasses
import itertools
import warnings
from typing import Any, ClassVar, NamedTuple

import numpy as np

from hotloop.kernels.core import devices
from hotloop.kernels.core.checks import Array
from hotloop.layers.core.batches import Batch, one_or_all
from hotloop.layers.networks.network import Network

from .callbacks.base import Hooks, Logs
from .communicator import Communicator
from .data.sources import Shard, Table
from .data.streams import Source
from .interrupts import InterruptGuard
from .running_sums import RunningSums


class Run(NamedTuple):
    """What all passes of one call share."""

    net: Network
    communicator: Communicator
    guard: InterruptGuard
    hooks: Hooks

    def should_stop(self) -> bool:
        return self.communicator.should_stop(self.net, self.guard)


@dataclasses.dataclass
class Pass(abc.ABC):
    """A loop over `steps` batches of a source, or over all. `argument` is the name of `steps` in messages."""

    run: Run
    source: Source
    steps: int | None
    argument: str
    mode: ClassVar[str]

    @abc.abstractmethod
    def _step(self, shard: Shard) -> Any:
        """Process one batch, and return what `_logs` needs."""

    @abc.abstractmethod
    def _logs(self, result: Any, rows: int) -> Logs: ...

    def _next(self) -> Shard | None:
        return self.source.next()

    def batches(self, first: int = 0) -> bool:
        """Run the batches from number `first` on, with their hooks. Returns False if the data have run out early."""
        run = self.run
        begin, end = (run.hooks[f"{self.mode}_batch_{edge}"] for edge in ("begin", "end"))
        for index in itertools.count(first) if self.steps is None else range(first, self.steps):
            if (shard := self._next()) is None:
                early = self.steps is not None or (index == 0 and not isinstance(self.source, Table))
                if early and run.communicator.rank == 0:
                    asked = "" if self.steps is None else f"{self.argument} is {self.steps}, but "
                    warnings.warn(f"{asked}the data ran out after {index} batches", stacklevel=6)
                return not early
            logs = {"batch": index, "size": shard.rows}
            for hook in begin:
                hook(index, logs)
            result = self._step(shard)
            if end:
                logs = logs | self._logs(result, shard.rows)
                for hook in end:
                    hook(index, logs)
            if run.should_stop():
                break
        return True

    def _run_once(self) -> None:
        self.run.hooks.fire(f"{self.mode}_begin", {})
        self.source.start()
        self.batches()
        self.run.hooks.fire(f"{self.mode}_end", {})


@dataclasses.dataclass
class ScoringPass(Pass):
    """A pass in inference mode that gives the mean loss and metrics."""

    running_sums: RunningSums
    mode = "test"

    def _step(self, shard: Shard) -> list[float]:
        rows = 0 if shard.batch is None else shard.batch.rows
        with self.run.communicator.sharing_batch(rows):
            scores = None if shard.batch is None else self.run.net._evaluate(shard.batch, False)
            of_shard = self.running_sums.of_batch(scores, rows)
        self.running_sums.add(sums := self.run.communicator.allreduce(of_shard), shard.rows)
        return sums

    def _logs(self, result: list[float], rows: int) -> Logs:
        return self.running_sums.logs(result, rows)

    def result(self) -> dict[str, float]:
        self.running_sums.reset()
        self._run_once()
        return self.running_sums.logs()


class PredictionPass(Pass):
    """A pass in inference mode that gives the outputs for all examples."""

    mode = "predict"
    _capacity: int | None  # the number of rows, if it is known: the results are then allocated once
    _results: list[list[Array]]  # one entry with the whole results, or else one for each batch

    def _outputs(self, batch: Batch) -> list[Array]:
        return [*map(devices.to_host, self.run.net._outputs(batch))]

    def _step(self, shard: Shard) -> list[Array]:
        with self.run.communicator.sharing_batch(0 if shard.batch is None else shard.batch.rows):
            outputs = None if shard.batch is None else self._outputs(shard.batch)
        shards = [parts for parts in self.run.communicator.allgather(outputs) if parts is not None]
        parts = shards[0] if len(shards) == 1 else [np.concatenate(each) for each in zip(*shards, strict=True)]
        if odd := [len(part) for part in parts if len(part) != shard.rows]:
            raise ValueError(f"net must give a row for each of a batch's {shard.rows} examples, got {odd[0]}")
        self._keep(parts, shard.rows)
        return parts

    def _keep(self, parts: list[Array], rows: int) -> None:
        if self._capacity is None:
            self._results.append(parts)
        else:
            if not self._results:
                self._results.append([np.empty((self._capacity, *part.shape[1:]), part.dtype) for part in parts])
            for whole, part in zip(self._results[0], parts, strict=True):
                whole[self._rows : self._rows + rows] = part
        self._rows += rows

    def _logs(self, result: list[Array], rows: int) -> Logs:
        return {"outputs": one_or_all(result)}

    def result(self) -> Any:
        source, self._rows, self._results, self._capacity = self.source, 0, [], self.source.samples
        if isinstance(source, Table) and self.steps is not None:
            self._capacity = min(source.samples or 0, self.steps * source.batch_size)
        self._run_once()
        if not self._results and isinstance(source, Table):
            return one_or_all(self._outputs(source.take(slice(0, 0))))
        if not self._results:
            raise ValueError("x must have at least one batch, got none")
        if self._capacity is not None:
            return one_or_all([whole[: self._rows] for whole in self._results[0]])
        for parts in zip(*self._results, strict=True):
            if len(shapes := {part.shape[1:] for part in parts}) > 1:
                raise ValueError(
                    f"x's batches must give outputs of one shape to be joined, got {sorted(shapes)}: pad them, or call "
                    "net.output on each"
                )
        return one_or_all([np.concatenate(parts) for parts in zip(*self._results, strict=True)])
